"""Express gradient clipping and the optimizer update as one function of tensors."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from core_runner._step.compiled.kernel import Kernel, Launcher
from core_runner._step.compiled.torch_internals.dynamo import create_layout_check
from core_runner._step.compiled.torch_internals.errors import CompileError
from core_runner._step.compiled.torch_internals.hooks import mark_step_called
from core_runner._step.compiled.torch_internals.symbolic_shapes import TensorLayout
from core_runner._step.compiled.update import rules
from core_runner._step.compiled.update.rules import UpdateRule
from core_runner._step.compiled.update.step_counts import StepCounts


@dataclass(frozen=True, eq=False)
class UpdateSpec:
    """The inputs that determine an update's kernel. Specs are interned, and compare by identity.

    Attributes:
        entries: Each parameter's index among the kernel's tensors, and its rule.
        layouts: The layouts of the update's own inputs: its scalars on the CPU, and then the
            optimizers' state without the step counts.
    """

    device: torch.device
    is_clipping: bool
    entries: tuple[tuple[int, UpdateRule], ...]
    layouts: tuple[TensorLayout, ...]

    def apply(
        self,
        tensors: Sequence[Any],
        gradients: Mapping[int, Tensor],
        update_inputs: Sequence[Tensor],
    ) -> Tensor | None:
        """Update the parameters that have a gradient, and return the norm before clipping."""
        scalars, state = (
            update_inputs[0].to(self.device, non_blocking=True),
            iter(update_inputs[1:]),
        )
        norm = None
        if self.is_clipping:
            trained = {i: gradients[i] for i, _ in self.entries if i in gradients}.values()
            squares = (gradient.square().sum() for gradient in trained)
            norm = sum(squares, scalars.new_zeros((), dtype=torch.float32)).sqrt()
            factor = (scalars[-1] / (norm + 1e-6)).clamp(max=1.0)
            for gradient in trained:
                gradient.mul_(factor)
        for (i, rule), row in zip(
            self.entries, scalars[:-1].view(-1, rules.SCALAR_COUNT), strict=True
        ):
            parameter_state = [next(state) for name in rule.state if name != "step"]
            if i in gradients:
                rule.apply(tensors[i], gradients[i], row, *parameter_state)
        return norm


_intern_spec = cache(UpdateSpec)


class UpdatePlan:
    """The update of `parameters`. It is reused from step to step while `is_valid_for` holds.

    Args:
        optimizers: Maps each optimizer to whether it has a rule. Without one, its gradients are
            only clipped.
        indices: The index of each parameter among the kernel's inputs.

    Attributes:
        has_unowned_parameters: Whether some of `parameters` belong to none of `optimizers`. Their
            gradients accumulate across steps, for example for an optimizer that a callback steps.
    """

    def __init__(
        self,
        optimizers: Mapping[Optimizer, bool],
        max_norm: float | None,
        indices: Sequence[int],
        parameters: Sequence[Tensor],
    ) -> None:
        self._optimizers, self._max_norm, self._indices = optimizers, max_norm, indices
        self._state: list[Tensor] = []
        self._new_state: dict[int, list[tuple[Optimizer, Tensor, dict[str, Tensor]]]] = {}
        # Each group with its rule, and its parameters' step counts.
        self._groups: list[tuple[rules.ParameterGroup, UpdateRule, StepCounts]] = []
        entries, index_by_parameter = [], dict(zip(parameters, indices, strict=True))
        for optimizer, group, rule in _iterate_groups(optimizers):
            present = [
                parameter for parameter in group["params"] if parameter in index_by_parameter
            ]
            steps = {
                index_by_parameter[each]: self._add_state(
                    optimizer, group, rule, each, index_by_parameter[each]
                )
                for each in present
            }
            self._groups.append((group, rule, StepCounts(steps)))
            entries += [(index_by_parameter[parameter], rule) for parameter in present]
        self.has_unowned_parameters = not {index for index, _ in entries}.issuperset(indices)
        self._scalars = array("d", [0.0]) * (len(entries) * rules.SCALAR_COUNT + 1)
        self._inputs = [torch.frombuffer(self._scalars, dtype=torch.float64), *self._state]
        device, is_clipping = parameters[0].device, max_norm is not None
        self.spec = _intern_spec(device, is_clipping, tuple(entries), get_layouts(self._inputs))
        self._dependencies = self._list_dependencies(parameters)
        self._has_layouts = create_layout_check([*parameters, *self._state])

    def _add_state(
        self,
        optimizer: Optimizer,
        group: rules.ParameterGroup,
        rule: UpdateRule,
        parameter: Tensor,
        index: int,
    ) -> Tensor:
        """Add the state of `parameter`, and return its step count: for SGD, 0 at first, else 1."""
        state, steps = optimizer.state.get(parameter, {}), 1
        if rule.state and state.get(rule.state[0]) is None:
            state, steps = rules.create_initial_state(optimizer, group, rule, parameter), 0
            self._new_state.setdefault(index, []).append((optimizer, parameter, state))
        self._state += [state[name] for name in rule.state if name != "step"]
        return state["step"] if "step" in rule.state else torch.tensor(steps, device="cpu")

    def _list_dependencies(self, parameters: Sequence[Tensor]) -> list[Any]:
        objects: list[Any] = [*parameters]
        for _, group, rule in _iterate_groups(self._optimizers):
            objects += group, rule, *group["params"]
        for optimizer in self._optimizers:
            objects += optimizer.state
            for state in optimizer.state.values():
                objects += state.values() if isinstance(state, dict) else ()
        return objects

    def is_valid_for(
        self,
        optimizers: Mapping[Optimizer, bool],
        max_norm: float | None,
        indices: Sequence[int],
        parameters: Sequence[Tensor],
    ) -> bool:
        """Return whether a new plan would refer to the same objects, with the same layouts."""
        if (optimizers, max_norm, indices) != (self._optimizers, self._max_norm, self._indices):
            return False
        dependencies = self._list_dependencies(parameters)
        is_same = len(dependencies) == len(self._dependencies) and all(
            map(is_, dependencies, self._dependencies)
        )
        return is_same and self._has_layouts(*parameters, *self._state)

    def collect_inputs(self) -> list[Tensor]:
        """Return the current hyperparameters as one tensor, followed by the optimizers' state.

        The next call overwrites that tensor.
        """
        scalars = array("d")
        for group, rule, steps in self._groups:
            for count, equal_counts in groupby(steps.read()):
                scalars += array("d", rule.compute_scalars(group, count)) * len(list(equal_counts))
        scalars.append(self._max_norm or 0.0)
        self._scalars[:] = scalars
        return self._inputs

    def commit(self, gradient_indices: Sequence[int]) -> None:
        """After the kernel has run, count the step and store the state that it initialized."""
        for _, rule, steps in self._groups:
            if "step" in rule.state:
                steps.increment(gradient_indices)
        for optimizer in filter(self._optimizers.get, self._optimizers):
            mark_step_called(optimizer)
        for index in gradient_indices if self._new_state else ():
            for optimizer, parameter, state in self._new_state.pop(index, ()):
                optimizer.state[parameter].update(state)


def _iterate_groups(
    optimizers: Mapping[Optimizer, bool],
) -> Iterator[tuple[Optimizer, Any, UpdateRule]]:
    for optimizer, has_rule in optimizers.items():
        for group in optimizer.param_groups:
            rule = rules.RULES[type(optimizer)](group) if has_rule else rules.CLIP_ONLY
            yield optimizer, group, rule


def get_layouts(tensors: Sequence[Tensor]) -> tuple[TensorLayout, ...]:
    return tuple([TensorLayout(x.shape, x.stride(), x.dtype, x.device) for x in tensors])


def run_update_kernel(
    update: UpdatePlan, parameters: Sequence[Any], launcher: Launcher | None
) -> Any:
    """Apply the gradients that the parameters hold. Return their norm, if they are clipped."""
    tensors = [*parameters, *(parameter.grad for parameter in parameters)]
    settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    kernel = _compile_update_kernel(update.spec, get_layouts(tensors), settings)
    if isinstance(kernel, str):
        raise CompileError(kernel)
    (norm,) = kernel.run([*tensors, *update.collect_inputs()], launcher)
    update.commit(range(len(parameters)))
    return norm


@lru_cache(64)
def _compile_update_kernel(
    spec: UpdateSpec, tensors: tuple[TensorLayout, ...], _settings: object
) -> Kernel | str:
    """Return the kernel, or the reason for its failure. `_settings` only extends the cache key."""
    count = len(tensors) // 2

    def function(*inputs: Tensor) -> list[Tensor | None]:
        gradients = dict(enumerate(inputs[count : 2 * count]))
        return [spec.apply(inputs, gradients, inputs[2 * count :])]

    try:
        return Kernel(function, [*tensors, *spec.layouts])
    except CompileError as error:
        return str(error)
