"""`weight_key` with a validation loader that has no weights."""

import pytest
import torch
from torch import nn

from core_runner import SupervisedRunner


@pytest.mark.parametrize("criterion", [nn.MSELoss(), lambda x, y: (x - y).square()[:, 0]])
def test_validation_batches_without_weights_count_rows_equally(criterion):
    model, targets = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [2.0], [4.0]])
    valid = [{"features": torch.zeros_like(part), "targets": part} for part in targets.split(2)]
    train = [batch | {"weight": batch["targets"][:, 0]} for batch in valid]
    runner = SupervisedRunner(model, weight_key="weight")
    runner.train(
        loaders={"train": train, "valid": valid},
        criterion=criterion,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    )
    assert runner.epoch_metrics["train"]["loss"] == pytest.approx((1 + 8 + 64) / 7)
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx((1 + 4 + 16) / 3)
