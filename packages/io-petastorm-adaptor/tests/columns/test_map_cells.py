import itertools
import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from petastorm_files import FIXTURES, encode_image
from PIL import Image

from io_petastorm_adaptor import ParquetLoader


def crop(image, rng):
    top, left = (rng.integers(side - 3) for side in image.shape[:2])
    return image[top : top + 4, left : left + 4][:, ::-1]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    rng = np.random.default_rng(0)
    files = [
        encode_image(rng.integers(0, 256, (9 + n % 5, 20, 3), np.uint8), "JPEG") for n in range(40)
    ]
    path = tmp_path_factory.mktemp("photos") / "photos.parquet"
    pq.write_table(pa.table({"id": range(40), "image": files}), path, row_group_size=6)

    def loader(batch_size=4, **options):
        options = {"shuffle": True, "map_cells": {"image": crop}} | options
        return ParquetLoader(path, batch_size, images=["image"], **options)

    return loader


@pytest.fixture
def mapped(tmp_path):
    def mapped(cells, fn, **options):
        pq.write_table(pa.table({"x": cells}), tmp_path / "cells.parquet")
        (batch,) = ParquetLoader(tmp_path, len(cells), map_cells={"x": fn}, **options)
        return batch

    return mapped


def collect_crops(batches):
    return [
        pair
        for batch in batches
        for pair in zip(batch["id"].tolist(), batch["image"].tolist(), strict=True)
    ]


def test_rng_depends_only_on_seed_epoch_and_row(photos):
    loader = photos()
    first = dict(collect_crops(loader))
    assert dict(collect_crops(photos(7, shuffle=False, num_threads=3))) == first
    assert dict(collect_crops(photos(shard=(0, 2))) + collect_crops(photos(shard=(1, 2)))) == first
    assert dict(collect_crops(pickle.loads(pickle.dumps(photos())))) == first
    for other in (dict(collect_crops(loader)), dict(collect_crops(photos(seed=1)))):
        assert sum(other[row] != first[row] for row in first) > 30


def test_rng_differs_between_rows_and_is_equal_across_columns(tmp_path):
    pq.write_table(pa.table({"a": [0] * 50, "b": [0] * 50}), tmp_path / "zeros.parquet")
    draw = dict.fromkeys("ab", lambda value, rng: rng.random())
    (batch,) = ParquetLoader(tmp_path, 50, map_cells=draw)
    assert len(set(batch["a"].tolist())) == 50
    assert batch["a"].tolist() == batch["b"].tolist()


def test_rng_matches_released_values(mapped):
    batch = mapped([0] * 3, lambda _, rng: rng.bit_generator.random_raw() % 1000, seed=7)
    assert batch["x"].tolist() == [755, 563, 15]


def test_rng_spawns_independent_generators(mapped):
    def draw_from_children(_, rng):
        return [one.random() for one in (rng, *rng.spawn(2), *rng.spawn(1))]

    assert mapped([0] * 3, draw_from_children)["x"].unique().numel() == 12


def test_crops_resume_exactly_from_every_batch(photos):
    whole = collect_crops(photos())
    for cut in range(11):
        loader, resumed = photos(), photos()
        head = collect_crops(itertools.islice(loader, cut))
        resumed.load_state_dict(loader.state_dict())
        assert head + collect_crops(resumed) == whole


def test_cache_does_not_freeze_augmentation(photos):
    cached, plain = photos(cache=True), photos()
    assert [collect_crops(cached), collect_crops(cached)] == [
        collect_crops(plain),
        collect_crops(plain),
    ]


