import io
import os
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from petastorm_files import (
    encode_npy,
    encode_npy_with_header,
    encode_npz,
    pickle_schema,
    write_dataset,
)

from io_petastorm_adaptor import ParquetLoader, Ragged
from io_petastorm_adaptor._codecs.npy import view_equal_npy

CODECS = {"NdarrayCodec": encode_npy, "CompressedNdarrayCodec": encode_npz}
both_codecs = pytest.mark.parametrize("codec", CODECS)


@pytest.fixture
def load(tmp_path):
    """The one batch of a field `x` with these cells, which are arrays or already bytes."""

    def load(cells, shape, dtype=np.int16, codec="NdarrayCodec", **options):
        encode = CODECS.get(codec)
        cells = [encode(cell) if isinstance(cell, np.ndarray) else cell for cell in cells]
        schema = pickle_schema(("id", np.int64, (), None), ("x", dtype, shape, codec))
        write_dataset(tmp_path, schema, {"id": range(len(cells)), "x": pa.array(cells, "binary")})
        (batch,) = ParquetLoader(tmp_path, len(cells), **options)
        return batch

    return load


def make_int16(*values):
    return np.array(values, np.int16)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    values=arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=1, max_dims=4)),
    order=st.sampled_from("CF"),
    kind=st.sampled_from([pa.binary(), pa.large_binary()]),
    version=st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_equal_headers_give_one_view_of_the_arrow_buffer(values, order, kind, version):
    cells = [
        encode_npy(np.array(values[n, ...], order=order), version=version)
        for n in range(len(values))
    ]
    column = pa.array([b"sliced away", *cells], kind)[1:]
    view = view_equal_npy(column, 1 << 20)
    assert (view.dtype, view.shape, view.tobytes()) == (
        values.dtype,
        values.shape,
        values.tobytes(),
    )
    assert np.shares_memory(view, np.frombuffer(column.buffers()[2], np.uint8))


@both_codecs
def test_cells_with_different_headers_are_decoded(load, codec):
    matrix = make_int16([1, 2, 3], [4, 5, 6])
    batch = load([matrix, np.asfortranarray(matrix), matrix.astype(">i2")], (2, 3), codec=codec)
    assert batch["x"].tolist() == [matrix.tolist()] * 3
    assert batch["x"].is_contiguous()


def test_python_2_header_with_long_integers_is_parsed(load):
    text = "{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }"
    assert load([encode_npy_with_header(text, b"\1\0\2\0")], (1, 2))["x"].tolist() == [[[1, 2]]]


@both_codecs
def test_variable_shape_supports_pad_ragged_and_dtypes(load, codec):
    cells = [make_int16(1, 2), make_int16(), make_int16(3, 4, 5)]
    lists = [[1, 2], [], [3, 4, 5]]
    assert [row.tolist() for row in load(cells, (None,), codec=codec)["x"]] == lists
    assert load(cells, (None,), codec=codec, dtypes={"x": object})["x"] == lists

    padded = load([*cells, None], (None,), codec=codec, pad={"x": -1}, fill_nulls={"x": 0})
    assert padded["x"].tolist() == [[1, 2, -1], [-1, -1, -1], [3, 4, 5], [-1, -1, -1]]
    assert padded["x_lengths"].tolist() == [2, 0, 3, 0]

    ragged = load(cells, (None,), codec=codec, ragged=["x"], dtypes={"x": torch.bfloat16})["x"]
    assert isinstance(ragged, Ragged)
    assert (ragged.values.tolist(), ragged.offsets.tolist()) == ([1, 2, 3, 4, 5], [0, 2, 2, 5])
    assert ragged.values.dtype == torch.bfloat16


@both_codecs
def test_nulls_give_a_list_unless_they_are_filled(load, codec):
    cells = [make_int16(1, 2), None]
    present, absent = load(cells, (2,), codec=codec)["x"]
    assert (present.tolist(), absent) == ([1, 2], None)
    assert load(cells, (2,), codec=codec, fill_nulls={"x": 9})["x"].tolist() == [[1, 2], [9, 9]]


def test_schema_decides_nullability_without_statistics(tmp_path):
    def load(values, nullable, **options):
        fields = ("x", np.int16, (1,), "NdarrayCodec"), ("n", np.int64, (), None)
        columns = {"x": [n and encode_npy(make_int16(n)) for n in values], "n": values}
        schema = pickle_schema(*fields, nullable=nullable)
        write_dataset(tmp_path, schema, columns, write_statistics=False)
        return next(iter(ParquetLoader(tmp_path, len(values), **options)))

    batch = load([7] * 100 + [None], nullable=True)
    assert (batch["x"][0].tolist(), batch["x"][100], batch["n"][99:]) == ([7], None, [7, None])
    assert [column.tolist() for column in load([7], nullable=False).values()] == [[[7]], [7]]
    assert load([7], nullable=True, dtypes={"x": torch.int16})["x"].tolist() == [[7]]
    assert load([7], nullable=True, columns={"both": ["x", "n"]})["both"].tolist() == [[7, 7]]


def test_filled_null_of_variable_shape_is_empty_tensor(load):
    present, absent = load([make_int16([1, 2]), None], (None, 2), fill_nulls={"x": 0})["x"]
    assert (present.tolist(), absent.shape, absent.dtype) == ([[1, 2]], (0, 2), torch.int16)


