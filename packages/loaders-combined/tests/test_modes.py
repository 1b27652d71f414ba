import itertools
import math
import multiprocessing
import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from children import (
    MODES,
    ZIPPED_MODES,
    RestartingIterator,
    SeededLoader,
    UnsizedRange,
    collect_batches,
    create_shuffled_loader,
    to_builtin,
)
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from loaders_combined import CombinedBatch, CombinedLoader

Pair = namedtuple("Pair", "left right")


def create_two_loaders():
    return {"a": DataLoader(range(6), 4), "b": DataLoader(range(15), 5)}


@pytest.mark.parametrize(("mode", "length"), list(zip(MODES, [2, 3, 3, 5, 5], strict=True)))
def test_length_is_known_before_iter(mode, length):
    loader = CombinedLoader(create_two_loaders(), mode)
    assert len(loader) == length == sum(1 for _ in loader) == sum(1 for _ in loader)


def test_yielded_tuples_have_named_fields():
    first = next(iter(CombinedLoader([7, 8])))
    assert first == CombinedBatch(batch=7, batch_idx=0, dataloader_idx=0)
    assert first._fields == ("batch", "batch_idx", "dataloader_idx")


def test_max_size_fills_with_none():
    loader = CombinedLoader(([1, 2], [5, 6, 7, 8]), "max_size")
    assert collect_batches(loader) == [(1, 5), (2, 6), (None, 7), (None, 8)]


def test_sequential_restarts_batch_idx():
    loader = CombinedLoader([[1, 2], [], [3]], "sequential")
    assert list(loader) == [(1, 0, 0), (2, 1, 0), (3, 0, 2)]


def test_sequential_opens_children_lazily():
    children = [UnsizedRange(2) for _ in range(3)]
    next(iter(CombinedLoader(children, "sequential")))
    assert [child.opened for child in children] == [1, 0, 0]


def test_cycling_reshuffles():
    torch.manual_seed(0)
    loader = CombinedLoader(
        [create_shuffled_loader(range(20), batch_size=20), range(3)], "max_size_cycle"
    )
    orders = [tuple(order) for _ in range(2) for order, _ in collect_batches(loader)]
    assert len(set(orders)) == 6
    assert all(sorted(order) == list(range(20)) for order in orders)


def test_cycling_gives_each_cycle_its_own_epoch():
    sampled = DataLoader(range(20), 20, sampler=DistributedSampler(range(20), 1, 0))
    loader = CombinedLoader([sampled, range(3)], "max_size_cycle")
    assert len({tuple(order) for _ in range(2) for order, _ in collect_batches(loader)}) == 6


def test_cycling_reopens_no_child_after_the_last_batch():
    short, equal = UnsizedRange(2), (x for x in range(4))
    assert len(collect_batches(CombinedLoader([short, equal, range(4)], "max_size_cycle"))) == 4
    assert short.opened == 2


@pytest.mark.parametrize("other", [[1, 2, 3], []])
@pytest.mark.parametrize("empty", [[], UnsizedRange(0), DataLoader([])])
def test_cycling_empty_child_raises(empty, other):
    with pytest.raises(ValueError, match=r"iterables\['bad'\] is empty"):
        collect_batches(CombinedLoader({"bad": empty, "other": other}, "max_size_cycle"))


def test_cycling_generator_raises():
    loader = CombinedLoader({"a": [1, 2, 3], "once": (x for x in [1])}, "max_size_cycle")
    with pytest.raises(ValueError, match=r"iterables\['once'\] is exhausted"):
        collect_batches(loader)


class OneShotIterator:
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.items)


@pytest.mark.parametrize("once", [iter, OneShotIterator])
@pytest.mark.parametrize("mode", MODES)
def test_exhausted_iterator_raises_in_next_pass(mode, once):
    weights = {"weights": [1, 1]} if mode == "weighted" else {}
    loader = CombinedLoader([once([1, 2]), [3, 4]], mode, **weights)
    assert collect_batches(loader)
    with pytest.raises(ValueError, match=r"iterables\[0\] is exhausted"):
        collect_batches(loader)


