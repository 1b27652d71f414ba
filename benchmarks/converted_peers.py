"""LitData, MosaicML Streaming and Lance, which read a copy of the data in their own format.

Reading one row at a time would be far slower, so each reads blocks of `BLOCK_ROWS` rows in random
order. Threads then permute the rows of each block, as the Parquet peers do with a row group. The
copies are uncompressed, and hold the batches' dtypes. Each library is imported only when called.
"""

import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, count
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

BLOCK_ROWS = 65_536
SHARD_BYTES = 64 << 20
THREAD_COUNT = pa.cpu_count()

Block = dict[str, np.ndarray]


class Format(NamedTuple):
    """`open` takes the copy's path, and returns a function that reads one epoch."""

    write: Callable[[Iterator[Block], Path], None]
    open: Callable[[Path], Callable[[], Iterable[Block]]]


def write_litdata(blocks: Iterator[Block], directory: Path) -> None:
    from litdata.streaming import Cache  # `optimize` would add the start of its processes.

    cache = Cache(str(directory), chunk_bytes=SHARD_BYTES)
    for index, block in enumerate(blocks):
        cache[index] = block
    cache.done()
    cache.merge()


def open_litdata(directory: Path) -> Callable[[], Iterable[Block]]:
    from litdata import StreamingDataset

    return partial(iter, StreamingDataset(str(directory), shuffle=True))


def import_streaming() -> ModuleType:
    sys.modules["streaming.vision"] = ModuleType("vision")  # It is unused, and needs torchvision.
    import streaming

    return streaming


def write_streaming(blocks: Iterator[Block], directory: Path) -> None:
    first = next(blocks)
    columns = {name: f"ndarray:{values.dtype}" for name, values in first.items()}
    options = {"out": str(directory), "columns": columns, "size_limit": SHARD_BYTES}
    with import_streaming().MDSWriter(**options) as writer:
        for block in chain([first], blocks):
            writer.write(block)


def open_streaming(directory: Path) -> Callable[[], Iterable[Block]]:
    dataset = import_streaming().StreamingDataset(local=str(directory), shuffle=True, batch_size=1)
    return partial(iter, dataset)


def write_lance(blocks: Iterator[Block], directory: Path) -> None:
    import lance

    def to_arrow(values: np.ndarray) -> pa.Array:
        flat = pa.array(values.ravel())
        return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, len(values[0]))

    batches = (pa.record_batch({k: to_arrow(v) for k, v in block.items()}) for block in blocks)
    first = next(batches)
    lance.write_dataset(chain([first], batches), directory, first.schema)


def open_lance(location: Path | str, **storage_options: str) -> Callable[[], Iterable[Block]]:
    import lance
    from lance.sampler import ShardedBatchSampler

    def to_numpy(array: pa.Array) -> np.ndarray:
        if isinstance(array, pa.FixedSizeListArray):
            return array.flatten().to_numpy().reshape(len(array), -1)
        return array.to_numpy()

    dataset, seeds = lance.dataset(location, storage_options=storage_options), count()

    def read_epoch() -> Iterator[Block]:
        sampler = ShardedBatchSampler(0, 1, randomize=True, seed=next(seeds))
        for batch in sampler(dataset, batch_size=BLOCK_ROWS):
            yield dict(zip(batch.schema.names, map(to_numpy, batch.columns), strict=True))

    return read_epoch


FORMATS = {
    "LitData": Format(write_litdata, open_litdata),
    "MosaicML Streaming": Format(write_streaming, open_streaming),
    "Lance": Format(write_lance, open_lance),
}


def convert_batches(name: str, batches: Iterable[dict], directory: Path) -> None:
    """Write `batches` of `BLOCK_ROWS` rows to `directory`, in the format `name`."""
    unfinished = directory.with_name(f"_{directory.name}")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    blocks = ({key: values.numpy() for key, values in batch.items()} for batch in batches)
    FORMATS[name].write(blocks, unfinished)
    unfinished.rename(directory)


def iter_batches(read_epoch: Callable[[], Iterable[Block]], batch_size: int) -> Iterator[dict]:
    """Permute the rows of each block, one block ahead for each thread, and split them."""

    def permute_rows(seed: int, block: Block) -> Block:
        order = np.random.default_rng(seed).permutation(len(next(iter(block.values()))))
        return {name: values.take(order, 0) for name, values in block.items()}

    def split_rows(values: np.ndarray) -> Iterator[torch.Tensor]:
        """This is faster than `Tensor.split`."""
        stop = len(values) // batch_size * batch_size
        full_batches = values[:stop].reshape(-1, batch_size, *values.shape[1:])
        return map(torch.from_numpy, chain(full_batches, [values[stop:]] * (stop < len(values))))

    def split_block(block: Block) -> Iterator[dict]:
        columns = map(split_rows, block.values())
        return (dict(zip(block, row, strict=True)) for row in zip(*columns, strict=True))

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        pending = deque()
        for seed, block in enumerate(read_epoch()):
            pending.append(pool.submit(permute_rows, seed, block))
            if len(pending) > THREAD_COUNT:
                yield from split_block(pending.popleft().result())
        for task in pending:
            yield from split_block(task.result())
