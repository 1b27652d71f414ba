"""The output type of each stored type."""

import datetime
import io
import math
from decimal import Decimal
from struct import pack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import collect_rows, read_single_batch, to_rows, write_columns

from io_petastorm_adaptor import ParquetLoader, Ragged

BIG = 2**53 + 1


@pytest.mark.parametrize(
    ("stored", "arrives"),
    [
        *((name, name) for name in ("int8", "int16", "int32", "int64", "uint8")),
        ("uint16", "int32"),
        ("uint32", "int64"),
        ("uint64", "int64"),
    ],
)
def test_integers_keep_their_extremes(load_columns, stored, arrives):
    values = [np.iinfo(stored).min, min(np.iinfo(stored).max, 2**63 - 1)]
    tensor = load_columns({"x": np.array(values, stored)})["x"]
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, arrives), values)


def test_uint64_overflow_is_an_error(load_columns):
    with pytest.raises(ValueError, match=r"data.parquet.*'x'.*9223372036854775808.*dtypes"):
        load_columns({"x": np.array([1, 2**63], "u8")})


def test_integer_nulls_need_a_fill_and_never_pass_through_float(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"x": [7, None, BIG]})
    assert read_single_batch(path, fill_nulls={"x": -1})["x"].tolist() == [7, -1, BIG]
    assert read_single_batch(path, dtypes={"x": object})["x"] == [7, None, BIG]
    with pytest.raises(ValueError, match=r"a.parquet.*'x'.*fill_nulls"):
        ParquetLoader(path)


def test_nulls_without_statistics_raise_when_read(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"x": [7, None]}, write_statistics=False)
    with pytest.raises(ValueError, match=r"a.parquet.*'x'.*fill_nulls"):
        list(ParquetLoader(path))


def test_float_nulls_become_nan_and_fill_keeps_stored_nans(load_columns):
    column = {"x": pa.array([1.5, None, math.nan], pa.float32())}
    assert load_columns(column)["x"].isnan().tolist() == [False, True, True]
    np.testing.assert_array_equal(
        load_columns(column, fill_nulls={"x": 0})["x"], [1.5, 0, math.nan]
    )


def test_boolean_nulls_are_filled(load_columns):
    tensor = load_columns({"x": [True, None, False] * 5}, fill_nulls={"x": True})["x"]
    assert (tensor.dtype, tensor.tolist()) == (torch.bool, [True, True, False] * 5)


@pytest.mark.parametrize("fill", [-1, 256, 0.5, "none", math.nan])
def test_fill_value_outside_dtype_raises(load_columns, fill):
    with pytest.raises(ValueError, match=r"fill_nulls for 'x'.*uint8"):
        load_columns({"x": pa.array([1, None], pa.uint8())}, fill_nulls={"x": fill})


def test_strings_become_lists(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"s": ["ox", "", "é"]})
    assert [batch["s"] for batch in ParquetLoader(path, 2)] == [["ox", ""], ["é"]]


def test_other_values_are_python_lists(load_columns):
    columns = {
        "text": ["a", None],
        "blob": [b"\xff", None],
        "category": pa.array(["x", "y"]).dictionary_encode(),
        "price": [Decimal("1.50"), None],
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "tags": [["a"], None],
        "jagged": [[[1], [2, 3]], []],
        "nothing": pa.nulls(2),
    }
    assert load_columns(columns) == pa.table(columns).to_pydict()
    assert load_columns(columns, fill_nulls={"text": "?"})["text"] == ["a", "?"]


@pytest.mark.parametrize(
    "nest",
    [
        lambda text: text,
        lambda text: pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([text], ["s"])),
        lambda text: pa.MapArray.from_arrays([0, 1], pa.array([1]), text),
    ],
)
def test_invalid_utf8_error_names_file(load_columns, nest):
    with pytest.raises(ValueError, match=r"data.parquet.*UTF8"):
        load_columns({"s": nest(pa.array([b"\xff"]).view(pa.string()))})


