"""Errors about undecodable rows, and `max_skipped_rows`."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
from parquet_files import collect_ids, collect_rows, to_rows, write_columns
from petastorm_files import encode_image, encode_npy, pickle_schema, write_dataset

from io_petastorm_adaptor import ImageTransform, ParquetLoader

JPEG = encode_image(np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8), "JPEG")
CORRUPT_IDS = [0, 7, 8, 23]
IMAGES = {"image": ImageTransform(2, crop="random")}


def write_photos(directory, corrupt_ids):
    for start in (0, 15):
        ids = range(start, start + 15)
        cells = [
            {"bytes": JPEG[: 99 if i in corrupt_ids else None], "path": f"{i}.jpg"} for i in ids
        ]
        write_columns(directory / f"{start:02}.parquet", {"id": ids, "image": cells}, 4)
    return directory


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), CORRUPT_IDS)


def create_loader(source, batch_size=4, max_skipped_rows=4, **options):
    options = {"images": IMAGES, "shuffle": True} | options
    return ParquetLoader(source, batch_size, max_skipped_rows=max_skipped_rows, **options)


def to_ids(skipped_rows):
    return [int(file[-10:-8]) + row_index for file, row_index in skipped_rows]


def test_error_names_file_stored_row_index_and_path(source):
    loader = create_loader(source, max_skipped_rows=0, filters=[("id", "in", [16, 20, 23])])
    with pytest.raises(ValueError, match=r"'image' of .*15\.parquet, row 8 \(path '23\.jpg'\): "):
        list(loader)


def test_map_cells_error_names_path_of_struct():
    table = pa.table({"audio": [{"bytes": b"", "path": "a.wav"}]})
    with pytest.raises(IndexError, match=r"row 0 \(path 'a\.wav'\)"):
        list(ParquetLoader(table, map_cells={"audio": lambda audio: audio["bytes"][0]}))


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"map_rows": lambda row: row}, {"map_batches": lambda batch: batch}, {"cache": True}],
)
def test_only_corrupt_rows_are_left_out_of_their_batches(source, tmp_path, batch_size, options):
    loader = create_loader(source, batch_size, **options)
    intact = create_loader(write_photos(tmp_path, []), batch_size, shuffle=False, **options)
    for _ in range(2):  # The limit applies to each pass.
        batches, expected = list(loader), collect_rows(intact)
        assert len(batches) == len(loader) == len(intact)
        rows = sorted(collect_rows(batches), key=lambda row: row["id"])
        assert rows == [row for row in expected if row["id"] not in CORRUPT_IDS]
        assert sorted(to_ids(loader.skipped_rows)) == CORRUPT_IDS


def test_row_beyond_limit_raises_after_earlier_batches(source):
    loader, batches = create_loader(source, max_skipped_rows=3, shuffle=False), []
    with pytest.raises(ValueError, match=r"row 8 \(path '23\.jpg'\).*max_skipped_rows=3"):
        batches.extend(loader)
    assert to_ids(loader.skipped_rows) == [0, 7, 8]
    resumed = create_loader(source, shuffle=False)
    resumed.load_state_dict(loader.state_dict())
    assert collect_ids([*batches, *resumed]) == sorted(set(range(30)) - set(CORRUPT_IDS))


def test_resume_restores_skipped_rows_at_every_batch(source):
    uninterrupted = create_loader(source)
    expected = collect_rows(uninterrupted)
    for batch_count in range(len(uninterrupted) + 1):
        loader, resumed = create_loader(source), create_loader(source)
        head = list(itertools.islice(loader, batch_count))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert resumed.skipped_rows == loader.skipped_rows
        assert collect_rows([*head, *resumed]) == expected
        assert resumed.skipped_rows == uninterrupted.skipped_rows
    resumed.load_state_dict(uninterrupted.state_dict())
    assert resumed.skipped_rows == uninterrupted.skipped_rows
    assert collect_rows(resumed) == collect_rows(uninterrupted)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_skipped_rows_survive_change_of_world_size(source, world_size):
    loaders = [create_loader(source, shard=(rank, 2)) for rank in range(2)]
    ids = [row for loader in loaders for row in collect_ids(itertools.islice(loader, 3))]
    assert any(loader.skipped_rows for loader in loaders)
    for rank in range(world_size):
        resumed = create_loader(source, shard=(rank, world_size))
        resumed.load_sharded_state([loader.state_dict() for loader in loaders])
        ids += collect_ids(resumed) + to_ids(resumed.skipped_rows)
    assert sorted(ids) == list(range(30))


def test_batch_without_valid_rows_has_empty_entries():
    columns = {"image": [JPEG, b""], "ids": [[1], [2, 3]], "user": [{"name": "a"}] * 2}
    loader = ParquetLoader(
        pa.table(columns), images=["image"], pad={"image": 0}, max_skipped_rows=1
    )
    full, empty = loader
    assert (list(empty), to_rows(empty)) == (list(full), [])
    assert (empty["image"].ndim, empty["ids"].offsets.tolist()) == (4, [0])


def test_missing_file_and_corrupt_petastorm_array_are_skipped(tmp_path):
    (tmp_path / "_a.jpg").write_bytes(JPEG)
    array = encode_npy(np.ones(2, np.int16))
    columns = {"x": [array, array[:-1], array], "image": ["_a.jpg", "_a.jpg", "_b.jpg"]}
    write_dataset(tmp_path, pickle_schema(("x", np.int16, (2,), "NdarrayCodec")), columns)
    loader = create_loader(tmp_path, columns={"stack": ["x"], "image": "image"})
    assert [batch["stack"].tolist() for batch in loader] == [[[1, 1]]]
    assert sorted(row_index for _, row_index in loader.skipped_rows) == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_skipped_rows": -1}, "at least 0"), ({"group_by": "id"}, "max_skipped_rows.*group_by")],
)
def test_invalid_use_raises_at_construction(source, options, message):
    with pytest.raises(ValueError, match=message):
        create_loader(source, **options)


@pytest.mark.parametrize("name", ["the table in memory", "the Dataset"])
def test_skipped_row_of_a_table_has_its_index_in_the_whole_table(name):
    files = [JPEG + bytes(1 << 20)] * 11 + [b"corrupt"]
    table = pa.table({"image": files, "id": range(12)})
    source = pytest.importorskip("datasets").Dataset(table) if name == "the Dataset" else table
    loader = create_loader(source, filters=[("id", "!=", 9)])
    assert len(collect_ids(loader)) == 10
    assert loader.skipped_rows == [(name, 11)]
