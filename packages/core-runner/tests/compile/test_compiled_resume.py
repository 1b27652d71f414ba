"""A compiled run resumes bit for bit, and shares its checkpoints with an eager one."""

import os
import signal
from functools import partial

import pytest
import torch
from compiling import (
    _kernels,  # noqa: F401
    assert_matches_eager,
    capture_messages,
    clear_kernel_caches,
    get_results,
    record_kernels,
)
from processes import launch_ranks
from torch import nn, optim
from toys import (
    HookCallback,
    assert_equal,
    call_at_step,
    create_batches,
    create_network,
    fit,
    stop_at,
)

from core_runner import EMACallback, SupervisedRunner
from core_runner._step.compiled.size_classes import classify_sizes
from core_runner._step.compiled.torch_internals.symbolic_shapes import SizeSpec


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(3, 16), nn.BatchNorm1d(16, affine=False)

    def forward(self, ids):
        hidden = self.norm(self.table(ids))
        if torch.compiler.is_compiling():
            return nn.functional.dropout(hidden, 0.3).sum(1, keepdim=True)
        kept = torch.rand(hidden.shape) >= 0.3  # The mask that a kernel draws.
        return (hidden * kept / 0.7).sum(1, keepdim=True)


def train_clicks(logdir, *callbacks, **options):
    torch.set_num_threads(2)  # The table's gradient must not depend on thread order.
    generator = torch.Generator().manual_seed(0)
    data = [
        (torch.randint(3, (size,), generator=generator), torch.randn(size, 1, generator=generator))
        for size in (4000, 4000, 300)
    ]
    model = Clicks()
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    runner = fit(
        data,
        model=model,
        optimizer=optimizer,
        scheduler=optim.lr_scheduler.StepLR(optimizer, 1, 0.9),
        scheduler_interval="step",
        clip_grad_norm=1.0,
        callbacks=callbacks,
        num_epochs=3,
        logdir=logdir,
        resume="auto",
        **{"compile": True, **options},
    )
    return get_results(runner)


def kill_after_checkpoint(logdir):
    save = call_at_step(2, lambda runner: runner.request_checkpoint())
    train_clicks(logdir, save, call_at_step(3, lambda _: os.kill(os.getpid(), signal.SIGKILL)))


@pytest.mark.real_kernels
def test_killed_run_resumes_exactly_and_matches_eager(tmp_path, kernels):
    """The resumed run starts with the short batch, which the uninterrupted run saw last."""
    try:
        expected, messages = capture_messages(
            partial(train_clicks, tmp_path / "expected", verbose=True)
        )
        assert (len(kernels), messages) == (1, [])
        eager = train_clicks(tmp_path / "eager", compile=False)
        torch.testing.assert_close(expected, eager, rtol=1e-3, atol=1e-4)

        assert launch_ranks(0, kill_after_checkpoint, tmp_path / "killed")[1] == [-signal.SIGKILL]
        clear_kernel_caches()
        assert_equal(train_clicks(tmp_path / "killed"), expected)

        # An error among the kernel's threads would abort the process.
        states = []

        def corrupt_second_batch(runner):
            states[:] = runner.optimizer.state.values()
            runner.batch["features"][-1] += 3 * (runner.step == 1)

        with pytest.raises(IndexError, match="index out of range"):
            train_clicks(tmp_path / "corrupted", HookCallback(batch_start=corrupt_second_batch))
        assert [state["step"] for state in states] == [1]
    finally:
        torch.set_num_threads(1)
    assert not torch.are_deterministic_algorithms_enabled()


def test_kernel_tuning_is_independent_of_batch_order():
    def list_tuned_sizes(*sizes):
        with record_kernels(is_real=False) as graphs:
            fit(create_batches(*sizes), compile=True)
        values = [[node.meta.get("val") for node in graph.graph.nodes] for graph in graphs]
        return sorted(
            next(x.node.hint for x in each if isinstance(x, torch.SymInt)) for each in values
        )

    assert list_tuned_sizes(4, 20, 9, 200) == list_tuned_sizes(200, 9, 20, 4) == [16, 256]


