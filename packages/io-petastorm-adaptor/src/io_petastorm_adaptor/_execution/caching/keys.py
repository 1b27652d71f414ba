"""Computes the key of a disk cache from everything that the cached rows depend on."""

import hashlib
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import pyarrow as pa

from ..._columns.base import Encoding
from ..._columns.batch_schema import BatchSchema
from ..._columns.options import ColumnOptions
from ..._dataset.dataset import Dataset
from ..._dataset.versions.checksums import ColumnChecksums
from ..._storage.file_info import FileInfo
from ..._transforms.image_transform import ImageTransform

_FORMAT = 3
_DISTRIBUTIONS = ("io-petastorm-adaptor", "pyarrow", "simplejpeg", "imagecodecs", "pillow")


def compute_static_key(dataset: Dataset, schema: BatchSchema, options: ColumnOptions) -> str:
    """Return a digest of the selected rows, their conversion, and the libraries that do it."""
    rows = dataset.compute_fingerprint()
    del rows["filters"]  # Their text is truncated. The digest of their result remains.
    entries = [
        (key, paths, type(column).__name__, column.describe(), column.pixel_key)
        for key, column, paths in schema.entries
    ]
    fields = pa.schema(map(dataset.get_field, schema.names)).serialize().to_pybytes()
    return _compute_digest(
        _FORMAT,
        list(map(_find_version, _DISTRIBUTIONS)),
        rows,
        # The fingerprint omits which row groups its masks belong to.
        hashlib.sha256(np.stack([dataset.file_indices, dataset.row_counts]).tobytes()).digest(),
        dataset.version,
        [file.path for file in dataset.files],
        fields,
        repr(dataset.petastorm_fields),
        entries,
        _describe_option(vars(options)),
    )


def compute_current_key(static_key: str, dataset: Dataset, checksums: ColumnChecksums) -> str:
    """Return `static_key` combined with the versions that the files have now.

    Raises:
        FileChangedError: If a file's footer has changed since the loader was built.
        ValueError: If the storage reports no version, so that a rewrite could go unnoticed.
    """
    if dataset.is_versioned:
        return static_key
    files = dataset.parquet_files

    def read_version(file: FileInfo) -> object:
        version = files.storage.read_version(file.path)
        if version != (file.size, file.version):
            files.check_unchanged(file)
        if version is None:
            raise ValueError(
                f"cache_directory needs a modification time or an ETag, but the storage reports "
                f"neither for {file.path}; pass cache=True instead"
            )
        return version

    used_files = [dataset.files[index] for index in np.unique(dataset.file_indices).tolist()]
    versions = files.storage.map(read_version, used_files)
    return _compute_digest(static_key, versions, checksums.get_checksums())


def _describe_option(value: Any) -> Any:
    """Reduce an option to what it means for cached rows. Functions run after the cache."""
    if isinstance(value, Mapping):
        return [(key, _describe_option(item)) for key, item in value.items()]
    if isinstance(value, Encoding):
        return value.identity, value.list_shape
    if isinstance(value, ImageTransform) or (callable(value) and not isinstance(value, type)):
        return "function"
    if hasattr(value, "tolist"):  # The `repr` of an array is rounded and truncated.
        return value.tolist(), str(getattr(value, "dtype", None))
    return list(map(_describe_option, value)) if isinstance(value, list | tuple) else value


def _compute_digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


@cache
def _find_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
