"""A run replaces and deletes only its own files, and holds its `logdir` exclusively."""

import io
import itertools
import os
import random
import shutil
import signal
import threading
import uuid
import warnings
import zipfile
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from processes import launch_ranks, run_on_ranks
from toys import (
    HookCallback,
    assert_equal,
    call_at_step,
    create_batches,
    create_linear_model,
    fit,
    stop_at,
)

from core_runner import CheckpointError
from core_runner._checkpoint.storage.local_store import LocalStore
from core_runner._checkpoint.storage.remote_store import RemoteStore

RELEASED_LOGDIR = Path(__file__).parents[1] / "samples" / "logdir-0.2"  # `train` with 2 epochs.


def train(logdir, num_epochs, *, data_seed=0, **options):
    loaders = {"train": create_batches(4, 4, seed=data_seed), "valid": create_batches(4, seed=1)}
    return fit(loaders, logdir=logdir, num_epochs=num_epochs, **options)


def read_files(logdir):
    file_system, root = fsspec.url_to_fs(str(logdir))
    return {x.removeprefix(f"{root}/"): file_system.cat_file(x) for x in file_system.find(root)}


def list_steps(logdir):
    return [int(x.stem.rpartition("-")[2]) for x in sorted(logdir.glob("checkpoints/*.pt"))]


@pytest.fixture(params=["local", "url"])
def root(request, tmp_path):
    return tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize("relation", ["unrelated", "sibling", "parent", "child"])
def test_resume_into_the_logdir_of_another_run_is_refused_and_changes_nothing(relation, root):
    train(f"{root}/base", 1)
    train(f"{root}/a", 2, resume=f"{root}/base")
    train(f"{root}/b", 3, resume=None if relation == "unrelated" else f"{root}/base")
    train(f"{root}/base", 4, resume="auto")
    source, target = {"parent": ("base", "a"), "child": ("a", "base")}.get(relation, ("a", "b"))
    expected = read_files(f"{root}/{target}")
    with pytest.raises(FileExistsError, match=r"did not write.*another logdir.*resume=.auto"):
        train(f"{root}/{target}", 5, resume=f"{root}/{source}")
    assert read_files(f"{root}/{target}") == expected


def test_run_goes_back_to_a_copy_of_its_checkpoint_and_to_its_fork_point(root, tmp_path):
    def back_up(runner):
        with fsspec.open(str(runner.checkpoint_path)) as file:
            (tmp_path / f"step-{runner.step}").write_bytes(file.read())

    expected = train(None, 4).model.state_dict()
    train(f"{root}/base", 1)
    train(f"{root}/fork", 3, resume=f"{root}/base", callbacks=[HookCallback(checkpoint=back_up)])
    for resume in (tmp_path / "step-4", f"{root}/base", f"{root}/fork/checkpoints/last"):
        assert_equal(train(f"{root}/fork", 4, resume=resume).model.state_dict(), expected)


class CrashError(BaseException):
    """Ends a run between two file operations."""


def train_until_crash(monkeypatch, operation_count, *arguments, **options):
    """Crash after `operation_count` writes and deletions. Return False if the run ends first."""
    counter = itertools.count()

    def count_calls(method):
        def call(*arguments):
            if next(counter) >= operation_count:
                raise CrashError
            return method(*arguments)

        return call

    with monkeypatch.context() as patch:
        for store, name in itertools.product((LocalStore, RemoteStore), ("put", "link", "delete")):
            patch.setattr(store, name, count_calls(getattr(store, name)))
        try:
            train(*arguments, **options)
        except CrashError:
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("parent_kind", ["current", "released"])
def test_fork_restarts_with_the_same_command_after_any_file_operation(
    parent_kind, root, tmp_path, monkeypatch
):
    parent = tmp_path / "parent"
    if parent_kind == "released":
        shutil.copytree(RELEASED_LOGDIR, parent)
    else:
        train(parent, 2)
    # A fork imports the best checkpoint, which is older than this one.
    options = {"resume": "auto", "callbacks": [stop_at(5)]}
    resume, parent_files = train(parent, 3, **options).checkpoint_path, read_files(parent)
    expected = train(None, 3, resume=resume).model.state_dict()
    for operation_count in itertools.count():
        logdir = f"{root}/fork-{operation_count}"
        if not train_until_crash(monkeypatch, operation_count, logdir, 3, resume=resume):
            break
        assert_equal(train(logdir, 3, resume=resume).model.state_dict(), expected)
        with pytest.raises(FileExistsError, match="did not write"):
            train(parent, 4, resume=logdir)
    assert operation_count > 5
    assert read_files(parent) == parent_files


