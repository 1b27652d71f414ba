import copy
import itertools
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from children import (
    MODES,
    AugmentedDataset,
    CallCounter,
    ContinuingIterator,
    DrawingSampler,
    LateRandomStream,
    LateShuffler,
    OwnGeneratorDataset,
    RestartingIterator,
    ResumableLoader,
    ResumableLoaderWithEpoch,
    SeededLoader,
    ShuffleBuffer,
    SortedAtFirst,
    StatefulCallCounter,
    UnsizedRange,
    collect_batches,
    create_shuffled_loader,
    draw_from_all,
    get_global_states,
    restore_global_states,
    save_and_load,
    seed_all,
    to_builtin,
)
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from loaders_combined import CombinedLoader

# torchdata calls a function that newer versions of torch deprecate.
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

SETTINGS = {mode: {"mode": mode} for mode in MODES[:4]} | {
    "weighted": {"mode": "weighted", "weights": {"a": 1, "b": 2}},
    "counted": {"mode": "weighted", "weights": {"a": 1, "b": 2}, "num_batches": 5},
}


def train(loader, epochs, save=None, resume=None):
    """Log the batches and draws of a training loop, and call `save` at every position."""
    log, first_epoch, generators = resume or ([], 0, None)
    log = list(log)

    def save_checkpoint(epoch):
        if save:
            save((save_and_load(loader.state_dict()), (list(log), epoch, get_global_states())))

    if generators:
        restore_global_states(generators)
    save_checkpoint(first_epoch)
    for epoch in range(first_epoch, epochs):
        loader.set_epoch(epoch)
        iterator = iter(loader)
        save_checkpoint(epoch)
        for triplet in iterator:
            log.append((to_builtin(triplet), draw_from_all()))
            save_checkpoint(epoch)
        save_checkpoint(epoch + 1)
    return log


def check_resume(create_loader, epochs=2, every=1):
    """Assert that resuming from each checkpoint, also a second time, reproduces the log."""
    seed_all(0)
    expected = train(create_loader(), epochs)
    seed_all(0)
    checkpoints = []
    assert train(create_loader(), epochs, checkpoints.append) == expected, "saving changed the run"
    assert len(expected) >= epochs

    def resume_training(checkpoint, save=None):
        seed_all(123)
        loader = create_loader()
        loader.load_state_dict(checkpoint[0])
        return train(loader, epochs, save, checkpoint[1])

    for checkpoint in checkpoints[every - 1 :: every]:
        assert resume_training(checkpoint) == expected
    if every == 1:
        later = []
        resume_training(checkpoints[3], later.append)
        for checkpoint in later[:3]:
            assert resume_training(checkpoint) == expected


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def create_with_shared_generator(create_loader):
    generator = create_generator(1)
    return create_loader(2, generator), create_loader(5, generator)


def create_replacement_loader(size, generator):
    sampler = RandomSampler(range(99), True, 20 * size, generator)
    return DataLoader(range(99), 20, sampler=sampler, collate_fn=list)


def create_late_random_stream(size, generator):
    stream = LateRandomStream(size, 1, lambda: torch.rand((), generator=generator).item())
    stream.generator = generator
    return stream


