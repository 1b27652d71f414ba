"""Decoders for Petastorm's array codecs: `.npy` files, plain or zipped."""

import functools
import io
import itertools
import math
import re
import zipfile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._utils.limits import check_declared_size

_MAX_HEADER_BYTES = 10_000  # The limit of NumPy's reader.
_EMPTY_ITEM_BYTES = 64


class _Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    data_offset: int
    data_bytes: int
    declared_bytes: int


def decode_npy(cell: bytes, max_bytes: int) -> NDArray[Any]:
    """Return the array in the `.npy` file `cell`, as a read-only view of it."""
    header = _read_header(cell, max_bytes)
    order: Any = "F" if header.fortran_order else "C"
    return np.ndarray(header.shape, header.dtype, cell, header.data_offset, order=order)


def decode_npz(cell: bytes, max_bytes: int) -> NDArray[Any]:
    """Return the array in `cell`, a zip archive with one `.npy` member."""
    try:
        with zipfile.ZipFile(io.BytesIO(cell)) as archive:
            (member,) = archive.infolist()
            check_declared_size("the zip header", member.file_size, max_bytes)
            # zipfile bounds the output of these two methods only.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("its member is neither stored nor deflated")
            with archive.open(member) as file:
                content = file.read(member.file_size)
    except Exception as error:  # zipfile and zlib raise many types for corrupt input.
        raise ValueError(f"cannot read the cell as a zip file of one array: {error}") from error
    return decode_npy(content, max_bytes)


def view_equal_npy(cells: pa.Array, max_bytes: int) -> NDArray[Any] | None:
    """Return `cells` as one read-only strided view `[rows, ...]`, or None if headers differ."""
    row_count = len(cells)
    is_large = pa.types.is_large_binary(cells.type)
    if not row_count or cells.null_count or not (is_large or pa.types.is_binary(cells.type)):
        return None
    _, offsets_buffer, data = cells.buffers()
    offset_type = np.dtype(np.int64 if is_large else np.int32)
    offsets = np.frombuffer(
        offsets_buffer, offset_type, row_count + 1, cells.offset * offset_type.itemsize
    )
    header = _read_header(cells[0].as_py(), max_bytes)
    cell_bytes = header.data_offset + header.data_bytes
    if not header.data_bytes or (np.diff(offsets) != cell_bytes).any():
        return None
    table = np.frombuffer(data, np.uint8, row_count * cell_bytes, offsets[0]).reshape(
        row_count, cell_bytes
    )
    word_dtype = np.uint8 if header.data_offset % 8 else np.uint64
    headers = table[:, : header.data_offset].view(word_dtype)
    if (headers != headers[0]).any():
        return None
    values = table[:, header.data_offset :].view(header.dtype)
    if header.fortran_order:
        return np.moveaxis(values.reshape(row_count, *header.shape[::-1]).T, -1, 0)
    return values.reshape(row_count, *header.shape)


def _read_header(cell: bytes, max_bytes: int) -> _Header:
    if not cell.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError(f"the cell is not a .npy file: it starts with {cell[:8]!r}")
    text_start = 10 if cell[6:7] == b"\x01" else 12
    text_bytes = int.from_bytes(cell[8:text_start], "little")
    if text_bytes > _MAX_HEADER_BYTES:
        raise ValueError(f"the array's header has {text_bytes:,} bytes, over {_MAX_HEADER_BYTES:,}")
    header = _parse_header(cell[: text_start + text_bytes])
    check_declared_size("the array's header", header.declared_bytes, max_bytes)
    if len(cell) != header.data_offset + header.data_bytes:
        raise ValueError(
            f"the array's header declares {header.data_bytes:,} bytes of data, "
            f"but the cell holds {len(cell) - header.data_offset:,}"
        )
    return header


@functools.lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> _Header:
    npy = np.lib.format
    # Python 2 wrote long integers as `3L`, which NumPy reads only with a warning.
    stream = io.BytesIO(re.sub(rb"(?<=\d)L(?=[,)])", b" ", header))
    try:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # Python's parser raises many types for corrupt input.
        raise ValueError(f"the array's header is corrupt: {error}") from error
    if dtype.hasobject:
        raise ValueError("the array holds pickled objects, which are never loaded")
    if dtype.shape or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise ValueError(f"the array's header is corrupt: shape {shape} of {dtype}")
    data_bytes = math.prod(shape) * dtype.itemsize
    # An empty array, such as one of shape (10**9, 0), still needs memory when converted to lists.
    declared_bytes = data_bytes or math.prod(itertools.takewhile(bool, shape)) * _EMPTY_ITEM_BYTES
    return _Header(dtype, shape, fortran_order, len(header), data_bytes, declared_bytes)
