"""Acquires a run's `logdir`, for its checkpoints and its log files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from core_runner._checkpoint.options import CheckpointOptions
from core_runner._checkpoint.storage.lookup import create_logdir_store, find_checkpoints
from core_runner._checkpoint.storage.store import CheckpointStore, ResumeSource
from core_runner._checkpoint.writer import CheckpointWriter
from core_runner._distributed.collectives import Communicator
from core_runner._loggers.files import (
    CSVLogger,
    get_mirrors,
    require_no_foreign_files,
    set_resume_mode,
)
from core_runner._utils.locations import resolve_location


def create_default_logger(options: CheckpointOptions) -> CSVLogger | None:
    """Return a logger for `logdir/metrics.csv`, or None without a `logdir`."""
    if options.logdir is None:
        return None
    return CSVLogger(f"{resolve_location(options.logdir, 'logdir')}/metrics.csv")


@contextmanager
def claim_logdir(
    options: CheckpointOptions, communicator: Communicator, loggers: Sequence[Any]
) -> Iterator[CheckpointWriter | None]:
    """Claim the `logdir` for the block, and yield its writer, or None without a `logdir`.

    Log files at a URL are downloaded before the block, and uploaded after it.
    """
    store = None if options.logdir is None else create_logdir_store(options.logdir)
    mirrors, first_number, writer = get_mirrors(loggers), 0, None
    with ExitStack() as cleanup:
        with communicator.propagate_errors():
            if store is not None and communicator.is_rank_zero:
                source = _find_resume_source(store, options)
                first_number = cleanup.enter_context(store.claim(source))
            for mirror in mirrors:
                mirror.download()
            is_fork = store is None or not store.continues_run
            is_rewind = store is not None and store.is_rewind
            set_resume_mode(loggers, options.logdir, is_fork=is_fork, is_rewind=is_rewind)
            # A run that continues in its own logdir backs up a log that it can no longer parse.
            if store is not None and is_fork:
                require_no_foreign_files(loggers)
        if store is not None:
            writer = CheckpointWriter(
                store,
                communicator,
                first_number=first_number,
                keep_count=options.keep_checkpoints,
                mirrors=mirrors,
                in_background=options.background_saves,
            )
            cleanup.push(writer.close)
        yield writer
        for mirror in mirrors:
            if store is not None:
                store.require_claim()
            mirror.upload()


def _find_resume_source(store: CheckpointStore, options: CheckpointOptions) -> ResumeSource | None:
    if options.resume is None:
        return None
    if options.resume == "auto":
        return ResumeSource(store, store.list_checkpoints())
    return ResumeSource(*find_checkpoints(options.resume))
