"""Dummy batches for ranks whose loader is exhausted while others still run."""

from typing import Any

import torch

from core_runner._distributed.collectives import Communicator
from core_runner._utils.device import move_batch


class Lockstep:
    """Gives all ranks the same batch count in a pass whose forward may contain collectives."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._latest_batches: list[Any] = []

    def get_dummy_batches(self, batches: list[Any]) -> list[Any]:
        """Return one dummy batch if this rank is exhausted and another is not, else none.

        This is a collective. `batches` holds this rank's next batch, or is empty.
        """
        communicator, self._latest_batches = self._communicator, batches or self._latest_batches
        source_rank, any_rank_lacks_batch = communicator.all_reduce_max(
            [communicator.rank if batches else -1, not self._latest_batches]
        )
        if source_rank >= 0 and any_rank_lacks_batch:
            received = broadcast_first_batch(batches, int(source_rank), communicator)
            self._latest_batches = self._latest_batches or [received]
        return [] if batches or source_rank < 0 else self._latest_batches


def broadcast_first_batch(batches: list[Any], source_rank: int, communicator: Communicator) -> Any:
    """Return the first of `source_rank`'s `batches` on every rank."""
    batch = (
        move_batch(batches[0], torch.device("cpu")) if communicator.rank == source_rank else None
    )
    return communicator.broadcast(source_rank, batch)
