"""Stack the numbers, arrays or tensors of one field into the tensor that torch would build.

Each function has a fast path for inputs where its result is known to equal torch's, and delegates
other inputs, such as mixed types, to torch.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from .._utils.columns import NUMERIC_KINDS, as_tensor

# From this size on, the allocator maps new memory for every batch. NumPy then requests huge pages,
# which cause far fewer page faults than torch's regular pages.
_HUGE_BYTES = 1 << 25
# From this size on, torch's multithreaded copy outweighs the cost of wrapping each array.
_LARGE_ROW_BYTES = 1 << 17
_STRUCT_CODES = {"q": np.dtype(np.int64), "d": np.dtype(np.float64)}


def stack_ints(values: Sequence[Any]) -> torch.Tensor:
    try:
        return _pack_numbers(values, "q")
    except struct.error:
        return torch.tensor(values)


def stack_floats(values: Sequence[Any]) -> torch.Tensor:
    try:
        return _pack_numbers(values, "d")
    except struct.error:
        return torch.tensor(values, dtype=torch.float64)


def stack_scalars(values: Sequence[Any]) -> torch.Tensor:
    """Stack bools or NumPy scalars."""
    array = _stack_without_promotion(values, np.dtype(type(values[0])))
    return torch.as_tensor(values) if array is None else torch.from_numpy(array)


def stack_arrays(values: Sequence[Any]) -> torch.Tensor | Sequence[Any]:
    first = values[0]
    if first.dtype.kind not in NUMERIC_KINDS:
        return values
    if first.nbytes < _LARGE_ROW_BYTES:
        array = _stack_without_promotion(values, first.dtype)
        if array is not None:
            batch = torch.from_numpy(array)
            return batch if get_worker_info() is None else batch.share_memory_()  # type: ignore[no-untyped-call]
    return stack_tensors(list(map(to_tensor, values)))


def stack_tensors(values: Sequence[Any]) -> torch.Tensor:
    if get_worker_info() is not None:
        return default_collate(values)  # type: ignore[no-any-return, arg-type]
    first = values[0]
    if len(values) > 1 and _should_use_huge_pages(values):
        memory = torch.from_numpy(np.empty(first.nbytes * len(values), np.uint8))
        return torch.stack(values, out=memory.view(first.dtype).view(-1, *first.shape))  # type: ignore[arg-type]
    return torch.stack(values)  # type: ignore[arg-type]


def to_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            try:
                return torch.from_numpy(value)
            except ValueError:  # A reversed axis or a non-native byte order.
                pass
        return as_tensor(value)
    return value if isinstance(value, torch.Tensor) else torch.as_tensor(value)


def _should_use_huge_pages(values: Sequence[Any]) -> bool:
    """Return whether `values` are large, dense CPU tensors of one dtype, without gradients."""
    first = values[0]
    size = first.numel()
    # For small samples, inspecting each would cost more than it saves.
    if size < 2048 or size * first.itemsize * len(values) < _HUGE_BYTES:
        return False
    if not first.is_cpu or first.layout != torch.strided or first.is_nested or first.is_quantized:
        return False
    dtype = first.dtype
    return all(type(v) is torch.Tensor and v.dtype is dtype and not v.requires_grad for v in values)


def _pack_numbers(values: Sequence[Any], code: str) -> torch.Tensor:
    # Unlike NumPy, `struct` rejects None, text and fractions in place of integers.
    array = np.empty(len(values), _STRUCT_CODES[code])
    struct.pack_into(f"{len(values)}{code}", array.data, 0, *values)
    return torch.from_numpy(array)


def _stack_without_promotion(values: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    """Return `values` as an array if that has `dtype`, else None: torch promotes differently."""
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype == dtype and dtype.isnative else None
