"""Background saves, `on_checkpoint`, frozen weights, and per-rank state."""

import os
import signal
import threading

import pytest
import torch
from processes import launch_ranks, run_on_ranks
from sharded import Tower, get_rank_and_size
from torch import nn
from torch.utils.data import DataLoader
from toys import (
    HookCallback,
    SampleDataset,
    ShufflingLoader,
    assert_equal,
    call_at_step,
    create_batches,
    create_network,
    fit,
)

from core_runner import CheckpointError, Runner, read_weights
from core_runner._checkpoint.storage import archive


def read_saved_weights(logdir):
    loaded = {x.name: torch.load(x, weights_only=True) for x in (logdir / "checkpoints").iterdir()}
    return {name: content.get("model", content) for name, content in loaded.items()}


@pytest.mark.parametrize("background", [False, True])
def test_on_checkpoint_follows_each_commit(background, tmp_path):
    def check(runner):
        saved.append(torch.load(runner.checkpoint_path, weights_only=True)["step"])
        assert runner.checkpoint_path.samefile(tmp_path / "checkpoints/last")
        torch.rand(1)

    saved = []
    callbacks = [HookCallback(checkpoint=check), call_at_step(2, Runner.request_checkpoint)]
    options = {"logdir": tmp_path, "background_saves": background}
    runner = fit(model=create_network(), num_epochs=2, callbacks=callbacks, **options)
    assert saved == [2, 4, 8]
    assert runner.checkpoint_path == tmp_path / "checkpoints/000003-step-8.pt"
    assert_equal(
        runner.model.state_dict(), fit(model=create_network(), num_epochs=2).model.state_dict()
    )


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_background_saves_write_the_same_files(tmp_path):
    for background in (False, True):
        data = DataLoader(SampleDataset(16, augment=True), 4, shuffle=True, num_workers=1)
        options = {"logdir": tmp_path / str(background), "background_saves": background}
        callbacks = [HookCallback(step_end=Runner.request_checkpoint)]
        fit(
            {"train": data, "valid": create_batches(4)},
            model=create_network(),
            callbacks=callbacks,
            num_epochs=3,
            keep_checkpoints=99,
            **options,
        )
    assert_equal(read_saved_weights(tmp_path / "True"), read_saved_weights(tmp_path / "False"))


def block_writes(patch):
    """No file is written until the returned event is set."""
    write_event, save = threading.Event(), archive.save
    patch.setattr(archive, "save", lambda *arguments: write_event.wait(30) and save(*arguments))
    return write_event


def test_steps_during_background_save_do_not_modify_it(tmp_path, monkeypatch):
    def release(runner):
        assert runner.checkpoint_path is None
        assert not list((tmp_path / "checkpoints").glob("*.pt"))
        write_event.set()

    write_event = block_writes(monkeypatch)
    callbacks = [call_at_step(1, Runner.request_checkpoint), call_at_step(4, release)]
    uninterrupted = fit(
        model=create_network(), callbacks=callbacks, logdir=tmp_path, background_saves=True
    )
    resumed = fit(model=create_network(), resume=tmp_path / "checkpoints/000001-step-1.pt")
    assert_equal(resumed.model.state_dict(), uninterrupted.model.state_dict())


def test_failed_background_save_raises_its_cause(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(archive, "save", fail)
    callbacks = [call_at_step(1, Runner.request_checkpoint), HookCallback(checkpoint=pytest.fail)]
    with pytest.raises(OSError, match=r"000001-step-1\.pt: No space left"):
        fit(callbacks=callbacks, logdir=tmp_path, background_saves=True)


def exit_during_slow_save(logdir, ending):
    threading.Timer(0.3, block_writes(pytest.MonkeyPatch()).set).start()
    callbacks = [call_at_step(1, Runner.request_checkpoint), call_at_step(2, lambda _: ending())]
    fit(callbacks=callbacks, logdir=logdir, background_saves=True)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise ZeroDivisionError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code", "step"), [(terminate, -signal.SIGTERM, 2), (crash, 1, 1)]
)
def test_pending_save_is_committed_before_the_process_exits(ending, code, step, tmp_path):
    assert launch_ranks(0, exit_during_slow_save, tmp_path, ending)[1] == [code]
    assert torch.load(tmp_path / "checkpoints/last", weights_only=True)["step"] == step


