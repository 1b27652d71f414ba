"""`filters` and `split`."""

import datetime
import math
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from parquet_files import collect_ids, collect_rows, expect_deferred_error, write_columns

from io_petastorm_adaptor import HashSplit, ParquetLoader


@pytest.fixture
def table(tmp_path):
    for day in range(3):
        rows = np.arange(40) + 40 * day
        columns = {"id": rows, "third": rows % 3, "user": [{"age": row // 2} for row in rows]}
        write_columns(tmp_path / f"day=2024-01-0{day + 1}" / "part", columns, 10)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("filters", "predicate"),
    [
        ([("third", "=", 1)], lambda i: i % 3 == 1),
        ([("day", ">", "2024-01-01"), ("id", "<", 95)], lambda i: 40 <= i < 95),
        (
            [[("day", "=", datetime.date(2024, 1, 1))], [("id", "in", {50})]],
            lambda i: i < 40 or i == 50,
        ),
        ([("day", "not in", ["2024-01-02"])], lambda i: not 40 <= i < 80),
        ([("day", "=", "1999-01-01")], lambda i: False),
        ([("id", "in", [])], lambda i: False),
        ([], lambda i: True),
        (pc.field("day") == datetime.date(2024, 1, 3), lambda i: i >= 80),
        (
            (pc.field("day") == datetime.date(2024, 1, 3)) | (pc.field("id") < 5),
            lambda i: not 5 <= i < 80,
        ),
        (pc.field("user", "age") == 7, lambda i: i // 2 == 7),
        (pc.field("id") * 2 > pc.field("third") + 200, lambda i: i * 2 > i % 3 + 200),
    ],
)
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_bytes": 70}])
def test_filters_keep_exactly_their_rows(table, filters, predicate, options):
    expected = list(filter(predicate, range(120)))
    loaders = [
        ParquetLoader(table, 1, columns=["id"], filters=filters, shard=(rank, 2), **options)
        for rank in range(2)
    ]
    assert sorted(collect_ids(loaders[0]) + collect_ids(loaders[1])) == expected
    assert sum(map(len, loaders)) == len(expected)


def test_pruned_partitions_and_row_groups_are_never_read(table):
    (table / "day=2024-01-03" / "part").write_bytes(b"still being written")
    path = table / "day=2024-01-01" / "part"
    data, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(0)
    data[chunk.dictionary_page_offset : chunk.data_page_offset] = b"\xff" * (
        chunk.data_page_offset - chunk.dictionary_page_offset
    )
    path.write_bytes(data)
    filters = [("day", "<", "2024-01-03"), ("id", ">=", 35)]
    assert collect_ids(ParquetLoader(table, 8, filters=filters)) == list(range(35, 80))


def test_statistics_do_not_hide_nans(tmp_path):
    path = write_columns(tmp_path / "a", {"id": [0, 1], "x": [1.0, math.nan]})
    for filters in ([("x", "!=", 1.0)], ~(pc.field("x") < 5), pc.field("x").is_nan()):
        assert collect_ids(ParquetLoader(path, filters=filters)) == [1]
    assert collect_ids(ParquetLoader(path, filters=[("x", "<", 5)])) == [0]


def test_filter_can_exclude_nulls_and_files_without_column(tmp_path):
    write_columns(tmp_path / "a", {"id": [0]})
    write_columns(tmp_path / "b", {"id": [1, 2], "label": [None, 1]})
    assert collect_ids(ParquetLoader(tmp_path, filters=pc.field("label").is_valid())) == [2]
    assert collect_ids(
        ParquetLoader(tmp_path, columns=["id"], filters=pc.field("label").is_null())
    ) == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ([("thrid", "=", 1)], "did you mean 'third'"),
        (pc.field("thrid") == 1, "thrid.*There are: id, third"),
        ([("id", "~", 1)], "operator '~'"),
        ([("id", "=", "one")], "'id', which is int64, with 'one'"),
        ([("id", "in", 1)], "needs a list"),
        ([("user", "=", 1)], "single values.*pc.field"),
        (pc.field(0) == 1, "does not fit the data"),
        ([("day", "=", "Monday")], "'day', which is date32"),
        ([("id", "=", None)], "is_null"),
        (pc.field("id") == "one", "does not fit the data"),
        (pc.field("id") + 1, "not true or false"),
        ("id > 3", "pyarrow expression"),
        (("id", ">", 3), "a list of"),
    ],
)
def test_invalid_filters_raise(table, filters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ParquetLoader(table, filters=filters)


@pytest.mark.parametrize("key", [lambda n: n - 500, "user-{}".format])
def test_hash_split_depends_only_on_key(tmp_path, key):
    def collect_keys(path, *bounds, **options):
        loader = ParquetLoader(path, 500, split=HashSplit("key", *bounds), **options)
        return {key(row % 1_000) for row in collect_ids(loader)}

    keys = pa.array([key(row % 1_000) for row in range(3_000)])
    path = write_columns(tmp_path / "a", {"id": range(3_000), "key": keys}, 700)
    train, valid = collect_keys(path, 0, 0.9, shuffle=True, seed=3), collect_keys(path, 0.9, 1)
    assert (len(train | valid), train & valid) == (1_000, set())
    assert 70 < len(valid) < 130
    assert collect_keys(path, 0.9, 1, 1) != valid
    other_type = pa.int16() if keys.type == pa.int64() else pa.large_string()
    rewritten = {"id": range(999, -1, -1), "key": keys[:1_000][::-1].cast(other_type)}
    assert collect_keys(write_columns(tmp_path / "b", rewritten), 0.9, 1) == valid


def test_hash_split_matches_released_rows(tmp_path):
    path = write_columns(tmp_path / "a", {"id": range(12), "name": list("abcdefghijkl")})
    assert collect_ids(ParquetLoader(path, split=HashSplit("id", 0, 0.5))) == [1, 4, 5, 6, 7, 11]
    assert collect_ids(ParquetLoader(path, split=HashSplit("name", 0, 0.5))) == [
        0,
        2,
        3,
        4,
        5,
        8,
        9,
    ]


@pytest.mark.parametrize("key", ["id", "store"])
def test_inverted_split_selects_all_other_rows(tmp_path, key):
    for store in range(20):
        write_columns(tmp_path / f"store={store}" / "a", {"id": range(5 * store, 5 * store + 5)})
    fold = HashSplit(key, 0.25, 0.5, seed=3)
    inside, outside = (ParquetLoader(tmp_path, 100, split=split) for split in (fold, ~fold))
    assert 0 < inside.num_rows < outside.num_rows
    assert sorted(collect_ids(inside) + collect_ids(outside)) == list(range(100))
    assert ~fold != fold == ~~fold
    with pytest.raises(ValueError, match=r"other rows.*~HashSplit"):
        outside.load_state_dict(inside.state_dict())


def test_invalid_split_raises(table):
    with pytest.raises(ValueError, match="start < stop <= 1"):
        HashSplit("id", 0, 90)
    with pytest.raises(ValueError, match="use integers, strings or bytes"):
        ParquetLoader(table, split=HashSplit("user", 0, 1))
    with pytest.raises(ValueError, match="did you mean 'id'"):
        ParquetLoader(table, split=HashSplit("ID", 0, 1))


def test_stored_column_takes_precedence_over_partition(tmp_path):
    for row, code in enumerate(["100", "12", "9"]):
        at = datetime.datetime(2024, 1, row + 1, 12)
        columns = {"id": [row], "code": [code], "at": [at]}
        write_columns(tmp_path / f"at={at.date()}" / f"code={code}" / "part", columns)
    for filters, expected in [
        ([("code", "<", "5")], [0, 1]),
        ([("code", "=", "abc")], []),
        ([("at", ">", datetime.datetime(2024, 1, 2, 6))], [1, 2]),
        (pc.field("at") > datetime.date(2024, 1, 2), [1, 2]),
    ]:
        assert collect_ids(ParquetLoader(tmp_path, filters=filters)) == expected, filters


def test_file_outside_partition_directories_is_not_pruned(tmp_path):
    write_columns(tmp_path / "day=2" / "part", {"id": [0]})
    write_columns(tmp_path / "older", {"id": [1, 2], "day": [1, 2]})
    assert collect_ids(ParquetLoader(tmp_path, filters=[("day", "=", 2)])) == [0, 2]


@pytest.mark.parametrize(
    "condition",
    [
        ("hash", ">", 5),
        ("hash", "in", [2**64 - 1]),
        ("price", ">", 2),
        ("price", "=", "2.5"),
        ("price", "in", [Decimal("2.50"), 7]),
        ("at", ">=", "2024-01-02"),
        ("at", ">=", datetime.date(2024, 1, 2)),
        ("at", "=", datetime.datetime(2024, 1, 2)),
        ("at", "in", ["2024-01-01T23:00:00Z"]),
        ("at", ">", "2024-01-01 12:00-05:00"),
        ("id", "in", torch.tensor([1, 7])),
        ("id", ">", 0.5),
        ("id", "not in", (value for value in [0, 2**70])),
        ("price", "=", 2.5),
        ("at", ">", np.datetime64("2024-01-01T12")),
        ("at", ">", "2024-01-01 23:59:59.999999999"),
    ],
)
def test_filter_values_are_compared_in_column_type(tmp_path, condition):
    times = [datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 1, 23)]
    columns = {
        "id": [0, 1],
        "hash": np.array([5, 2**64 - 1], "u8"),
        "price": [Decimal("1.5"), Decimal("2.5")],
        "at": pa.array(times, pa.timestamp("ms", "Europe/Paris")),
    }
    path = write_columns(tmp_path / "a", columns)
    assert collect_ids(ParquetLoader(path, columns=["id"], filters=[condition])) == [1]


@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        ([0.0, 0.0, 1.0, 1.0, 2.0, 2.0], ("in", [0, 1]), [0, 1, 2, 3]),
        ([-0.0, 1.0], ("in", [0, 5]), [0]),
        (np.array([0.1, 0.2, 0.3], "f4"), ("=", 0.1), [0]),
        (np.array([0.1, 0.2, 0.3], "f4"), ("<=", 0.2), [0, 1]),
        (np.array([1, math.inf], "f4"), (">", 1e39), [1]),
        ([100_000_001, 100_000_000], (">", 1e8), [0]),
        ([1, None, 2], ("not in", [1]), [1, 2]),
        ([1, None, 2], ("in", [1, None]), [0, 1]),
        ([1, None, 2], ("not in", [1, None]), [2]),
        ([None, None], ("not in", [1]), [0, 1]),
        ([1.0, math.nan], (">", 0), [0]),
        ([1.0, math.nan], ("=", math.nan), [1]),
    ],
)
def test_filter_handles_zeros_nans_nulls_and_rounding(tmp_path, values, condition, expected):
    path = write_columns(tmp_path / "a", {"id": range(len(values)), "x": values}, 2)
    assert collect_ids(ParquetLoader(path, columns=["id"], filters=[("x", *condition)])) == expected


