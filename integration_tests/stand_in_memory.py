"""The stand-in device's allocators, which reuse memory as early as torch's CUDA allocators may."""

import ctypes
from collections import defaultdict
from functools import wraps

import torch

_CPU = torch.device("cpu")
_allocate_pageable = torch.empty
_free_blocks = defaultdict(list)  # By stream and size: the memory, and where its last users end.
_pinned_blocks = {}  # The memory of each live pinned allocation, by its address.


def label_storage(memory, device):
    """A storage on `device` whose bytes are those of the storage `memory`."""
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.memory = getattr(memory, "memory", memory)
    return storage


class DeviceLease:
    """A block that was allocated on a side stream. It is free once its storage has been deleted.

    The same stream may reuse it at once, except that `record_stream` makes that wait for the work
    which another stream has queued by then.
    """

    def __init__(self, stream, byte_count):
        self.recorded_streams, self._pool = set(), _free_blocks[stream, byte_count]
        for index, (memory, positions) in reversed([*enumerate(self._pool)]):
            if all(position.is_reached() for position in positions):
                self.memory = memory
                del self._pool[index]
                return
        self.memory = torch.zeros(byte_count, dtype=torch.uint8, device=_CPU).untyped_storage()

    def __del__(self):
        positions = [stream.get_position() for stream in self.recorded_streams]
        self._pool.append((self.memory, positions))


def record_stream(tensor, stream):
    if lease := getattr(tensor.untyped_storage(), "lease", None):
        lease.recorded_streams.add(stream)


class _PinnedLease:
    """A pinned block. Its next user overwrites it as soon as its storage has been deleted."""

    def __init__(self, memory):
        self._memory = _pinned_blocks[memory.data_ptr()] = memory

    def __del__(self, blocks=_pinned_blocks, memset=ctypes.memset):
        blocks.pop(self._memory.data_ptr(), None)
        memset(self._memory.data_ptr(), 0, self._memory.nbytes())


def view_storage(storage, tensor, offset=0):
    view = _allocate_pageable(0, dtype=tensor.dtype, device=_CPU)
    return view.set_(storage, offset, tensor.shape, tensor.stride())


def _pin_new_tensor(tensor):
    storage = label_storage(tensor.untyped_storage(), _CPU)
    storage.lease = _PinnedLease(storage.memory)
    return view_storage(storage, tensor)


def _find_pinned_block(tensor):
    address = tensor.untyped_storage().data_ptr()
    for start, memory in _pinned_blocks.copy().items():
        if start <= address < start + memory.nbytes():
            return memory
    return None


def is_pinned(tensor):
    return tensor.is_cpu and _find_pinned_block(tensor) is not None


def pin_memory(tensor):
    return tensor if is_pinned(tensor) else _pin_new_tensor(torch.empty_like(tensor)).copy_(tensor)


def hold_for_copy(tensor):
    """The view of a pinned tensor that a queued copy reads or writes.

    torch delays the reuse of a block only for a tensor that has the block's own storage, and not
    for one that reaches the same memory in another way, such as `torch.from_numpy`.
    """
    if hasattr(tensor.untyped_storage(), "lease"):
        return tensor.detach()
    memory = _find_pinned_block(tensor)
    return view_storage(memory, tensor, (tensor.data_ptr() - memory.data_ptr()) // tensor.itemsize)


def add_pinning(factory):
    """`factory`, with a `pin_memory` argument that works without a real accelerator."""

    @wraps(factory)
    def allocate(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return _pin_new_tensor(tensor) if pin_memory else tensor

    return allocate
