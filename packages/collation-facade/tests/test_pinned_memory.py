"""`pin_memory` and `request_pinned_memory` in each loader."""

from collections import UserDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from pinned_memory import FakePinnedAllocator, assert_pinned_and_equal, list_tensors
from torch.utils.data import DataLoader

from collation_facade import BucketedLoader, LoaderAndCollation, PackedLoader, TensorLoader


class Ragged(NamedTuple):
    values: torch.Tensor
    offsets: torch.Tensor


DOCUMENTS = {"input_ids": Ragged(torch.arange(40), torch.tensor([0, 3, 4, 11, 19, 25, 31, 40]))}
WRAPPERS = {
    "packed": lambda loader, **options: PackedLoader(loader, 10, 2, **options),
    "bucketed": lambda loader, **options: BucketedLoader(loader, 16, **options),
}


@pytest.fixture
def allocator(monkeypatch):
    return FakePinnedAllocator(monkeypatch)


def list_pinned_flags(loader):
    return sorted({tensor.is_pinned() for tensor in list_tensors(list(loader))})


def request_pinned_memory(loader):
    loader.request_pinned_memory()
    return loader


@pytest.mark.parametrize("batch_size", [2, 7])
def test_tensor_loader_pins_every_kind_of_column(allocator, batch_size):
    matrix = np.arange(21).reshape(7, 3)
    tensors = DOCUMENTS | {
        "nested": (torch.arange(7.0).bfloat16(), torch.arange(7).to(torch.uint16)),
        "transposed": torch.arange(21).reshape(3, 7).T,
        "arrays": {"plain": matrix, "strided": matrix[:, ::2], "swapped": matrix.astype(">i4")},
        "text": np.array(list("abcdefg")),
        "list": [torch.arange(1 + row) for row in range(7)],
        "trainable": torch.ones(7, requires_grad=True),
    }
    for columns in (tensors, {key: tensors[key] for key in tensors if key != "trainable"}):
        pinned = TensorLoader(columns, batch_size, shuffle=True, pin_memory=True)
        pageable = TensorLoader(columns, batch_size, shuffle=True)
        assert_pinned_and_equal(pinned, pageable)
        assert pinned.state_dict() == pageable.state_dict()
        assert pinned.fingerprint() == pageable.fingerprint()


@pytest.mark.parametrize(("pin_memory", "expected"), [(None, True), (False, False)])
def test_tensor_loader_follows_the_request_unless_disabled(allocator, pin_memory, expected):
    loader = TensorLoader(DOCUMENTS, 2, pin_memory=pin_memory)
    assert list_pinned_flags(loader) == [False]
    assert list_pinned_flags(request_pinned_memory(loader)) == [expected]


def test_pin_memory_works_with_the_real_allocator_or_without_one():
    loader = TensorLoader(torch.arange(3), 2, pin_memory=True)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2]]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_regrouping_wrapper_pins_its_output_and_does_not_forward(allocator, wrap):
    inner = TensorLoader(DOCUMENTS, 2)
    assert_pinned_and_equal(request_pinned_memory(wrap(inner)), wrap(TensorLoader(DOCUMENTS, 2)))
    assert list_pinned_flags(inner) == [False]
    assert list_pinned_flags(request_pinned_memory(wrap(DataLoader([DOCUMENTS], None)))) == [True]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("pin_memory", [False, True])
def test_regrouping_wrapper_follows_its_option_or_the_inner_one(allocator, wrap, pin_memory):
    inner = TensorLoader(DOCUMENTS, 2, pin_memory=pin_memory)
    for loader, expected in [
        (wrap(inner), pin_memory),
        (wrap(inner, pin_memory=not pin_memory), not pin_memory),
    ]:
        assert list_pinned_flags(loader) == [expected]
        assert list_pinned_flags(request_pinned_memory(loader)) == [expected]


def test_wrapper_without_collation_forwards_also_to_a_replacement(allocator):
    loader = request_pinned_memory(LoaderAndCollation(TensorLoader(DOCUMENTS, 2)))
    assert list_pinned_flags(loader.loader) == [True]
    loader.flattened = [TensorLoader(DOCUMENTS, 3)]
    assert list_pinned_flags(loader.loader) == [True]
    loader.flattened = [[torch.ones(2)]]
    assert list_pinned_flags(loader) == [False]


def test_wrapper_that_collates_on_a_device_forwards(allocator):
    inner = TensorLoader(DOCUMENTS, 2)
    request_pinned_memory(LoaderAndCollation(inner, lambda batch: batch, "meta"))
    assert list_pinned_flags(inner) == [True]


def test_collation_result_is_pinned_and_keeps_its_types(allocator):
    @dataclass
    class Result:
        encoding: UserDict
        images: torch.Tensor
        sparse: torch.Tensor

    class Mask(torch.Tensor):
        pass

    def collate_rows(rows):
        images = torch.arange(24.0).reshape(1, 2, 4, 3).permute(0, 3, 1, 2)
        return Result(UserDict(mask=(rows > 0).as_subclass(Mask)), images, rows.to_sparse())

    inner = TensorLoader(torch.arange(2), 2)
    (batch,) = request_pinned_memory(LoaderAndCollation(inner, collate_rows))
    mask, expected = batch.encoding["mask"], collate_rows(torch.arange(2))
    assert (type(batch.encoding), type(mask), mask.tolist()) == (UserDict, Mask, [False, True])
    assert mask.is_pinned()
    assert batch.images.is_pinned()
    assert batch.images.stride()[1:] == expected.images.stride()[1:]
    assert torch.equal(batch.images, expected.images)
    assert batch.sparse.to_dense().tolist() == [0, 1]
    assert list_pinned_flags(inner) == [False]
