"""A replacement for torch's pinned allocator, which needs an accelerator."""

import threading
import weakref

import torch


class FakePinnedAllocator:
    """Records each pinned allocation. Only torch views of one count as pinned."""

    def __init__(self, monkeypatch):
        self.sizes, self.threads, self.peak_bytes = [], set(), 0
        self._live_sizes = weakref.WeakKeyDictionary()
        self._empty, self._lock = torch.empty, threading.Lock()
        monkeypatch.setattr(torch, "empty", self.allocate)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: t.untyped_storage() in self)

    def __contains__(self, storage):
        return storage in self._live_sizes

    def allocate(self, *args, pin_memory=False, **kwargs):
        tensor = self._empty(*args, **kwargs)
        if pin_memory:
            with self._lock:
                size = 1 << max(0, tensor.nbytes - 1).bit_length()  # torch rounds up likewise.
                self._live_sizes[tensor.untyped_storage()] = size
                self.peak_bytes = max(self.peak_bytes, sum(self._live_sizes.values()))
                if size > 1:  # Not the test for an accelerator.
                    self.sizes.append(size)
                    self.threads.add(threading.current_thread())
        return tensor


def list_tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    children = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple)
    return [tensor for child in children for tensor in list_tensors(child)] if is_container else []


def to_comparable(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, to_comparable(child)) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(to_comparable, value))
    return value


def assert_pinned_and_equal(batches, expected_batches):
    batches, expected_batches = list(batches), list(expected_batches)
    assert to_comparable(batches) == to_comparable(expected_batches)
    tensors = list_tensors(batches)
    assert tensors
    assert all(tensor.is_pinned() and tensor.is_contiguous() for tensor in tensors)
    assert not any(tensor.is_pinned() for tensor in list_tensors(expected_batches))
