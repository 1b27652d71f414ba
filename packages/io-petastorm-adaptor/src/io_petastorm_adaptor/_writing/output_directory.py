"""The directory of a result, which is at every moment either complete or unreadable.

No storage publishes several files atomically. So the files are written in a hidden staging
directory, and while they are moved out of it, a marker that is not Parquet makes every reader fail.
"""

from collections.abc import Iterable
from functools import partial

from .._storage.base import Storage
from .._storage.file_info import FileInfo
from . import ownership
from .file_operations import delete_directory_if_empty, delete_file


class OutputDirectory:
    """Deletes only the files that `ownership` attributes to `write_parquet`."""

    def __init__(self, storage: Storage, path: str, token: str, *, overwrite: bool) -> None:
        self._storage, self._path, self._overwrite = storage, path, overwrite
        self._marker_path = f"{path}/{ownership.MARKER_NAME}"
        self._success_path = f"{path}/{ownership.SUCCESS_NAME}"
        self.staging_path = f"{path}/{ownership.STAGING_PREFIX}{token}"

    def prepare_staging(self) -> None:
        """Refuse a directory with other data, and delete the staged files of killed calls."""
        storage = self._storage
        ownership.check_outside_tables(storage, self._path)
        self._find_replaceable_files()
        storage.call_with_retry(lambda: storage.filesystem.create_dir(self.staging_path))
        # The note also stops the readers that list hidden directories, as Polars does.
        storage.write(f"{self.staging_path}/{ownership.STAGING_NOTE_NAME}", ownership.NOTE)
        for path in ownership.find_abandoned_staging_directories(storage, self._path):
            if path != self.staging_path:
                self._delete_staging_directory(path)

    def begin_publishing(self, staged_paths: Iterable[str]) -> None:
        """Write the marker and delete the earlier result, if all `staged_paths` still exist."""
        replaced_files = self._find_replaceable_files()
        is_staged = self._storage.stat(self.staging_path) is not None
        if not is_staged or set(staged_paths).difference(
            ownership.find_staged_files(self._storage, self.staging_path)
        ):
            raise FileNotFoundError(
                f"files of this call were deleted from {self.staging_path}, as happens when "
                f"another call starts in {self._path}; run one call at a time for each directory"
            )
        self._storage.write(self._marker_path, ownership.format_marker(replaced_files))
        self._delete_files([self._success_path, *(file.path for file in replaced_files)])

    def end_publishing(self) -> None:
        self.delete_staging()
        delete_file(self._storage, self._marker_path)
        self._storage.write(self._success_path, b"")

    def delete_staging(self) -> None:
        self._delete_staging_directory(self.staging_path)

    def _find_replaceable_files(self) -> list[FileInfo]:
        self._storage.clear_caches()  # Cached handles hold the sizes of an earlier listing.
        return ownership.find_replaceable_files(
            self._storage, self._path, overwrite=self._overwrite
        )

    def _delete_staging_directory(self, path: str) -> None:
        """Delete `path`. Its marker file goes last, so it still proves ownership after a kill."""
        self._delete_files(ownership.find_staged_files(self._storage, path))
        delete_file(self._storage, f"{path}/{ownership.STAGING_NOTE_NAME}")
        delete_directory_if_empty(self._storage, path)

    def _delete_files(self, paths: list[str]) -> None:
        self._storage.map(partial(delete_file, self._storage), paths)
