"""Real processes, forked from a server that has imported torch once."""

import multiprocessing
import os
import signal
import socket
import tempfile
import time
import warnings
from pathlib import Path

import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torchmetrics", "pytest", "core_runner"]
)
TIMEOUT_SECONDS = 240


def launch_ranks(size, function, *args):
    """Return results and exit codes of `function` on `size` ranks. 0 is one plain process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, str(rank)) for rank in range(size or 1)]
        processes = [
            CONTEXT.Process(target=_run_rank, args=(rank, size, port, path, function, args))
            for rank, path in enumerate(paths)
        ]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        return [torch.load(x, weights_only=False) if x.exists() else None for x in paths], codes


def run_on_ranks(size, function, *args):
    results, codes = launch_ranks(size, function, *args)
    assert set(codes) == {0}, f"the processes ended with {codes}, where None means a hang"
    return results


def _run_rank(rank, size, port, path, function, args):
    if size:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.setpgid(0, 0)  # A test may signal this process with its workers, and nothing else.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This (process .* multi-threaded|DataLoader will create)")
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # From torchdata.
    torch.set_num_threads(1)
    torch.save(function(*args), path)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
