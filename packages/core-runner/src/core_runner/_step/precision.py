"""Autocast, and loss scaling for fp16."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from core_runner._models.dtensors import group_by_mesh
from core_runner._models.parameters import get_parameters
from core_runner._utils.checks import require_name

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_SCALE = 2.0**-24  # Gradients that are not finite at this scale are invalid.


class Precision:
    """Applies the `precision` argument.

    Args:
        name: `"fp32"`, `"bf16"` or `"fp16"`.
        device: The device to autocast on.
        cache_casts: Cast each weight once per batch. The weights must then not change during a
            batch.
    """

    def __init__(self, name: str, device: torch.device, *, cache_casts: bool) -> None:
        require_name("precision", name, _DTYPES)
        self._dtype, self._device, self._cache = _DTYPES[name], device, cache_casts
        self.uses_loss_scaling = name == "fp16"
        self._scaler = torch.GradScaler(device.type, enabled=self.uses_loss_scaling)
        self._scale = self._scaler.get_scale()

    def autocast(self, function: Callable[..., Any]) -> Any:
        """Return `function`, wrapped to run under autocast."""
        if self._dtype is None:
            return function
        return torch.autocast(self._device.type, self._dtype, cache_enabled=self._cache)(function)

    def scale(self, loss: torch.Tensor) -> Any:
        return self._scaler.scale(loss) if self.uses_loss_scaling else loss

    def unscale(self, optimizers: list[torch.optim.Optimizer]) -> bool:
        """Unscale the gradients and update the scale. Return whether all gradients are finite."""
        if not self.uses_loss_scaling:
            return True
        # `unscale_` reads only `param_groups`, and rejects a mix of sharded and plain gradients.
        partitions: list[Any] = [
            SimpleNamespace(param_groups=[{"params": parameters}])
            for parameters in group_by_mesh(get_parameters(optimizers))
        ]
        for partition in partitions:
            self._scaler.unscale_(partition)
        self._scaler.update()
        previous_scale, self._scale = self._scale, self._scaler.get_scale()  # Waits for the device.
        if self._scale < _MIN_SCALE:
            raise FloatingPointError(
                "the loss or its gradients are not finite at any fp16 scale, so every recent "
                'update was skipped; check the data, or use precision="bf16"'
            )
        return self._scale >= previous_scale

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
            self._scale = self._scaler.get_scale()
