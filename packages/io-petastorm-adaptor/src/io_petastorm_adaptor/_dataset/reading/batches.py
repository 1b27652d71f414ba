"""Reads a dataset's columns in stored order in the calling thread, for work outside a pass."""

from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np

from ..._order.plan import RowGroupSlice
from ..._utils.threads import ThreadPool, prefetch_items
from ..dataset import Dataset
from ..scan import Arrays
from .budget import MemoryBudget
from .estimates import build_read_metadata
from .planner import ReadMetadata, plan_reads
from .reader import RowGroupReader, ScheduledRead

_BUDGET = MemoryBudget(shuffle_bytes=16 << 20, min_bytes=16 << 20)
_MIN_ROW_BYTES = 8
_PREFETCHED_WINDOW_COUNT = 2

_metadata_cache: WeakKeyDictionary[Dataset, ReadMetadata] = WeakKeyDictionary()


def iter_batches(
    dataset: Dataset,
    names: Sequence[str],
    row_group_indices: Sequence[int] | None = None,
    *,
    dictionaries: Collection[str] = (),
) -> Generator[Arrays, None, None]:
    """Yield the kept rows of the columns `names` in non-empty batches of bounded size.

    Args:
        row_group_indices: Ascending. By default, all row groups are read.
        dictionaries: Columns that may be yielded as dictionary arrays.
    """
    if dataset not in _metadata_cache:
        row_bytes = np.array([footer.row_bytes for footer in dataset.footers], np.int64)
        sizes = dataset.row_counts * row_bytes[dataset.file_indices].clip(_MIN_ROW_BYTES)
        _metadata_cache[dataset] = build_read_metadata(dataset, sizes, len(dataset.names))
    metadata = _metadata_cache[dataset]
    if row_group_indices is None:
        row_group_indices = range(len(dataset.row_counts))
    reader = RowGroupReader(dataset, list(names), metadata, _BUDGET, ThreadPool(0), {})

    def schedule_window(window: list[RowGroupSlice]) -> list[ScheduledRead]:
        tasks = reader.schedule(plan_reads(window, metadata, _BUDGET), {})
        return sorted(chain(*tasks), key=lambda read: read.plan.offset)

    with closing(reader):
        windows = map(schedule_window, _iter_windows(metadata, row_group_indices))
        for read in chain.from_iterable(prefetch_items(windows, _PREFETCHED_WINDOW_COUNT)):
            with reader.name_file_in_errors(read) as file_index, closing(reader.read(read)) as rows:
                for batch in rows:
                    yield dataset.to_common_types(file_index, batch, names, dictionaries)
            for check in reader.verify(read):
                check.result()


def check_decodable(dataset: Dataset, names: Sequence[str]) -> None:
    """Decode the columns on which pyarrow may fail, in the first file whose footer shows one."""
    for file_index in np.unique(dataset.file_indices).tolist():
        footer = dataset.footers[file_index]
        suspect, stored_names = footer.suspect_columns, footer.mapping.stored_names
        if suspect and (columns := [name for name in names if stored_names.get(name) in suspect]):
            row_group_indices = np.flatnonzero(dataset.file_indices == file_index).tolist()
            deque(iter_batches(dataset, columns, row_group_indices), maxlen=0)
            return


def _iter_windows(
    metadata: ReadMetadata, row_group_indices: Sequence[int]
) -> Iterator[list[RowGroupSlice]]:
    """Group complete row groups into windows of about `_BUDGET.shuffle_bytes`."""
    window: list[RowGroupSlice] = []
    window_bytes = 0
    for index in row_group_indices:
        row_count = int(metadata.row_counts[index])
        window.append(RowGroupSlice(index, 0, row_count, row_count))
        window_bytes += int(metadata.task_bytes[index])
        if window_bytes >= _BUDGET.shuffle_bytes:
            yield window
            window, window_bytes = [], 0
    yield window
