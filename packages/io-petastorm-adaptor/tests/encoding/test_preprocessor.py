"""A `Preprocessor` gives its loader's batches, or raises."""

import datetime
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import to_rows, write_columns
from petastorm_files import FIXTURES

from io_petastorm_adaptor import (
    Bucketized,
    Downsampler,
    Encoder,
    Hashed,
    ParquetLoader,
    Preprocessor,
    Ragged,
    Standardized,
    Vocabulary,
)

SAMPLE = Path(__file__).with_name("preprocessor-format-1.json")
INTEGERS = st.none() | st.integers(-9, 9)
FLOATS = st.none() | st.floats(-1e6, 1e6)
WORDS = st.none() | st.sampled_from(["", "a", "é", "a longer word"])
PAIRS = st.lists(st.floats(-9, 9), min_size=2, max_size=2)
# For each column, its type and a strategy for its values.
COLUMNS = {
    "integer": (pa.int16(), INTEGERS),
    "float": (pa.float32(), FLOATS),
    "flag": (pa.bool_(), st.none() | st.booleans()),
    "word": (pa.string(), WORDS),
    "price": (pa.decimal128(9, 2), st.decimals(-99, 99, places=2)),
    "time": (pa.timestamp("ms"), st.sampled_from([datetime.datetime(2020, 1, n) for n in (1, 9)])),
    "words": (pa.list_(pa.string()), st.none() | st.lists(WORDS, max_size=2)),
    "integers": (pa.list_(pa.int32()), st.lists(st.integers(0, 9), min_size=1, max_size=2)),
    "vector": (pa.list_(pa.float32()), PAIRS),
    "points": (pa.list_(pa.list_(pa.float64())), st.lists(PAIRS, min_size=1, max_size=2)),
    "user": (
        pa.struct({"age": pa.int8(), "city": pa.string(), "vector": pa.list_(pa.float32())}),
        st.fixed_dictionaries({"age": INTEGERS, "city": WORDS, "vector": PAIRS}),
    ),
    "events": (
        pa.list_(pa.struct({"item": pa.int32()})),
        st.lists(st.fixed_dictionaries({"item": INTEGERS}), max_size=2),
    ),
}
SCHEMA = pa.schema({name: data_type for name, (data_type, _) in COLUMNS.items()})
ROWS = st.fixed_dictionaries({name: values for name, (_, values) in COLUMNS.items()})
ENCODINGS = {
    ("word", "words"): Vocabulary(),
    "user.city": Hashed(97),
    ("integer", "events.item"): Vocabulary(),
    "float": Standardized(log=True),
    "time": Bucketized(3),
    "vector": Standardized(),
}
OPTIONS = [
    {"fill_nulls": {"integer": -1, "flag": False, "user.age": 0, "word": "?"}, "time_unit": "s"},
    {
        "columns": {"x": ["integer", "float", "flag", "vector", "price", "user.age"], "y": "time"},
        "fill_nulls": {"x": np.float32(0.5)},
        "dtypes": {"x": torch.bfloat16},
    },
    {
        "columns": {"a": "integers", "b": "integers", "points": "points", "vector": "vector"},
        "pad": {"a": -1},
        "ragged": ["b", "points", "vector"],
    },
    {"encode": True, "fill_nulls": {"flag": True, "user.age": 0}, "pad": {"words": 0}},
    {
        "encode": True,
        "columns": {"ids": ["word", "integer", "time"], "x": ["float", "vector"], "raw": "word"}
        | {"words": "words", "items": "events.item", "city": "user.city"},
        "dtypes": {"raw": object, "ids": "int32"},
    },
]


