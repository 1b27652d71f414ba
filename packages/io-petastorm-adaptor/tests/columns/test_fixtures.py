"""Files from Spark and from many other writers give their expected values."""

import datetime
import hashlib
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from external_fixtures import FIXTURE_ENTRIES, get_fixture_path, parametrize_fixtures
from parquet_files import collect_rows, read_single_batch, to_rows

from io_petastorm_adaptor import ParquetLoader, Ragged

SPARK = Path(__file__).parents[1] / "data" / "spark"
INT96 = "int96_from_spark.parquet"
FILL = -(2**31)
OPTIONS = {
    "types": {"fill_nulls": dict.fromkeys(["ts", "day", "maybe_long", "maybe_double"], FILL)},
    "nested": {"dtypes": {"holes": object, "user": object}},
    "legacy_format": {"dtypes": {"holes": object, "user": object}},
    "partitioned": {"fill_nulls": {"year": FILL}},
    "ml_vectors": {},
    "empty_part": {},
    "added_column": {"fill_nulls": {"clicks": FILL}},
}


def as_expected(name, value):
    """One row's value, in the notation of the expected files."""
    if isinstance(value, torch.Tensor) and value.ndim:
        array = value.numpy()
        digest = hashlib.sha256(array.tobytes()).hexdigest()
        return {"dtype": str(array.dtype), "shape": list(array.shape), "sha256": digest}
    value = value.item() if isinstance(value, torch.Tensor) else value
    if value is None or value == FILL:
        return None
    if name == "ts":
        return str(np.datetime64(value, "us"))
    if name == "day":
        return str(datetime.date(1970, 1, 1) + datetime.timedelta(value))
    if name == "counts":
        return sorted(map(list, value))
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("order", [{}, {"shuffle": True, "shuffle_bytes": 2_000}])
def test_spark_fixture_matches_expected_rows(name, order):
    rows = []
    for batch in ParquetLoader(SPARK / name, 7, **OPTIONS[name], **order):
        columns = [
            value.values.split(value.offsets.diff().tolist()) if type(value) is Ragged else value
            for value in batch.values()
        ]
        for row in zip(*columns, strict=True):
            rows += [{key: as_expected(key, one) for key, one in zip(batch, row, strict=True)}]
    expected = json.loads((SPARK / f"{name}.expected.json").read_text())
    assert sorted(rows, key=lambda row: row["id"]) == expected


def test_ml_vectors_stack_or_stay_sparse():
    source = SPARK / "ml_vectors"
    dense = read_single_batch(source)
    stacked = read_single_batch(source, columns={"x": ["label", "features"]})["x"]
    assert torch.equal(stacked[:, 1:], dense["features"].float())
    sparse = to_rows(read_single_batch(source, ragged=["features"])["features"])
    assert min(len(row["indices"]) for row in sparse) == 0
    rebuilt = np.zeros((len(sparse), 6))
    for target, row in zip(rebuilt, sparse, strict=True):
        target[row["indices"]] = row["values"]
    np.testing.assert_array_equal(rebuilt, dense["features"])


def to_comparable(value, data_type):
    """A value of Arrow's or ours, with a number for each time and each null that takes a fill."""
    if pa.types.is_struct(data_type):
        return {f.name: to_comparable((value or {}).get(f.name), f.type) for f in data_type}
    if pa.types.is_list(data_type) and pa.types.is_primitive(item := data_type.value_type):
        if not pa.types.is_null(item):
            return [to_comparable(one, item) for one in value or []]
    elif pa.types.is_primitive(data_type) and not pa.types.is_null(data_type):
        return 1 if value is None else "nan" if value != value else value
    return 1 if value is None else value


def replace_timestamp_types(data_type):
    if pa.types.is_struct(data_type):
        return pa.struct(
            [field.with_type(replace_timestamp_types(field.type)) for field in data_type]
        )
    return pa.int64() if pa.types.is_timestamp(data_type) else data_type


@pytest.mark.slow
@parametrize_fixtures("parquet-testing", without=INT96)
def test_parquet_testing_fixture_matches_pyarrow(fixture):
    path = get_fixture_path(fixture)
    if path.name == "concatenated_gzip_members.parquet" and pa.cpp_version_info.major < 15:
        with pytest.raises(ValueError, match="several gzip members"):
            read_single_batch(path)
        return
    try:
        table = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
    except (pa.ArrowException, OSError):
        with pytest.raises((ValueError, OSError), match=path.name):
            read_single_batch(path)
        return
    table = table.cast(
        pa.schema([f.with_type(replace_timestamp_types(f.type)) for f in table.schema])
    )
    loader = ParquetLoader(path, 999, fill_nulls=dict.fromkeys(table.column_names, 1))
    rows, data_type = collect_rows(loader), pa.struct(list(table.schema))
    assert len(rows) == loader.num_rows == (fixture["rows"] or len(table))
    assert [to_comparable(r, data_type) for r in rows] == [
        to_comparable(r, data_type) for r in table.to_pylist()
    ]


def test_int96_covers_spark_range():
    (fixture,) = (one for one in FIXTURE_ENTRIES if one["path"].endswith(INT96))
    values = read_single_batch(get_fixture_path(fixture), fill_nulls={"a": -1})["a"].tolist()
    assert values[2:] == [253402225200000000, 1735599600000000, -1, 9089380393200000000]
