"""Track the epoch of a combined loader, its current pass, and the cursors that outlive a pass."""

from collections.abc import Iterator, Mapping
from typing import Any

from loaders_combined._child import Child
from loaders_combined._cursor import ChildCursor, create_broken_pass_error
from loaders_combined._modes import CombinedBatch
from loaders_combined._position import Position, read_position
from loaders_combined._seeds import draw_seed

EPOCH_LIMIT = 2**63


class PassIterator:
    """The iterator over one pass, with one cursor per child.

    Attributes:
        seed: The seed for the children that shuffle with the global generators.
        batch_offset: The number of batches delivered before the current mixture took effect.
        is_started: `False` while a loaded pass waits for `iter`.
        is_unread: Whether `next` has not been called.
        batches: The mode's iterator over `cursors`.
    """

    def __init__(
        self, epoch: int, cursors: list[ChildCursor], seed: int | None = None, batch_offset: int = 0
    ) -> None:
        self.epoch, self.cursors, self.seed, self.batch_offset = epoch, cursors, seed, batch_offset
        self.is_started = self.is_finished = self._is_broken = False
        self.is_unread = True
        self.batches: Iterator[CombinedBatch] = iter(())

    def __iter__(self) -> "PassIterator":
        return self

    def __next__(self) -> CombinedBatch:
        self.is_unread = False
        if self._is_broken:
            names = [cursor.child.name for cursor in self.cursors if cursor.child.has_failed]
            raise create_broken_pass_error(", ".join(names) or "a child")
        try:
            return next(self.batches)
        except StopIteration:
            self.finish()
            raise
        except BaseException:
            self._is_broken = True
            raise

    def finish(self) -> None:
        """Mark the pass as finished, and release the children that the next pass reopens."""
        if not self.is_finished:
            self.is_started = self.is_finished = True
            for cursor in self.cursors:
                if not cursor.outlives_pass:
                    cursor.release()

    def close(self) -> None:
        """Shut down the workers and threads of an unfinished pass."""
        if not self.is_finished:
            self._is_broken = True
            for cursor in self.cursors:
                cursor.suspend()


class PassTracker:
    """Creates the passes over `children`, and saves and restores the position in them.

    Args:
        carries_over: Whether each pass continues from the position at which the previous one ended.

    Attributes:
        is_freshly_loaded: Whether a state was loaded, and no pass has been started since.
    """

    def __init__(self, children: list[Child], *, carries_over: bool) -> None:
        self.children, self._carries_over = children, carries_over
        self.is_freshly_loaded = False
        self._epoch = 0
        self._pass: PassIterator | None = None
        self._carried_cursors: dict[Child, ChildCursor] = {}

    @property
    def has_pending_resume(self) -> bool:
        """Whether a pass was loaded and waits for `start_pass`."""
        return self._pass is not None and not self._pass.is_started

    @property
    def unfinished_pass(self) -> PassIterator | None:
        return None if self._pass is None or self._pass.is_finished else self._pass

    def list_cursors(self) -> list[tuple[Child, ChildCursor | None]]:
        """Return each child with its cursor, or with `None` if it has no position."""
        if current := self.unfinished_pass:
            return [(cursor.child, cursor) for cursor in current.cursors]
        return [(child, self._carried_cursors.get(child)) for child in self.children]

    def replace_children(self, children: list[Child]) -> None:
        self.children, self._pass = children, None
        self._carried_cursors = {
            child: cursor for child, cursor in self._carried_cursors.items() if child in children
        }

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch or not self.has_pending_resume:
            self._epoch, self._pass = epoch, None
        for child, cursor in self.list_cursors():
            child.set_epoch(epoch, is_started=cursor is not None and cursor.is_started)

    def start_pass(self) -> PassIterator:
        """Start the next pass, or resume the loaded one."""
        current = self._pass
        if current is None or current.is_started:
            cursors = list(map(self._prepare_cursor, self.children))
            current = self._pass = PassIterator(self._epoch, cursors)
        current.is_started, self.is_freshly_loaded = True, False
        self._epoch = (current.epoch + 1) % EPOCH_LIMIT
        for cursor in current.cursors:
            cursor.child.set_epoch(current.epoch, is_started=cursor.is_started)
            if not cursor.child.is_self_seeded:
                if current.seed is None:
                    current.seed = draw_seed()
                cursor.pass_seed = current.seed
        return current

    def _prepare_cursor(self, child: Child) -> ChildCursor:
        """Return the cursor of `child` for a new pass."""
        if not self._carries_over and not child.is_one_shot:
            child.has_failed = False
            return ChildCursor(child, Position(self._epoch))
        cursor = self._carried_cursors.get(child) or ChildCursor(child, Position(self._epoch))
        if child.has_failed:
            cursor.suspend()
            child.has_failed = False
        if not self._carries_over:
            cursor.start_cycle(0)
        elif not child.is_one_shot:
            cursor = cursor.carry_over(self._epoch)
        cursor.position.count_at_pass_start = cursor.position.batch_count
        self._carried_cursors[child] = cursor
        return cursor

    def end_pass(self) -> None:
        if self._pass is not None:
            self._pass.finish()

    def get_consumed_counts(self) -> dict[str, int]:
        """Return the number of batches read from each stateless one-shot child, by name."""
        return {
            child.name: cursor.consumed_count if cursor else child.consumed_count
            for child, cursor in self.list_cursors()
            if child.is_one_shot and not child.is_stateful
        }

    def state_dict(self) -> dict[str, Any]:
        current, child_states = self.unfinished_pass, {}
        for child, cursor in self.list_cursors():
            child_state = child.state_dict(is_started=cursor is not None and cursor.is_started)
            child_states[child.name] = child_state | {
                "position": cursor and cursor.position.to_dict()
            }
        return {
            "epoch": current.epoch if current else self._epoch,
            "pass": current and {"seed": current.seed, "offset": current.batch_offset},
            "children": child_states,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        consumed_counts, pass_state = self.get_consumed_counts(), state["pass"]
        cursors = []
        for child in self.children:
            child_state = state["children"][child.name]
            child.load_state_dict(child_state)
            child.consumed_count = consumed_counts.get(child.name, 0)
            position = read_position(child_state)
            if position is not None or pass_state is not None:
                cursors.append(ChildCursor(child, position or Position(state["epoch"])))
        self._carried_cursors = {cursor.child: cursor for cursor in cursors if cursor.outlives_pass}
        self._epoch, self.is_freshly_loaded, self._pass = state["epoch"], True, None
        if pass_state is not None:
            self._pass = PassIterator(
                self._epoch, cursors, pass_state["seed"], pass_state["offset"]
            )
