"""The one thing that the state of torchdata's `StatefulDataLoader` leaves out: workers' draws."""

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

    This applies to each such loader within `loader`, whose `worker_init_fn` is restored afterwards.
    """
    with ExitStack() as undo:
        for leaf in introspection.get_leaf_loaders(loader):
            if (
                introspection.is_map_style(leaf)
                and introspection.is_stateful(leaf)
                and leaf.num_workers
                and not introspection.is_stateful(leaf.dataset)
                and hasattr(leaf.dataset, "__dict__")
                and not isinstance(leaf.worker_init_fn, _GiveDatasetState)
            ):
                undo.callback(setattr, leaf, "worker_init_fn", leaf.worker_init_fn)
                leaf.worker_init_fn = _GiveDatasetState(leaf.worker_init_fn)
        yield


class _GiveDatasetState:
    def __init__(self, worker_init_fn: Callable[[int], None] | None) -> None:
        self._worker_init_fn = worker_init_fn

    def __call__(self, worker: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        info: Any = data.get_worker_info()
        drawn_from = generators.get_global_generators() | generators.held_by(dataset=info.dataset)

        def state_dict() -> dict[str, bytes]:
            # Tensors would each take a file descriptor on their way to the training process.
            torch.save(generators.capture_states(drawn_from), file := io.BytesIO())
            return {"generators": file.getvalue()}

        def load_state_dict(state: dict[str, bytes]) -> None:
            saved = torch.load(io.BytesIO(state["generators"]), weights_only=True)
            generators.restore_states(drawn_from, saved)

        vars(info.dataset).update(state_dict=state_dict, load_state_dict=load_state_dict)
