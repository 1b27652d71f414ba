"""collation-facade under the real runner, and around the real loaders."""

import csv
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

from collation_facade import (
    CollateBatchesAndSamples,
    LoaderAndCollation,
    ModelAndLoss,
    ParameterSchedulerContainer,
    TensorLoader,
    collate,
)
from core_runner import Runner, SupervisedRunner
from io_petastorm_adaptor import ParquetLoader
from loaders_combined import CombinedLoader
from support import assert_bit_equal, run_ranks

ROWS = 22


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Dropout(dropout), nn.Linear(3, 1))

    def forward(self, example):
        return {"guess": self.layers(example["x"]).squeeze(1)}


def compute_losses(outputs, example):
    error = outputs["guess"] - example["y"]
    return {"loss": error.abs().mean(), "squared": error.square().mean()}


def create_columns():
    x = torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(0))
    return {"id": torch.arange(ROWS), "x": x, "y": x.sum(1)}


def create_samples():
    rows = zip(*create_columns().values(), strict=True)
    return [{"id": i, "x": x, "y": y} for i, x, y in rows]


def add_jitter(batch):
    return {**batch, "x": batch["x"] + 0.1 * torch.randn_like(batch["x"])}


@pytest.mark.parametrize("tracable", [False, True])
@pytest.mark.parametrize("key", ["loss", "squared"])
def test_either_form_trains_as_a_bare_loop_does(device, key, tracable):
    bare = ModelAndLoss(Model(), compute_losses, key).to(device)
    optimizer = torch.optim.SGD(bare.parameters(), lr=0.1)
    for batch in LoaderAndCollation(TensorLoader(create_columns(), 4), device=device):
        optimizer.zero_grad()
        bare(batch)[0][key].backward()
        optimizer.step()

    both = ModelAndLoss(Model(), compute_losses, key)
    Runner(both.as_tracable() if tracable else both, device).train(
        loaders={"train": TensorLoader(create_columns(), 4)},
        optimizer=torch.optim.SGD(both.parameters(), lr=0.1),
        verbose=False,
    )
    assert_bit_equal(both.state_dict(), bare.state_dict())


def test_every_entry_of_the_loss_dict_is_logged_as_a_mean_over_items(device, tmp_path):
    both = ModelAndLoss(Model(), compute_losses)
    expected = {name: value.item() for name, value in both(create_columns())[0].items()}
    Runner(both, device).train(
        loaders={
            "train": TensorLoader(create_columns(), 4),
            "valid": TensorLoader(create_columns(), 5),
        },
        optimizer=torch.optim.SGD(both.parameters(), lr=0.0),
        logdir=tmp_path,
        verbose=False,
    )
    with (tmp_path / "metrics.csv").open(newline="") as file:
        logged = {(row["loader"], row["metric"]): row["value"] for row in csv.DictReader(file)}
    for loader in ("train", "valid"):
        assert {name: float(logged[loader, name]) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("interval", "steps"), [("epoch", 3), ("step", 6)])
def test_container_is_the_runners_scheduler(device, interval, steps):
    both = ModelAndLoss(Model(), compute_losses)
    optimizer = torch.optim.SGD(both.parameters(), lr=0.01)
    # No loss improves by this threshold, so each validation after the first lowers the rate.
    plateau = ReduceLROnPlateau(optimizer, factor=0.1, patience=0, threshold=0.99)
    halving = ExponentialLR(optimizer, 0.5)
    Runner(both, device).train(
        loaders={
            "train": TensorLoader(create_columns(), 11),
            "valid": TensorLoader(create_columns(), 11),
        },
        optimizer=optimizer,
        scheduler=ParameterSchedulerContainer([halving, plateau]),
        scheduler_interval=interval,
        valid_loader="valid",
        num_epochs=3,
        verbose=False,
    )
    # Stepping by step, the last validation comes after the last chance to pass it on.
    validations = 3 if interval == "epoch" else 2
    assert (halving.last_epoch, plateau.last_epoch) == (steps, validations)
    rate = 0.01 * 0.5**steps * 0.1 ** (validations - 1)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


INNER = {
    "tensors": lambda: TensorLoader(create_columns(), 8, shuffle=True),
    "plain": lambda: DataLoader(create_samples(), 8, shuffle=True, collate_fn=collate),
    "combined": lambda: CombinedLoader([INNER["tensors"](), INNER["plain"]()], "weighted"),
}


@pytest.mark.parametrize("inner", INNER)
def test_resumes_bit_for_bit(device, tmp_path, inner):
    def train(**options):
        both = ModelAndLoss(Model(dropout=0.2), compute_losses)
        optimizer = torch.optim.Adam(both.parameters(), lr=0.1)
        members = [ExponentialLR(optimizer, 0.9), ReduceLROnPlateau(optimizer, patience=0)]
        Runner(both, device).train(
            loaders={
                "train": LoaderAndCollation(INNER[inner](), add_jitter, device),
                "valid": TensorLoader(create_columns(), 11),
            },
            optimizer=optimizer,
            scheduler=ParameterSchedulerContainer(members),
            scheduler_interval="step",
            valid_loader="valid",
            num_epochs=2,
            verbose=False,
            **options,
        )
        return both.state_dict()

    for step in (1, 2, 3, 5):
        train(max_steps=step, logdir=tmp_path, resume="auto")
    assert_bit_equal(train(logdir=tmp_path, resume="auto"), train())


