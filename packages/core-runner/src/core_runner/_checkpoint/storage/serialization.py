"""Converts state to types that `torch.load(weights_only=True)` accepts."""

import copy
import io
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

SHARDED = "__sharded__"
_NUMPY = "__numpy__"
_PRIMITIVE_TYPES = {type(None), bool, int, float, str}


def encode(value: Any, path: str, convert: Callable[[torch.Tensor, str], Any] | None = None) -> Any:
    """Return a copy of `value` in which each tensor is replaced by `convert(tensor, path)`.

    NumPy values, which occur in generator states and learning rates, become tagged tensors.

    Raises:
        TypeError: If a value cannot be loaded. The message gives its `path`.
    """
    value_type = type(value)
    if value_type in _PRIMITIVE_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        return value if convert is None else convert(value, path)
    if value_type in (dict, OrderedDict):
        encoded = copy.copy(value)  # This keeps a state dict's `_metadata`.
        for key, item in value.items():
            if type(key) not in _PRIMITIVE_TYPES and not isinstance(key, torch.Tensor):
                _require_loadable(key, f"a key of {path}")
            if type(item) not in _PRIMITIVE_TYPES:
                encoded[key] = encode(item, f"{path}[{key!r}]", convert)
        return encoded
    if value_type in (list, tuple):
        return value_type(
            item if type(item) in _PRIMITIVE_TYPES else encode(item, f"{path}[{index}]", convert)
            for index, item in enumerate(value)
        )
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind not in "OV":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), dtype=np.uint8).copy())
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {_NUMPY: (value.dtype.str, shape, data)}
    _require_loadable(value, path)
    return copy.deepcopy(value)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's memory as a one-dimensional uint8 tensor."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided([len(flat)], [1]).view(torch.uint8)  # One element may have any stride.


def _require_loadable(value: Any, path: str) -> None:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception as error:
        raise TypeError(
            f"{path} holds a {type(value).__name__}, which is not serializable; make state_dict "
            "return only numbers, strings, tensors and arrays in dicts, lists and tuples"
        ) from error


def decode(value: Any, restore_sharded: Callable[..., Any]) -> Any:
    """Undo `encode`. `restore_sharded` is called with each sharded tensor's description."""
    value_type = type(value)
    if value_type in (list, tuple):
        return value_type(decode(item, restore_sharded) for item in value)
    if value_type in (dict, OrderedDict):
        if _NUMPY in value:
            dtype, shape, data = value[_NUMPY]
            array = np.frombuffer(data.numpy().tobytes(), dtype=dtype)
            return array[0] if shape is None else array.reshape(shape).copy()
        if SHARDED in value:
            return restore_sharded(*value[SHARDED])
        value = copy.copy(value)
        for key, item in value.items():
            value[key] = decode(item, restore_sharded)
    return value


def is_dense_tensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is strided and unquantized, and not an instance of a subclass."""
    return (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    )
