"""`write_parquet`: every rank streams its batches to files, and then all publish together."""

import base64
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import chain
from typing import Any

import pyarrow as pa

from .._storage.base import Storage
from .._storage.retry import is_retry_timeout
from .._storage.urls import resolve_path
from .._utils.locations import redact_errors
from .coordination import RankCoordinator
from .output_directory import OutputDirectory
from .staged_file import StagedFiles, unify_schemas
from .to_arrow import to_table


def write_parquet(
    batches: Iterable[Any],
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    filesystem: Any = None,
) -> int:
    """Write batches to Parquet files in `folder`, and return how many rows this rank wrote.

    Every rank must call it. It returns once all ranks' files are published. If any rank fails or is
    killed, the directory is either unchanged or unreadable, and the call can be repeated.

    Args:
        batches: Dicts of tensors, `Ragged`s, lists or further dicts, each with a value for every
            row. A bare tensor becomes the column `output`.
        folder: A path or URL.
        overwrite: Whether to replace an earlier result of `write_parquet`, which stays until the
            new one is complete. No other file is ever deleted or replaced.
        filesystem: A pyarrow or fsspec file system. By default, `folder` selects it.

    Raises:
        FileExistsError: Before the first batch, if `folder` holds other Parquet data or is inside
            a table. Without `overwrite`, also if it holds any visible file.

    Examples:
        >>> import tempfile, torch, pyarrow.parquet as pq
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_parquet([{"id": ["a", "b"], "score": torch.tensor([0.5, 1])}], folder)
        ...     pq.read_table(folder).to_pydict()
        2
        {'id': ['a', 'b'], 'score': [0.5, 1.0]}
    """
    if hasattr(batches, "keys") or hasattr(batches, "shape"):
        raise TypeError("write_parquet takes an iterable of batches; for one, pass [batch]")
    # `batches` runs the user's code, whose errors must not be rewritten.
    with redact_errors(folder):
        storage, path = resolve_path(folder, filesystem, "folder")
    return _write_result(batches, storage, path, overwrite=overwrite)


def _write_result(batches: Iterable[Any], storage: Storage, path: str, *, overwrite: bool) -> int:
    coordinator = RankCoordinator()
    directory = OutputDirectory(storage, path, coordinator.token, overwrite=overwrite)

    def prepare_directory(paths: list[str]) -> None:
        if len(set(paths)) > 1:
            raise ValueError(f"`folder` must be equal on all ranks, got {sorted(set(paths))[:3]}")
        directory.prepare_staging()

    with coordinator.propagate_errors():
        coordinator.gather_and_broadcast(path, prepare_directory)
        try:
            with closing(StagedFiles(storage, directory.staging_path, coordinator.rank)) as files:
                for batch in batches:
                    files.add_table(to_table(batch))
                schema = coordinator.gather_and_broadcast(
                    _serialize_schema(files.schema), _unify_serialized_schemas
                )
                if schema is not None:
                    files.commit(_deserialize_schema(schema))
            coordinator.gather_and_broadcast(
                files.completed_paths,
                lambda all_paths: directory.begin_publishing(chain(*all_paths)),
            )
        except BaseException as error:
            # After a timeout, the cleanup would time out too, so the next call does it.
            if not is_retry_timeout(error):
                with suppress(OSError):
                    directory.delete_staging()
            raise
        files.move_files(path)
        coordinator.gather_and_broadcast(None, lambda _: directory.end_publishing())
    return files.row_count


def _unify_serialized_schemas(texts: list[str | None]) -> str | None:
    """Unify the ranks' schemas. Return None if no rank had a batch."""
    schemas = [_deserialize_schema(text) for text in dict.fromkeys(texts) if text]
    return _serialize_schema(unify_schemas(schemas)) if schemas else None


def _serialize_schema(schema: pa.Schema | None) -> str | None:
    return None if schema is None else base64.b64encode(schema.serialize()).decode()


def _deserialize_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
