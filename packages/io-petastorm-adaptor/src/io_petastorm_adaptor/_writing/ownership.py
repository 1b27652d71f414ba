"""Proves which files in an output directory `write_parquet` wrote. Nothing here changes a file."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from .._sources.hive import is_partition
from .._sources.table_logs import LOG_DIRECTORY_NAMES, find_table, probe_iceberg_log
from .._storage.base import Storage
from .._storage.file_info import DirectoryInfo, FileInfo, PathInfo
from .._storage.local import LocalStorage
from .._storage.request_errors import is_access_denied
from .._storage.retry import is_retry_timeout
from .file_operations import get_local_path, is_symbolic_link

# All of these names and contents are stored, and later releases must recognise them.
FOOTER_KEY = b"io_petastorm_adaptor.write_parquet"
SUCCESS_NAME = "_SUCCESS"
MARKER_NAME = "incomplete.parquet"
STAGING_PREFIX = "_staging-"
STAGING_NOTE_NAME = "note.txt"
# The contents of the staging note, and of the marker in version 0.2.
NOTE = b"write_parquet has not finished this folder. If it was stopped, run it again.\n"
_MARKER_HEADER = NOTE + b"Files being replaced, with their sizes:\n"
_STAGING_NAME = re.compile(rf"{STAGING_PREFIX}[0-9a-f]{{32}}")
_STAGED_NAME = re.compile(r"part-\d{5,}\.\d+")
_PART_NAME = re.compile(r"part-\d{5,}(_\d{5,})?\.parquet")
_SUMMARY_NAMES = ("_metadata", "_common_metadata")  # Readers would apply them to the new files.
_MAX_MARKER_BYTES = 64 << 20


def format_part_name(rank: int, file_index: int = 0) -> str:
    """Return a result file's name. Names sort by `rank`, then by `file_index`."""
    return f"part-{rank:05}{f'_{file_index:05}' if file_index else ''}.parquet"


def format_marker(replaced_files: list[FileInfo]) -> bytes:
    return _MARKER_HEADER + b"".join(_format_marker_line(file) + b"\n" for file in replaced_files)


def find_replaceable_files(storage: Storage, directory: str, *, overwrite: bool) -> list[FileInfo]:
    """Return the Parquet files of the earlier or interrupted result in `directory`.

    Raises:
        FileExistsError: If `directory` holds anything that a new result would replace or be read
            together with, and that is not provably from `write_parquet`. Without `overwrite`, also
            if it holds any visible file and no interrupted result.
    """
    entry = storage.stat(directory)
    if isinstance(entry, FileInfo):
        raise FileExistsError(f"{directory} is a file, but write_parquet needs a directory")
    if entry is None:
        return []
    marker = _read_marker(storage, directory)
    parts, has_success_file = [], False
    for file in _walk_visible_files(storage, directory):
        name = file.path[len(directory) + 1 :]
        if name == SUCCESS_NAME and not file.size:
            has_success_file = True
        elif name == MARKER_NAME and marker is not None:
            continue
        elif not overwrite and marker is None:
            raise FileExistsError(
                f"{directory} already holds {name}; choose another directory, or pass "
                "overwrite=True to replace an earlier result of write_parquet"
            )
        elif _PART_NAME.fullmatch(name):
            parts.append(file)
        elif name in (SUCCESS_NAME, *_SUMMARY_NAMES) or _is_parquet(storage, file):
            raise _create_foreign_file_error(file.path)
    if unproven := _find_unproven_parts(storage, parts, marker, has_success_file):
        raise _create_foreign_file_error(unproven[0].path)
    return parts


def check_outside_tables(storage: Storage, directory: str) -> None:
    """Raise `FileExistsError` if an ancestor of `directory` is a table, also through a link."""
    locations = [(storage, directory)]
    if (local_path := get_local_path(storage, directory)) is not None:
        locations.append((LocalStorage(fs.LocalFileSystem()), os.path.realpath(local_path)))
    for one_storage, path in locations:
        # The slashes of a URL's "://" do not end a directory.
        ancestors = [path[: match.start()] for match in re.finditer("(?<=[^:/])/", path)]
        for log_paths in one_storage.map(partial(_probe_table_logs, one_storage), ancestors):
            _refuse_table(directory, log_paths)


def find_abandoned_staging_directories(storage: Storage, directory: str) -> Iterator[str]:
    """Yield the staging directories in `directory` that hold the note, or nothing at all."""
    for entry in storage.list_directory(directory, recursive=False):
        is_staging = isinstance(entry, DirectoryInfo) and _STAGING_NAME.fullmatch(_get_name(entry))
        if is_staging and not is_symbolic_link(storage, entry.path):
            note = _read_regular_file(storage, f"{entry.path}/{STAGING_NOTE_NAME}", len(NOTE) + 1)
            if note == NOTE or not storage.list_directory(entry.path, recursive=False):
                yield entry.path


