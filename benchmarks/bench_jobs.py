"""Whole jobs, from Parquet to a trained model, beside a careful user's own code.

Each stack trains for two shuffled epochs in a new process, on one torch thread. The speed of a
shared machine drifts within seconds, so the stacks run each epoch in alternating time slices, with
all other stacks suspended. The first epoch includes opening the data, and loading compiled kernels
from the cache, but not the imports.
"""

import importlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from bench_parquet_bucket import serve_slow_bucket
from harness import OURS, Result, main

EPOCH_COUNT = 2
SLICE_SECONDS = 0.2


def run_stack(job, stack, options):
    """Train an epoch for each line of stdin, and print a line after the setup and each epoch.

    A stack is a pair of functions: open the data, and train an epoch.
    """
    torch.set_num_threads(1)
    open_data, train = importlib.import_module(f"jobs.{job}").STACKS[stack](**options)
    print(flush=True)
    data = None
    for _ in sys.stdin:
        data = open_data() if data is None else data
        train(data)
        print(flush=True)


def start_stack(cleanup, *arguments):
    """Return a suspended process group that is ready for its first epoch."""
    command = [sys.executable, __file__, "--stack", json.dumps(arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = cleanup.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
    cleanup.callback(os.killpg, process.pid, signal.SIGKILL)
    wait_for_line(process, timeout=None)
    return process


def wait_for_line(process, *, timeout):
    """Run `process` until it prints a line or `timeout` expires. Return whether it printed."""
    os.killpg(process.pid, signal.SIGCONT)
    is_readable = bool(select.select([process.stdout], [], [], timeout)[0])
    os.killpg(process.pid, signal.SIGSTOP)
    if is_readable and (line := process.stdout.readline()) != b"\n":
        raise RuntimeError(f"{process.args[-1]} failed, or printed {line!r}")
    return is_readable


def time_epoch(processes):
    """Return the sum of the time slices that each of `processes` needs for its next epoch."""
    seconds, running = dict.fromkeys(processes, 0.0), dict(processes)
    for process in processes.values():
        process.stdin.write(b"\n")
    while running:
        for stack, process in list(running.items()):
            start = time.perf_counter()
            if wait_for_line(process, timeout=SLICE_SECONDS):
                del running[stack]
            seconds[stack] += time.perf_counter() - start
    return seconds


def time_epochs(job, stacks, epoch_count, options):
    with ExitStack() as cleanup:
        processes = {stack: start_stack(cleanup, job, stack, options) for stack in stacks}
        epochs = [time_epoch(processes) for _ in range(epoch_count)]
    return {stack: [epoch[stack] for epoch in epochs] for stack in stacks}


def time_stacks(job, **options):
    module = importlib.import_module(f"jobs.{job}")
    module.write_data()
    for stack in module.STACKS:
        if "compile" in stack:  # This fills the cache of kernels.
            time_epochs(job, [stack], 1, options | module.WARM_UP_OPTIONS)
    return time_epochs(job, module.STACKS, EPOCH_COUNT, options)


def compare(title, seconds, ours=OURS, target=1):
    peers = {stack: each for stack, each in seconds.items() if not stack.startswith(OURS)}
    stacks = {OURS: seconds[ours], **peers}
    yield Result(f"{title}, first epoch", "s", {k: x[0] for k, x in stacks.items()}, 0)
    yield Result(f"{title}, later epochs", "s", {k: x[1] for k, x in stacks.items()}, target)


def compare_eager_and_compiled(title, seconds, compiled_target):
    yield from compare(title, seconds)
    yield from compare(f"{title}, compile=True", seconds, "ours, compiled", compiled_target)


def measure_clicks() -> Iterator[Result]:
    yield from compare_eager_and_compiled("Click model", time_stacks("clicks"), compiled_target=3)


def measure_clicks_from_a_bucket() -> Iterator[Result]:
    with serve_slow_bucket() as server:
        seconds = time_stacks("clicks", bucket=server.address)
    yield from compare_eager_and_compiled("Click model from a bucket", seconds, compiled_target=2)


def measure_language_model() -> Iterator[Result]:
    yield from compare_eager_and_compiled(
        "Language model", time_stacks("language"), compiled_target=1
    )


def measure_images() -> Iterator[Result]:
    yield from compare("Image classifier", time_stacks("images"))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--stack"]:
        run_stack(*json.loads(sys.argv[2]))
    else:
        main(measure_clicks, measure_clicks_from_a_bucket, measure_language_model, measure_images)
