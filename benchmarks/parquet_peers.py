"""Other ways from Parquet to batches of tensors. Each imports its library only when called.

All take a directory, a batch size and the options of `Task`, and yield dicts. A list column arrives
as a dense tensor if named in `dense`, padded with its lengths if `pad`, else as values and offsets.
The pyarrow and Daft loops shuffle only inside one row group, which is less work than ours does.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from harness import DATA
from parquet_data import list_files

# The peers return Arrow's read-only memory, which saves a copy.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


@dataclass(frozen=True)
class Task:
    """`stack` maps a batch's key to columns. `above` keeps rows whose column exceeds a value."""

    shuffle: bool = True
    dense: Sequence[str] = ()
    pad: bool = False
    stack: Mapping[str, Sequence[str]] = field(default_factory=dict)
    fill: int | None = None
    above: tuple[str, float] | None = None


def load_with_pyarrow(
    directory: Path, batch_size: int, task: Task, mixed: int = 1
) -> Iterator[dict]:
    """Read `mixed` row groups, permute their rows, and slice them into batches."""
    rng = np.random.default_rng(0)

    def read_tables() -> Iterator[pa.Table]:
        for path in (
            rng.permutation(list_files(directory)) if task.shuffle else list_files(directory)
        ):
            file = pq.ParquetFile(path)
            count = file.num_row_groups
            for group in rng.permutation(count).tolist() if task.shuffle else range(count):
                table = file.read_row_group(group)
                yield table.filter(pc.field(task.above[0]) > task.above[1]) if task.above else table

    def join_tables(rest: Iterator[pa.Table]) -> Iterator[pa.Table]:
        while some := list(islice(rest, mixed)):
            yield pa.concat_tables(some)

    return _slice_batches(
        read_tables() if mixed == 1 else join_tables(read_tables()), batch_size, task
    )


def load_with_daft(directory: Path, batch_size: int, task: Task) -> Iterator[dict]:
    import daft

    frame = daft.read_parquet([str(path) for path in list_files(directory)])
    if task.above:
        frame = frame.where(daft.col(task.above[0]) > task.above[1])
    return _slice_batches((pa.table(batch) for batch in frame.to_arrow_iter()), batch_size, task)


def load_with_datasets(directory: Path, batch_size: int, task: Task) -> Iterator[dict]:
    """Converts the files to Arrow's format on first use, and maps those from then on."""
    import datasets

    datasets.disable_progress_bars()
    paths = [str(path) for path in list_files(directory)]
    data = datasets.Dataset.from_parquet(paths, cache_dir=str(DATA / "hugging-face"))
    if task.shuffle:
        data = data.to_iterable_dataset(num_shards=32).shuffle(seed=0, buffer_size=10_000)
    for table in data.with_format("arrow").iter(batch_size):
        yield _convert_to_tensors(table.combine_chunks().to_batches()[0], task)


def _slice_batches(tables: Iterable[pa.Table], batch_size: int, task: Task) -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for table in tables:
        if task.fill is not None:
            table = pa.table([_fill_nulls(c, task.fill) for c in table.columns], table.column_names)
        if task.shuffle:
            table = table.take(rng.permutation(len(table)))
        for batch in table.to_batches(batch_size):
            yield _convert_to_tensors(batch, task)


def _fill_nulls(column: pa.ChunkedArray, fill: int) -> pa.ChunkedArray:
    return column.fill_null(fill if pa.types.is_integer(column.type) else np.nan)


def _convert_to_tensors(batch: pa.RecordBatch, task: Task) -> dict:
    values = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if isinstance(column, pa.NumericArray):
            values[name] = column.to_numpy()
        elif isinstance(column, pa.StringArray | pa.LargeStringArray):
            values[name] = column.to_numpy(zero_copy_only=False).tolist()
        else:
            values |= _list_values(name, column, task)
    for key, names in task.stack.items():
        values[key] = np.stack([values.pop(name) for name in names], axis=1)
    return {k: v if type(v) is list else torch.from_numpy(v) for k, v in values.items()}


def _list_values(name: str, column: pa.Array, task: Task) -> dict[str, np.ndarray]:
    items = column.flatten().to_numpy()
    if name in task.dense:
        return {name: items.reshape(len(column), -1)}
    offsets = column.offsets.to_numpy()
    if not task.pad:
        return {name: items, f"{name}_offsets": offsets - offsets[0]}
    lengths = np.diff(offsets)
    padded = np.zeros((len(column), lengths.max()), items.dtype)
    padded[np.arange(padded.shape[1], dtype=lengths.dtype) < lengths[:, None]] = items
    return {name: padded, f"{name}_lengths": lengths}
