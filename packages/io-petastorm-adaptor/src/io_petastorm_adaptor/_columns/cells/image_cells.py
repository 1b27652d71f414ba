"""The cells of an image column as Python objects, and their conversion from and to Arrow.

A cell is a memoryview of a file, a path, decoded `Pixels`, a tuple of such cells, or None. Views
let the shuffle and the decoder work without copying any file.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._codecs.images import Pixels
from ..._utils.arrow_types import get_storage, get_storage_type, is_list
from ..arrays import get_list_lengths, get_null_mask, view_bytes
from .readers import is_binary

# A Hugging Face image struct. With `dtype`, `bytes` holds pixels, and `shape` is the full height
# and width followed by the array's shape.
_CACHED_TYPE = pa.struct(
    {
        "bytes": pa.large_binary(),
        "path": pa.string(),
        "dtype": pa.string(),
        "shape": pa.list_(pa.int32()),
    }
)


def is_string(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string())


def has_path_field(data_type: pa.DataType) -> bool:
    fields = data_type if pa.types.is_struct(data_type) else ()
    return any(field.name == "path" and is_string(field.type) for field in fields)


def is_image_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is bytes, a path, an image struct, or a list of one of those."""
    data_type = get_storage_type(data_type)
    if is_list(data_type):
        return is_image_type(data_type.value_type)
    if not pa.types.is_struct(data_type):
        return is_binary(data_type) or is_string(data_type)
    types = {field.name: field.type for field in data_type}
    if "bytes" not in types:
        return False
    # Arrow infers the null type for a field without any value.
    is_path_only = pa.types.is_null(types["bytes"]) and has_path_field(data_type)
    return is_binary(types["bytes"]) or is_path_only


def to_cells(array: pa.Array, *, is_cached: bool = False) -> NDArray[np.object_]:
    """Convert an array of an image type, or with `is_cached` one from `to_cached_array`."""
    array = get_storage(array)
    cells: Any
    if is_list(array.type):
        items = iter(to_cells(array.flatten(), is_cached=is_cached))
        cells = (tuple(islice(items, length)) for length in get_list_lengths(array).tolist())
    elif pa.types.is_struct(array.type):
        return _to_struct_cells(array, is_cached=is_cached)
    elif is_string(array.type):
        cells = array.to_pylist()
    else:
        array = array.cast(pa.large_binary())
        data, offsets = view_bytes(array)
        view = data.data
        cells = (view[start:stop] for start, stop in pairwise(offsets.tolist()))
    result = np.fromiter(cells, object, len(array))
    if array.null_count:
        result[get_null_mask(array)] = None
    return result


def to_cached_array(cells: Sequence[Any], list_depth: int) -> pa.Array:
    """Serialize `cells`, which are nested in `list_depth` levels of tuples."""
    data_type = _CACHED_TYPE
    for _ in range(list_depth):
        data_type = pa.large_list(data_type)
    return pa.array(map(_to_cached_value, cells), data_type)


def iter_images(cell: Any) -> Iterator[Any]:
    """Yield the non-null files, paths and pixels in `cell`."""
    if type(cell) is tuple:
        for item in cell:
            yield from iter_images(item)
    elif cell is not None:
        yield cell


def count_cell_bytes(cells: NDArray[np.object_]) -> int:
    images = iter_images(tuple(cells))
    return sum(image.array.nbytes if isinstance(image, Pixels) else len(image) for image in images)


def _to_struct_cells(array: pa.Array, *, is_cached: bool) -> NDArray[np.object_]:
    fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    files = fields["bytes"]
    cells = to_cells(files)
    if files.null_count and has_path_field(array.type):
        for index, path in enumerate(fields["path"].to_pylist()):
            if cells[index] is None and path:
                cells[index] = path
    if is_cached:
        dtypes, shapes = fields["dtype"].to_pylist(), fields["shape"].to_pylist()
        for index, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True)):
            if dtype is not None:
                pixels = np.frombuffer(cells[index].toreadonly(), dtype).reshape(shape[2:])
                cells[index] = Pixels(pixels, *shape[:2])
    return cells


def _to_cached_value(cell: Any) -> Any:
    if isinstance(cell, Pixels):
        array, shape = cell.array, [cell.height, cell.width, *cell.array.shape]
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data  # Saves a copy.
        return {"bytes": data, "dtype": array.dtype.str, "shape": shape}
    if isinstance(cell, tuple):
        return list(map(_to_cached_value, cell))
    if isinstance(cell, str):
        return {"path": cell}
    return None if cell is None else {"bytes": bytes(cell)}
