"""callbacks-periodic under the real runner."""

import itertools
import time

import pytest
import torch

from callbacks_periodic import Every, PeriodicCallback, PeriodicLoaderCallback
from core_runner import EarlyStoppingCallback, SupervisedRunner
from support import assert_bit_equal, run_ranks


def create_batches(count):
    generator = torch.Generator().manual_seed(count)
    return [tuple(torch.randn(2, 4, 1, generator=generator)) for _ in range(count)]


class EventLog:
    """Records events. The log is checkpointed, so after a resume it covers the whole run."""

    def __init__(self):
        self.entries = []

    def record_event(self, event_name, runner):
        self.entries.append((event_name, runner.epoch, runner.step))

    def on_loader_end(self, runner):
        self.record_event(runner.loader_key, runner)

    def action(self, runner):
        self.record_event("action", runner)

    def get_epochs(self, event_name):
        return [epoch for name, epoch, _ in self.entries if name == event_name]

    def get_steps(self, event_name):
        return [step for name, _, step in self.entries if name == event_name]

    def state_dict(self):
        return {"entries": list(self.entries)}

    def load_state_dict(self, state):
        self.entries = [tuple(entry) for entry in state["entries"]]


def train(device, loaders, callbacks, plateau=False, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    runner = SupervisedRunner(model, device)
    runner.train(
        loaders=loaders,
        criterion=torch.nn.MSELoss(),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer) if plateau else None,
        callbacks=callbacks,
        verbose=False,
        **options,
    )
    return runner


def train_with_schedule(device, every, steps=10, extra=(), **options):
    """Validate and act on one schedule."""
    journal = EventLog()
    callbacks = [
        *extra,
        journal,
        PeriodicLoaderCallback("valid", "loss", valid=every),
        PeriodicCallback(journal.action, every),
    ]
    stream = itertools.cycle(create_batches(3)) if steps is None else create_batches(steps)
    runner = train(device, {"train": stream, "valid": create_batches(2)}, callbacks, **options)
    return journal, runner


class FakeClock:
    """Replaces the monotonic clock: a step takes 4 s, and a validation 5 s."""

    now = 0.0

    def on_batch_end(self, runner):
        self.now += 4 if runner.is_train_loader else 2.5


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


def test_each_loader_runs_in_its_own_epochs(device):
    journal, measured = EventLog(), []
    callbacks = [
        journal,
        PeriodicLoaderCallback("a", "loss", a=3, b=2, off=0, train_rare=4),
        PeriodicCallback(lambda run: measured.append(list(run.epoch_metrics)), Every(epochs=1)),
    ]
    loaders = {name: create_batches(1) for name in ("train", "train_rare", "a", "b", "off")}
    train(device, loaders, callbacks, num_epochs=7)
    epochs = {name: journal.get_epochs(name) for name in loaders}
    assert epochs == {
        "train": [1, 2, 3, 4, 5, 6, 7],
        "train_rare": [4],
        "a": [3, 6],
        "b": [2, 4, 6],
        "off": [],
    }
    assert measured == [[name for name in loaders if n in epochs[name]] for n in range(1, 8)]


def test_validating_and_checkpointing_every_four_steps(device, tmp_path):
    saving = PeriodicCallback(lambda runner: runner.request_checkpoint(), Every(steps=4))
    options = {"num_epochs": 2, "logdir": tmp_path, "keep_checkpoints": 99}
    journal, _ = train_with_schedule(device, Every(steps=4), extra=[saving], **options)
    assert journal.get_steps("valid") == [4, 8, 12, 16, 20]
    saved = {torch.load(path)["step"] for path in tmp_path.glob("checkpoints/*.pt")}
    assert saved == {4, 8, 10, 12, 16, 20}  # The end of an epoch also saves a checkpoint.


def test_seconds_exclude_evaluation(device, clock):
    journal, _ = train_with_schedule(device, Every(seconds=10), 9, [clock])
    assert journal.get_steps("valid") == journal.get_steps("action") == [3, 6, 9]
    assert clock.now == 9 * 4 + 3 * 5


