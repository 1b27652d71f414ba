import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from toys import (
    HookCallback,
    ShufflingLoader,
    assert_equal,
    call_at_step,
    create_batches,
    create_linear_model,
    create_network,
    create_rows,
    fit,
)

from core_runner import Runner, SupervisedRunner


@pytest.mark.parametrize("clip", [None, 0.1])
def test_weights_equal_handwritten_loop(clip):
    loader = DataLoader(TensorDataset(*create_rows(22)), 4, shuffle=True)
    bare = create_network()
    optimizer = SGD(bare.parameters(), lr=0.05, momentum=0.9)
    torch.manual_seed(42)
    for _ in range(3):
        for features, targets in loader:
            optimizer.zero_grad()
            mse_loss(bare(features), targets).backward()
            if clip:
                nn.utils.clip_grad_norm_(bare.parameters(), clip)
            optimizer.step()
    runner = fit(
        {"train": loader, "valid": loader},
        model=create_network(),
        num_epochs=3,
        clip_grad_norm=clip,
    )
    assert_equal(runner.model.state_dict(), bare.state_dict())


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=7), st.integers(1, 4))
def test_accumulation_equals_large_batches(sizes, accumulate):
    large = [sum(sizes[i : i + accumulate]) for i in range(0, len(sizes), accumulate)]
    actual, expected = (
        fit(create_batches(*sizes), accumulate=accumulate),
        fit(create_batches(*large)),
    )
    assert actual.step == len(large)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    assert actual.epoch_metrics["train"] == pytest.approx(expected.epoch_metrics["train"], rel=1e-5)


def test_count_items_weights_batches():
    class Tokens(SupervisedRunner):
        def count_items(self, batch):
            return (batch["targets"] != -100).sum()

    logits = torch.randn(6, 3)
    targets = torch.tensor([0, 1, 2, -100, -100, -100])
    loader = list(zip(logits.split(2), targets.split(2), strict=True))  # The last has no token.
    result = Tokens(nn.Identity()).evaluate_loader(loader, criterion=nn.CrossEntropyLoss())
    assert result["loss"] == pytest.approx(nn.CrossEntropyLoss()(logits, targets).item())


@pytest.mark.parametrize(
    ("limits", "epoch", "step", "validations"),
    [
        ({}, 1, 4, 1),
        ({"num_epochs": 3}, 3, 12, 3),
        ({"max_steps": 10}, 3, 10, 3),
        ({"max_steps": 8}, 2, 8, 2),
        ({"max_steps": 4, "accumulate": 3}, 2, 4, 2),
        ({"max_steps": 10, "num_epochs": 2}, 2, 8, 2),
    ],
)
def test_limits_end_run_at_expected_step(limits, epoch, step, validations):
    ends = []
    runner = fit(
        {"train": create_batches(4, 4, 4, 4), "valid": create_batches(2)},
        callbacks=[HookCallback(loader_end=lambda runner: ends.append(runner.loader_key))],
        **limits,
    )
    assert (runner.epoch, runner.step, ends.count("valid")) == (epoch, step, validations)


def test_endless_stream_is_not_read_past_max_steps():
    taken = itertools.count()
    runner = fit((create_batches(4)[0] for _ in taken), max_steps=5)
    assert (next(taken), runner.num_epochs) == (5, None)
    assert math.isfinite(runner.epoch_metrics["train"]["loss"])


@pytest.mark.parametrize("loader", [[], iter(create_batches(4))], ids=["empty", "used up"])
def test_pass_without_batches_raises(loader):
    with pytest.raises(ValueError, match="'train' gave no batch"):
        fit(loader, num_epochs=2)


def test_stop_iteration_in_step_raises():
    class Faulty(SupervisedRunner):
        def handle_batch(self, batch):
            raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        fit(runner=Faulty())


def test_several_optimizers_all_step():
    model = create_linear_model()
    parts = {"w": SGD([model.weight], 0.05, 0.9), "b": SGD([model.bias], 0.05, 0.9)}
    assert_equal(fit(model=model, optimizer=parts).model.state_dict(), fit().model.state_dict())


def test_sparse_gradients_are_clipped_as_dense_ones():
    def weights(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4, sparse=sparse), nn.Linear(4, 1))
        loader = [(torch.tensor([1, 1, 3]), torch.full((3, 1), 9.0))] * 3
        fit(loader, model=model, optimizer=SGD(model.parameters(), 0.5), clip_grad_norm=0.5)
        return model.state_dict()

    torch.testing.assert_close(weights(sparse=True), weights(sparse=False))


@pytest.mark.parametrize(("interval", "halvings"), [("step", 8), ("epoch", 2)])
def test_scheduler_advances_at_its_interval(interval, halvings):
    model = create_linear_model()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"scheduler": scheduler, "scheduler_interval": interval, "num_epochs": 2}
    fit(model=model, optimizer=optimizer, **options)
    assert scheduler.get_last_lr() == [0.1 / 2**halvings]


