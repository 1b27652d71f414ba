"""The order of rows, their assignment to ranks, and resuming."""

import copy
import io
import pickle
import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import collect_id_batches, collect_ids, write_columns, write_ids

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._order.permutation import create_permutation, create_seed_sequence

ROW_BYTES = 8
FILES = st.lists(st.lists(st.integers(1, 14), max_size=6), min_size=1, max_size=4)
OPTIONS = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "seed": st.integers(0, 3),
        "shuffle_bytes": st.sampled_from([1, 5, 20, 40, 1000]).map(lambda rows: rows * ROW_BYTES),
        "cache": st.booleans(),
    }
)
property_settings = settings(derandomize=True, deadline=None, max_examples=50, database=None)


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.fixture
def sixty_rows(tmp_path):
    return write_ids(tmp_path / "sixty", [[7, 13], [], [10, 1, 9], [20]])


def create_shuffled_loader(source, batch_size=4, **options):
    return ParquetLoader(source, batch_size, **{"shuffle": True, "shuffle_bytes": 140} | options)


def test_batches_are_full_across_files_and_row_groups(sixty_rows):
    loader = ParquetLoader(sixty_rows, 25)
    assert collect_id_batches(loader) == [list(range(25)), list(range(25, 50)), list(range(50, 60))]
    assert (len(loader), loader.num_rows, loader.shard) == (3, 60, None)
    dropping = ParquetLoader(sixty_rows, 25, drop_last=True)
    assert (len(dropping), collect_ids(dropping)) == (2, list(range(50)))


def test_order_depends_on_seed_and_epoch_but_not_threads_or_batch_size(tmp_path):
    directory = write_ids(tmp_path, [[10] * 8])
    loader = create_shuffled_loader(directory, num_threads=1)
    first, second = collect_ids(loader), collect_ids(loader)
    assert sorted(first) == sorted(second) == list(range(80))
    assert first != second
    assert collect_ids(create_shuffled_loader(directory, 7, num_threads=3)) == first
    assert collect_ids(create_shuffled_loader(directory, seed=1)) not in (first, second)
    loader.set_epoch(1)
    assert collect_ids(loader) == second
    loader.set_epoch(2**63 - 1)
    assert sorted(collect_ids(loader)) == sorted(collect_ids(loader)) == list(range(80))


@pytest.mark.parametrize("size", [0, 1, 7, 300_000])
def test_permutation_equals_numpy_random_state(size):
    bits = np.random.PCG64(create_seed_sequence("window", 3, size))
    expected = np.random.RandomState(bits).permutation(size)
    assert np.array_equal(create_permutation(size, "window", 3, size), expected)


def test_shuffled_pass_leaves_global_rng_unchanged(sixty_rows):
    def get_rng_states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return pickle.dumps((random.getstate(), numpy_state, torch.get_rng_state().tolist()))

    before = get_rng_states()
    list(create_shuffled_loader(sixty_rows))
    assert get_rng_states() == before


@pytest.mark.parametrize(
    ("row_group_count", "min_class_count"), [(100, 9), (10, 7), (3, 9), (1, 9)]
)
def test_sorted_data_is_mixed(tmp_path, row_group_count, min_class_count):
    labels = np.repeat(np.arange(10), 4_000)
    path = write_columns(tmp_path / "a.parquet", {"label": labels}, len(labels) // row_group_count)
    loader = ParquetLoader(path, 256, shuffle=True, shuffle_bytes=labels.nbytes // 4)
    assert np.mean([len(batch["label"].unique()) for batch in loader]) >= min_class_count


def test_huge_row_group_among_tiny_ones_yields_each_row_once(tmp_path):
    directory = write_ids(tmp_path, [[2] * 150, [5_000], [3] * 150])
    assert sorted(
        collect_ids(create_shuffled_loader(directory, 64, shuffle_bytes=200 * ROW_BYTES))
    ) == list(range(5_750))


def test_concurrent_iterators_are_independent_and_state_follows_newer(sixty_rows):
    reference = create_shuffled_loader(sixty_rows)
    first, second = collect_id_batches(reference), collect_id_batches(reference)
    loader = create_shuffled_loader(sixty_rows)
    older, newer = iter(loader), iter(loader)
    assert collect_id_batches([next(older), next(newer), next(older)]) == [
        first[0],
        second[0],
        first[1],
    ]
    assert collect_id_batches(older) == first[2:]
    reference.load_state_dict(loader.state_dict())
    assert collect_id_batches(reference) == collect_id_batches(newer) == second[1:]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True, "shard": (1, 2)}])
