"""Batch rows of similar length together."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import torch

from .._collation.padding import pad_rows
from .._utils.columns import IGNORE_INDEX, Index, take_rows
from .._utils.validation import validate_integer, validate_keys
from .batch_parsing import Batch, parse_rows
from .rows import Rows, Sequences, count_bytes
from .windowed import Window, WindowedLoader

# These determine the batches, so changing them changes the order of a resumed pass.
_MAX_WINDOW_BATCHES = 128
_MAX_WINDOW_BYTES = 128 << 20
_MIN_WINDOW_BATCHES = 8  # Takes precedence over `_MAX_WINDOW_BYTES`.
_TARGET_PADDING_FRACTION = 0.04


class BucketedLoader(WindowedLoader):
    """Regroups another loader's rows into batches of similar length, which need little padding.

    Each entry that holds sequences becomes a tensor `[rows, longest, ...]`, padded at the end, with
    `NAME_lengths` beside it. The other entries follow their rows. Batches come in random order.

    The loader has no `len`. It has `state_dict`, `load_state_dict` and `load_sharded_state` where
    the inner loader has them.

    Args:
        loader: Yields mappings with one sequence per row under `key`: as a ragged
            `(values, offsets)` pair, a list of sequences, or a matrix. Padding that
            `attention_mask` or `NAME_lengths` declares is removed. Items may be vectors, such as
            audio frames, but rows may vary in length only on their first axis.
        max_tokens: The maximum of a batch's row count times its padded length, for each key.
        key: The entry whose lengths are bounded, or a list of such entries.
        pad: Maps an entry to its padding value. The default is 0, and -100 for integer entries
            named `labels` or `*_labels`.
        pin_memory: Whether batches are delivered in pinned memory, where there is an accelerator.
            `None` follows the inner loader's `pin_memory`, or else `request_pinned_memory`.

    Examples:
        >>> rows = [{"input_ids": [[1, 2], [3, 4, 5, 6], [7]], "name": ["a", "b", "c"]}]
        >>> batches = BucketedLoader(rows, max_tokens=4)
        >>> sorted((batch["name"], batch["input_ids"].tolist()) for batch in batches)
        [(['a', 'c'], [[1, 2], [7, 0]]), (['b'], [[3, 4, 5, 6]])]
    """

    _state_kind = "BucketedLoader"

    def __init__(
        self,
        loader: Iterable[Any],
        max_tokens: int,
        *,
        key: str | Sequence[str] = "input_ids",
        pad: Mapping[str, float] | None = None,
        pin_memory: bool | None = None,
    ) -> None:
        self._max_tokens = validate_integer("max_tokens", max_tokens, minimum=1)
        keys = validate_keys(key)
        if not isinstance(pad, Mapping | None) or not all(
            isinstance(padding_value, Real) for padding_value in (pad or {}).values()
        ):
            raise TypeError(f"pad is {pad!r}; map each entry to a number, as in {{{keys[0]!r}: 0}}")
        self._pad = dict(pad or {})
        window_size = _MAX_WINDOW_BATCHES * self._max_tokens
        super().__init__(
            loader,
            keys,
            window_size=window_size,
            settings={},
            batch_limit=self._max_tokens,
            pin_memory=pin_memory,
        )

    @property
    def max_tokens(self) -> int:
        """The maximum size of a batch for each key, including the padding."""
        return self._max_tokens

    def _parse_batch(self, batch: Batch, overflow_counts: Counter[str], pass_version: int) -> Rows:
        rows = parse_rows(batch, self._keys, self._pad)
        names = list(_iterate_sequence_names(rows))
        if unknown := [name for name in self._pad if name not in names]:
            raise ValueError(
                f"pad names {unknown}, but the entries with sequences are {names}; fix or remove "
                "the name"
            )
        return rows

    def _compute_lengths(self, rows: Rows) -> Index:
        """Return each row's largest length over all keys."""
        return reduce(np.maximum, (rows[key].lengths for key in self._keys))  # type: ignore[no-any-return]

    def _measure_rows(self, rows: Rows) -> int:
        token_count = int(np.maximum(self._compute_lengths(rows), 1).sum())
        size_by_bytes = count_bytes(rows) * self._window_size // _MAX_WINDOW_BYTES
        max_size = token_count * _MAX_WINDOW_BATCHES // _MIN_WINDOW_BATCHES
        return max(token_count, min(size_by_bytes, max_size))

    def _plan_window(self, rows: Rows, epoch: int, *, is_last: bool) -> Window:
        for key in self._keys:
            if (max_length := rows[key].lengths.max()) > self._max_tokens:
                raise ValueError(
                    f"a row of {key!r} has length {max_length}, but max_tokens is "
                    f"{self._max_tokens}; raise max_tokens to {max_length} or more, or truncate or "
                    "filter out such rows. A saved state stays valid with another max_tokens"
                )
        lengths = self._compute_lengths(rows)
        by_length = np.argsort(-lengths, kind="stable")
        groups = _group_rows(np.maximum(lengths[by_length], 1), self._max_tokens, is_last=is_last)
        # The lengths depend on the inner loader's seed, so no further seed is needed.
        seeds = np.random.SeedSequence([epoch, zlib.crc32(lengths.astype("<i8").tobytes())])
        shuffled = np.random.RandomState(np.random.PCG64(seeds)).permutation(len(groups))
        batches = [np.sort(by_length[groups[index]]) for index in shuffled]
        bounds = np.cumsum([0, *map(len, batches)]).tolist()
        return Window(rows, np.concatenate(batches), bounds)

    def _assemble_batch(self, rows: Rows, index: Index) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for name, column in rows.items():
            if isinstance(column, Sequences):
                padding_value = self._pad.get(name, 0)
                sequences = [column.values[span] for span in column.get_slices(index)]
                is_labels = name == "labels" or str(name).endswith("_labels")
                if is_labels and name not in self._pad and _is_integer(column.values):
                    padding_value = IGNORE_INDEX
                    if not column.values.dtype.is_signed:
                        sequences = [sequence.long() for sequence in sequences]
                batch[name], batch[f"{name}_lengths"] = pad_rows(sequences, padding_value)
            elif isinstance(column, dict):
                batch[name] = self._assemble_batch(column, index)
            else:
                batch[name] = take_rows(column, index)
        return batch


