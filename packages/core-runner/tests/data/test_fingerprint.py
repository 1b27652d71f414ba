"""Detecting different orders between ranks, and changed data between runs."""

import os
import random

import pytest
import torch
from processes import run_on_ranks
from torch.utils import data
from toys import SampleDataset, ShufflingLoader, create_batches, create_rows, fit

from core_runner._data.fingerprint import compute_data_signature, has_data_changed


class Fingerprinted(ShufflingLoader):
    def __init__(self, rank, seed, checksum=1.0):
        super().__init__(8, 2, (rank, 2))
        self.description = {"rows": {"checksum": checksum}, "order": {"seed": seed}}

    def fingerprint(self):
        return self.description


class Files(SampleDataset):
    def __init__(self, names):
        super().__init__(len(names))
        self.names = names

    def __getitem__(self, index):
        return super().__getitem__("abcdefgh".index(self.names[index][-1]))


class Cached(SampleDataset):
    """Its attributes differ between ranks, and its rows do not."""

    def __init__(self, rank):
        super().__init__(8, augment=True)
        self.cache = torch.full((8, 4), float(rank))
        self.records = [{"path": f"/scratch/{rank}/{index}"} for index in range(8)]


class OpaqueDataset(data.Dataset):
    """Its rows are not attributes, as in a Hugging Face dataset."""

    def __init__(self, seed, noise=None):
        order = torch.randperm(8, generator=torch.Generator().manual_seed(seed))
        self.row, self.noise = lambda index: SampleDataset(8)[int(order[index])], noise

    def __len__(self):
        return 8

    def __getitem__(self, index):
        row = self.row(index) | {"id": index}
        return row | {"features": row["features"] + self.noise(index)} if self.noise else row


class LazilySeeded(OpaqueDataset):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(os.environ["RANK"])
        return super().__getitem__(index)


def check_order_validation():
    rank = int(os.environ["RANK"])
    split = data.random_split(SampleDataset(16), [8, 8], torch.Generator().manual_seed(rank))[0]
    sampler = data.DistributedSampler(range(8), 2, rank, seed=42 + rank)
    labels = torch.arange(8.0)[:, None] // 4  # Equal labels do not prove an equal order.
    for loader, difference in [
        (Fingerprinted(rank, 42 + rank), "seed is 42 on rank 0 but 43 on rank 1"),
        (Fingerprinted(rank, 0, 1.0 + rank), "checksum is 1.0 on rank 0"),
        (data.DataLoader(SampleDataset(8), 2, sampler=sampler), "the sampler's seed is 42"),
        (data.DataLoader(split, 2), "checksum of dataset.indices is"),
        (data.DataLoader(data.TensorDataset(*create_rows(8, rank)), 2), r"dataset.i..0. differs"),
        (data.DataLoader(Files(sorted("abcd", reverse=bool(rank))), 2), "'features'. differs"),
        (
            data.DataLoader(data.TensorDataset(create_rows(8, rank)[0], labels), 2),
            "dataset.i..0. differs",
        ),
        (data.DataLoader(OpaqueDataset(rank), 2), r"dataset.i..'features'. differs"),
        (data.DataLoader(OpaqueDataset(rank), 2, num_workers=1), r"dataset.i..'features'. differs"),
        (data.DataLoader(SampleDataset(8), 2, shuffle=bool(rank)), "shuffle is False on rank 0"),
    ]:
        for loaders in ({"train": loader}, {"train": Fingerprinted(rank, 0), "valid": loader}):
            with pytest.raises(ValueError, match=f"different orders.*{difference}"):
                fit(loaders)

    rounded_rows = [tensor * (1 + rank * 1e-6) for tensor in create_rows(8)]
    for loader in [
        Fingerprinted(rank, 0, 1 + rank * 1e-6),
        data.DataLoader(data.TensorDataset(*rounded_rows), 2),
        data.DataLoader(Files([f"/scratch/{rank}/{name}" for name in "abcdefgh"]), 2),
        data.DataLoader(Cached(rank), 2),
        data.DataLoader(OpaqueDataset(0, lambda _: torch.rand(4)), 2),
        data.DataLoader(OpaqueDataset(0, lambda _: os.urandom(1)[0] / 255), 2),
        data.DataLoader(OpaqueDataset(0, lambda index: index * rank / 8), 2),
    ]:
        assert fit(loader).step == 2
    fit(data.DataLoader(lazy := LazilySeeded(0), 2))
    assert lazy.rng.random() == random.Random(str(rank)).random()
    logging = data.DataLoader(SampleDataset(8), 2)
    assert [fit(logging, num_epochs=2).step for _ in range(2)] == [4, 4]
    assert fit(data.DataLoader(split, 2), divided=["train"]).step == 4


@pytest.mark.slow
def test_ranks_with_different_orders_raise():
    run_on_ranks(2, check_order_validation)


def has_changed(saved_loader, current_loader, *, default=False):
    saved, current = map(compute_data_signature, (saved_loader, current_loader))
    return has_data_changed(saved, current, default=default)


def make_loader(seed, row_count=600, scale=1.0, **options):
    tensors = (tensor * scale for tensor in create_rows(row_count, seed))
    return data.DataLoader(data.TensorDataset(*tensors), **options)


def test_signature_ignores_order_rounding_and_attributes():
    for saved, current in [
        (make_loader(0), make_loader(0, batch_size=3, shuffle=True)),
        (make_loader(0), make_loader(0, scale=1 + 1e-6)),
        (make_loader(0), make_loader(0, num_workers=1)),
        (data.DataLoader(Cached(0)), data.DataLoader(Cached(1))),
        (create_batches(2, 2), create_batches(2, 2)),
        (Fingerprinted(0, 1), Fingerprinted(1, 2)),
        tuple(make_loader(0, sampler=data.SubsetRandomSampler(x)) for x in ([1, 2], [2, 1])),
    ]:
        assert not has_changed(saved, current, default=True)


def test_signature_detects_other_rows():
    for saved, current in [
        (make_loader(0), make_loader(1)),
        (make_loader(0), make_loader(0, row_count=601)),
        (data.DataLoader(OpaqueDataset(0)), data.DataLoader(OpaqueDataset(1))),
        (create_batches(2, 2), create_batches(2, 2, seed=1)),
        (Fingerprinted(0, 1), Fingerprinted(0, 1, 2.0)),
        tuple(make_loader(0, sampler=data.SubsetRandomSampler(x)) for x in ([1, 2], [1, 3])),
    ]:
        assert has_changed(saved, current)


class Unrepeatable(SampleDataset):
    def __getitem__(self, index):
        return os.urandom(16)


@pytest.mark.parametrize("default", [False, True])
def test_incomparable_rows_return_default(default):
    assert has_changed(iter(create_batches(2)), iter(create_batches(2)), default=default) == default
    loader = data.DataLoader(Unrepeatable(8))
    assert has_changed(loader, loader, default=default) == default
    assert has_changed(loader, data.DataLoader(Unrepeatable(9)), default=default)


def test_digests_of_earlier_releases_cause_no_false_reset():
    def has_changed_since(digest, loader):
        return has_data_changed(digest, compute_data_signature(loader), default=False)

    assert not has_changed_since("0ebb4a715927d53b", [torch.arange(4)])
    assert has_changed_since("0ebb4a715927d53b", [torch.arange(5)])
    assert not has_changed_since("07223576583efa8f", Fingerprinted(0, 1))
    assert not has_changed_since("64734188bb2328fc", make_loader(0))
    assert not has_changed_since(None, make_loader(0))
