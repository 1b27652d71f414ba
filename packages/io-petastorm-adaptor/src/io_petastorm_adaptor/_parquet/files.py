"""Opens Parquet files, caches their footers, and detects changes to them."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .._storage.base import Storage
from .._storage.file_info import FileInfo, create_changed_error
from .._storage.request_errors import FileChangedError
from .._storage.retry import is_retry_timeout
from .footer_parsing import parse_footer
from .schema import open_reader

_MAGIC = b"PAR1"
_ENCRYPTED_MAGIC = b"PARE"
_DATASETS_BUILDERS = {
    "csv": "csv",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "txt": "text",
}
_DATASETS_BUILDERS |= dict.fromkeys(["jpeg", "jpg", "png", "webp"], "imagefolder")
# Parsed footers take ten times their stored size, so only the latest ones are kept.
_MAX_CACHED_FOOTER_BYTES = 16 << 20
_MIN_CACHED_FOOTERS = 4
_MAX_CACHED_FILE_BYTES = 64 << 20  # For small remote files that arrive whole with their footers.


class ParquetFiles:
    """Opens the files of one storage. Any thread may use it.

    Attributes:
        digests: For each path, a digest of the footer as it was first read.
        encrypted_leaves: For each path whose footer was read and lists encrypted leaves, those.
    """

    def __init__(self, storage: Storage, time_unit: str) -> None:
        self.storage = storage
        self.int96_unit = "ns" if time_unit == "ns" else "us"
        self.digests: dict[str, str] = {}
        self.encrypted_leaves: dict[str, frozenset[int]] = {}
        self._equivalent_versions: dict[
            str, FileInfo
        ] = {}  # Later versions that have the same footer.
        # No lock guards these, as a fork could copy it held. A race only skews the counts.
        self._footers: dict[str, pq.FileMetaData] = {}
        self._footer_bytes = 0
        self._contents: dict[str, bytes] = {}
        self._available_bytes = _MAX_CACHED_FILE_BYTES if storage.is_remote else 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_footers": {}, "_footer_bytes": 0, "_contents": {}}

    def clear_caches(self) -> None:
        self.storage.clear_caches()
        self._footers, self._footer_bytes, self._contents = {}, 0, {}

    def open(self, file: FileInfo) -> pa.NativeFile:
        return self.storage.open(file)

    def fetch_footer(self, file: FileInfo) -> bytes | None:
        """Return the encoded footer for `get_metadata`, or None if the parsed one is cached.

        Many threads may fetch footers, but few should parse them: the heap of each parsing thread
        retains memory for a parsed footer.
        """
        return None if file.path in self._footers else self._read_footer(file)

    def get_metadata(self, file: FileInfo, fetched_footer: bytes | None = None) -> pq.FileMetaData:
        footer = self._footers.get(file.path)
        if footer is None:
            footer = self._parse_footer(file, fetched_footer or self._read_footer(file)).metadata
        return footer

    def get_schema(self, file: FileInfo, fetched_footer: bytes | None = None) -> pa.Schema:
        if fetched_footer:  # Parsing derives the schema anyway.
            return self._parse_footer(file, fetched_footer).schema_arrow
        metadata = self.get_metadata(file)
        return open_reader(pa.BufferReader(b""), self.int96_unit, metadata=metadata).schema_arrow

    def read_contents(self, file: FileInfo) -> pa.Buffer:
        """Return a whole file. If it came with its footer, the first call makes no request."""
        cached = self._contents.pop(file.path, None)
        return pa.py_buffer(cached) if cached else self.storage.read(file, 0, file.size)

    def get_cached_contents(self, file: FileInfo) -> bytes | None:
        """Return a whole file if it came with its footer, until `read_contents` consumes it."""
        return self._contents.get(file.path)

    def check_unchanged(self, file: FileInfo) -> None:
        """Raise `FileChangedError` if `file` changed since it was listed.

        A file with another version, or none, is unchanged if its size and footer are.
        """
        if file.version is None and file.path not in self.digests:
            return
        current = self.storage.stat(file.path)
        if not isinstance(current, FileInfo):
            raise create_changed_error(file, "gone")
        known = self._equivalent_versions.get(file.path, file)
        if known.version is not None and (current.size, current.version) == (
            known.size,
            known.version,
        ):
            return
        if current.size == file.size or file.version is None:  # A table's log may misstate a size.
            with suppress(_NotParquetError):
                if _compute_digest(self._read_footer(current)) == self.digests.get(file.path):
                    self._equivalent_versions[file.path] = current
                    return
        raise create_changed_error(file)

    def parse_contents(self, file: FileInfo, contents: pa.Buffer) -> pq.FileMetaData:
        """Return the footer of a file that was read whole, and check that it is unchanged."""
        length = int.from_bytes(contents[-8:-4], "little") + 8
        if _compute_digest(stored := bytes(contents[-length:])) != self.digests[file.path]:
            raise create_changed_error(file)
        return parse_footer(stored, self.int96_unit).reader.metadata

    @contextmanager
    def name_file_in_errors(self, file: FileInfo) -> Iterator[None]:
        """Add the path of `file`, and the cause if it is known, to any error."""
        try:
            yield
        except (MemoryError, CancelledError, _NotParquetError, FileChangedError):
            raise
        except Exception as error:
            # A timeout already names the file of its request, which may be another file.
            if is_retry_timeout(error):
                raise
            self.check_unchanged(file)
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(f"{file.path} does not exist") from error
            error_class = OSError if isinstance(error, OSError) else ValueError
            raise error_class(f"{file.path}: {error}{self._explain_error(file, error)}") from error

    def _parse_footer(self, file: FileInfo, stored: bytes) -> pq.ParquetReader:
        """Check that the footer `stored` is unchanged, parse it, and cache its metadata."""
        digest = _compute_digest(stored)
        if self.digests.setdefault(file.path, digest) != digest:
            raise create_changed_error(file)
        parsed, encrypted_leaves = parse_footer(stored, self.int96_unit)
        if encrypted_leaves:
            self.encrypted_leaves[file.path] = encrypted_leaves
        self._cache_footer(file.path, parsed.metadata)
        return parsed

    def _read_footer(self, file: FileInfo) -> bytes:
        """Return the encoded footer, followed by its length and the magic bytes."""

        def read_tail(count: int) -> bytes:
            return bytes(self.storage.read(file, max(0, file.size - count), count))

        tail = read_tail(self.storage.tail_bytes)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(_MAGIC) or length + len(_MAGIC) > file.size:
            raise _NotParquetError(f"{file.path} {self._diagnose(file, tail)}")
        if len(tail) == file.size <= self._available_bytes and file.path not in self.digests:
            self._contents[file.path], self._available_bytes = (
                tail,
                self._available_bytes - file.size,
            )
        return tail[-length:] if length <= len(tail) else read_tail(length)

    def _diagnose(self, file: FileInfo, tail: bytes) -> str:
        if not tail:
            return "is empty (0 bytes); remove it, or write it again"
        if tail.endswith(_ENCRYPTED_MAGIC):
            return "is encrypted; write a copy that is not"
        if bytes(self.storage.read(file, 0, len(_MAGIC))) == _MAGIC:
            return "is truncated: it has no Parquet footer; copy or write it again"
        if tail.startswith(b"version https://git-lfs"):
            return "is only a pointer of Git LFS; fetch the data with `git lfs pull`"
        message = "is not a Parquet file; move it, or choose the files with a glob like '*.parquet'"
        suffix = file.path.lower().removesuffix(".gz").rpartition(".")[2]
        if builder := _DATASETS_BUILDERS.get(suffix):
            argument = "data_dir" if builder == "imagefolder" else "data_files"
            message += (
                ". To read this format, use Hugging Face's datasets:\n"
                f"    dataset = datasets.load_dataset({builder!r}, {argument}=..., split='train')\n"
                "    loader = ParquetLoader(dataset, batch_size)"
            )
        return message

    def _explain_error(self, file: FileInfo, error: Exception) -> str:
        metadata = self._footers.get(file.path)
        names = isinstance(error, OSError) and metadata and find_overflowing_delta_columns(metadata)
        if not names:
            return ""
        return (
            f". DuckDB's parquet_version v2 stores the differences in {names} with 33 bits, which "
            "pyarrow cannot read. Write the file with parquet_version v1, cast those columns to "
            "BIGINT, or leave them out of columns"
        )

    def _cache_footer(self, path: str, footer: pq.FileMetaData) -> None:
        self._footers[path] = footer
        self._footer_bytes += footer.serialized_size
        if self._footer_bytes > _MAX_CACHED_FOOTER_BYTES:
            footers = list(self._footers.copy().items())
            newer = dict(footers[-max(len(footers) // 2, _MIN_CACHED_FOOTERS) :])
            self._footers = newer
            self._footer_bytes = sum(cached.serialized_size for cached in newer.values())


class _NotParquetError(ValueError):
    """A file has no Parquet footer. The message includes its path."""


def _compute_digest(footer: bytes) -> str:
    return hashlib.sha256(footer).hexdigest()[:16]


def find_overflowing_delta_columns(metadata: pq.FileMetaData) -> list[str]:
    """Return DuckDB's delta-encoded 32-bit columns whose values differ by 2**31 or more."""
    if not (metadata.created_by or "").startswith("DuckDB"):
        return []
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (
        row_group.column(index)
        for row_group in row_groups
        for index in range(row_group.num_columns)
    )
    names = (
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "INT32"
        and "DELTA_BINARY_PACKED" in chunk.encodings
        and (statistics := chunk.statistics) is not None
        and statistics.has_min_max
        and not 0 <= statistics.max_raw - statistics.min_raw < 2**31
    )
    return list(dict.fromkeys(names))
