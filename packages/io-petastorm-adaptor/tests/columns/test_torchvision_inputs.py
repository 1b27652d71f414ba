"""`nn.Sequential` of torchvision's transforms in `map_cells`, without torchvision."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pytest
from torch import nn

from io_petastorm_adaptor import ImageTransform, ParquetLoader

pytest.importorskip("imagecodecs")
Image = pytest.importorskip("PIL.Image")
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


class V2Transform(nn.Module):
    __module__ = "torchvision.transforms.v2._transform"


class Flip(V2Transform):
    """Like a `v2` transform, it returns a NumPy array unchanged."""

    def forward(self, *inputs):
        (image,) = inputs
        is_pil = isinstance(image, Image.Image)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_pil else image


class ToImage(V2Transform):
    def forward(self, image):
        return np.asarray(image)


class HalveArray(nn.Module):
    def forward(self, array):
        return array // 2


class ScaleArray(nn.Module):
    def forward(self, array):
        return array / 255


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (Flip(), PIXELS[:, ::-1]),
        (nn.Sequential(Flip()), PIXELS[:, ::-1]),
        (nn.Sequential(nn.Identity(), nn.Sequential(Flip(), ToImage())), PIXELS[:, ::-1]),
        (nn.Sequential(HalveArray(), Flip()), PIXELS[:, ::-1] // 2),
        (nn.Sequential(HalveArray()), PIXELS // 2),
        (nn.Sequential(ScaleArray(), ToImage()), PIXELS / 255),
    ],
)
def test_each_step_gets_the_image_type_that_it_transforms(function, expected):
    Image.fromarray(PIXELS).save(png := io.BytesIO(), "PNG")
    table = pa.table({"image": [png.getvalue()]})
    loader = ParquetLoader(table, images=["image"], map_cells={"image": function})
    (batch,) = pickle.loads(pickle.dumps(loader))
    np.testing.assert_array_equal(batch["image"][0], expected)


def test_single_channel_image_becomes_grayscale_pil_image():
    Image.fromarray(PIXELS[..., 0]).save(png := io.BytesIO(), "PNG")
    options = {"images": {"image": ImageTransform(mode="L")}, "map_cells": {"image": Flip()}}
    (batch,) = ParquetLoader(pa.table({"image": [png.getvalue()]}), **options)
    np.testing.assert_array_equal(batch["image"][0], PIXELS[:, ::-1, 0])
