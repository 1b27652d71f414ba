"""Errors that occur only if the model is not on the CPU. The tests run on any device."""

import os
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn

from collation_facade import TensorLoader, to_device
from core_runner import EMACallback, Metric, SupervisedRunner
from io_petastorm_adaptor import ParquetLoader
from loaders_combined import CombinedLoader
from support import assert_bit_equal, find_free_port, run_forked
from training import BATCH, ROWS, create_table


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4))


def create_weighted_rows():
    return create_table() | {"weight": torch.linspace(0, 2, ROWS)}


def fit(loader, device, *, make_optimizer=torch.optim.AdamW, runner=None, **options):
    runner = runner or SupervisedRunner(build_network(), device)
    optimizer = make_optimizer(runner.model.parameters())
    runner.train(
        loaders={"train": loader, "valid": TensorLoader(create_weighted_rows(), 100)},
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step),
        scheduler_interval="step",
        **{"criterion": nn.CrossEntropyLoss(), "verbose": False} | options,
    )
    return runner


def get_weights(runner):
    return {name: value.cpu() for name, value in runner.model.state_dict().items()}


class SyncRecorder:
    """Lists the host syncs from the end of step 2 to the end of step 6, fetching included."""

    def __init__(self, host_syncs):
        self.host_syncs, self.watching = host_syncs, ExitStack()
        self.batches = 0

    def on_batch_end(self, runner):
        self.batches += 2 <= runner.step < 6

    def on_step_end(self, runner):
        if runner.step == 2:
            self.syncs = self.watching.enter_context(self.host_syncs())
        elif runner.step == 6:
            self.watching.close()


STEPS = {
    "plain": lambda data, device: {},
    "everything on": lambda data, device: {
        "criterion": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]), ignore_index=0),
        "accumulate": 2,
        "clip_grad_norm": 1.0,
        "callbacks": [EMACallback(0.9)],
        "metrics": {"accuracy": lambda logits, targets: logits.argmax(1) == targets},
    },
    "rows on the device": lambda data, device: {
        "loader": TensorLoader(
            {name: torch.as_tensor(x).to(device) for name, x in create_table().items()},
            BATCH,
            shuffle=True,
        ),
        "criterion": nn.CrossEntropyLoss(ignore_index=0),
        "accumulate": 2,
    },
    "sample weights": lambda data, device: {
        "loader": TensorLoader(create_weighted_rows(), BATCH),
        "runner": SupervisedRunner(build_network(), device, weight_key="weight"),
        "accumulate": 2,
    },
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", STEPS)
def test_training_step_never_waits_for_the_device(
    case, precision, data, device, host_syncs, tmp_path, monkeypatch
):
    monkeypatch.setattr("time.monotonic", lambda: 1.0)  # No periodic check of the loss is due.
    watch = SyncRecorder(host_syncs)
    options = {"loader": ParquetLoader(data, BATCH, shuffle=True)} | STEPS[case](data, device)
    options["callbacks"] = [*options.get("callbacks", ()), watch]
    fit(device=device, precision=precision, max_steps=7, logdir=tmp_path, **options)
    assert watch.syncs == []


def test_sync_recorder_detects_single_wait_of_fp16_step(data, device, host_syncs, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 1.0)
    watch = SyncRecorder(host_syncs)
    fit(ParquetLoader(data, BATCH), device, precision="fp16", max_steps=7, callbacks=[watch])
    assert (
        len(watch.syncs) == watch.batches >= 4
    )  # An update that overflows does not count as a step.


def test_to_device_does_not_wait(device, host_syncs):
    batch = {"a": torch.ones(3), "b": [torch.ones(2), torch.ones(1)]}
    with host_syncs() as syncs:
        moved = to_device(batch, device)
    assert (moved["b"][1].device.type, syncs) == (device, [])


def check_exact_resume(data, logdir, device, precision):
    def train(**options):
        loader = ParquetLoader(data, 4 * BATCH, shuffle=True)
        options |= {"precision": precision, "clip_grad_norm": 1.0, "num_epochs": 2}
        return get_weights(fit(loader, device, callbacks=[EMACallback(0.9)], **options))

    train(max_steps=4, logdir=logdir)
    assert_bit_equal(train(logdir=logdir, resume="auto"), train())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_resumes_exactly(precision, data, device, tmp_path):
    check_exact_resume(data, tmp_path, device, precision)


def check_resume_in_single_rank_group(*arguments):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_port()))
    check_exact_resume(*arguments)
    assert dist.get_world_size() == 1


@pytest.mark.slow
def test_process_group_of_one_rank_resumes_exactly(data, device, tmp_path):
    if device == "standin":
        pytest.skip("the stand-in device has no collectives")
    assert run_forked(check_resume_in_single_rank_group, data, tmp_path, device, "bf16") == 0


class ShuffledOnDevice:
    def __init__(self, device):
        self.device = device

    def __iter__(self):
        for part in range(3):
            yield from (8 * part + torch.randperm(8, device=self.device)).split(2)


@pytest.mark.parametrize("cut", [1, 6])
def test_child_that_shuffles_on_the_device_resumes_exactly(cut, device):
    def make():
        return CombinedLoader([ShuffledOnDevice(device)], "sequential")

    def collect_rows(batches):
        return [item.batch.tolist() for item in batches if torch.rand(1, device=device) < 1]

    loader = make()
    batches = iter(loader)
    head = collect_rows(next(batches) for _ in range(cut))
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    tail = collect_rows(resumed)
    assert tail == collect_rows(batches)
    assert sorted(row for batch in head + tail for row in batch) == list(range(24))


def test_optimizer_with_early_state_trains_after_an_evaluation(device):
    model, loader = build_network(), TensorLoader(create_table(), 50)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    runner = SupervisedRunner(model, device)
    before = runner.evaluate_loader(loader, criterion=nn.CrossEntropyLoss())["loss"]
    fit(loader, device, runner=runner, make_optimizer=lambda _: optimizer, num_epochs=2)
    assert runner.epoch_metrics["valid"]["loss"] < before


@pytest.mark.parametrize("background", [False, True])
def test_saved_files_name_no_device(background, device, tmp_path):
    options = {"callbacks": [EMACallback(0.9)], "background_saves": background}
    fit(TensorLoader(create_table(), 100), device, logdir=tmp_path, **options)
    for name in ("last", "model.best.pth"):
        tags = set()
        path = tmp_path / "checkpoints" / name
        torch.load(path, lambda storage, tag, tags=tags: tags.add(tag) or storage)
        assert tags == {"cpu"}


def test_metric_can_compute_on_the_cpu(device):
    torchmetrics = pytest.importorskip("torchmetrics")

    class DeviceMetric(torchmetrics.CatMetric):
        def compute(self):
            return torch.tensor(float(all(part.is_cpu for part in self.value)))

    metrics = {
        name: Metric(
            DeviceMetric(compute_on_cpu=on_cpu), args=lambda output, batch: (output[:, 0],)
        )
        for name, on_cpu in {"asked": True, "default": False}.items()
    }
    results = fit(TensorLoader(create_table(), 100), device, metrics=metrics).epoch_metrics["valid"]
    assert (results["asked"], results["default"]) == (1, device == "cpu")
