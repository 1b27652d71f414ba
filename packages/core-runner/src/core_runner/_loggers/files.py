"""Loggers that write files. A resume truncates each file to its state at the checkpoint."""

import glob
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from core_runner._loggers.images import require_pillow
from core_runner._loggers.metrics_table import HEADER, MetricsTable, Row
from core_runner._utils.locations import redact_text, resolve_location
from core_runner._utils.remote import Mirror

_EVENT_FILES = "events.out.tfevents.{}.core-runner"


def _escape_name(name: str) -> str:
    """Prevent a spreadsheet from parsing `name` as a formula, a number or a date."""
    return name if name[:1].isalpha() or name[:1] == "_" else f"'{name}"


class CSVLogger:
    """Write the columns `epoch, step, loader, metric, value`, with one row per value.

    A run that does not resume starts a new file, and keeps an earlier run's rows in a backup
    beside it. A file with other columns is a `FileExistsError`. A name that does not begin with a
    letter or an underscore gets a leading apostrophe, so that it stays text in a spreadsheet.

    Args:
        path: The file. With a `logdir`, the default logger writes `logdir/metrics.csv`. At a URL,
            it is uploaded with each checkpoint and when the run ends.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        location, self._mirror = resolve_location(path), None
        self._location = redact_text(location)
        self._may_drop_rows, self._is_in_logdir = True, False
        if isinstance(location, str):
            directory, _, name = location.rpartition("/")
            self._mirror = Mirror(directory, glob.escape(name))
            location = self._mirror.directory / name
        self.path = location
        self._table = MetricsTable(self.path)

    def log_metrics(
        self, metrics: Mapping[str, float], *, loader: str, epoch: int, step: int
    ) -> None:
        rows = [
            Row(epoch, step, _escape_name(loader), _escape_name(str(name)), float(value))
            for name, value in metrics.items()
        ]
        self._table.append(rows)

    def state_dict(self) -> dict[str, Any]:
        return self._table.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._table.load_state_dict(
            state, may_drop_rows=self._may_drop_rows, is_exclusive=self._is_in_logdir
        )

    def close(self) -> None:
        self._table = MetricsTable(self.path)


class TensorBoardLogger:
    """Write each metric as the scalar `metric/loader`, against the step.

    Needs the `tensorboard` extra. A run that does not resume deletes no event file, but
    TensorBoard shows only the latest run in a directory.

    Args:
        folder: The directory for event files. At a URL, they are uploaded with each checkpoint
            and when the run ends.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError as error:
            raise ImportError(
                "TensorBoardLogger needs TensorBoard: pip install tensorboard"
            ) from error
        location, self._mirror = resolve_location(folder, "folder"), None
        if isinstance(location, str):
            self._mirror = Mirror(location, _EVENT_FILES.format("*"))
            location = self._mirror.directory
        self.folder = location
        self._writer_class: Any = SummaryWriter
        self._writer: Any = None
        self._run_id: str | None = None  # Part of the name of each event file of this run.
        self._resumed_files: list[str] = []
        self._is_fork = False
        self._last_step: int | None = None
        self._purge_step: int | None = 0  # TensorBoard hides earlier runs' values from here on.

    def _find_own_files(self) -> list[Path]:
        files = {self.folder / name for name in self._resumed_files}
        files.update(self.folder.glob(_EVENT_FILES.format(f"*.{self._run_id}")))
        return sorted(file for file in files if file.exists())

    def _get_writer(self) -> Any:
        if self._writer is None:
            self._run_id = self._run_id or uuid.uuid4().hex
            self._writer = self._writer_class(
                self.folder,
                purge_step=self._purge_step,
                filename_suffix=f".{self._run_id}.core-runner",
            )
        return self._writer

    def log_metrics(
        self, metrics: Mapping[str, float], *, loader: str, epoch: int, step: int
    ) -> None:
        writer = self._get_writer()
        for name, value in metrics.items():
            writer.add_scalar(f"{name}/{loader}", value, step)
        writer.flush()
        self._last_step = step

    def log_image(self, name: str, image: torch.Tensor, *, epoch: int, step: int) -> None:
        require_pillow()
        writer = self._get_writer()
        writer.add_image(name, image, step)
        writer.flush()
        self._last_step = step

    def state_dict(self) -> dict[str, Any]:
        self._get_writer().flush()
        sizes = {file.name: file.stat().st_size for file in self._find_own_files()}
        return {"run_id": self._run_id, "sizes": sizes, "last_step": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_step, self._purge_step = state.get("last_step"), None
        if self._is_fork:  # The files are the parent's.
            self._purge_step = None if self._last_step is None else self._last_step + 1
            return
        # TensorBoard's own purging goes by step, but a checkpoint can fall between two logs of one.
        sizes = state["sizes"]
        self._run_id = state.get("run_id") or _derive_run_id(sizes)
        present = self.folder.glob(_EVENT_FILES.format("*"))
        self._resumed_files = [file.name for file in present if file.name in sizes]
        for file in self._find_own_files():
            if file.name not in sizes:
                file.unlink()
            elif file.stat().st_size > sizes[file.name]:
                os.truncate(file, sizes[file.name])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer, self._run_id, self._resumed_files = None, None, []
        self._last_step, self._purge_step = None, 0


def _derive_run_id(file_names: Iterable[str]) -> str:
    """Return an ID for a state of release 0.2 or earlier, the same at each resume from it."""
    return uuid.uuid5(uuid.NAMESPACE_URL, min(file_names, default="")).hex


def set_resume_mode(
    loggers: Iterable[Any], logdir: str | os.PathLike[str] | None, *, is_fork: bool, is_rewind: bool
) -> None:
    """Set whether the file loggers may delete records that follow the state they will load.

    Args:
        loggers: The run's loggers, of any class.
        logdir: The run's directory, to which no other run writes.
        is_fork: Whether the state is another run's, whose logs must be kept.
        is_rewind: Whether later checkpoints exist. They survive if this run is refused or killed,
            so their logs must be kept too.
    """
    for logger in loggers:
        if isinstance(logger, CSVLogger):
            logger._may_drop_rows = not (is_fork or is_rewind)
            logger._is_in_logdir = logdir is not None and Path(logger._location).is_relative_to(
                redact_text(resolve_location(logdir))
            )
        elif isinstance(logger, TensorBoardLogger):
            logger._is_fork = is_fork


def require_no_foreign_files(loggers: Iterable[Any]) -> None:
    """Raise `FileExistsError` if the file of a `CSVLogger` is not a table of metrics."""
    for logger in loggers:
        if isinstance(logger, CSVLogger) and logger._table.has_foreign_header():
            raise FileExistsError(
                f"{logger._location} exists and does not have the columns {', '.join(HEADER)}; "
                "move it, use another logdir, or pass loggers=[CSVLogger(another_path)]"
            )


def get_mirrors(loggers: Iterable[Any]) -> list[Mirror]:
    """Return the local mirrors of the loggers that write to a URL. The run uploads them."""
    ours = (each for each in loggers if isinstance(each, (CSVLogger, TensorBoardLogger)))
    return [logger._mirror for logger in ours if logger._mirror is not None]
