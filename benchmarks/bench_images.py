"""JPEGs to uint8 crops of 224 pixels, against `DataLoader` with torchvision and a worker per core.

Both loaders are built before the timing. The peer holds all files in memory, and ours reads them
from Parquet in each pass. Each figure is the best of three interleaved, shuffled passes, or of
two for large photos.
"""

import os
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow.parquet as pq
import simplejpeg
from PIL import Image

from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import ImageTransform, ParquetLoader
from photo_data import (
    SIDE,
    create_torchvision_loader,
    create_torchvision_transform,
    prepare_photos,
)

TRANSFORMS = {
    "random": ImageTransform(SIDE, crop="random", horizontal_flip=True),
    "center": ImageTransform(SIDE, crop_fraction=SIDE / 256),
}


def create_passes(path, batch_size, crop, **options):
    """Return a function for each loader that runs one pass."""
    options = {"images": {"image": TRANSFORMS[crop]}} | options
    loaders = {
        "DataLoader": create_torchvision_loader(path, batch_size, crop),
        OURS: ParquetLoader(path, batch_size, shuffle=True, **options),
    }
    return {name: partial(deque, loader, 0) for name, loader in loaders.items()}


def create_threaded_pass(function, path):
    """Return a pass that only calls `function` on files in memory, in a thread per core."""
    files = pq.read_table(path)["image"].to_pylist()

    def run_pass():
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            deque(pool.map(function, files), 0)

    return run_pass


def compare_passes(title, path, passes, target, rounds=3, *, warm_up=True):
    """Yield a row against `DataLoader`, and one without a target against any other contender."""
    if warm_up:  # Start the workers, and fill the cache if there is one.
        time_contenders({name: passes[name] for name in ("DataLoader", OURS)}, rounds=1)
    row_count, seconds = pq.read_metadata(path).num_rows, time_contenders(passes, rounds=rounds)
    for peer in [name for name in passes if name != OURS]:
        rates = {name: row_count / seconds[name] for name in (peer, OURS)}
        if peer == "DataLoader":
            yield Result(title, "images/s", rates, target)
        else:
            yield Result(f"{title}, against the limit", "images/s", rates, 0)


def measure_random_crops():
    path = prepare_photos("imagenet-sized")
    passes = create_passes(path, 128, "random")
    yield from compare_passes("ImageNet-sized, random crops", path, passes, 1.5)


def measure_large_photos():
    path = prepare_photos("12-megapixel")
    passes = create_passes(path, 16, "center")
    decode_smallest = partial(simplejpeg.decode_jpeg, min_height=1, min_width=1)
    passes["decoding alone"] = create_threaded_pass(decode_smallest, path)
    yield from compare_passes("12 megapixels, centre crops", path, passes, 3, 2, warm_up=False)


def measure_cached_epochs():
    title = "ImageNet-sized, random crops, later epochs with cache_directory"
    path = prepare_photos("imagenet-sized")
    with tempfile.TemporaryDirectory(dir=DATA) as directory:
        passes = create_passes(path, 128, "random", cache_directory=directory)
        yield from compare_passes(title, path, passes, 5)


def measure_map_cells():
    path, transform = prepare_photos("imagenet-sized-1024"), create_torchvision_transform("random")
    passes = create_passes(path, 128, "random", images=["image"], map_cells={"image": transform})
    passes["unseeded threads"] = create_threaded_pass(
        lambda file: transform(Image.fromarray(simplejpeg.decode_jpeg(file))), path
    )
    yield from compare_passes("ImageNet-sized, torchvision in map_cells", path, passes, 1)


if __name__ == "__main__":
    main(measure_random_crops, measure_large_photos, measure_cached_epochs, measure_map_cells)
