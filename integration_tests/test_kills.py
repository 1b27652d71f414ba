"""Real processes get real SIGKILLs, and end as the uninterrupted run does."""

import os
import random
import runpy
import signal
import threading
import time
from functools import partial
from io import BytesIO

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import training
from support import (
    ROOT,
    TIME_LIMIT,
    assert_bit_equal,
    find_free_port,
    fork_process,
    run_forked,
    run_ranks,
)

pytestmark = pytest.mark.slow

KILLS = 8


class RandomKiller:
    """Kills its process at a seeded moment: soon after a step, or while a checkpoint is written."""

    def __init__(self, seed, logdir, during_save):
        rng = random.Random(seed)
        self.steps_left, self.delay = rng.randint(1, 4), rng.uniform(0, 0.004)
        self.checkpoints, self.during_save = logdir / "checkpoints", during_save

    def on_step_end(self, runner):
        self.steps_left -= 1
        if self.steps_left == 0:
            threading.Thread(target=self.kill_process, daemon=True).start()

    def kill_process(self):
        if self.during_save:
            while not find_partial_files(self.checkpoints):
                time.sleep(0)
        else:
            time.sleep(self.delay)
        os.kill(os.getpid(), signal.SIGKILL)


class KillerAfterCommit(RandomKiller):
    """Waits for a commit first. Under background saves, the run might otherwise never advance."""

    on_step_end = None

    def on_checkpoint(self, runner):
        threading.Thread(target=self.kill_process, daemon=True).start()


def find_partial_files(checkpoints):
    return any(checkpoints.glob(".*.partial")) or any(checkpoints.glob("*.shards/.*.partial"))


def train_until_killed(make_loader, data, logdir, device, seed, options):
    killer_class = KillerAfterCommit if options.get("background_saves") else RandomKiller
    killer = killer_class(seed, logdir, during_save=seed % 2 == 1)
    training.train(make_loader, data, logdir, device, [killer], **options)


def train_to_the_end(make_loader, data, logdir, device, options):
    training.train(make_loader, data, logdir, device, **options)


def assert_same_outcome(actual, expected):
    assert_bit_equal(actual[0], expected[0])
    assert actual[1] == expected[1]


