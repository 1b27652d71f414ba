"""A second run on new data: from a warm start, or resumed with other validation rows."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader
from toys import (
    HookCallback,
    SampleDataset,
    assert_equal,
    create_batches,
    create_linear_model,
    create_network,
    fit,
    stop_at,
)

from core_runner import CheckpointError, EarlyStoppingCallback, read_weights

MONDAY = {"train": create_batches(4, 4), "valid": create_batches(4, seed=1)}
TUESDAY = {
    "train": create_batches(4, 4, 4, seed=2),
    "valid": [(x, y + 9) for x, y in create_batches(4, seed=3)],
}


def train(loaders, lr=0.01, model=None, **options):
    model = model or create_network()
    optimizer = options.pop("optimizer", None) or torch.optim.Adam(model.parameters(), lr)
    schedule = {"scheduler": ExponentialLR(optimizer, 0.5), "scheduler_interval": "step"}
    return fit(loaders, model=model, optimizer=optimizer, **schedule | options)


def get_training_state(runner):
    return runner.model.state_dict(), runner.optimizer.state_dict()["state"], runner.epoch_metrics


@pytest.mark.parametrize("subpath", ["", "checkpoints", "checkpoints/last"])
def test_warm_start_loads_only_weights_and_optimizer_state(subpath, tmp_path):
    monday = train(MONDAY, logdir=tmp_path)
    tuesday = train(TUESDAY, lr=0.1, warm_start=tmp_path / subpath)

    optimizer = torch.optim.Adam(monday.model.parameters(), 0.1)
    optimizer.state.update(monday.optimizer.state)
    assert_equal(
        get_training_state(tuesday),
        get_training_state(train(TUESDAY, model=monday.model, optimizer=optimizer)),
    )
    assert (tuesday.epoch, tuesday.step, tuesday.resumed_from) == (1, 3, None)
    assert tuesday.best_metric == tuesday.epoch_metrics["valid"]["loss"]


def test_warm_started_run_resumes_from_its_own_logdir(tmp_path):
    train(MONDAY, logdir=tmp_path / "monday")
    options = {"warm_start": tmp_path / "monday", "resume": "auto"}
    expected = train(TUESDAY, logdir=tmp_path / "uninterrupted", **options)
    train(TUESDAY, logdir=tmp_path / "tuesday", callbacks=[stop_at(2)], **options)
    (tmp_path / "monday").rename(tmp_path / "gone")
    assert_equal(
        get_training_state(train(TUESDAY, logdir=tmp_path / "tuesday", **options)),
        get_training_state(expected),
    )


def test_warm_start_keeps_requires_grad_of_the_script(tmp_path):
    first, second = create_network(), create_network()
    train(
        MONDAY,
        model=first,
        logdir=tmp_path,
        callbacks=[HookCallback(epoch_start=lambda _: first[0].requires_grad_(False))],
    )
    train(TUESDAY, model=second, warm_start=tmp_path)
    assert second[0].weight.requires_grad


def test_invalid_warm_start_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        train(TUESDAY, warm_start=tmp_path)
    train(MONDAY, logdir=tmp_path)
    with pytest.raises(CheckpointError, match="another model: the model no longer has"):
        train(TUESDAY, model=create_linear_model(), warm_start=tmp_path)
    with pytest.raises(ValueError, match="warm_start and resume"):
        train(TUESDAY, warm_start=tmp_path, resume=tmp_path)


def test_best_metric_is_restored_before_the_first_hook(tmp_path):
    seen = []
    options = {"logdir": tmp_path, "resume": "auto"}
    options["callbacks"] = [
        HookCallback(experiment_start=lambda runner: seen.append(runner.best_metric))
    ]
    first = train(MONDAY, **options)
    train(MONDAY, **options)
    assert seen == [None, first.epoch_metrics["valid"]["loss"]]


class Stream:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        yield from self.data


def train_with_early_stopping(loaders, logdir, lr, **options):
    model = create_linear_model()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return fit(
        loaders,
        model=model,
        optimizer=optimizer,
        scheduler=ReduceLROnPlateau(optimizer, patience=1),
        callbacks=[EarlyStoppingCallback(1, "valid", "loss", minimize=True, min_delta=1e3)],
        logdir=logdir,
        resume="auto",
        load_best_on_end=True,
        num_epochs=9,
        **options,
    )


@pytest.mark.parametrize(
    ("wrap", "restart"),
    [(list, True), (Stream, True), (list, False)],
    ids=["list", "stream", "same length"],
)
def test_changed_validation_rows_reset_scores(wrap, restart, tmp_path):
    monday = train_with_early_stopping(MONDAY | {"valid": wrap(MONDAY["valid"])}, tmp_path, 0.01)
    weights = copy.deepcopy(monday.model.state_dict())
    tuesday = train_with_early_stopping(
        MONDAY | {"valid": wrap(TUESDAY["valid"])}, tmp_path, 0.01, restart_loaders=restart
    )
    assert (monday.epoch, tuesday.epoch) == (2, 4)
    assert (
        tuesday.best_metric
        == tuesday.evaluate_loader(TUESDAY["valid"])["loss"]
        > monday.best_metric
    )
    assert tuesday.scheduler.best == tuesday.best_metric
    assert not torch.equal(tuesday.model.weight, weights["weight"])


@pytest.mark.parametrize(("wrap", "restart"), [(list, True), (list, False), (Stream, False)])
def test_unchanged_validation_rows_keep_scores(wrap, restart, tmp_path):
    loaders = MONDAY | {"valid": wrap(MONDAY["valid"])}
    monday, tuesday = (
        train_with_early_stopping(loaders, tmp_path, 0.01),
        train_with_early_stopping(loaders, tmp_path, 0.01, restart_loaders=restart),
    )
    assert (tuesday.step, tuesday.best_metric) == (monday.step, monday.best_metric)


@pytest.mark.parametrize("limit", ["num_epochs", "max_steps"])
def test_restart_loaders_without_a_step_left_is_refused(limit, tmp_path):
    options = {"logdir": tmp_path, "resume": "auto", "restart_loaders": True}
    step_count = train(MONDAY, **options, **{limit: 2}).step
    with pytest.raises(CheckpointError, match=f"restart_loaders.*no step is left.*{limit}"):
        train(TUESDAY, **options, **{limit: 2})
    assert train(TUESDAY, **options, **{limit: 3}).step > step_count


@pytest.mark.parametrize("limit", ["num_epochs", "max_steps"])
@pytest.mark.parametrize("wrap", [list, lambda x: DataLoader(x, None)], ids=["list", "DataLoader"])
def test_repeated_command_with_restart_loaders_ends_a_finished_run(limit, wrap, tmp_path):
    loaders = MONDAY | {"train": wrap(MONDAY["train"])}
    options = {"logdir": tmp_path, "resume": "auto", "restart_loaders": True, limit: 2}
    first, *repeats = (train(loaders, **options) for _ in range(3))
    for repeat in repeats:
        assert repeat.step == first.step
        assert_equal(repeat.model.state_dict(), first.model.state_dict())


def test_repeated_command_with_restart_loaders_ends_an_early_stopped_run(tmp_path):
    loaders = MONDAY | {"train": DataLoader(MONDAY["train"], None)}
    first, repeat = (
        train_with_early_stopping(loaders, tmp_path, 0.01, restart_loaders=True) for _ in range(2)
    )
    assert (repeat.step, repeat.best_metric) == (first.step, first.best_metric)


def test_restart_loaders_added_on_advice_is_refused_without_a_step_left(tmp_path):
    options = {"logdir": tmp_path, "resume": "auto"}
    train(MONDAY, **options)
    with pytest.raises(CheckpointError, match="restart_loaders"):
        train(MONDAY, seed=1, **options)
    with pytest.raises(CheckpointError, match="no step is left"):
        train(MONDAY, seed=1, restart_loaders=True, **options)


def test_restart_loaders_on_new_data_after_an_early_stop_is_refused(tmp_path):
    train_with_early_stopping(MONDAY, tmp_path, 0.01)
    with pytest.raises(CheckpointError, match=r"no step is left.*warm_start"):
        train_with_early_stopping(
            MONDAY | {"train": TUESDAY["train"]}, tmp_path, 0.01, restart_loaders=True
        )


class CachingSamples(SampleDataset):
    def __init__(self, cache):
        super().__init__(len(cache))
        self.cache = cache

    def __getitem__(self, index):
        row = super().__getitem__(index)
        self.cache[index] = row["features"]
        return row


def test_filled_dataset_cache_keeps_best_score(tmp_path):
    cache = torch.zeros(8, 4)
    first, resumed = (
        train_with_early_stopping(
            MONDAY | {"valid": DataLoader(CachingSamples(cache), 4)}, tmp_path, 0.01
        )
        for _ in range(2)
    )
    assert (resumed.step, resumed.best_metric) == (first.step, first.best_metric)


@pytest.mark.parametrize(
    "change", [{"loaders": MONDAY | {"valid": TUESDAY["valid"]}}, {"minimize_valid_metric": False}]
)
def test_best_checkpoint_from_before_a_reset_is_never_pruned(change, tmp_path):
    options = {"loaders": MONDAY, "logdir": tmp_path, "resume": "auto", "keep_checkpoints": 1}
    directory = tmp_path / "checkpoints"
    train(**options)
    (former_best,) = directory.glob("*.pt")
    expected = read_weights(directory / "best")
    for num_epochs in (3, 5):
        train(**options | change, num_epochs=num_epochs)
        assert not former_best.samefile(directory / "best")
        assert_equal(read_weights(former_best), expected)


def test_changed_metric_resets_early_stopping(tmp_path):
    def epochs(metric):
        stopping = EarlyStoppingCallback(1, "valid", metric, minimize=True, min_delta=1e3)
        options = {"metrics": {"error": nn.L1Loss(reduction="none")}, "num_epochs": 9}
        return fit(MONDAY, callbacks=[stopping], logdir=tmp_path, resume="auto", **options).epoch

    assert [epochs("loss"), epochs("loss"), epochs("error")] == [2, 2, 4]


def train_classifier(class_weights, **options):
    data = [(x, (y[:, 0] > 0).long()) for x, y in create_batches(4, 4)]
    criterion = nn.CrossEntropyLoss(torch.tensor(class_weights))
    fit(data, model=nn.Linear(4, 2), criterion=criterion, **options)
    return criterion.weight.tolist()


def test_changed_class_weights_apply(tmp_path, capsys):
    doubling = HookCallback(step_end=lambda runner: runner.criterion.weight.mul_(2))
    options = {"logdir": tmp_path, "resume": "auto"}
    assert train_classifier([1.0, 2.0], callbacks=[doubling], **options) == [4, 8]
    assert train_classifier([1.0, 2.0], num_epochs=2, **options) == [4, 8]
    assert train_classifier([1.0, 3.0], num_epochs=3, verbose=True, **options) == [1, 3]
    assert "[1.0, 3.0]" in capsys.readouterr().out
    assert train_classifier([5.0, 1.0], warm_start=tmp_path) == [5, 1]
