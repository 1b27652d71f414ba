"""Reads, converts and shuffles windows in threads, ahead of the one that is being batched."""

from collections.abc import Container, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import chain
from typing import Any, NamedTuple

from .._dataset.reading.planner import SliceRun, group_slices, plan_reads
from .._dataset.reading.reader import CursorSlots, RowGroupReader, ScheduledRead
from .._order.plan import RowGroupSlice, Window
from .._utils.buffers import ColumnBuffer, Selection
from .._utils.scheduler import TaskScheduler
from .._utils.threads import MemoryReleasingExecutor, ThreadPool, prefetch_items
from .batch_merging import ReadBatch, group_small_batches, merge_batches
from .caching.filling import fill_cache
from .chunks import Chunk, split_at_parts
from .loader_plan import LoaderPlan
from .window_buffer import Subwindow, WindowBuffer
from .window_sizes import WindowSizes

_Checks = list[Future[None]]  # They fail if a file changed while it was read.


class _ScheduledWindow(NamedTuple):
    """A window with its reads.

    Attributes:
        tasks: Read slices into the window.
        cache_tasks: Read complete row groups into the cache.
        cached: The row groups whose slices are copied from the cache.
        selection: The window's permutation, if its task was submitted ahead of the window.
    """

    window: Window | Subwindow
    tasks: list[list[ScheduledRead]]
    cache_tasks: list[list[ScheduledRead]]
    cached: set[int]
    selection: Future[Selection | None] | None = None


class _SubmittedWindow(NamedTuple):
    buffer: Future[WindowBuffer]
    fills: list[Future[_Checks]]
    outputs: list[Future[list[ColumnBuffer]]]