def test_truncated_checkpoint_is_not_identified_as_an_archive_that_it_contains(tmp_path):
    """The state of each rank but the first is such an archive."""
    torch.save({}, inner_archive := io.BytesIO())
    callback = HookCallback()
    callback.state_dict = lambda: {"data": torch.tensor(list(inner_archive.getvalue())).byte()}
    callback.load_state_dict = lambda _: None
    path = train(tmp_path, 2, callbacks=[callback]).checkpoint_path
    os.truncate(path, path.stat().st_size - 100)
    with pytest.warns(UserWarning, match="is damaged.*continuing from 000001-step-2"):
        train(tmp_path, 3, callbacks=[callback], resume="auto")
    assert list_steps(tmp_path) == [4, 6]


def test_requests_per_save_do_not_depend_on_the_checkpoint_count(monkeypatch):
    counts, counts_per_save = Counter(), []

    def count_calls(name, method):
        def call(*arguments, **options):
            counts[name] += 1
            return method(*arguments, **options)

        return call

    def record_counts(_):
        counts_per_save.append(dict(counts))
        counts.clear()

    for name in ("ls", "cat_file", "info"):
        monkeypatch.setattr(
            MemoryFileSystem, name, count_calls(name, getattr(MemoryFileSystem, name))
        )
    monkeypatch.setattr(RemoteStore, "inspect", count_calls("inspect", RemoteStore.inspect))
    options = {"keep_checkpoints": 9, "callbacks": [HookCallback(checkpoint=record_counts)]}
    fit(logdir=f"memory://{uuid.uuid4().hex}", num_epochs=5, **options)
    assert counts_per_save[1] == counts_per_save[4]
    assert "inspect" not in counts_per_save[4]


@pytest.mark.parametrize("resume", ["auto", "run/checkpoints/000001-step-2.pt"])
def test_released_logdir_continues_and_its_checkpoints_are_pruned(resume, tmp_path):
    logdir = shutil.copytree(RELEASED_LOGDIR, tmp_path / "run")
    train(logdir, 3, resume=resume if resume == "auto" else tmp_path / resume)
    train(logdir, 6, resume="auto")
    train(tmp_path / "expected", 6)
    assert list_steps(logdir) == list_steps(tmp_path / "expected")
    actual_rows, expected_rows = (
        [line.rpartition(",")[0] for line in (path / "metrics.csv").read_text().splitlines()]
        for path in (logdir, tmp_path / "expected")
    )
    # The released run has no item count to continue.
    assert actual_rows == [row for row in expected_rows if not row.endswith("item_count")]
    backups = [path.read_bytes() for path in logdir.glob("metrics.*.csv")]
    assert backups == ([] if resume == "auto" else [(RELEASED_LOGDIR / "metrics.csv").read_bytes()])


def test_released_logdir_is_not_mixed_with_another_run(tmp_path):
    released = shutil.copytree(RELEASED_LOGDIR, tmp_path / "released")
    train(tmp_path / "new", 1)
    for source, target in [(tmp_path / "new", released), (released, tmp_path / "new")]:
        with pytest.raises(FileExistsError, match="did not write"):
            train(target, 3, resume=source)


