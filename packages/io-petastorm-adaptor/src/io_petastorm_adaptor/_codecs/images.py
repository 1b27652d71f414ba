"""Decoding of image files to arrays, with libraries that release the GIL.

simplejpeg decodes ordinary JPEGs, at a third of Pillow's cost for small ones. libpng, through
imagecodecs, decodes PNGs, because Pillow truncates 16-bit color to 8 bits. Pillow decodes the rest.
"""

import functools
import importlib.util
import io
import logging
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._utils.limits import check_declared_size
from .image_headers import (
    JPEG_START,
    PNG_PIXEL_CHUNKS,
    PNG_START,
    ImageFile,
    iter_png_chunks,
    read_jpeg_2000_bit_depth,
    read_jpeg_header,
    starts_with,
)
from .image_orientation import (
    ORIENTATION_TAG,
    TRANSPOSED_ORIENTATIONS,
    orient_image,
    read_orientation,
    read_png_orientation,
)

# By default, Pillow also opens formats such as EPS, for which it runs an external program.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_BITS_PER_SAMPLE_TAG = 0x0102
_PNG_GRAY, _PNG_PALETTE = 0, 3

import_decoder = functools.cache(importlib.import_module)


class Pixels(NamedTuple):
    """A decoded image. `array` may have a reduced scale; `height` and `width` are the full size."""

    array: NDArray[Any]
    height: int
    width: int


class JpegPlan(NamedTuple):
    """How simplejpeg decodes a file. `height` and `width` are the full size after `orientation`."""

    height: int
    width: int
    stored_size: tuple[int, int]
    reduction: int
    orientation: Any
    is_gray: bool


class ImageDecoder(NamedTuple):
    """Decodes image files.

    Attributes:
        max_bytes: The largest decoded size that a file's header may declare.
        channels: "rgb" gives `[height, width, 3]`. "rgb_or_gray" gives `[height, width]` for a
            grayscale file instead. "stored" gives the stored samples, such as palette indices and
            alpha, without a channel axis if there is one channel.
        applies_orientation: Whether to rotate the image as its Exif or XMP metadata specifies.
        choose_reduction: Takes the height and width of a JPEG, and returns the factor by which to
            reduce it during decoding: 1, 2, 4 or 8.
    """

    max_bytes: int
    channels: Literal["rgb", "rgb_or_gray", "stored"] = "rgb"
    applies_orientation: bool = True
    choose_reduction: Callable[[int, int], int] | None = None

    def decode(self, cell: ImageFile, plan: JpegPlan | None = None) -> Pixels:
        """Decode the file `cell` to a writable array. Raise `ValueError` if it is invalid.

        `plan` is the result of `plan_jpeg(cell)`, if the caller already has it.
        """
        plan = plan or self.plan_jpeg(cell)
        try:
            if plan:
                try:
                    return Pixels(self._decode_jpeg(cell, plan), plan.height, plan.width)
                except ValueError:
                    # simplejpeg rejects rare subsamplings and harmless defects, such as stray bytes
                    # between segments. Pillow accepts those, and still rejects a truncated file.
                    pass
            if starts_with(cell, PNG_START):
                return self._to_pixels(*self._decode_png(cell))
            return self._to_pixels(*self._decode_with_pillow(bytes(cell)))
        except Exception as error:  # Each library has its own exception types.
            raise _make_decoding_error(error) from error

    def plan_jpeg(self, cell: ImageFile) -> JpegPlan | None:
        """Parse the header of `cell`. Return None unless it is a grayscale or color JPEG.

        Raises:
            ValueError: If the header is invalid, or declares more than `max_bytes`.
        """
        if not starts_with(cell, JPEG_START):
            return None
        height, width, channel_count, exif, xmp, _ = read_jpeg_header(cell)
        try:
            self._check_size(height, width, 1)
            orientation = read_orientation(exif, xmp) if self.applies_orientation else None
        except Exception as error:  # Pillow's Exif parser has no common exception type.
            raise _make_decoding_error(error) from error
        if channel_count not in (1, 3) or not (height and width):
            return None
        size = (width, height) if orientation in TRANSPOSED_ORIENTATIONS else (height, width)
        reduction = self.choose_reduction(*size) if self.choose_reduction else 1
        is_gray = channel_count == 1 and self.channels != "rgb"
        return JpegPlan(*size, (height, width), reduction, orientation, is_gray)

    @staticmethod
    def _decode_jpeg(cell: ImageFile, plan: JpegPlan) -> NDArray[np.uint8]:
        """Decode `cell` with simplejpeg. Raise `ValueError` if that rejects it."""
        _, _, (height, width), factor, orientation, is_gray = plan
        rows, columns = -(-height // factor), -(-width // factor)
        min_size = {"min_height": rows, "min_width": columns} if factor > 1 else {}
        # The decoder rejects an image larger than this buffer, even if its header was misread.
        buffer = np.empty(rows * columns * (1 if is_gray else 3), np.uint8)
        decode_jpeg = import_decoder("simplejpeg").decode_jpeg
        image = decode_jpeg(cell, "GRAY" if is_gray else "RGB", buffer=buffer, **min_size)
        if factor > 1:  # A last row or column that is mostly padding would stretch the image.
            image = image[: round(height / factor), : round(width / factor)]
        return orient_image(image[..., 0] if is_gray else image, orientation)

    def _to_pixels(self, image: NDArray[Any], orientation: Any) -> Pixels:
        image = orient_image(image, orientation if self.applies_orientation else None)
        if self.channels != "stored":
            if image.ndim == 3 and image.shape[2] != 3:  # Drop the alpha channel.
                image = image[..., :3] if image.shape[2] == 4 else image[..., 0]
            if image.ndim == 2 and self.channels == "rgb":
                image = np.stack([image] * 3, axis=-1)
        return Pixels(image, *image.shape[:2])

    def _check_size(self, height: int, width: int, sample_bytes: int) -> None:
        if (size := height * width * 3 * sample_bytes) > self.max_bytes:
            check_declared_size(f"its {width} x {height} header", size, self.max_bytes)

    def _decode_png(self, cell: ImageFile) -> tuple[NDArray[Any], Any]:
        header = struct.unpack_from(">IIBBxxB", cell, len(PNG_START))
        width, height, bit_depth, color_type, is_interlaced = header
        self._check_size(height, width, 2 if bit_depth == 16 else 1)
        if is_interlaced:
            logging.getLogger("imagecodecs").addFilter(_is_not_interlacing_warning)
        # libpng would inflate any amount of text, and log a warning for each invalid color profile.
        stripped, ancillary_chunks = bytearray(cell[:8]), []
        for chunk_type, chunk in iter_png_chunks(cell):
            if chunk_type in PNG_PIXEL_CHUNKS:
                stripped += chunk
            else:
                ancillary_chunks.append((chunk_type, chunk))
        if self.channels == "stored" and color_type == _PNG_PALETTE:
            image, _ = self._decode_with_pillow(bytes(stripped))  # libpng expands the palette.
        else:
            image = import_decoder("imagecodecs").png_decode(stripped)
        if self.channels == "stored" and color_type == _PNG_GRAY and bit_depth < 8:
            image //= 255 // (2**bit_depth - 1)  # libpng scales these samples to 8 bits.
        return image, read_png_orientation(ancillary_chunks)

    def _decode_with_pillow(self, cell: bytes) -> tuple[NDArray[Any], Any]:
        with _open_with_pillow(cell) as image:
            is_wide = image.mode.startswith(("I", "F"))  # 16 or 32 bits, which `convert` clips.
            self._check_size(image.height, image.width, 4 if is_wide else 1)
            if not is_wide and (bit_depth := _read_bit_depth(image, cell)) > 8:
                raise ValueError(
                    f"it has {bit_depth} bits per channel, but only 8 can be read from "
                    f"{image.format}; save it as PNG"
                )
            if self.channels == "stored":
                array = _read_stored_samples(image)
            elif is_wide or image.mode in ("L", "RGB"):
                array = np.array(image)
            else:
                array = np.array(image.convert("L" if image.mode in ("1", "LA") else "RGBA"))
            with suppress(SyntaxError, struct.error):  # Viewers also ignore corrupt Exif data.
                return array, image.getexif().get(ORIENTATION_TAG)
            return array, None


def require_decoders(column: str) -> None:
    """Raise `ImportError` at construction if a library for decoding `column` is missing."""
    modules = ("simplejpeg", "imagecodecs", "PIL")
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"column {column!r} holds images, and decoding them needs {', '.join(missing)}. "
            "Install this package's `images` extra, or run: "
            "pip install simplejpeg imagecodecs pillow"
        )


