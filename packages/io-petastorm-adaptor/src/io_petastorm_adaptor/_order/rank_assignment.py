"""Assign the rows of an epoch to ranks, and split each rank's rows into batches.

collation-facade and io-petastorm-adaptor hold identical copies of this file.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

Range = tuple[int, int]  # `(start, stop)`: half-open indices into an epoch's row order.
Shard = tuple[int, int]  # `(rank, world_size)`
Delivery = tuple[int, int, bool]  # `(batch_count, batch_size, drop_last)`


def get_job_shard() -> Shard | None:
    """Return `(rank, world_size)` from the process group, else from the environment, else None."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, world_size = os.environ["RANK"], os.environ["WORLD_SIZE"]
        if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
            raise ValueError(
                f"RANK={rank!r} and WORLD_SIZE={world_size!r} must be integers with "
                "0 <= RANK < WORLD_SIZE; correct or unset them, or pass shard=None"
            )
        return int(rank), int(world_size)
    return None


@dataclass(frozen=True)
class RankAssignment:
    """The rows of an epoch that one rank has not delivered yet.

    Attributes:
        shard: The `(rank, world_size)` that owns the rows.
        ranges: The remaining rows, ascending.
        max_row_count: The largest number of remaining rows on any rank.
        min_row_count: The smallest number of remaining rows on any rank.
        sharded_ranges: The remaining rows of all ranks when they were last sharded. None in states
            of format 1, which did not record them.
        deliveries: The batches that each rank has delivered since then. Together with
            `sharded_ranges`, they determine the assignment of any other rank.
    """

    shard: Shard
    ranges: Sequence[Range]
    max_row_count: int
    min_row_count: int
    sharded_ranges: Sequence[Range] | None = None
    deliveries: Sequence[Delivery] = ()

    @classmethod
    def from_ranges(cls, ranges: Iterable[Range], shard: Shard | None) -> "RankAssignment":
        """Assign a contiguous part of `ranges` to `shard`. The lowest ranks get the remainder."""
        rank, world_size = shard = shard or (0, 1)
        ranges = sorted(ranges)
        merged = _slice_ranges(ranges, 0, _count_rows(ranges))
        min_row_count, remainder = divmod(_count_rows(merged), world_size)
        start = rank * min_row_count + min(rank, remainder)
        rank_ranges = _slice_ranges(merged, start, start + min_row_count + (rank < remainder))
        return cls(shard, rank_ranges, min_row_count + (remainder > 0), min_row_count, merged)

    def plan_batches(self, batch_size: int, drop_last: bool) -> list[tuple[int, int]]:
        """Return the sizes of the remaining batches, run-length encoded as `(size, count)`.

        All ranks get the same number of batches, unless a rank has fewer rows than that.
        """
        row_count = _count_rows(self.ranges)
        if drop_last:
            return [(batch_size, min(row_count, self.min_row_count) // batch_size)]
        batch_count = min(row_count, -(-max(row_count, self.max_row_count) // batch_size))
        if batch_size == 1 or row_count == batch_count * batch_size:
            return [(batch_size, batch_count)]
        # Maximize the full batches, while every other batch still gets at least one row.
        full_count = (row_count - batch_count) // (batch_size - 1)
        single_row_count = batch_count - full_count - 1
        partial_size = row_count - full_count * batch_size - single_row_count
        return [(batch_size, full_count), (partial_size, 1), (1, single_row_count)]

    def advance(self, batch_count: int, batch_size: int, drop_last: bool) -> "RankAssignment":
        """Return the assignment that remains after `batch_count` more batches are delivered."""
        if not batch_count:
            return self
        row_count, remaining = 0, batch_count
        for size, count in self.plan_batches(batch_size, drop_last):
            row_count += size * min(count, remaining)
            remaining -= min(count, remaining)
        max_row_count = max(0, self.max_row_count - batch_count * batch_size)
        min_row_count = max(0, self.min_row_count - batch_count * batch_size)
        deliveries = list(self.deliveries)
        if deliveries and deliveries[-1][1:] == (batch_size, drop_last):
            batch_count += deliveries.pop()[0]
        deliveries.append((batch_count, batch_size, drop_last))
        ranges = _slice_ranges(self.ranges, row_count, _count_rows(self.ranges))
        return RankAssignment(
            self.shard, ranges, max_row_count, min_row_count, self.sharded_ranges, deliveries
        )

    def derive_for_shard(self, shard: Shard | None) -> "RankAssignment":
        """Return the assignment that `shard`, a rank of the same run, has at the same step.

        Raises:
            ValueError: If `world_size` differs, or `sharded_ranges` was not recorded.
        """
        shard = shard or (0, 1)
        if shard == self.shard:
            return self
        if shard[1] != self.shard[1] or self.sharded_ranges is None:
            raise ValueError(
                f"the state is that of (rank, world_size) {self.shard}, but this loader is "
                f"{shard}; pass all former ranks' states to load_sharded_state"
            )
        assignment = RankAssignment.from_ranges(self.sharded_ranges, shard)
        for delivery in self.deliveries:
            assignment = assignment.advance(*delivery)
        return assignment

    def to_dict(self) -> dict[str, Any]:
        """Serialize the assignment. The keys belong to released state formats."""
        sharded_ranges = self.sharded_ranges
        return {
            "shard": list(self.shard),
            "ranges": list(map(list, self.ranges)),
            "most": self.max_row_count,
            "least": self.min_row_count,
            "divided": None if sharded_ranges is None else list(map(list, sharded_ranges)),
            "delivered": list(map(list, self.deliveries)),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RankAssignment":
        """Deserialize the result of `to_dict`."""
        sharded_ranges = stored["divided"]
        return cls(
            shard=tuple(stored["shard"]),
            ranges=list(map(tuple, stored["ranges"])),
            max_row_count=stored["most"],
            min_row_count=stored["least"],
            sharded_ranges=None if sharded_ranges is None else list(map(tuple, sharded_ranges)),
            deliveries=list(map(tuple, stored["delivered"])),
        )


def _count_rows(ranges: Sequence[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def _slice_ranges(ranges: Sequence[Range], first: int, last: int) -> list[Range]:
    """Return rows `[first, last)` of the concatenated `ranges`, merging adjacent ranges."""
    result: list[Range] = []
    offset = 0
    for start, stop in ranges:
        low, high = max(start, start + first - offset), min(stop, start + last - offset)
        offset += stop - start
        if low < high:
            is_adjacent = result and result[-1][1] == low
            result.append((result.pop()[0] if is_adjacent else low, high))
    return result
