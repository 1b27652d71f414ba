"""The run that `samples/format-1.pt` is a checkpoint of, at step 6. Neither may ever change."""

import torch
import torchmetrics
from torch.utils.data import DataLoader
from toys import SampleDataset, ShufflingLoader, Trace, create_linear_model, fit

from core_runner import EarlyStoppingCallback


def train_sample(**options):
    model, trace = create_linear_model(), Trace()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    runner = fit(
        {
            "train": DataLoader(SampleDataset(16, augment=True), 4, shuffle=True),
            "valid": ShufflingLoader(6, 4),
        },
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        scheduler_interval="step",
        metrics={"mae": torchmetrics.MeanAbsoluteError()},
        callbacks=[trace, EarlyStoppingCallback(3, "valid", "loss", minimize=True)],
        num_epochs=2,
        **options,
    )
    return runner, trace
