import itertools
import math
from collections import Counter
from fractions import Fraction

import pytest
from children import SeededLoader, UnsizedRange, collect_batches
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from loaders_combined import CombinedLoader


def create_weighted(iterables, weights=None, **options):
    return CombinedLoader(iterables, "weighted", weights=weights, **options)


def list_child_indices(loader):
    return [index for _, _, index in loader]


def select_child_batches(index, loader):
    return [batch for batch, _, source in loader if source == index]


def test_pass_yields_every_batch_once_in_child_order():
    loader = create_weighted({"a": range(30), "b": [UnsizedRange(7)]}, {"a": 1, "b": [5]})
    assert [batch_idx for _, batch_idx, _ in loader] == list(range(37))
    assert (select_child_batches(0, loader), select_child_batches(1, loader)) == (
        list(range(30)),
        list(range(7)),
    )


@pytest.mark.parametrize("unused", [range(3), UnsizedRange(3)])
def test_weight_zero_excludes_child(unused):
    loader = create_weighted([range(4), unused], [1, 0])
    assert list(loader) == [(x, x, 0) for x in range(4)]
    assert len(loader) == 4
    assert not getattr(unused, "opened", 0)


def test_order_depends_on_seed_and_epoch():
    def create_loader(seed):
        return create_weighted([range(30), range(30)], seed=seed)

    assert (
        list_child_indices(create_loader(0))
        == list_child_indices(create_loader(0))
        != list_child_indices(create_loader(1))
    )
    loader = create_loader(0)
    assert list_child_indices(loader) != list_child_indices(loader)


def test_default_weights_spread_each_child_over_the_whole_pass():
    indices = list_child_indices(create_weighted([range(900), range(100)]))
    assert all(9 <= sum(indices[start : start + 100]) <= 11 for start in range(0, 1000, 100))


def test_endless_children_mix_by_weight():
    loader = create_weighted([itertools.count(), itertools.count()], [3, 1])
    assert abs(sum(list_child_indices(itertools.islice(loader, 4000))) - 1000) <= 1


def test_explicit_weights_make_order_independent_of_lengths():
    shorter, longer = (
        list_child_indices(create_weighted([range(n), range(20)], [1, 1])) for n in (20, 21)
    )
    assert longer == [*shorter, 0]
    counted = [
        list_child_indices(create_weighted([range(n), range(5)], [2, 1], num_batches=30))
        for n in (3, 40)
    ]
    assert counted[0] == counted[1]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    weights=st.lists(st.sampled_from([0, 0.1, 0.3, 0.7, 1, 2, 50]), min_size=1, max_size=5).filter(
        any
    ),
    total=st.integers(1, 40),
    first_epoch=st.sampled_from([0, 1, 2**62]),
)
def test_counts_are_within_one_of_quota_and_passes_are_contiguous(weights, total, first_epoch):
    loader = create_weighted([range(13)] * len(weights), weights, num_batches=total)
    loader.set_epoch(first_epoch)
    passes = [list(loader) for _ in range(5)]
    assert {len(loader), *map(len, passes)} == {total}
    for index, weight in enumerate(weights):
        quota = Fraction(str(weight)) * total / sum(Fraction(str(w)) for w in weights)
        assert all(abs(len(select_child_batches(index, each)) - quota) < 1 for each in passes)
        seen = select_child_batches(index, itertools.chain(*passes))
        assert all(b == (a + 1) % 13 for a, b in itertools.pairwise(seen))


def test_quota_below_one_batch_accumulates_over_epochs():
    loader = create_weighted([range(5), range(5)], [99, 1], num_batches=10)
    assert abs(sum(sum(list_child_indices(loader)) for _ in range(100)) - 10) <= 2


@pytest.mark.parametrize(
    "child", [UnsizedRange, SeededLoader, lambda n: DataLoader(range(n), None, True)]
)
def test_successive_epochs_continue_through_long_child(child):
    long = child(12)
    loader = create_weighted([long, range(2)], [1, 1], num_batches=8)
    seen = [batch for _ in range(6) for batch in select_child_batches(0, loader)]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert getattr(long, "reads", 24) == 24


