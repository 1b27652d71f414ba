"""Starting and ending the process group, under the launchers that clusters have."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from processes import launch_ranks, run_on_ranks
from torch.utils.data import DataLoader
from toys import HookCallback, SampleDataset, fit

from core_runner import Runner
from core_runner._distributed import launch as launching
from core_runner._distributed.launch import init_distributed


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_without_torchrun_are_refused(variable, monkeypatch):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(RuntimeError, match=r"4 processes.*torchrun.*WORLD_SIZE=1"):
        fit()
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert fit().step == 4


def test_batch_script_that_starts_one_process_trains(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert not init_distributed()
    assert fit().step == 4


def test_default_gpu_is_local_rank_or_current_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert Runner().device == torch.device("cuda:3")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert Runner().device == torch.device("cuda:1")


def wait_for_a_slow_rank():
    assert init_distributed("cpu")
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    slow = HookCallback(epoch_start=lambda runner: time.sleep(2 * runner.rank))
    with pytest.raises(RuntimeError, match=r"Timed out waiting 1000ms|closed by peer") as caught:
        fit(DataLoader(SampleDataset(8), 2), callbacks=[slow])
    os._exit(7 if "Timed out" in str(caught.value) else 0)


@pytest.mark.slow
def test_cpu_groups_inherit_timeout():
    assert launch_ranks(2, wait_for_a_slow_rank)[1][0] == 7


def exit_as_under_nccl():
    """Rank 1 exits alone, and rank 0 after rank 1's timeout. Then both exit together."""
    farewells, ended = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("atexit.register", lambda *call: farewells.append(call))
        init_distributed("cpu")
        function, store = farewells[-1]
        patch.setattr(dist, "get_backend", lambda: "nccl")
        patch.setattr(dist, "destroy_process_group", lambda: ended.append(True))
        patch.setattr(launching, "_EXIT_TIMEOUT_SECONDS", 0.1)
        for leaving in (1, 0):
            if dist.get_rank() == leaving:
                function(store)
            dist.barrier()
        assert not ended
        patch.setattr(launching, "_EXIT_TIMEOUT_SECONDS", 30)
        function(store)
    return ended


@pytest.mark.slow
def test_rank_that_exits_alone_does_not_wait_for_nccl():
    assert run_on_ranks(2, exit_as_under_nccl) == [[True]] * 2
