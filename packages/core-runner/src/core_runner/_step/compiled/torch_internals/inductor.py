"""Trace a function to ATen operations, and compile those with Inductor."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import fx

from core_runner._step.compiled.torch_internals.compatibility import (
    guard_compiler_imports,
    ignore_deprecations,
)
from core_runner._step.compiled.torch_internals.errors import convert_compile_errors
from core_runner._step.compiled.torch_internals.symbolic_shapes import (
    SizeSpec,
    SymbolicInputs,
    TensorLayout,
    create_guard_check,
)

with guard_compiler_imports():
    import torch._inductor.compile_fx
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


_INDUCTOR_OPTIONS = {
    "fallback_random": True,  # Draw from torch's generators, as eager code does.
    "size_asserts": False,  # Every input's layout is checked by Dynamo, or is in the kernel's key.
}


# On a GPU these select kernels by timing. Only recent versions disable that in deterministic mode.
_DETERMINISTIC_OPTIONS = {"shape_padding": False, "dynamic_scale_rblock": False}


class AtenTrace:
    """`function`, traced to a graph of ATen operations. `Kernel` describes the arguments.

    Tracing uses fake tensors, so the graph depends on nothing but these arguments.

    Attributes:
        inputs: An example of each of the graph's inputs.
        tag: The value to pass as the last input. It only extends Inductor's cache key.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        layouts: Sequence[TensorLayout],
        symbolic_inputs: SymbolicInputs | None,
        sizes: Sequence[SizeSpec],
        decompositions: dict[Any, Callable[..., Any]],
    ) -> None:
        shape_env = ShapeEnv(duck_shape=False)
        values = [
            _create_symbol(shape_env, f"size{i}", size.value) if size.is_variable else size.value
            for i, size in enumerate(sizes)
        ]
        self._symbols = {i: values[i] for i, size in enumerate(sizes) if size.is_variable}
        # Inductor's cache key lacks the sizes that a kernel was tuned for and, in some versions,
        # the thread count. Both affect rounding, so they go into the shape of an unused input.
        tuning_key = zlib.crc32(repr((sizes, torch.get_num_threads())).encode())
        self.tag = torch.empty(0, tuning_key, device="cpu")
        description = [
            *(symbolic_inputs.substitute_inputs(values, shape_env) if symbolic_inputs else ()),
            *layouts,
        ]
        self.devices = {each.device for each in description if isinstance(each, TensorLayout)}
        with (
            ignore_deprecations(),
            convert_compile_errors(),
            FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True),
            enable_python_dispatcher(),
        ):
            self.inputs = [
                *map(_create_example, description),
                torch.empty(self.tag.shape, device="cpu"),
            ]
            table = _DECOMPOSITIONS | decompositions
            self.graph = make_fx(lambda *inputs: function(*inputs[:-1]), table)(*self.inputs)

    def compile(
        self, graph: fx.GraphModule, inputs: list[Any]
    ) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """Generate code for `self.graph`, or for a part of it that takes `inputs`."""
        device_types = {device.type for device in self.devices}
        # With several threads, the CPU's kernels would add up an embedding's gradient in any order.
        is_threaded = device_types == {"cpu"} and torch.get_num_threads() > 1
        fix_reduction_order = _use_deterministic_algorithms if is_threaded else nullcontext
        with (
            ignore_deprecations(),
            convert_compile_errors(),
            disable_autocast(device_types),
            torch.no_grad(),
            fix_reduction_order(),
        ):
            compiled = generate_code(graph, inputs)
        autocast_device_types = list(filter(torch.is_autocast_enabled, device_types))

        def run(arguments: Sequence[Any]) -> Any:
            if not autocast_device_types and not is_threaded:
                return compiled(*arguments)
            # The graph already contains autocast's casts.
            with disable_autocast(autocast_device_types), fix_reduction_order():
                return compiled(*arguments)

        return run

    def build_size_check(self) -> Callable[[Sequence[int]], bool]:
        """Return a check that sizes satisfy all guards of tracing and of `compile`."""
        indices, accepts = (
            list(self._symbols),
            create_guard_check(list(self._symbols.values())),
        )
        return lambda sizes: accepts([sizes[index] for index in indices])


def generate_code(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    """Compile `graph` with Inductor, and return a callable."""
    options = _DETERMINISTIC_OPTIONS if torch.are_deterministic_algorithms_enabled() else {}
    return torch._inductor.compile(graph, inputs, _INDUCTOR_OPTIONS | options)


def get_current_tracer() -> Any:
    """Return the active tracer of an `AtenTrace`. Each branch of `torch.cond` has its own."""
    return get_proxy_mode()


def _decompose_dropout(tensor: torch.Tensor, probability: float, training: bool | None) -> Any:
    """Use `rand` on the CPU: it is twice as fast as `bernoulli_`, and the rest can be fused."""
    if not tensor.is_cpu or training is False or probability == 1:
        return NotImplemented
    mask = torch.rand(tensor.shape, dtype=torch.float32, device=tensor.device) >= probability
    return tensor * mask * (1 / (1 - probability)), mask


_DECOMPOSITIONS: dict[Any, Any] = {torch.ops.aten.native_dropout.default: _decompose_dropout}


def _create_symbol(shape_env: Any, name: str, value: int) -> Any:
    symbol = shape_env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=value)


def _create_example(description: Any) -> Any:
    if not isinstance(description, TensorLayout):
        return description
    shape, stride, dtype, device = description
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


@contextmanager
def disable_autocast(devices: Any) -> Iterator[None]:
    with ExitStack() as cleanup:
        for device in devices:
            cleanup.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    memory: Any = torch.utils.deterministic
    was_filling, memory.fill_uninitialized_memory = memory.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        memory.fill_uninitialized_memory = was_filling
