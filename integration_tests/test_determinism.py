"""`deterministic=True` is all that an exact resume on a device needs."""

from functools import partial

import pytest
import torch
from torch import nn

from core_runner import EMACallback, SupervisedRunner
from device_jobs import (
    JOBS,
    Tabular,
    assert_resumes_exactly,
    build_loader,
    collect_results,
    find_notes,
    train_job,
)
from support import assert_bit_equal

pytestmark = pytest.mark.usefixtures("accelerator", "default_algorithms")


class SimulatedRecurrent(Tabular):
    """Like cuDNN's RNN, it has a dropout state that is reseeded whenever the generator is set."""

    reseed_count = None

    def forward(self, ids):
        logits = super().forward(ids)
        if not self.training:
            return logits
        if self.reseed_count != torch.standin.reseed_count:
            self.reseed_count = torch.standin.reseed_count
            seed = torch.randint(2**31, (), device=ids.device).item()
            self.generator = torch.Generator().manual_seed(seed)
        return logits * torch.rand(logits.shape, generator=self.generator).to(ids.device)


@pytest.fixture
def train_recurrent(device):
    if device == "cuda":
        return partial(train_job, device, "recurrent")
    return partial(train_job, device, build_model=SimulatedRecurrent)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("job", JOBS)
def test_each_kind_of_model_resumes_exactly(job, precision, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert_resumes_exactly(partial(train_job, device, job, precision=precision), tmp_path)


def test_recurrent_dropout_resumes_exactly(train_recurrent, tmp_path):
    assert_resumes_exactly(train_recurrent, tmp_path)


@pytest.mark.parametrize("deterministic", [True, False])
def test_recurrent_dropout_ignores_saves_and_evaluations_only_if_deterministic(
    deterministic, train_recurrent, tmp_path
):
    class Interrupt:
        def on_step_end(self, runner):
            if runner.step % 4 == 0:
                runner.request_evaluation("valid")
                runner.request_checkpoint()

    train = partial(train_recurrent, validate=True, deterministic=deterministic)
    expected = train().model.state_dict()
    actual = train(logdir=tmp_path, callbacks=[Interrupt()]).model.state_dict()
    assert all(torch.equal(actual[name], expected[name]) for name in expected) == deterministic


def build_adamw(**options):
    return partial(torch.optim.AdamW, **options)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_optimizers_with_step_counts_on_the_device_compile_like_the_others(option, device, capsys):
    expected = collect_results(train_job(device, compile=True))
    runner = train_job(device, compile=True, build_optimizer=build_adamw(**{option: True}))
    assert find_notes(capsys) == []
    assert_bit_equal(collect_results(runner), expected)
    steps = [state["step"] for state in runner.optimizer.state.values()]
    assert [(step.device.type, step.item()) for step in steps] == [(device, 18)] * len(steps)


@pytest.mark.usefixtures("kernels")
def test_step_count_that_is_changed_on_the_device_is_read_again(device):
    class ResetStepCounts:
        def on_epoch_end(self, runner):
            for state in runner.optimizer.state.values():
                state["step"].zero_()

    train = partial(train_job, device, compile=True, callbacks=[ResetStepCounts()])
    expected = collect_results(train())
    assert_bit_equal(collect_results(train(build_optimizer=build_adamw(fused=True))), expected)


@pytest.mark.usefixtures("kernels")
def test_compiled_fused_optimizer_matches_the_eager_one(device):
    options = {"build_model": partial(Tabular, dropout=0.0), "max_steps": 4}
    train = partial(train_job, device, build_optimizer=build_adamw(fused=True), **options)
    actual, expected = (collect_results(train(compile=x)) for x in (True, False))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "options",
    [
        {"build_optimizer": build_adamw(fused=True)},
        {"build_optimizer": build_adamw(capturable=True)},
        {"build_optimizer": build_adamw(foreach=True)},
        {"build_optimizer": build_adamw(fused=True), "compile": True},
        {"precision": "fp16", "compile": True},
        {"accumulate": 2, "compile": True},
        {"background_saves": True},
    ],
    ids=["fused", "capturable", "foreach", "compiled", "fp16", "accumulation", "background"],
)
def test_each_option_resumes_exactly(options, device, tmp_path):
    def train(**more):
        return train_job(device, callbacks=[EMACallback(0.9)], **options, **more)

    assert_resumes_exactly(train, tmp_path, stop_step=4)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("starts_on_cpu", [False, True])
def test_checkpoint_moves_between_the_device_and_the_cpu(starts_on_cpu, fused, device, tmp_path):
    first, second = ("cpu", device) if starts_on_cpu else (device, "cpu")
    options = {"build_model": partial(Tabular, dropout=0.0)}
    options["build_optimizer"] = build_adamw(fused=fused)
    train_job(first, logdir=tmp_path, max_steps=4, **options)
    actual = collect_results(train_job(second, logdir=tmp_path, max_steps=8, **options))
    expected = collect_results(train_job(second, max_steps=8, **options))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("cuda")
def test_pinning_dataloader_with_workers_resumes_exactly(device, tmp_path):
    ids = torch.randint(50, (512, 3), generator=torch.Generator().manual_seed(0))

    def train(**options):
        dataset = torch.utils.data.TensorDataset(ids, ids[:, 0] % 2)
        loader_options = {"num_workers": 2, "pin_memory": True, "persistent_workers": True}
        loader = torch.utils.data.DataLoader(dataset, 64, shuffle=True, **loader_options)
        return train_job(device, loaders={"train": loader}, **options)

    assert_resumes_exactly(train, tmp_path, stop_step=3)


@pytest.mark.usefixtures("cuda")
def test_adagrad_built_before_the_move_trains_sparse_embeddings(device):
    model = Tabular(sparse=True)
    before = model.table.weight.detach().clone()
    SupervisedRunner(model, device).train(
        loaders={"train": build_loader()},
        criterion=nn.CrossEntropyLoss(),
        optimizer=torch.optim.Adagrad(model.parameters()),
        clip_grad_norm=1.0,
    )
    assert 0 < (model.table.weight.cpu() - before).abs().max() < 1
