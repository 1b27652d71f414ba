"""Weights that are scored but not trained: a moving average, a callback's, an optimizer's."""

import copy

import pytest
import torch
from processes import run_on_ranks
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader
from toys import (
    HookCallback,
    SampleDataset,
    assert_equal,
    call_at_step,
    create_batches,
    create_linear_model,
    create_network,
    fit,
    stop_at,
)

from core_runner import EMACallback, SupervisedRunner

LOADERS = {"train": create_batches(4, 4, 4), "valid": create_batches(4, 4, seed=1)}
FEATURES = LOADERS["valid"][0][0]


def compute_loss(weights, model=None):
    model = model or create_linear_model()
    model.load_state_dict(weights)
    return SupervisedRunner(model).evaluate_loader(LOADERS["valid"], criterion=nn.MSELoss())["loss"]


def read_best_weights(logdir):
    return torch.load(logdir / "checkpoints/model.best.pth", weights_only=True)


def train_with_reference_average(decay, **options):
    """A plain run, and a model with its moving average."""
    average = create_linear_model()

    def update_average(runner):
        for averaged, raw in zip(average.parameters(), runner.model.parameters(), strict=True):
            averaged.data = decay * averaged.data + (1 - decay) * raw.data

    return fit(LOADERS, callbacks=[HookCallback(step_end=update_average)], **options), average


def test_evaluation_uses_the_average_and_training_the_raw_weights(tmp_path):
    plain, average = train_with_reference_average(0.7, num_epochs=2)
    runner = fit(LOADERS, callbacks=[EMACallback(0.7)], num_epochs=2, logdir=tmp_path)
    expected = pytest.approx(compute_loss(average.state_dict()))
    assert runner.epoch_metrics["valid"]["loss"] == expected
    assert runner.evaluate_loader(LOADERS["valid"])["loss"] == expected
    assert compute_loss(read_best_weights(tmp_path)) == runner.best_metric
    torch.testing.assert_close(runner.predict_batch(FEATURES)["logits"], average(FEATURES))
    (predicted,) = runner.predict_loader([FEATURES])
    torch.testing.assert_close(predicted["logits"], average(FEATURES))
    assert_equal(runner.model.state_dict(), plain.model.state_dict())


def test_apply_writes_the_average_into_the_model():
    ema = EMACallback(0.7)
    with pytest.raises(RuntimeError, match="no average yet"):
        ema.apply()
    runner = fit(LOADERS, callbacks=[ema])
    ema.apply()
    torch.testing.assert_close(
        runner.model.state_dict(), train_with_reference_average(0.7)[1].state_dict()
    )


def test_weights_loaded_after_training_are_not_replaced():
    runner = fit(LOADERS, callbacks=[EMACallback(0.7)])
    runner.model.load_state_dict(create_linear_model().state_dict())
    assert_equal(runner.predict_batch(FEATURES)["logits"], create_linear_model()(FEATURES))


def test_unfinished_prediction_does_not_affect_the_next_run():
    runner, plain = fit(LOADERS, callbacks=[EMACallback(0.7)]), fit(LOADERS)
    predictions = runner.predict_loader([FEATURES] * 2)
    next(predictions)
    fit(LOADERS, runner=runner, model=runner.model)
    predictions.close()
    assert_equal(runner.model.state_dict(), fit(LOADERS, model=plain.model).model.state_dict())


def test_parameter_gets_an_average_when_unfrozen(tmp_path):
    model = create_linear_model()
    model.bias.requires_grad_(False)
    unfreeze = call_at_step(4, lambda _: model.bias.requires_grad_())
    for epochs, names in [(1, ["weight"]), (2, ["weight", "bias"])]:
        options = {"num_epochs": epochs, "logdir": tmp_path, "resume": "auto"}
        fit(LOADERS, model=model, callbacks=[EMACallback(0.5), unfreeze], **options)
        checkpoint = torch.load(tmp_path / "checkpoints/last", weights_only=True)
        assert list(checkpoint["averages"]["ema"]["weights"]) == names


def test_buffers_are_averaged_with_the_parameters():
    model, ema = create_network(), EMACallback(0.7)
    expected = copy.deepcopy(model.state_dict())

    def update_expected(_):
        for key, raw in model.state_dict().items():
            expected[key] = expected[key].lerp(raw, 0.3) if raw.is_floating_point() else raw.clone()

    runner = fit(LOADERS, model=model, callbacks=[HookCallback(step_end=update_expected), ema])
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx(
        compute_loss(expected, create_network())
    )
    assert_equal(model.state_dict(), fit(LOADERS, model=create_network()).model.state_dict())
    ema.apply()
    torch.testing.assert_close(model.state_dict(), expected)


