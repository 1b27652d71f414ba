"""The models of the training benchmarks. Each has a method that creates a batch."""

import torch
from torch import nn

from core_runner import SupervisedRunner

CRITERION = nn.CrossEntropyLoss()
MAX_NORM = 1.0


class Tabular(nn.Module):
    """13 numbers and 6 embeddings, with batch norm, dropout and three layers."""

    inputs = ("dense", "ids")
    tables, table_rows, table_width, width = 6, 500, 8, 64

    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList(
            nn.Embedding(self.table_rows, self.table_width) for _ in range(self.tables)
        )
        self.norm = nn.BatchNorm1d(13)
        self.top = nn.Sequential(
            nn.Linear(13 + self.tables * self.table_width, self.width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(self.width, self.width),
            nn.ReLU(),
            nn.Linear(self.width, 2),
        )

    def forward(self, dense, ids):
        ids = ids % self.table_rows
        embedded = (table(ids[:, i]) for i, table in enumerate(self.embeddings))
        return self.top(torch.cat([self.norm(dense), *embedded], 1))

    def create_batch(self, rows):
        return {"dense": torch.rand(rows, 13), "ids": torch.randint(10**6, (rows, self.tables))}


class Wide(Tabular):
    """26 embeddings of 2,000 rows, and layers of 256."""

    tables, table_rows, table_width, width = 26, 2000, 16, 256


class Transformer(nn.Module):
    """Two layers of width 32 that classify 16 tokens."""

    inputs = ("tokens",)

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(1000, 32), nn.Parameter(torch.randn(16, 32))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(32, 2)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens) + self.positions).mean(1))

    def create_batch(self, rows):
        return {"tokens": torch.randint(1000, (rows, 16))}


class Convolutional(nn.Sequential):
    """Two convolutions over images of 16 by 16 pixels."""

    inputs = ("image",)

    def __init__(self):
        super().__init__(
            *self._build_block(3, 8), *self._build_block(8, 16), nn.Flatten(), nn.Linear(256, 2)
        )

    @staticmethod
    def _build_block(before, after):
        convolution = nn.Conv2d(before, after, 3, padding=1)
        return convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    def forward(self, image):
        return super().forward(image)

    def create_batch(self, rows):
        return {"image": torch.randn(rows, 3, 16, 16)}


def create_train_function(model, **options):
    """Return a function that trains `model` on batches with the runner."""
    runner = SupervisedRunner(model, "cpu", input_key=model.inputs, input_target_key="label")
    optimizer = torch.optim.AdamW(model.parameters())
    options |= {"criterion": CRITERION, "optimizer": optimizer, "clip_grad_norm": MAX_NORM}
    return lambda batches: runner.train(loaders={"train": batches}, verbose=False, **options)


def create_bare_loop(model, *, compile_loss=False, compile_update=False, fused=None):
    """Return a hand-written training loop, with the requested use of `torch.compile`."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def loss_of(batch):
        return CRITERION(model(*[batch[key] for key in model.inputs]), batch["label"])

    def update():
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()

    loss_of = torch.compile(loss_of) if compile_loss else loss_of
    update = torch.compile(update) if compile_update else update

    def train(batches):
        for batch in batches:
            optimizer.zero_grad()
            loss_of(batch).backward()
            update()

    return train