@pytest.mark.parametrize("epochs", [(1, 2, 3), (3, 6, 9), (2**62, 7, 5)])
def test_nonconsecutive_epochs_skip_no_batch(epochs):
    stateful = SeededLoader(50, 100)
    loader = create_weighted([DataLoader(range(50), None), range(50), stateful], num_batches=12)
    triplets = []
    for epoch in epochs:
        loader.set_epoch(epoch)
        triplets += loader
    assert select_child_batches(0, triplets) == select_child_batches(1, triplets) == list(range(12))
    assert len(set(select_child_batches(2, triplets))) == stateful.reads == 12


def test_first_and_latest_epoch_can_be_repeated():
    loader = create_weighted([SeededLoader(4), range(7), UnsizedRange(5)], [1, 1, 1], num_batches=9)
    passes = [collect_batches(loader) for _ in range(4)]
    assert all(a != b for a, b in itertools.combinations(passes, 2))
    for epoch in (3, 3, 0, 0, 1, 2, 2, 3):
        loader.set_epoch(epoch)
        next(iter(loader))
        loader.set_epoch(epoch)
        assert collect_batches(loader) == passes[epoch]


def test_reset_keeps_position_in_long_child():
    loader = create_weighted([UnsizedRange(12), SeededLoader(12, 20)], [1, 1], num_batches=8)
    seen = Counter()
    for _ in range(3):
        seen.update(collect_batches(loader))
        loader.reset()
    assert len(seen) == 24


def test_limited_child_cycles_within_limit():
    loader = create_weighted([UnsizedRange(9), range(9)], [1, 1], num_batches=10)
    loader.limits = [2, 3]
    triplets = list(loader)
    assert (select_child_batches(0, triplets), select_child_batches(1, triplets)) == (
        [0, 1, 0, 1, 0],
        [0, 1, 2, 0, 1],
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": [1, 2]}, ValueError, r"a dict with the keys \['a', 'b'\]"),
        ({"weights": {"a": 1, "c": 1}}, ValueError, "a dict with the keys"),
        ({"weights": {"a": 1, "b": 1}}, ValueError, r"weights\['b'\] is 1.*a list of 1"),
        ({"weights": {"a": -1, "b": [1]}}, ValueError, r"iterables\['a'\] is -1"),
        ({"weights": {"a": math.nan, "b": [1]}}, ValueError, "nan"),
        ({"weights": {"a": math.inf, "b": [1]}}, ValueError, "inf"),
        ({"weights": {"a": "1", "b": [1]}}, TypeError, "pass a number"),
        ({"weights": {"a": 0, "b": [0]}}, ValueError, "all weights are 0"),
        ({"num_batches": 0}, ValueError, "num_batches is 0"),
        ({"seed": None}, TypeError, "seed is None"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        create_weighted({"a": [1], "b": [[2]]}, **options)


@pytest.mark.parametrize("options", [{"weights": [1]}, {"num_batches": 3}])
def test_weighted_options_raise_in_other_modes(options):
    with pytest.raises(ValueError, match="mode='weighted'"):
        CombinedLoader([[1]], "sequential", **options)


def test_child_without_length_or_weights_raises():
    with pytest.raises(TypeError, match=r"iterables\[1\] has no length.*pass weights"):
        iter(create_weighted([[1], UnsizedRange(2)]))


def test_length_error_of_child_is_included_in_message():
    class Damaged(UnsizedRange):
        def __len__(self):
            raise TypeError("9.parquet is truncated")

    with pytest.raises(TypeError, match=r"iterables\[1\] has no length.*9.parquet is truncated"):
        iter(create_weighted([[1], Damaged(2)]))


@pytest.mark.parametrize(("children", "weights"), [([[1], []], [1, 1]), ([[], []], None)])
def test_empty_child_with_num_batches_raises(children, weights):
    with pytest.raises(ValueError, match=r"iterables\[1\].* empty"):
        list(create_weighted(children, weights, num_batches=4))