def find_staged_files(storage: Storage, staging_directory: str) -> list[str]:
    return [
        entry.path
        for entry in storage.list_directory(staging_directory, recursive=False)
        if isinstance(entry, FileInfo)
        and _STAGED_NAME.fullmatch(_get_name(entry))
        and not is_symbolic_link(storage, entry.path)
    ]


def _walk_visible_files(storage: Storage, directory: str) -> Iterator[FileInfo]:
    """Yield the files that readers of `directory` use, level by level. Refuse links and tables."""
    reserved_paths = {f"{directory}/{name}" for name in (SUCCESS_NAME, *_SUMMARY_NAMES)}
    pending_directories = [directory]
    while pending_directories:
        listings = storage.map(
            partial(storage.list_directory, recursive=False), pending_directories
        )
        entries = sorted((e for listing in listings for e in listing), key=lambda e: e.path)
        _refuse_table(directory, [entry.path for entry in entries])
        pending_directories = []
        for entry in entries:
            name = _get_name(entry)
            is_hidden = name.startswith(("_", ".")) and not is_partition(name)
            if is_hidden and entry.path not in reserved_paths:
                continue
            if is_symbolic_link(storage, entry.path):
                raise FileExistsError(
                    f"{entry.path} is a symbolic link, which write_parquet neither follows nor "
                    "replaces; choose another directory, or move the link"
                )
            if isinstance(entry, FileInfo):
                yield entry
            elif entry.path in reserved_paths or name == MARKER_NAME or _PART_NAME.fullmatch(name):
                raise _create_foreign_file_error(entry.path)
            else:
                pending_directories.append(entry.path)


def _find_unproven_parts(
    storage: Storage, parts: list[FileInfo], marker: bytes | None, has_success_file: bool
) -> list[FileInfo]:
    """Return the `parts` that neither their footer, the marker nor the 0.2 layout proves ours."""
    all_keys = storage.map(partial(_read_footer_keys, storage), parts)
    if marker is None:
        legacy_names = set(map(format_part_name, range(len(parts))))
        is_legacy_result = has_success_file and set(map(_get_name, parts)) == legacy_names
    else:
        is_legacy_result = marker == NOTE
    # Version 0.2 stored no key of its own, and no other library's metadata.
    if is_legacy_result and all(keys == {b"ARROW:schema"} for keys in all_keys):
        return []
    marker_lines = set((marker or b"").splitlines())
    return [
        file
        for file, keys in zip(parts, all_keys, strict=True)
        if FOOTER_KEY not in keys and _format_marker_line(file) not in marker_lines
    ]


def _read_footer_keys(storage: Storage, file: FileInfo) -> set[bytes]:
    """Return the keys of a Parquet footer's metadata, or no keys if `file` is not Parquet."""
    try:
        with storage.open(file) as source:
            return set(pq.read_metadata(source).metadata or ())
    except (OSError, pa.ArrowException) as error:
        if is_retry_timeout(error) or is_access_denied(error):
            raise
        return set()


def _read_marker(storage: Storage, directory: str) -> bytes | None:
    path = f"{directory}/{MARKER_NAME}"
    prefix = _read_regular_file(storage, path, len(_MARKER_HEADER))
    is_marker = prefix in (NOTE, _MARKER_HEADER)
    return _read_regular_file(storage, path, _MAX_MARKER_BYTES) if is_marker else None


def _read_regular_file(storage: Storage, path: str, max_bytes: int) -> bytes | None:
    file = storage.stat(path)
    if not isinstance(file, FileInfo) or not file.size or is_symbolic_link(storage, path):
        return None
    return bytes(storage.read(file, 0, min(file.size, max_bytes)))


def _is_parquet(storage: Storage, file: FileInfo) -> bool:
    if file.path.endswith(".parquet"):
        return True
    return file.size >= 4 and bytes(storage.read(file, 0, 4)) in (b"PAR1", b"PARE")


def _probe_table_logs(storage: Storage, directory: str) -> list[str]:
    log_paths: list[str] = []
    try:
        log_paths += filter(storage.probe, (f"{directory}/{name}" for name in LOG_DIRECTORY_NAMES))
        log_paths.append(probe_iceberg_log(storage, directory))
    except (OSError, ValueError) as error:
        # An ancestor may be unreadable, or no valid path, as is the namespace of a Hub repository.
        if isinstance(error, OSError) and not is_access_denied(error):
            raise
    return log_paths


def _refuse_table(directory: str, paths: list[str]) -> None:
    if table := find_table(paths):
        raise FileExistsError(
            f"{directory} overlaps the {table.format_name} table {table.directory}; choose a "
            "directory outside the table"
        )


def _create_foreign_file_error(path: str) -> FileExistsError:
    return FileExistsError(
        f"{path} is not part of a result of write_parquet, which replaces only its own results; "
        "choose another directory, or move or delete that data first"
    )


def _format_marker_line(file: FileInfo) -> bytes:
    return f"{_get_name(file)} {file.size}".encode()


def _get_name(entry: PathInfo) -> str:
    return posixpath.basename(entry.path)
