"""`map_rows`: decodes all entries of a row, calls the function, and collates its results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from ..._transforms.row_rng import RowKey
from ..._transforms.seeded_function import SeededFunction, ensure_writable
from ..._utils.buffers import ColumnBuffer
from ..._utils.dtypes import to_numeric_array
from ..._utils.pinning import pin_batch
from ..base import ColumnSpec, DecodeOptions, RowIds
from ..errors import CellError
from .collation import ListCollator, PaddedCollator, infer_collator
from .decoded_column import SAMPLE_ROWS, DecodedColumn

_RNG_STREAM = -1  # The entries of a row use the streams from 0 on.


class RowMapper:
    """Builds batches from the dicts that `function` returns for their rows.

    Attributes:
        columns: The function's inputs, by key.
        collators: For each key of the function's results. `infer_collators` fills it.
    """

    def __init__(self, function: Callable[..., Any], columns: Mapping[str, DecodedColumn]) -> None:
        self._function = SeededFunction("map_rows", function, rng_stream=_RNG_STREAM)
        self.columns = columns
        self.collators: dict[Any, ListCollator] = {}

    def infer_collators(
        self, rows: Iterable[Sequence[ColumnBuffer]], create_spec: Callable[[str], ColumnSpec]
    ) -> None:
        """Choose a collator for each key that the function returns for the first valid `rows`.

        Args:
            rows: For each row, a buffer of length 1 for each of `columns`.
            create_spec: Returns the user's options for a key of the results.
        """
        inputs = islice(self._iter_sample_inputs(rows), SAMPLE_ROWS)
        samples = defaultdict(list)
        for result in self._function.run_trial(inputs):
            for key, value in _check_result(result).items():
                samples[key].append(_drop_contents(value))
        for key, values in samples.items():
            collator = infer_collator(create_spec(str(key)), values, nullable=False)
            if isinstance(collator, PaddedCollator) and f"{key}_lengths" in samples:
                raise ValueError(f"pad would add '{key}_lengths', which map_rows also returns")
            self.collators[key] = collator

    def decode(
        self,
        buffers: Sequence[ColumnBuffer],
        row_ids: RowIds,
        batch_size: int,
        options: DecodeOptions,
    ) -> list[dict[Any, Any]]:
        """Return the batches for the rows `row_ids`, given a buffer for each of `columns`."""
        row_count, collators = len(row_ids.ids), self.collators
        rows = self._unpack_rows(buffers, row_count)
        outputs = {key: collator.allocate(row_count) for key, collator in collators.items()}

        def decode_rows(start: int, stop: int) -> None:
            for index in range(start, stop):
                row_key = row_ids.get_key(index)
                inputs = self._compute_inputs(rows[index], row_key)
                try:
                    self._store_result(self._function(inputs, row_key), outputs, index)
                except Exception as error:
                    raise CellError(error, row_key.row_id, None) from error

        options.run_tasks(decode_rows, row_count)
        batches = [
            self._join_entries({
                key: collator.finish(outputs[key][start : start + batch_size])
                for key, collator in collators.items()
            })
            for start in range(0, row_count, batch_size)
        ]  # fmt: skip
        return list(map(pin_batch, batches)) if options.pin_memory else batches

    def create_placeholder(self) -> dict[Any, Any]:
        """Return a batch with one row of arbitrary values."""
        return self._join_entries({k: c.create_placeholder() for k, c in self.collators.items()})

    def _unpack_rows(self, buffers: Sequence[ColumnBuffer], row_count: int) -> list[Sequence[Any]]:
        pairs = zip(self.columns.values(), buffers, strict=True)
        cells = [column.reader.unpack(buffer, row_count) for column, buffer in pairs]
        return list(zip(*cells, strict=True))

    def _compute_inputs(self, cells: Sequence[Any], row_key: RowKey) -> dict[str, Any]:
        return {
            key: ensure_writable(column.compute_value(cell, row_key))
            for (key, column), cell in zip(self.columns.items(), cells, strict=True)
        }

    def _store_result(self, result: Any, outputs: Mapping[Any, Any], index: int) -> None:
        if not outputs:
            raise ValueError("the function failed on all of the first rows, which define its keys")
        if _check_result(result).keys() != outputs.keys():
            raise ValueError(
                f"the result has the keys {list(result)}, but the first rows gave {list(outputs)}; "
                "return the same keys for every row"
            )
        for key, collator in self.collators.items():
            try:
                outputs[key][index] = collator.convert(result[key])
            except ValueError as error:  # noqa: PERF203
                raise ValueError(f"the key {key!r}: {error}") from None

    def _join_entries(self, values: Mapping[Any, Any]) -> dict[Any, Any]:
        batch = dict(values)
        for key, collator in self.collators.items():
            if isinstance(collator, PaddedCollator):
                batch[key], batch[f"{key}_lengths"] = values[key]
        return batch

    def _iter_sample_inputs(self, rows: Iterable[Sequence[ColumnBuffer]]) -> Iterator[Any]:
        for row_id, buffers in enumerate(rows):
            with suppress(CellError):  # The pass raises the error, or skips the row.
                yield self._compute_inputs(self._unpack_rows(buffers, 1)[0], RowKey(0, 0, row_id))


def _check_result(result: Any) -> Mapping[Any, Any]:
    if not isinstance(result, Mapping) or not result:
        raise TypeError(f"map_rows must return a dict with at least one key, not {result!r:.80}")
    return result


def _drop_contents(value: Any) -> Any:
    """Keep only the dtype and shape of a numeric value, so that a sample of images stays small."""
    array = to_numeric_array(value)
    return None if array is None else np.broadcast_to(np.zeros((), array.dtype), array.shape)
