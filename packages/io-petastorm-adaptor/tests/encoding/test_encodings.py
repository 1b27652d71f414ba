"""The numbers that `Vocabulary`, `Hashed` and `Standardized` give."""

import datetime
import math
import statistics
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import write_columns

from io_petastorm_adaptor import Bucketized, Encoder, Hashed, Standardized, Vocabulary
from io_petastorm_adaptor._encoding import key_index, vocabulary
from io_petastorm_adaptor._encoding.values import round_fractions

quick_settings = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@pytest.fixture(scope="module")
def fit_encoding(tmp_path_factory):
    """Return a function that fits an encoding, and returns a function from values to a list."""
    path = tmp_path_factory.mktemp("fit") / "x.parquet"

    def fit_on_values(encoding, values, group_rows=None, **options):
        encoder = Encoder({"x": encoding}).fit(
            write_columns(path, {"x": values}, group_rows, **options)
        )
        return lambda values: encoder({"x": values})["x"].tolist()

    return fit_on_values


def hash_values(values, size=2**62):
    return Encoder({"x": Hashed(size)})({"x": values})["x"].tolist()


@quick_settings
@given(
    st.sampled_from([st.text(max_size=2), st.binary(max_size=1), st.integers(-9, 9)]).flatmap(
        lambda values: st.lists(st.none() | values, min_size=2, max_size=40)
    ),
    st.integers(1, 3),
    st.none() | st.integers(1, 6),
    st.integers(1, 40),
    st.booleans(),
)
def test_vocabulary_orders_by_count_then_value(
    fit_encoding, values, min_count, max_size, group_rows, use_dictionary
):
    seen = values[: len(values) // 2]
    counts = Counter(value for value in seen if value is not None)
    kept = sorted((v for v in counts if counts[v] >= min_count), key=lambda v: (-counts[v], v))
    expected = {value: n for n, value in enumerate(kept[: max_size and max_size - 1], 1)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary, "_MIN_MERGE_BYTES", 2000)
        ids = fit_encoding(
            Vocabulary(min_count, max_size), seen, group_rows, use_dictionary=use_dictionary
        )
    assert ids(values) == [expected.get(value, 0) for value in values]


@pytest.mark.parametrize("name", [int, "user {}".format])
def test_large_vocabulary_finds_its_values(fit_encoding, name):
    values = sorted(map(name, range(0, 10_000, 2)))
    ids, expected = fit_encoding(Vocabulary(), values), {v: n for n, v in enumerate(values, 1)}
    for queries in ([None, *map(name, range(4000))], list(map(name, range(6000, 10_100))), []):
        assert ids(queries) == [expected.get(value, 0) for value in queries]


def test_colliding_hashes_keep_distinct_ids(fit_encoding, monkeypatch):
    hash_keys, kept = key_index.hash_keys, np.uint64(0xFFF8 << 48)
    monkeypatch.setattr(key_index, "hash_keys", lambda keys: hash_keys(keys) & kept)
    values = [f"{n:05}" for n in range(5000)]
    assert fit_encoding(Vocabulary(), values)(values) == list(range(1, 5001))


DAY = datetime.date(2013, 1, 2)


@pytest.mark.parametrize(
    "variants",
    [
        [pa.array([7], data_type) for data_type in ("int8", "uint16", "int64", "uint64", "float32")]
        + [[7.0], [Decimal(7)], [Decimal("7.00")], pa.array([7]).dictionary_encode()],
        [pa.array([-3], data_type) for data_type in ("int8", "int64", "float64")],
        [pa.array([2**64 - 2], "uint64"), np.array([2**64 - 2], "u8")],
        [[0.1], pa.array([0.1], "float32"), [Decimal("0.1")]],
        [[-0.0], [0], [False]],
        [["é"], ["é".encode()], pa.array(["é"], pa.large_string()), np.array(["é"])],
        [[DAY], pa.array([DAY], pa.date64()), np.array([DAY], "M8[ns]")],
    ],
)
def test_category_is_independent_of_storage_type(fit_encoding, variants):
    assert len({hash_values(value)[0] for value in variants}) == 1
    for stored in variants:
        ids = fit_encoding(Vocabulary(), stored)
        assert [ids(value) for value in variants] == [[1]] * len(variants)


def test_python_integer_above_int64_hashes_as_uint64():
    assert hash_values([2**64 - 2]) == hash_values(np.array([2**64 - 2], "u8"))


def test_python_values_keep_full_precision(fit_encoding):
    lists = pa.array([[2**64 - 1, 2]], pa.list_(pa.uint64()))
    assert fit_encoding(Vocabulary(), lists)(lists.to_pylist()) == [[2, 1]]
    times = pa.array([1600000000123456789, None], pa.timestamp("ns", "UTC"))
    assert fit_encoding(Vocabulary(), times)(times.to_pylist()) == [1, 0]


@pytest.mark.parametrize("encoding", [Vocabulary(), Hashed(1000)])
def test_ids_rounded_by_pandas_are_refused(fit_encoding, encoding):
    ids = pa.array([2**60 + 1, None])
    with pytest.raises(ValueError, match=r"'x'.*last digits.*Int64"):
        fit_encoding(encoding, ids)(ids.to_pandas())


def test_shared_dictionary_is_looked_up_once(fit_encoding, monkeypatch):
    encode, searches, find = fit_encoding(Vocabulary(), ["a", "b"]), [], key_index.KeyIndex.find
    monkeypatch.setattr(key_index.KeyIndex, "find", lambda *a: searches.append(a) or find(*a))
    first, second = (pa.array([*text, None]).dictionary_encode() for text in ("abab", "baba"))
    results = [encode(array) for array in (first[:2], second[:2], first[2:], second[2:])]
    assert results == [[1, 2], [2, 1], [1, 2, 0], [2, 1, 0]]
    assert len(searches) == 2


def test_nested_list_shape_is_independent_of_files(tmp_path):
    rows = pa.table({"x": [[[1, 2]], [], [[3, 4], [5, 6]]]})
    for row in range(3):
        write_columns(tmp_path / f"{row}.parquet", rows[row : row + 1])
    encoder = Encoder({"x": Vocabulary()}).fit(tmp_path)
    assert encoder(rows)["x"].values.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_null_and_nan_encode_as_zero(fit_encoding):
    for encode in (
        hash_values,
        fit_encoding(Vocabulary(), [1.0, math.nan]),
        fit_encoding(Standardized(), [1, 2]),
    ):
        assert encode([None]) == encode([math.nan]) == encode(pa.array([math.nan])) == [0]
    assert fit_encoding(Vocabulary(), ["a"])(np.array([math.nan])) == [0]
    assert hash_values(pa.array([None, "a", None]).dictionary_encode()) == [
        0,
        *hash_values(["a"]),
        0,
    ]


@pytest.mark.parametrize(("seen", "given"), [(["1"], [1]), ([1], ["1"])])
def test_vocabulary_refuses_other_value_kind(fit_encoding, seen, given):
    with pytest.raises(ValueError, match=r"'x'.*no value would be found"):
        fit_encoding(Vocabulary(), seen)(given)


def mix_word(word):
    word = (word + 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


@quick_settings
@given(st.lists(st.binary(max_size=40)), st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_hash_matches_documented_formula(strings, integers):
    def hash_bytes(data):
        words = (
            int.from_bytes(data[start : start + 8], "little") for start in range(0, len(data), 8)
        )
        return mix_word(
            len(data) + sum(mix_word(w + i * 0x9E3779B97F4A7C15) for i, w in enumerate(words))
        )

    sliced = pa.array([b"cut off", *strings, b"too"])[1:-1]
    assert hash_values(sliced, 10**9 + 7) == [hash_bytes(value) % (10**9 + 7) for value in strings]
    short = [b"", *(value[:8] for value in strings), b""]
    assert hash_values(short, 10**9 + 7) == [hash_bytes(value) % (10**9 + 7) for value in short]
    assert hash_values(integers, 1000) == [mix_word(value) % 1000 for value in integers]


@pytest.mark.parametrize(
    "name", [lambda n: n << 12, lambda n: f"{n % 256:08}{n // 256:08}", lambda n: f"user_{n}"]
)
def test_hash_spreads_similar_values_evenly(name):
    values = list(map(name, range(1 << 16)))
    assert len(set(hash_values(values))) == len(values)
    assert abs(np.bincount(hash_values(values, 64)) - 1024).max() < 150


@quick_settings
@given(st.lists(st.floats(-1e300, 1e300), min_size=2, max_size=30), st.integers(1, 30))
def test_moments_are_exact_for_any_order_and_layout(tmp_path_factory, values, group_rows):
    def fit_parameters(values, group_rows):
        path = write_columns(tmp_path_factory.getbasetemp() / "floats", {"x": values}, group_rows)
        return Encoder({"x": Standardized()}).fit(path)._encodings["x"].fitted.to_dict()

    parameters = fit_parameters(values, None)
    assert fit_parameters(sorted(values), group_rows) == parameters
    exact = list(map(Fraction, values))
    assert parameters["mean"] == float(statistics.mean(exact))
    scale = Fraction(max(map(abs, values)) or 1)
    std = math.sqrt(statistics.pvariance([value / scale for value in exact])) * float(scale)
    is_constant = max(values) - min(values) <= 2**-49 * max(map(abs, values))
    std = 0 if is_constant else std
    assert parameters["std"] == pytest.approx(std, rel=1e-14, abs=1e-320)


def test_scores_are_accurate_for_large_mean(fit_encoding):
    values = 1e9 + np.random.default_rng(0).standard_normal(100_000) * 1e-3
    centered = values - 1e9
    expected = (centered - centered.mean()) / centered.std()
    np.testing.assert_allclose(fit_encoding(Standardized(), values)(values), expected, atol=1e-4)


def test_constant_or_empty_column_scores_zero(fit_encoding):
    assert fit_encoding(Standardized(), [0.1] * 3)([0.1, 5]) == [0, 0]
    assert fit_encoding(Standardized(), pa.nulls(2, "int8"))([5]) == [0]


def test_times_score_equally_in_any_unit(fit_encoding):
    moments = np.array([0, 3000], "M8[ms]")
    scores = fit_encoding(Standardized(), moments)
    assert scores(moments.astype("M8[ns]")) == scores(moments.astype("M8[s]")) == [-1, 1]


@pytest.mark.parametrize(
    ("encoding", "values", "message"),
    [
        (Standardized(), [1, math.inf], "infinity.*filters"),
        (Standardized(), ["1"], "Standardized takes numbers"),
        (Vocabulary(), [{"a": 1}], "name its field"),
        (Vocabulary(), pa.array([], "int8"), "no rows"),
    ],
)
def test_fit_refuses_unsupported_data(fit_encoding, encoding, values, message):
    with pytest.raises(ValueError, match=message):
        fit_encoding(encoding, values)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Hashed(0), "size must be at least 1"),
        (lambda: Hashed(2**64), "below 2"),
        (lambda: Bucketized(0), "bin_count must be at least 1"),
        (lambda: Bucketized(10**9), "bin_count must be at most"),
        (lambda: Standardized("log"), "log must be True or False"),
        (lambda: Hashed(1e6), "must be an integer"),
        (lambda: Vocabulary(min_count=0), "min_count"),
        (lambda: Vocabulary(max_size=0), "max_size"),
        (lambda: Encoder({"x": Vocabulary}), r"use Vocabulary\(\)"),
        (lambda: Encoder(["x"]), "takes a dict"),
    ],
)
def test_invalid_settings_raise(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_results_have_documented_dtypes(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {name: [1, 2] for name in "abc"})
    encoder = Encoder({"a": Vocabulary(), "b": Hashed(5), "c": Standardized()}).fit(path)
    assert encoder.sizes == {"a": 3, "b": 5}
    for rows in ([], [1]):
        dtypes = [tensor.dtype for tensor in encoder(dict.fromkeys("abc", rows)).values()]
        assert dtypes == [torch.int64, torch.int64, torch.float32]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("log", [False, True])
def test_column_constant_up_to_rounding_scores_zero(fit_encoding, dtype, log):
    values = np.full(1000, -0.3, dtype)
    values[::2] = np.nextafter(values[0], values.dtype.type(0))
    assert fit_encoding(Standardized(log), values)([-0.3, -0.31]) == [0, 0]
    values[0] = -0.31  # One real outlier, however rare, makes the column informative.
    assert fit_encoding(Standardized(log), values)([-0.31])[0] < -30


def test_adjacent_large_integers_are_not_constant(fit_encoding):
    assert fit_encoding(Standardized(), [2**52, 2**52 + 2])([2**52 + 2]) == [1]


def test_log_scores_match_reference(fit_encoding):
    values = [-1e6, -1, 0, 3, 1e12]
    logs = np.array([math.copysign(math.log1p(abs(value)), value) for value in values])
    scores = fit_encoding(Standardized(log=True), [*values, None])([*values, None])
    np.testing.assert_allclose(scores, [*(logs - logs.mean()) / logs.std(), 0], rtol=1e-6)


def test_bins_are_quantiles_and_cover_unseen_values(fit_encoding):
    values = np.arange(-50, 50, dtype="f4") / 10
    encode = fit_encoding(Bucketized(10), values)
    expected = np.repeat(np.arange(1, 11), 10).tolist()
    assert encode(values) == encode([index / 10 for index in range(-50, 50)]) == expected
    assert encode([None, math.nan, -math.inf, 1e30]) == [0, 0, 1, 10]
    assert fit_encoding(Bucketized(10), pa.nulls(2, "int8"))([5, None]) == [1, 0]


def test_bin_thresholds_equal_comparing_rounded_values():
    boundaries = np.array([-1e300, -(2**24), -0.1, -1e-50, 0, 0.1, 1, 2**24, 2**24 + 0.5, 1.7e12])
    nearest = boundaries[1:].astype(np.float32)
    ties = [(nearest + np.nextafter(nearest, end).astype(float)) / 2 for end in (-np.inf, np.inf)]
    centers = np.concatenate([boundaries, nearest, *ties])
    values = np.concatenate([centers, *(np.nextafter(centers, end) for end in (-np.inf, np.inf))])
    encoding = Bucketized(11)._restore({"boundaries": boundaries})
    expected = boundaries.searchsorted(round_fractions(values), "right") + 1
    assert encoding.encode(pa.array(values)).tolist() == expected.tolist()


@pytest.mark.parametrize("values", [[0] * 99 + [1], [0] + [1] * 99])
def test_frequent_value_does_not_absorb_its_neighbour(fit_encoding, values):
    assert fit_encoding(Bucketized(10), values)([0, 1]) == [1, 2]


def test_bins_of_many_distinct_values_are_balanced_for_any_order(fit_encoding):
    rng = np.random.default_rng(0)
    values = np.append(1.7e9 + rng.random(690_000) * 86_400, -rng.lognormal(0, 9, 10_000))
    bins = fit_encoding(Bucketized(7), values)(values)
    assert fit_encoding(Bucketized(7), rng.permutation(values), 30_000)(values) == bins
    assert abs(np.bincount(bins)[1:] - 100_000).max() < 500


@pytest.mark.slow
@pytest.mark.parametrize("bin_count", [10, 1000])
def test_bins_are_balanced_for_tight_cluster_among_spread_values(fit_encoding, bin_count):
    rng = np.random.default_rng(0)
    spread = rng.choice([-1, 1], 300_000) * 10 ** rng.uniform(8, 300, 300_000)
    values = np.append(spread, 1.7e12 + np.arange(300_000))
    bins = fit_encoding(Bucketized(bin_count), values)(values)
    assert fit_encoding(Bucketized(bin_count), rng.permutation(values), 70_000)(values) == bins
    np.testing.assert_allclose(np.bincount(bins)[1:], len(values) / bin_count, rtol=0.01)


def test_bins_of_infinite_values_are_saved_as_standard_json(tmp_path):
    table = pa.table({"x": [-math.inf, 1, math.inf]})
    Encoder({"x": Bucketized(3)}).fit(table).save(tmp_path / "encoder.json")
    assert "Infinity" not in (tmp_path / "encoder.json").read_text()
    assert Encoder.load(tmp_path / "encoder.json")(table)["x"].tolist() == [1, 2, 3]
