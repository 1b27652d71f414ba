"""The calls that Lightning and `torch.distributed.checkpoint` make, in their order."""

import itertools
from collections import namedtuple

import pytest
import torch.distributed.checkpoint as dcp
from children import SeededLoader, collect_batches, create_shuffled_loader
from torch.utils.data import DataLoader, DistributedSampler

from loaders_combined import CombinedLoader

FACTORIES = {
    "dict": lambda: CombinedLoader(
        {"a": SeededLoader(3), "b": SeededLoader(4, 10)}, "max_size_cycle"
    ),
    "named tuple": lambda: CombinedLoader(namedtuple("One", "a")(SeededLoader(4))),
    "mixture": lambda: CombinedLoader(
        [SeededLoader(9), SeededLoader(2, 10)], "weighted", num_batches=4
    ),
    "only child": lambda: CombinedLoader(SeededLoader(9), "weighted", num_batches=4),
}


def fit_like_lightning(loader, state=None, steps_done=0):
    """Run three epochs of four batches, and log each with its state. No pass is exhausted."""
    iter(loader)
    if state is not None:
        loader.load_state_dict(state)
    iterator, log = iter(loader), []
    first, done = divmod(steps_done, 4)
    for epoch in range(first, 3):
        loader.sampler.set_epoch(epoch)
        if epoch > first:
            iterator, done = iter(loader), 0
        log += [(row, loader.state_dict()) for row in itertools.islice(iterator, 4 - done)]
    return log


@pytest.mark.parametrize("create_loader", FACTORIES.values(), ids=FACTORIES)
def test_set_epoch_on_sampler_after_iter_resumes_exactly(create_loader):
    plain = create_loader()
    expected = [row for _ in range(3) for row in plain]
    log = fit_like_lightning(create_loader())
    assert [row for row, _ in log] == expected
    for done, (_, state) in enumerate(log, 1):
        assert [row for row, _ in fit_like_lightning(create_loader(), state, done)] == expected[
            done:
        ]


@pytest.mark.parametrize("epoch", [1, 2])
def test_mixture_without_state_replays_earlier_epochs(epoch):
    expected = [row for row, _ in fit_like_lightning(FACTORIES["mixture"]())]
    with pytest.warns(UserWarning, match="earlier epochs are read again"):
        log = fit_like_lightning(FACTORIES["mixture"](), None, 4 * epoch)
    assert [row for row, _ in log] == expected[4 * epoch :]


def test_sampler_of_single_child_is_proxied():
    child = DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0, shuffle=False))
    sampler = CombinedLoader(child).sampler
    assert (sampler, list(sampler), sampler.num_replicas) == (child.sampler, [0, 2], 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_distributed_checkpoint_loads_into_new_loader(tmp_path):
    loader, resumed = (
        CombinedLoader(
            [SeededLoader(9), create_shuffled_loader(range(9))], "weighted", num_batches=8
        )
        for _ in "ab"
    )
    iterator = iter(loader)
    list(itertools.islice(iterator, 3))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert collect_batches(resumed) == collect_batches(iterator)


def test_loader_inside_dataloader_worker_raises():
    with pytest.raises(RuntimeError, match="each DataLoader worker would repeat"):
        list(DataLoader(CombinedLoader([1, 2]), None, num_workers=1))
