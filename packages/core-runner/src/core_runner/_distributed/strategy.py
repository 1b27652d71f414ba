"""The interface of a distributed strategy, implemented for a single process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from core_runner._distributed.collectives import Communicator
from core_runner._models.models import Models
from core_runner._models.parameters import clip_gradients
from core_runner._utils.batches import ItemCount, Microbatch

_NULL_CONTEXT = nullcontext()


class SingleProcessStrategy:
    """The base strategy. In its subclasses, all ranks must call each method at the same point."""

    def __init__(self, models: Models, communicator: Communicator) -> None:
        self.models, self.communicator = models, communicator

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def wrappers(self) -> Sequence[DistributedDataParallel]:
        """The DDP wrappers that reduce the next step's gradients."""
        return ()

    @property
    def has_unique_weights(self) -> bool:
        """Whether this rank holds weights that no lower rank holds."""
        return self.communicator.is_rank_zero

    def get_local_buffers(self) -> list[torch.Tensor]:
        """Return the buffers that this rank trains with, if they may differ from rank 0's."""
        return []

    def broadcast_model(self, *, buffers_only: bool) -> None:
        """Overwrite the replicated parameters and buffers with rank 0's."""

    def broadcast_tensors(self, tensors: list[torch.Tensor]) -> None:
        """Overwrite each unsharded tensor with rank 0's."""

    def enter_training(
        self, optimizers: list[torch.optim.Optimizer]
    ) -> AbstractContextManager[None]:
        """Return the context of a whole run that trains with `optimizers`."""
        return _NULL_CONTEXT

    def enter_training_pass(self) -> AbstractContextManager[None]:
        return _NULL_CONTEXT

    def enter_evaluation_pass(self) -> AbstractContextManager[None]:
        return _NULL_CONTEXT

    def enter_microbatch(self, microbatch: Microbatch) -> AbstractContextManager[None]:
        """Return the context of the forward and backward of a training microbatch."""
        return _NULL_CONTEXT

    def get_training_modules(self) -> tuple[Any, Any]:
        """Return the model and the criterion, wrapped as the next training step needs them."""
        return self.models.model, self.models.criterion

    def plan_step(
        self, microbatches: list[Microbatch], loader_name: str, position: int
    ) -> ItemCount:
        """Set each microbatch's weight, and return the step's item count over all ranks.

        A subclass appends dummy batches to `microbatches` where other ranks need this one in their
        collectives. The list then stays empty only if the loaders of all ranks are exhausted.
        """
        if len(microbatches) == 1:
            total = microbatches[0].item_count
            microbatches[0].weight = 1 if isinstance(total, torch.Tensor) or total else 0
        else:
            total = sum(each.item_count for each in microbatches)
            set_loss_weights(microbatches, total)
        return total

    def pad_evaluation(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        """Return `microbatches`, or a dummy batch if only other ranks still have a batch."""
        return microbatches

    def sum_over_ranks(self, item_count: ItemCount) -> ItemCount:
        """Return the total of `item_count` over all ranks, without waiting for the device."""
        return item_count

    def on_forward_end(self, batch: Any, loss: torch.Tensor | None) -> None:
        """Receive a training batch as it ran, on the device, and the loss that it returned."""

    def clip_gradients(self, parameters: list[torch.Tensor], max_norm: float) -> torch.Tensor:
        return clip_gradients(parameters, max_norm)


def set_loss_weights(microbatches: list[Microbatch], items_per_rank: ItemCount) -> None:
    """Weight each microbatch by its fraction of `items_per_rank`, and mark the last one."""
    divisor = items_per_rank + (items_per_rank == 0)  # Without any items, every weight is 0.
    for microbatch in microbatches:
        microbatch.weight = microbatch.item_count / divisor
        microbatch.is_last = microbatch is microbatches[-1]
