"""Decoding page ranges and fetched column chunks, with pyarrow as the reference."""

import datetime
import decimal
import os
import random
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from parquet_files import PAGE_CHECKSUMS, collect_ids, collect_rows, write_columns

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._dataset.reading.cursors import PageRangeCursor
from io_petastorm_adaptor._dataset.unification import cast_array
from io_petastorm_adaptor._order.plan import RowGroupSlice
from io_petastorm_adaptor._parquet import sizes
from io_petastorm_adaptor._parquet.decoding import decode_columns
from io_petastorm_adaptor._parquet.page_ranges import RowGroupPages
from io_petastorm_adaptor._parquet.pages.pages import UnsupportedPageLayoutError
from io_petastorm_adaptor._parquet.reading import ChunkLayout
from io_petastorm_adaptor._parquet.schema import FileSchema, OpenFile
from io_petastorm_adaptor._storage.byte_ranges import LocalRangeReader
from io_petastorm_adaptor._storage.file_info import FileInfo
from io_petastorm_adaptor._utils.threads import ByteSemaphore, ThreadPool

DATA = Path(__file__).parents[1] / "data"
ROW_COUNT = 120
TEXT = st.sampled_from([pa.string(), pa.large_string(), pa.binary()])
LEAVES = TEXT | st.sampled_from(
    [
        *(pa.bool_(), pa.uint8(), pa.int64(), pa.float32(), pa.decimal128(12, 2), pa.binary(2)),
        *(pa.timestamp("ms", "Europe/Paris"), pa.duration("s"), pa.date32()),
    ]
)
TYPES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(pa.list_, inner),
        st.builds(pa.large_list, inner),
        st.builds(pa.map_, st.just(pa.string()), inner),
        st.builds(lambda a, b: pa.struct({"a": a, "b.c": b}), inner, inner),
    ),
    max_leaves=4,
)
WRITER = st.fixed_dictionaries(
    {
        "compression": st.sampled_from(["none", "snappy", "zstd", "gzip", "lz4"]),
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "write_batch_size": st.sampled_from([3, 17]),
        "dictionary_pagesize_limit": st.sampled_from([20, 1 << 20]),
        "use_dictionary": st.booleans(),
        "write_page_index": st.booleans(),
    }
)


def generate_value(data_type, rng):
    if rng.random() < 0.15:
        return None
    count, number = rng.choice([0, 1, 2, 5]), rng.randrange(9)
    if pa.types.is_map(data_type):
        return [(str(key), generate_value(data_type.item_type, rng)) for key in range(count)]
    if pa.types.is_struct(data_type):
        return {field.name: generate_value(field.type, rng) for field in data_type}
    if data_type.num_fields:
        return [generate_value(data_type.value_type, rng) for _ in range(count)]
    special = {
        pa.bool_(): number > 4,
        pa.decimal128(12, 2): decimal.Decimal(number),
        pa.date32(): datetime.date(2020, 1, 1 + number),
        pa.binary(2): b"%02d" % number,
    }
    return special.get(
        data_type,
        "text" * number if "string" in str(data_type) or "binary" in str(data_type) else number,
    )


def assert_row_ranges_match(path, rng, step_bytes=1 << 20, buffer_bytes=1 << 20):
    """Read interleaved slices of the first row group as a pass does, also out of order."""
    with pa.OSFile(str(path)) as source:
        parquet = pq.ParquetFile(source, coerce_int96_timestamp_unit="us")
        schema, expected = FileSchema(parquet.schema_arrow), parquet.read_row_group(0)
        names, rows = expected.column_names, len(expected)
        pages = RowGroupPages(
            parquet.metadata, schema, 0, names, lambda _: LocalRangeReader(source), ThreadPool(0)
        )
        options = (
            lambda _: LocalRangeReader(source),
            "us",
            step_bytes,
            ByteSemaphore(1),
            ThreadPool(0),
        )
        cursor = PageRangeCursor(
            pages, lambda spans: pages.read(spans, *options), None, buffer_bytes
        )
        edges = [0, *sorted(rng.sample(range(1, rows), min(11, rows - 1))), rows]
        for turn in (1, 2, 3, 0, 2):
            slices = [
                RowGroupSlice(0, *edges[n : n + 2], rows) for n in range(turn, len(edges) - 1, 4)
            ]
            batches = list(cursor.read(slices)) if slices else []
            for name in names if slices else ():
                actual = pa.chunked_array(
                    [cast_array(one[name], schema.types[name]) for one in batches]
                )
                actual.validate(full=True)
                assert_same(actual, pa.concat_tables(expected[a:b] for _, a, b, _ in slices)[name])


def assert_same(actual, expected):
    assert actual.type == expected.type
    assert actual.equals(expected) or repr(actual.to_pylist()) == repr(
        expected.to_pylist()
    )  # For NaN.


