"""Adding item counts that may be tensors on a device."""

import torch

from core_runner._utils.batches import ItemCount


class ItemCounter:
    """A sum of item counts that waits for the device only in `read`.

    Counts are added in their order, so the result does not depend on how often it was read.
    """

    def __init__(self, total: float = 0) -> None:
        self._total = total
        self._pending: list[ItemCount] = []

    def add(self, item_count: ItemCount) -> None:
        if self._pending or isinstance(item_count, torch.Tensor):
            self._pending.append(item_count)
        else:
            self._total += item_count

    def read(self) -> float:
        if self._pending:
            for item_count in read_counts(self._pending):
                self._total += item_count
            self._pending = []
        return self._total


def read_counts(counts: list[ItemCount]) -> list[float]:
    """Convert `counts` to numbers, with one device synchronization at most."""
    tensors = [count for count in counts if isinstance(count, torch.Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(values) if isinstance(count, torch.Tensor) else count for count in counts]
