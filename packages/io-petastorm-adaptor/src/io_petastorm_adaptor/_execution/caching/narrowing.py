"""Casts integer tensors to the smallest dtype that holds their values, before they are cached.

Ids and labels are int64 in a batch, but most need one or two bytes. Fewer bytes are written and
verified, and the shuffle's random reads fit the CPU cache. `ColumnAssembler` restores the dtype.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._columns.base import TensorColumn
from ..._columns.batch_schema import BatchSchema
from ..._utils.buffers import allocate_array
from ..chunks import Chunk

_MIN_BYTES = 16 << 10  # For a smaller array, the calls cost more than the bytes.
_RANGES = [np.iinfo(name) for name in ("uint8", "int8", "uint16", "int16", "int32")]


def narrow_integers(chunk: Chunk, schema: BatchSchema) -> Chunk:
    """Return `chunk` with the same values in smaller dtypes."""
    buffers = [
        _narrow_array(buffer) if isinstance(entry.column, TensorColumn) else buffer
        for entry, buffer in zip(schema.entries, chunk.buffers, strict=True)
    ]
    return Chunk(buffers, chunk.row_count)


def _narrow_array(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind != "i" or values.nbytes < _MIN_BYTES:
        return values
    low, high = int(values.min()), int(values.max())
    for info in _RANGES:
        if info.dtype.itemsize < values.itemsize and info.min <= low and high <= info.max:
            narrowed = allocate_array(values.shape, info.dtype)
            np.copyto(narrowed, values, "unsafe")
            return narrowed
    return values
