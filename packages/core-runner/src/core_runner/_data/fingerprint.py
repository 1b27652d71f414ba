"""Compare a loader's data between ranks, and between a checkpoint and the resumed run.

The comparisons use declared fingerprints, lengths, sampler seeds, `Subset` indices and loaded rows.
They never read a dataset's other attributes, which may be caches.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data

from core_runner._data.row_samples import RowSample, get_stride, is_close, load_row_sample
from core_runner._data.sharding import ShardSampler
from core_runner._distributed.collectives import Communicator
from core_runner._replay.checksums import compute_checksum
from core_runner._replay.introspection import (
    get_leaf_loaders,
    get_length,
    get_samplers,
    is_map_style,
)
from core_runner._utils.rng import derive_seed

_SAMPLED_BATCH_COUNT = 8

# Stored in checkpoints. Maps the name of each measured property of a loader's rows to its value.
DataSignature = dict[str, Any]
_DIGEST_KEY, _LENGTHS_KEY = "digest", "lengths"


class _OrderSignature(NamedTuple):
    """The settings that determine the order that ranks shard, and a sample of the rows."""

    settings: dict[str, Any]
    row_sample: RowSample


def require_readable(loaders: Mapping[str, Any], communicator: Communicator) -> None:
    """Raise any data error that a loader deferred in case a loaded state would avoid it."""
    with communicator.propagate_errors():
        for loader in loaders.values():
            for leaf in filter(_has_fingerprint, get_leaf_loaders(loader)):
                leaf.fingerprint()


def require_same_order(
    loaders: Mapping[str, Any], presharded_names: Collection[str], communicator: Communicator
) -> None:
    """Raise on every rank unless all ranks shard the same order. This is a collective."""
    if communicator.world_size == 1:
        return
    with communicator.propagate_errors():
        signatures = {
            (name, index): _compute_order_signature(
                leaf, communicator, is_presharded=name in presharded_names
            )
            for name, loader in loaders.items()
            for index, leaf in enumerate(get_leaf_loaders(loader))
        }
    rank_zero_signatures = communicator.broadcast_from_rank_zero(signatures)
    with communicator.propagate_errors():
        for key in _get_common_keys(signatures, rank_zero_signatures):
            differences = _list_differences(
                rank_zero_signatures[key], signatures[key], communicator.rank
            )
            if differences:
                raise ValueError(
                    f"the ranks would divide different orders of loader {key[0]!r}, so some rows "
                    f"would be repeated and others lost: {'; '.join(differences[:3])}. Give all "
                    "ranks the same data and the same seed. If each rank has its own data, or a "
                    f"DistributedSampler and its own augmentation, pass divided=[{key[0]!r}]"
                )


def _compute_order_signature(
    leaf: Any, communicator: Communicator, *, is_presharded: bool
) -> _OrderSignature:
    world_size = communicator.world_size
    if getattr(leaf, "shard", None) == (communicator.rank, world_size) and _has_fingerprint(leaf):
        fingerprint = leaf.fingerprint()
        return _OrderSignature({**fingerprint["rows"], **fingerprint["order"]}, {})
    settings: dict[str, Any] = {}
    for sampler in get_samplers(leaf) if is_map_style(leaf) else ():
        if isinstance(sampler, data.DistributedSampler) and sampler.num_replicas == world_size:
            shuffles = getattr(sampler, "shuffle", False)  # A subclass need not have these.
            settings["the sampler's shuffle"] = shuffles
            settings["the sampler's seed"] = getattr(sampler, "seed", None) if shuffles else None
        elif isinstance(sampler, ShardSampler):
            settings["shuffle"] = sampler.is_shuffled
    if not settings or is_presharded:
        return _OrderSignature(settings, {})
    row_count = settings["the dataset's length"] = get_length(leaf.dataset)
    settings |= _compute_subset_checksums(leaf.dataset, "dataset")
    return _OrderSignature(settings, load_row_sample(leaf, range(row_count or 0)))


def _compute_subset_checksums(dataset: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(dataset, data.Subset):
        yield (
            f"the checksum of {path}.indices",
            compute_checksum(np.asarray(dataset.indices, np.int64)),
        )
        yield from _compute_subset_checksums(dataset.dataset, f"{path}.dataset")
    elif isinstance(dataset, data.ConcatDataset):
        for index, child in enumerate(dataset.datasets):
            yield from _compute_subset_checksums(child, f"{path}.datasets[{index}]")


def _list_differences(expected: _OrderSignature, actual: _OrderSignature, rank: int) -> list[str]:
    differences = [
        f"{name} is {expected.settings[name]!r} on rank 0 but {actual.settings[name]!r} on rank "
        f"{rank}"
        for name in _find_differing_keys(expected.settings, actual.settings)
    ]
    rows = actual.row_sample
    differing_entries = _find_differing_keys(expected.row_sample, rows)
    # An equal entry that is unique to each row proves the order, whatever else is augmented.
    has_equal_row_ids = any(
        name not in differing_entries and len(set(map(tuple, rows[name]))) == len(rows[name])
        for name in _get_common_keys(expected.row_sample, rows)
    )
    if not has_equal_row_ids:
        differences += [f"{name} differs between ranks 0 and {rank}" for name in differing_entries]
    return differences


def compute_data_signature(loader: Any, *, load_rows: bool = True) -> DataSignature:
    """Describe a loader's rows, independently of shuffling and of the batch size that is set.

    The signature is empty if no part of the loader can be measured, as for a stream. Without
    `load_rows`, a map-style dataset contributes only its length.
    """
    parts = get_leaf_loaders(loader)
    descriptions = [_describe_rows(leaf) for leaf in parts]
    if all(descriptions):
        return {_DIGEST_KEY: _compute_digest(descriptions)}
    signature: DataSignature = {}
    for index, (leaf, description) in enumerate(zip(parts, descriptions, strict=True)):
        if description:
            signature[f"{index} {_DIGEST_KEY}"] = _compute_digest([description])
        elif is_map_style(leaf):
            indices = _get_row_indices(leaf)
            signature.setdefault(_LENGTHS_KEY, []).append(len(indices))
            row_sample = load_row_sample(leaf, indices) if load_rows else {}
            signature |= {f"{index} {name}": values for name, values in row_sample.items()}
    return signature


def has_data_changed(
    saved: DataSignature | str | None, current: DataSignature, *, default: bool
) -> bool:
    """Compare the properties that both signatures have. Return `default` if no rows compare.

    Earlier releases saved a digest or `None`. A digest of a `DataLoader` has no counterpart in
    `current`, and is therefore ignored.
    """
    saved = {_DIGEST_KEY: saved} if isinstance(saved, str) else saved or {}
    if _find_differing_keys(saved, current):
        return True
    return default and not set(_get_common_keys(saved, current)) - {_LENGTHS_KEY}


def _describe_rows(leaf: Any) -> dict[str, Any]:
    """Describe the rows of a leaf that need not be loaded. Stored digests depend on this format."""
    if _has_fingerprint(leaf):
        return dict(leaf.fingerprint()["rows"])
    if isinstance(leaf, list | tuple):
        sampled_batches = leaf[get_stride(len(leaf), _SAMPLED_BATCH_COUNT)]
        return {"length": len(leaf), "batches": compute_checksum(sampled_batches)}
    return {}


def _get_row_indices(loader: Any) -> Any:
    for sampler in get_samplers(loader):
        if isinstance(sampler, data.SubsetRandomSampler):
            return np.sort(sampler.indices)
    return range(get_length(loader.dataset) or 0)


def _compute_digest(descriptions: list[dict[str, Any]]) -> str:
    return f"{derive_seed(_round_floats(descriptions)):016x}"


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((key, _round_floats(entry)) for key, entry in value.items())
    if isinstance(value, list):
        return list(map(_round_floats, value))
    return f"{value:.4g}" if isinstance(value, float) else value


def _has_fingerprint(leaf: Any) -> bool:
    return callable(getattr(leaf, "fingerprint", None))


def _get_common_keys(left: Mapping[Any, Any], right: Mapping[Any, Any]) -> list[Any]:
    return [key for key in left if key in right]


def _find_differing_keys(left: Mapping[str, Any], right: Mapping[str, Any]) -> list[str]:
    return [key for key in _get_common_keys(left, right) if not is_close(left[key], right[key])]