def test_expression_prunes_row_groups(table):
    path = table / "day=2024-01-01" / "part"
    data, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(0)
    data[chunk.dictionary_page_offset : chunk.dictionary_page_offset + 9] = b"\xff" * 9
    path.write_bytes(data)
    filters = (pc.field("id") >= 35) & (pc.field("day") < datetime.date(2024, 1, 2))
    assert collect_ids(ParquetLoader(table, 8, filters=filters)) == list(range(35, 40))


def test_new_text_partition_requires_explicit_as_text(tmp_path):
    def collect_validation_ids(source=tmp_path / "stores", **options):
        split = HashSplit("store", 0.7, 1, **options)
        return set(collect_ids(ParquetLoader(source, 50, columns=["id"], split=split))) - {0}

    stores = range(1, 41)
    for store in stores:
        write_columns(tmp_path / "stores" / f"store={store}" / "a", {"id": [store]})
    before = collect_validation_ids()
    assert before == collect_validation_ids(
        write_columns(tmp_path / "integers", {"id": stores, "store": stores})
    )
    as_text = collect_validation_ids(
        write_columns(tmp_path / "texts", {"id": stores, "store": [*map(str, stores)]})
    )
    assert (
        collect_validation_ids(as_text=True)
        == collect_validation_ids(tmp_path / "integers", as_text=True)
        == as_text
    )
    write_columns(tmp_path / "stores" / "store=W1" / "a", {"id": [0]})
    message = r"store=W1.*as_text=False"
    with expect_deferred_error(ValueError, message):
        collect_validation_ids()
    assert (
        collect_validation_ids(as_text=False)
        == before
        != as_text
        == collect_validation_ids(as_text=True)
    )