@pytest.mark.parametrize("option", ["fill_nulls", "pad"])
@pytest.mark.parametrize("value", [0.5, 2**15, "none"])
def test_fill_or_pad_value_outside_dtype_raises(load, option, value):
    with pytest.raises(ValueError, match=f"{option} for 'x' is {value!r}"):
        load([make_int16(1)], (1,), **{option: {"x": value}})


def test_float_length_in_schema_is_accepted(load):
    assert load([make_int16(1, 2)], (4 / 2,))["x"].tolist() == [[1, 2]]


def test_vector_stacks_with_scalars(load):
    batch = load([make_int16(7, 8), make_int16(9, 10)], (2,), columns={"features": ["x", "id"]})
    assert batch["features"].tolist() == [[7, 8, 0], [9, 10, 1]]


def test_equal_cells_in_a_list_share_no_memory(load):
    first, second = load([make_int16(1), make_int16(1)], (None,))["x"]
    first.zero_()
    assert second.tolist() == [1]


def encode_header(descr, shape):
    return encode_npy_with_header(
        f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}"
    )


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (make_int16(1, 2, 3), r"shape \(3,\), not \(2,\).*ragged"),
        (np.array([1.5, 2]), "float64, not int16"),
        (encode_npy(make_int16(1, 2))[:-1], "declares 4 bytes of data, but the cell holds 3"),
        (b"", "not a .npy file"),
        (encode_header("<i2", (-1,)), "corrupt"),
        (encode_header("<i2", (2**40,)), "max_cell_bytes"),
        (encode_header("<U1", (2**40, 0)), "max_cell_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("good_cells", [0, 1])
def test_invalid_cell_error_names_column_file_row_and_cause(load, cell, cause, good_cells):
    with pytest.raises(ValueError, match=cause) as caught:
        load([make_int16(1, 2)] * good_cells + [cell], (2,))
    assert "'x'" in str(caught.value)
    assert f"part-0.parquet: row {good_cells} of column" in str(caught.value)


def test_uint64_beyond_int64_is_an_error(load):
    with pytest.raises(ValueError, match="9223372036854775808 does not fit"):
        load([np.array([2**63], np.uint64)], (1,), np.uint64)


class CreatesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both_codecs
def test_object_arrays_are_never_unpickled(load, codec, tmp_path):
    with pytest.raises(ValueError, match="pickled objects"):
        load([np.array([CreatesDirectory(tmp_path / "ran")])], (1,), np.object_, codec)
    assert not (tmp_path / "ran").exists()


@both_codecs
@pytest.mark.parametrize("shape", [(1000,), (None,)])
def test_max_cell_bytes_limits_arrays(load, codec, shape):
    cells = [np.zeros(1000, np.int16)]
    assert len(load(cells, shape, codec=codec, max_cell_bytes=3000)["x"][0]) == 1000
    with pytest.raises(ValueError, match="max_cell_bytes=1,000"):
        load(cells, shape, codec=codec, max_cell_bytes=1000)


def test_schema_with_huge_shape_raises(load):
    with pytest.raises(ValueError, match=r"'x'.*max_cell_bytes"):
        load([make_int16(1)], (2**40, 2**40))


def test_zip_method_with_unbounded_output_raises(load):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("arr.npy", encode_npy(make_int16(1)))
    with pytest.raises(ValueError, match="neither stored nor deflated"):
        load([file.getvalue()], (1,), codec="CompressedNdarrayCodec")


def test_custom_codec_can_be_excluded_or_decoded_in_map_cells(load):
    field = [b"\1\2"], (2,), np.uint8, "my_project.codecs.RawCodec"
    with pytest.raises(ValueError, match=r"'x'.*my_project\.codecs\.RawCodec.*columns"):
        load(*field)
    assert list(load(*field, columns=["id"])) == ["id"]
    batch = load(*field, map_cells={"x": lambda cell, rng: np.frombuffer(cell, np.uint8)})
    assert batch["x"].tolist() == [[1, 2]]


def test_pickled_schema_code_is_never_run(tmp_path):
    directory = write_dataset(
        tmp_path / "data", pickle.dumps(CreatesDirectory(tmp_path / "ran")), {"x": [1]}
    )
    with pytest.raises(ValueError, match=r"refused.*mkdir"):
        ParquetLoader(directory)
    assert not (tmp_path / "ran").exists()


def test_source_spans_datasets_with_different_schemas(tmp_path):
    def write(name, codec, cell):
        schema = pickle_schema(("x", np.int16, cell.shape, codec), ("id", np.int8, (), None))
        return write_dataset(tmp_path / name, schema, {"x": [CODECS[codec](cell)], "id": [1]})

    directories = [
        write("a", "NdarrayCodec", make_int16(1)),
        write("b", "NdarrayCodec", make_int16(2, 3)),
    ]
    for source in (directories, tmp_path):
        (batch,) = ParquetLoader(source, 2)
        assert [row.tolist() for row in batch["x"]] == [[1], [2, 3]]
    write("c", "CompressedNdarrayCodec", make_int16(4))
    with pytest.raises(ValueError, match=r"'x' is encoded by .* in another"):
        ParquetLoader(tmp_path)
    assert len(ParquetLoader(tmp_path, columns=["id"])) == 3


def test_string_array_with_numeric_dtype_raises(load):
    assert load([np.array(["a", "é"])], (2,), np.str_)["x"] == [["a", "é"]]
    with pytest.raises(ValueError, match=r"'x'.*requests torch\.int32"):
        load([np.array(["a", "é"])], (2,), np.str_, dtypes={"x": torch.int32})
