"""Divides the row-group slices of a window into reads. This module performs no I/O."""

from collections.abc import Container, Iterator, Sequence
from enum import Enum, auto
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._order.plan import RowGroupSlice
from .budget import MemoryBudget

_WIDE_LEAF_COUNT = 8
_MIN_TASK_BYTES = 1 << 20
_MIN_CURSOR_LEAF_BYTES = 512 << 10
_TASKS_PER_THREAD = 4
_MAX_STREAMED_PREFIX_FRACTION = 0.25
_MIN_BUFFERED_ROW_FRACTION = 0.75


class Strategy(Enum):
    ROW_GROUP = auto()  # Arrow decodes whole column chunks from their first page.
    PAGE_RANGE = auto()  # Arrow decodes only the pages that hold the slices.


class ReadMetadata(NamedTuple):
    """Estimates from the footers. Each array has one element for each row group.

    Attributes:
        row_counts: The rows that the filters keep.
        decoded_bytes: The size of those rows after decoding.
        unfiltered_bytes: The size of all stored rows after decoding.
        task_bytes: The larger of `unfiltered_bytes` and the bytes that must be fetched.
        total_bytes: The sum of `decoded_bytes`.
        leaf_count: The number of Parquet leaf columns that are read.
    """

    file_indices: NDArray[np.int64]
    row_counts: NDArray[np.int64]
    decoded_bytes: NDArray[np.int64]
    unfiltered_bytes: NDArray[np.int64]
    task_bytes: NDArray[np.int64]
    total_bytes: int
    leaf_count: int


class Read(NamedTuple):
    """Slices of one file that are consecutive in their window.

    Attributes:
        offset: The index of the first row among the window's concatenated slices.
        use_threads: Whether columns are decoded in parallel.
        cursor_key: None if the slices are complete row groups. Otherwise they belong to one row
            group, and continue the cursor of the previous window's read with the same key. The
            other attributes apply only if a new cursor is opened.
        is_streamed: Whether `Strategy.ROW_GROUP` decodes in batches instead of at once.
        cursor_count: The number of cursors that share the budget.
        row_fraction: The fraction of the row group that this and later windows may read.
    """

    strategy: Strategy
    offset: int
    slices: list[RowGroupSlice]
    use_threads: bool
    cursor_key: tuple[int, int] | None = None
    is_streamed: bool = False
    cursor_count: int = 1
    row_fraction: float = 1.0

    def get_lookahead_bytes(self, budget: MemoryBudget) -> int:
        """Return the cursor's part of `budget.fetched_bytes`. Two windows may overlap."""
        return budget.fetched_bytes // max(2, self.cursor_count)


class SliceRun(NamedTuple):
    """The slices of one row group, with the offset of their first row in the window."""

    offset: int
    row_group_index: int
    slices: list[RowGroupSlice]


def plan_reads(
    window: Sequence[RowGroupSlice],
    metadata: ReadMetadata,
    budget: MemoryBudget,
    *,
    thread_count: int = 1,
    is_sharded: bool = False,
    is_oversized: bool = False,
    cached: Container[int] = (),
) -> list[list[Read]]:
    """Return tasks that can run in parallel. Each is a list of reads for one thread.

    Args:
        is_sharded: Whether other ranks read other parts of the same row groups.
        is_oversized: Whether the rows are known to exceed the estimates in `metadata`. Then only
            page sizes are reliable.
        cached: The row groups that need no read.
    """
    runs = [run for run in group_slices(window) if run.row_group_index not in cached]
    if is_oversized:
        return [
            [_plan_page_read(run, metadata, cursor_count=len(runs), use_threads=False)]
            for run in runs
        ]
    complete_runs: list[SliceRun] = []
    partial_runs: list[SliceRun] = []
    for run in runs:
        is_complete = run.slices[0].row_count == metadata.row_counts[run.row_group_index]
        fits = metadata.decoded_bytes[run.row_group_index] <= budget.max_read_bytes
        (complete_runs if is_complete and fits else partial_runs).append(run)
    tasks = _plan_complete_reads(complete_runs, metadata, budget, thread_count)

    # Buffered row groups get more memory if they are all the data: no later band overlaps them.
    buffer_bytes = 3 * budget.decoded_bytes // 2
    if metadata.total_bytes > buffer_bytes:
        buffer_bytes = budget.decoded_bytes
    partial_bytes = sum(int(metadata.decoded_bytes[run.row_group_index]) for run in partial_runs)
    use_threads = len(runs) < thread_count
    for run in partial_runs:
        read = _plan_page_read(run, metadata, len(partial_runs), use_threads)
        if partial_bytes <= buffer_bytes and _should_buffer(read, metadata, budget, is_sharded):
            tasks.append([read._replace(strategy=Strategy.ROW_GROUP)])
        elif len(run.slices) == 1 and not run.slices[0].start:
            tasks.append([read._replace(strategy=Strategy.ROW_GROUP, is_streamed=True)])
        else:
            tasks += ([part] for part in _split_page_read(read, metadata, thread_count))
    return tasks


