"""Reads the fields of a Petastorm dataset from its pickled `Unischema`."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import six

from . import pickle_reader
from .pickle_reader import Record

UNISCHEMA_KEY = b"dataset-toolkit.unischema.v1"
MAX_SCHEMA_BYTES = 8 << 20  # About 25,000 fields
MAX_AXES = 32

SCALAR = "petastorm.codecs.ScalarCodec"
NDARRAY = "petastorm.codecs.NdarrayCodec"
COMPRESSED_NDARRAY = "petastorm.codecs.CompressedNdarrayCodec"
IMAGE = "petastorm.codecs.CompressedImageCodec"
_CODECS = {SCALAR, NDARRAY, COMPRESSED_NDARRAY, IMAGE}

# Listed explicitly, because NumPy adds and drops such aliases between its releases.
_NUMPY_TYPES = {
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{name: name for name in ("float16", "float32", "float64", "complex64", "complex128")},
    "bool": "?",
    "bool_": "?",
    "intc": "i4",
    "uintc": "u4",
    "longlong": "i8",
    "ulonglong": "u8",
    "string_": "S",
    "bytes_": "S",
    "unicode_": "U",
    "str_": "U",
    "object_": "O",
    "void": "V",
    "datetime64": "M",
    "timedelta64": "m",
}
_PYTHON_TYPES = {"bool": "?", "int": "i8", "long": "i8", "float": "f8", "object": "O"}
_PYTHON_TYPES |= {"str": "U", "unicode": "U", "bytes": "S"}
_TYPES: dict[str, type] = {
    **{f"numpy.{name}": np.dtype(code).type for name, code in _NUMPY_TYPES.items()},
    **{f"builtins.{name}": np.dtype(code).type for name, code in _PYTHON_TYPES.items()},
    "decimal.Decimal": Decimal,
}
_SPARK_TYPES = (
    *("Array", "Binary", "Boolean", "Byte", "Char", "Date", "DayTimeInterval", "Decimal", "Double"),
    *("Float", "Integer", "Long", "Map", "Null", "Short", "String", "Struct", "Timestamp"),
    *("TimestampNTZ", "Varchar"),
)
_ALLOWED_GLOBALS = {
    *_CODECS,
    *_TYPES,
    *(f"pyspark.sql.types.{name}Type" for name in _SPARK_TYPES),
    "pyspark.sql.types.StructField",
    "pyspark.serializers._restore",
    "petastorm.unischema.Unischema",
    "petastorm.unischema.UnischemaField",
    "collections.OrderedDict",
    "copyreg._reconstructor",
    "builtins.tuple",
    "numpy.dtype",
    "numpy._core.multiarray.scalar",
    "_codecs.encode",
}
_RENAMED_MODULES = {
    "__builtin__.": "builtins.",
    "copy_reg.": "copyreg.",
    "numpy.core.": "numpy._core.",
    "av.experimental.deepdrive.dataset_toolkit.": "petastorm.",
    "av.ml.dataset_toolkit.": "petastorm.",
}


@dataclass(frozen=True)
class Field:
    """One field of a `Unischema`.

    Attributes:
        name: The column's name.
        scalar_type: A NumPy scalar type or `Decimal`.
        shape: `()` for a scalar, with `None` for an axis of any length; `None` for any shape.
        codec: The full name of the codec's class, or `SCALAR` where there is none.
        nullable: Whether nulls are allowed, which does not mean that there are any.
        unsupported_class: The name of a custom codec or type, which makes the field unreadable.
    """

    name: str
    scalar_type: type
    shape: tuple[int | None, ...] | None
    codec: str
    nullable: bool
    unsupported_class: str | None = None


def read_fields(
    tables: Iterable[Mapping[bytes, bytes]], requested_names: Collection[str] | None
) -> dict[str, Field]:
    """Return the requested fields, from the key-value metadata of each `_common_metadata` file."""
    fields: dict[str, Field] = {}
    for pickled in dict.fromkeys(one[UNISCHEMA_KEY] for one in tables if UNISCHEMA_KEY in one):
        for name, field in read_unischema(pickled).items():
            # Filters may read a scalar field that is not requested.
            if requested_names is None or name in requested_names or field.codec == SCALAR:
                fields[name] = _merge_fields(fields.get(name, field), field)
    return fields


def get_declared_types(fields: Mapping[str, Field]) -> dict[str, pa.DataType]:
    """Return the declared types of the scalar fields. Spark often stores wider types."""
    types = {}
    for name, field in fields.items():
        if field.codec == SCALAR and field.shape == () and not field.unsupported_class:
            dtype: np.dtype[Any] = np.dtype(field.scalar_type)
            if dtype.kind in "biufSU" and dtype != np.float16:  # pyarrow 14 cannot cast to that
                types[name] = pa.from_numpy_dtype(dtype)
    return types


def _merge_fields(one: Field, other: Field) -> Field:
    """Return a field that describes both, for a source that spans several datasets."""
    if one.codec != other.codec:
        raise ValueError(
            f"Petastorm field {one.name!r} is encoded by {one.codec} in one dataset and by "
            f"{other.codec} in another; leave it out of `columns`, or use a loader for each"
        )
    return replace(
        one,
        scalar_type=one.scalar_type if one.scalar_type is other.scalar_type else object,
        shape=one.shape if one.shape == other.shape else None,
        nullable=one.nullable or other.nullable,
    )


def read_unischema(pickled: bytes) -> dict[str, Field]:
    """Return the fields by name, in column order.

    Raises:
        ValueError: If the pickle is corrupt or too large, or names anything but a schema's own
            classes outside a field's custom codec or type.
    """
    if len(pickled) > MAX_SCHEMA_BYTES:
        raise ValueError(
            f"the Petastorm schema has {len(pickled):,} bytes; the limit is {MAX_SCHEMA_BYTES:,}"
        )
    try:
        root, names = pickle_reader.load(pickled)
        is_schema = _get_class_name(root) == "petastorm.unischema.Unischema"
        entries = (
            [_get_field_values(entry) for entry in _get_field_records(root)] if is_schema else []
        )
        fields = [_parse_field(*values) for values in entries]
    # A pickle with another structure raises one of these errors.
    except (ValueError, TypeError, LookupError, AttributeError, DeprecationWarning) as error:
        raise ValueError(f"the Petastorm schema is corrupt: {error}") from error

    unsupported_values = (
        values for values, field in zip(entries, fields, strict=True) if field.unsupported_class
    )
    names -= pickle_reader.find_global_names(unsupported_values)
    if refused := sorted(
        name for name in names if _normalize_global_name(name) not in _ALLOWED_GLOBALS
    ):
        raise ValueError(f"the Petastorm schema is refused, as it refers to {refused[:5]}")
    if not is_schema:
        raise ValueError("the Petastorm schema is corrupt: its pickle holds no Unischema")
    return {field.name: field for field in fields}


def _normalize_global_name(name: str) -> str:
    """Return `name` with renamed modules replaced by their current names."""
    for old, new in _RENAMED_MODULES.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _get_class_name(value: Any) -> str | None:
    if not isinstance(value, Record) or not value.call:
        return None
    function, arguments = value.call
    name = _normalize_global_name(function.name)
    return _normalize_global_name(arguments[0].name) if name == "copyreg._reconstructor" else name


def _get_field_records(schema: Record) -> list[Record]:
    fields = schema.state.to_dict()["_fields"]
    if fields.call and (arguments := fields.call[1]):  # Python 2's OrderedDict takes pairs
        return [entry for _, entry in arguments[0]]
    return list(fields.items[1::2])


def _get_field_values(entry: Record) -> list[Any]:
    """Return the five values of a field. Up to Petastorm 0.7.6, they were the third argument."""
    arguments = entry.call[1]
    values: list[Any] = arguments[2] if len(arguments) == 3 else arguments
    if len(values) != 5:
        raise ValueError(f"a field has {len(values)} parts, not 5")
    return values


def _parse_field(name: Any, dtype: Any, shape: Any, codec: Any, nullable: Any) -> Field:
    if len(name) > 1024:
        raise ValueError("a field's name is longer than 1,024 characters")
    name = six.ensure_text(name)
    if shape is not None:
        if len(shape) > MAX_AXES:
            raise ValueError(f"field {name!r} has more than {MAX_AXES} axes")
        shape = tuple(map(_parse_axis_length, shape))

    codec_name = (
        SCALAR if codec is None else _get_class_name(codec) or _normalize_global_name(codec.name)
    )
    type_name = _get_type_name(dtype)
    unsupported_class = None if type_name in _TYPES else type_name
    unsupported_class = unsupported_class if codec_name in _CODECS else codec_name
    return Field(
        name, _TYPES.get(type_name, object), shape, codec_name, bool(nullable), unsupported_class
    )


def _parse_axis_length(length: Any) -> int | None:
    if _get_class_name(length) == "numpy._core.multiarray.scalar":
        _, raw = length.call[1]
        if _get_class_name(raw) == "_codecs.encode":  # bytes, before protocol 3
            raw = raw.call[1][0][:8].encode("latin-1")
        length = int.from_bytes(raw[:8], "little")
    if isinstance(length, float) and length.is_integer():  # Petastorm takes `height / 2` too
        length = int(length)
    if length is not None and not (isinstance(length, int) and 0 <= length < 2**63):
        raise ValueError("a shape holds something other than lengths and None")
    return length


def _get_type_name(dtype: Any) -> str:
    if _get_class_name(dtype) != "numpy.dtype":
        return _get_class_name(dtype) or _normalize_global_name(dtype.name)
    code = six.ensure_text(dtype.call[1][0][:16])
    if not re.fullmatch(r"[biufcSUOVMm][0-9]{0,6}", code):
        raise ValueError(f"{code!r} is no NumPy type")
    return f"numpy.{np.dtype(code[0] if code[0] == 'O' else code).type.__name__}"
