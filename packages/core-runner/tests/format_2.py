"""The run on two ranks that the samples of format 2 are checkpoints of, at step 3.

`format-2.pt` has the full model, and `format-2-sharded/` sharded. None of them may ever change.
"""

from pathlib import Path

import torch
import torchmetrics
from sharded import get_rank_and_size, shard
from torch import nn
from torch.utils.data import DataLoader
from toys import SampleDataset, ShufflingLoader, Trace, fit

from core_runner import EMACallback

SAMPLES = Path(__file__).with_name("samples")


def train_sample(*, sharded, **options):
    model, trace = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1)), Trace()
    for parameter in model.parameters():  # A frozen weight must be the same with any torch.
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) / 16
    model[0].bias.requires_grad_(False)
    model = shard(model) if sharded else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    runner = fit(
        {
            "train": DataLoader(SampleDataset(8), 2, shuffle=True),
            "valid": ShufflingLoader(6, 2, get_rank_and_size()),
        },
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        scheduler_interval="step",
        metrics={"mae": torchmetrics.MeanAbsoluteError()},
        callbacks=[trace, EMACallback(0.5)],
        num_epochs=2,
        save_frozen=False,
        **options,
    )
    return runner, trace
