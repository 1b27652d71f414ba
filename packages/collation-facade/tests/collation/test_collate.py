import copy
import datetime
import enum
import pickle
import uuid
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import MutableMapping, Sized
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Generic, TypeVar

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from collation_facade import Collator, Padded, collate

Pair = namedtuple("Pair", "left right")


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert actual.requires_grad == expected.requires_grad
    elif hasattr(expected, "keys"):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple | deque):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert actual is expected or actual == expected


# Each of these strategies draws a strategy: one kind of sample, from which a batch is then drawn.
DTYPES = ["bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64"]
SCALARS = [
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    *(st.integers(0, 100).map(np.dtype(name).type) for name in DTYPES),
]


@st.composite
def draw_array_strategy(draw):
    shape = draw(st.sampled_from([(), (0,), (1,), (3,), (2, 3)]))
    dtypes = draw(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=2))
    forms = draw(st.sampled_from([[np.asarray], [torch.tensor], [np.asarray, torch.tensor]]))

    def create_value(seed, dtype, form):
        return form(np.asarray(np.random.default_rng(seed).random(shape) * 100).astype(dtype))

    return st.builds(
        create_value, st.integers(0, 9), st.sampled_from(dtypes), st.sampled_from(forms)
    )


@st.composite
def draw_container_strategy(draw, kinds):
    children = st.tuples(*draw(st.lists(kinds, max_size=3)))
    cls = draw(
        st.sampled_from([tuple, list, deque, Pair, dict, OrderedDict, UserDict, MappingProxyType])
    )
    if cls is Pair:
        return st.builds(Pair, draw(kinds), draw(kinds))
    if cls in (tuple, list, deque):
        return children.map(cls)
    return children.map(lambda values: cls(dict(zip("abc", values, strict=False))))


scalar_strategies = st.lists(st.sampled_from(SCALARS), min_size=1, max_size=2).map(st.one_of)
text_strategies = st.sampled_from([st.sampled_from(["", "ox", "é"]), st.binary(max_size=2)])
sample_strategies = st.recursive(
    scalar_strategies | text_strategies | draw_array_strategy(),
    draw_container_strategy,
    max_leaves=5,
)


@settings(max_examples=400)
@given(sample_strategies.flatmap(lambda kind: st.lists(kind, min_size=1, max_size=4)))
@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_collate_equals_default_collate_where_that_succeeds(samples):
    try:
        expected = default_collate(samples)
    except (TypeError, ValueError, RuntimeError):
        return
    assert_same(collate(samples), expected)


@pytest.mark.parametrize(
    "samples",
    [
        [1, 2.5],
        [2.5, 1],
        [True, 2],
        [2, True],
        [1, torch.tensor(2)],
        [1.0, Decimal(2)],
        ["a", 1],
        [np.str_("a"), np.str_("b")],
        [enum.IntEnum("Level", "LOW").LOW] * 2,
        [range(2), range(1, 3)],
        [torch.Size([1, 2]), torch.Size([3, 4])],
        [bytearray(b"hi"), bytearray(b"yo")],
        [defaultdict(list, a=1), defaultdict(list, a=2)],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4, "c": 5}],
        [np.ones(2, "int64"), np.ones(2, "float32")],
        [np.arange(6).reshape(2, 3).T] * 2,
        [np.ones(2, "uint16")] * 2,
        [np.ma.masked_array([1, 2], [0, 1])] * 2,
        [torch.ones(2, requires_grad=True)] * 2,
        [torch.ones(2, device="meta")] * 2,
    ],
)
def test_collate_equals_default_collate_on_edge_cases(samples):
    assert_same(collate(samples), default_collate(samples))


@pytest.mark.parametrize(
    "create_value",
    [
        lambda i: torch.full((2400, 2400), i, dtype=torch.bfloat16),
        lambda i: torch.full((1700, 1700), i, dtype=torch.float64 if i else torch.float32),
        lambda i: torch.full((1700, 1700), float(i), requires_grad=i == 1),
        lambda i: np.full((600, 600), i, np.uint8),
    ],
)
def test_collate_large_samples_equals_default_collate(create_value):
    samples = [create_value(i) for i in range(3)]
    assert_same(collate(samples), default_collate(samples))


