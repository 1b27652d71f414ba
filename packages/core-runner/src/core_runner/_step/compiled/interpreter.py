"""Re-execute a Dynamo graph with its backward pass, so that both are traced into one kernel."""

import inspect
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from core_runner._step.compiled.bounds import BoundsChecker
from core_runner._step.compiled.torch_internals.errors import CompileError
from core_runner._step.compiled.torch_internals.inductor import disable_autocast


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def mark_loss(loss: Tensor) -> Tensor:
    """Mark `loss` in the graph as the value to differentiate."""
    return loss.view_as(loss)


class SparseLookup(NamedTuple):
    """An embedding lookup that is repeated eagerly, since kernels cannot return sparse gradients.

    Attributes:
        weight: The index of the table among the graph's inputs.
        tensors: The names of the other tensor arguments.
        options: The arguments that are not tensors.
    """

    function: Callable[..., Tensor]
    weight: int
    tensors: tuple[str, ...]
    options: dict[str, Any]


class GraphInterpreter(fx.Interpreter):
    """Runs `module` with bounds checks, and differentiates the marked loss.

    Attributes:
        gradient_indices: After `backward`, the indices of the inputs that have a gradient.
        lookups: After `backward`, the sparse lookups that have a gradient.
    """

    def __init__(
        self, module: fx.GraphModule, trainable_indices: Sequence[int], bounds: BoundsChecker
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._trainable_indices, self._bounds = trainable_indices, bounds
        self._inputs: list[Any] = []
        self._loss: Tensor | None = None
        self._traced_lookups: list[tuple[SparseLookup, Tensor, list[Tensor]]] = []
        self.gradient_indices: list[int] = []
        self.lookups: list[SparseLookup] = []

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        self._inputs = list(inputs)
        for i in self._trainable_indices:
            self._inputs[i] = inputs[i].detach().requires_grad_()
        results = self.run(*self._inputs)
        # A view of a weight would reflect the fused update, which eager code applies later.
        weights = [inputs[i].untyped_storage() for i in self._trainable_indices]
        return [_detach_result(result, weights) for result in results]

    def backward(self, factors: Sequence[Tensor]) -> tuple[dict[int, Tensor], list[Tensor]]:
        """Differentiate the loss times `factors`.

        Returns:
            The gradients by input index, and for each lookup its output's gradient and its tensors.
        """
        assert self._loss is not None
        dense = [self._inputs[i] for i in self._trainable_indices]
        with disable_autocast([self._loss.device.type]):
            raw_gradients = torch.autograd.grad(
                reduce(torch.mul, factors, self._loss),
                [*dense, *(output for _, output, _ in self._traced_lookups)],
                allow_unused=True,
            )
        # As in `Tensor.grad`, each has its own memory, with the layout of its parameter.
        gradients = {
            i: torch.empty_like(self._inputs[i]).copy_(gradient)
            for i, gradient in zip(self._trainable_indices, raw_gradients, strict=False)
            if gradient is not None
        }
        self.gradient_indices, sparse = list(gradients), []
        for (lookup, _, tensors), gradient in zip(
            self._traced_lookups, raw_gradients[len(dense) :], strict=True
        ):
            if gradient is not None:
                self.lookups.append(lookup)
                sparse += [gradient, *(tensor.detach().clone() for tensor in tensors)]
        return gradients, sparse

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is mark_loss:
            self._loss = args[0]
        elif target is functional.one_hot:  # The tracer would see only a comparison.
            return self._call_one_hot(*args, **kwargs)
        elif target in (functional.embedding, functional.embedding_bag):
            return self._call_embedding(
                target, inspect.signature(target).bind(*args, **kwargs).arguments
            )
        elif "activation_checkpoint" in getattr(target, "__name__", "") and torch.is_grad_enabled():
            raise CompileError("one graph would keep what activation checkpointing frees")
        return super().call_function(target, args, kwargs)

    def _call_one_hot(self, input: Tensor, num_classes: int = -1) -> Tensor:  # noqa: A002
        stop = torch.iinfo(input.dtype).max if num_classes == -1 else num_classes
        return functional.one_hot(self._bounds.clamp_indices(input, 0, stop), num_classes)

    def _call_embedding(self, function: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        weight = arguments.pop("weight")
        if not (
            arguments.pop("sparse", False) and weight.requires_grad and torch.is_grad_enabled()
        ):
            return function(weight=weight, **arguments)
        indices = [i for i in self._trainable_indices if self._inputs[i] is weight]
        if not indices:
            raise CompileError("a sparse embedding's weight is computed, not a parameter")
        output = function(weight=weight.detach(), **arguments).requires_grad_()
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        options = {name: x for name, x in arguments.items() if name not in tensors}
        options |= {"sparse": True, "max_norm": None}
        lookup = SparseLookup(function, indices[0], tuple(tensors), options)
        self._traced_lookups.append((lookup, output, list(tensors.values())))
        return output.clone()  # The model may change it in place.


def _detach_result(result: Any, weights: list[Any]) -> Any:
    if not isinstance(result, Tensor):
        return result
    if any(result.untyped_storage() is weight for weight in weights):
        return result.detach().clone()
    return result.detach() if result.requires_grad else result