def test_function_runs_once_per_row_in_loader_threads(photos):
    threads = []

    def record_thread(image, rng):
        threads.append(threading.current_thread())
        return image

    loader = photos(map_cells={"image": record_thread}, pad={"image": 0})
    threads.clear()
    list(loader)
    assert len(threads) == 40
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("name", "column"), [("ndarrays", "big_endian"), ("ndarrays", "packed"), ("images", "rgb16")]
)
def test_petastorm_cells_are_decoded_and_writable(name, column):
    def halve(array, rng):
        array //= 2
        return array

    (plain,) = ParquetLoader(FIXTURES / name, 30, columns=[column])
    (halved,) = ParquetLoader(FIXTURES / name, 30, columns=[column], map_cells={column: halve})
    assert torch.equal(halved[column], plain[column] // 2)


@pytest.mark.parametrize(
    ("cells", "fn", "dtype", "values"),
    [
        (pa.array([1, 2], "float32"), lambda x, rng: -x, torch.float32, [-1, -2]),
        (["a", "bc"], lambda text, rng: len(text), torch.int64, [1, 2]),
        ([[1, 2], [3]], lambda items, rng: items[:1] * 2, torch.int64, [[2], [6]]),
        ([{"n": 1}, {"n": 2}], lambda row, rng: [row["n"], 0], torch.int64, [[1, 0], [2, 0]]),
        ([1, 2], lambda n, rng: torch.ones(1) * n, torch.float32, [[1], [2]]),
        ([1, 2], lambda n, rng: Image.new("L", (1, 1), int(n)), torch.uint8, [[[1]], [[2]]]),
    ],
)
def test_results_of_one_shape_give_a_tensor(mapped, cells, fn, dtype, values):
    result = mapped(cells, fn)["x"]
    assert (result.dtype, result.tolist()) == (dtype, values)


def test_non_numeric_results_give_list_and_nulls_skip_function(mapped):
    assert mapped(["a", None], lambda text, rng: text.upper())["x"] == ["A", None]
    assert mapped(["a", None], lambda text, rng: len(text))["x"] == [1, None]
    assert mapped(["a b"], lambda text, rng: text.split())["x"] == [["a", "b"]]


def test_tuple_of_arrays_stays_tuple(mapped):
    ((image, mask),) = mapped([1], lambda n, rng: (np.ones(2, "f4"), np.ones(2, "?")))["x"]
    assert (image.dtype, mask.dtype) == (np.float32, np.bool_)
    assert mapped([1], lambda n, rng: (n, 2))["x"].tolist() == [[1, 2]]


@pytest.mark.parametrize("integers", [1, 100])
def test_dtypes_unifies_integer_and_float_results(mapped, integers):
    batch = mapped([0] * integers + [1], lambda n, rng: 0.5 if n else 0, dtypes={"x": "float32"})
    assert batch["x"].tolist() == [0] * integers + [0.5]


def test_variable_length_results_are_ragged_or_padded(mapped):
    def tokenize(text, rng):
        return [ord(letter) for letter in text]

    values, offsets = mapped(["ab", "", "c"], tokenize)["x"]
    assert (values.tolist(), offsets.tolist()) == ([97, 98, 99], [0, 2, 2, 3])
    batch = mapped(["ab", "", "c"], tokenize, pad={"x": 0}, dtypes={"x": torch.int32})
    assert (batch["x"].dtype, batch["x"].tolist()) == (torch.int32, [[97, 98], [0, 0], [99, 0]])
    assert batch["x_lengths"].tolist() == [2, 0, 1]


def test_late_float_result_in_integer_entry_raises(mapped):
    with pytest.raises(ValueError, match=r"float64, not int64.*dtypes"):
        mapped([0] * 100 + [1], lambda n, rng: 0.5 if n else 0)


@pytest.mark.parametrize(
    ("raised", "seen"), [(ZeroDivisionError, ZeroDivisionError), (StopIteration, RuntimeError)]
)
def test_function_error_names_column_and_file(mapped, raised, seen):
    def fail(value, rng):
        raise raised("oops")

    with pytest.raises(seen, match=r"'x'.*cells\.parquet.*oops"):
        mapped([1], fail)


@pytest.mark.parametrize("options", [{}, {"ragged": ["image"]}, {"pad": {"image": 0}}])
def test_small_batches_that_were_decoded_together_are_independent(photos, options):
    expected = dict(collect_crops(photos()))
    for batch in list(photos(3, **options)):
        for row, image in zip(batch["id"].tolist(), batch["image"], strict=True):
            assert image.tolist() == expected.pop(row)
            image.zero_()
    assert not expected


def test_fill_value_is_passed_to_function(mapped):
    batch = mapped(["ab", None], lambda text, rng: len(text), fill_nulls={"x": "unknown"})
    assert batch["x"].tolist() == [2, 7]
    assert mapped([4, None], lambda n, rng: n / 8, fill_nulls={"x": -4})["x"].tolist() == [
        0.5,
        -0.5,
    ]
    codes = mapped(["ab", None], lambda text, rng: list(text.encode()), fill_nulls={"x": ""})["x"]
    assert (codes.values.tolist(), codes.offsets.tolist()) == ([97, 98], [0, 2, 2])


@pytest.mark.parametrize(("fill", "for_null"), [({"text": "???"}, 3), ({"x": -1}, -1)])
def test_results_stack_with_other_columns(tmp_path, fill, for_null):
    table = {"text": ["a", None, "bc"] * 4, "id": range(12), "v": [[0.5, 1.5]] * 12}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=5)
    options = {"map_cells": {"text": lambda text, rng: len(text)}, "fill_nulls": fill}
    loader = ParquetLoader(tmp_path, 5, columns={"x": ["id", "text"]}, shuffle=True, **options)
    stacked = torch.cat([batch["x"] for batch in loader])
    assert stacked.dtype == torch.int64
    assert sorted(stacked.tolist()) == [[n, [1, for_null, 2][n % 3]] for n in range(12)]
    (batch,) = ParquetLoader(tmp_path, 12, columns={"x": ["text", "v"]}, **options)
    assert (batch["x"].dtype, batch["x"][1].tolist()) == (torch.float32, [for_null, 0.5, 1.5])


def test_stack_refuses_to_round_integer_result(tmp_path):
    pq.write_table(pa.table({"n": [1], "f": [0.5]}), tmp_path / "a.parquet")
    options = {"columns": {"x": ["n", "f"]}, "map_cells": {"n": lambda n, rng: 2**24 + n}}
    with pytest.raises(ValueError, match=r"16777217.*dtypes=\{'x'"):
        list(ParquetLoader(tmp_path, **options))


@pytest.mark.parametrize(
    "cells", [[["a"], ["b", "c"]], [[[1]], [[2], [3]]], [[{"n": 1}], [{}, {}]]]
)
def test_non_numeric_lists_are_passed_as_python_lists(mapped, cells):
    assert mapped(cells, lambda items, rng: len(items) * (type(items) is list))["x"].tolist() == [
        1,
        2,
    ]
