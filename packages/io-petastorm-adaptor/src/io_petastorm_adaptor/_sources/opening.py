"""Chooses the `Source` implementation for a `source` argument."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from .._storage.extras import import_extra
from .._storage.urls import resolve_paths
from .._utils.locations import redact_errors
from .delta import DeltaSource
from .hugging_face import HuggingFaceSource, select_dataset_split
from .listing import ListingSource
from .memory import MemorySource, is_table
from .snapshot import Source

if TYPE_CHECKING:
    from .iceberg import IcebergSource

_ICEBERG_METADATA = (".metadata.json", ".metadata.json.gz")


class _ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class _DeltaTable(Protocol):
    def get_add_actions(self) -> Any: ...


class _IcebergTable(Protocol):
    io: Any


class _HuggingFaceDataset(Protocol):
    def with_format(self) -> Any: ...


SourceLike = (
    str
    | os.PathLike[str]
    | Iterable[str | os.PathLike[str]]
    | _ArrowTable
    | _DeltaTable
    | _IcebergTable
    | _HuggingFaceDataset
)


def open_source(source: SourceLike, filesystem: Any, split_name: str | None = None) -> Source:
    """Return the source's files or table. `split_name` selects a Hugging Face split's files."""
    if _is_instance(source, "datasets", "DatasetDict"):
        source, split_name = select_dataset_split(source, split_name), None
    with redact_errors():  # A table object has a URL too.
        opened_source = _open_by_type(source, filesystem, split_name)
    if split_name is not None and not isinstance(opened_source, ListingSource):
        raise ValueError(
            f"split is {split_name!r}, but source is a table, which has no named splits; choose "
            "its rows with filters or a HashSplit"
        )
    return opened_source


def _open_by_type(source: SourceLike, filesystem: Any, split_name: str | None) -> Source:
    if _is_instance(source, "deltalake", "DeltaTable"):
        return DeltaSource(source, filesystem)
    if _is_instance(source, "pyiceberg.table", "Table", "DataScan"):
        return _import_iceberg_source().from_table(source, filesystem)
    if _is_instance(source, "datasets", "IterableDataset", "IterableDatasetDict"):
        raise TypeError(
            f"source is an {type(source).__name__}, which has no random access; call load_dataset "
            "without streaming=True, or pass the hf:// URL of its Parquet files"
        )
    if (is_dataset := _is_instance(source, "datasets", "Dataset")) or is_table(source):
        if filesystem is not None:
            raise ValueError("filesystem must be None when source is a table or a Dataset")
        return HuggingFaceSource(source) if is_dataset else MemorySource(source)
    locations = _parse_locations(source)
    with redact_errors(*locations):
        return _open_locations(locations, filesystem, split_name)


def _open_locations(locations: list[str], filesystem: Any, split_name: str | None) -> Source:
    storage, paths = resolve_paths(locations, filesystem)
    if len(paths) == 1 and paths[0].endswith(_ICEBERG_METADATA):
        return _import_iceberg_source().from_metadata_file(storage, paths[0])
    listing_source = ListingSource(storage, paths, split_name)
    if listing_source.is_delta_table():
        if not storage.is_remote:
            return DeltaSource.from_location(paths[0])
        if filesystem is not None or "?" in locations[0]:
            raise ValueError(
                f"{paths[0]} is a Delta table, and deltalake cannot use filesystem= or a URL's "
                "options to read its log; pass DeltaTable(url, storage_options=...) as the source"
            )
        return DeltaSource.from_location(locations[0])
    return listing_source


def _is_instance(source: Any, module_name: str, *class_names: str) -> bool:
    """Return whether `source` has one of the named classes, without importing their module."""
    module = sys.modules.get(module_name)
    # The user's own package may be named `datasets`, and lack these classes.
    classes = (getattr(module, name, None) for name in class_names)
    return any(isinstance(one, type) and isinstance(source, one) for one in classes)


def _import_iceberg_source() -> "type[IcebergSource]":
    import_extra("pyiceberg", "pyiceberg>=0.12", "An Iceberg table")
    from .iceberg import IcebergSource

    return IcebergSource


def _parse_locations(source: Any) -> list[str]:
    """Validate `source` as one or more paths or URLs, and return them as strings."""
    values = [source] if isinstance(source, str) or not isinstance(source, Iterable) else [*source]
    hint = "give a file, directory, glob or URL, a list of them, or one table"
    for value in values:
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"source has a value of type {type(value).__name__}; {hint}")
    locations = [os.fspath(value) for value in values]
    if not locations or not all(locations):
        raise ValueError(f"source {'has an empty path' if locations else 'is []'}; {hint}")
    # A set's order differs between processes.
    return sorted(locations) if isinstance(source, set | frozenset) else locations
