"""Builds batches in threads, ahead of their delivery and within a memory limit."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from itertools import islice, pairwise
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._columns.base import DecodeOptions, TensorColumn
from .._order.groups import GroupIndex
from .._order.rank_assignment import Range
from .._transforms.batch_function import BatchFunction, CallLimiter
from .._utils.containers import get_fields, is_container
from .._utils.pinning import pin_batch
from .._utils.threads import ThreadPool
from .block_decoder import DecodedBlock
from .blocks import Block, iter_batch_positions
from .grouped_blocks import GroupedBlock
from .loader_plan import LoaderPlan

_BLOCK_BYTES = 8 << 20  # Small enough for torch to reuse a few pinned allocations of this size.
_MAX_BLOCK_BATCHES = 256  # Their tensors are created without releasing the GIL.
_MIN_BLOCK_ROWS = 16  # Handing over a task costs as much as decoding a few small images.
_CELL_TASK_BYTES = 2 << 20
_MIN_BLOCKS_AHEAD = 2  # Threads that finish their part of one block continue with the next.
_PINNED_OVERHEAD = 2  # torch rounds each pinned allocation up to a power of two.

_Signal = SimpleQueue[None]  # Serves as an `Event` for one waiter, and runs no Python code.


class BatchBuilder:
    """Decodes cells, pads, maps and pins the batches of one pass, a block of them at a time.

    Each block is measured. The largest batch so far determines how many batches a block has, how
    many blocks are built ahead, and among how many threads the cells of one block are divided.
    """

    def __init__(
        self,
        plan: LoaderPlan,
        epoch: int,
        thread_count: int,
        function: BatchFunction | None,
        pin_memory: bool,
    ) -> None:
        self._plan, self._epoch, self._thread_count = plan, epoch, thread_count
        self._function, self._pin_memory = function, pin_memory
        self._concurrency = function.concurrency if function else 1
        self._limiter = CallLimiter(self._concurrency)
        self._pool = ThreadPool(thread_count)
        self._is_closed = False
        self._max_batch_bytes = 0  # 0 until the first block has been measured.
        self._batch_size = 1
        columns = [entry.column for entry in plan.schema.entries]
        self._has_fixed_shapes = all(
            isinstance(column, TensorColumn) for column in columns
        ) and not isinstance(plan.item_index, GroupIndex)

    def close(self) -> None:
        self._is_closed = True
        self._pool.close()

    def build_blocks(
        self,
        blocks: Iterator[Block | GroupedBlock],
        ranges: Sequence[Range],
        batch_runs: Sequence[tuple[int, int]],
    ) -> Iterator[DecodedBlock]:
        """Yield the batches of each of `blocks`, whose sizes and counts `batch_runs` gives."""
        self._batch_size = max((size for size, _ in batch_runs), default=1)
        positions = iter_batch_positions(ranges, batch_runs)

        # Taking a block may wait for a window. In the caller's thread, that would delay the
        # delivery of finished blocks.
        def take_and_build(previous_taken: _Signal, own_taken: _Signal) -> DecodedBlock | None:
            previous_taken.get()
            if self._is_closed:
                raise CancelledError
            block = next(blocks, None)
            position = next(positions) if block and self._function else 0
            own_taken.put(None)
            return None if block is None else self._build_block(block, position)

        def submit_tasks() -> Iterator[Future[DecodedBlock | None]]:
            own_taken: _Signal = SimpleQueue()
            own_taken.put(None)
            while True:
                previous_taken, own_taken = own_taken, SimpleQueue()
                future = self._pool.submit(take_and_build, previous_taken, own_taken)
                future.add_done_callback(partial(_send_signal, own_taken))  # If it fails first.
                yield future

        # The first block runs alone: it is measured, and tokenizers set up in their first call.
        tasks = submit_tasks()
        pending = deque([next(tasks)])
        while (decoded := pending.popleft().result()) is not None:
            pending.extend(islice(tasks, max(0, self._get_prefetch_count() - len(pending))))
            yield decoded

    def get_block_batch_count(self) -> int:
        """Return the number of batches that the next block should have at most."""
        if self._function or not self._max_batch_bytes:
            return 1
        limit = min(_BLOCK_BYTES, self._plan.budget.decoding_bytes // 16)
        batch_count = max(1, min(_MAX_BLOCK_BATCHES, limit // self._max_batch_bytes))
        if self._plan.converter.has_cell_columns:
            return min(batch_count, -(-_MIN_BLOCK_ROWS // self._batch_size))
        return batch_count

    def _get_prefetch_count(self) -> int:
        block_bytes = self._max_batch_bytes * self.get_block_batch_count()
        if self._pin_memory:
            block_bytes *= _PINNED_OVERHEAD
        fitting_count = self._plan.budget.decoding_bytes // block_bytes - 1  # One is delivered.
        block_count = max(fitting_count, _MIN_BLOCKS_AHEAD, self._concurrency)
        return min(block_count, self._thread_count + 1)

    def _build_block(self, block: Block | GroupedBlock, position: int) -> DecodedBlock:
        """Build the batches of `block`. With `map_batches`, it has one, at `position`."""
        plan, function = self._plan, self._function
        pin_memory = self._pin_memory and function is None
        if isinstance(block, GroupedBlock):
            assert plan.grouping is not None
            batches = block.build_batches(plan.grouping, lambda b: self._decode_block(b).batches)
            decoded = DecodedBlock(list(map(pin_batch, batches)) if pin_memory else batches, {})
        else:
            decoded = self._decode_block(block, pin_memory)
        batches = decoded.batches
        measured = batches[:1] if self._has_fixed_shapes else batches
        self._record_size(sum(map(_count_bytes, measured)), len(measured))
        if function is None:
            return decoded
        with self._limiter.admit_call():
            if self._is_closed:
                raise CancelledError
            result = function(batches.pop(), plan.seed, self._epoch, position)
        self._record_size(_count_bytes(result), 1)
        return decoded._replace(batches=[pin_batch(result) if self._pin_memory else result])

    def _decode_block(self, block: Block, pin_memory: bool = False) -> DecodedBlock:
        plan, buffers = self._plan, block.chunk.buffers
        options = DecodeOptions(pin_memory, self._run_cell_tasks)
        decoded = plan.decoder.decode(block, self._epoch, options)
        if plan.converter.has_cell_columns:  # Encoded cells may be larger than their results.
            self._record_size(sum(map(_count_bytes, buffers)), len(decoded.batches))
        return decoded

    def _record_size(self, byte_count: int, batch_count: int) -> None:
        self._max_batch_bytes = max(1, byte_count // batch_count, self._max_batch_bytes)

    def _run_cell_tasks(self, decode_rows: Callable[[int, int], None], row_count: int) -> None:
        """Call `decode_rows(start, stop)` for ranges that cover the rows, in parallel."""
        task_count = min(self._thread_count, row_count)
        if self._max_batch_bytes:
            block_bytes = self._max_batch_bytes * row_count // self._batch_size
            task_count = min(task_count, block_bytes // _CELL_TASK_BYTES)
        if task_count <= 1:
            decode_rows(0, row_count)
            return
        edges = [row_count * index // task_count for index in range(task_count + 1)]
        self._pool.run_subtasks(lambda bounds: decode_rows(*bounds), list(pairwise(edges)))


def _send_signal(signal: _Signal, _: Future[Any]) -> None:
    signal.put(None)


def _count_bytes(value: Any) -> int:
    """Return the size of the arrays and text in `value`, and 8 bytes for any other item."""
    if type(value) is dict:
        return sum(map(_count_bytes, value.values()))
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.layout == torch.strided else 0
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return _count_bytes(value.ravel().tolist())
    if isinstance(value, np.ndarray | pa.Array):
        return int(value.nbytes)
    if isinstance(value, str | bytes | memoryview):
        return len(value)
    if type(value) is list and value:
        item_types = set(map(type, value))
        if item_types <= {int, float, bool}:
            return 8 * len(value)
        if item_types <= {str, bytes, memoryview}:
            return sum(map(len, value))
    return sum(map(_count_bytes, get_fields(value).values())) if is_container(value) else 8