CHILDREN = {
    "lists": lambda: ([1, 2], range(5)),
    "plain": lambda: (UnsizedRange(2), RestartingIterator(5)),
    "mixed": lambda: (SeededLoader(2), UnsizedRange(5)),
    "long stateful": lambda: (range(2), SeededLoader(5)),
    "bookmarked": lambda: (ResumableLoader(2), ResumableLoader(5)),
    "bookmarked with epoch": lambda: (ResumableLoaderWithEpoch(2), ResumableLoaderWithEpoch(5)),
    "augmented": lambda: (
        create_shuffled_loader(AugmentedDataset(3), batch_size=2),
        create_shuffled_loader(AugmentedDataset(4)),
    ),
    "own generators": lambda: (
        create_shuffled_loader(AugmentedDataset(3), generator=create_generator(1)),
        create_shuffled_loader(range(4)),
    ),
    "shared generator": lambda: create_with_shared_generator(
        lambda n, g: create_shuffled_loader(range(n), generator=g)
    ),
    "with replacement": lambda: create_with_shared_generator(create_replacement_loader),
    "the global generator": lambda: [
        create_replacement_loader(n, torch.default_generator) for n in (2, 5)
    ],
    "generators as attributes": lambda: (
        create_shuffled_loader(OwnGeneratorDataset(3)),
        DataLoader(AugmentedDataset(5), sampler=DrawingSampler(5)),
    ),
    "stateful datasets": lambda: [create_shuffled_loader(StatefulCallCounter(n)) for n in (2, 6)],
    "shuffle buffers": lambda: (ShuffleBuffer(3), DataLoader(ShuffleBuffer(8), 2)),
    "late draws": lambda: (
        LateRandomStream(2, 1, draw_from_all),
        DataLoader(LateRandomStream(10, 4, draw_from_all), 2),
    ),
    "late draws from a shared generator": lambda: create_with_shared_generator(
        create_late_random_stream
    ),
    "sorted at first": lambda: (SortedAtFirst(2), SortedAtFirst(7)),
    "distributed sampler": lambda: (
        DataLoader(range(6), sampler=DistributedSampler(range(6), 2, 0)),
        range(5),
    ),
    "torchdata": lambda: [StatefulDataLoader(AugmentedDataset(n), 2, shuffle=True) for n in (4, 7)],
    "nested": lambda: (
        CombinedLoader([create_shuffled_loader(AugmentedDataset(3)), SeededLoader(2)]),
        CombinedLoader(
            [create_shuffled_loader(range(2), generator=create_generator(1)), SeededLoader(3)],
            "sequential",
        ),
    ),
    "nested and counted": lambda: (
        CombinedLoader(
            [UnsizedRange(4), SeededLoader(3)], "weighted", weights=[1, 1], num_batches=3
        ),
        CombinedLoader([SeededLoader(2), range(4)], "max_size_cycle"),
    ),
}


def combine(children, setting):
    return CombinedLoader(dict(zip("ab", children, strict=True)), **SETTINGS[setting])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", CHILDREN)
def test_resume_from_every_position_is_exact(kind, setting):
    check_resume(lambda: combine(CHILDREN[kind](), setting))


@pytest.mark.parametrize("setting", SETTINGS)
def test_resume_with_limits_and_endless_generator_is_exact(setting):
    def create_loader():
        loader = combine([(draw_from_all() for _ in itertools.count()), SeededLoader(9)], setting)
        loader.limits = [2, 3]
        return loader

    check_resume(create_loader, epochs=3)


@pytest.mark.parametrize("setting", ["min_size", "max_size_cycle", "counted"])
def test_resume_of_restarting_and_continuing_iterators_is_exact(setting):
    def create_loader():
        loader = combine([ContinuingIterator(), RestartingIterator(9)], setting)
        loader.limits = [2, 3]
        return loader

    check_resume(create_loader, epochs=3)


def test_resume_is_exact_when_only_some_cycles_draw():
    check_resume(lambda: CombinedLoader([LateShuffler(), range(24)], "max_size_cycle"), 1)


def test_resume_with_cached_gaussian_is_exact(monkeypatch):
    """NumPy and Python generate Gaussians in pairs, and cache the second for the next call."""

    def draw_gaussians():
        return np.random.standard_normal() + random.gauss(0, 1)  # noqa: NPY002

    monkeypatch.setitem(globals(), "draw_from_all", draw_gaussians)
    for setting in SETTINGS:
        check_resume(lambda s=setting: combine([range(3), UnsizedRange(4)], s))
        check_resume(
            lambda s=setting: combine([UnsizedRange(3), LateRandomStream(4, 1, draw_gaussians)], s)
        )


def test_self_seeding_stream_keeps_its_order():
    class SelfSeeding:
        def __iter__(self):
            seed_all(5)
            return (draw_from_all() for _ in range(4))

    expected = list(SelfSeeding())
    assert [batch for batch, _, _ in CombinedLoader(SelfSeeding()) if draw_from_all()] == expected


def test_resume_with_limited_inner_loader_is_exact():
    def create_loader():
        inner = combine([UnsizedRange(5), create_shuffled_loader(range(5))], "counted")
        loader = CombinedLoader([range(2), inner], "sequential")
        loader.limits = 3
        return loader

    check_resume(create_loader, epochs=3)


