"""Range indexes of pandas and Json features of datasets, which only a footer's metadata shows."""

import json
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from parquet_files import collect_ids, collect_rows, read_single_batch

from io_petastorm_adaptor import Encoder, HashSplit, ParquetLoader, Vocabulary
from io_petastorm_adaptor._sources import serialization

ROW_COUNT = 6_000


def create_frame(index):
    """The column `value` repeats the index."""
    return pd.DataFrame({"value": list(index), "text": [f"{n:020}" for n in index]}, index=index)


@pytest.fixture
def directory(tmp_path):
    """Two files with ranges, and between them one that stores its index."""
    indexes = [
        pd.RangeIndex(ROW_COUNT, name="id"),
        pd.Index([10_000, 10_001, 10_003], name="id", dtype="int32"),
        pd.RangeIndex(-1, -3 * ROW_COUNT, -3, name="id"),
    ]
    for number, index in enumerate(indexes):
        options = {"row_group_size": ROW_COUNT // (1 + 5 * number), "data_page_size": 500}
        create_frame(index).to_parquet(tmp_path / f"{number}.parquet", **options)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("columns", [None, ["id"], ["value"]])
@pytest.mark.parametrize("filters", [None, [("id", "not in", range(-9_000, 9_000, 7))]])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_bytes": 20_000}])
def test_range_index_loads_as_a_column(directory, columns, filters, options):
    all_ids = [*range(ROW_COUNT), 10_000, 10_001, 10_003, *range(-1, -3 * ROW_COUNT, -3)]
    expected = [n for n in all_ids if not filters or n not in filters[0][2]]
    loader = ParquetLoader(directory, 500, columns=columns, filters=filters, **options)
    rows = collect_rows(islice(loader, 3))
    loader.load_state_dict(loader.state_dict())
    rows += collect_rows(loader)
    actual = [row[(columns or ["id"])[0]] for row in rows]
    assert sorted(actual) == sorted(expected) if options else actual == expected
    assert columns or all(row["id"] == row["value"] for row in rows)


def test_range_index_serves_splits_and_encoders(directory):
    by_index = ParquetLoader(directory, 500, split=HashSplit("id", 0, 0.5))
    assert collect_ids(by_index) == collect_ids(
        ParquetLoader(directory, 500, split=HashSplit("value", 0, 0.5))
    )
    encoder = Encoder({"id": Vocabulary(), "value": Vocabulary()}).fit(directory)
    batch = read_single_batch(directory, encode=encoder)
    assert torch.equal(batch["id"], batch["value"])


def test_range_index_does_not_change_the_shuffled_order(tmp_path):
    orders = []
    for name in ("id", None):
        frame = create_frame(pd.RangeIndex(ROW_COUNT, name=name))[["value"]]
        frame.to_parquet(tmp_path / "a.parquet", row_group_size=500)
        batches = list(ParquetLoader(tmp_path, ROW_COUNT, shuffle=True, shuffle_bytes=9_000))
        assert list(batches[0]) == ["value", "id"] if name else list(batches[0]) == ["value"]
        orders.append(batches[0]["value"].tolist())
    assert orders[0] == orders[1]


def test_range_index_of_a_frame_in_memory_spans_its_files(monkeypatch):
    monkeypatch.setattr(serialization, "FILE_BYTES", 10_000)
    index = pd.RangeIndex(5, 2 * ROW_COUNT, 2, name="id")
    assert collect_ids(ParquetLoader(create_frame(index), 500)) == list(index)


def test_range_index_is_ignored_after_filtering_or_behind_a_stored_column(tmp_path):
    table = pa.table(create_frame(pd.RangeIndex(3, name="id")))
    pq.write_table(table[1:], tmp_path / "a")
    assert list(read_single_batch(tmp_path / "a")) == ["value", "text"]
    pq.write_table(table.append_column("id", [[7, 8, 9]]), tmp_path / "a")
    assert read_single_batch(tmp_path / "a")["id"].tolist() == [7, 8, 9]


def create_json_table(columns, features):
    """With the metadata that datasets writes."""
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table(columns).replace_schema_metadata(metadata)


JSON_FEATURE = {"_type": "Json"}
STRING_FEATURE = {"_type": "Value", "dtype": "string"}
JSON_TYPE = pa.json_() if hasattr(pa, "json_") else pa.string()


@pytest.mark.parametrize("in_memory", [False, True])
def test_json_features_are_parsed_at_any_depth(tmp_path, in_memory):
    messages = pa.array(['{"role": "user"}', '"[1]"', None]).cast(JSON_TYPE)
    columns = {
        "messages": pa.ListArray.from_arrays([0, 3, 3], messages),
        "calls": [[{"name": "1", "arguments": '{"city": "Oslo"}'}, None], None],
        "meta": [{"_type": "[1, 2]", "tag": "2"}, {"_type": None, "tag": "3"}],
        "undecoded": ["{}", "[]"],
    }
    call_feature = {"name": STRING_FEATURE, "arguments": JSON_FEATURE}
    features = {
        "messages": {"_type": "List", "feature": JSON_FEATURE},
        "calls": {"_type": "List", "feature": call_feature},
        "meta": {"_type": JSON_FEATURE, "tag": STRING_FEATURE},
        "undecoded": JSON_FEATURE | {"decode": False},
    }
    table = create_json_table(columns, features)
    pq.write_table(table, tmp_path / "a")
    source = table if in_memory else tmp_path / "a"
    assert read_single_batch(source) == {
        "messages": [[{"role": "user"}, "[1]", None], []],
        "calls": [[{"name": "1", "arguments": {"city": "Oslo"}}, None], None],
        "meta": {"_type": [[1, 2], None], "tag": ["2", "3"]},
        "undecoded": ["{}", "[]"],
    }
    batch = read_single_batch(source, columns={"x": "calls.arguments"})
    assert batch["x"] == [[{"city": "Oslo"}, None], None]


def test_json_features_are_parsed_before_fill_nulls_and_map_cells():
    table = create_json_table({"x": ['{"n": 1}', None]}, {"x": JSON_FEATURE})
    options = {"fill_nulls": {"x": {"n": 0}}, "map_cells": {"x": lambda cell: cell["n"] + 1}}
    assert read_single_batch(table, **options)["x"].tolist() == [2, 1]


def test_invalid_json_names_its_column():
    with pytest.raises(ValueError, match=r"column 'x' is a Json feature, but holds '\{'"):
        read_single_batch(create_json_table({"x": ["{"]}, {"x": JSON_FEATURE}))


@pytest.mark.parametrize("metadata", [{}, {"huggingface": "{", "pandas": "[]"}])
def test_json_column_of_another_writer_stays_text(tmp_path, metadata):
    table = pa.table({"x": pa.array(["{}"]).cast(JSON_TYPE), "n": np.arange(1)})
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "a")
    assert read_single_batch(tmp_path / "a")["x"] == ["{}"]
