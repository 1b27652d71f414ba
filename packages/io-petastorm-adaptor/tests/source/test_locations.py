"""The rules for resolving a path argument and for printing a URL."""

import base64
import errno
import traceback
from pathlib import Path

import pytest
from bucket_server import Handler
from parquet_files import collect_ids, write_columns

from io_petastorm_adaptor import Encoder, Hashed, ParquetLoader, write_parquet
from io_petastorm_adaptor.__main__ import main
from io_petastorm_adaptor._utils.locations import redact_errors, redact_text, resolve_location

SECRET = "DUMMYSECRET"


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return tmp_path / "home"


def test_resolve_location_expands_tilde_and_decodes_file_urls(tmp_path, home_directory):
    assert resolve_location("~/run") == resolve_location(Path("~/run")) == home_directory / "run"
    assert resolve_location("~no-such-user") == tmp_path / "~no-such-user"
    assert resolve_location("a/../b/") == tmp_path / "b"
    assert resolve_location((tmp_path / "a b").as_uri()) == tmp_path / "a b"


def test_resolve_location_takes_existing_path_literally(tmp_path, home_directory):
    for name in ("~/run", "a%20b", "s3:/bucket"):
        (tmp_path / name).mkdir(parents=True)
        assert resolve_location(name) == tmp_path / name
    assert resolve_location(f"file://{tmp_path}/a%20b") == tmp_path / "a%20b"


def test_resolve_location_keeps_urls():
    assert resolve_location("s3://bucket/run/") == "s3://bucket/run"
    for url in ("simplecache::s3://bucket/run", "https://host/a?sig=b/", "memory://"):
        assert resolve_location(url) == url


def test_resolve_location_refuses_empty_path_and_collapsed_url():
    with pytest.raises(ValueError, match="logdir is ''"):
        resolve_location("", "logdir")
    with pytest.raises(ValueError, match=r"'s3:/\*\*\*@bucket/run' .* pass the URL as a string"):
        resolve_location(Path(f"s3://key:{SECRET}@bucket/run"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://key:a/b+c@bucket/x", "s3://***@bucket/x"),
        ("ftp://user:a@b@host:21/x@y", "ftp://***@host:21/x@y"),
        ("sftp://name@example.org:a@host/x", "sftp://***@host/x"),
        ("s3://key:12/a@bucket/x", "s3://***@bucket/x"),
        ("https://token@host/x", "https://***@host/x"),
        ("redis://:password@host", "redis://***@host"),
        ("'https://host/x?sp=r&sig=a%2Fb'.", "'https://host/x?***'."),
        ("https://host/x?token, https://host/y#token", "https://host/x?***, https://host/y#***"),
        ("abfs://box@account/x?sig=a: denied", "abfs://box@account/x?***: denied"),
        ("url: /x?X-Amz-Signature=a (timeout)", "url: /x?*** (timeout)"),
    ],
)
def test_redact_text_masks_credentials(text, expected):
    assert redact_text(text) == redact_text(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "gs://anonymous@bucket/part-?.parquet",
        "hf://datasets/user/name@main/data",
        "http://127.0.0.1:9000/user@example.org/a",
        "http://[::1]:9000/a@b",
        "/data/time=12:00/user=a@b/part.parquet",
    ],
)
def test_redact_text_keeps_locations_without_credentials(text):
    assert redact_text(text, text) == text


class RequestError(ConnectionError):
    """Builds its message from an attribute, as the errors of HTTP clients do."""

    def __init__(self, url):
        super().__init__()
        self.url = url

    def __str__(self):
        return f"request to {self.url} failed"


@pytest.mark.parametrize(
    ("create_error", "expected_class"),
    [
        (ValueError, ValueError),
        (lambda url: OSError(errno.ENOENT, "not found", url), FileNotFoundError),
        (lambda url: KeyError(url.partition("://")[2]), KeyError),
        (lambda url: RuntimeError(RequestError(url)), RuntimeError),
        (RequestError, ConnectionError),
    ],
)
def test_redact_errors_covers_the_whole_chain(create_error, expected_class):
    url = f"https://user:{SECRET}@host/a?sig={SECRET}"
    error = create_error(url)
    error.__cause__, error.__context__ = create_error(url), create_error(url)
    with pytest.raises(expected_class, match="host/a") as raised, redact_errors(url):
        raise error
    for chained_error in (raised.value, raised.value.__cause__, raised.value.__context__):
        assert isinstance(chained_error, expected_class)
        assert SECRET not in "".join(
            [repr(chained_error), *traceback.format_exception(chained_error)]
        )


