"""Split a traced step into a host part, which runs eagerly, and a device part.

A CUDA graph replays no host code, and keeps each scalar argument from its capture. So whatever the
step computes on the CPU, such as arithmetic on an annealed weight, runs first and reaches the
device part as an input tensor. The split is made with or without `cuda_graph`, so that both run
the same kernels.
"""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from core_runner._step.compiled.torch_internals.capture_support import find_mutated_inputs

aten = torch.ops.aten

_COPIES = {aten._to_copy.default, aten.copy_.default}
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
# Attention returns its random seed as a CPU tensor, which is a device tensor during a capture.
_PASS_THROUGH = {operator.getitem, aten.detach.default, aten.alias.default}


class HostDependencyError(Exception):
    """The step's host work cannot all run before its device work."""


class Partition(NamedTuple):
    """`host(*inputs)` returns the uploads and then its own outputs. `device` takes both lists.

    Attributes:
        upload_examples: A device tensor without data for each upload.
        host_output_indices: The step's outputs that `host` computes. `device` returns None there.
    """

    host: fx.GraphModule
    device: fx.GraphModule
    upload_examples: list[Tensor]
    host_output_indices: list[int]


def partition_graph(
    module: fx.GraphModule, device: torch.device, integer_indices: Collection[int]
) -> Partition:
    """Split a graph of ATen operations, or raise `HostDependencyError`.

    Args:
        module: The traced step. It is left unchanged.
        device: The device that uploads go to.
        integer_indices: The inputs that are Python integers and not sizes, such as `runner.step`.
    """
    partitioner = _Partitioner(device)
    *nodes, output = module.graph.nodes
    for index, node in enumerate(nodes):
        if node.op == "placeholder":
            partitioner.add_input(node, is_integer=index in integer_indices)
        else:
            partitioner.add_operation(node)
    partition = partitioner.finish(module, output.args[0])
    input_count = sum(node.op == "placeholder" for node in nodes)
    if any(index >= input_count for index in find_mutated_inputs(partition.device)):
        raise HostDependencyError("an operation on the device writes to a CPU tensor")
    return partition


def _get_example(node: fx.Node) -> Any:
    return node.meta.get("val")


def _is_host_tensor(node: fx.Node) -> bool:
    example = _get_example(node)
    examples = example if isinstance(example, (list, tuple)) else [example]
    return {x.device.type for x in examples if isinstance(x, Tensor)} == {"cpu"}


def _is_scalar(node: fx.Node) -> bool:
    return isinstance(_get_example(node), (torch.SymInt, torch.SymFloat, torch.SymBool))


