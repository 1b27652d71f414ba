import pickle

import pytest
import torch
from processes import run_on_ranks
from torch import nn
from torch.utils.data import DataLoader
from toys import (
    SampleDataset,
    ShufflingLoader,
    assert_equal,
    create_batches,
    create_linear_model,
    fit,
)

from core_runner import Runner, SupervisedRunner


def test_keep_adds_batch_entries_to_outputs():
    batch = {"features": torch.ones(2, 4), "id": torch.tensor([7, 8]), "name": ["a", "b"]}
    (scored,) = SupervisedRunner(create_linear_model(), "meta").predict_loader(
        [batch], keep=["id", "name"]
    )
    assert list(scored) == ["id", "name", "logits"]
    assert (scored["id"].tolist(), scored["name"]) == ([7, 8], ["a", "b"])


def test_keep_accepts_target_of_pair():
    data = create_batches(3)
    (scored,) = SupervisedRunner(create_linear_model()).predict_loader(data, keep="targets")
    assert_equal(scored, {"targets": data[0][1], "logits": create_linear_model()(data[0][0])})


def test_keep_names_unnamed_output():
    class Doubling(nn.Module):
        def forward(self, batch):
            return batch["x"] * 2

    assert list(Runner(Doubling()).predict_loader([{"x": 2}], keep="x")) == [{"x": 2, "output": 4}]


@pytest.mark.parametrize(("name", "message"), [("ids", "did you mean 'id'"), ("logits", "also an")])
def test_keep_with_invalid_name_raises(name, message):
    batch = {"features": torch.ones(2, 4), "id": [1, 2], "logits": [0, 0]}
    with pytest.raises(ValueError, match=message):
        next(SupervisedRunner(create_linear_model()).predict_loader([batch], keep=[name]))


def test_prediction_has_precision_of_run():
    runner, batch = fit(precision="bf16"), create_batches(2)[0]
    assert runner.predict_batch(batch)["logits"].dtype == torch.bfloat16
    for output in runner.predict_loader([batch]):
        assert output["logits"].dtype == torch.bfloat16
        assert not torch.is_autocast_enabled("cpu")


def predict_ids():
    runner = SupervisedRunner(create_linear_model())
    with pytest.raises(ValueError, match="divide=False"):
        next(runner.predict_loader(create_batches(2), divide=True))
    for loader in (create_batches(2), DataLoader(SampleDataset(7), 2), ShufflingLoader(7, 2)):
        with pytest.raises(ValueError, match=r"same rows.*divide=True"):
            next(runner.predict_loader(loader))
    cases = {
        "divided": (DataLoader(SampleDataset(7), 2), True),
        "shuffled": (DataLoader(SampleDataset(7), 2, shuffle=True), True),
        "one row": (DataLoader(SampleDataset(1), 2), True),
        "shard": (ShufflingLoader(7, 2, (runner.rank, runner.world_size)), None),
        "shard, divided": (ShufflingLoader(7, 2, (runner.rank, runner.world_size)), True),
        "whole": (DataLoader(SampleDataset(7), 2), False),
    }
    return {
        name: [
            x
            for y in runner.predict_loader(loader, keep="id", divide=divide)
            for x in y["id"].tolist()
        ]
        for name, (loader, divide) in cases.items()
    }


@pytest.mark.slow
def test_each_row_is_scored_once_on_two_ranks():
    first, second = run_on_ranks(2, predict_ids)
    assert first.pop("whole") == second.pop("whole") == list(range(7))
    for name in first:
        assert sorted(first[name] + second[name]) == list(range(1 if name == "one row" else 7))


def test_predict_batch_reuses_transfer_and_runner_stays_picklable(monkeypatch):
    def create_transfer(device):
        devices.append(device)
        return lambda batch: batch

    devices, runner = [], Runner(torch.nn.Identity(), "cpu")
    monkeypatch.setattr("core_runner._prediction.create_transfer", create_transfer)
    for value in range(3):
        assert runner.predict_batch(torch.tensor(value)) == value
    assert devices == [runner.device]
    assert pickle.loads(pickle.dumps(runner)).predict_batch(torch.tensor(5)) == 5
