"""Errors that footers predict are raised at construction, in one message for all columns."""

import itertools
import re
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
import torch
from parquet_files import collect_ids, expect_deferred_error, read_single_batch, write_columns

from io_petastorm_adaptor import HashSplit, ParquetLoader

NAMES = [f"c{number}" for number in range(32)]


@pytest.mark.parametrize("columns", [None, {"x": NAMES[:20], "y": NAMES[20:]}])
@pytest.mark.parametrize("in_footers", [True, False])
def test_null_error_names_all_columns_with_working_hint(tmp_path, columns, in_footers):
    table = {name: [1, None] for name in NAMES}
    path = write_columns(tmp_path / "a.parquet", table, write_statistics=in_footers)
    with pytest.raises(ValueError, match=r"a\.parquet.*32 columns have nulls") as caught:
        (ParquetLoader if in_footers else read_single_batch)(path, columns=columns)
    advised = re.findall(r"'(\w+)': VALUE", str(caught.value))
    assert advised == NAMES
    assert read_single_batch(path, columns=columns, fill_nulls=dict.fromkeys(advised, 0))


def test_errors_of_different_kinds_share_one_message(tmp_path):
    table = {"user": [{"age": 1, "rank": None}, {"age": None, "rank": 2}], "text": ["a", "b"]}
    with pytest.raises(ValueError, match="several columns") as caught:
        ParquetLoader(write_columns(tmp_path / "a.parquet", table), pad={"text": 0})
    for words in ("'user.age': VALUE", "'user.rank': VALUE", "pad needs lists"):
        assert words in str(caught.value)


@pytest.mark.parametrize("columns", [None, {"stack": ["x", "n", "u"], "y": "y", "f": "f"}])
def test_type_conflicts_are_reported_with_other_errors(tmp_path, columns):
    small, large = (pa.array([value], pa.uint64()) for value in (1, 2**63))
    write_columns(tmp_path / "a", {"x": [1], "y": [[1]], "f": [0.5], "u": small, "n": [1]})
    write_columns(tmp_path / "b", {"x": [[1]], "y": [1], "f": [2**53 + 1], "u": large})
    with expect_deferred_error(ValueError, match=r"(?s)'x' is.*'y' is.*'f' is.*'u'.*'n' has nulls"):
        read_single_batch(tmp_path, columns=columns, dtypes={"y": object})


def test_null_spark_vector_requires_fill_value(tmp_path):
    data_type = pa.struct(
        {
            "type": pa.int8(),
            "size": pa.int32(),
            "indices": pa.list_(pa.int32()),
            "values": pa.list_(pa.float64()),
        }
    )
    vectors = pa.array([{"type": 1, "values": [1.0]}, None], data_type)
    path = write_columns(tmp_path / "a.parquet", {"v": vectors})
    with pytest.raises(ValueError, match=r"fill_nulls=\{'v'"):
        ParquetLoader(path)
    assert read_single_batch(path, fill_nulls={"v": 0})["v"].tolist() == [[1], [0]]


def test_null_cells_with_tensor_dtype_require_fill_value(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"text": ["a"] * 99 + [None]})
    with pytest.raises(ValueError, match=r"fill_nulls=\{'text'"):
        ParquetLoader(path, map_cells={"text": len}, dtypes={"text": "int32"})


STACK = {"columns": {"stack": ["x", "f"]}}
LATE_VALUES = {
    "uint64": (pa.uint64(), 1, 2**63, {}, "9223372036854775808 does not fit"),
    "in a list": (pa.list_(pa.uint64()), [1], [1, 2**63], {}, "9223372036854775808 does not fit"),
    "rounded": (pa.int64(), 2**30, 2**24 + 1, STACK, r"16777217.*dtypes=\{'stack'"),
    "infinite": (pa.float64(), 1, 1e39, STACK, r"1e\+39 does not fit float32"),
    "narrowed": (pa.int64(), 1, 300, {"dtypes": {"x": "int8"}}, "300 does not fit int8"),
    "fraction": (pa.float64(), 1, 0.5, {"dtypes": {"x": "int64"}}, "0.5 does not fit"),
    "digits": (pa.timestamp("ns"), 1000, 1001, {}, "time_unit='ns'"),
    "null": (pa.int8(), 1, None, {}, "fill_nulls"),
    "null item": (pa.list_(pa.int8()), [1, 2], [1, None], {}, "fill_nulls"),
}


