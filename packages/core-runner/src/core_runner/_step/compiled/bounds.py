"""Raise an error for an id, a label or an index that is out of range, as eager code does.

A generated kernel wraps a negative label around, and aborts the process if several threads meet an
invalid id. Each invalid value is therefore replaced, and one check before backward raises the
error.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from core_runner._step.compiled.torch_internals.errors import CompileError
from core_runner._step.compiled.torch_internals.inductor import get_current_tracer

_CHECK_OPERATOR = "core_runner::require_in_bounds"


class OutOfBoundsError(IndexError):
    """A kernel found an invalid id, label or index, before it updated any parameter."""


def _require_in_bounds(in_bounds: Tensor) -> Tensor:
    if not in_bounds.item():
        raise OutOfBoundsError("an id, a label or an index is out of range")
    return in_bounds.clone()


torch.library.define(_CHECK_OPERATOR, "(Tensor in_bounds) -> Tensor")
torch.library.impl(_CHECK_OPERATOR, "cpu", _require_in_bounds)
torch.library.register_fake(_CHECK_OPERATOR, torch.empty_like)


class BoundsChecker:
    """Adds the checks to a forward pass while it is traced, between `begin` and `finish`."""

    def __init__(self) -> None:
        self._check_results: list[Tensor] = []
        self._is_active = False
        self._tracer: Any = None

    def create_decompositions(self) -> dict[Any, Callable[..., Any]]:
        """Return a checked replacement for each ATen operation that takes indices."""
        table: dict[Any, Callable[..., Any]] = {}
        for name, guard in _GUARDS.items():
            packet = getattr(torch.ops.aten, name)
            for operation in (getattr(packet, overload) for overload in packet.overloads()):
                table[operation] = partial(self._call_guarded, operation, guard)
        return table

    def _call_guarded(
        self, operation: Any, guard: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_active:
            return NotImplemented
        self._is_active = False
        try:
            return operation(*guard(self, *args), **kwargs)
        finally:
            self._is_active = True

    def begin(self) -> None:
        self._is_active, self._tracer = True, get_current_tracer()

    def clamp_indices(
        self, indices: Tensor, start: Any, stop: Any, ignore_index: int | None = None
    ) -> Tensor:
        """Check that `indices` are in `[start, stop)`, and replace those that are not."""
        valid = (indices >= start) & (indices < stop)
        if ignore_index is not None:
            valid = valid | (indices == ignore_index)
        # Reading a result would stall any other device. Its device assertion rejects `stop`.
        return self.replace_invalid(indices, valid, 0 if indices.is_cpu else stop)

    def replace_invalid(self, values: Tensor, valid: Tensor, other: Any) -> Tensor:
        """Replace `values` by `other` where `valid` is false, and record the check."""
        if values.is_cpu:
            if get_current_tracer() is not self._tracer:
                raise CompileError(
                    "indices cannot be checked inside torch.cond or similar operators"
                )
            self._check_results.append(valid.all())
        return values.where(valid, other)

    def finish(self) -> list[Tensor]:
        """End the forward pass. Return a factor of 1 that depends on all checks, if any."""
        self._is_active = False
        if not self._check_results:
            return []
        in_bounds = reduce(torch.logical_and, self._check_results)
        return [torch.ops.core_runner.require_in_bounds(in_bounds)]


def _guard_embedding(bounds: BoundsChecker, table: Tensor, ids: Tensor, *rest: Any) -> Any:
    return table, bounds.clamp_indices(ids, 0, table.shape[0]), *rest


def _guard_nll_loss(bounds: BoundsChecker, scores: Tensor, labels: Tensor, *rest: Any) -> Any:
    classes = scores.shape[min(1, scores.ndim - 1)]
    return scores, bounds.clamp_indices(labels.long(), 0, classes, ignore_index=rest[2]), *rest


def _guard_margin_loss(bounds: BoundsChecker, scores: Tensor, labels: Tensor, *rest: Any) -> Any:
    return scores, bounds.clamp_indices(labels, 0, scores.shape[-1]), *rest


def _guard_probabilities(bounds: BoundsChecker, *args: Any) -> Any:
    pair = (bounds.replace_invalid(x, (x >= 0) & (x <= 1), torch.nan) for x in args[:2])
    return *pair, *args[2:]


def _guard_axis_indices(
    bounds: BoundsChecker, source: Tensor, axis: int, indices: Tensor, *rest: Any
) -> Any:
    size = source.shape[axis] if source.ndim else 1
    return source, axis, bounds.clamp_indices(indices, 0, size), *rest


def _guard_subscripts(
    bounds: BoundsChecker, source: Tensor, subscripts: list[Any], *rest: Any
) -> Any:
    guarded, axis = [], 0
    for each in subscripts:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        size = source.shape[axis]
        guarded.append(each if each is None or is_mask else bounds.clamp_indices(each, -size, size))
        axis += each.ndim if is_mask else 1
    return source, guarded, *rest


_SCATTER_OPERATIONS = (
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_copy",
    "index_reduce",
)
_GUARDS: dict[str, Callable[..., Any]] = {
    "embedding": _guard_embedding,
    "nll_loss_forward": _guard_nll_loss,
    "nll_loss2d_forward": _guard_nll_loss,
    "multi_margin_loss": _guard_margin_loss,
    "binary_cross_entropy": _guard_probabilities,
    "gather": _guard_axis_indices,
    "index_select": _guard_axis_indices,
    **{
        name + in_place: _guard_axis_indices
        for name in _SCATTER_OPERATIONS
        for in_place in ("", "_")
    },
    "index": _guard_subscripts,
    "index_put": _guard_subscripts,
    "index_put_": _guard_subscripts,
}
