"""Combine the batches of the children into one stream, for each of the five modes."""

from collections.abc import Callable, Iterator, Sequence
from heapq import heapify, heappop, heapreplace
from itertools import chain, count, islice, repeat, starmap, zip_longest
from typing import Any, Literal, NamedTuple

from loaders_combined._cursor import ChildCursor
from loaders_combined._seeds import derive_seed
from loaders_combined._weights import generate_batch_times

Mode = Literal["min_size", "max_size_cycle", "max_size", "sequential", "weighted"]
ZIPPED_MODES = ("min_size", "max_size_cycle", "max_size")


class CombinedBatch(NamedTuple):
    """The item that a `CombinedLoader` yields.

    Attributes:
        batch: One batch of each child, nested like `iterables`. In the `sequential` and `weighted`
            modes, the batch of a single child.
        batch_idx: The index of this batch in the pass. In `sequential`, the index within its child.
        dataloader_idx: The child's index in `flattened` in `sequential` and `weighted`, else 0.
    """

    batch: Any
    batch_idx: int
    dataloader_idx: int


def zip_children(
    mode: Mode, cursors: Sequence[ChildCursor], nest_batches: Callable[..., Any]
) -> Iterator[CombinedBatch]:
    """Yield `nest_batches` of one batch of each child, in one of `ZIPPED_MODES`."""
    start_index = 0
    for cursor in cursors:
        cursor.open_eagerly()
        start_index = max(start_index, cursor.position.offset_in_pass)
    rows: Iterator[Sequence[Any]]
    if mode == "max_size_cycle":
        rows = _zip_with_cycling(cursors)
    else:
        iterators = [cursor.iterate_cycle() for cursor in cursors]
        rows = (zip if mode == "min_size" else zip_longest)(*iterators)
    return map(CombinedBatch, starmap(nest_batches, rows), count(start_index), repeat(0))


def _zip_with_cycling(cursors: Sequence[ChildCursor]) -> Iterator[Sequence[Any]]:
    cycling_children: list[tuple[int, Iterator[Any]]] = []

    def start_cycling(index: int) -> Iterator[Any]:
        cycling_children.append((index, cursors[index].iterate_forever()))
        yield from ()

    # Children in their first cycle are read first, so that none is reopened after the last row.
    first_cycles = [
        chain(() if cursor.position.cycle_index else cursor.iterate_cycle(), start_cycling(index))
        for index, cursor in enumerate(cursors)
    ]
    for row in zip_longest(*first_cycles):
        if cycling_children:
            filled_row = list(row)
            for index, batches in cycling_children:
                filled_row[index] = next(batches)
            yield filled_row
        else:
            yield row
    for cursor in cursors:
        if not cursor.position.offset_in_pass and cursor.child.limit != 0:
            raise cursor.create_empty_child_error()


def chain_children(cursors: Sequence[ChildCursor]) -> Iterator[CombinedBatch]:
    """Yield all batches of each child in order, for the `sequential` mode."""
    for index, cursor in enumerate(cursors):
        if not cursor.is_cycle_finished():
            if cursor.is_started or not index:  # Other children are opened when they are reached.
                cursor.open_eagerly()
            break
    return chain.from_iterable(
        map(
            CombinedBatch,
            cursor.iterate_cycle(),
            count(cursor.position.offset_in_pass),
            repeat(index),
        )
        for index, cursor in enumerate(cursors)
    )


def interleave_children(
    cursors: Sequence[ChildCursor],
    weights: Sequence[float],
    seed: int,
    batch_offset: int,
    *,
    are_counts: bool,
) -> Iterator[CombinedBatch]:
    """Merge the children in the order of their batches' times, for the `weighted` mode.

    Args:
        batch_offset: The number of batches of the pass that preceded the current mixture.
        are_counts: Whether each child cycles to yield exactly as many batches as its weight.
    """
    heap: list[list[Any]] = []  # Entries are [next time, child index, later times, batches].
    for index, (cursor, weight) in enumerate(zip(cursors, weights, strict=True)):
        delivered_count = cursor.position.offset_in_pass
        if weight > (delivered_count if are_counts else 0):
            cursor.open_eagerly()
            child_seed = derive_seed(seed, cursor.child.name)
            times = generate_batch_times(weight, child_seed, delivered_count)
            batches = (
                islice(cursor.iterate_forever(), int(weight) - delivered_count)
                if are_counts
                else cursor.iterate_cycle()
            )
            heap.append([next(times), index, times, batches])
    return _merge_by_time(heap, batch_offset + sum(x.position.offset_in_pass for x in cursors))


def _merge_by_time(heap: list[list[Any]], batch_idx: int) -> Iterator[CombinedBatch]:
    heapify(heap)
    while heap:
        _, index, times, batches = entry = heap[0]
        try:
            batch = next(batches)
        except StopIteration:
            heappop(heap)
            continue
        yield CombinedBatch(batch, batch_idx, index)
        batch_idx += 1
        entry[0] = next(times)
        heapreplace(heap, entry)
