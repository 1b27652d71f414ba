"""Resolves paths and URLs to a `Storage` and the paths within it."""

import os
import re
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from pyarrow import fs

from .._utils.locations import is_url, redact_text, resolve_location
from .base import Storage, get_filesystem_type
from .extras import import_extra
from .fsspec_storage import FsspecStorage
from .gcs import GcsStorage
from .http_storage import HttpStorage
from .hub import HubStorage
from .local import LocalStorage
from .retry import get_retry_policy

_ARROW_SCHEMES = {
    **{scheme: scheme for scheme in ("hdfs", "viewfs")},
    **dict.fromkeys(("abfs", "abfss", "wasb", "wasbs"), "abfs"),
    **dict.fromkeys(("s3", "s3a", "s3n"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
}
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+.-]+)://(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?[\w-]+=.*)?"
)
_AZURE_SERVICE = re.compile(r"\.(blob|dfs)\.")
_USER_INFO = re.compile(r"(?<=://)[^/?]*@")
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/?:]*:[^/?]*@")
_UNESCAPED_PASSWORD = re.compile(  # Digits after ":" are a port, which no S3 bucket has.
    r"(s3[an]?://[^/?:@]*:|[\w+.-]+://[^/?:@\[]*:(?!\d*[/?]))[^/?@]*[/?].*@"
)


def resolve_paths(sources: list[str], filesystem: Any) -> tuple[Storage, list[str]]:
    """Return the common storage of `sources`, and the path of each in that storage.

    If `filesystem` is None, it is created from the sources' scheme and query.
    """
    for source in filter(_UNESCAPED_PASSWORD.match, sources):  # Parsers would take it for the host.
        redacted_url = redact_text(source, source)
        raise ValueError(
            f"the password in {redacted_url} has a '/' or '?'; write them as %2F and %3F"
        )
    if filesystem is None:
        filesystem = _create_filesystem(sources)
    if "http" in getattr(filesystem, "protocol", ()):
        return _resolve_http(sources, filesystem)
    storage = create_storage(filesystem)
    return storage, [to_storage_path(storage, source) for source in sources]


def resolve_path(
    location: str | os.PathLike[str], filesystem: Any, parameter_name: str
) -> tuple[Storage, str]:
    """Return the storage and the path of a single path argument, which must not be empty."""
    if not (text := os.fspath(location)):
        raise ValueError(f"{parameter_name} is ''; pass a path or URL")
    storage, (path,) = resolve_paths([text], filesystem)
    return storage, path


def create_storage(filesystem: Any) -> Storage:
    """Return the `Storage` for a pyarrow or fsspec `filesystem`."""
    if isinstance(filesystem, fs.LocalFileSystem):
        return LocalStorage(filesystem)
    if isinstance(filesystem, fs.FileSystem):
        return (GcsStorage if get_filesystem_type(filesystem) == "gcs" else Storage)(filesystem)
    if hasattr(filesystem, "_strip_protocol"):
        return (HubStorage if filesystem.protocol == "hf" else FsspecStorage)(filesystem)
    raise TypeError(f"filesystem must be a pyarrow or fsspec file system, not {filesystem!r}")


def to_storage_path(storage: Storage, source: str) -> str:
    """Return the path or URL `source` as a path in `storage`, without credentials."""
    if isinstance(storage, FsspecStorage):
        # Messages print paths, and not every file system removes the credentials itself.
        url_without_password = _USER_AND_PASSWORD.sub("", source, count=1)
        return str(storage.fsspec._strip_protocol(url_without_password)).rstrip("/")
    if not storage.is_remote:
        location = resolve_location(source)
        if not isinstance(location, Path):
            raise ValueError(f"{redact_text(source)} is a URL, but the file system is local")
        return location.as_posix()
    url = _URL.fullmatch(source)
    if url is None:
        return source.rstrip("/")
    path = url["path"].rstrip("/")
    if url["scheme"] in ("hdfs", "viewfs"):
        return path
    if _ARROW_SCHEMES.get(url["scheme"]) == "abfs":
        return (_parse_azure_authority(url["host"])[1] + path).lstrip("/")
    return url["host"].rpartition("@")[2] + path  # The host is the bucket, which starts the path.


def _parse_azure_authority(authority: str) -> tuple[str, str]:
    """Return the account and the container, which is "" if the path starts with it."""
    user, _, host = authority.rpartition("@")
    user = user.partition(":")[0]
    if service := _AZURE_SERVICE.search(host):
        return host[: service.start()], user
    return (f"{user}@{host}", "") if "." in host or ":" in host else (user, host)


def is_local(source: str) -> bool:
    """Return whether `source` is a local path or a `file:` URL."""
    return not is_url(source)


def _create_filesystem(sources: list[str]) -> Any:
    if all(map(is_local, sources)):
        return fs.LocalFileSystem()
    if any(is_url(source) and not _URL.match(source) for source in sources):
        raise ValueError("a chained URL is not supported; pass its file system as filesystem=")
    urls = [url for url in map(_URL.fullmatch, sources) if url]
    schemes = {_ARROW_SCHEMES.get(url["scheme"], url["scheme"]) for url in urls}
    if len(urls) == len(sources) and schemes <= {"http", "https"}:
        return _create_http_filesystem(is_signed=any(url["query"] for url in urls))
    if len(urls) < len(sources) or len(schemes) > 1:
        raise ValueError("source mixes file systems; give each its own loader")
    if len({url["query"] for url in urls}) > 1:
        raise ValueError("source's URLs have different options; pass filesystem= instead")
    scheme, host, query = schemes.pop(), urls[0]["host"], urls[0]["query"] or ""
    if scheme == "abfs" and len({_parse_azure_authority(url["host"])[0] for url in urls}) > 1:
        raise ValueError("source mixes Azure accounts; give each its own loader")
    retry_policy = get_retry_policy()
    if scheme not in _ARROW_SCHEMES:
        url_to_fs = import_extra("fsspec.core", "fsspec", f"{scheme}://").url_to_fs
        # Some file systems connect in their constructor.
        return retry_policy.call(lambda: url_to_fs(sources[0])[0])
    if scheme == "gs" and "retry_limit_seconds=" not in query:
        query += f"{'&' if query else '?'}retry_limit_seconds={retry_policy.client_timeout_seconds}"
    from_uri = partial(fs.FileSystem.from_uri, f"{scheme}://{host}{query}")
    # For S3, `from_uri` requests the bucket's region.
    return (retry_policy.call(from_uri) if scheme == "s3" else from_uri())[0]


def _create_http_filesystem(*, is_signed: bool) -> Any:
    import_extra("aiohttp", "fsspec[http]", "An HTTP URL")
    http_class = import_extra("fsspec", "fsspec[http]", "An HTTP URL").get_filesystem_class("http")
    # The retries of recent fsspec versions log the whole URL, and `close` cannot interrupt them.
    options = {"retries": 0} if "retries" in signature(http_class.__init__).parameters else {}
    # A signature covers the URL's exact spelling, so a signed URL must not be encoded again.
    return http_class(encoded=is_signed, **options)


def _resolve_http(sources: list[str], filesystem: Any) -> tuple[Storage, list[str]]:
    paths = [re.split("[?#]", _USER_INFO.sub("", source, count=1))[0] for source in sources]
    urls: dict[str, str] = {}
    for source, path in zip(sources, paths, strict=True):
        if urls.setdefault(path, source) != source:
            raise ValueError(
                f"source has {path} twice, with different queries or credentials; each file needs "
                "its own path"
            )
    return HttpStorage(filesystem, urls), paths
