"""An exponential moving average of the weights."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from core_runner._distributed.strategy_selection import keep_fsdp_sharded
from core_runner._models.dtensors import get_local_tensor
from core_runner._models.state_dicts import list_modules, map_modules, strip_wrapper_names

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}

# A parameter, or a buffer's module and name, since a module may replace its buffer.
_Slot = nn.Parameter | tuple[nn.Module, str]


class EMACallback:
    """Keep an exponential moving average of the weights, for evaluation and prediction.

    After each step, `average = decay * average + (1 - decay) * weights`, starting from the
    weights that the run begins with. The weights are the trained parameters and the floating-point
    buffers of the state dict, such as batch normalization's statistics. Evaluation, the best
    weights and prediction use the average. Training continues from the raw weights, which the
    model holds when `train` returns.

    Args:
        decay: From 0 to below 1. The average spans about `1 / (1 - decay)` steps.

    Example:
        >>> ema = EMACallback(0.999)
    """

    def __init__(self, decay: float) -> None:
        if not isinstance(decay, numbers.Real) or not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, such as 0.999, not {decay!r}")
        self.decay: float = float(decay)
        self._model: Any = None
        self._averages: dict[_Slot, torch.Tensor] = {}
        self._pending_slots: list[_Slot] = []  # Frozen or lazy tensors, which have no average yet.
        self._non_finite_slots: set[_Slot] = set()  # Such as a mask of -inf.
        self._checksum: list[int] | None = None  # Of the raw parameters, once training has ended.

    def on_step_end(self, runner: Any) -> None:
        self._start_pending_averages()
        averages, weights = [], []
        for slot, average in self._averages.items():
            weight = _get_tensor(slot)
            if weight.shape != average.shape:  # A buffer that was resized starts a new average.
                average = self._start_average(slot)
            averages.append(get_local_tensor(average))
            weights.append(get_local_tensor(weight).to(average.dtype))
        if averages:
            get_ema_multi_avg_fn(self.decay)(averages, weights, None)  # type: ignore[no-untyped-call]
        for slot in self._non_finite_slots:  # Interpolating from an infinity gives NaN.
            average = get_local_tensor(self._averages[slot])
            average.copy_(average.where(average.isfinite(), get_local_tensor(_get_tensor(slot))))

    def apply(self) -> None:
        """Write the average into the model permanently, as before exporting it."""
        self._require_averages()
        for slot, average in self._averages.items():
            _write_slot(slot, get_local_tensor(average))

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Put the average into the model inside the block, and restore its weights afterwards.

        Use it in a callback or after training, for example to generate samples. The weights are
        restored bit for bit, so the run is unaffected. The modules' modes do not change.
        """
        self._require_averages()
        with keep_fsdp_sharded(list_modules(self._model)), self._swap_in_averages():
            yield

    def _require_averages(self) -> None:
        if not self._averages:
            raise RuntimeError("there is no average yet; pass this callback to train() first")

    @contextmanager
    def _track_model(self, model: Any, saved: Any) -> Iterator[None]:
        """Average `model` inside the block, starting from the `saved` averages if not None."""
        self._model, self._averages, self._checksum = model, {}, None
        self._non_finite_slots = set()
        slots = [slot for root in list_modules(model) for slot in _find_slots(root).values()]
        # A tensor that several modules share has one average.
        self._pending_slots = list({id(_get_tensor(slot)): slot for slot in slots}.values())
        saved_averages = _map_saved_averages(model, saved)
        for slot in self._pending_slots:
            value = saved_averages.get(id(_get_tensor(slot)))
            if value is not None and value.shape == _get_tensor(slot).shape:
                self._start_average(slot, value)
        self._start_pending_averages()
        try:
            yield
        finally:
            self._checksum = self._compute_raw_checksum()

    def _start_pending_averages(self) -> None:
        ready = [slot for slot in self._pending_slots if _needs_average(slot)]
        if ready:
            for slot in ready:
                if slot not in self._averages:
                    self._start_average(slot)
            self._pending_slots = [x for x in self._pending_slots if x not in self._averages]

    def _start_average(self, slot: _Slot, saved: torch.Tensor | None = None) -> torch.Tensor:
        average = self._averages[slot] = _copy_as_float32(_get_tensor(slot))
        if saved is not None:
            average.copy_(saved)
        if not get_local_tensor(average).isfinite().all():
            self._non_finite_slots.add(slot)
        return average

    def _get_buffer_averages(self) -> list[torch.Tensor]:
        return [x for slot, x in self._averages.items() if isinstance(slot, tuple)]

    def _is_average_current(self) -> bool:
        """Return False if there is no average, or the weights were replaced after training."""
        is_training = self._checksum is None
        return bool(self._averages) and (
            is_training or self._checksum == self._compute_raw_checksum()
        )

    @contextmanager
    def _swap_in_averages(self) -> Iterator[None]:
        raw = {slot: get_local_tensor(_get_tensor(slot)).clone() for slot in self._averages}
        self.apply()
        try:
            yield
        finally:
            for slot, value in raw.items():
                _write_slot(slot, value)

    def _compute_raw_checksum(self) -> list[int]:
        """Sum the parameters' bits. Buffers are omitted: ranks overwrite them with rank 0's."""
        bits = (get_local_tensor(x).reshape(-1) for x in self._averages if not isinstance(x, tuple))
        sums = [each.view(_INTEGERS[each.element_size()]).sum() for each in bits]
        return torch.stack(sums).tolist() if sums else []

    def _get_named_averages(self) -> Any:
        """Return the averages, nested and named like the model's weights in a checkpoint."""
        averages = {id(_get_tensor(slot)): average for slot, average in self._averages.items()}

        def name_averages(module: nn.Module) -> dict[str, torch.Tensor]:
            keys = {key: id(_get_tensor(slot)) for key, slot in _find_slots(module).items()}
            return {key: averages[x] for key, x in keys.items() if x in averages}

        return map_modules(self._model, name_averages)


