"""Distributes the reading of a dataset's metadata over the ranks of a job.

Ranks claim chunks of the work from a counter in the job's key-value store, and publish their
results there. No rank depends on another: a single rank claims every chunk, and the chunks of a
slow or dead peer are recomputed after `PEER_TIMEOUT_SECONDS`. Keys are derived from the files'
names, sizes and modification times, so entries that survive a restart remain valid.
"""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed
from torch.utils.data import get_worker_info

T = TypeVar("T")
dist: Any = torch.distributed  # Its store classes are not exported for type checkers.

PEER_TIMEOUT_SECONDS = 10.0
_MIN_ITEM_COUNT = 16
_MAX_CHUNK_COUNT = 256
_FAILURE_MARKER = b"-"


def map_chunks_across_ranks(
    function: Callable[[Sequence[T]], Any], items: Sequence[T], settings: Any
) -> list[Any]:
    """Return `function(chunk)` for consecutive chunks of `items`, computing each on one rank.

    The results must be JSON-serializable. `repr((items, settings))` is the cache key, so it must
    determine the results.
    """
    store = _connect_store() if len(items) >= _MIN_ITEM_COUNT else None
    if store is None:
        return [function(items)]
    chunk_size = -(-len(items) // _MAX_CHUNK_COUNT)
    chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
    digest = hashlib.sha256(repr((items, settings)).encode()).hexdigest()
    results: dict[int, Any] = {}
    with suppress(dist.DistError):  # If the store fails, this rank computes the remaining chunks.
        _compute_with_peers(
            dist.PrefixStore(f"io_petastorm_adaptor/1/{digest}", store), function, chunks, results
        )
    return [results[i] if i in results else function(chunk) for i, chunk in enumerate(chunks)]


def _connect_store() -> Any:
    """Return torchrun's store, which exists before any process group, else the group's, or None."""
    if not dist.is_available() or get_worker_info():  # A worker would share its parent's socket.
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with suppress(dist.DistError):
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            return dist.TCPStore(*address, timeout=timedelta(seconds=PEER_TIMEOUT_SECONDS))
    elif dist.is_initialized() and hasattr(dist.group.WORLD, "get_group_store"):
        return dist.group.WORLD.get_group_store()
    return None


def _compute_with_peers(
    store: Any,
    function: Callable[[Sequence[T]], Any],
    chunks: list[Sequence[T]],
    results: dict[int, Any],
) -> None:
    """Fill `results`, by chunk index, with the chunks that this rank claims or a peer publishes."""

    def compute_and_publish(index: int) -> None:
        payload = _FAILURE_MARKER
        try:
            results[index] = function(chunks[index])
            payload = zlib.compress(json.dumps(results[index]).encode())
        finally:
            store.set(str(index), payload)

    while (index := store.add("claimed", 1) - 1) < len(chunks):
        compute_and_publish(index)
    deadline = time.monotonic() + PEER_TIMEOUT_SECONDS
    peer_indices = [index for index in range(len(chunks)) if index not in results]
    keys = [str(index) for index in peer_indices]
    poll_seconds = 0.01
    while keys and not store.check(keys) and time.monotonic() < deadline:
        time.sleep(poll_seconds)
        poll_seconds = min(2 * poll_seconds, 0.5)  # Up to a thousand ranks may be polling.
    if keys and not store.check(keys):
        for index in peer_indices:
            if not store.check([str(index)]):
                compute_and_publish(index)
    for index, payload in zip(peer_indices, store.multi_get(keys) if keys else [], strict=True):
        if payload != _FAILURE_MARKER:  # A failed chunk is recomputed, so each rank raises.
            results[index] = json.loads(zlib.decompress(payload))
