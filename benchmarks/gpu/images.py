"""From JPEGs to a trained ResNet-18 in bf16, with a random resized crop and a flip."""

import io
import math
import os
from functools import partial

import cv2
import numpy as np
import pyarrow.parquet as pq
import simplejpeg
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from core_runner import SupervisedRunner
from gpu.data import prepare_files
from gpu.timing import DEVICE, EPOCH_COUNT, IS_SMALL, time_stacks
from harness import OURS, Result
from io_petastorm_adaptor import ImageTransform, ParquetLoader
from networks import CRITERION

BATCH_SIZE, SIDE, BASE_WIDTH = (8, 32, 8) if IS_SMALL else (256, 224, 64)


def build_convolution(input_width, width, kernel_size, stride):
    convolution = nn.Conv2d(input_width, width, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width))


class ResidualBlock(nn.Module):
    def __init__(self, input_width, width):
        super().__init__()
        stride = width // input_width
        self.first = build_convolution(input_width, width, 3, stride)
        self.second = build_convolution(width, width, 3, 1)
        is_resized = stride > 1
        self.shortcut = build_convolution(input_width, width, 1, 2) if is_resized else nn.Identity()

    def forward(self, features):
        return (self.second(self.first(features).relu_()) + self.shortcut(features)).relu_()


class ResNet18(nn.Sequential):
    def __init__(self):
        widths = [BASE_WIDTH * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        super().__init__(
            build_convolution(3, widths[0], 7, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            *map(ResidualBlock, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], 1000),
        )

    def forward(self, image):
        return super().forward(image.permute(0, 3, 1, 2).to(torch.bfloat16) / 255)


def build_model():
    cv2.setNumThreads(0)
    torch.backends.cudnn.benchmark = True
    model = ResNet18().to(DEVICE, memory_format=torch.channels_last)
    return model, torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)


def sample_box(width, height, rng):
    """Left, top, right and bottom of 8% to 100% of the area, at an aspect ratio of 3/4 to 4/3."""
    area, ratio = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
    box_width = min(round(math.sqrt(area * ratio)), width)
    box_height = min(round(math.sqrt(area / ratio)), height)
    left, top = rng.integers([width - box_width + 1, height - box_height + 1]).tolist()
    return left, top, left + box_width, top + box_height


def crop_with_opencv(image, rng):
    left, top, right, bottom = sample_box(image.shape[1], image.shape[0], rng)
    resized = cv2.resize(image[top:bottom, left:right], (SIDE, SIDE))
    return cv2.flip(resized, 1) if rng.random() < 0.5 else resized


def load_with_opencv(file, rng):
    return crop_with_opencv(simplejpeg.decode_jpeg(file), rng)


def load_with_pillow(file, rng):
    image = Image.open(io.BytesIO(file))
    image = image.crop(sample_box(*image.size, rng)).resize((SIDE, SIDE), Image.BILINEAR)
    return np.array(image.transpose(Image.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image)


class Photos(Dataset):
    """Holds all the files in memory. Reading them is not timed."""

    def __init__(self, paths, load_image):
        self.table, self.load_image = pq.read_table(paths), load_image

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        file, label = (self.table[name][index].as_py() for name in ("image", "label"))
        return self.load_image(file, np.random.default_rng(index)), label


def train_by_hand(paths, wrap_loader, *, load_image, compile_model=False):
    options = {"shuffle": True, "drop_last": True, "persistent_workers": True}
    options |= {"num_workers": len(os.sched_getaffinity(0)), "pin_memory": not IS_SMALL}
    loader = wrap_loader(DataLoader(Photos(paths, load_image), BATCH_SIZE, **options))
    model, optimizer = build_model()
    model = torch.compile(model) if compile_model else model
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            images, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = CRITERION(model(images), labels)
            loss.backward()
            optimizer.step()


def train_with_runner(paths, wrap_loader):
    model, optimizer = build_model()
    images = {"image": ImageTransform(SIDE, crop="random", horizontal_flip=True)}
    loader = ParquetLoader(paths, BATCH_SIZE, shuffle=True, drop_last=True, images=images)
    SupervisedRunner(model, DEVICE, input_key="image", input_target_key="label").train(
        loaders={"train": wrap_loader(loader)},
        criterion=CRITERION,
        optimizer=optimizer,
        precision="bf16",
        num_epochs=EPOCH_COUNT,
        compile=not IS_SMALL,
        cuda_graph=not IS_SMALL,
        verbose=False,
    )


def measure_images():
    paths = prepare_files("photos")
    with_opencv = partial(train_by_hand, paths, load_image=load_with_opencv)
    stacks = {
        OURS: partial(train_with_runner, paths),
        "DataLoader with Pillow": partial(train_by_hand, paths, load_image=load_with_pillow),
        "with simplejpeg and OpenCV": with_opencv,
        "the same, compiled": partial(with_opencv, compile_model=not IS_SMALL),
    }
    # No time limit: the workers of an abandoned DataLoader would go on into the next stack's turn.
    measurements = time_stacks(stacks, math.inf)
    rates = {name: x.batches_per_second * BATCH_SIZE for name, x in measurements.items()}
    yield Result("ResNet-18", "images/s", rates)
    wait_percent = 100 * measurements[OURS].data_wait_fraction
    yield Result("ResNet-18, waiting for data", "%", {OURS: wait_percent}, bound=2)