def test_restartable_iterator_is_reopened():
    loader = CombinedLoader([RestartingIterator(2), range(5)], "max_size_cycle")
    assert (
        [x for x, _ in collect_batches(loader)]
        == [x for x, _ in collect_batches(loader)]
        == [0, 1, 0, 1, 0]
    )


def test_endless_children_continue_across_passes():
    loader = CombinedLoader([[7, 8], itertools.count()])
    assert collect_batches(loader) + collect_batches(loader) == [[7, 0], [8, 1], [7, 2], [8, 3]]
    endless = CombinedLoader([[7, 8], itertools.count()], "max_size_cycle")
    assert collect_batches(itertools.islice(endless, 101))[-1] == [7, 100]


@pytest.mark.parametrize("mode", MODES)
def test_len_with_unknown_child_length_raises(mode):
    with pytest.raises(TypeError, match=r"iterables\[1\] has no length"):
        len(CombinedLoader([[1], UnsizedRange(3)], mode))


def test_nested_combined_loader_is_one_child():
    inner = CombinedLoader([[1], [2]], "sequential")
    loader = CombinedLoader({"inner": inner, "outer": [5, 6, 7]}, "max_size_cycle")
    assert len(loader) == 3
    assert [batch["inner"] for batch in collect_batches(loader)] == [
        (1, 0, 0),
        (2, 0, 1),
        (1, 0, 0),
    ]


def test_batches_keep_container_types():
    def nesting(a, b):
        return OrderedDict(x=Pair(a, [b]), y=defaultdict(list, {"it's)": (a,), 3: b}))

    batch = next(iter(CombinedLoader(nesting(range(1, 3), range(2, 4))))).batch
    assert repr(batch) == repr(nesting(1, 2))


X, Y = torch.zeros(2, 3), torch.ones(2, dtype=torch.long)


@pytest.mark.parametrize(
    "ready",
    [
        [1, 2.5, "text", None],
        [X, X],
        (X, X),
        [(X, Y), (X, Y)],
        [Pair(X, 1), Pair(X, 2)],
        [{"x": X, "names": ["a", "b"]}] * 2,
        [{"inputs": {"x": X}}, {"inputs": {"x": X}}],
        [{"x": 1}, {"x": 2}],
        [np.zeros(3), np.ones(3)],
        list(DataLoader(TensorDataset(X, Y))),
        deque([[X, X], [X, X]]),
    ],
)
def test_list_of_collated_batches_is_one_child(ready):
    given = list(map(id, ready))
    assert [id(batch) for batch, _, _ in CombinedLoader(ready)] == given
    assert [id(batch["a"]) for batch, _, _ in CombinedLoader({"a": ready})] == given


@pytest.mark.parametrize(
    "two", [[[X, X], [X]], [[X, range(2)]], [(1, 2), (3,)], [{"a": [X]}, {"a": [(X, Y)]}]]
)
def test_list_of_iterables_is_collection(two):
    assert len(CombinedLoader(two).flattened) == 2


@pytest.mark.parametrize(
    "iterables", [None, "data.parquet", {"a": 1}, [range(2), None], [{"a": range(2), "b": None}]]
)
def test_non_iterable_child_raises(iterables):
    with pytest.raises(TypeError, match="is not an iterable of batches"):
        CombinedLoader(iterables)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, lambda x: (x,)])
def test_nesting_beyond_depth_limit_raises(wrap):
    nested = range(2)
    for _ in range(32):
        nested = wrap(nested)
    assert len(collect_batches(CombinedLoader(nested))) == 2
    with pytest.raises(ValueError, match="more than 32 levels"):
        CombinedLoader(wrap(nested))


def test_unknown_mode_raises_with_choices():
    with pytest.raises(ValueError, match="'longest'.*" + ", ".join(MODES)):
        CombinedLoader([1], "longest")