@pytest.mark.parametrize("size", [3, 40_000])
def test_collate_accepts_read_only_reversed_and_big_endian_arrays(size):
    plain = np.arange(size, dtype=np.float32)
    frozen = np.frombuffer(plain.tobytes(), np.float32)
    for array in (frozen, plain[::-1].copy()[::-1], plain.astype(">f4")):
        for count in (1, 2):
            assert_same(collate([array] * count), default_collate([plain] * count))
        assert_same(pad_rows([array, array[:1]]), pad_rows([plain, plain[:1]]))


def collate_and_inspect(samples):
    batch = collate(samples)
    return batch, {key: value.is_shared() for key, value in batch.items()}


def test_collate_in_worker_uses_shared_memory():
    samples = [
        {"tensor": torch.full((2,), i), "small": np.full(2, i), "large": np.full(20_000, i)}
        for i in range(2)
    ]
    [(batch, shared)] = DataLoader(samples, 2, num_workers=1, collate_fn=collate_and_inspect)
    assert shared == {"tensor": True, "small": True, "large": True}
    assert_same(batch, default_collate(samples))


def test_collate_keeps_bytes_as_list():
    assert collate([{"raw": b"hi"}, {"raw": b"yo"}]) == {"raw": [b"hi", b"yo"]}


@pytest.mark.parametrize(
    "value",
    [
        Decimal("1.10"),
        None,
        Path("a.jpg"),
        datetime.date(2020, 1, 2),
        datetime.datetime(2020, 1, 2, 3),
        datetime.timedelta(1),
        np.datetime64("2020-01-02"),
        np.timedelta64(1, "s"),
        uuid.UUID(int=1),
        enum.Enum("Colour", "RED").RED,
        np.array(["a", "b"]),
    ],
)
def test_collate_keeps_non_tensor_values(value):
    assert_same(collate([{"a": {"b": value}}] * 2), {"a": {"b": [value, value]}})


@pytest.mark.parametrize(
    "value", [1, 1.5, True, np.float32(1), np.ones(2), np.ones(()), torch.ones(2), {"a": 1}, [1]]
)
def test_collate_field_with_none_stays_list(value):
    assert_same(collate([{"x": value}, {"x": None}]), {"x": [value, None]})
    assert_same(collate([{"x": None}, {"x": value}]), {"x": [None, value]})


@pytest.mark.parametrize("slots", [False, True])
def test_collate_dataclass_skips_post_init(slots):
    @dataclass(frozen=True, slots=slots)
    class Sample:
        label: int
        double: int = field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "double", 2 * int(self.label))

    samples = [Sample(1), Sample(2)]
    batch = collate(samples)
    assert (type(batch), batch.label.tolist(), batch.double.tolist()) == (Sample, [1, 2], [2, 4])
    assert samples == [Sample(1), Sample(2)]


def test_collate_dataclass_includes_undeclared_attributes():
    boxes = [Box(1), Box(2)]
    for box in boxes:
        box.area = box.size**2
    assert collate(boxes).area.tolist() == [1, 4]


def test_collate_generic_dataclass_keeps_type():
    T = TypeVar("T")

    @dataclass
    class Sample(Generic[T]):
        label: T

    assert collate([Sample[int](1), Sample[int](2)]).label.tolist() == [1, 2]


def test_collate_namespace_by_attribute():
    assert collate([SimpleNamespace(a="x"), SimpleNamespace(a="y")]).a == ["x", "y"]


class Store(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def test_collate_does_not_modify_or_alias_samples():
    samples = [Store(x=np.ones(2), y=torch.ones(2), z=[1])]
    before = copy.deepcopy(samples)
    batch = collate(samples)
    assert type(batch) is Store
    batch["x"].zero_()
    batch["y"].zero_()
    assert_same(collate(samples), collate(before))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([np.ones(2), np.ones(2), np.ones(3)], ValueError, r"\(3,\) in sample 2, but \(2,\).*pad="),
        ([torch.ones(2, 1), torch.ones(1, 2)], ValueError, r"\(1, 2\) in sample 1, but \(2, 1\)"),
        ([torch.ones(2**22), torch.ones(2)], ValueError, r"\(2,\) in sample 1, but \(4194304,\)"),
        ([[1, 2], [3]], ValueError, r"\(1,\) in sample 1, but \(2,\) in sample 0"),
        ([1.0, np.ones(2)], ValueError, r"\(2,\) in sample 1, but \(\) in sample 0"),
        ([{"k": 1}, {"j": 1}], ValueError, r"\.k' is in sample 0, but sample 1 has only \['j'\]"),
        ([1.5, "2.5"], TypeError, "str in sample 1, but float in sample 0"),
        ([np.float32(1), "2"], TypeError, "str in sample 1, but float32 in sample 0"),
        ([{"k": 1}, 2], TypeError, "int in sample 1, but dict in sample 0"),
        ([1, 2**63], ValueError, "9223372036854775808 in sample 1, which int64 cannot hold"),
        ([object()], TypeError, r"type object.*rules="),
    ],
)
def test_collate_mismatch_error_names_field_and_sample(values, error, message):
    with pytest.raises(error, match=rf"field 'outer\.0\.inner.*{message}"):
        collate([{"outer": ({"inner": value},)} for value in values])


