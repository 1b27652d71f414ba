"""The dataset, batch schema, order and budget that all passes of a loader share."""

from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._columns.base import SERIAL_DECODING
from .._columns.batch_schema import BatchSchema
from .._columns.grouping import Grouping
from .._columns.options import ColumnOptions
from .._dataset.dataset import Dataset
from .._dataset.group_indexing import read_group_index
from .._dataset.reading.batches import iter_batches
from .._dataset.reading.budget import MemoryBudget
from .._dataset.reading.estimates import build_read_metadata
from .._dataset.reading.page_decoder import PageTableCache
from .._dataset.row_classes import read_sample_index
from .._dataset.versions.checksums import ColumnChecksums
from .._order.groups import GroupedIndex, ItemRows
from .._order.planner import OrderOptions, OrderPlanner, RowLayout
from .._order.sampling import SampleIndex
from .._order.sizing import Sizing
from .._order.state import ItemFingerprint
from .._utils.buffers import Selection, gather_rows
from .._utils.hashing import compute_digest
from .block_decoder import BlockDecoder
from .blocks import Batch, Block
from .caching.base import RowGroupCache
from .caching.disk_cache import DiskCache, DiskCacheOptions
from .caching.memory_cache import MemoryCache
from .chunk_converter import ChunkConverter
from .chunks import Chunk, concatenate_chunks
from .grouped_blocks import GroupedBlock, ItemChunk


class LoaderPlan:
    """The state that outlives a pass. Resuming on other files or `sizing` creates a new plan.

    Attributes:
        planner: Creates the order of each epoch.
        item_index: The groups, sliding windows or sampled rows, if those are the order's items.
        item_count: The number of items in an epoch.
        rows_identity: Plain data that differs if the rows do.
        order_identity: Plain data that differs if the order of the same rows does.
        state_fingerprint: Both identities, as a state records them.
    """

    def __init__(
        self,
        dataset: Dataset,
        options: ColumnOptions,
        order_options: OrderOptions,
        cache: bool | DiskCacheOptions,
        sizing: Sizing | None = None,
    ) -> None:
        self.seed, self.shuffle = order_options.seed, order_options.shuffle
        group_by, sliding_window = order_options.group_by, order_options.sliding_window
        self.grouping = None
        if group_by is not None:
            self.grouping = Grouping(dataset, options, group_by, has_windows=bool(sliding_window))
            options = self.grouping.row_options
        self.dataset, self.schema = dataset, BatchSchema(dataset, options)
        self.converter = ChunkConverter(dataset, self.schema)
        self.decoder = BlockDecoder(dataset, self.schema, self.seed, options.max_skipped_rows)
        self.checksums = ColumnChecksums(dataset, self.schema.names)
        self.page_tables: PageTableCache = {}
        layout = RowLayout(
            options.get_requested_columns(),
            self.schema.names,
            self.schema.row_bytes,
            self.schema.stored_column_count,
        )
        self.planner = OrderPlanner(dataset, layout, order_options, sizing)
        row_group_bytes = self.planner.row_group_bytes
        self.read_metadata = build_read_metadata(dataset, row_group_bytes, layout.leaf_count)
        open_bytes = self.planner.interleaving.open_bytes if self.planner.interleaving else 0
        self.budget = MemoryBudget(order_options.shuffle_bytes, open_bytes=open_bytes)
        self.cache: RowGroupCache | None = None
        if isinstance(cache, DiskCacheOptions):
            self.cache = DiskCache(
                cache, dataset, self.schema, options, self.checksums, row_group_bytes
            )
        elif cache:
            self.cache = MemoryCache()
        self.rows_identity = dataset.compute_fingerprint()
        self.order_identity = self.planner.compute_fingerprint()
        # `rows_identity` holds the masks of partly selected row groups, but not their indices.
        selected_counts = {"selected_counts": compute_digest(dataset.row_counts)}
        self.state_fingerprint = self.rows_identity | selected_counts | self.order_identity
        self.item_index: GroupedIndex | SampleIndex | None = None
        if group_by is not None:
            self.item_index = read_group_index(dataset, group_by, sliding_window, options.time_unit)
        elif order_options.row_sampler is not None:
            self.item_index = read_sample_index(dataset, order_options.row_sampler, self.seed)
        self.item_count, self.items_identity = len(dataset), None
        if index := self.item_index:
            self.item_count, description = index.item_count, order_options.describe_items()
            self.items_identity = ItemFingerprint(index.item_count, index.digest, description)
        if self.grouping and len(dataset):  # Raises now for an entry that cannot be grouped.
            (row,) = self._split_sample(Block(self._read_rows(np.arange(1)), 1))
            self.grouping.nest_groups(row, np.ones(1, np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"page_tables": {}}

    def clear_caches(self) -> None:
        """Release everything that was retained for later passes."""
        if self.cache is not None:
            self.cache.close()
        self.page_tables = {}
        self.checksums.close()
        self.dataset.parquet_files.clear_caches()

    def read_sample_batch(self, max_item_count: int) -> Batch:
        """Return a batch of the first rows, groups or sliding windows."""
        count = min(max_item_count, self.item_count)
        if self.grouping is None or not isinstance(self.item_index, GroupedIndex):
            return self._split_sample(Block(self._read_rows(np.arange(count)), count))[0]
        items = self.item_index.get_item_rows(0, count)
        row_indices = np.unique(items.expand())
        items = ItemRows(np.searchsorted(row_indices, items.starts), items.lengths)
        block = GroupedBlock([ItemChunk(self._read_rows(row_indices), items)], count)
        return block.build_batches(self.grouping, self._split_sample)[0]

    def _read_rows(self, row_indices: NDArray[np.int64]) -> Chunk:
        """Read the rows with these ascending indices, which become the chunk's last buffer."""
        row_offsets = self.dataset.row_offsets
        first, last = (np.searchsorted(row_offsets, row_indices[[0, -1]], "right") - 1).tolist()
        chunks, offset = [], int(row_offsets[first])
        with closing(
            iter_batches(self.dataset, self.schema.names, range(first, last + 1))
        ) as batches:
            while offset <= row_indices[-1]:
                arrays = next(batches)
                stop = offset + len(arrays[self.schema.names[0]])
                indices = row_indices[(offset <= row_indices) & (row_indices < stop)]
                if len(indices):
                    rows = gather_rows([arrays], Selection(indices - offset, stop - offset))
                    chunks.append(Chunk([*self.schema.prepare(rows), indices], len(indices)))
                offset = stop
        return concatenate_chunks(chunks)

    def _split_sample(self, block: Block) -> list[Batch]:
        return self.decoder.decode(block, 0, SERIAL_DECODING).batches
