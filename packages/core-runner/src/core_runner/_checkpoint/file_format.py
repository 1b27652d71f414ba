"""Opens a checkpoint file of any released format, in one process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from core_runner._checkpoint.migrations import migrate_checkpoint
from core_runner._checkpoint.storage import archive
from core_runner._checkpoint.storage.rank_states import RankStates
from core_runner._checkpoint.storage.serialization import decode
from core_runner._checkpoint.storage.shards import ShardedTensor, ShardFiles
from core_runner._checkpoint.storage.store import CheckpointStore
from core_runner._utils.errors import CheckpointError
from core_runner._utils.locations import redact_text

FORMAT_VERSION = 2

Checkpoint = dict[str, Any]


@contextmanager
def open_checkpoint(
    store: CheckpointStore, name: str, *, mmap: bool = False
) -> Iterator[Checkpoint]:
    """Verify the checkpoint `name`, and yield it in the current format.

    Its shards can be read until the block ends. With `mmap`, tensors are memory-mapped, so the
    caller must copy those that it keeps.
    """
    location = store.get_location(name)
    with ExitStack() as cleanup:
        stored = read_archive(store, name, cleanup, mmap=mmap)
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            raise CheckpointError(
                f"{location} is not a checkpoint of a run; if it holds weights, pass them to "
                "model.load_state_dict, and train without resume"
            )
        if stored["format"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{location} has format {stored['format']}, but this core-runner reads up to "
                f"{FORMAT_VERSION}; install a newer one"
            )
        stored = migrate_checkpoint(stored)
        shard_files = stored["shards"] and ShardFiles(store, stored["shards"], cleanup)
        checkpoint = _decode_state(shard_files, stored | {"ranks": None})
        if stored.get("scored_shards"):  # Added to the file after its other shards were written.
            scored_files = ShardFiles(store, stored["scored_shards"], cleanup)
            checkpoint["scored"] = _decode_state(scored_files, stored["scored"])
        rank_states = RankStates(stored["ranks"], partial(_decode_state, shard_files))
        yield checkpoint | {"shards": shard_files, "ranks": rank_states}


def _decode_state(shard_files: ShardFiles, state: Any) -> Any:
    """Decode a stored `state`. Its sharded tensors are read from `shard_files` on demand."""
    return decode(state, partial(ShardedTensor, shard_files))


def read_archive(store: CheckpointStore, name: str, cleanup: ExitStack, *, mmap: bool) -> Any:
    """Return the verified content of the file `name`, without migrating or decoding it."""
    location = store.get_location(name)
    try:
        path = cleanup.enter_context(store.fetch_link_target(name))
    except FileNotFoundError:
        raise FileNotFoundError(
            f"checkpoint {redact_text(location)} does not exist, or is not visible to this process"
        ) from None
    return archive.load(path, name=location, mmap=mmap)


def get_scored_weights(checkpoint: Checkpoint) -> Any:
    """Return the weights that produced the score of a best checkpoint."""
    return checkpoint.get("scored", checkpoint["model"])
