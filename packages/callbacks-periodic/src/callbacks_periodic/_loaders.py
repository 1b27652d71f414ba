"""Run each loader on its own schedule."""

import math
from collections.abc import Collection, Iterable

from callbacks_periodic._every import Every, describe_schedule, includes_epoch, is_number
from callbacks_periodic._protocol import RunnerProtocol, is_training_loader
from callbacks_periodic._timers import TimedCallback, Timer

_EVERY_EPOCH = Every(epochs=1)


class PeriodicLoaderCallback(TimedCallback):
    """Run each loader on its own schedule, and set the metric that selects the best checkpoint.

    Args:
        valid_loader_key: The name of the loader whose results select the best checkpoint.
        valid_metric_key: The name of the metric by which checkpoints are compared.
        minimize: Whether lower is better. With `None` the runner decides: the loss is minimised,
            and another metric must declare `higher_is_better`.
        **periods: A period for each loader that should not run in every epoch. A number `p` runs
            it in every `p`th epoch, and 0 turns it off. An `Every` in steps or seconds
            runs an evaluation loader in mid-epoch, instead of its pass at the epoch's end.

    Examples:
        >>> callback = PeriodicLoaderCallback("valid", "loss", valid=3, test=0)
        >>> print(callback.describe(["train", "valid", "test"], num_epochs=7))
        train  every epoch
        valid  every 3 epochs: 3, 6 (picks the best checkpoint by loss)
        test   off
    """

    def __init__(
        self,
        valid_loader_key: str,
        valid_metric_key: str,
        minimize: bool | None = None,
        **periods: int | Every,
    ) -> None:
        keys = {"valid_loader_key": valid_loader_key, "valid_metric_key": valid_metric_key}
        for argument, key in keys.items():
            if not isinstance(key, str):
                raise TypeError(f"{argument} is {key!r}; pass a name")
        if minimize is not None and not isinstance(minimize, bool):
            raise TypeError(f"minimize is {minimize!r}; pass True, False or None")
        self._valid_loader, self._valid_metric = valid_loader_key, valid_metric_key
        self._minimize = minimize
        self._periods = {name: _parse_period(name, period) for name, period in periods.items()}
        if self._get_period(valid_loader_key) is None:
            raise ValueError(
                f"{valid_loader_key}=0 turns off the loader that picks the best checkpoint; "
                "give it a period > 0"
            )
        timers = {
            name: Timer(every)
            for name, every in self._periods.items()
            if every is not None and not is_training_loader(name)
        }
        self._mid_epoch_timers = [item for item in timers.items() if item[1].every.epochs is None]
        super().__init__(timers)

    def describe(
        self,
        loaders: Iterable[str] | None = None,
        *,
        num_epochs: int | None = None,
        max_steps: int | None = None,
    ) -> str:
        """Return the schedule as text, with one line per loader.

        Args:
            loaders: The run's loaders, or their names. The schedule is validated against them, as
                before training. By default, only the loaders named here are listed.
            num_epochs: If given, the firings of periods in epochs are listed.
            max_steps: If given, the firings of periods in steps are listed.
        """
        if loaders is None:
            names = list(dict.fromkeys([*self._periods, self._valid_loader]))
        else:
            names = list(loaders)
            self._validate_schedule(names, num_epochs)
        lines = []
        for name in names:
            every = self._get_period(name)
            text = "off" if every is None else describe_schedule(every, num_epochs, max_steps)
            if name == self._valid_loader:
                text += f" (picks the best checkpoint by {self._valid_metric})"
            lines.append(f"{name:{max(map(len, names))}}  {text}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.describe()

    def on_experiment_start(self, runner: RunnerProtocol) -> None:
        """Validate the schedule, and set the runner's validation loader, metric and direction."""
        super().on_experiment_start(runner)
        self._validate_schedule(runner.loaders, runner.num_epochs)
        monitor_settings = {
            "valid_loader": self._valid_loader,
            "valid_metric": self._valid_metric,
            "minimize_valid_metric": self._minimize,
        }
        for attribute, requested in monitor_settings.items():
            configured = getattr(runner, attribute)
            if configured is None:
                setattr(runner, attribute, requested)
            elif requested is not None and requested != configured:
                raise ValueError(
                    f"the run has {attribute}={configured!r}, but PeriodicLoaderCallback was given "
                    f"{requested!r}; set only one of them, or make them equal"
                )

    def on_epoch_start(self, runner: RunnerProtocol) -> None:
        """Skip the loaders that are not due in this epoch."""
        for name in self._periods:
            if not self._is_due(name, runner.epoch, runner.num_epochs):
                runner.skip_loader(name)

    def on_loader_start(self, runner: RunnerProtocol) -> None:
        """Record each pass, so that `at_end` does not repeat one that has just run."""
        if runner.loader_key in self._timers:
            self._timers[runner.loader_key].last_step = runner.step

    def on_step_end(self, runner: RunnerProtocol) -> None:
        """Request the evaluations that are due in mid-epoch."""
        for name, timer in self._mid_epoch_timers:
            if timer.poll_after_step(runner):
                runner.request_evaluation(name)

    def on_experiment_end(self, runner: RunnerProtocol) -> None:
        """Request the evaluations that are due `at_end`."""
        for name, timer in self._timers.items():
            if timer.poll_at_end(runner):
                runner.request_evaluation(name)

    def _get_period(self, name: str) -> Every | None:
        return self._periods.get(name, _EVERY_EPOCH)

    def _is_due(self, name: str, epoch: int, num_epochs: int | None) -> bool:
        every = self._get_period(name)
        return every is not None and includes_epoch(every, epoch, num_epochs)

    def _validate_schedule(self, loaders: Collection[str], num_epochs: int | None) -> None:
        for name in (self._valid_loader, *self._periods):
            if name not in loaders:
                raise ValueError(
                    f"PeriodicLoaderCallback names the loader {name!r}, but the run has only "
                    f"{list(loaders)}; correct or remove that name"
                )
        # Only a period of 1 covers epoch 1 of a longer run, and it also covers all later epochs.
        if not any(self._is_due(name, 1, num_epochs) for name in loaders):
            raise ValueError(
                f"no loader would run in epoch 1; let one of {list(loaders)} run in every epoch"
            )
        needs_steps = num_epochs is None or self._mid_epoch_timers
        if needs_steps and not any(
            self._get_period(name) for name in loaders if is_training_loader(name)
        ):
            raise ValueError(
                "the run or a period counts steps, but no training loader would run; "
                "turn one on, or count in epochs"
            )


def _parse_period(name: str, period: int | Every) -> Every | None:
    """Return the period of the loader `name`, or `None` if it is turned off."""
    if isinstance(period, Every):
        if period.epochs is None and is_training_loader(name):
            raise ValueError(
                f"{name} is a training loader, so it cannot run {period}; count it in epochs"
            )
        return period
    if not is_number(period):
        raise TypeError(f"{name}={period!r} is not a period; pass a number of epochs or an Every")
    if not 0 <= period < math.inf or period % 1:
        raise ValueError(
            f"{name}={period!r} is not a period; pass an integer number of epochs, 0 to turn it "
            "off, or Every(steps=...) to run it in mid-epoch"
        )
    return Every(epochs=period) if period else None
