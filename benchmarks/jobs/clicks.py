"""750,000 clicks at batch 256, into a model with six embeddings."""

from functools import partial

import numpy as np
import pyarrow.dataset as ds
import pyarrow.fs
import torch

import parquet_data
from harness import DATA, OURS
from io_petastorm_adaptor import ParquetLoader
from networks import Tabular, create_bare_loop, create_train_function

BATCH_SIZE = 256
WARM_UP_OPTIONS = {"files": 1}
STACKED = parquet_data.CLICK_COLUMNS | {"ids": parquet_data.CLICK_COLUMNS["ids"][: Tabular.tables]}


def write_data():
    return parquet_data.list_files(parquet_data.prepare_dataset("clicks"))


class PyarrowLoader:
    """Stacks and permutes each row group, while pyarrow's scanner reads ahead."""

    def __init__(self, paths, filesystem):
        self.paths, self.filesystem, self.rng = paths, filesystem, np.random.default_rng(0)

    def __iter__(self):
        files = ds.dataset(self.rng.permutation(self.paths).tolist(), filesystem=self.filesystem)
        for group in files.to_batches(columns=[*STACKED["dense"], *STACKED["ids"], "label"]):
            arrays = {key: np.stack([group[x] for x in STACKED[key]], 1) for key in STACKED}
            arrays["label"] = group["label"].to_numpy()
            order = self.rng.permutation(len(group))
            parts = [torch.from_numpy(x[order]).split(BATCH_SIZE) for x in arrays.values()]
            yield from (dict(zip(arrays, x, strict=True)) for x in zip(*parts, strict=True))


def create_our_loader(paths, filesystem):
    columns = STACKED | {"label": "label"}
    return ParquetLoader(paths, BATCH_SIZE, columns=columns, shuffle=True, filesystem=filesystem)


def stack(open_loader, prepare, *, files=3, bucket=None):
    paths, filesystem = [str(path) for path in write_data()[:files]], None
    if bucket:
        paths = [path.removeprefix(f"{DATA}/") for path in paths]
        filesystem = pyarrow.fs.S3FileSystem(
            anonymous=True, endpoint_override=bucket, scheme="http", region="us-east-1"
        )
    return partial(open_loader, paths, filesystem), prepare(Tabular())


STACKS = {
    OURS: partial(stack, create_our_loader, create_train_function),
    "ours, compiled": partial(
        stack, create_our_loader, partial(create_train_function, compile=True)
    ),
    "pyarrow and a bare loop": partial(stack, PyarrowLoader, create_bare_loop),
    "the same with torch.compile and fused AdamW": partial(
        stack, PyarrowLoader, partial(create_bare_loop, compile_loss=True, fused=True)
    ),
}
