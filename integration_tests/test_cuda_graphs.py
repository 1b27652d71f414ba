"""`cuda_graph=True` replays the compiled step, and equals the uncaptured run bit for bit."""

import gc
import itertools
from functools import partial

import pytest
import torch
from torch import nn

from collation_facade import TensorLoader
from core_runner import EMACallback, SupervisedRunner
from device_jobs import (
    BATCHES_PER_EPOCH,
    Tabular,
    assert_resumes_exactly,
    collect_results,
    find_notes,
    train_job,
)
from support import assert_bit_equal

pytestmark = pytest.mark.usefixtures("accelerator", "default_algorithms", "kernels")


@pytest.fixture
def compare_with_uncaptured(device, replays, capsys):
    """A function that trains with and without graphs, checks the results, and returns the notes."""

    def compare(build_callbacks=list, **options):
        train = partial(train_job, device, compile=True, **options)
        expected = collect_results(train(callbacks=build_callbacks()))
        assert (replays, find_notes(capsys)) == ([], [])
        assert_bit_equal(
            collect_results(train(cuda_graph=True, callbacks=build_callbacks())), expected
        )
        return find_notes(capsys)

    return compare


class DeclaredRunner(SupervisedRunner):
    """For subclasses with their own `handle_batch`, all of whose batches are then compiled."""

    def count_items(self, batch):
        return len(batch["targets"])


def is_correct(logits, targets):
    return logits.argmax(1) == targets


# Three epochs have 18 batches. Two precede the first capture, and so does the first short one.
@pytest.mark.parametrize(
    ("options", "replay_count"),
    [
        pytest.param({}, 15, id="fp32"),
        pytest.param({"precision": "bf16", "validate": True}, 30, id="bf16 and validation"),
        pytest.param({"accumulate": 2}, 15 + 7, id="accumulation"),
        pytest.param({"metrics": {"accuracy": is_correct}}, 15 + 16, id="metrics"),
        pytest.param(
            {"build_callbacks": lambda: [EMACallback(0.9)], "validate": True}, 30, id="EMA"
        ),
        pytest.param({"build_optimizer": partial(torch.optim.AdamW, fused=True)}, 15, id="fused"),
        pytest.param({"build_optimizer": partial(torch.optim.SGD, momentum=0.9)}, 15, id="SGD"),
        pytest.param({"build_optimizer": torch.optim.RMSprop}, 15 + 16, id="eager optimizer"),
    ],
)
def test_replays_equal_the_uncaptured_run(options, replay_count, compare_with_uncaptured, replays):
    is_eager = options.get("build_optimizer") is torch.optim.RMSprop
    notes = compare_with_uncaptured(**options, verbose=not is_eager)
    assert (notes, len(replays)) == ([], replay_count)


def test_fp16_replays_follow_the_loss_scale(compare_with_uncaptured, replays):
    assert compare_with_uncaptured(precision="fp16") == []
    assert len(replays) > 15


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("job", ["convolutional", "transformer"])
def test_library_kernels_replay_exactly(job, compare_with_uncaptured, replays):
    assert compare_with_uncaptured(job=job, precision="bf16") == []
    assert len(replays) == 15


@pytest.mark.usefixtures("cuda")
def test_sparse_gradients_follow_a_replay(compare_with_uncaptured, replays):
    options = {"build_model": partial(Tabular, sparse=True), "build_optimizer": torch.optim.SGD}
    compare_with_uncaptured(**options, verbose=False)
    assert len(replays) == 15


@pytest.mark.parametrize("job", ["tabular", "convolutional", "transformer"])
def test_captured_run_resumes_exactly(job, device, replays, tmp_path, request):
    if job != "tabular":
        request.getfixturevalue("cuda")
    options = {"compile": True, "cuda_graph": True, "precision": "bf16"}
    assert_resumes_exactly(
        lambda **more: train_job(device, job, callbacks=[EMACallback(0.9)], **options, **more),
        tmp_path,
    )
    assert len(replays) > 15


class Annealed(DeclaredRunner):
    def on_batch_start(self, runner):
        self.coefficient = 1 / (2 + self.step)

    def handle_batch(self, batch):
        loss = super().handle_batch(batch) * (1 - self.coefficient)
        self.batch_metrics["coefficient"] = 2 * self.coefficient
        return loss + self.output["logits"].square().mean() * (self.step / 100)


