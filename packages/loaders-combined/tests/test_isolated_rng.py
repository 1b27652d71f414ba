"""A stream and the training loop do not affect each other's global random draws."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from children import LateRandomStream, ShuffleBuffer, collect_batches, draw_from_all, seed_all
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from loaders_combined import CombinedLoader

ACTIONS = {
    "nothing": lambda: None,
    "a word": lambda: random.getrandbits(32),
    "half a pair of normals": lambda: random.gauss(0, 1),
    "a seed": lambda: random.seed(1),
}
scripts = st.lists(st.sampled_from([*ACTIONS, "nothing", "nothing"]), min_size=12, max_size=12)


def run_script(script):
    yield from (ACTIONS[name]() for name in script)
    yield random.random()


class ScriptedStream:
    def __init__(self, script):
        self.script = script

    def __iter__(self):
        random.seed(7)
        return run_script(self.script)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(scripts, scripts, scripts)
def test_streams_and_loop_draw_as_if_alone(left, right, loop):
    alone = [
        [a, b] for a, b in zip(list(ScriptedStream(left)), list(ScriptedStream(right)), strict=True)
    ]
    random.seed(0)
    expected = list(zip(alone, run_script(loop), strict=True))
    random.seed(0)
    loader = CombinedLoader([ScriptedStream(left), ScriptedStream(right)])
    assert [
        (row.batch, drawn) for row, drawn in zip(loader, run_script(loop), strict=True)
    ] == expected


def test_loop_keeps_cached_gaussians():
    def draw_gaussians(child):
        seed_all(0)
        return [(random.gauss(0, 1), np.random.randn()) for _ in CombinedLoader(child)]  # noqa: NPY002

    assert draw_gaussians(ShuffleBuffer(5)) == draw_gaussians(range(5))


def test_loop_rng_state_is_restored_when_stream_raises():
    seed_all(0)
    rows = iter(CombinedLoader(LateRandomStream(5, 3, lambda: draw_from_all() / 0)))
    with pytest.raises(ZeroDivisionError):
        list(rows)
    after_the_error = draw_from_all()
    seed_all(0)
    iter(CombinedLoader(LateRandomStream(5, 3, None)))
    assert after_the_error == draw_from_all()


def create_random_loader():
    children = {
        "buffer": ShuffleBuffer(5),
        "late": LateRandomStream(12, 6, lambda: int(draw_from_all() * 1000)),
        "shuffled": DataLoader(range(7), shuffle=True),
    }
    return CombinedLoader(children, "max_size_cycle")


def test_stored_states_of_random_streams_resume_exactly():
    """Version 0.1.0 wrote one after each batch of a pass."""
    stored = torch.load(Path(__file__).parent / "data" / "format-1-drawing.pt", weights_only=True)
    for taken, state in enumerate(stored["states"], 1):
        loader = create_random_loader()
        loader.load_state_dict(state)
        assert collect_batches(loader) == stored["batches"][taken:]
    assert taken == 12
