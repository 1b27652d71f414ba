"""loaders-combined under the real runner, on one rank and on several."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from collation_facade import LoaderAndCollation, TensorLoader
from core_runner import CheckpointError, Runner, SupervisedRunner
from loaders_combined import CombinedLoader
from support import assert_bit_equal, run_ranks

SETTINGS = {
    "min_size": {"mode": "min_size"},
    "max_size_cycle": {"mode": "max_size_cycle"},
    "max_size": {"mode": "max_size"},
    "sequential": {"mode": "sequential"},
    "weighted": {"mode": "weighted"},
    "num_batches": {"mode": "weighted", "num_batches": 5},
}


class Augmented(Dataset):
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return self.ids[index] + (torch.rand(()) + random.random()) / 4


class ShuffleBuffer(IterableDataset):
    """After its first batch, its order depends on the generator that dropout uses too."""

    def __len__(self):
        return 8

    def __iter__(self):
        yield from range(200, 203)
        waiting = list(range(203, 208))
        while waiting:
            yield waiting.pop(torch.randint(len(waiting), ()).item())


class Recorder(Runner):
    """Trains on any nesting of batches of ids, and lists what each step saw."""

    def __init__(self, device):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)]
        super().__init__(torch.nn.Sequential(*layers), device)
        self.seen = []

    def count_items(self, batch):
        return len(collect_ids(batch))

    def handle_batch(self, batch):
        return self.model(collect_ids(batch)[:, None] / 100).square().mean()

    def on_batch_end(self, runner):
        self.seen.append((self.dataloader_idx, collect_ids(self.batch).tolist()))

    def fit(self, loader, **options):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.train(loaders={"train": loader}, optimizer=optimizer, verbose=False, **options)
        return self

    def ids(self):
        return [int(x) for _, ids in self.seen for x in ids]


def collect_ids(batch):
    if isinstance(batch, torch.Tensor):
        return batch.float()
    parts = batch.values() if isinstance(batch, dict) else batch
    return torch.cat([collect_ids(part) for part in parts if part is not None])


class SaveEveryStep:
    def on_step_end(self, runner):
        runner.request_checkpoint()


def check_resumes(device, make, logdir, every=1):
    options = {"logdir": logdir, "keep_checkpoints": 99, "callbacks": [SaveEveryStep()]}
    whole = Recorder(device).fit(make(), num_epochs=2, **options)
    checkpoints = sorted(Path(logdir).glob("checkpoints/*.pt"))[every - 1 :: every]
    assert len(checkpoints) >= 2
    for checkpoint in checkpoints:
        resumed = Recorder(device).fit(make(), num_epochs=2, resume=checkpoint)
        assert resumed.seen == whole.seen[len(whole.seen) - len(resumed.seen) :]
        assert_bit_equal(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_resume_from_every_step_is_bit_exact(device, tmp_path, setting):
    def make():
        own = torch.Generator().manual_seed(1)
        children = {
            "augmented": DataLoader(Augmented(range(4)), 2, shuffle=True),
            "own generator": DataLoader(range(100, 106), 3, shuffle=True, generator=own),
            "stream": LoaderAndCollation(DataLoader(ShuffleBuffer(), 3)),
            "stateful": TensorLoader({"id": torch.arange(300, 310)}, 2, shuffle=True),
        }
        return CombinedLoader(children, **SETTINGS[setting])

    check_resumes(device, make, tmp_path)


def test_resume_is_bit_exact_when_workers_are_reopened(device, tmp_path):
    def make():
        short = DataLoader(Augmented(range(4)), 2, shuffle=True, num_workers=1)
        return CombinedLoader([short, torch.arange(5.0).split(1)], "max_size_cycle")

    check_resumes(device, make, tmp_path, every=4)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: CombinedLoader([x])], ids=["bare", "child"]
)
def test_resume_is_bit_exact_when_a_stream_shuffles_on_the_device(device, tmp_path, wrap):
    class Shuffling:
        def __iter__(self):
            for start in (0, 4):
                yield from (start + torch.randperm(4, device=device)).split(2)

    check_resumes(device, lambda: wrap(Shuffling()), tmp_path)


def test_run_with_num_batches_begins_at_the_first_batch(device):
    loader = CombinedLoader(DataLoader(range(99), 2), "weighted", num_batches=3)
    assert Recorder(device).fit(loader, num_epochs=3).ids() == list(range(18))


def test_supervised_runner_takes_the_bare_batches(device):
    pairs = [(torch.ones(2, 1), torch.ones(2, 1))] * 3
    model = torch.nn.Linear(1, 1)
    runner = SupervisedRunner(model, device)
    runner.train(
        loaders={"train": CombinedLoader({"a": pairs, "b": pairs[:2]}, "weighted")},
        criterion=torch.nn.MSELoss(),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        verbose=False,
    )
    assert runner.step == 5


def create_plain_loaders(sizes, **options):
    ranges = [range(100 * index, 100 * index + size) for index, size in enumerate(sizes)]
    return CombinedLoader([DataLoader(Augmented(ids), shuffle=True) for ids in ranges], **options)


def run_with_plain_children(device, directory):
    seen = {}
    for name, options in SETTINGS.items():
        loader = create_plain_loaders((8, 12), **options)
        children = loader.flattened
        seen[name] = Recorder(device).fit(loader).seen
        assert loader.flattened == children
    uneven = {"uneven": {}, "uneven num_batches": {"num_batches": 30}}
    for name, options in uneven.items():
        loader = create_plain_loaders((9, 30), mode="weighted", **options)
        seen[name] = Recorder(device).fit(loader).seen
    for name in ("max_size_cycle", "weighted"):
        check_resumes(
            device, lambda n=name: create_plain_loaders((5, 9), mode=n), directory / name, 3
        )
    return seen


@pytest.fixture(scope="module")
def two_ranks(ranks_device, tmp_path_factory):
    """Return each run's batches on ranks 0 and 1, after checking that it resumes exactly."""
    ranks = run_ranks(2, run_with_plain_children, ranks_device, tmp_path_factory.mktemp("ranks"))
    return {name: [seen[name] for seen in ranks] for name in ranks[0]}


