"""Batches, keys, metrics and prediction."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import mse_loss
from toys import (
    HookCallback,
    assert_equal,
    create_batches,
    create_linear_model,
    create_network,
    create_rows,
    fit,
)

from core_runner import Runner, SupervisedRunner

Combined = namedtuple("Combined", "batch batch_idx dataloader_idx")
Ragged = namedtuple("Ragged", "values offsets")


class RecordingModel(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_list_of_input_keys_passes_only_those():
    runner = SupervisedRunner(
        RecordingModel(lambda left, right: left - right), input_key=["left", "right"]
    )
    batch = {
        "left": torch.tensor([5.0, 7.0]),
        "right": torch.tensor([1.0, 2.0]),
        "targets": torch.tensor([4.0, 3.0]),
        "text": ["a", "b"],
    }
    assert runner.predict_batch(batch)["logits"].tolist() == [4, 5]
    assert runner.evaluate_loader([batch], criterion=nn.MSELoss()) == {"loss": 2.0}


def test_model_may_take_whole_batch_and_return_its_loss():
    model = RecordingModel(lambda x, labels: {"loss": mse_loss(x, labels), "logits": x})
    runner = SupervisedRunner(model, input_key=None, output_key=None, input_target_key="labels")
    batch = {"x": torch.tensor([1.0, 3.0]), "labels": torch.tensor([1.0, 1.0])}
    metrics = {"mae": torchmetrics.MeanAbsoluteError(), "own": lambda x, y: x["logits"] > y}
    assert runner.evaluate_loader([batch], metrics=metrics) == {"loss": 2, "mae": 1, "own": 0.5}


@pytest.mark.parametrize("criterion", [nn.MSELoss(), lambda x, y: mse_loss(x["double"], y)])
def test_list_of_output_keys_names_tuple(criterion):
    runner = SupervisedRunner(RecordingModel(lambda x: (2 * x, -x)), output_key=["double", "minus"])
    batch = (torch.ones(3), torch.zeros(3))
    assert list(runner.predict_batch(batch)) == ["double", "minus"]
    assert runner.evaluate_loader([batch], criterion=criterion) == {"loss": 4}


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"input_key": "x"}, KeyError, r"'x'.*\['features', 'targets'\]"),
        ({"input_target_key": "y"}, KeyError, r"'y'.*\['features', 'targets'\]"),
        ({"output_key": None}, TypeError, "mapping"),
        ({"output_key": ["a", "b"]}, ValueError, "1 output"),
    ],
)
def test_unknown_key_raises(keys, error, message):
    batch = dict(zip(["features", "targets"], create_rows(2), strict=True))
    with pytest.raises(error, match=message):
        fit([batch], runner=SupervisedRunner(**keys))


@pytest.mark.parametrize(
    "criterion", [nn.MSELoss(), mse_loss, lambda x, y: (x - y).square().mean()]
)
def test_broadcasting_loss_raises(criterion):
    runner = SupervisedRunner(nn.Identity())
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        runner.evaluate_loader([(torch.ones(3, 1), torch.ones(3))], criterion=criterion)


@pytest.mark.parametrize(
    ("criterion", "output", "target"),
    [
        (lambda x, y: mse_loss(x.squeeze(1), y), torch.rand(3, 1), torch.rand(3)),
        (nn.CrossEntropyLoss(), torch.rand(3, 3), torch.arange(3)),
        (lambda x, y: (x - y).abs().mean(), torch.rand(3, 5), torch.rand(3, 1)),
    ],
)
def test_different_shapes_without_broadcast_are_accepted(criterion, output, target):
    result = SupervisedRunner(nn.Identity()).evaluate_loader(
        [(output, target)], criterion=criterion
    )
    assert result == {"loss": pytest.approx(criterion(output, target).item())}


def test_overridden_forward_applies_to_training_and_prediction():
    class Doubling(SupervisedRunner):
        def forward(self, batch, scale=2):
            return {"logits": self.model(batch["features"] * scale)}

    data = create_batches(4, 4)
    doubled = [(2 * features, targets) for features, targets in data]
    actual, expected = fit(data, runner=Doubling()), fit(doubled)
    assert actual.evaluate_loader(data) == expected.evaluate_loader(doubled)
    assert_equal(actual.predict_batch(data[0]), expected.predict_batch(doubled[0]))
    assert_equal(actual.predict_batch(data[0], scale=1), expected.predict_batch(data[0]))


def test_prediction_and_evaluation_have_no_side_effects():
    model, data = create_network(), create_batches(4, 4)
    runner = SupervisedRunner(model)
    expected = [{"logits": create_network().eval()(features).detach()} for features, _ in data]
    generator = torch.get_rng_state()
    outputs = []
    for output in runner.predict_loader(loader=data):
        assert torch.is_grad_enabled()
        outputs.append(output)
    outputs.append(runner.predict_batch(data[0][0]))
    runner.evaluate_loader(data, criterion=nn.MSELoss())
    assert_equal(outputs, [*expected, expected[0]])
    assert not any(output["logits"].requires_grad for output in outputs)
    assert all(module.training for module in model.modules())
    assert_equal(torch.get_rng_state(), generator)
    assert_equal(model.state_dict(), create_network().state_dict())


def test_metrics_are_averaged_over_items():
    logits = torch.tensor([[2.0, 0], [0, 1], [3, 0], [0, 2], [1, 0]]).softmax(1)
    targets = torch.tensor([0, 0, 1, 1, 0])
    loader = list(zip(logits.split([4, 1]), targets.split([4, 1]), strict=True))
    metrics = {
        "accuracy": lambda output, target: output.argmax(1) == target,
        "auc": torchmetrics.AUROC("multiclass", num_classes=2),
        "set": torchmetrics.MetricCollection(
            {"recall": torchmetrics.Recall("multiclass", num_classes=2, average=None)}
        ),
    }
    result = SupervisedRunner(nn.Identity()).evaluate_loader(
        loader, criterion=nn.CrossEntropyLoss(), metrics=metrics
    )
    assert result == pytest.approx(
        {
            "loss": nn.CrossEntropyLoss()(logits, targets).item(),
            "accuracy": 0.6,
            "auc": metrics["auc"](logits, targets).item(),
            "set/recall/0": 2 / 3,
            "set/recall/1": 0.5,
        }
    )


def test_long_pass_averages_tensors_and_numbers_alike():
    live = torch.zeros(1)

    def count(runner):
        live.add_(1)
        runner.batch_metrics.update(tensor=live, number=int(live))

    runner = SupervisedRunner(create_linear_model())
    result = runner.evaluate_loader(
        create_batches(*[1] * 200), callbacks=[HookCallback(batch_end=count)]
    )
    assert result == {"tensor": 100.5, "number": 100.5}


@pytest.mark.parametrize(
    ("metric", "message"),
    [(mse_loss, "torchmetrics"), (lambda x, y: x == y.squeeze(1), r"shape \(4, 4\)")],
)
def test_metric_without_one_value_per_item_raises(metric, message):
    with pytest.raises(ValueError, match=message):
        fit(metrics={"bad": metric})


class WithLoss(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.inner, self.form = create_linear_model(), form

    def forward(self, batch):
        output = self.inner(batch[0])
        return self.form(mse_loss(output, batch[1]), output)


@pytest.mark.parametrize(
    ("form", "extra"),
    [
        (lambda loss, output: loss, {}),
        (lambda loss, output: {"loss": loss, "logits": output, "one": 1}, {"one": 1}),
        (lambda loss, output: ({"loss": loss, "two": torch.tensor([1, 3])}, output), {"two": 2}),
    ],
)
def test_runner_takes_loss_mapping_or_pair(form, extra):
    runner = fit(runner=Runner(), model=WithLoss(form))
    assert runner.epoch_metrics["train"] == fit().epoch_metrics["train"] | extra


def test_loss_key_renames_loss():
    model = WithLoss(lambda loss, _: {"loss": loss * 0, "total": loss})
    expected = fit().epoch_metrics["train"]["loss"]
    assert fit(runner=Runner(loss_key="total"), model=model).loader_metrics["total"] == expected
    model.inner, model.training_key = create_linear_model(), "total"
    assert fit(runner=Runner(), model=model).loader_metrics["loss"] == expected
    with pytest.raises(ValueError, match=r"\['loss', 'total'\]"):
        fit(runner=Runner(loss_key="cost"), model=model)


@dataclasses.dataclass(frozen=True)
class Frozen:
    values: torch.Tensor
    name: str


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(3, 2),
        ["a", "b", "c"],
        {"x": np.ones((3, 2)), "scale": torch.tensor(1.0), "text": "words"},
        {"tokens": Ragged(torch.ones(7), torch.tensor([0, 2, 2, 7]))},
        {"images": [torch.ones(5, 2)] * 3, "label": torch.ones(3)},
        {"text": ["a", "b", "c"]},
        [[torch.ones(3), torch.ones(3)], [torch.ones(3), torch.ones(3)]],
        Frozen(torch.ones(3), "name"),
        ([torch.ones(1, 5, 5)] * 3, [{"boxes": torch.ones(count, 4)} for count in range(3)]),
        {"images": [torch.ones(1, height, 5) for height in (4, 5, 6)]},
        {"views": [torch.ones(3, 5, 5)] * 2},
    ],
)
def test_default_item_count_is_row_count(batch):
    assert Runner().count_items(batch) == 3


def test_entries_with_different_row_counts_raise():
    with pytest.raises(ValueError, match=r"\[2, 5\].*count_items"):
        Runner().count_items({"nodes": torch.ones(5, 3), "edges": torch.ones(2, 9)})


@pytest.mark.parametrize("wrap", [list, lambda images: {"images": images}])
def test_bare_list_of_equal_images_raises(wrap):
    with pytest.raises(ValueError, match=r"8 tensors of shape \(3, 5, 5\).*count_items"):
        Runner().count_items(wrap([torch.ones(3, 5, 5)] * 8))


@pytest.mark.parametrize("targets", [torch.ones(8), [{"label": 1}] * 8])
def test_list_of_equal_images_is_counted_by_its_targets(targets):
    assert Runner().count_items(([torch.ones(3, 5, 5)] * 8, targets)) == 8


def test_nested_batch_moves_to_device():
    batch = {"a": [Frozen(torch.ones(1), "x")], "b": Ragged(torch.ones(1), torch.ones(2))}
    moved = Runner(nn.Identity(), "meta").predict_batch(batch)
    assert (moved["a"][0].values.is_meta, moved["b"].offsets.is_meta) == (True, True)
    assert batch["a"][0].values.is_cpu


def test_combined_batches_are_unwrapped():
    data, indices = create_batches(4, 4), []
    watch = HookCallback(batch_end=lambda runner: indices.append(runner.dataloader_idx))
    runner = fit([Combined(batch, 0, i) for i, batch in enumerate(data)], callbacks=[watch])
    assert_equal(runner.model.state_dict(), fit(data).model.state_dict())
    assert indices == [0, 1]


def test_zipped_batches_are_not_treated_as_input_and_target():
    class Both(SupervisedRunner):
        def handle_batch(self, batch):
            return sum(part["x"].mean() for part in batch if part is not None)

    loader = [
        Combined(({"x": torch.ones(2)}, {"x": torch.ones(1)}), 0, 0),
        Combined((None, {"x": torch.zeros(1)}), 1, 0),
    ]
    assert Both(nn.Identity()).evaluate_loader(loader) == {"loss": 1.5}


class CombiningLoader(list):
    """Yields its items, and declares how it combines the loaders in `flattened`."""

    def __init__(self, items, **attributes):
        super().__init__(items)
        vars(self).update(attributes, flattened=[[], []])


@pytest.mark.parametrize(("zips_batches", "expected"), [(True, 4), (False, 2)])
def test_zips_batches_determines_row_count(zips_batches, expected):
    class RowCounter(Runner):
        def handle_batch(self, batch):
            return torch.tensor(float(self.count_items(batch)))

    item = Combined({"a": torch.ones(2), "b": torch.ones(2)}, 0, 0)
    loader = CombiningLoader([item], zips_batches=zips_batches)
    assert RowCounter(nn.Identity()).evaluate_loader(loader) == {"loss": expected}


def test_combined_loader_without_zips_batches_raises():
    loader = CombiningLoader([Combined(torch.ones(2), 0, 0)], iterables=[[], []])
    with pytest.raises(TypeError, match=r"install loaders-combined 0\.3"):
        Runner(nn.Identity()).evaluate_loader(loader)
