"""Read one child, once or cyclically, and keep its position current."""

from collections.abc import Iterator
from typing import Any

from loaders_combined._child import Child
from loaders_combined._position import PassStart, Position
from loaders_combined._seeds import derive_cycle_epoch, derive_seed


def create_broken_pass_error(child_names: str) -> RuntimeError:
    return RuntimeError(
        f"{child_names} was closed or has raised an error, so this pass cannot continue; "
        "call iter() on the combined loader again"
    )


class ChildCursor:
    """Reads `child` from `position`, and opens it on demand.

    Attributes:
        pass_seed: The seed from which the seed of each cycle is derived.
    """

    def __init__(self, child: Child, position: Position) -> None:
        self.child, self.position = child, position
        self.pass_seed = 0
        self._iterator: Any = None
        self._batches: Iterator[Any] | None = None  # Set while the child is open.

    @property
    def outlives_pass(self) -> bool:
        """Whether the next pass continues from this position."""
        return self.child.is_one_shot or bool(self.position.pass_starts)

    @property
    def is_started(self) -> bool:
        """Whether the current cycle has been opened, in this process or the one that saved."""
        return self.position.seed is not None or self.position.is_exhausted

    @property
    def consumed_count(self) -> int:
        """The number of batches that this process has read from a one-shot child."""
        is_reading = self.child.is_one_shot and self._batches is not None
        return self.position.batch_count if is_reading else self.child.consumed_count

    def is_cycle_finished(self) -> bool:
        """Return whether the child is known to be exhausted or at its limit."""
        position, limit = self.position, self.child.limit
        return position.is_exhausted or (limit is not None and position.offset_in_cycle >= limit)

    def open_eagerly(self) -> None:
        """Open the child before its first batch is needed, so that all workers start together."""
        if self._batches is None and not self.is_cycle_finished() and not self.child.starts_lazily:
            self._open()

    def iterate_cycle(self) -> Iterator[Any]:
        """Yield the remaining batches of the current cycle."""
        position, child = self.position, self.child
        if self._batches is None and not self.is_cycle_finished():
            self._open()
        while not self.is_cycle_finished():
            if self._batches is None:
                raise create_broken_pass_error(child.name)
            try:
                batch = next(self._batches)
            except StopIteration:
                was_read = position.batch_count or child.has_yielded
                if child.is_iterator and was_read and not position.offset_in_cycle:
                    raise self.create_empty_child_error() from None
                child.is_mid_cycle = False
                break
            except (Exception, KeyboardInterrupt):
                child.has_failed = True
                raise
            position.batch_count += 1
            child.has_yielded = True
            yield batch
        position.is_exhausted = True
        self.release()

    def iterate_forever(self) -> Iterator[Any]:
        """Yield the remaining batches of the current cycle, and then those of new cycles."""
        while True:
            if self.position.is_exhausted:
                if not self.position.offset_in_cycle:
                    raise self.create_empty_child_error()
                self.child.save_final_state()
                self.start_cycle(self.position.cycle_index + 1)
            yield from self.iterate_cycle()

    def start_cycle(self, cycle_index: int) -> None:
        position = self.position
        position.cycle_index, position.is_exhausted = cycle_index, False
        position.count_at_cycle_start = position.batch_count
        if not self.child.is_one_shot:
            position.epoch, position.seed = derive_cycle_epoch(position.epoch, cycle_index), None

    def carry_over(self, epoch: int) -> "ChildCursor":
        """Return the cursor for the pass `epoch`: this one, or a rewound one if `epoch` repeats."""
        position = self.position
        for index, start in enumerate(position.pass_starts):
            if start.pass_epoch == epoch and not self.child.is_iterator:
                rewound = Position(
                    start.child_epoch,
                    batch_count=start.offset_in_cycle,
                    cycle_index=start.cycle_index,
                    pass_starts=position.pass_starts[: index + 1],
                )
                return ChildCursor(self.child, rewound)
        start = PassStart(epoch, position.epoch, position.cycle_index, position.offset_in_cycle)
        position.pass_starts = (*position.pass_starts[:1], start)
        return self

    def release(self) -> None:
        """Close the child's iterator, which shuts down its workers. `position` is kept."""
        if not self.child.is_one_shot:
            self._close()

    def suspend(self) -> None:
        """Close the child's iterator, after saving what is needed to reopen it at `position`."""
        child = self.child
        if self._batches is not None and (child.has_failed or not child.is_one_shot):
            child.save_position()
            child.consumed_count = self.consumed_count
            self._close()

    def _open(self) -> None:
        position, child = self.position, self.child
        if position.seed is not None:
            seed = position.seed
        elif child.is_self_seeded:
            seed = 0
        else:
            seed = derive_seed(self.pass_seed, child.name, position.epoch, position.cycle_index)
        offset = position.batch_count if child.is_one_shot else position.offset_in_cycle
        child.has_failed = True  # Cleared unless `open` raises.
        self._iterator, self._batches = child.open(
            position.epoch, seed, offset, is_resuming=position.seed is not None
        )
        child.has_failed, child.is_mid_cycle, position.seed = False, True, seed

    def _close(self) -> None:
        iterator, self._iterator, self._batches = self._iterator, None, None
        if iterator is not self.child.source and hasattr(iterator, "close"):
            iterator.close()

    def create_empty_child_error(self) -> ValueError:
        """Return the error for a child that yields no batch when one is required."""
        name = self.child.name
        if self.child.limit == 0:
            return ValueError(f"{name} has the limit 0, so it cannot be cycled; raise its limit")
        if self.child.is_iterator or self.position.batch_count:
            return ValueError(
                f"{name} is exhausted and cannot be read again; instead of an iterator or a "
                "generator, pass an iterable that iter() restarts, such as a DataLoader"
            )
        return ValueError(f"{name} is empty, so it cannot be cycled; give it data or remove it")
