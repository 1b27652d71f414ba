"""What needs both CUDA and a process of its own: process groups, and a failed device assertion."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from core_runner import init_distributed
from device_jobs import BATCHES_PER_EPOCH, Tabular, assert_resumes_exactly, train_job
from support import run_forked, run_ranks

pytestmark = pytest.mark.usefixtures("cuda", "default_algorithms")


def build_sharded_model():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(Tabular())


STRATEGIES = {
    "DDP": {},
    "DDP, captured": {"compile": True, "cuda_graph": True},
    "FSDP2": {"build_model": build_sharded_model, "precision": "bf16"},
    "FSDP2, background saves": {
        "build_model": build_sharded_model,
        "precision": "fp16",
        "background_saves": True,
    },
}


def resume_with_nccl(strategy, logdir):
    init_distributed()
    assert_resumes_exactly(partial(train_job, "cuda", **STRATEGIES[strategy]), logdir)
    return dist.get_backend()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank_resumes_exactly_with_nccl(strategy, tmp_path):
    assert run_ranks(1, resume_with_nccl, strategy, tmp_path) == ["nccl"]


def resume_with_gloo(logdir, options):
    dist.init_process_group("gloo")
    train = partial(train_job, "cuda:0", precision="bf16", accumulate=2, **options)
    assert_resumes_exactly(train, logdir, stop_step=4)
    return train().model.table.weight.detach().cpu()


@pytest.mark.parametrize("strategy", ["DDP", "DDP, captured"])
def test_two_ranks_on_one_device_resume_exactly_with_gloo(strategy, tmp_path):
    assert torch.equal(*run_ranks(2, resume_with_gloo, tmp_path, STRATEGIES[strategy]))


def train_on_an_id_out_of_range(logdir, options):
    class Corrupt:
        def on_batch_start(self, runner):
            if runner.step == BATCHES_PER_EPOCH + 2:
                runner.batch["features"] = runner.batch["features"] + 1000

    train_job("cuda", logdir=logdir, callbacks=[Corrupt()], **options)


@pytest.mark.parametrize("strategy", ["DDP", "DDP, captured"], ids=["eager", "captured"])
def test_id_out_of_range_fails_and_leaves_a_usable_checkpoint(strategy, tmp_path):
    options = STRATEGIES[strategy]
    assert run_forked(train_on_an_id_out_of_range, tmp_path, options) not in (0, None)
    runner = train_job("cuda", logdir=tmp_path, **options)
    assert runner.resumed_from.name.endswith(f"step-{BATCHES_PER_EPOCH}.pt")
    assert torch.equal(runner.model.table.weight, train_job("cuda", **options).model.table.weight)