class _Partitioner:
    """Copies each node, in order, into the host graph, the device graph or both."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host_graph, self._device_graph = fx.Graph(), fx.Graph()
        self._host_nodes: dict[fx.Node, fx.Node] = {}
        self._device_nodes: dict[fx.Node, fx.Node] = {}
        self._host_tensors: set[fx.Node] = set()
        self._integer_expressions: set[fx.Node] = set()
        self._last_input: fx.Node | None = None
        self._uploads: list[fx.Node] = []
        self._upload_examples: list[Tensor] = []
        self._uploaded: dict[fx.Node, fx.Node] = {}  # Valid until the next host operation.

    def add_input(self, node: fx.Node, *, is_integer: bool) -> None:
        self._host_nodes[node] = self._host_graph.node_copy(node)
        self._last_input = self._device_nodes[node] = self._device_graph.node_copy(node)
        if is_integer:
            self._integer_expressions.add(node)
        elif _is_host_tensor(node):
            self._host_tensors.add(node)

    def add_operation(self, node: fx.Node) -> None:
        tensors = [each for each in node.all_input_nodes if not _is_scalar(each)]
        reads_device = not self._host_tensors.issuperset(tensors)
        returns_nothing = _get_example(node) is None
        if _is_scalar(node):
            self._add_scalar_operation(node)
        elif not reads_device and (_is_host_tensor(node) or (tensors and returns_nothing)):
            self._host_nodes[node] = self._host_graph.node_copy(node, self._get_host_node)
            self._host_tensors.add(node)
            self._uploaded.clear()
        elif _is_host_tensor(node) and node.target not in _PASS_THROUGH:
            raise HostDependencyError(f"{node.target} copies a result from the device to the CPU")
        else:
            self._add_device_operation(node)

    def _add_scalar_operation(self, node: fx.Node) -> None:
        if not self._host_tensors.isdisjoint(node.all_input_nodes):
            raise HostDependencyError(f"{node.target} reads a number from a CPU tensor")
        self._device_nodes[node] = self._device_graph.node_copy(
            node, self._device_nodes.__getitem__
        )
        if not self._integer_expressions.isdisjoint(node.all_input_nodes):
            self._integer_expressions.add(node)

    def _add_device_operation(self, node: fx.Node) -> None:
        def get_argument(argument: fx.Node) -> fx.Node:
            if argument in self._host_tensors:
                return self._upload_tensor(argument, node)
            if argument in self._integer_expressions and self._takes_scalar_as_tensor(node):
                return self._upload_scalar(argument, _get_example(node))
            return self._device_nodes[argument]

        self._device_nodes[node] = self._device_graph.node_copy(node, get_argument)

    @staticmethod
    def _takes_scalar_as_tensor(node: fx.Node) -> bool:
        """Return whether the result keeps its dtype if the scalar becomes a float tensor."""
        if node.target not in _ARITHMETIC or node.kwargs:
            return False
        result = _get_example(node)
        return bool(result.is_floating_point() and (result.ndim or result.itemsize >= 4))

    def _get_host_node(self, node: fx.Node) -> fx.Node:
        """Return the host graph's copy of `node`. Arithmetic on sizes is copied on demand."""
        if node not in self._host_nodes:
            if not _is_scalar(node):
                raise HostDependencyError(f"the CPU needs a value of {node.target} on the device")
            self._host_nodes[node] = self._host_graph.node_copy(node, self._get_host_node)
        return self._host_nodes[node]

    def _upload_tensor(self, node: fx.Node, user: fx.Node) -> fx.Node:
        example = _get_example(node)
        if example.ndim and user.target not in _COPIES | _INDEXING:
            raise HostDependencyError(f"{user.target} takes a CPU tensor")
        if node not in self._uploaded:
            # A clone, because a later host operation may change the tensor in place.
            clone = self._host_graph.call_method("clone", (self._host_nodes[node],))
            self._uploaded[node] = self._add_upload(clone, example.to(self._device))
        return self._uploaded[node]

    def _upload_scalar(self, node: fx.Node, result: Tensor) -> fx.Node:
        dtype = torch.promote_types(result.dtype, torch.float32)
        options: dict[str, Any] = {"dtype": dtype, "device": torch.device("cpu")}
        arguments = (self._get_host_node(node),)
        tensor = self._host_graph.call_function(torch.scalar_tensor, arguments, options)
        return self._add_upload(tensor, result.new_empty((), dtype=dtype))

    def _add_upload(self, host_node: fx.Node, example: Tensor) -> fx.Node:
        with self._device_graph.inserting_after(self._last_input):
            self._last_input = self._device_graph.placeholder(f"upload_{len(self._uploads)}")
        self._last_input.meta["val"] = example
        self._uploads.append(host_node)
        self._upload_examples.append(example)
        return self._last_input

    def finish(self, module: fx.GraphModule, outputs: list[Any]) -> Partition:
        on_host = self._host_tensors | self._integer_expressions
        indices = [index for index, output in enumerate(outputs) if output in on_host]
        host_outputs = [self._get_host_node(outputs[index]) for index in indices]
        self._host_graph.output([*self._uploads, *host_outputs])
        remaining = [None if output in on_host else output for output in outputs]
        self._device_graph.output(fx.map_arg(remaining, self._device_nodes.__getitem__))
        for node in reversed(self._device_graph.nodes):
            if node.op != "placeholder" and _is_scalar(node) and not node.users:
                self._device_graph.erase_node(node)
        host, device = (fx.GraphModule(module, x) for x in (self._host_graph, self._device_graph))
        return Partition(host, device, self._upload_examples, indices)