def collect_all_ids(ranks):
    return sorted(int(x) for seen in ranks for _, ids in seen for x in ids)


@pytest.mark.slow
def test_runner_divides_plain_children(two_ranks):
    assert [len(seen) for seen in two_ranks["min_size"]] == [4, 4]
    assert [len(seen) for seen in two_ranks["max_size_cycle"]] == [6, 6]
    assert len(set(collect_all_ids(two_ranks["min_size"]))) == 16
    for name in ("max_size", "sequential", "weighted"):
        assert collect_all_ids(two_ranks[name]) == [*range(8), *range(100, 112)]


@pytest.mark.slow
def test_weighted_order_is_the_same_on_every_rank(two_ranks):
    def get_orders(name):
        return [[index for index, _ in seen] for seen in two_ranks[name]]

    for name in ("weighted", "num_batches", "uneven num_batches"):
        first, second = get_orders(name)
        assert first == second
    # Rank 0 has a fifth batch of child 0. The ranks' orders are equal before that batch.
    longer, shorter = get_orders("uneven")
    del longer[len(longer) - 1 - longer[::-1].index(0)]
    assert longer == shorter
    assert collect_all_ids(two_ranks["uneven"]) == [*range(9), *range(100, 130)]


def run_with_sharded_children(device, directory, max_steps):
    """Resume each mode's run up to `max_steps`, or to the end of its epoch."""
    seen = {}
    for mode in ("sequential", "weighted", "max_size", "min_size"):
        children = [
            TensorLoader({"id": torch.arange(start, stop)}, 2, shuffle=True)
            for start, stop in [(0, 7), (100, 131)]
        ]
        loader = CombinedLoader([children[0], LoaderAndCollation(children[1])], mode)
        options = {"logdir": directory / mode, "resume": "auto", "max_steps": max_steps}
        try:
            seen[mode] = Recorder(device).fit(loader, num_epochs=1, **options).ids()
        except CheckpointError as error:
            seen[mode] = str(error)
    return seen


@pytest.mark.slow
def test_resume_on_another_number_of_ranks(ranks_device, tmp_path):
    stages = [
        run_ranks(2, run_with_sharded_children, ranks_device, tmp_path, 1),
        run_ranks(3, run_with_sharded_children, ranks_device, tmp_path, 4),
        [run_with_sharded_children(ranks_device, tmp_path, None)],
    ]
    for mode in ("sequential", "weighted", "max_size"):
        ids = [rank[mode] for stage in stages for rank in stage]
        assert all(ids)
        assert sorted(itertools.chain(*ids)) == [*range(7), *range(100, 131)]
    for rank in stages[1]:
        assert "'min_size'" in rank["min_size"]
        assert "restart_loaders" in rank["min_size"]
