import itertools
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from io_petastorm_adaptor import BatchedDataLoader, DataLoader, decimal_friendly_collate

both_loaders = pytest.mark.parametrize("loader_class", [DataLoader, BatchedDataLoader])
both_readers = pytest.mark.parametrize("batched", [False, True], ids=["rows", "columns"])


def item(**fields):
    return namedtuple("Item", fields)(**fields)


class OneShotReader:
    """A reader with only the required members."""

    def __init__(self, items, batched=False):
        self.items = items
        self.batched_output = batched
        self.calls = []
        self.rest = iter(items)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.rest)

    def stop(self):
        self.calls.append("stop")

    def join(self):
        self.calls.append("join")


class Reader(OneShotReader):
    def reset(self):
        if next(self.rest, None) is not None:
            raise NotImplementedError("only a reader that has ended can be reset")
        self.rest = iter(self.items)


Id = namedtuple("Id", "id")


def create_id_items(rows, batched, group=5):
    if batched:
        return [Id(np.arange(start, min(start + group, rows))) for start in range(0, rows, group)]
    return [Id(np.int64(n)) for n in range(rows)]


def collect_ids(batches):
    return [n for batch in batches for n in batch["id"].tolist()]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    loader_class=st.sampled_from([DataLoader, BatchedDataLoader]),
    batched=st.booleans(),
    rows=st.integers(0, 200),
    group=st.integers(1, 150),
    batch_size=st.integers(1, 12),
    capacity=st.sampled_from([0, 1, 7, 50, 1000]),
    taken=st.integers(0, 30),
)
def test_every_pass_gives_every_row_once(
    loader_class, batched, rows, group, batch_size, capacity, taken
):
    reader = Reader(create_id_items(rows, batched, group), batched)
    loader = loader_class(reader, batch_size, shuffling_queue_capacity=capacity)
    list(itertools.islice(loader, taken))
    for _ in range(2):
        batches = list(loader)
        assert (sorted if capacity else list)(collect_ids(batches)) == list(range(rows))
        assert all(len(batch["id"]) == batch_size for batch in batches[:-1])
        assert all(len(batch["id"]) for batch in batches)


@both_loaders
@both_readers
def test_shuffle_depends_only_on_seed_and_epoch(loader_class, batched):
    def make(seed):
        reader = Reader(create_id_items(400, batched), batched)
        return loader_class(reader, 8, shuffling_queue_capacity=100, seed=seed)

    before = torch.get_rng_state()
    loader = make(0)
    first, second = collect_ids(loader), collect_ids(loader)
    assert first == collect_ids(make(0))
    assert second != first != collect_ids(make(1))
    assert np.abs(np.array(first) - np.arange(400)).mean() > 30
    loader.set_epoch(0)
    assert collect_ids(loader) == first
    assert torch.equal(before, torch.get_rng_state())


@both_loaders
@both_readers
def test_infinite_reader_continues_and_loses_no_row(loader_class, batched):
    reader = Reader(itertools.cycle(create_id_items(100, batched)), batched)
    reader.num_epochs = None
    loader = loader_class(reader, 3)
    assert [n for _ in range(3) for n in collect_ids(itertools.islice(loader, 2))] == list(
        range(18)
    )


def test_premature_stop_iteration_loses_no_row():
    class PrematureStopReader(Reader):
        last_row_consumed = False

        def __next__(self):
            row = super().__next__()
            if row == "false end":
                raise StopIteration
            return row

    assert collect_ids(DataLoader(PrematureStopReader([Id(0), "false end", Id(1)]), 2)) == [0, 1]


def test_exhausted_reader_without_reset_raises():
    loader = DataLoader(OneShotReader(create_id_items(4, False)), 2)
    assert collect_ids(loader) == [0, 1, 2, 3]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"exhausted and has no reset\(\)"):
            list(loader)


def test_continued_pass_of_finite_reader_raises_at_end():
    loader = DataLoader(OneShotReader(create_id_items(4, False)), 2)
    next(iter(loader))
    rest = iter(loader)
    assert collect_ids([next(rest)]) == [2, 3]
    with pytest.raises(RuntimeError, match="omitted the rows"):
        next(rest)


def test_reader_that_can_be_iterated_again_needs_no_reset():
    loader = DataLoader(create_id_items(5, False), 2)
    next(iter(loader))
    assert collect_ids(loader) == collect_ids(loader) == [0, 1, 2, 3, 4]


def test_stale_iterator_raises():
    loader = DataLoader(Reader(create_id_items(6, False)), 2)
    older, newer = iter(loader), iter(loader)
    next(older)
    first = next(newer)
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(older)
    assert collect_ids([first, *newer]) == list(range(6))


@both_loaders
def test_context_exit_stops_then_joins_reader(loader_class):
    reader = Reader([])
    with pytest.raises(KeyError), loader_class(reader):
        raise KeyError
    assert reader.calls == ["stop", "join"]


