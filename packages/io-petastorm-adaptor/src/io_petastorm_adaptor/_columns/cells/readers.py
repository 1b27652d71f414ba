"""Readers, which give a column's values one row at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from ..._transforms.row_rng import RowKey
from ..._utils.arrow_types import get_storage
from ..._utils.buffers import ColumnBuffer, gather_rows
from ..base import Column, ColumnSpec, Ragged, RowIds
from ..composite import zip_dicts
from .collation import CellShape


class CellReader(ABC):
    """Stores a column's cells in a buffer, and decodes them individually.

    Attributes:
        nullable: Whether footers indicate that `unpack` may return `None` for a row.
        fills_nulls: Whether `prepare` replaces nulls by the fill value.
        rejects_nulls: Whether a null counts as a cell that cannot be decoded.
        declared_shape: The shape of every decoded value, if it is known without a sample.
        list_depth: The levels of lists around the decoded arrays.
    """

    nullable: bool
    fills_nulls = False
    rejects_nulls = False
    declared_shape: CellShape | None = None
    list_depth = 0

    def inspect_sample(self, sample: pa.Array) -> None:  # noqa: B027
        """Record what the column's first rows show and its footers do not."""

    @abstractmethod
    def prepare(self, array: pa.Array) -> ColumnBuffer:
        """Convert `array` to a buffer for the shuffle window."""

    @abstractmethod
    def unpack(self, buffer: ColumnBuffer, row_count: int) -> Sequence[Any]:
        """Return the encoded cell of each row in `buffer`, with `None` for null."""

    def decode(self, cell: Any, key: RowKey) -> Any:
        """Return the value of `cell` in the row `key`. It is None only with `rejects_nulls`.

        Raises:
            ValueError: If the cell is corrupt.
            ColumnError: If it is intact, but does not suit the column.
        """
        return cell

    def check_decodable(self, cell: Any, key: RowKey) -> None:
        """Raise the error that `decode` would raise because of the contents of `cell`."""
        self.decode(cell, key)

    def decode_into(
        self, cells: Sequence[Any], row_ids: RowIds, batch: NDArray[Any]
    ) -> Iterable[int]:
        """Decode the cells that have a fast path into `batch`, and return the others' indices.

        Raises:
            CellError: If one of those cells is corrupt.
        """
        return range(len(cells))


class FileReader(CellReader):
    """Reads binary cells with `decoder(cell, max_bytes)`."""

    def __init__(self, spec: ColumnSpec, decoder: Callable[[bytes, int], Any]) -> None:
        self._decoder, self._max_bytes = decoder, spec.max_cell_bytes
        self.nullable = spec.may_have_nulls

    def inspect_sample(self, sample: pa.Array) -> None:
        self.nullable |= sample.null_count > 0  # Spark's footers count no nulls for large cells.

    def prepare(self, array: pa.Array) -> ColumnBuffer:
        return get_storage(array).cast(pa.large_binary())  # `binary` holds at most 2 GB.

    def unpack(self, buffer: ColumnBuffer, row_count: int) -> Sequence[Any]:
        cells: list[bytes | None] = buffer.to_numpy(zero_copy_only=False).tolist()
        return cells

    def decode(self, cell: Any, key: RowKey) -> Any:
        return self.decode_file(cell)

    def decode_file(self, cell: bytes) -> Any:
        return self._decoder(cell, self._max_bytes)


class ValueReader(CellReader):
    """Reads the rows of an ordinary `column`, with NumPy values instead of tensors."""

    def __init__(self, column: Column, *, nullable: bool, fills_nulls: bool) -> None:
        self._column, self.nullable, self.fills_nulls = column, nullable, fills_nulls

    def prepare(self, array: pa.Array) -> ColumnBuffer:
        return self._column.prepare(array)

    def unpack(self, buffer: ColumnBuffer, row_count: int) -> Sequence[Any]:
        # Copy the rows, because the user's function may modify them.
        (batch,) = self._column.split(gather_rows([buffer]), row_count)
        return _to_rows(batch)


def _to_rows(value: Any) -> list[Any]:
    """Split a batch's value into rows, with NumPy arrays in place of tensors."""
    if isinstance(value, dict):
        return list(zip_dicts(list(value), list(map(_to_rows, value.values()))))
    if isinstance(value, Ragged):
        return np.split(value.values.numpy(), value.offsets[1:-1].tolist())
    if isinstance(value, torch.Tensor):
        return list((value.float() if value.dtype == torch.bfloat16 else value).numpy())
    return list(value)


def is_binary(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(data_type)