def test_tied_weights_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[1].weight = model[0].weight
    fit(model=model, logdir=tmp_path, background_saves=True)
    for weights in (read_saved_weights(tmp_path)["last"], read_weights(tmp_path)):
        assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()


def create_partly_frozen_model(scale=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.Linear(512, 1))
    model[:2].requires_grad_(False)
    model[1].weight *= scale
    return model


def fit_adapter(model, **options):
    loaders = {"train": create_batches(4, 4), "valid": create_batches(4, seed=1)}
    optimizer = torch.optim.Adam(model.parameters())
    return fit(loaders, model=model, optimizer=optimizer, **{"save_frozen": False} | options)


def test_frozen_weights_are_omitted_and_verified(tmp_path):
    options = {"logdir": tmp_path, "resume": "auto", "load_best_on_end": True}
    fit_adapter(create_partly_frozen_model(), **options)
    assert all(
        list(weights) == ["2.weight", "2.bias"] for weights in read_saved_weights(tmp_path).values()
    )
    assert (tmp_path / "checkpoints/last").stat().st_size < 50_000
    for save_frozen in (False, True):
        with pytest.raises(CheckpointError, match=r"model\.1\.weight, which has other values"):
            fit_adapter(
                create_partly_frozen_model(2.0), num_epochs=3, save_frozen=save_frozen, **options
            )
    resumed = fit_adapter(create_partly_frozen_model(), num_epochs=3, **options)
    uninterrupted = fit_adapter(create_partly_frozen_model(), num_epochs=3, load_best_on_end=True)
    assert_equal(resumed.model.state_dict(), uninterrupted.model.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.requires_grad_(),
        lambda model: model[0].weight.data.mul_(0.5),  # As a teacher follows its student.
    ],
)
def test_modified_frozen_weight_is_saved(change, tmp_path):
    options = {
        "callbacks": [call_at_step(1, lambda runner: change(runner.model))],
        "resume": "auto",
    }
    fit_adapter(create_partly_frozen_model(), logdir=tmp_path / "a", **options)
    assert list(read_weights(tmp_path / "a")) == ["0.weight", "2.weight", "2.bias"]
    runs = [
        fit_adapter(create_partly_frozen_model(), logdir=tmp_path / x, num_epochs=2, **options)
        for x in "ab"
    ]
    assert_equal(*(each.model.state_dict() for each in runs))


def test_replaced_frozen_module_is_saved(tmp_path):
    model, other = create_partly_frozen_model(), create_partly_frozen_model(2.0)[1]
    replace = call_at_step(
        1, lambda _: model.__setitem__(1, other)
    )  # As a target network is renewed.
    optimizer = torch.optim.Adam(model[2].parameters())
    fit(model=model, optimizer=optimizer, callbacks=[replace], logdir=tmp_path, save_frozen=False)
    assert_equal(read_weights(tmp_path)["1.weight"], other.weight.detach())


@pytest.mark.parametrize("stops", [[3], [2, 3]], ids=["uninterrupted", "resumed"])
def test_best_weights_from_before_unfreezing_are_restored(stops, tmp_path):
    worse = HookCallback(loader_end=lambda runner: runner.loader_metrics.update(loss=runner.epoch))
    unfreeze = HookCallback(
        epoch_start=lambda runner: runner.epoch == 2 and runner.model.requires_grad_()
    )
    options = {"logdir": tmp_path, "resume": "auto", "load_best_on_end": True}
    for epochs in stops:
        runner = fit_adapter(
            create_partly_frozen_model(), callbacks=[worse, unfreeze], num_epochs=epochs, **options
        )
    assert not torch.equal(
        read_weights(tmp_path)["0.weight"], create_partly_frozen_model()[0].weight
    )
    assert_equal(
        runner.model.state_dict(), fit_adapter(create_partly_frozen_model()).model.state_dict()
    )