def test_schedulers_get_metric_only_when_it_was_measured():
    class TakesMetric:
        def step(self, epoch=None, *, metric=None):
            seen.append(metric)

    seen, model = [], create_linear_model()
    optimizer = SGD(model.parameters(), 0.1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    scripted = HookCallback(
        epoch_start=lambda runner: runner.epoch % 2 and runner.skip_loader("valid"),
        loader_end=lambda runner: runner.loader_metrics.update(loss=float(runner.epoch)),
    )
    fit(
        {"train": create_batches(4), "valid": create_batches(4)},
        model=model,
        optimizer=optimizer,
        scheduler=[plateau, TakesMetric()],
        scheduler_interval="epoch",
        callbacks=[scripted],
        num_epochs=5,
    )
    assert seen == [None, 2.0, None, 4.0, None]
    assert optimizer.param_groups[0]["lr"] == 0.05


class OverflowingLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        return ((self.weight.half() + 1).float() * batch).mean()


@pytest.mark.parametrize("culprit", [1e4, math.inf], ids=["gradient", "loss"])
def test_fp16_skips_update_that_overflows(culprit):
    model = OverflowingLoss()
    optimizer = SGD(model.parameters(), 1.0)
    runner = fit(
        [torch.tensor([x]) for x in (0.25, culprit, 0.25, 0.25, 0.25)],
        runner=Runner(),
        model=model,
        optimizer=optimizer,
        scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5),
        scheduler_interval="step",
        precision="fp16",
        clip_grad_norm=0.3,  # It would clip only gradients that are still scaled.
    )
    assert (runner.step, optimizer.param_groups[0]["lr"]) == (4, 0.0625)
    assert model.weight.item() == -0.25 * (1 + 0.5 + 0.25 + 0.125)
    assert math.isfinite(runner.epoch_metrics["train"]["loss"])


def test_fp16_without_finite_gradients_raises():
    with pytest.raises(FloatingPointError, match="any fp16 scale"):
        fit(
            [torch.tensor([math.nan])],
            runner=Runner(),
            model=OverflowingLoss(),
            precision="fp16",
            max_steps=1,
        )


def test_bf16_computes_in_bfloat16():
    dtypes = set()
    watch = HookCallback(batch_end=lambda runner: dtypes.add(runner.output["logits"].dtype))
    runner = fit(
        {"train": create_batches(4), "valid": create_batches(4)},
        precision="bf16",
        callbacks=[watch],
    )
    assert (dtypes, runner.model.weight.dtype) == ({torch.bfloat16}, torch.float32)


def test_bf16_casts_weight_once_however_often_it_is_used():
    layer, casts = nn.Linear(4, 4), set()

    def note(saved):
        casts.update([saved.data_ptr()] if saved.shape == (4, 4) else [])
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        fit(
            create_batches(2),
            model=nn.Sequential(*[layer] * 10, create_linear_model()),
            precision="bf16",
        )
    assert len(casts) == 1


@pytest.mark.parametrize("clip", [None, 0.01])
def test_grad_norm_is_norm_before_clipping(clip):
    (features, targets), model = create_batches(4)[0], create_linear_model()
    mse_loss(model(features), targets).backward()
    norm = nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()
    assert fit(create_batches(4), clip_grad_norm=clip).grad_norm == (clip and norm)


def test_closure_optimizer_requires_manual_optimization():
    class WithClosure(Runner):
        def handle_batch(self, batch):
            def closure():
                self.optimizer.zero_grad()
                loss = mse_loss(self.model(batch[0]), batch[1])
                loss.backward()
                return loss

            self.optimizer.step(closure)

    model, data = create_linear_model(), create_batches(4)
    options = {"model": model, "optimizer": torch.optim.LBFGS(model.parameters())}
    with pytest.raises(TypeError, match=r"LBFGS .* override handle_batch"):
        fit(data, **options)
    assert fit(data, runner=WithClosure(), **options).step == 1
    assert mse_loss(model(data[0][0]), data[0][1]) < 1e-4


class ManualStep(Runner):
    def handle_batch(self, batch):
        loss = mse_loss(self.model["only"](batch[0]), batch[1])
        self.batch_metrics["own"] = loss
        if self.is_train_loader and self.optimizer["only"].defaults["lr"]:
            self.optimizer["only"].zero_grad()
            loss.backward()
            self.optimizer["only"].step()


def fit_manually(lr=0.05, **options):
    model = {"only": create_linear_model()}
    optimizer = {"only": SGD(model["only"].parameters(), lr, 0.9)}
    return fit(runner=ManualStep(), model=model, optimizer=optimizer, **options)


