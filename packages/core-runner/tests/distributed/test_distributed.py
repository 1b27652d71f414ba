"""Real ranks over gloo on loopback. Most checks run inside the ranks."""

import contextlib
import copy
import io
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from processes import launch_ranks, run_on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import (
    HookCallback,
    SampleDataset,
    ShufflingLoader,
    Trace,
    assert_equal,
    call_at_step,
    create_batches,
    create_linear_model,
    create_network,
    fit,
    stop_at,
)

from core_runner import CheckpointError, Runner, SupervisedRunner

pytestmark = pytest.mark.slow


def rank():
    return int(os.environ.get("RANK", "0"))


def get_shard():
    return rank(), int(os.environ.get("WORLD_SIZE", "1"))


def gather_from_ranks(value):
    values = [value] * get_shard()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def gather_ids(trace, loader="train", epoch=1):
    return sorted(each for ids in gather_from_ranks(trace.ids(loader, epoch)) for each in ids)


class Wrapper:
    def __init__(self, inner):
        self.flattened = [inner]

    def __iter__(self):
        return iter(self.flattened[0])


class ManualStep(Runner):
    def handle_batch(self, batch):
        self.optimizer.zero_grad()
        mse_loss(self.model["only"](batch["features"]), batch["targets"]).backward()
        self.optimizer.step()


def get_run_state(runner):
    weights = list(runner.model.parameters())
    return [weights, runner.optimizer.state_dict()["state"], runner.step]


