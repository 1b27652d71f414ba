import inspect
import pickle
import random
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    StackDataset,
)

from collation_facade import LoaderAndCollation, TensorLoader

Ragged = namedtuple("Ragged", "values offsets")
Triplet = namedtuple("Triplet", "batch batch_idx dataloader_idx")
OPTIONAL = ["__len__", "set_epoch", "state_dict", "load_state_dict", "load_sharded_state", "close"]


def to_id_lists(batches):
    return [batch.tolist() for batch in batches]


def create_shuffled_loader(**options):
    return LoaderAndCollation(TensorLoader(torch.arange(11), 2, shuffle=True, **options), torch.neg)


def test_iteration_moves_then_collates_without_gradients():
    def collate_batch(batch):
        return {**batch, "seen": (batch["any"]["key"].values.is_meta, torch.is_grad_enabled())}

    batches = [{"any": {"key": Ragged(torch.ones(2), torch.tensor([0, 2]))}, "names": ["a"]}] * 2
    for batch in LoaderAndCollation(batches, collate_batch, "meta"):
        assert torch.is_grad_enabled()
        assert (batch["seen"], batch["names"]) == ((True, False), ["a"])
        assert batch["any"]["key"].offsets.is_meta
    assert batches[0]["any"]["key"].values.is_cpu


def test_combined_triplets_are_preserved():
    [batch] = LoaderAndCollation([Triplet(torch.tensor(2), 3, 1)], torch.neg, "cpu")
    assert (type(batch), batch) == (Triplet, (-2, 3, 1))


def test_stop_iteration_in_collation_raises_runtime_error():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(LoaderAndCollation([1], lambda batch: next(iter(()))))


def test_wrapper_offers_only_inner_loader_members():
    bare = LoaderAndCollation(batch for batch in [1, 2])
    assert [name for name in [*OPTIONAL, "dataset"] if hasattr(bare, name)] == ["close"]
    with pytest.raises(TypeError, match="generator has no length"):
        len(bare)
    assert (bool(bare), bare.shard, list(bare)) == (True, None, [1, 2])

    data = range(5)
    plain = LoaderAndCollation(DataLoader(data, 2))
    assert [name for name in OPTIONAL if hasattr(plain, name)] == ["__len__"]
    assert (len(plain), plain.dataset) == (3, data)

    full = create_shuffled_loader(shard=(1, 2))
    assert all(hasattr(full, name) for name in OPTIONAL)
    assert full.shard == (1, 2)


def test_setting_flattened_replaces_loader_and_members():
    original = DataLoader(range(8), 2)
    loader = LoaderAndCollation(original, torch.neg)
    assert loader.flattened == [original]
    sampler = DistributedSampler(range(8), 2, 0)
    loader.flattened = [DataLoader(range(8), 2, sampler=sampler)]
    loader.set_epoch(5)
    assert (sampler.epoch, len(loader)) == (5, 2)
    assert [-row for batch in to_id_lists(loader) for row in batch] == list(sampler)
    with pytest.raises(ValueError, match="a list of one loader"):
        loader.flattened = [original, original]


def test_set_epoch_reaches_dataset_and_nested_sampler():
    class Epochs(list):
        set_epoch = list.append

    dataset, sampler = Epochs(), Epochs()
    batch_sampler = BatchSampler(sampler, 2, drop_last=False)
    LoaderAndCollation(DataLoader(dataset, batch_sampler=batch_sampler)).set_epoch(4)
    assert dataset == sampler == [4]


def test_iter_opens_inner_pass_immediately():
    loader = LoaderAndCollation(DataLoader(range(4)), torch.neg)
    before = torch.get_rng_state()
    iter(loader)
    assert not torch.equal(torch.get_rng_state(), before)


def test_resume_from_every_batch_is_exact():
    whole = to_id_lists(create_shuffled_loader())
    for cut in range(len(whole) + 1):
        loader, resumed = (
            create_shuffled_loader(),
            pickle.loads(pickle.dumps(create_shuffled_loader())),
        )
        head = to_id_lists(islice(loader, cut))
        resumed.load_state_dict(loader.state_dict())
        resumed.set_epoch(0)
        assert head + to_id_lists(resumed) == whole


def test_resume_with_other_world_size_gives_remaining_rows():
    before = [create_shuffled_loader(shard=(rank, 2)) for rank in range(2)]
    batches = [next(iter(loader)) for loader in before]
    for rank in range(3):
        loader = create_shuffled_loader(shard=(rank, 3))
        loader.load_sharded_state([former.state_dict() for former in before])
        batches += loader
    assert sorted((-torch.cat(batches)).tolist()) == list(range(11))


def draw_noise():
    return random.random() + np.random.rand() + torch.rand(()).item()  # noqa: NPY002


def seed_all():
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)


class NoisyDataset(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"id": index, "noise": draw_noise()}


class Stream(IterableDataset):
    """Counts its passes."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return ({"id": i, "noise": self.passes + draw_noise()} for i in range(6))


class AdvancingLoader:
    """A loader whose order moves on with each pass."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        for start in (0, 3):
            yield {"id": torch.arange(start, start + 3), "noise": self.generator.random(3)}


class FirstChildWrapper:
    """A wrapper that yields its first child's batches in triplets."""

    def __init__(self, *loaders):
        self.flattened = list(loaders)

    def __iter__(self):
        return (Triplet(batch, i, 0) for i, batch in enumerate(self.flattened[0]))


def create_rows():
    return {"id": torch.arange(6), "noise": torch.arange(6.0)}