@pytest.mark.parametrize("steps_an_epoch", [10, None])
@pytest.mark.parametrize(("max_steps", "firings"), [(25, [10, 20, 25]), (20, [10, 20])])
def test_at_end_fires_after_last_step(device, steps_an_epoch, max_steps, firings):
    journal, _ = train_with_schedule(
        device, Every(steps=10, at_end=True), steps_an_epoch, max_steps=max_steps
    )
    assert journal.get_steps("valid") == journal.get_steps("action") == firings


@pytest.mark.parametrize(
    "every",
    [Every(steps=2, at_end=True), Every(seconds=14, at_end=True), Every(epochs=2, at_end=True)],
    ids=str,
)
def test_resume_neither_repeats_nor_skips_a_firing(device, clock, tmp_path, every):
    class SaveEverywhere:
        def on_batch_end(self, runner):
            runner.request_checkpoint()

    def run(extra=(), **options):
        journal, runner = train_with_schedule(
            device, every, 3, [clock, *extra], num_epochs=3, **options
        )
        return journal.entries, runner.model.state_dict()

    whole, weights = run([SaveEverywhere()], logdir=tmp_path, keep_checkpoints=99)
    checkpoints = sorted(tmp_path.glob("checkpoints/*.pt"))
    assert len(checkpoints) > 9
    for checkpoint in checkpoints:
        entries, resumed_weights = run(resume=checkpoint)
        assert entries == whole
        assert_bit_equal(resumed_weights, weights)


def test_epoch_without_validation_is_not_scored(device, tmp_path):
    class Scores:
        def on_loader_end(self, runner):
            if runner.loader_key == "valid":
                runner.loader_metrics["score"] = {2: 0.5, 4: 0.1, 6: 0.2, 8: 0.3}[runner.epoch]

    callbacks = [
        Scores(),
        PeriodicLoaderCallback("valid", "score", minimize=True, valid=2),
        EarlyStoppingCallback(2, "valid", "score", minimize=True),
    ]
    loaders = {"train": create_batches(1), "valid": create_batches(1)}
    runner = train(device, loaders, callbacks, plateau=True, num_epochs=20, logdir=tmp_path)
    assert runner.epoch == 8
    assert runner.scheduler.num_bad_epochs == 2
    assert torch.load(tmp_path / "checkpoints" / "best")["epoch"] == 4


@pytest.mark.parametrize(
    ("metric", "periods", "options", "message"),
    [
        ("loss", {"vaild": 2}, {}, "'vaild'"),
        ("loss", {"train": 2, "valid": 2}, {}, "epoch 1"),
        ("loss", {}, {"valid_loader": "train"}, "valid_loader='train'"),
        ("error", {}, {"metrics": {"error": torch.sub}}, "low or high"),
        ("eror", {"minimize": True}, {"metrics": {"error": torch.sub}}, "eror"),
    ],
)
def test_invalid_arguments_fail_before_training(device, metric, periods, options, message):
    steps = []
    callbacks = [
        PeriodicLoaderCallback("valid", metric, **periods),
        PeriodicCallback(steps.append, Every(steps=1)),
    ]
    with pytest.raises(ValueError, match=message):
        train(
            device, {"train": create_batches(1), "valid": create_batches(1)}, callbacks, **options
        )
    assert steps == []


def on_uneven_ranks(device):
    class SlowRank:
        def on_batch_end(self, runner):
            time.sleep(0.004 * runner.rank)

    torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    steps = 5 + torch.distributed.get_rank()
    options = {"num_epochs": 2, "accumulate": 2, "divided": ["train", "valid"]}
    by_steps, _ = train_with_schedule(device, Every(steps=2), steps, **options)
    by_time, _ = train_with_schedule(device, Every(seconds=0.012), steps, [SlowRank()], **options)
    torch.distributed.destroy_process_group()
    return by_steps.get_steps("valid"), by_time.get_steps("valid"), by_time.get_steps("action")


@pytest.mark.slow
def test_uneven_ranks_fire_together(ranks_device):
    first, second = run_ranks(2, on_uneven_ranks, ranks_device)
    assert first == second
    by_steps, validated, acted = first
    assert by_steps == [2, 4, 6]
    assert validated == acted != []
