"""Small training jobs whose kernels are nondeterministic on a GPU unless that is turned off."""

import torch
from torch import nn

from collation_facade import TensorLoader
from core_runner import SupervisedRunner
from support import assert_bit_equal

BATCHES_PER_EPOCH = 6  # The last one is short.


class Tabular(nn.Module):
    def __init__(self, *, dropout=0.1, sparse=False):
        super().__init__()
        self.table = nn.Embedding(50, 8, sparse=sparse)
        self.top = nn.Sequential(nn.BatchNorm1d(24), nn.Dropout(dropout), nn.Linear(24, 2))

    def forward(self, ids):
        return self.top(self.table(ids).flatten(1))


class Convolutional(nn.Sequential):
    def __init__(self):
        first = nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()
        super().__init__(*first, nn.Conv2d(16, 2, 3, 2))

    def forward(self, images):
        return super().forward(images).mean((2, 3))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 64), nn.Linear(64, 2)
        self.layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids)).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, 2, dropout=0.3, batch_first=True), nn.Linear(32, 2)

    def forward(self, features):
        return self.head(self.lstm(features)[0][:, -1])


# A model's class, a function from a row count to inputs, and the batch size.
JOBS = {
    "tabular": (Tabular, lambda row_count: torch.randint(50, (row_count, 3)), 200),
    "convolutional": (Convolutional, lambda row_count: torch.randn(row_count, 3, 32, 32), 30),
    "transformer": (Transformer, lambda row_count: torch.randint(50, (row_count, 512)), 8),
    "recurrent": (Recurrent, lambda row_count: torch.randn(row_count, 12, 8), 30),
}


def build_loader(job="tabular"):
    _, generate_features, batch_size = JOBS[job]
    row_count = batch_size * BATCHES_PER_EPOCH - batch_size // 4
    rows = {"features": generate_features(row_count), "targets": torch.randint(2, (row_count,))}
    return TensorLoader(rows, batch_size, shuffle=True)


def train_job(
    device,
    job="tabular",
    *,
    build_model=None,
    build_optimizer=torch.optim.AdamW,
    runner_class=SupervisedRunner,
    validate=False,
    **options,
):
    """Train for three epochs with clipping and a scheduler. With a `logdir`, resume from it."""
    torch.manual_seed(0)
    model = (build_model or JOBS[job][0])().to(device)
    loaders = {"train": build_loader(job)} | ({"valid": build_loader(job)} if validate else {})
    optimizer, runner = build_optimizer(model.parameters(), lr=0.01), runner_class(model, device)
    defaults = {
        "loaders": loaders,
        "criterion": nn.CrossEntropyLoss(),
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30),
        "scheduler_interval": "step",
        "num_epochs": 3,
        "clip_grad_norm": 0.5,
        "deterministic": True,
        "resume": "auto" if "logdir" in options else None,
    }
    runner.train(optimizer=optimizer, **defaults | options)
    return runner


def copy_to_cpu(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()


def collect_results(runner):
    moments = runner.optimizer.state_dict()["state"]
    return {
        "weights": {name: copy_to_cpu(x) for name, x in runner.model.state_dict().items()},
        "moments": {i: {k: copy_to_cpu(x) for k, x in moments[i].items()} for i in moments},
        "metrics": runner.epoch_metrics,
        "step": runner.step,
    }


def assert_resumes_exactly(train, logdir, stop_step=8):
    """`train(**options)` gives the same results whether or not it is stopped in mid-epoch."""
    expected = collect_results(train())
    assert train(logdir=logdir, max_steps=stop_step).step < expected["step"]
    assert_bit_equal(collect_results(train(logdir=logdir)), expected)


def find_notes(capsys):
    """Return the runner's messages about `compile` and `cuda_graph` since the last call."""
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if line.startswith(("compile=True", "cuda_graph=True"))]