def test_resume_counts_the_batch_that_min_size_drops():
    check_resume(lambda: CombinedLoader([itertools.count(), [1, 2]]), epochs=3)


WITH_WORKERS = {
    "fresh": lambda: create_shuffled_loader(AugmentedDataset(5), batch_size=3, num_workers=1),
    "own generator": lambda: create_shuffled_loader(
        AugmentedDataset(5), batch_size=3, num_workers=1, generator=create_generator(1)
    ),
    "persistent": lambda: create_shuffled_loader(
        AugmentedDataset(8), batch_size=4, num_workers=1, persistent_workers=True
    ),
    "persistent with own generator": lambda: create_shuffled_loader(
        range(8),
        batch_size=4,
        num_workers=1,
        persistent_workers=True,
        generator=create_generator(1),
    ),
    "stream": lambda: DataLoader(ShuffleBuffer(6), 3, num_workers=1),
    "torchdata": lambda: StatefulDataLoader(AugmentedDataset(8), 4, shuffle=True, num_workers=1),
}


def test_torchdata_child_keeps_its_worker_init_fn():
    child = StatefulDataLoader(AugmentedDataset(8), 4, num_workers=1, worker_init_fn=abs)
    loader = CombinedLoader([CombinedLoader([child]), range(2)])
    assert [child.worker_init_fn for _ in loader] == [abs, abs]
    assert child.worker_init_fn is abs


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_resume_is_exact_when_workers_restart_in_mid_pass(kind):
    check_resume(lambda: combine([WITH_WORKERS[kind](), range(4)], "max_size_cycle"), 1, every=5)


@pytest.mark.parametrize("setting", SETTINGS)
def test_resume_of_shuffled_pass_needs_no_global_rng_state(setting):
    def create_loader():
        return combine(
            [create_shuffled_loader(range(6), batch_size=3), create_shuffled_loader(range(5))],
            setting,
        )

    loader, resumed = create_loader(), create_loader()
    iterator = iter(loader)
    next(iterator)
    resumed.load_state_dict(loader.state_dict())
    torch.manual_seed(99)
    before = torch.get_rng_state()
    rest = iter(resumed)
    assert torch.equal(torch.get_rng_state(), before)
    assert collect_batches(rest) == collect_batches(iterator)


@pytest.mark.parametrize("sampler", [RandomSampler(range(400)), DrawingSampler(400)])
def test_late_resume_loads_as_few_batches_as_early_resume(sampler):
    def count_loads_after(count):
        loaded = []
        loader, resumed = (
            CombinedLoader(DataLoader(range(400), 2, sampler=sampler, collate_fn=collate))
            for collate in (list, lambda rows: loaded.append(rows) or rows)
        )
        iterator = iter(loader)
        list(itertools.islice(iterator, count))
        resumed.load_state_dict(loader.state_dict())
        assert next(resumed) == next(iterator)
        return len(loaded)

    assert count_loads_after(190) == count_loads_after(10) < 5


def test_resume_skips_indices_after_wrapper_replaces_its_loader():
    class Wrapper:
        def __init__(self):
            self.flattened = [DataLoader(range(1))]

        def __len__(self):
            return len(self.flattened[0])

        def __iter__(self):
            return iter(self.flattened[0])

    loaded, loader, resumed = [], CombinedLoader(Wrapper()), CombinedLoader(Wrapper())
    list(loader)
    loader.iterables.flattened = [DataLoader(range(50))]
    resumed.iterables.flattened = [DataLoader(range(50))]
    list(itertools.islice(loader, 48))
    resumed.iterables.flattened[0].collate_fn = lambda x: loaded.extend(x) or torch.tensor(x)
    resumed.load_state_dict(loader.state_dict())
    assert collect_batches(resumed) == [[48], [49]]
    assert 20 not in loaded


def test_load_with_changed_dataset_length_raises():
    loader, other = (CombinedLoader(DataLoader(range(size), 4)) for size in (7, 8))
    with pytest.raises(ValueError, match="dataset length of iterables: 7 in the state, 8 here"):
        other.load_state_dict(loader.state_dict())


def test_resume_does_not_reread_stateful_or_finished_children():
    def create_loader():
        return CombinedLoader([UnsizedRange(2), SeededLoader(9)], "sequential")

    loader, resumed = create_loader(), create_loader()
    list(itertools.islice(loader, 8))
    resumed.load_state_dict(loader.state_dict())
    assert len(collect_batches(resumed)) == 3
    assert (resumed.flattened[0].opened, resumed.flattened[1].reads) == (0, 3)


