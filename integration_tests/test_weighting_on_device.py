"""Items that are counted on the device weight batches as those counted on the CPU do."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn

from core_runner import SupervisedRunner


def train(device, home, weight_key, accumulate, criterion=None):
    torch.manual_seed(0)
    rows = {"features": torch.randn(12, 4), "targets": torch.randint(3, (12,)), "w": torch.rand(12)}
    # Unless the criterion is given, the first batch has no item.
    rows["targets"][[1, 2, 4] if criterion else [0, 1, 2, 4]] = -100
    data = [{key: x[i : i + 3].to(home) for key, x in rows.items()} for i in range(0, 12, 3)]
    model = nn.Linear(4, 3)
    runner = SupervisedRunner(model, device, weight_key=weight_key)
    runner.train(
        loaders={"train": data, "valid": data},
        criterion=criterion or nn.CrossEntropyLoss(torch.tensor([0.5, 1, 2])),
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        accumulate=accumulate,
        verbose=False,
    )
    return model.weight.cpu(), [torch.tensor(x["loss"]) for x in runner.epoch_metrics.values()]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("weight_key", [None, "w"])
def test_batches_that_are_already_on_the_device(weight_key, accumulate, device):
    expected = train("cpu", "cpu", weight_key, accumulate)
    torch.testing.assert_close(train(device, device, weight_key, accumulate), expected)


def compute_masked_mean(logits, labels):
    mask = labels >= 0
    return (logits.square().sum(1) * mask).sum() / mask.sum()


def compute_two_means(logits, labels):
    return nn.functional.cross_entropy(logits, labels) + 0.5 * logits.square().mean()


@pytest.mark.parametrize(
    ("criterion", "accumulate"), [(compute_masked_mean, 2), (compute_two_means, 1)]
)
def test_custom_means_are_weighted_as_on_cpu(criterion, accumulate, device):
    expected = train("cpu", "cpu", None, accumulate, criterion)
    for home in ("cpu", device):
        torch.testing.assert_close(train(device, home, None, accumulate, criterion), expected)


class SummingRunner(SupervisedRunner):
    def count_items(self, batch):
        return {"classes": (batch["targets"] >= 0).sum(), "size": len(batch["targets"])}


def compute_named_means(logits, labels):
    return {"classes": nn.functional.cross_entropy(logits, labels), "size": logits.square().mean()}


def wrap_cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits, labels)


class BatchHook:
    def on_batch_start(self, runner):
        runner.batch["targets"] = runner.batch["targets"].clamp(max=1)


@pytest.mark.parametrize("case", ["declared sum", "unmeasured", "recounted"])
def test_step_does_not_wait_for_its_counts(case, device, host_syncs, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 1.0)  # No progress report reads the loss.
    model, recording, recorded = nn.Linear(4, 3), ExitStack(), []

    class Recorder:
        def on_step_end(self, runner):
            if runner.step == 1:
                recorded.append(recording.enter_context(host_syncs()))
            elif runner.step == 3:
                recording.close()

    runner = SupervisedRunner(model, device)
    if case == "declared sum":
        runner = SummingRunner(model, device, loss_key=["classes", "size"])
    criteria = {"declared sum": compute_named_means, "unmeasured": wrap_cross_entropy}
    labels = [torch.tensor([0, 2, -100]), torch.tensor([1, -100, -100])]
    runner.train(
        loaders={"train": [(torch.randn(3, 4), each) for each in labels * 4]},
        criterion=criteria.get(case, nn.CrossEntropyLoss()),
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        callbacks=[Recorder(), BatchHook()],
        accumulate=1 if case == "unmeasured" else 2,
        verbose=False,
    )
    assert recorded == [[]]
