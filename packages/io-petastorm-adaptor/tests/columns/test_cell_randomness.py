"""`map_cells` gives reproducible results for a row, or the function is refused."""

import contextlib
import functools
import itertools
import os
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from parquet_files import collect_rows, write_columns
from petastorm_files import encode_npy, pickle_schema, write_dataset

from io_petastorm_adaptor import ParquetLoader

ONES = torch.ones(3)
TORCH_DRAWS = {
    "rand": lambda: torch.rand(3),
    "randint": lambda: torch.randint(0, 10**6, size=(3,)),
    "randperm": lambda: torch.randperm(20),
    "uniform_": lambda: torch.empty(3).uniform_(0, 1),
    "multinomial": lambda: torch.multinomial(torch.ones(99), 5),
    "randn_like": lambda: torch.randn_like(ONES),
    "rand_like": lambda: torch.rand_like(ONES, dtype=torch.float64),
    "randint_like": lambda: torch.randint_like(ONES, 5, high=10**6),
    "poisson": lambda: torch.poisson(ONES * 999, torch.default_generator),
    "Beta": lambda: torch.distributions.Beta(ONES, ONES).sample(),
    "Gamma": lambda: torch.distributions.Gamma(ONES, ONES).sample(),
    "Normal": lambda: torch.distributions.Normal(ONES, ONES).sample(),
}


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    path = write_columns(
        tmp_path_factory.mktemp("rows") / "a.parquet", {"id": range(40), "x": range(40)}
    )

    def loader(function, batch_size=4, **options):
        return ParquetLoader(path, batch_size, map_cells={"x": function}, **options)

    return loader


def collect_by_id(batches):
    return {row["id"]: tuple(row["x"]) for row in collect_rows(batches)}


@pytest.mark.parametrize("name", TORCH_DRAWS)
def test_torch_draws_depend_only_on_seed_epoch_and_row(loader, name):
    def draw(value, rng):
        return TORCH_DRAWS[name]()

    state = torch.get_rng_state()
    unshuffled = loader(draw)
    first, second_epoch = collect_by_id(unshuffled), collect_by_id(unshuffled)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert collect_by_id(loader(draw, 7, shuffle=True, num_threads=3)) == first
    other_seed = collect_by_id(loader(draw, seed=1))
    assert len({*first.values(), *second_epoch.values(), *other_seed.values()}) == 120


def test_torch_draws_resume_exactly_while_the_loop_draws(loader):
    def draw(value, rng):
        return torch.rand(2)

    interrupted, resumed = loader(draw, shuffle=True), loader(draw, shuffle=True)
    head = [batch for batch in itertools.islice(interrupted, 3) if torch.rand(1) >= 0]
    resumed.load_state_dict(interrupted.state_dict())
    assert collect_rows([*head, *resumed]) == collect_rows(loader(draw, shuffle=True))


def test_torch_draws_match_released_values(loader):
    batch = next(iter(loader(lambda value: torch.randint(1000, ()), seed=7)))
    assert batch["x"].tolist() == [967, 871, 141, 246]


def test_generator_created_by_function_is_used(loader):
    def draw(value, rng):
        return torch.rand(1, generator=torch.Generator().manual_seed(5))

    assert set(collect_by_id(loader(draw)).values()) == {(draw(0, None).item(),)}


OWN_NUMPY, OWN_TORCH = np.random.default_rng(0), torch.Generator()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rng: random.random() if x == 20 else "text",
        lambda x, rng: np.random.rand(),  # noqa: NPY002
        lambda x, rng: torch.nn.functional.dropout(ONES),
        lambda x, rng: {"noise": (OWN_NUMPY.random(2), "a")},
        lambda x, rng: torch.rand(1, generator=OWN_TORCH),
        lambda x, rng: np.random.default_rng().random(),
    ],
)
def test_shared_generator_is_refused_at_construction(loader, function):
    with pytest.raises(ValueError, match=r"map_cells\['x'\] gave two results.*rng"):
        loader(function)


@pytest.mark.parametrize("set_seed", [random.seed, np.random.seed, torch.manual_seed])
def test_seeding_global_generator_is_refused(loader, set_seed):
    def function(value, rng):
        set_seed(int(rng.integers(10**9)))
        return random.random() if set_seed is random.seed else value

    with pytest.raises(ValueError, match=r"seeds .* which all threads share"):
        loader(function)