def test_infinite_replaced_and_resized_buffers_are_averaged():
    model, ema = create_linear_model(), EMACallback(0.5)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("replaced", torch.zeros(()))
    model.register_buffer("resized", torch.zeros(0))
    model.register_buffer("cache", torch.zeros(()), persistent=False)

    def replace_buffers(runner):
        model.replaced, model.cache = torch.tensor(8.0), torch.tensor(8.0)
        model.resized = torch.ones(runner.step)

    fit(LOADERS, model=model, callbacks=[HookCallback(step_end=replace_buffers), ema])
    ema.apply()
    assert [x.tolist() for x in model.buffers()] == [[0, -torch.inf], 7, [1, 1, 1], 8]


def train_batch_norm_on_ranks(logdir):
    def train(*callbacks, **options):
        loaders = {name: DataLoader(SampleDataset(16), 4) for name in ("train", "valid")}
        callbacks = [EMACallback(0.7), *callbacks]
        runner = fit(loaders, model=create_network(), callbacks=callbacks, num_epochs=2, **options)
        return runner.epoch_metrics, runner.predict_batch(FEATURES)

    options = {"logdir": logdir, "resume": "auto"}
    train(
        HookCallback(batch_end=lambda runner: runner.is_train_loader or runner.request_stop()),
        **options,
    )
    resumed = train(**options)
    assert_equal(resumed, train())
    return resumed


@pytest.mark.slow
def test_ranks_share_buffer_averages_and_resume_them_exactly(tmp_path):
    assert_equal(*run_on_ranks(2, train_batch_norm_on_ranks, tmp_path))


def test_checkpoint_without_buffer_averages_starts_them_from_its_buffers(tmp_path):
    fit(LOADERS, model=create_network(), callbacks=[EMACallback(0.7)], logdir=tmp_path)
    checkpoint = torch.load(tmp_path / "checkpoints/last", weights_only=True)
    averages = checkpoint["averages"]["ema"]["weights"]
    del averages["1.running_mean"], averages["1.running_var"]
    torch.save(checkpoint, tmp_path / "released.pt")
    ema = EMACallback(0.7)
    model = fit(
        LOADERS, model=create_network(), callbacks=[ema], resume=tmp_path / "released.pt"
    ).model
    ema.apply()
    assert_equal(dict(model.state_dict()), {**checkpoint["model"], **averages})


def test_bfloat16_model_is_averaged_in_float32():
    model, ema = nn.Linear(1, 1, bias=False).bfloat16(), EMACallback(0.999)
    nn.init.ones_(model.weight)
    callbacks = [HookCallback(step_end=lambda _: nn.init.constant_(model.weight, 2)), ema]
    fit([(torch.ones(1, 1).bfloat16(),) * 2] * 100, model=model, callbacks=callbacks)
    ema.apply()
    assert model.weight.item() == pytest.approx(2 - 0.999**100, abs=0.005)


@pytest.mark.parametrize("decay", [1, -0.1, 99.9, "0.9"])
def test_invalid_decay_raises(decay):
    with pytest.raises(ValueError, match="decay must be"):
        EMACallback(decay)


