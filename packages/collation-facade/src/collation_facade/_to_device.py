"""`to_device`: move and cast the tensors of a batch."""

from typing import TypeVar, cast

import torch

from ._utils.device import Device, move_batch, resolve_device
from ._utils.nesting import RECURSION_MESSAGE

Batch = TypeVar("Batch")


def to_device(batch: Batch, device: Device | None, *, dtype: torch.dtype | None = None) -> Batch:
    """Return the batch with every tensor on `device`, in new containers of the same types.

    Mappings, sequences, sets, named tuples, dataclasses and namespaces are searched to any depth.
    An object with a `to` method, unless it is a mapping or a module, has that method called on a
    copy. All other values are kept, as are tensors that need no change. The host does not wait
    for copies to a GPU.

    Args:
        batch: A tensor, or any nesting of containers.
        device: The target device, or `None` to only cast. A bare `"cuda"` means `cuda:LOCAL_RANK`,
            or without that variable the current device.
        dtype: The type for floating-point tensors. Others keep theirs.

    Examples:
        >>> batch = {"x": torch.ones(1), "y": [torch.tensor(3), "three"]}
        >>> to_device(batch, "cpu", dtype=torch.float16)
        {'x': tensor([1.], dtype=torch.float16), 'y': [tensor(3), 'three']}
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype is {dtype!r}; it must be floating-point, like torch.bfloat16")
    try:
        return cast(
            "Batch", move_batch(batch, None if device is None else resolve_device(device), dtype)
        )
    except RecursionError:
        raise ValueError(RECURSION_MESSAGE) from None