def _make_decoding_error(cause: Exception) -> ValueError:
    return ValueError(f"cannot decode the image: {cause}")


def _is_not_interlacing_warning(record: logging.LogRecord) -> bool:
    """imagecodecs decodes interlaced PNGs correctly, but logs a libpng warning for each."""
    return "Interlace handling should be turned on" not in record.getMessage()


def _open_with_pillow(cell: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(io.BytesIO(cell), formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(
            f"it starts with {cell[:12]!r}, and is not a complete file in one of the formats "
            f"{', '.join(_PILLOW_FORMATS)}"
        ) from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} Raise max_cell_bytes and PIL.Image.MAX_IMAGE_PIXELS.") from None


def _read_bit_depth(image: Any, cell: bytes) -> int:
    """Return the bits per sample of the file `cell`, as Pillow opens deep color as 8-bit RGB."""
    if image.format == "TIFF":
        return int(max(image.tag_v2.get(_BITS_PER_SAMPLE_TAG, (1,))))
    if max_sample := _get_ppm_max_sample(image):
        return max_sample.bit_length()
    return read_jpeg_2000_bit_depth(cell) if image.format == "JPEG2000" else 8


def _get_ppm_max_sample(image: Any) -> int | None:
    """Return a PPM file's maximum sample value, if Pillow scales it to the range of `image`."""
    is_scaled = image.format == "PPM" and image.mode != "1" and image.tile[0].codec_name != "raw"
    return int(image.tile[0].args[-1]) if is_scaled else None


def _read_stored_samples(image: Any) -> NDArray[Any]:
    """Load `image`, and undo Pillow's scaling of its samples to the full range of 8 or 16 bits."""
    if image.mode == "1":
        return np.asarray(np.array(image.convert("L")) // 255)
    max_sample = _get_ppm_max_sample(image)
    array = np.array(image)
    if max_sample is None:
        return array
    scale = max_sample / (255 if max_sample < 256 else 65535)
    return np.asarray(np.rint(array * scale), array.dtype)
