"""Files from several writers, whose schemas differ."""

import datetime
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parquet_files import (
    collect_ids,
    collect_rows,
    expect_deferred_error,
    read_single_batch,
    write_columns,
)

from io_petastorm_adaptor import ParquetLoader

NOON = datetime.datetime(2024, 1, 2, 12)
UTC_NOON = NOON.replace(tzinfo=datetime.timezone.utc)
NULLS = [pa.nulls(2), pa.nulls(2, pa.float64()), pa.nulls(2, pa.int32())]

# For each column, the ways in which a shard may have it. It may also be missing.
COLUMN_VARIANTS = {
    "count": [
        *(
            pa.array([1, 100], data_type)
            for data_type in ("int8", "uint8", "int32", "uint32", "int64")
        ),
        pa.array([1, None], "uint64"),
        pa.array([True, False]),
    ],
    "amount": [pa.array([1, None]), pa.array([0.5, 2], "float32"), pa.array([0.1, None])],
    "price": [
        pa.array([Decimal("1.5"), None]),
        pa.array([Decimal("1234567890123.125"), Decimal(1)]),
        pa.array([2**62, 3]),
    ],
    "text": [
        *(pa.array(["a", None], data_type) for data_type in (pa.string(), pa.large_string())),
        pa.array(["b", "c"]).dictionary_encode(),
        *NULLS,
    ],
    "at": [
        pa.array([UTC_NOON, None], pa.timestamp(unit, zone))
        for unit, zone in [("ms", "UTC"), ("us", "+00:00"), ("ns", "Europe/Paris"), ("us", None)]
    ],
    "day": [pa.array([NOON.date(), None]), pa.array([NOON, NOON], pa.timestamp("ms"))],
    "tokens": [
        pa.array([[1], []], pa.list_(pa.int32())),
        pa.array([[1, 2], [3, 4]], pa.list_(pa.int64(), 2)),
        pa.array([[], []]),
        pa.array([[2**40], None], pa.large_list(pa.int64())),
    ],
    "user": [
        pa.array([{"age": 1}, None]),
        pa.array([{"name": "a", "age": 2.5}] * 2),
        pa.array([{"name": None, "since": UTC_NOON}] * 2),
    ],
    "events": [
        pa.array([[{"item": 1}], []], pa.list_(pa.struct({"item": pa.int16()}))),
        pa.array([[{"kind": "a", "item": 2**40}, None], None]),
    ],
}


def write_with_duckdb(table, path):
    with pytest.importorskip("duckdb").connect(config={"threads": 1}) as connection:
        connection.from_arrow(table).write_parquet(str(path))


WRITERS = [
    pq.write_table,
    lambda table, path: pytest.importorskip("pandas") and table.to_pandas().to_parquet(path),
    lambda table, path: pytest.importorskip("polars").from_arrow(table).write_parquet(path),
    write_with_duckdb,
]


def normalize_value(value):
    """Normalize what depends only on the type: a timestamp's zone and the case of names."""
    if isinstance(value, dict):
        return {key.lower(): normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(normalize_value, value))
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return value


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_schemas_are_unified_like_duckdb(tmp_path, seed):
    duckdb, rng = pytest.importorskip("duckdb"), random.Random(seed)
    for index, writer in enumerate(rng.sample(WRITERS, 4)):
        names = rng.sample(list(COLUMN_VARIANTS), len(COLUMN_VARIANTS) - 2 * bool(index))
        change_case = str.upper if index and rng.random() < 0.2 else str
        columns = {change_case(name): rng.choice(COLUMN_VARIANTS[name]) for name in names}
        writer(pa.table({"id": [2 * index, 2 * index + 1], **columns}), tmp_path / str(index))
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        query = f"FROM read_parquet('{tmp_path}/*', union_by_name = true) ORDER BY id"
        expected = pa.table(connection.sql(query)).to_pylist()
    rows = collect_rows(ParquetLoader(tmp_path, 3, dtypes=dict.fromkeys(COLUMN_VARIANTS, object)))
    assert normalize_value(rows) == normalize_value(expected)


def test_different_time_zones_keep_instants(tmp_path):
    for index, zone in enumerate(["UTC", "+00:00", "Europe/Paris"]):
        write_columns(tmp_path / str(index), {"at": pa.array([UTC_NOON], pa.timestamp("us", zone))})
    assert read_single_batch(tmp_path, time_unit="s")["at"].tolist() == [UTC_NOON.timestamp()] * 3


