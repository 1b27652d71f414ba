"""Compiled runs on two ranks."""

import os

import torch
from compiling import (
    _kernels,  # noqa: F401
    assert_matches_eager,
    record_kernels,
)
from processes import run_on_ranks
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from toys import create_batches, create_network, fit

from core_runner import SupervisedRunner, init_distributed


class Centered(nn.Module):
    """Its output depends on a buffer, which rank 0 must broadcast before each forward."""

    def __init__(self):
        super().__init__()
        self.layers = create_network()
        self.register_buffer("center", torch.zeros(4))

    def forward(self, x):
        self.center.lerp_(x.mean(0), 0.5)
        return self.layers(x - self.center)


class PrintingOnRankOne(SupervisedRunner):
    def handle_batch(self, batch):
        if self.rank == 1:
            print("rank 1")
        return super().handle_batch(batch)


def train(model, **options):
    rank = int(os.environ["RANK"])
    loaders = {"train": create_batches(*[(4, 3, 4, 5, 4), (6, 4)][rank], seed=rank)}
    optimizer = optim.Adam(model.parameters(), eps=0.1)
    options = {"clip_grad_norm": 0.1, "divided": ["train"], **options}
    return fit(loaders, model=model, optimizer=optimizer, **options)


def compare_with_eager():
    init_distributed()
    is_rank_zero = os.environ["RANK"] == "0"
    with record_kernels(is_real=False) as graphs:
        runner, _ = assert_matches_eager(lambda **x: train(Centered(), accumulate=2, **x))
        assert len(graphs) == 2
        assert_matches_eager(
            lambda **x: train(Centered(), runner=PrintingOnRankOne(device="cpu"), **x)
        )

        assert_matches_eager(
            lambda **x: train(fully_shard(nn.Linear(4, 1).apply(_fill)), **x),
            eager=["a sharded model"] if is_rank_zero else (),
        )
    return runner.model.state_dict()


def _fill(module):
    for parameter in module.parameters():
        nn.init.constant_(parameter, 0.5)


def test_ranks_match_eager_ranks_and_each_other():
    first, second = run_on_ranks(2, compare_with_eager)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
