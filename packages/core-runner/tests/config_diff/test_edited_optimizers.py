"""A resume takes the optimizer settings that the script has changed, and keeps all others."""

import inspect
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.data import DataLoader
from toys import (
    HookCallback,
    SampleDataset,
    ShufflingLoader,
    assert_equal,
    call_at_step,
    create_batches,
    create_linear_model,
    fit,
    stop_at,
)

from core_runner import CheckpointError, EarlyStoppingCallback, Runner

DATA = create_batches(4, 4, 4, 4)
# These two need a closure or sparse gradients, and are tested on their own.
OPTIMIZER_CLASSES = [
    optimizer_class
    for name, optimizer_class in inspect.getmembers(optim, inspect.isclass)
    if issubclass(optimizer_class, optim.Optimizer)
    and name not in ("Optimizer", "LBFGS", "SparseAdam")
]


def create_square_network():
    """Return layers of equal shape, so that swapped optimizer states would raise no error."""
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4, bias=False) for _ in range(3)]
    return nn.Sequential(*layers, nn.Linear(4, 1, bias=False))


def run(create_optimizer, logdir=None, steps=10, **options):
    model = create_square_network()
    saving = {"logdir": logdir, "resume": "auto"} if logdir else {}
    optimizer = create_optimizer(list(model.parameters()))
    return fit(DATA, model=model, optimizer=optimizer, max_steps=steps, **saving, **options)


def get_weights(runner):
    return runner.model.state_dict()


def set_at_step(step, group=0, **values):
    return call_at_step(step, lambda runner: runner.optimizer.param_groups[group].update(values))


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_changed_setting_applies_from_the_resumed_step(optimizer_class, tmp_path, capsys):
    edit = (
        {"etas": (0.4, 1.1)}
        if optimizer_class is optim.Rprop
        else {"lr": 0.001, "weight_decay": 0.5}
    )
    run(lambda p: optimizer_class(p, lr=0.1), tmp_path, 6)
    resumed = run(lambda p: optimizer_class(p, **{"lr": 0.1} | edit), tmp_path, verbose=True)
    expected = run(lambda p: optimizer_class(p, lr=0.1), callbacks=[set_at_step(6, **edit)])
    assert_equal(get_weights(resumed), get_weights(expected))
    output = (
        "etas was [0.5, 1.2]" if optimizer_class is optim.Rprop else "lr was 0.1 and is now 0.001"
    )
    assert f"{optimizer_class.__name__}'s {output}" in capsys.readouterr().out


def test_changed_learning_rate_applies_to_sparse_adam(tmp_path):
    def train(lr, **options):
        torch.manual_seed(0)
        model = nn.Embedding(4, 1, sparse=True)
        data = [(torch.arange(4), torch.ones(4, 1))]
        return fit(data, model=model, optimizer=optim.SparseAdam(model.parameters(), lr), **options)

    train(0.1, max_steps=2, logdir=tmp_path)
    resumed = train(0.01, max_steps=4, logdir=tmp_path, resume="auto")
    expected = train(0.1, max_steps=4, callbacks=[set_at_step(2, lr=0.01)])
    assert_equal(get_weights(resumed), get_weights(expected))


def test_change_is_applied_once_and_keeps_callback_updates(tmp_path, capsys):
    def sgd(decay):
        return lambda p: optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=decay)

    callbacks = [set_at_step(2, lr=0.03), set_at_step(7, weight_decay=0.2)]
    run(sgd(0), tmp_path, 5, callbacks=callbacks)
    run(sgd(0.1), tmp_path, 8, callbacks=callbacks)
    resumed = run(sgd(0.1), tmp_path, callbacks=callbacks, verbose=True)
    expected = run(sgd(0), callbacks=[*callbacks, set_at_step(5, weight_decay=0.1)])
    assert_equal(get_weights(resumed), get_weights(expected))
    assert " was " not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("optimizer_class", "edit", "average"),
    [
        (optim.AdamW, {"amsgrad": True}, "max_exp_avg_sq"),
        (optim.RMSprop, {"centered": True}, "grad_avg"),
        (optim.RMSprop, {"momentum": 0.9}, "momentum_buffer"),
        (optim.SGD, {"momentum": 0.9}, "momentum_buffer"),
    ],
)
def test_enabled_setting_initializes_its_buffer(optimizer_class, edit, average, tmp_path):
    run(lambda p: optimizer_class(p, lr=0.01), tmp_path, 6)
    optimizer = run(lambda p: optimizer_class(p, lr=0.01, **edit), tmp_path).optimizer
    assert [state[average].any() for state in optimizer.state.values()] == [True] * 4


