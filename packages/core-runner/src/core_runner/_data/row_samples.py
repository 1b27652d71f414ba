"""Load a sample of a map-style dataset's rows, in a form that compares across machines."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from core_runner._replay import generators
from core_runner._replay.checksums import compute_checksum
from core_runner._replay.dataset_state import capture_dataset_states, restore_dataset_states
from core_runner._replay.workers import get_worker_dataset
from core_runner._utils.containers import get_fields, is_container

_SAMPLED_ROW_COUNT, _VALUES_PER_ENTRY = 24, 32

# Maps each entry of a row to one list of values for each sampled row.
RowSample = dict[str, list[list[Any]]]


def load_row_sample(loader: Any, indices: Sequence[int]) -> RowSample:
    """Load evenly spaced `indices` of `loader.dataset`, starting with the first.

    Each row is loaded twice with the same seed. The result omits an entry that differs between the
    two loads, has an unsupported type, or only repeats the index. It is empty if loading
    fails, as for a dataset whose keys are not integers. Generators and stateful datasets keep their
    states.
    """
    sampled_indices = [int(x) for x in indices[get_stride(len(indices), _SAMPLED_ROW_COUNT)]]
    if loader.num_workers:
        return _load_in_worker(loader, sampled_indices)
    used_generators = generators.get_global_generators()
    used_generators |= generators.find_attribute_generators(dataset=loader.dataset)
    dataset_states = capture_dataset_states(loader)
    row_sample: RowSample = {}
    with generators.preserve_states(used_generators), suppress(Exception):
        row_sample = _load_repeatable_entries(loader.dataset, sampled_indices)
    restore_dataset_states(loader, dataset_states)
    return row_sample


def _load_in_worker(loader: Any, indices: list[int]) -> RowSample:
    """Load in a new worker: a file opened in this process would be shared by later forks."""
    results = iter(
        DataLoader(
            loader.dataset,
            batch_size=None,
            sampler=[0],
            num_workers=1,
            collate_fn=partial(_load_from_worker_dataset, indices),
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),
        )
    )
    row_sample: RowSample = {}
    for _ in range(2):  # The second call exhausts the iterator, which shuts the worker down.
        with suppress(Exception):
            row_sample = next(results)
    return row_sample


def _load_from_worker_dataset(indices: list[int], _row: object) -> RowSample:
    return _load_repeatable_entries(get_worker_dataset(), indices)


def _load_repeatable_entries(dataset: Any, indices: list[int]) -> RowSample:
    # Collected before loading: a generator that a load creates could not be restored afterwards.
    used_generators = generators.get_global_generators() | generators.find_attribute_generators(
        dataset=dataset
    )
    first, second = (_load_entries(dataset, indices, used_generators) for _ in range(2))
    index_entry = [[compute_checksum(index)] for index in indices]
    return {
        name: values
        for name, values in first.items()
        if is_close(values, second.get(name)) and values != index_entry
    }


def _load_entries(
    dataset: Any, indices: list[int], used_generators: generators.Generators
) -> RowSample:
    entries = defaultdict(list)
    for index in indices:
        generators.seed_generators(used_generators, index)
        for name, values in _sample_entries(dataset[index], "dataset[i]"):
            entries[name].append(values)
    return entries


def _sample_entries(value: Any, name: str) -> Iterator[tuple[str, list[Any]]]:
    if all(isinstance(x, int | float) for x in (value if type(value) is list else [value])):
        value = np.array(value)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        yield name, _sample_array(value if value.shape else value.reshape(1))
    elif isinstance(value, str | PurePath | bytes | None):
        yield name, [_compute_value_checksum(value)]
    elif is_container(value):
        for key, child in get_fields(value).items():
            yield from _sample_entries(child, f"{name}[{key!r}]")


def _sample_array(array: Any) -> list[Any]:
    if isinstance(array, torch.Tensor) and (array.layout != torch.strided or array.is_meta):
        return []
    size = math.prod(array.shape)
    if not size:
        return []
    flat_indices = np.linspace(0, size - 1, min(size, _VALUES_PER_ENTRY), dtype=np.int64)
    values = array[np.unravel_index(flat_indices, tuple(array.shape))].tolist()
    return [x if isinstance(x, float) else _compute_value_checksum(x) for x in values]


def _compute_value_checksum(value: Any) -> int:
    """Ignore the directory of a path, since each machine may mount the data elsewhere."""
    return compute_checksum(PurePath(value).name if isinstance(value, str | PurePath) else value)


def get_stride(length: int, sample_count: int) -> slice:
    """Return a slice that selects at least `sample_count` evenly spaced elements, or all."""
    return slice(None, None, max(length // sample_count, 1))


def is_close(left: Any, right: Any) -> bool:
    """Compare nested lists, with a tolerance for floats that machines round differently."""
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_close, left, right))
    if isinstance(left, float) and isinstance(right, float):
        are_nan = math.isnan(left) and math.isnan(right)
        return are_nan or math.isclose(left, right, rel_tol=1e-4, abs_tol=1e-6)
    return bool(left == right)
