"""With `num_batches`, each child keeps its position when the mixture or the ranks change."""

import itertools
from collections import Counter

import pytest
from children import (
    SeededLoader,
    UnsizedRange,
    collect_batches,
    create_shuffled_loader,
    save_and_load,
)

from loaders_combined import CombinedLoader

FIRST_IDS = {"a": 0, "b": 1000, "c": 2000}


def create_mixture(weights, shard=None, num_batches=12, size=60):
    children = {name: SeededLoader(size, FIRST_IDS[name], shard) for name in weights}
    return CombinedLoader(children, "weighted", weights=weights, num_batches=num_batches)


def read(loader, count):
    """Read `count` batches, from as many passes as necessary."""
    passes = itertools.chain.from_iterable(itertools.repeat(loader))
    return collect_batches(itertools.islice(passes, count))


def group_by_child(ids):
    return {name: [x for x in ids if 0 <= x - first < 1000] for name, first in FIRST_IDS.items()}


@pytest.mark.parametrize("stop_index", [1, 5, 12, 17])
@pytest.mark.parametrize(
    ("weights", "report"),
    [
        ({"a": 1, "b": 3}, r"weight of iterables\['a'\] was 3.0 and is now 1.0"),
        ({"a": 3, "b": 1, "c": 2}, r"iterables\['c'\] is new"),
        ({"b": 1}, r"iterables\['a'\] is dropped"),
    ],
)
def test_changed_mixture_keeps_child_positions(weights, report, stop_index):
    previous, loader, again = (
        create_mixture({"a": 3, "b": 1}),
        create_mixture(weights),
        create_mixture(weights),
    )
    seen = read(previous, stop_index)
    with pytest.warns(UserWarning, match=report) as reports:
        loader.load_state_dict(save_and_load(previous.state_dict()))
    assert len(reports) == 1
    again.load_state_dict(save_and_load(loader.state_dict()))

    rest = list(loader)
    assert rest == list(again)
    assert [row.batch_idx for row in rest] == list(range((stop_index - 1) % 12 + 1, 12))
    later = read(loader, 24)
    for name, ids in group_by_child(later).items():
        assert len(ids) == pytest.approx(24 * weights.get(name, 0) / sum(weights.values()), abs=1)
    for name, ids in group_by_child(seen + collect_batches(rest) + later).items():
        assert ids == SeededLoader(60, FIRST_IDS[name])._compute_order(0)[: len(ids)] or name == "c"
        assert len(set(ids)) == len(ids)


def test_changed_weights_apply_to_remainder_of_pass():
    previous, loader = (
        create_mixture(w, num_batches=40) for w in ({"a": 1, "b": 0}, {"a": 1, "b": 4})
    )
    read(previous, 20)
    with pytest.warns(UserWarning, match="weight"):
        loader.load_state_dict(previous.state_dict())
    assert Counter(row.dataloader_idx for row in loader) == {0: 4, 1: 16}


def test_child_with_weight_zero_keeps_position():
    state, seen = None, []
    for weights in ({"a": 1, "b": 1}, {"a": 0, "b": 1}, {"a": 1, "b": 1}):
        loader = create_mixture(weights)
        if state:
            with pytest.warns(UserWarning, match="weight"):
                loader.load_state_dict(state)
        seen += read(loader, 15)
        state = loader.state_dict()
    assert (
        group_by_child(seen)["a"]
        == SeededLoader(60)._compute_order(0)[: len(group_by_child(seen)["a"])]
    )


@pytest.mark.parametrize(
    "child", [range, UnsizedRange, lambda n: create_shuffled_loader(range(n), collate_fn=sum)]
)
@pytest.mark.parametrize("num_batches", [None, 10])
def test_changed_weights_keep_positions_of_stateless_children(child, num_batches):
    previous, loader = (
        CombinedLoader([child(30), ["x"] * 9], "weighted", weights=w, num_batches=num_batches)
        for w in ([1, 1], [5, 1])
    )
    seen = read(previous, 7)
    with pytest.warns(UserWarning, match="weight"):
        loader.load_state_dict(previous.state_dict())
    assert sorted([x for x in seen + read(loader, 60) if x != "x"][:30]) == list(range(30))