def test_manual_optimization_counts_steps():
    actual, expected = fit_manually(), fit()
    assert_equal(actual.model["only"].state_dict(), expected.model.state_dict())
    assert actual.step == 4
    assert actual.epoch_metrics["train"] == {"own": expected.epoch_metrics["train"]["loss"]}


def test_manual_optimization_without_step_raises():
    with pytest.raises(RuntimeError, match="stepped no optimizer"):
        fit_manually(lr=0)


@pytest.mark.parametrize(
    "option", [{"accumulate": 2}, {"clip_grad_norm": 1}, {"precision": "fp16"}]
)
def test_manual_optimization_with_automatic_option_raises(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fit_manually(**option)


def test_step_does_not_read_tensor_values(monkeypatch):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    def reads(steps):
        with Reads() as mode, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", lambda values: [x.item() for x in values[:1]])
            fit(
                create_batches(*[2] * steps),
                clip_grad_norm=1,
                metrics={"m": lambda x, y: (x - y).abs()},
            )
        return mode.count

    assert 0 < reads(3) == reads(30)


def test_batches_and_modules_move_to_device():
    runner = SupervisedRunner(create_linear_model(), "meta")
    assert runner.predict_batch(create_batches(3)[0])["logits"].is_meta
    assert next(runner.predict_loader(loader=create_batches(3)))["logits"].is_meta


def test_exception_closes_loaders_and_leaves_runner_usable():
    seen, loader, model = [], ShufflingLoader(8, 2), create_network().eval()
    runner = SupervisedRunner()
    callbacks = [
        call_at_step(2, lambda _: 1 / 0),
        HookCallback(exception=lambda x: seen.append(x.exception)),
    ]
    with pytest.raises(ZeroDivisionError) as raised:
        fit(loader, runner=runner, model=model, callbacks=callbacks)
    assert (seen, loader.closed, model.training) == ([raised.value], 1, False)
    assert fit(loader, runner=runner).step == 4


def test_frozen_submodule_mode_is_restored():
    model = create_network()
    model[1].eval()
    before = [module.training for module in model.modules()]
    fit({"train": create_batches(4), "valid": create_batches(4)}, model=model)
    assert [module.training for module in model.modules()] == before


@pytest.mark.filterwarnings("ignore:Guards may run slower")  # torch warns on Python 3.13.0.
def test_compiled_model_saves_unprefixed_keys(tmp_path):
    loaders = {"train": create_batches(4, 4), "valid": create_batches(4)}
    compiled = torch.compile(create_network(), backend="eager")
    fit(loaders, model=compiled, logdir=tmp_path)
    plain = create_network()
    plain.load_state_dict(torch.load(tmp_path / "checkpoints/model.best.pth", weights_only=True))
    first = copy.deepcopy(plain.state_dict())
    assert_equal(first, fit(loaders, model=create_network()).model.state_dict())
    resumed = fit(loaders, model=compiled, logdir=tmp_path, resume="auto", num_epochs=2)
    expected = fit(loaders, model=create_network(), num_epochs=2)
    assert resumed.epoch_metrics == expected.epoch_metrics


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loaders": {"fit": create_batches(4)}}, ValueError, "starts with 'train'"),
        ({"loaders": {"train": 3}}, TypeError, "iterables"),
        ({"optimizer": None}, ValueError, "no optimizer"),
        ({"optimizer": "adam"}, TypeError, "'adam'"),
        ({"accumulate": 0}, ValueError, "accumulate .* not 0"),
        ({"num_epochs": 1.5}, ValueError, "num_epochs .* not 1.5"),
        ({"clip_grad_norm": 0}, ValueError, "erase"),
        ({"precision": "fp8"}, ValueError, "bf16"),
        ({"resume": "auto"}, ValueError, "logdir"),
        ({"restart_loaders": True}, ValueError, "resume"),
        ({"scheduler": SGD([torch.ones(1)])}, ValueError, "scheduler_interval"),
        ({"scheduler_interval": "step"}, ValueError, "no scheduler"),
        ({"divided": ["trian"]}, ValueError, "did you mean 'train'"),
        ({"valid_loader": "test"}, ValueError, r"\['train'\]"),
        ({"load_best_on_end": True}, ValueError, "valid_loader"),
        ({"metrics": [len]}, TypeError, "names"),
        ({"loggers": [print]}, TypeError, "log_metrics"),
        ({"criterion": nn.MSELoss(reduction="sum")}, ValueError, "means over items"),
        ({"criterion": torch.sub}, ValueError, r"shape \(4, 1\)"),
        ({"criterion": None}, ValueError, "pass criterion"),
    ],
)
def test_invalid_argument_raises_before_first_step(options, error, message):
    model = create_linear_model()
    with pytest.raises(error, match=message):
        fit(model=model, **options)
    assert_equal(model.state_dict(), create_linear_model().state_dict())
