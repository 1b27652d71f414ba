import pytest
import schedulefree
import torch
from torch import nn

from core_runner import SupervisedRunner

GENERATOR = torch.Generator().manual_seed(0)
DATA = [tuple(torch.randn(2, 8, 3, generator=GENERATOR)) for _ in range(6)]


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    return model, schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)


def train(**options):
    model, optimizer = build()
    runner = SupervisedRunner(model, "cpu")
    runner.train(
        loaders={"train": DATA[:4], "valid": DATA[4:]},
        criterion=nn.MSELoss(),
        optimizer=optimizer,
        num_epochs=2,
        verbose=False,
        **options,
    )
    return runner


def test_run_equals_a_bare_loop_and_resumes_exactly(tmp_path):
    model, optimizer = build()
    optimizer.train()
    for features, targets in DATA[:4] * 2:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), targets).backward()
        optimizer.step()
    optimizer.eval()

    train(logdir=tmp_path, max_steps=6)
    runner = train(logdir=tmp_path, resume="auto")
    torch.testing.assert_close(runner.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert runner.evaluate_loader(DATA[4:]) == runner.epoch_metrics["valid"]

    model.load_state_dict(torch.load(tmp_path / "checkpoints/model.best.pth", weights_only=True))
    assert runner.evaluate_loader(DATA[4:], model=model)["loss"] == pytest.approx(
        runner.best_metric
    )
