"""Accesses directories at a URL through fsspec, and retries every request."""

import fnmatch
import glob
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from core_runner._utils.locations import redact_errors
from core_runner._utils.retry import call_with_retry

T = TypeVar("T")

_READ_BLOCK_BYTES = 2**16


class RemoteDirectory:
    """A directory at `url`. No method renames, links or appends, as object stores cannot."""

    def __init__(self, url: str) -> None:
        with redact_errors(url):
            try:
                from fsspec.core import url_to_fs

                # SFTP, FTP and SMB connect here.
                self._filesystem, self._root = call_with_retry(partial(url_to_fs, url), url)
            except ImportError as error:
                packages = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
                package = packages.get(url.partition(":")[0], "fsspec")
                message = f"{url} needs a package: pip install {package} ({error})"
                raise ImportError(message) from error
        self.url = url

    def list_names(self, subdirectory: str = "") -> list[str]:
        directory = self._get_path(subdirectory) if subdirectory else self._root

        def list_paths() -> Any:
            self._filesystem.invalidate_cache()  # Other processes write here too.
            return self._filesystem.ls(directory, detail=False)

        with suppress(FileNotFoundError, NotADirectoryError):
            paths = [path.rstrip("/") for path in self._request(list_paths)]
            return [path.rpartition("/")[2] for path in paths if path != directory]
        return []

    def read_with(self, name: str, reader: Callable[[BinaryIO], T]) -> T:
        """Call `reader` with the open file, of which only the ranges that it reads are fetched."""

        def read() -> T:
            if self._filesystem.info(self._get_path(name))["type"] == "directory":
                raise IsADirectoryError(name)
            with self._filesystem.open(
                self._get_path(name), "rb", block_size=_READ_BLOCK_BYTES
            ) as file:
                return reader(file)

        return self._request(read)

    def read_line(self, name: str) -> str | None:
        """Return the short text that `write_line` stored as `name`, or None if it is missing."""
        with suppress(FileNotFoundError):
            start = self._request(
                lambda: self._filesystem.cat_file(self._get_path(name), start=0, end=99)
            )
            return str(start, "utf-8", "replace")
        return None

    def write_line(self, name: str, text: str) -> None:
        self._request(self._filesystem.pipe_file, self._prepare_write_path(name), text.encode())

    def download(self, name: str, target: Path) -> None:
        self._request(self._filesystem.get_file, self._get_path(name), str(target))

    def upload(self, source: Path, name: str) -> None:
        self._request(self._filesystem.put_file, str(source), self._prepare_write_path(name))

    def delete(self, *names: str) -> None:
        """Remove those of the files `names` that exist."""
        paths = list(map(self._get_path, names))
        # `rm` deletes in bulk, but would take a sweep's directory "sizes=[8,8]" for a pattern.
        if len(paths) > 1 and not any(map(glob.has_magic, paths)):
            with suppress(FileNotFoundError):
                self._request(self._filesystem.rm, paths)
                return
        for path in paths:
            with suppress(FileNotFoundError):
                self._request(self._filesystem.rm_file, path)

    def remove_if_empty(self, subdirectory: str) -> None:
        # Object stores, which are asynchronous in fsspec, have no directories.
        if not self._filesystem.async_impl and not self.list_names(subdirectory):
            with suppress(FileNotFoundError, NotADirectoryError):
                self._request(self._filesystem.rmdir, self._get_path(subdirectory))

    def _get_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _prepare_write_path(self, name: str) -> str:
        # Object stores, which are asynchronous in fsspec, would create a bucket in `makedirs`.
        """Create the parent directory of `name` where necessary, and return its path."""
        if not self._filesystem.async_impl:
            directory = self._get_path(name).rpartition("/")[0]
            self._request(lambda: self._filesystem.makedirs(directory, exist_ok=True))
        return self._get_path(name)

    def _request(self, function: Callable[..., T], *arguments: object) -> T:
        return call_with_retry(partial(function, *arguments), self.url)


class Mirror:
    """A temporary local copy of the files at `url` whose names match `pattern`."""

    def __init__(self, url: str, pattern: str) -> None:
        self._remote, self._pattern = RemoteDirectory(url), pattern
        self.directory = Path(tempfile.mkdtemp(prefix="core-runner-"))
        weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)
        self._uploaded_versions: dict[str, tuple[int, int]] = {}

    def download(self) -> None:
        for name in self._get_file_versions():
            (self.directory / name).unlink()
        for name in fnmatch.filter(self._remote.list_names(), self._pattern):
            self._remote.download(name, self.directory / name)
        self._uploaded_versions = self._get_file_versions()

    def upload(self) -> None:
        versions = self._get_file_versions()
        # New files first, since one may be the backup of a file that is about to be replaced.
        for name in sorted(versions, key=self._uploaded_versions.__contains__):
            if self._uploaded_versions.get(name) != versions[name]:
                # Upload a copy, because the file may grow during the upload.
                with tempfile.TemporaryDirectory() as staging_directory:
                    self._remote.upload(
                        Path(shutil.copy(self.directory / name, staging_directory)), name
                    )
        self._remote.delete(*self._uploaded_versions.keys() - versions.keys())
        self._uploaded_versions = versions

    def _get_file_versions(self) -> dict[str, tuple[int, int]]:
        statuses = {file.name: file.stat() for file in self.directory.iterdir()}
        return {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}