@pytest.mark.parametrize(
    "nest",
    [
        lambda prices: prices,
        lambda prices: pa.StructArray.from_arrays([prices, pa.array(["a"])], ["price", "text"]),
        lambda prices: pa.ListArray.from_arrays([0, 1], prices),
        lambda prices: pa.MapArray.from_arrays([0, 1], pa.array(["a"]), prices),
    ],
)
def test_decimal_exceeding_declared_precision_loads(load_columns, nest):
    prices = pa.array([Decimal("123.45")], pa.decimal128(5, 2))
    column = {"x": nest(prices.view(pa.decimal128(3, 2)))}
    assert load_columns(column, dtypes={"x": object})["x"] == nest(prices).to_pylist()
    if column["x"].type == pa.decimal128(3, 2):
        assert load_columns(column, dtypes={"x": torch.float64})["x"].tolist() == [123.45]


def test_temporal_types_become_integers(load_columns):
    moment = datetime.datetime(1970, 1, 2, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=1)))
    columns = {
        "at": pa.array([moment], pa.timestamp("ms", "Europe/Paris")),
        "clock": pa.array([datetime.time(0, 0, 2)], pa.time32("ms")),
        "span": pa.array([3], pa.duration("s")),
        "day": [datetime.date(1969, 12, 31)],
    }
    batch = load_columns(columns)
    assert to_rows(batch) == [{"at": 86_400e6, "clock": 2e6, "span": 3e6, "day": -1}]
    assert [value.dtype for value in batch.values()] == [torch.int64] * 3 + [torch.int32]
    assert to_rows(load_columns(columns, time_unit="s")) == [
        {"at": 86_400, "clock": 2, "span": 3, "day": -1}
    ]


@pytest.mark.parametrize("int96", [False, True])
def test_time_unit_that_loses_digits_raises(tmp_path, int96):
    column = {"at": pa.array([1_000, -1_001], pa.timestamp("ns"))}
    path = write_columns(tmp_path / "a.parquet", column, use_deprecated_int96_timestamps=int96)
    assert read_single_batch(path, time_unit="ns")["at"].tolist() == [1_000, -1_001]
    with pytest.raises(ValueError, match=r"'at'.*time_unit='ns'"):
        read_single_batch(path)


def test_int96_reaches_the_year_9999_but_not_in_nanoseconds(tmp_path):
    column = {"at": [datetime.datetime(9999, 12, 31)]}
    path = write_columns(tmp_path / "a.parquet", column, use_deprecated_int96_timestamps=True)
    assert read_single_batch(path)["at"].tolist() == [253_402_214_400 * 10**6]
    with pytest.raises(ValueError, match=r"'at'.*time_unit='us'"):
        read_single_batch(path, time_unit="ns")


