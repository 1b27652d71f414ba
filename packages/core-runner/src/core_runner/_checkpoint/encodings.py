"""Verifies that a run's loaders give values the same ids as the loaders of a checkpoint did."""

from collections.abc import Mapping
from typing import Any

from core_runner._checkpoint.file_format import Checkpoint
from core_runner._replay.introspection import get_leaf_loaders
from core_runner._utils.errors import CheckpointError


def require_compatible_encodings(
    loaders: Mapping[str, Any], checkpoint: Checkpoint, path: object
) -> None:
    """Call `check_encodings` of the loader protocol on each loader inside `loaders` that has it.

    Every loader gets all saved states, so the check also holds if names or wrappers have changed.
    """
    states = [cursor["loader"] for cursor in checkpoint["ranks"][0]["loaders"].values()]
    for name, loader in loaders.items():
        try:
            for leaf in get_leaf_loaders(loader):
                if hasattr(leaf, "check_encodings"):
                    leaf.check_encodings(states)
        except ValueError as error:  # noqa: PERF203
            raise CheckpointError(
                f"loader {name!r} does not match the weights in {path}: {error}. To use the "
                "weights regardless, pass read_weights(path) to model.load_state_dict in a new run"
            ) from error
