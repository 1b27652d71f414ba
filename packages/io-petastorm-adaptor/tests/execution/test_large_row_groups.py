"""Row groups that are sorted, or larger than their footers suggest."""

import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from budgets import with_min_bytes
from parquet_files import collect_ids, collect_rows, write_columns

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._dataset.reading.row_group_decoder import RowGroupDecoder
from io_petastorm_adaptor._execution.chunks import Chunk
from io_petastorm_adaptor._order.plan import ShuffledOrder
from io_petastorm_adaptor._order.sizing import Sizing
from io_petastorm_adaptor._parquet.page_ranges import RowGroupPages

ROW_COUNT = 24_000
VALUES = {
    "flat": lambda: np.arange(ROW_COUNT) / 2,
    "lists": lambda: [[row] * (row % 7) for row in range(ROW_COUNT)],
    "text": lambda: [f"row {row}" for row in range(ROW_COUNT)],
}


@pytest.fixture(
    scope="module", params=[(kind, index) for kind in VALUES for index in (False, True)]
)
def sorted_file(request, tmp_path_factory):
    """One row group of ten labels, with small pages."""
    kind, index = request.param
    columns = {
        "label": np.arange(ROW_COUNT) * 10 // ROW_COUNT,
        "id": range(ROW_COUNT),
        "x": VALUES[kind](),
    }
    options = {"data_page_size": 800, "write_batch_size": 100, "use_dictionary": ["label"]}
    path = write_columns(
        tmp_path_factory.mktemp("sorted") / "a", columns, write_page_index=index, **options
    )
    return path, columns["x"]


def create_shuffled_loader(path, **options):
    return ParquetLoader(path, 256, shuffle=True, shuffle_bytes=100_000, **options)


@pytest.mark.slow
def test_sorted_row_group_is_mixed_with_intact_rows(sorted_file):
    path, values = sorted_file
    loader = create_shuffled_loader(path, filters=[("id", "not in", [5, 12_000])])
    batches = list(loader)
    assert min(len(batch["label"].unique()) for batch in batches[:-1]) >= 9
    rows = collect_rows(batches)
    assert all(row["x"] == values[row["id"]] for row in rows)
    assert sorted(row["id"] for row in rows) == [
        n for n in range(ROW_COUNT) if n not in (5, 12_000)
    ]


def test_rank_and_late_resume_decode_few_extra_rows(sorted_file, decoded_cell_counts):
    options = {"columns": ["id", "x"], "shuffle": True, "shuffle_bytes": 48_000}
    shard_row_count = len(collect_ids(ParquetLoader(sorted_file[0], 256, shard=(1, 4), **options)))
    assert 2 * shard_row_count <= sum(decoded_cell_counts) <= 1.5 * 2 * shard_row_count
    loader = ParquetLoader(sorted_file[0], 256, **options)
    list(islice(loader, len(loader) - 1))
    loader.close()
    loader.load_state_dict(loader.state_dict())
    decoded_cell_counts.clear()
    assert len(list(loader)) == 1
    assert sum(decoded_cell_counts) < 2 * ROW_COUNT / 4


@pytest.fixture(scope="module", params=[False, True])
def large_file(request, tmp_path_factory):
    """A million rows in one row group, in pages of about 2,000 rows."""
    rows = np.arange(2**20)
    columns = {"id": rows, "x": rows / 2, "kind": rows * 7_919 % 1_000, "label": rows * 10 >> 20}
    options = {"use_dictionary": False, "data_page_size": 16_000, "write_page_index": request.param}
    return write_columns(tmp_path_factory.mktemp("large") / "a", columns, **options)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 16])
def test_each_rank_decodes_about_its_shard(large_file, decoded_cell_counts, ranks):
    options, delivered_ids = {"shuffle": True, "shuffle_bytes": 8 << 20}, []
    for rank in range(ranks):
        loader = ParquetLoader(large_file, 2**20, shard=(rank, ranks), **options)
        decoded_cell_counts.clear()
        (batch,) = loader
        assert sum(decoded_cell_counts) <= 1.5 * 4 * len(batch["id"])
        assert len(batch["label"][:256].unique()) >= 9
        assert batch["x"].equal(batch["id"].double() / 2)
        assert batch["kind"].equal(batch["id"] * 7_919 % 1_000)
        delivered_ids.append(batch["id"].numpy())
    assert np.array_equal(np.sort(np.concatenate(delivered_ids)), np.arange(2**20))


@pytest.mark.slow
@pytest.mark.parametrize("shard", [None, (1, 3)])
def test_wide_row_group_gives_the_same_rows_with_any_thread_count(tmp_path, shard):
    rows = np.arange(ROW_COUNT)
    columns = {"id": rows, "text": [f"kind {n % 5}" for n in rows], "list": VALUES["lists"]()}
    columns |= {f"x{n}": rows * n for n in range(7)}
    path = write_columns(tmp_path / "a", columns, data_page_size=9_000, write_batch_size=500)
    one, many = (
        collect_rows(create_shuffled_loader(path, num_threads=n, shard=shard)) for n in (1, 5)
    )
    expected = pa.table(columns).to_pylist()
    assert one == many == [expected[row["id"]] for row in one]
    assert len({row["id"] for row in one}) == ROW_COUNT // (shard or (0, 1))[1]


