"""The loader's image pipeline, compared with torchvision and combined with it."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from io_petastorm_adaptor import ImageTransform, ParquetLoader
from io_petastorm_adaptor._transforms.image_geometry import compute_geometry

ROOT = Path(__file__).parents[1]
SAMPLE_COUNT = 4000
# The two-sample Kolmogorov-Smirnov statistic at a significance level of 0.0001.
MAX_CDF_DISTANCE = 2.23 * (2 / SAMPLE_COUNT) ** 0.5


def encode_noise(height, width, image_format):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format)
    return file.getvalue()


def load_images(files, batch_size, **options):
    loader = ParquetLoader(pa.table({"image": files}), batch_size, **options)
    return torch.cat([batch["image"] for batch in loader])


@pytest.mark.parametrize("image_size", [(375, 500), (500, 333), (101, 90), (256, 256)])
@pytest.mark.parametrize("resized_side", [224, 232, 256])
def test_center_crop_matches_resize_and_center_crop(image_size, resized_side):
    file = encode_noise(*image_size, "JPEG")
    transform = ImageTransform(224, crop_fraction=224 / resized_side)
    (actual,) = load_images([file], 1, images={"image": transform})
    expected = v2.CenterCrop(224)(v2.Resize(resized_side)(Image.open(io.BytesIO(file))))
    assert np.abs(actual.numpy().astype(int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    ("image_size", "scale", "ratio"),
    [
        ((375, 500), (0.08, 1.0), (3 / 4, 4 / 3)),
        ((400, 60), (0.08, 1.0), (3 / 4, 4 / 3)),  # The central fallback is frequent.
        ((12, 20), (0.5, 0.9), (0.5, 3.0)),
    ],
)
def test_random_boxes_have_the_distribution_of_random_resized_crop(image_size, scale, ratio):
    torch.manual_seed(0)
    image, transform = (
        torch.empty(image_size),
        ImageTransform(8, crop="random", scale=scale, ratio=ratio),
    )
    seeds = [b"%d" % index for index in range(SAMPLE_COUNT)]
    ours = [compute_geometry(transform, image_size, 0, seed).box for seed in seeds]
    theirs = [transforms.RandomResizedCrop.get_params(image, scale, ratio) for _ in seeds]

    def compute_statistics(boxes):
        top, left, height, width = np.transpose(boxes)
        return np.sort([top, left, height, width, height * width, width / height, top * left])

    for first, second in zip(compute_statistics(ours), compute_statistics(theirs), strict=True):
        first_cdf, second_cdf = (np.searchsorted(x, first, "right") for x in (first, second))
        assert np.abs(first_cdf - second_cdf).max() / SAMPLE_COUNT < MAX_CDF_DISTANCE


@pytest.mark.parametrize("module", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_pipeline_in_map_cells_is_random_per_row_and_reproducible(module):
    pipeline = module.Compose(
        [
            module.RandomResizedCrop(8),
            module.RandomHorizontalFlip(),
            module.ColorJitter(0.4, 0.4, 0.4, 0.1),
            module.RandAugment(),
            module.TrivialAugmentWide(),
            module.AugMix(),
            module.RandomPerspective(),
            module.ToTensor(),
            module.RandomErasing(value="random"),
        ]
    )
    files = [encode_noise(20, 30, "PNG")] * 12
    options = {"images": ["image"], "map_cells": {"image": pipeline}}
    images = load_images(files, 12, **options)
    assert images.unique(dim=0).shape == (12, 3, 8, 8)
    assert torch.equal(load_images(files, 5, **options), images)


def test_sequential_of_v2_transforms_augments():
    files = [encode_noise(4, 6, "PNG")]
    pipeline = torch.nn.Sequential(v2.RandomHorizontalFlip(p=1))
    flipped = load_images(files, 1, images=["image"], map_cells={"image": pipeline})
    assert torch.equal(flipped, load_images(files, 1, images=["image"]).flip(2))


def test_code_of_the_torchvision_page_runs():
    script, page = ROOT / "integration_tests/run_markdown.py", ROOT / "docs/torchvision.md"
    subprocess.run([sys.executable, script, page], check=True)
