"""Datasets that Petastorm itself wrote give the values that went in."""

import hashlib
import json
import math
from decimal import Decimal

import numpy as np
import pytest
import torch
from external_fixtures import compute_row_digest, get_fixture_path, parametrize_fixtures
from parquet_files import expect_deferred_error
from petastorm_files import FIXTURES

from io_petastorm_adaptor import ParquetLoader

# No int64 tensor holds the largest uint64. All else needs no options.
AS_OBJECTS = {"scalars": ["u64_wide"]}


def to_expected_notation(value, expected):
    """`value` in the notation of the expected files."""
    if isinstance(expected, dict):
        array = np.array(value.numpy() if torch.is_tensor(value) else value, expected["dtype"])
        digest = hashlib.sha256(array.tobytes()).hexdigest()
        return {"dtype": expected["dtype"], "shape": list(array.shape), "sha256": digest}
    value = value.item() if torch.is_tensor(value) else value
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Decimal):
        return format(value, "f")
    return value.hex() if isinstance(value, bytes) else value


def index_rows_by_id(directory, **options):
    dtypes = dict.fromkeys(AS_OBJECTS.get(directory.name, []), object)
    rows = [
        dict(zip(batch, row, strict=True))
        for batch in ParquetLoader(directory, 7, dtypes=dtypes, **options)
        for row in zip(*batch.values(), strict=True)
    ]
    return sorted(rows, key=lambda row: int(row["id"]))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "name", ["scalars", "ndarrays", "images", "nullable", "partitioned", "summary_metadata"]
)
def test_current_release_decodes_expected_values(name, shuffle):
    expected_rows = json.loads((FIXTURES / f"{name}.expected.json").read_text("utf-8"))
    for row, expected in zip(
        index_rows_by_id(FIXTURES / name, shuffle=shuffle), expected_rows, strict=True
    ):
        assert {key: to_expected_notation(row[key], expected.get(key)) for key in row} == expected


@parametrize_fixtures("petastorm-legacy")
def test_old_releases_decode_expected_values(fixture):
    def as_written(name, number):
        """`arrays` has one dtype for a column, or one for each row if its width varies."""
        value, dtype = rows[number][name], fixture["arrays"].get(name)
        dtype = dtype[number] if isinstance(dtype, list) else dtype
        return to_expected_notation(
            value, None if value is None or dtype is None else {"dtype": dtype}
        )

    rows = index_rows_by_id(get_fixture_path(fixture))
    assert len(rows) == fixture["rows"]
    first = [{name: as_written(name, n) for name in sorted(rows[n])} for n in range(20)]
    assert compute_row_digest(first) == fixture["digest"], first[0]


def get_form(value):
    return (value.dtype, *value.shape[1:]) if torch.is_tensor(value) else type(value)


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("scalars", {"u8": (torch.uint8,), "u16": (torch.int32,), "u32": (torch.int64,)}),
        ("scalars", {"f16": (torch.float16,), "f32_as_double": (torch.float32,), "price": list}),
        ("scalars", {"i8": (torch.int8,), "flag": (torch.bool,), "no_codec_u8": (torch.uint8,)}),
        ("ndarrays", {"matrix": (torch.float32, 3, 4), "u16": (torch.int32, 2, 3), "points": list}),
        ("ndarrays", {"big_endian": (torch.int32, 3), "packed": (torch.float32, 2, 2, 3)}),
        ("images", {"gray8": (torch.uint8, 6, 8), "rgb16": (torch.int32, 6, 8, 3)}),
        ("images", {"jpeg": (torch.uint8, 16, 24, 3), "rgb8_any_size": list}),
        ("nullable", {"vector": list, "packed": list, "image": list}),
        (
            "nullable",
            {"count32": list, "score": list, "late": list, "never_null": (torch.float64,)},
        ),
        ("partitioned", {"shard": (torch.int16,), "code": list}),
    ],
)
def test_all_batches_have_equal_types(name, forms):
    batches = list(ParquetLoader(FIXTURES / name, 3, columns=list(forms)))
    assert batches
    for batch in batches:
        assert {column: get_form(value) for column, value in batch.items()} == forms


def test_options_can_ask_for_a_tensor_in_spite_of_nulls():
    def load(columns, **options):
        (batch,) = ParquetLoader(FIXTURES / "nullable", 32, columns=columns, **options)
        return batch["x"]

    counts, scores = load({"x": "count32"}), load({"x": "score"})
    assert None in counts
    filled = load({"x": "count32"}, fill_nulls={"x": -1})
    assert filled.tolist() == [-1 if count is None else count for count in counts]
    nulls = [score is None for score in scores]
    assert any(nulls)
    assert load({"x": "score"}, dtypes={"x": torch.float32}).isnan().tolist() == nulls
    assert load({"x": ["id", "score"]})[:, 1].isnan().tolist() == nulls
    with expect_deferred_error(ValueError, match=r"'count32'.*fill_nulls"):
        load({"x": ["id", "count32"]})


def test_null_scalar_skips_map_cells():
    options = {"columns": {"old": "count32", "new": "count32"}}
    (batch,) = ParquetLoader(
        FIXTURES / "nullable", 32, map_cells={"new": lambda n, rng: -n}, **options
    )
    assert batch["new"] == [None if n is None else -n for n in batch["old"]]


def test_uint64_overflow_raises():
    with pytest.raises(ValueError, match="u64_wide"):
        list(ParquetLoader(FIXTURES / "scalars", columns=["u64_wide"]))


@pytest.mark.parametrize("part", ["split=test", "split=test/shard=2", "*/*/*/*.parquet"])
def test_part_of_a_dataset_still_has_its_codecs(part):
    batch = next(iter(ParquetLoader(FIXTURES / "partitioned" / part, 2)))
    assert batch["features"].shape == (2, 4)
    assert set(batch["code"]) <= {"007", "12"}


def test_filters_use_the_schemas_types():
    filters = [("code", "=", "007"), ("shard", ">", 9)]
    (batch,) = ParquetLoader(FIXTURES / "partitioned", 60, filters=filters)
    assert (set(batch["code"]), set(batch["shard"].tolist())) == ({"007"}, {10})
