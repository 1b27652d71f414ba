"""The position in one child, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class PassStart(NamedTuple):
    """Where a pass of the combined loader began in a child."""

    pass_epoch: int
    child_epoch: int
    cycle_index: int
    offset_in_cycle: int


@dataclass
class Position:
    """The position in a child. A cycle is one iteration over it, to its end or to its limit.

    Attributes:
        epoch: The epoch that the child is given for the current cycle.
        batch_count: The number of batches read, over all cycles.
        count_at_pass_start: `batch_count` at the start of the current pass.
        count_at_cycle_start: `batch_count` at the start of the current cycle.
        is_exhausted: Whether the current cycle has ended.
        seed: The seed with which the current cycle was opened, or `None` before that.
        pass_starts: The starts of the first and the latest pass. Empty unless the position carries
            over between passes, as it does with `num_batches`.
    """

    epoch: int
    batch_count: int = 0
    count_at_pass_start: int = 0
    count_at_cycle_start: int = 0
    cycle_index: int = 0
    is_exhausted: bool = False
    seed: int | None = None
    pass_starts: tuple[PassStart, ...] = ()

    @property
    def offset_in_pass(self) -> int:
        return self.batch_count - self.count_at_pass_start

    @property
    def offset_in_cycle(self) -> int:
        return self.batch_count - self.count_at_cycle_start

    @classmethod
    def create_initial(cls, epoch: int, *, carries_over: bool) -> "Position":
        """Return the position of a child that joins the pass `epoch`."""
        return cls(epoch, pass_starts=(PassStart(epoch, epoch, 0, 0),) if carries_over else ())

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, whose keys must not change."""
        return {
            "epoch": self.epoch,
            "taken": self.batch_count,
            "pass_start": self.count_at_pass_start,
            "lap_start": self.count_at_cycle_start,
            "lap": self.cycle_index,
            "ended": self.is_exhausted,
            "seed": self.seed,
            "starts": tuple(map(tuple, self.pass_starts)),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Position":
        return cls(
            epoch=stored["epoch"],
            batch_count=stored["taken"],
            count_at_pass_start=stored["pass_start"],
            count_at_cycle_start=stored["lap_start"],
            cycle_index=stored["lap"],
            is_exhausted=stored["ended"],
            seed=stored["seed"],
            pass_starts=tuple(map(PassStart._make, stored["starts"])),
        )


def read_position(child_state: Mapping[str, Any]) -> Position | None:
    """Return the position in a child's entry of a state, or `None` if it has none."""
    stored = child_state["position"]
    return None if stored is None else Position.from_dict(stored)
