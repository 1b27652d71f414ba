"""Sending the loop's results to the loggers and to the console."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from core_runner._checkpoint.run_state import RunState
from core_runner._data.cursor import LoaderCursor
from core_runner._distributed.collectives import Communicator
from core_runner._loggers import LoggerGroup
from core_runner._loggers.console import ProgressReporter
from core_runner._loop.limits import Limits
from core_runner._metrics.meter import Meter
from core_runner._replay.introspection import get_length


class _Counters(NamedTuple):
    """The counters from whose differences the throughput is computed."""

    item_count: float
    elapsed: float
    data_wait_seconds: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Reporter:
    """Reports passes, recent steps, epochs and the closing summary."""

    state: RunState
    limits: Limits
    communicator: Communicator
    cursors: Mapping[str, LoaderCursor]
    meters: Mapping[str, Meter]
    loggers: LoggerGroup
    progress: ProgressReporter
    accumulate: int
    log_steps: int | None

    # The counters at the start of the interval that each log name reports next.
    _interval_starts: dict[str, _Counters] = field(default_factory=dict, init=False)

    @contextmanager
    def track_pass(self, cursor: LoaderCursor) -> Iterator[None]:
        """Show a progress bar for the block, and start timing a training pass."""
        position = cursor.position if cursor.is_open else 0
        total = get_length(cursor.loader) or math.inf
        if cursor.is_training:
            step_count = (self.limits.max_steps or math.inf) - self.state.step
            total = min(total, position + step_count * self.accumulate)
            log_names = (cursor.name, f"{cursor.name}/recent")
            self._interval_starts.update(dict.fromkeys(log_names, self._read_counters()))
        batch_count = None if total == math.inf else int(total)
        with self.progress.show_bar(cursor.name, self.state.epoch, position, batch_count):
            yield

    def update_progress(self, loss_key: str) -> None:
        """Update the progress bar. This waits for the device."""
        self.state.item_counter.read()  # Releases the counts that are pending on the device.
        if (name := self.state.active_loader) is not None:
            loss = self.meters[name].read_local_mean(loss_key)
            position, world_size = self.cursors[name].position, self.communicator.world_size
            self.progress.update(position, loss, world_size=world_size)

    def log_result(self, loader_name: str, metrics: Mapping[str, float]) -> None:
        """Log the result of a pass."""
        self._log(loader_name, loader_name, metrics)

    def log_recent(self, loader_name: str) -> None:
        """Log the means since the previous call. This is a collective."""
        self._log(loader_name, f"{loader_name}/recent", self.meters[loader_name].compute_recent())

    def _log(self, loader_name: str, log_name: str, metrics: Mapping[str, float]) -> None:
        state, values, timings = self.state, dict(metrics), {}
        if self.cursors[loader_name].is_training:
            run_values = self.loggers.get_optimizer_metrics(self.meters[loader_name].grad_norm)
            if state.is_item_count_complete:
                run_values["item_count"] = float(state.item_count)
            for name, value in run_values.items():
                values.setdefault(name, value)
            timings = self._compute_timings(log_name)
        self.loggers.log(
            values, loader=log_name, epoch=state.epoch, step=state.step, timings=timings
        )

    def _read_counters(self) -> _Counters:
        return _Counters(self.state.item_count, self.state.elapsed, self.state.data_wait_seconds)

    def _compute_timings(self, log_name: str) -> dict[str, float]:
        """Return the throughput since the start of the pass, or since `log_name` was logged."""
        end = self._read_counters()
        start, self._interval_starts[log_name] = self._interval_starts.get(log_name, end), end
        if (seconds := end.elapsed - start.elapsed) <= 0:
            return {}
        wait_seconds = end.data_wait_seconds - start.data_wait_seconds
        return {
            "items_per_second": (end.item_count - start.item_count) / seconds,
            "data_wait_fraction": min(wait_seconds / seconds, 1.0),
        }

    def report_epoch(self) -> None:
        state = self.state
        self.progress.end_epoch(
            state.epoch, self.limits.num_epochs, state.step, state.epoch_metrics
        )

    def summarize(self, best_description: str | None) -> None:
        """Print the closing summary. This is a collective."""
        state = self.state
        item_count = sum(self.communicator.all_gather(self.progress.trained_items.read()))
        self.progress.summarize(
            state.step, state.elapsed, state.data_wait_seconds, best_description, item_count
        )
