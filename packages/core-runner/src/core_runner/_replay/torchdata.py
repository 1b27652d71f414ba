"""Add the workers' RNG states to the state of torchdata's `StatefulDataLoader`."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils import data

from . import generators, introspection


@contextmanager
def save_worker_generators(loader: Any) -> Iterator[None]:
    """Make the workers that start in the block save their generators as their dataset's state.

    This applies to each stateful map-style leaf of `loader` whose dataset has no state of its own.
    Its `worker_init_fn` is restored when the block exits.
    """
    with ExitStack() as cleanup:
        for leaf in introspection.get_leaf_loaders(loader):
            if (
                introspection.is_map_style(leaf)
                and introspection.is_stateful(leaf)
                and leaf.num_workers
                and not introspection.is_stateful(leaf.dataset)
                and hasattr(leaf.dataset, "__dict__")
                and not isinstance(leaf.worker_init_fn, _StateInstaller)
            ):
                cleanup.callback(setattr, leaf, "worker_init_fn", leaf.worker_init_fn)
                leaf.worker_init_fn = _StateInstaller(leaf.worker_init_fn)
        yield


class _StateInstaller:
    """A `worker_init_fn` that adds the state methods to the worker's copy of the dataset."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None) -> None:
        self._worker_init_fn = worker_init_fn

    def __call__(self, worker_id: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
        worker: Any = data.get_worker_info()
        worker_generators = generators.get_global_generators()
        worker_generators |= generators.find_attribute_generators(dataset=worker.dataset)

        def state_dict() -> dict[str, bytes]:
            # Each tensor would need a file descriptor to reach the training process.
            torch.save(generators.capture_states(worker_generators), buffer := io.BytesIO())
            return {"generators": buffer.getvalue()}

        def load_state_dict(state: dict[str, bytes]) -> None:
            saved = torch.load(io.BytesIO(state["generators"]), weights_only=True)
            generators.restore_states(worker_generators, saved)

        vars(worker.dataset).update(state_dict=state_dict, load_state_dict=load_state_dict)