def test_flattened_can_be_replaced():
    loader = CombinedLoader({"a": [1], "b": ([2], [3])})
    assert loader.flattened == [[1], [2], [3]]
    loader.flattened = [[4], [5], [6]]
    assert loader.iterables == {"a": [4], "b": ([5], [6])}
    assert collect_batches(loader) == [{"a": 4, "b": (5, 6)}]
    with pytest.raises(ValueError, match="given 1 iterables, but the loader has 3"):
        loader.flattened = [[1]]


def test_samplers_are_nested_like_the_input():
    child = DataLoader(range(4), 2)
    loader = CombinedLoader({"a": child, "b": [child, range(3)]})
    assert loader.sampler == {"a": child.sampler, "b": [child.sampler, None]}
    assert loader.batch_sampler == {"a": child.batch_sampler, "b": [child.batch_sampler, None]}


@pytest.mark.parametrize(("mode", "total"), list(zip(MODES, [6, 15, 15, 21, 21], strict=True)))
def test_dataset_length_is_reduced_by_mode(mode, total):
    assert CombinedLoader(create_two_loaders(), mode).dataset_length() == total
    assert CombinedLoader([CombinedLoader(create_two_loaders(), mode)]).dataset_length() == total
    with pytest.raises(TypeError, match="no child"):
        CombinedLoader(UnsizedRange(2), mode).dataset_length()


@pytest.mark.parametrize("child", [range, UnsizedRange, lambda n: DataLoader(range(n), None)])
@pytest.mark.parametrize("mode", MODES)
def test_limit_acts_as_end_of_child(mode, child):
    loader = CombinedLoader({"a": child(9), "b": range(9), "c": range(4)}, mode)
    loader.limits = [2, 5, math.inf]
    stop_index = CombinedLoader({"a": range(2), "b": range(5), "c": range(4)}, mode)
    assert list(loader) == list(stop_index)
    assert len(loader) == len(stop_index)


def test_limits_accept_scalar_list_and_nesting():
    loader = CombinedLoader({"a": range(9), "b": [range(9), itertools.count()]}, "sequential")
    assert loader.limits is None
    loader.limits = 2
    assert (loader.limits, len(loader), collect_batches(loader)) == ([2, 2, 2], 6, [0, 1] * 3)
    loader.limits = {"a": 0, "b": [None, 1.0]}
    assert (loader.limits, collect_batches(loader)) == ([0, math.inf, 1], [*range(9), 2])
    loader.limits = None
    assert loader.limits is None


@pytest.mark.parametrize(
    ("limits", "error", "message"),
    [
        ([1], ValueError, "1 entries"),
        (0.5, ValueError, "0.5"),
        (-1, ValueError, "-1"),
        (math.nan, ValueError, "nan"),
        ("2", TypeError, "'2'"),
    ],
)
def test_invalid_limits_raise(limits, error, message):
    with pytest.raises(error, match=message):
        CombinedLoader([[1], [2]]).limits = limits


def test_next_follows_latest_iterator():
    loader = CombinedLoader([UnsizedRange(3), range(3)])
    with pytest.raises(RuntimeError, match=r"iter\(loader\)"):
        next(loader)
    older = iter(loader)
    assert next(older).batch_idx == 0
    iter(loader)
    assert next(loader).batch_idx == 0
    assert collect_batches(older) == [[1, 1], [2, 2]]
    assert collect_batches(pickle.loads(pickle.dumps(loader))) == [[1, 1], [2, 2]]


