"""`map_rows`."""

import itertools
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
import torch
from parquet_files import collect_rows, read_single_batch, to_rows, write_columns
from petastorm_files import encode_image

from io_petastorm_adaptor import Downsampler, Encoder, ImageTransform, ParquetLoader, Vocabulary

PNG = encode_image(np.arange(64, dtype=np.uint8).reshape(8, 8), "PNG")


def add_noise(row, rng):
    return {"id": row["id"], "pixels": row["image"][..., 0], "noise": rng.random() + torch.rand(1)}


@pytest.fixture(scope="module")
def create_loader(tmp_path_factory):
    columns = {"id": range(20), "image": [PNG] * 20}
    path = write_columns(tmp_path_factory.mktemp("rows") / "a.parquet", columns, 6)

    def create_loader(batch_size=4, size=2, **options):
        images = {"image": ImageTransform(size, crop="random")}
        options = {"shuffle": True, "map_rows": add_noise} | options
        return ParquetLoader(path, batch_size, images=images, **options)

    return create_loader


def collect_by_id(*loaders):
    return {row["id"]: row for loader in loaders for row in collect_rows(loader)}


def test_results_depend_only_on_seed_epoch_and_row(create_loader):
    loader = create_loader()
    expected = collect_by_id(loader)
    assert len({row["noise"][0] for row in expected.values()}) == 20
    assert collect_by_id(create_loader(7, shuffle=False, num_threads=3, cache=True)) == expected
    assert collect_by_id(*(create_loader(shard=(rank, 2)) for rank in range(2))) == expected
    assert collect_by_id(pickle.loads(pickle.dumps(create_loader()))) == expected
    assert all(row != expected[row_id] for row_id, row in collect_by_id(loader).items())


def test_preprocessor_is_refused():
    with pytest.raises(ValueError, match="map_rows"):
        ParquetLoader(pa.table({"x": [1]}), map_rows=lambda row: row).create_preprocessor()


def test_resume_is_exact(create_loader):
    loader, resumed = create_loader(), create_loader()
    head = list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert collect_rows([*head, *resumed]) == collect_rows(create_loader())


def test_result_shapes_follow_size_function(create_loader):
    loader = create_loader(size=lambda epoch: 2 + epoch)
    assert [next(iter(loader))["pixels"].shape for _ in range(2)] == [(4, 2, 2), (4, 3, 3)]


def test_function_runs_between_map_cells_and_map_batches_with_its_own_generator():
    batch = read_single_batch(
        pa.table({"x": [0.0] * 3}),
        map_cells={"x": lambda value, rng: rng.random()},
        map_rows=lambda row, rng: {"difference": row["x"] - rng.random()},
        map_batches=lambda batch: batch["difference"].tolist(),
    )
    assert len({0, *batch}) == 4


def test_row_has_decoded_values_of_their_stored_lengths():
    table = pa.table(
        {
            "n": [1, None],
            "tags": [["a"], ["b", "a"]],
            "vector": [[1.0], [2.0]],
            "objects": [{"ids": [1], "boxes": [[1, 2]]}, {"ids": [], "boxes": []}],
        }
    )
    encoder, rows = Encoder({"tags": Vocabulary()}).fit(table), {}

    def record_row(row):
        rows[int(row["n"])] = row
        return {"n": row["n"]}

    columns = {name: name for name in table.column_names} | {"stack": ["n", "vector"]}
    options = {"columns": columns, "fill_nulls": {"n": -1}, "encode": encoder}
    assert read_single_batch(table, map_rows=record_row, **options)["n"].tolist() == [1, -1]
    assert rows[-1]["tags"].tolist() == to_rows(read_single_batch(table, **options)["tags"])[1]
    assert (rows[-1]["vector"].tolist(), rows[-1]["stack"].tolist()) == ([2], [-1, 2])
    assert (rows[1]["objects"]["ids"].tolist(), rows[1]["objects"]["boxes"]) == ([1], [[1, 2]])


def test_options_apply_to_result_keys():
    def expand_row(row):
        items = row["x"]
        return {"x": items, "copy": items, "boxes": np.ones((len(items), 4)), "text": "a"}

    options = {"pad": {"x": 0}, "dtypes": {"x": torch.int8}, "map_rows": expand_row}
    batch = read_single_batch(pa.table({"x": [[1], [2, 3]]}), **options)
    assert (batch["x"].dtype, batch["x"].tolist()) == (torch.int8, [[1, 0], [2, 3]])
    assert (batch["x_lengths"].tolist(), to_rows(batch["copy"])) == ([1, 2], [[1], [2, 3]])
    assert ([len(boxes) for boxes in batch["boxes"]], batch["text"]) == ([1, 2], ["a", "a"])


def test_late_shape_error_gives_working_hint():
    table = pa.table({"n": [1] * 50 + [2]})
    options = {"map_rows": lambda row: {"boxes": np.ones((row["n"], 4))}}
    with pytest.raises(ValueError, match=r"map_rows of .*, row 50: the key 'boxes'.*ragged"):
        read_single_batch(table, **options)
    assert read_single_batch(table, ragged=["boxes"], **options)["boxes"][50].shape == (2, 4)


def test_sampler_weights_bypass_function():
    sampler = Downsampler("y", {0: 0.5}, weight_key="weight")
    table = pa.table({"y": [0, 0, 1]})
    batch = read_single_batch(table, row_sampler=sampler, map_rows=lambda row: {"n": len(row)})
    assert to_rows(batch) == [{"n": 1, "weight": 2}, {"n": 1, "weight": 1}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map_rows": "flip"}, "must be a function"),
        ({"map_rows": lambda row: [row]}, "must return a dict"),
        ({"map_rows": lambda row: {"y": random.random()}}, "map_rows gave two results"),
        ({"map_rows": lambda row: {"y": [1]}, "pad": {"x": 0}}, r"pad names 'x'.*\['y'\]"),
        ({"map_rows": lambda row: {"y": 1}, "ragged": ["z"]}, r"ragged names 'z'.*\['y'\]"),
        ({"map_rows": lambda row: row, "group_by": "x"}, "map_rows.*group_by"),
        ({"map_rows": dict, "columns": {"s": ["x"]}, "map_cells": {"x": abs}}, "stack"),
    ],
)
def test_invalid_use_raises_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ParquetLoader(pa.table({"x": [1, 2]}), **options)


@pytest.mark.parametrize(
    ("function", "error_class", "message"),
    [
        (lambda row: {"y": 1 / (int(row["x"]) - 40)}, ZeroDivisionError, "map_rows of .*, row 40"),
        (lambda row: {"y": row["missing"]}, KeyError, "map_rows of .*, row 0.*missing"),
        (lambda row: {"y" if row["x"] < 40 else "z": 1}, ValueError, "row 40.*same keys"),
    ],
)
def test_function_error_names_row(function, error_class, message):
    with pytest.raises(error_class, match=message):
        read_single_batch(pa.table({"x": range(41)}), map_rows=function, max_skipped_rows=5)
