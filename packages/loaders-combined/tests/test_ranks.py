import itertools

import pytest
from children import SeededLoader, UnsizedRange, collect_batches, save_and_load

from loaders_combined import CombinedLoader

EVERY_ID = [*range(7), *range(100, 111), *range(200, 202)]


def create_loader(mode, rank, world_size, **options):
    shard = (rank, world_size)
    inner = CombinedLoader(
        [SeededLoader(11, 100, shard), SeededLoader(2, 200, shard)], "sequential"
    )
    return CombinedLoader([SeededLoader(7, 0, shard), inner], mode, **options)


def list_ids(batch):
    if isinstance(batch, list):
        return [x for part in batch for x in list_ids(part)]
    return [] if batch is None else list_ids(batch[0]) if isinstance(batch, tuple) else [batch]


def run(mode, states, world_size, steps):
    """Read up to `steps` batches on each rank. An exhausted rank finishes its pass."""
    loaders = [create_loader(mode, rank, world_size) for rank in range(world_size)]
    seen = []
    for loader in loaders:
        if states:
            loader.load_sharded_state(states)
        loader.set_epoch(3)
        seen += list_ids(collect_batches(itertools.islice(loader, steps)))
    return seen, [save_and_load(loader.state_dict()) for loader in loaders]


@pytest.mark.parametrize("sizes", [(2, 3), (3, 1), (1, 4), (2, 4, 3), (3, 2, 1)])
@pytest.mark.parametrize("mode", ["sequential", "weighted", "max_size"])
def test_resharding_yields_each_unread_batch_once(mode, sizes):
    for steps in range(1, 9):
        seen, states = [], None
        for world_size, step_count in zip(
            sizes, [*[steps, 1][: len(sizes) - 1], None], strict=True
        ):
            if len(seen) < len(EVERY_ID):
                more, states = run(mode, states, world_size, step_count)
                seen += more
        assert sorted(seen) == EVERY_ID


def test_shard_is_common_shard_of_children():
    assert create_loader("min_size", 1, 2).shard == (1, 2)
    assert CombinedLoader([SeededLoader(4, shard=(1, 2)), [1]]).shard is None
    assert (
        CombinedLoader([SeededLoader(4, shard=(1, 2)), SeededLoader(4, shard=(0, 2))]).shard is None
    )


@pytest.mark.parametrize(
    ("mode", "limits", "cause"),
    [
        ("min_size", None, "in the mode 'min_size'"),
        ("max_size_cycle", None, "in the mode 'max_size_cycle'"),
        ("sequential", 2, "with limits"),
    ],
)
def test_resharding_other_modes_raises_in_mid_pass(mode, limits, cause):
    previous, loader, fresh = (create_loader(mode, 0, size) for size in (1, 2, 2))
    previous.limits = loader.limits = fresh.limits = limits
    iterator = iter(previous)
    next(iterator)
    with pytest.raises(ValueError, match=f"{cause}.*restart_loaders"):
        loader.load_sharded_state([previous.state_dict()])
    list(iterator)
    loader.load_sharded_state([previous.state_dict()])
    fresh.set_epoch(1)
    assert collect_batches(loader) == collect_batches(fresh)


def create_mixture(child, num_batches):
    return CombinedLoader(child, "weighted", num_batches=num_batches)


@pytest.mark.parametrize("passes", [1, 2, 4])
def test_resharding_between_passes_continues_long_child(passes):
    seen, states = [], None
    for world_size, count in [(2, passes), (3, 1), (1, 24)]:
        loaders = [
            create_mixture(SeededLoader(24, shard=(r, world_size)), 3) for r in range(world_size)
        ]
        for loader in loaders:
            if states:
                loader.load_sharded_state(states)
            seen += [batch for _ in range(count) for batch in collect_batches(loader)]
            assert loader.flattened[0].reads == 3 * count
        states = [save_and_load(loader.state_dict()) for loader in loaders]
    assert sorted(seen[:24]) == list(range(24))


def test_resharding_continues_stateless_child_from_same_fraction():
    previous = [create_mixture(range(rank, 24, 2), 3) for rank in range(2)]
    assert sorted(batch for loader in previous for batch in collect_batches(loader)) == list(
        range(6)
    )
    loader = create_mixture(range(24), 3)
    with pytest.warns(UserWarning, match="same fraction"):
        loader.load_sharded_state([each.state_dict() for each in previous])
    assert collect_batches(loader) == [6, 7, 8]


@pytest.mark.parametrize("child", [range, UnsizedRange])
def test_resharding_raises_only_while_stateless_child_is_partly_read(child):
    def resume_after(steps):
        previous, loader = (
            CombinedLoader([child(2), SeededLoader(3), child(2)], "sequential") for _ in "ab"
        )
        list(itertools.islice(previous, steps))
        loader.load_sharded_state([previous.state_dict()])
        return collect_batches(loader)

    assert resume_after(3) == [*list(SeededLoader(3))[1:], 0, 1]
    with pytest.raises(ValueError, match=r"iterables\[0\] is partly read.*restart_loaders"):
        resume_after(1)