def _is_integer(values: torch.Tensor) -> bool:
    """Return whether `values` can be class indices. Losses ignore -100 in no other target."""
    return not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool)


def _iterate_sequence_names(rows: Rows) -> Iterator[str]:
    for name, column in rows.items():
        if isinstance(column, dict):
            yield from _iterate_sequence_names(column)
        elif isinstance(column, Sequences):
            yield name


def _group_rows(lengths: Index, max_tokens: int, *, is_last: bool) -> list[slice]:
    """Split `lengths`, which are in descending order, into batches within `max_tokens`."""
    cuts = [0]
    while cuts[-1] < len(lengths):
        cuts.append(min(cuts[-1] + max_tokens // int(lengths[cuts[-1]]), len(lengths)))
    groups = [slice(start, stop) for start, stop in pairwise(cuts)]
    if not is_last:
        # Defer the least full third to the next window, which has more rows of those lengths.
        groups.sort(key=lambda group: _compute_unused_fraction(lengths[group], max_tokens))
        del groups[len(groups) - len(groups) // 3 :]

    # Split the batches with the most padding, each at the row that removes the most.
    for _ in range(len(groups) // 3):
        sizes = [lengths[group.start] * (group.stop - group.start) for group in groups]
        padding = sizes - np.array([lengths[group].sum() for group in groups])
        if padding.sum() <= _TARGET_PADDING_FRACTION * sum(sizes):
            break
        worst = groups.pop(padding.argmax())
        group_lengths = lengths[worst]
        cut = worst.start + int(
            ((group_lengths[0] - group_lengths) * np.arange(len(group_lengths), 0, -1)).argmax()
        )
        groups += [slice(worst.start, cut), slice(cut, worst.stop)]
    return groups


def _compute_unused_fraction(lengths: Index, max_tokens: int) -> float:
    """Return the fraction of a full batch of this width that is padding or missing rows."""
    return float(1 - lengths.sum() / (max_tokens // lengths[0] * lengths[0]))