class InterpolatingOptimizer(torch.optim.SGD):
    """As the schedule-free optimizers, it trains at one point and is evaluated at another."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)
        self.param_groups[0]["train_mode"] = False

    def step(self):
        assert self.param_groups[0]["train_mode"]
        super().step()

    def _switch(self, mode, factor):
        group = self.param_groups[0]
        for parameter in group["params"] if group["train_mode"] != mode else ():
            parameter.data.mul_(factor)
        group["train_mode"] = mode

    def train(self):
        self._switch(True, 1 / 0.7)

    def eval(self):
        self._switch(False, 0.7)


class SwappingCallback:
    """Scores halved weights, and puts the raw ones back in a later hook."""

    def __init__(self, hook):
        self.raw = None
        setattr(self, hook, self.restore_raw_weights)

    def on_loader_start(self, runner):
        if not runner.is_train_loader:
            self.raw = copy.deepcopy(runner.model.state_dict())
            runner.model.load_state_dict({key: x / 2 for key, x in self.raw.items()})

    def restore_raw_weights(self, runner):
        if self.raw is not None:
            runner.model.load_state_dict(self.raw)
        self.raw = None


def create_averaged_model_callback(model):
    average = AveragedModel(model)

    def show(runner):
        runner.model = runner.model if runner.is_train_loader else average

    return HookCallback(step_end=lambda _: average.update_parameters(model), loader_start=show)


AVERAGING_METHODS = {
    "ema": lambda model: {"callbacks": [EMACallback(0.7)]},
    "optimizer": lambda model: {
        "optimizer": InterpolatingOptimizer(model.parameters()),
        "callbacks": [],
    },
    "swapping": lambda model: {"callbacks": [SwappingCallback("on_loader_end")]},
    "late swapping": lambda model: {"callbacks": [SwappingCallback("on_epoch_end")]},
    "another model": lambda model: {"callbacks": [create_averaged_model_callback(model)]},
}


@pytest.mark.parametrize("limit", [{"num_epochs": 2}, {"max_steps": 2}], ids=["whole", "cut"])
@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize("method", AVERAGING_METHODS)
def test_best_weights_equal_the_scored_weights(method, saving, limit, tmp_path):
    model = create_linear_model()
    options = AVERAGING_METHODS[method](model) | limit | ({"logdir": tmp_path} if saving else {})
    runner = fit(LOADERS, model=model, load_best_on_end=True, **options)
    assert compute_loss(model.state_dict()) == runner.best_metric
    assert runner.evaluate_loader(LOADERS["valid"])["loss"] == runner.best_metric
    assert not saving or compute_loss(read_best_weights(tmp_path)) == runner.best_metric


def test_resume_republishes_the_scored_weights(tmp_path):
    fit(LOADERS, callbacks=[EMACallback(0.7)], logdir=tmp_path)
    (tmp_path / "checkpoints/model.best.pth").unlink()
    runner = fit(LOADERS, callbacks=[EMACallback(0.7)], logdir=tmp_path, resume="auto")
    assert compute_loss(read_best_weights(tmp_path)) == runner.best_metric


def train_and_predict(method, *callbacks, loaders=LOADERS, **options):
    model = create_network()
    options |= AVERAGING_METHODS[method](model)
    options["callbacks"] += callbacks
    runner = fit(loaders, model=model, num_epochs=2, **options)
    return model.state_dict(), runner.predict_batch(FEATURES), runner.epoch_metrics


def stop_in_validation():
    return HookCallback(batch_end=lambda runner: runner.is_train_loader or runner.request_stop())


@pytest.mark.parametrize("stop", [stop_at(2), stop_in_validation()], ids=["training", "validation"])
@pytest.mark.parametrize("method", ["ema", "optimizer"])
def test_resume_with_averaging_is_exact(method, stop, tmp_path):
    train_and_predict(method, stop, logdir=tmp_path)
    assert_equal(
        train_and_predict(method, logdir=tmp_path, resume="auto"), train_and_predict(method)
    )


@pytest.mark.parametrize("method", ["ema", "optimizer"])
def test_evaluation_and_prediction_do_not_change_training(method):
    def evaluate_and_predict(runner):
        runner.request_evaluation("valid")
        runner.predict_batch(FEATURES)

    assert_equal(
        train_and_predict(method, HookCallback(step_end=evaluate_and_predict))[:2],
        train_and_predict(method)[:2],
    )


def check_resume_on_ranks(logdir):
    def train(*callbacks, **options):
        loaders = {
            "train": DataLoader(SampleDataset(16), 4),
            "valid": DataLoader(SampleDataset(6), 2),
        }
        return train_and_predict("ema", *callbacks, loaders=loaders, **options)

    train(stop_at(3), logdir=logdir / "resumed")
    assert_equal(train(logdir=logdir / "resumed", resume="auto"), train())

    for name, callbacks in {"with": [EMACallback(0.7)], "without": []}.items():
        wide = nn.Sequential(nn.Linear(4, 10_000), nn.Linear(10_000, 1))
        fit(DataLoader(SampleDataset(4), 2), model=wide, callbacks=callbacks, logdir=logdir / name)
    return sum(parameter.nbytes for parameter in wide.parameters())


@pytest.mark.slow
def test_ranks_resume_exactly_and_store_one_average(tmp_path):
    size = run_on_ranks(2, check_resume_on_ranks, tmp_path)[0]
    sizes = [(tmp_path / x / "checkpoints/last").stat().st_size for x in ("with", "without")]
    assert sizes[0] - sizes[1] == pytest.approx(size, rel=0.05)
