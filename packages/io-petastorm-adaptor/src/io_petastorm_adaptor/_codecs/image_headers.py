"""Minimal parsers for the parts of image files that are needed before decoding."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

ImageFile = bytes | memoryview

JPEG_START = b"\xff\xd8\xff"
PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND"}

_JPEG_SEGMENT = struct.Struct(">HHxHHB")  # Marker, length, and a frame's dimensions.
_JPEG_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # Baseline, extended and progressive.
_PNG_CHUNK = struct.Struct(">I4s")


def starts_with(cell: ImageFile, prefix: bytes, offset: int = 0) -> bool:
    # A memoryview would compare byte by byte, which is slower than the copy.
    return bytes(cell[offset : offset + len(prefix)]) == prefix


class JpegHeader(NamedTuple):
    """The segments up to a JPEG's frame header, which ends at `end_offset`."""

    height: int = 0
    width: int = 0
    channel_count: int = 0
    exif: bytes = b""
    xmp: bytes = b""
    end_offset: int = 0


def read_jpeg_header(cell: ImageFile) -> JpegHeader:
    """Parse the header, or return one with zeros if its segments are malformed.

    simplejpeg's parser releases the GIL, which costs more than decoding a small image.
    """
    offset, exif, xmp = 2, b"", b""
    while offset + _JPEG_SEGMENT.size <= len(cell):
        marker, length, height, width, channel_count = _JPEG_SEGMENT.unpack_from(cell, offset)
        if marker in _JPEG_FRAMES:
            return JpegHeader(height, width, channel_count, exif, xmp, offset + _JPEG_SEGMENT.size)
        if marker < 0xFFC0:
            break
        if marker == 0xFFE1:
            data = bytes(cell[offset + 4 : offset + 2 + length])
            if data.startswith(b"Exif\0\0"):
                exif = exif or data
            elif data.startswith(b"http://ns.adobe.com/xap/1.0/\0"):
                xmp = data
        offset += 2 + length
    return JpegHeader()


def read_jpeg_2000_bit_depth(cell: bytes) -> int:
    """Return the bit depth of the first channel, from the SIZ segment of the code stream."""
    return (cell[cell.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


def iter_png_chunks(cell: ImageFile) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and bytes of each chunk. A chunk's data is `chunk[8:-4]`."""
    view, offset = memoryview(cell), 8
    while offset + _PNG_CHUNK.size <= len(cell):
        length, chunk_type = _PNG_CHUNK.unpack_from(cell, offset)
        yield chunk_type, view[offset : offset + 12 + length]
        offset += 12 + length