@pytest.mark.parametrize("setting", MODES)
def test_set_epoch_with_other_epoch_discards_loaded_position(setting):
    loader, resumed, fresh = (
        combine([SeededLoader(3), SeededLoader(5)], setting) for _ in range(3)
    )
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(4)
    fresh.set_epoch(4)
    assert collect_batches(resumed) == collect_batches(fresh)


@pytest.mark.parametrize("next_epoch", [30, 31, 99])
@pytest.mark.parametrize("stop_index", [3, None])
def test_late_resume_of_mixture_does_not_replay_stateful_child(stop_index, next_epoch):
    loader, resumed = (
        CombinedLoader(SeededLoader(500), "weighted", num_batches=5) for _ in range(2)
    )
    seen = []
    for epoch in range(1, 30):
        loader.set_epoch(epoch)
        seen += collect_batches(itertools.islice(loader, stop_index if epoch == 29 else None))
    resumed.load_state_dict(save_and_load(loader.state_dict()))
    resumed.set_epoch(next_epoch)
    seen += collect_batches(resumed)
    assert seen == list(itertools.islice(SeededLoader(500)._compute_order(1), len(seen)))
    assert resumed.flattened[0].reads == 5


@pytest.mark.parametrize("setting", SETTINGS)
def test_finished_epoch_can_be_repeated_after_load(setting):
    loader, resumed = (combine([SeededLoader(3), SeededLoader(5)], setting) for _ in range(2))
    expected = collect_batches(loader)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert collect_batches(resumed) == expected


@pytest.mark.parametrize("mode", ["max_size_cycle", "weighted"])
def test_load_matches_children_by_name(mode):
    loader = CombinedLoader({"a": SeededLoader(3), "b": SeededLoader(7, 10)}, mode)
    resumed = CombinedLoader({"b": SeededLoader(7, 10), "a": SeededLoader(3)}, mode)
    iterator = iter(loader)
    list(itertools.islice(iterator, 4))
    resumed.load_state_dict(loader.state_dict())
    assert collect_batches(resumed) == collect_batches(iterator)


def test_replacing_child_keeps_loaded_position():
    loader, resumed = CombinedLoader([[1, 2, 3]]), CombinedLoader([[1, 2, 3]])
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    resumed.flattened = [UnsizedRange(3)]
    assert collect_batches(resumed) == [[1], [2]]


def test_replacing_child_keeps_position_loaded_between_passes():
    loader, resumed = (CombinedLoader(range(9), "weighted", num_batches=2) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    resumed.flattened = [DataLoader(range(9), None)]
    assert collect_batches(resumed) == [2, 3]


def create_started_loader(a=None, b=None, c=None, **options):
    children = {"a": a or SeededLoader(4), "b": b or SeededLoader(5), **(c or {"c": range(6)})}
    loader = CombinedLoader(children, **{"mode": "weighted"} | options)
    next(iter(loader))
    return loader


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"mode": "sequential"}, "mode: 'sequential' in the state, 'weighted' here"),
        ({"seed": 1}, "seed: 1 in the state, 0 here"),
        ({"num_batches": 3}, "num_batches"),
        ({"c": {"c": range(7)}}, r"length of iterables\['c'\]: 7 in the state, 6 here"),
        ({"a": range(4)}, r"state_dict\(\) on iterables\['a'\]"),
        ({"b": SeededLoader(5, 100)}, "other ids"),
    ],
)
def test_load_of_incompatible_state_raises_and_keeps_position(other, message):
    foreign, loader, reference = (
        create_started_loader(**other),
        create_started_loader(),
        create_started_loader(),
    )
    list(itertools.islice(foreign, 2))
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(foreign.state_dict())
    assert loader.state_dict() == before
    assert [next(loader) for _ in range(14)] == [next(reference) for _ in range(14)]


def test_load_of_unknown_format_raises():
    loader = create_started_loader()
    with pytest.raises(ValueError, match="not the state of a CombinedLoader"):
        loader.load_state_dict({"epoch": 1})
    with pytest.raises(ValueError, match="format 3"):
        loader.load_state_dict(loader.state_dict() | {"format": 3})


