"""A job that uses all five packages, and only arguments that release 0.2 has.

Each directory `samples/run-RELEASE` holds its data, and the `logdir` that this release left when it
stopped at `STOP_STEP`. Those files must never change.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from callbacks_periodic import PeriodicLoaderCallback
from collation_facade import PackedLoader, ParameterSchedulerContainer, TensorLoader
from core_runner import EMACallback, Runner
from io_petastorm_adaptor import ParquetLoader
from loaders_combined import CombinedLoader

STOP_STEP = 17  # In the second of three epochs.


class CountingDataset(Dataset):
    """Declares a call counter. Its rows do not depend on it, since release 0.2 ignores it."""

    def __init__(self):
        self.call_count = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.call_count += 1
        return {"input_ids": torch.full((4,), 1000 + index)}

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


class RecordingRunner(Runner):
    """Records the tokens of each step, and stops at `stop_step`."""

    def __init__(self, stop_step):
        model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 1))
        super().__init__(model, "cpu")
        self.stop_step, self.tokens = stop_step, []

    def handle_batch(self, batch):
        tokens = batch["input_ids"].flatten()
        if self.is_train_loader:
            self.tokens.append(tokens.tolist())
        return (self.model(tokens[:, None] / 1000) - 1).square().mean()

    def on_step_end(self, runner):
        if self.step == self.stop_step:
            self.request_stop()


def train(directory, stop_step=None, **options):
    """Train on `directory / "documents.parquet"`, and return the runner."""
    torch.manual_seed(0)
    documents = ParquetLoader(
        directory / "documents.parquet", 4, ragged=["input_ids"], shuffle=True
    )
    rows = {"input_ids": torch.arange(2000, 2048).view(12, 4)}
    children = [
        PackedLoader(documents, 2, 8),
        TensorLoader(rows, 2, shuffle=True),
        DataLoader(CountingDataset(), 2, shuffle=True),
    ]
    runner = RecordingRunner(stop_step)
    optimizer = torch.optim.SGD(runner.model.parameters(), 0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    runner.train(
        loaders={
            "train": CombinedLoader(children, "weighted", weights=[2, 1, 1], num_batches=12),
            "valid": TensorLoader(rows, 4),
        },
        optimizer=optimizer,
        scheduler=ParameterSchedulerContainer([scheduler]),
        scheduler_interval="step",
        callbacks=[EMACallback(0.5), PeriodicLoaderCallback("valid", "loss", valid=2)],
        num_epochs=3,
        verbose=False,
        **options,
    )
    return runner