@pytest.mark.parametrize(
    ("make_loader", "options"),
    [
        (training.create_parquet_loader, {}),
        (training.create_tensor_loader, {}),
        (training.create_worker_loader, {}),
        (training.create_mixed_loader, {}),
        (training.create_worker_loader, {"background_saves": True}),
    ],
)
def test_repeatedly_killed_run_equals_uninterrupted_run(
    make_loader, options, data, tmp_path, device
):
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "broken"
    assert run_forked(training.train, make_loader, data, uninterrupted, device) == 0

    kills = interrupted_saves = 0
    # The scheduler decides when a kill arrives, so repeat until one interrupts a save.
    while kills < (KILLS // 2 if options else KILLS) or not interrupted_saves:
        arguments = (make_loader, data, killed, device, kills, options)
        assert run_forked(train_until_killed, *arguments) == -signal.SIGKILL
        kills += 1
        interrupted_saves += find_partial_files(killed / "checkpoints")
    assert run_forked(train_to_the_end, make_loader, data, killed, device, options) == 0
    assert_same_outcome(training.load_outcome(killed), training.load_outcome(uninterrupted))


def train_with_kills(make_loader, data, logdir, device):
    """Kill a run after a step and during a save, finish it, and return its outcome."""
    for seed in range(2):
        arguments = (make_loader, data, logdir, device, seed, {})
        assert run_forked(train_until_killed, *arguments) == -signal.SIGKILL
    assert run_forked(training.train, make_loader, data, logdir, device) == 0
    return training.load_outcome(logdir)


@pytest.mark.parametrize(
    "make_loader", [training.create_group_loader, training.create_window_loader]
)
def test_killed_run_with_group_by_equals_uninterrupted_run(make_loader, data, tmp_path, device):
    source, uninterrupted = tmp_path / "series", tmp_path / "uninterrupted"
    source.mkdir()
    for file in data.glob("*.parquet"):
        table = pq.read_table(file)
        ids = table["id"].to_numpy()
        table = table.append_column("series", [ids // 45])
        table = table.append_column("query", [(3 * ids + 2) // 7])  # Two or three rows each.
        pq.write_table(table, source / file.name, row_group_size=25)
    assert run_forked(training.train, make_loader, source, uninterrupted, device) == 0
    outcome = train_with_kills(make_loader, source, tmp_path / "killed", device)
    assert_same_outcome(outcome, training.load_outcome(uninterrupted))


def test_killed_run_with_sampling_and_disk_cache_equals_uncached_run(data, tmp_path, device):
    uninterrupted, cache_directory = tmp_path / "uninterrupted", tmp_path / "cache"
    make_loader = training.create_sampled_loader
    assert run_forked(training.train, make_loader, data, uninterrupted, device) == 0
    make_loader = partial(make_loader, cache_directory=cache_directory)
    outcome = train_with_kills(make_loader, data, tmp_path / "killed", device)
    assert_same_outcome(outcome, training.load_outcome(uninterrupted))
    assert any(path.is_file() and path.stat().st_size for path in cache_directory.rglob("*"))


def encode_photo(row_id):
    pixels = np.random.default_rng(row_id).integers(0, 256, (24, 32, 3), np.uint8)
    file = pytest.importorskip("simplejpeg").encode_jpeg(pixels)
    return file[:200] if row_id in training.CORRUPT_IMAGE_IDS else file


def test_killed_run_with_images_and_disk_cache_equals_uncached_run(data, tmp_path, device):
    source, uninterrupted = tmp_path / "photos", tmp_path / "uninterrupted"
    source.mkdir()
    for file in data.glob("*.parquet"):
        table = pq.read_table(file)
        table = table.append_column("photo", [list(map(encode_photo, table["id"].to_pylist()))])
        pq.write_table(table, source / file.name, row_group_size=25)
    make_loader, cache_directory = training.create_image_loader, tmp_path / "cache"
    assert run_forked(training.train, make_loader, source, uninterrupted, device) == 0
    make_loader = partial(make_loader, cache_directory=cache_directory)
    outcome = train_with_kills(make_loader, source, tmp_path / "killed", device)
    assert_same_outcome(outcome, training.load_outcome(uninterrupted))
    assert any(path.is_file() and path.stat().st_size for path in cache_directory.rglob("*"))


def run_sharded_rank(rank, port, data, logdir, device, seed):
    """The seed picks the rank that is killed. The other then fails on the closed connection."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    options = {"sharded": True, "background_saves": True}
    if seed // 2 % 2 == rank:
        train_until_killed(training.create_tensor_loader, data, logdir, device, seed, options)
    else:
        train_to_the_end(training.create_tensor_loader, data, logdir, device, options)


def test_sharded_run_on_two_ranks_survives_kills(data, tmp_path, ranks_device):
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "broken"
    finish = (train_to_the_end, training.create_tensor_loader, data)
    run_ranks(2, *finish, uninterrupted, ranks_device, {"sharded": True})
    for seed in range(4):
        arguments = (find_free_port(), data, killed, ranks_device, seed)
        with (
            fork_process(run_sharded_rank, 0, *arguments) as first,
            fork_process(run_sharded_rank, 1, *arguments) as second,
        ):
            victim = (first, second)[seed // 2]
            victim.join(TIME_LIMIT)
            assert victim.exitcode == -signal.SIGKILL
    run_ranks(2, *finish, killed, ranks_device, {"sharded": True, "background_saves": True})
    assert_same_outcome(training.load_outcome(killed), training.load_outcome(uninterrupted))


class Bucket:
    """A mock of S3 on loopback, which kills a client at a chosen upload."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        self._s3, self.victim = create_backend_app("s3"), None
        self.fatal_upload, self.stores_it = None, False
        self.server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        endpoint = f"http://127.0.0.1:{self.server.port}"
        self.options = {"key": "test", "secret": "test", "endpoint_url": endpoint}

    def _handle_request(self, request, respond):
        is_upload = request["REQUEST_METHOD"] == "PUT"
        if self.victim and is_upload and request["PATH_INFO"].endswith(self.fatal_upload):
            body = request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
            request["wsgi.input"] = BytesIO(body)
            self.victim.kill()
            if not self.stores_it:
                respond("500 Lost", [])
                return []
        return self._s3(request, respond)


@pytest.fixture
def bucket(monkeypatch):
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    fsspec = pytest.importorskip("fsspec")
    bucket = Bucket()
    threading.Thread(target=bucket.server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setitem(fsspec.config.conf, "s3", bucket.options)
    fsspec.filesystem("s3").mkdir("bucket")
    yield bucket
    bucket.server.shutdown()
    bucket.server.server_close()


def train_into_bucket(s3_options, data, directory, device):
    import fsspec

    fsspec.config.conf["s3"] = s3_options
    options = {"logdir": "s3://bucket/run", "background_saves": True}
    training.train(training.create_tensor_loader, data, directory, device, **options)


def test_run_in_a_bucket_survives_kills_during_uploads(bucket, data, tmp_path, device):
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "broken"
    assert (
        run_forked(training.train, training.create_tensor_loader, data, uninterrupted, device) == 0
    )
    job = (train_into_bucket, bucket.options, data, killed, device)
    for bucket.fatal_upload, bucket.stores_it in [
        ("-step-4.pt", True),
        ("model.best.pth", False),
        ("metrics.csv", True),
        ("-step-14.pt", False),
    ]:
        with fork_process(*job) as bucket.victim:
            bucket.victim.join(TIME_LIMIT)
            assert bucket.victim.exitcode == -signal.SIGKILL
    bucket.victim = None
    assert run_forked(*job) == 0
    assert_same_outcome(
        training.load_outcome(killed, "s3://bucket/run"), training.load_outcome(uninterrupted)
    )


def run_all_five(logdir, device, kill_step):
    killer = training.KillLastRank(kill_step, logdir / f"killed-{kill_step}")
    model = runpy.run_path(ROOT / "examples/all_five.py")["train"](logdir, device, [killer])
    torch.save(model.state_dict(), logdir / "ending-0.pt")


def test_all_five_packages_resume_to_the_same_weights(tmp_path, device):
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "broken"
    assert run_forked(run_all_five, uninterrupted, device, None) == 0
    for step in (60, 110, 290):
        assert run_forked(run_all_five, killed, device, step) == -signal.SIGKILL
    assert run_forked(run_all_five, killed, device, None) == 0

    _, log = outcome = training.load_outcome(killed)
    assert_same_outcome(outcome, training.load_outcome(uninterrupted))
    validations = {int(row[1]): float(row[4]) for row in log if row[2:4] == ["valid", "loss"]}
    assert list(validations) == [50, 100, 150, 200, 250, 300, 350, 360]
    assert validations[360] < 0.5
