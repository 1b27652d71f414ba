"""A low-latency all-gather of a few scalars over gloo.

Each step waits for two or three of these. gloo's `all_reduce` passes around a ring twice on another
thread, which makes a 5 ms step on two ranks a quarter longer. Bruck's algorithm needs
log2(world_size) rounds, each one message into a receive that was posted in advance.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from core_runner._distributed.launch import create_cpu_group

MAX_VALUE_COUNT = 16  # Receives are posted in advance, so all rows have this length.
_POSTED_EXCHANGE_COUNT = 4  # Covers the exchanges between two steps.
_TAG = 0x52554E  # Distinguishes these messages from the user's.


class Exchange:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        # gloo spins when a message arrives on a connection that is being written to, so there is
        # a group for messages to higher ranks and one for messages to lower ranks.
        self.groups: list[Any] = [create_cpu_group() for _ in range(2)]
        self._distances = [2**power for power in range((world_size - 1).bit_length())]
        self._posted: deque[tuple[Any, list[Any]]] = deque()

    def post_receives(self) -> None:
        """Post the receives of the next exchanges, preferably while no message is in flight."""
        while len(self._posted) < _POSTED_EXCHANGE_COUNT:
            rows, receives = np.zeros((self._world_size, MAX_VALUE_COUNT)), []
            for distance in self._distances:
                source = (self._rank + distance) % self._world_size
                part = torch.from_numpy(rows[distance : 2 * distance])
                receives.append(dist.irecv(part, source, self.groups[source < self._rank], _TAG))
            self._posted.append((rows, receives))

    def __call__(self, values: Sequence[float]) -> Any:
        """Return an array with one row of `values` per rank, starting with this rank's."""
        if not self._posted:
            self.post_receives()
        rows, receives = self._posted.popleft()
        rows[0, : len(values)] = values
        for distance, receive in zip(self._distances, receives, strict=True):
            target = (self._rank - distance) % self._world_size
            known_rows = torch.from_numpy(rows[: min(distance, self._world_size - distance)])
            send: Any = dist.isend(known_rows, target, self.groups[self._rank < target], _TAG)
            receive.wait()
            send.wait()
        return rows[:, : len(values)]
