"""Seeds, saves and restores the global generators of Python, NumPy, torch and the device."""

from contextlib import AbstractContextManager

import torch

from core_runner._replay import generators
from core_runner._replay.generators import derive_seed

__all__ = [
    "State",
    "derive_seed",
    "get_state",
    "preserve_state",
    "seed_all",
    "seed_run",
    "set_state",
]

State = generators.States


def seed_run(value: int, rank: int, device: torch.device) -> None:
    """Seed a run. Rank 0 uses `value` itself, so that one process matches a hand-written loop."""
    seed_all(derive_seed(value, rank) if rank else value, device)


def seed_all(value: int, device: torch.device) -> None:
    for generator in generators.get_global_generators(device).values():
        generator.seed(value)


def get_state(device: torch.device) -> State:
    return generators.capture_states(generators.get_global_generators(device))


def set_state(state: State, device: torch.device) -> None:
    generators.restore_states(generators.get_global_generators(device), state)


def preserve_state(device: torch.device) -> AbstractContextManager[None]:
    return generators.preserve_states(generators.get_global_generators(device))
