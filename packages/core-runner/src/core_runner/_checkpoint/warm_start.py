"""Initializes a new run with the weights and the optimizer state of another run's checkpoint."""

import os
from contextlib import ExitStack
from pathlib import Path

from core_runner._checkpoint import migrations
from core_runner._checkpoint.embedding_growth import GrownTables
from core_runner._checkpoint.encodings import require_compatible_encodings
from core_runner._checkpoint.reader import CheckpointReader
from core_runner._checkpoint.snapshot import Checkpointables
from core_runner._utils.errors import CheckpointError, join_truncated
from core_runner._utils.locations import redact_text


def load_warm_start(
    source: str | os.PathLike[str],
    parts: Checkpointables,
    reader: CheckpointReader,
    *,
    grow_embeddings: bool,
) -> Path | str:
    """Load the checkpoint `source`, or the newest one in that directory, and return its path."""
    with ExitStack() as cleanup:
        opened = reader.open_newest_intact(source, cleanup)
        if opened is None:
            raise FileNotFoundError(f"{redact_text(source)} holds no checkpoint")
        path = opened.store.get_location(opened.name)
        checkpoint = cleanup.enter_context(reader.adapt_to_run(opened))
        with parts.strategy.communicator.propagate_errors():
            require_compatible_encodings(parts.get_loaders(), checkpoint, path)
            tables = GrownTables(parts.models, checkpoint)
            if grow_embeddings:
                checkpoint = tables.grow_weights(checkpoint)
            if differences := parts.models.load_trained_weights(checkpoint):
                message = f"warm_start {path} is of another model: {join_truncated(differences, 5)}"
                if tables.parameters and not grow_embeddings:
                    message += "; to add rows to embedding tables, pass grow_embeddings=True"
                raise CheckpointError(message)
            parts.optimization.load_parameter_states(
                checkpoint["optimization"]
                or migrations.migrate_optimization(checkpoint, parts.optimization),
                tables.grow_optimizer_state,
            )
    return path
