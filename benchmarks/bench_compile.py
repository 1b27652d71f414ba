"""Training steps with `compile=True`, beside a bare loop and `torch.compile`, on one thread.

Batches are in memory. Each timing is of whole calls of `train`, once the kernels are built.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch

from harness import OURS, Result, main, time_contenders
from networks import (
    Convolutional,
    Tabular,
    Transformer,
    Wide,
    create_bare_loop,
    create_train_function,
)

BARE = "bare loop"
ROUND_SECONDS = 0.7  # For the bare loop.
MAX_OVERHEAD_PERCENT = 29  # Half of an overhead of 45%, beside the same kernel.
FIRST_STEP_STACKS = {
    OURS: partial(create_train_function, compile=True),
    "torch.compile, fused AdamW": partial(create_bare_loop, compile_loss=True, fused=True),
}


def create_batches(model, rows, count):
    some = [
        model.create_batch(rows) | {"label": torch.randint(2, (rows,))}
        for _ in range(min(count, 50))
    ]
    return [some[i % len(some)] for i in range(count)]


def time_step_microseconds(network, rows, peers=None, *, rounds=3):
    model = network()
    contenders = {
        OURS: create_train_function(model, compile=True),
        BARE: create_bare_loop(network()),
        **(peers or {}),
    }
    first = create_batches(model, rows, 2)
    for train in contenders.values():
        train(first)
    seconds = time_contenders({BARE: partial(contenders[BARE], first)}, rounds=1)[BARE] / len(first)
    batches = create_batches(model, rows, max(2, round(ROUND_SECONDS / seconds)))
    best = time_contenders(
        {name: partial(x, batches) for name, x in contenders.items()}, rounds=rounds
    )
    return {name: 1e6 * total / len(batches) for name, total in best.items()}


def measure_tabular() -> Iterator[Result]:
    peers = {
        "torch.compile, fused AdamW": create_bare_loop(Tabular(), compile_loss=True, fused=True),
        "torch.compile, compiled AdamW": create_bare_loop(
            Tabular(), compile_loss=True, compile_update=True
        ),
    }
    figures = time_step_microseconds(Tabular, 256, peers, rounds=7)
    for title, names, target in [("a bare loop", [BARE], 3.5), ("torch.compile", peers, 2)]:
        shown = {name: figures[name] for name in (OURS, *names)}
        yield Result(f"tabular network, batch 256, beside {title}", "µs", shown, target)


def measure_overhead() -> Iterator[Result]:
    """Time the code that Inductor generates, as a share of whole calls of `train`."""
    from torch._inductor.output_code import CompiledFxGraph

    model = Tabular()
    train, batches = create_train_function(model, compile=True), create_batches(model, 256, 500)
    with mock.patch.object(
        CompiledFxGraph, "__call__", autospec=True, side_effect=CompiledFxGraph.__call__
    ) as calls:
        train(batches[:1])
    graph, kernel_seconds = calls.call_args.args[0], []
    run_kernel = graph.current_callable

    def time_kernel(inputs):
        start = time.perf_counter()
        outputs = run_kernel(inputs)
        kernel_seconds[-1] += time.perf_counter() - start
        return outputs

    shares = []
    with mock.patch.object(graph, "current_callable", time_kernel):
        for _ in range(5):
            kernel_seconds.append(0)
            seconds = time_contenders({OURS: partial(train, batches)}, rounds=1)[OURS]
            shares.append(100 * (1 - kernel_seconds[-1] / seconds))
    name = "tabular network, batch 256, share of the step outside the kernel"
    yield Result(name, "%", {OURS: statistics.median(shares)}, bound=MAX_OVERHEAD_PERCENT)


def compare_with_bare_loop(title, network, sizes=(32, 256, 8192)) -> Iterator[Result]:
    for rows in sizes:
        yield Result(
            f"{title}, batch {rows:,}", "µs", time_step_microseconds(network, rows), target=0
        )


def measure_other_sizes() -> Iterator[Result]:
    yield from compare_with_bare_loop("tabular network", Tabular, (32, 8192))


def measure_wide() -> Iterator[Result]:
    yield from compare_with_bare_loop("26 embeddings and layers of 256", Wide)


def measure_transformer() -> Iterator[Result]:
    yield from compare_with_bare_loop("small transformer", Transformer)


def measure_convolutional() -> Iterator[Result]:
    yield from compare_with_bare_loop("small convolutional network", Convolutional)


def time_first_step(stack):
    """Return the seconds of this process's first step, including the import of the compiler."""
    model, start = Tabular(), time.perf_counter()
    train = FIRST_STEP_STACKS[stack](model)
    train(create_batches(model, 256, 1))
    return time.perf_counter() - start


def time_first_step_in_new_process(stack, **environment):
    command = [sys.executable, __file__, "--first-step", stack]
    return float(subprocess.check_output(command, env=os.environ | environment))


def measure_cached_wait() -> Iterator[Result]:
    """Time the first step in two new processes for each stack. The first may fill the cache."""
    waits = {
        stack: min(time_first_step_in_new_process(stack) for _ in range(2))
        for stack in FIRST_STEP_STACKS
    }
    yield Result("tabular network, first step with cached kernels", "s", waits, bound=2)


def measure_compile_time() -> Iterator[Result]:
    """Time the first step in a new process, with a cold and then a warm kernel cache."""
    with tempfile.TemporaryDirectory() as cache:
        # torch keeps its precompiled headers in the temporary directory.
        environment = {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        waits = {x: time_first_step_in_new_process(OURS, **environment) for x in ("cold", "cached")}
    step = time_step_microseconds(Tabular, 256)
    for state, seconds in waits.items():
        yield Result(f"compiling the tabular network, {state}", "s", {OURS: seconds})
        steps = 1e6 * seconds / (step[BARE] - step[OURS])
        yield Result(f"steps until that has paid, {state}", "steps", {OURS: steps})


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--first-step"]:
        print(time_first_step(sys.argv[2]))
    else:
        main(
            measure_tabular,
            measure_overhead,
            measure_other_sizes,
            measure_wide,
            measure_transformer,
            measure_convolutional,
            measure_cached_wait,
            measure_compile_time,
        )
