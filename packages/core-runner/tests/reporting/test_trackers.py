"""MLflow with its local store, and W&B offline."""

import argparse
import json
import math
import os
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from toys import HookCallback, assert_equal, call_at_step, create_batches, create_linear_model, fit

from core_runner import MLflowLogger, Runner, WandbLogger
from core_runner._loggers import tracker

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def train(logger, logdir, *callbacks, lr=0.1):
    model = create_linear_model()
    fit(
        {"train": create_batches(4, 4), "valid (all)": create_batches(4)},
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=lr),
        loggers=[logger],
        callbacks=callbacks,
        num_epochs=3,
        logdir=logdir,
        resume="auto",
    )


def train_until_crash(logger, logdir):
    """Fail after the logs of step 4, with a checkpoint from before them."""
    failing = HookCallback(epoch_end=lambda runner: 1 / (runner.epoch - 2))
    with pytest.raises(ZeroDivisionError):
        train(logger, logdir, call_at_step(4, Runner.request_checkpoint), failing)


@pytest.fixture(scope="module")
def mlflow():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield pytest.importorskip("mlflow")


@pytest.fixture(scope="module")
def empty_database(mlflow, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        mlflow.MlflowClient(f"sqlite:///{directory}/store.db").search_experiments()
    return directory / "store.db"


@pytest.fixture
def uri(empty_database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tracker, "_BACKOFF_FACTOR", 0)
    monkeypatch.setattr(tracker, "CLOSE_TIMEOUT_SECONDS", 0)
    return f"sqlite:///{shutil.copy(empty_database, tmp_path)}"


def get_steps(client, run_id, key="loss/train"):
    return sorted(point.step for point in client.get_metric_history(run_id, key))


class Outage:
    """Makes `method` of `target` raise `error` while `is_active`."""

    def __init__(self, monkeypatch, target, method, error):
        self.is_active, original = True, getattr(target, method)

        def call(*arguments, **options):
            random.random()  # As the jitter of a client's retries does.
            if self.is_active:
                raise error
            return original(*arguments, **options)

        monkeypatch.setattr(target, method, call)

    def end(self, _=None):
        self.is_active = False


def start_mlflow_outage(monkeypatch, mlflow, method="log_batch"):
    error = mlflow.MlflowException("503 from https://user:SECRET@tracker/api")
    return Outage(monkeypatch, mlflow.MlflowClient, method, error)


@pytest.mark.parametrize("method", ["create_run", "log_batch"])
def test_mlflow_outage_is_reported_once_and_its_values_are_sent_later(
    method, mlflow, uri, tmp_path, monkeypatch, caplog
):
    outage, logger = (
        start_mlflow_outage(monkeypatch, mlflow, method),
        MLflowLogger(tracking_uri=uri),
    )
    train(logger, tmp_path, call_at_step(5, outage.end))
    client = mlflow.MlflowClient(uri)
    run = client.get_run(logger.run_id)
    assert (run.info.status, run.data.params["optimizer"]) == ("FINISHED", "SGD")
    assert get_steps(client, logger.run_id) == [2, 4, 6]
    assert caplog.text.count("training continues") == 1
    assert "SECRET" not in caplog.text


def test_resume_sends_values_that_were_unsent_at_the_end(
    mlflow, uri, tmp_path, monkeypatch, caplog
):
    outage = start_mlflow_outage(monkeypatch, mlflow)
    train(MLflowLogger(tracking_uri=uri), tmp_path)
    assert "18 value(s) are unsent" in caplog.text
    outage.end()
    for _ in range(2):
        train(logger := MLflowLogger(tracking_uri=uri), tmp_path)
        assert get_steps(mlflow.MlflowClient(uri), logger.run_id) == [2, 4, 6]


def test_saving_the_state_makes_no_request(mlflow, uri, monkeypatch):
    outage, logger = start_mlflow_outage(monkeypatch, mlflow), MLflowLogger(tracking_uri=uri)
    logger.log_metrics({"loss": 1.0}, loader="train", epoch=1, step=1)
    outage.end()
    assert logger.state_dict()["run_id"] == logger.run_id
    assert get_steps(mlflow.MlflowClient(uri), logger.run_id) == []


def test_full_queue_drops_the_oldest_values(mlflow, uri, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "MAX_QUEUED_VALUES", 3)
    outage, logger = start_mlflow_outage(monkeypatch, mlflow), MLflowLogger(tracking_uri=uri)
    for step in range(10):
        logger.log_metrics({"loss": 1.0}, loader="train", epoch=1, step=step)
    outage.end()
    logger.close()
    assert get_steps(mlflow.MlflowClient(uri), logger.run_id) == [7, 8, 9]
    assert "dropped 7 value(s)" in caplog.text


def test_rejected_record_does_not_block_the_queue(mlflow, uri, monkeypatch, caplog):
    log_batch = mlflow.MlflowClient.log_batch

    def reject_step_1(client, run_id, metrics):
        if any(point.step == 1 for point in metrics):
            raise mlflow.MlflowException.invalid_parameter_value("invalid point")
        log_batch(client, run_id, metrics)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", reject_step_1)
    outage, logger = start_mlflow_outage(monkeypatch, mlflow), MLflowLogger(tracking_uri=uri)
    for step in range(3):
        logger.log_metrics({"loss": 1.0}, loader="train", epoch=1, step=step)
    outage.end()
    logger.close()
    assert get_steps(mlflow.MlflowClient(uri), logger.run_id) == [0, 2]
    assert "invalid point" in caplog.text


def test_outage_does_not_change_the_runs_random_draws(mlflow, uri, monkeypatch):
    def draw(loggers):
        draws = []
        fit(
            loggers=loggers,
            log_steps=1,
            callbacks=[HookCallback(step_end=lambda _: draws.append(random.random()))],
        )
        return draws

    start_mlflow_outage(monkeypatch, mlflow)
    assert_equal(draw([MLflowLogger(tracking_uri=uri)]), draw([]))


@pytest.fixture
def failing_server():
    """An HTTP server on loopback that answers each request with its `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            self.send_error(server.status)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_count, server.url = 0, f"http://user:SECRET@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_unavailable_server_gets_one_request_per_attempt(
    mlflow, failing_server, monkeypatch, caplog
):
    monkeypatch.setattr(tracker, "_BACKOFF_FACTOR", math.inf)
    monkeypatch.setattr(tracker, "CLOSE_TIMEOUT_SECONDS", 0)
    failing_server.status = 503
    assert fit(loggers=[MLflowLogger(tracking_uri=failing_server.url)], log_steps=1).step == 4
    assert failing_server.request_count == 2  # At the start and at the end.
    assert "SECRET" not in caplog.text
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


def test_denied_access_is_an_error_only_at_the_start_of_a_new_run(
    mlflow, uri, failing_server, tmp_path
):
    failing_server.status = 403
    with pytest.raises(mlflow.MlflowException, match="403"):
        train(
            MLflowLogger(tracking_uri=failing_server.url),
            tmp_path,
            HookCallback(batch_start=pytest.fail),
        )
    train_until_crash(MLflowLogger(tracking_uri=uri), tmp_path)
    train(
        MLflowLogger(tracking_uri=failing_server.url),
        tmp_path,
        HookCallback(epoch_end=(epochs := []).append),
    )
    assert len(epochs) == 2


def test_mlflow_uses_the_callers_run_and_leaves_it_open(mlflow, uri, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with mlflow.start_run() as run:
        train(MLflowLogger(), tmp_path)
        client = mlflow.MlflowClient(uri)
        assert client.get_run(run.info.run_id).info.status == "RUNNING"
    assert get_steps(client, run.info.run_id) == [2, 4, 6]


def test_deleted_mlflow_run_is_replaced_during_training_and_on_resume(mlflow, uri, tmp_path):
    client, logger, deleted_ids = mlflow.MlflowClient(uri), MLflowLogger(tracking_uri=uri), []

    def delete_run(_=None):
        deleted_ids.append(logger.run_id)
        client.delete_run(logger.run_id)

    train_until_crash(logger, tmp_path)
    delete_run()
    train(logger, tmp_path, call_at_step(5, delete_run))
    assert len({*deleted_ids, logger.run_id}) == 3
    assert get_steps(client, logger.run_id) == [6]
    assert client.get_run(logger.run_id).data.params["optimizer"] == "SGD"


def test_distinct_names_get_distinct_mlflow_keys_across_a_resume(mlflow, uri):
    names = ["a<1", "a>1", "a_1", "b//c", "../b", "x" * 300, "x" * 301]
    logger, state = MLflowLogger(tracking_uri=uri, params={"p<": 1, "p>": 2}), None
    for step, ordered_names in enumerate([names, names[::-1]]):
        if state:
            logger.load_state_dict(state)
        logger.log_settings({})
        values = {name: names.index(name) for name in ordered_names}
        logger.log_metrics(values, loader="valid", epoch=1, step=step)
        state = logger.state_dict()
        logger.close()
    client = mlflow.MlflowClient(uri)
    data = client.get_run(logger.run_id).data
    histories = [client.get_metric_history(logger.run_id, key) for key in data.metrics]
    assert sorted([x.value for x in each] for each in histories) == [[x, x] for x in range(7)]
    assert sorted(data.params.values()) == ["1", "2"]


def test_resume_from_a_released_state_repeats_no_special_value_or_long_parameter(mlflow, uri):
    params = {"columns": "x" * 7000, "data": "s3://key:SECRET@bucket/data"}
    logger = MLflowLogger(tracking_uri=uri, params=params)
    for _ in range(2):
        if logger.run_id:
            logger.load_state_dict({"run_id": logger.run_id})
        logger.log_settings({})
        logger.log_metrics({"a": math.nan, "b": -math.inf}, loader="valid", epoch=1, step=5)
        logger.close()
    client = mlflow.MlflowClient(uri)
    data = client.get_run(logger.run_id).data
    assert [get_steps(client, logger.run_id, key) for key in data.metrics] == [[5], [5]]
    assert not [name for name in data.tags if name.startswith("changed/")]
    assert data.params["data"] == "s3://***@bucket/data"


def test_mlflow_uses_the_experiment_that_another_job_created_first(mlflow, uri, monkeypatch):
    create_experiment = mlflow.MlflowClient.create_experiment
    monkeypatch.setattr(
        mlflow.MlflowClient,
        "create_experiment",
        lambda client, name: create_experiment(client, name) and create_experiment(client, name),
    )
    fit(loggers=[logger := MLflowLogger("sweep", tracking_uri=uri)])
    client = mlflow.MlflowClient(uri)
    assert client.get_experiment(client.get_run(logger.run_id).info.experiment_id).name == "sweep"


def test_mlflow_continues_its_run_with_each_value_once(mlflow, uri, tmp_path):
    client = mlflow.MlflowClient(uri)
    first, second, other = (
        MLflowLogger("flights", tracking_uri=uri, params={"data": "v3"}) for _ in range(3)
    )

    train_until_crash(first, tmp_path)
    assert client.get_run(first.run_id).info.status == "FAILED"
    train(second, tmp_path, lr=0.01)
    run = client.get_run(second.run_id)
    assert (run.info.run_id, run.info.status) == (first.run_id, "FINISHED")
    expected = {"optimizer": "SGD", "optimizer.lr": "0.1", "num_epochs": "3", "data": "v3"}
    assert expected.items() <= run.data.params.items()
    assert run.data.tags["changed/optimizer.lr"] == "0.01"
    for key in ("loss/train", "loss/valid _all_"):
        assert [x.step for x in client.get_metric_history(first.run_id, key)] == [2, 4, 6]

    train(other, tmp_path / "other")
    assert other.run_id != first.run_id


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mlflows_file_store_takes_recent_means_beside_those_of_the_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    logger = MLflowLogger("flights", tracking_uri=(tmp_path / "store").as_uri())
    fit(loggers=[logger], log_steps=2)
    metrics = mlflow.MlflowClient(logger.tracking_uri).get_run(logger.run_id).data.metrics
    assert {"loss/train", "loss/train.recent"} <= metrics.keys()


def read_wandb_records(directory):
    """Each record of the offline runs, which are in LevelDB's log format with one block each."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        data = path.read_bytes()[7:]
        assert len(data) < 32_000
        while data:
            end = 7 + int.from_bytes(data[4:6], "little")
            yield Record.FromString(data[7:end])
            data = data[end:]


def parse_values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def get_wandb_steps(directory):
    rows = [
        parse_values(x.history.item) for x in read_wandb_records(directory) if x.HasField("history")
    ]
    return [row["step"] for row in rows if "train/loss" in row]


def test_wandb_uses_the_callers_run_and_leaves_it_open(wandb, tmp_path):
    with wandb.init(mode="offline", dir=tmp_path, config={"seed": "caller"}) as run:
        train(WandbLogger(config={"data": "s3://key:SECRET@bucket/data"}), tmp_path)
        assert wandb.run is run
        assert (run.config["seed"], run.config["data"]) == ("caller", "s3://***@bucket/data")
        assert run.config["optimizer"] == "SGD"
    wandb.teardown()
    assert get_wandb_steps(tmp_path) == [2, 4, 6]


def test_wandb_masks_credentials_in_parsed_arguments(wandb, tmp_path):
    config = argparse.Namespace(data="s3://key:SECRET@bucket/data")
    logger = WandbLogger(mode="offline", dir=tmp_path, config=config)
    logger.log_settings({})
    logged_value = wandb.run.config["data"]
    logger.close()
    assert (logged_value, config.data) == ("s3://***@bucket/data", "s3://key:SECRET@bucket/data")


def test_wandb_starts_after_an_outage_and_replaces_a_deleted_run(wandb, tmp_path, monkeypatch):
    init = wandb.init

    def refuse_deleted_run(**options):
        if options.get("id") == "deleted":
            raise wandb.errors.CommError("run deleted was previously created and deleted")
        return init(**options)

    monkeypatch.setattr(tracker, "_BACKOFF_FACTOR", 0)
    monkeypatch.setattr(wandb, "init", refuse_deleted_run)
    outage = Outage(monkeypatch, wandb, "init", wandb.errors.CommError("timed out"))
    logger = WandbLogger(mode="offline", dir=tmp_path)
    logger.load_state_dict({"run_id": "deleted"})
    train(logger, tmp_path, call_at_step(5, outage.end))
    wandb.teardown()
    assert logger.run_id != "deleted"
    assert get_wandb_steps(tmp_path) == [2, 4, 6]


def test_wandb_continues_its_run(wandb, tmp_path):
    options = {"mode": "offline", "config": {"model": "tiny"}}
    first, second = (WandbLogger("flights", dir=tmp_path / x, **options) for x in "ab")
    train_until_crash(first, tmp_path)
    train(second, tmp_path)
    wandb.teardown()

    assert first.run_id == second.run_id
    for directory, steps, exit_code in (("a", [2, 4], 1), ("b", [4, 6], 0)):
        records = list(read_wandb_records(tmp_path / directory))
        assert get_wandb_steps(tmp_path / directory) == steps
        assert [x.exit.exit_code for x in records if x.HasField("exit")] == [exit_code]
        config = parse_values(item for record in records for item in record.config.update)
        assert config["optimizer.lr"] == 0.1
        assert config.get("model", "tiny") == "tiny"


LOG_IMAGE = HookCallback(
    step_end=lambda runner: runner.log_image("../a<b", torch.full((1, 2, 3), runner.step / 255))
)


def test_mlflow_has_each_image_once_after_a_resume_and_an_outage(
    mlflow, uri, tmp_path, monkeypatch, caplog
):
    pillow = pytest.importorskip("PIL.Image")
    outage = start_mlflow_outage(monkeypatch, mlflow, "log_image")
    callbacks = [LOG_IMAGE, call_at_step(1, outage.end), call_at_step(3, lambda _: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        train(MLflowLogger(tracking_uri=uri), tmp_path, *callbacks)
    train(logger := MLflowLogger(tracking_uri=uri), tmp_path, LOG_IMAGE)
    artifact_uri = mlflow.MlflowClient(uri).get_run(logger.run_id).info.artifact_uri
    paths = sorted(Path(artifact_uri.removeprefix("file://")).rglob("*.png"))
    assert [path.parts[-4:] for path in paths] == [
        ("images", "_", "a_b", f"step-00000000{step}.png") for step in range(2, 7)
    ]
    with pillow.open(paths[-1]) as image:
        assert (image.size, image.getpixel((0, 0))) == ((3, 2), 6)
    assert "drops the image '../a<b' of step 1" in caplog.text
    assert "SECRET" not in caplog.text


def test_wandb_logs_images_against_the_step(wandb, tmp_path):
    pytest.importorskip("PIL.Image")
    train(WandbLogger(mode="offline", dir=tmp_path), tmp_path, LOG_IMAGE)
    wandb.teardown()
    records = [x.history.item for x in read_wandb_records(tmp_path) if x.HasField("history")]
    steps = [row["step"] for row in map(parse_values, records) if "images/../a<b" in row]
    assert steps == [1, 2, 3, 4, 5, 6]
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/images/**/*.png"))) == 6
