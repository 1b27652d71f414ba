import os
import pickle
import sys
from decimal import Decimal

import numpy as np
import pytest
from petastorm_files import FIXTURES, pickle_schema, read_pickled_schema

from io_petastorm_adaptor._petastorm.unischema import (
    MAX_SCHEMA_BYTES,
    NDARRAY,
    SCALAR,
    Field,
    read_unischema,
)

FIELDS = [("größe", np.uint16, (None, 3), "NdarrayCodec"), ("price", Decimal, (), None)]
EXPECTED = {
    "größe": Field("größe", np.uint16, (None, 3), NDARRAY, nullable=True),
    "price": Field("price", Decimal, (), SCALAR, nullable=True),
}


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", range(6))
def test_every_pickle_protocol_is_read(protocol):
    assert read_unischema(pickle_schema(*FIELDS, protocol=protocol)) == EXPECTED


@pytest.mark.parametrize(
    "package", ["av.ml.dataset_toolkit", "av.experimental.deepdrive.dataset_toolkit"]
)
def test_former_package_names_are_read(package):
    assert read_unischema(pickle_schema(*FIELDS, package=package)) == EXPECTED


def test_python_2_strings_are_utf_8():
    pickled = pickle_schema(("NAME", np.int8, (), None), protocol=0)
    pickled = pickled.replace(b"VNAME\n", rb"S'gr\xc3\xb6\xc3\x9fe'" + b"\n")
    assert list(read_unischema(pickled)) == ["größe"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (np.bool_, np.bool_),
        (np.longlong, np.int64),
        (np.dtype(">f4"), np.float32),
        (np.dtype("U7"), np.str_),
        (np.dtype("M8[ns]"), np.datetime64),
        (int, np.int64),
        (str, np.str_),
    ],
)
@pytest.mark.parametrize("protocol", [0, 4])
def test_type_aliases_are_resolved(written, read, protocol):
    pickled = pickle_schema(("x", written, (), None), protocol=protocol)
    assert read_unischema(pickled)["x"].scalar_type is read


def test_axes_may_be_numpy_integers():
    pickled = pickle_schema(("x", np.uint8, tuple(np.array([300, 2])), "NdarrayCodec"))
    assert read_unischema(pickled)["x"].shape == (300, 2)


@pytest.mark.parametrize("protocol", [0, 4])
def test_pickle_with_function_call_is_refused_without_running_it(tmp_path, protocol):
    with pytest.raises(ValueError, match=r"refused.*mkdir"):
        read_unischema(pickle.dumps(PickledCall(os.mkdir, str(tmp_path / "ran")), protocol))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [b"builtins\neval", b"numpy\nload", b"this\ns"])
def test_schema_with_extra_global_is_refused_without_import(name):
    with pytest.raises(ValueError, match="refused"):
        read_unischema(b"c" + name + b"\n0" + pickle_schema(*FIELDS, protocol=0))
    assert "this" not in sys.modules


def test_unsupported_codec_affects_only_its_field(tmp_path):
    codec = PickledCall(os.mkdir, str(tmp_path / "ran"))
    fields = read_unischema(pickle_schema(("x", np.int8, (), codec), *FIELDS))
    assert fields.pop("x").unsupported_class.endswith(".mkdir")
    assert fields == EXPECTED
    assert not (tmp_path / "ran").exists()


def test_every_truncation_is_refused():
    pickled = read_pickled_schema(FIXTURES / "summary_metadata")
    for end in range(len(pickled)):
        with pytest.raises(ValueError, match="corrupt"):
            read_unischema(pickled[:end])


def test_oversized_schema_is_refused():
    with pytest.raises(ValueError, match="limit"):
        read_unischema(bytes(MAX_SCHEMA_BYTES + 1))
