"""`ParquetLoader.check_encodings`."""

import pyarrow as pa
import pytest

from io_petastorm_adaptor import Encoder, Hashed, ParquetLoader, Standardized, Vocabulary


def create_table(ids):
    return pa.table({"item": ids, "other": ids, "user": [{"country": x} for x in ids]})


OLD, NEW = create_table([7, 7, 8]), create_table([8, 8, 7, 9])
VOCABULARY = {"item": Vocabulary()}
FIELD = {"user.country": Vocabulary()}


def create_loader(column, encodings, table=OLD, key="input"):
    encoder = Encoder(encodings).fit(table) if encodings else None
    return ParquetLoader(NEW, 2, columns={key: column}, encode=encoder)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("item", VOCABULARY), ("item", VOCABULARY, NEW)),
        (("item", VOCABULARY), ("item", VOCABULARY, NEW, "renamed")),
        (("item", VOCABULARY), ("other", {"other": Vocabulary()}, NEW)),
        (("item", VOCABULARY), ("item", None)),
        (("item", None), ("item", VOCABULARY)),
        (("item", {"item": Hashed(8)}), ("item", {"item": Hashed(9)})),
        (("item", {"item": Standardized()}), ("item", {"item": Standardized()}, NEW)),
        (("user", FIELD), ("user.country", FIELD, NEW)),
        (("user", FIELD), ("user", None)),
        (("user", None), ("user", FIELD)),
    ],
)
def test_changed_encoding_raises(old, new):
    state = create_loader(*old).state_dict()
    with pytest.raises(ValueError, match=r"column '.+' of entry .* update_vocabularies"):
        create_loader(*new).check_encodings([None, {"children": ({"loader": state},)}])
    create_loader(*old).check_encodings([state])


def test_updated_vocabulary_is_accepted_in_one_direction():
    encoder = Encoder(VOCABULARY).fit(OLD)
    old = ParquetLoader(OLD, 2, encode=encoder)
    new = ParquetLoader(NEW, 2, encode=encoder.update_vocabularies(NEW))
    new.check_encodings([old.state_dict()])
    with pytest.raises(ValueError, match=r"Vocabulary of 2 values.*had Vocabulary of 3 values"):
        old.check_encodings([new.state_dict()])


def test_each_loader_of_a_mixture_may_match_another_saved_state():
    loaders = [create_loader("item", VOCABULARY, table) for table in (OLD, NEW)]
    states = [loader.state_dict() for loader in loaders]
    for loader in loaders:
        loader.check_encodings(states)
    with pytest.raises(ValueError, match="column 'item'"):
        create_loader("item", VOCABULARY, create_table([9])).check_encodings(states)
