"""`read_weights`: reads a checkpoint's model outside a run."""

import os
from collections.abc import Hashable
from typing import Any

from core_runner._checkpoint.file_format import Checkpoint, get_scored_weights, open_checkpoint
from core_runner._checkpoint.storage.layout import copy_full_state
from core_runner._checkpoint.storage.lookup import find_checkpoints
from core_runner._checkpoint.storage.shards import get_identity, materialize
from core_runner._checkpoint.storage.store import BEST
from core_runner._checkpoint.storage.trees import (
    copy_weight_containers,
    get_nested,
    iterate_tensors,
)
from core_runner._utils.errors import CheckpointError


def read_weights(checkpoint: str | os.PathLike[str], ema: bool = False) -> Any:
    """Read a checkpoint's model into a plain state dict on the CPU, in a single process.

    The checkpoint may be sharded, and may be at a URL. For a dict or list of models, the result is
    a dict or list of state dicts.

    Args:
        checkpoint: A checkpoint, or a `logdir` for its newest one. `logdir/checkpoints/best` gives
            the weights that were scored, such as a moving average.
        ema: Return the moving average of `EMACallback`, in the model's dtypes. Tensors that are
            not averaged, such as frozen parameters, have their raw values.

    Raises:
        CheckpointError: If the file is damaged, or if `ema` is set and it holds no average.
    """
    store, (name, *_) = find_checkpoints(checkpoint)
    with open_checkpoint(store, name, mmap=True) as content:
        if not ema:
            weights = get_scored_weights(content) if name == BEST else content["model"]
        elif "averages" in content:
            weights = _substitute_averages(content)
        else:
            raise CheckpointError(
                f"ema=True, but {store.get_location(name)} holds no moving average; train with "
                "an EMACallback, or read the raw weights with ema=False"
            )
        return copy_full_state(weights)


def _substitute_averages(checkpoint: Checkpoint) -> Any:
    """Return the model's weights with each averaged tensor replaced by its average."""
    model = copy_weight_containers(checkpoint)["model"]
    weights = dict(iterate_tensors(model))
    # Tied weights have one average, which is stored under the first of their keys.
    averages: dict[Hashable, Any] = {
        get_identity(weights[key]): materialize(average, None).to(weights[key].dtype)
        for key, average in iterate_tensors(checkpoint["averages"]["ema"]["weights"])
        if key in weights and weights[key].shape == average.shape
    }
    for (*path, name), weight in weights.items():
        get_nested(model, path)[name] = averages.get(get_identity(weight), weight)
    return model
