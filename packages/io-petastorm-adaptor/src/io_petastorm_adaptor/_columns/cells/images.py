"""The reader for image columns, which works in two stages.

1. A file is decoded to `Pixels`. They depend on neither seed nor epoch, so they can be cached.
2. The pixels are cropped, resized and flipped for the row and epoch.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._codecs.image_batches import decode_into
from ..._codecs.images import ImageDecoder, JpegPlan, Pixels, require_decoders
from ..._transforms.image_geometry import Geometry, Size, choose_reduction, compute_geometry
from ..._transforms.image_pixels import apply_geometry, convert_mode
from ..._transforms.image_transform import ImageTransform, resolve_size
from ..._transforms.row_rng import RowKey
from ..._utils.buffers import ColumnBuffer
from ..._utils.errors import ColumnError
from ..arrays import get_list_levels
from ..base import ColumnSpec, RowIds
from ..errors import CellError
from .collation import CellShape
from .image_cells import (
    has_path_field,
    is_image_type,
    is_string,
    iter_images,
    to_cached_array,
    to_cells,
)
from .image_paths import NO_DIRECTORY_HINT, PathReader
from .readers import CellReader

_CHANNELS_BY_MODE: dict[str, Any] = {"RGB": "rgb", "L": "rgb_or_gray", "raw": "stored"}


class _TransformPlan(NamedTuple):
    """What is computed before decoding. `geometry` is valid for an image of `image_size`."""

    jpeg_plan: JpegPlan | None
    image_size: Size
    geometry: Geometry


class ImageReader(CellReader):
    """Reads images from bytes, paths, Hugging Face image structs, or lists of those.

    Args:
        decoder: Is used unless `spec` has an `ImageTransform`. By default, it gives RGB.
    """

    def __init__(self, spec: ColumnSpec, decoder: ImageDecoder | None = None) -> None:
        if not is_image_type(spec.type):
            raise ValueError(
                f"column {spec.name!r} holds {spec.type}, but images needs bytes, paths, Hugging "
                "Face image structs or lists of those; decode other types in map_cells"
            )
        levels, item_type = get_list_levels(spec.type)
        self._path_reader = PathReader(spec.dataset, spec.max_cell_bytes)
        if is_string(item_type) and not self._path_reader.accepts_paths:
            raise ValueError(f"column {spec.name!r} holds paths, {NO_DIRECTORY_HINT}")
        require_decoders(spec.name)
        self.list_depth, self._path, self._rng_stream = len(levels), spec.path, spec.rng_stream
        self._transform = transform = spec.image_transform
        self._decoder = decoder or ImageDecoder(spec.max_cell_bytes)
        self._sample_dtype: np.dtype[Any] | None = None
        # A struct without bytes is null only if it also has no path.
        null_files, has_paths = spec.statistics.null_files, has_path_field(item_type)
        self._has_null_fields = (*spec.path, "bytes") in null_files and (
            not has_paths or (*spec.path, "path") in null_files
        )
        self.nullable = spec.may_have_nulls
        if transform is not None:
            self._decoder = ImageDecoder(
                spec.max_cell_bytes,
                _CHANNELS_BY_MODE[transform.mode],
                self._decoder.applies_orientation,
                None if transform.mode == "raw" else partial(choose_reduction, transform),
            )
            size = resolve_size(transform, 0)
            # A size requests one tensor, even if rows that the filters exclude have nulls.
            accepts_nulls = spec.is_ragged or spec.is_row_input or spec.dtype is object
            if size is not None and not levels and not accepts_nulls:
                self.rejects_nulls = spec.numeric_fill_value is None
            if size is not None and transform.mode != "raw" and not levels:
                channel_count = 3 if transform.mode == "RGB" else 1
                self.declared_shape = CellShape(np.dtype(np.uint8), (*size, channel_count))

    @property
    def pixel_key(self) -> str:
        """A string that differs between readers whose first stages give different pixels."""
        from PIL import ImageFile

        transform = self._transform
        key = [self._decoder[:3], ImageFile.LOAD_TRUNCATED_IMAGES, transform and transform.mode]
        if transform is not None and transform.mode != "raw" and not callable(transform.size):
            size = resolve_size(transform, 0)
            key += [size, transform.crop, transform.crop_fraction, transform.scale, transform.ratio]
        return repr(key)

    def inspect_sample(self, sample: pa.Array) -> None:
        cells = to_cells(sample)
        images = list(iter_images(tuple(cells)))
        # Where embedded files and paths are mixed, both fields have nulls although no row is null.
        has_paths = any(isinstance(image, str) for image in images)
        self.nullable |= any(cell is None for cell in cells)
        self.nullable |= self._has_null_fields and not has_paths
        for image in images if self._transform is None else ():
            with suppress(ValueError):
                self._sample_dtype = self._decode_pixels(image, 0).array.dtype
                break

    def prepare(self, array: pa.Array) -> NDArray[np.object_]:
        return to_cells(array)

    def to_cacheable(self, buffer: ColumnBuffer, decode_pixels: bool) -> pa.Array:
        cells = list(map(self._try_decode_pixels, buffer)) if decode_pixels else buffer
        return to_cached_array(cells, self.list_depth)

    def from_cached(self, stored: pa.Array) -> NDArray[np.object_]:
        return to_cells(stored, is_cached=True)

    def unpack(self, buffer: ColumnBuffer, row_count: int) -> Sequence[Any]:
        cells: list[Any] = buffer.tolist()
        return cells

    def decode(self, cell: Any, key: RowKey) -> Any:
        if type(cell) is tuple:  # The images of one row share their random numbers.
            return [None if item is None else self.decode(item, key) for item in cell]
        if self._transform is None:
            image = self._decode_pixels(cell, key.row_id).array
            self._check_bit_depth(image.dtype)
        else:
            image = self._transform_cell(self._transform, cell, key)
        return image if image.flags.writeable else image.copy()  # Cached pixels are read-only.

    def check_decodable(self, cell: Any, key: RowKey) -> None:
        for image in [None] if cell is None else iter_images(cell):
            self._decode_pixels(image, key.row_id)

    def decode_into(
        self, cells: Sequence[Any], row_ids: RowIds, batch: NDArray[Any]
    ) -> Iterable[int]:
        if self._transform is None:
            return decode_into(cells, batch)
        if self.declared_shape is None or batch.dtype != np.uint8:
            return range(len(cells))
        return self._transform_into(self._transform, cells, row_ids, batch)

    def _transform_into(
        self, transform: ImageTransform, cells: Sequence[Any], row_ids: RowIds, batch: NDArray[Any]
    ) -> list[int]:
        """Transform JPEGs and cached pixels, and return the indices of the other cells.

        All images are planned first. Pixel operations evict the interpreter from the CPU's caches,
        so the same code would hold the GIL several times as long between them.
        """
        plans = {}
        try:
            for index, cell in enumerate(cells):
                key = row_ids.get_key(index)
                if plan := self._plan_transform(transform, cell, key):
                    plans[index] = key, plan
            for index, (key, plan) in plans.items():
                batch[index] = self._transform_cell(transform, cells[index], key, plan)
        except ValueError as error:
            raise CellError(error, key.row_id, self._path) from error
        return [index for index in range(len(cells)) if index not in plans]

    def _plan_transform(
        self, transform: ImageTransform, cell: Any, key: RowKey
    ) -> _TransformPlan | None:
        """Return None unless the size of `cell` is known without decoding it."""
        jpeg_plan = self._decoder.plan_jpeg(cell) if type(cell) is memoryview else None
        if not isinstance(image := jpeg_plan or cell, JpegPlan | Pixels):
            return None
        size = image.height, image.width
        return _TransformPlan(jpeg_plan, size, self._compute_geometry(transform, size, key))

    def _transform_cell(
        self, transform: ImageTransform, cell: Any, key: RowKey, plan: _TransformPlan | None = None
    ) -> NDArray[Any]:
        pixels = self._decode_pixels(cell, key.row_id, plan.jpeg_plan if plan else None)
        size = pixels.height, pixels.width
        # Pillow decodes the JPEGs that simplejpeg rejects, and may find another orientation.
        if plan and plan.image_size == size:
            geometry = plan.geometry
        else:
            geometry = self._compute_geometry(transform, size, key)
        return apply_geometry(pixels, geometry, is_nearest=transform.mode == "raw")

    def _compute_geometry(self, transform: ImageTransform, size: Size, key: RowKey) -> Geometry:
        return compute_geometry(transform, size, key.epoch, key.to_bytes(self._rng_stream))

    def _decode_pixels(self, cell: Any, row_id: int, jpeg_plan: JpegPlan | None = None) -> Pixels:
        if isinstance(cell, Pixels):
            return cell
        if cell is None:
            raise ValueError("the image is null; pass fill_nulls, filters or max_skipped_rows")
        file = self._path_reader.read(cell, row_id) if isinstance(cell, str) else cell
        pixels = self._decoder.decode(file, jpeg_plan)
        if self._transform is None:
            return pixels
        return Pixels(convert_mode(pixels.array, self._transform.mode), *pixels[1:])

    def _try_decode_pixels(self, cell: Any) -> Any:
        """Decode the embedded files in `cell`. An invalid one raises when its batch is built."""
        if type(cell) is tuple:
            return tuple(map(self._try_decode_pixels, cell))
        with suppress(ValueError):
            return self._decode_pixels(cell, 0) if isinstance(cell, memoryview) else cell
        return cell

    def _check_bit_depth(self, dtype: np.dtype[Any]) -> None:
        expected = self._sample_dtype
        if expected is not None and (dtype.itemsize == 1) != (expected.itemsize == 1):
            raise ColumnError(
                f"the image holds {dtype}, not {expected} as the column's first; to convert all to "
                "one scale, pass images={NAME: ImageTransform()}"
            )
