"""Packing and bucketing beside TRL, Grain and LitData, and tokenising beside the tokeniser alone.

Each packer starts from token ids in Parquet and ends with shuffled batches of ids and positions.
The peers get the file as one pyarrow table, which is faster than their own Parquet sources. They
truncate a document that is longer than a row, so the data has none.
"""

from collections import deque
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collation_facade import BucketedLoader, PackedLoader
from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import ParquetLoader
from source_text import prepare_text_and_tokenizer

LENGTH, BATCH_SIZE, MAX_TOKENS = 2048, 8, 16384
DATA_DIRECTORY = DATA / "packing"


def prepare_documents(count, mean):
    """Return a file of documents of log-normal length, and their token count."""
    path = DATA_DIRECTORY / f"{count}-of-{mean}.parquet"
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(mean) - 0.4, 1.0, count).astype("i4").clip(8, LENGTH)
    if not path.exists():
        values = (rng.zipf(1.1, lengths.sum()) % 50_000).astype("i4")
        ids = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype("i4"), values)
        DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"input_ids": ids}), path, row_group_size=1_000_000 // mean)
    return path, int(lengths.sum())


def pack_with_ours(path):
    packed = PackedLoader(ParquetLoader(path, 256, shuffle=True), LENGTH, BATCH_SIZE)
    return (batch["input_ids"] for batch in packed)


def pack_rows_with_trl(path):
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    table = datasets.Dataset(pq.read_table(path), fingerprint="documents")
    return pack_dataset(table, LENGTH, "bfd")


def pack_with_trl(path):
    """Pack with TRL, and collate with NumPy, which is faster than TRL's collator."""
    rows = pack_rows_with_trl(path).shuffle(seed=0).with_format("arrow")
    for batch in rows.iter(BATCH_SIZE):
        ids, positions = np.zeros((2, len(batch), LENGTH), np.int64)
        for number, (row, lengths) in enumerate(zip(*batch.columns, strict=True)):
            ids[number, : len(row)] = row.values.to_numpy()
            positions[number, : len(row)] = np.concatenate(list(map(np.arange, lengths.as_py())))
        yield ids


def read_arrays(path):
    return [{"input_ids": ids} for ids in pq.read_table(path)["input_ids"].to_numpy()]


def pack_with_grain(path):
    import grain

    rows = grain.MapDataset.source(read_arrays(path)).shuffle(seed=0)
    rows = rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packed = grain.experimental.BestFitPackIterDataset(
        rows, length_struct={"input_ids": LENGTH}, num_packing_bins=1000
    )
    return (batch["input_ids"] for batch in packed.batch(BATCH_SIZE))


def pack_with_litdata(path):
    from litdata import Pipeline

    pipeline = Pipeline.from_dataset(read_arrays(path), num_lanes=1)
    packed = pipeline.pack(LENGTH, strategy="best_fit").batch(BATCH_SIZE)
    return (batch["input_ids"] for batch in packed)


def time_packers(count, mean, others):
    path, tokens = prepare_documents(count, mean)
    packers, rows = {OURS: pack_with_ours, "TRL bfd": pack_with_trl, **others}, {}

    def run(name):
        rows[name] = sum(map(len, packers[name](path)))

    contenders = {name: partial(run, name) for name in packers}
    seconds = time_contenders(
        contenders | {"TRL bfd, rows only": partial(pack_rows_with_trl, path)}
    )
    rates = {name: tokens / 1e6 / each for name, each in seconds.items()}
    title = f"Packing {count:,} documents of about {mean} tokens"

    def select_rates(*peers):
        return {name: rates[name] for name in (OURS, *peers)}

    yield Result(title, "M tokens/s", select_rates("TRL bfd"), target=2)
    yield Result(
        f"{title}, TRL making no batches", "M tokens/s", select_rates("TRL bfd, rows only")
    )
    if others:
        yield Result(f"{title}, streaming peers", "M tokens/s", select_rates(*others), target=5)
    padding = {name: 100 - 100 * tokens / (LENGTH * each) for name, each in rows.items()}
    yield Result(f"{title}, padding", "%", padding, bound=0.5)


def measure_packing():
    yield from time_packers(20_000, 500, {"Grain": pack_with_grain, "LitData": pack_with_litdata})


def measure_packing_other_sizes():
    yield from time_packers(2_000, 500, {})
    yield from time_packers(100_000, 500, {})
    yield from time_packers(100_000, 60, {})


def measure_bucketing():
    path, tokens = prepare_documents(20_000, 500)
    padded = {}

    def run():
        bucketed = BucketedLoader(ParquetLoader(path, 256, shuffle=True), MAX_TOKENS)
        padded[OURS] = sum(batch["input_ids"].numel() for batch in bucketed)

    yield Result(
        "Bucketing", "M tokens/s", {OURS: tokens / 1e6 / time_contenders({OURS: run})[OURS]}
    )
    plain = ParquetLoader(path, 32, shuffle=True, pad={"input_ids": 0})
    padded["batches of 32"] = sum(batch["input_ids"].numel() for batch in plain)
    padding = {name: 100 - 100 * tokens / size for name, size in padded.items()}
    yield Result("Bucketing, padding", "%", padding, bound=5)


def measure_tokenising():
    path, tokeniser = prepare_text_and_tokenizer(50)
    texts = pq.read_table(path)["text"].to_pylist()

    def tokenize_batch(batch, rng=None):
        return {"input_ids": [each.ids for each in tokeniser.encode_batch_fast(batch["text"])]}

    def run_tokenizer():
        return (tokenize_batch({"text": texts[at : at + 256]}) for at in range(0, len(texts), 256))

    def create_loader():
        return ParquetLoader(path, 256, shuffle=True, map_batches=tokenize_batch)

    tokens = sum(len(ids) for batch in run_tokenizer() for ids in batch["input_ids"])
    seconds = time_contenders(
        {
            "the tokeniser alone": lambda: deque(run_tokenizer(), 0),
            "map_batches": lambda: deque(create_loader(), 0),
            "map_batches and packing": lambda: deque(
                PackedLoader(create_loader(), LENGTH, BATCH_SIZE), 0
            ),
        }
    )
    peer = {"the tokeniser alone": tokens / 1e6 / seconds.pop("the tokeniser alone")}
    for name, each in seconds.items():
        yield Result(f"Raw text, {name}", "M tokens/s", {OURS: tokens / 1e6 / each, **peer}, 0.85)


if __name__ == "__main__":
    main(measure_packing, measure_packing_other_sizes, measure_bucketing, measure_tokenising)
