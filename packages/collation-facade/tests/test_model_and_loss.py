import contextlib

import pytest
import torch
from torch import nn

from collation_facade import ModelAndLoss, TracableModelAndLoss


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, example):
        return {"guess": self.layer(example["x"]).squeeze(1)}


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, outputs, example):
        error = outputs["guess"] - example["y"]
        return {"absolute": error.abs().mean(), "total": self.scale * error.square().mean()}


@pytest.fixture
def model_and_loss():
    torch.manual_seed(0)
    return ModelAndLoss(Model(), Loss(), training_key="total")


def create_example(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(4, 3, generator=generator), "y": torch.randn(4, generator=generator)}


def test_forward_returns_losses_and_outputs(model_and_loss):
    losses, outputs = model_and_loss(create_example())
    torch.testing.assert_close(outputs, model_and_loss.model(create_example()))
    torch.testing.assert_close(losses, model_and_loss.loss(outputs, create_example()))


def test_tensor_loss_is_named_training_key():
    model_and_loss = ModelAndLoss(Model(), lambda outputs, example: outputs["guess"].sum(), "total")
    assert list(model_and_loss(create_example())[0]) == ["total"]


def test_num_parameters_counts_shared_parameters_once(model_and_loss):
    assert model_and_loss.num_parameters() == 5
    model_and_loss.model.twin = model_and_loss.model.layer
    model_and_loss.model.layer.bias.requires_grad_(False)
    assert model_and_loss.num_parameters() == 4


def test_as_tracable_shares_parameters_and_mode(model_and_loss):
    tracable = model_and_loss.eval().as_tracable()
    assert isinstance(tracable, TracableModelAndLoss)
    assert not tracable.training
    loss = tracable(create_example())
    assert loss == model_and_loss(create_example())[0]["total"]
    loss.backward()
    assert all(parameter.grad is not None for parameter in model_and_loss.parameters())


def test_tracable_model_exports(model_and_loss):
    exported = torch.export.export(model_and_loss.as_tracable(), (create_example(),)).module()
    torch.testing.assert_close(
        exported(create_example(1)), model_and_loss(create_example(1))[0]["total"]
    )


@pytest.mark.filterwarnings("ignore:Guards may run slower")  # torch says so on Python 3.13.0.
def test_tracable_model_compiles_as_one_graph(model_and_loss):
    compiled = torch.compile(model_and_loss.as_tracable(), fullgraph=True, backend="aot_eager")
    parameters = list(model_and_loss.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(compiled(create_example()), parameters),
        torch.autograd.grad(model_and_loss(create_example())[0]["total"], parameters),
    )


# TensorBoard's graph view is built on torch.jit, which torch deprecates.
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_tracable_model_appears_in_tensorboard_graph(model_and_loss, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(model_and_loss.as_tracable(), create_example())
    names = " ".join(node.name for node in EventAccumulator(str(tmp_path)).Reload().Graph().node)
    assert "Model[model]/Linear[layer]" in names
    assert "Loss[loss]" in names


def test_invalid_arguments_raise():
    with pytest.raises(KeyError, match=r"training_key is 'loss'.*\['absolute', 'total'\]"):
        ModelAndLoss(Model(), Loss())(create_example())
    with pytest.raises(TypeError, match="returned a tuple"):
        ModelAndLoss(Model(), lambda outputs, example: (1, 2))(create_example())
    with pytest.raises(TypeError, match="loss is <class"):
        ModelAndLoss(Model(), Loss)
    with pytest.raises(TypeError, match="got a Model"):
        TracableModelAndLoss(Model())


def create_single_column_model(loss):
    return ModelAndLoss(lambda example: {"guess": example["x"][:, :1]}, loss)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, example: ((out["guess"] - example["y"]) ** 2).mean(),
        lambda out, example: (example["y"].float() * out["guess"].sigmoid().log()).mean(),
        lambda out, example: torch.nn.MSELoss()(out["guess"], example["y"]),
        lambda out, example: torch.nn.functional.l1_loss(out["guess"], target=example["y"]),
    ],
)
def test_broadcasting_loss_raises_after_single_row_batch(loss):
    model_and_loss = create_single_column_model(loss)
    with contextlib.suppress(ValueError):
        model_and_loss({"x": torch.ones(1, 2), "y": torch.ones(1)})
    for _ in range(2):
        with pytest.raises(ValueError, match=r"shape \(3, 1\) but the target has shape \(3,\)"):
            model_and_loss({"x": torch.ones(3, 2), "y": torch.ones(3)})


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, example: (out["guess"].squeeze(1) - example["y"]).square().mean(),
        lambda out, example: (out["guess"] * example["x"]).mean(),
        lambda out, example: nn.functional.l1_loss(
            out["guess"][:, 0], example["y"], weight=example["y"]
        ),
        lambda out, example: (
            (out["guess"] - out["guess"].T) * (example["y"][:, None] > example["y"])
        ).mean(),
    ],
)
def test_intentional_broadcast_is_accepted(loss):
    example = {"x": torch.rand(3, 2), "y": torch.rand(3)}
    losses, outputs = create_single_column_model(loss)(example)
    assert losses["loss"] == loss(outputs, example)


def test_shape_check_does_not_affect_stateful_loss():
    class Noisy(nn.BatchNorm1d):
        def forward(self, out, example):
            guess = nn.functional.dropout(super().forward(out["guess"]))
            return nn.functional.l1_loss(guess, example["x"][:, 1:])

    example, checked, bare = {"x": torch.rand(32, 2)}, Noisy(1), Noisy(1)
    torch.manual_seed(0)
    losses, outputs = create_single_column_model(checked)(example)
    torch.manual_seed(0)
    assert losses["loss"] == bare(outputs, example)
    torch.testing.assert_close(checked.state_dict(), bare.state_dict(), rtol=0, atol=0)
