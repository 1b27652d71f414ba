"""The MLflow logger."""

import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from core_runner._loggers.tracker import Record, TrackerLogger
from core_runner._utils.locations import redact_text

_MAX_KEY_LENGTH = 230  # MLflow's limit of 250, less the prefix "changed/" and a suffix.
_MAX_PARAM_LENGTH = 6000  # MLflow truncates a longer value.
_REQUEST_SETTINGS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class MLflowLogger(TrackerLogger):
    """Log the run's settings as parameters, and each metric as `metric/loader` against the step.

    Needs the `mlflow` extra. A resumed run continues the same MLflow run, and repeats no value.
    Parameters cannot change in MLflow, so a setting that differs on a resume becomes the tag
    `changed/NAME`. Inside `mlflow.start_run()`, it logs to that run and leaves it open.

    Args:
        experiment: The experiment's name. It is created if it does not exist.
        run_name: The run's name. By default MLflow generates one.
        tracking_uri: The server or store. By default MLflow's own setting, such as
            `MLFLOW_TRACKING_URI`.
        params: Settings of your own to log beside the run's.
    """

    _MAX_RECORDS_PER_REQUEST = 200

    def __init__(
        self,
        experiment: str = "Default",
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            import mlflow
        except ImportError as error:
            raise ImportError("MLflowLogger needs MLflow: pip install mlflow") from error
        super().__init__(tracking_uri)
        self.experiment, self.run_name, self.tracking_uri = experiment, run_name, tracking_uri
        self.params = dict(params or {})
        self._mlflow: Any = mlflow
        self._client: Any = None
        self._owned_id: str | None = None  # The open run, unless it is the caller's.
        self._history: dict[str, set[tuple[int, str]]] | None = None  # None for a new run.

    @contextmanager
    def _guard_request(self) -> Iterator[None]:
        """Turn off the client's own retries, which block for minutes, unless the user set them."""
        defaults = {name: x for name, x in _REQUEST_SETTINGS.items() if name not in os.environ}
        self._url = self.tracking_uri or self._mlflow.get_tracking_uri()
        os.environ.update(defaults)
        try:
            with super()._guard_request():
                yield
        finally:
            for name in defaults:
                del os.environ[name]

    def _connect(self, continued_id: str | None) -> str:
        self._client = self._client or self._mlflow.MlflowClient(self.tracking_uri)
        self._history = {}
        active_run = self._mlflow.active_run()
        if active_run is not None and self._is_run_available(active_run.info.run_id):
            return str(active_run.info.run_id)
        if continued_id is not None and self._is_run_available(continued_id):
            self._client.update_run(continued_id, status="RUNNING")
            self._owned_id = continued_id
        else:
            run = self._client.create_run(self._get_or_create_experiment(), run_name=self.run_name)
            self._owned_id, self._history = str(run.info.run_id), None
        return self._owned_id

    def _is_run_available(self, run_id: str) -> bool:
        """Return whether the run is in this logger's store, and has not been deleted."""
        try:
            return bool(self._client.get_run(run_id).info.lifecycle_stage == "active")
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def _get_or_create_experiment(self) -> str:
        if experiment := self._client.get_experiment_by_name(self.experiment):
            return str(experiment.experiment_id)
        try:
            return str(self._client.create_experiment(self.experiment))
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        # Another job of a sweep has created it since the first request.
        return str(self._client.get_experiment_by_name(self.experiment).experiment_id)

    def _get_metric_key(self, name: str, loader: str) -> str:
        # In a file store, `loss/train` cannot also be the directory of `loss/train/recent`.
        return _sanitize_key(f"{name}/{loader.replace('/', '.')}")

    def _send_settings(self, settings: Mapping[str, Any]) -> None:
        entities = self._mlflow.entities
        known, params, tags = self._client.get_run(self.run_id).data, [], []
        for name, value in {**settings, **self.params}.items():
            key = self._reserve_key(_sanitize_key(name), name)
            text = redact_text(value)[:_MAX_PARAM_LENGTH]
            if key not in known.params:
                params.append(entities.Param(key, text))
            elif known.tags.get(f"changed/{key}", known.params[key]) != text:
                tags.append(entities.RunTag(f"changed/{key}", text))
        self._client.log_batch(self.run_id, params=params, tags=tags)

    def _send_records(self, records: Sequence[Record]) -> None:
        points = [
            self._mlflow.entities.Metric(key, value, record.timestamp_ms, record.step)
            for record in records
            for key, value in record.values.items()
            if not self._is_in_history(key, record.step, value)
        ]
        self._client.log_batch(self.run_id, metrics=points)

    def _send_image(self, name: str, image: Any, epoch: int, step: int) -> None:
        # One path per name and step, so that a resume replaces an image instead of repeating it.
        directory = self._reserve_key(_sanitize_key(f"images/{name}"), repr(("image", name, None)))
        self._client.log_image(self.run_id, image, f"{directory}/step-{step:09d}.png")

    def _is_in_history(self, key: str, step: int, value: float) -> bool:
        """MLflow cannot drop what was logged after the checkpoint, so that is not sent again."""
        if self._history is None:
            return False
        if key not in self._history:
            points = self._client.get_metric_history(self.run_id, key)
            self._history[key] = {(x.step, _normalize_value(x.value)) for x in points}
        return (step, _normalize_value(value)) in self._history[key]

    def _finish(self, *, has_failed: bool) -> None:
        if self._owned_id is not None and self._owned_id == self.run_id:
            self._client.set_terminated(self._owned_id, "FAILED" if has_failed else "FINISHED")

    def _disconnect(self) -> None:
        self._client = self._owned_id = self._history = None


def _sanitize_key(name: str) -> str:
    """MLflow requires a short, normalized relative path of few characters."""
    segments = re.sub(r"[^\w\-. /]", "_", name)[:_MAX_KEY_LENGTH].split("/")
    return "/".join(re.sub(r"^(\.\.|\.?$)", "_", segment) for segment in segments)


def _normalize_value(value: float) -> str:
    """Return text that is equal for NaNs, and for infinity and what an SQL store keeps of it."""
    return repr(math.copysign(sys.float_info.max, value) if math.isinf(value) else float(value))
