"""Reject a per-token loss mask that packing would discard."""

import numpy as np

from .._utils.columns import IGNORE_INDEX
from .batch_parsing import (
    PER_TOKEN_NAMES,
    Batch,
    count_scalars_per_row,
    parse_sequences,
    to_sequences,
)
from .rows import Rows

# Tokenizers return these, and none of them selects the tokens to train on.
_TOKENIZER_OUTPUTS = frozenset({*PER_TOKEN_NAMES, "special_tokens_mask"})


def reject_loss_masks(batch: Batch, key: str, rows: Rows) -> None:
    """Raise if `batch` has a per-token mask or weight that its `labels` do not apply already.

    Args:
        batch: The inner loader's batch.
        key: The entry with the token ids.
        rows: The unpadded `key` and, if the batch has them, `labels`.
    """
    for name, entry in batch.items():
        if name == key or name in _TOKENIZER_OUTPUTS or not len(rows[key].values):
            continue
        lengths = count_scalars_per_row(entry)
        if lengths is None or not (
            np.array_equal(lengths, rows[key].lengths)
            or np.array_equal(lengths, np.asarray(count_scalars_per_row(batch[key])))
        ):
            continue
        values = to_sequences(name, entry).values.double()
        is_binary = bool(((values == 0) | (values == 1)).all())
        if not (is_binary or "mask" in str(name) or "weight" in str(name)):
            continue
        if is_binary and "labels" in rows:
            is_masked = parse_sequences(batch, {key, name}, [key])[name].values == 0
            if (rows["labels"].values.long()[is_masked] == IGNORE_INDEX).all():
                continue
        raise ValueError(
            f"{name!r} is a per-token mask or weight, which PackedLoader would discard. Remove "
            "it, use BucketedLoader, or apply it to each row: "
            f"labels = [token if keep else -100 for token, keep in zip({key}, {name})]"
        )
