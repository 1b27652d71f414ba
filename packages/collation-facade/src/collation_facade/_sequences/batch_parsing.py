"""Convert the entries of an inner loader's batch to `Rows`, and remove declared padding.

Sequences may arrive as a ragged pair, a list of sequences or a matrix. Padding is declared by a
`NAME_lengths` entry, or for a key by its attention mask.
"""

from collections.abc import Collection, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from .._collation.padding import join_lists
from .._collation.stacking import to_tensor
from .._utils.columns import ARRAY_TYPES, IGNORE_INDEX, NUMERIC_KINDS, Index, count_rows
from .._utils.nesting import is_combined_batch, is_ragged
from .rows import ItemMask, Rows, Sequences

# The per-token entries that accompany `input_ids`. They may share a prefix, such as `chosen_`.
PER_TOKEN_NAMES = ("labels", "attention_mask", "token_type_ids", "position_ids")

Batch = Mapping[str, Any]


def unwrap_batch(batch: Any, keys: Sequence[str]) -> Batch:
    """Return the mapping inside a combined loader's item, after checking that it has `keys`."""
    while is_combined_batch(batch):
        batch = batch.batch
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"the inner loader yielded a {type(batch).__name__}; its batches must be mappings "
            f"with the entries {list(keys)}"
        )
    for key in keys:
        if key not in batch:
            raise KeyError(f"key names {key!r}, but the batch has only {list(batch)}")
    return batch


def parse_rows(
    batch: Batch, keys: Sequence[str], padded_names: Collection[str], row_count: int | None = None
) -> Rows:
    """Convert all entries of `batch`. `NAME_lengths` is omitted, since the padding is removed.

    Args:
        keys: The entries that are sequences by declaration.
        padded_names: Other entries that are sequences even if they are matrices.
        row_count: The number of rows, for a nested mapping. At the top level, `keys` give it.
    """
    names = {name for name in batch if _is_sequence_entry(batch, name, keys, padded_names)}
    sequences = parse_sequences(batch, names | {*keys} if row_count is None else names, keys)
    row_count = len(sequences[keys[0]].lengths) if row_count is None else row_count
    length_names = {f"{name}_lengths" for name in sequences}
    columns: Rows = {}
    for name, entry in batch.items():
        if name in length_names:
            continue
        if isinstance(entry, Mapping):
            columns[name] = parse_rows(entry, keys, padded_names, row_count)
            continue
        if name in sequences:
            columns[name] = sequences[name]
            actual_count = len(columns[name].lengths)
        else:
            columns[name] = _to_per_row_column(name, entry)
            actual_count = count_rows(columns[name])
        if actual_count != row_count:
            raise ValueError(
                f"{name!r} has {actual_count} rows, but {keys[0]!r} has {row_count}; give it one "
                "item per row, or remove it"
            )
    return columns


def parse_sequences(batch: Batch, names: Collection[str], keys: Sequence[str]) -> Rows:
    """Convert those of `names` that `batch` has to `Sequences`, without declared padding."""
    columns = {name: to_sequences(name, batch[name]) for name in batch if name in names}
    masks = {name: _get_length_mask(batch, name, column) for name, column in columns.items()}
    token_masks = {}
    for key in columns.keys() & keys:
        mask = masks[key]
        mask = _get_attention_mask(batch, columns, key, keys) if mask is None else mask
        if mask is not None and not mask.all():
            token_masks[key] = mask
    unpadded = {}
    for name, column in columns.items():
        mask, key = masks[name], _get_owner_key(name, keys)
        if mask is None and key in token_masks and _are_aligned(column, columns[key]):
            mask = token_masks[key]
            if name != key:
                _validate_padding(name, key, column.filter_items(~mask), is_key=name in keys)
        unpadded[name] = column if mask is None else column.filter_items(mask)
    return unpadded


