"""Validates and converts the argument of `Runner.log_image`."""

from typing import Any

import torch

_CHANNEL_COUNTS = (1, 3, 4)


def validate_image(image: object) -> None:
    """Raise unless `image` is a `[channels, height, width]` tensor of a supported dtype."""
    if not isinstance(image, torch.Tensor):
        raise TypeError(f"image must be a tensor, not {type(image).__name__}")
    if image.ndim != 3 or len(image) not in _CHANNEL_COUNTS or not image.numel():
        raise ValueError(
            "image must have the shape [channels, height, width] with 1, 3 or 4 channels, not "
            f"{list(image.shape)}; for [height, width, channels], pass image.permute(2, 0, 1)"
        )
    if not (image.is_floating_point() or image.dtype in (torch.uint8, torch.bool)):
        raise TypeError(
            f"image must hold uint8, bool, or floats from 0 to 1, not {image.dtype}; convert it"
        )


def to_uint8_image(image: torch.Tensor) -> torch.Tensor:
    """Return `image` as uint8 on the CPU. Floats are clamped to [0, 1], and NaN becomes 0."""
    image = image.detach()
    if image.dtype != torch.uint8:
        image = image.float().nan_to_num().clamp(0, 1).mul(255).round().to(torch.uint8)
    return image.cpu()


def require_pillow() -> Any:
    """Return the module `PIL.Image`, with which TensorBoard, MLflow and W&B encode images."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("log_image needs Pillow: pip install pillow") from error
    return Image


def to_pillow_image(image: torch.Tensor) -> Any:
    """Convert the result of `to_uint8_image`."""
    return require_pillow().fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
