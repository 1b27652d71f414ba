"""Executes planned reads.

A plan relies on estimates. The reader verifies them against the footer, and falls back from
decoding at once to streaming, and from streaming to page ranges, to stay within the budget.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import pyarrow as pa

from ..._order.plan import RowGroupSlice
from ..._parquet.ranges import OversizedPageError
from ..._parquet.schema import OpenFile
from ..._storage.byte_ranges import RemoteRangeReader, count_range_bytes, merge_ranges
from ..._storage.range_fetcher import RangeFetcher
from ..._utils.threads import ByteSemaphore, ThreadPool
from ..dataset import Dataset
from .budget import MemoryBudget
from .cursors import Batches, BufferedCursor, Cursor, OverlapCursor, StreamingCursor
from .download import RowGroupDownload
from .estimates import has_large_dictionary
from .page_decoder import PageRangeDecoder, PageTableCache
from .planner import Read, ReadMetadata, Strategy
from .row_group_decoder import RowGroupDecoder

# From this fraction of a row group on, its pages and the gaps between them are most of its bytes.
_MIN_FETCHED_WHOLE_FRACTION = 0.25
_MAX_FILTER_BATCH_FACTOR = 4
_MAX_OPEN_SIZE_FACTOR = 1.25  # The plan assumes that each row has its file's average size.


class CursorSlot:
    """The state that reads with one `cursor_key` share. They must run in window order.

    Attributes:
        last_task: The last submitted task that uses the slot.
        stored: The remote row group's column chunks, if they were fetched whole.
    """

    def __init__(self) -> None:
        self.cursor: Cursor | None = None
        self.last_task: Future[Any] | None = None
        self.stored: RemoteRangeReader | None = None


# The slots of the previous window, by `cursor_key`.
CursorSlots = dict[tuple[int, int], CursorSlot]


class ScheduledRead(NamedTuple):
    """A read with its resources.

    Attributes:
        fills_buffer: Whether opening the cursor decodes the whole row group.
    """

    plan: Read
    slot: CursorSlot | None
    download: RowGroupDownload | None
    fills_buffer: bool


class RowGroupReader:
    """Reads the kept rows of the columns `names` for one pass, in any thread.

    Batches have the file's own names and types, and repeated text is still in dictionaries.

    Args:
        column_pool: Runs subtasks, which never wait for other tasks.
        page_tables: May be shared with later passes.
        overlap_row_count: The number of rows that a slice may share with the previous window's.
    """

    def __init__(
        self,
        dataset: Dataset,
        names: list[str],
        metadata: ReadMetadata,
        budget: MemoryBudget,
        column_pool: ThreadPool,
        page_tables: PageTableCache,
        overlap_row_count: int = 0,
    ) -> None:
        self._overlap_row_count = overlap_row_count
        self._dataset, self._metadata, self._budget = dataset, metadata, budget
        self.fetcher = fetcher = RangeFetcher(dataset.parquet_files, budget.fetched_bytes)
        self._column_pool = column_pool
        self._row_groups = RowGroupDecoder(dataset, names, fetcher)
        self._semaphore = ByteSemaphore(budget.decoding_bytes)
        self._pages = PageRangeDecoder(
            dataset, names, budget, fetcher, column_pool, page_tables, self._semaphore
        )
        self._slots: WeakSet[CursorSlot] = WeakSet()
        # Live streams and fetched row groups, whose sizes count against `budget.decoded_bytes`.
        self._retained_bytes: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._stored: WeakValueDictionary[int, RemoteRangeReader] = WeakValueDictionary()
        self._retention_lock = Lock()

    def close(self) -> None:
        """Cancel all requests, and release all cursors with their files."""
        self.fetcher.close()
        for slot in list(self._slots):
            slot.cursor = slot.stored = None
        if self._budget.open_bytes:  # An idle allocator never returns freed memory by itself.
            pa.default_memory_pool().release_unused()

    def schedule(self, tasks: list[list[Read]], slots: CursorSlots) -> list[list[ScheduledRead]]:
        """Assign cursors and start downloads for one window. `slots` is updated for the next."""
        previous_slots = slots.copy()
        slots.clear()

        def schedule_read(read: Read) -> ScheduledRead:
            decodes_at_once = read.strategy is Strategy.ROW_GROUP and not read.is_streamed
            if (key := read.cursor_key) is None:
                return ScheduledRead(read, None, self._start_download(read), False)
            if key in previous_slots:
                slots[key] = previous_slots[key]
                return ScheduledRead(read, slots[key], None, False)
            slots[key] = CursorSlot()
            self._slots.add(slots[key])
            download = self._start_download(read) if decodes_at_once else None
            return ScheduledRead(read, slots[key], download, decodes_at_once)

        return [list(map(schedule_read, task)) for task in tasks]

    def fill_buffer(self, read: ScheduledRead) -> None:
        """Decode the row group of a read that has `fills_buffer`, ahead of the read itself."""
        assert read.slot is not None
        row_group_indices = _get_row_group_indices(read.plan)
        planned_bytes = int(self._metadata.decoded_bytes[row_group_indices[0]])
        # A column of large cells may be one page, which is held as stored and as decompressed.
        page_bytes = 2 * int(self._metadata.unfiltered_bytes[row_group_indices[0]])
        page_bytes = page_bytes if self._budget.open_bytes else 0
        with self._take_download(read) as opened:
            if self._can_decode_at_once(row_group_indices, opened, planned_bytes):
                batches = self._decode_at_once(read.plan, opened)
            elif self._can_keep_open(row_group_indices[0], planned_bytes):
                batches = self._decode_in_batches(read.plan)
            else:
                return
            with self._semaphore.hold(page_bytes):
                read.slot.cursor = BufferedCursor(batches)

    def read(self, read: ScheduledRead) -> Batches:
        """Yield the rows of `read`. If it has `fills_buffer`, call `fill_buffer` first."""
        if read.slot is not None:
            yield from self._read_slices(read.plan, read.slot)
            return
        row_group_indices = _get_row_group_indices(read.plan)
        with self._take_download(read) as opened:
            if self._can_decode_at_once(row_group_indices, opened):
                yield from self._decode_at_once(read.plan, opened)
                return
            for position, one in enumerate(read.plan.slices):
                if opened is None:
                    yield from self._read_slices(read.plan._replace(slices=[one]), CursorSlot())
                else:
                    file = opened._replace(
                        row_group_indices=opened.row_group_indices[position : position + 1]
                    )
                    row_count = self._choose_batch_row_count(one.row_group_index)
                    yield from self._row_groups.decode(
                        [one.row_group_index], file, row_count, read.plan.use_threads
                    )

    def get_file_index(self, read: ScheduledRead) -> int:
        return int(self._dataset.file_indices[read.plan.slices[0].row_group_index])

    @contextmanager
    def name_file_in_errors(self, read: ScheduledRead) -> Iterator[int]:
        """Add the path of the read's file to any error, and yield the file's index."""
        file_index, dataset = self.get_file_index(read), self._dataset
        with (
            dataset.parquet_files.name_file_in_errors(dataset.files[file_index]),
            self.fetcher.fail_fast_after_outage(),
        ):
            yield file_index

    def verify(self, read: ScheduledRead) -> list[Future[None]]:
        """Return the checks that must succeed before the rows read so far are delivered."""
        file = self._dataset.files[self.get_file_index(read)]
        return self.fetcher.verify_reads(file, read.download)

    def _start_download(self, read: Read) -> RowGroupDownload | None:
        if not self.fetcher.is_remote:
            return None
        row_group_indices = _get_row_group_indices(read)
        if not (columns := self._row_groups.get_stored_columns(row_group_indices)):
            return None
        download = RowGroupDownload(
            self._dataset,
            row_group_indices,
            columns,
            self._budget.max_read_bytes,
            self._column_pool,
        )
        self.fetcher.prefetch(download)
        return download

    @contextmanager
    def _take_download(self, read: ScheduledRead) -> Iterator[OpenFile | None]:
        if read.download is None:
            yield None
            return
        with self.fetcher.take(read.download) as buffers:
            opened = read.download.open_buffers(buffers)
            buffers.clear()  # `opened` may hold a concatenated copy.
            yield opened

    def _can_decode_at_once(
        self, row_group_indices: list[int], opened: OpenFile | None, planned_bytes: int = 0
    ) -> bool:
        """Verify a plan's estimate, which assumes that each row has its file's average size."""
        dataset, max_bytes = self._dataset, self._budget.max_read_bytes
        unfiltered_bytes = sum(map(self._metadata.unfiltered_bytes.item, row_group_indices))
        if unfiltered_bytes > max(max_bytes, planned_bytes):
            return False
        if self.fetcher.is_remote and opened is None:
            return False
        footer = dataset.footers[int(dataset.file_indices[row_group_indices[0]])]
        if (
            not footer.schema.variable_leaves
            or footer.row_bytes * sum(footer.row_counts) <= max_bytes
        ):
            return True
        footers = map(self._row_groups.read_footer, row_group_indices)
        return sum(one.estimate_variable_bytes() for one in footers) <= max_bytes

    def _decode_at_once(self, read: Read, opened: OpenFile | None) -> Batches:
        row_group_indices = _get_row_group_indices(read)
        if opened is None:
            return self._row_groups.decode_file(row_group_indices, None, read.use_threads)
        return self._row_groups.decode(row_group_indices, opened, None, read.use_threads)

    def _can_keep_open(self, row_group_index: int, planned_bytes: int) -> bool:
        """Return whether the order is interleaved, and the kept rows are as large as planned."""
        if not self._budget.open_bytes:
            return False
        dataset = self._dataset
        fraction = dataset.row_counts[row_group_index] / dataset.stored_row_counts[row_group_index]
        stored_bytes = self._row_groups.read_footer(row_group_index).estimate_variable_bytes()
        return bool(fraction * stored_bytes <= _MAX_OPEN_SIZE_FACTOR * planned_bytes)

    def _decode_in_batches(self, read: Read) -> Batches:
        """Decode a large row group. Arrow would grow a single array by doubling and copying it."""
        index = read.slices[0].row_group_index
        # Each batch would hold a copy of such a dictionary.
        is_whole = self._row_groups.read_footer(index).has_large_repeated_text(self._budget)
        return self._row_groups.decode_file(
            [index],
            None if is_whole else self._choose_batch_row_count(index),
            read.use_threads,
            self._budget.max_read_bytes,
        )

    def _read_slices(self, read: Read, slot: CursorSlot) -> Batches:
        # The slot is empty during the read, so an error releases the cursor.
        cursor, slot.cursor = slot.cursor or self._open_cursor(read, slot), None
        if self._overlap_row_count and not isinstance(cursor, OverlapCursor):
            cursor = OverlapCursor(cursor, self._overlap_row_count)
        row_count = 0
        with suppress(OversizedPageError), closing(cursor.read(read.slices)) as batches:
            for batch in batches:
                row_count += len(batch)
                yield batch
                del batch
        if remaining_slices := _skip_rows(read.slices, row_count):
            cursor = self._open_page_cursor(read, slot)
            yield from cursor.read(remaining_slices)
        total_count = self._metadata.row_counts[read.slices[0].row_group_index]
        if any(one.stop < min(one.read_limit, total_count) for one in read.slices):
            slot.cursor = cursor

    def _open_cursor(self, read: Read, slot: CursorSlot) -> Cursor:
        """Open a stream if the read starts at the first row and one fits, else a page cursor."""
        first = read.slices[0]
        if read.strategy is Strategy.ROW_GROUP and len(read.slices) == 1 and not first.start:
            footer = self._row_groups.read_footer(first.row_group_index)
            if (byte_count := footer.estimate_stream_bytes(self._budget)) is not None:
                stream = self._open_stream(read, self._budget.max_streamed_page_bytes)
                if read.cursor_key is None:  # The stream ends with this read.
                    return stream
                with self._retention_lock:
                    if self._can_retain(byte_count):
                        self._retained_bytes[stream] = byte_count
                        return stream
        return self._open_page_cursor(read, slot)

    def _open_page_cursor(self, read: Read, slot: CursorSlot) -> Cursor:
        if self.fetcher.is_remote:
            slot.stored = self._fetch_row_group(read)
        return self._pages.open_cursor(read, slot.stored) or self._open_stream(read, None)

    def _open_stream(self, read: Read, max_page_bytes: int | None) -> StreamingCursor:
        dataset, first = self._dataset, read.slices[0]
        index = first.row_group_index
        # A batch should keep about one slice after filtering, but is bounded if few rows are kept.
        factor = int(dataset.stored_row_counts[index] // dataset.row_counts[index])
        max_row_count = first.row_count * min(_MAX_FILTER_BATCH_FACTOR, factor)
        decode_row_group = partial(
            self._row_groups.decode_file,
            [index],
            min(self._choose_batch_row_count(index), max_row_count),
            read.use_threads,
            read.get_lookahead_bytes(self._budget),
            max_page_bytes,
        )
        return StreamingCursor(decode_row_group)

    def _choose_batch_row_count(self, row_group_index: int) -> int:
        unfiltered_bytes = int(self._metadata.unfiltered_bytes[row_group_index])
        footer = self._row_groups.read_footer(row_group_index)
        return footer.choose_batch_row_count(unfiltered_bytes, self._budget)

    def _fetch_row_group(self, read: Read) -> RemoteRangeReader | None:
        """Fetch whole column chunks, if they fit and that is cheaper than fetching pages."""
        index = read.slices[0].row_group_index
        footer = self._row_groups.read_footer(index)
        chunks = footer.get_chunks()
        if any(has_large_dictionary(chunk, self._budget) for chunk in chunks):
            return None  # Decoding such a dictionary needs the memory.
        # Without page tables or a page index, locating the pages fetches all bytes anyway.
        is_indexed = self._pages.has_page_tables(index) or all(x.has_offset_index for x in chunks)
        is_cheaper = read.row_fraction >= _MIN_FETCHED_WHOLE_FRACTION or not is_indexed
        ranges = merge_ranges(footer.get_chunk_ranges())
        byte_count = count_range_bytes(ranges)
        with self._retention_lock:
            stored = self._stored.get(index)
            if not stored and is_cheaper and self._can_retain(byte_count):
                stored = self._stored[index] = self.fetcher.open_reader(footer.file, ranges, None)
                self._retained_bytes[stored] = byte_count
        return stored

    def _can_retain(self, byte_count: int) -> bool:
        return byte_count + sum(self._retained_bytes.values()) <= self._budget.decoded_bytes


def _get_row_group_indices(read: Read) -> list[int]:
    return list(dict.fromkeys(one.row_group_index for one in read.slices))


def _skip_rows(slices: Sequence[RowGroupSlice], row_count: int) -> list[RowGroupSlice]:
    """Return `slices` without their first `row_count` rows."""
    remaining = []
    for one in slices:
        if row_count < one.row_count:
            remaining.append(one._replace(start=one.start + row_count))
        row_count = max(0, row_count - one.row_count)
    return remaining
