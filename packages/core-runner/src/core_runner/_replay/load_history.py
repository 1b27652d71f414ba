"""Detect undeclared dataset state, such as a call counter, in a resume between passes.

Comparing the last delivered batch is not enough, because it also differs after an edit of the data
and under unseeded augmentation, which such a resume allows. The first batches of the run are the
control: a new dataset object loaded them, as it does on resume. If they are reproduced and the last
batch is not, the values depend on what happened to the dataset in between.

Only a loader without workers is checked. Other workers start each pass with a new copy of the
dataset, and the state of persistent ones cannot be restored in any case.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader

from . import generators, introspection
from .batch_recorder import BatchRecorder
from .dataset_state import capture_dataset_states
from .replay_iterator import ReplayIterator, ReplaySource

# The datasets that this process has read, by `id`. They still have their undeclared state, which
# reloading a batch would change.
_used_datasets: WeakValueDictionary[int, Any] = WeakValueDictionary()

# The stored inputs and checksum of one batch:
#   "epoch"
#   "tasks": the indices of each batch to load, ending with this one
#   "batch": the result of `BatchRecorder.get_record`
BatchRecord = Mapping[str, Any]
# The "first" and the "last" `BatchRecord` of a run, or nothing if no batch was recorded.
LoadHistory = Mapping[str, BatchRecord]


def mark_datasets_used(iterable: Any) -> None:
    """Exempt the map-style datasets of `iterable` from `has_undeclared_state`."""
    for loader in filter(introspection.is_map_style, introspection.get_leaf_loaders(iterable)):
        with suppress(TypeError):  # Built-in sequences have no weak references.
            _used_datasets[id(loader.dataset)] = loader.dataset


def extend_history(
    history: LoadHistory, source: ReplaySource, iterator: ReplayIterator | None
) -> LoadHistory:
    """Return `history` with the batches that `iterator` has delivered."""
    override = source.sampler_override
    if iterator is None or iterator.recorder is None or override is None:
        return history
    recorder, last_indices = iterator.recorder, override.get_indices(iterator.position - 1)
    if override.loader.num_workers or (last_batch := recorder.get_record()) is None:
        return history
    try:
        first_tasks, last_tasks = _serialize_indices([override.get_first_tasks(), [last_indices]])
    except TypeError:
        return history
    epoch = iterator.record["epoch"]
    first = {"epoch": epoch, "tasks": first_tasks, "batch": recorder.first_record}
    last = {"epoch": epoch, "tasks": last_tasks, "batch": last_batch}
    return {"first": first, **history, "last": last} if history or first["batch"] else history


def has_undeclared_state(
    history: LoadHistory, source: ReplaySource, device: torch.device | None
) -> bool:
    """Reload the batches of `history`, and return whether only the last one differs."""
    loader = source.get_map_style_loader()
    if not history or loader is None or loader.num_workers:
        return False
    if id(loader.dataset) in _used_datasets or capture_dataset_states(loader):
        return False
    sources = generators.get_global_generators(device) | generators.find_attribute_generators(
        dataset=loader.dataset, collate_fn=loader.collate_fn
    )

    def is_reproduced(record: BatchRecord) -> bool:
        introspection.set_epoch(source.iterable, record["epoch"])
        return _compare_batch(loader, record, sources)

    # The data of an earlier epoch may no longer exist. Any other error recurs in the next pass.
    with generators.preserve_states(sources), suppress(Exception):
        return is_reproduced(history["first"]) and not is_reproduced(history["last"])
    return False


def _compare_batch(
    loader: DataLoader[Any], record: BatchRecord, sources: generators.Generators
) -> bool:
    """Load the tasks of `record` without the sampler of `loader`, which may have its own state."""
    tasks = record["tasks"]
    sampling: dict[str, Any] = (
        {"sampler": tasks, "batch_size": None}
        if loader.batch_sampler is None
        else {"batch_sampler": tasks}
    )
    batches = iter(DataLoader(loader.dataset, collate_fn=loader.collate_fn, **sampling))
    for _ in tasks[:-1]:
        next(batches)
    recorder = BatchRecorder(sources, None)
    recorder.expect_batch(record["batch"])
    next(recorder.wrap_iterator(batches))
    return not recorder.has_mismatch


def _serialize_indices(indices: Any) -> Any:
    """Copy `indices` as data that `torch.load(weights_only=True)` reads, or raise `TypeError`."""
    if type(indices) in (int, str):
        return indices
    if type(indices) in (list, tuple):
        return type(indices)(map(_serialize_indices, indices))
    if isinstance(indices, np.ndarray | np.generic | torch.Tensor):
        return _serialize_indices(indices.tolist())
    raise TypeError(f"cannot store an index of type {type(indices).__name__}")