def assert_synthetic_file_matches(path, names):
    data, metadata = pa.py_buffer(path.read_bytes()), pq.read_metadata(path)
    schema = FileSchema(pq.ParquetFile(path, coerce_int96_timestamp_unit="us").schema_arrow)
    groups = range(metadata.num_row_groups)
    layout = ChunkLayout(FileInfo(str(path), len(data)), metadata, schema, groups, names)
    synthetic_file = layout.open_buffers([data[start:stop] for start, stop in layout.ranges])
    actual, expected = (
        pa.Table.from_batches(decode_columns(opened, opened.schema.select_leaves(names), "us"))
        for opened in (synthetic_file, OpenFile(pa.BufferReader(data), metadata, schema, groups))
    )
    for name in names:
        assert_same(actual[name], expected[name])


@pytest.mark.slow
@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(TYPES, WRITER, st.sampled_from([50, 1 << 20]), st.sampled_from([0, 300, 1 << 20]))
def test_row_ranges_of_any_type_match_pyarrow(
    tmp_path, monkeypatch, data_type, options, step_bytes, buffer_bytes
):
    monkeypatch.setattr(sizes, "_SMALL_TEXT_BYTES", 0)
    rng = random.Random(0)
    columns = {
        "id": range(ROW_COUNT),
        "x": pa.array([generate_value(data_type, rng) for _ in range(ROW_COUNT)], data_type),
    }
    path = write_columns(tmp_path / "a", columns, data_page_size=30, **options)
    assert_row_ranges_match(path, rng, step_bytes, buffer_bytes)
    assert_synthetic_file_matches(path, ["x"])


@settings(
    derandomize=True,
    max_examples=50,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    LEAVES | st.builds(lambda data_type: pa.struct({"a": data_type}), LEAVES),
    WRITER,
    st.sampled_from([1, 5, 300]),
    st.sampled_from(["required", "optional", "nulls", "uncounted nulls"]),
    st.booleans(),
    st.sampled_from([500, 3_000]),
)
def test_row_ranges_inside_pages_match_pyarrow(
    tmp_path, data_type, options, longest_run, nulls, checksums, page_rows
):
    rng = random.Random(longest_run)
    choices = [
        one for one in (generate_value(data_type, rng) for _ in range(40)) if "None" not in str(one)
    ]
    choices += [None] * ("nulls" in nulls)
    runs = ([rng.choice(choices)] * rng.randint(1, longest_run) for _ in range(3_000))
    values = list(islice(chain.from_iterable(runs), 3_000))
    table = pa.table([values], pa.schema([pa.field("x", data_type, nulls != "required")]))
    options |= {"write_batch_size": page_rows, "write_statistics": nulls != "uncounted nulls"}
    options |= {"data_page_size": 1} | (PAGE_CHECKSUMS if checksums else {})
    pq.write_table(table, tmp_path / "a", **options)
    assert_row_ranges_match(tmp_path / "a", rng, buffer_bytes=0)


@pytest.mark.parametrize("encoding", ["BYTE_STREAM_SPLIT", "DELTA_BINARY_PACKED"])
def test_row_ranges_in_other_encodings_match_pyarrow(tmp_path, encoding):
    values = np.arange(3_000, dtype="f4" if "SPLIT" in encoding else "i4")
    path = write_columns(
        tmp_path / "a", {"x": values}, use_dictionary=False, column_encoding=encoding
    )
    assert_row_ranges_match(path, random.Random(0), buffer_bytes=0)


def test_row_ranges_from_early_arrow_match_pyarrow(tmp_path):
    path = write_columns(tmp_path / "a", {"id": np.arange(3_000)}, data_page_version="1.0")
    writer = pq.read_metadata(path).created_by.encode()
    early = b"parquet-cpp version 1.5.1".ljust(len(writer))
    path.write_bytes(path.read_bytes().replace(writer, early))
    assert_row_ranges_match(path, random.Random(0), buffer_bytes=0)


@pytest.mark.skipif(not PAGE_CHECKSUMS, reason="pyarrow 14 writes no checksums")
def test_ranges_in_one_oversized_page_decode_it_once(tmp_path, decoded_cell_counts):
    path = write_columns(tmp_path / "a", {"id": range(ROW_COUNT)})
    assert_row_ranges_match(path, random.Random(0), step_bytes=8 * ROW_COUNT - 1, buffer_bytes=0)
    assert sum(decoded_cell_counts) == 5 * ROW_COUNT  # Each of the five reads has three ranges.