def test_strata_with_unaligned_pages_share_bounded_reads(sorted_file, monkeypatch):
    reads, read = [], RowGroupPages.read

    def record_call(pages, spans, *options):
        reads.append([stop - start for start, stop in spans])
        return read(pages, spans, *options)

    monkeypatch.setattr(RowGroupPages, "read", record_call)
    options = {"columns": ["id"], "shuffle": True, "shuffle_bytes": 16_000, "num_threads": 1}
    assert sorted(
        collect_ids(with_min_bytes(ParquetLoader(sorted_file[0], 256, **options), 0))
    ) == list(range(ROW_COUNT))
    assert 8 * max(map(sum, reads)) <= 3 * 16_000
    assert np.mean([len(spans) for spans in reads if spans]) > 9


@pytest.mark.parametrize(
    ("recorded", "shard_row_count"), [({}, 2**18), ({"slice_bytes": 16 << 10}, 2**16)]
)
@pytest.mark.parametrize("epoch", range(3))
def test_equal_shards_of_a_row_group_end_at_window_boundaries(epoch, recorded, shard_row_count):
    rows = np.array([2**20])
    order = ShuffledOrder(rows, rows * 264, Sizing(None, 264, 65, 1, **recorded), 0, 64 << 20, 2)
    for start in range(0, 2**20, shard_row_count):
        (window,) = order.iter_windows(epoch, [(start, start + shard_row_count)])
        assert sum(row_slice.row_count for row_slice in window.slices) == shard_row_count


@pytest.mark.parametrize("shuffle", [False, True])
def test_row_group_with_an_oversized_page_is_not_streamed(tmp_path, monkeypatch, shuffle):
    texts = [f"{n:0{2_000 if n >= 1_000 else 1}}" for n in range(1_150)]
    options = {"use_dictionary": False, "data_page_size": 100, "write_batch_size": 50}
    for number in range(8):
        write_columns(tmp_path / str(number), {"x": texts}, **options)
    loader = ParquetLoader(tmp_path, 500, shuffle=shuffle, shuffle_bytes=280_000)
    with_min_bytes(loader, 100_000)
    monkeypatch.delattr(RowGroupDecoder, "decode")
    assert sorted(text for batch in loader for text in batch["x"]) == sorted(texts * 8)


LONG = ["a" * 2_000, "b" * 2_000, "c"]
UNDERSTATED = {
    "repeated": lambda: [""] * 32 + LONG * 1_000,
    "in lists": lambda: [LONG[:2], [], None] * 1_000,
    "in structs in lists": lambda: [[{"role": "x", "text": text}] for text in LONG] * 1_000,
    "in maps": lambda: pa.array(
        [[("k", text)] for text in LONG] * 1_000, pa.map_(pa.string(), pa.string())
    ),
    "one among many": lambda: [str(n) if n < 500 else LONG[0] for n in range(3_000)],
    "short, then long": lambda: [f"{n:0{2_000 if n > 20_000 else 1}}" for n in range(22_000)],
}


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", UNDERSTATED)
def test_oversized_window_is_split_with_unchanged_order(tmp_path, monkeypatch, kind, shuffle):
    values = UNDERSTATED[kind]()
    options = {"data_page_size": 100_000, "write_batch_size": 50}
    path = write_columns(tmp_path / "a", {"id": range(len(values)), "x": values}, **options)
    options = {"shuffle": shuffle, "shuffle_bytes": 200_000, "shard": (1, 2), "num_threads": 2}
    expected = collect_rows(ParquetLoader(path, 16, **options))
    sizes, slice_rows = [], Chunk.slice_rows

    def record_call(chunk, start, stop):
        sizes.append(chunk.buffers[1].nbytes)
        return slice_rows(chunk, start, stop)

    monkeypatch.setattr(Chunk, "slice_rows", record_call)
    assert collect_rows(with_min_bytes(ParquetLoader(path, 16, **options), 200_000)) == expected
    assert max(sizes) < 600_000 < len(str(expected)) / 3


def test_long_cells_are_converted_one_batch_at_a_time(tmp_path):
    path = write_columns(tmp_path / "a", {"x": [f"{n:0300000}" for n in range(60)]})
    batches = iter(ParquetLoader(path, 4))
    next(batches)
    tracemalloc.start()
    try:
        second = next(batches)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert list(map(int, (text[-2:] for text in second["x"]))) == [4, 5, 6, 7]
    assert 4 * 300_000 <= allocated_bytes < 8 * 300_000


def test_rows_removed_by_a_filter_are_decoded_in_bounded_batches(tmp_path, decoded_cell_counts):
    rows = np.arange(100_000)
    for group_rows in (2_000, 100_000):
        path = write_columns(tmp_path / "a", {"id": rows, "key": rows % 1_000}, group_rows)
        loader = ParquetLoader(path, 7, filters=[("key", "=", 3)], shuffle_bytes=100_000)
        with_min_bytes(loader, 100_000)
        decoded_cell_counts.clear()
        assert collect_ids(loader) == list(range(3, 100_000, 1_000))
        assert max(decoded_cell_counts) * 8 <= 100_000