def test_set_epoch_reaches_children_and_samplers():
    sampler, batched = (DistributedSampler(range(4), 2, 0) for _ in range(2))
    child, deep = SeededLoader(4), SeededLoader(4)
    loader = CombinedLoader(
        [
            DataLoader(range(4), sampler=sampler),
            DataLoader(range(4), batch_sampler=BatchSampler(batched, 2, False)),
            child,
            CombinedLoader(deep),
        ]
    )
    loader.set_epoch(2**63 - 1)
    assert {x.epoch for x in (sampler, batched, child, deep)} == {2**63 - 1}
    assert collect_batches(loader)
    iter(loader)
    assert {x.epoch for x in (sampler, batched, child, deep)} == {0}
    for bad in (-1, 2**63):
        with pytest.raises(ValueError, match="epoch is"):
            loader.set_epoch(bad)


@pytest.mark.parametrize("mode", MODES)
def test_order_depends_only_on_epoch(mode):
    def create_loader():
        return CombinedLoader([SeededLoader(4), SeededLoader(9, 10)], mode)

    loader, before = create_loader(), torch.get_rng_state()
    passes = [collect_batches(loader) for _ in range(4)]
    assert all(a != b for a, b in itertools.combinations(passes, 2))
    for used in (loader, create_loader()):
        for epoch in (2, 2, 1, 3, 0):
            used.set_epoch(epoch)
            assert collect_batches(used) == passes[epoch]
            used.set_epoch(epoch)
            next(iter(used))
    assert torch.equal(torch.get_rng_state(), before)


def test_shuffled_children_follow_the_global_seed_and_differ_from_each_other():
    def read_first_batch(seed):
        torch.manual_seed(seed)
        return collect_batches(
            CombinedLoader([create_shuffled_loader(range(20), batch_size=20) for _ in range(2)])
        )[0]

    assert read_first_batch(1) == read_first_batch(1) != read_first_batch(2)
    assert read_first_batch(1)[0] != read_first_batch(1)[1]


def test_child_with_own_generator_keeps_its_order():
    alone, child = (
        create_shuffled_loader(range(9), generator=torch.Generator().manual_seed(1)) for _ in "ab"
    )
    loader = CombinedLoader(child)
    for _ in range(3):
        assert collect_batches(loader) == to_builtin(list(alone))


@pytest.mark.parametrize("mode", ZIPPED_MODES)
def test_child_error_propagates_and_breaks_pass(mode):
    iterator = iter(CombinedLoader([(1 // x for x in [1, 0, 1]), range(3)], mode))
    next(iterator)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    with pytest.raises(RuntimeError, match="cannot continue"):
        next(iterator)


def count_workers():
    return len(multiprocessing.active_children())


@pytest.mark.parametrize("persistent", [False, True])
def test_reset_shuts_workers_down(persistent):
    def create_child():
        return DataLoader(range(9), num_workers=1, persistent_workers=persistent)

    before = count_workers()
    loader = CombinedLoader(
        [create_child(), CombinedLoader(create_child(), "weighted", num_batches=3)]
    )
    open_iterator = iter(loader)
    next(open_iterator)
    assert count_workers() == before + 2
    loader.reset()
    assert count_workers() == before
    with pytest.raises(RuntimeError, match="cannot continue"):
        next(open_iterator)
    assert [first for first, _ in collect_batches(loader)] == [[0], [1], [2]]
    loader.reset()


def test_workers_shut_down_at_end_of_pass():
    before = count_workers()
    loader = CombinedLoader([range(1), CombinedLoader(DataLoader(range(9), num_workers=1))])
    assert len(collect_batches(loader)) == 1
    assert count_workers() == before
    iterator = iter(loader)
    assert count_workers() == before + 1
    iterator.close()
    assert count_workers() == before


def test_close_reaches_children_and_keeps_the_position():
    def create_loader():
        return CombinedLoader([SeededLoader(4), (x for x in range(4))])

    loader, resumed = create_loader(), create_loader()
    first = next(iter(loader)).batch
    loader.close()
    loader.close()
    assert loader.flattened[0].closed
    assert next(loader.flattened[1]) == 1
    resumed.load_state_dict(loader.state_dict())
    assert [first, *collect_batches(resumed)] == collect_batches(create_loader())