def test_annealed_floats_are_inputs_of_one_graph(compare_with_uncaptured, replays, device):
    options = {"runner_class": Annealed, "build_model": partial(Tabular, dropout=0.0)}
    options["build_optimizer"] = torch.optim.SGD
    assert compare_with_uncaptured(**options) == []
    assert len(replays) >= 12
    assert len(set(replays)) == 2  # Full batches and short ones.
    captured = collect_results(train_job(device, compile=True, cuda_graph=True, **options))
    eager = collect_results(train_job(device, **options))
    torch.testing.assert_close(captured, eager, rtol=1e-4, atol=1e-5)


class CountsOnTheHost(DeclaredRunner):
    def on_experiment_start(self, runner):
        self.call_count = torch.zeros((), device="cpu")

    def handle_batch(self, batch):
        self.call_count += 1
        return super().handle_batch(batch) * torch.rand((), device="cpu") / self.call_count


def test_host_tensors_and_random_numbers_advance_in_each_step(compare_with_uncaptured, replays):
    assert compare_with_uncaptured(runner_class=CountsOnTheHost) == []
    assert len(replays) == 15


class ReturnsViews(DeclaredRunner):
    """It leaves a strided view of the logits, and a view of its own state, for a hook to use."""

    def on_experiment_start(self, runner):
        self.memory, self.host_count = torch.zeros(4, device=self.device), torch.zeros(())

    def handle_batch(self, batch):
        torch._foreach_add_([self.host_count], 1)
        batch["features"][batch["features"] == 7] = 0
        loss = super().handle_batch(batch)
        self.column, self.slot = self.output["logits"].detach()[:, 0], self.memory[1:3]
        return loss * self.host_count

    def on_step_end(self, runner):
        assert self.column.stride() == (2,)
        self.slot.add_(1)
        self.batch_metrics |= {"column": self.column.sum(), "memory": self.memory[2] + 0}
        self.batch_metrics["host_count"] = self.host_count.item()


def test_outputs_keep_their_strides_and_aliases(compare_with_uncaptured, replays, device):
    assert compare_with_uncaptured(runner_class=ReturnsViews) == []
    assert len(replays) == 15
    runner = train_job(device, runner_class=ReturnsViews, compile=True, cuda_graph=True)
    assert (runner.memory.tolist(), runner.host_count.item()) == ([0, 18, 18, 0], 18)


class KeepEverything:
    """Holds on to each step's tensors, without copying them."""

    def __init__(self):
        self.tensors = []

    def on_step_end(self, runner):
        gradients = [parameter.grad for parameter in runner.model.parameters()]
        results = [runner.output["logits"], runner.batch_metrics["loss"], runner.batch["targets"]]
        self.tensors.append([*gradients, *results, torch.tensor(runner.grad_norm)])


class MutatesTargets(DeclaredRunner):
    def handle_batch(self, batch):
        batch["targets"].neg_().add_(1)
        return super().handle_batch(batch)


def test_what_callbacks_keep_survives_later_replays(device, replays):
    def train(**options):
        keep = KeepEverything()
        options |= {"runner_class": MutatesTargets, "compile": True, "callbacks": [keep]}
        train_job(device, **options)
        return [[tensor.cpu() for tensor in step] for step in keep.tensors]

    assert_bit_equal(train(cuda_graph=True), train())
    assert len(replays) == 15


class ReplaceTensors:
    """Gives a weight, a buffer and the optimizer's moments new values at new addresses."""

    def __init__(self, is_due):
        self.is_due, self.replaced = is_due, []

    def on_step_end(self, runner):
        if self.is_due(runner.step):
            weight, norm = runner.model.table.weight, runner.model.top[0]
            state = runner.optimizer.state[weight]
            self.replaced += [weight.data, norm.running_mean, state["exp_avg"]]
            weight.data, norm.running_mean = weight.data * 0.5, norm.running_mean + 1
            state["exp_avg"] = state["exp_avg"] * 2


@pytest.mark.parametrize("step", [2, 8])
def test_tensor_at_a_new_address_is_never_stale(step, compare_with_uncaptured, replays):
    assert compare_with_uncaptured(lambda: [ReplaceTensors(step.__eq__)]) == []
    assert len(replays) >= 12