def describe_value(value):
    """Return the container types, dtypes, shapes and values of a batch, in a comparable form."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return [(key, describe_value(child)) for key, child in value.items()]
    return ("Ragged", *map(describe_value, value)) if isinstance(value, Ragged) else repr(value)


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
@settings(derandomize=True, deadline=None, max_examples=8, database=None, phases=["generate"])
@given(rows=st.lists(ROWS, min_size=1, max_size=6), batch_size=st.integers(1, 3))
def test_saved_preprocessor_gives_the_loaders_batches(tmp_path_factory, options, rows, batch_size):
    directory = tmp_path_factory.mktemp("preprocessor")
    table = pa.Table.from_pylist(rows, SCHEMA)
    path = write_columns(directory / "a.parquet", table)
    if "encode" in options:
        options = options | {"encode": Encoder(ENCODINGS).fit(path)}
    loader = ParquetLoader(path, batch_size, **options)
    loader.create_preprocessor().save(directory / "preprocessor.json")
    preprocessor = Preprocessor.load(directory / "preprocessor.json")
    for start, batch in zip(range(0, len(rows), batch_size), loader, strict=True):
        part = table[start : start + batch_size]
        # Unlike the table, `rows` has floats that were never rounded to float32.
        for request in (rows[start : start + batch_size], part, part.to_pydict(), part.to_pandas()):
            assert describe_value(preprocessor(request)) == describe_value(batch)


def create_shop_preprocessor():
    table = pa.table(
        {
            "store": pa.array([10001, 10002], "int16"),
            "item": ["tea", "jam"],
            "history": [["jam"], ["jam", "egg"]],
            "price": pa.array([1, 3], "float32"),
            "stock": [None, 2],
            "size": [[1, 2], [3, 4]],
            "day": [datetime.date(1970, 1, 2)] * 2,
            "meta": [{"label": True, "note": "a"}] * 2,
        }
    )
    encodings = {("item", "history"): Vocabulary(), "store": Vocabulary(), "price": Standardized()}
    columns = {"ids": ["store", "item"], "x": ["price", "stock"], "y": "meta.label"}
    columns |= {"history": "history", "size": "size", "day": "day"}
    options = {"fill_nulls": {"stock": -1}, "pad": {"history": 0}, "dtypes": {"size": "uint8"}}
    loader = ParquetLoader(table, columns=columns, encode=Encoder(encodings).fit(table), **options)
    return loader.create_preprocessor()


@pytest.fixture(scope="module")
def preprocessor():
    return create_shop_preprocessor()


def test_format_1_sample_and_pickled_copy_convert_a_request(preprocessor):
    row = {"store": "10002", "item": "tea", "history": ["egg", "new"], "price": 4, "stock": None}
    row |= {"size": [5, 6], "day": "1970-01-03", "meta": {"label": False}, "ignored": object()}
    for candidate in (Preprocessor.load(SAMPLE), pickle.loads(pickle.dumps(preprocessor))):
        batch = candidate([row])
        assert to_rows(batch) == [
            {"ids": [2, 3], "x": [2, -1], "y": False, "history": [2, 0], "history_lengths": 2}
            | {"size": [5, 6], "day": 2}
        ]
        assert batch["size"].dtype == torch.uint8


def test_entries_without_columns_are_left_out(preprocessor):
    batch = preprocessor({"store": [2**40], "item": ["jam"], "meta": [{"note": "b"}]})
    assert to_rows(batch) == [{"ids": [0, 1]}]


def test_batch_shares_no_memory_with_request(preprocessor):
    days = np.array([1, 2], np.int32)
    preprocessor({"day": pa.array(days).view(pa.date32())})["day"].zero_()
    assert days.tolist() == [1, 2]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(texts=st.lists(st.none() | st.text(max_size=40), min_size=1, max_size=4))
def test_hashes_of_a_small_request_equal_the_vectorized_hashes(hashing, texts):
    encoder, preprocessor = hashing
    rows = {"text": texts}
    assert preprocessor(rows)["text"].tolist() == encoder(rows)["text"].tolist()


@pytest.fixture(scope="module")
def hashing():
    encoder = Encoder({"text": Hashed(2**63 - 1)})
    return encoder, ParquetLoader(pa.table({"text": ["a"]}), encode=encoder).create_preprocessor()


def test_fixed_shape_tensors_and_maps_match_the_loader():
    tensor_type = pa.fixed_shape_tensor(pa.float32(), [2, 3], permutation=[1, 0])
    storage = pa.FixedSizeListArray.from_arrays(np.arange(6, dtype="f4"), 6)
    counts = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))
    table = pa.table({"x": pa.ExtensionArray.from_storage(tensor_type, storage), "counts": counts})
    (batch,) = loader = ParquetLoader(table)
    for request in (table, [{"x": list(range(6)), "counts": [("a", 1)]}]):
        assert describe_value(loader.create_preprocessor()(request)) == describe_value(batch)


def test_sampling_weight_is_left_out():
    table, sampler = pa.table({"x": [1, 2], "y": [0, 1]}), Downsampler("y", {0: 1}, weight_key="w")
    loader = ParquetLoader(table, columns=["x"], row_sampler=sampler)
    assert to_rows(loader.create_preprocessor()(table)) == [{"x": 1}, {"x": 2}]


def test_large_integer_is_rounded_for_float32_column(preprocessor):
    batch = preprocessor({"price": [2**24 + 3], "stock": [Decimal(1)]})
    assert batch["x"].tolist() == [[2**24 + 2, 1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"store": [1]}, r"lacks the columns \['item'\], which 'ids' needs"),
        ({"stroe": [1]}, r"its columns are \['stroe'\]"),
        ({"size": []}, "at least one row"),
        ({"size": [[1, 2]], "day": []}, "different lengths"),
        ({"size": [[1]]}, "list of 1 items"),
        ({"size": [[1, 256]]}, "256 does not fit uint8"),
        ({"size": [[1, 1.5]]}, "'size'.*cannot be converted"),
        ({"store": [2.0**60], "item": ["a"]}, "last digits"),
        ({"store": [1], "item": [7]}, "pass string values instead of int64"),
        ({"day": [7]}, "instead of int64"),
        ({"meta": [{"label": 5}]}, "pass bool values"),
        ({"day": [None]}, "'day' has nulls"),
    ],
)
def test_invalid_request_raises(preprocessor, rows, message):
    with pytest.raises(ValueError, match=message):
        preprocessor(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map_cells": {"x": lambda value, rng: value}}, "Python function.*map_cells"),
        ({"map_batches": lambda batch, rng: batch}, "Python function.*map_batches"),
        ({"transform": dict}, "Python function.*transform"),
        ({"map_rows": lambda row, rng: row}, "Python function.*map_rows"),
        ({"group_by": "x"}, "group_by"),
        ({"fill_nulls": {"data": b""}}, "cannot save"),
    ],
)
def test_loader_that_cannot_be_saved_is_refused(options, message):
    loader = ParquetLoader(pa.table({"x": [1], "data": [b"a"]}), **options)
    with pytest.raises(ValueError, match=message):
        loader.create_preprocessor()


def test_entries_that_depend_on_petastorm_schema_are_refused():
    with pytest.raises(ValueError, match="cannot decode images"):
        ParquetLoader(FIXTURES / "images").create_preprocessor()
    with pytest.raises(ValueError, match="but a Preprocessor would give"):
        ParquetLoader(FIXTURES / "scalars").create_preprocessor()


def test_encoder_and_preprocessor_files_are_not_interchangeable(tmp_path, preprocessor):
    Encoder({"x": Hashed(5)}).save(tmp_path / "encoder.json")
    for _ in range(2):
        preprocessor.save(tmp_path / "preprocessor.json")
    with pytest.raises(FileExistsError, match="not a saved Preprocessor"):
        preprocessor.save(tmp_path / "encoder.json")
    with pytest.raises(ValueError, match="not a saved Preprocessor"):
        Preprocessor.load(tmp_path / "encoder.json")
    with pytest.raises(ValueError, match="not a saved Encoder"):
        Encoder.load(tmp_path / "preprocessor.json")


@pytest.mark.slow
def test_exported_model_takes_ragged_input_after_loading(tmp_path):
    class BagModel(torch.nn.Module):
        def forward(self, tags):
            weights = torch.tensor([[1.0], [10], [100]])
            return torch.embedding_bag(weights, *tags, include_last_offset=True)[0]

    tags = Ragged(torch.tensor([0, 1, 2]), torch.tensor([0, 2, 3]))
    torch.export.save(torch.export.export(BagModel(), (tags,)), tmp_path / "model.pt2")
    assert torch.export.load(tmp_path / "model.pt2").module()(tags).tolist() == [[11], [100]]
