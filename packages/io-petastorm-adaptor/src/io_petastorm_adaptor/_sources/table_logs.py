"""Recognises the directories of Delta, Iceberg and Hudi tables by their logs."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from .._storage.base import Storage
from .._storage.file_info import DirectoryInfo

LOG_DIRECTORY_NAMES = ("_delta_log", ".hoodie")
_LOG_PATH = re.compile(
    r"/(?:(?P<Delta>_delta_log)(/|$)|(?P<Hudi>\.hoodie)(/|$)"
    r"|(?P<Iceberg>metadata/[^/]*metadata\.json(\.gz)?)$)"
)


class TableLocation(NamedTuple):
    directory: str
    format_name: str


def find_table(paths: Iterable[str]) -> TableLocation | None:
    """Return the first table whose log is among `paths`."""
    for match in filter(None, map(_LOG_PATH.search, paths)):
        format_name = next(name for name, text in match.groupdict().items() if text)
        return TableLocation(match.string[: match.start()], format_name)
    return None


def find_iceberg_log(storage: Storage, metadata_directory: str) -> str:
    """Return the path of an Iceberg metadata file in `metadata_directory`, or ""."""
    paths = (entry.path for entry in storage.list_directory(metadata_directory, recursive=False))
    return next(filter(_LOG_PATH.search, paths), "")


def probe_iceberg_log(storage: Storage, table_directory: str) -> str:
    """Like `find_iceberg_log`, for a directory that need not have a `metadata` directory."""
    directory = f"{table_directory}/metadata"
    exists = isinstance(storage.probe(directory), DirectoryInfo)
    return find_iceberg_log(storage, directory) if exists else ""