@pytest.mark.parametrize("case", LATE_VALUES)
def test_invalid_value_in_last_file_raises_unless_filtered_out(tmp_path, case):
    data_type, good, bad, options, message = LATE_VALUES[case]
    for file in range(3):
        values = pa.array([good] * 9 + [bad if file == 2 else good], data_type)
        write_columns(tmp_path / f"{file}.parquet", {"id": range(10), "x": values, "f": [0.5] * 10})
    sides = [HashSplit("id", 0, 0.5), HashSplit("id", 0.5, 1)]
    without, with_it = sorted(
        sides,
        key=lambda side: 9 in collect_ids(ParquetLoader(tmp_path, columns=["id"], split=side)),
    )
    for split in (None, with_it):
        with expect_deferred_error(ValueError, match=rf"2\.parquet.*'x'.*{message}"):
            read_single_batch(tmp_path, split=split, **options)
    assert read_single_batch(tmp_path, split=without, **options)


FIXES = {
    "ragged": (pa.list_(pa.uint16()), [1] * 20, [[1], [1] * 39], {"ragged": ["x"]}),
    "pad": (pa.list_(pa.uint16()), [1] * 20, [[1], [1] * 39], {"pad": {"x": 0}}),
    "fill_nulls": (pa.int8(), 1, [None, 1], {"fill_nulls": {"x": 0}}),
    "object": (pa.uint64(), 1, [2**63, 1], {"dtypes": {"x": object}}),
    "wider": (pa.int8(), 1, [None, 1], {"dtypes": {"x": torch.float64}}),
    "time_unit": (pa.timestamp("ns"), 0, [1, 0], {"time_unit": "ns"}),
    "left out": (pa.uint64(), 1, [2**63, 1], {"columns": ["id"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("fix", FIXES)
def test_fix_for_late_error_keeps_state_and_order(tmp_path, fix):
    data_type, good, bad, options = FIXES[fix]
    usual = {"batch_size": 8, "shuffle": True, "shuffle_bytes": 400, "seed": 1}
    for name, last in [("valid", [good] * 2), ("invalid", bad)]:
        table = {"id": np.arange(400), "x": pa.array([good] * 398 + last, data_type)}
        write_columns(tmp_path / name, table, 10, write_statistics=False)
    loader, seen = ParquetLoader(tmp_path / "invalid", **usual), []
    with pytest.raises(ValueError, match="'x'"):
        seen.extend(loader)
    assert seen
    fixed = ParquetLoader(tmp_path / "invalid", **usual, **options)
    fixed.load_state_dict(loader.state_dict())
    valid = ParquetLoader(tmp_path / "valid", **usual)
    assert collect_ids(itertools.chain(seen, fixed, fixed)) == collect_ids(
        itertools.chain(valid, valid)
    )


@pytest.mark.parametrize(
    ("columns", "difference"),
    [
        ({"x": ["c", "a"], "y": "c"}, r"'x' held \['a', 'b'\], but now holds \['c', 'a'\]"),
        ({"x": ["b", "a"], "y": "c"}, "'x' held"),
        ({"x": ["a", "b"], "z": "c"}, r"\['z'\] in place of \['y'\]"),
        ({"y": "c", "x": ["a", "b"], "more": "a"}, None),
        ({"x": ["a", "b"]}, None),
    ],
)
def test_resume_accepts_added_or_dropped_entries_but_not_changed_ones(
    tmp_path, columns, difference
):
    path = write_columns(tmp_path / "a.parquet", {name: range(400) for name in "abc"}, 10)
    options = {"batch_size": 8, "shuffle": True, "shuffle_bytes": 800}
    first = ParquetLoader(path, columns={"x": ["a", "b"], "y": "c"}, **options)
    next(rest := iter(first))
    resumed = ParquetLoader(path, columns=columns, **options)
    with pytest.raises(ValueError, match=difference) if difference else nullcontext():
        resumed.load_state_dict(first.state_dict())
        assert [b["x"].tolist() for b in resumed] == [b["x"].tolist() for b in rest]
    first.close()
