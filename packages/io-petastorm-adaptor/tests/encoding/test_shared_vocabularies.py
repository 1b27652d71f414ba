"""Encodings that several columns share, and vocabularies that grow."""

import pyarrow as pa
import pytest
from parquet_files import read_single_batch, to_rows

from io_petastorm_adaptor import (
    Bucketized,
    Encoder,
    Hashed,
    ParquetLoader,
    Standardized,
    Vocabulary,
)
from io_petastorm_adaptor._encoding.encoder import get_encodings


def encode_values(encoder, values):
    return encoder({"x": values})["x"].tolist()


def test_shared_encodings_are_fitted_on_all_their_columns():
    table = pa.table(
        {"item": ["a", "b"], "history": [["c", "b"], ["b"]], "low": [0, 0], "high": [2.0, 2.0]}
    )
    encoder = Encoder({("item", "history"): Vocabulary(), ("low", "high"): Standardized()})
    assert encoder.fit(table).sizes == {"item": 4, "history": 4}
    expected = [
        {"item": 2, "history": [3, 1], "low": -1, "high": 1},
        {"item": 1, "history": [1], "low": -1, "high": 1},
    ]
    assert to_rows(encoder(table)) == to_rows(read_single_batch(table, encode=encoder)) == expected


@pytest.mark.parametrize("values", [pa.array([2**63, 7], "uint64"), [0.5, 7.0], [9, 7]])
def test_shared_vocabulary_unifies_number_types(tmp_path, values):
    table = pa.table({"a": pa.array([7, 1], "int8"), "b": values})
    Encoder({("a", "b"): Vocabulary()}).fit(table).save(tmp_path / "encoder.json")
    batch = Encoder.load(tmp_path / "encoder.json")(table)
    assert (batch["a"][0], batch["b"][1]) == (1, 1)
    assert {int(batch["a"][1]), int(batch["b"][0])} == {2, 3}


@pytest.mark.parametrize(
    ("encodings", "message"),
    [
        ({("number", "text"): Vocabulary()}, "must all hold text or all hold numbers"),
        ({("number", "text"): Hashed(5)}, "must all hold text or all hold numbers"),
        ({("number", "huge"): Vocabulary()}, "no number type holds all values"),
        ({("number", "text"): Hashed(5), "text": Hashed(5)}, r"\['text'\] more than once"),
        ({(): Hashed(5)}, "a name or a tuple of names"),
    ],
)
def test_invalid_sharing_raises(encodings, message):
    table = pa.table({"number": [-1], "text": ["a"], "huge": pa.array([2**64 - 1], "uint64")})
    with pytest.raises((TypeError, ValueError), match=message):
        Encoder(encodings).fit(table)


def test_update_appends_by_count_within_the_limits():
    encoder = Encoder({"x": Vocabulary(min_count=2, max_size=6)})
    encoder.fit(pa.table({"x": list("aabbbr")}))
    encoder.update_vocabularies(pa.table({"x": [*"aaaaaaccdddrs", None]}))
    assert encode_values(encoder, list("badcrs")) == [1, 2, 3, 4, 0, 0]
    encoder.update_vocabularies(pa.table({"x": list("eefffzzzz")}), filters=[("x", "!=", "z")])
    assert encode_values(encoder, list("badcfez")) == [1, 2, 3, 4, 5, 0, 0]
    assert encoder.sizes == {"x": 6}


@pytest.mark.parametrize(
    ("old_values", "new_values"),
    [([5, 3], [3.0, 0.5]), ([None, None], ["a", "b"]), (["a", "b"], [b"b", b"\xff"])],
)
def test_update_accepts_another_storage_type(tmp_path, old_values, new_values):
    encoder = Encoder({"x": Vocabulary()}).fit(pa.table({"x": old_values}))
    old_ids, old_identity = encode_values(encoder, old_values), get_encodings(encoder)["x"].identity
    encoder.update_vocabularies(pa.table({"x": new_values})).save(tmp_path / "encoder.json")
    loaded = Encoder.load(tmp_path / "encoder.json")
    assert encode_values(loaded, old_values) == old_ids
    assert encode_values(loaded, new_values)[1] == loaded.sizes["x"] - 1 > max(old_ids)
    assert get_encodings(loaded)["x"].extends(old_identity)


def test_update_changes_only_vocabularies_and_no_existing_loader():
    old = pa.table({"item": [1, 2], "history": [[2], [1, 2]], "price": [1, 3], "age": [1, 3]})
    new = pa.table({"item": [9], "history": [[8, 8, 1]], "price": [5], "age": [0]})
    settings = {("item", "history"): Vocabulary(), "price": Standardized(), "age": Bucketized(2)}
    encoder = Encoder(settings).fit(old)
    old_rows, old_loader = to_rows(encoder(old)), ParquetLoader(new, encode=encoder)
    assert encoder.update_vocabularies(new.select(["item", "history"])) is encoder
    assert to_rows(encoder(old)) == old_rows
    assert to_rows(encoder(new)) == [{"item": 4, "history": [3, 3, 2], "price": 3, "age": 1}]
    assert next(iter(old_loader))["item"].tolist() == [0]
    with pytest.raises(ValueError, match="Vocabulary of 2 values"):
        ParquetLoader(new, encode=encoder).load_state_dict(old_loader.state_dict())


def test_only_a_grown_vocabulary_extends_the_old_one():
    def fit_encoding(values, new_values=()):
        encoder = Encoder({"x": Vocabulary()}).fit(pa.table({"x": list(values)}))
        encoder.update_vocabularies(pa.table({"x": [*new_values, None]}))
        return get_encodings(encoder)["x"]

    identity = fit_encoding("aab").identity
    assert fit_encoding("aab", "bbbccc").extends(identity)
    assert not any(fit_encoding(values).extends(identity) for values in ("abb", "a", "aabccc"))
    assert not fit_encoding("aab").extends("Hashed(3)")


def test_invalid_update_raises_and_changes_nothing():
    table = pa.table({"x": ["a"], "y": ["b"]})
    encoder = Encoder({"x": Vocabulary(), "y": Vocabulary()})
    with pytest.raises(ValueError, match="not been fitted"):
        encoder.update_vocabularies(table)
    with pytest.raises(ValueError, match=r"'y'.*vocabulary holds text"):
        encoder.fit(table).update_vocabularies(pa.table({"x": ["new"], "y": [1]}))
    assert encoder.sizes == {"x": 2, "y": 2}
    with pytest.raises(ValueError, match="needs a Vocabulary"):
        Encoder({"x": Hashed(5)}).update_vocabularies(table)
