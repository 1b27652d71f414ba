"""Runs one pass: the order gives windows, which become chunks, blocks and batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._order.groups import GroupedIndex
from .._order.rank_assignment import Range
from .._order.sampling import SampleIndex
from .._order.state import EpochPosition
from .._transforms.batch_function import BatchFunction
from .batch_builder import BatchBuilder
from .block_decoder import DecodedBlock
from .blocks import Block, iter_blocks, limit_padded_bytes, split_block
from .chunks import Chunk
from .grouped_blocks import GroupedBlock, iter_grouped_blocks, iter_item_chunks
from .loader_plan import LoaderPlan
from .window_loader import WindowLoader
from .window_sizes import compute_window_sizes

_MAX_BLOCK_BATCH_COUNT = 4096


class EpochExecutor:
    """Owns the threads and open files of one iterator."""

    def __init__(
        self,
        plan: LoaderPlan,
        position: EpochPosition,
        thread_count: int,
        map_batch: BatchFunction | None,
        *,
        pin_memory: bool,
    ) -> None:
        self._plan, self._epoch = plan, position.epoch
        self._skipped_rows = position.skipped_rows
        sizes = compute_window_sizes(plan.read_metadata, plan.budget, plan.shuffle, thread_count)
        self._order = plan.planner.create_order(
            position.order_format, sizes.planned_bytes, plan.budget.small_row_group_bytes
        )
        is_sharded = position.assignment is not None and position.assignment.shard[1] > 1
        self._windows = WindowLoader(plan, sizes, thread_count, is_sharded)
        self._builder = None  # Without it, batches are views that the caller's thread creates.
        copies_rows = plan.schema.is_padded or plan.schema.is_cast or plan.grouping or pin_memory
        if copies_rows or plan.converter.has_cell_columns or map_batch:
            self._builder = BatchBuilder(plan, self._epoch, thread_count, map_batch, pin_memory)
        self._process_id = os.getpid()
        self.pin_memory, self.closed = pin_memory, False

    def close(self) -> None:
        if not self.closed and os.getpid() == self._process_id:
            self.closed = True
            self._windows.cancel()
            if self._builder:
                self._builder.close()
            self._windows.close()

    def check_open(self) -> None:
        """Raise `RuntimeError` after `close`, or in a forked process."""
        if self.closed:
            raise RuntimeError("the loader was closed during this pass; call iter(loader) again")
        if os.getpid() != self._process_id:
            raise RuntimeError("this pass began before the process forked; call iter(loader) again")

    def iter_blocks(
        self, ranges: Sequence[Range], batch_runs: Sequence[tuple[int, int]]
    ) -> Iterator[Iterable[Any]]:
        """Yield groups of consecutive batches.

        Args:
            ranges: The positions of the epoch's order to deliver.
            batch_runs: Pairs of a batch size and a batch count.
        """
        fetcher = self._windows.fetcher
        if builder := self._builder:
            blocks = self._iter_blocks_to_build(ranges, batch_runs, builder.get_block_batch_count)
            for decoded in builder.build_blocks(blocks, ranges, batch_runs):
                yield self._record_skipped_rows(decoded) if decoded.errors else decoded.batches
                fetcher.check_running()  # In a forked process, no thread builds the next block.
        else:
            chunks = self._iter_chunks(ranges)
            for block in iter_blocks(chunks, batch_runs, lambda: _MAX_BLOCK_BATCH_COUNT):
                yield split_block(self._plan.schema.entries, block)
        fetcher.verify_local_files()

    def _record_skipped_rows(self, decoded: DecodedBlock) -> Iterator[Any]:
        """Yield the batches, and add each one's skipped rows to the position as it is taken."""
        for index, batch in enumerate(decoded.batches):
            self._plan.decoder.record_skipped_rows(decoded.errors[index], self._skipped_rows)
            yield batch

    def _iter_chunks(self, ranges: Sequence[Range]) -> Iterator[Chunk]:
        index, order = self._plan.item_index, self._order
        if isinstance(index, SampleIndex):
            return self._windows.iter_chunks(index.iter_windows(order, self._epoch, ranges))
        return self._windows.iter_chunks(order.iter_windows(self._epoch, ranges))

    def _iter_blocks_to_build(
        self,
        ranges: Sequence[Range],
        batch_runs: Sequence[tuple[int, int]],
        get_max_batch_count: Callable[[], int],
    ) -> Iterator[Block | GroupedBlock]:
        schema, grouping = self._plan.schema, self._plan.grouping
        if not isinstance(index := self._plan.item_index, GroupedIndex):
            blocks = iter_blocks(self._iter_chunks(ranges), batch_runs, get_max_batch_count)
            return limit_padded_bytes(schema.entries, blocks) if schema.is_padded else blocks
        assert grouping is not None
        windows = index.iter_windows(self._order, self._epoch, ranges)
        chunks = iter_item_chunks(windows, self._windows.iter_chunks)
        return iter_grouped_blocks(
            chunks, batch_runs, get_max_batch_count, schema, grouping.pads_groups
        )