def test_collate_invalid_samples_raises():
    loop = {}
    loop["self"] = loop
    with pytest.raises(ValueError, match="contains itself"):
        collate([loop])
    with pytest.raises(ValueError, match="no samples"):
        collate([])
    with pytest.raises(TypeError, match="one dict"):
        collate({"x": 1})
    assert collate(iter([1, 2])).tolist() == [1, 2]


@dataclass
class Box:
    size: int


class Crate(Box):
    pass


def sum_sizes(boxes):
    return sum(box.size for box in boxes)


def test_rule_applies_at_any_depth_in_own_collator_only():
    samples = [{"a": {"box": Crate(1)}}, {"a": {"box": Crate(2)}}]
    assert Collator(rules={Box: sum_sizes})(samples) == {"a": {"box": 3}}
    for other in (collate, Collator()):
        assert other(samples)["a"]["box"].size.tolist() == [1, 2]


def test_rule_of_nearest_base_class_takes_precedence():
    collator = Collator(rules={Box: sum_sizes, Crate: len, float: sum})
    assert collator([(Box(5), Crate(5), 0.5)] * 2) == [10, 2, 1.0]
    assert Collator(rules={Sized: len})([{1}, {2}]) == 2


def test_collate_uses_types_registered_with_torch(monkeypatch):
    samples = [{"box": Crate(1), "weight": 0.5, "id": 7}] * 2
    collate(samples)
    monkeypatch.setitem(default_collate_fn_map, Box, lambda boxes, **_: sum_sizes(boxes))
    monkeypatch.setitem(default_collate_fn_map, float, lambda values, **_: torch.tensor(values))
    assert_same(collate(samples), default_collate(samples))
    batch = Collator(rules={float: sum})(samples)
    assert (batch["box"], batch["weight"]) == (2, 1.0)


def test_rule_error_propagates_unchanged():
    with pytest.raises(AttributeError, match="no attribute 'size'"):
        Collator(rules={int: sum_sizes})([{"a": 1}, {"a": None}])


def test_collate_and_collator_are_picklable():
    collator = pickle.loads(pickle.dumps(Collator(pad={"x": -1}, rules={Box: sum_sizes})))
    batch = collator([{"x": [1], "box": Box(1)}, {"x": [], "box": Box(2)}])
    assert (batch["x"].tolist(), batch["box"]) == ([[1], [-1]], 3)
    assert pickle.loads(pickle.dumps(collate)) is collate


@given(
    st.lists(st.sampled_from([0, 1, 2, 5, 1500]), min_size=1, max_size=4).filter(any),
    st.sampled_from([(), (2,)]),
    st.sampled_from([torch.int64, torch.float64]),
    st.sampled_from([torch.clone, torch.Tensor.numpy, torch.Tensor.tolist]),
)
def test_padding_equals_pad_sequence(lengths, tail, dtype, form):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(99, (n, *tail), generator=generator).to(dtype) for n in lengths]
    batch = Collator(pad={"x": -1})([{"x": form(row), "y": 1} for row in rows])
    assert list(batch) == ["x", "x_lengths", "y"]
    assert_same(batch["x"], pad_sequence(rows, batch_first=True, padding_value=-1))
    assert_same(batch["x_lengths"], torch.tensor(lengths))


def pad_rows(rows, fill=0):
    return Collator(pad={(): fill})(rows).values


def test_padding_preserves_dtype_and_values():
    big = 2**53 + 1
    assert pad_rows([torch.tensor([big]), torch.tensor([])], big).tolist() == [[big], [big]]
    assert pad_rows([np.array([]), np.array([big])]).tolist() == [[0], [big]]
    assert pad_rows([[1], [0.1, 2]]).tolist() == [[1, 0], [0.1, 2]]
    assert pad_rows([[True], [True, True]]).tolist() == [[True, False], [True, True]]
    assert pad_rows([np.ones(1, "int8"), np.full(2, 0.5, "float32")]).tolist() == [
        [1, 0],
        [0.5, 0.5],
    ]
    assert pad_rows([torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)]).dtype == torch.bfloat16
    assert_same(pad_rows([[], []]), torch.empty(2, 0, dtype=torch.int64))
    assert_same(pad_rows([np.ones((0, 3), "float32")] * 2), torch.empty(2, 0, 3))


