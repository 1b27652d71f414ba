"""The symbolic integers of a traced graph: sizes, strides and Python integers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from core_runner._step.compiled.torch_internals.dynamo import get_example_value


class TensorLayout(NamedTuple):
    """The properties of a tensor that a kernel is specialized for."""

    shape: Sequence[Any]
    stride: Sequence[Any]
    dtype: torch.dtype
    device: torch.device


class SizeSpec(NamedTuple):
    """How a kernel treats an integer: as a variable tuned for `value`, or as that constant."""

    value: int
    is_variable: bool


class SymbolicInputs:
    """The symbolic integers among the `inputs` of a Dynamo graph.

    Attributes:
        input_indices: The index of each integer among the graph's inputs.
        is_size_flags: Whether each integer is a size or stride of a tensor.
        accepts: Returns whether the graph is valid for given values of the integers.
    """

    def __init__(self, inputs: list[fx.Node]) -> None:
        self._examples = [get_example_value(node) for node in inputs]
        tensors = [each for each in self._examples if isinstance(each, torch.Tensor)]
        layout_symbols = _collect_symbols(
            [x for each in tensors for x in (*each.shape, *each.stride())]
        )
        used_symbols = layout_symbols | _collect_symbols(
            [get_example_value(node) for node in inputs if node.users]
        )
        self._indices_by_symbol = {
            each.node.expr: index
            for index, each in enumerate(self._examples)
            if isinstance(each, torch.SymInt) and each.node.expr in used_symbols
        }
        self.input_indices = list(self._indices_by_symbol.values())
        self.is_size_flags = [symbol in layout_symbols for symbol in self._indices_by_symbol]
        self.accepts = create_guard_check([self._examples[index] for index in self.input_indices])
        self._used_symbols = used_symbols

    def substitute_inputs(self, values: Sequence[Any], shape_env: Any) -> list[Any]:
        """Return the graph's inputs as layouts and integers, with `values` for the symbols."""
        old_to_new = {
            symbol: value.node.expr if isinstance(value, torch.SymInt) else value
            for symbol, value in zip(self._indices_by_symbol, values, strict=True)
        }
        hints = {x.node.expr: x.node.hint for x in values if isinstance(x, torch.SymInt)}

        def convert(number: Any) -> Any:
            if not isinstance(number, torch.SymInt):
                return number
            if not number.node.expr.free_symbols <= self._used_symbols:
                return 0
            expression = number.node.expr.subs(old_to_new, simultaneous=True)
            return shape_env.create_symintnode(expression, hint=int(expression.subs(hints)))

        return [
            TensorLayout([*map(convert, x.shape)], [*map(convert, x.stride())], x.dtype, x.device)
            if isinstance(x, torch.Tensor)
            else convert(x)
            for x in self._examples
        ]


def _collect_symbols(numbers: list[Any]) -> set[Any]:
    return {x for n in numbers if isinstance(n, torch.SymInt) for x in n.node.expr.free_symbols}


def create_guard_check(variables: list[Any]) -> Callable[[Sequence[int]], bool]:
    """Return a check that values satisfy all guards that tracing placed on `variables`."""
    if not variables:
        return lambda _: True
    shape_env = variables[0].node.shape_env
    text = shape_env.produce_guards_expression(
        variables, guards=shape_env.get_pruned_guards(variables)
    )
    code = compile(text or "True", "<conditions on sizes>", "eval")
    return lambda values: bool(shape_env.evaluate_guards_expression(code, values))
