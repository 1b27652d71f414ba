"""What a state records, which loaders accept it, and the states of earlier releases."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from parquet_files import collect_id_batches, collect_ids, collect_rows, write_columns, write_ids

from io_petastorm_adaptor import Downsampler, ParquetLoader, SlidingWindow

DATA = Path(__file__).parents[1] / "data"


def load_stored_cases(state_format):
    return json.loads((DATA / f"state-format-{state_format}.json").read_text())


def create_case_loader(case):
    return ParquetLoader(DATA / "spark" / case["source"], **case["options"])


def create_shuffled_loader(source, **options):
    return ParquetLoader(source, 4, **{"shuffle": True, "shuffle_bytes": 200} | options)


@pytest.fixture
def directory(tmp_path):
    for part in range(3):
        rows = np.arange(20) + 20 * part
        write_columns(
            tmp_path / "t" / f"{part}.parquet", {"id": rows, "a": rows, "text": ["x" * 50] * 20}, 7
        )
    return tmp_path / "t"


@pytest.mark.parametrize("state_format", [1, 2])
def test_stored_state_continues_exactly_after_second_save(state_format):
    for case in load_stored_cases(state_format):
        loader, resumed = create_case_loader(case), create_case_loader(case)
        loader.load_state_dict(case["state"])
        head = collect_ids(islice(loader, 1))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert head + collect_ids(resumed) == case["rest"]


ITEM_OPTIONS = {
    "groups": {"batch_size": 1, "group_by": "year"},
    "windows": {
        "batch_size": 1,
        "filters": [("year", "=", 2023)],
        "group_by": "city",
        "sliding_window": SlidingWindow(3, stride=2),
    },
    "sample": {"row_sampler": Downsampler("year", {2023: 0.5, None: 0.25}, weight_key="weight")},
}


def create_item_loader(name):
    options = {"columns": ["id"], "shuffle_bytes": 100} | ITEM_OPTIONS[name]
    return ParquetLoader(DATA / "spark/partitioned", **{"batch_size": 4, "shuffle": True} | options)


@pytest.mark.parametrize("name", ITEM_OPTIONS)
def test_stored_state_of_groups_or_sample_continues_exactly(name):
    case = json.loads((DATA / "state-format-3-items.json").read_text())[name]
    loader = create_item_loader(name)
    loader.load_state_dict(case["state"])
    assert collect_rows(loader) == case["rest"]


def test_filter_with_equal_mask_in_another_row_group_is_refused(tmp_path):
    path = write_ids(tmp_path, [[10, 10]])
    state = ParquetLoader(path, filters=[("id", "!=", 3)]).state_dict()
    with pytest.raises(ValueError, match="the filters keep other rows"):
        ParquetLoader(path, filters=[("id", "!=", 13)]).load_state_dict(state)


def test_state_without_slice_bytes_keeps_its_window_count(tmp_path):
    loader = create_shuffled_loader(write_ids(tmp_path, [[400_000]]), shuffle_bytes=1_200_000)
    state = loader.state_dict()
    assert collect_ids(islice(loader, 1)) == [59_824, 392_071, 292_068, 126_280]
    del state["sizing"][0]["piece_bytes"]
    loader.load_state_dict(state)
    assert collect_ids(islice(loader, 1)) == [189_999, 357_652, 183_668, 157_034]


def test_format_2_order_differs_only_for_few_row_groups_in_new_epochs():
    many_groups, few_groups, one_window = load_stored_cases(1)
    for case in (many_groups, few_groups, one_window):
        fresh, resumed = create_case_loader(case), create_case_loader(case)
        fresh.set_epoch(2)
        assert (collect_ids(fresh)[4:] == case["rest"]) == (case is not few_groups)
        resumed.load_state_dict(case["state"])
        assert collect_ids(resumed) == case["rest"]
        assert collect_ids(resumed) == collect_ids(fresh)


@pytest.mark.parametrize(
    ("before", "after"), [(["id"], None), (None, ["id"]), (["id", "a"], ["id", "a", "text"])]
)
def test_changed_entries_keep_order_in_all_later_epochs(directory, before, after):
    uninterrupted, loader = (
        create_shuffled_loader(directory, columns=before),
        create_shuffled_loader(directory, columns=before),
    )
    expected = collect_ids(uninterrupted) + collect_ids(uninterrupted)
    assert collect_ids(create_shuffled_loader(directory, columns=after)) != expected[:60]
    delivered = []
    for _ in range(2):
        delivered += collect_ids(islice(loader, 3))
        state, loader = loader.state_dict(), create_shuffled_loader(directory, columns=after)
        loader.load_state_dict(state)
    assert delivered + collect_ids(loader) + collect_ids(loader) == expected


def test_second_resume_keeps_original_files(tmp_path):
    directory = write_ids(tmp_path, [[10, 10]] * 3)
    uninterrupted, loader = create_shuffled_loader(directory), create_shuffled_loader(directory)
    expected, delivered = collect_ids(uninterrupted) + collect_ids(uninterrupted), []
    for day in range(2):
        delivered += collect_ids(islice(loader, 3))
        state = loader.state_dict()
        write_columns(directory / f"new-{day}.parquet", {"id": [100 + day]})
        loader = create_shuffled_loader(directory)
        with pytest.warns(UserWarning, match="restart_loaders"):
            loader.load_state_dict(state)
        assert loader.fingerprint() == uninterrupted.fingerprint()
    assert (len(loader), create_shuffled_loader(directory).num_rows) == (15, 62)
    assert delivered + collect_ids(loader) + collect_ids(loader) == expected


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_state_of_one_rank_resumes_every_rank(directory, steps):
    ranks = [create_shuffled_loader(directory, shard=(rank, 3)) for rank in range(3)]
    expected_batches = [collect_id_batches(loader) for loader in ranks]
    ranks[1].set_epoch(0)
    list(islice(ranks[1], steps))
    state = ranks[1].state_dict()
    for loader, batches in zip(ranks, expected_batches, strict=True):
        loader.load_state_dict(state)
        assert collect_id_batches(loader) == batches[steps:]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_loads_into_fresh_loader(directory, tmp_path):
    loader, fresh = (
        create_shuffled_loader(directory, columns=["id"]),
        create_shuffled_loader(directory, columns=["id", "a"]),
    )
    batches = iter(loader)
    next(batches)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path / "saved")
    dcp.load({"loader": fresh}, checkpoint_id=tmp_path / "saved")
    assert collect_ids(fresh) == collect_ids(batches)


def test_sampler_sets_epoch_of_open_iterator(directory):
    loader, reference = create_shuffled_loader(directory), create_shuffled_loader(directory)
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    reference.set_epoch(2)
    assert collect_ids(batches) == collect_ids(reference)


def test_fingerprint_separates_rows_from_order(directory):
    first, other_seed = (
        create_shuffled_loader(directory).fingerprint(),
        create_shuffled_loader(directory, seed=1).fingerprint(),
    )
    assert (first["rows"], first["order"] | {"seed": 1}) == (
        other_seed["rows"],
        other_seed["order"],
    )
    assert create_shuffled_loader(directory, shard=(1, 2)).fingerprint() == first
    assert (
        create_shuffled_loader(directory, filters=[("id", ">", 0)]).fingerprint()["rows"]
        != first["rows"]
    )
    assert ParquetLoader(directory, seed=1).fingerprint() == ParquetLoader(directory).fingerprint()


def test_state_size_is_independent_of_row_group_count(tmp_path):
    loader = create_shuffled_loader(write_ids(tmp_path, [[2] * 50] * 40))
    next(iter(loader))
    assert len(json.dumps(loader.state_dict())) < 4_000