def test_nested_mixture_warns_once():
    previous, loader = (CombinedLoader([create_mixture({"a": 1, "b": w})]) for w in (1, 2))
    next(iter(previous))
    with pytest.warns(UserWarning, match="weight") as reports:  # noqa: PT031
        loader.load_state_dict(previous.state_dict())
        assert len(collect_batches(loader)) == 11
    assert len(reports) == 1


def test_changed_children_raise_in_other_modes_or_if_disjoint():
    with pytest.raises(ValueError, match="children"):
        create_mixture({"a": 1}).load_state_dict(create_mixture({"b": 1}).state_dict())
    with pytest.raises(ValueError, match="children"):
        CombinedLoader({"a": [1]}).load_state_dict(
            CombinedLoader({"a": [1], "b": [2]}).state_dict()
        )


def run_on_ranks(states, world_size, count, weights, **options):
    loaders = [create_mixture(weights, (rank, world_size), **options) for rank in range(world_size)]
    for loader in loaders if states else ():
        loader.load_sharded_state(states)
    seen = [read(loader, count) for loader in loaders]
    orders = {tuple(x // 1000 for x in ids) for ids in seen}
    assert len(orders) == 1, "the ranks must agree on the order of the children"
    return list(itertools.chain(*seen)), [save_and_load(x.state_dict()) for x in loaders]


@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 4, 2), (3, 3, 1)])
@pytest.mark.parametrize("stop_index", [1, 5, 12, 13])
def test_resharding_in_mid_pass_repeats_no_batch(sizes, stop_index):
    seen, states = [], None
    for world_size, count in zip(sizes, [stop_index, 4, 120], strict=True):
        more, states = run_on_ranks(states, world_size, count, {"a": 1, "b": 1})
        seen += more if count < 120 or world_size == 1 else []
    for name in "ab":
        first_cycle = group_by_child(seen)[name][:60]
        assert len(set(first_cycle)) == len(first_cycle)


def test_resharding_keeps_pass_length():
    _, states = run_on_ranks(None, 2, 5, {"a": 1, "b": 1})
    loader = create_mixture({"a": 1, "b": 1}, (0, 3))
    loader.load_sharded_state(states)
    assert [row.batch_idx for row in loader] == list(range(5, 12))


def test_resharding_with_changed_mixture_warns_once():
    seen, states = run_on_ranks(None, 2, 7, {"a": 1, "b": 1})
    with pytest.warns(UserWarning, match="is new.*weight.*num_batches was 12") as reports:
        more, _ = run_on_ranks(states, 3, 10, {"a": 2, "b": 1, "c": 1}, num_batches=8)
    assert len(reports) == 1
    assert len(set(seen + more)) == 14 + 30


def test_resharding_finishes_slowest_ranks_cycle_first():
    class Uneven(SeededLoader):
        def _select_shard(self, ids):
            return {(0, 2): ids[:3], (1, 2): ids[3:]}.get(self.shard, ids)

    def create_loader(shard):
        return CombinedLoader(Uneven(10, shard=shard), "weighted", num_batches=20)

    previous, loader = [create_loader((0, 2)), create_loader((1, 2))], create_loader((0, 1))
    ahead, behind = (read(each, 4) for each in previous)
    loader.load_sharded_state([each.state_dict() for each in previous])
    rest = collect_batches(loader)
    assert sorted(ahead[:3] + behind + rest[:3]) == sorted(rest[3:13]) == list(range(10))


@pytest.mark.parametrize("stop_index", [3, 5], ids=["in mid-pass", "between passes"])
def test_resharding_of_stateless_child_warns(stop_index):
    previous = [CombinedLoader(range(rank, 24, 2), "weighted", num_batches=5) for rank in range(2)]
    seen = [
        x
        for each in previous
        for x in (read(each, stop_index) if stop_index < 5 else collect_batches(each))
    ]
    assert sorted(seen) == list(range(2 * stop_index))
    loader = CombinedLoader(range(24), "weighted", num_batches=5)
    with pytest.warns(UserWarning, match="same fraction"):
        loader.load_sharded_state([each.state_dict() for each in previous])
    assert read(loader, 2) == [2 * stop_index, 2 * stop_index + 1]