def test_int96_with_negative_time_of_day_loads(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    column = {"at": pa.array([5], pa.timestamp("us"))}
    path = write_columns(tmp_path / "a", column, use_deprecated_int96_timestamps=True, **options)
    day = 2_440_588
    path.write_bytes(path.read_bytes().replace(pack("<qi", 5_000, day), pack("<qi", -5_000, day)))
    assert read_single_batch(path)["at"].tolist() == [-5]
    assert read_single_batch(path, time_unit="ns")["at"].tolist() == [-5_000]


def test_lists_are_dense_only_if_all_have_one_length(load_columns):
    assert load_columns({"x": [[1, 2], [3, 4]]})["x"].tolist() == [[1, 2], [3, 4]]
    assert load_columns({"x": [[[1.0], [2.0]]] * 3})["x"].shape == (3, 2, 1)
    for lists, group_rows in [([[1], [2, 3, 4]], 2), ([[1], [2], [3, 4]], 2), ([[], []], 2)]:
        ragged = load_columns({"x": pa.array(lists, pa.list_(pa.int8()))}, group_rows)["x"]
        assert (type(ragged), to_rows(ragged)) == (Ragged, lists)


def test_later_list_of_other_length_raises_with_hint(load_columns):
    column = {"x": [[1, 2], [3, 4], [5], [6, 7, 8]]}
    with pytest.raises(ValueError, match=r"data.parquet.*'x'.*ragged=\['x'\]"):
        load_columns(column, 2)
    assert load_columns(column, 2, ragged=["x"])["x"].offsets.tolist() == [0, 2, 4, 5, 8]


def test_null_lists_and_items_require_fill_value(load_columns):
    for lists in ([[1, 2], None], [[1, 2], [None]]):
        with pytest.raises(ValueError, match=r"data.parquet.*'x'.*fill_nulls"):
            load_columns({"x": lists})
    assert to_rows(load_columns({"x": [[1, None], None]}, fill_nulls={"x": 9})["x"]) == [[1, 9], []]
    assert load_columns({"x": [[1], [2], None]}, 2, fill_nulls={"x": 9})["x"].tolist() == [
        [1],
        [2],
        [9],
    ]
    assert load_columns({"x": [[1.0, None]]})["x"].isnan().tolist() == [[False, True]]


def test_pad_extends_to_longest_row_of_batch(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"x": [[1, 2], [], [3, 4, 5], [6]]})
    first, second = ParquetLoader(path, 3, columns={"ids": "x"}, pad={"ids": 0})
    assert first["ids"].tolist() == [[1, 2, 0], [0, 0, 0], [3, 4, 5]]
    assert first["ids_lengths"].tolist() == [2, 0, 3]
    assert second["ids"].tolist() == [[6]]


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_fixed_shape_tensor_applies_permutation(load_columns, permutation):
    values = np.arange(48, dtype="f4").reshape(2, 2, 3, 4)
    data_type = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=permutation)
    column = pa.ExtensionArray.from_storage(
        data_type, pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    )
    expected = values.transpose(0, 3, 1, 2) if permutation else values
    for shuffle in (False, True):
        batch = load_columns({"id": [0, 1], "x": column}, shuffle=shuffle)
        assert batch["x"].is_contiguous()
        np.testing.assert_array_equal(batch["x"], expected[batch["id"]])


def test_structs_are_dicts_whose_fields_take_options(load_columns):
    column = {"user": [{"age": 3, "name": "a", "seen": [1]}, {"name": "b", "seen": [2, 3]}]}
    user = load_columns(column, fill_nulls={"user.age": -1}, pad={"user.seen": 0})["user"]
    assert to_rows(user) == [
        {"age": 3, "name": "a", "seen": [1, 0], "seen_lengths": 1},
        {"age": -1, "name": "b", "seen": [2, 3], "seen_lengths": 2},
    ]
    assert load_columns(column, columns={"who": "user.name"}) == {"who": ["a", "b"]}
    assert load_columns(column, dtypes={"user": object})["user"][1]["age"] is None


def test_dotted_column_name_takes_precedence_over_field(load_columns):
    assert load_columns({"a": [{"b": 1}], "a.b": [2]}, columns=["a.b"])["a.b"].tolist() == [2]


@pytest.mark.parametrize(
    ("types", "stacked"),
    [
        ("i1 i4", "int32"),
        ("u1 i1", "int16"),
        ("? u2", "int32"),
        ("? ?", "bool"),
        ("i8 f8", "float32"),
    ],
)
def test_stack_dtype_is_widest_integer_or_float32(load_columns, types, stacked):
    a, b = (np.array([0, 1], data_type) for data_type in types.split())
    tensor = load_columns({"a": a, "b": b[::-1]}, columns={"x": ["a", "b"]})["x"]
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, stacked), [[0, 1], [1, 0]])


def test_stack_accepts_vectors_and_fill_value(load_columns):
    columns = {"n": [1, None], "v": [[2.0, 3.0], [4.0, 5.0]]}
    stack = {"x": ["n", "v"]}
    assert load_columns(columns, columns=stack, fill_nulls={"x": 0.5})["x"].tolist() == [
        [1, 2, 3],
        [0.5, 4, 5],
    ]
    with pytest.raises(ValueError, match=r"'n'.*fill_nulls"):
        load_columns(columns, columns=stack)


