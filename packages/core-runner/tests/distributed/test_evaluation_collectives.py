"""Evaluation on ranks with different batch counts, when the step contains a collective."""

import pytest
import torch
import torch.distributed as dist
from processes import run_on_ranks
from torch.nn.functional import mse_loss
from toys import HookCallback, create_batches, create_linear_model

from core_runner import Runner, init_distributed


class Reducing(Runner):
    def handle_batch(self, batch):
        dist.all_reduce(torch.ones(1))
        loss = mse_loss(self.model(batch[0]), batch[1])
        return loss + 2 * self.model(batch[0]).square().mean()


def evaluate_uneven_shards():
    init_distributed("cpu")
    data, runner = create_batches(2, 3, 4, 1), Reducing(create_linear_model(), "cpu")
    expected = runner.handle_batch([torch.cat(x) for x in zip(*data, strict=True)]).item()
    for first_count in (0, 1, 4):
        share, seen = data[first_count:] if dist.get_rank() else data[:first_count], []
        recorder = HookCallback(batch_end=seen.append)
        metrics = runner.evaluate_loader(share, divided=True, callbacks=[recorder])
        assert metrics["loss"] == pytest.approx(expected)
        assert len(seen) == len(share)


@pytest.mark.slow
def test_exhausted_rank_joins_collectives_without_changing_metrics():
    run_on_ranks(2, evaluate_uneven_shards)
