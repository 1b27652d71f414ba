"""`ImageTransform`: its arguments, and their validation."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

from .._utils.checks import validate_integer

_DEFAULT_SCALE, _DEFAULT_RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


@dataclass(frozen=True)
class ImageTransform:
    """How a column in `ParquetLoader`'s `images` is decoded, cropped, resized and flipped.

    The batch's entry is uint8 `[rows, height, width, channels]`. Random choices depend only on the
    loader's seed, the epoch and the row. So an image and a mask of the same size, with the same
    arguments apart from `mode`, are cropped and flipped alike.

    Args:
        size: The output's side, its `(height, width)`, or a function that returns either for an
            epoch. With None, images are neither cropped nor resized.
        mode: "RGB" or "L" (grayscale), resized bilinearly with antialiasing. "raw" gives the stored
            values, such as palette indices or 16-bit samples, resized by nearest neighbor and
            without a channel axis if there is one channel.
        crop: "center" resizes the short side to `size / crop_fraction` and crops the center.
            "random" is torchvision's `RandomResizedCrop`. None resizes without cropping.
        crop_fraction: The fraction of the short side that a center crop keeps.
        scale: The range of a random crop's area, as a fraction of the image's.
        ratio: The range of a random crop's width divided by its height.
        horizontal_flip: Whether to mirror each image with probability 0.5.

    Examples:
        >>> training = ImageTransform(224, crop="random", horizontal_flip=True)
        >>> validation = ImageTransform(224, crop_fraction=0.875)
    """

    size: int | Sequence[int] | Callable[[int], int | Sequence[int]] | None = None
    _: KW_ONLY
    mode: Literal["RGB", "L", "raw"] = "RGB"
    crop: Literal["center", "random"] | None = "center"
    crop_fraction: float = 1.0
    scale: tuple[float, float] = _DEFAULT_SCALE
    ratio: tuple[float, float] = _DEFAULT_RATIO
    horizontal_flip: bool = False

    def __post_init__(self) -> None:
        if self.size is not None and not callable(self.size):
            _validate_size("size", self.size)
        if self.mode not in ("RGB", "L", "raw"):
            raise ValueError(f"mode must be 'RGB', 'L' or 'raw', not {self.mode!r}")
        if self.crop not in ("center", "random", None):
            raise ValueError(f"crop must be 'center', 'random' or None, not {self.crop!r}")
        if not (isinstance(self.crop_fraction, Real) and 0 < self.crop_fraction <= 1):
            raise ValueError(f"crop_fraction must be in (0, 1], not {self.crop_fraction!r}")
        if not isinstance(self.horizontal_flip, bool):
            raise TypeError(f"horizontal_flip must be True or False, not {self.horizontal_flip!r}")
        scale, ratio = _validate_range("scale", self.scale), _validate_range("ratio", self.ratio)
        if scale[1] > 1:
            raise ValueError(f"scale must be a range within (0, 1], not {self.scale!r}")
        if self.size is None and (self.crop == "random" or self.crop_fraction != 1):
            raise ValueError("cropping needs a size, as in ImageTransform(224, ...)")
        if self.crop != "center" and self.crop_fraction != 1:
            raise ValueError(f"crop_fraction needs crop='center', not crop={self.crop!r}")
        if self.crop != "random" and (scale, ratio) != (_DEFAULT_SCALE, _DEFAULT_RATIO):
            raise ValueError(f"scale and ratio need crop='random', not crop={self.crop!r}")


def resolve_size(transform: ImageTransform, epoch: int) -> tuple[int, int] | None:
    """Return the output's height and width in `epoch`, or None if images keep their size."""
    size = transform.size
    if callable(size):
        return _validate_size(f"ImageTransform's size({epoch})", size(epoch))
    return None if size is None else _validate_size("size", size)


def _validate_size(name: str, size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list):
        side = validate_integer(name, size, 1)
        return side, side
    if len(size) != 2:
        raise ValueError(f"{name} must be an integer or (height, width), not {size!r}")
    return validate_integer(name, size[0], 1), validate_integer(name, size[1], 1)


def _validate_range(name: str, bounds: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = bounds
        if 0 < low <= high < math.inf:
            return low, high
    raise ValueError(f"{name} must be (low, high) with 0 < low <= high, not {bounds!r}")
