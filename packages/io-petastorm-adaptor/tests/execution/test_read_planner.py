"""`plan_reads`, on metadata alone."""

import numpy as np
import pytest

from io_petastorm_adaptor._dataset.reading.budget import MemoryBudget
from io_petastorm_adaptor._dataset.reading.planner import ReadMetadata, Strategy, plan_reads
from io_petastorm_adaptor._order.plan import RowGroupSlice

BUDGET = MemoryBudget(shuffle_bytes=64 << 20)
ROW_COUNT = 1_000
STRATA = [RowGroupSlice(0, start, start + 10, start + 250) for start in range(0, ROW_COUNT, 250)]


def create_metadata(row_group_bytes, file_indices=(0,), leaf_count=1):
    sizes = np.full(len(file_indices), row_group_bytes)
    row_counts = np.full_like(sizes, ROW_COUNT)
    return ReadMetadata(
        np.array(file_indices), row_counts, sizes, sizes, sizes, int(sizes.sum()), leaf_count
    )


def test_adjacent_small_row_groups_of_a_file_share_a_read():
    window = [RowGroupSlice(index, 0, ROW_COUNT, ROW_COUNT) for index in range(3)]
    (task,) = plan_reads(window, create_metadata(1_000, [0, 0, 1]), BUDGET)
    assert [(read.offset, read.slices, read.cursor_key) for read in task] == [
        (0, window[:2], None),
        (2 * ROW_COUNT, window[2:], None),
    ]


@pytest.mark.parametrize(
    ("megabytes", "start", "is_oversized", "strategy", "is_streamed"),
    [
        (30, 500, False, Strategy.ROW_GROUP, False),
        (300, 0, False, Strategy.ROW_GROUP, True),
        (300, 500, False, Strategy.PAGE_RANGE, False),
        (30, 0, True, Strategy.PAGE_RANGE, False),
    ],
)
def test_strategy_follows_size_and_start(megabytes, start, is_oversized, strategy, is_streamed):
    window = [RowGroupSlice(0, start, start + 100, ROW_COUNT)]
    metadata = create_metadata(megabytes << 20)
    ((read,),) = plan_reads(window, metadata, BUDGET, is_oversized=is_oversized)
    assert (read.strategy, read.is_streamed) == (strategy, is_streamed)


def test_strata_of_a_narrow_row_group_are_divided_among_threads():
    tasks = plan_reads(STRATA, create_metadata(1 << 30), BUDGET, thread_count=2)
    assert [(read.offset, read.slices, read.cursor_key) for (read,) in tasks] == [
        (0, STRATA[:2], (0, 0)),
        (20, STRATA[2:], (0, 1)),
    ]


@pytest.mark.parametrize(
    ("megabytes", "strategy"), [(300, Strategy.ROW_GROUP), (900, Strategy.PAGE_RANGE)]
)
def test_wide_row_group_is_buffered_only_within_the_budget(megabytes, strategy):
    ((read,),) = plan_reads(STRATA, create_metadata(megabytes << 20, leaf_count=64), BUDGET)
    assert read.strategy is strategy


def test_complete_large_row_group_is_streamed_in_interleaved_order():
    """The cache reads complete row groups, and would never take a buffered one's download."""
    budget = MemoryBudget(shuffle_bytes=64 << 20, open_bytes=1 << 30)
    window = [RowGroupSlice(0, 0, ROW_COUNT, ROW_COUNT)]
    ((read,),) = plan_reads(window, create_metadata(100 << 20), budget)
    assert (read.strategy, read.is_streamed) == (Strategy.ROW_GROUP, True)