def test_names_differing_by_case_in_one_file_stay_distinct(tmp_path):
    write_columns(tmp_path / "0", {"x": [1.0], "X": [2.0], "id": [0]})
    write_columns(tmp_path / "1", {"X": [3.0], "ID": [1]})
    assert collect_rows(ParquetLoader(tmp_path, fill_nulls={"x": 0})) == [
        {"x": 1, "X": 2, "id": 0},
        {"x": 0, "X": 3, "id": 1},
    ]
    assert read_single_batch(tmp_path, columns=["ID"])["ID"].tolist() == [0, 1]


def test_values_outside_common_type_are_reported_before_first_batch(tmp_path):
    write_columns(tmp_path / "0", {"x": [0.5], "y": [-1]})
    write_columns(tmp_path / "1", {"x": [1], "y": np.array([1], "u8")})
    write_columns(tmp_path / "2", {"x": [2**53 + 1], "y": np.array([2**63], "u8")})
    message = r"(?s)/2: column 'x' is int64.*/2: column 'y' is uint64"
    with expect_deferred_error(ValueError, message):
        read_single_batch(tmp_path)


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["0.1", "0.00001", "1.0E-7", "1e-08", "2"], [0.1, 1e-5, 1e-7, 1e-8, 2.0]),
        (["1", "NULL"], [1, None]),
        (["a", "NULL"], ["a", "NULL"]),
        (["1e5", "2e3"], ["1e5", "2e3"]),
        (["0.5", "0.12345678901234567890123"], ["0.5", "0.12345678901234567890123"]),
    ],
)
def test_partition_type_is_inferred_from_directory_names(tmp_path, texts, values):
    files = [write_columns(tmp_path / f"key={text}" / "a", {"id": [0]}) for text in texts]
    assert repr(read_single_batch(files, dtypes={"key": object})["key"]) == repr(values)


def write_patched_footer(path, columns, *replacements):
    """Write a file that pyarrow cannot produce, by replacing bytes of its footer's Thrift."""
    data = write_columns(path, columns, store_schema=False).read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[start:-8]
    for old, new in replacements:
        assert old in footer
        footer = footer.replace(old, new, 1)
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    return path


def test_enum_loads_as_text(tmp_path):
    columns = {"suit": [b"hearts", b"clubs"], "hand": [[b"ace"], []], "raw": [b"a", b"b"]}
    enums = [(name + b"\0", name + b"\x25\x08\0") for name in (b"\x04suit", b"\x07element")]
    path = write_patched_footer(tmp_path / "a", columns, *enums)
    rows = collect_rows(ParquetLoader(path, filters=[("suit", "=", "hearts")]))
    assert rows == [{"suit": "hearts", "hand": ["ace"], "raw": b"a"}]


EMPTY_GROUP = b"\x15\x04\0\x35\x02\x18\x06nested\x15\0\0"


def test_top_level_group_without_leaves_is_omitted(tmp_path):
    longer, added = (b"\x19\x2c", b"\x19\x3c"), (b"schema\x15\x02\0", b"schema" + EMPTY_GROUP)
    path = write_patched_footer(tmp_path / "a", {"id": [0, 1]}, longer, added)
    assert "nested" in pq.read_schema(path).names
    assert collect_rows(ParquetLoader(path)) == [{"id": 0}, {"id": 1}]


def test_nested_group_without_leaves_raises(tmp_path):
    longer, added = (b"\x19\x4c", b"\x19\x5c"), (b"user\x15\x02\0", b"user" + EMPTY_GROUP)
    path = write_patched_footer(tmp_path / "a", {"user": [{"age": 1}], "id": [0]}, longer, added)
    with pytest.raises(ValueError, match=r"'user' .* holds a group without fields"):
        ParquetLoader(path)
    assert collect_ids(ParquetLoader(path, columns=["id"])) == [0]


def test_overflowing_duckdb_deltas_raise_with_hint(tmp_path):
    duckdb = pytest.importorskip("duckdb")
    wide = "(hash(id) % 4294967296)::BIGINT - 2147483648"
    query = f"SELECT id::INT id, ({wide})::INT noise FROM range(5000) AS rows(id)"
    with duckdb.connect() as connection:
        connection.execute(f"COPY ({query}) TO '{tmp_path}/a' (FORMAT parquet, parquet_version v2)")
    with pytest.raises(OSError, match=r"/a: .*\['noise'\] with 33 bits.*parquet_version v1"):
        ParquetLoader(tmp_path)
    assert collect_ids(ParquetLoader(tmp_path, 5_000, columns=["id"])) == list(range(5_000))


@pytest.mark.parametrize("columns", [None, ["year"], ["Year"]])
def test_stored_column_does_not_hide_partition_in_other_case(tmp_path, columns):
    write_columns(tmp_path / "year=2020" / "a", {"Year": [1999]})
    both = {"Year": 1999, "year": 2020}
    expected = {name: both[name] for name in columns or both}
    assert collect_rows(ParquetLoader(tmp_path, columns=columns)) == [expected]
