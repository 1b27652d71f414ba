"""The seeds and epochs that determine the children's orders."""

from functools import partial

import torch

from loaders_combined._replay import generators

# Every library accepts a seed of four bytes.
derive_seed = partial(generators.derive_seed, size=4)


def draw_seed() -> int:
    """Draw a seed from torch's global generator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def derive_cycle_epoch(previous_epoch: int, cycle_index: int) -> int:
    """Return the epoch of a child's next cycle, by one step of a Lehmer generator.

    The result is unlikely to equal the epoch of a pass, and is a valid seed in every library.
    """
    return (previous_epoch * 48271 + cycle_index * 2654435761) % (2**31 - 1)
