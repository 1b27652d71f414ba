"""`loss_key` as a list, with a declared count for each entry."""

import os

import pytest
import torch
from processes import run_on_ranks
from torch import nn
from toys import create_batches, create_linear_model, fit

from core_runner import Runner, SupervisedRunner

NAMES = ["positive", "size"]


def compute_losses(output, target):
    mask = target > 0
    return {
        "positive": ((output - target).square() * mask).sum() / mask.sum(),
        "size": output.abs().mean(),
    }


def count_items(batch):
    target = batch["targets"]
    return {"size": len(target), "positive": (target > 0).sum()}


def create_loss_batches():
    data = [{"features": x, "targets": y.clone()} for x, y in create_batches(5, 2, 7)]
    data[1]["targets"].fill_(-1)  # Its first mean is 0 / 0.
    return data


class LossModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = create_linear_model()

    def forward(self, features, targets):
        return compute_losses(self.inner(features), targets)


class BatchModel(LossModel):
    def forward(self, batch):
        return super().forward(**batch)


class CustomStep(Runner):
    def handle_batch(self, batch):
        return self.model(**batch)


def train(source, data, *, count=count_items, **options):
    runner, model, criterion = {
        "criterion": (SupervisedRunner(loss_key=NAMES), create_linear_model(), compute_losses),
        "outputs": (SupervisedRunner(None, "cpu", None, None, loss_key=NAMES), LossModel(), None),
        "model": (Runner(loss_key=NAMES), BatchModel(), None),
        "handle_batch": (CustomStep(loss_key=NAMES), LossModel(), None),
    }[source]
    if count is not None:
        runner.count_items = count
    fit({"train": data, "valid": data}, runner=runner, model=model, criterion=criterion, **options)
    return [x.detach() for x in model.parameters()], runner.epoch_metrics


def train_on_one_batch(data):
    """Return what `train` should, from a handwritten step on the concatenated batches."""
    model, metrics = LossModel(), {}
    whole = {key: torch.cat([batch[key] for batch in data]) for key in data[0]}
    for name in ("train", "valid"):
        losses = model(**whole)
        losses["loss"] = sum(losses.values())
        metrics[name] = {key: value.item() for key, value in losses.items()}
        if name == "train":
            losses["loss"].backward()
            torch.optim.SGD(model.parameters(), 0.05).step()
    return [x.detach() for x in model.parameters()], metrics


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("source", ["criterion", "outputs", "model", "handle_batch"])
def test_declared_counts_equal_one_large_batch(source):
    data = create_loss_batches()
    assert_close(train(source, data, accumulate=3), train_on_one_batch(data))


@pytest.mark.parametrize("source", ["criterion", "handle_batch"])
@pytest.mark.parametrize("count", [None, lambda _: 1, count_items])
def test_step_of_one_batch_trains_on_sum(source, count):
    data = create_loss_batches()[:1]
    assert_close(train(source, data, count=count), train_on_one_batch(data))


def train_on_rank():
    share = create_loss_batches()[int(os.environ["RANK"]) :: 2]
    return train("model", share, accumulate=2, divided=["train", "valid"])


@pytest.mark.slow
def test_ranks_equal_one_large_batch():
    for actual in run_on_ranks(2, train_on_rank):
        assert_close(actual, train_on_one_batch(create_loss_batches()))


@pytest.mark.parametrize("loss_key", [[], ["a", "a"], ["a", 1], 3])
def test_invalid_loss_key_raises(loss_key):
    with pytest.raises(ValueError, match="loss_key must be"):
        Runner(loss_key=loss_key)


@pytest.mark.parametrize(
    ("loss_key", "criterion", "counts", "message"),
    [
        ("loss", nn.MSELoss(), {"a": 1}, r"pass loss_key=\['a'\]"),
        (NAMES, compute_losses, {"size": 1}, r"counts for \['size'\], but loss_key is"),
        (NAMES, compute_losses, {"size": 1, "positive": -1}, "count_items returned -1"),
        (["a"], nn.MSELoss(), {"a": 1}, "returned one loss"),
        (["sizes"], compute_losses, 1, "did you mean 'size'"),
        (["a"], lambda x, y: {"a": x - y}, 1, r"one value, but has shape \(5, 1\)"),
    ],
)
def test_mismatched_names_and_counts_raise(loss_key, criterion, counts, message):
    runner = SupervisedRunner(loss_key=loss_key)
    runner.count_items = lambda _: counts
    with pytest.raises(ValueError, match=message):
        fit(create_loss_batches(), runner=runner, criterion=criterion)