@pytest.mark.parametrize(
    ("accepts", "values", "expected"),
    [
        (lambda n: True, range(2, 5000), {16, 256, 4096, 65536}),
        (lambda n: n <= 100, range(2, 101), {16, 32, 64}),
        (lambda n: n % 3 == 0, range(33, 128, 3), {63, 126}),
    ],
)
def test_sizes_fall_into_few_classes(accepts, values, expected):
    classes = {
        classify_sizes([value], [True], lambda sizes: accepts(*sizes))[0] for value in values
    }
    assert classes == {SizeSpec(value, is_variable=True) for value in expected}


def test_sizes_that_must_be_equal_change_together():
    classes = classify_sizes([23, 5, 23], [True] * 3, lambda sizes: sizes[0] == sizes[2])
    assert [size.value for size in classes] == [256, 16, 256]


def test_size_without_representative_is_constant():
    classes = classify_sizes([1, 100, 7], [True] * 3, lambda sizes: sizes[1] == 100)
    assert classes == (
        SizeSpec(1, is_variable=False),
        SizeSpec(100, is_variable=False),
        SizeSpec(16, is_variable=True),
    )


def test_eager_fallback_persists_after_resume(tmp_path, kernels):
    class PrintingRunner(SupervisedRunner):
        def handle_batch(self, batch):
            if self.step == 1:
                print("second step")
            return super().handle_batch(batch)

    def train(**options):
        runner = PrintingRunner(device="cpu")
        return fit(
            runner=runner, logdir=tmp_path, resume="auto", compile=True, verbose=True, **options
        )

    _, (message,) = capture_messages(partial(train, callbacks=[stop_at(2)]))
    assert 'print("second step")' in message
    kernel_count = len(kernels)
    assert capture_messages(train)[1] == [message]
    assert len(kernels) == kernel_count


def test_checkpoints_load_in_both_eager_and_compiled_runs(tmp_path):
    def train(**options):
        model = create_network()
        return fit(model=model, optimizer=optim.Adam(model.parameters(), eps=0.1), **options)

    for stop, compiled in [(1, True), (2, False), (4, True)]:
        runner = train(logdir=tmp_path, resume="auto", callbacks=[stop_at(stop)], compile=compiled)
    assert runner.step == 4
    torch.testing.assert_close(get_results(runner)["moments"], get_results(train())["moments"])
    torch.testing.assert_close(get_results(runner)["weights"], get_results(train())["weights"])


def test_ema_and_edited_learning_rate_match_eager(tmp_path):
    def train(**options):
        logdir = tmp_path / str(options["compile"])
        for lr, epochs in [(0.1, 1), (0.01, 2)]:
            model = create_network()
            runner = fit(
                {"train": create_batches(4, 4), "valid": create_batches(4, seed=1)},
                model=model,
                optimizer=optim.SGD(model.parameters(), lr=lr, momentum=0.9),
                callbacks=[EMACallback(0.5)],
                num_epochs=epochs,
                logdir=logdir,
                resume="auto",
                **options,
            )
        return runner

    runner, _ = assert_matches_eager(train)
    assert runner.optimizer.param_groups[0]["lr"] == 0.01


def test_best_weights_from_before_unfreezing_are_loaded(tmp_path):
    def train(**options):
        model = create_network()
        model[0].requires_grad_(False)
        first_is_best = HookCallback(
            loader_end=lambda runner: runner.loader_metrics.update(loss=runner.epoch)
        )
        return fit(
            {"train": create_batches(4, 4), "valid": create_batches(4, seed=1)},
            model=model,
            callbacks=[call_at_step(3, lambda _: model.requires_grad_()), first_is_best],
            num_epochs=2,
            logdir=tmp_path / str(options["compile"]),
            save_frozen=False,
            load_best_on_end=True,
            **options,
        )

    runner, _ = assert_matches_eager(train)
    assert_equal(runner.model[0].weight, create_network()[0].weight)
