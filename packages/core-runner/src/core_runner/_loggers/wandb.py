"""The Weights & Biases logger."""

from collections.abc import Mapping, Sequence
from typing import Any

from core_runner._loggers.tracker import Record, TrackerLogger, redact_setting


class WandbLogger(TrackerLogger):
    """Log the run's settings as its config, and each metric as `loader/metric` against `step`.

    Needs the `wandb` extra. A resumed run continues the same W&B run. W&B cannot drop what was
    logged after the checkpoint, so those steps appear twice. If the script has called
    `wandb.init`, it logs to that run and leaves it open, unless `options` has `reinit`.

    Args:
        project: The project's name.
        **options: For `wandb.init`, such as `name`, `entity`, `config` and `mode`. An entry of
            `config` wins over a setting of the same name.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        try:
            import wandb
        except ImportError as error:
            raise ImportError("WandbLogger needs W&B: pip install wandb") from error
        super().__init__(None)
        self._wandb: Any = wandb
        self._options = {"project": project, **options}
        self._run: Any = None
        self._is_callers_run = False
        self._defined_keys: set[str] = set()

    def _connect(self, continued_id: str | None) -> str:
        if self._run is None:
            active_run = self._wandb.run
            uses_active_run = active_run is not None and not self._options.get("reinit")
            self._run = active_run if uses_active_run else self._start_run(continued_id)
            self._is_callers_run = self._run is active_run
        return str(self._run.id)

    def _start_run(self, continued_id: str | None) -> Any:
        options = self._options | {"config": redact_setting(self._options.get("config"))}
        if continued_id is None:
            return self._wandb.init(**options)
        try:
            return self._wandb.init(**options | {"id": continued_id, "resume": "allow"})
        except self._wandb.Error as error:
            if "previously created and deleted" not in str(error):
                raise
        return self._wandb.init(**options | {"id": None, "resume": None})

    def _get_metric_key(self, name: str, loader: str) -> str:
        return f"{loader}/{name}"

    def _send_settings(self, settings: Mapping[str, Any]) -> None:
        config = redact_setting(self._options.get("config"))
        config = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
        if self._is_callers_run:
            # `wandb.init` has not seen `config`, and the caller's entries win.
            values, excluded_names = {**settings, **config}, self._run.config.keys()
        else:
            values, excluded_names = dict(settings), config.keys()
        update = {name: value for name, value in values.items() if name not in excluded_names}
        self._run.config.update(redact_setting(update), allow_val_change=True)

    def _send_records(self, records: Sequence[Record]) -> None:
        for record in records:
            # W&B's own step cannot go back, as a resume does, nor hold two logs of one loader.
            self._define_step_metric(record)
            self._run.log(record.values | {"epoch": record.epoch, "step": record.step})

    def _send_image(self, name: str, image: Any, epoch: int, step: int) -> None:
        self._run.log({f"images/{name}": self._wandb.Image(image), "epoch": epoch, "step": step})

    def _define_step_metric(self, record: Record) -> None:
        """Plot against `step`. The caller's own metrics keep their axis."""
        keys = {key for key in record.values if "*" not in key} if self._is_callers_run else {"*"}
        for key in sorted(keys - self._defined_keys):
            self._run.define_metric(key, step_metric="step")
            self._defined_keys.add(key)

    def _finish(self, *, has_failed: bool) -> None:
        if self._run is not None and not self._is_callers_run:
            self._run.finish(int(has_failed))

    def _disconnect(self) -> None:
        self._run, self._defined_keys = None, set()
