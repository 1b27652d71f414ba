"""Opens a source as it is now, or as it was when a saved state's run began.

A loader is constructed before it receives a state. An error in data that arrived after the state
was saved must therefore not fail the construction; see `VersionResolver.should_defer`.
"""

import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._sources.hive import INFERRED_TYPES, match_inferred_type
from ..._sources.snapshot import RESTART_HINT, Snapshot, Source, TableVersion
from ..._storage.request_errors import is_access_denied
from ..._storage.retry import is_retry_timeout
from ..._utils.locations import redact_errors
from ..dataset import Dataset
from ..file_set_sketch import find_sketched_names
from ..filters.hash_split import HashSplit
from ..filters.parsing import Filters, match_partitions, parse_filters
from ..partitions import format_time_literals, get_partition_values
from . import format_1


class _SavedSnapshot(NamedTuple):
    """The snapshot that a state's run began with.

    Attributes:
        partition_types: The types that were inferred for its partitions at that time.
        warning: How the source has changed since, or "" if it has not.
    """

    snapshot: Snapshot
    partition_types: dict[str, pa.DataType]
    warning: str


class VersionResolver:
    """Opens versions of one source as datasets, with one selection of columns and rows."""

    def __init__(
        self,
        source: Source,
        requested_columns: Collection[str] | None,
        filters: Filters | None,
        split: HashSplit | None,
        time_unit: str,
    ) -> None:
        self._filters = parse_filters(filters)
        self._source, self._latest = source, source.get_snapshot()
        self._open_dataset = partial(
            Dataset,
            requested_columns=requested_columns,
            filters=self._filters,
            split=split,
            time_unit=time_unit,
        )

    def open_latest(self) -> Dataset:
        return self._open_dataset(self._latest)

    def should_defer(self, error: Exception, validate: Callable[[Dataset], object]) -> bool:
        """Return whether `error` is a data error in a source of several files or versions.

        Args:
            error: What opening and validating the latest dataset raised.
            validate: Raises if the loader's options do not fit a dataset.
        """
        if is_retry_timeout(error) or is_access_denied(error):
            return False
        latest = self._latest
        if latest.version is None:
            if len(latest.files) < 2:
                return False
            indices = np.arange(len(latest.files))
            subsets = [partial(latest.select_files, indices == index) for index in indices[[0, -1]]]
        else:
            oldest_version = self._source.find_oldest_version()
            if oldest_version in (None, latest.version):
                return False
            subsets = [partial(self._source.get_snapshot, oldest_version)]
        if any(file.path in str(error) for file in latest.files):
            return True
        # An option error does not depend on the files, so every subset of the data reproduces it.
        return not all(self._is_reproduced(subset, validate, error) for subset in subsets)

    def open_saved(
        self, version: str | None, fingerprint: Mapping[str, Any], current: Dataset | None
    ) -> Dataset:
        """Return the dataset that a state's run began with, else `current`, else the latest.

        Args:
            version: The state's version, or None if it has format 1.
            fingerprint: The state's fingerprint, which the caller compares with the result's.
            current: The dataset that the loader has open, if any.

        Raises:
            ValueError: If the table no longer has the state's snapshot, or the state's filters
                kept the wrong rows.
        """
        if current is not None and (
            version == current.version if version else not current.find_differences(fingerprint)
        ):
            return current
        version_fields = json.loads(version or "{}")
        if "table" in version_fields or self._latest.version:
            saved = self._find_table_snapshot(version_fields.get("table"))
        else:
            saved = self._find_file_snapshot(version_fields, fingerprint, current)
        dataset = None if saved is None else self._open_snapshot(saved)
        # Files that only a wider filter selects are not new. Format 1 has another filter text.
        if version and dataset is not None and "table" not in version_fields:
            has_same_filters = dataset.compute_fingerprint()["filters"] == fingerprint["filters"]
            dataset = dataset if has_same_filters else None
        if dataset is None:
            dataset = self.open_latest() if current is None else current
        elif saved and saved.warning and not dataset.find_differences(fingerprint):
            warnings.warn(f"{saved.warning}, as the resumed run did. {RESTART_HINT}", stacklevel=4)
        if version is None and self._filters is not None:
            format_1.check_selected_rows(dataset, fingerprint)
        return dataset

    def _is_reproduced(
        self,
        get_snapshot: Callable[[], Snapshot],
        validate: Callable[[Dataset], object],
        error: Exception,
    ) -> bool:
        try:
            validate(self._open_dataset(get_snapshot()))
        except (ValueError, OSError) as other:
            # The hint after ";" may list the columns, which differ between files.
            return str(other).partition(";")[0] == str(error).partition(";")[0]
        return False

    def _open_snapshot(self, saved: _SavedSnapshot) -> Dataset:
        try:
            return self._open_dataset(saved.snapshot, partition_types=saved.partition_types)
        except FileNotFoundError as error:
            raise ValueError(
                f"the state is for an earlier version of the table, which has been vacuumed: "
                f"{error}. {RESTART_HINT}"
            ) from error

    def _find_table_snapshot(self, saved: TableVersion | None) -> _SavedSnapshot | None:
        latest = self._latest.version
        if saved is None or latest is None or saved.keys() != latest.keys():
            return None
        warning = f"the table is now at {_format_version(latest)}; reading {_format_version(saved)}"
        with redact_errors():  # The error may contain the table's URL.
            snapshot = self._source.get_snapshot(saved)
        return _SavedSnapshot(snapshot, {}, warning if saved != latest else "")

    def _find_file_snapshot(
        self,
        version_fields: Mapping[str, Any],
        fingerprint: Mapping[str, Any],
        current: Dataset | None,
    ) -> _SavedSnapshot | None:
        """Return the files that a state's run began with, or None if one of them is missing."""
        type_names = version_fields.get("partitions", {})
        types = {
            name: INFERRED_TYPES[type_name]
            for name, type_name in type_names.items()
            if type_name in INFERRED_TYPES
        }

        def find_saved_files(snapshot: Snapshot) -> NDArray[np.bool_] | None:
            if not version_fields:
                return format_1.find_saved_files(snapshot, fingerprint, current)
            times = [file.modification_time for file in snapshot.files]
            sketch, file_count = version_fields["names"], version_fields["files"]
            return find_sketched_names(sketch, file_count, snapshot.names, times)

        for candidates in self._iter_candidate_files(types):
            is_saved = find_saved_files(candidates)
            if is_saved is None and candidates.legacy_names:
                legacy_names = candidates.get_legacy_names()
                is_saved = find_saved_files(replace(candidates, names=legacy_names))
            if is_saved is not None and is_saved.any():
                break
        else:
            return None
        snapshot = candidates.select_files(is_saved)
        if version_fields:  # New directories may have added partition columns.
            partitions = {n: texts for n, texts in snapshot.partitions.items() if n in type_names}
            snapshot = replace(snapshot, partitions=partitions)
        warning = ""
        if new_names := list(compress(candidates.names, ~is_saved)):
            warning = (
                f"the source has {len(new_names):,} new file(s), such as {new_names[0]}; "
                "ignoring them"
            )
        return _SavedSnapshot(snapshot, types, warning)

    def _iter_candidate_files(self, types: Mapping[str, pa.DataType]) -> Iterator[Snapshot]:
        """Yield the files that partition pruning keeps with these `types`, and then all files.

        A state's sketch covers only the files that remained after pruning.
        """
        latest = self._latest
        if self._filters is not None and latest.partitions:
            has_types = np.ones(len(latest.files), np.bool_)
            for name in types.keys() & latest.partitions.keys():
                has_types &= match_inferred_type(latest.partitions[name], types[name])
            keep = ~has_types | [file.path in latest.unpartitioned_paths for file in latest.files]
            values = get_partition_values(latest.select_files(has_types), types)
            filters = format_time_literals(self._filters, latest)
            keep[has_types] |= match_partitions(filters, values, int(has_types.sum()))
            yield latest.select_files(keep)
        yield latest


def _format_version(version: TableVersion) -> str:
    return ", ".join(f"{key} {value}" for key, value in version.items() if key != "id")
