"""An `Encoder` in the loader, in serving, in a file and across a resume."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from parquet_files import collect_rows, read_single_batch, to_rows, write_columns

from io_petastorm_adaptor import (
    Bucketized,
    Encoder,
    Hashed,
    HashSplit,
    ParquetLoader,
    Ragged,
    Standardized,
    Vocabulary,
)

SAMPLE = Path(__file__).with_name("encoder-format-1.json")
TABLE = pa.table(
    {
        "id": range(6),
        "carrier": ["UA", "AA", None, "UA", "é", "AA"],
        "flight": pa.array([7, None, 7, 9, 9, 9], pa.int32()),
        "user": ["a", "b", None, "a long name of three words", "", "a"],
        "blob": [b"\xff", b"\0", b"\xff", None, None, None],
        "distance": [1.0, 3.0, None, 1.0, 3.0, float("nan")],
        "tags": [["x", "y"], [], None, ["y", None], ["z"], ["y"]],
        "vector": [[0.0, 2.0]] * 6,
        "place": [{"city": "Oslo"}, None, {"city": "Lima"}] * 2,
        "events": [[{"item": 5}, {"item": 6}], [], [{"item": 6}]] * 2,
    }
)
EXPECTED = {
    "carrier": [2, 1, 0, 2, 3, 1],
    "flight": [2, 0, 2, 1, 1, 1],
    "user": [345, 79, 0, 756, 535, 345],
    "blob": [1, 0, 1, 0, 0, 0],
    "distance": [-1, 1, 0, -1, 1, 0],
    "tags": [[2, 1], [], [], [1, 0], [0], [1]],
    "vector": [[-1, 1]] * 6,
    "place.city": [2, 0, 1] * 2,
    "events.item": [[2, 1], [], [1]] * 2,
}


def create_encoder():
    shared = dict.fromkeys(["carrier", "flight", "place.city", "events.item"], Vocabulary())
    numbers = dict.fromkeys(["distance", "vector"], Standardized())
    others = {"user": Hashed(1000), "blob": Vocabulary(2), "tags": Vocabulary(max_size=3)}
    return Encoder(shared | numbers | others)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_columns(tmp_path_factory.mktemp("table") / "a.parquet", TABLE, 4)


@pytest.fixture(scope="module")
def encoder(path):
    return create_encoder().fit(path)


def to_lists(batch):
    return {name: to_rows(value) for name, value in batch.items()}


def get_output_types(batch):
    return {name: type(value) is Ragged or value.dtype for name, value in batch.items()}


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_loader_encodes_scalars_lists_and_fields(tmp_path, encoder, use_dictionary):
    path = write_columns(tmp_path / "a.parquet", TABLE, 4, use_dictionary=use_dictionary)
    assert to_lists(read_single_batch(path, columns=list(EXPECTED), encode=encoder)) == EXPECTED
    options = {"shuffle": True, "shuffle_bytes": 200, "filters": [("id", "!=", 3)]}
    loader = pickle.loads(pickle.dumps(ParquetLoader(path, 2, encode=encoder, **options)))
    for row in collect_rows(loader):
        flat_row = row | {"place.city": row["place"]["city"], "events.item": row["events"]["item"]}
        assert all(flat_row[name] == values[row["id"]] for name, values in EXPECTED.items())


def to_polars(table):
    return pytest.importorskip("polars").from_arrow(table)


def to_categorical_frame(table):
    return table.to_pandas().astype({"carrier": "category", "flight": "Int64"})


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        pa.Table.to_pydict,
        pa.Table.to_pylist,
        pa.Table.to_pandas,
        to_categorical_frame,
        to_polars,
    ],
)
def test_serving_matches_loader_for_table_and_single_rows(path, encoder, convert):
    assert to_lists(encoder(convert(TABLE))) == EXPECTED
    for row, batch in enumerate(ParquetLoader(path, columns=list(EXPECTED), encode=encoder)):
        served = encoder(convert(TABLE[row : row + 1]))
        assert (to_lists(served), get_output_types(served)) == (
            to_lists(batch),
            get_output_types(batch),
        )


def test_encoding_precedes_stacking_padding_and_casting(path, encoder):
    columns = {"ids": ["carrier", "flight"], "x": ["distance", "vector", "id"], "tags": "tags"}
    columns |= {"carrier": "carrier", "small": "carrier"}
    options = {"dtypes": {"carrier": object, "small": "int16"}, "fill_nulls": {"x": 9}}
    batch = read_single_batch(path, columns=columns, pad={"tags": -1}, encode=encoder, **options)
    assert (batch["ids"].dtype, batch["ids"][:3].tolist()) == (
        torch.int64,
        [[2, 2], [1, 0], [0, 2]],
    )
    assert (batch["x"].dtype, batch["x"][2].tolist()) == (torch.float32, [0, -1, 1, 2])
    assert batch["tags"][:2].tolist() == [[2, 1], [-1, -1]]
    assert batch["carrier"] == TABLE["carrier"].to_pylist()
    assert (batch["small"].dtype, batch["small"].tolist()) == (torch.int16, EXPECTED["carrier"])


def test_ragged_ids_feed_embedding_bag(path, encoder):
    tags = read_single_batch(path, columns=["tags"], encode=encoder)["tags"]
    weights = torch.tensor([[0.0], [1], [10]])
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, mode="sum", include_last_offset=True)
    assert bag(*tags).flatten().tolist() == [11, 0, 0, 1, 0, 1]


def test_fixed_shape_tensor_keeps_axes(tmp_path):
    data_type = pa.fixed_shape_tensor(pa.float32(), [2, 3], permutation=[1, 0])
    stored = pa.FixedSizeListArray.from_arrays(np.arange(12, dtype="f4"), 6)
    table = pa.table({"x": pa.ExtensionArray.from_storage(data_type, stored)})
    encoder = Encoder({"x": Standardized()}).fit(
        path := write_columns(tmp_path / "a.parquet", table)
    )
    assert torch.equal(encoder(table)["x"], read_single_batch(path, encode=encoder)["x"])


def test_fit_reads_all_selected_rows_on_every_rank(path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    encoder = Encoder({"carrier": Vocabulary()})
    assert encoder.fit(path, filters=[("id", "<", 1)]).sizes == {"carrier": 2}
    split = HashSplit("id", 0, 0.5)
    selected_values = read_single_batch(path, columns=["carrier"], split=split, shard=None)[
        "carrier"
    ]
    assert encoder.fit(path, split=split).sizes == {"carrier": len({None, *selected_values})}


def test_refit_does_not_affect_existing_loader(path):
    encoder = Encoder({"carrier": Vocabulary()}).fit(path)
    loader = ParquetLoader(path, 6, columns=["carrier"], encode=encoder)
    encoder.fit(path, filters=[("id", "=", 4)])
    assert next(iter(loader))["carrier"].tolist() == EXPECTED["carrier"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encode": create_encoder()}, r"not been fitted.*encoder\.fit"),
        ({"encode": {"user": Hashed(5)}}, "must be an Encoder"),
        ({"encode": Encoder({"usr": Hashed(5)})}, "did you mean 'user'"),
        ({"encode": Encoder({"place": Hashed(5)})}, "'place'.*name its field"),
        ({"fill_nulls": {"user": "?"}}, "0 for null.*fill_nulls"),
        ({"map_cells": {"user": len}}, "cannot also be in.*map_cells"),
        ({"columns": {"x": ["user", "distance"]}}, r"'user'.*does not fit float32.*'x'"),
    ],
)
def test_invalid_options_raise_at_construction(path, options, message):
    defaults = {"columns": ["user", "place"], "encode": Encoder({"user": Hashed(2**30)})}
    with pytest.raises((TypeError, ValueError), match=message):
        ParquetLoader(path, **defaults | options)


def test_numbers_for_text_vocabulary_raise_at_construction(tmp_path):
    encoder = Encoder({"x": Vocabulary()}).fit(write_columns(tmp_path / "a.parquet", {"x": ["1"]}))
    with pytest.raises(ValueError, match="vocabulary holds text"):
        ParquetLoader(write_columns(tmp_path / "b.parquet", {"x": [1]}), encode=encoder)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"a": [1]}, "unknown column 'b'"),
        ({"a": [1], "b": [1, 2]}, "different lengths"),
        ({"a": "text", "b": "word"}, "'a' must be a list"),
        ({"a": [1, "x"], "b": [1, 2]}, "'a' must be a list of one type"),
        ([1, 1], "rows must be an Arrow table"),
        (pd.DataFrame({"a": [[[1], [2, 3]]], "b": [1]}), "'a'.*lengths vary"),
    ],
)
def test_invalid_rows_raise(rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Encoder({"a": Hashed(5), "b": Hashed(5)})(rows)


def test_saved_encoder_matches_format_1_sample(tmp_path, encoder):
    encoder.save(file := tmp_path / "model" / "encoder.json")
    document = json.loads(file.read_text("utf-8"))
    assert document["columns"]["user"].pop("value_kind") == "text"  # The sample predates this key.
    assert document == json.loads(SAMPLE.read_text("utf-8"))
    assert list(file.parent.iterdir()) == [file]
    encoder.save("memory://encoder.json")
    for loaded in map(Encoder.load, (SAMPLE, "memory://encoder.json")):
        assert to_lists(loaded(TABLE)) == EXPECTED
        assert (get_output_types(loaded(TABLE)), loaded.sizes) == (
            get_output_types(encoder(TABLE)),
            encoder.sizes,
        )


@pytest.mark.parametrize("values", [[2**64 - 1, 0], [0.1, float("inf")], [None, None]])
def test_extreme_vocabularies_survive_saving(tmp_path, values):
    column = {"x": pa.array(values, pa.uint64() if values[1] == 0 else None)}
    encoder = Encoder({"x": Vocabulary()}).fit(write_columns(tmp_path / "a.parquet", column))
    encoder.save(tmp_path / "saved")
    assert to_lists(Encoder.load(tmp_path / "saved")(column)) == to_lists(encoder(column))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(Hashed(5)), "not a saved Encoder"),
        (SAMPLE.read_bytes()[:-9], "corrupt"),
        (SAMPLE.read_bytes().replace(b"Hashed", b"exec"), "corrupt"),
        (b'{"format": 3}', "format 3.*upgrade"),
    ],
    ids=["pickle", "truncated", "unknown kind", "newer"],
)
def test_load_refuses_invalid_file(tmp_path, content, message):
    (tmp_path / "saved").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Encoder.load(tmp_path / "saved")


def test_resume_with_other_encoder_raises(path, encoder):
    def create_loader(encoder):
        columns = {"ids": ["carrier", "user"], "place": "place"}
        return ParquetLoader(path, 2, columns=columns, shuffle=True, encode=encoder)

    interrupted, resumed = create_loader(encoder), create_loader(Encoder.load(SAMPLE))
    head = list(itertools.islice(interrupted, 1))
    resumed.load_state_dict(state := interrupted.state_dict())
    assert collect_rows([*head, *resumed]) == collect_rows(create_loader(encoder))
    with pytest.raises(ValueError, match=r"'ids'.*carrier.*Vocabulary"):
        create_loader(create_encoder().fit(path, filters=[("id", "!=", 1)])).load_state_dict(state)
    with pytest.raises(ValueError, match=r"'place'.*place\.city.*Vocabulary"):
        create_loader(create_encoder().fit(path, filters=[("id", "!=", 2)])).load_state_dict(state)


def test_new_encodings_match_format_2_sample(tmp_path):
    sample_path = SAMPLE.with_name("encoder-format-2.json")
    settings = {("carrier", "tags"): Vocabulary(), "distance": Standardized(log=True)}
    encoder = Encoder(settings | {"flight": Bucketized(3)}).fit(TABLE)
    encoder.save(tmp_path / "encoder.json")
    assert json.loads((tmp_path / "encoder.json").read_bytes())["format"] == 2
    for candidate in (encoder, Encoder.load(tmp_path / "encoder.json"), Encoder.load(sample_path)):
        assert to_lists(candidate(TABLE[:2])) == {
            "carrier": [3, 2],
            "tags": [[4, 1], []],
            "distance": [-1, 1],
            "flight": [1, 0],
        }
        candidate.update_vocabularies(pa.table({"carrier": ["new"], "tags": [["x"]]}))
        assert candidate.sizes == {"carrier": 8, "tags": 8, "flight": 4}


def test_hashed_refuses_other_value_kind_than_fitted(tmp_path):
    write_columns(tmp_path / "data" / "store=10001" / "a.parquet", {"id": [0]})
    Encoder({"store": Hashed(1000)}).fit(tmp_path / "data").save(tmp_path / "encoder.json")
    encoder = Encoder.load(tmp_path / "encoder.json")
    expected = read_single_batch(tmp_path / "data", encode=encoder)["store"].tolist()
    assert encoder({"store": [10001, None]})["store"].tolist() == [*expected, 0]
    with pytest.raises(ValueError, match=r"'store'.*fitted on numbers"):
        encoder({"store": ["10001"]})
    with pytest.raises(ValueError, match=r"'store'.*fitted on numbers"):
        ParquetLoader(pa.table({"store": ["10001"]}), encode=encoder)


@pytest.mark.parametrize("text", ["10001", "2024-05-01", "1.5"])
def test_unfitted_hashed_refuses_partition_parsed_from_text(tmp_path, text):
    source = tmp_path / "data"
    write_columns(source / "city=Oslo" / f"store={text}" / "a.parquet", {"id": [0]})
    encoder = Encoder({name: Hashed(1000) for name in ("store", "city", "id")})
    encoder.save(tmp_path / "encoder.json")
    for unfitted in (encoder, Encoder.load(tmp_path / "encoder.json")):
        with pytest.raises(ValueError, match=r"'store' is inferred.*encoder\.fit"):
            ParquetLoader(source, encode=unfitted)
    served = encoder({"store": [None], "city": ["Oslo"], "id": [0]})
    batch = read_single_batch(source, columns=["city", "id"], encode=encoder)
    assert (batch["city"], batch["id"]) == (served["city"], served["id"])
    loader = ParquetLoader(source, encode=encoder.fit(source))
    assert loader.create_preprocessor()({"store": [text]})["store"] == next(iter(loader))["store"]


def test_output_type_for_lists_is_independent_of_request():
    fixed_lists = pa.array([[1, 2], [2, 1]], pa.list_(pa.int64(), 2))
    for values in (fixed_lists, fixed_lists.to_pylist()):
        encoder = Encoder({"x": Vocabulary()}).fit(pa.table({"x": values}))
        assert encoder({"x": [[2, 9], None]})["x"].tolist() == [[2, 0], [0, 0]]
        with pytest.raises(ValueError, match="list of 1 items, but every fitted list had 2"):
            encoder({"x": [[1]]})
    encoder = Encoder({"x": Vocabulary()}).fit(pa.table({"x": [[[1, 2]], [[1, 2], [2, 1]]]}))
    for request in ([[]], [None]):
        assert encoder({"x": request})["x"].values.shape == (0, 2)


def test_source_may_lack_encoded_columns_that_columns_omits(encoder):
    catalog = pa.table({"carrier": ["AA"], "place": [{"zip": 1}], "users": [5]})
    batch = read_single_batch(catalog, columns=["carrier", "place", "users"], encode=encoder)
    assert to_rows(batch) == [{"carrier": 1, "place": {"zip": 1}, "users": 5}]
    unfitted = Encoder({"carrier": Hashed(1), "query": Hashed(5)})
    assert to_rows(read_single_batch(catalog, columns=["carrier"], encode=unfitted)) == [
        {"carrier": 0}
    ]
    with pytest.raises(ValueError, match="unknown column 'flight'"):
        ParquetLoader(catalog, encode=encoder)