@st.composite
def generate_group_layouts(draw):
    """The four parameters in any order, cut into groups."""
    order = draw(st.permutations(range(4)))
    cuts = [0, *sorted(draw(st.sets(st.integers(1, 3)))), 4]
    return [order[start:stop] for start, stop in pairwise(cuts)]


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True)
@given(generate_group_layouts(), generate_group_layouts(), st.booleans())
def test_optimizer_state_follows_parameters_into_any_groups(tmp_path_factory, old, new, scheduled):
    def train(layout, **options):
        model = create_square_network()
        parameters = list(model.parameters())
        optimizer = optim.Adam([{"params": [parameters[i] for i in group]} for group in layout])
        if scheduled:
            scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
            options |= {"scheduler": scheduler, "scheduler_interval": "step"}
        return get_weights(fit(DATA, model=model, optimizer=optimizer, **options))

    logdir = tmp_path_factory.mktemp("run")
    train(old, max_steps=5, logdir=logdir)
    assert_equal(train(new, max_steps=9, logdir=logdir, resume="auto"), train(old, max_steps=9))


def test_reordered_groups_and_optimizers_keep_their_own_settings(tmp_path, capsys):
    def forwards(p):
        groups = [{"params": p[:1], "lr": 0.1}, {"params": p[1:2], "lr": 0.01}]
        return [optim.Adam(groups), optim.Adam(p[2:], lr=0.02)]

    def backwards(p):
        groups = [{"params": p[1:2], "lr": 0.01}, {"params": p[:1], "lr": 0.1}]
        return [optim.Adam(p[2:], lr=0.02), optim.Adam(groups)]

    halve = call_at_step(2, lambda runner: runner.optimizer[0].param_groups[0].update(lr=0.05))
    run(forwards, tmp_path, 6, callbacks=[halve])
    resumed = run(backwards, tmp_path, verbose=True)
    assert_equal(get_weights(resumed), get_weights(run(forwards, callbacks=[halve])))
    assert " was " not in capsys.readouterr().out


def test_reordered_tensors_outside_the_model_keep_their_values(tmp_path):
    def train(step, **options):
        scale, shift = (torch.tensor(x, requires_grad=True) for x in (1.0, -1.0))
        model = create_square_network()
        optimizer = optim.Adam([*model.parameters(), *[scale, shift][::step]], lr=0.1)

        def criterion(output, target):
            return (output * scale + shift - target).square().mean()

        fit(DATA, model=model, optimizer=optimizer, criterion=criterion, **options)
        return scale, shift

    train(1, max_steps=3, logdir=tmp_path)
    assert_equal(train(-1, max_steps=6, logdir=tmp_path, resume="auto"), train(1, max_steps=6))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (optim.Adam, optim.AdamW, r"were \['Adam'\] and are now \['AdamW'\].*warm_start"),
        (lambda p: optim.Adam(p[:2]), lambda p: optim.Adam(p[1:3]), r"trains \['model.2.weight'\]"),
        (optim.Adam, lambda p: optim.Adam(p[1:]), r"no longer trains \['model.0.weight'\]"),
        (optim.Adam, lambda p: [optim.Adam(p[:2]), optim.Adam(p[2:])], "the optimizers were"),
        (optim.Rprop, lambda p: optim.Rprop(p, 0.5), "lr was 0.01 and is now 0.5, but"),
        (optim.Adagrad, lambda p: optim.Adagrad(p, initial_accumulator_value=1), "first step"),
    ],
)
def test_inapplicable_change_raises(old, new, message, tmp_path):
    run(old, tmp_path, 6)
    with pytest.raises(CheckpointError, match=message):
        run(new, tmp_path)
    assert_equal(get_weights(run(old, tmp_path)), get_weights(run(old)))


def test_joining_groups_with_diverged_settings_raises(tmp_path):
    def split(p):
        return optim.SGD([{"params": p[:2]}, {"params": p[2:]}], lr=0.1)

    run(split, tmp_path, 6, callbacks=[set_at_step(2, lr=0.03)])
    with pytest.raises(CheckpointError, match=r"lr had become 0\.03 and 0\.1"):
        run(lambda p: optim.SGD(p, lr=0.1), tmp_path)


