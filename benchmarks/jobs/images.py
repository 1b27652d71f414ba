"""1,024 ImageNet-sized JPEGs, with random resized crops, at batch 64 into a small network."""

from functools import partial

from torch import nn

from harness import OURS
from io_petastorm_adaptor import ImageTransform, ParquetLoader
from networks import create_bare_loop, create_train_function
from photo_data import CLASS_COUNT, SIDE, create_torchvision_loader, prepare_photos

BATCH_SIZE = 64


def write_data():
    return prepare_photos("imagenet-sized-1024")


class Classifier(nn.Sequential):
    inputs = ("image",)

    def __init__(self, *, is_channels_last):
        convolutions = nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASS_COUNT)
        super().__init__(*convolutions, *head)
        self.is_channels_last = is_channels_last

    def forward(self, image):
        return super().forward((image.movedim(3, 1) if self.is_channels_last else image) / 255)


def create_our_stack():
    images = {"image": ImageTransform(SIDE, crop="random", horizontal_flip=True)}
    open_data = partial(ParquetLoader, write_data(), BATCH_SIZE, images=images, shuffle=True)
    return open_data, create_train_function(Classifier(is_channels_last=True))


def create_baseline_stack():
    import torchvision  # noqa: F401 (imports are not timed)

    open_data = partial(create_torchvision_loader, write_data(), BATCH_SIZE, "random")
    return open_data, create_bare_loop(Classifier(is_channels_last=False))


STACKS = {
    OURS: create_our_stack,
    "DataLoader with torchvision, a worker per core, and a bare loop": create_baseline_stack,
}
