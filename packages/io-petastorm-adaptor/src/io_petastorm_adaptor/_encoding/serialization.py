"""Converts the encodings of columns to and from JSON data. The keys here are a stored format."""

from collections.abc import Mapping
from typing import Any

from .bucketized import Bucketized
from .fitted import ColumnEncoding, FittedEncoding
from .hashed import Hashed
from .standardized import Standardized
from .vocabulary import Vocabulary

Settings = Vocabulary | Hashed | Standardized | Bucketized

_SETTINGS_CLASSES: dict[str, Any] = {
    "Vocabulary": Vocabulary,
    "Hashed": Hashed,
    "Standardized": Standardized,
    "Bucketized": Bucketized,
}


def serialize_encodings(encodings: Mapping[str, ColumnEncoding]) -> dict[str, dict[str, Any]]:
    """Return the JSON data of each column. A shared encoding is stored with its first column."""
    first_names: dict[FittedEncoding, str] = {}
    columns: dict[str, dict[str, Any]] = {}
    for name, encoding in encodings.items():
        fitted = encoding.fitted
        class_name = next(k for k, v in _SETTINGS_CLASSES.items() if isinstance(fitted.settings, v))
        column = columns[name] = {"encoding": class_name, "list_shape": encoding.list_shape}
        if encoding.value_kind is not None:
            column["value_kind"] = encoding.value_kind
        if not encoding.is_fitted:
            column["is_fitted"] = False
        if first_names.setdefault(fitted, name) == name:
            column |= {"settings": fitted.settings._to_dict(), "learnt": fitted.to_dict()}
        else:
            column["shared_with"] = first_names[fitted]
    return columns


def deserialize_encodings(columns: Mapping[str, Any]) -> dict[str, ColumnEncoding]:
    """Invert `serialize_encodings`."""
    encodings: dict[str, ColumnEncoding] = {}
    for name, column in columns.items():
        if "shared_with" in column:
            fitted = encodings[column["shared_with"]].fitted
        else:
            settings = _SETTINGS_CLASSES[column["encoding"]](**column["settings"])
            fitted = settings._restore(column["learnt"])
        list_shape = tuple(column["list_shape"])
        encodings[name] = ColumnEncoding(
            fitted, list_shape, column.get("value_kind"), is_fitted=column.get("is_fitted", True)
        )
    return encodings


def get_format_version(columns: Mapping[str, Any]) -> int:
    """Return the lowest format that holds `columns`, so that older readers keep working."""
    needs_format_2 = any(
        "shared_with" in column or column["encoding"] == "Bucketized" or "log" in column["settings"]
        for column in columns.values()
    )
    return 2 if needs_format_2 else 1