def test_padding_long_mixed_rows_promotes_like_torch():
    rows = [np.ones(3000, "int64"), np.full(2999, 0.5, "float32")]
    assert_same(pad_rows(rows), torch.tensor([[1.0] * 3000, [0.5] * 2999 + [0.0]]))


@pytest.mark.parametrize("form", [torch.clone, list])
def test_padding_propagates_gradients(form):
    rows = [torch.ones(n, requires_grad=True) for n in (1, 2)]
    pad_rows(list(map(form, rows))).sum().backward()
    assert [row.grad.tolist() for row in rows] == [[1], [1, 1]]


@pytest.mark.parametrize("name", ["text.ids", ("text", "ids")])
def test_padding_nested_field_adds_lengths(name):
    batch = Collator(pad={name: 0})([{"text": {"ids": [1, 2]}}, {"text": {"ids": [3]}}])
    assert batch["text"]["ids"].tolist() == [[1, 2], [3, 0]]
    assert batch["text"]["ids_lengths"].tolist() == [2, 1]


def test_padding_outside_mapping_returns_padded_tuple():
    expected = Padded(torch.tensor([[1, 2], [3, 0]]), torch.tensor([2, 1]))
    assert_same(Collator(pad={0: 0})([([1, 2], "a"), ([3], "b")]), [expected, ("a", "b")])
    assert_same(Collator(pad={"size": 0})([Box([1, 2]), Box([3])]).size, expected)


@pytest.mark.parametrize(
    ("pad", "values", "error", "message"),
    [
        ({"z": 0}, [np.ones(1)], ValueError, r"pad names \['z'\].*fields are \['x'\]"),
        ({"z": 0}, [np.ones(1), np.ones(2)], ValueError, r"field 'x' has shape.*pad=\{'x': 0\}"),
        ({"x": -1}, [np.ones(1, "uint8")], ValueError, "'x'.*uint8 cannot hold the padding value"),
        ({"x": -1e9}, [np.ones(1, "float16")], ValueError, "'x'.*float16 cannot hold"),
        ({"x": 0.5}, [[1], []], ValueError, "'x'.*int64 cannot hold the padding value 0.5"),
        ({"x": 0}, [np.ones((1, 2)), np.ones((2, 1))], ValueError, "only the first dimension"),
        ({"x": 0}, [np.ones((1, 2000)), np.ones((2, 1))], ValueError, "only the first dimension"),
        ({"x": -1}, [np.ones(9000, "uint8")] * 2, ValueError, "'x'.*uint8 cannot hold"),
        ({"x": 0}, [torch.ones(1), [1.0]], TypeError, "'x' is of type list in sample 1"),
        ({"x": 0}, [[1], None], TypeError, "'x' is None in sample 1"),
        ({"x": 0}, [1, 2], TypeError, "'x' is 1 in sample 0"),
        ({"x": 0}, ["ab", "c"], TypeError, "'x' is 'ab' in sample 0"),
        ({"x": 0}, [b"ab", b"c"], TypeError, "'x' is b'ab' in sample 0"),
        ({"x": 0}, [[1], {2: 3}], TypeError, r"'x' is \{2: 3\} in sample 1"),
        ({"x": 0}, [[1], [None]], (TypeError, ValueError), "'x' cannot be collated"),
        ({"x.y": 0}, [{"y": [1]}, None], TypeError, "'x' is of type NoneType in sample 1"),
    ],
)
def test_padding_invalid_input_raises(pad, values, error, message):
    with pytest.raises(error, match=message):
        Collator(pad=pad)([{"x": value} for value in values])


def test_padding_with_existing_lengths_entry_raises():
    with pytest.raises(ValueError, match="'x_lengths', which the samples already hold"):
        Collator(pad={"x": 0})([{"x": [1], "x_lengths": 7}])


@pytest.mark.parametrize(
    "options", [{"pad": 0}, {"pad": {"x": "0"}}, {"rules": [len]}, {"rules": {"x": len}}]
)
def test_collator_invalid_options_raise(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        Collator(**options)
