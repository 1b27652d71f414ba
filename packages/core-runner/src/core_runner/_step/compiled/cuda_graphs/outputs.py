"""Copy a CUDA graph's outputs, which each replay overwrites."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core_runner._step.compiled.torch_internals.capture_support import alias_storage

_StorageKey = tuple[int, torch.dtype]


class _View(NamedTuple):
    """An output's layout in a storage of the graph, or in the input that it is a view of.

    Attributes:
        offset: In elements, from the start of that storage or input.
    """

    base: _StorageKey | int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class GraphOutputs:
    """Copies of the outputs, with the strides and the aliasing that an uncaptured launch gives.

    Both matter: strides decide how a later sum rounds, and a callback may write through a view.
    The outputs' memory is not held, so later captures may reuse it.

    Args:
        outputs: What the kernel returned during the capture.
        arguments: The device tensors that it was called with, by their index among its inputs.
    """

    def __init__(self, outputs: Sequence[Any], arguments: Mapping[int, Tensor]) -> None:
        input_indices = {_get_storage_key(x): index for index, x in arguments.items() if x.numel()}
        self._constants = [None if isinstance(x, Tensor) else x for x in outputs]
        self._storages: dict[_StorageKey, Tensor] = {}
        self._views: dict[int, _View] = {}
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            key, offset = _get_storage_key(output), int(output.storage_offset())
            if key in input_indices:
                offset -= int(arguments[input_indices[key]].storage_offset())
            else:
                self._storages[key] = alias_storage(output)
            self._views[index] = _View(
                input_indices.get(key, key), output.shape, output.stride(), offset
            )

    def read(self, inputs: Sequence[Any], unused_indices: Collection[int]) -> list[Any]:
        """Copy the outputs of the latest replay on `inputs`, with None at `unused_indices`."""
        outputs, copies = list(self._constants), dict[_StorageKey, Tensor]()
        for index, (base, shape, stride, offset) in self._views.items():
            if index in unused_indices:
                continue
            if isinstance(base, int):
                tensor = inputs[base].detach()
            elif (tensor := copies.get(base)) is None:
                tensor = copies[base] = torch.empty_like(self._storages[base])
            outputs[index] = tensor.as_strided(shape, stride, tensor.storage_offset() + offset)
        copy_tensors([*copies.values()], [self._storages[key] for key in copies])
        return outputs


def _get_storage_key(tensor: Tensor) -> _StorageKey:
    return tensor.untyped_storage().data_ptr(), tensor.dtype


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources, non_blocking=True)
