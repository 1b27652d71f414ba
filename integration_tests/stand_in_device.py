"""A strict second device, for testing device paths on a machine that has no GPU.

Importing this module registers the device `standin`. Its tensors are host memory under another
label, and each operation runs the CPU's kernel on that memory. It is as strict as CUDA where
training code goes wrong:

- An operation on tensors from two devices is an error, and so is `numpy()`.
- Random operations draw from the device's own generator.
- `host_syncs` lists each call at which a GPU would make Python wait.
- Operations are queued on streams, and can be captured as a graph: see stand_in_streams.py.
- Memory can be pinned, and is reused early: see stand_in_memory.py.

It has no collectives and no compiler. torch's hooks for a device written in Python are private and
recent, so this module is for the torch in constraints.txt.
"""

import traceback
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

import stand_in_memory as memory
import stand_in_streams as streams

NAME = "standin"

aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_RANDOM_TAGS = frozenset([torch.Tag.nondeterministic_seeded])
_SYNCHRONIZING_TAGS = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])
_OWN_PATHS = (str(Path(torch.__file__).parent), __file__, streams.__file__)
_generator = torch.Generator()
_sync_lists = []
_result_layouts = {}  # What each call that has run once returns, by the call's description.


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.standin`, the counterpart of `torch.cuda`."""

    device = nullcontext
    Stream, Event, CUDAGraph = streams.Stream, streams.Event, streams.Graph
    current_stream = staticmethod(streams.get_current_stream)
    set_stream = staticmethod(streams.set_stream)
    stream = staticmethod(streams.use_stream)
    synchronize = staticmethod(streams.run_all_streams)
    sync_debug_mode = "default"
    reseed_count = 0  # How often the generator's state has been set. cuDNN's dropout follows that.

    def get_sync_debug_mode(self):
        return self.sync_debug_mode

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode

    def empty_cache(self):
        pass

    def memory_reserved(self, device=None):
        return 0

    def mem_get_info(self, device=None):
        return 2**40, 2**40

    def set_device(self, device):
        pass

    def manual_seed(self, seed):
        self.set_rng_state(torch.Generator().manual_seed(seed).get_state())

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)
        self.reseed_count += 1

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
DEVICE = torch.device(NAME, 0)


@contextmanager
def host_syncs():
    """Give a list that gains a line for each wait for the device in the block."""
    _sync_lists.append([])
    try:
        yield _sync_lists[-1]
    finally:
        _sync_lists.pop()


def _record_sync(cause):
    if torch.standin.sync_debug_mode == "warn":
        warnings.warn("called a synchronizing operation", stacklevel=1)
    if _sync_lists:
        frames = reversed(traceback.extract_stack())
        caller = next(f for f in frames if not f.filename.startswith(_OWN_PATHS))
        _sync_lists[-1].append(f"{cause} at {caller.filename}:{caller.lineno}")


streams.host_sync_listeners.append(_record_sync)


# The same memory, seen from either side.


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def _set_storage(tensor, storage, offset, size, stride=()):
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, storage, offset, size, stride
    )


def _create_alias(source, target):
    storage = memory.label_storage(source.untyped_storage(), target.device)
    return _set_storage(target, storage, source.storage_offset(), source.shape, source.stride())


def _on_device(tensor):
    return _create_alias(tensor, torch._C._acc.create_empty_tensor((0,), tensor.dtype))


def _on_host(tensor):
    if not _is_ours(tensor):
        return tensor
    if not tensor.numel():  # It keeps its own storage, since a kernel may resize it for its output.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    storage = memory.label_storage(tensor.untyped_storage(), _CPU)
    return memory.view_storage(storage, tensor, tensor.storage_offset())


# Running an operation.


def _check_devices(operation, tensors):
    takes_host_indices = "index" in operation.__name__
    for index, tensor in enumerate(tensors):
        is_index = takes_host_indices and index and not tensor.is_floating_point()
        if tensor.ndim and not _is_ours(tensor) and not is_index:
            raise RuntimeError(f"{operation} got tensors on both {DEVICE} and {tensor.device}")


@cache
def _has_any_tag(operation, tags):
    return not tags.isdisjoint(operation.tags)


def _is_synchronizing(operation, tensors):
    if operation is aten.index.Tensor:  # Only a mask makes the result's shape depend on values.
        return any(_is_ours(index) and index.dtype == torch.bool for index in tensors[1:])
    return _has_any_tag(operation, _SYNCHRONIZING_TAGS)


def _draw_seed():
    return torch.randint(2**32, (), generator=_generator).item()


@contextmanager
def _use_seed(seed):
    """Lend the CPU's generator to one operation of the device."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)


@cache
def _find_tensor_only_indices(operation):
    """Return the indices of the arguments for which `operation` accepts no Python number."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return set()
    return {i for i, x in enumerate(operation._schema.arguments) if str(x.type) == "Tensor"}


def _with_numbers_as_tensors(operation, args):
    """The dispatcher unwraps the numbers that it had wrapped, and few kernels take them so."""
    indices = _find_tensor_only_indices(operation)
    return [
        torch.tensor(value) if index in indices and isinstance(value, (int, float)) else value
        for index, value in enumerate(args)
    ]


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple
    dtype: torch.dtype


def _get_layout(tensor):
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _describe_call(operation, leaves, structure, has_tensors):
    """All that decides the layouts of an operation's results."""
    return (
        operation,
        structure.num_nodes,
        *(
            _get_layout(leaf)
            if isinstance(leaf, torch.Tensor)
            else (type(leaf), None if has_tensors and isinstance(leaf, float) else leaf)
            for leaf in leaves
        ),
    )


def _call_cpu_kernel(operation, args, kwargs, seed):
    with nullcontext() if seed is None else _use_seed(seed):
        return operation(*_with_numbers_as_tensors(operation, args), **kwargs)


def _run_on_host(operation, *args, **kwargs):
    """Queue an operation if an earlier call has shown what it returns, and else run it now."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    _check_devices(operation, tensors)
    description = _describe_call(operation, leaves, structure, bool(tensors))
    is_known = description in _result_layouts
    if waits := _is_synchronizing(operation, tensors):
        _record_sync(operation)
    if is_known:
        layouts, result_structure, resized_layouts = _result_layouts[description]
        for index, layout in resized_layouts.items():
            _create_alias(_allocate_empty_strided(*layout), tensors[index])

    # A kernel's arguments on the CPU are passed by value.
    hosts = {id(x): x.clone() if is_known and x.is_cpu else _on_host(x) for x in tensors}
    leaves = [_CPU if isinstance(x, torch.device) else hosts.get(id(x), x) for x in leaves]
    call = partial(_call_cpu_kernel, operation, *pytree.tree_unflatten(leaves, structure))
    is_random = _has_any_tag(operation, _RANDOM_TAGS)
    if is_known:
        return _enqueue_call(call, is_random, tensors, layouts, result_structure)

    streams.get_current_stream().run(cause=operation)
    results, result_structure = pytree.tree_flatten(call(_draw_seed() if is_random else None))
    resized_layouts = {
        index: _get_layout(_create_alias(hosts[id(tensor)], tensor))
        for index, tensor in enumerate(tensors)
        if hosts[id(tensor)].shape != tensor.shape  # An output that the kernel has resized.
    }
    indices = {id(hosts[id(tensor)]): index for index, tensor in enumerate(tensors)}
    returns_tensors = all(x is None or isinstance(x, torch.Tensor) for x in results)
    takes_generator = any(isinstance(leaf, torch.Generator) for leaf in leaves)
    if returns_tensors and not (waits or operation.is_view or takes_generator):
        layouts = [x if x is None else indices.get(id(x), _get_layout(x)) for x in results]
        _result_layouts[description] = layouts, result_structure, resized_layouts
    for index, result in enumerate(results):
        if isinstance(result, torch.Tensor):
            is_input = id(result) in indices
            results[index] = tensors[indices[id(result)]] if is_input else _on_device(result)
    return pytree.tree_unflatten(results, result_structure)


def _enqueue_call(call, is_random, inputs, layouts, structure):
    """Each of `layouts` describes a new tensor, or is the index of an input, or None."""
    results, targets = [], {}
    for index, layout in enumerate(layouts):
        if isinstance(layout, _Layout):
            results.append(_allocate_empty_strided(*layout))
            targets[index] = _on_host(results[-1])
        else:
            results.append(None if layout is None else inputs[layout])

    def run(seed=None):
        values = pytree.tree_leaves(call(seed))
        for index, target in targets.items():
            target.copy_(values[index])

    streams.get_current_stream().enqueue(streams.RandomTask(run, _draw_seed) if is_random else run)
    return pytree.tree_unflatten(results, structure)


def _copy(source, target, non_blocking=False):
    stream, host_source, host_target = (
        streams.get_current_stream(),
        *map(_on_host, (source, target)),
    )
    if _is_ours(source) and _is_ours(target):
        stream.enqueue(partial(host_target.copy_, host_source))
    elif non_blocking and memory.is_pinned(source):
        stream.enqueue(partial(host_target.copy_, memory.hold_for_copy(source)))
    elif non_blocking and memory.is_pinned(target):
        stream.enqueue(partial(memory.hold_for_copy(target).copy_, host_source))
    elif non_blocking and source.is_cpu and stream.captured_tasks is None:
        stream.enqueue(partial(host_target.copy_, source.clone()))  # The driver stages it at once.
    else:
        _record_sync(f"a copy from {source.device} to {target.device}")
        stream.run()
        host_target.copy_(host_source)
    return target


def _allocate_like(host):
    stream, tensor = streams.get_current_stream(), _on_device(host)
    if stream is streams.DEFAULT_STREAM or stream.captured_tasks is not None:
        return tensor
    lease = memory.DeviceLease(stream, host.untyped_storage().nbytes())
    storage = memory.label_storage(lease.memory, DEVICE)
    storage.lease = lease
    return _set_storage(tensor, storage, 0, host.shape, host.stride())


def _allocate_empty(size, dtype=None, memory_format=None, **_):
    return _allocate_like(torch.empty(size, dtype=dtype, memory_format=memory_format, device=_CPU))


def _allocate_empty_strided(size, stride, dtype=None, **_):
    return _allocate_like(torch.empty_strided(size, stride, dtype=dtype, device=_CPU))


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    if tensor.numel():
        streams.get_current_stream().run()
    return _create_alias(_on_host(tensor).clone().resize_(size), tensor)


def _assign_storage(tensor, storage):
    return _set_storage(tensor, storage, 0, (storage.nbytes() // tensor.itemsize,), (1,))


_KERNELS = {
    "_copy_from": _copy,
    "empty.memory_format": _allocate_empty,
    "empty_strided": _allocate_empty_strided,
    "resize_": _resize,
    "set_.source_Storage": _assign_storage,
    "set_.source_Storage_storage_offset": _set_storage,
}
# Views touch no data, so the CPU's kernels serve as they are.
for _name in ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]:
    _KERNELS[_name] = partial(getattr(aten, _name).default.redispatch, _CPU_KERNEL)
# torch has generic versions of these that fail or warn on a device that it does not know.
for _name in [
    "convolution",
    "convolution_backward",
    "native_batch_norm",
    "native_batch_norm_backward",
    "native_layer_norm",
    "mse_loss",
    "smooth_l1_loss",
    "_amp_update_scale_",
    "_amp_foreach_non_finite_check_and_unscale_",
]:
    _KERNELS[_name] = partial(_run_on_host, getattr(aten, _name).default)

_all_operations = torch.library.Library("_", "IMPL")
_all_operations.fallback(_run_on_host, "PrivateUse1")
_aten_operations = torch.library.Library("aten", "IMPL")
for _name, _kernel in _KERNELS.items():
    _aten_operations.impl(_name, _kernel, "PrivateUse1")
# So that `Module.to` keeps the parameter objects that optimizers hold, as it does for CUDA.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _aten_operations.impl("_has_compatible_shallow_copy_type", lambda *_: True, _key)


# Autocast: linear layers run in the lower precision, and the usual losses in float32.


def _run_with_autocast(operation, dtype, *args, **kwargs):
    def cast(tensor):
        requested = dtype or torch.get_autocast_dtype(NAME)
        return tensor.to(requested) if tensor.is_floating_point() else tensor

    args = pytree.tree_map_only(torch.Tensor, cast, args)
    with torch.autocast(NAME, enabled=False):
        return operation(*args, **kwargs)


_all_operations.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name, _dtype in {
    "linear": None,
    "cross_entropy_loss": torch.float32,
    "binary_cross_entropy_with_logits": torch.float32,
    "mse_loss": torch.float32,
}.items():
    _kernel = partial(_run_with_autocast, getattr(aten, _name).default, _dtype)
    _aten_operations.impl(_name, _kernel, "AutocastPrivateUse1")


# The device has no allocator, so `torch.load` and `deepcopy` get their storages from the host.


def _load_storage(storage, location):
    return memory.label_storage(storage, DEVICE) if location.startswith(NAME) else None


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != NAME:
        return clone(storage)
    streams.get_current_stream().run()
    return memory.label_storage(clone(memory.label_storage(storage, _CPU)), DEVICE)


torch.serialization.register_package(0, lambda storage: None, _load_storage)
torch.UntypedStorage.clone = _clone_storage

# torch's own versions of these need an allocator that is written in C++.
torch.Tensor.record_stream = memory.record_stream
torch.Tensor.is_pinned, torch.Tensor.pin_memory = memory.is_pinned, memory.pin_memory
torch.empty, torch.empty_like = map(memory.add_pinning, (torch.empty, torch.empty_like))