def test_resume_at_every_batch_yields_remaining_batches(sixty_rows, options):
    loader = create_shuffled_loader(sixty_rows, **options)
    all_batches, following = collect_id_batches(loader), collect_id_batches(loader)
    loader.set_epoch(0)
    batches = iter(loader)
    for cut in range(len(all_batches) + 1):
        resumed = create_shuffled_loader(sixty_rows, **options)
        resumed.load_state_dict(save_and_load(loader.state_dict()))
        resumed.set_epoch(0)
        assert collect_id_batches(resumed) == all_batches[cut:]
        next(batches, None)
    assert collect_id_batches(resumed) == following
    resumed.load_state_dict(loader.state_dict())  # Saved after StopIteration.
    assert collect_id_batches(resumed) == following


def test_resume_after_move_with_other_batch_size_keeps_order(sixty_rows):
    all_ids = collect_ids(create_shuffled_loader(sixty_rows))
    loader, delivered = create_shuffled_loader(sixty_rows), []
    for batch_size, name in [(4, "moved"), (7, "again")]:
        delivered += collect_ids(islice(loader, 5))
        state = loader.state_dict()
        loader.close()
        sixty_rows = sixty_rows.rename(sixty_rows.with_name(name))
        loader = create_shuffled_loader(sixty_rows, batch_size)
        loader.load_state_dict(state)
        assert loader.state_dict() == state
    assert delivered + collect_ids(loader) == all_ids


def test_set_epoch_with_other_epoch_discards_loaded_position(sixty_rows):
    loader = create_shuffled_loader(sixty_rows)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    assert len(collect_ids(loader)) == 60


def test_failed_transform_does_not_advance_state(sixty_rows):
    loader = ParquetLoader(sixty_rows, 4, transform=lambda batch: 1 / (int(batch["id"][0]) - 4))
    batches = iter(loader)
    assert next(batches) == -0.25
    with pytest.raises(ZeroDivisionError):
        next(batches)
    resumed = ParquetLoader(sixty_rows, 4)
    resumed.load_state_dict(loader.state_dict())
    assert collect_ids(resumed) == list(range(4, 60))


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"seed": 1}, "seed: 0 in the state, 1 here"),
        ({"shuffle": False}, "shuffle: True in the state, False here"),
        ({"shuffle_bytes": 800}, "shuffle_bytes: 140 in the state, 800 here"),
        ({"filters": [("id", ">", 3)]}, r"filters: none in the state, \(id > 3\) here"),
        ({"columns": {"id": ["id", "id"]}}, r"'id' held \['id'\], but now holds \['id', 'id'\]"),
        ({"shard": (0, 2)}, "load_sharded_state"),
    ],
)
def test_state_for_other_order_raises_and_leaves_loader_unchanged(sixty_rows, options, difference):
    saved = create_shuffled_loader(sixty_rows)
    next(iter(saved))
    loader = create_shuffled_loader(sixty_rows, **options)
    with pytest.raises(ValueError, match=difference):
        loader.load_state_dict(saved.state_dict())
    assert collect_ids(loader) == collect_ids(create_shuffled_loader(sixty_rows, **options))


def test_state_for_other_rows_raises(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"id": range(6)})
    state = ParquetLoader(tmp_path, filters=[("id", "in", [1, 2])]).state_dict()

    def load(**options):
        ParquetLoader(tmp_path, **{"filters": [("id", "in", [1, 2])]} | options).load_state_dict(
            state
        )

    load(filters=[("id", ">", 0), ("id", "<", 3)])
    with pytest.raises(ValueError, match="filters keep other rows"):
        load(filters=[("id", "in", [1, 3])])
    path = path.rename(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="other names"):
        load()
    write_columns(path.rename(tmp_path / "a.parquet"), {"id": range(7)})
    with pytest.raises(ValueError, match=r"other sizes.*other row counts"):
        load()


