"""The loader protocol for loaders that regroup another loader's rows, one window at a time.

Rows are read into a pending buffer. When the current window has been delivered, the oldest pending
rows form the next window, for which a subclass plans batches. A state holds all buffered rows.
"""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .._utils.columns import Index
from .._utils.pinning import PinningLoader, pin_batch, validate_pin_memory
from .._utils.rank_assignment import Shard, get_job_shard
from .._utils.trainers import ResumableLoader
from .._utils.validation import (
    describe_differences,
    get_common_epoch,
    validate_integer,
    validate_state_header,
)
from .._utils.wrapper import LoaderWrapper, get_epoch_setters
from .batch_parsing import Batch, unwrap_batch
from .list_loader import ListLoader
from .rows import Rows, concatenate_columns, deserialize_rows, serialize_rows, take_column_rows

_STATE_VERSION = 2
# The next window is read in this many parts, spread over the batches of the current one, so that
# the inner loader's threads keep working while the model trains.
_READS_PER_WINDOW = 16

_logger = logging.getLogger("collation_facade")


@dataclass(frozen=True)
class Window:
    """Rows and their planned batches: batch `i` has the rows `order[bounds[i]:bounds[i + 1]]`."""

    rows: Rows
    order: Index
    bounds: Sequence[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1


_EMPTY_WINDOW = Window({}, np.zeros(0, np.int64), [0])


@dataclass
class _Position:
    """A rank's progress through one pass.

    Attributes:
        inner_state: The inner loader's state after the last row that was read.
        batch_count: The number of batches of `window` that have been delivered.
        pending_rows: Rows that have been read, but are in no window yet.
        is_inner_exhausted: Whether the inner iterator has raised `StopIteration`.
        is_finished: Whether this loader's iterator has raised `StopIteration`.
        overflow_counts: What has been dropped or truncated from the rows read in this pass.
        pass_version: The state format in which the pass began. The pass keeps that format's rules.
    """

    epoch: int
    inner_state: Any
    window: Window = _EMPTY_WINDOW
    batch_count: int = 0
    pending_rows: Sequence[Rows] = ()
    is_inner_exhausted: bool = False
    is_finished: bool = False
    overflow_counts: Counter[str] = field(default_factory=Counter)
    pass_version: int = _STATE_VERSION

    def list_undelivered_rows(self) -> list[Rows]:
        index = np.sort(self.window.order[self.window.bounds[self.batch_count] :])
        window_rows = [take_column_rows(self.window.rows, index)] if len(index) else []
        return [*window_rows, *self.pending_rows]

    def to_dict(self) -> dict[str, Any]:
        """Serialize the position without copying its rows. The keys belong to the state format."""
        return {
            "epoch": self.epoch,
            "inner": self.inner_state,
            "window": {
                "rows": serialize_rows(self.window.rows),
                "order": torch.from_numpy(self.window.order),
                "bounds": list(self.window.bounds),
            },
            "delivered": self.batch_count,
            "waiting": list(map(serialize_rows, self.pending_rows)),
            "exhausted": self.is_inner_exhausted,
            "finished": self.is_finished,
            "overflow_counts": dict(self.overflow_counts),
            "pass_version": self.pass_version,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "_Position":
        """Deserialize the result of `to_dict`. Format 1 lacks the last two keys."""
        rows, order, bounds = (stored["window"][key] for key in ("rows", "order", "bounds"))
        return cls(
            epoch=stored["epoch"],
            inner_state=stored["inner"],
            window=Window(deserialize_rows(rows), order.cpu().numpy(), bounds),
            batch_count=stored["delivered"],
            pending_rows=list(map(deserialize_rows, stored["waiting"])),
            is_inner_exhausted=stored["exhausted"],
            is_finished=stored["finished"],
            overflow_counts=Counter(stored.get("overflow_counts", {})),
            pass_version=stored.get("pass_version", 1),
        )


class WindowedLoader(LoaderWrapper, PinningLoader, ResumableLoader):
    """Base class of `PackedLoader` and `BucketedLoader`.

    Args:
        loader: The inner loader.
        keys: The entries that hold the sequences to regroup.
        window_size: The size of a window, in the unit of `_measure_rows`.
        settings: The arguments that must be unchanged when a state is loaded.
        batch_limit: The bound on a batch. If a state had another, its rows are planned again.
    """

    # Present only if the inner loader has them.
    state_dict: Callable[[], dict[str, Any]]
    load_state_dict: Callable[[Mapping[str, Any]], None]
    load_sharded_state: Callable[[Sequence[Mapping[str, Any]]], None]

    _state_kind: str

    def __init__(
        self,
        loader: Iterable[Any],
        keys: Sequence[str],
        *,
        window_size: int,
        settings: dict[str, Any],
        batch_limit: int,
        pin_memory: bool | None,
    ) -> None:
        self.pin_memory = validate_pin_memory(pin_memory)
        self._keys, self._window_size, self._batch_limit = keys, window_size, batch_limit
        self._settings = {"key": keys[0] if len(keys) == 1 else list(keys), **settings}
        self._next_epoch = 0
        self._loaded_position: _Position | None = None  # The start of the next iterator.
        self._active_position: _Position | None = None  # That of the newest iterator.
        self.loader = loader

    @abstractmethod
    def _parse_batch(self, batch: Batch, overflow_counts: Counter[str], pass_version: int) -> Rows:
        """Return the rows of an inner batch, and add what was removed to `overflow_counts`."""

    @abstractmethod
    def _measure_rows(self, rows: Rows) -> int:
        """Return how much of `window_size` the `rows` take."""

    @abstractmethod
    def _plan_window(self, rows: Rows, epoch: int, *, is_last: bool) -> Window:
        """Plan at least one batch. Unless `is_last`, rows may be left for the next window."""

    @abstractmethod
    def _assemble_batch(self, rows: Rows, index: Index) -> dict[str, Any]:
        """Build the batch of the `rows` at `index`."""

    def set_epoch(self, epoch: int) -> None:
        """Select the next pass's order. A loaded position is kept if it is in `epoch`."""
        self._next_epoch, self._active_position = validate_integer("epoch", epoch, minimum=0), None
        if self._loaded_position and self._loaded_position.epoch != epoch:
            self._loaded_position = None
        loaded = self._loaded_position
        if not loaded and isinstance(self._source, ListLoader):
            self._source.rewind()
        # An exhausted inner loader is already at the start of its next pass.
        if not (loaded and loaded.is_inner_exhausted):
            for set_epoch in get_epoch_setters(self.loader):
                set_epoch(epoch)

    def close(self) -> None:
        """Close the inner loader. `state_dict` still returns the position."""
        if hasattr(self.loader, "close") and not isinstance(self.loader, Iterator):
            self.loader.close()

    def _get_state_methods(self, loader: Any) -> dict[str, Any]:
        self._source: Any = ListLoader(loader) if isinstance(loader, list | tuple) else loader
        if not hasattr(self._source, "state_dict"):
            return {}
        methods: dict[str, Any] = {
            "state_dict": self._get_state,
            "load_state_dict": self._load_state,
        }
        if hasattr(loader, "load_sharded_state"):
            methods["load_sharded_state"] = self._load_sharded_state
        return methods

    def _get_pin_memory_option(self) -> bool | None:
        """Return `pin_memory`, or if that is None, what the user chose for the inner loader."""
        inner_option = getattr(self.loader, "pin_memory", None)
        if self.pin_memory is not None or not isinstance(inner_option, bool):
            return self.pin_memory
        # False is the default of a `DataLoader`, and so does not opt out.
        return (inner_option or None) if isinstance(self.loader, DataLoader) else inner_option

    def _open_pass(self) -> Iterator[dict[str, Any]]:
        loaded = self._loaded_position
        batches = iter(()) if loaded and loaded.is_inner_exhausted else iter(self._source)
        position = loaded or self._create_start_position()
        self._loaded_position, self._active_position = None, position
        self._next_epoch = position.epoch + 1
        return self._iterate_batches(position, batches)

    def _create_start_position(self) -> _Position:
        return _Position(self._next_epoch, self._get_inner_state())

    def _get_inner_state(self) -> Any:
        return self._source.state_dict() if hasattr(self._source, "state_dict") else None

    def _iterate_batches(self, position: _Position, batches: Iterator[Any]) -> Iterator[Any]:
        pin_memory = self._should_pin_memory()
        while position.batch_count < len(position.window) or self._start_window(position, batches):
            window, batch_index = position.window, position.batch_count
            stride = -(-len(window) // _READS_PER_WINDOW)
            if batch_index % stride == 0:
                self._read_ahead(position, batches, stride / (len(window) - batch_index))
            start, stop = window.bounds[batch_index : batch_index + 2]
            batch = self._assemble_batch(window.rows, window.order[start:stop])
            if pin_memory:
                batch = pin_batch(batch)
            position.batch_count += 1
            yield batch
        position.window, position.batch_count, position.is_finished = _EMPTY_WINDOW, 0, True
        if position.overflow_counts:
            self._log_overflow(position, "in total")

    def _read_ahead(self, position: _Position, batches: Iterator[Any], fraction: float) -> None:
        """Read `fraction` of what the next window lacks. An error leaves `position` unchanged."""
        pending_size = sum(map(self._measure_rows, position.pending_rows))
        missing_size = (self._window_size - pending_size) * min(fraction, 1)
        if position.is_inner_exhausted or missing_size <= 0:
            return
        parts, overflow_counts = [], position.overflow_counts.copy()
        for batch in batches:
            entries = unwrap_batch(batch, self._keys)
            rows = self._parse_batch(entries, overflow_counts, position.pass_version)
            if size := self._measure_rows(rows):
                parts.append(rows)
                missing_size -= size
            if missing_size <= 0:
                break
        # Copy now, since a batch may be a view that keeps far more than its own rows in memory.
        new_rows = [concatenate_columns(parts)] if parts else []
        position.inner_state = self._get_inner_state()
        position.pending_rows = [*position.pending_rows, *new_rows]
        position.is_inner_exhausted = missing_size > 0
        is_first_overflow = overflow_counts and not position.overflow_counts
        position.overflow_counts = overflow_counts
        if is_first_overflow and not position.is_inner_exhausted:
            self._log_overflow(position, "so far")

    def _log_overflow(self, position: _Position, scope: str) -> None:
        counts = ", ".join(f"{name}={count}" for name, count in position.overflow_counts.items())
        _logger.warning("%s overflow in this rank's pass %s: %s", self._state_kind, scope, counts)

    def _start_window(self, position: _Position, batches: Iterator[Any]) -> bool:
        """Plan the next window from the oldest pending rows. Return False if there are none."""
        self._read_ahead(position, batches, 1)
        if not position.pending_rows:
            return False
        sizes = np.cumsum(list(map(self._measure_rows, position.pending_rows)))
        part_count = int(sizes.searchsorted(self._window_size)) + 1
        parts, remaining = position.pending_rows[:part_count], position.pending_rows[part_count:]
        rows = concatenate_columns(parts) if len(parts) > 1 else parts[0]
        is_last = position.is_inner_exhausted and not remaining
        window = self._plan_window(rows, position.epoch, is_last=is_last)
        unplanned = np.delete(np.arange(self._count_rows(window.rows)), window.order)
        if len(unplanned):
            remaining = [take_column_rows(window.rows, unplanned), *remaining]
        position.window, position.batch_count, position.pending_rows = window, 0, remaining
        return True

    def _count_rows(self, rows: Rows) -> int:
        return len(rows[self._keys[0]].lengths)

    def _get_state_shard(self) -> Shard:
        """Return the owner of the buffered rows. Without `shard`, ranks may still differ."""
        return self.shard or get_job_shard() or (0, 1)

    def _get_state(self) -> dict[str, Any]:
        """Return the position of the next undelivered batch, including the buffered rows."""
        position = self._loaded_position or self._active_position or self._create_start_position()
        shard = list(self._get_state_shard())
        stored = {"shard": shard, "limit": self._batch_limit, **position.to_dict()}
        return {
            "kind": self._state_kind,
            "version": _STATE_VERSION,
            **self._settings,
            "position": (stored,),  # `torch.distributed.checkpoint` does not flatten a tuple.
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`. A `ValueError` leaves the loader unchanged."""
        position, shard = self._parse_state(state)
        if shard != self._get_state_shard() and not position.is_finished:
            raise ValueError(
                f"the state holds rows of (rank, world_size) {shard}, but this loader is "
                f"{self._get_state_shard()}; save and load each rank's own state, or pass all "
                "former ranks' states to load_sharded_state"
            )
        self._source.load_state_dict(position.inner_state)
        self._set_position(position)

    def _load_sharded_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass deliver this rank's shard of what all former ranks had left."""
        parsed = list(map(self._parse_state, states))
        positions, shards = [position for position, _ in parsed], [shard for _, shard in parsed]
        epoch = get_common_epoch(shards, [position.epoch for position in positions])
        rank, world_size = self.shard or (0, 1)
        is_finished = all(position.is_finished for position in positions)
        if world_size == len(states):
            self._source.load_state_dict(positions[rank].inner_state)
            self._set_position(replace(positions[rank], is_finished=is_finished))
            return
        self._source.load_sharded_state([position.inner_state for position in positions])
        pending_rows = []
        for rows in (rows for position in positions for rows in position.list_undelivered_rows()):
            index = np.array_split(np.arange(self._count_rows(rows)), world_size)[rank]
            pending_rows += [take_column_rows(rows, index)] if len(index) else []
        # The counts are distributed like the rows, so that their sum over the ranks is unchanged.
        inherited_counts = (position.overflow_counts for position in positions[rank::world_size])
        self._set_position(
            _Position(
                epoch,
                self._get_inner_state(),
                pending_rows=pending_rows,
                is_inner_exhausted=all(position.is_inner_exhausted for position in positions),
                is_finished=is_finished,
                overflow_counts=sum(inherited_counts, Counter[str]()),
                pass_version=min(position.pass_version for position in positions),
            )
        )

    def _parse_state(self, state: Mapping[str, Any]) -> tuple[_Position, Shard]:
        validate_state_header(self._state_kind, _STATE_VERSION, state)
        if differences := describe_differences(state, self._settings):
            raise ValueError(
                f"the state is for another {self._state_kind}: {differences}; build the loader as "
                "before, or start a new epoch (restart_loaders)"
            )
        (stored,) = state["position"]
        position = _Position.from_dict(stored)
        if stored["limit"] != self._batch_limit:
            rows = position.list_undelivered_rows()
            position = replace(position, window=_EMPTY_WINDOW, batch_count=0, pending_rows=rows)
        return position, tuple(stored["shard"])

    def _set_position(self, position: _Position) -> None:
        self._loaded_position = None if position.is_finished else position
        self._active_position = position if position.is_finished else None
        self._next_epoch = position.epoch + position.is_finished
