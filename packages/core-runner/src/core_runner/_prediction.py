"""The building blocks of `predict_batch` and `predict_loader`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from core_runner._callbacks.averaging import WeightAverager
from core_runner._data.sharding import shard_loaders
from core_runner._data.transfer import (
    copy_to_pageable_memory,
    create_transfer,
    request_pinned_memory,
)
from core_runner._distributed.collectives import Communicator
from core_runner._distributed.launch import get_rank_and_world_size, select_cuda_device
from core_runner._distributed.lockstep import Lockstep
from core_runner._distributed.strategy_selection import has_fsdp_modules, keep_fsdp_sharded
from core_runner._loop.interfaces import RunnerProtocol
from core_runner._models.models import move_modules, unwrap_ddp, use_mode
from core_runner._models.state_dicts import list_modules
from core_runner._replay.introspection import get_leaf_loaders
from core_runner._step.precision import Precision
from core_runner._utils.checks import require_name
from core_runner._utils.containers import get_fields, is_container
from core_runner._utils.device import has_streams

_LOADER_NAME = "predict"  # It is not a training loader's name, so shards are not padded.


class CachedTransfer:
    """Moves batches with one transfer per device, which bounds pending batches across calls."""

    def __init__(self) -> None:
        self._transfers: dict[torch.device, Callable[[Any], Any]] = {}

    def __call__(self, batch: Any, device: torch.device) -> Any:
        if device not in self._transfers:
            self._transfers[device] = create_transfer(device)
        return self._transfers[device](batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedTransfer, ()  # Streams and events cannot be pickled or copied.


@contextmanager
def prepare_prediction(runner: RunnerProtocol, averaging: WeightAverager) -> Iterator[Precision]:
    """Put the runner's model on the device, in eval mode and with any averaged weights."""
    given_model = runner.model
    if given_model is None:
        raise ValueError("there is no model; pass one to the runner")
    runner.model = unwrap_ddp(given_model)
    roots = list_modules(runner.model)
    try:
        move_modules(roots, runner.device)
        with (
            use_mode(roots, training=False),
            keep_fsdp_sharded(roots),
            averaging.use_averaged_weights(),
        ):
            yield Precision(runner.precision, runner.device, cache_casts=True)
    finally:
        runner.model = given_model


@contextmanager
def shard_for_prediction(
    loader: Iterable[Any], device: torch.device, *, divide: bool | None
) -> Iterator[Iterable[Any]]:
    """Yield the loader that this rank iterates. `divide` is the argument of `predict_loader`."""
    with ExitStack() as stack:
        if divide is None:
            _require_sharded(loader)
        elif divide:
            with select_cuda_device(device):
                communicator = Communicator(device)
            sharding = shard_loaders({_LOADER_NAME: loader}, (), communicator, 0, lambda _: None)
            try:
                loader = stack.enter_context(sharding)[_LOADER_NAME]
            except ValueError as error:  # Its hint names an argument of `train`.
                message = str(error).replace(f"divided=[{_LOADER_NAME!r}]", "divide=False")
                raise ValueError(message) from None
        request_pinned_memory(loader, device)
        yield loader


def _require_sharded(loader: Iterable[Any]) -> None:
    """Refuse a loader that may give several ranks the same rows. This is not a collective."""
    rank, world_size = get_rank_and_world_size()
    for leaf in get_leaf_loaders(loader) if world_size > 1 else ():
        if getattr(leaf, "shard", None) not in ((rank, world_size), [rank, world_size]):
            raise ValueError(
                f"predict_loader got a {type(leaf).__name__} without shard=({rank}, {world_size}), "
                "so several ranks could predict the same rows; pass divide=True on every rank to "
                "predict each row once, or divide=False to iterate the loader as it is"
            )


def iterate_in_lockstep(
    loader: Iterable[Any], model: Any, device: torch.device
) -> Iterator[tuple[Any, bool]]:
    """Yield each batch, and whether it is a dummy batch for a sharded model's collectives."""
    lockstep = Lockstep(Communicator(device)) if has_fsdp_modules(list_modules(model)) else None
    for batch in loader:
        if lockstep:
            lockstep.get_dummy_batches([batch])  # Other ranks may need this batch as a dummy.
        yield batch, False
    while lockstep and (dummy_batches := lockstep.get_dummy_batches([])):
        yield dummy_batches[0], True


def add_kept_entries(
    output: Any, batch: Any, keep: Sequence[str], device: torch.device
) -> dict[str, Any]:
    """Return a dict of the entries of `batch` that `keep` names, followed by the outputs."""
    entries = get_fields(batch) if is_container(batch) else {}
    outputs = output if isinstance(output, Mapping) else {"output": output}
    for name in keep:
        if name not in entries:
            require_name("keep", name, [str(key) for key in entries])
        if name in outputs:
            raise ValueError(f"keep names {name!r}, which is also an output; rename one of the two")
    kept = {name: entries[name] for name in keep}
    return {**(copy_to_pageable_memory(kept) if has_streams(device) else kept), **outputs}
