"""The fast path that decodes common images directly into a batch of known shape.

Threads contend for the GIL after each image, so they scale better the less Python runs between
two images. Unusual and corrupt files are left to `decode_image`.
"""

import contextlib
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .image_headers import (
    JPEG_START,
    PNG_PIXEL_CHUNKS,
    PNG_START,
    ImageFile,
    iter_png_chunks,
    read_jpeg_header,
    starts_with,
)
from .images import import_decoder


def decode_into(cells: Sequence[object], images: NDArray[Any]) -> Iterable[int]:
    """Decode the cells that have a fast path into `images`, and return the others' indices."""
    files = [cell if isinstance(cell, memoryview) else b"" for cell in cells]
    if images.dtype == np.uint8 and images.ndim > 2 and images.shape[3:] in ((), (3,)):
        if starts_with(files[0], JPEG_START):
            return _decode_jpegs_into(files, images)
        if starts_with(files[0], PNG_START):
            return _decode_pngs_into(files, images)
    return range(len(files))


def _decode_jpegs_into(files: Sequence[ImageFile], images: NDArray[np.uint8]) -> list[int]:
    decode = import_decoder("simplejpeg").decode_jpeg
    color_space, channels = ("GRAY", 1) if images.ndim == 3 else ("RGB", 3)
    valid_header = b""  # Files from one encoder have equal headers, so parse each only once.
    remaining = []
    for index, file in enumerate(files):
        if not (valid_header and starts_with(file, valid_header)):
            *properties, end_offset = read_jpeg_header(file)
            if properties != [*images.shape[1:3], channels, b"", b""]:  # No Exif and no XMP.
                remaining.append(index)
                continue
            valid_header = bytes(file[:end_offset])
        try:
            decode(file, color_space, buffer=images[index])
        except ValueError:
            remaining.append(index)
    return remaining


def _decode_pngs_into(files: Sequence[ImageFile], images: NDArray[np.uint8]) -> list[int]:
    codecs = import_decoder("imagecodecs")
    height, width = images.shape[1:3]
    color_type = 0 if images.ndim == 3 else 2
    header = PNG_START + struct.pack(">IIBBxxx", width, height, 8, color_type)
    remaining = []
    for index, file in enumerate(files):
        if starts_with(file, header) and all(
            k in PNG_PIXEL_CHUNKS for k, _ in iter_png_chunks(file)
        ):
            with contextlib.suppress(codecs.PngError):
                codecs.png_decode(file, out=images[index])
                continue
        remaining.append(index)
    return remaining