@pytest.mark.parametrize("draw", [OWN_NUMPY.random, random.random, np.random.rand])
@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("option", ["map_cells", "map_batches"])
def test_shared_generator_in_later_rows_stops_the_pass(tmp_path, option, batch_size, draw):
    def function(value):
        row = value["x"][0] if option == "map_batches" else value
        return draw() if row >= 40 else 0.0

    path = write_columns(tmp_path / "a.parquet", {"x": range(64 * batch_size)})
    options = {option: {"x": function} if option == "map_cells" else function}
    late = ParquetLoader(path, batch_size, **options)
    with pytest.raises(ValueError, match=rf"{option}.* gave two results.*rng"):
        list(late)


@contextlib.contextmanager
def draw_in_background(interval):
    def draw():
        while not done.wait(interval):
            random.random(), np.random.rand(), torch.rand(1)  # noqa: NPY002

    done = threading.Event()
    with ThreadPoolExecutor(1) as other:
        other.submit(draw)
        try:
            yield
        finally:
            done.set()


@pytest.mark.parametrize("interval", [0, 0.002])
def test_draws_in_other_threads_are_accepted(loader, monkeypatch, interval):
    def function(value, rng):
        time.sleep(0.001)
        return rng.random(1)

    monkeypatch.setattr(os, "fork", lambda: pytest.fail("a fork can hang beside NumPy's threads"))
    with draw_in_background(interval):
        disturbed = collect_by_id(loader(function, 40))
    assert disturbed == collect_by_id(loader(function))


def test_draw_in_helper_thread_is_refused(loader):
    with ThreadPoolExecutor(1) as helper, pytest.raises(ValueError, match="two results"):
        loader(lambda x: helper.submit(random.random).result())


def test_constant_seed_is_refused(loader):
    torch.rand(1)
    with pytest.raises(ValueError, match="seeds torch's global"):
        loader(lambda x: torch.manual_seed(0) and x)


def test_cached_setup_draw_is_accepted(loader):
    name = functools.cache(lambda: f"temporary-{random.random()}")
    assert len(collect_rows(loader(lambda x: len(name())))) == 40


def test_nan_and_object_results_are_accepted(loader):
    assert len(collect_rows(loader(lambda x, rng: {"a": np.nan, "b": object()}))) == 40


@pytest.mark.parametrize("option", ["map_cells", "map_batches"])
def test_address_dependent_result_is_accepted(tmp_path, option):
    """BLAS's rounding depends on the alignment of its input."""

    def function(value):
        values = value["x"].values.numpy() if option == "map_batches" else value
        values += 1
        return [values.ctypes.data % 64, *values]

    path = write_columns(tmp_path / "a.parquet", {"x": [[0] * (1 + row % 3) for row in range(128)]})
    options = {option: {"x": function} if option == "map_cells" else function}
    for batch in ParquetLoader(path, 1 if option == "map_batches" else 32, **options):
        rows = [batch] if option == "map_batches" else [row["x"] for row in collect_rows([batch])]
        assert {item for row in rows for item in row[1:]} == {1}


def test_big_endian_input_is_accepted(tmp_path):
    schema = pickle_schema(("x", np.int32, (2,), "NdarrayCodec"))
    write_dataset(tmp_path, schema, {"x": [encode_npy(np.array([1, 2], ">i4"))]})
    (batch,) = ParquetLoader(tmp_path, map_cells={"x": lambda x: x.view("u1")})
    assert batch["x"].numpy().tobytes() == np.int32([1, 2]).tobytes()


def test_loader_with_ufunc_is_picklable(loader):
    copy = pickle.loads(pickle.dumps(loader(np.negative, 2)))
    assert next(iter(copy))["x"].tolist() == [0, -1]


class Negate(torch.nn.Module):
    def forward(self, *inputs):
        (value,) = inputs
        return -value


class Add(torch.nn.Module):
    def forward(self, value, rng):
        return value + rng.integers(1, 2)


@pytest.mark.parametrize(
    ("function", "expected"), [(lambda x: x * 2, [0, 2]), (Negate(), [0, -1]), (Add(), [1, 2])]
)
def test_rng_is_passed_only_if_function_accepts_it(loader, function, expected):
    assert next(iter(loader(function, 2)))["x"].tolist() == expected
