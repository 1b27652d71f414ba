"""Workers ignore a SIGTERM to the whole job, and the processes that they start do not."""

import multiprocessing
import os
import signal
import subprocess
import time

import pytest
import torch
from processes import launch_ranks, run_on_ranks
from torch.utils.data import DataLoader, TensorDataset
from toys import HookCallback, SampleDataset, call_at_step, create_rows, fit

pytestmark = pytest.mark.slow


class ProcessStartingDataset(SampleDataset):
    def __getitem__(self, index):
        program = subprocess.Popen(["sleep", "20"])
        program.terminate()
        if not (fork := os.fork()):
            time.sleep(20)
            os._exit(0)
        time.sleep(0.1)
        os.kill(fork, signal.SIGTERM)
        codes = [program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])]
        return super().__getitem__(index) | {"codes": torch.tensor(codes)}


def collect_child_exit_codes(logdir):
    codes = []
    recorder = HookCallback(batch_end=lambda runner: codes.extend(runner.batch["codes"].tolist()))
    fit(DataLoader(ProcessStartingDataset(1), num_workers=1), callbacks=[recorder], logdir=logdir)
    return codes


def test_worker_can_terminate_its_child_processes(tmp_path):
    assert run_on_ranks(0, collect_child_exit_codes, tmp_path) == [[[-signal.SIGTERM] * 2]]


def signal_job_with_forkserver(logdir):
    def send(_):
        [worker] = multiprocessing.active_children()
        os.killpg(0, signal.SIGTERM)
        worker.join(0.5)
        assert worker.is_alive()

    multiprocessing.set_start_method("forkserver", force=True)
    loader = DataLoader(TensorDataset(*create_rows(40)), 2, num_workers=1)
    fit(loader, callbacks=[call_at_step(1, send)], logdir=logdir)


def test_sigterm_with_forkserver_saves_checkpoint(tmp_path):
    assert launch_ranks(0, signal_job_with_forkserver, tmp_path)[1] == [-signal.SIGTERM]
    assert torch.load(tmp_path / "checkpoints/last", weights_only=True)["step"] == 1
