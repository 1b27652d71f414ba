"""Train on JPEGs of mixed sizes with random crops.

The images stay encoded until a batch is due. Then the loader's threads decode and crop them, with
random numbers derived from the seed, the epoch and the row, so a resumed run sees the same crops.
"""

import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn

from core_runner import SupervisedRunner
from io_petastorm_adaptor import ImageTransform, ParquetLoader

SIDE = 24


def write_images(path: Path, row_count: int, seed: int) -> None:
    """Write noisy horizontal (label 0) or vertical (label 1) stripes, 32 to 96 pixels a side."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 2, row_count)
    files = []
    for label in labels:
        shape = rng.integers(32, 97, 2)
        stripes = np.sin(np.indices(shape)[label] * rng.uniform(0.5, 1.5))
        pixels = 128 + stripes[..., None] * rng.uniform(30, 80, 3) + rng.normal(0, 15, (*shape, 3))
        file = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG")
        files.append(file.getvalue())
    pq.write_table(pa.table({"image": files, "label": labels}), path, row_group_size=128)


def to_model_inputs(batch: dict) -> dict:
    """Convert uint8 `[rows, height, width, 3]` to floats with the channels first."""
    return {"features": batch["image"].permute(0, 3, 1, 2) / 127.5 - 1, "targets": batch["label"]}


def create_loader(path: Path, image_transform: ImageTransform, *, shuffle: bool) -> ParquetLoader:
    return ParquetLoader(
        path,
        batch_size=32,
        shuffle=shuffle,
        images={"image": image_transform},
        transform=to_model_inputs,
    )


def main(directory: Path) -> None:
    write_images(directory / "train.parquet", 1024, seed=0)
    write_images(directory / "valid.parquet", 256, seed=1)
    random_crop = ImageTransform(SIDE, crop="random", scale=(0.1, 0.4), horizontal_flip=True)
    center_crop = ImageTransform(SIDE, crop_fraction=0.5)
    train = create_loader(directory / "train.parquet", random_crop, shuffle=True)
    valid = create_loader(directory / "valid.parquet", center_crop, shuffle=False)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    runner = SupervisedRunner(model)
    runner.train(
        loaders={"train": train, "valid": valid},
        criterion=nn.CrossEntropyLoss(),
        optimizer=torch.optim.Adam(model.parameters(), lr=0.02),
        metrics={"accuracy": lambda logits, labels: (logits.argmax(1) == labels).float()},
        num_epochs=3,
    )
    accuracy = runner.epoch_metrics["valid"]["accuracy"]
    print(f"validation accuracy {accuracy:.1%}")
    if accuracy < 0.9:
        raise SystemExit("the model should classify at least 90% of the stripes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
