import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import pytest
import torch
from processes import launch_ranks, run_on_ranks
from torch.utils.data import DataLoader, TensorDataset
from toys import (
    HookCallback,
    SampleDataset,
    assert_equal,
    call_at_step,
    create_batches,
    create_network,
    create_rows,
    fit,
)

from core_runner._loop import signals

pytestmark = pytest.mark.slow


def send_signal_to_job(number):
    """Signal from another process, since a worker exits on a SIGTERM from its parent."""
    subprocess.run(["sh", "-c", f"kill -{number:d} 0"], check=False)
    time.sleep(0.3)  # A worker that died would be noticed by now.


def train(logdir, *numbers, workers=2, loader="train"):
    """Signals reach the workers too, in the middle of the third batch."""

    def send(runner):
        if runner.loader_key == loader and next(counter) == 3:
            for number in numbers:
                send_signal_to_job(number)

    counter = iter(range(1, 999))
    data = DataLoader(SampleDataset(32, augment=True), 4, shuffle=True, num_workers=workers)
    try:
        runner = fit(
            {"train": data, "valid": data},
            model=create_network(),
            callbacks=[HookCallback(batch_start=send)],
            logdir=logdir,
            resume="auto",
        )
    except KeyboardInterrupt:
        return "KeyboardInterrupt"
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert data.worker_init_fn is None
    return runner.model.state_dict(), runner.epoch_metrics


@pytest.mark.parametrize(
    ("numbers", "ending"),
    [
        ([signal.SIGTERM], ([None], [-signal.SIGTERM])),
        ([signal.SIGTERM, signal.SIGTERM], ([None], [-signal.SIGTERM])),
        ([signal.SIGINT], (["KeyboardInterrupt"], [0])),
    ],
)
def test_signal_finishes_step_and_saves(numbers, ending, tmp_path):
    assert launch_ranks(0, train, tmp_path / "a", *numbers) == ending
    assert torch.load(tmp_path / "a/checkpoints/last", weights_only=True)["step"] == 3
    assert_equal(run_on_ranks(0, train, tmp_path / "a"), run_on_ranks(0, train, tmp_path / "b"))


def interrupt_validation(logdir):
    return train(logdir, signal.SIGTERM, loader="valid")


def test_signal_does_not_wait_for_validation_pass(tmp_path):
    assert launch_ranks(0, interrupt_validation, tmp_path / "a")[1] == [-signal.SIGTERM]
    saved = torch.load(tmp_path / "a/checkpoints/last", weights_only=True)
    assert list(saved["epoch_metrics"]) == ["train"]
    assert_equal(run_on_ranks(0, train, tmp_path / "a"), run_on_ranks(0, train, tmp_path / "b"))


def test_second_sigint_exits_immediately(tmp_path):
    assert run_on_ranks(0, train, tmp_path, signal.SIGINT, signal.SIGINT) == ["KeyboardInterrupt"]
    assert not list((tmp_path / "checkpoints").iterdir())


def interrupt_while_peer_is_blocked(logdir):
    def press_twice():
        for _ in range(2):
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)

    def diverge(runner):
        if runner.rank == 0:
            threading.Thread(target=press_twice).start()
        else:  # Until rank 0 has exited.
            with suppress(RuntimeError):
                torch.distributed.recv(torch.zeros(1), 0)
            os._exit(0)

    signals._EXIT_TIMEOUT_SECONDS = 0.2
    fit(DataLoader(SampleDataset(16), 2), callbacks=[call_at_step(1, diverge)], logdir=logdir)


def test_second_sigint_ends_rank_blocked_in_collective(tmp_path):
    assert launch_ranks(2, interrupt_while_peer_is_blocked, tmp_path)[1] == [128 + signal.SIGINT, 0]


class SequentialLoader:
    """Starts the second loader's workers in mid-pass."""

    def __init__(self, *loaders):
        self.flattened = list(loaders)

    def __iter__(self):
        for loader in self.flattened:
            yield from loader


def send_signal_at_worker_start(logdir):
    def arm(_):
        os.register_at_fork(after_in_child=lambda: os.killpg(0, signal.SIGTERM))

    loader = SequentialLoader(create_batches(4), DataLoader(SampleDataset(8), 4, num_workers=1))
    fit(loader, callbacks=[call_at_step(1, arm)], logdir=logdir)


def send_signal_to_preexisting_workers(logdir):
    loader = DataLoader(SampleDataset(16), 4, num_workers=1, persistent_workers=True)
    next(iter(loader))
    fit(
        loader,
        callbacks=[call_at_step(2, lambda _: send_signal_to_job(signal.SIGTERM))],
        logdir=logdir,
    )


@pytest.mark.parametrize(
    "scenario", [send_signal_at_worker_start, send_signal_to_preexisting_workers]
)
def test_workers_survive_whenever_they_were_started(scenario, tmp_path):
    assert launch_ranks(0, scenario, tmp_path)[1] == [-signal.SIGTERM]
    assert torch.load(tmp_path / "checkpoints/last", weights_only=True)["step"] == 2


def train_with_spawned_workers(logdir):
    loader = DataLoader(
        TensorDataset(*create_rows(8)), 4, num_workers=1, multiprocessing_context="spawn"
    )
    context = loader.multiprocessing_context
    return fit(loader, logdir=logdir).step, loader.multiprocessing_context is context


def test_workers_can_be_spawned(tmp_path):
    assert run_on_ranks(0, train_with_spawned_workers, tmp_path) == [(2, True)]


class BlockingDataset(SampleDataset):
    def __getitem__(self, index):
        time.sleep(60 if index > 3 else 0)
        return super().__getitem__(index)


def terminate_a_worker(logdir):
    def terminate(_):
        [worker] = torch.multiprocessing.active_children()
        worker.terminate()
        worker.join(10)
        codes.append(worker.exitcode)

    codes, loader = [], DataLoader(BlockingDataset(8), 4, num_workers=1)
    fit(loader, max_steps=1, logdir=logdir, callbacks=[HookCallback(step_end=terminate)])
    return codes


def test_training_process_can_still_end_its_workers(tmp_path):
    assert run_on_ranks(0, terminate_a_worker, tmp_path) == [[0]]
