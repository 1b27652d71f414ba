"""Reads ranges of the rows of a `datasets.Dataset` as Arrow tables."""

from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._utils.buffers import to_arrow_array

_MIN_ROWS_PER_TAKE = 3  # For fewer rows of a batch, a slice for each row is faster.


class OversizedRangeError(Exception):
    """The requested rows are larger than the caller's limit."""


class DatasetRows:
    """The columns that the format of `dataset` selects, in the dataset's order.

    `shuffle`, `filter`, `select` and `train_test_split` leave a dataset with a mapping of indices.
    Its own indexing then creates an Arrow batch for each row, which dominates a pass.
    """

    def __init__(self, dataset: Any) -> None:
        settings = dataset.format
        if settings["type"] == "custom":
            raise ValueError(
                "source is a Dataset with a transform, which the loader would not run; pass "
                "dataset.with_format(None), and give the function to map_rows or map_batches"
            )
        if not settings["output_all_columns"]:
            dataset = dataset.select_columns(settings["columns"])
        self.dataset = dataset.with_format("arrow")

    def __getstate__(self) -> dict[str, Any]:
        return {"dataset": self.dataset}  # It pickles a memory map as a path, but Arrow does not.

    def read(self, start: int, stop: int, max_bytes: int | None = None) -> pa.Table:
        """Return the rows `[start, stop)`, or raise `OversizedRangeError` beyond `max_bytes`."""
        table = None
        if (mapping := self.dataset._indices) is not None:  # datasets has no public API for it.
            indices = mapping.table.column(0)[start:stop].to_numpy().astype(np.int64)
            with suppress(pa.ArrowNotImplementedError):  # Arrow cannot take views of text.
                table = self._take_rows(indices, max_bytes)
        if table is None:
            table = self.dataset[start:stop]  # A view of the dataset's memory map.
        if max_bytes and table.nbytes > max_bytes:
            raise OversizedRangeError
        return table

    def _take_rows(self, indices: NDArray[np.int64], max_bytes: int | None) -> pa.Table | None:
        """Take rows from each stored batch, or return None if a batch has too few of them.

        `Table.take` would first concatenate all batches.
        """
        batches, offsets = self._stored_batches
        order = indices.argsort()
        batch_indices = offsets.searchsorted(indices[order], "right") - 1
        bounds = np.flatnonzero(np.diff(batch_indices, prepend=-1, append=-1)).tolist()
        if len(indices) <= _MIN_ROWS_PER_TAKE * len(bounds):
            return None
        indices_in_batch = to_arrow_array(indices[order] - offsets[batch_indices])
        parts, byte_count = [], 0
        for first, stop in pairwise(bounds):
            parts.append(batches[batch_indices[first]].take(indices_in_batch[first:stop]))
            byte_count += parts[-1].get_total_buffer_size()
            if max_bytes and byte_count > 2 * max_bytes:  # `read` checks the exact size.
                raise OversizedRangeError
        return pa.Table.from_batches(parts).take(to_arrow_array(order.argsort()))

    @cached_property
    def _stored_batches(self) -> tuple[list[pa.RecordBatch], NDArray[np.int64]]:
        """The stored batches, and the index of each one's first row."""
        batches = self.dataset.data.to_batches()
        return batches, np.cumsum([0, *map(len, batches)])
