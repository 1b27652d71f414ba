"""No Python value that a compiled step reads goes stale."""

from unittest import mock

import pytest
import torch
from compiling import (
    _kernels,  # noqa: F401
    assert_matches_eager,
)
from torch import nn, optim
from toys import HookCallback, call_at_step, create_batches, create_linear_model, fit

from core_runner import SupervisedRunner
from core_runner._step.compiled import backend, function
from core_runner._step.compiled.torch_internals.dynamo import trace_function


class Annealed(SupervisedRunner):
    beta = 0.1

    def handle_batch(self, batch):
        loss = super().handle_batch(batch)
        penalty = self.model.weight.square().sum() * self.beta / self.epoch
        self.batch_metrics.update(penalty=penalty, beta=self.beta, rest=1 - self.beta)
        penalty *= max(self.beta, 0.2)
        penalty += self.beta
        return loss * min(1, (self.step + 1) / 100) + penalty


def test_changing_counters_and_floats_need_no_new_kernel(kernels):
    counts = []

    def anneal(runner):
        runner.beta += 0.01
        counts.append(len(kernels))

    def train(**options):
        callbacks = [HookCallback(step_end=anneal)]
        return fit(runner=Annealed(device="cpu"), callbacks=callbacks, num_epochs=5, **options)

    runner, _ = assert_matches_eager(train)
    assert runner.batch_metrics["penalty"].dtype == torch.float32
    assert counts[-1] == counts[-14]  # The counters' 0 and 1 have kernels of their own.


def test_changing_hyperparameters_need_no_new_kernel(kernels):
    def change(runner):
        runner.optimizer[1].param_groups[0]["weight_decay"] = runner.step % 2 / 10

    def train(**options):
        model = create_linear_model()
        optimizers = [optim.SGD([model.weight], momentum=0.9), optim.Adam([model.bias])]
        schedulers = [optim.lr_scheduler.OneCycleLR(x, 0.1, total_steps=9) for x in optimizers]
        return fit(
            model=model,
            optimizer=optimizers,
            scheduler=schedulers,
            scheduler_interval="step",
            callbacks=[HookCallback(step_end=change)],
            num_epochs=2,
            **options,
        )

    assert_matches_eager(train)
    assert len(kernels) == 1


def _reload_state(runner):
    state = runner.optimizer.state_dict()
    state["state"] = {
        key: {k: x * 2 for k, x in entries.items()} for key, entries in state["state"].items()
    }
    runner.optimizer.load_state_dict(state)


def _replace_bias(runner):
    bias = runner.model[1].bias = nn.Parameter(torch.ones(1))
    runner.optimizer.add_param_group({"params": [bias], "lr": 0.2})


def _transpose_moments(runner):
    moment = runner.optimizer.state[runner.model[1].weight]["exp_avg"]
    moment.data = moment.repeat(1, 2)[:, ::2]


def _get_step_count(runner):
    return runner.optimizer.state[runner.model[1].weight]["step"]


CHANGES = [
    lambda runner: setattr(runner.model[0], "p", 0.5),
    lambda runner: runner.model[0].eval(),
    lambda runner: runner.model[1].weight.requires_grad_(False),
    lambda runner: runner.model[1].weight.requires_grad_(True),  # It is now a step behind.
    lambda runner: _get_step_count(runner).data.zero_(),
    lambda runner: setattr(_get_step_count(runner), "data", torch.tensor(20.0)),
    lambda runner: _get_step_count(runner).share_memory_(),
    _reload_state,
    lambda runner: runner.optimizer.state.clear(),
    _transpose_moments,
    lambda runner: setattr(runner.model[1].weight, "data", torch.ones(1, 4)),
    lambda runner: setattr(runner.model[1].weight, "data", torch.arange(8.0).view(1, 8)[:, ::2]),
    _replace_bias,
    lambda runner: runner.model[1].register_forward_hook(lambda _, __, output: output * 2),
    lambda runner: runner.model[1].weight.register_hook(lambda gradient: -gradient),
    lambda runner: setattr(runner, "criterion", nn.L1Loss()),
]


def test_callback_changes_take_effect_at_next_step():
    def train(**options):
        model = nn.Sequential(nn.Dropout(0.1), create_linear_model())
        return fit(
            create_batches(*[4] * (len(CHANGES) + 2)),
            model=model,
            optimizer=optim.Adam(model.parameters(), lr=0.1),
            callbacks=[call_at_step(step, change) for step, change in enumerate(CHANGES, 1)],
            **options,
        )

    assert_matches_eager(train)


def test_loader_changes_take_effect_at_same_step():
    def train(**options):
        model = nn.Sequential(nn.Dropout(0.1), create_linear_model())
        optimizer = optim.Adam(model.parameters(), lr=0.1)

        def generate_batches():
            for index, batch in enumerate(create_batches(*[4] * 9)):
                model[0].training = index % 3 != 2
                optimizer.param_groups[0]["lr"] /= 2
                yield batch

        return fit(generate_batches(), model=model, optimizer=optimizer, **options)

    assert_matches_eager(train)


def test_float_that_was_constant_in_earlier_trace_is_an_input(kernels):
    class Switching(SupervisedRunner):
        def handle_batch(self, batch):
            loss = super().handle_batch(batch)
            return loss**self.beta if self.is_exponent else loss * self.beta

    def change(runner):
        runner.beta, runner.is_exponent = runner.beta / 3, False

    runner = Switching(device="cpu")
    runner.beta, runner.is_exponent = 1.5, True
    fit(runner=runner, callbacks=[HookCallback(step_end=change)], compile=True)
    assert len(kernels) == 2


def test_constant_float_needs_no_second_trace():
    model = nn.Sequential(nn.Dropout(0.1), nn.LayerNorm(4), create_linear_model())
    with mock.patch.object(
        backend, "convert_floats_to_tensors", wraps=backend.convert_floats_to_tensors
    ) as convert:
        fit(create_batches(4, 4), model=model, compile=True)
    assert convert.call_count == 1


def test_force_eager_stance_overrides_cached_kernel():
    runner, (batch,) = fit(compile=True), create_batches(4)
    runner.model.register_forward_hook(lambda *_: torch.tensor(torch.compiler.is_compiling()))
    assert runner.predict_batch(batch)["logits"]
    with torch.compiler.set_stance("force_eager"):
        assert not runner.predict_batch(batch)["logits"]


def test_only_changed_guards_enter_torch_compile(monkeypatch):
    compiled_calls, compile_function = [], torch.compile

    def compile_and_record(*args, **kwargs):
        compiled = compile_function(*args, **kwargs)
        return lambda *arguments: compiled_calls.append(arguments[0]) or compiled(*arguments)

    def scale(mode, tensor):
        return tensor * (2 if mode == "double" else 3)

    monkeypatch.setattr(torch, "compile", compile_and_record)
    traced = trace_function(scale, lambda graph, _: graph.forward)
    modes = ["double"] * 3 + ["triple"] * 3 + ["double"] * 3
    assert [traced(mode, torch.ones(())).item() for mode in modes] == [2] * 3 + [3] * 3 + [2] * 3
    assert compiled_calls == ["double", "triple", "double"]


def test_excessive_recompilation_raises(monkeypatch):
    monkeypatch.setattr(function, "_MAX_COMPILATION_COUNT", 2)
    model = nn.Sequential(nn.Dropout(0.1), create_linear_model())
    callback = HookCallback(step_end=lambda runner: setattr(model[0], "p", 0.5 / runner.step))
    with pytest.raises(RuntimeError, match=r"2 times in 2 batches.*in a tensor"):
        fit(model=model, callbacks=[callback], compile=True)
