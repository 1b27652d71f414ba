"""Trace Python functions with Dynamo, and inspect the resulting graphs."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch import fx

from core_runner._step.compiled.torch_internals.compatibility import guard_compiler_imports
from core_runner._step.compiled.torch_internals.errors import CompileError

with guard_compiler_imports():
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as get_cache_entries
    from torch._C._dynamo.guards import TensorGuards
    from torch._dynamo import config as dynamo_config
    from torch._dynamo import eval_frame
    from torch.fx.experimental import _config as shapes_config


_DYNAMO_SETTINGS = {
    # By default Dynamo guards neither the hooks of modules nor every tensor attribute.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # Past these limits it would run eagerly, which rounds differently. See `CompiledFunction`.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "specialize_float": False,  # Pass each Python float as an input, from the first call.
    "suppress_errors": False,
    "automatic_dynamic_shapes": False,  # It would depend on earlier batches.
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "trace_numpy": False,  # It would draw NumPy's random numbers from torch's generator.
    "record_runtime_overhead": False,  # It adds two calls for the profiler to each step.
}


def apply_tracing_settings() -> ExitStack:
    """Apply the settings that every call of a `trace_function` result needs, until exit."""
    # transformers adds these methods to `Logger`, and its models call them on every forward pass.
    ignored = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")}
    ignored = dynamo_config.ignore_logger_methods | (ignored - {None})
    with ExitStack() as settings:
        settings.enter_context(
            dynamo_config.patch(_DYNAMO_SETTINGS | {"ignore_logger_methods": ignored})
        )
        # Sizes that happen to be equal in the first batch would share one variable.
        settings.enter_context(shapes_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        return settings.pop_all()


def trace_function(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """Make `backend` run all tensor operations of `function`, or raise one of `TRACING_ERRORS`.

    Every size is symbolic from the first call, so a batch's graph never depends on earlier batches.
    Graph breaks would violate that: Dynamo caches a break, but not the condition that caused it.

    `function` must have no closure, and the result takes only positional arguments.
    """
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    code, namespace = function.__code__, function.__globals__

    def call(*arguments: Any) -> Any:
        # `compiled` prepares for tracing on every call, which takes longer than all guards. So the
        # most recently used cache entry is tried first, as Dynamo's own lookup would do.
        entry: Any
        for entry in get_cache_entries(code)[:1] if eval_frame._stance.stance == "default" else ():
            variables = dict(zip(code.co_varnames, arguments, strict=False))
            # An invalidated entry has no code, and its guards always pass.
            if (bytecode := entry.code) is not None and entry.guard_manager.root.check(variables):
                return FunctionType(bytecode, namespace)(*arguments)
        return compiled(*arguments)

    return call


def get_example_value(node: fx.Node) -> Any:
    """Return the fake tensor or symbolic number that Dynamo recorded for `node`."""
    return node.meta.get("example_value")


def is_python_float(node: fx.Node) -> bool:
    """Return whether the input `node` is a Python float, which Dynamo passes as a tensor."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def specialize_float(node: fx.Node) -> None:
    """Replace the float input `node` by its current value, which Dynamo then guards.

    Dynamo emits the graph's call after the backend has returned, from the inputs that remain.
    """
    for read in list(node.users):
        if read.target != "item":
            raise CompileError(f"the float {node.name} can be neither a constant nor an input")
        read.replace_all_uses_with(float(get_example_value(read)))  # type: ignore[arg-type]
        node.graph.erase_node(read)
    node.graph.erase_node(node)


def create_layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a fast check that its arguments have the layouts and `requires_grad` of `tensors`."""
    guards: Any = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]
