"""The adaptors and `ParquetLoader` against real Petastorm, which needs its own environment."""

import io
import itertools
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import petastorm.pytorch
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from petastorm import TransformSpec, make_batch_reader, make_reader
from petastorm.codecs import CompressedImageCodec
from petastorm.etl.dataset_metadata import UNISCHEMA_KEY
from petastorm.ngram import NGram
from petastorm.unischema import Unischema, UnischemaField
from PIL import Image

from io_petastorm_adaptor import BatchedDataLoader, DataLoader, ParquetLoader

FIXTURES = Path(__file__).parents[1] / "tests" / "data" / "petastorm"
IN_ORDER = {"shuffle_row_groups": False, "reader_pool_type": "dummy"}

# Petastorm's own use of pyarrow, pandas and torch is deprecated in many places.
pytestmark = pytest.mark.filterwarnings("ignore:::petastorm")
both_loaders = pytest.mark.parametrize("loader_class", [DataLoader, BatchedDataLoader])
both_readers = pytest.mark.parametrize("make", [make_reader, make_batch_reader])


def url(name):
    return (FIXTURES / name).as_uri()


def collect_ids(batches):
    return [n for batch in batches for n in batch["id"].tolist()]


@pytest.fixture
def twelve_rows(tmp_path):
    pq.write_table(pa.table({"id": range(12)}), tmp_path / "part.parquet", row_group_size=5)
    return tmp_path.as_uri()


@both_loaders
@pytest.mark.parametrize("capacity", [0, 6])
def test_passes_after_an_early_break_are_whole(loader_class, capacity, twelve_rows):
    reader = make_batch_reader(twelve_rows, workers_count=2)
    with loader_class(reader, 4, shuffling_queue_capacity=capacity) as loader:
        next(iter(loader))
        assert sorted(collect_ids(loader)) == sorted(collect_ids(loader)) == list(range(12))
    assert reader.stopped


@both_loaders
@both_readers
def test_three_passes_give_36_rows_each(loader_class, make):
    with loader_class(make(url("summary_metadata"), ["id"], workers_count=2), 10) as loader:
        next(iter(loader))
        for _ in range(3):
            batches = list(loader)
            assert [len(batch["id"]) for batch in batches] == [10, 10, 10, 6]
            assert sorted(collect_ids(batches)) == list(range(36))


def test_no_pass_is_lost_to_the_race_after_a_reset(twelve_rows):
    with DataLoader(make_batch_reader(twelve_rows, workers_count=2), 4) as loader:
        assert {len(collect_ids(loader)) for _ in range(50)} == {12}


def test_previously_exhausted_or_reset_reader_gives_all_rows():
    with make_reader(url("summary_metadata"), ["id"], workers_count=2) as reader:
        assert len([*reader, *reader]) == 36  # its first end may come too soon
        loader = DataLoader(reader, 10)
        assert sorted(collect_ids(loader)) == list(range(36))
        reader.reset()
        assert sorted(collect_ids(loader)) == list(range(36))


@both_loaders
def test_infinite_reader_continues(loader_class, twelve_rows):
    with loader_class(make_batch_reader(twelve_rows, num_epochs=None, **IN_ORDER), 4) as loader:
        seen = [n for _ in range(3) for n in collect_ids(itertools.islice(loader, 2))]
    assert seen == [*range(12)] * 2


@both_loaders
@pytest.mark.parametrize(
    ("make", "name", "fields"),
    [
        (make_reader, "images", ["id", "gray8", "rgb8", "rgb16", "jpeg"]),
        (make_reader, "ndarrays", ["matrix", "u16", "u32", "mask", "fortran", "packed"]),
        (make_reader, "scalars", ["i64", "u8", "f32", "flag", "price", "text", "blob"]),
        (make_batch_reader, "scalars", ["i16", "i64", "f64", "flag"]),
    ],
)
def test_batches_equal_those_of_petastorms_loader(loader_class, make, name, fields):
    with petastorm.pytorch.DataLoader(make(url(name), fields, **IN_ORDER), 7) as loader:
        expected = list(loader)
    with loader_class(make(url(name), fields, **IN_ORDER), 7) as loader:
        for ours, theirs in zip(loader, expected, strict=True):
            assert set(ours) == set(fields)
            for field in fields:
                if isinstance(theirs[field], list):
                    assert ours[field] == theirs[field]
                else:
                    torch.testing.assert_close(
                        ours[field], theirs[field], rtol=0, atol=0, equal_nan=True
                    )


@both_loaders
def test_batch_reader_delivers_partitions_and_decimals(loader_class):
    with loader_class(make_batch_reader(url("partitioned"), ["split", "shard"]), 60) as loader:
        (batch,) = loader
    assert {"train", "test"} < set(batch["split"])
    assert set(batch["shard"].tolist()) == {2, 10}
    with loader_class(make_batch_reader(url("scalars"), ["price"]), 40) as loader:
        (batch,) = loader
    assert Decimal("-71168.0775") in batch["price"]


@both_loaders
def test_n_grams_become_nested_dicts(loader_class):
    n_gram = NGram({0: ["id", "features"], 1: ["id"]}, delta_threshold=36, timestamp_field="id")
    with loader_class(make_reader(url("summary_metadata"), n_gram, **IN_ORDER), 4) as loader:
        batch = next(iter(loader))
    assert batch[0]["features"].shape == (4, 4)
    assert (batch[1]["id"] > batch[0]["id"]).all()


@both_loaders
@pytest.mark.parametrize(("name", "field"), [("nullable", "vector"), ("ndarrays", "words")])
def test_nulls_and_string_arrays_name_their_field(loader_class, name, field):
    reader = make_reader(url(name), [field], **IN_ORDER)
    with loader_class(reader, 4) as loader, pytest.raises(TypeError, match=f"'{field}'"):
        list(loader)


def test_transform_spec_applies():
    spec = TransformSpec(lambda row: {**row, "features": np.ones(4, np.float32)})
    reader = make_reader(url("summary_metadata"), transform_spec=spec, **IN_ORDER)
    with DataLoader(reader, 36) as loader:
        assert next(iter(loader))["features"].sum() == 36 * 4


@pytest.mark.parametrize("name", ["images", "ndarrays"])
def test_parquet_loader_decodes_what_petastorm_does(name):
    with make_reader(url(name), **IN_ORDER) as reader:
        rows = {int(row.id): row._asdict() for row in reader}
    for batch in ParquetLoader(FIXTURES / name, 7, shuffle=True):
        for index, row in enumerate(map(rows.pop, batch["id"].tolist())):
            for field, expected in row.items():
                value = batch[field][index]
                assert (value.tolist() if torch.is_tensor(value) else value) == expected.tolist()
    assert not rows


def test_exif_orientation_is_ignored_as_in_petastorm(tmp_path):
    field = UnischemaField("image", np.uint8, (None, None, 3), CompressedImageCodec("jpeg"), False)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # turned by a quarter
    pixels = np.random.default_rng(0).integers(0, 256, (17, 31, 3), np.uint8)
    Image.fromarray(pixels).save(file, "JPEG", exif=exif)
    table = pa.table({"image": [file.getvalue()]})
    pq.write_table(table, tmp_path / "part.parquet")
    metadata = {UNISCHEMA_KEY: pickle.dumps(Unischema("Photos", [field]))}
    pq.write_metadata(table.schema.with_metadata(metadata), tmp_path / "_common_metadata")
    (batch,) = ParquetLoader(tmp_path)
    assert batch["image"][0].tolist() == field.codec.decode(field, file.getvalue()).tolist()
