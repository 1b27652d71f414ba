"""The default shuffle mixes sorted data whose rows are large."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import collect_ids

from io_petastorm_adaptor import Downsampler, ParquetLoader
from io_petastorm_adaptor._order.interleaving import (
    InterleavedOrder,
    Interleaving,
    plan_interleaving,
)
from io_petastorm_adaptor._utils.hashing import compute_digest

STORED_STATE = Path(__file__).parents[1] / "data/state-format-3-interleaved.json"
PHOTO_BYTES = 110_000
ROW_COUNT = 4000
RELEASED_SHUFFLE_BYTES = 64 << 20


def create_order(row_counts, row_bytes=PHOTO_BYTES):
    row_counts = np.array(row_counts)
    interleaving = plan_interleaving(row_counts, row_counts * row_bytes, RELEASED_SHUFFLE_BYTES)
    return interleaving and InterleavedOrder(row_counts, interleaving, seed=7)


def list_rows(order, row_counts, ranges, epoch=0):
    offsets, rows = np.cumsum([0, *row_counts]), []
    for window in order.iter_windows(epoch, ranges):
        parts = [offsets[x.row_group_index] + np.arange(x.start, x.stop) for x in window.slices]
        rows += np.concatenate(parts)[window.compute_selection().indices].tolist()
    return rows


@pytest.fixture(scope="module")
def sorted_file(tmp_path_factory):
    """Write 40 classes of 100 rows, with a row group for each class and 120 MB in all."""
    path = tmp_path_factory.mktemp("sorted") / "data.parquet"
    ids = np.arange(ROW_COUNT)
    table = pa.table({"id": ids, "label": ids // 100, "payload": [bytes(30_000)] * ROW_COUNT})
    pq.write_table(table, path, row_group_size=100, use_dictionary=False, compression="zstd")
    return path


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.data())
def test_any_ranges_are_parts_of_one_permutation(row_counts, data):
    segment_count = data.draw(st.integers(1, len(row_counts)))
    interleaving = Interleaving(segment_count, data.draw(st.integers(1, 3 << 29)))
    order, total = InterleavedOrder(np.array(row_counts), interleaving, seed=1), sum(row_counts)
    rows = list_rows(order, row_counts, [(0, total)])
    assert sorted(rows) == list(range(total))
    a, b, c, d = sorted(data.draw(st.lists(st.integers(0, total), min_size=4, max_size=4)))
    ranges = [(start, stop) for start, stop in [(a, b), (c, d)] if start < stop]
    assert list_rows(order, row_counts, ranges) == rows[a:b] + rows[c:d]


@pytest.mark.parametrize(
    ("row_counts", "row_bytes", "rows_per_class", "min_class_count"),
    [
        ([100] * 1000, PHOTO_BYTES, 100, 64),
        ([100] * 3000, PHOTO_BYTES, 300, 64),
        ([1000] * 100, PHOTO_BYTES, 100, 64),
        ([2500] * 40, PHOTO_BYTES, 100, 60),
        ([100] * 40, 3_000_000, 10, 30),
    ],
)
def test_every_batch_has_many_classes(row_counts, row_bytes, rows_per_class, min_class_count):
    order = create_order(row_counts, row_bytes)
    rows = np.array(list_rows(order, row_counts, [(0, sum(row_counts))]))
    batches = (rows // rows_per_class)[: len(rows) // 128 * 128].reshape(-1, 128)
    assert min(len(set(batch)) for batch in batches.tolist()) >= min_class_count


def test_open_row_groups_fit_the_memory_limit_and_are_read_once():
    row_counts = np.random.default_rng(0).integers(5, 300, 1000)
    closed, previous = set(), set()
    for window in create_order(row_counts).iter_windows(0, [(0, row_counts.sum())]):
        current = {row_slice.row_group_index for row_slice in window.slices}
        assert row_counts[list(current)].sum() * PHOTO_BYTES <= 3 << 29
        assert not current & closed
        closed, previous = closed | (previous - current), current


def test_small_rows_and_huge_row_groups_are_not_interleaved():
    assert create_order([100] * 10_000, row_bytes=4000) is None
    assert create_order([3000] * 10) is None
    assert create_order([7000]) is None
    assert create_order([5000] * 100, row_bytes=6000) is None


@pytest.mark.parametrize(
    ("row_counts", "row_bytes", "expected"),
    [
        ([100] * 400, PHOTO_BYTES, "87511af53070f9d0"),
        ([1000, 700, 3] * 20, PHOTO_BYTES, "c00c73384422afb8"),
        ([6000], PHOTO_BYTES, "858bb8326ff632e1"),
        ([100] * 500, 10_000, "98e1d911edfaf932"),
        ([2500] * 9, PHOTO_BYTES, "ab92e2ce1920222c"),
        ([100] * 7, 3_000_000, "260e37bfbf6beaf5"),
    ],
)
def test_order_matches_golden_digest(row_counts, row_bytes, expected):
    rows = list_rows(create_order(row_counts, row_bytes), row_counts, [(0, sum(row_counts))], 3)
    assert compute_digest(np.array(rows)) == expected


def test_default_mixes_more_classes_than_an_explicit_limit(sorted_file):
    def count_classes(**options):
        loader = ParquetLoader(sorted_file, 200, shuffle=True, **options)
        return np.median([len(batch["label"].unique()) for batch in loader])

    assert count_classes() >= 38
    assert count_classes(shuffle_bytes=RELEASED_SHUFFLE_BYTES) <= 20


@pytest.mark.slow
@pytest.mark.parametrize("row_sampler", [None, Downsampler("label", {3: 0.5})])
def test_resume_is_exact_also_on_other_ranks(sorted_file, row_sampler):
    def create_loader(shard=None):
        return ParquetLoader(sorted_file, 64, shuffle=True, shard=shard, row_sampler=row_sampler)

    expected, loader = collect_ids(create_loader()), create_loader()
    ids = collect_ids(islice(loader, 11))
    for rank in range(2):
        resumed = create_loader((rank, 2))
        resumed.load_sharded_state([loader.state_dict()])
        ids += collect_ids(resumed)
    assert ids == expected
    assert len(set(ids)) == ROW_COUNT - (50 if row_sampler else 0)


def test_stored_state_continues_exactly_after_second_save():
    case = json.loads(STORED_STATE.read_text())
    path = STORED_STATE.with_name(case["source"])
    loader, resumed = (ParquetLoader(path, **case["options"]) for _ in range(2))
    loader.load_state_dict(case["state"])
    head = collect_ids(islice(loader, 1))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.fingerprint()["order"]["interleaved"]
    assert head + collect_ids(resumed) == case["rest"]


@pytest.mark.parametrize("filters", [None, [("id", ">=", 300)]])
def test_row_group_above_shuffle_bytes_is_decoded_once(tmp_path, decoded_cell_counts, filters):
    table = pa.table({"id": range(600), "payload": pa.repeat(bytes(300_000), 600)})
    options = {"use_dictionary": False, "compression": "zstd", "data_page_size": 1 << 30}
    pq.write_table(table, path := tmp_path / "data.parquet", **options)
    loader = ParquetLoader(path, 50, shuffle=True, filters=filters)
    decoded_cell_counts.clear()
    assert sorted(collect_ids(loader)) == list(range(300 if filters else 0, 600))
    assert sum(decoded_cell_counts) == 2 * 600


def test_released_state_finishes_its_epoch_in_the_old_order(sorted_file):
    old_loader = ParquetLoader(sorted_file, 64, shuffle=True, shuffle_bytes=RELEASED_SHUFFLE_BYTES)
    batches = iter(old_loader)
    next(batches)
    loader, fresh_loader = (ParquetLoader(sorted_file, 64, shuffle=True) for _ in range(2))
    state = old_loader.state_dict()
    version = json.loads(state["version"])
    del version["interleaved"], version["selected_counts"]
    loader.load_state_dict(state | {"format": 2, "order_format": 2, "version": json.dumps(version)})
    assert collect_ids(loader) == collect_ids(batches)
    fresh_loader.set_epoch(1)
    assert collect_ids(loader) == collect_ids(fresh_loader)


@pytest.mark.parametrize("limits", [(None, RELEASED_SHUFFLE_BYTES), (RELEASED_SHUFFLE_BYTES, None)])
def test_state_is_refused_if_only_one_order_is_interleaved(sorted_file, limits):
    saved, loader = (ParquetLoader(sorted_file, shuffle=True, shuffle_bytes=n) for n in limits)
    assert saved.fingerprint()["order"] != loader.fingerprint()["order"]
    with pytest.raises(ValueError, match="only one has shuffle_bytes=None"):
        loader.load_state_dict(saved.state_dict())
