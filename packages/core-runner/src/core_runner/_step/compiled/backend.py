"""The Dynamo backend: it extends a forward graph with the backward pass and the update."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from core_runner._step.compiled.bounds import BoundsChecker
from core_runner._step.compiled.floats import convert_floats_to_tensors
from core_runner._step.compiled.interpreter import GraphInterpreter, SparseLookup, mark_loss
from core_runner._step.compiled.kernel import Kernel, Launcher
from core_runner._step.compiled.size_classes import classify_sizes, create_constant_sizes
from core_runner._step.compiled.torch_internals.errors import CompileError
from core_runner._step.compiled.torch_internals.symbolic_shapes import (
    SizeSpec,
    SymbolicInputs,
    TensorLayout,
)
from core_runner._step.compiled.update.plan import UpdatePlan, UpdateSpec, get_layouts


@dataclass(slots=True)
class CallContext:
    """The settings and results of one call of traced code. Dynamo cannot pass them as arguments.

    Attributes:
        scale: The factor of the loss in the backward pass.
        plan_update: Takes the indices and values of the trainable inputs, and returns the update to
            fuse into the kernel, if any.
        launcher: Replays kernels as CUDA graphs, with `cuda_graph=True`.
        needs_gradients: Whether other code reads the gradients after a fused update.
        sources: The tensors that the loss depends on, one for each entry of `gradients`.
        sparse_weights: The embedding tables whose lookups are among `sources`.
        is_updated: Whether the kernel has clipped the gradients and updated the parameters.
        norm: The gradient norm before clipping.
        has_compiled: Whether this call triggered a compilation.
    """

    scale: Tensor | None = None
    plan_update: Callable[[Sequence[int], list[Tensor]], UpdatePlan | None] | None = None
    launcher: Launcher | None = None
    needs_gradients: bool = True
    sources: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    sparse_weights: list[Tensor] = field(default_factory=list)
    is_updated: bool = False
    norm: Tensor | None = None
    has_compiled: bool = False


CURRENT_CONTEXT: ContextVar[CallContext] = ContextVar("CURRENT_CALL")


class _Variant(NamedTuple):
    """With the sizes, the cache key of a graph's kernels."""

    scale: tuple[TensorLayout, ...]
    spec: UpdateSpec | None


class _CompiledProgram(NamedTuple):
    kernel: Kernel
    gradient_indices: tuple[int, ...]
    lookups: list[SparseLookup]


class GraphBackend:
    """The callable that Dynamo runs instead of `module`, whenever its guards pass."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        CURRENT_CONTEXT.get().has_compiled = True
        for each in examples:
            if not (is_dense_tensor(each) or isinstance(each, (int, torch.SymInt))):
                raise CompileError(f"it uses a {type(each).__name__}, which is not a dense tensor")
        original_inputs = module.graph.find_nodes(op="placeholder")
        example_by_node = dict(zip(original_inputs, examples, strict=True))
        convert_floats_to_tensors(module.graph)  # This may remove inputs.
        nodes = list(module.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        self._module, self._result_count = module, len(nodes[-1].args[0])
        self._symbolic_inputs = SymbolicInputs(inputs)
        self._has_loss = any(node.target is mark_loss for node in nodes)
        self._trainable_indices = [
            i for i, x in enumerate(inputs) if getattr(example_by_node[x], "requires_grad", False)
        ]
        self._programs: dict[
            tuple[tuple[SizeSpec, ...], _Variant], _CompiledProgram | CompileError
        ] = {}
        self._get_program = lru_cache(1024)(self._select_program)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        call = CURRENT_CONTEXT.get()
        arguments, update = [*inputs], None
        scale_layouts: tuple[TensorLayout, ...] = ()
        if self._has_loss and call.scale is not None:
            arguments.append(call.scale)
            scale_layouts = get_layouts([call.scale])
        if self._has_loss and call.plan_update is not None:
            indices = self._trainable_indices
            update = call.plan_update(indices, [inputs[i] for i in indices])
        if update is not None:
            arguments += update.collect_inputs()
            call.needs_gradients |= update.has_unowned_parameters
        values = tuple([inputs[i] for i in self._symbolic_inputs.input_indices])
        kernel, gradient_indices, lookups = self._get_program(
            values, scale_layouts, update and update.spec
        )

        unused_outputs = range(0)
        if update is not None and not lookups and not call.needs_gradients:
            unused_outputs = range(self._result_count, self._result_count + len(gradient_indices))
        outputs = kernel.run(arguments, call.launcher, unused_outputs)
        results = outputs[: self._result_count]
        if update is not None and not lookups:
            update.commit(gradient_indices)
            call.is_updated, call.norm = True, outputs[-1]
            if not call.needs_gradients:
                return results
        remaining = iter(outputs[self._result_count :])
        call.sources = [inputs[i] for i in gradient_indices]
        call.gradients = [next(remaining) for _ in gradient_indices]
        for function, weight, tensors, options in lookups:
            call.gradients.append(next(remaining))
            keywords = dict(zip(tensors, remaining, strict=False))
            call.sources.append(function(weight=inputs[weight], **keywords, **options))
            call.sparse_weights.append(inputs[weight])
        return results

    def _select_program(self, values: tuple[int, ...], *variant_fields: Any) -> _CompiledProgram:
        """Return the kernel for the size class of `values`, or else one specialized for them."""
        variant = _Variant(*variant_fields)
        sizes = classify_sizes(
            values, self._symbolic_inputs.is_size_flags, self._symbolic_inputs.accepts
        )
        program = self._compile_cached(sizes, variant)
        if isinstance(program, CompileError) or not program.kernel.accepts(values):
            program = self._compile_cached(create_constant_sizes(values), variant)
        if isinstance(program, CompileError):
            raise program
        return program

    def _compile_cached(
        self, sizes: tuple[SizeSpec, ...], variant: _Variant
    ) -> _CompiledProgram | CompileError:
        if (sizes, variant) not in self._programs:
            CURRENT_CONTEXT.get().has_compiled = True
            try:
                self._programs[sizes, variant] = self._compile(sizes, variant)
            except CompileError as error:
                self._programs[sizes, variant] = error
        return self._programs[sizes, variant]

    def _compile(self, sizes: tuple[SizeSpec, ...], variant: _Variant) -> _CompiledProgram:
        scale, spec = variant
        extra_layouts = [*scale, *(spec.layouts if spec else ())]
        bounds = BoundsChecker()
        interpreter = GraphInterpreter(self._module, self._trainable_indices, bounds)

        def step(*arguments: Any) -> list[Any]:
            count = len(arguments) - len(extra_layouts)
            inputs, update_inputs = arguments[:count], arguments[count + len(scale) :]
            bounds.begin()
            results, check_results = interpreter.forward(inputs), bounds.finish()
            if not self._has_loss:
                return [*results, *check_results]
            gradients, sparse = interpreter.backward(
                [*check_results, *arguments[count : count + len(scale)]]
            )
            if spec is None or sparse:
                return [*results, *gradients.values(), *sparse]
            with torch.no_grad():
                norm = spec.apply(inputs, gradients, update_inputs)
            # Omitting unused gradients would change Inductor's fusion, and so the rounding.
            return [*results, *gradients.values(), norm]

        kernel = Kernel(
            step, extra_layouts, self._symbolic_inputs, sizes, bounds.create_decompositions()
        )
        return _CompiledProgram(kernel, tuple(interpreter.gradient_indices), interpreter.lookups)


def is_dense_tensor(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.layout == torch.strided and not value.is_nested
