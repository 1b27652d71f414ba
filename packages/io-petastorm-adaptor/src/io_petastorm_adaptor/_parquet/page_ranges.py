"""Reads any row ranges of a row group from the pages that hold them."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._storage.byte_ranges import Range, RangeReader, count_range_bytes
from .._utils.threads import ByteSemaphore, ThreadPool
from .assembly import assemble_column
from .leaf_reader import LeafReader
from .pages.page_table import find_index_ranges, parse_page_index, scan_page_headers
from .pages.pages import HEADER_BYTES
from .pages.synthetic_file import get_file_builder
from .ranges import get_chunk_range
from .schema import FileSchema, get_parquet_schema
from .sizes import estimate_decoded_bytes, has_repeated_text

# Returns a reader for the given byte ranges, which are then read in ascending order.
OpenReader = Callable[[Iterable[Range]], RangeReader]

_LEAF_OVERHEAD_BYTES = 256 << 10  # Decoding this much takes as long as the calls for one leaf.
_PAGE_COPY_COUNT = 4  # A page is held as stored, decompressed, decoded and sliced.


class RowGroupPages:
    """The page tables of `columns` in one row group. Threads may share an instance.

    Args:
        pool: Decodes the repetition levels of list columns that have no page index.

    Raises:
        UnsupportedPageLayoutError: If a column can only be decoded from its first page.
    """

    def __init__(
        self,
        metadata: pq.FileMetaData,
        schema: FileSchema,
        row_group_index: int,
        columns: Sequence[str],
        open_reader: OpenReader,
        pool: ThreadPool,
    ) -> None:
        self._schema, self._columns = schema, columns
        row_group, parquet_schema = (
            metadata.row_group(row_group_index),
            get_parquet_schema(metadata),
        )
        leaf_indices = sorted(
            index for name in columns for index in schema.leaf_indices_by_column[name]
        )
        chunks = {index: row_group.column(index) for index in leaf_indices}
        depths = {index: parquet_schema.column(index).max_repetition_level for index in chunks}
        self.row_count = row_group.num_rows

        tables, index_ranges = {}, find_index_ranges(metadata, row_group_index, leaf_indices)
        read = open_reader(index_ranges.values()).read
        for index, (start, stop) in index_ranges.items():
            page_index = bytes(read(start, stop - start))
            tables[index] = parse_page_index(page_index, chunks[index], self.row_count)
        unindexed = [index for index in leaf_indices if index not in index_ranges]
        read = open_reader(get_chunk_range(chunks[index]) for index in unindexed).read
        for index in unindexed:
            chunk = chunks[index]
            tables[index] = scan_page_headers(read, chunk, self.row_count, depths[index], pool)

        text_leaves = [index for index in leaf_indices if not schema.value_bytes[index]]
        starts = (tables[index].dictionary_range[0] for index in text_leaves)
        read = open_reader((start, start + HEADER_BYTES) for start in starts).read
        dictionary_leaves = {
            index for index in text_leaves if has_repeated_text(read, chunks[index])
        }

        # The rows at which any leaf starts a page, and the decoded size of the preceding rows.
        self._edge_rows = np.unique(np.concatenate([one.first_rows for one in tables.values()]))
        self._edge_bytes = self._edge_rows.astype(np.float64)
        self._leaves: dict[int, LeafReader] = {}
        for index in leaf_indices:
            name, table = schema.leaves[index].path[0], tables[index]
            leaf_bytes = estimate_decoded_bytes(row_group, schema, [index])
            weights = (
                table.cumulative_bytes if index in schema.variable_leaves else table.first_rows
            )
            page_bytes = weights / max(1, weights[-1]) * leaf_bytes
            self._edge_bytes += np.interp(self._edge_rows, table.first_rows, page_bytes)
            self._leaves[index] = LeafReader(
                name,
                schema.leaf_indices_by_column[name].index(index),
                get_file_builder(metadata, schema, [name], with_arrow_types=False),
                chunks[index],
                table,
                depths[index],
                leaf_bytes,
                index in dictionary_leaves,
            )

    @property
    def leaf_count(self) -> int:
        return len(self._leaves)

    def extend_ranges(
        self, row_ranges: Sequence[Range], limits: Sequence[int], max_bytes: int
    ) -> list[Range]:
        """Extend each row range towards its limit, to amortize the fixed cost of a read.

        Each read decodes the dictionaries, and for each range a page of which it uses only a part.
        The extended ranges decode to about `max_bytes` at most, and prefer page boundaries.
        """
        leaves, range_count = self._leaves.values(), len(row_ranges)
        fixed_bytes = count_range_bytes(leaf.table.dictionary_range for leaf in leaves)
        fixed_bytes += len(leaves) * _LEAF_OVERHEAD_BYTES
        page_bytes = sum(leaf.decoded_bytes / len(leaf.table.first_rows) for leaf in leaves)
        sizes = np.array([4 * (fixed_bytes / range_count + page_bytes), max_bytes / range_count])
        page_rows = max(leaves, key=lambda leaf: leaf.decoded_bytes).table.first_rows
        extended = []
        for (start, stop), limit in zip(row_ranges, limits, strict=True):
            start_bytes = np.interp(start, self._edge_rows, self._edge_bytes)
            stops = np.interp(start_bytes + sizes, self._edge_bytes, self._edge_rows)
            target_stop, max_stop = stops.astype(int).clip(stop, max(stop, limit)).tolist()
            boundaries = (*page_rows[page_rows < limit].tolist(), limit)
            candidates = [row for row in boundaries if stop <= row <= max_stop]
            fallback = max(candidates, default=max_stop)
            extended.append((start, next((x for x in candidates if x >= target_stop), fallback)))
        return extended

    def read(
        self,
        row_ranges: Sequence[Range],
        open_reader: OpenReader,
        int96_unit: str,
        step_bytes: int,
        semaphore: ByteSemaphore,
        pool: ThreadPool,
    ) -> Generator[tuple[Range, pa.RecordBatch], None, None]:
        """Yield the ascending `row_ranges` in batches, each with its own row range.

        About `step_bytes` are decoded at a time. The calling thread reads the pages of one leaf
        after another, and `pool` decodes them within the limit of `semaphore`.
        """
        schema, leaves = self._schema, self._leaves
        for step in self._split_into_steps(row_ranges, step_bytes):
            runs = {index: leaf.find_page_runs(step) for index, leaf in leaves.items()}
            reader = open_reader(
                byte_range
                for index, leaf in leaves.items()
                for byte_range in leaf.get_byte_ranges(runs[index])
            )
            arrays = {
                index: semaphore.submit(
                    pool,
                    _PAGE_COPY_COUNT * leaf.estimate_page_bytes(runs[index]),
                    partial(leaf.load_pages, reader, runs[index], step),
                    partial(leaf.decode_pages, int96_unit=int96_unit, max_bytes=step_bytes),
                )
                for index, leaf in leaves.items()
            }
            batch = pa.RecordBatch.from_pydict({
                name: assemble_column(schema.types[name], [arrays.pop(i).result() for i in indices])
                for name, indices in schema.select_leaves(self._columns).items()
            })  # fmt: skip
            for start, stop in step:
                yield (start, stop), batch[: stop - start]
                batch = batch[stop - start :]
            del batch

    def _split_into_steps(
        self, row_ranges: Sequence[Range], step_bytes: int
    ) -> Iterator[list[Range]]:
        """Split at page boundaries. A page counts in full, because it is decoded in full."""
        rows, sizes = self._edge_rows, self._edge_bytes
        step: list[Range] = []
        available_bytes, last = step_bytes, 0
        for start, stop in row_ranges:
            while start < stop:
                if start < rows[last]:  # The step already decodes this page.
                    step.append((start, min(stop, int(rows[last]))))
                    start = step[-1][1]
                    continue
                first = int(np.searchsorted(rows, start, "right")) - 1
                last = int(np.searchsorted(rows, stop))
                last_fitting = (
                    int(np.searchsorted(sizes, sizes[first] + available_bytes, "right")) - 1
                )
                if step and last_fitting <= first:
                    yield step
                    step, available_bytes, last = [], step_bytes, 0
                    continue
                last = min(last, max(last_fitting, first + 1))
                step.append((start, min(stop, int(rows[last]))))
                start = step[-1][1]
                available_bytes -= int(sizes[last] - sizes[first])
        if step:
            yield step
