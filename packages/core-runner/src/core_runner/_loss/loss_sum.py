"""The sum of the entries that a list in `loss_key` names, each with its own weight."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from core_runner._utils.checks import require_name


class LossSum:
    """Adds the named losses of one batch.

    The scales are applied inside the step, so that a compiled step keeps a single backward pass.
    """

    def __init__(self, names: Sequence[str]) -> None:
        are_strings = isinstance(names, list | tuple) and all(type(x) is str for x in names)
        if not are_strings or not names or len(set(names)) < len(names):
            raise ValueError(
                f"loss_key must be a string or a non-empty list of distinct strings, not {names!r}"
            )
        self.names = tuple(names)
        self._scales: Tensor | None = None
        self._is_empty = [False] * len(names)

    def set_scales(self, scales: list[float], device: torch.device) -> None:
        """Multiply the next batch's losses by `scales`. A scale of 0 also discards a NaN."""
        self._is_empty = [scale == 0 for scale in scales]
        self._scales = None
        if any(scale != 1 for scale in scales):
            self._scales = torch.tensor(scales, device="cpu").to(device, non_blocking=True)

    def __call__(self, losses: Mapping[str, Any], batch_metrics: dict[str, Any]) -> Tensor:
        """Return the sum, and record each entry in `batch_metrics`."""
        terms = [_get_loss(losses, name) for name in self.names]
        batch_metrics.update({name: losses[name].detach() for name in self.names})
        if self._scales is not None:
            if not torch.compiler.is_compiling() and any(self._is_empty):
                self._block_empty_gradients(terms)
            pairs = zip(terms, self._scales.unbind(), strict=True)
            terms = [torch.where(scale > 0, term * scale, 0) for term, scale in pairs]
        return sum(terms[1:], terms[0])

    def _block_empty_gradients(self, terms: list[Tensor]) -> None:
        """Zero the gradients in the nodes that only empty means use, where 0 / 0 would give NaN."""
        pairs = list(zip(terms, self._is_empty, strict=True))
        shared_nodes = _collect_nodes(term for term, is_empty in pairs if not is_empty)
        for node in _collect_nodes(term for term, is_empty in pairs if is_empty) - shared_nodes:
            if node.next_functions:  # A parameter's node outlives the batch.
                node.register_hook(_zero_gradients)


def _get_loss(losses: Mapping[str, Any], name: str) -> Tensor:
    if name not in losses:
        require_name("loss_key", name, losses)
    loss = losses[name]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(f"loss_key entry {name!r} must be a tensor of one value, but has {actual}")
    return loss


def _collect_nodes(tensors: Iterable[Tensor]) -> set[Any]:
    pending, nodes = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return nodes


def _zero_gradients(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)
