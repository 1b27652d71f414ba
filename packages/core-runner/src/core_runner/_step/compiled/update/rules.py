"""The update rules of SGD, Adam, AdamW and Adagrad, with every hyperparameter as an input.

torch's implementations read hyperparameters as Python numbers, which would become constants of a
kernel. Here `compute_scalars` evaluates them in Python at each step, and `apply` takes a tensor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

ParameterGroup = dict[str, Any]


class UpdateRule(NamedTuple):
    """The update of one parameter.

    Attributes:
        state: The keys of the optimizer's state. `apply` takes all but `step`, in that order.
        compute_scalars: Returns `SCALAR_COUNT` values, from the parameter's group and step count.
        apply: Updates the parameter and the state in place.
    """

    state: tuple[str, ...]
    compute_scalars: Callable[[ParameterGroup, float], tuple[float, ...]]
    apply: Callable[..., None]


SCALAR_COUNT = 8


def _add_weight_decay(parameter: Tensor, gradient: Tensor, sign: Tensor, decay: Tensor) -> Tensor:
    # Omit the term for a decay of 0, since a weight may be intentionally infinite.
    return torch.where(decay == 0, gradient * sign, gradient * sign + parameter * decay)


def _get_sign(group: ParameterGroup) -> float:
    return -1.0 if group["maximize"] else 1.0


def _compute_sgd_scalars(group: ParameterGroup, step_count: float) -> tuple[float, ...]:
    gradient_weight = 1 - group["dampening"] if step_count else 1.0  # The first is not dampened.
    momentum = group["momentum"]
    return (
        _get_sign(group),
        group["weight_decay"],
        group["lr"],
        momentum,
        gradient_weight,
        0.0,
        0.0,
        0.0,
    )


def _apply_sgd(parameter: Tensor, gradient: Tensor, scalars: Tensor) -> None:
    sign, decay, lr, *_ = scalars
    parameter.sub_(_add_weight_decay(parameter, gradient, sign, decay) * lr)


def _apply_momentum(parameter: Tensor, gradient: Tensor, scalars: Tensor, buffer: Tensor) -> None:
    sign, decay, lr, momentum, gradient_weight, *_ = scalars
    buffer.mul_(momentum).add_(
        _add_weight_decay(parameter, gradient, sign, decay) * gradient_weight
    )
    parameter.sub_(buffer * lr)


def _apply_nesterov(parameter: Tensor, gradient: Tensor, scalars: Tensor, buffer: Tensor) -> None:
    sign, decay, lr, momentum, gradient_weight, *_ = scalars
    gradient = _add_weight_decay(parameter, gradient, sign, decay)
    buffer.mul_(momentum).add_(gradient * gradient_weight)
    parameter.sub_((gradient + buffer * momentum) * lr)


def _compute_adam_scalars(group: ParameterGroup, step_count: float) -> tuple[float, ...]:
    if group.get("decoupled_weight_decay"):
        return _compute_adamw_scalars(group, step_count)
    return _get_sign(group), group["weight_decay"], 1.0, *_compute_moment_scalars(group, step_count)


def _compute_adamw_scalars(group: ParameterGroup, step_count: float) -> tuple[float, ...]:
    decay_factor = 1 - group["lr"] * group["weight_decay"]
    return _get_sign(group), 0.0, decay_factor, *_compute_moment_scalars(group, step_count)


def _compute_moment_scalars(group: ParameterGroup, step_count: float) -> tuple[float, ...]:
    beta1, beta2 = map(float, group["betas"])
    correction = (1 - beta2 ** (step_count + 1)) ** 0.5
    lr = group["lr"] / (1 - beta1 ** (step_count + 1))
    return lr, 1 - beta1, beta2, 1 / correction, group["eps"]


def _apply_adam(
    parameter: Tensor,
    gradient: Tensor,
    scalars: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None = None,
) -> None:
    sign, decay, decay_factor, lr, gradient_weight, beta2, correction, eps = scalars
    gradient = _add_weight_decay(parameter, gradient, sign, decay)
    exp_avg.add_((gradient - exp_avg) * gradient_weight)
    exp_avg_sq.mul_(beta2).add_(gradient * (1 - beta2) * gradient)
    if max_exp_avg_sq is not None:
        exp_avg_sq = max_exp_avg_sq.copy_(torch.maximum(max_exp_avg_sq, exp_avg_sq))
    parameter.mul_(decay_factor).sub_(exp_avg * lr / (exp_avg_sq.sqrt() * correction + eps))


def _compute_adagrad_scalars(group: ParameterGroup, step_count: float) -> tuple[float, ...]:
    lr = group["lr"] / (1 + step_count * group["lr_decay"])
    return _get_sign(group), group["weight_decay"], lr, group["eps"], 0.0, 0.0, 0.0, 0.0


def _apply_adagrad(
    parameter: Tensor, gradient: Tensor, scalars: Tensor, square_sum: Tensor
) -> None:
    sign, decay, lr, eps, *_ = scalars
    gradient = _add_weight_decay(parameter, gradient, sign, decay)
    square_sum.add_(gradient * gradient)
    parameter.sub_(gradient * lr / (square_sum.sqrt() + eps))


_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_SGD = UpdateRule((), _compute_sgd_scalars, _apply_sgd)
_MOMENTUM = UpdateRule(("momentum_buffer",), _compute_sgd_scalars, _apply_momentum)
_NESTEROV = _MOMENTUM._replace(apply=_apply_nesterov)
_ADAGRAD = UpdateRule(("step", "sum"), _compute_adagrad_scalars, _apply_adagrad)
_ADAM = UpdateRule(_MOMENTS, _compute_adam_scalars, _apply_adam)
_AMSGRAD = _ADAM._replace(state=(*_MOMENTS, "max_exp_avg_sq"))
_ADAMW, _AMSGRADW = (
    rule._replace(compute_scalars=_compute_adamw_scalars) for rule in (_ADAM, _AMSGRAD)
)
CLIP_ONLY = UpdateRule((), lambda *_: (0.0,) * SCALAR_COUNT, lambda *_: None)


def _select_sgd_rule(group: ParameterGroup) -> UpdateRule:
    if not group["momentum"]:
        return _SGD
    return _NESTEROV if group["nesterov"] else _MOMENTUM


RULES: dict[type[optim.Optimizer], Callable[[ParameterGroup], UpdateRule]] = {
    optim.SGD: _select_sgd_rule,
    optim.Adam: lambda group: _AMSGRAD if group["amsgrad"] else _ADAM,
    optim.AdamW: lambda group: _AMSGRADW if group["amsgrad"] else _ADAMW,
    optim.Adagrad: lambda _: _ADAGRAD,
}


def create_initial_state(
    optimizer: optim.Optimizer, group: ParameterGroup, rule: UpdateRule, parameter: Tensor
) -> dict[str, Tensor]:
    """Return the state that `optimizer` itself would create for `parameter`."""
    fill = optimizer.defaults.get("initial_accumulator_value", 0)
    count_type = torch.promote_types(torch.get_default_dtype(), torch.float32)
    count_type = torch.float32 if group.get("fused") else count_type
    count_device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
    return {
        name: torch.zeros((), dtype=count_type, device=count_device)
        if name == "step"
        else torch.full_like(parameter, fill)
        for name in rule.state
    }
