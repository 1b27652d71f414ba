"""The crop, resize and flip of an `ImageTransform`, in the coordinates of the full-size image.

Resumed runs require that the results of this module never change.
"""

import hashlib
import math
import struct
from typing import NamedTuple

from .image_transform import ImageTransform, resolve_size

Size = tuple[int, int]  # Height and width.

_CROP_ATTEMPTS = 10  # As in torchvision.
# One word each for the flip, the top and the left, and two for each attempt.
_RANDOM_WORDS = struct.Struct(f"<{3 + 2 * _CROP_ATTEMPTS}I")
_WORD_RANGE = 2**32
# JPEG's reduced decoding averages blocks, which aliases unless a further resize follows it.
_MIN_OVERSAMPLING = 1.4
# A center crop resizes the whole image first. This bounds that work for very elongated images.
_MAX_ELONGATION = 16


class Geometry(NamedTuple):
    """Crop `box`, resize it to `resized_size`, keep the central `output_size`, and maybe mirror.

    Attributes:
        box: Top, left, height and width.
    """

    box: tuple[int, int, int, int]
    resized_size: Size
    output_size: Size
    is_flipped: bool


def compute_geometry(
    transform: ImageTransform, image_size: Size, epoch: int, seed: bytes
) -> Geometry:
    """Return the geometry for an image of `image_size`, with random choices derived from `seed`."""
    # The prefix makes the crop independent of the `rng` that `map_cells` gets for the same row.
    words = _RANDOM_WORDS.unpack(hashlib.shake_128(b"geometry " + seed).digest(_RANDOM_WORDS.size))
    is_flipped = transform.horizontal_flip and words[0] < _WORD_RANGE // 2
    size = resolve_size(transform, epoch)
    if size is None or transform.crop is None:
        return Geometry((0, 0, *image_size), size or image_size, size or image_size, is_flipped)
    if transform.crop == "random":
        return Geometry(_sample_box(transform, image_size, words[1:]), size, size, is_flipped)
    height, width = image_size
    box_height = min(height, -(-_MAX_ELONGATION * width * size[0] // size[1]))
    box_width = min(width, -(-_MAX_ELONGATION * height * size[1] // size[0]))
    box = ((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)
    resized_size = _compute_covering_size((box_height, box_width), size, transform.crop_fraction)
    return Geometry(box, resized_size, size, is_flipped)


def choose_reduction(transform: ImageTransform, height: int, width: int) -> int:
    """Return the factor by which a JPEG can be reduced during decoding, for any possible crop.

    It depends on neither the epoch nor the row, so that decoded pixels can be cached.
    """
    if callable(transform.size) or (size := resolve_size(transform, 0)) is None:
        return 1
    min_height, min_width = float(height), float(width)
    if transform.crop == "random":
        min_area, (min_ratio, max_ratio) = height * width * transform.scale[0], transform.ratio
        min_height = min(height, width / min_ratio, math.sqrt(min_area / max_ratio))
        min_width = min(width, height * max_ratio, math.sqrt(min_area * min_ratio))
    max_factor = min(min_height / size[0], min_width / size[1]) * transform.crop_fraction
    return next((factor for factor in (8, 4, 2) if factor * _MIN_OVERSAMPLING <= max_factor), 1)


def _compute_covering_size(image_size: Size, size: Size, crop_fraction: float) -> Size:
    """Scale `image_size` until it just covers `size / crop_fraction`, rounding as torchvision."""
    height, width = image_size
    min_height, min_width = round(size[0] / crop_fraction), round(size[1] / crop_fraction)
    if min_height * width >= min_width * height:
        return min_height, min_height * width // height
    return min_width * height // width, min_width


def _sample_box(
    transform: ImageTransform, image_size: Size, words: tuple[int, ...]
) -> tuple[int, int, int, int]:
    """Sample a box with a uniform area and a log-uniform aspect ratio, by rejection."""
    height, width = image_size
    (min_scale, max_scale), (min_ratio, max_ratio) = transform.scale, transform.ratio
    for index in range(2, len(words), 2):
        area = height * width * (min_scale + (max_scale - min_scale) * words[index] / _WORD_RANGE)
        ratio = min_ratio * (max_ratio / min_ratio) ** (words[index + 1] / _WORD_RANGE)
        box_height, box_width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = words[0] * (height - box_height + 1) // _WORD_RANGE
            left = words[1] * (width - box_width + 1) // _WORD_RANGE
            return top, left, box_height, box_width
    # Fall back on the largest central box with an allowed aspect ratio.
    box_height = max(1, min(height, round(width / min_ratio)))
    box_width = max(1, min(width, round(height * max_ratio)))
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width
