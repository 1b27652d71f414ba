"""Implements `save_frozen=False`: checkpoints store digests in place of frozen weights."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from core_runner._checkpoint.storage.serialization import as_bytes, is_dense_tensor
from core_runner._checkpoint.storage.trees import (
    Key,
    copy_weight_containers,
    get_nested,
    iterate_tensors,
)
from core_runner._distributed.collectives import Communicator
from core_runner._models.dtensors import gather_full_tensor, get_local_tensor
from core_runner._models.models import Models
from core_runner._models.state_dicts import get_state_dict
from core_runner._utils.errors import CheckpointError


def get_live_weights(models: Models) -> dict[str, Any]:
    """Return the state dicts of `models` as a checkpoint nests them, with parameters attached."""
    return {
        "model": get_state_dict(models.model, keep_vars=True),
        "criterion": get_state_dict(models.criterion, keep_vars=True),
    }


class FrozenWeights:
    """Tracks the parameters in `live_weights` that are frozen at construction.

    A parameter that changes later, by unfreezing or by a callback, is saved again. With sharded
    weights, the constructor and `find_unchanged` are collectives.

    Attributes:
        originals: CPU copies of the initial values that earlier checkpoints need to be loaded.
    """

    def __init__(self, live_weights: Any, communicator: Communicator) -> None:
        self._communicator = communicator
        self._weights = {key: x for key, x in iterate_tensors(live_weights) if _can_omit(x)}
        self._digests = {key: _compute_digest(x) for key, x in self._weights.items()}
        self._checksums = {key: _compute_checksum(x) for key, x in self._weights.items()}
        self.originals: dict[Key, torch.Tensor] = {}
        self._hooks = ExitStack()

    def back_up_when_unfrozen(self, optimizers: Iterable[Optimizer]) -> None:
        """Until `close`, copy each unfrozen weight to `originals` before its first update."""

        def back_up_unfrozen(*_: object) -> None:
            self._back_up(key for key, weight in self._weights.items() if weight.requires_grad)

        for optimizer in optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(back_up_unfrozen))

    def back_up_before_loading(self, checkpoint: dict[str, Any]) -> None:
        """Copy the weights that loading `checkpoint` will overwrite to `originals`."""
        self._back_up(self._weights.keys() - checkpoint["frozen"].keys())

    def _back_up(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key not in self.originals:
                self.originals[key] = self._weights[key].detach().to("cpu", copy=True)

    def close(self) -> None:
        self._hooks.close()
        self.originals = {}

    def find_unchanged(self, checkpoint: dict[str, Any]) -> dict[Key, str]:
        """Return the digest of each frozen weight that still has its initial value.

        This reads the tensors in `checkpoint`, since a callback may have replaced a parameter.
        """
        trained = dict(iterate_tensors({x: checkpoint.get(x) for x in ("model", "criterion")}))
        scored = dict(iterate_tensors({"model": checkpoint.get("scored")}))
        is_changed = self._communicator.all_reduce_max(
            [
                key not in trained
                or any(_compute_checksum(x[key]) != initial for x in (trained, scored) if key in x)
                for key, initial in self._checksums.items()
            ]
        )
        return {
            key: digest
            for (key, digest), changed in zip(self._digests.items(), is_changed, strict=True)
            if not changed
        }


def remove_frozen_weights(checkpoint: dict[str, Any], digests: dict[Key, str]) -> dict[str, Any]:
    """Return a copy of `checkpoint` that has `digests` in place of their weights."""
    checkpoint = copy_weight_containers(checkpoint)
    for entry, *path, last_key in digests:
        for name in checkpoint.keys() & ({entry, "scored"} if entry == "model" else {entry}):
            del get_nested(checkpoint[name], path)[last_key]
    return checkpoint | {"frozen": digests}


def insert_frozen_weights(
    checkpoint: dict[str, Any],
    live_weights: Any,
    originals: Mapping[Key, torch.Tensor],
    location: object,
    hint: str,
) -> dict[str, Any]:
    """Undo `remove_frozen_weights`, with tensors from `originals` or else from `live_weights`.

    Raises:
        CheckpointError: If a tensor is missing or has another digest. It ends with `hint`.
    """
    checkpoint, live = copy_weight_containers(checkpoint), dict(iterate_tensors(live_weights))
    for key, digest in checkpoint["frozen"].items():
        container = get_nested(checkpoint, key[:-1])
        if key[-1] in container:  # In scored weights that were added to the file later.
            continue
        weight = originals.get(key, live[key]) if key in live else None
        if weight is None or _compute_digest(weight.to(live[key].device)) != digest:
            raise CheckpointError(
                f"{location} was saved without the frozen weight {'.'.join(map(str, key))}, which "
                f"{'has other values now' if key in live else 'no longer exists'}; {hint}"
            )
        container[key[-1]] = weight.detach()
    return checkpoint


def _can_omit(weight: torch.Tensor) -> bool:
    if not isinstance(weight, nn.Parameter) or weight.requires_grad or nn.parameter.is_lazy(weight):
        return False
    return is_dense_tensor(get_local_tensor(weight))  # Otherwise its bytes cannot be compared.


def _compute_digest(weight: torch.Tensor) -> str:
    """Return a digest that does not depend on the device or the sharding."""
    values = gather_full_tensor(weight.detach()).cpu()
    digest = hashlib.sha256(f"{values.dtype} {tuple(values.shape)}".encode())
    digest.update(as_bytes(values).numpy().data)
    return digest.hexdigest()


def _compute_checksum(tensor: torch.Tensor) -> int:
    """Sum the local bytes on the device. A digest in every save would copy them to the CPU."""
    data = as_bytes(get_local_tensor(tensor))
    if len(data) % 8 or data.storage_offset() % 8 or not len(data):
        data = torch.cat([data, data.new_zeros(8 - len(data) % 8)])
    return int(data.view(torch.int64).sum())
