"""The `Source` protocol, and the `Snapshot` that it provides."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._storage.base import Storage
from .._storage.file_info import FileInfo
from .table_fields import FieldPath

# Identifies a snapshot of a table. It is stored in states, so it must be JSON-serializable.
TableVersion = dict[str, Any]

RESTART_HINT = (
    "To take the data as it is now, load no state; in core-runner, pass restart_loaders=True"
)


class VersionExpiredError(ValueError):
    """The requested version of a table is no longer available."""


@dataclass(frozen=True)
class Snapshot:
    """The Parquet files of a source at one point in time, with the source's metadata about them.

    Attributes:
        storage: The storage of `files`.
        files: The data files, in reading order.
        names: For each file, a name that stays the same when the dataset is moved.
        partitions: For each partition column, its value for each file. If `schema` is None, the
            values are the strings in the directory names.
        unpartitioned_paths: The paths of the files that lack a value for some partition column.
        root_directories: The directories that may hold a `_common_metadata` file.
        nested_partitions: Like `partitions`, for the struct fields that a table is partitioned by.
        schema: A table's columns, from `create_table_field`. If None, the footers define them.
        deleted_rows: By file path, the sorted indices of the file's deleted rows.
        version: The argument for `Source.get_snapshot` that returns this snapshot, or None for
            plain files.
        schema_metadata: The schema metadata of a table in memory, which its files do not store.
        base_directories: For each listed file's path, the dataset's directory that contains it.
        table_name: If the files are consecutive parts of a table in memory, its name in messages.
        allows_local_paths: Whether an image column may refer to any local file.
        legacy_names: For each of `names` in which release 0.2 included a URL's user information,
            that form. States of that release hold digests of it.
    """

    storage: Storage
    files: list[FileInfo]
    names: list[str]
    partitions: dict[str, pa.Array] = field(default_factory=dict)
    unpartitioned_paths: frozenset[str] = frozenset()
    root_directories: list[str] = field(default_factory=list)
    nested_partitions: dict[FieldPath, pa.Array] = field(default_factory=dict)
    schema: pa.Schema | None = None
    deleted_rows: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    version: TableVersion | None = None
    schema_metadata: Mapping[bytes, bytes] = field(default_factory=dict)
    legacy_names: Mapping[str, str] = field(default_factory=dict, repr=False)
    base_directories: Mapping[str, str] = field(default_factory=dict)
    allows_local_paths: bool = False
    table_name: str | None = None

    def get_base_directories(self) -> Mapping[str, str]:
        """Return the dataset's directory for the path of each file that is inside one."""
        if self.version is None:
            return self.base_directories
        return {  # A table names its own files relative to its directory.
            file.path: file.path.removesuffix(f"/{name}")
            for file, name in zip(self.files, self.names, strict=True)
            if file.path.endswith(f"/{name}")
        }

    def get_legacy_names(self) -> list[str]:
        """Return `names` in the form that release 0.2 used."""
        return [self.legacy_names.get(name, name) for name in self.names]

    def select_files(self, file_mask: NDArray[np.bool_]) -> "Snapshot":
        """Return a snapshot of the files for which `file_mask` is true."""
        files = list(compress(self.files, file_mask))
        return replace(
            self,
            files=files,
            names=list(compress(self.names, file_mask)),
            partitions={
                name: values.filter(pa.array(file_mask)) for name, values in self.partitions.items()
            },
            nested_partitions={
                path: values.filter(pa.array(file_mask))
                for path, values in self.nested_partitions.items()
            },
            deleted_rows={
                file.path: self.deleted_rows[file.path]
                for file in files
                if file.path in self.deleted_rows
            },
        )


class Source(Protocol):
    """Listed files, a Delta or Iceberg table, or a table in memory. It must be picklable."""

    def get_snapshot(self, version: TableVersion | None = None) -> Snapshot:
        """Return the snapshot of `version`, or by default the one that the user selected.

        Raises:
            ValueError: If the source no longer has `version`.
        """

    def find_oldest_version(self) -> TableVersion | None:
        """Return the oldest version in a table's history, or None if there is no history."""
        return None
