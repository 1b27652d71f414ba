"""The loader for data that fits in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

from .._utils.columns import Index
from .._utils.nesting import RECURSION_MESSAGE
from .._utils.pinning import PinningLoader, validate_pin_memory
from .._utils.rank_assignment import RankAssignment, Shard, get_job_shard
from .._utils.trainers import ResumableLoader
from .._utils.validation import (
    describe_differences,
    get_common_epoch,
    validate_integer,
    validate_state_header,
)
from .table import Table

_STATE_KIND = "TensorLoader"
_STATE_VERSION = 2


@dataclass
class _Position:
    """A rank's progress through one pass.

    Attributes:
        assignment: The rank's remaining rows when `batch_count` was 0.
        batch_count: The batches delivered since then.
        is_finished: Whether the iterator has raised `StopIteration`.
    """

    epoch: int
    assignment: RankAssignment
    batch_count: int = 0
    is_finished: bool = False


class TensorLoader(PinningLoader, ResumableLoader):
    """Batches tensors or arrays in memory by index, with no Python code per row.

    The data is not copied. Each batch is a copy, so modifying it affects nothing else.

    Args:
        tensors: A tensor or NumPy array, or a dict, tuple or dataclass of them in any nesting, with
            one entry per row along the first dimension. A field may also be a list with one item
            per row, or a ragged `(values, offsets)` named tuple. Batches have the same nesting,
            and tensors stay on their device.
        batch_size: Rows in a batch, on this rank.
        shuffle: Whether each pass has a new order, which depends on `seed` and the epoch alone.
        seed: Seeds the loader's own generator. The global ones are never used.
        drop_last: Whether to leave out the rows that do not fill a batch on every rank.
        shard: `(rank, world_size)` to take that rank's part of the rows, `None` to take them all,
            or `"auto"` to ask the process group, else `RANK` and `WORLD_SIZE`.
        pin_memory: Whether CPU tensors are delivered in pinned memory, where there is an
            accelerator. `None` means after `request_pinned_memory`, which core-runner calls.

    Examples:
        >>> import torch
        >>> loader = TensorLoader({"id": torch.arange(5)}, batch_size=2)
        >>> [batch["id"].tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        tensors: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        shard: Literal["auto"] | tuple[int, int] | None = "auto",
        pin_memory: bool | None = None,
    ) -> None:
        self.pin_memory = validate_pin_memory(pin_memory)
        self._batch_size = validate_integer("batch_size", batch_size, minimum=1)
        self._seed = validate_integer("seed", seed, minimum=0)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self._is_auto_shard = isinstance(shard, str) and shard == "auto"
        self._shard = None if shard is None or self._is_auto_shard else _validate_shard(shard)
        try:
            self._table = Table(tensors)
        except RecursionError:
            raise ValueError(RECURSION_MESSAGE) from None
        self._next_epoch = 0
        self._loaded_position: _Position | None = None  # The start of the next iterator.
        self._active_position: _Position | None = None  # That of the newest iterator.

    @property
    def batch_size(self) -> int:
        """Rows in a full batch."""
        return self._batch_size

    @property
    def shard(self) -> tuple[int, int] | None:
        """`(rank, world_size)` if the loader shards its rows, else `None`."""
        # Looked up on use, since the process group often starts after the loader is built.
        return get_job_shard() if self._is_auto_shard else self._shard

    def fingerprint(self) -> dict[str, dict[str, Any]]:
        """Return the values that identify the rows and their order, on which ranks must agree."""
        order = self._get_order_settings()
        return {
            "rows": {"rows": order.pop("rows"), **self._table.fingerprint.checksums},
            "order": order,
        }

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in a whole pass."""
        runs = self._create_start_position().assignment.plan_batches(
            self._batch_size, self._drop_last
        )
        return sum(count for _, count in runs)

    def set_epoch(self, epoch: int) -> None:
        """Select the next pass's order. A loaded position is kept if it is in `epoch`."""
        self._next_epoch = validate_integer("epoch", epoch, minimum=0)
        self._active_position = None
        if self._loaded_position and self._loaded_position.epoch != epoch:
            self._loaded_position = None

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the next undelivered batch, as plain data."""
        position = self._loaded_position or self._active_position or self._create_start_position()
        remaining = position.assignment.advance(
            position.batch_count, self._batch_size, self._drop_last
        )
        # `torch.distributed.checkpoint` keeps a tuple whole. It would flatten a dict, and might
        # take its entries from different ranks.
        return {
            "kind": _STATE_KIND,
            "version": _STATE_VERSION,
            **self._get_order_settings(),
            "fingerprint": (self._table.fingerprint.to_dict(),),
            "epoch": position.epoch,
            "share": (remaining.to_dict(),),
            "finished": position.is_finished,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`, which any rank may have saved at that step.

        The batch size may have changed.

        Raises:
            ValueError: If the rows, their order or the number of ranks differ. Nothing is changed
                then.
        """
        position = self._parse_state(state)
        if not position.is_finished:
            position.assignment = position.assignment.derive_for_shard(self.shard)
        self._set_position(position)

    def load_sharded_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass deliver this rank's shard of the rows that all former ranks had left.

        Args:
            states: The state of each former rank, in rank order.

        Raises:
            ValueError: If a state is missing or does not fit. Nothing is changed then.
        """
        positions = list(map(self._parse_state, states))
        shards = [position.assignment.shard for position in positions]
        epoch = get_common_epoch(shards, [position.epoch for position in positions])
        remaining = [one for position in positions for one in position.assignment.ranges]
        is_finished = all(position.is_finished for position in positions)
        self._set_position(
            _Position(
                epoch, RankAssignment.from_ranges(remaining, self.shard), is_finished=is_finished
            )
        )

    def close(self) -> None:
        """Do nothing: the loader holds no thread, worker or file."""

    def _gather_first_row(self) -> Iterator[Any]:
        """Yield a batch with only row 0, unless the table is empty."""
        return (
            self._table.gather_batches(np.zeros(1, np.int64), [1])
            if self._table.row_count
            else iter(())
        )

    def _create_start_position(self) -> _Position:
        return _Position(
            self._next_epoch, RankAssignment.from_ranges([(0, self._table.row_count)], self.shard)
        )

    def _set_position(self, position: _Position) -> None:
        self._loaded_position = None if position.is_finished else position
        self._active_position = None
        self._next_epoch = position.epoch + position.is_finished

    def _open_pass(self) -> Iterator[Any]:
        position = self._loaded_position or self._create_start_position()
        self._loaded_position, self._active_position, self._next_epoch = (
            None,
            position,
            position.epoch + 1,
        )
        return self._iterate_batches(position)

    def _iterate_batches(self, position: _Position) -> Iterator[Any]:
        index = self._compute_row_index(position)
        runs = position.assignment.plan_batches(self._batch_size, self._drop_last)
        sizes = [size for size, count in runs for _ in range(count)]
        step = self._table.count_batches_per_gather(self._batch_size)
        pin_memory = self._should_pin_memory()
        for first in range(0, len(sizes), step):
            gathered = sizes[first : first + step]
            count = sum(gathered)
            rows, index = index[:count], index[count:]
            for batch in self._table.gather_batches(rows, gathered, pin_memory=pin_memory):
                position.batch_count += 1
                yield batch
        position.is_finished = True

    def _compute_row_index(self, position: _Position) -> Index:
        order = np.arange(self._table.row_count, dtype=np.int64)
        if self._shuffle:
            # NumPy promises never to change RandomState's stream, and saved states rely on it.
            seeds = np.random.SeedSequence(self._seed, spawn_key=(position.epoch,))
            np.random.RandomState(np.random.PCG64(seeds)).shuffle(order)
        ranges = position.assignment.ranges
        if ranges == [(0, len(order))]:
            return order
        return np.concatenate([order[:0], *(order[start:stop] for start, stop in ranges)])

    def _get_order_settings(self) -> dict[str, Any]:
        seed = self._seed if self._shuffle else None
        return {"rows": self._table.row_count, "shuffle": self._shuffle, "seed": seed}

    def _parse_state(self, state: Mapping[str, Any]) -> _Position:
        validate_state_header(_STATE_KIND, _STATE_VERSION, state)
        if state["version"] == 1:
            state = _migrate_format_1(state)
        (fingerprint,), (assignment,) = state["fingerprint"], state["share"]
        settings = describe_differences(state, self._get_order_settings())
        difference = settings or self._table.fingerprint.describe_difference(fingerprint)
        if difference:
            raise ValueError(
                f"the state is for other rows or another order: {difference}; build the loader as "
                "before, or start a new epoch (restart_loaders)"
            )
        return _Position(
            state["epoch"], RankAssignment.from_dict(assignment), is_finished=state["finished"]
        )


def _migrate_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    min_row_count, remainder = divmod(state["total"], state["shard"][1])
    assignment = RankAssignment(
        state["shard"], state["ranges"], min_row_count + (remainder > 0), min_row_count
    )
    return {**state, "fingerprint": (state["fingerprint"],), "share": (assignment.to_dict(),)}


def _validate_shard(shard: object) -> Shard:
    match shard:
        case (Integral() as rank, Integral() as world_size) if 0 <= int(rank) < int(world_size):
            return int(rank), int(world_size)
    raise ValueError(
        f'shard is {shard!r}; give "auto", None or (rank, world_size) with 0 <= rank < world_size'
    )
