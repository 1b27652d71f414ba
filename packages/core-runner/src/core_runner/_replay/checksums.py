"""Checksums of batches and states."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

# Checksums are stored and seeds derive from them, so these limits must not change.
_VALUES_PER_ARRAY = 1 << 14
_FAST_VALUES_PER_ARRAY, _FAST_ENTRY_COUNT = 1 << 8, 16


def compute_checksum(value: Any) -> int:
    """Checksum the dense CPU tensors, arrays and scalars in `value`. Large arrays are sampled."""
    return _compute_crc(_iterate_leaf_bytes(value, _VALUES_PER_ARRAY))


def compute_complete_checksum(value: Any) -> int | None:
    """Return `compute_checksum(value)`, or `None` if `value` has a leaf that it would ignore."""
    leaves = list(_iterate_leaf_bytes(value, _VALUES_PER_ARRAY))
    return None if None in leaves else _compute_crc(leaves)


def compute_fast_checksum(value: Any, initial: int = 0) -> int:
    """Checksum a small sample of `value`, cheaply enough to do so for every batch."""
    if type(value) is torch.Tensor and _is_readable(value):
        return zlib.crc32(_sample_tensor_bytes(value, _FAST_VALUES_PER_ARRAY), initial)
    if isinstance(value, (list, tuple, dict)):
        for entry in islice(
            value.values() if isinstance(value, dict) else value, _FAST_ENTRY_COUNT
        ):
            initial = compute_fast_checksum(entry, initial)
        return initial
    leaves = islice(_iterate_leaf_bytes(value, _FAST_VALUES_PER_ARRAY), _FAST_ENTRY_COUNT)
    return _compute_crc(leaves, initial)


def _compute_crc(leaves: Iterable[bytes | None], initial: int = 0) -> int:
    return zlib.crc32(b"".join(filter(None, leaves)), initial)


def _iterate_leaf_bytes(value: Any, sample_size: int) -> Iterator[bytes | None]:
    """Yield the bytes of each leaf, or `None` for a leaf of an unsupported type or device."""
    if isinstance(value, torch.Tensor):
        yield _sample_tensor_bytes(value, sample_size) if _is_readable(value) else None
    elif isinstance(value, np.ndarray | np.generic):
        sample = value.ravel()[:: _get_step(value.size, sample_size)]
        if sample.dtype.hasobject:
            yield from _iterate_leaf_bytes(sample.tolist(), sample_size)
        else:
            yield sample.tobytes()
    elif isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    elif isinstance(value, list | tuple | Mapping):
        for entry in value if isinstance(value, list | tuple) else value.values():
            yield from _iterate_leaf_bytes(entry, sample_size)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _iterate_leaf_bytes(getattr(value, field.name), sample_size)
    else:
        yield None


def _is_readable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _sample_tensor_bytes(tensor: torch.Tensor, sample_size: int) -> bytes:
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):  # Such as bfloat16, or a tensor that requires gradients.
        sample = tensor.detach().flatten()[:: _get_step(tensor.numel(), sample_size)]
        sample = sample.resolve_conj().clone(memory_format=torch.contiguous_format)
        return sample.view(torch.uint8).numpy().tobytes()
    step = _get_step(array.size, sample_size)
    return (array if step == 1 else array.flat[::step]).tobytes()


def _get_step(size: int, sample_size: int) -> int:
    """Return an odd step, which visits every column of an array with a power-of-two width."""
    return size // sample_size | 1
