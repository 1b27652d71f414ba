"""States of release 0.2, whose file names held the user information of URLs on several hosts."""

import json
from itertools import islice
from pathlib import Path

import pytest
from parquet_files import collect_ids

from io_petastorm_adaptor import ParquetLoader

fsspec = pytest.importorskip("fsspec")

DATA = Path(__file__).parents[1] / "data"
CASE_PATH = DATA / "state-format-2-http-passwords.json"


class LocalHttpFileSystem(fsspec.AbstractFileSystem):
    """Answers every URL with one stored file, so that host names need no server."""

    protocol, async_impl = ("http", "https"), True

    def __init__(self, name):
        super().__init__()
        self.contents = (DATA / name).read_bytes()

    def info(self, path):
        if not path.endswith(".parquet"):
            raise FileNotFoundError(path)
        return {"type": "file", "size": len(self.contents)}

    def cat_file(self, path, start, end):
        return self.contents[start:end]


def create_loader(case, urls):
    return ParquetLoader(urls, filesystem=LocalHttpFileSystem(case["file"]), **case["options"])


@pytest.fixture
def case():
    return json.loads(CASE_PATH.read_text())


def test_released_state_continues_and_is_saved_without_the_passwords(case):
    loader = create_loader(case, case["urls"])
    loader.load_state_dict(case["state"])
    first_ids = collect_ids(islice(loader, 1))
    rotated = create_loader(case, [url.replace(":dummy@", ":rotated@") for url in case["urls"]])
    rotated.load_state_dict(loader.state_dict())
    assert first_ids + collect_ids(rotated) == case["rest"]


def test_released_state_leaves_out_a_new_file(case):
    loader = create_loader(case, [*case["urls"], "http://user:dummy@c.invalid/2.parquet"])
    with pytest.warns(UserWarning, match=r"such as c\.invalid/2\.parquet"):
        loader.load_state_dict(case["state"])
    assert collect_ids(loader) == case["rest"]


def test_released_state_is_refused_for_other_names(case):
    loader = create_loader(case, [url.replace("/0.", "/9.") for url in case["urls"]])
    with pytest.raises(ValueError, match="the files have other names"):
        loader.load_state_dict(case["state"])
