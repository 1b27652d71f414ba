"""Convert the Python floats that a step reads, such as an annealed weight, to kernel inputs.

A float that is used only in arithmetic becomes an input, and may change at every step. Any other
float, such as a dropout rate, is a constant of the kernel, so each new value needs a new kernel.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from core_runner._step.compiled.torch_internals.dynamo import (
    get_example_value,
    is_python_float,
    specialize_float,
)

_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv, operator.neg}
_IN_PLACE = {operator.iadd, operator.isub, operator.imul, operator.itruediv}
_MIN_MAX: dict[Any, Any] = {torch.sym_min: torch.minimum, torch.sym_max: torch.maximum}
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}


def convert_floats_to_tensors(graph: fx.Graph) -> None:
    """Replace each `item()` of a float input by the tensor, or else the input by a constant."""
    reads = {
        node: [user for user in node.users if user.target == "item"]
        for node in graph.nodes
        if is_python_float(node)
    }
    for node in [node for node in reads if not all(map(_can_be_tensor, reads[node]))]:
        specialize_float(node)
        del reads[node]
    for node in reads:
        for read in reads[node]:
            _keep_result_types(graph, read)
            read.replace_all_uses_with(node)
            graph.erase_node(read)


def _can_be_tensor(number: fx.Node) -> bool:
    return all(
        (user.target in _COMPARISONS and not user.users)  # A branch, which Dynamo guards.
        or user.target is torch.scalar_tensor  # How Dynamo returns a float.
        or (user.target in _ARITHMETIC and (_is_tensor(user) or _can_be_tensor(user)))
        or (user.target in _MIN_MAX and _can_be_tensor(user))
        or (user.target in _IN_PLACE and user.args[0] is not number and _is_tensor(user))
        for user in number.users
    )


def _apply_to_tensors(function: Callable[..., Any], *numbers: Any) -> Any:
    return function(*(x + torch.zeros((), dtype=torch.float64, device="cpu") for x in numbers))


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(get_example_value(node), torch.Tensor)


def _keep_result_types(graph: fx.Graph, number: fx.Node) -> None:
    """Cast the results that a float64 tensor would widen, unlike the Python float `number`."""
    for user in list(number.users):
        if user.target in _MIN_MAX:
            user.target = partial(_apply_to_tensors, _MIN_MAX[user.target])
        if not _is_tensor(user):
            _keep_result_types(graph, user)
            continue
        if user.target is torch.scalar_tensor:
            user.target = torch.as_tensor
        with graph.inserting_after(user):
            narrowed = graph.call_method("to", (user, get_example_value(user).dtype))
        narrowed.meta = user.meta
        user.replace_all_uses_with(narrowed, lambda each, new=narrowed: each is not new)  # type: ignore[misc]