def to_sequences(name: str, entry: Any) -> Sequences:
    """Convert a ragged pair, a matrix or a list of sequences, including any padding."""
    if is_ragged(entry):
        offsets = to_tensor(entry.offsets).cpu().numpy().astype(np.int64)
        values = to_tensor(entry.values).detach().cpu()
        return Sequences(values[offsets[0] : offsets[-1]], offsets[1:] - offsets[:-1])
    if _is_matrix(entry):
        matrix = to_tensor(entry).detach().cpu()
        return Sequences(matrix.flatten(0, 1), np.full(len(matrix), matrix.shape[1], np.int64))
    if not _is_sequence_list(entry):
        raise TypeError(
            f"{name!r} is {entry!r:.80}; it must hold one sequence of numbers per row, as a "
            "Ragged, a list of sequences or a matrix. Tokenise text first, as with "
            "ParquetLoader's map_batches"
        )
    lengths = np.fromiter(map(len, entry), np.int64, len(entry))
    rows = [row for row in entry if len(row)]
    if not rows:
        return Sequences(torch.zeros(0, dtype=torch.int64), lengths)
    if not isinstance(rows[0], ARRAY_TYPES):
        return Sequences(join_lists(rows), lengths)
    tensors = list(map(to_tensor, rows))
    if tensors[0].ndim > 1 and len({tensor.shape[1:] for tensor in tensors}) > 1:
        shapes = sorted({tuple(tensor.shape) for tensor in tensors})
        raise _create_axis_error(name, f"its rows have the shapes {shapes!r:.200}")
    return Sequences(torch.cat(tensors).detach().cpu(), lengths)


def count_scalars_per_row(entry: Any) -> Index | None:
    """Return the padded length of each row, or None unless `entry` holds sequences of scalars."""
    if is_ragged(entry):
        is_flat = getattr(entry.values, "ndim", None) == 1
        return np.diff(to_tensor(entry.offsets).cpu().numpy()) if is_flat else None
    if _is_matrix(entry):
        return np.full(len(entry), entry.shape[1]) if entry.ndim == 2 else None
    if not _is_sequence_list(entry):
        return None
    item = next((row[0] for row in entry if len(row)), 0)
    is_flat = not isinstance(item, list | tuple) and getattr(item, "ndim", 0) == 0
    return np.fromiter(map(len, entry), np.int64, len(entry)) if is_flat else None


def _to_per_row_column(name: str, entry: Any) -> Any:
    if isinstance(entry, list | tuple):
        return list(entry)
    if not isinstance(entry, ARRAY_TYPES) or not entry.ndim:
        raise TypeError(f"{name!r} is {entry!r:.80}; give it one item per row, or remove it")
    if isinstance(entry, np.ndarray) and entry.dtype.kind not in NUMERIC_KINDS:
        return entry.tolist()
    return to_tensor(entry).detach().cpu()


def _is_ids_key(key: object) -> bool:
    return isinstance(key, str) and key.endswith("input_ids")


def _get_prefix(key: str) -> str:
    """Return "chosen_" for "chosen_input_ids", and "" for a key that is not `*input_ids`."""
    return key.removesuffix("input_ids") if _is_ids_key(key) else ""


def _get_owner_key(name: str, keys: Sequence[str]) -> str:
    """Return the `*input_ids` key with the longest prefix of `name`, or else the first key."""
    owners = [x for x in keys if _is_ids_key(x) and str(name).startswith(_get_prefix(x))]
    return max(owners, key=len, default=keys[0])


def _get_base_name(name: str, key: str) -> str:
    return str(name).removeprefix(_get_prefix(key))


def _is_sequence_entry(
    batch: Batch, name: str, keys: Sequence[str], padded_names: Collection[str]
) -> bool:
    entry = batch[name]
    if not _is_matrix(entry):
        return is_ragged(entry) or _is_sequence_list(entry)
    # A matrix holds one vector per row, unless its name or another entry declares otherwise.
    if name in padded_names or f"{name}_lengths" in batch:
        return True
    key = _get_owner_key(name, keys)
    base_name = _get_base_name(name, key)
    if base_name == "labels" and to_tensor(entry).is_floating_point():  # One score per class.
        return False
    ids: Any = batch.get(key)
    return base_name in PER_TOKEN_NAMES and _is_matrix(ids) and ids.shape[:2] == entry.shape[:2]