@pytest.mark.skipif(not PAGE_CHECKSUMS, reason="pyarrow 14 writes no checksums")
def test_partly_read_page_has_its_checksum_verified(tmp_path):
    options = {"use_dictionary": False, "compression": "none", **PAGE_CHECKSUMS}
    path = write_columns(tmp_path / "a", {"id": np.arange(9_000)}, **options)
    path.write_bytes(path.read_bytes().replace(np.int64(4_321).tobytes(), b"damaged!", 1))
    for rank in range(3):
        loader = ParquetLoader(path, 100, shuffle_bytes=2_000, shard=(rank, 3))
        with pytest.raises(OSError, match=r"(?i)checksum"):
            list(loader)


def test_arrow_only_types_match_pyarrow(tmp_path):
    vectors = pa.FixedSizeListArray.from_arrays(np.arange(ROW_COUNT * 6), 6)
    words = pa.array(["a", "b", None] * (ROW_COUNT // 3))
    columns = {
        "fixed": vectors,
        "tensor": pa.fixed_shape_tensor(pa.int64(), [2, 3]).wrap_array(vectors),
        "category": words.dictionary_encode(),
        "categories": pa.ListArray.from_arrays(range(ROW_COUNT + 1), words.dictionary_encode()),
        "nothing": pa.nulls(ROW_COUNT),
    }
    if pa.cpp_version_info.major >= 21:
        columns |= {
            "view": words.cast(pa.string_view()),
            "json": pa.array(["1"] * ROW_COUNT, pa.json_()),
        }
    path = write_columns(tmp_path / "a", columns, data_page_size=30, write_batch_size=7)
    assert_row_ranges_match(path, random.Random(0))
    assert_synthetic_file_matches(path, list(columns))
    options = {"filters": [("category", "=", "a")], "shuffle": True, "shuffle_bytes": 999}
    assert len(collect_rows(ParquetLoader(path, 7, **options))) == ROW_COUNT // 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_nested_dictionaries_load(tmp_path, shuffle):
    words = pa.array(["a", "b", None] * 400).dictionary_encode()
    columns = {
        "id": pa.array(range(1200)),
        "struct": pa.StructArray.from_arrays([words, pa.array(["x" * 999] * 1200)], ["a", "b"]),
        "list": pa.ListArray.from_arrays(range(1201), words),
    }
    options = {"dtypes": {"struct": object, "list": object}, "shuffle_bytes": 50_000}
    rows = collect_rows(
        ParquetLoader(write_columns(tmp_path / "a", columns), 100, shuffle=shuffle, **options)
    )
    assert sorted(rows, key=lambda row: row["id"]) == pa.table(columns).to_pylist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_dictionaries_that_jointly_overflow_their_index_type_load(tmp_path, shuffle):
    codes = pa.array(np.arange(200) % 50, pa.int8())
    names = [[f"{group}-{n}" for n in range(50)] for group in range(3)]
    column = pa.chunked_array([pa.DictionaryArray.from_arrays(codes, some) for some in names])
    loader = ParquetLoader(write_columns(tmp_path / "a", {"x": column}, 200), 64, shuffle=shuffle)
    assert sorted(row["x"] for row in collect_rows(loader)) == sorted(column.to_pylist())


@pytest.mark.parametrize("seed", range(5))
def test_rows_across_pages_match_pyarrow(seed):
    assert_row_ranges_match(DATA / "rows-across-pages.parquet", random.Random(seed))


@pytest.mark.slow
def test_files_of_other_writers_match_pyarrow():
    paths = sorted((DATA / "spark").glob("[lmnt]*/*.parquet"))
    if "EXTERNAL_FIXTURES" in os.environ:
        paths += sorted(Path(os.environ["EXTERNAL_FIXTURES"]).glob("parquet-testing/*.parquet"))
    for path in paths:
        try:
            parquet = pq.ParquetFile(path)
            schema = FileSchema(parquet.schema_arrow)
            opened = OpenFile(pa.BufferReader(path.read_bytes()), parquet.metadata, schema, [0])
            list(decode_columns(opened, schema.leaf_indices_by_column, "us"))
        except (OSError, ValueError, pa.ArrowException):
            assert DATA not in path.parents
            continue  # It cannot be read from its beginning either.
        assert_synthetic_file_matches(path, schema.arrow.names[::-1])
        if path.name != "int96_from_spark.parquet":  # pyarrow gets its last time wrong.
            assert_row_ranges_match(path, random.Random(0))


def test_unsupported_page_layout_falls_back_to_a_stream(tmp_path, monkeypatch):
    path = write_columns(
        tmp_path / "a", {"id": range(3_000)}, data_page_size=100, write_batch_size=50
    )
    options = {"shuffle": True, "shuffle_bytes": 6_000, "filters": [("id", "!=", 7)]}
    expected = collect_ids(ParquetLoader(path, 64, **options))

    def refuse(*_):
        raise UnsupportedPageLayoutError

    monkeypatch.setattr(RowGroupPages, "__init__", refuse)
    assert collect_ids(ParquetLoader(path, 64, **options)) == expected
