"""The state that a map-style dataset declares through `state_dict` and `load_state_dict`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils import data

from .generators import walk_attributes
from .introspection import is_stateful

# Maps the attribute path of each stateful dataset to its state.
DatasetStates = dict[str, Any]


def capture_dataset_states(loader: data.DataLoader[Any] | None) -> DatasetStates:
    """Copy the state of `loader.dataset`, or of each dataset in a `Subset` or `ConcatDataset`."""
    datasets = _find_stateful_datasets(getattr(loader, "dataset", None), "dataset")
    return {path: copy.deepcopy(dataset.state_dict()) for path, dataset in datasets}


def restore_dataset_states(loader: data.DataLoader[Any] | None, states: DatasetStates) -> None:
    """Load each entry of `states` into the dataset at its path, if that is still stateful."""
    for path, dataset in _find_stateful_datasets(getattr(loader, "dataset", None), "dataset"):
        if path in states:
            dataset.load_state_dict(copy.deepcopy(states[path]))


def _find_stateful_datasets(dataset: Any, path: str) -> Iterator[tuple[str, Any]]:
    if is_stateful(dataset):
        yield path, dataset
    elif isinstance(dataset, data.Subset):
        yield from _find_stateful_datasets(dataset.dataset, f"{path}.dataset")
    elif isinstance(dataset, data.ConcatDataset):
        for index, child in enumerate(dataset.datasets):
            yield from _find_stateful_datasets(child, f"{path}.datasets.{index}")


def read_legacy_counters(
    loader: data.DataLoader[Any] | None, saved: Mapping[str, float]
) -> dict[str, float]:
    """Return the current values of the numeric attributes that release 0.2 stored as `saved`."""
    if loader is None or not saved:
        return {}
    return {
        f"{path}.{name}": value
        for path, owner in walk_attributes(dataset=loader.dataset, collate_fn=loader.collate_fn)
        for name, value in getattr(owner, "__dict__", {}).items()
        if f"{path}.{name}" in saved and type(value) in (int, float)
    }
