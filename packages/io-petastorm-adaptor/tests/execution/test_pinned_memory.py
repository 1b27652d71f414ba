"""`pin_memory` and `request_pinned_memory`."""

import io
import pickle
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from parquet_files import collect_ids, write_columns, write_ids
from PIL import Image
from pinned_memory import FakePinnedAllocator, assert_pinned_and_equal

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._execution.chunk_converter import ChunkConverter

ROW_COUNT = 101


@pytest.fixture
def allocator(monkeypatch):
    return FakePinnedAllocator(monkeypatch)


def encode_png(height, value):
    Image.new("RGB", (4, height), (value, 0, 9)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rows = range(ROW_COUNT)
    columns = {
        "id": rows,
        "score": [row / 4 for row in rows],
        "text": [f"row {row}" for row in rows],
        "vector": [[row] * 9 for row in rows],
        "tokens": [[row] * (row % 4) for row in rows],
        "nested": [[[row] * (row % 3)] * (row % 2) for row in rows],
        "flags": [[True] * (row // 90) for row in rows],
        "struct": [{"flag": row % 2 == 0, "items": [row] * (row % 3)} for row in rows],
        "image": [encode_png(3, row) for row in rows],
        "photo": [encode_png(1 + row % 3, row) for row in rows],
    }
    return write_columns(tmp_path_factory.mktemp("pinning") / "data.parquet", columns, 20)


def convert_batch(batch, rng):
    matrix = batch["vector"] + int(rng.integers(100))
    return {"nested": [(matrix.T, "name"), {"scalar": matrix.sum()}], "id": batch["id"]}


OPTIONS = {
    "plain": {},
    "stacked": {"columns": {"stack": ["id", "score", "vector"]}},
    "padded": {"pad": {"tokens": -1, "nested": 7, "flags": False}},
    "padded_bfloat16": {"pad": {"tokens": 0.5}, "dtypes": {"tokens": torch.bfloat16}},
    "bfloat16": {"dtypes": dict.fromkeys(["score", "vector", "tokens"], torch.bfloat16)},
    "images": {"images": ["image", "photo"]},
    "padded_images": {"images": ["image", "photo"], "pad": {"photo": 0}},
    "bfloat16_images": {"images": ["image"], "dtypes": {"image": torch.bfloat16}},
    "map_cells": {
        "columns": {"stack": ["id", "score"], "tokens": "tokens"},
        "map_cells": {"score": lambda value, rng: rng.random(), "tokens": lambda value: value + 1},
    },
    "map_batches": {"map_batches": convert_batch},
    "transform": {"transform": lambda batch: (batch["id"], batch["vector"][:, :2], -batch["id"])},
    "cache": {"cache": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_every_tensor_is_pinned_and_unchanged(path, allocator, name, shuffle):
    options = OPTIONS[name] | {"shuffle": shuffle, "shuffle_bytes": 12_000}
    loader = ParquetLoader(path, 7, pin_memory=True, **options)
    assert_pinned_and_equal(loader, ParquetLoader(path, 7, **options))
    assert (threading.main_thread() in allocator.threads) == (name == "transform")


@pytest.mark.parametrize(
    ("pin_memory", "is_requested", "expected"),
    [(None, False, False), (None, True, True), (False, True, False), (True, False, True)],
)
def test_request_applies_only_to_the_default(path, allocator, pin_memory, is_requested, expected):
    loader = ParquetLoader(path, 50, columns=["id"], pin_memory=pin_memory)
    if is_requested:
        loader.request_pinned_memory()
    for one in (loader, pickle.loads(pickle.dumps(loader))):
        assert {batch["id"].is_pinned() for batch in one} == {expected}


def test_pin_memory_works_with_the_real_allocator_or_without_one(path):
    assert collect_ids(ParquetLoader(path, 7, pin_memory=True)) == list(range(ROW_COUNT))


def test_invalid_pin_memory_is_refused(path):
    with pytest.raises(TypeError, match="pin_memory must be True, False or None, not 'cuda'"):
        ParquetLoader(path, pin_memory="cuda")


def test_state_and_fingerprint_do_not_depend_on_pinning(path, allocator):
    pinned, pageable = (ParquetLoader(path, 7, shuffle=True, pin_memory=x) for x in (True, False))
    assert pinned.fingerprint() == pageable.fingerprint()
    assert collect_ids(islice(pinned, 5)) == collect_ids(islice(pageable, 5))
    state = pinned.state_dict()
    assert state == pageable.state_dict()
    for loader in (pinned, pageable):
        loader.load_state_dict(state)
    assert_pinned_and_equal(pinned, pageable)


def test_transform_keeps_torch_views_and_copies_numpy_views(path, allocator):
    def create_views(batch):
        return batch["id"].data_ptr(), batch["id"][:2], torch.from_numpy(batch["id"].numpy())

    loader = ParquetLoader(path, 7, transform=create_views, pin_memory=True)
    address, torch_view, numpy_view = next(iter(loader))
    assert torch_view.data_ptr() == address != numpy_view.data_ptr()
    assert numpy_view.is_pinned()


def test_batches_share_allocations_but_not_version_counters(tmp_path, allocator):
    loader = ParquetLoader(write_ids(tmp_path, [[10_000]]), 10, pin_memory=True)
    tensors = [batch["id"] for batch in loader]
    assert len(allocator.sizes) < len(tensors) / 100
    weight = torch.ones(10, requires_grad=True)
    loss = (weight * tensors[1]).sum()
    tensors[2].zero_()
    loss.backward()
    assert np.array_equal(weight.grad, range(10, 20))


def test_finished_batches_are_delivered_while_a_later_window_is_awaited(
    tmp_path, allocator, monkeypatch
):
    may_continue, timeouts, convert = threading.Event(), [], ChunkConverter.convert

    def delay_later_windows(converter, file_index, batch):
        if batch["id"][0].as_py() >= 100_000:
            timeouts.append(not may_continue.wait(30))
        return convert(converter, file_index, batch)

    monkeypatch.setattr(ChunkConverter, "convert", delay_later_windows)
    options = {"shuffle_bytes": 800_000, "num_threads": 8, "pin_memory": True}
    batches = iter(ParquetLoader(write_ids(tmp_path, [[100_000] * 3]), 10_000, **options))
    first_window = collect_ids(islice(batches, 10))
    may_continue.set()
    assert first_window + collect_ids(batches) == list(range(300_000))
    assert set(timeouts) == {False}