def test_filter_keeps_long_lists_intact(tmp_path):
    rows = [{"id": row, "items": list(range(row, row + 300 + row % 3))} for row in range(60)]
    path = write_columns(tmp_path / "a", pa.Table.from_pylist(rows))
    loader = ParquetLoader(path, 16, filters=[("id", "not in", [0, 7, 8, 59])])
    assert collect_rows(loader) == rows[1:7] + rows[9:59]


@pytest.mark.slow
def test_plain_loader_imports_neither_pandas_nor_pyarrow_dataset(tmp_path):
    path = write_columns(tmp_path / "a", {"id": [1, 2], "score": [0.5, 1.5]})
    code = f"import sys, io_petastorm_adaptor as io; list(io.ParquetLoader({str(path)!r})); "
    code += "sys.exit(not {'pandas', 'pyarrow.dataset'}.isdisjoint(sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("digits", ["", ".000000", ".000000000"])
@pytest.mark.parametrize(
    ("operator", "value", "expected"),
    [
        ("<=", "2024-01-02", [1, 2]),
        ("=", "2024-01-02T00:00", [2]),
        (">", datetime.date(2024, 1, 2), [3]),
        (">=", datetime.datetime(2024, 1, 2, 0, 0, 0, 5), [3]),
        ("not in", [datetime.datetime(2024, 1, 1), "2024-01-03"], [2]),
    ],
)
def test_timestamp_partitions_compare_as_times(tmp_path, digits, operator, value, expected):
    for day in (1, 2, 3):
        write_columns(tmp_path / f"at=2024-01-0{day}%2000%3A00%3A00{digits}" / "a", {"id": [day]})
    assert collect_ids(ParquetLoader(tmp_path, filters=[("at", operator, value)])) == expected
