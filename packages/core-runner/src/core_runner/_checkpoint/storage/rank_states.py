"""Stores the per-rank states of a checkpoint.

Rank 0's state is stored as it is. Every other rank's is stored as serialized bytes, without the
values that equal rank 0's. Rank 0 therefore does no work per value and rank, and a resuming rank
deserializes only its own state.
"""

import copy
import io
from collections.abc import Callable, Sequence
from typing import Any

import torch

from core_runner._checkpoint.storage.serialization import as_bytes
from core_runner._distributed.collectives import Communicator

_SAME_AS_RANK_ZERO = "__as on rank 0__"


def gather_rank_states(state: dict[str, Any], communicator: Communicator) -> list[Any]:
    """Return the stored form of every rank's `state` on rank 0. This is a collective."""
    base = communicator.broadcast_from_rank_zero(state)
    deltas = communicator.gather_on_rank_zero(
        b"" if communicator.is_rank_zero else serialize_delta(state, base)
    )
    return [state, *(torch.frombuffer(bytearray(x), dtype=torch.uint8) for x in deltas[1:])]


def serialize_delta(state: dict[str, Any], base: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    torch.save(_compute_delta(state, base), file)
    return file.getvalue()


class RankStates(Sequence[Any]):
    """The result of `gather_rank_states`, with each state decoded on first access."""

    def __init__(self, stored: list[Any], decode: Callable[[Any], Any]) -> None:
        self._stored, self._decode = stored, decode
        self._decoded: dict[int, Any] = {}

    def map(self, function: Callable[[Any], Any]) -> "RankStates":
        return RankStates(self._stored, lambda state: function(self._decode(state)))

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, rank: Any) -> Any:
        if rank not in self._decoded:
            state = self._stored[rank]
            if isinstance(state, torch.Tensor):
                delta = torch.load(io.BytesIO(state.numpy().data), weights_only=True)
                state = _apply_delta(delta, self._stored[0])
            self._decoded[rank] = self._decode(state)
        return self._decoded[rank]


def _compute_delta(value: Any, base: Any) -> Any:
    """Return `value` with a marker in place of each subtree that is identical in `base`."""
    if type(value) is not type(base):
        return value
    if isinstance(value, dict):
        delta = copy.copy(value)
        delta.update({key: _compute_delta(value[key], base[key]) for key in value.keys() & base})
        is_same = list(value) == list(base) and all(x is _SAME_AS_RANK_ZERO for x in delta.values())
        return _SAME_AS_RANK_ZERO if is_same else delta
    if type(value) in (list, tuple) and len(value) == len(base):
        items = type(value)(map(_compute_delta, value, base))
        return _SAME_AS_RANK_ZERO if all(x is _SAME_AS_RANK_ZERO for x in items) else items
    return _SAME_AS_RANK_ZERO if _is_bitwise_equal(value, base) else value


def _is_bitwise_equal(value: Any, base: Any) -> bool:
    """Compare bits, since `==` does not distinguish 0.0 from -0.0."""
    if type(value) is torch.Tensor and value.layout == base.layout == torch.strided:
        if (value.shape, value.dtype) != (base.shape, base.dtype) or value.is_quantized:
            return False
        return torch.equal(as_bytes(value), as_bytes(base))
    if type(value) is float:
        return value.hex() == float.hex(base)
    return type(value) in (type(None), bool, int, str, bytes) and bool(value == base)


def _apply_delta(delta: Any, base: Any) -> Any:
    if isinstance(delta, str) and delta == _SAME_AS_RANK_ZERO:
        return base
    if type(delta) is not type(base):
        return delta
    if isinstance(delta, dict):
        delta.update({key: _apply_delta(delta[key], base[key]) for key in delta.keys() & base})
    elif type(delta) in (list, tuple) and len(delta) == len(base):
        return type(delta)(map(_apply_delta, delta, base))
    return delta
