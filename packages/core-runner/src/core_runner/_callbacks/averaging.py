"""Switches the model between its raw weights and averaged weights for evaluation."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from core_runner._callbacks.ema import EMACallback
from core_runner._models.state_dicts import preserve_tensors


class WeightAverager:
    """Applies the average of an `EMACallback` or of a schedule-free optimizer, reversibly.

    The raw weights are restored bit for bit. The object outlives its run, for later evaluations and
    predictions.
    """

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        ema_callbacks = [callback for callback in callbacks if isinstance(callback, EMACallback)]
        if len(ema_callbacks) > 1:
            raise ValueError(f"callbacks holds {len(ema_callbacks)} EMACallbacks; keep one")
        self._ema = ema_callbacks[0] if ema_callbacks else None
        self._saved_averages: Any = None
        self._schedule_free_optimizers: list[Any] = []
        self._undo: ExitStack | None = None

    def __bool__(self) -> bool:
        return self._ema is not None or bool(self._schedule_free_optimizers)

    @contextmanager
    def track_training(self, model: Any, optimizers: list[Any]) -> Iterator[None]:
        """Maintain the averages during a run. Afterwards, the optimizers are in eval mode."""
        # Schedule-free optimizers move the weights to their average in `eval`, and back in `train`.
        self._schedule_free_optimizers = [
            x for x in optimizers if hasattr(x, "train") and hasattr(x, "eval")
        ]
        with ExitStack() as undo:
            undo.callback(setattr, self, "_schedule_free_optimizers", [])
            for optimizer in self._schedule_free_optimizers:
                optimizer.train()
            if self._ema is not None:
                undo.enter_context(self._ema._track_model(model, self._saved_averages))
                self._saved_averages = None
            for optimizer in self._schedule_free_optimizers:
                undo.callback(optimizer.eval)
            yield

    def get_buffer_averages(self) -> list[torch.Tensor]:
        """Return the averages that differ between ranks until rank 0's are broadcast."""
        return [] if self._ema is None else self._ema._get_buffer_averages()

    def apply_averaged_weights(self) -> None:
        if self._undo is not None:
            return
        undo = self._undo = ExitStack()
        for optimizer in self._schedule_free_optimizers:
            # `train` undoes `eval` only up to rounding, which would change the run's results.
            trained = [
                parameter for group in optimizer.param_groups for parameter in group["params"]
            ]
            undo.enter_context(preserve_tensors(trained))
            optimizer.eval()
            undo.callback(optimizer.train)
        if self._ema is not None and self._ema._is_average_current():
            undo.enter_context(self._ema._swap_in_averages())

    def restore_raw_weights(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        was_applied = self._undo is not None
        try:
            self.apply_averaged_weights()
            yield
        finally:
            if not was_applied:
                self.restore_raw_weights()

    @contextmanager
    def use_raw_weights(self) -> Iterator[None]:
        """Restore the raw weights inside the block, as a save during an evaluation requires."""
        was_applied = self._undo is not None
        self.restore_raw_weights()
        yield
        if was_applied:
            self.apply_averaged_weights()

    def state_dict(self) -> dict[str, Any]:
        return (
            {}
            if self._ema is None
            else {"averages": {"ema": {"weights": self._ema._get_named_averages()}}}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_averages = state["averages"]["ema"]["weights"] if "averages" in state else None
