"""Reads and writes the versioned JSON files of `Encoder` and `Preprocessor`."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from .._storage.base import Storage
from .._storage.file_info import FileInfo
from .._storage.urls import resolve_path
from .._utils.locations import redact_errors

T = TypeVar("T")

_MAX_PREFIX_BYTES = 1 << 16


class FileFormat(NamedTuple):
    """A kind of JSON file, whose key "format" holds its version.

    Attributes:
        class_name: The name of the saved class, for error messages.
        versions: The versions that this release reads.
        prefix: Matches the start of a file of any version.
    """

    class_name: str
    versions: tuple[int, ...]
    prefix: re.Pattern[bytes]

    def write(
        self, document: Mapping[str, Any], path: str | os.PathLike[str], filesystem: Any
    ) -> None:
        """Write `document` atomically. It may replace only an empty file or one of this format."""
        text = json.dumps(document, ensure_ascii=False)
        with redact_errors(path):
            storage, storage_path = resolve_path(path, filesystem, "path")
            if not self._is_replaceable(storage, storage_path):
                raise FileExistsError(
                    f"{storage_path} exists and is not a saved {self.class_name}; choose another "
                    "path, or delete it first"
                )
            storage.write(storage_path, f"{text}\n".encode())

    def read(self, parse: Callable[[Any], T], path: str | os.PathLike[str], filesystem: Any) -> T:
        """Return `parse(document)` for the file at `path`, or raise `ValueError` if invalid."""
        with redact_errors(path):
            storage, storage_path = resolve_path(path, filesystem, "path")
            if not isinstance(file := storage.stat(storage_path), FileInfo):
                raise FileNotFoundError(f"there is no file {storage_path}")
            contents = bytes(storage.read(file, 0, file.size))
        try:
            document = json.loads(contents)
            if (version := document["format"]) in self.versions:
                return parse(document)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, OSError) as error:
            raise ValueError(
                f"{storage_path} is corrupt, or is not a saved {self.class_name}: {error!r:.200}"
            ) from error
        raise ValueError(
            f"{storage_path} has format {version!r}, but this release reads a saved "
            f"{self.class_name} up to format {max(self.versions)}; upgrade io-petastorm-adaptor"
        )

    def _is_replaceable(self, storage: Storage, path: str) -> bool:
        entry = storage.probe(path)
        if not isinstance(entry, FileInfo):
            return entry is None
        contents = bytes(storage.read(entry, 0, _MAX_PREFIX_BYTES))
        return not contents or bool(self.prefix.match(contents))
