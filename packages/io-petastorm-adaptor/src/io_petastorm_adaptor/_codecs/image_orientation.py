"""The orientation in an image's metadata, found where Pillow's `exif_transpose` finds it.

Cameras store the sensor's rows unchanged, and record the rotation as a number from 1 to 8.
"""

import re
import struct
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

ORIENTATION_TAG = 0x0112
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_RAW_EXIF_KEYWORD, _XMP_KEYWORD = b"Raw profile type exif", b"XML:com.adobe.xmp"
_MAX_TEXT_BYTES = 1 << 20


def read_orientation(exif: bytes, xmp: bytes) -> Any:
    """Return the orientation in `exif`, else that in `xmp`, else None."""
    if exif:
        from PIL import Image

        with suppress(SyntaxError, struct.error):  # Viewers also ignore corrupt Exif data.
            tags = Image.Exif()
            tags.load(exif)
            if ORIENTATION_TAG in tags:
                return tags[ORIENTATION_TAG]
    match = _XMP_ORIENTATION.search(xmp)
    return int(match[1]) if match else None


def read_png_orientation(chunks: list[tuple[bytes, memoryview]]) -> Any:
    """Return the orientation in a PNG's ancillary `chunks`, given as pairs of type and bytes."""
    exif, raw_exif, xmp = b"", b"", b""
    for chunk_type, chunk in chunks:
        if chunk_type == b"eXIf":
            exif = bytes(chunk[8:-4])
        elif chunk_type in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _, data = bytes(chunk[8:-4]).partition(b"\0")
            if keyword == _RAW_EXIF_KEYWORD:
                raw_exif = _read_png_text(chunk_type, data)
            elif keyword == _XMP_KEYWORD:
                xmp = _read_png_text(chunk_type, data)
    if raw_exif and not exif:
        with suppress(ValueError):  # ImageMagick writes three header lines, then hexadecimal.
            exif = bytes.fromhex(raw_exif.split(b"\n", 3)[-1].decode())
    return read_orientation(exif, xmp)


def orient_image(image: NDArray[Any], orientation: Any) -> NDArray[Any]:
    """Return `image` rotated and mirrored as `orientation` specifies."""
    if orientation is None:
        return image
    if orientation in TRANSPOSED_ORIENTATIONS:
        image = image.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        image = image[::-1]
    if orientation in (2, 3, 6, 7):
        image = image[:, ::-1]
    return np.ascontiguousarray(image)


def _read_png_text(chunk_type: bytes, data: bytes) -> bytes:
    """Return the text in `data`, the part of a text chunk after its keyword."""
    if chunk_type == b"tEXt":
        return data
    if chunk_type == b"zTXt":
        text, is_compressed = data[1:], True
    else:  # The flag and method are followed by a language and a translated keyword.
        text, is_compressed = data[2:].split(b"\0", 2)[-1], data[:1] == b"\1"
    try:
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if is_compressed else text
    except zlib.error:
        return b""
