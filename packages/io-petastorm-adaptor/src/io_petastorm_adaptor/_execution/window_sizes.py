"""The sizes of windows, and how many are in progress at once. No order depends on them."""

from typing import NamedTuple

from .._dataset.reading.budget import MemoryBudget
from .._dataset.reading.planner import ReadMetadata

_SHUFFLED_WINDOW_THREAD_COUNT = 4  # The threads that one window keeps busy, on average.
_ORDERED_WINDOW_BYTES = 8 << 20
_ORDERED_LEAF_BYTES = 32 << 10  # With less for each leaf, calls cost more than decoding.
_TYPICAL_COMPRESSION_RATIO = 2
_MAX_FETCHED_WINDOW_COUNT = 64
_MAX_PERMUTED_WINDOW_COUNT = 4  # The permutation of narrow rows is as large as their window.


class WindowSizes(NamedTuple):
    """What a pass derives from its `MemoryBudget`.

    Attributes:
        planned_bytes: The estimated size of a window.
        max_bytes: A window that is measured to be larger is built in parts.
        decoded_count: The number of windows that are decoded ahead of the current one.
        permuted_count: The number of further windows whose permutations are computed.
        fetched_count: The number of further windows whose downloads are queued.
        splits_entries: Whether there are threads to share the gather of one entry.
        is_tiny: Whether all rows take less time to decode than threads take to start.
    """

    planned_bytes: int
    max_bytes: int
    decoded_count: int
    permuted_count: int
    fetched_count: int
    splits_entries: bool
    is_tiny: bool


def compute_window_sizes(
    metadata: ReadMetadata, budget: MemoryBudget, shuffle: bool, thread_count: int
) -> WindowSizes:
    planned_bytes = budget.shuffle_bytes
    if not shuffle:
        ordered_bytes = max(_ORDERED_WINDOW_BYTES, metadata.leaf_count * _ORDERED_LEAF_BYTES)
        planned_bytes = min(planned_bytes, ordered_bytes)
    unsliced_bytes = min(int(metadata.decoded_bytes.max(initial=1)), budget.small_row_group_bytes)
    largest_bytes = max(planned_bytes, unsliced_bytes)
    # A shuffled window has tasks for several threads, and a window in stored order for one.
    if shuffle:
        decoded_count = 1 if thread_count <= _SHUFFLED_WINDOW_THREAD_COUNT else 2
    else:
        decoded_count = max(1, min(thread_count + 1, 2 * budget.shuffle_bytes // largest_bytes))
    # One thread computes a permutation, which is up to half of a window's work.
    permuted_count = thread_count // 2 - (decoded_count + 2) if shuffle else 0
    fetched_count = -(-_TYPICAL_COMPRESSION_RATIO * budget.fetched_bytes // planned_bytes)
    return WindowSizes(
        planned_bytes,
        max_bytes=max(budget.min_bytes, 5 * largest_bytes // 2),
        decoded_count=decoded_count,
        permuted_count=max(0, min(_MAX_PERMUTED_WINDOW_COUNT, permuted_count)),
        fetched_count=min(_MAX_FETCHED_WINDOW_COUNT, fetched_count),
        splits_entries=thread_count > decoded_count + 1,
        is_tiny=bool(metadata.unfiltered_bytes.sum() <= min(planned_bytes, budget.min_bytes // 32)),
    )