def test_redact_errors_keeps_an_exception_without_credentials():
    error = RequestError("https://host/a")
    with pytest.raises(RequestError) as raised, redact_errors():
        raise error
    assert raised.value is error


def test_every_path_argument_expands_tilde(tmp_path, home_directory, capsys):
    write_parquet([{"id": [1, 2]}], "~/data")
    Encoder({"id": Hashed(4)}).fit("~/data").save("~/encoder.json")
    assert Encoder.load("~/encoder.json").sizes == {"id": 4}
    assert collect_ids(ParquetLoader("~/data/*.parquet")) == [1, 2]
    main(["~/data"])
    assert capsys.readouterr().out.startswith("2 rows")
    assert list(tmp_path.iterdir()) == [home_directory]


def test_existing_directory_in_glob_is_not_a_pattern(tmp_path):
    for row, name in enumerate(["run[1]", "run1"]):
        write_columns(tmp_path / name / "a.parquet", {"id": [row]})
    assert collect_ids(ParquetLoader(tmp_path / "run[1]" / "*.parquet")) == [0]
    assert collect_ids(ParquetLoader(tmp_path / "run[0-9]" / "*.parquet")) == [1]


def format_exception_chain(error):
    """Include suppressed exceptions, which debuggers and error trackers still show."""
    if error is None:
        return ""
    chained = map(format_exception_chain, (error.__cause__, error.__context__))
    return "".join([str(error), repr(error), *chained])


@pytest.mark.parametrize(
    "function",
    [
        ParquetLoader,
        Encoder.load,
        Encoder({}).fit,
        Encoder({}).save,
        lambda url: write_parquet([], url),
        lambda url: main([url]),
        lambda url: ParquetLoader([url, None]),
    ],
)
@pytest.mark.parametrize(
    "template",
    [
        "http://user:{secret}@{host}/missing",
        "http://{secret}@{host}/not-parquet",
        "http://{host}/not-parquet?sig={secret}",
        "http://{host}/denied?{secret}",
        "http://{host}/denied?a=b c&sig='{secret}'",
        "http://{host}/not-parquet#{secret}",
        "http://name@example.org:{secret}@{host}/denied",
        "http:/user:{secret}@{host}/missing",
        "unknown://user:{secret}@{host}/missing",
        "s3://key:{secret}/a@bucket/a?region=us-east-1&endpoint_override={host}",
        "s3://key:12/{secret}@bucket/a?region=us-east-1&endpoint_override={host}",
        "s3://key:{secret}\n@bucket/a?region=us-east-1&endpoint_override={host}",
    ],
)
def test_errors_hold_no_credentials(tmp_path, server, function, template):
    pytest.importorskip("aiohttp")
    (tmp_path / "not-parquet").write_text("text")
    server.refuse = lambda _, path: "denied" in path and 403
    with pytest.raises((Exception, SystemExit)) as raised:
        function(template.format(secret=SECRET, host=server.address))
    assert SECRET not in format_exception_chain(raised.value)


def test_http_password_is_sent_but_not_stored(tmp_path, server, monkeypatch):
    pytest.importorskip("aiohttp")
    headers, send_response = set(), Handler.send_response

    def record_header(handler, status):
        headers.add(handler.headers["Authorization"])
        send_response(handler, status)

    monkeypatch.setattr(Handler, "send_response", record_header)
    write_columns(tmp_path / "a", {"id": [0, 1]})
    loader = ParquetLoader(f"http://user:{SECRET}@{server.address}/a")
    assert collect_ids(loader) == [0, 1]
    assert headers == {f"Basic {base64.b64encode(f'user:{SECRET}'.encode()).decode()}"}
    assert SECRET not in repr([loader.state_dict(), loader.fingerprint()])