def test_addresses_that_keep_changing_end_the_captures(compare_with_uncaptured):
    (note,) = compare_with_uncaptured(lambda: [ReplaceTensors(lambda step: True)], num_epochs=8)
    assert "the address of a tensor, keeps changing" in note


class Masked(DeclaredRunner):
    def handle_batch(self, batch):
        loss = super().handle_batch(batch)
        return loss + self.output["logits"].detach()[batch["targets"] == 1].sum() / 1000


class ReadsOnTheHost(DeclaredRunner):
    def handle_batch(self, batch):
        self.batch_metrics["positive"] = batch["targets"].cpu().float().mean()
        return super().handle_batch(batch)


class ComparesWithStep(DeclaredRunner):
    def handle_batch(self, batch):
        features = batch["features"].clamp(max=self.step + 10)
        return super().handle_batch(batch | {"features": features})


@pytest.mark.parametrize(
    ("runner_class", "reason"),
    [
        (Masked, "it waits for the device"),
        (ReadsOnTheHost, "copies a result from the device to the CPU"),
        (ComparesWithStep, "a Python integer that it reads"),
    ],
)
def test_uncapturable_step_says_why_once(runner_class, reason, compare_with_uncaptured, replays):
    (note,) = compare_with_uncaptured(runner_class=runner_class, num_epochs=4)
    assert "runs uncaptured" in note
    assert reason in note
    assert replays == []


def test_capture_that_runs_out_of_memory_leaves_the_step_uncaptured(
    compare_with_uncaptured, replays, device, monkeypatch
):
    from core_runner._step.compiled.kernel import DeviceProgram

    module, launch = torch.get_device_module(device), DeviceProgram.launch
    default_stream = module.current_stream()

    def launch_or_fail(program, inputs):
        outputs = launch(program, inputs)
        if module.current_stream() != default_stream:
            raise torch.OutOfMemoryError("out of memory")
        return outputs

    monkeypatch.setattr(DeviceProgram, "launch", launch_or_fail)
    (note,) = compare_with_uncaptured()
    assert "the capture failed: out of memory" in note
    assert replays == []


def test_graph_that_leaves_no_memory_for_other_batches_is_dropped(
    compare_with_uncaptured, replays, device, monkeypatch
):
    module, reserved_bytes = torch.get_device_module(device), itertools.count(step=3 << 20)
    monkeypatch.setattr(module, "memory_reserved", lambda device: next(reserved_bytes))
    monkeypatch.setattr(module, "mem_get_info", lambda device: (2 << 20, 8 << 20))
    (note,) = compare_with_uncaptured()
    assert "takes 3 MiB, which would leave only 2 MiB" in note
    assert replays == []


def test_number_of_graphs_is_bounded(compare_with_uncaptured, replays):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(50, (60, 3), generator=generator)
    batches = [(ids[:size], ids[:size, 0] % 2) for size in range(20, 55)]
    (note,) = compare_with_uncaptured(loaders={"train": batches})
    assert "the limit of 32 graphs is reached" in note
    assert len(set(replays)) == 32


@pytest.mark.parametrize("fused", [None, True])
def test_replayed_step_never_waits_for_the_device(fused, device, host_syncs, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 1.0)  # No report of the loss falls due.

    def count_host_syncs(batch_count):
        rows = {"features": torch.randint(50, (200 * batch_count, 3))}
        loaders = {"train": TensorLoader(rows | {"targets": rows["features"][:, 0] % 2}, 200)}
        options = {"build_optimizer": partial(torch.optim.AdamW, fused=fused), "num_epochs": 1}
        with host_syncs() as syncs:
            train_job(device, loaders=loaders, compile=True, cuda_graph=True, **options)
        return len(syncs)

    count_host_syncs(BATCHES_PER_EPOCH)  # Compiling synchronizes.
    assert count_host_syncs(20) == count_host_syncs(BATCHES_PER_EPOCH)


@pytest.mark.usefixtures("cuda")
def test_run_releases_the_memory_of_its_graphs(device):
    def measure_reserved_bytes():
        train_job(device, compile=True, cuda_graph=True, criterion=nn.CrossEntropyLoss())
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first = max(measure_reserved_bytes() for _ in range(2))
    assert max(measure_reserved_bytes() for _ in range(3)) <= first
