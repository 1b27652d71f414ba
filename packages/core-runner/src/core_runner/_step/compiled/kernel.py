"""Compile a function of tensors to a kernel, for the CPU or for an accelerator."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from core_runner._step.compiled.partition import HostDependencyError, Partition, partition_graph
from core_runner._step.compiled.torch_internals.capture_support import (
    find_mutated_inputs,
    is_unsafe_to_capture,
)
from core_runner._step.compiled.torch_internals.inductor import AtenTrace
from core_runner._step.compiled.torch_internals.symbolic_shapes import (
    SizeSpec,
    SymbolicInputs,
    TensorLayout,
)


@dataclass(frozen=True, eq=False, slots=True)
class DeviceProgram:
    """The device part of a kernel, and the metadata that a capture needs.

    Attributes:
        upload_indices: The inputs that arrive on the CPU and that `compiled` takes on `device`.
        tensor_indices: The tensors that it uses on the device, uploads included.
        mutated_indices: Those that it writes to.
        size_indices: The integers that are sizes or strides.
        integer_indices: The other integers that it reads.
        uncapturable_reason: Why no CUDA graph can replace `launch`, if the trace shows that.
    """

    compiled: Callable[[Sequence[Any]], Sequence[Any]]
    device: torch.device
    upload_indices: range
    tensor_indices: list[int]
    mutated_indices: frozenset[int]
    size_indices: list[int]
    integer_indices: list[int]
    uncapturable_reason: str | None

    def launch(self, inputs: Sequence[Any]) -> list[Any]:
        arguments = list(inputs)
        for index in self.upload_indices:
            arguments[index] = arguments[index].to(self.device, non_blocking=True)
        return list(self.compiled(arguments))


class Launcher(Protocol):
    """Runs the device part of a kernel, for example by replaying a CUDA graph."""

    def run(
        self, program: DeviceProgram, inputs: Sequence[Any], unused_outputs: Collection[int]
    ) -> list[Any]: ...


class Kernel:
    """A compiled `function`.

    Args:
        layouts: The layouts of the inputs that follow those of `symbolic_inputs`.
        symbolic_inputs: Describes the leading inputs, which are those of a Dynamo graph.
        sizes: How the kernel treats each integer of `symbolic_inputs`.
        decompositions: Maps ATen operations to the functions that are traced instead.

    Attributes:
        accepts: Returns whether the kernel is valid for given values of those integers.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        layouts: Sequence[TensorLayout],
        symbolic_inputs: SymbolicInputs | None = None,
        sizes: Sequence[SizeSpec] = (),
        decompositions: dict[Any, Callable[..., Any]] | None = None,
    ) -> None:
        trace = AtenTrace(function, layouts, symbolic_inputs, sizes, decompositions or {})
        self._tag = trace.tag  # The last input, which only keys the compiler's cache.
        self._partition: Partition | None = None
        self._program: DeviceProgram | None = None
        device = next((x for x in trace.devices if x.type != "cpu"), None)
        if device is None:
            self._compiled = trace.compile(trace.graph, trace.inputs)
        else:
            self._program = self._build_device_program(trace, device, symbolic_inputs)
        self.accepts = trace.build_size_check()

    def _build_device_program(
        self, trace: AtenTrace, device: torch.device, symbolic_inputs: SymbolicInputs | None
    ) -> DeviceProgram:
        is_size_by_index = (
            dict(zip(symbolic_inputs.input_indices, symbolic_inputs.is_size_flags, strict=True))
            if symbolic_inputs
            else {}
        )
        integers = [index for index, is_size in is_size_by_index.items() if not is_size]
        graph, inputs = trace.graph, trace.inputs
        try:
            self._partition = partition_graph(graph, device, integers)
        except HostDependencyError as error:
            reason: str | None = str(error)
        else:
            graph, inputs = self._partition.device, inputs + self._partition.upload_examples
            reason = _explain_uncapturable(graph, trace.devices)
        nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        # These read the graph before the compiler, which may rewrite it.
        mutated_indices = find_mutated_inputs(graph)
        integer_indices = [index for index in integers if nodes[index].users]
        return DeviceProgram(
            compiled=trace.compile(graph, inputs),
            device=device,
            upload_indices=range(len(trace.inputs), len(inputs)),
            tensor_indices=[
                index
                for index, value in enumerate(inputs)
                if isinstance(value, Tensor) and not value.is_cpu
            ],
            mutated_indices=mutated_indices,
            size_indices=[index for index, is_size in is_size_by_index.items() if is_size],
            integer_indices=integer_indices,
            uncapturable_reason=reason,
        )

    def run(
        self,
        inputs: Sequence[Any],
        launcher: Launcher | None = None,
        unused_outputs: Collection[int] = (),
    ) -> Sequence[Any]:
        """Return the function's outputs. A `launcher` may return None for `unused_outputs`."""
        inputs, program = [*inputs, self._tag], self._program
        if program is None:
            return self._compiled(inputs)
        host_values, host_output_indices = [], []
        if self._partition is not None:
            host_values = self._partition.host.forward(*inputs)
            host_output_indices = self._partition.host_output_indices
        upload_count = len(program.upload_indices)
        inputs += host_values[:upload_count]
        if launcher is None:
            outputs = program.launch(inputs)
        else:
            outputs = launcher.run(program, inputs, unused_outputs)
        for index, value in zip(host_output_indices, host_values[upload_count:], strict=True):
            outputs[index] = value
        return outputs


def _explain_uncapturable(graph: fx.GraphModule, devices: set[torch.device]) -> str | None:
    accelerators = sorted(str(device) for device in devices if device.type != "cpu")
    if len(accelerators) > 1:
        return f"it uses several devices, {accelerators}"
    for node in graph.graph.nodes:
        if is_unsafe_to_capture(node.target):
            return f"{node.target} cannot be part of a CUDA graph"
    return None
