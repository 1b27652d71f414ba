"""Time training stacks in turns, each in a process of its own.

All stacks of a job warm up at once, which compiles their kernels. They then take turns for
`ROUND_COUNT` rounds. A round starts with an epoch, before its first byte is read, and ends when the
device has finished that epoch's batches or those that were started within the job's time limit.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import torch

# CUDA is never initialized in the parent, so the stacks can share its imports.
PROCESSES = multiprocessing.get_context("fork")
IS_SMALL = "--cpu" in sys.argv  # Checks that the benchmark runs. Its figures mean nothing.
DEVICE = "cpu" if IS_SMALL else "cuda"
ROUND_COUNT = 1 if IS_SMALL else 3
EPOCH_COUNT = 1 + ROUND_COUNT
WARMUP_BATCH_COUNT = 3 if IS_SMALL else 12


class Measurement(NamedTuple):
    batches_per_second: float
    data_wait_fraction: float


def synchronize() -> None:
    torch.get_device_module(DEVICE).synchronize()


class TimedLoader:
    """A loader whose first epoch is the warm-up, and whose later epochs are the rounds."""

    def __init__(self, connection, time_limit: float, loader: Iterable) -> None:
        self._connection, self._time_limit, self._loader = connection, time_limit, loader
        self._is_warm = False

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def __iter__(self):
        if self._is_warm:
            result = yield from self._run_round()
        else:
            result = yield from islice(self._loader, WARMUP_BATCH_COUNT)
            synchronize()
            self._is_warm = True
        self._connection.send(result)
        self._connection.recv()  # Returns at this stack's next turn, or after all rounds.

    def _run_round(self):
        batch_count, wait_seconds = 0, 0.0
        start = requested_at = time.perf_counter()
        for batch in self._loader:
            wait_seconds += time.perf_counter() - requested_at
            yield batch
            batch_count += 1
            if (requested_at := time.perf_counter()) - start > self._time_limit:
                break
        synchronize()
        seconds = time.perf_counter() - start
        return Measurement(batch_count / seconds, wait_seconds / seconds)


def _run_stack(train: Callable, connection, time_limit: float) -> None:
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    train(lambda loader: TimedLoader(connection, time_limit, loader))


def time_stacks(stacks: Mapping[str, Callable], time_limit: float) -> dict[str, Measurement]:
    """Each stack's median round.

    A stack is a function that gets `wrap_loader`, and trains for `EPOCH_COUNT` epochs on what
    `wrap_loader(loader)` returns. If one fails, its traceback is printed and this raises EOFError.
    """
    connections, rounds = {}, {name: [] for name in stacks}
    with ExitStack() as cleanup:
        for name, train in stacks.items():
            connections[name], child_end = PROCESSES.Pipe()
            process = PROCESSES.Process(target=_run_stack, args=(train, child_end, time_limit))
            process.start()
            child_end.close()
            cleanup.callback(process.join)
            cleanup.push(lambda error, *_, process=process: error and process.terminate())
        for connection in connections.values():
            connection.recv()
        for _ in range(ROUND_COUNT):
            for name, connection in connections.items():
                connection.send(None)
                rounds[name].append(connection.recv())
        for connection in connections.values():
            connection.send(None)
    return {name: statistics.median_low(measurements) for name, measurements in rounds.items()}


def call_in_process(function: Callable):
    """The function's result, from a process that may initialize CUDA or start thread pools."""
    with PROCESSES.Pool(1) as pool:
        return pool.apply(function)