def test_foreign_or_future_state_raises(sixty_rows):
    loader = ParquetLoader(sixty_rows)
    with pytest.raises(ValueError, match=r"invalid state_dict.*missing keys"):
        loader.load_state_dict({"step": 3})
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        loader.load_state_dict(loader.state_dict() | {"format": 99})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_during_pass_has_same_state_and_next_epoch(sixty_rows, clone):
    loader = create_shuffled_loader(sixty_rows, cache=True, filters=[("id", "!=", 3)])
    batches = iter(loader)
    next(batches)
    cloned = clone(loader)
    assert cloned.state_dict() == loader.state_dict()
    assert len(list(batches)) == 14
    assert collect_ids(cloned) == collect_ids(loader)


def test_cache_yields_same_order_without_decoding(sixty_rows, decoded_cell_counts):
    uncached, cached = (
        create_shuffled_loader(sixty_rows),
        create_shuffled_loader(sixty_rows, cache=True),
    )
    assert collect_ids(uncached) == collect_ids(cached)
    second = collect_ids(uncached)
    decoded_cell_counts.clear()
    assert collect_ids(cached) == second
    assert not decoded_cell_counts


def test_two_ranks_split_three_row_groups_evenly(tmp_path):
    directory = write_ids(tmp_path, [[10, 10, 10]])
    ranks = [collect_id_batches(ParquetLoader(directory, 5, shard=(rank, 2))) for rank in range(2)]
    assert np.array(ranks).tolist() == np.arange(30).reshape(2, 3, 5).tolist()


