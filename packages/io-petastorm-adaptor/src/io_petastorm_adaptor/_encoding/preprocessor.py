"""`Preprocessor`: a loader's conversion from rows to a batch, saved for serving."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from .._columns.arrays import get_list_levels
from .._columns.base import CellColumn, format_dtype
from .._columns.batch_schema import BatchSchema, get_default_columns
from .._columns.entries import BatchEntry
from .._columns.fields import FieldPath, iter_paths
from .._columns.options import ColumnOptions
from .._dataset.dataset import Dataset
from .._sources.memory import MemorySource
from .._utils.buffers import gather_rows
from .fitted import ColumnEncoding
from .request_casts import RequestCast
from .rows import RawRows
from .saved_files import FileFormat
from .serialization import deserialize_encodings, serialize_encodings
from .serving_schema import infer_serving_schema
from .small_requests import adapt_to_small_requests

_FILE_FORMAT = FileFormat(
    "Preprocessor", versions=(1,), prefix=re.compile(rb'\s*\{\s*"format":\s*\d+,\s*"arrow_schema":')
)


class Preprocessor:
    """Converts raw rows to the batch that a `ParquetLoader` gives for them.

    Get one from `loader.create_preprocessor()` or `Preprocessor.load(path)`, rather than from the
    constructor. It holds the loader's `columns`, `encode`, `fill_nulls`, `dtypes`, `pad`, `ragged`
    and `time_unit`, and needs no access to the data. It is thread-safe and picklable.

    Examples:
        >>> import pyarrow as pa
        >>> from io_petastorm_adaptor import ParquetLoader
        >>> table = pa.table({"a": [1, None], "b": [3, 4], "label": [0, 1]})
        >>> columns = {"x": ["a", "b"], "y": "label"}
        >>> loader = ParquetLoader(table, columns=columns, fill_nulls={"a": -1})
        >>> loader.create_preprocessor()([{"a": None, "b": 7}])
        {'x': tensor([[-1,  7]])}
    """

    def __init__(
        self, schema: pa.Schema, options: Mapping[str, Any], encodings: Mapping[str, ColumnEncoding]
    ) -> None:
        self._schema, self._options, self._encodings = schema, options, encodings
        # The loader's own code builds the entries, from a dataset with the schema and no rows.
        empty_table = pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)
        dataset = Dataset(MemorySource(empty_table).get_snapshot())
        adapted = {name: adapt_to_small_requests(encoding) for name, encoding in encodings.items()}
        self._entries = BatchSchema(dataset, ColumnOptions(**options, encodings=adapted)).entries
        self._casts = {name: RequestCast(dataset.get_field(name)) for name in schema.names}

    def __call__(self, rows: Any) -> dict[str, Any]:
        """Convert `rows`: an Arrow table, a data frame, a dict of lists or a list of dicts.

        An entry whose columns are all absent, such as the label, is left out of the batch.

        Raises:
            ValueError: If `rows` is empty, has only some of an entry's columns, or has a value that
                the loader would refuse.
        """
        raw_rows = RawRows(rows)
        names = [name for name in raw_rows.names if name in self._casts]
        arrays = {name: self._casts[name].read_column(raw_rows) for name in names}
        entries = [entry for entry in self._entries if _is_present(entry, raw_rows)]
        row_count = len(arrays[names[0]]) if entries else 0
        if not row_count:
            raise ValueError(
                f"rows must have at least one row, and the columns of an entry in "
                f"{self._options['columns']}; its columns are {raw_rows.names}"
            )
        batch = {}
        for entry in entries:
            buffer = entry.prepare(arrays)
            if not entry.column.is_stack:  # Only a stack never shares memory with `rows`.
                buffer = gather_rows([buffer])
            (batch[entry.key],) = entry.column.split(buffer, row_count)
        return batch

    def save(self, path: str | os.PathLike[str], *, filesystem: Any = None) -> None:
        """Write the preprocessor as JSON to the path or URL `path`. All ranks may do so at once.

        Raises:
            FileExistsError: If `path` exists, and is neither a saved preprocessor nor empty.
        """
        document = {
            "format": 1,
            "arrow_schema": base64.b64encode(self._schema.serialize()).decode(),
            "options": self._options,
            "encode": serialize_encodings(self._encodings),
        }
        _FILE_FORMAT.write(document, path, filesystem)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, filesystem: Any = None) -> "Preprocessor":
        """Read the preprocessor that `save` wrote to `path`. No code in the file is ever run."""
        return _FILE_FORMAT.read(cls._from_document, path, filesystem)

    @classmethod
    def _from_document(cls, document: Mapping[str, Any]) -> "Preprocessor":
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(document["arrow_schema"])))
        return cls(schema, document["options"], deserialize_encodings(document["encode"]))


def create_preprocessor(
    dataset: Dataset, batch_schema: BatchSchema, options: ColumnOptions
) -> Preprocessor:
    """Return the preprocessor for a loader's `batch_schema`, or raise if it would differ."""
    weight_keys = options.get_weight_entry()  # Sampling weights apply only to training.
    entries = [entry for entry in batch_schema.entries if entry.key not in weight_keys]
    names = list(dict.fromkeys(path[0] for entry in entries for path in entry.paths))
    for entry in entries:
        has_json = any(
            json[: len(path)] == path for path in entry.paths for json in dataset.json_paths
        )
        if has_json or isinstance(entry.column, CellColumn):
            raise ValueError(
                f"a Preprocessor cannot decode images, Petastorm codecs or Json features, which "
                f"{entry.key!r} needs; create it from a loader without that entry in columns"
            )
    columns = options.columns or {name: name for name in get_default_columns(dataset)}
    read_names = {
        ".".join(path) for name in names for path in iter_paths((name,), dataset.get_type(name))
    }
    encodings: dict[str, Any] = {k: v for k, v in options.encodings.items() if k in read_names}
    stacks = (entry for entry in entries if isinstance(columns.get(entry.key), list))
    stacked_paths = {path for entry in stacks for path in entry.paths}
    preprocessor = Preprocessor(
        infer_serving_schema(dataset, names, encodings, stacked_paths),
        {
            "columns": columns,
            "fill_nulls": _serialize_scalars("fill_nulls", options.fill_nulls),
            "dtypes": {
                name: "object" if dtype is object else format_dtype(dtype)
                for name, dtype in options.dtypes.items()
                if name not in weight_keys
            },
            "pad": _serialize_scalars("pad", options.pad),
            "ragged": options.ragged,
            "time_unit": options.time_unit,
        },
        encodings,
    )
    for entry, served_entry in zip(entries, preprocessor._entries, strict=True):
        if (expected := entry.column.describe()) != (actual := served_entry.column.describe()):
            raise ValueError(
                f"the loader gives {expected} for {entry.key!r}, but a Preprocessor would give "
                f"{actual}; declare that entry in dtypes, ragged or pad, or leave it out of columns"
            )
    return preprocessor