def _get_attention_mask(
    batch: Batch, columns: Rows, key: str, keys: Sequence[str]
) -> ItemMask | None:
    """Return the attention mask of `key` with one flag per item, if `batch` has one."""
    name = f"{_get_prefix(key)}attention_mask"
    if name not in batch and key == _get_owner_key("attention_mask", keys):
        name = "attention_mask"
    entry, column = batch.get(name), columns[key]
    if not (is_ragged(entry) or _is_matrix(entry) or _is_sequence_list(entry)):
        return None
    mask: Sequences = columns.get(name) or to_sequences(name, entry)
    if mask.values.ndim != 1 or key != _get_owner_key(name, keys):
        return None
    if _are_aligned(mask, column):
        return mask.values.bool().numpy()
    if len(mask.lengths) and any((mask.lengths == size).all() for size in column.values.shape[1:]):
        raise _create_axis_error(key, f"{name!r} has the size of a later axis, {mask.lengths[0]}")
    return None


def _get_length_mask(batch: Batch, name: str, column: Sequences) -> ItemMask | None:
    """Return which items of `column` lie within `NAME_lengths`, if `batch` has that entry."""
    declared, widths = batch.get(f"{name}_lengths"), column.lengths
    if declared is None or not len(widths):
        return None
    lengths = to_tensor(declared).cpu().numpy()
    item_shape = column.values.shape[1:]
    if lengths.ndim == 2:  # The shape of each row, from padding along several axes.
        shapes, lengths = lengths[lengths[:, 0] > 0], lengths[:, 0]
        later_axes = zip(shapes.T[1:], item_shape, strict=False)
        if any((sizes != size).any() for sizes, size in later_axes):
            raise _create_axis_error(name, f"'{name}_lengths' is {shapes.tolist()!r:.200}")
    if lengths.shape != widths.shape or (lengths > widths).any():
        raise ValueError(
            f"'{name}_lengths' is {lengths}, but the rows of {name!r} have {widths} items on their "
            "first axis; give each row's length on that axis without padding, or rename the entry"
        )
    mask = column.create_prefix_mask(lengths)
    if item_shape and _is_padded_on_last_axis(column, lengths, mask):
        raise _create_axis_error(name, f"'{name}_lengths' matches the padding of its last axis")
    return mask


def _is_padded_on_last_axis(column: Sequences, lengths: Index, mask: ItemMask) -> bool:
    """Return whether `lengths` cuts off data on the first axis, but only padding on the last."""
    size = column.values.shape[-1]
    if lengths.max() > size or _is_constant(column.filter_items(~mask).values):
        return False
    is_padding = np.arange(size) >= np.repeat(lengths, column.lengths)[:, None]
    return _is_constant(column.values.movedim(-1, 1)[torch.from_numpy(is_padding)])


def _is_constant(values: torch.Tensor) -> bool:
    values = values.flatten()
    return bool(((values == values[:1]) | values.isnan()).all())


def _create_axis_error(name: str, evidence: str) -> ValueError:
    return ValueError(
        f"the rows of {name!r} must vary in length only on their first axis, but {evidence}; "
        "transpose each row so that the varying axis comes first, as in [time, features]"
    )


def _are_aligned(first: Sequences, second: Sequences) -> bool:
    return np.array_equal(first.lengths, second.lengths)


def _validate_padding(name: str, key: str, removed: Sequences, *, is_key: bool) -> None:
    """Raise unless the items of `name` that the padding of `key` would remove are padding too.

    A translation may be padded to the width of its source, and still be the longer of the two.
    """
    base_name = _get_base_name(name, key)
    if base_name in PER_TOKEN_NAMES and base_name != "labels":
        return
    values = removed.values.double().nan_to_num()
    values = values[values != IGNORE_INDEX]
    # Another key has a length of its own, so even one repeated value may be data.
    has_data = values.numel() > 0 if is_key else not _is_constant(values)
    if has_data:
        raise ValueError(
            f"{name!r} is as wide as {key!r}, but holds more than padding where {key!r} is padded; "
            f"give its rows without padding, or add their lengths as '{name}_lengths'"
        )


def _is_matrix(entry: Any) -> bool:
    is_numeric = isinstance(entry, torch.Tensor) or (
        isinstance(entry, np.ndarray) and entry.dtype.kind in NUMERIC_KINDS
    )
    return is_numeric and entry.ndim > 1


def _is_sequence_list(entry: Any) -> bool:
    """Return whether `entry` is a list of sequences of numbers, and not of text or objects."""
    if not isinstance(entry, list | tuple | np.ndarray) or getattr(entry, "ndim", 1) != 1:
        return False
    if not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in entry):
        return False
    item = next((row[0] for row in entry if len(row)), 0)
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return isinstance(item, (Number, np.bool_, *ARRAY_TYPES))
