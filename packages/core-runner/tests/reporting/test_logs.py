import csv
import re
import sys

import pytest
import torch
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassRecall
from torchmetrics.wrappers import ClasswiseWrapper
from toys import HookCallback, call_at_step, create_batches, fit

from core_runner import CSVLogger, Runner, TensorBoardLogger

LOADERS = {"train": create_batches(4, 4), "valid": create_batches(4)}


def test_csv_escapes_names_that_spreadsheets_would_parse(tmp_path):
    names = ["=1+1", "-x", "007", 'a,"b"\nc', "é"]
    add = HookCallback(
        batch_end=lambda runner: runner.batch_metrics.update(dict.fromkeys(names, -1.5))
    )
    fit({"train": create_batches(4), "@valid": create_batches(4)}, callbacks=[add], logdir=tmp_path)
    with (tmp_path / "metrics.csv").open(encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["metric"] for row in table[1:6]] == ["'=1+1", "'-x", "'007", 'a,"b"\nc', "é"]
    assert list(table[-1].values()) == ["1", "1", "'@valid", "é", "-1.5"]


def test_restart_before_the_first_checkpoint_starts_a_new_log(tmp_path):
    crash = HookCallback(epoch_end=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(logdir=tmp_path, callbacks=[crash])
    fit(logdir=tmp_path, resume="auto")
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 4


def test_custom_logger_receives_passes_and_recent_steps(tmp_path):
    class Memory:
        def log_metrics(self, metrics, *, loader, epoch, step):
            logged.append((loader, epoch, step, metrics["step"]))

        def close(self):
            logged.append("closed")

    logged = []
    add = HookCallback(batch_end=lambda runner: runner.batch_metrics.update(step=runner.step + 1))
    fit(loggers=[Memory()], callbacks=[add], log_steps=2, logdir=tmp_path)
    recent = [("train/recent", 1, 2, 1.5), ("train/recent", 1, 4, 3.5)]
    assert logged == [*recent, ("train", 1, 4, 2.5), "closed"]
    assert not (tmp_path / "metrics.csv").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboard_has_each_value_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def run(*callbacks):
        logger = TensorBoardLogger(tmp_path / "board")
        options = {"logdir": tmp_path, "resume": "auto", "num_epochs": 3}
        fit(LOADERS, loggers=[logger], callbacks=callbacks, **options)

    crash = HookCallback(epoch_end=lambda runner: 1 / (runner.epoch - 2))
    with pytest.raises(ZeroDivisionError):
        run(call_at_step(4, Runner.request_checkpoint), crash)
    run()
    board = events.EventAccumulator(str(tmp_path / "board"), purge_orphaned_data=False).Reload()
    for tag in ("loss/train", "loss/valid"):
        assert [event.step for event in board.Scalars(tag)] == [2, 4, 6]


def test_output_without_terminal_has_epoch_lines_and_summary(capsys):
    fit(LOADERS, num_epochs=2, verbose=None)
    out, err = capsys.readouterr()
    first, _, summary = out.splitlines()
    assert re.fullmatch(r"epoch 1/2, step 2 \| train loss=\S+ \| valid loss=\S+", first)
    assert re.match(
        r"4 steps in .* items/s, \d+% of the time waiting for data; best valid loss", summary
    )
    assert not err
    fit(LOADERS, verbose=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("class_count", "printed", "charted"),
    [
        (4, "loss own recall named matrix", "loss own recall named matrix"),
        (20, "loss own named", "loss own recall named"),
        (101, "loss own", "loss own"),
    ],
)
def test_large_results_are_neither_printed_nor_charted(
    class_count, printed, charted, tmp_path, capsys
):
    class ChartLogger:
        def log_metrics(self, metrics, **_):
            self.names = {key.partition("/")[0] for key in metrics} - {"lr", "item_count"}

    own_values = {f"own/{index}": 1.0 for index in range(200)}
    runner = fit(
        [(torch.ones(2, 4), torch.tensor([0, 1]))],
        model=torch.nn.Linear(4, class_count),
        criterion=torch.nn.CrossEntropyLoss(),
        metrics={
            "recall": MulticlassRecall(class_count, average=None),
            "named": ClasswiseWrapper(MulticlassRecall(class_count, average=None)),
            "matrix": MulticlassConfusionMatrix(class_count),
        },
        callbacks=[
            HookCallback(loader_end=lambda runner: runner.loader_metrics.update(own_values))
        ],
        loggers=[logger := ChartLogger(), CSVLogger(tmp_path / "metrics.csv")],
        verbose=True,
    )
    assert set(re.findall(r" (\w+)\S*=", capsys.readouterr().out)) == set(printed.split())
    assert logger.names == set(charted.split())
    assert sum(key.startswith("matrix/") for key in runner.epoch_metrics["train"]) == class_count**2
    assert (tmp_path / "metrics.csv").read_text().count("matrix/") == class_count**2


def test_terminal_shows_a_progress_bar(capsys, monkeypatch):
    now = [1.0]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    fit(verbose=None, callbacks=[HookCallback(batch_end=lambda _: now.append(now.pop() + 1))])
    assert re.search(
        r"2/4 \[00:02<00:02, +1.00(batch/s|s/batch), loss=\S+, 4 items/s", capsys.readouterr().err
    )
