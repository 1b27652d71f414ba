"""Telling batches apart."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MOST_VALUES = 1 << 14  # About so many of a large array count.


def compute_checksum(value: Any) -> int:
    """A sum over the dense CPU tensors, arrays and plain values in a batch."""
    total = 0
    for content in _contents(value):
        total = zlib.crc32(b"" if content is None else content, total)
    return total


def whole_checksum(value: Any) -> int | None:
    """The same, or `None` if that would leave out a part of the batch."""
    return None if any(part is None for part in _contents(value)) else compute_checksum(value)


def _contents(value: Any) -> Iterator[Any]:
    """The bytes of each part, or `None` for a part that cannot be read at no cost."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout == torch.strided and not value.is_nested:
            flat = _sample(value.detach().flatten()).resolve_conj()
            yield flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        else:
            yield None
    elif isinstance(value, np.ndarray | np.generic):
        array = _sample(value.ravel())
        yield from _contents(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(entry)
    elif dataclasses.is_dataclass(value):
        yield from _contents([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield None


def _sample(flat: Any) -> Any:
    return flat[:: len(flat) // _MOST_VALUES | 1]  # Odd, so that it meets all columns of most rows.
