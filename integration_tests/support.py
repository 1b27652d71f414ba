"""Helpers that run real processes, each with a timeout."""

import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TIME_LIMIT = 120

# Children fork from a server that has imported these modules, which saves seconds for each child.
PACKAGES = [path.parent.name for path in sorted(ROOT.glob("packages/*/src/*/__init__.py"))]
PRELOADED_MODULES = ["torch._dynamo", "pyarrow.dataset", "pytest", *PACKAGES]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(PRELOADED_MODULES)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def fork_process(function, *args):
    """Run a module-level function in a new process. Kill it and its workers on exit."""
    strict = torch.are_deterministic_algorithms_enabled()
    stand_in = "stand_in_device" in sys.modules
    process = PROCESSES.Process(target=_run_job, args=(strict, stand_in, function, args))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _run_job(deterministic, stand_in, function, args):
    os.setsid()
    # Loader workers would inherit the fork server as their start method, unlike in a script.
    multiprocessing.set_start_method(None, force=True)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    warnings.filterwarnings("ignore", module="torch._inductor")  # Advice on tuning, on CUDA.
    torch.set_num_threads(1)
    if deterministic:  # The call imports much of torch's compiler.
        torch.use_deterministic_algorithms(True)
    if stand_in:
        importlib.import_module("stand_in_device")
    function(*args)


def run_forked(function, *args):
    """Run a module-level function in a new process. Return its exit code, or None on timeout."""
    with fork_process(function, *args) as process:
        process.join(TIME_LIMIT)
        return process.exitcode


@contextmanager
def start_command(*command, **options):
    """Start a command with captured output, and terminate it on exit."""
    with subprocess.Popen(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # Unlike SIGKILL, this lets torchrun end its ranks.


def read_output(process):
    printed, _ = process.communicate(timeout=TIME_LIMIT)
    assert process.returncode == 0, printed
    return printed


def run_python(*arguments, **options):
    with start_command(sys.executable, *arguments, **options) as process:
        return read_output(process)


def run_ranks(world_size, function, *args):
    """Call a module-level function in one process a rank, with torchrun's environment.

    Returns the ranks' results in order. A rank that fails or hangs fails the test.
    """
    with tempfile.TemporaryDirectory() as directory:
        results = [Path(directory, str(rank)) for rank in range(world_size)]
        port = find_free_port()
        with ExitStack() as running:
            ranks = [
                running.enter_context(
                    fork_process(_run_rank, rank, world_size, port, path, function, args)
                )
                for rank, path in enumerate(results)
            ]
            deadline = time.monotonic() + TIME_LIMIT
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
            exit_codes = [process.exitcode for process in ranks]
        assert exit_codes == [0] * world_size, f"the ranks ended with {exit_codes} (None: hung)"
        return [torch.load(path, weights_only=False) for path in results]


def _run_rank(rank, world_size, port, path, function, args):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    torch.save(function(*args), path)


def assert_bit_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
