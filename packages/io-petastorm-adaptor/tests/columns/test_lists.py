"""`ragged` and `pad` on nested lists, lists of text and lists of structs."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import read_single_batch, to_rows, write_columns

from io_petastorm_adaptor import ParquetLoader, Ragged

EVENTS = [
    [{"item_id": 7, "price": 0.5, "kind": "view"}, {"item_id": 8, "price": 1.5, "kind": "buy"}],
    [],
    [{"item_id": 9, "price": None, "kind": None}],
]


def test_nested_lists_are_padded_into_one_tensor(load_columns):
    batch = load_columns({"x": [[[1, 2], [3, 4]], [[5, 6]]]}, pad={"x": 0})
    assert batch["x"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]
    assert batch["x_lengths"].tolist() == [2, 1]


def test_null_lists_at_any_level_are_padded_only_with_a_fill(load_columns):
    column = {"x": [[[1, None], None], None]}
    batch = load_columns(column, pad={"x": 0}, fill_nulls={"x": 9})
    assert batch["x"].tolist() == [[[1, 9], [0, 0]], [[0, 0], [0, 0]]]
    with pytest.raises(ValueError, match="fill_nulls"):
        load_columns(column, pad={"x": 0})


def pad_with_loops(rows):
    inner = [items for row in rows for items in row]
    longest = [len(max(level, key=len, default=[])) for level in (rows, inner)]
    deepest = max((len(numbers) for items in inner for numbers in items), default=0)
    padded = np.full((len(rows), *longest, deepest), -1)
    for i, row in enumerate(rows):
        for j, items in enumerate(row):
            for k, numbers in enumerate(items):
                padded[i, j, k, : len(numbers)] = numbers
    return padded


def make_short_lists(items):
    return st.lists(items, max_size=3)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(
        make_short_lists(make_short_lists(make_short_lists(st.integers(0, 9)))),
        min_size=1,
        max_size=9,
    ),
    st.integers(1, 4),
)
def test_padding_three_levels_matches_reference(tmp_path_factory, rows, batch_size):
    data_type = pa.list_(pa.large_list(pa.list_(pa.int8())))
    columns = {"id": range(len(rows)), "x": pa.array(rows, data_type)}
    path = write_columns(tmp_path_factory.getbasetemp() / "nested.parquet", columns, 4)
    for batch in ParquetLoader(path, batch_size, pad={"x": -1}, shuffle=True):
        expected = [rows[row] for row in batch["id"]]
        np.testing.assert_array_equal(batch["x"].numpy(), pad_with_loops(expected))
        assert batch["x_lengths"].tolist() == list(map(len, expected))


def test_lists_of_vectors_are_ragged(load_columns):
    rows = [[[1, 2], [3, 4]], [], [[5, 6]]]
    points = load_columns({"x": rows}, ragged=["x"])["x"]
    assert (points.values.shape, to_rows(points)) == ((3, 2), rows)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([["a"], []], {}, "ragged needs lists of numbers.*encode"),
        ([[1], []], {"dtypes": {"x": object}}, "ragged needs lists of numbers.*Python values"),
        ([[[1], [2, 3]]], {}, r"lengths vary.*pad=\{'x'"),
        ([{"a": [1]}], {}, "name its field"),
    ],
)
def test_ragged_on_unsupported_type_raises(tmp_path, rows, options, message):
    with pytest.raises(ValueError, match=message):
        ParquetLoader(write_columns(tmp_path / "a.parquet", {"x": rows}), ragged=["x"], **options)


def test_lists_of_numbers_as_text_can_be_ragged(load_columns):
    batch = load_columns({"x": [["1", "2"], []]}, ragged=["x"], dtypes={"x": torch.int64})
    assert to_rows(batch["x"]) == [[1, 2], []]


def test_late_nested_shape_error_gives_working_hint(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"x": [[[1, 2], [3, 4]], [[5], [6, 7, 8]]]}, 1)
    with pytest.raises(ValueError, match=r"pad=\{'x': VALUE\}"):
        read_single_batch(path)
    assert read_single_batch(path, pad={"x": 0})["x"][1].tolist() == [[5, 0, 0], [6, 7, 8]]


def test_field_in_list_of_structs_is_ragged(load_columns):
    items = load_columns({"events": EVENTS}, columns=["events.item_id"])["events.item_id"]
    assert (type(items), to_rows(items)) == (Ragged, [[7, 8], [], [9]])
    equal = load_columns({"events": [EVENTS[0]] * 2}, columns={"items": "events.item_id"})["items"]
    assert type(equal) is Ragged
    padded = load_columns({"events": EVENTS}, columns={"items": "events.item_id"}, pad={"items": 0})
    assert padded["items"].tolist() == [[7, 8], [0, 0], [9, 0]]


@pytest.mark.parametrize("name", ["events", "events.item_id"])
def test_ragged_turns_a_list_of_structs_into_a_dict_of_its_fields(load_columns, name):
    assert load_columns({"events": EVENTS})["events"] == EVENTS
    events = load_columns({"events": EVENTS}, ragged=[name], fill_nulls={"events.price": -1})[
        "events"
    ]
    assert to_rows(events["item_id"]) == [[7, 8], [], [9]]
    assert to_rows(events["price"]) == [[0.5, 1.5], [], [-1]]
    assert events["kind"] == [["view", "buy"], [], [None]]


def test_pad_applies_to_list_of_structs_inside_struct(load_columns):
    column = {"user": [{"events": EVENTS[0]}, None]}
    batch = load_columns(column, pad={"user.events": 0}, fill_nulls={"user.events": -1})
    events = batch["user"]["events"]
    assert events["item_id"].tolist() == [[7, 8], [0, 0]]
    assert events["item_id_lengths"].tolist() == [2, 0]


def test_null_list_of_structs_requires_fill_value(load_columns):
    column, name = {"events": [EVENTS[0], None, [None]]}, "events.item_id"
    with pytest.raises(ValueError, match="fill_nulls"):
        load_columns(column, columns=[name])
    assert to_rows(load_columns(column, columns=[name], fill_nulls={name: 0})[name]) == [
        [7, 8],
        [],
        [0],
    ]
