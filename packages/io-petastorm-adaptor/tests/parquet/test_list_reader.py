"""Long lists of numbers are read page by page. pyarrow's own reader is the reference."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from parquet_files import PAGE_CHECKSUMS, collect_rows, write_columns

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._dataset.dataset import Dataset
from io_petastorm_adaptor._parquet import decoding
from io_petastorm_adaptor._parquet.pages import list_reader
from io_petastorm_adaptor._sources.opening import open_source

NUMBERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]
NUMBERS += ["f2"] * (pa.cpp_version_info.major >= 15)
# Written by pyarrow 14, with 6 items a row and 17 a page. Later releases end pages with a row.
ROWS_ACROSS_PAGES = Path(__file__).parents[1] / "data/rows-across-pages.parquet"


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(list_reader, "_MIN_ROW_ITEMS", 0)
    monkeypatch.setattr(list_reader, "_MIN_PAGE_ITEMS", 1)
    monkeypatch.setattr(list_reader, "_MIN_ROW_GROUP_ITEMS", 1)


@pytest.fixture
def pyarrow_columns(monkeypatch):
    """Record the columns of each call that pyarrow decodes."""
    columns, read = [], decoding.decode_with_arrow

    def record_columns(*args):
        columns.extend(args[-1])
        return read(*args)

    monkeypatch.setattr(decoding, "decode_with_arrow", record_columns)
    return columns


def scan_file(path, batch_rows=None, **options):
    dataset = Dataset(open_source(path, None).get_snapshot())
    batches = dataset.scan(
        0, dataset.indices_in_file.tolist(), dataset.names, batch_rows, **options
    )
    table = pa.concat_tables(pa.table(arrays) for arrays, _ in batches)
    table.validate(full=True)
    return table


def assert_read_as_by_pyarrow(path, batch_rows=None):
    ours, theirs = scan_file(path, batch_rows), pq.ParquetFile(path).read()
    for name in theirs.column_names:
        assert ours[name].equals(theirs[name])


def generate_lists(lengths, dtype="i4", distinct=100, nulls=None):
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *lengths], dtype="i4")
    pool = rng.integers(-(2**63), 2**63, distinct).astype(dtype) if "f" not in dtype else None
    items = rng.choice(
        rng.normal(size=distinct).astype(dtype) if pool is None else pool, offsets[-1]
    )
    return pa.ListArray.from_arrays(offsets, items, mask=nulls and pa.array(nulls))


@st.composite
def generate_tables(draw):
    kind = draw(st.sampled_from(["list", "large_list", "fixed", "tensor"]))
    lengths = draw(st.lists(st.sampled_from([0, 1, 2, 7, 8, 9, 70, 600]), min_size=1, max_size=40))
    lengths[0] += 1
    if kind in ("fixed", "tensor"):
        lengths = [lengths[0]] * len(lengths)
    nullable = draw(st.booleans())
    nulls = [nullable and not length and draw(st.booleans()) for length in lengths]
    array = generate_lists(
        lengths, draw(st.sampled_from(NUMBERS)), draw(st.sampled_from([1, 999])), nulls
    )
    item = pa.field("element", array.type.value_type, draw(st.booleans()))
    if kind == "tensor":
        flat = pa.FixedSizeListArray.from_arrays(array.values, lengths[0])
        array = pa.fixed_shape_tensor(item.type, [1, lengths[0]]).wrap_array(flat)
    elif kind == "fixed":
        array = pa.FixedSizeListArray.from_arrays(array.values, type=pa.list_(item, lengths[0]))
    else:
        array = array.cast(pa.list_(item) if kind == "list" else pa.large_list(item))
    table = pa.table([array], schema=pa.schema([pa.field("x", array.type, nullable)]))
    if draw(st.booleans()):
        table = table.add_column(0, "before", [[{"a": n, "b": str(n)} for n in lengths]])
    return table


@pytest.mark.slow
@settings(
    derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    table=generate_tables(),
    batch_rows=st.sampled_from([None, 1, 3, 100]),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["none", "snappy", "zstd"]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "data_page_size": st.sampled_from([300, 1 << 20]),
            "dictionary_pagesize_limit": st.sampled_from([200, 1 << 20]),
            "use_dictionary": st.booleans(),
            "write_batch_size": st.sampled_from([50, 1024]),
            "group_rows": st.sampled_from([7, 100]),
        }
    ),
)
def test_numeric_lists_match_pyarrow(tmp_path, any_size, table, batch_rows, options):
    assert_read_as_by_pyarrow(write_columns(tmp_path / "a", table, **options), batch_rows)


@pytest.mark.slow
@pytest.mark.parametrize("batch_rows", [None, 2_000])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((dtype, {}) for dtype in NUMBERS),
        ("f4", {"use_dictionary": False, "compression": "none", **PAGE_CHECKSUMS}),
        ("f4", {"use_dictionary": False, "use_byte_stream_split": ["x.list.element"]}),
        (
            "i8",
            {"use_dictionary": False, "column_encoding": {"x.list.element": "DELTA_BINARY_PACKED"}},
        ),
        ("i8", {"dictionary_pagesize_limit": 1_000, "compression": "zstd"}),
    ],
)
def test_typical_files_use_the_list_reader(
    tmp_path, pyarrow_columns, dtype, options, version, batch_rows
):
    lengths = [300, 0, 0, 100] * 750
    options = options | {"data_page_size": 40_000 * np.dtype(dtype).itemsize}
    columns = {
        "n": lengths,
        "x": generate_lists(lengths, dtype, 5_000, [False, True, False, False] * 750),
    }
    path = write_columns(tmp_path / "a", columns, data_page_version=version, **options)
    assert_read_as_by_pyarrow(path, batch_rows)
    assert pyarrow_columns == ["n"]


@pytest.mark.parametrize(("batch_rows", "call_count"), [(None, 1), (250, 4)])
def test_pages_of_one_read_are_decompressed_together(
    tmp_path, any_size, monkeypatch, batch_rows, call_count
):
    decompress_pages, page_counts = list_reader.decompress_pages, []

    def decompress_and_count(pages, chunk):
        page_counts.append(len(pages))
        return decompress_pages(pages, chunk)

    monkeypatch.setattr(list_reader, "decompress_pages", decompress_and_count)
    options = {"data_page_size": 1_000, "write_batch_size": 100, "use_dictionary": False}
    path = write_columns(tmp_path / "a", {"x": generate_lists([10] * 1_000)}, **options)
    assert_read_as_by_pyarrow(path, batch_rows)
    assert len(page_counts) == call_count
    assert min(page_counts) > sum(page_counts) // call_count - 3 > 0


@pytest.mark.parametrize("use_dictionary", [False, True])
@pytest.mark.parametrize("batch_rows", [None, 700])
def test_narrow_items_are_widened_a_few_pages_at_a_time(
    tmp_path, any_size, monkeypatch, pyarrow_columns, batch_rows, use_dictionary
):
    decompress_pages, item_counts = list_reader.decompress_pages, []

    def decompress_and_count(pages, chunk):
        item_counts.append(sum(header.value_count for header, _ in pages))
        return decompress_pages(pages, chunk)

    monkeypatch.setattr(list_reader, "decompress_pages", decompress_and_count)
    monkeypatch.setattr(list_reader, "_MAX_NARROW_ITEMS", 1_000)
    lists = generate_lists([0] * 1_500 + [0, 7, 23] * 500, "u1")
    options = {"data_page_size": 1, "write_batch_size": 100, "use_dictionary": use_dictionary}
    assert_read_as_by_pyarrow(write_columns(tmp_path / "a", {"x": lists}, **options), batch_rows)
    assert not pyarrow_columns
    assert max(item_counts) < 2_000


@pytest.mark.parametrize("batch_rows", [None, 1, 7])
def test_rows_across_pages_match_pyarrow(any_size, pyarrow_columns, batch_rows):
    assert_read_as_by_pyarrow(ROWS_ACROSS_PAGES, batch_rows)
    assert not pyarrow_columns


@pytest.mark.parametrize("batch_rows", [None, 1, 7])
def test_only_the_column_with_a_null_item_falls_back_to_pyarrow(
    tmp_path, any_size, pyarrow_columns, batch_rows
):
    def insert_null(row):
        return [[1, None] if n == row else [n] * 20 for n in range(100)]

    # To pyarrow, the name "s.late" also means the struct's field.
    columns = {"s": [{"late": n, "b": 1} for n in range(100)], "s.late": insert_null(99)}
    columns |= {"sound": insert_null(None), "middle": insert_null(50)}
    options = {"data_page_size": 100, "write_batch_size": 100, "use_dictionary": False}
    assert_read_as_by_pyarrow(write_columns(tmp_path / "a", columns, **options), batch_rows)
    assert sorted(pyarrow_columns) == ["middle", "s", "s.late"]


def test_null_items_in_the_footer_skip_the_list_reader(tmp_path, any_size, monkeypatch):
    monkeypatch.setattr(list_reader, "ListReader", pytest.fail)
    assert_read_as_by_pyarrow(
        write_columns(tmp_path / "a", {"x": [[1.0, 2.0]] * 9 + [[3.0, None]]})
    )


@pytest.mark.parametrize(("cores", "threads"), [(2, True), (8, False), (8, True)])
def test_many_columns_use_pyarrow_with_many_threads(
    tmp_path, any_size, pyarrow_columns, monkeypatch, cores, threads
):
    monkeypatch.setattr(pa, "cpu_count", lambda: cores)
    scan_file(
        write_columns(tmp_path / "a", dict.fromkeys("abcdef", generate_lists([5] * 9))),
        threads=threads,
    )
    assert len(pyarrow_columns) == (6 if (cores, threads) == (8, True) else 0)


@pytest.mark.parametrize(("levels", "word"), [(b"\xec", "more"), (b"\xfe", "fewer")])
def test_corrupt_row_count_raises(tmp_path, any_size, levels, word):
    path = write_columns(tmp_path / "a", {"x": [[7] * 4] * 2}, compression="none")
    valid_levels = b"\x03\xee"  # Eight repetition levels: 0, 1, 1, 1, 0, 1, 1, 1.
    assert path.read_bytes().count(valid_levels) == 1
    path.write_bytes(path.read_bytes().replace(valid_levels, valid_levels[:-1] + levels))
    with pytest.raises(OSError, match=f"{word} rows than the footer"):
        scan_file(path)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([2] * 200_000, {}),
        ([100] * 100, {}),
        ([100] * 5_000, {"compression": "gzip"}),
        ([100] * 5_000, {"data_page_size": 1_000}),
    ],
)
def test_slower_layouts_use_pyarrow(tmp_path, pyarrow_columns, lengths, options):
    assert_read_as_by_pyarrow(
        write_columns(tmp_path / "a", {"x": generate_lists(lengths)}, **options)
    )
    assert pyarrow_columns == ["x"]


def test_oversized_page_is_not_decompressed_for_a_small_batch(
    tmp_path, pyarrow_columns, monkeypatch
):
    path = write_columns(tmp_path / "a", {"x": generate_lists([1_000] * 1_000, distinct=1)})
    assert_read_as_by_pyarrow(path)
    assert_read_as_by_pyarrow(path, 200)
    assert not pyarrow_columns
    monkeypatch.setattr(list_reader, "decompress_pages", pytest.fail)
    assert_read_as_by_pyarrow(path, 100)
    assert pyarrow_columns == ["x"]


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"shuffle": True, "shuffle_bytes": 999}]
)
@pytest.mark.parametrize("lengths", [[9] * 200, [0, 3, 17, 40] * 50])
def test_batches_are_equal_with_and_without_the_list_reader(
    tmp_path, monkeypatch, request, lengths, options
):
    path = write_columns(
        tmp_path / "a", {"n": range(200), "x": generate_lists(lengths)}, 60, data_page_size=200
    )
    options = options | {"filters": [("n", "!=", 70)]}
    expected = collect_rows(ParquetLoader(path, 16, **options))
    request.getfixturevalue("any_size")
    batches = list(ParquetLoader(path, 16, **options))
    assert collect_rows(batches) == expected


def test_extra_rows_from_pyarrow_raise():
    def append_row(_):
        return iter([pa.record_batch([[1, 2, 3]], ["x"])])

    with pytest.raises(OSError, match="more rows than the footer"):
        list(list_reader._iter_combined_batches({}, append_row, ["x"], 2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_corrupt_pages_raise_or_match_pyarrow(tmp_path, any_size, version, compression):
    options = {"data_page_size": 100, "write_batch_size": 64, "dictionary_pagesize_limit": 200}
    columns = {"x": generate_lists([30, 0, 9, 14] * 5, distinct=70)}
    path = write_columns(
        tmp_path / "a", columns, compression=compression, data_page_version=version, **options
    )
    valid_levels, rng = path.read_bytes(), random.Random(0)
    size = pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    for _ in range(300):
        damaged = bytearray(valid_levels)
        damaged[4 + rng.randrange(size)] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            ours = scan_file(path)["x"]
        except (OSError, ValueError):
            continue
        # Damage to a field that only pyarrow looks at leaves the values whole.
        assert ours.to_pylist() == columns["x"].to_pylist() or ours.equals(pq.read_table(path)["x"])


@pytest.mark.skipif(not PAGE_CHECKSUMS, reason="pyarrow 14 writes no checksums")
def test_checksums_are_verified(tmp_path):
    options = {"use_dictionary": False, "compression": "none", **PAGE_CHECKSUMS}
    path = write_columns(tmp_path / "a", {"x": generate_lists([100, 200] * 2_000)}, **options)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(OSError, match="checksum"):
        list(ParquetLoader(path, 100))
