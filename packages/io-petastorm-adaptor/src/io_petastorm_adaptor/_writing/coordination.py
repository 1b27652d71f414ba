"""Coordinates the ranks that write one directory, through the job's key-value store.

Unlike collectives, the store needs no process group and has no backend timeout, so ranks may finish
hours apart. A failing rank can also report its error without waiting for the other ranks.
"""

import builtins
import functools
import json
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed

from .._order.rank_assignment import get_job_shard
from .._utils.locations import redact_text

dist: Any = torch.distributed  # The module does not export its store classes to type checkers.

RENDEZVOUS_TIMEOUT_SECONDS = 600.0
_WRITE_TIMEOUT_SECONDS = 48 * 3600.0
_WARNING_DELAY_SECONDS = 30.0
_EXIT_TIMEOUT_SECONDS = 5.0
_ALL_RANKS_HINT = "every rank must call write_parquet, as each writes its own file"


class RankCoordinator:
    """Synchronizes the ranks of one call. `token` identifies the call on all ranks."""

    def __init__(self) -> None:
        self.rank, self.world_size = get_job_shard() or (0, 1)
        self.token, self._round_index = uuid.uuid4().hex, 0
        if self.world_size > 1:
            self._store = dist.PrefixStore("io_petastorm_adaptor/write_parquet", _get_job_store())
            self._agree_on_token()

    def gather_and_broadcast(self, value: Any, function: Callable[[list[Any]], Any]) -> Any:
        """Gather `value` from all ranks, call `function` on rank 0, and broadcast its result.

        `value` and the result must be JSON-serializable.
        """
        if self.world_size == 1:
            return function([value])
        self._round_index += 1
        key = f"{self.token}/{self._round_index}"
        self._store.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank == 0:
            values = self._wait_for_values([f"{key}/{rank}" for rank in range(self.world_size)])
            self._store.set(key, json.dumps(function(values)))
        return self._wait_for_values([key])[0]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise an error from this block on the other ranks too, at their next wait."""
        if self.world_size == 1:
            yield
            return
        try:
            yield
        except BaseException as error:
            with suppress(dist.DistError, TimeoutError):
                failure = json.dumps([self.rank, type(error).__name__, redact_text(error)])
                self._store.compare_set(f"{self.token}/failure", "", failure)
                self._signal_exit()
            raise
        with suppress(dist.DistError, TimeoutError):
            self._signal_exit()

    def _signal_exit(self) -> None:
        """Mark this rank as done. Rank 0 may host the store, so it waits for the other ranks."""
        keys = [f"{self.token}/left/{rank}" for rank in range(self.world_size)]
        self._store.set(keys[self.rank], "")
        if self.rank == 0:
            _wait_until(lambda: self._store.check(keys), _EXIT_TIMEOUT_SECONDS, "all ranks to exit")

    def _agree_on_token(self) -> None:
        """Adopt the token of rank 0. The store may still hold the tokens of killed calls."""
        store, local_token = self._store, self.token
        if self.rank == 0:
            store.set("token", local_token)
            keys = [f"{local_token}/hello/{rank}" for rank in range(1, self.world_size)]
            _wait_until(lambda: store.check(keys), RENDEZVOUS_TIMEOUT_SECONDS, "all ranks to start")
            for peer_token in store.multi_get(keys):
                store.set(peer_token.decode(), local_token)
            return

        def register_rank() -> bool:
            if store.check(["token"]):
                store.set(f"{store.get('token').decode()}/hello/{self.rank}", local_token)
            return bool(store.check([local_token]))

        _wait_until(register_rank, RENDEZVOUS_TIMEOUT_SECONDS, "all ranks to start")
        self.token = store.get(local_token).decode()

    def _wait_for_values(self, keys: list[str]) -> list[Any]:
        store, failure = self._store, f"{self.token}/failure"
        _wait_until(
            lambda: store.check(keys) or store.check([failure]),
            _WRITE_TIMEOUT_SECONDS,
            "all ranks to finish",
        )
        if store.check(keys):
            return list(map(json.loads, store.multi_get(keys)))
        rank, name, message = json.loads(store.get(failure))
        is_builtin = name in ("FileExistsError", "ValueError", "TypeError")
        raise (getattr(builtins, name) if is_builtin else RuntimeError)(
            f"write_parquet failed on rank {rank} with {name}: {message}"
        )


def _wait_until(predicate: Callable[[], bool], timeout: float, description: str) -> None:
    start, has_warned = time.monotonic(), False
    while not predicate():
        elapsed = time.monotonic() - start
        if elapsed > timeout:
            raise TimeoutError(
                f"timed out after {timeout:.0f} s waiting for {description}; {_ALL_RANKS_HINT}"
            )
        if elapsed > _WARNING_DELAY_SECONDS and not has_warned:
            logging.getLogger(__name__).warning("Waiting for %s: %s.", description, _ALL_RANKS_HINT)
            has_warned = True
        time.sleep(min(0.002 + elapsed / 10, 1.0))  # Back off: many ranks poll one store.


def _get_job_store() -> Any:
    if dist.is_initialized() and hasattr(dist.group.WORLD, "get_group_store"):
        return dist.group.WORLD.get_group_store()
    if not {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise RuntimeError(
            "write_parquet runs on several ranks, but there is no process group, and MASTER_ADDR "
            "or MASTER_PORT is unset; "
            "start the job with torchrun, or set WORLD_SIZE=1 and RANK=0"
        )
    return _connect_to_store(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], os.getpid())


@functools.cache
def _connect_to_store(*identity: object) -> Any:
    """Connect once per `identity`: a second connection could reach a store that is closing."""
    return next(dist.rendezvous("env://"))[0]