@pytest.mark.parametrize(
    "ending",
    [
        {"steps": 6},
        {"steps": None, "num_epochs": 2},
        {"callbacks": lambda: [EarlyStoppingCallback(1, "train", "loss", True, min_delta=1e9)]},
    ],
    ids=["max_steps", "num_epochs", "early stop"],
)
@pytest.mark.parametrize("edit", [{"lr": 0.001}, {"clip_grad_norm": 2.0}])
def test_change_to_finished_run_raises_on_every_resume(ending, edit, tmp_path):
    def train(lr=0.1, **options):
        options |= {key: value() if callable(value) else value for key, value in ending.items()}
        return get_weights(run(lambda p: optim.SGD(p, lr=lr), tmp_path, **options))

    finished = train()
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"is now (0\.001|2\.0).* no step is left"):
            train(**edit)
    assert_equal(train(), finished)


def test_new_class_weights_apply(tmp_path, capsys):
    def train(weight, **options):
        criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([weight]))
        return get_weights(run(optim.Adam, criterion=criterion, **options))

    train(1.0, logdir=tmp_path, steps=6)
    switch = call_at_step(6, lambda runner: runner.criterion.pos_weight.fill_(5.0))
    assert_equal(train(5.0, logdir=tmp_path, verbose=True), train(1.0, callbacks=[switch]))
    assert "pos_weight was [1.0] and is now [5.0]" in capsys.readouterr().out


def test_objects_advanced_by_an_earlier_call_are_not_a_change(tmp_path, capsys):
    def parts():
        model = create_square_network()
        optimizer = optim.Adam(model.parameters(), lr=0.1)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        timing = {"scheduler_interval": "step", "max_steps": 10}
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, **timing}

    reused = parts() | {"logdir": tmp_path, "resume": "auto", "verbose": True}
    crash = HookCallback(step_end=lambda runner: 1 / (runner.step - 5))
    with pytest.raises(ZeroDivisionError):
        fit(DATA, callbacks=[call_at_step(3, Runner.request_checkpoint), crash], **reused)
    fit(DATA, callbacks=[stop_at(7)], **reused)
    assert " was " not in capsys.readouterr().out

    reused["optimizer"].param_groups[0]["eps"] = 0.5
    expected = fit(DATA, callbacks=[set_at_step(7, eps=0.5)], **parts())
    assert_equal(get_weights(fit(DATA, **reused)), get_weights(expected))


def test_format_1_keeps_saved_settings_and_reports_ignored_ones(capsys):
    def train(lr, gamma):
        model = create_linear_model()
        optimizer = optim.Adam(model.parameters(), lr)
        fit(
            {
                "train": DataLoader(SampleDataset(16), 4, shuffle=True),
                "valid": ShufflingLoader(6, 4),
            },
            model=model,
            optimizer=optimizer,
            scheduler=optim.lr_scheduler.ExponentialLR(optimizer, gamma),
            scheduler_interval="step",
            num_epochs=2,
            resume=Path(__file__).parents[1] / "samples" / "format-1.pt",
            restart_loaders=True,
            verbose=True,
        )
        return model.state_dict(), capsys.readouterr().out

    (as_saved, silent), (edited, output) = train(0.01, 0.9), train(0.5, 0.1)
    assert_equal(edited, as_saved)
    assert (
        "Adam's lr was 0.01 and is now 0.5; ExponentialLR's gamma was 0.9 and is now 0.1" in output
    )
    assert "format 1" not in silent


def test_lbfgs_resumes_with_its_history_and_a_new_learning_rate(tmp_path):
    class WithClosure(Runner):
        def handle_batch(self, batch):
            def closure():
                self.optimizer.zero_grad()
                loss = nn.functional.mse_loss(self.model(batch[0]), batch[1])
                loss.backward()
                return loss

            self.optimizer.step(closure)

    def train(lr, *arguments, **options):
        def create_optimizer(parameters):
            return optim.LBFGS(parameters, lr, max_iter=2, history_size=3)

        return get_weights(run(create_optimizer, *arguments, runner=WithClosure(), **options))

    train(0.1, tmp_path, 3)
    assert_equal(train(0.1, tmp_path, 5), train(0.1, None, 5))
    assert_equal(train(0.05, tmp_path, 7), train(0.1, None, 7, callbacks=[set_at_step(5, lr=0.05)]))
