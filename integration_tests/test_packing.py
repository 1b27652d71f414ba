"""Packed and bucketed batches under the runner, with resumes and uneven or changing ranks."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from collation_facade import BucketedLoader, PackedLoader
from core_runner import Runner
from io_petastorm_adaptor import ParquetLoader
from support import run_ranks

# Tokens count up from 1. Later documents are longer, so that ranks get uneven numbers of batches.
ENDS = np.cumsum(1 + np.arange(300) // 20)
DOCUMENTS = [{"input_ids": ids.tolist()} for ids in np.split(np.arange(ENDS[-1]) + 1, ENDS[:-1])]
WRAPPERS = {
    "packed": lambda inner: PackedLoader(inner, 4, 8),
    "bucketed": lambda inner: BucketedLoader(inner, 16),
}


class TokenRecorder(Runner):
    def __init__(self, device):
        torch.manual_seed(0)
        super().__init__(torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout()), device)
        self.seen = []

    def handle_batch(self, batch):
        return self.model(batch["input_ids"][..., None] / int(ENDS[-1])).square().mean()

    def on_batch_end(self, runner):
        self.seen += [token for token in self.batch["input_ids"].flatten().tolist() if token]


def train(loader, device, **options):
    runner = TokenRecorder(device)
    runner.train(
        loaders={"train": loader},
        optimizer=torch.optim.SGD(runner.model.parameters(), lr=0.1),
        verbose=False,
        **options,
    )
    return runner


def run_stage(directory, device, max_steps):
    return {
        name: train(
            wrap(ParquetLoader(directory / "documents.parquet", 16, ragged=["input_ids"])),
            device,
            num_epochs=1,
            max_steps=max_steps,
            logdir=directory / name,
            resume="auto",
        ).seen
        for name, wrap in WRAPPERS.items()
    }


@pytest.mark.slow
def test_every_token_comes_once_across_uneven_and_changing_ranks(tmp_path, ranks_device):
    pq.write_table(pa.Table.from_pylist(DOCUMENTS), tmp_path / "documents.parquet")
    # At step 50, the first of two ranks has run out of batches and the second has not.
    results = run_ranks(2, run_stage, tmp_path, ranks_device, 50)
    results += run_ranks(3, run_stage, tmp_path, ranks_device, None)
    for name in WRAPPERS:
        assert all(result[name] for result in results)
        seen = [token for result in results for token in result[name]]
        assert sorted(seen) == list(range(1, ENDS[-1] + 1))


def to_lists(samples):
    return {"input_ids": [sample["input_ids"] for sample in samples]}


@pytest.mark.parametrize("name", WRAPPERS)
def test_around_a_shuffled_dataloader_a_run_resumes_bit_for_bit(name, tmp_path, device):
    def run(max_steps, **options):
        inner = DataLoader(DOCUMENTS[:100], 16, shuffle=True, collate_fn=to_lists)
        return train(WRAPPERS[name](inner), device, max_steps=max_steps, **options)

    uninterrupted = run(40)
    head, rest = (run(steps, logdir=tmp_path, resume="auto") for steps in (25, 40))
    assert head.seen + rest.seen == uninterrupted.seen
    torch.testing.assert_close(
        rest.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0
    )