@pytest.mark.parametrize("value", [2**24 + 1, -(2**24) - 1, 2**63 - 1])
def test_stack_rounds_integers_only_with_explicit_dtype(load_columns, value):
    columns, stack = {"n": [value, 2**40], "f": [0.5, 0.5]}, {"x": ["f", "n"]}
    with pytest.raises(ValueError, match=f"'n': {value}"):
        load_columns(columns, columns=stack)
    assert load_columns(columns, columns=stack, dtypes={"x": torch.float32})["x"][1, 1] == 2**40


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, "int8", np.float64, bool])
def test_dtypes_casts_scalars_and_lists(load_columns, dtype):
    batch = load_columns({"x": [0, 1], "r": [[1], [0, 1]]}, dtypes={"x": dtype, "r": dtype})
    name = (
        str(dtype).removeprefix("torch.")
        if isinstance(dtype, torch.dtype)
        else np.dtype(dtype).name
    )
    assert batch["x"].dtype == batch["r"].values.dtype == getattr(torch, name)
    assert to_rows(batch) == [{"x": 0, "r": [1]}, {"x": 1, "r": [0, 1]}]


def test_dtypes_parses_text_and_decimals(load_columns):
    batch = load_columns(
        {"s": ["07"], "d": [Decimal("1.5")]}, dtypes={"s": "int64", "d": "float32"}
    )
    assert to_rows(batch) == [{"s": 7, "d": 1.5}]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, "int8"), (-1, "uint8"), (0.5, "int64"), (1e9, "float16"), (2, "bool")],
)
def test_dtypes_cast_that_changes_value_raises(load_columns, value, dtype):
    with pytest.raises(ValueError, match=f"'x': {value} does not fit"):
        load_columns({"x": [value]}, dtypes={"x": dtype})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["lable"]}, "did you mean 'label'"),
        ({"fill_nulls": {"Label": 0}}, "did you mean 'label'"),
        ({"columns": ["text"], "dtypes": {"label": "int8"}}, "columns leaves out"),
        ({"columns": []}, "empty list"),
        ({"columns": {"x": ["label", "text"]}}, "'text' gives a list of str"),
        ({"pad": {"label": 0}}, "pad needs lists"),
        ({"ragged": ["label"]}, "ragged needs lists"),
        ({"columns": {"x": "x", "x_lengths": "label"}, "pad": {"x": 0}}, "x_lengths"),
        ({"fill_nulls": 0}, "must map names"),
        ({"dtypes": {"label": str}}, "number type"),
        ({"dtypes": {"label": None}}, "has None for 'label'"),
        ({"columns": {0: "label"}}, r"keys of columns.*\[0\]"),
        ({"time_unit": "h"}, "time_unit is 'h'"),
        ({"shard": (2, 2)}, "below the world size"),
        ({"shard": "all"}, "shard must be"),
        ({"num_threads": 0}, "at least 1"),
        ({"shuffle_bytes": 1e6}, "must be an integer"),
        ({"transform": "crop"}, "must be a function"),
    ],
)
def test_invalid_option_error_names_value(load_columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load_columns({"label": [1], "text": ["a"], "x": [[1]]}, **options)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("cache", [False, True])
def test_batches_are_independent(tmp_path, shuffle, cache):
    columns = {"a": np.arange(1.0, 9), "r": [[1.0], [2.0, 3.0]] * 4, "v": [[1.0] * 9] * 8}
    chosen = {"a": "a", "again": "a", "r": "r", "v": "v", "s": ["a", "v"]}
    path = write_columns(tmp_path / "a.parquet", columns)
    loader = ParquetLoader(path, 2, columns=chosen, shuffle=shuffle, cache=cache)
    batches = list(loader)
    before = collect_rows(batches)
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    loss = (batches[1]["a"] * weight).sum()
    first = batches[0]
    for tensor in (first["a"], first["v"], first["s"], *first["r"]):
        assert tensor.is_contiguous()
        tensor.zero_()
    loss.backward()
    assert first["again"].all()
    assert collect_rows(batches[1:]) == before[2:]
    loader.set_epoch(0)
    assert collect_rows(loader) == before


def test_saved_batch_excludes_other_rows(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"x": np.arange(100_000)})
    torch.save(next(iter(ParquetLoader(path, 4))), file := io.BytesIO())
    assert file.tell() < 10_000