def _serialize_scalars(option: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` as JSON data, or raise for one that JSON would not restore."""
    scalars = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    for name, value in scalars.items():
        if not isinstance(value, str | int | float | None):
            raise ValueError(
                f"{option}[{name!r}] is {value!r}, which a Preprocessor cannot save; use a number "
                "or a string"
            )
    return scalars


def _is_present(entry: BatchEntry, rows: RawRows) -> bool:
    """Return whether `rows` has all of the columns of `entry`, or raise if it has only some."""
    missing_paths = [path for path in entry.paths if not _has_path(rows, path)]
    if 0 < len(missing_paths) < len(entry.paths):
        raise ValueError(
            f"rows lacks the columns {['.'.join(path) for path in missing_paths]}, which "
            f"{entry.key!r} needs; add them, with None for a missing value"
        )
    return not missing_paths


def _has_path(rows: RawRows, path: FieldPath) -> bool:
    """Return whether `rows` has the field at `path`. A struct that is all None has every field."""
    if path[0] not in rows.names:
        return False
    if len(path) == 1:
        return True
    data_type = rows.get_column(path[0]).type
    for name in path[1:]:
        item_type = get_list_levels(data_type)[1]
        if not pa.types.is_struct(item_type):
            return True
        if item_type.get_field_index(name) < 0:
            return False
        data_type = item_type.field(name).type
    return True
