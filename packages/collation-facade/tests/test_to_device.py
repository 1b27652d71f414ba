from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from collation_facade import LoaderAndCollation, to_device

Ragged = namedtuple("Ragged", "values offsets")


@dataclass(frozen=True)
class Example:
    features: object
    labels: object = None


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: ["a"] * 5 + [x], lambda c: c[5]),
        (lambda x: (x,), lambda c: c[0]),
        (lambda x: deque([x], maxlen=3), lambda c: c[0]),
        (lambda x: Ragged(x, x), lambda c: c.offsets),
        (lambda x: torch.return_types.max((x, x)), lambda c: c.indices),
        (lambda x: {"a": {"b": [(x,)]}}, lambda c: c["a"]["b"][0][0]),
        (lambda x: OrderedDict(a=x), lambda c: c["a"]),
        (lambda x: defaultdict(list, a=x), lambda c: c["a"]),
        (lambda x: UserDict(a=x), lambda c: c["a"]),
        (lambda x: MappingProxyType({"a": x}), lambda c: c["a"]),
        (lambda x: frozenset([x]), lambda c: next(iter(c))),
        (lambda x: SimpleNamespace(a=x), lambda c: c.a),
        (Example, lambda c: c.features),
    ],
)
def test_to_device_moves_nested_tensors_and_keeps_original(wrap, unwrap):
    tensor = torch.ones(2)
    batch = wrap(tensor)
    moved = to_device(batch, "meta")
    assert type(moved) is type(batch)
    assert unwrap(moved).is_meta
    assert unwrap(batch) is tensor


def test_to_device_keeps_non_tensor_values():
    values = ["text", b"raw", None, 1.5, np.ones(2), range(3), Example, torch.nn.Linear(1, 1)]
    moved = to_device(values, "meta", dtype=torch.float16)
    assert all(after is before for after, before in zip(moved, values, strict=True))
    assert values[-1].weight.is_cpu
    names = list("abcdef")
    assert to_device(names, "cpu") == names is not to_device(names, "cpu")
    assert to_device(defaultdict(list), "cpu").default_factory is list


def test_to_device_casts_only_floats_in_frozen_dataclass():
    example = Example(torch.ones(2), torch.tensor([1, 2]))
    cast = to_device(example, "cpu", dtype=torch.bfloat16)
    assert type(cast) is Example
    assert (cast.features.dtype, cast.labels.dtype) == (torch.bfloat16, torch.int64)
    assert example.features.dtype == torch.float32
    others = [torch.tensor(True), torch.tensor(1j), torch.tensor(1.0)]
    dtypes = [tensor.dtype for tensor in to_device(others, None, dtype=torch.float64)]
    assert dtypes == [torch.bool, torch.complex64, torch.float64]


def test_to_device_keeps_packed_sequence_sizes_on_cpu():
    moved = to_device(pack_sequence([torch.ones(2), torch.ones(1)]), "meta")
    assert moved.data.is_meta
    assert moved.batch_sizes.tolist() == [2, 1]


def test_to_device_calls_mutating_to_method_on_copy():
    class Graph:
        def __init__(self):
            self.nodes = torch.ones(2)

        def to(self, device):
            self.nodes = self.nodes.to(device)
            return self

    graph = Graph()
    assert to_device([graph], "meta")[0].nodes.is_meta
    assert graph.nodes.is_cpu


def test_to_device_prefers_to_method_that_returns_none():
    @dataclass
    class Text:
        vectors: torch.Tensor
        lengths: torch.Tensor

        def to(self, device):
            self.vectors = self.vectors.to(device)

    moved = to_device(Text(torch.ones(2), torch.tensor([2])), "meta", dtype=torch.float16)
    assert (moved.vectors.device.type, moved.vectors.dtype) == ("meta", torch.float16)
    assert moved.lengths.is_cpu
    trip = to_device(namedtuple("Trip", "start to")(torch.ones(1), torch.ones(1)), "meta")
    assert trip.to.is_meta


def test_to_device_resolves_bare_cuda_to_local_rank(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert LoaderAndCollation([], device="cuda").device == torch.device("cuda")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert LoaderAndCollation([], device="cuda").device == torch.device("cuda:3")
    assert LoaderAndCollation([], device="cuda:1").device == torch.device("cuda:1")


def test_to_device_invalid_input_raises():
    with pytest.raises(ValueError, match=r"dtype is torch\.int32"):
        to_device([], "cpu", dtype=torch.int32)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        to_device(loop, "cpu")
