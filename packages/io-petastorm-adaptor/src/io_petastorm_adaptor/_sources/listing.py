"""Files, directories and globs as a source."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import compress

from .._storage.base import Storage
from .._storage.file_info import DirectoryInfo, FileInfo, PathInfo
from .hive import get_table_root, is_partition, parse_partitions
from .hub_splits import check_single_split, select_split
from .snapshot import Snapshot, Source, TableVersion
from .table_logs import LOG_DIRECTORY_NAMES, find_iceberg_log, find_table, probe_iceberg_log

_GLOB = re.compile(r"[*?[]")
# Files that exporters and Windows write beside data, and Hadoop's directory markers on S3.
_NON_DATA_NAME = re.compile(
    r"(README|LICEN[SC]E|NOTICE)(\.txt|\.rst)?|.*\.md|dataset_infos?\.json|.*_\$folder\$"
    r"|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier"
)
_TABLE_HINTS = {
    "Delta": "Pass the table's root directory alone, and choose its rows with filters",
    "Iceberg": "Pass its current metadata/*.metadata.json file, or pyiceberg's table",
    "Hudi": "Pass the list of its current files, which is right only without row-level deletes; "
    "else export it to plain Parquet",
}


class ListingSource(Source):
    """Lists each data file once: in the order of `paths`, and by name within each path."""

    def __init__(self, storage: Storage, paths: list[str], split_name: str | None = None) -> None:
        self.storage, self._paths, self._split_name = storage, paths, split_name
        # A single path is usually a directory, so listing it first saves a `stat` request.
        is_single_path = len(paths) == 1 and "*" not in paths[0]
        self._children = storage.list_children(paths[0]) if is_single_path else []

    def is_delta_table(self) -> bool:
        return DirectoryInfo(f"{self._paths[0]}/_delta_log") in self._children

    def get_snapshot(self, version: TableVersion | None = None) -> Snapshot:
        files_and_roots: dict[str, tuple[FileInfo, str]] = {}
        for files, root in self.storage.map(self._expand_path, self._paths):
            for file in files:
                files_and_roots.setdefault(file.path, (file, root))
        roots = dict.fromkeys(root for _, root in files_and_roots.values())
        suffixes = {path: path[len(root) :] for path, (_, root) in files_and_roots.items()}
        names = _make_relative(suffixes.items())
        legacy_names = _make_relative(
            (self.storage.get_legacy_path(path), suffix) for path, suffix in suffixes.items()
        )
        # A source may span several tables.
        roots |= dict.fromkeys(
            map(get_table_root, dict.fromkeys(map(posixpath.dirname, files_and_roots)))
        )
        if self._children and all(
            _get_name(child) != "_common_metadata" for child in self._children
        ):
            roots.pop(self._paths[0], None)
        partitions, incomplete = parse_partitions(list(suffixes.values()))
        return Snapshot(
            self.storage,
            files=[file for file, _ in files_and_roots.values()],
            names=names,
            legacy_names={
                new: old for new, old in zip(names, legacy_names, strict=True) if new != old
            },
            partitions=partitions,
            unpartitioned_paths=frozenset(
                path
                for path, is_incomplete in zip(files_and_roots, incomplete, strict=True)
                if is_incomplete
            ),
            root_directories=list(filter(None, roots)),
            base_directories={path: root for path, (_, root) in files_and_roots.items()},
        )

    def _expand_path(self, path: str) -> tuple[list[FileInfo], str]:
        """Return the data files of `path`, and the directory below which partitions begin."""
        storage = self.storage
        entry = DirectoryInfo(path) if self._children else storage.stat(path)
        if isinstance(entry, FileInfo):
            directory = posixpath.dirname(path)
            return self._select_split(path, directory, [entry]), get_table_root(directory)
        if entry is not None:
            directory, entries = path, self._children
            if not entries or any(isinstance(child, DirectoryInfo) for child in entries):
                entries = storage.list_directory(path, recursive=True)
        elif wildcard := _GLOB.search(path):
            directory = path[: wildcard.start()].rpartition("/")[0]
            pattern = path[len(directory) :].lstrip("/").split("/")
            exists = not directory or storage.stat(directory)
            entries = list(self._match_glob(directory, pattern)) if exists else []
        else:
            raise FileNotFoundError(f"{path} does not exist")
        self._refuse_tables(directory, entries, is_fully_listed=entry is not None)
        files = {child.path: child for child in entries if isinstance(child, FileInfo)}
        data_files = [
            files[child] for child in sorted(files) if _is_data_file(child[len(directory) :])
        ]
        if not data_files:
            raise FileNotFoundError(
                f"no data files in {path}; names that start with '_' or '.' are skipped"
            )
        if self._split_name is None and entry is not None:  # A glob chooses its files explicitly.
            check_single_split(path, [file.path[len(directory) :] for file in data_files])
        return self._select_split(path, directory, data_files), get_table_root(directory)

    def _select_split(self, path: str, directory: str, files: list[FileInfo]) -> list[FileInfo]:
        if self._split_name is None:
            return files
        names = [file.path[len(directory) :] for file in files]
        return list(compress(files, select_split(path, names, self._split_name)))

    def _match_glob(self, directory: str, pattern: list[str]) -> Iterator[PathInfo]:
        """Yield the entries below `directory` that match the components of `pattern`.

        The contents of a matching directory match too. Table logs and hidden directories are always
        yielded, for `_refuse_tables`.
        """
        if pattern in ([], ["**"]):
            yield from self.storage.list_directory(directory, recursive=True)
            return
        head, *rest = pattern
        if head == "**":
            yield from self._match_glob(directory, rest)
        subdirectories = []
        children = self.storage.list_directory(directory, recursive=False)
        is_literal = head in map(_get_name, children)  # A name that exists is not a pattern.
        for entry in children:
            name = _get_name(entry)
            matches = name == head if is_literal else fnmatchcase(name, head)
            if isinstance(entry, FileInfo):
                if matches and not rest:
                    yield entry
            elif name == "metadata" and (log := find_iceberg_log(self.storage, entry.path)):
                yield DirectoryInfo(log)
            elif not _is_data_file(f"/{name}/x"):
                yield entry
            elif matches:
                subdirectories.append(entry.path)
        remaining_pattern = pattern if head == "**" else rest
        for entries in self.storage.map(
            lambda path: list(self._match_glob(path, remaining_pattern)), subdirectories
        ):
            yield from entries

    def _refuse_tables(
        self, directory: str, entries: list[PathInfo], *, is_fully_listed: bool
    ) -> None:
        """Raise `ValueError` if `directory` contains, or is inside, a Delta, Iceberg or Hudi table.

        `is_fully_listed` means that `entries` is complete, so `directory` needs no probe.
        """
        paths = [entry.path for entry in entries]
        for candidate in {directory, get_table_root(directory)}:
            if not (is_fully_listed and candidate == directory):
                paths += filter(
                    self.storage.probe,
                    (f"{candidate}/{log_name}" for log_name in LOG_DIRECTORY_NAMES),
                )
            parent, _, name = candidate.rpartition("/")
            if name == "data":
                paths.append(probe_iceberg_log(self.storage, parent))
        if table := find_table(paths):
            raise ValueError(
                f"{table.directory} is a {table.format_name} table, whose directory also holds "
                f"rows that are no longer in the table. {_TABLE_HINTS[table.format_name]}."
            )


def _make_relative(paths_and_suffixes: Iterable[tuple[str, str]]) -> list[str]:
    """Return the paths relative to their roots' common directory. A path is root + suffix."""
    pairs = list(paths_and_suffixes)
    roots = {path.removesuffix(suffix) + "/" for path, suffix in pairs}
    base = posixpath.commonprefix(list(roots)).rpartition("/")[0]
    return [path[len(base) :].lstrip("/") for path, _ in pairs]


def _get_name(entry: PathInfo) -> str:
    return posixpath.basename(entry.path)


def _is_data_file(relative_path: str) -> bool:
    *directories, name = relative_path.split("/")
    hidden_prefixes = ("_", ".")
    return not (
        name.startswith(hidden_prefixes)
        or _NON_DATA_NAME.fullmatch(name)
        or any(
            directory.startswith(hidden_prefixes) and not is_partition(directory)
            for directory in directories
        )
    )
