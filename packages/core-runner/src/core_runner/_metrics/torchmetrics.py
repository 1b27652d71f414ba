"""Saving and merging the states of torchmetrics objects, without importing torchmetrics.

Their own synchronization hangs or fails when a rank has seen no sample. So the states are gathered
as plain data, and the metric only reduces them.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from core_runner._metrics.metric import is_torchmetric
from core_runner._utils.device import move_batch

State = list[dict[str, Any]]  # One entry for the metric, and one for each metric inside it.


def _list_submetrics(metric: Any) -> list[Any]:
    return [module for module in metric.modules() if is_torchmetric(module)]


def _is_distributed_available() -> bool:
    return False


def copy_metric(metric: Any, device: torch.device) -> Any:
    """Return a copy for one loader, since an evaluation may interrupt a training pass."""
    metric = copy.deepcopy(metric).to(device)
    for submetric in _list_submetrics(metric):
        submetric.distributed_available_fn = _is_distributed_available
    return metric


def get_state(metric: Any) -> State:
    return [
        move_batch(submetric.metric_state, torch.device("cpu"))
        for submetric in _list_submetrics(metric)
    ]


def load_state(metric: Any, state: State) -> None:
    for submetric, saved in zip(_list_submetrics(metric), state, strict=True):
        _assign_state(submetric, saved)


def _assign_state(submetric: Any, state: Mapping[str, Any]) -> None:
    for key, value in state.items():
        stays_on_cpu = submetric.compute_on_cpu and isinstance(value, list)
        setattr(
            submetric, key, list(value) if stays_on_cpu else move_batch(value, submetric.device)
        )


def _merge_states(submetric: Any, states: list[dict[str, Any]]) -> None:
    """Concatenate list states, and let the metric reduce its tensors as it would across ranks."""
    lists = {
        key: [item for state in states for item in state[key]]
        for key, value in states[0].items()
        if isinstance(value, list)
    }
    _assign_state(submetric, states[0] | {key: [] for key in lists})
    gathered = {
        id(getattr(submetric, key)): move_batch([state[key] for state in states], submetric.device)
        for key in states[0].keys() - lists.keys()
    }
    submetric.sync(
        dist_sync_fn=lambda tensor, group: gathered.get(id(tensor), [tensor]),
        distributed_available=lambda: True,
    )
    reduced = submetric.metric_state
    submetric.unsync()
    _assign_state(submetric, reduced | lists)


def compute(name: str, metric: Any, states: list[State]) -> dict[str, float]:
    """Compute `metric` over all `states`. Several values are named `name/key` or `name/index`."""
    if len(states) == 1:
        load_state(metric, states[0])
    else:
        for submetric, submetric_states in zip(
            _list_submetrics(metric), zip(*states, strict=True), strict=True
        ):
            _merge_states(submetric, list(submetric_states))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The ``compute`` method .* was called before")
        return dict(_flatten(name, metric.compute()))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, (Mapping, list, tuple)):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}/{key}", each)
    else:
        yield name, float(value)
