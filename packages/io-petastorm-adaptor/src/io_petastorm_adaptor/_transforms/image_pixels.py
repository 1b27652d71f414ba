"""The pixel operations of an `ImageTransform`: mode conversion, resampling and mirroring."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._codecs.images import Pixels
from .._utils.errors import ColumnError
from .image_geometry import Geometry, Size


def convert_mode(image: NDArray[Any], mode: str) -> NDArray[Any]:
    """Convert an RGB or grayscale `image` to uint8 `[height, width, channels]` in `mode`."""
    if mode == "raw":
        return image
    if image.dtype != np.uint8:
        # Pillow gives some 16-bit formats as int32.
        if image.dtype.kind == "f" or image.min() < 0 or image.max() >= 2**16:
            raise ColumnError(
                f"the image has {image.dtype} samples, which have no 8-bit equivalent; use "
                "ImageTransform(mode='raw')"
            )
        image = (image >> 8).astype(np.uint8)
    if mode == "L" and image.ndim == 3:
        from PIL import Image

        image = np.array(Image.fromarray(image).convert("L"))
    return image if image.ndim == 3 else image.reshape(*image.shape, 1)


def apply_geometry(pixels: Pixels, geometry: Geometry, *, is_nearest: bool) -> NDArray[Any]:
    """Crop, resize and mirror `pixels`. The result may be a view of them."""
    top, left, height, width = geometry.box
    rows = _scale_range(top, height, pixels.array.shape[0] / pixels.height)
    columns = _scale_range(left, width, pixels.array.shape[1] / pixels.width)
    image = pixels.array[rows, columns]
    if image.shape[:2] != geometry.resized_size:
        image = (_resize_nearest if is_nearest else _resize_bilinear)(image, geometry.resized_size)
    if geometry.resized_size != geometry.output_size:
        height, width = geometry.output_size
        top, left = round((image.shape[0] - height) / 2), round((image.shape[1] - width) / 2)
        image = image[top : top + height, left : left + width]
    return _mirror_image(image) if geometry.is_flipped else image


def _scale_range(start: int, length: int, scale: float) -> slice:
    """Map a range of full-size pixels to those of an image that was decoded at `scale`."""
    return slice(round(start * scale), round((start + length) * scale))


def _resize_bilinear(image: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
    # torch's vectorized uint8 kernel needs a channels-last batch. Copying in NumPy also keeps
    # torch from starting its own threads for that copy.
    batch = (image if image.flags.carray else image.copy()).reshape(1, *image.shape)
    inputs = torch.from_numpy(batch.transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(inputs, size, mode="bilinear", antialias=True)
    pixels: NDArray[np.uint8] = resized.numpy()[0]
    return pixels.transpose(1, 2, 0)


def _resize_nearest(image: NDArray[Any], size: Size) -> NDArray[Any]:
    for axis, length in enumerate(size):
        # Pixel centers are accumulated as in Pillow, so that ties are broken the same way.
        steps = np.full(length, image.shape[axis] / length)
        steps[0] /= 2
        image = image.take(steps.cumsum().astype(np.intp), axis)
    return image


def _mirror_image(image: NDArray[Any]) -> NDArray[Any]:
    if image.ndim == 2:
        return image[:, ::-1].copy()  # `torch.from_numpy` rejects a negative stride.
    # Copying `image[:, ::-1]` would loop over the channels innermost, which is five times slower.
    mirrored = np.empty(image.shape, image.dtype)
    for channel in range(image.shape[2]):
        mirrored[..., channel] = image[:, ::-1, channel]
    return mirrored
