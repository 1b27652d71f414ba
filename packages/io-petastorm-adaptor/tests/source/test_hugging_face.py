"""A `datasets.Dataset` as the source."""

import gc
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from parquet_files import collect_ids, collect_rows

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._sources import hugging_face

datasets = pytest.importorskip("datasets")


def create_dataset(row_count=50):
    messages = [[{"role": "user", "content": str(row)}] for row in range(row_count)]
    tokens = [[row] * (row % 4) for row in range(row_count)]
    return datasets.Dataset.from_dict(
        {"id": range(row_count), "tokens": tokens, "messages": messages}
    )


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory):
    """Return 200 MB of memory-mapped rows."""
    path = tmp_path_factory.mktemp("dataset") / "data.arrow"
    schema = pa.schema({"id": pa.int64(), "payload": pa.binary()})
    rng = np.random.default_rng(0)
    with pa.ipc.new_stream(str(path), schema) as writer:
        for start in range(0, 50_000, 1000):
            payloads = [rng.bytes(4000) for _ in range(1000)]
            writer.write(pa.record_batch([pa.array(range(start, start + 1000)), payloads], schema))
    return datasets.Dataset.from_file(str(path))


@pytest.mark.parametrize(
    "select",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.shuffle(seed=1).select(range(20)),
        lambda dataset: dataset.filter(lambda row: row["id"] % 3 == 0).shard(2, 1),
        lambda dataset: dataset.select([4, 4, 2]).rename_column("tokens", "ids"),
        lambda dataset: dataset.with_format("numpy", columns=["id"]),
    ],
)
def test_dataset_gives_same_rows_as_its_parquet_export(tmp_path, select):
    dataset = select(create_dataset())
    dataset.select_columns(dataset.format["columns"]).to_parquet(tmp_path / "data.parquet")
    loader = pickle.loads(pickle.dumps(ParquetLoader(dataset, 8)))
    assert collect_ids(loader) == list(dataset["id"])
    assert collect_rows(loader) == collect_rows(ParquetLoader(tmp_path / "data.parquet", 8))


def test_shuffled_rows_of_several_batches_equal_the_flattened_dataset():
    parts = [create_dataset(row_count) for row_count in (7, 30, 1, 12)]
    dataset = datasets.concatenate_datasets(parts).shuffle(seed=0).select([*range(40), 3, 3])
    loader, flattened = (ParquetLoader(one, 8) for one in (dataset, dataset.flatten_indices()))
    assert collect_rows(loader) == collect_rows(flattened)
    assert loader.fingerprint() == flattened.fingerprint()


@pytest.mark.parametrize("indices", [range(100), range(99, -1, -1)])
def test_rows_far_larger_than_the_mean_are_divided_among_files(monkeypatch, indices):
    monkeypatch.setattr("io_petastorm_adaptor._sources.hugging_face._MAX_FILE_BYTES", 3000)
    dataset = datasets.Dataset.from_dict(
        {"id": range(100), "text": ["x" * 4000, *["y" * 900] * 99]}
    )
    loader = ParquetLoader(dataset.select(indices), 8)
    assert collect_ids(loader) == list(indices)
    assert loader.fingerprint()["rows"]["files"] >= 34


@pytest.mark.slow
def test_resume_on_other_ranks_delivers_each_row_once(large_dataset):
    def create_loader(shard):
        selection = large_dataset.select(range(0, 20_000, 2))
        return ParquetLoader(selection, 100, columns=["id"], shuffle=True, shard=shard)

    ids, states = [], []
    for rank in range(2):
        loader = create_loader((rank, 2))
        ids += collect_ids(islice(loader, 7))
        states.append(loader.state_dict())
    loader = create_loader((0, 1))
    loader.load_sharded_state(states)
    assert sorted(ids + collect_ids(loader)) == list(range(0, 20_000, 2))


def test_resume_continues_exactly_and_refuses_another_order():
    loader = ParquetLoader(create_dataset(), 8, shuffle=True)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    resumed = ParquetLoader(create_dataset(), 8, shuffle=True)
    resumed.load_state_dict(state)
    assert collect_ids(resumed) == collect_ids(batches)
    with pytest.raises(ValueError, match="other rows or another order"):
        ParquetLoader(create_dataset().shuffle(seed=0), 8, shuffle=True).load_state_dict(state)


def test_loader_holds_no_copy_of_the_rows(large_dataset):
    gc.collect()
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        loader = ParquetLoader(large_dataset, 100, columns=["id"])
        python_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert python_bytes + pa.total_allocated_bytes() - arrow_bytes < 20 << 20
    assert collect_ids(loader) == list(range(50_000))


def test_concurrent_reads_serialize_a_file_once(large_dataset, monkeypatch):
    snapshot = hugging_face.HuggingFaceSource(large_dataset.select(range(1000))).get_snapshot()
    row_counts, serialize_table = [], hugging_face.serialize_table

    def record_table(table):
        row_counts.append(len(table))
        return serialize_table(table)

    monkeypatch.setattr(hugging_face, "serialize_table", record_table)
    with ThreadPoolExecutor(4) as pool:
        prefixes = pool.map(lambda file: snapshot.storage.read(file, 0, 4), snapshot.files * 4)
    assert list(map(bytes, prefixes)) == [b"PAR1"] * 4
    assert row_counts == [1000]


def test_serialized_files_are_freed_without_a_garbage_collection():
    snapshot = hugging_face.HuggingFaceSource(create_dataset()).get_snapshot()
    snapshot.storage.read(snapshot.files[0], 0, 4)
    storage = weakref.ref(snapshot.storage)
    del snapshot
    assert storage() is None


def test_dataset_dict_needs_a_split_name():
    splits = create_dataset().train_test_split(10, seed=0)
    assert collect_ids(ParquetLoader(splits, 8, split="test")) == list(splits["test"]["id"])
    with pytest.raises(ValueError, match=r"one of \['train', 'test'\], got None"):
        ParquetLoader(splits)


def test_transform_and_streaming_are_refused():
    with pytest.raises(ValueError, match=r"with_format\(None\)"):
        ParquetLoader(create_dataset().with_transform(dict))
    with pytest.raises(TypeError, match="without streaming=True"):
        ParquetLoader(create_dataset().to_iterable_dataset())


@pytest.mark.parametrize(("name", "builder"), [("a.jsonl", "json"), ("a.CSV", "csv")])
def test_other_file_format_raises_with_load_dataset_call(tmp_path, name, builder):
    (tmp_path / name).write_text("1\n")
    with pytest.raises(ValueError, match=f"load_dataset\\('{builder}'"):
        ParquetLoader(tmp_path / name)