class IdRecorder:
    def __init__(self):
        self.ids = []

    def on_batch_end(self, runner):
        self.ids += runner.batch["id"].tolist()


def train_and_list_ids(inner, device, **options):
    both, seen = ModelAndLoss(Model(), compute_losses), IdRecorder()
    Runner(both, device).train(
        loaders={"train": LoaderAndCollation(inner, add_jitter, device)},
        optimizer=torch.optim.SGD(both.parameters(), lr=0.1),
        callbacks=[seen],
        num_epochs=1,
        verbose=False,
        **options,
    )
    return seen.ids


def begin_on_two_ranks(device, logdir):
    loader = TensorLoader(create_columns(), 2, shuffle=True)
    begun = train_and_list_ids(loader, device, logdir=logdir, max_steps=2)
    return begun, train_and_list_ids(INNER["plain"](), device)


@pytest.mark.slow
def test_wrapped_loaders_are_divided_once_and_resume_on_fewer_ranks(ranks_device, tmp_path):
    (begun_0, plain_0), (begun_1, plain_1) = run_ranks(
        2, begin_on_two_ranks, ranks_device, tmp_path
    )
    assert sorted(plain_0 + plain_1) == list(range(ROWS))
    assert len(begun_0) == len(begun_1) == 4
    loader = TensorLoader(create_columns(), 5, shuffle=True)
    rest = train_and_list_ids(loader, ranks_device, logdir=tmp_path, resume="auto")
    assert sorted(begun_0 + begun_1 + rest) == list(range(ROWS))


def test_wrapped_pair_of_combined_batches_is_no_input_and_target(device):
    pair = CombinedLoader(
        [TensorLoader(create_columns()["x"], 4), TensorLoader(create_columns()["y"], 4)]
    )
    with pytest.raises(KeyError, match="input_key names 'features'"):
        SupervisedRunner(nn.Linear(3, 1), device).evaluate_loader(
            LoaderAndCollation(pair, device=device), criterion=nn.MSELoss()
        )


@pytest.fixture
def parquet(tmp_path):
    rows = range(ROWS)
    table = {
        "id": list(rows),
        "frames": [[float(i), i + 0.5] for i in rows],
        "names": [[f"{i}.0", f"{i}.5"] for i in rows],
        "tokens": [[i] * (i % 3) for i in rows],
        "user": [{"name": str(i), "age": i} for i in rows],
    }
    pq.write_table(pa.table(table), tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def test_parquet_batches_are_moved_merged_and_batched_again(device, parquet):
    [whole] = ParquetLoader(parquet, ROWS)
    for inner in (ParquetLoader(parquet, 5, shuffle=True), TensorLoader(whole, 5, shuffle=True)):
        loader = LoaderAndCollation(inner, CollateBatchesAndSamples(transposed=False), device)
        batches = list(loader)
        assert [len(batch["id"]) for batch in batches] == [10, 10, 10, 10, 4]
        for batch in [*batches, loader.first_item()]:
            ids = batch["id"].tolist()
            assert batch["tokens"].offsets.device.type == device
            assert batch["frames"].long().tolist() == batch["user"]["age"].tolist() == ids
            assert batch["names"] == [str(frame) for frame in batch["frames"].tolist()]
            assert batch["user"]["name"] == [str(i) for i in ids]
            assert batch["tokens"].values.tolist() == [i for i in ids for _ in range(i % 3)]
        assert len(ids) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "min_size"},
        {"mode": "max_size_cycle"},
        {"mode": "sequential"},
        {"mode": "weighted"},
        {"mode": "weighted", "num_batches": 4},
    ],
)
def test_first_item_leaves_a_combined_loader_as_it_was(parquet, options):
    def make():
        children = [ParquetLoader(parquet, 6, columns=["id"], shuffle=True), INNER["plain"]()]
        return LoaderAndCollation(CombinedLoader([*children, INNER["tensors"]()], **options))

    def collect_ids(triplet):
        batches = triplet.batch if isinstance(triplet.batch, list) else [triplet.batch]
        return [batch["id"].tolist() for batch in batches]

    def run(look):
        torch.manual_seed(0)
        loader, resumed, seen = make(), make(), []
        look(loader)
        for triplet in islice(loader, 2):
            seen.append(collect_ids(triplet))
            look(loader)
        resumed.load_state_dict(loader.state_dict())
        loader.close()
        for _ in range(2):
            look(resumed)
            seen += map(collect_ids, resumed)
        resumed.close()
        return seen

    def inspect_first_item(loader):
        assert {len(batch) for batch in collect_ids(loader.first_item())} == {1}

    assert run(inspect_first_item) == run(lambda loader: None)