def test_checkpoint_on_a_server_without_range_requests_is_identified(tmp_path):
    pytest.importorskip("aiohttp")

    def create_model():
        return torch.nn.Sequential(torch.nn.Linear(4, 2**13), torch.nn.Linear(2**13, 1))

    options = {"criterion": torch.nn.L1Loss(), "clip_grad_norm": 0.1}
    path = train(tmp_path / "a", 1, model=create_model(), **options).checkpoint_path
    train(tmp_path / "b", 1)
    handler = partial(SimpleHTTPRequestHandler, directory=path.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options["resume"] = f"http://127.0.0.1:{server.server_port}/{path.name}"
        try:
            assert train(tmp_path / "a", 2, model=create_model(), **options).step == 4
            with pytest.raises(FileExistsError, match="did not write"):
                train(tmp_path / "b", 2, model=create_model(), **options)
        finally:
            server.shutdown()


def test_checkpoint_that_was_edited_in_place_continues(tmp_path):
    train(tmp_path, 2)
    last = tmp_path / "checkpoints/last"
    checkpoint = torch.load(last, weights_only=True)
    checkpoint["model"]["bias"].zero_()
    torch.save(checkpoint, last)
    assert train(tmp_path, 2, resume="auto").model.bias.item() == 0


def test_best_weights_that_the_user_replaced_are_not_overwritten(tmp_path):
    train(tmp_path, 1)
    torch.save(create_linear_model().state_dict(), tmp_path / "checkpoints/model.best.pth")
    with pytest.raises(FileExistsError, match=r"holds model\.best\.pth"):
        train(tmp_path, 2, resume="auto")


def test_pruning_does_not_follow_a_symbolic_link(tmp_path):
    fit(logdir=tmp_path / "run")
    (tmp_path / "elsewhere").mkdir()
    (shard := tmp_path / "elsewhere/rank-0.pt").write_bytes(b"data")
    (tmp_path / "run/checkpoints/000001-step-4.shards").symlink_to(shard.parent)
    fit(logdir=tmp_path / "run", num_epochs=2, resume="auto", keep_checkpoints=1)
    assert list_steps(tmp_path / "run") == [8]
    assert shard.read_bytes() == b"data"


FOREIGN_PATHS = [
    *("notes.txt", "metrics.csv", "metrics.csv.bak", ".lock", "checkpoints/.owner"),
    *("checkpoints/last", "checkpoints/best", "checkpoints/best/config.json"),
    *("checkpoints/model.best.pth", "checkpoints/final.pt", "checkpoints/.notes.partial"),
    *("checkpoints/.last.partial", "checkpoints/000001-step-1.pt", "checkpoints/000099-step-9.pt"),
    *("checkpoints/000001-step-2.shards/notes.txt", "checkpoints/000002-step-7.shards/rank-0.pt"),
    "checkpoints/000001-step-3.pt/notes.txt",
]


@pytest.fixture(scope="module")
def foreign_contents(tmp_path_factory):
    """Text, a zip archive, a user's weights, and a checkpoint of another run."""
    directory = tmp_path_factory.mktemp("foreign")
    train(directory, 1, data_seed=5)
    torch.save(create_linear_model().state_dict(), directory / "weights")
    with zipfile.ZipFile(directory / "zip", "w") as archive:
        archive.writestr("notes.txt", "notes")
    files = [directory / name for name in ("zip", "weights", "checkpoints/last")]
    return [b"model,auc\nbaseline,0.91\n", *(file.read_bytes() for file in files)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_foreign_files_are_unchanged_whether_or_not_the_call_is_refused(
    seed, root, foreign_contents
):
    generator, outcomes = random.Random(seed), set()
    file_system = fsspec.url_to_fs(str(root))[0]
    train(f"{root}/source", 1)
    for index in range(20):
        logdir = f"{root}/{index}"
        resume = generator.choice([None, "auto", "own", f"{root}/source"])
        if continues := resume == "own":
            train(logdir, 1)
        foreign = {}
        for path in generator.sample(FOREIGN_PATHS, 2):
            parent = f"{logdir}/{path}".rpartition("/")[0]
            if file_system.exists(f"{logdir}/{path}") or file_system.isfile(parent):
                continue
            # "auto" legitimately continues any run whose checkpoint is alone in the logdir.
            foreign[path] = generator.choice(foreign_contents[: 3 if resume == "auto" else 4])
            file_system.makedirs(parent, exist_ok=True)
            file_system.pipe_file(f"{logdir}/{path}", foreign[path])
        steps = []
        record_step = HookCallback(step_end=lambda runner, steps=steps: steps.append(runner.step))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).* is damaged")
                options = {"resume": "auto" if continues else resume, "keep_checkpoints": 1}
                train(logdir, 3, callbacks=[record_step], **options)
            outcomes.add("trained")
        except (OSError, CheckpointError):
            assert not steps
            outcomes.add("refused")
        files = read_files(logdir)
        assert {path: files.get(path) for path in foreign} == foreign, (resume, list(foreign))
    assert outcomes == {"trained", "refused"}


def expect_locked(logdir):
    with pytest.raises(RuntimeError, match="another run is using"):
        train(logdir, 1, resume="auto")


@pytest.mark.slow
@pytest.mark.parametrize(
    "action",
    [
        lambda logdir: shutil.copytree(logdir, logdir.with_name("backup")),
        lambda logdir: (logdir / ".lock").unlink(),
    ],
    ids=["copy", "delete"],
)
def test_lock_holds_after_the_process_accesses_the_lock_file(action, tmp_path):
    logdir = tmp_path / "run"
    callbacks = [
        call_at_step(1, lambda _: action(logdir)),
        call_at_step(2, lambda _: run_on_ranks(0, expect_locked, logdir)),
    ]
    assert train(logdir, 1, callbacks=callbacks).step == 2


def resume_while_an_orphan_lives(logdir):
    """Kill a run that has forked a child, and resume it before that child exits."""
    (exit_reader, exit_writer), (ready_reader, ready_writer) = os.pipe(), os.pipe()

    def fork_and_die(_):
        if not os.fork():
            os.write(ready_writer, b"1")
            os.close(exit_writer)
            os.read(exit_reader, 1)  # Returns when the test's process exits.
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    if not (process_id := os.fork()):
        try:
            train(logdir, 2, callbacks=[call_at_step(3, fork_and_die)])
        finally:
            os._exit(1)
    assert os.waitpid(process_id, 0)[1] == signal.SIGKILL
    os.read(ready_reader, 1)
    return train(logdir, 2, resume="auto").step


@pytest.mark.slow
def test_forked_child_of_a_killed_run_does_not_hold_the_lock(tmp_path):
    assert launch_ranks(0, resume_while_an_orphan_lives, tmp_path) == ([4], [0])
