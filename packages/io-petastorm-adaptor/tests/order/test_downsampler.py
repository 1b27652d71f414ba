"""`Downsampler` as a loader's `row_sampler`."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import collect_ids, collect_rows, read_single_batch, write_columns

from io_petastorm_adaptor import Downsampler, Encoder, ParquetLoader, Vocabulary
from io_petastorm_adaptor._order import sampling

RATES = st.sampled_from([0, 0.1, 0.5, 0.9, 1])
OPTIONS = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "shuffle_bytes": st.sampled_from([50, 150, 500, 10**6]),
        "cache": st.booleans(),
        "filters": st.sampled_from([None, [("id", "not in", range(0, 100, 7))]]),
    }
)


def create_loader(source, rates, batch_size=8, **options):
    sampler = Downsampler("label", rates)
    return ParquetLoader(source, batch_size, columns=["id"], row_sampler=sampler, **options)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(
    st.tuples(st.integers(1, 100), st.sampled_from([1, 9, 30, 100])),
    st.tuples(RATES, RATES),
    OPTIONS,
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 3)),
)
def test_sample_has_exact_counts_across_resume_and_resharding(
    tmp_path_factory, layout, class_rates, options, schedule
):
    (row_count, row_group_rows), (world_size, new_world_size, step_count) = layout, schedule
    labels, rates = (
        np.random.default_rng(0).integers(3, size=row_count),
        dict(enumerate(class_rates)),
    )
    columns = {"id": np.arange(row_count), "label": labels}
    path = write_columns(tmp_path_factory.mktemp("rows") / "a", columns, row_group_rows)
    is_selected = np.arange(row_count) % 7 != 0 if options["filters"] else np.ones(row_count, bool)
    loader = create_loader(path, rates, 1000, **options)
    order = collect_ids(loader)
    is_sampled = np.isin(np.arange(row_count), order)
    assert loader.num_rows == len(order) == is_sampled.sum() == (is_sampled & is_selected).sum()
    for label, rate in enumerate([*class_rates, 1]):
        in_class = is_selected & (labels == label)
        assert (is_sampled & in_class).sum() == int(in_class.sum() * rate + 0.5)
        expected_counts = in_class * (is_sampled & in_class).sum() / max(1, in_class.sum())
        errors = is_sampled * in_class - expected_counts
        assert all(abs(np.add.reduceat(errors, range(0, row_count, row_group_rows))) < 1 + 1e-9)
    assert sorted(order) == collect_ids(create_loader(path, rates, filters=options["filters"]))

    delivered, states, all_ids = [], [], []
    for rank in range(world_size):
        loader = create_loader(path, rates, 3, shard=(rank, world_size), **options)
        head = list(islice(loader, min(step_count, len(loader))))
        states.append(json.loads(json.dumps(loader.state_dict())))
        loader.load_state_dict(states[-1])
        batches = head + list(loader)
        assert len(batches) == len(loader)
        delivered += collect_ids(head)
        all_ids += collect_ids(batches)
    assert all_ids == order
    for rank in range(new_world_size):
        loader = create_loader(path, rates, shard=(rank, new_world_size), **options)
        loader.load_sharded_state(states)
        delivered += collect_ids(loader)
    assert sorted(delivered) == sorted(order)


def test_large_row_groups_give_full_batches_and_one_sample_for_any_order(tmp_path):
    ids = np.arange(150_000)
    path = write_columns(tmp_path / "a", {"id": ids, "label": ids % 50 == 0}, 70_000)
    options = {"shuffle": True, "shuffle_bytes": 200_000}
    loaders = [create_loader(path, {0: 0.1}, 100, shard=(n, 3), **options) for n in range(3)]
    batches = [batch for loader in loaders for batch in loader]
    assert [len(batch["id"]) for batch in batches] == [100] * 177
    assert sorted(collect_ids(batches)) == collect_ids(create_loader(path, {False: 0.1}, 5_000))


def test_every_row_has_equal_probability_over_epochs(tmp_path):
    # Each row group expects less than one row.
    path = write_columns(tmp_path / "a", {"id": range(20), "label": [0] * 20}, 2)
    loader = create_loader(path, {0: 0.25}, cache=True)
    counts = np.bincount([row for _ in range(200) for row in collect_ids(loader)], minlength=20)
    assert counts.sum() == 1000
    assert 30 < counts.min() < counts.max() < 70


def test_thousands_of_rates_give_each_value_its_count_and_weight():
    labels = np.random.default_rng(0).permutation(np.arange(2100).repeat(10))
    rates = {label: (1 + label % 10) / 10 for label in range(2000)}
    sampler = Downsampler("label", rates, weight_key="weight")
    (batch,) = ParquetLoader(pa.table({"label": labels}), len(labels), row_sampler=sampler)
    assert batch["label"].bincount().tolist() == [*range(1, 11)] * 200 + [10] * 100
    np.testing.assert_allclose(batch["label"].bincount(batch["weight"]), 10, rtol=1e-6)


def test_sorting_and_partitioning_draw_the_same_sample(monkeypatch):
    table = pa.table({"id": range(500), "label": np.arange(500) % 23})
    rates = {label: label / 20 for label in range(20)}
    expected = collect_ids(create_loader(table, rates))
    monkeypatch.setattr(sampling, "_MAX_PARTITIONED_CLASS_COUNT", 100)
    assert collect_ids(create_loader(table, rates)) == expected


def test_interleaved_order_draws_each_block_once_and_keeps_the_sample(tmp_path, monkeypatch):
    columns = {"id": range(2400), "label": [0] * 2400, "blob": pa.repeat(bytes(40_000), 2400)}
    path = write_columns(tmp_path / "a", columns, 8)
    expected = collect_ids(create_loader(path, {0: 0.5}))
    block_indices, draw_mask = [], sampling.SampleIndex._draw_mask

    def draw_and_record(index, epoch, block_index, counts):
        block_indices.append(block_index)
        return draw_mask(index, epoch, block_index, counts)

    monkeypatch.setattr(sampling.SampleIndex, "_draw_mask", draw_and_record)
    loader = ParquetLoader(path, 64, shuffle=True, row_sampler=Downsampler("label", {0: 0.5}))
    assert json.loads(loader.state_dict()["version"])["interleaved"]
    assert sorted(collect_ids(loader)) == expected
    assert sorted(block_indices) == list(range(300))


def test_disk_cache_serves_no_weights_of_other_rates(tmp_path):
    path = write_columns(tmp_path / "a", {"label": [0] * 8})
    for rate in (0.5, 0.25):
        sampler = Downsampler("label", {0: rate}, weight_key="weight")
        batch = read_single_batch(path, row_sampler=sampler, cache_directory=tmp_path / "cache")
        assert batch["weight"].tolist() == [1 / rate] * int(8 * rate)


def test_weight_key_adds_inverse_rates():
    table = pa.table({"label": ["a", None, "b", "c"] * 40})
    sampler = Downsampler("label", {"a": 0.25, None: 0.5, "absent": 0.1}, weight_key="weight")
    rows = collect_rows(ParquetLoader(table, 7, row_sampler=sampler, shuffle=True))
    assert {(row["label"], row["weight"]) for row in rows} == {
        ("a", 4),
        (None, 2),
        ("b", 1),
        ("c", 1),
    }
    encoder = Encoder({"label": Vocabulary()}).fit(table)
    weights = read_single_batch(table, row_sampler=sampler, encode=encoder)["weight"]
    assert (weights.dtype, weights.sum()) == (torch.float32, len(table))
    batch = read_single_batch(
        table.append_column("id", [range(160)]), row_sampler=sampler, columns=["id"]
    )
    assert (list(batch), batch["weight"].sum()) == (["id", "weight"], len(table))


@pytest.mark.parametrize(
    "options",
    [{"row_sampler": None}, {"row_sampler": Downsampler("label", {1: 0.5})}, {"seed": 1}],
)
def test_state_for_other_sample_raises(options):
    table = pa.table({"label": [0, 1] * 10})
    saved_options = {"row_sampler": Downsampler("label", {0: 0.5})}
    saved, other = (
        ParquetLoader(table, **saved_options),
        ParquetLoader(table, **saved_options | options),
    )
    assert saved.fingerprint() != other.fingerprint()
    with pytest.raises(ValueError, match="the state is for"):
        other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"rates": {0: 1.5}}, {}, r"in \[0, 1\], got 1.5"),
        ({"rates": 0.5}, {}, "must map values to rates"),
        ({"rates": {0: 0}, "weight_key": "weight"}, {}, "above 0"),
        ({"rates": {"no": 0.5}}, {}, r"which is int64, got \['no'\]"),
        ({"column": "lable"}, {}, "did you mean 'label'"),
        ({"rates": {1: 0.5, "1": 0.1}}, {}, "keys 1 and '1' .* same int64 value"),
        ({"weight_key": "label"}, {}, "weight_key='label'"),
        ({}, {"group_by": "label"}, "row_sampler cannot be combined with group_by"),
    ],
)
def test_invalid_sampler_raises(arguments, options, message):
    def construct_loader():
        sampler = Downsampler(**{"column": "label", "rates": {0: 0.5}} | arguments)
        ParquetLoader(pa.table({"label": [0, 1]}), row_sampler=sampler, **options)

    with pytest.raises((ValueError, TypeError), match=message):
        construct_loader()
