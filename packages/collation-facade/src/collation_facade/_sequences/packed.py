"""Pack documents into rows of one length."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch

from .._utils.columns import IGNORE_INDEX, Index
from .._utils.validation import validate_choice, validate_integer
from .batch_parsing import Batch, parse_sequences
from .bin_packing import chunk_documents, chunk_stream, pack_rows
from .isolation import validate_document_isolation
from .loss_masks import reject_loss_masks
from .rows import Rows, Sequences
from .windowed import Window, WindowedLoader

# These determine the batches, so changing them changes the order of a resumed pass.
_MAX_WINDOW_ROWS = 512
_MAX_WINDOW_TOKENS = 1 << 20
_MIN_WINDOW_ROWS = 64  # Takes precedence over `_MAX_WINDOW_TOKENS`.


class PackedLoader(WindowedLoader):
    """Packs another loader's documents into rows of one length, with almost no padding.

    A batch holds `input_ids`, `labels` and `position_ids`, each int64 `[batch_size, length]`. Only
    a pass's last batch may have fewer rows. Positions restart at each document or chunk of one,
    and at the padding. Labels are the inner batch's `labels`, or else the ids. They are not
    shifted, and are -100 on padding and wherever the position is 0.

    The loader has no `len`. It has `state_dict`, `load_state_dict` and `load_sharded_state` if
    the inner loader has them.

    Args:
        loader: Yields mappings with one document per row: as a ragged `(values, offsets)` pair, a
            list of sequences, or a matrix. Padding that `attention_mask` or `KEY_lengths` declares
            is removed. A per-token loss mask that `labels` do not apply raises `ValueError`.
        length: The number of tokens in a row.
        batch_size: The number of rows in a batch.
        key: The entry with the token ids.
        split: If false, a document that fits a row stays whole. If true, documents continue across
            rows, so that only the last row has padding. With `labels`, that requires
            `overflow="chunk"`.
        eos: A token to append to each document. Its label is -100 if the preceding label is.
        pad: The token that fills the end of a row.
        overflow: What happens to a document that is longer than `length`, including `eos`:
            `"chunk"` cuts it into chunks of `length`, `"truncate"` keeps its first `length` tokens,
            `"drop"` omits it, and `"error"` raises `ValueError`. `None` means `"error"` if the
            inner batches have `labels`, and else `"chunk"`. Dropped and truncated documents are
            counted in the state, and logged.
        pin_memory: Whether batches are delivered in pinned memory, if there is an accelerator.
            `None` follows the inner loader's `pin_memory`, or else `request_pinned_memory`.

    Examples:
        >>> documents = [{"input_ids": [[1, 2, 3], [4, 5, 6], [7]]}]
        >>> batch = next(iter(PackedLoader(documents, length=4, batch_size=2)))
        >>> batch["input_ids"].tolist(), batch["position_ids"].tolist()
        ([[1, 2, 3, 7], [4, 5, 6, 0]], [[0, 1, 2, 0], [0, 1, 2, 0]])
    """

    _state_kind = "PackedLoader"

    def __init__(
        self,
        loader: Iterable[Any],
        length: int,
        batch_size: int,
        *,
        key: str = "input_ids",
        split: bool = False,
        eos: int | None = None,
        pad: int = 0,
        overflow: Literal["chunk", "truncate", "drop", "error"] | None = None,
        pin_memory: bool | None = None,
    ) -> None:
        self._length = length = validate_integer("length", length, minimum=1)
        self._batch_size = validate_integer("batch_size", batch_size, minimum=1)
        self._key, self._split, self._overflow = key, bool(split), overflow
        validate_choice("overflow", overflow, ("chunk", "truncate", "drop", "error", None))
        self._eos = None if eos is None else validate_integer("eos", eos, minimum=0)
        pad = validate_integer("pad", pad, minimum=IGNORE_INDEX)
        self._padding = np.full(length, pad, np.int64)
        self._positions = np.arange(length, dtype=np.int64)
        window_size = min(_MAX_WINDOW_ROWS * length, _MAX_WINDOW_TOKENS)
        window_size = max(window_size, _MIN_WINDOW_ROWS * length)
        # Tokens that are left for the next window, so that the last rows have chunks to fill gaps.
        self._lookahead = 0 if split else window_size // 4
        super().__init__(
            loader,
            [key],
            window_size=max(window_size, self._lookahead + self._batch_size * length),
            settings={"length": length, "split": self._split, "eos": self._eos},
            batch_limit=self._batch_size,
            pin_memory=pin_memory,
        )

    @property
    def batch_size(self) -> int:
        """The number of rows in a full batch."""
        return self._batch_size

    def check_model(self, model: Callable[..., Any]) -> None:
        """Raise `ValueError` if `model` lets one packed document attend to another.

        Args:
            model: Called twice, on six tokens, as `model(input_ids=..., position_ids=...)`. It
                returns logits, or an object that has them as `logits`.
        """
        validate_document_isolation(model)

    def _parse_batch(self, batch: Batch, overflow_counts: Counter[str], pass_version: int) -> Rows:
        rows = parse_sequences(batch, {self._key, "labels"}, self._keys)
        rows = {name: _to_token_ids(name, column) for name, column in rows.items()}
        lengths, has_labels = rows[self._key].lengths, "labels" in rows
        if has_labels and not np.array_equal(rows["labels"].lengths, lengths):
            raise ValueError(
                f"the rows of 'labels' have the lengths {rows['labels'].lengths}, but those of "
                f"{self._key!r} have {lengths}; give one label per token, with {IGNORE_INDEX} for "
                "tokens that are not trained on"
            )
        reject_loss_masks(batch, self._key, rows)
        # In format 1, every document was chunked and every `eos` was its own label.
        is_format_1 = pass_version == 1
        if self._eos is not None:
            rows = {
                name: _append_eos(column, self._eos, can_mask=name == "labels" and not is_format_1)
                for name, column in rows.items()
            }
        overflow = self._overflow or ("error" if has_labels and not is_format_1 else "chunk")
        if overflow != "chunk":
            if self._split and has_labels:
                raise ValueError(
                    "split=True cuts documents at row ends, which would separate their `labels` "
                    'from their prompts; pass split=False, or overflow="chunk" to allow it'
                )
            rows = self._apply_overflow(rows, overflow, overflow_counts)
        return {name: Sequences(x.values, x.lengths[x.lengths > 0]) for name, x in rows.items()}

    def _apply_overflow(self, rows: Rows, overflow: str, counts: Counter[str]) -> Rows:
        """Drop, truncate or reject the documents that are longer than a row."""
        lengths = rows[self._key].lengths
        is_too_long = lengths > self._length
        if not is_too_long.any():
            return rows
        if overflow == "error":
            raise ValueError(
                f"a document of {self._key!r} has {lengths.max()} tokens, but length is "
                f'{self._length}; raise length, or pass overflow="drop", "truncate" or "chunk". '
                "Chunks are trained on without the text before them. A saved state stays valid "
                "with another overflow"
            )
        kept_lengths = np.where(is_too_long, self._length if overflow == "truncate" else 0, lengths)
        name = "truncated_documents" if overflow == "truncate" else "dropped_documents"
        counts[name] += int(is_too_long.sum())
        counts["removed_tokens"] += int((lengths - kept_lengths).sum())
        mask = rows[self._key].create_prefix_mask(kept_lengths)
        return {name: column.filter_items(mask) for name, column in rows.items()}

    def _measure_rows(self, rows: Rows) -> int:
        return len(rows[self._key].values)

    def _plan_window(self, rows: Rows, epoch: int, *, is_last: bool) -> Window:
        chunk = chunk_stream if self._split else chunk_documents
        lengths = chunk(rows[self._key].lengths, self._length)
        chunks = {name: Sequences(column.values, lengths) for name, column in rows.items()}
        packed_rows = pack_rows(lengths, self._length)
        chunk_lengths: list[int] = lengths.tolist()
        order: list[int] = []
        bounds, token_count = [0], self._measure_rows(rows)
        min_token_count = 1 if is_last else self._lookahead + self._batch_size * self._length
        while token_count >= min_token_count:
            batch = list(chain.from_iterable(islice(packed_rows, self._batch_size)))
            token_count -= sum(chunk_lengths[index] for index in batch)
            order += batch
            bounds.append(len(order))
        return Window(chunks, np.array(order, np.int64), bounds)

    def _assemble_batch(self, rows: Rows, index: Index) -> dict[str, Any]:
        segments = _insert_padding(rows[self._key].get_slices(index), self._length)

        def concatenate_segments(name: str) -> Index:
            values = rows[name].values.numpy()
            parts = [values[span] if span else self._padding[:length] for span, length in segments]
            return np.concatenate(parts, dtype=np.int64)

        ids = concatenate_segments(self._key)
        labels = concatenate_segments("labels") if "labels" in rows else ids.copy()
        start = 0
        for span, length in segments:
            labels[start if span else slice(start, start + length)] = IGNORE_INDEX
            start += length
        positions = np.concatenate([self._positions[:length] for _, length in segments])
        batch = {"input_ids": ids, "labels": labels, "position_ids": positions}
        return {name: torch.from_numpy(x.reshape(-1, self._length)) for name, x in batch.items()}


def _to_token_ids(name: str, column: Sequences) -> Sequences:
    """Return `column` as int32 or int64, or raise if it does not hold integers."""
    values = column.values
    if len(values) and (values.is_floating_point() or values.ndim > 1):
        raise TypeError(
            f"{name!r} holds {values.dtype} items of shape {tuple(values.shape[1:])}; give "
            "integer token ids, or use BucketedLoader"
        )
    if values.dtype in (torch.int32, torch.int64):
        return column
    return Sequences(values.to(torch.int32 if values.itemsize < 4 else torch.int64), column.lengths)


def _append_eos(column: Sequences, eos: int, *, can_mask: bool) -> Sequences:
    """Append `eos` to each row, or `IGNORE_INDEX` if `can_mask` and the row ends with that."""
    values, ends = column.values.numpy(), column.offsets[1:]
    suffixes = np.full(len(ends), eos)
    if can_mask and len(values):
        suffixes[values[ends - 1] == IGNORE_INDEX] = IGNORE_INDEX
    return Sequences(torch.from_numpy(np.insert(values, ends, suffixes)), column.lengths + 1)


def _insert_padding(spans: list[slice], row_length: int) -> list[tuple[slice | None, int]]:
    """Return a batch's segments as `(span, length)`, where the span is None for padding."""
    segments: list[tuple[slice | None, int]] = []
    free_length = 0
    for span in spans:
        length = span.stop - span.start
        if length > free_length:
            if free_length:
                segments.append((None, free_length))
            free_length = row_length
        segments.append((span, length))
        free_length -= length
    return [*segments, (None, free_length)] if free_length else segments
