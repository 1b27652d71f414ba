"""Packed corpora, mixed by weight under the runner, while ranks, weights and corpora change."""

import os
import threading
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from collation_facade import BucketedLoader, PackedLoader
from core_runner import Runner
from io_petastorm_adaptor import ParquetLoader
from loaders_combined import CombinedLoader
from support import assert_bit_equal, run_ranks

# Each corpus's first token and number of documents. All tokens differ, and 0 is padding.
CORPORA = {"web": (1, 120), "books": (10_001, 120), "code": (20_001, 120), "tiny": (30_001, 14)}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpora")
    for name, (first, documents) in CORPORA.items():
        ends = np.random.default_rng(first).integers(1, 16, documents).cumsum()
        texts = np.split(np.arange(first, first + ends[-1]), ends[:-1])
        pq.write_table(pa.table({"input_ids": texts}), directory / name, row_group_size=10)
    return directory


def read_tokens(directory, name):
    return pq.read_table(directory / name)["input_ids"].combine_chunks().flatten().to_pylist()


class TokenRecorder(Runner):
    def __init__(self, device):
        torch.manual_seed(0)
        super().__init__(torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout()), device)
        self.steps = []

    def handle_batch(self, batch):
        return self.model(batch["input_ids"].reshape(-1, 1) / 1e4).square().mean()

    def on_batch_end(self, runner):
        self.steps.append([x for x in self.batch["input_ids"].flatten().tolist() if x])


def train(directory, logdir, device, weights, max_steps):
    def create_child(name):
        documents = ParquetLoader(directory / name, 4, shuffle=True, ragged=["input_ids"])
        return BucketedLoader(documents, 16) if name == "books" else PackedLoader(documents, 16, 1)

    mixed = CombinedLoader(
        {name: create_child(name) for name in weights}, "weighted", weights=weights, num_batches=10
    )
    runner = TokenRecorder(device)
    optimizer = torch.optim.SGD(runner.model.parameters(), lr=0.01)
    with warnings.catch_warnings(record=True) as reports:
        warnings.filterwarnings("always", "the mixture has changed")
        runner.train(
            loaders={"train": mixed},
            optimizer=optimizer,
            max_steps=max_steps,
            logdir=logdir,
            resume=logdir and "auto",
            verbose=False,
        )
    return runner.steps, [str(report.message) for report in reports], runner.model.state_dict()


def test_mixture_resumes_bit_for_bit(corpora, tmp_path, device):
    weights = {"web": 2, "books": 1, "tiny": 2}
    whole, _, expected = train(corpora, None, device, weights, 25)
    steps = []
    for max_steps in (3, 10, 17, 25):
        more, _, actual = train(corpora, tmp_path, device, weights, max_steps)
        steps += more
    assert steps == whole
    assert_bit_equal(actual, expected)


@pytest.mark.parametrize("end", [{"max_steps": 3}, {"num_epochs": 1}], ids=str)
@pytest.mark.parametrize("options", [{}, {"mode": "weighted", "num_batches": 5}], ids=str)
def test_no_thread_outlives_the_run(corpora, device, options, end):
    class AnyBatch(TokenRecorder):
        on_batch_end = None

        def count_items(self, batch):
            return 1

        def handle_batch(self, batch):
            return self.model(torch.ones(1, device=self.device)).sum()

    before, runner = set(threading.enumerate()), AnyBatch(device)
    children = [ParquetLoader(corpora / x, 4, ragged=["input_ids"]) for x in ("web", "books")]
    mixed = CombinedLoader(children, **options)
    optimizer = torch.optim.SGD(runner.model.parameters())
    runner.train(loaders={"train": mixed}, optimizer=optimizer, verbose=False, **end)
    assert set(threading.enumerate()) <= before


@pytest.mark.slow
def test_every_token_comes_once_as_the_mixture_changes(corpora, tmp_path, ranks_device):
    stages = [
        (2, {"web": 3, "books": 1, "tiny": 2}, 13, 0),
        (3, {"web": 1, "books": 1, "code": 1, "tiny": 1}, 24, 1),
        (1, {"web": 1, "books": 1, "code": 1}, 240, 1),
    ]
    seen, done = [], 0
    for world_size, weights, max_steps, reported in stages:
        ranks = run_ranks(world_size, train, corpora, tmp_path, ranks_device, weights, max_steps)
        assert [len(steps) for steps, _, _ in ranks] == [max_steps - done] * world_size
        assert sum(len(reports) for _, reports, _ in ranks) == reported
        for step in zip(*(steps for steps, _, _ in ranks), strict=True):
            seen += [token for batch in step for token in batch]
        done = max_steps

    for name in ("web", "books", "code"):
        tokens = read_tokens(corpora, name)
        own = [token for token in seen if tokens[0] <= token <= tokens[-1]]
        assert sorted(own[: len(tokens)]) == tokens
    counts = Counter(seen)
    cycled = [counts[token] for token in read_tokens(corpora, "tiny")]
    assert 1 <= min(cycled) < max(cycled)


def train_on_plain_children(logdir, device, names, max_steps):
    def create_child(name):
        ids = torch.arange(48) + CORPORA[name][0]
        return DataLoader([{"input_ids": each} for each in ids], shuffle=True)

    mixed = CombinedLoader({name: create_child(name) for name in names}, "weighted", num_batches=12)
    runner = TokenRecorder(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the mixture has changed")
        runner.train(
            loaders={"train": mixed},
            optimizer=torch.optim.SGD(runner.model.parameters(), lr=0.01),
            max_steps=max_steps,
            logdir=logdir,
            resume="auto",
            verbose=False,
        )
    return [token for step in runner.steps for token in step]


@pytest.mark.slow
def test_divided_dataloader_keeps_its_order_as_children_and_ranks_change(tmp_path, ranks_device):
    seen = []
    for world_size, names, max_steps in [(2, ["web", "books"], 12), (3, ["books"], 24)]:
        arguments = tmp_path, ranks_device, names, max_steps
        for tokens in run_ranks(world_size, train_on_plain_children, *arguments):
            seen += [token for token in tokens if token > 10_000]
    assert sorted(seen) == list(range(10_001, 10_049))


def train_with_a_seed_for_each_rank(directory, device):
    seed = 42 + int(os.environ["RANK"])
    documents = ParquetLoader(directory / "web", 4, shuffle=True, seed=seed, ragged=["input_ids"])
    mixed = CombinedLoader([PackedLoader(documents, 16, 1)], "weighted", weights=[1], num_batches=4)
    runner = TokenRecorder(device)
    with pytest.raises(ValueError, match="seed is 42 on rank 0 but 43 on rank 1"):
        runner.train(loaders={"train": mixed}, optimizer=torch.optim.SGD(runner.model.parameters()))
    return runner.steps


@pytest.mark.slow
def test_ranks_that_shuffle_a_corpus_differently_are_refused(corpora, ranks_device):
    assert run_ranks(2, train_with_a_seed_for_each_rank, corpora, ranks_device) == [[], []]