def test_resume_with_shorter_child_raises():
    loader, resumed = CombinedLoader({"a": UnsizedRange(5)}), CombinedLoader({"a": UnsizedRange(2)})
    list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"iterables\['a'\] ended before the 3 batches"):
        iter(resumed)


def save_after_error(other, mode):
    loader = CombinedLoader([other, (1 // x for x in [1, 0, 1])], mode)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    return loader.state_dict()


@pytest.mark.parametrize("mode", MODES[:3])
def test_state_saved_after_error_loses_no_batch(mode):
    loader = CombinedLoader([UnsizedRange(3), (x for x in [1, 2, 3])], mode)
    loader.load_state_dict(save_after_error(UnsizedRange(3), mode))
    assert collect_batches(loader) == [[1, 2], [2, 3]]
    loader = CombinedLoader([SeededLoader(3), (x for x in [1, 2, 3])], mode)
    with pytest.raises(ValueError, match="one batch ahead"):
        loader.load_state_dict(save_after_error(SeededLoader(3), mode))


def test_load_behind_consumed_iterator_raises():
    loader = CombinedLoader(itertools.count())
    next(iter(loader))
    state = loader.state_dict()
    loader.load_state_dict(state)
    assert next(loader).batch == 1
    with pytest.raises(ValueError, match="already past"):
        loader.load_state_dict(state)


def test_state_dict_with_duplicate_stateful_child_raises():
    with pytest.raises(ValueError, match=r"iterables\[0\] and iterables\[1\] are the same"):
        CombinedLoader([SeededLoader(3)] * 2).state_dict()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("setting", SETTINGS)
def test_pickled_loader_continues_in_mid_pass(setting, clone):
    loader = combine([create_shuffled_loader(range(6), batch_size=2), iter(range(20))], setting)
    loader.limits = [None, 7]
    iterator = iter(loader)
    next(iterator)
    reference = clone(loader)
    assert to_builtin(list(iter(reference.__next__, None))) == to_builtin(list(iterator))


def test_pickle_excludes_workers():
    loader = CombinedLoader([WITH_WORKERS["persistent"](), ResumableLoader(2)])
    iterator = iter(loader)
    next(iterator)
    assert collect_batches(pickle.loads(pickle.dumps(loader))) == collect_batches(iterator)


def create_stored_loader():
    children = {
        "list": range(3),
        "stateful": SeededLoader(4, 10),
        "plain": DataLoader(range(20, 25), None),
    }
    return CombinedLoader(children, "weighted", num_batches=10, seed=7)


@pytest.mark.parametrize("name", ["format-1.pt", "format-2.pt"])
def test_stored_state_resumes_exactly(name):
    stored = torch.load(Path(__file__).parent / "data" / name, weights_only=True)
    loader = create_stored_loader()
    loader.load_state_dict(stored["state"])
    assert [collect_batches(loader), collect_batches(loader)] == stored["following"]


def test_undeclared_counter_between_passes_raises():
    saved, resumed = (CombinedLoader(DataLoader(CallCounter(8), None)) for _ in range(2))
    collect_batches(saved)
    resumed.load_state_dict(save_and_load(saved.state_dict()))
    with pytest.raises(ValueError, match=r"last delivered.*load_state_dict"):
        collect_batches(resumed)


def test_copy_between_passes_continues_undeclared_counter():
    loader = CombinedLoader(DataLoader(CallCounter(8), None))
    collect_batches(loader)
    assert collect_batches(copy.deepcopy(loader)) == collect_batches(loader)


def test_released_state_with_counter_resumes_first_epoch_and_rejects_later_one():
    """Release 0.2 saved these states after batch 6 of 8, in epochs 0 and 1."""
    stored = torch.load(Path(__file__).parent / "data" / "format-2-counter.pt", weights_only=True)
    first, second = (CombinedLoader(DataLoader(CallCounter(8), None)) for _ in range(2))
    first.load_state_dict(stored["states"][0])
    assert collect_batches(first) + collect_batches(first) == stored["batches"][6:]
    second.load_state_dict(stored["states"][1])
    with pytest.raises(ValueError, match=r"dataset\.calls.* was 14.* is 6.*with release 0\.2"):
        iter(second)
