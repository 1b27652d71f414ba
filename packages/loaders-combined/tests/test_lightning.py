"""Compare the four shared modes with Lightning's class, on generated inputs."""

import math
import warnings
from collections import OrderedDict, namedtuple

import pytest
from children import LIGHTNING_MODES, UnsizedRange, to_builtin
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from loaders_combined import CombinedLoader

Pair = namedtuple("Pair", "left right")

# Lightning uses parts of torch that are deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


@pytest.fixture(scope="module")
def lightning_class():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from lightning.pytorch.utilities import CombinedLoader
    return CombinedLoader


def generate_nestings(min_length, *factories):
    factories = [range, lambda n: list(range(n)), lambda n: DataLoader(range(2 * n), 2), *factories]
    child = st.builds(
        lambda factory, n: factory(n), st.sampled_from(factories), st.integers(min_length, 5)
    )

    def containers(inner):
        lists = st.lists(inner, min_size=1, max_size=3)
        dicts = st.dictionaries(st.sampled_from(["a", "b", 0]), inner, min_size=1)
        pairs = st.builds(Pair, inner, inner)
        return lists | lists.map(tuple) | dicts | dicts.map(OrderedDict) | pairs

    return st.recursive(child, containers, max_leaves=6)


def get_min_length(mode):
    """An empty child silently ends Lightning's cycling, and raises here."""
    return int(mode == "max_size_cycle")


def format_triplets(loader):
    return [repr(tuple(triplet)) for triplet in loader]


@pytest.mark.parametrize("mode", LIGHTNING_MODES)
@settings(derandomize=True, deadline=None, max_examples=40)
@given(data=st.data())
def test_batches_and_attributes_match_lightning(lightning_class, mode, data):
    iterables = data.draw(generate_nestings(get_min_length(mode), UnsizedRange))
    loader, reference = CombinedLoader(iterables, mode), lightning_class(iterables, mode)
    for _ in range(2):
        assert format_triplets(loader) == format_triplets(reference)
    for name in ("iterables", "flattened", "sampler", "batch_sampler", "limits"):
        assert getattr(loader, name) == getattr(reference, name)
    if any(isinstance(child, DataLoader) for child in loader.flattened):
        assert loader.dataset_length() == reference._dataset_length()


@pytest.mark.parametrize("mode", LIGHTNING_MODES)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(data=st.data())
def test_length_with_limits_matches_lightning(lightning_class, mode, data):
    iterables = data.draw(generate_nestings(0))
    loader, reference = CombinedLoader(iterables, mode), lightning_class(iterables, mode)
    limit, size = st.integers(0, 6) | st.just(math.inf), len(loader.flattened)
    limits = data.draw(st.none() | limit | st.lists(limit, min_size=size, max_size=size))
    loader.limits = reference.limits = limits
    iter(reference)
    assert len(loader) == len(reference)
    if mode == "sequential":  # Lightning's other modes iterate past their limits.
        assert to_builtin(list(loader)) == to_builtin(list(reference))