def run_uneven_shards():
    """13 rows in global batches of 6 leave the last step one row, and all ranks but one idle."""

    def loader():
        return DataLoader(SampleDataset(13), 6 // get_shard()[1])

    plain, accumulated = fit(loader(), num_epochs=2), fit(loader(), accumulate=2, num_epochs=2)
    by_hand = fit(
        loader(),
        runner=ManualStep(),
        model=nn.ModuleDict({"only": create_linear_model()}),
        num_epochs=2,
    )
    options = {"num_epochs": 2, "ddp_options": {"static_graph": True}}
    static = [fit(loader(), accumulate=count, **options) for count in (1, 2)]
    return [*map(get_run_state, (plain, accumulated, by_hand, *static)), plain.epoch_metrics]


@pytest.mark.parametrize("size", [2, 3, 6])
def test_ranks_match_one_process(size):
    first, *others = run_on_ranks(size, run_uneven_shards)
    torch.testing.assert_close(first, run_uneven_shards(), rtol=1e-5, atol=1e-6)
    assert_equal(others, [first] * (size - 1))


def check_sharding():
    samples, trace, output = SampleDataset(11), Trace(), io.StringIO()
    inner = DataLoader(SampleDataset(7), 2, shuffle=True)
    loaders = {
        "train": DataLoader(samples, 2, shuffle=True),
        "train_wrapped": Wrapper(Wrapper(inner)),
        "train_sampler": DataLoader(
            SampleDataset(8), 2, sampler=DistributedSampler(range(8), 2, rank(), shuffle=True)
        ),
        "train_sharded": ShufflingLoader(9, 2, get_shard()),
        "padded": DataLoader(SampleDataset(5), 2, sampler=DistributedSampler(range(5), 2, rank())),
    }
    with contextlib.redirect_stdout(output):
        # Before the first hook, the ranks load a sample of rows to compare them.
        callbacks = [HookCallback(experiment_start=lambda _: samples.loaded.clear()), trace]
        fit(loaders, callbacks=callbacks, num_epochs=2, verbose=None, seed=rank())
    for name, count in zip(loaders, (11, 7, 8, 9, 5), strict=True):
        assert gather_ids(trace, name) == gather_ids(trace, name, 2) == list(range(count))
        assert trace.ids(name, 1) != trace.ids(name, 2)
    assert samples.loaded == trace.ids(epoch=1) + trace.ids(epoch=2)
    assert loaders["train_wrapped"].flattened[0].flattened[0] is inner
    assert gather_from_ranks(output.getvalue().count("dividing train, train_wrapped among 2")) == [
        1,
        0,
    ]
    assert rank() == 0 or not output.getvalue()


def check_refusals():
    for loader, message in [
        (create_batches(2), r"divided=\['train'\]"),
        (DataLoader(SampleDataset(4), sampler=SubsetRandomSampler([0, 1])), "cannot divide"),
        (DataLoader(SampleDataset(4 + rank())), r"\[4\] samples on rank 0 but \[5\] on rank 1"),
        (DataLoader(SampleDataset(1)), r"no batch for rank\(s\) \[1\]"),
        (ShufflingLoader(4, 2, (0, 2)), r"reads shard \(0, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(loader)

    class Bypassing(Runner):
        def handle_batch(self, batch):
            return self.model.module(batch["features"]).mean()

    with pytest.raises(RuntimeError, match="weight differs between ranks"):
        fit(DataLoader(SampleDataset(4)), runner=Bypassing())

    class SteppingAlone(Runner):
        def handle_batch(self, batch):
            self.model(batch["features"]).mean().backward()
            if rank() == 1:
                self.optimizer.step()

    with pytest.raises(RuntimeError, match="other optimizers on one rank"):
        fit(DataLoader(SampleDataset(4)), runner=SteppingAlone())


def check_exact_evaluation():
    def metrics():
        return {
            "accuracy": lambda output, target: (output > 0.5) == target,
            "auc": torchmetrics.AUROC("binary"),
            "f1": torchmetrics.F1Score("binary"),
        }

    scores, targets = torch.tensor([0.9, 0.8, 0.1, 0.7, 0.3]), torch.tensor([1, 0, 1, 0, 1])
    runner = SupervisedRunner(nn.Identity())
    loader = DataLoader(list(zip(scores, targets, strict=True)), 2)
    expected = pytest.approx({"accuracy": 0.2, "auc": 1 / 3, "f1": 1 / 3})
    assert runner.evaluate_loader(loader, metrics=metrics()) == expected
    only_second = [(scores, targets)] * rank()
    assert runner.evaluate_loader(only_second, metrics=metrics(), divided=True) == expected


def check_dummy_batches_are_hidden():
    trace, masks, evaluated = Trace(), [], []

    def step_end(runner):
        assert len(set(gather_from_ranks(runner.elapsed))) == 1
        if runner.step % 2 == 0 and rank() == 1:
            runner.request_evaluation("valid")

    callback = HookCallback(
        epoch_start=lambda runner: rank() == 0 and runner.skip_loader("valid"),
        batch_end=lambda runner: runner.is_train_loader and masks.append(1),
        step_end=step_end,
        loader_end=lambda runner: runner.is_train_loader or evaluated.append(runner.step),
    )
    model = create_network()
    loaders = {"train": create_batches(*[4] * (5 + rank())), "valid": create_batches(4)}
    fit(loaders, model=model, callbacks=[callback], divided=loaders, accumulate=2, num_epochs=2)
    assert (evaluated, len(masks)) == ([2, 4, 6], 2 * (5 + rank()))

    model = create_network()
    runner = fit(
        create_batches(*[4] * (2 + 2 * rank())), model=model, divided="train", callbacks=[trace]
    )
    assert (runner.step, model[1].num_batches_tracked) == (4, 2)
    assert_equal(*gather_from_ranks(model.state_dict()))


class SharedMean(nn.SyncBatchNorm):
    """Shares a statistic as its parent class does, which needs a GPU."""

    def forward(self, rows):
        total = torch.cat([rows.detach().sum(0), torch.tensor([len(rows)])])
        dist.all_reduce(total)
        self.running_mean.copy_(total[:-1] / total[-1])
        return (rows - self.running_mean.clone()) * self.weight + self.bias


def check_sync_batch_norm_ignores_dummy_batch():
    model = nn.Sequential(SharedMean(4), create_linear_model())
    data = create_batches(*[4] * (1 + rank()), seed=rank())
    with pytest.MonkeyPatch.context() as patch:  # DDP refuses the class on the CPU.
        patch.setattr(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)
        fit(data, model=model, divided="train")
    torch.testing.assert_close(model[0].running_mean, create_batches(4, 4, seed=1)[1][0].mean(0))


def check_wrapping():
    outputs, reductions = [], []

    def watch(runner):
        assert isinstance(runner.model, DistributedDataParallel) == runner.is_train_loader
        assert runner.model.label == "mine"
        assert not runner.is_train_loader or runner.model.find_unused_parameters
        outputs.append(runner.output["logits"].tolist())

    model, loaders = create_network(), {"train": create_batches(8), "valid": create_batches(8)}
    model.label, model.unused = "mine", nn.Parameter(torch.ones(1))
    options = {"ddp_options": {"find_unused_parameters": True}, "divided": loaders}
    assert (
        fit(loaders, model=model, callbacks=[HookCallback(batch_end=watch)], **options).model
        is model
    )
    first, second = gather_from_ranks(outputs)
    assert (first[0] == second[0], first[1] == second[1]) == (False, True)  # Dropout differs.

    def count(state, bucket):
        reductions.append(1)
        return allreduce_hook(state, bucket)

    wrapped = DistributedDataParallel(create_linear_model())
    wrapped.register_comm_hook(None, count)
    fit(create_batches(*[2] * 6), model=wrapped, accumulate=3, divided=["train"])
    assert len(reductions) == 2


def check_wrapper_is_transparent():
    def look(runner):
        assert list(runner.model.state_dict()) == list(model.state_dict())
        assert dict(runner.model.named_parameters()).keys() == dict(model.named_parameters()).keys()
        assert runner.model[2] is model[2]
        assert type(copy.deepcopy(runner.model)) is nn.Sequential
        runner.model.temperature = runner.step
        runner.model.load_state_dict(first)

    model, first = create_network(), create_network().state_dict()
    fit(create_batches(4, 4), model=model, callbacks=[HookCallback(step_end=look)], divided="train")
    assert model.temperature == 2
    assert_equal(model.state_dict(), first)


def check_initial_broadcast():
    class Distilling(Runner):
        def handle_batch(self, batch):
            return mse_loss(self.model["student"](batch[0]), self.model["teacher"](batch[0]))

    torch.manual_seed(rank())
    model = nn.ModuleDict({"student": nn.Linear(4, 1), "teacher": nn.Linear(4, 1)})
    model["teacher"].requires_grad_(False)
    model.register_buffer("mask", torch.rand(9) > 0.5)
    model.register_buffer("strided", torch.rand(6)[::2])
    same = HookCallback(
        experiment_start=lambda _: assert_equal(*gather_from_ranks(model.state_dict()))
    )
    loaders = {"train": create_batches(*[4] * (1 + rank())), "valid": create_batches(4)}
    fit(loaders, runner=Distilling(), model=model, callbacks=[same], divided=loaders)
    assert_equal(*gather_from_ranks(model.state_dict()))


def train_with_device_ids():
    fit(DataLoader(SampleDataset(6), 2))  # This starts the process group.
    wrapped = DistributedDataParallel(create_linear_model())
    wrapped.device_ids = [0]  # As on a GPU; the constructor refuses them for the CPU.
    return fit(DataLoader(SampleDataset(6), 2), model=wrapped).step


def test_wrapper_with_device_ids_trains_on_three_ranks():
    assert run_on_ranks(3, train_with_device_ids) == [1, 1, 1]


class Adversaries(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = nn.Linear(4, 4), create_network()


class Adversarial(Runner):
    def handle_batch(self, batch):
        maker, judge = self.model.maker, self.model.judge
        fake = maker(torch.randn(4, 4))
        judge.requires_grad_(True)
        self.step_on("judge", judge(fake.detach()).mean() - judge(batch[0]).mean())
        judge.requires_grad_(False)
        self.step_on("maker", -judge(fake).mean())

    def step_on(self, name, loss):
        self.optimizer[name].zero_grad()
        loss.backward()
        self.optimizer[name].step()


def check_freezing_and_unfreezing():
    data = create_batches(*[4] * (2 + rank()), seed=rank())
    model = Adversaries()
    optimizer = {name: torch.optim.Adam(x.parameters()) for name, x in model.named_children()}
    fit(data, runner=Adversarial(), model=model, optimizer=optimizer, divided="train", num_epochs=2)
    assert_equal(*gather_from_ranks(model.state_dict()))

    model = create_network()
    model[0].requires_grad_(False)
    fit(
        data,
        model=model,
        divided="train",
        callbacks=[call_at_step(1, lambda _: model.requires_grad_())],
    )
    assert_equal(*gather_from_ranks(model.state_dict()))
    assert not torch.equal(model[0].weight, create_network()[0].weight)


@pytest.mark.parametrize(
    "scenario",
    [
        check_sharding,
        check_refusals,
        check_exact_evaluation,
        check_dummy_batches_are_hidden,
        check_sync_batch_norm_ignores_dummy_batch,
        check_wrapping,
        check_wrapper_is_transparent,
        check_initial_broadcast,
        check_freezing_and_unfreezing,
    ],
)
def test_check_passes_on_two_ranks(scenario):
    run_on_ranks(2, scenario)


def resume_from_every_checkpoint(folder, kind, options):
    def run(logdir, *callbacks, **more):
        model, trace = create_network(), Trace()
        loaders = {
            "train": {
                "plain": lambda: DataLoader(SampleDataset(16, augment=True), 2, shuffle=True),
                "torchdata": lambda: StatefulDataLoader(
                    SampleDataset(16, augment=True), 2, shuffle=True
                ),
                "uneven": lambda: ShufflingLoader(12 - 4 * rank(), 2),
            }[kind](),
            "valid": DataLoader(SampleDataset(5), 2),
        }
        runner = fit(
            loaders,
            model=model,
            callbacks=[trace, *callbacks],
            metrics={"mae": torchmetrics.MeanAbsoluteError()},
            divided=["train"] if kind == "uneven" else [],
            logdir=logdir,
            num_epochs=2,
            keep_checkpoints=99,
            **options | more,
        )
        return (model.state_dict(), get_run_state(runner), runner.epoch_metrics), trace

    expected, whole = run(folder, HookCallback(batch_end=Runner.request_checkpoint))
    checkpoints = sorted((folder / "checkpoints").glob("*.pt"))
    assert len(checkpoints) >= 10
    for path in checkpoints:
        actual, trace = run(None, resume=path)
        assert_equal(actual, expected)
        assert trace.events == whole.events
    assert kind == "uneven" or gather_ids(whole, epoch=2) == list(range(16))


@pytest.mark.parametrize(
    ("size", "kind", "options"),
    [
        (2, "plain", {}),
        (2, "torchdata", {"accumulate": 3}),
        (2, "uneven", {"accumulate": 2}),
        (3, "uneven", {}),
        (3, "uneven", {"ddp_options": {"static_graph": True}}),
    ],
)
def test_resume_is_exact(size, kind, options, tmp_path):
    run_on_ranks(size, resume_from_every_checkpoint, tmp_path, kind, options)


def train_until_step(logdir, stop, rows, accumulate):
    seen = []
    runner = fit(
        {"train": ShufflingLoader(rows, 2, get_shard()), "valid": DataLoader(SampleDataset(5), 2)},
        callbacks=[
            stop_at(stop),
            HookCallback(
                batch_end=lambda x: x.is_train_loader and seen.extend(x.batch["id"].tolist())
            ),
        ],
        metrics={"rows": Counting(), "target": lambda _, target: target},
        logdir=logdir,
        resume="auto",
        accumulate=accumulate,
    )
    return seen, runner.epoch_metrics


class Counting(torchmetrics.SumMetric):
    def update(self, output, target):
        super().update(len(target))


@pytest.mark.parametrize(
    ("rows", "accumulate", "legs"),
    [
        (23, 1, [(2, 1), (3, 2), (1, 4), (4, None)]),
        (13, 2, [(2, 1), (3, None)]),
        (13, 3, [(3, 1), (2, None)]),
    ],
)
def test_changed_world_size_sees_each_row_once(rows, accumulate, legs, tmp_path):
    seen = []
    for size, stop in legs:
        for ids, metrics in run_on_ranks(size, train_until_step, tmp_path, stop, rows, accumulate):  # noqa: B007
            seen += ids
    assert sorted(seen) == list(range(rows))
    assert (metrics["train"]["rows"], metrics["valid"]["rows"]) == (rows, 5)
    assert metrics["train"]["target"] == pytest.approx(
        ShufflingLoader(rows, 1).targets.mean().item()
    )


def resume_a_plain_loader(folder):
    def run(name, **options):
        loader = DataLoader(SampleDataset(8), 2)
        return fit(loader, logdir=folder / name, resume="auto", num_epochs=2, **options).step

    with pytest.raises(CheckpointError, match=r"load_sharded_state.*restart_loaders"):
        run("midway")
    return run("midway", restart_loaders=True), run("between epochs")


def test_plain_loader_changes_ranks_only_between_epochs(tmp_path):
    fit(DataLoader(SampleDataset(8), 2), logdir=tmp_path / "midway", max_steps=1)
    fit(DataLoader(SampleDataset(8), 2), logdir=tmp_path / "between epochs")
    assert run_on_ranks(2, resume_a_plain_loader, tmp_path) == [(3, 6)] * 2


def fail_on_rank_one(logdir, trouble):
    callback = call_at_step(2, lambda _: rank() == 1 and trouble())
    fit(DataLoader(SampleDataset(16), 2), callbacks=[callback], logdir=logdir)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise ZeroDivisionError


def test_sigterm_on_one_rank_saves_and_stops_all(tmp_path):
    assert launch_ranks(2, fail_on_rank_one, tmp_path, terminate)[1] == [-signal.SIGTERM] * 2
    saved = torch.load(tmp_path / "checkpoints/last", weights_only=True)
    assert (saved["step"], len(saved["ranks"])) == (2, 2)


def test_exception_on_one_rank_ends_all(tmp_path):
    assert launch_ranks(2, fail_on_rank_one, tmp_path, crash)[1] == [1, 1]


def join_twice():
    """As after a restart by torchrun, the store still holds the first group's addresses."""
    steps = [fit(DataLoader(SampleDataset(8), 2)).step]
    _kept_open = next(dist.rendezvous("env://"))
    time.sleep(0.2 + 0.3 * rank())
    dist.destroy_process_group()
    return [*steps, fit(DataLoader(SampleDataset(8), 2)).step]


def test_init_distributed_ignores_stale_store_entries():
    assert run_on_ranks(2, join_twice) == [[2, 2]] * 2


def fail_saving_on_one_rank(logdir):
    class Failing:
        steps = 0

        def on_step_end(self, runner):
            self.steps = runner.step

        def state_dict(self):
            return {"ratio": 1 / (self.steps * rank() - 2)}

        load_state_dict = print

    with pytest.raises(ZeroDivisionError):
        fit(DataLoader(SampleDataset(8), 2), callbacks=[Failing()], logdir=logdir)


def test_failed_save_on_one_rank_commits_no_checkpoint(tmp_path):
    run_on_ranks(2, fail_saving_on_one_rank, tmp_path)
    assert not list((tmp_path / "checkpoints").iterdir())
