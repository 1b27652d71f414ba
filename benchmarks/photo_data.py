"""Synthetic photographs for the image benchmarks, and their torchvision baseline."""

import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from harness import DATA

SIDE = 224
CLASS_COUNT = 10
IMAGENET_SIZES = [(500, 375), (375, 500), (500, 333), (480, 360)]
# The sizes of the photos, how many there are, how many are distinct, and the noise level.
DATASETS = {
    "imagenet-sized": (IMAGENET_SIZES, 3000, 100, 14),
    "imagenet-sized-1024": (IMAGENET_SIZES, 1024, 100, 14),
    "imagenet-sized-2500": (IMAGENET_SIZES, 2500, 100, 14),
    "12-megapixel": ([(4000, 3000), (3000, 4000)], 128, 4, 4),
}


def encode_photo(rng, width=500, height=375, noise=14):
    """Return a JPEG of a texture with noise. By default it has about 110 KB, as in ImageNet."""
    texture = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8))
    pixels = np.asarray(texture.resize((width, height))) + rng.normal(0, noise, (height, width, 1))
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return file.getvalue()


def prepare_photos(name, row_group_size=100):
    """Write a dataset once, by default with the Hugging Face Hub's row groups. Return its path."""
    path = DATA / "photos" / f"{name}.parquet"
    if not path.exists():
        sizes, row_count, distinct_count, noise = DATASETS[name]
        rng = np.random.default_rng(0)
        photos = [encode_photo(rng, *sizes[i % len(sizes)], noise) for i in range(distinct_count)]
        images = [photos[index % distinct_count] for index in range(row_count)]
        table = pa.table({"image": images, "label": np.arange(row_count) % CLASS_COUNT})
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path.with_suffix(".tmp"), row_group_size, use_dictionary=False)
        path.with_suffix(".tmp").rename(path)
    return path


class PhotoDataset(Dataset):
    """Holds all JPEG files in memory, and decodes them with Pillow."""

    def __init__(self, path, transform):
        self.rows, self.transform = pq.read_table(path).to_pylist(), transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row | {"image": self.transform(Image.open(io.BytesIO(row["image"])).convert("RGB"))}


def create_torchvision_transform(crop):
    """Return torchvision's counterpart of an `ImageTransform`, with uint8 output."""
    from torchvision.transforms import v2

    if crop == "random":
        return v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    return v2.Compose([v2.Resize(256), v2.CenterCrop(SIDE), v2.PILToTensor()])


def create_torchvision_loader(path, batch_size, crop):
    """Return a shuffled `DataLoader` with one persistent worker per core."""
    return DataLoader(
        PhotoDataset(path, create_torchvision_transform(crop)),
        batch_size,
        shuffle=True,
        num_workers=len(os.sched_getaffinity(0)),
        persistent_workers=True,
    )