ROWS = st.fixed_dictionaries(
    {
        "n": st.none() | st.integers(0, 2**32 - 1),
        "b": st.booleans(),
        "s": st.none() | st.text(max_size=3),
        "r": st.lists(st.integers(-9, 9), max_size=4),
        "v": st.lists(st.integers(-9, 9), min_size=9, max_size=9),
        "in": st.fixed_dictionaries({"b": st.lists(st.booleans(), max_size=2)}),
    }
)
SCHEMA = pa.schema(
    {
        "n": pa.uint32(),
        "b": pa.bool_(),
        "s": pa.string(),
        "r": pa.large_list(pa.int16()),
        "v": pa.list_(pa.int64()),
        "in": pa.struct({"b": pa.list_(pa.bool_())}),
        "id": pa.int64(),
    }
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(ROWS, min_size=1, max_size=20),
    st.integers(1, 20),
    st.integers(1, 7),
    st.booleans(),
    st.sampled_from([1, 700, 10**6]),
)
def test_columns_stay_aligned_under_any_layout(
    tmp_path_factory, rows, group_rows, batch_size, shuffle, window
):
    rows = [row | {"id": number} for number, row in enumerate(rows)]
    path = tmp_path_factory.getbasetemp() / "in-step.parquet"
    write_columns(path, pa.Table.from_pylist(rows, SCHEMA), group_rows)
    options = {"fill_nulls": {"n": -1}, "ragged": ["r", "in.b"], "shuffle_bytes": window}
    found = collect_rows(ParquetLoader(path, batch_size, shuffle=shuffle, **options))
    expected = [row | {"n": -1} if row["n"] is None else row for row in rows]
    assert sorted(found, key=lambda row: row["id"]) == expected


@pytest.mark.parametrize("filters", [None, pc.field("user", "kind").is_valid()])
def test_nested_dictionaries_become_values(load_columns, filters):
    kinds = pa.array(list("abcd")).dictionary_encode()
    columns = {
        "tags": pa.ListArray.from_arrays([0, 1, 1, 3, 4], kinds),
        "user": pa.StructArray.from_arrays([kinds], ["kind"]),
    }
    assert to_rows(load_columns(columns, 2, filters=filters)) == pa.table(columns).to_pylist()


@pytest.mark.parametrize(
    "nest",
    [
        lambda times: pa.StructArray.from_arrays([times], ["time"]),
        lambda times: pa.ListArray.from_arrays([0, 0, 2], times),
        lambda times: pa.MapArray.from_arrays([0, 1, 2], pa.array(["a", "b"]), times),
    ],
)
def test_nested_int96_is_lossless(tmp_path, nest):
    def write_timestamps(*ticks, unit):
        column = nest(pa.array(ticks, pa.timestamp(unit)))
        return write_columns(
            tmp_path / "a", {"at": column}, 1, use_deprecated_int96_timestamps=True
        ), column

    path, column = write_timestamps(None, 253_402_214_400 * 10**6, unit="us")
    assert read_single_batch(path, dtypes={"at": object})["at"] == column.to_pylist()
    with pytest.raises(ValueError, match=r"'at'.*time_unit='us'"):
        read_single_batch(path, dtypes={"at": object}, time_unit="ns")
    with pytest.raises(ValueError, match=r"'at'.*time_unit='ns'"):
        read_single_batch(write_timestamps(0, 1_001, unit="ns")[0])


class VaryingArray(pa.ExtensionType):
    """Like Hugging Face's Array2D, whose first length may be None."""

    shape = (None, 2)

    def __init__(self):
        super().__init__(pa.list_(pa.list_(pa.int64())), "tests.varying")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_third_party_extension_type_loads_as_storage(load_columns):
    pa.register_extension_type(data_type := VaryingArray())
    try:
        assert load_columns({"x": data_type.wrap_array(pa.array([[[1, 2]]]))})["x"].tolist() == [
            [[1, 2]]
        ]
    finally:
        pa.unregister_extension_type(data_type.extension_name)