class WindowLoader:
    """Turns the windows of one pass into chunks: it schedules, submits and collects each.

    Each window has a task for its permutation, tasks that read its rows, and tasks that gather its
    entries. They start when their inputs are ready, so idle threads advance to later windows.

    Args:
        is_sharded: Whether other ranks read other rows of the same epoch.
    """

    def __init__(
        self, plan: LoaderPlan, sizes: WindowSizes, thread_count: int, is_sharded: bool
    ) -> None:
        self._plan, self._converter, self._cache = plan, plan.converter, plan.cache
        self._sizes, self._thread_count, self._is_sharded = sizes, thread_count, is_sharded
        is_remote = plan.dataset.parquet_files.storage.is_remote
        pool_size = 0 if sizes.is_tiny and not is_remote else thread_count
        threshold_bytes = 5 * plan.budget.max_read_bytes
        self._pool = MemoryReleasingExecutor(pool_size, threshold_bytes)
        self._scheduler = TaskScheduler(self._pool)
        self._column_pool = MemoryReleasingExecutor(pool_size, threshold_bytes)
        self._reader = RowGroupReader(
            plan.dataset,
            plan.schema.names,
            plan.read_metadata,
            plan.budget,
            self._column_pool,
            plan.page_tables,
            plan.item_index.overlap_row_count if plan.item_index else 0,
        )
        self.fetcher = self._reader.fetcher
        self._admitted: set[int] = set()  # The row groups that this pass adds to the cache.
        self._cache_fills: dict[int, Future[None]] = {}  # Their unfinished or failed tasks.

    def cancel(self) -> None:
        """Start no further work, so that a thread that waits for a window returns soon."""
        self._pool.cancel()
        self._column_pool.cancel()
        self.fetcher.close()

    def close(self) -> None:
        """Release threads and files, after `cancel` and once no thread calls `iter_chunks`."""
        self._pool.close()
        self._column_pool.close()
        self._reader.close()

    def iter_chunks(self, windows: Iterator[Window]) -> Iterator[Chunk]:
        """Yield the rows of each window in order. A window may give several chunks."""
        scheduled = self._schedule_windows(windows)
        if self.fetcher.is_remote:
            scheduled = prefetch_items(scheduled, self._sizes.fetched_count)
        if permuted_count := self._sizes.permuted_count:
            scheduled = prefetch_items(map(self._submit_selection, scheduled), permuted_count)
        return self._collect_windows(self._submit_windows(scheduled), self._sizes.decoded_count)

    def _schedule_windows(self, windows: Iterator[Window]) -> Iterator[_ScheduledWindow]:
        """Plan the reads of each window, and queue their downloads."""
        if self._cache is not None:
            self._cache.start_pass()
        slots: CursorSlots = {}
        for window in windows:
            yield self._schedule_window(window, slots)

    def _schedule_window(self, window: Window | Subwindow, slots: CursorSlots) -> _ScheduledWindow:
        self.fetcher.check_running()
        is_oversized = isinstance(window, Subwindow)
        cached, admitted = set(), []
        if (cache := self._cache) is not None:
            for index in dict.fromkeys(one.row_group_index for one in window.slices):
                if index in self._admitted or cache.contains(index):
                    cached.add(index)
                elif not is_oversized and cache.admit(index):
                    row_count = int(self._plan.dataset.row_counts[index])
                    admitted.append(RowGroupSlice(index, 0, row_count, row_count))
                    self._admitted.add(index)
                    cached.add(index)
        cache_tasks = self._schedule_reads(admitted, {}) if admitted else []
        tasks = self._schedule_reads(window.slices, slots, is_oversized, cached)
        return _ScheduledWindow(window, tasks, cache_tasks, cached)

    def _schedule_reads(
        self,
        slices: list[RowGroupSlice],
        slots: CursorSlots,
        is_oversized: bool = False,
        cached: Container[int] = (),
    ) -> list[list[ScheduledRead]]:
        tasks = plan_reads(
            slices,
            self._plan.read_metadata,
            self._plan.budget,
            thread_count=self._thread_count,
            is_sharded=self._is_sharded,
            is_oversized=is_oversized,
            cached=cached,
        )
        return self._reader.schedule(tasks, slots)

    def _submit_selection(self, scheduled: _ScheduledWindow) -> _ScheduledWindow:
        selection = self._scheduler.submit(scheduled.window.compute_selection)
        return scheduled._replace(selection=selection)

    def _submit_windows(self, windows: Iterator[_ScheduledWindow]) -> Iterator[_SubmittedWindow]:
        """Submit each window. Buffered row groups start one window early, to keep threads busy."""
        submitted: list[_SubmittedWindow] = []  # A variable would retain the yielded window.
        for scheduled in windows:
            for read in chain(*scheduled.tasks):
                if read.slot and read.fills_buffer:
                    read.slot.last_task = self._scheduler.submit(self._fill_cursor_buffer, read)
            if submitted:
                yield submitted.pop()
            submitted.append(self._submit_window(scheduled))
        if submitted:
            yield submitted.pop()

    def _submit_window(self, scheduled: _ScheduledWindow) -> _SubmittedWindow:
        self.fetcher.check_running()
        submit, converter = self._scheduler.submit, self._converter
        buffer = submit(self._create_buffer, scheduled, after=[scheduled.selection])
        fills = [self._submit_reads(reads, buffer) for reads in scheduled.tasks]
        if scheduled.cached:
            fills += self._submit_cache_tasks(scheduled, buffer)
        entry_count = len(converter.schema.entries)
        step = -(-entry_count // (self._thread_count if self._plan.shuffle else 1))
        pool = self._pool if self._sizes.splits_entries else None
        outputs = [
            submit(_finish_entries, fills, buffer, slice(start, start + step), pool, after=fills)
            for start in range(0, entry_count, step)
        ]
        if converter.has_cell_columns:
            outputs.append(submit(lambda: [buffer.result().compute_row_indices()], after=[buffer]))
        return _SubmittedWindow(buffer, fills, outputs)

    def _create_buffer(self, scheduled: _ScheduledWindow) -> WindowBuffer:
        window, max_bytes = scheduled.window, self._sizes.max_bytes
        selection = (
            scheduled.selection.result() if scheduled.selection else window.compute_selection()
        )
        return WindowBuffer(window, selection, self._converter, max_bytes, bool(scheduled.cached))

    def _collect_windows(
        self, windows: Iterator[_SubmittedWindow], prefetch_count: int
    ) -> Iterator[Chunk]:
        for window in prefetch_items(windows, prefetch_count):
            self.fetcher.check_running()
            buffers = [buffer for output in window.outputs for buffer in output.result()]
            window_buffer = window.buffer.result()
            for check in chain(*(fill.result() for fill in window.fills)):
                check.result()
            del window  # This frame would retain the rows while it waits for the next window.
            if window_buffer.is_oversized:
                yield from self._collect_windows(self._submit_subwindows(window_buffer), 1)
            else:
                chunks = split_at_parts(Chunk(buffers, window_buffer.row_count))
                del buffers, window_buffer
                while chunks:
                    yield chunks.pop(0)

    def _submit_subwindows(self, buffer: WindowBuffer) -> Iterator[_SubmittedWindow]:
        slots: CursorSlots = {}
        for subwindow in buffer.iter_subwindows():
            yield self._submit_window(self._schedule_window(subwindow, slots))

    def _submit_reads(
        self, reads: list[ScheduledRead], buffer: Future[WindowBuffer]
    ) -> Future[_Checks]:
        slot = reads[0].slot
        previous = slot.last_task if slot else None
        task = self._scheduler.submit(
            self._read_into, reads, buffer, previous, after=[buffer, previous]
        )
        if slot:
            slot.last_task = task
        return task

    def _fill_cursor_buffer(self, read: ScheduledRead) -> None:
        with self._reader.name_file_in_errors(read):
            self._reader.fill_buffer(read)

    def _read_into(
        self,
        reads: list[ScheduledRead],
        buffer: Future[WindowBuffer],
        previous_task: Future[Any] | None,
    ) -> _Checks:
        """Add the rows of `reads` to `buffer`, after the cursor's `previous_task`."""
        if previous_task is not None:
            previous_task.result()
        checks: _Checks = []
        with closing(self._iter_batches(reads, checks)) as batches:
            for run in group_small_batches(batches, self._converter):
                self._add_batches(run, buffer.result())
                run.clear()  # The rows can be freed while the next ones are decoded.
        return checks

    def _iter_batches(
        self, reads: list[ScheduledRead], checks: _Checks
    ) -> Generator[ReadBatch, None, None]:
        """Yield the rows of `reads`, and append the checks of their files to `checks`."""
        reader = self._reader
        for read in reads:
            offset = read.plan.offset
            with reader.name_file_in_errors(read) as file_index, closing(reader.read(read)) as rows:
                for batch in rows:
                    yield ReadBatch(read, file_index, offset, batch)
                    offset += batch.num_rows
                    del batch
            checks += reader.verify(read)

    def _add_batches(self, run: list[ReadBatch], buffer: WindowBuffer) -> None:
        if len(run) > 1:
            with suppress(ValueError):  # The loop below finds the file that causes the error.
                buffer.add_batch(run[0].offset, run[0].file_index, merge_batches(run))
                return
        for batch in run:
            with self._reader.name_file_in_errors(batch.read):
                buffer.add_batch(batch.offset, batch.file_index, batch.rows)

    def _submit_cache_tasks(
        self, scheduled: _ScheduledWindow, buffer: Future[WindowBuffer]
    ) -> list[Future[_Checks]]:
        """Submit the tasks that fill the cache, and then those that copy from it to `buffer`."""
        fills = self._cache_fills = {
            index: fill
            for index, fill in self._cache_fills.items()
            if not fill.done() or fill.exception()
        }
        for reads in scheduled.cache_tasks:
            fill = self._scheduler.submit(self._fill_cache, reads)
            fills |= {one.row_group_index: fill for read in reads for one in read.plan.slices}
        runs = [
            run
            for run in group_slices(scheduled.window.slices)
            if run.row_group_index in scheduled.cached
        ]
        count = min(self._thread_count, len(runs))
        return [
            self._scheduler.submit(
                self._copy_from_cache,
                part,
                fills,
                buffer,
                after=[buffer, *(fills.get(run.row_group_index) for run in part)],
            )
            for part in (runs[index::count] for index in range(count))
        ]

    def _fill_cache(self, reads: list[ScheduledRead]) -> None:
        assert self._cache is not None
        max_chunk_bytes = max(1, self._plan.budget.max_read_bytes // 4)
        for read in reads:
            pool = self._column_pool if read.plan.use_threads else ThreadPool(0)
            self._admitted.difference_update(
                fill_cache(self._cache, read, self._reader, self._converter, max_chunk_bytes, pool)
            )

    def _copy_from_cache(
        self, runs: list[SliceRun], fills: dict[int, Future[None]], buffer: Future[WindowBuffer]
    ) -> _Checks:
        assert self._cache is not None
        checks = []
        for offset, row_group_index, slices in runs:
            if row_group_index in fills:
                fills[row_group_index].result()
            if (chunks := self._cache.read(slices)) is not None:
                for chunk in chunks:
                    buffer.result().add_chunk(offset, chunk)
                    offset += chunk.row_count
                continue
            # The row group did not fit, or its file was deleted or is corrupt.
            for read in chain(*self._schedule_reads(slices, {})):
                if read.fills_buffer:
                    self._fill_cursor_buffer(read)
                plan = read.plan._replace(offset=offset + read.plan.offset)
                checks += self._read_into([read._replace(plan=plan)], buffer, None)
        return checks


def _finish_entries(
    fills: list[Future[_Checks]],
    buffer: Future[WindowBuffer],
    entries: slice,
    pool: ThreadPool | None,
) -> list[ColumnBuffer]:
    for fill in fills:
        fill.result()
    return buffer.result().finish(entries, pool)
