"""The `PAGE_RANGE` strategy: decodes only the pages that hold some rows of a row group."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock

from ..._parquet.page_ranges import OpenReader, RowGroupPages
from ..._parquet.pages.pages import UnsupportedPageLayoutError
from ..._storage.byte_ranges import LocalRangeReader, Range, RemoteRangeReader
from ..._storage.range_fetcher import RangeFetcher
from ..._utils.threads import ByteSemaphore, ThreadPool
from ..dataset import Dataset
from .budget import MemoryBudget
from .cursors import PageRangeCursor, RangeBatches
from .planner import Read

# The page tables of recently read row groups. None marks an unsupported page layout.
PageTableCache = dict[int, RowGroupPages | None]

_MAX_CACHED_PAGE_TABLES = 32
_STEP_LEAF_BYTES = 4 << 20  # Each step costs calls for each leaf, so wide tables get large steps.


class PageRangeDecoder:
    """Opens a `PageRangeCursor` for the columns `names`. Any thread may call it.

    Args:
        column_pool: Decodes the leaves of a read that has `use_threads`.
        semaphore: Limits the size of the pages that are being decoded.
    """

    def __init__(
        self,
        dataset: Dataset,
        names: list[str],
        budget: MemoryBudget,
        fetcher: RangeFetcher,
        column_pool: ThreadPool,
        page_tables: PageTableCache,
        semaphore: ByteSemaphore,
    ) -> None:
        self._dataset, self._names, self._budget, self._fetcher = dataset, names, budget, fetcher
        self._column_pool, self._page_tables, self._semaphore = column_pool, page_tables, semaphore
        self._locks: dict[int, Lock] = {}

    def has_page_tables(self, row_group_index: int) -> bool:
        return row_group_index in self._page_tables

    def open_cursor(self, read: Read, stored: RemoteRangeReader | None) -> PageRangeCursor | None:
        """Return a cursor, or None if a column can only be decoded from its first page.

        Args:
            stored: Holds the row group's column chunks, if they were fetched whole.
        """
        dataset, row_group_index = self._dataset, read.slices[0].row_group_index
        if (pages := self._load_page_tables(read, stored)) is None:
            return None
        # Half of the limit remains for the rows that are decoded while these are still buffered.
        buffer_bytes = self._budget.decoded_bytes // (2 * read.cursor_count)
        if stored:
            buffer_bytes //= 2
        step_bytes = min(2 * buffer_bytes, pages.leaf_count * _STEP_LEAF_BYTES)
        step_bytes = max(self._budget.small_row_group_bytes, step_bytes)
        pool = self._column_pool if read.use_threads else ThreadPool(0)
        int96_unit = dataset.parquet_files.int96_unit

        def decode_ranges(row_ranges: list[Range]) -> RangeBatches:
            with self._open_file(read, stored) as open_reader:
                for span, batch in pages.read(
                    row_ranges, open_reader, int96_unit, step_bytes, self._semaphore, pool
                ):
                    self._fetcher.check_running()
                    yield span, dataset.append_span_index(row_group_index, span, self._names, batch)
                    del batch

        mask = None
        if dataset.row_counts[row_group_index] < pages.row_count:
            mask = dataset.read_mask(row_group_index)
            self._fetcher.record_read(dataset.files[dataset.file_indices[row_group_index]])
        return PageRangeCursor(pages, decode_ranges, mask, buffer_bytes)

    def _load_page_tables(
        self, read: Read, stored: RemoteRangeReader | None
    ) -> RowGroupPages | None:
        dataset, cache = self._dataset, self._page_tables
        row_group_index = read.slices[0].row_group_index
        file_index = int(dataset.file_indices[row_group_index])
        with self._locks.setdefault(row_group_index, Lock()):
            with suppress(KeyError):
                return cache[row_group_index]
            pages = None
            if columns := dataset.get_stored_names(file_index, self._names):
                with suppress(UnsupportedPageLayoutError), self._open_file(read, stored) as opener:
                    pages = RowGroupPages(
                        dataset.parquet_files.get_metadata(dataset.files[file_index]),
                        dataset.footers[file_index].schema,
                        int(dataset.indices_in_file[row_group_index]),
                        columns,
                        opener,
                        self._column_pool,
                    )
            for evicted_index in list(cache)[:-_MAX_CACHED_PAGE_TABLES]:
                cache.pop(evicted_index, None)
            cache[row_group_index] = pages
            return pages

    @contextmanager
    def _open_file(self, read: Read, stored: RemoteRangeReader | None) -> Iterator[OpenReader]:
        dataset = self._dataset
        file = dataset.files[dataset.file_indices[read.slices[0].row_group_index]]

        def open_remote_reader(ranges: Iterable[Range]) -> RemoteRangeReader:
            ranges = list(ranges)
            if stored and all(stop <= stored.end for _, stop in ranges):
                return stored
            return self._fetcher.open_reader(file, ranges, read.get_lookahead_bytes(self._budget))

        if self._fetcher.is_remote:
            yield open_remote_reader
        else:
            with dataset.parquet_files.open(file) as source:
                yield lambda _: LocalRangeReader(source)