def create_batch_indexed_loader():
    sampler = RandomSampler(range(6), generator=torch.Generator().manual_seed(1))
    sampler = BatchSampler(sampler, 2, drop_last=False)
    return DataLoader(StackDataset(**create_rows()), batch_size=None, sampler=sampler)


@pytest.mark.parametrize(
    "create_loader",
    [
        lambda: DataLoader(NoisyDataset(), 2, shuffle=True),
        lambda: DataLoader(
            NoisyDataset(), 2, shuffle=True, generator=torch.Generator().manual_seed(1)
        ),
        lambda: DataLoader(Stream(), 2),
        lambda: DataLoader([create_rows(), create_rows()], batch_size=None),
        lambda: TensorLoader(create_rows(), 2, shuffle=True),
        lambda: LoaderAndCollation(TensorLoader(create_rows(), 2, shuffle=True), device="cpu"),
        lambda: FirstChildWrapper(DataLoader(NoisyDataset(), 2, shuffle=True), []),
        lambda: [create_rows(), create_rows()],
        create_batch_indexed_loader,
        AdvancingLoader,
    ],
)
def test_first_item_has_no_side_effects(create_loader):
    def collate_batch(batch):
        batch["noise"] += draw_noise()
        return batch

    def run(inspect_loader):
        seed_all()
        loader, seen = LoaderAndCollation(create_loader(), collate_batch), []
        for _ in range(2):
            inspect_loader(loader)
            for batch in loader:
                seen.append([column.tolist() for column in getattr(batch, "batch", batch).values()])
                inspect_loader(loader)
        return seen

    def inspect_loader(loader):
        item = loader.first_item()
        assert getattr(item, "batch", item)["id"].tolist() == [0]

    assert run(inspect_loader) == run(lambda loader: None)


def test_first_item_keeps_loaded_position():
    loader = create_shuffled_loader()
    next(iter(loader))
    state = loader.state_dict()
    loader.load_state_dict(state)
    loader.first_item()
    assert loader.state_dict() == state


def test_first_item_applies_collate_fn_and_device_without_workers():
    class UniterableLoader(DataLoader):
        def __iter__(self):
            raise AssertionError("workers would start")

    inner = UniterableLoader(
        [3, 4], 2, num_workers=1, collate_fn=lambda items: torch.tensor(items) * 2
    )
    assert LoaderAndCollation(inner, torch.neg).first_item().tolist() == [-6]
    assert LoaderAndCollation(FirstChildWrapper(inner), torch.neg).first_item().batch.tolist() == [
        -6
    ]
    assert LoaderAndCollation(inner, device="meta").first_item().is_meta
    assert LoaderAndCollation(inner, device="meta").first_item("cpu").is_cpu


def test_first_item_slices_all_column_types():
    batch = {
        "tags": [["a"], ["b", "c"], []],
        "shapes": [torch.ones(1), torch.ones(2), torch.ones(3)],
        "struct": {"id": torch.arange(3), "name": ["x", "y", "z"]},
        "tokens": Ragged(torch.arange(4), torch.tensor([0, 2, 2, 4])),
        "views": [torch.arange(3), torch.arange(3)],
    }
    item = LoaderAndCollation([batch]).first_item()
    assert (item["tags"], to_id_lists(item["shapes"]), to_id_lists(item["views"])) == (
        [["a"]],
        [[1]],
        [[0], [0]],
    )
    assert (item["struct"]["id"].tolist(), item["struct"]["name"]) == ([0], ["x"])
    assert to_id_lists(item["tokens"]) == [[0, 1], [0, 2]]


@pytest.mark.parametrize(
    ("batch", "item"),
    [
        ({"tags": [["a"], ["b", "c"], []]}, {"tags": [["a"]]}),
        ({"tags": [None, ["b", "c"]]}, {"tags": [None]}),
        ([None, {"name": ["a", "b"]}], [None, {"name": ["a"]}]),
        (("tag", ["a", "b"]), ("tag", ["a"])),
        (["a", "b"], ["a"]),
    ],
)
def test_first_item_counts_rows_without_tensor(batch, item):
    assert LoaderAndCollation([batch]).first_item() == item


@pytest.mark.parametrize(
    "batch",
    [
        {"id": torch.arange(2), "views": [torch.arange(2), torch.arange(2)]},
        {"id": torch.arange(2), "names": [["a", "b"], ["c", "d"]]},
        {"names": [["a", "b"], ["c", "d"], ["e", "f"]]},
    ],
)
def test_first_item_with_ambiguous_list_layout_raises(batch):
    with pytest.raises(ValueError, match="batch_size=1"):
        LoaderAndCollation([batch]).first_item()


def test_first_item_of_generator_raises():
    loader = LoaderAndCollation(batch for batch in [1, 2])
    with pytest.raises(TypeError, match="would consume a batch"):
        loader.first_item()
    assert list(loader) == [1, 2]


@pytest.mark.parametrize(
    "inner", [[], DataLoader([]), TensorLoader(torch.ones(0), 1), FirstChildWrapper([])]
)
def test_first_item_of_empty_loader_raises(inner):
    with pytest.raises(ValueError, match="is empty"):
        LoaderAndCollation(inner).first_item()


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="loader is 3"):
        LoaderAndCollation(3)
    with pytest.raises(TypeError, match="collation is 'cpu'"):
        LoaderAndCollation([], "cpu")


def test_state_methods_are_static_attributes_and_overridable():
    class OverridingLoader(LoaderAndCollation):
        def state_dict(self):
            return {"own": True}

    inner = TensorLoader(torch.arange(4), 2)
    assert inspect.getattr_static(LoaderAndCollation(inner), "state_dict") == inner.state_dict
    assert OverridingLoader(inner).state_dict() == {"own": True}