class StateCallback:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def check_common_state_is_stored_once(logdir):
    rank = get_rank_and_size()[0]
    state = {
        "table": [torch.arange(2**18), rank],
        "sign": torch.tensor(-0.0 if rank else 0.0),
        "strided": [torch.zeros(1).expand(0), torch.arange(4)[1::4], torch.ones(1).expand(3)],
        "kind": True if rank else 1,
        "order": dict.fromkeys("ab"[:: 1 - 2 * rank]),
        "length": [0.5] * (1 + rank),
    }
    options = {"logdir": logdir, "resume": "auto", "background_saves": True}
    fit(DataLoader(SampleDataset(8), 2), callbacks=[StateCallback(**state)], **options)
    fit(DataLoader(SampleDataset(8), 2), callbacks=[loaded := StateCallback()], **options)
    assert repr(loaded.state) == repr(state)
    assert (logdir / "checkpoints/last").stat().st_size < 2**21 + 100_000


class FailingLoader(ShufflingLoader):
    """Its storage goes down before its fifth batch."""

    def _iterate_batches(self):
        for batch in super()._iterate_batches():
            if self.delivered == 5:
                raise ConnectionError("the storage is down")
            yield batch


def check_resume_after_outage(logdir, name, accumulate):
    def run(broken, **options):
        kinds = (
            {name: FailingLoader}
            if broken and get_rank_and_size()[0] == get_rank_and_size()[1] - 1
            else {}
        )
        loaders = {
            x: kinds.get(x, ShufflingLoader)(24, 2, get_rank_and_size()) for x in ("train", "valid")
        }
        runner = fit(loaders, model=Tower(0.3), accumulate=accumulate, num_epochs=2, **options)
        return runner.model.state_dict(), runner.epoch_metrics

    with pytest.raises(ConnectionError, match="storage is down"):
        run(True, logdir=logdir)
    steps = (4 if name == "train" else 12 // get_rank_and_size()[1]) // accumulate
    assert torch.load(logdir / "checkpoints/last", weights_only=True)["step"] == steps
    assert_equal(run(False, logdir=logdir, resume="auto"), run(False))


OUTAGES = [("train", 1), ("train", 3), ("valid", 1)]


@pytest.mark.parametrize(("name", "accumulate"), OUTAGES)
def test_loader_failure_loses_no_step(name, accumulate, tmp_path):
    check_resume_after_outage(tmp_path, name, accumulate)


def test_loader_failure_on_first_batch_leaves_no_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit((1 / 0 for _ in range(1)), logdir=tmp_path)
    assert fit(logdir=tmp_path).step == 4


def check_outage_takes_precedence_over_corruption(logdir):
    """Rank 0 must not go back to an older checkpoint while rank 1 gives up."""

    def fail(*_, **__):
        raise (
            OSError("the storage is down")
            if get_rank_and_size()[0]
            else archive.CorruptCheckpointError("damaged")
        )

    fit(DataLoader(SampleDataset(8), 2), logdir=logdir, num_epochs=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archive, "load", fail)
        with pytest.raises(OSError, match="storage is down"):
            fit(DataLoader(SampleDataset(8), 2), logdir=logdir, resume="auto")


def run_two_rank_checks(directory):
    check_outage_takes_precedence_over_corruption(directory / "damage")
    check_common_state_is_stored_once(directory / "common")
    for index, case in enumerate(OUTAGES):
        check_resume_after_outage(directory / str(index), *case)


@pytest.mark.slow
def test_two_ranks_share_state_and_handle_failures_together(tmp_path):
    run_on_ranks(2, run_two_rank_checks, tmp_path)
