"""Sums that stay on the device until they are read."""

import torch

from core_runner._utils.batches import ItemCount
from core_runner._utils.item_counter import read_counts

Totals = dict[str, tuple[float, float]]  # Each name's sum and number of items.


class WeightedSum:
    """A weighted sum whose terms stay on the device until `read`.

    The terms are then added sequentially in double precision, so the result does not depend on how
    often the sum was read or saved.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.total = self.count = 0.0
        # Terms are copied here: small tensors that outlive their step fragment the heap.
        self._buffer = torch.zeros(64, dtype=dtype, device=device)
        self._slots = self._buffer.unbind()
        self._full_buffers: list[torch.Tensor] = []
        self._weights: list[ItemCount] = []

    def add(self, value: torch.Tensor | float, weight: ItemCount) -> None:
        slot = self._slots[len(self._weights) % len(self._slots)]
        if isinstance(value, float):
            slot.fill_(value)
        else:
            slot.copy_(value.reshape(()) if value.ndim else value)
        self._weights.append(weight)
        if slot is self._slots[-1]:
            self._full_buffers.append(self._buffer.clone())

    def read(self) -> tuple[float, float]:
        """Return the weighted total and the sum of the weights. This waits for the device."""
        values = torch.cat([*self._full_buffers, self._buffer]).tolist()
        for weight, value in zip(read_counts(self._weights), values, strict=False):
            if weight:  # The mean of no items is NaN.
                self.total += value * weight
                self.count += weight
        self._full_buffers, self._weights = [], []
        return self.total, self.count


def compute_means(parts: list[Totals]) -> dict[str, float]:
    """Merge `parts`, and return the mean of each name that has any items."""
    merged: Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            old_total, old_count = merged.get(name, (0.0, 0))
            merged[name] = (old_total + total, old_count + count)
    return {name: total / count for name, (total, count) in merged.items() if count}
