"""Console output: a progress bar on a terminal, one line per epoch, and a closing summary."""

import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from core_runner._loggers.large_results import MAX_CONSOLE_VALUES, omit_large_results
from core_runner._utils.item_counter import ItemCounter
from core_runner._utils.locations import redact_text


class ProgressReporter:
    """Prints a run's progress if `enabled`.

    Attributes:
        trained_items: The items that this rank has trained on in this process.
        evaluated_items: The same for evaluation.
        elapsed_before: The training time of the earlier processes of a resumed run.
        report_seconds: The interval between reads of the loss, which synchronize with the device.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._is_interactive = enabled and sys.stderr.isatty()
        self._bar: Any = None
        self.trained_items, self.evaluated_items = ItemCounter(), ItemCounter()
        self.metric_object_names: Collection[str] = ()
        self.elapsed_before = 0.0
        self._last_update = (0.0, 0.0)  # The time and the item count.
        self.report_seconds = 0.5 if self._is_interactive else 10.0

    def log_message(self, text: str) -> None:
        text = redact_text(text)
        if self._is_interactive:
            tqdm.write(text)
        elif self._enabled:
            print(text, flush=True)

    @contextmanager
    def show_bar(self, loader: str, epoch: int, position: int, total: int | None) -> Iterator[None]:
        if not self._is_interactive:
            yield
            return
        outer_bar, self._last_update = self._bar, (time.monotonic(), self._count_items())
        with tqdm(
            desc=f"epoch {epoch} {loader}",
            initial=position,
            total=total,
            unit="batch",
            leave=False,
            dynamic_ncols=True,
        ) as self._bar:
            try:
                yield
            finally:
                self._bar = outer_bar

    def _count_items(self) -> float:
        return self.trained_items.read() + self.evaluated_items.read()

    def update(self, position: int, loss: float | None, *, world_size: int) -> None:
        (last_time, last_count), now, items = (
            self._last_update,
            time.monotonic(),
            self._count_items(),
        )
        self._last_update = now, items
        if self._bar is not None:
            fields = [] if loss is None else [f"loss={loss:.4g}"]
            if now > last_time:
                rate = f"{(items - last_count) / (now - last_time):,.0f} items/s"
                fields.append(f"{rate} per rank" if world_size > 1 else rate)
            self._bar.set_postfix_str(", ".join(fields), refresh=False)
            self._bar.update(position - self._bar.n)

    def end_epoch(
        self, epoch: int, epochs: int | None, step: int, metrics: Mapping[str, Mapping[str, float]]
    ) -> None:
        parts = [f"epoch {epoch}{f'/{epochs}' if epochs else ''}, step {step}"]
        for loader, all_values in metrics.items():
            values = omit_large_results(all_values, self.metric_object_names, MAX_CONSOLE_VALUES)
            parts.append(" ".join([loader, *(f"{k}={v:.4g}" for k, v in values.items())]))
        self.log_message(" | ".join(parts))

    def summarize(
        self, steps: int, elapsed: float, waited: float, best: str | None, items: float
    ) -> None:
        """Print the summary. `items` counts what all ranks have trained on in this process."""
        if steps and elapsed:
            fields = [f"{steps:,} step{'s' * (steps != 1)} in {elapsed:,.1f} s"]
            if items and elapsed > self.elapsed_before:
                fields.append(f"{items / (elapsed - self.elapsed_before):,.0f} items/s")
            fields.append(f"{min(waited / elapsed, 1):.0%} of the time waiting for data")
            self.log_message("; ".join(filter(None, [", ".join(fields), best])))
