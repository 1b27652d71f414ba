"""The optimizers' step counts, which are read and advanced outside the kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class StepCounts:
    """The `step` tensors of one parameter group.

    On the CPU they are read and written through views of their memory, which is many times faster
    than a tensor operation for each. A fused or capturable optimizer keeps them on the device,
    where reading one would wait. So those are mirrored on the host, and read again only after other
    code has written to them.

    Args:
        tensors: Each parameter's `step`, by the parameter's index among the kernel's inputs.
    """

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        self._indices, self._tensors = list(tensors), list(tensors.values())
        self._is_on_host = all(tensor.is_cpu for tensor in self._tensors)
        self._counts: list[Any] = []  # A sequence of one number for each tensor.
        self._signature: list[int] = []
        self._updated_indices: Sequence[int] = ()
        self._updated_positions: list[int] = []

    def read(self) -> list[float]:
        if (signature := self._compute_signature()) != self._signature:
            self._signature = signature
            sources = self._tensors if self._is_on_host else torch.stack(self._tensors).cpu()
            self._counts = [source.numpy().reshape(1).data for source in sources]
        return [count[0] for count in self._counts]

    def increment(self, updated_indices: Sequence[int]) -> None:
        """Add 1 to the counts of the parameters that the kernel has updated, after `read`."""
        if updated_indices != self._updated_indices:
            self._updated_indices, updated = updated_indices, set(updated_indices)
            self._updated_positions = [i for i, x in enumerate(self._indices) if x in updated]
        for position in self._updated_positions:
            self._counts[position][0] += 1
        if self._updated_positions and not self._is_on_host:
            torch._foreach_add_([self._tensors[i] for i in self._updated_positions], 1)
            self._signature = self._compute_signature()

    def _compute_signature(self) -> list[int]:
        """Return values that change when `_counts` no longer reflects the tensors."""
        if self._is_on_host:
            return list(map(Tensor.data_ptr, self._tensors))
        return [tensor._version for tensor in self._tensors]