def _find_slots(root: nn.Module) -> dict[str, _Slot]:
    """Map the keys of parameters and of persistent floating-point buffers to their slots."""
    slots: dict[str, _Slot] = dict(root.named_parameters())
    persistent_ids = set(map(id, root.state_dict(keep_vars=True).values()))
    modules = dict(root.named_modules())
    for key, buffer in root.named_buffers():
        if buffer.is_floating_point() and id(buffer) in persistent_ids:
            path, _, name = key.rpartition(".")
            slots[key] = modules[path], name
    return {strip_wrapper_names(key): slot for key, slot in slots.items()}


def _map_saved_averages(tree: Any, saved: Any) -> dict[int, torch.Tensor]:
    """Map the `id` of each of the model's tensors to its saved average."""
    if saved is None or not list_modules(tree):
        return {}
    if isinstance(tree, nn.Module):
        return {
            id(_get_tensor(x)): saved[key] for key, x in _find_slots(tree).items() if key in saved
        }
    keys = range(len(tree)) if isinstance(tree, (list, tuple)) else tree
    return {x: y for key in keys for x, y in _map_saved_averages(tree[key], saved[key]).items()}


def _get_tensor(slot: _Slot) -> torch.Tensor:
    return getattr(*slot) if isinstance(slot, tuple) else slot


def _needs_average(slot: _Slot) -> bool:
    is_averaged = isinstance(slot, tuple) or slot.requires_grad
    return is_averaged and not nn.parameter.is_lazy(_get_tensor(slot))


def _write_slot(slot: _Slot, value: torch.Tensor) -> None:
    # Through `data`, so that a graph that awaits its backward does not detect a modification.
    target = get_local_tensor(_get_tensor(slot).data)
    if target.shape == value.shape:  # A forward pass may have resized a buffer.
        target.copy_(value)
        torch.clear_autocast_cache()  # An enclosing autocast block would reuse the old weights.


def _copy_as_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Copy to at least float32, since 16 bits would round a small update to zero."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
