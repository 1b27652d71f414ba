"""A state is refused if a file was rewritten with other values behind an equal footer."""

import json
import pickle
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch.distributed.checkpoint as dcp
from parquet_files import collect_ids, write_columns

from io_petastorm_adaptor import ParquetLoader

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
ROW_COUNT = 20_000


def write_part(directory, index, *, flip_labels=False, reverse_scores=False):
    scores = np.arange(ROW_COUNT, dtype=np.float64)
    if reverse_scores:  # Only the end of the column chunk changes.
        scores[-10:] = scores[-10:][::-1].copy()
    columns = {
        "id": np.arange(ROW_COUNT) + index * ROW_COUNT,
        "label": (np.arange(ROW_COUNT) + flip_labels) % 2,
        "score": scores,
    }
    options = {"compression": "none", "use_dictionary": ["label"]}
    return write_columns(directory / f"{index}.parquet", columns, **options)


@pytest.fixture
def directory(tmp_path):
    for index in range(3):
        write_part(tmp_path / "data", index)
    return tmp_path / "data"


def get_state(source, batch_count=1, **options):
    loader = ParquetLoader(source, 1000, **options)
    list(islice(loader, batch_count))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("batch_count", [0, 1])
@pytest.mark.parametrize("file_index", range(3))
@pytest.mark.parametrize(
    ("change", "name"), [("flip_labels", "label"), ("reverse_scores", "score")]
)
def test_state_is_refused_after_rewrite_with_equal_footer(
    directory, batch_count, file_index, change, name
):
    state, existing_loader = get_state(directory, batch_count), ParquetLoader(directory, 1000)
    initial_state = existing_loader.state_dict()
    footer = pq.read_metadata(directory / f"{file_index}.parquet")
    assert pq.read_metadata(write_part(directory, file_index, **{change: True})).equals(footer)
    for loader in (ParquetLoader(directory, 1000), existing_loader):
        with pytest.raises(ValueError, match=rf"rewritten .*\['{name}'\].*restart_loaders"):
            loader.load_state_dict(state)
    assert existing_loader.state_dict() == initial_state
    with pytest.raises(ValueError, match="rewritten"):
        ParquetLoader(directory, 1000).load_sharded_state([state])


def test_checksums_describe_the_files_as_the_first_pass_read_them(directory):
    loader = ParquetLoader(directory, 1000)
    next(iter(loader))
    write_part(directory, 0, flip_labels=True)
    with pytest.raises(ValueError, match="rewritten"):
        ParquetLoader(directory, 1000).load_state_dict(
            pickle.loads(pickle.dumps(loader)).state_dict()
        )


@pytest.mark.parametrize(("saved_columns", "columns"), [(["id"], None), (None, ["id"])])
def test_rewritten_column_is_ignored_unless_both_loaders_select_it(
    directory, saved_columns, columns
):
    state = get_state(directory, columns=saved_columns)
    write_part(directory, 0, flip_labels=True)
    loader = ParquetLoader(directory, 1000, columns=columns)
    loader.load_state_dict(state)
    assert collect_ids(loader) == list(range(1000, 3 * ROW_COUNT))


def test_state_loads_for_a_copy_with_an_added_file(directory, tmp_path):
    state = get_state(directory)
    copy = shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copy)
    write_part(copy, 3)
    loader = ParquetLoader(copy, 1000)
    with pytest.warns(UserWarning, match="new file"):
        loader.load_state_dict(state)
    assert json.loads(json.dumps(loader.state_dict())) == state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_without_checksums_loads(tmp_path):
    case = json.loads((DATA_DIRECTORY / "state-format-2.json").read_text())[0]
    state = {
        key: tuple(value) if key in ("share", "sizing", "entries") else value
        for key, value in case["state"].items()
    }
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    loader = ParquetLoader(DATA_DIRECTORY / "spark" / case["source"], **case["options"])
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert collect_ids(loader) == case["rest"]


@pytest.mark.parametrize("case_index", range(2))
def test_stored_state_with_checksums_continues_exactly(case_index):
    case = json.loads((DATA_DIRECTORY / "state-format-2-checksums.json").read_text())[case_index]
    if "images" in case["source"]:
        pytest.importorskip("imagecodecs")
    loader = ParquetLoader(DATA_DIRECTORY / case["source"], **case["options"])
    assert json.loads(case["state"]["version"])["checksums"]
    loader.load_state_dict(case["state"])
    assert collect_ids(loader) == case["rest"]
