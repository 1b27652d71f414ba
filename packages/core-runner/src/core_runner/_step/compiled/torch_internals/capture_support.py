"""Inspect graphs, warnings and storages for the capture of CUDA graphs."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx


def find_mutated_inputs(graph: fx.GraphModule) -> frozenset[int]:
    """Return the indices of the inputs that `graph` may write to, directly or through a view."""

    def get_storage_id(node: fx.Node) -> int | None:
        value = node.meta.get("val")
        return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None

    mutated: list[fx.Node] = []
    for node in graph.graph.nodes:
        if (schema := getattr(node.target, "_schema", None)) is not None:
            # Unlike the schema itself, this knows that batch normalization writes its statistics.
            info = torch._C._SchemaInfo(schema)
            names = [argument.name for argument in schema.arguments]
            for name, value in [*zip(names, node.args, strict=False), *node.kwargs.items()]:
                if info.is_mutable(name):
                    fx.map_arg(value, mutated.append)
        elif "mutation" in getattr(node.target, "__name__", ""):  # A user's Triton kernel.
            mutated += node.all_input_nodes
    storage_ids = set(map(get_storage_id, mutated)) - {None}
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    return frozenset(i for i, node in enumerate(inputs) if get_storage_id(node) in storage_ids)


def is_unsafe_to_capture(operation: Any) -> bool:
    """Return whether `operation` is a collective, or is tagged as unsafe for CUDA graphs."""
    tag_names = [tag.name for tag in getattr(operation, "tags", ())]
    return "cudagraph_unsafe" in tag_names or "c10d" in getattr(operation, "namespace", "")


class _WarningScope(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, function: Callable[[], object]) -> None:
        function()


def call_recording_warnings(function: Callable[[], object], pattern: str) -> list[Any]:
    """Call `function`, and return its warnings that match `pattern` instead of showing them.

    An operator called through `torch.ops`, as generated code does, prints its warnings to stderr.
    They become Python's only within a binding that installs torch's handler, as `apply` does.
    """
    with warnings.catch_warnings(record=True) as recorded:
        warnings.filterwarnings("always", pattern)
        _WarningScope.apply(function)  # type: ignore[no-untyped-call]
    matching = [each for each in recorded if re.match(pattern, str(each.message))]
    for each in recorded:
        if each not in matching:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
    return matching


def alias_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of the storage of `tensor` that does not keep the memory allocated."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, 0, [owner.nbytes() // tensor.itemsize], [1])