@both_loaders
@both_readers
@pytest.mark.parametrize(
    ("stored", "promoted"),
    [
        ("i1", torch.int16),
        ("u2", torch.int32),
        ("u4", torch.int64),
        ("?", torch.uint8),
        ("u1", torch.uint8),
        (">i4", torch.int32),
        ("f2", torch.float16),
    ],
)
def test_dtypes_are_promoted(loader_class, batched, stored, promoted):
    scalars, arrays = np.array([1, -1]).astype(stored), np.array([[0, 1], [-1, 0]]).astype(stored)
    arrays.flags.writeable = False
    rows = [item(scalar=scalars[n], array=arrays[n]) for n in range(2)]
    reader = Reader([item(scalar=scalars, array=arrays)] if batched else rows, batched)
    (batch,) = loader_class(reader, 2)
    assert batch["scalar"].dtype == batch["array"].dtype == promoted
    assert batch["scalar"].tolist() == scalars.tolist()
    assert batch["array"].tolist() == arrays.tolist()


@both_loaders
@pytest.mark.parametrize(
    ("batched", "value"),
    [
        (False, None),
        (False, np.array(["a"])),
        (False, np.array([b"a"])),
        (False, np.datetime64("2020-01-01")),
        (True, np.array(["a"])),
        (True, np.array(["a"], object)),
        (True, np.array([Decimal(1), None], object)),
        (True, ["a", None]),
    ],
)
def test_unconvertible_value_raises_with_field_name(loader_class, batched, value):
    with pytest.raises(TypeError, match="'culprit'"):
        list(loader_class(Reader([item(culprit=value)], batched)))


@both_loaders
@both_readers
def test_decimals_and_bytes_stay_lists(loader_class, batched):
    columns = {"price": np.array([Decimal(1), Decimal(2)]), "key": np.array([b"a\0", b""], object)}
    rows = [item(price=price, key=key) for price, key in zip(*columns.values(), strict=True)]
    reader = Reader([item(**columns)] if batched else rows, batched)
    assert list(loader_class(reader, 2)) == [{"price": [1, 2], "key": [b"a\0", b""]}]


def test_integers_that_turn_into_floats_are_an_error():
    reader = Reader([Id(np.array([2**53 + 1])), Id(np.array([np.nan]))], batched=True)
    with pytest.raises(TypeError, match=r"'id' changed from int64 .* to float64"):
        list(DataLoader(reader, 2))


@both_loaders
def test_n_grams_become_nested_dicts(loader_class):
    windows = [{-1: item(x=np.uint16(n)), 0: item(x=np.uint16(n + 1), s="t")} for n in range(2)]
    (batch,) = loader_class(Reader(windows), 2)
    assert (batch[-1]["x"].tolist(), batch[0]["x"].tolist()) == ([0, 1], [1, 2])
    assert (batch[0]["x"].dtype, batch[0]["s"]) == (torch.int32, ["t", "t"])


@both_readers
def test_collate_fn_gets_row_dicts(batched):
    loader = DataLoader(Reader(create_id_items(3, batched), batched), 2, collate_fn=list)
    assert list(loader) == [[{"id": 0}, {"id": 1}], [{"id": 2}]]


@both_readers
def test_transform_fn_converts_each_column(batched):
    reader = Reader(create_id_items(3, batched), batched)
    loader = BatchedDataLoader(reader, 2, lambda column: torch.as_tensor(column) / 2)
    assert collect_ids(loader) == [0, 0.5, 1]


@both_loaders
@both_readers
def test_stop_iteration_in_user_function_raises(loader_class, batched):
    loader = loader_class(Reader(create_id_items(4, batched), batched), 2, lambda _: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)


def test_changing_a_batch_touches_neither_the_reader_nor_another_batch():
    loader = DataLoader(Reader([Id(np.arange(4.0))], batched=True), 2)
    first, second = loader
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    loss = (weight * first["id"]).sum()
    second["id"].zero_()
    loss.backward()
    assert weight.grad.tolist() == [0, 1]
    assert collect_ids(loader) == [0, 1, 2, 3]


@both_loaders
@pytest.mark.parametrize("option", [{"batch_size": 0}, {"shuffling_queue_capacity": -1}])
def test_invalid_option_raises(loader_class, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be at least"):
        loader_class(Reader([]), **option)


def test_collate_keeps_decimals_strings_and_bytes_at_any_depth():
    samples = [
        {"a": [{"b": (Decimal(n), str(n), b"%d" % n)}], "c": item(x=n / 2, t=torch.tensor([n]))}
        for n in range(2)
    ]
    batch = decimal_friendly_collate(samples)
    assert batch["a"] == [{"b": [[Decimal(0), Decimal(1)], ["0", "1"], [b"0", b"1"]]}]
    assert (batch["c"].x.tolist(), batch["c"].t.tolist()) == ([0, 0.5], [[0], [1]])


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda n: [0] * n])
def test_collate_names_a_field_of_varying_size(make):
    with pytest.raises(ValueError, match=r"'a\.b' varies"):
        decimal_friendly_collate([{"a": {"b": make(n)}} for n in (1, 2)])
