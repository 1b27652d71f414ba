"""Conversion to PIL images for torchvision, whose `v2` transforms ignore NumPy arrays."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

Transform = Callable[..., Any]

_ARRAY_CONVERTERS = ("ToImage", "ToPILImage", "ToTensor")


def is_torchvision_transform(function: Transform) -> bool:
    return any(base.__module__.startswith("torchvision.") for base in type(function).__mro__)


def adapt_sequential(function: Transform) -> Transform:
    """Wrap an `nn.Sequential` with torchvision transforms, and return anything else unchanged.

    Each torchvision transform gets a PIL image instead of an array. Other modules get the array.
    """
    steps = list(_iter_steps(function))
    if steps != [function] and any(map(is_torchvision_transform, steps)):
        return partial(_run_steps, steps)
    return function


def convert_to_pil(image: Any) -> Any:
    """Convert an array, or the arrays in a list, and return any other value unchanged."""
    from PIL import Image

    if isinstance(image, list):
        return list(map(convert_to_pil, image))
    if not isinstance(image, np.ndarray):
        return image
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


def _iter_steps(function: Transform) -> Iterator[Transform]:
    if isinstance(function, nn.Sequential) and type(function).forward is nn.Sequential.forward:
        for step in function:
            yield from _iter_steps(step)
    else:
        yield function


def _run_steps(steps: Sequence[Transform], value: Any) -> Any:
    for step in steps:
        takes_array = type(step).__name__ in _ARRAY_CONVERTERS
        if is_torchvision_transform(step) and not takes_array:
            value = convert_to_pil(value)
        value = step(value)
    return value