def group_slices(window: Sequence[RowGroupSlice]) -> Iterator[SliceRun]:
    offset = 0
    for row_group_index, grouped in groupby(window, lambda one: one.row_group_index):
        yield SliceRun(offset, row_group_index, slices := list(grouped))
        offset += _count_rows(slices)


def _count_rows(slices: Sequence[RowGroupSlice]) -> int:
    return sum(one.row_count for one in slices)


def _plan_complete_reads(
    runs: list[SliceRun], metadata: ReadMetadata, budget: MemoryBudget, thread_count: int
) -> list[list[Read]]:
    """Bundle small row groups into tasks, and adjacent ones of a file into a single read."""
    row_group_indices = [run.row_group_index for run in runs]
    sizes = metadata.task_bytes[row_group_indices].tolist()
    file_indices = metadata.file_indices[row_group_indices].tolist()
    max_task_bytes = max(_MIN_TASK_BYTES, sum(sizes) // (_TASKS_PER_THREAD * thread_count))
    max_task_bytes = min(max_task_bytes, budget.max_read_bytes // 4)
    use_threads = len(metadata.row_counts) < thread_count
    tasks: list[list[Read]] = []
    task_bytes, read_end = 0, None
    for run, size, file_index in zip(runs, sizes, file_indices, strict=True):
        if not tasks or task_bytes + size > max_task_bytes:
            tasks.append([])
            task_bytes, read_end = 0, None
        if read_end != (file_index, run.offset):
            read = Read(Strategy.ROW_GROUP, run.offset, [], use_threads, cursor_count=thread_count)
            tasks[-1].append(read)
        tasks[-1][-1].slices.extend(run.slices)
        task_bytes, read_end = task_bytes + size, (file_index, run.offset + run.slices[0].row_count)
    return tasks


def _plan_page_read(
    run: SliceRun, metadata: ReadMetadata, cursor_count: int, use_threads: bool
) -> Read:
    readable_row_count = sum(one.read_limit - one.start for one in run.slices)
    return Read(
        Strategy.PAGE_RANGE,
        run.offset,
        run.slices,
        use_threads,
        cursor_key=(run.row_group_index, 0),
        cursor_count=cursor_count,
        row_fraction=readable_row_count / int(metadata.row_counts[run.row_group_index]),
    )


def _should_buffer(
    read: Read, metadata: ReadMetadata, budget: MemoryBudget, is_sharded: bool
) -> bool:
    """Return whether decoding the whole row group once is cheaper than reading its slices."""
    first = read.slices[0]
    if first.row_count == metadata.row_counts[first.row_group_index]:
        return False  # No later window reads it, so a buffer would only take memory.
    is_prefix = len(read.slices) == 1 and not first.start and first.read_limit == first.stop
    if is_prefix and read.row_fraction < _MAX_STREAMED_PREFIX_FRACTION:
        return False  # Such as the end of a group that starts in the previous row group.
    max_bytes = max(budget.small_row_group_bytes, budget.open_bytes)
    if metadata.decoded_bytes[first.row_group_index] <= max_bytes:
        return True
    # Page ranges cost calls for each leaf, which pays only if other ranks read much of the group.
    is_mostly_read = not is_sharded or read.row_fraction > _MIN_BUFFERED_ROW_FRACTION
    return len(read.slices) > 1 and metadata.leaf_count >= _WIDE_LEAF_COUNT and is_mostly_read


def _split_page_read(read: Read, metadata: ReadMetadata, thread_count: int) -> Iterator[Read]:
    """Divide the slices of `read` among several cursors if threads would otherwise be idle."""
    slices, row_group_index = read.slices, read.slices[0].row_group_index
    row_fraction = _count_rows(slices) / metadata.row_counts[row_group_index]
    leaf_bytes = metadata.decoded_bytes[row_group_index] * row_fraction / metadata.leaf_count
    max_count = max(2, int(leaf_bytes // _MIN_CURSOR_LEAF_BYTES))
    count = min(len(slices), -(-thread_count // read.cursor_count), max_count)
    # Each cursor decodes every dictionary, so threads divide the leaves if there are enough.
    if count == 1 or metadata.leaf_count >= _WIDE_LEAF_COUNT:
        yield read
        return
    edges = [len(slices) * index // count for index in range(count + 1)]
    for index, (first, end) in enumerate(pairwise(edges)):
        yield read._replace(
            offset=read.offset + _count_rows(slices[:first]),
            slices=slices[first:end],
            use_threads=False,
            cursor_key=(row_group_index, index),
            cursor_count=read.cursor_count * count,
        )
