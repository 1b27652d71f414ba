"""Log files that the user has saved again, or that another run or program wrote."""

import csv
import io

import pytest
from toys import HookCallback, call_at_step, create_batches, fit

from core_runner import CheckpointError, CSVLogger, TensorBoardLogger


def train(logdir, num_epochs, *, data_seed=0, **options):
    loaders = {"train": create_batches(4, 4, seed=data_seed), "valid": create_batches(4)}
    return fit(loaders, logdir=logdir, num_epochs=num_epochs, **{"resume": "auto"} | options)


def train_past_the_checkpoint(logdir):
    """Leave the logs of epoch 3 after the newest checkpoint, and return the file."""
    crash = HookCallback(step_end=lambda runner: 1 / (runner.step - 6))
    with pytest.raises(ZeroDivisionError):
        train(logdir, 3, callbacks=[crash], log_steps=1)
    return logdir / "metrics.csv"


def read_rows(content):
    return list(csv.reader(io.StringIO(content.decode(), newline="")))


def write_rows(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue().encode()


def round_values(content):
    header, *rows = read_rows(content)
    return write_rows([header, *([*row[:4], f"{float(row[4]):.8G}"] for row in rows)])


def sort_by_metric(content):
    header, *rows = read_rows(content)
    return write_rows([header, *sorted(rows, key=lambda row: row[3])])


def read_backups(logdir):
    return [path.read_bytes() for path in logdir.glob("metrics.*.csv")]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("uninterrupted")
    train(logdir, 4, log_steps=1)
    return (logdir / "metrics.csv").read_bytes()


EQUIVALENT_FORMS = {
    "bom": lambda content: b"\xef\xbb\xbf" + content,
    "lf": lambda content: content.replace(b"\r\n", b"\n"),
    "cr": lambda content: content.replace(b"\r\n", b"\r"),
    "no final newline": bytes.rstrip,
    "empty rows": lambda content: content.replace(b"\r\n", b"\r\n\r\n") + b",,,,\r\n",
    "quoted": lambda content: write_rows(read_rows(content), quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("form", EQUIVALENT_FORMS)
def test_resume_cuts_a_resaved_file_by_rows(form, expected, tmp_path):
    path = train_past_the_checkpoint(tmp_path)
    path.write_bytes(EQUIVALENT_FORMS[form](path.read_bytes()))
    train(tmp_path, 4, log_steps=1)
    assert (path.read_bytes(), read_backups(tmp_path)) == (expected, [])


def test_resume_continues_a_file_with_rounded_values(expected, tmp_path):
    path = train_past_the_checkpoint(tmp_path)
    path.write_bytes(round_values(path.read_bytes()))
    train(tmp_path, 4, log_steps=1)
    assert (round_values(path.read_bytes()), read_backups(tmp_path)) == (round_values(expected), [])


def test_file_that_is_resaved_during_the_run_continues(expected, tmp_path):
    path = tmp_path / "metrics.csv"
    resave = call_at_step(3, lambda _: path.write_bytes(path.read_bytes().rstrip()))
    train(tmp_path, 4, log_steps=1, callbacks=[resave])
    assert path.read_bytes() == expected


OTHER_FORMS = {
    "semicolons": lambda content: write_rows(read_rows(content), delimiter=";"),
    "utf-16": lambda content: content.decode().encode("utf-16"),
    "title row": lambda content: b"Results\r\n" + content,
    "extra column": lambda content: write_rows([*row, "note"] for row in read_rows(content)),
    "sorted": sort_by_metric,
    "deleted row": lambda content: write_rows(read_rows(content)[:1] + read_rows(content)[2:]),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_resume_backs_up_a_file_without_the_checkpoints_rows(form, expected, tmp_path, caplog):
    path = train_past_the_checkpoint(tmp_path)
    path.write_bytes(content := OTHER_FORMS[form](path.read_bytes()))
    train(tmp_path, 4, log_steps=1)
    assert read_backups(tmp_path) == [content]
    assert read_rows(path.read_bytes()) == [x for x in read_rows(expected) if x[0] not in "12"]
    assert "is kept as metrics." in caplog.text


def test_resume_backs_up_a_note_below_the_rows(expected, tmp_path):
    path = train_past_the_checkpoint(tmp_path)
    path.write_bytes(content := path.read_bytes() + b"best so far\r\n")
    train(tmp_path, 4, log_steps=1)
    assert (path.read_bytes(), read_backups(tmp_path)) == (expected, [content])


def test_resume_from_checkpoint_without_rows_writes_no_backup(tmp_path, caplog):
    for max_steps in (1, 1, 2):  # Step 1 is in mid-pass, and is logged after its checkpoint.
        train(tmp_path / "resumed", 1, max_steps=max_steps)
    assert (read_backups(tmp_path / "resumed"), caplog.text.count("is kept as")) == ([], 0)
    train(tmp_path / "expected", 1, max_steps=2)
    assert len({path.read_bytes() for path in tmp_path.glob("*/metrics.csv")}) == 1


def test_resume_from_checkpoint_without_rows_backs_up_earlier_run(expected, tmp_path):
    (tmp_path / "metrics.csv").write_bytes(expected)
    crash = HookCallback(loader_end=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 1, callbacks=[call_at_step(1, lambda x: x.request_checkpoint()), crash])
    assert (tmp_path / "metrics.csv").read_bytes() == expected
    assert train(tmp_path, 1).resumed_from is not None
    assert read_backups(tmp_path) == [expected]


def test_resume_from_checkpoint_without_rows_backs_up_shared_file(tmp_path):
    path = tmp_path / "metrics.csv"
    train(tmp_path / "a", 1, max_steps=1, loggers=[CSVLogger(path)])
    train(tmp_path / "b", 2, loggers=[CSVLogger(path)])
    content = path.read_bytes()
    train(tmp_path / "a", 1, loggers=[CSVLogger(path)])
    assert content in read_backups(tmp_path)


def test_refused_rewind_keeps_the_rows_of_later_checkpoints(tmp_path):
    train(tmp_path, 2)
    content = (tmp_path / "metrics.csv").read_bytes()
    with pytest.raises(CheckpointError, match="no step is left"):
        train(tmp_path, 1, resume=tmp_path / "checkpoints/000001-step-2.pt", clip_grad_norm=1.0)
    assert read_backups(tmp_path) == [content]


def test_runs_that_share_a_path_lose_and_mix_no_rows(tmp_path):
    path, contents = tmp_path / "metrics.csv", []
    for name, num_epochs in [("a", 1), ("b", 1), ("a", 2)]:
        train(tmp_path / name, num_epochs, data_seed=ord(name), loggers=[CSVLogger(path)])
        contents.append(path.read_bytes())
    assert sorted(read_backups(tmp_path)) == sorted(contents[:2])
    assert {row[0] for row in read_rows(contents[2])} == {"epoch", "2"}


@pytest.mark.parametrize("case", ["new run", "fork", "new logger", "no logdir"])
def test_file_with_other_columns_is_refused_before_the_first_step(case, tmp_path):
    train(tmp_path / "base", 1)
    logdir = tmp_path / "run"
    logdir.mkdir()
    if case == "new logger":
        train(logdir, 1, loggers=[])
    (path := logdir / "metrics.csv").write_text("model,auc\nbaseline,0.91\n")
    options = {
        "fork": {"resume": tmp_path / "base"},
        "no logdir": {"resume": None, "loggers": [CSVLogger(path)]},
    }.get(case, {})
    callbacks = [HookCallback(batch_start=pytest.fail)]
    with pytest.raises(FileExistsError, match=r"metrics\.csv exists.*move it"):
        train(None if case == "no logdir" else logdir, 2, callbacks=callbacks, **options)
    assert path.read_text() == "model,auc\nbaseline,0.91\n"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboard_keeps_the_event_files_of_other_runs(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = tmp_path / "board"

    def train_and_read(name, num_epochs):
        train(tmp_path / name, num_epochs, loggers=[TensorBoardLogger(board)])
        return {path: path.read_bytes() for path in board.iterdir()}

    after_first, after_second = train_and_read("a", 2), train_and_read("b", 1)
    scalars = events.EventAccumulator(str(board)).Reload().Scalars("loss/train")
    assert [event.step for event in scalars] == [2]
    assert after_first.items() < after_second.items() < train_and_read("a", 3).items()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("start_count", [1, 2])
def test_fork_with_the_same_loggers_keeps_the_parents_logs(start_count, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    path, board = tmp_path / "metrics.csv", tmp_path / "board"
    loggers = [CSVLogger(path), TensorBoardLogger(board)]
    train(tmp_path / "parent", 3, loggers=loggers, keep_checkpoints=9)
    table, event_files = path.read_bytes(), {file: file.read_bytes() for file in board.iterdir()}
    checkpoint = tmp_path / "parent/checkpoints/000001-step-2.pt"
    for _ in range(start_count):
        train(tmp_path / "fork", 2, loggers=loggers, resume=checkpoint)
    assert table in read_backups(tmp_path)
    assert len(read_backups(tmp_path)) == start_count
    assert read_rows(path.read_bytes()) == [row for row in read_rows(table) if row[0] != "3"]
    assert {file: file.read_bytes() for file in event_files} == event_files
    scalars = events.EventAccumulator(str(board)).Reload().Scalars("loss/train")
    assert [event.step for event in scalars] == [2, 4]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboard_loads_a_released_state(tmp_path):
    pytest.importorskip("tensorboard")
    (path := tmp_path / "events.out.tfevents.1.host.1.0.core-runner").write_bytes(b"0123456789")
    logger = TensorBoardLogger(tmp_path)
    logger.load_state_dict({"sizes": {path.name: 4}})
    assert logger.state_dict()["sizes"][path.name] == 4
    logger.close()
    assert path.read_bytes() == b"0123"
