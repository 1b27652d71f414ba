"""Capture one kernel as a CUDA graph, and replay it on new inputs.

This module holds every call to torch's CUDA graph interface.
"""

import gc
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from core_runner._step.compiled.cuda_graphs.outputs import GraphOutputs, copy_tensors
from core_runner._step.compiled.kernel import DeviceProgram
from core_runner._step.compiled.torch_internals.capture_support import call_recording_warnings
from core_runner._step.compiled.torch_internals.errors import get_first_line

_SYNC_WARNING = "called a synchronizing"


class CaptureError(Exception):
    """The kernel was not captured, and can still be launched."""


class CapturedGraph:
    """A kernel, captured for one set of sizes. The capture itself runs nothing.

    Args:
        program: The kernel. It must have been launched with these sizes before, since autotuning
            and the creation of library handles cannot be captured.
        inputs: The inputs of the first replay.
        persistent_indices: The tensors that are used by address. All others are copied into
            buffers before each replay, and back if the kernel writes to them.
    """

    def __init__(
        self, program: DeviceProgram, inputs: Sequence[Any], persistent_indices: list[int]
    ) -> None:
        self._persistent_indices = persistent_indices
        self._integer_indices = program.integer_indices
        self._signature = self._compute_signature(inputs)
        copied = sorted({*program.tensor_indices} - {*persistent_indices})
        self._mutated_indices = sorted(program.mutated_indices)
        self._copied_back_indices = sorted(program.mutated_indices.intersection(copied))
        self._buffers = {i: _allocate_like(inputs[i], program.device) for i in copied}
        with _convert_capture_errors():
            self._copy_inputs(inputs)
        arguments = [self._buffers.get(index, value) for index, value in enumerate(inputs)]
        self._graph, outputs = _get_graph_pool(program.device).capture(program, arguments)
        on_device = [i for i in program.tensor_indices if i not in program.upload_indices]
        self._outputs = GraphOutputs(outputs, {index: arguments[index] for index in on_device})

    def _compute_signature(self, inputs: Sequence[Any]) -> list[int]:
        addresses = [inputs[index].data_ptr() for index in self._persistent_indices]
        return addresses + [inputs[index] for index in self._integer_indices]

    def is_valid_for(self, inputs: Sequence[Any]) -> bool:
        """Return whether the addresses and the Python integers are still those of the capture."""
        return self._compute_signature(inputs) == self._signature

    def _copy_inputs(self, inputs: Sequence[Any]) -> None:
        copy_tensors([*self._buffers.values()], [inputs[i] for i in self._buffers])

    def replay(self, inputs: Sequence[Any], unused_outputs: Collection[int]) -> list[Any]:
        """Run the kernel. Return copies of its outputs, and None for `unused_outputs`."""
        self._copy_inputs(inputs)
        self._graph.replay()
        if indices := self._copied_back_indices:
            copy_tensors([inputs[i] for i in indices], [self._buffers[i] for i in indices])
        torch.autograd.graph.increment_version([inputs[i] for i in self._mutated_indices])
        return self._outputs.read(inputs, unused_outputs)


def _allocate_like(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class _GraphPool:
    """The capture stream and the memory that all graphs on one device share.

    Sharing is safe because graphs run one at a time, and no value stays in the pool between two.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._graphs: WeakSet[Any] = WeakSet()  # torch's pool ends with the last graph in it.
        self._byte_count = 0

    def capture(self, program: DeviceProgram, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        graph, sibling = self._module.CUDAGraph(), next(iter(self._graphs), None)
        self._module.synchronize(self._device)
        self._module.empty_cache()  # A capture can neither use nor release cached blocks.
        reserved_before = self._module.memory_reserved(self._device)
        with _disable_garbage_collection(), self._module.stream(self._stream):
            # In the default mode, a loader thread that pins memory would invalidate the capture.
            graph.capture_begin(sibling and sibling.pool(), capture_error_mode="thread_local")
            try:
                with _convert_capture_errors():
                    outputs = program.launch(inputs)
            finally:
                _end_capture(graph)
        growth = self._module.memory_reserved(self._device) - reserved_before
        self._byte_count = growth + (self._byte_count if sibling else 0)
        # An uncaptured batch, such as a short last one, cannot use the pool's memory.
        if (free_bytes := self._module.mem_get_info(self._device)[0]) < self._byte_count:
            raise CaptureError(
                f"its graph takes {self._byte_count >> 20} MiB, which would leave only "
                f"{free_bytes >> 20} MiB for batches that run uncaptured"
            )
        self._graphs.add(graph)
        return graph, outputs


_get_graph_pool = cache(_GraphPool)


def _end_capture(graph: Any) -> None:
    """End the capture. A failure is fatal: the allocator and generators stay in capture mode."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
    except RuntimeError as error:
        raise RuntimeError(
            "cuda_graph=True: the step made a CUDA call that is not permitted during a capture, "
            "and torch cannot recover from that; pass cuda_graph=False, which gives the same "
            "results and loads the same checkpoints"
        ) from error


@contextmanager
def _convert_capture_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CaptureError(f"the capture failed: {get_first_line(error)}") from error


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the collector, since freeing an old graph would invalidate a capture."""
    with ExitStack() as cleanup:
        if gc.isenabled():
            cleanup.callback(gc.enable)
            gc.disable()
        yield


def launch_detecting_sync(program: DeviceProgram, inputs: Sequence[Any]) -> tuple[list[Any], bool]:
    """Launch a kernel. Return its outputs, and whether torch waited for the device meanwhile."""
    module, outputs = torch.get_device_module(program.device), []

    def launch() -> None:
        mode = module.get_sync_debug_mode()
        module.set_sync_debug_mode("warn")
        try:
            outputs.extend(program.launch(inputs))
        finally:
            module.set_sync_debug_mode(mode)

    # The second message only says that the mode is a prototype.
    recorded = call_recording_warnings(launch, f"{_SYNC_WARNING}|Synchronization debug")
    return outputs, any(_SYNC_WARNING in str(each.message) for each in recorded)
