"""The base of loggers for remote experiment trackers, whose failures must not stop training."""

import hashlib
import itertools
import json
import logging
import random
import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from core_runner._loggers.images import to_pillow_image
from core_runner._utils.locations import redact_errors, redact_text
from core_runner._utils.retry import call_with_retry, is_permanent_error

MAX_QUEUED_VALUES = 100_000
CLOSE_TIMEOUT_SECONDS = 5.0
_BACKOFF_FACTOR = 10  # Failed requests take at most about a tenth of the run's time.
_logger = logging.getLogger("core_runner")


class Record(NamedTuple):
    """One call of `log_metrics`, with the tracker's keys."""

    values: dict[str, float]
    epoch: int
    step: int
    timestamp_ms: int

    def to_list(self) -> list[Any]:
        """Return the representation that checkpoints store."""
        return [self.values, self.epoch, self.step, self.timestamp_ms]

    @classmethod
    def from_list(cls, stored: list[Any]) -> "Record":
        values, epoch, step, timestamp_ms = stored
        return cls(values=values, epoch=epoch, step=step, timestamp_ms=timestamp_ms)


class TrackerLogger(ABC):
    """Queues metrics, and sends them whenever the tracker is available.

    Requests are made in the caller's thread. The clients draw from the global `random` generator,
    which another thread could not do without changing the run's results.
    """

    _MAX_RECORDS_PER_REQUEST = 1

    def __init__(self, url: str | None) -> None:
        self.run_id: str | None = None
        self._url = url
        self._reset()

    def _reset(self) -> None:
        self._continued_id: str | None = None  # The run that `_connect` should continue.
        self._is_resumed = self._is_connected = self._has_failed = False
        self._settings: dict[str, Any] | None = None
        self._are_settings_sent = True
        self._queue: deque[Record] = deque()
        self._queued_count = self._dropped_count = 0
        self._names_by_key: dict[str, str] = {}
        self._retry_time: float | None = None  # Set during an outage.
        self._has_reported_rejection = False

    @abstractmethod
    def _connect(self, continued_id: str | None) -> str:
        """Open the caller's active run, else `continued_id`, else a new run. Return its ID."""

    @abstractmethod
    def _get_metric_key(self, name: str, loader: str) -> str:
        """Return the tracker's key for a metric. It need not be unique."""

    @abstractmethod
    def _send_settings(self, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _send_records(self, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def _send_image(self, name: str, image: Any, epoch: int, step: int) -> None:
        """Send a Pillow image."""

    @abstractmethod
    def _finish(self, *, has_failed: bool) -> None:
        """End the run, if one is open and it is not the caller's."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Discard the client's state, without a request."""

    @contextmanager
    def _guard_request(self) -> Iterator[None]:
        state = random.getstate()
        try:
            with redact_errors(self._url):
                yield
        finally:
            random.setstate(state)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self._settings, self._are_settings_sent = dict(settings), False
        # A wrong URI or credential is an error only while no step has been trained.
        self._try_flush(raise_permanent=not self._is_resumed)

    def log_metrics(
        self, metrics: Mapping[str, float], *, loader: str, epoch: int, step: int
    ) -> None:
        values = {}
        for name, value in metrics.items():
            key = self._reserve_key(self._get_metric_key(name, loader), repr((name, loader)))
            values[key] = float(value)
        self._enqueue(Record(values, epoch, step, int(time.time() * 1000)))
        self._try_flush()

    def log_image(self, name: str, image: torch.Tensor, *, epoch: int, step: int) -> None:
        """Send `image` now, or drop it with a warning: images are too large for the queue."""
        pillow_image = to_pillow_image(image)
        self._try_flush()
        if self._retry_time is not None:
            self._warn(f"drops the image {name!r} of step {step}, as the tracker is unavailable")
            return
        start_time = time.monotonic()
        try:
            with self._guard_request():
                self._send_image(name, pillow_image, epoch, step)
        except Exception as error:
            self._warn(f"drops the image {name!r} of step {step} ({error})")
            if not is_permanent_error(error):
                self._delay_retry(start_time)

    def log_failure(self) -> None:
        self._has_failed = True

    def state_dict(self) -> dict[str, Any]:
        """Makes no request, since a save after a signal must not wait for the tracker."""
        return {
            "run_id": self._continued_id,
            "unsent_records": json.dumps([record.to_list() for record in self._queue]),
            "names_by_key": dict(self._names_by_key),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._continued_id, self._is_resumed = state["run_id"], True
        # Releases up to 0.2 stored only `run_id`.
        self._names_by_key = dict(state.get("names_by_key", {}))
        for items in json.loads(state.get("unsent_records", "[]")):
            self._enqueue(Record.from_list(items))

    def close(self) -> None:
        def flush_and_finish() -> None:
            with self._guard_request():
                if self._queue or not self._are_settings_sent:
                    self._flush()
                self._finish(has_failed=self._has_failed)

        timeout = 0 if self._has_failed else CLOSE_TIMEOUT_SECONDS  # A signal may have a deadline.
        try:
            call_with_retry(flush_and_finish, type(self).__name__, timeout)
        except Exception as error:
            self._warn(
                f"could not finish its run, and {self._queued_count} value(s) are unsent "
                f"({error}); a resume sends those that the last checkpoint holds"
            )
        finally:
            if self._dropped_count:
                self._warn(f"dropped {self._dropped_count} value(s) in all")
            self._disconnect()
            self._reset()

    def _reserve_key(self, key: str, name: str) -> str:
        """Return `key`, with a suffix if the run already uses it for another `name`."""
        if self._names_by_key.setdefault(key, name) == name:
            return key
        return f"{key}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def _enqueue(self, record: Record) -> None:
        self._queue.append(record)
        self._queued_count += len(record.values)
        while self._queued_count > MAX_QUEUED_VALUES and len(self._queue) > 1:
            if not self._dropped_count:
                self._warn(f"has over {MAX_QUEUED_VALUES} unsent values, and drops the oldest")
            self._dropped_count += self._dequeue(1)

    def _dequeue(self, record_count: int) -> int:
        value_count = sum(len(self._queue.popleft().values) for _ in range(record_count))
        self._queued_count -= value_count
        return value_count

    def _try_flush(self, *, raise_permanent: bool = False) -> None:
        start_time = time.monotonic()
        if self._retry_time is not None and start_time < self._retry_time:
            return
        try:
            with self._guard_request():
                self._flush(raise_permanent=raise_permanent)
        except Exception as error:
            if raise_permanent and is_permanent_error(error):
                self._are_settings_sent = True  # So that `close` does not repeat the request.
                raise
            if self._retry_time is None:
                self._warn(f"failed ({error}); training continues, and values are sent later")
            self._delay_retry(start_time)
        else:
            self._retry_time = None

    def _delay_retry(self, request_start_time: float) -> None:
        now = time.monotonic()
        self._retry_time = now + _BACKOFF_FACTOR * (now - request_start_time)

    def _flush(self, *, raise_permanent: bool = False) -> None:
        """Send the settings and the queue. Whatever the tracker rejects permanently is dropped."""
        if not self._is_connected:
            self._open_run()
        if self._settings is not None and not self._are_settings_sent:
            self._submit(partial(self._send_settings, self._settings), raise_permanent)
            self._are_settings_sent = True
        batch_size = self._MAX_RECORDS_PER_REQUEST
        while records := list(itertools.islice(self._queue, batch_size)):
            if self._submit(partial(self._send_records, records), raise_permanent):
                self._dequeue(len(records))
            elif len(records) > 1:
                batch_size = 1  # Isolates the rejected record.
            else:
                self._dropped_count += self._dequeue(1)

    def _open_run(self) -> None:
        self.run_id = self._connect(self._continued_id)
        if self.run_id != self._continued_id and self._settings is not None:
            self._are_settings_sent = False
        self._continued_id, self._is_connected = self.run_id, True

    def _submit(self, request: Callable[[], None], raise_permanent: bool) -> bool:
        """Make `request`, and return False if the tracker rejects it permanently."""
        try:
            request()
        except Exception as error:
            if raise_permanent or not is_permanent_error(error):
                raise
            run_id = self.run_id
            self._open_run()
            if self.run_id != run_id:  # The run was deleted, and a new one has replaced it.
                return self._submit(request, raise_permanent)
            if not self._has_reported_rejection:
                self._warn(f"drops values that the tracker rejects ({error})")
            self._has_reported_rejection = True
            return False
        return True

    def _warn(self, message: str) -> None:
        _logger.warning("%s %s", type(self).__name__, redact_text(message, self._url))


def redact_setting(value: Any) -> Any:
    """Return `value` with the credentials of URLs masked, also inside containers.

    A namespace or a dataclass instance becomes a dict.
    """
    if isinstance(value, (Namespace, SimpleNamespace)):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: redact_setting(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redact_setting, value))
    return redact_text(value) if isinstance(value, str) else value