def test_shard_follows_the_environment(sixty_rows, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    loader = ParquetLoader(sixty_rows, 8)
    assert (loader.shard, collect_ids(loader)) == ((1, 3), list(range(20, 40)))
    assert len(collect_ids(ParquetLoader(sixty_rows, 8, shard=None))) == 60


def test_state_of_one_rank_reshards_to_two(tmp_path):
    directory = write_ids(tmp_path, [[24]])
    before = ParquetLoader(directory, 6)
    next(iter(before))
    batches = []
    for rank in range(2):
        loader = ParquetLoader(directory, 3, shard=(rank, 2))
        loader.load_sharded_state([before.state_dict()])
        batches.append(collect_id_batches(loader))
    assert np.array(batches).tolist() == np.arange(6, 24).reshape(2, 3, 3).tolist()


@pytest.mark.slow
@property_settings
@given(FILES, OPTIONS, st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_ranks_partition_one_order(
    tmp_path_factory, files, options, batch_size, world_size, drop_last
):
    directory, total = write_ids(tmp_path_factory.mktemp("ids"), files), sum(map(sum, files))
    all_ids = collect_ids(ParquetLoader(directory, 100, **options))
    assert (sorted(all_ids) if options["shuffle"] else all_ids) == list(range(total))
    loaders = [
        ParquetLoader(
            directory, batch_size, shard=(rank, world_size), drop_last=drop_last, **options
        )
        for rank in range(world_size)
    ]
    ranks = [collect_id_batches(loader) for loader in loaders]
    counts = [len(batches) for batches in ranks]
    sizes = {len(batch) for batches in ranks for batch in batches}
    assert counts == [len(loader) for loader in loaders]
    if drop_last:
        assert (set(counts), sizes - {batch_size}) == ({total // world_size // batch_size}, set())
        return
    assert [row for batches in ranks for batch in batches for row in batch] == all_ids
    assert sizes <= set(range(1, batch_size + 1))
    assert len(set(counts)) == 1 or total < world_size * max(counts)


@pytest.mark.slow
@property_settings
@given(
    FILES,
    OPTIONS,
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 4)), min_size=2, max_size=4
    ),
)
def test_any_sequence_of_world_sizes_yields_each_row_once(tmp_path_factory, files, options, stages):
    directory = write_ids(tmp_path_factory.mktemp("ids"), files)
    delivered, states = [], None
    for stage_number, (world_size, batch_size, steps) in enumerate(stages, 1):
        loaders = [
            ParquetLoader(directory, batch_size, shard=(r, world_size), **options)
            for r in range(world_size)
        ]
        ranks = []
        for loader in loaders:
            if states:
                loader.load_sharded_state(states)
            loader.set_epoch(3)
            ranks.append(
                collect_id_batches(islice(loader, None if stage_number == len(stages) else steps))
            )
        rows = [row for batches in ranks for batch in batches for row in batch]
        delivered += rows
        states = [loader.state_dict() for loader in loaders]
        if all(state["epoch"] == 4 for state in states):
            break
        if any(state["epoch"] == 4 for state in states):  # Some ranks are exhausted, but not all.
            assert len(rows) < world_size * steps * batch_size
    assert sorted(delivered) == list(range(sum(map(sum, files))))


def test_short_last_batches_resume_exactly(tmp_path):
    directory = write_ids(tmp_path, [[21]])
    loader = ParquetLoader(directory, 5, shard=(1, 2))
    all_batches = collect_id_batches(loader)
    assert [len(batch) for batch in all_batches] == [5, 4, 1]
    for cut in range(4):
        loader.set_epoch(0)
        head = collect_id_batches(islice(loader, cut))
        loader.load_state_dict(loader.state_dict())
        assert head + collect_id_batches(loader) == all_batches


def test_sharded_states_from_different_runs_raise(sixty_rows):
    loaders = [ParquetLoader(sixty_rows, shard=(rank, 2)) for rank in range(2)]
    first = loaders[0].state_dict()
    loaders[1].set_epoch(5)
    for states, message in [
        ([], "each former rank"),
        ([first], "each former rank"),
        ([first, first], "each former rank"),
        ([first, loaders[1].state_dict()], r"epochs \[0, 5\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ParquetLoader(sixty_rows).load_sharded_state(states)


@pytest.mark.parametrize("shuffle", [False, True])
def test_rank_and_late_resume_decode_few_extra_rows(tmp_path, decoded_cell_counts, shuffle):
    directory = write_ids(tmp_path, [[50] * 100] * 4)
    options = {"shuffle": shuffle, "shuffle_bytes": 400 * ROW_BYTES}
    loader = ParquetLoader(directory, 100, shard=(1, 3), **options)
    row_count = len(collect_ids(loader))
    assert row_count <= sum(decoded_cell_counts) <= row_count + 2 * 400
    list(islice(loader, len(loader) - 1))
    loader.close()
    loader.load_state_dict(loader.state_dict())
    decoded_cell_counts.clear()
    assert len(list(loader)) == 1
    assert sum(decoded_cell_counts) <= 2 * 400


@pytest.mark.parametrize("shuffle", [False, True])
def test_memory_does_not_grow_with_the_dataset(tmp_path, shuffle):
    def measure_peak_bytes(row_group_count, group_rows):
        column = pa.FixedSizeListArray.from_arrays(np.zeros(row_group_count * group_rows * 32), 32)
        path = write_columns(tmp_path / "a.parquet", {"x": column}, group_rows)
        del column
        before = pa.total_allocated_bytes()
        loader = ParquetLoader(path, 64, shuffle=shuffle, shuffle_bytes=1 << 19, num_threads=2)
        return max(pa.total_allocated_bytes() for _ in loader) - before

    # The files hold 13 MB each. Prefetching makes the exact peak a matter of timing.
    assert measure_peak_bytes(100, 500) < 4 << 20
    assert measure_peak_bytes(1, 50_000) < 6 << 20


@pytest.mark.parametrize("rank", ["2", "-1", ""])
def test_invalid_rank_in_environment_raises(tmp_path, monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=f"RANK='{rank}'.*shard=None"):
        list(ParquetLoader(write_ids(tmp_path, [[4]])))


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("keys", [["a"], ["a", "b"]])
@pytest.mark.parametrize("ragged", [[], ["x"]])
def test_overwriting_wide_rows_changes_no_other_entry_or_pass(
    tmp_path, ragged, keys, shuffle, cache
):
    pq.write_table(pa.table({"x": [[1.0] * 32] * 40}), tmp_path / "0.parquet")
    columns = dict.fromkeys(keys, "x")
    loader = ParquetLoader(
        tmp_path, 8, columns=columns, ragged=ragged, shuffle=shuffle, cache=cache
    )
    total = 0
    for batch in [*loader, *loader]:
        for entry in batch.values():
            values = entry.values if ragged else entry
            total += values.sum().item()
            values.zero_()
    assert total == 2 * len(keys) * 40 * 32
