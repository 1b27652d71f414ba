import copy
import json
import pickle
import random
from collections import namedtuple
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from saved_states import save_state
from torch.utils.data import DataLoader, TensorDataset

from collation_facade import TensorLoader

Ragged = namedtuple("Ragged", "values offsets")


def create_loader(rows=23, batch_size=4, **options):
    return TensorLoader(torch.arange(rows), batch_size, **{"shuffle": True, **options})


def to_id_lists(batches):
    return [batch.tolist() for batch in batches]


def flatten_ids(batches):
    return [row for batch in batches for row in batch]


def test_unshuffled_pass_keeps_order_and_short_last_batch():
    assert to_id_lists(create_loader(5, 2, shuffle=False)) == [[0, 1], [2, 3], [4]]
    assert to_id_lists(create_loader(5, 2, shuffle=False, drop_last=True)) == [[0, 1], [2, 3]]
    assert to_id_lists(create_loader(0)) == []


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_shuffle_keeps_all_column_types_aligned(batch_size):
    @dataclass(frozen=True)
    class Extra:
        text: object
        empty: object

    rows = torch.arange(300)
    lengths = rows % 4
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    data = {
        "id": rows,
        "pair": (rows.numpy() * 2, [f"row {i}" for i in range(300)]),
        "tokens": Ragged(rows.repeat_interleave(lengths), offsets),
        "extra": Extra(rows.numpy().astype(str), {}),
    }
    seen = []
    for batch in TensorLoader(data, batch_size, shuffle=True):
        rows = batch["id"].tolist()
        seen += rows
        assert type(batch["pair"]) is tuple
        assert batch["pair"][0].tolist() == [2 * i for i in rows]
        assert batch["pair"][1] == [f"row {i}" for i in rows]
        assert batch["extra"] == Extra([str(i) for i in rows], {})
        assert batch["tokens"].values.tolist() == [i for i in rows for _ in range(i % 4)]
        assert batch["tokens"].offsets.tolist() == np.cumsum([0] + [i % 4 for i in rows]).tolist()
    assert sorted(seen) == list(range(300)) != seen


def test_accepts_tensor_dataset_and_tensor_list():
    x, y = torch.arange(4), -torch.arange(4)
    assert to_id_lists(next(iter(TensorLoader(TensorDataset(x, y), 2)))) == [[0, 1], [0, -1]]
    assert to_id_lists(next(iter(TensorLoader([x, y], 2)))) == [[0, 1], [0, -1]]


def test_accepts_numpy_array_variants(tmp_path):
    plain = np.arange(24, dtype=np.float32).reshape(8, 3)
    np.save(tmp_path / "a.npy", plain)
    forms = [
        np.load(tmp_path / "a.npy", mmap_mode="r"),
        np.asfortranarray(plain),
        plain[::-1].copy()[::-1],
        plain.astype(">f4"),
        torch.from_numpy(plain.T.copy()).T,
    ]
    for want, *others in TensorLoader((plain, *forms), 3, shuffle=True):
        for got in others:
            torch.testing.assert_close(got, want, rtol=0, atol=0)
            assert got.is_contiguous()


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.uint64, torch.bfloat16, torch.complex64]
)
def test_batch_keeps_dtype(dtype):
    data = torch.arange(5).to(dtype)
    batches = list(TensorLoader(data, 2))
    assert {batch.dtype for batch in batches} == {dtype}
    assert flatten_ids(to_id_lists(batches)) == data.tolist()


def test_batch_keeps_device():
    x, y = next(iter(TensorLoader((torch.ones(9, 2, device="meta"), torch.ones(9)), 4)))
    assert (x.device.type, x.shape, y.device.type) == ("meta", (4, 2), "cpu")


def test_writing_to_batch_leaves_data_and_other_batches_unchanged():
    data, weight = torch.ones(6), torch.ones(2, requires_grad=True)
    first, second, third = TensorLoader(data, 2)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert data.sum() == 6
    assert first.tolist() == third.tolist() == weight.grad.tolist() == [1, 1]


def test_gradients_reach_data_from_every_batch():
    data = torch.ones(6, requires_grad=True)
    for batch in TensorLoader(data, 2):
        batch.sum().backward()
    assert data.grad.tolist() == [1] * 6


def test_order_depends_only_on_seed_and_epoch():
    loader = create_loader()
    first, second = to_id_lists(loader), to_id_lists(loader)
    assert first != second
    assert first == to_id_lists(create_loader()) != to_id_lists(create_loader(seed=1))
    assert flatten_ids(first) == flatten_ids(to_id_lists(create_loader(batch_size=5)))
    for _ in range(2):
        loader.set_epoch(1)
        assert to_id_lists(loader) == second
    loader.set_epoch(2**63 - 1)
    assert sorted(flatten_ids(to_id_lists(loader))) == list(range(23))


def test_iteration_leaves_global_rngs_unchanged():
    def get_rng_states():
        legacy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), legacy[1].tolist(), legacy[2], torch.get_rng_state().tolist()

    before = get_rng_states()
    list(create_loader())
    assert get_rng_states() == before


def test_state_follows_newest_iterator():
    reference = create_loader()
    passes = to_id_lists(reference), to_id_lists(reference)
    loader = create_loader()
    older, newer = iter(loader), iter(loader)
    next(newer)
    assert to_id_lists(older) == passes[0]
    resumed = create_loader()
    resumed.load_state_dict(save_state(loader))
    assert to_id_lists(resumed) == to_id_lists(newer) == passes[1][1:]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shard", [None, (0, 3), (2, 3)])
def test_resume_from_every_batch_is_exact(shard, drop_last):
    options = {"rows": 25, "shard": shard, "drop_last": drop_last}
    reference = create_loader(**options)
    reference.set_epoch(3)
    whole, following = to_id_lists(reference), to_id_lists(reference)
    for cut in range(len(whole) + 1):
        loader = create_loader(**options)
        loader.set_epoch(3)
        head = to_id_lists(islice(loader, cut))
        resumed = create_loader(**options)
        resumed.load_state_dict(save_state(loader))
        assert resumed.state_dict() == loader.state_dict()
        resumed.set_epoch(3)
        assert len(resumed) == len(whole)
        assert head + to_id_lists(resumed) == whole
        assert to_id_lists(resumed) == following


def test_finished_state_resumes_next_epoch_on_any_rank():
    loader, resumed, reference = create_loader(shard=(0, 2)), create_loader(), create_loader()
    first, second = to_id_lists(reference), to_id_lists(reference)
    list(loader)
    resumed.load_state_dict(save_state(loader))
    assert to_id_lists(resumed) == second
    resumed.load_state_dict(save_state(loader))
    resumed.set_epoch(0)
    assert to_id_lists(resumed) == first


def test_set_epoch_to_other_epoch_discards_loaded_position():
    loader = create_loader()
    next(iter(loader))
    loader.load_state_dict(save_state(loader))
    loader.set_epoch(1)
    assert len(flatten_ids(to_id_lists(loader))) == 23


def test_pickle_in_mid_pass_keeps_position():
    loader = create_loader()
    next(iter(loader))
    assert pickle.loads(pickle.dumps(loader)).state_dict() == loader.state_dict()


@pytest.mark.parametrize(
    ("name", "shard"), [("format-1", None), ("format-1-rank-1", (1, 2)), ("format-2", (1, 2))]
)
def test_stored_states_resume(name, shard):
    stored = json.loads((Path(__file__).parent / f"state-{name}.json").read_text())
    loader = create_loader(seed=7, shard=shard)
    loader.load_state_dict(stored["state"])
    loader.load_state_dict(save_state(loader))
    assert to_id_lists(loader) == stored["rest"]


def test_format_1_state_on_other_rank_raises():
    stored = json.loads((Path(__file__).parent / "state-format-1-rank-1.json").read_text())
    with pytest.raises(ValueError, match="load_sharded_state"):
        create_loader(seed=7, shard=(0, 2)).load_state_dict(stored["state"])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (create_loader(rows=24), "rows was 23 and is now 24"),
        (create_loader(seed=1), "seed was 0 and is now 1"),
        (create_loader(shuffle=False), "shuffle was True and is now False"),
        (create_loader(shard=(1, 2)), "load_sharded_state"),
        (TensorLoader(torch.arange(23).flip(0), 4, shuffle=True), "other values or another order"),
        (TensorLoader(torch.arange(23) + 1, 4, shuffle=True), "other values or another order"),
        (TensorLoader({"id": torch.arange(23)}, 4, shuffle=True), "its fields are"),
    ],
)
def test_state_for_other_rows_raises_without_side_effects(other, message):
    loader = create_loader()
    next(iter(loader))
    before = other.state_dict()
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(save_state(loader))
    assert other.state_dict() == before


def test_state_accepts_rounding_and_new_fields_but_not_changed_text():
    x = torch.linspace(-1, 1, 40).reshape(10, 4)
    x[0, 0] = torch.nan
    names = list("abcdefghij")
    loader = TensorLoader({"x": x, "name": names}, 4)
    next(iter(loader))
    resumed = TensorLoader({"x": x.numpy() * (1 + 2e-7), "name": names, "new": x}, 4)
    resumed.load_state_dict(save_state(loader))
    assert next(iter(resumed))["name"] == list("efgh")
    with pytest.raises(ValueError, match="field 'name' held other values"):
        TensorLoader({"x": x, "name": names[::-1]}, 4).load_state_dict(save_state(loader))


@pytest.mark.parametrize(
    "column",
    [
        np.arange(99) + 1_700_000_000_000,
        np.arange(99, dtype=np.uint8).repeat(9000).reshape(99, -1),
        [i / 4 for i in range(99)],
        [[str(i)] for i in range(99)],
        [Path(f"{i}.jpg") for i in range(99)],
        [torch.ones(i) for i in range(99)],
        list(np.arange(99)),
    ],
)
def test_state_for_reordered_column_raises(column):
    state = save_state(TensorLoader({"x": column}, 4))
    TensorLoader({"x": copy.deepcopy(column)}, 4).load_state_dict(state)
    with pytest.raises(ValueError, match="field 'x' held other values or another order"):
        TensorLoader({"x": column[::-1]}, 4).load_state_dict(state)


def test_state_accepts_paths_in_other_directory():
    old, new = ({"file": [Path(folder, name) for name in "abc"]} for folder in ("old", "new"))
    loader, resumed = TensorLoader(old, 2), TensorLoader(new, 2)
    next(iter(loader))
    resumed.load_state_dict(save_state(loader))
    assert list(resumed) == [{"file": [Path("new", "c")]}]


def test_foreign_or_newer_state_raises():
    with pytest.raises(ValueError, match=r"TensorLoader\.state_dict"):
        create_loader().load_state_dict({"version": 1})
    with pytest.raises(ValueError, match="format 3"):
        create_loader().load_state_dict({**create_loader().state_dict(), "version": 3})


def create_rank_loaders(world_size, rows, batch_size, **options):
    return [
        create_loader(rows, batch_size, shard=(r, world_size), **options) for r in range(world_size)
    ]


def assert_even(passes, batch_size):
    """Assert that all ranks have equal batch counts, if any split of their rows allows it."""
    rows, world_size = sum(len(flatten_ids(batches)) for batches in passes), len(passes)
    if any(k * world_size <= rows <= k * world_size * batch_size for k in range(rows + 1)):
        assert len({len(batches) for batches in passes}) == 1
    for batches in passes:
        assert all(len(batch) == batch_size for batch in batches[:-2])
        assert all(1 <= len(batch) <= batch_size for batch in batches)


@pytest.mark.parametrize("world_size", [2, 3, 4])
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_sharding_gives_each_row_once_in_equal_batch_counts(world_size, batch_size):
    for rows in range(24):
        loaders = create_rank_loaders(world_size, rows, batch_size)
        passes = [to_id_lists(loader) for loader in loaders]
        assert flatten_ids(flatten_ids(passes)) == flatten_ids(to_id_lists(create_loader(rows)))
        assert [len(loader) for loader in loaders] == [len(batches) for batches in passes]
        assert_even(passes, batch_size)


def test_drop_last_gives_ranks_equal_full_batches():
    passes = [to_id_lists(loader) for loader in create_rank_loaders(3, 23, 4, drop_last=True)]
    assert [[len(batch) for batch in batches] for batches in passes] == [[4]] * 3


def run_stages(rows, stages):
    """Take `steps` batches in each (world_size, batch_size, steps), then all of the last."""
    seen, states = [], None
    for number, (world_size, batch_size, steps) in enumerate(stages, 1):
        loaders = create_rank_loaders(world_size, rows, batch_size)
        for loader in loaders:
            if states:
                loader.load_sharded_state(states)
            loader.set_epoch(2)
        passes = [
            to_id_lists(islice(one, steps if number < len(stages) else None)) for one in loaders
        ]
        seen += flatten_ids(flatten_ids(passes))
        states = [loader.state_dict() for loader in loaders]
        if all(state["finished"] for state in states):
            break
    assert sorted(seen) == list(range(rows))
    if number == len(stages):
        assert_even(passes, batch_size)


@pytest.mark.parametrize("world_sizes", [(2, 3), (3, 1), (1, 4), (2, 3, 2), (4, 1, 3)])
def test_resume_with_other_world_size_gives_remaining_rows(world_sizes):
    for steps in range(4):
        run_stages(61, [(size, 3 + i, steps) for i, size in enumerate(world_sizes)])


@given(
    st.integers(0, 80),
    st.lists(
        st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(0, 6)), min_size=2, max_size=4
    ),
)
def test_repeated_resharding_gives_each_row_once(rows, stages):
    run_stages(rows, stages)


def test_resume_on_two_ranks_with_half_batch_size():
    loader = create_loader(24, 6, shuffle=False)
    next(iter(loader))
    resumed = create_rank_loaders(2, 24, 3, shuffle=False)
    for one in resumed:
        one.load_sharded_state([save_state(loader)])
    passes = [to_id_lists(one) for one in resumed]
    assert [len(batches) for batches in passes] == [3, 3]
    assert flatten_ids(flatten_ids(passes)) == list(range(6, 24))


@pytest.mark.parametrize("batch_size", [2, 4, 7])
def test_resume_with_other_batch_size_keeps_ranks_even(batch_size):
    for steps in range(4):
        before = create_rank_loaders(3, 25, 4)
        head = [to_id_lists(islice(loader, steps)) for loader in before]
        own, pooled = create_rank_loaders(3, 25, batch_size), create_rank_loaders(3, 25, batch_size)
        for rank in range(3):
            own[rank].load_state_dict(save_state(before[rank]))
            pooled[rank].load_sharded_state([save_state(loader) for loader in before])
        passes = [to_id_lists(loader) for loader in own]
        assert passes == [to_id_lists(loader) for loader in pooled]
        assert sorted(flatten_ids(flatten_ids(head + passes))) == list(range(25))
        assert_even(passes, batch_size)


@given(
    st.integers(0, 60),
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 5), st.booleans(), st.integers(0, 4)),
        min_size=2,
        max_size=4,
    ),
)
def test_state_of_any_rank_resumes_every_rank(rows, stages):
    states = None
    for world_size, batch_size, drop_last, steps in stages:
        loaders = create_rank_loaders(world_size, rows, batch_size, drop_last=drop_last)
        for loader in loaders if states else ():
            if len(states) != world_size:
                loader.load_sharded_state(states)
                continue
            loader.load_state_dict(states[loader.shard[0]])
            own = loader.state_dict()
            for state in states:
                loader.load_state_dict(state)
                assert loader.state_dict() == own
        steps = min(steps, *(len(to_id_lists(copy.deepcopy(loader))) for loader in loaders))
        for loader in loaders:
            list(islice(loader, steps))
        states = [json.loads(json.dumps(loader.state_dict())) for loader in loaders]


def test_sampler_sets_epoch_of_unstarted_iterator():
    reference = create_loader()
    passes = [to_id_lists(reference) for _ in range(3)]
    loader = create_loader()
    iter(loader)
    batches = iter(loader)
    loader.sampler.set_epoch(0)
    assert to_id_lists(islice(batches, 2)) == passes[0][:2]
    state = save_state(loader)
    for epoch, rest in (0, passes[0][2:]), (1, passes[1]):
        loader.load_state_dict(state)
        batches = iter(loader)
        loader.sampler.set_epoch(epoch)
        assert to_id_lists(batches) == rest
    iter(loader)
    loader.sampler.set_epoch(2)
    assert to_id_lists(loader) == passes[2]


def test_iteration_in_dataloader_worker_raises():
    assert to_id_lists(DataLoader(create_loader(), batch_size=None)) == to_id_lists(create_loader())
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(DataLoader(create_loader(), batch_size=None, num_workers=1))


def test_fingerprint_differs_with_order():
    first, second = (loader.fingerprint() for loader in create_rank_loaders(2, 23, 4))
    assert first == second
    assert create_loader(seed=1).fingerprint() == {**first, "order": {"shuffle": True, "seed": 1}}
    for data in torch.arange(23), torch.linspace(-1, 1, 23):
        rows = [
            list(TensorLoader(x, 4).fingerprint()["rows"].values()) for x in (data, data.roll(1))
        ]
        assert rows[0] != pytest.approx(rows[1], rel=1e-4)


def test_incomplete_or_mixed_sharded_states_raise():
    first, second = create_rank_loaders(2, 23, 4)
    for states in (
        [],
        [save_state(first)],
        [save_state(second), save_state(first)],
        [save_state(create_loader())] * 2,
    ):
        with pytest.raises(ValueError, match="one from each rank"):
            create_loader().load_sharded_state(states)
    second.set_epoch(1)
    with pytest.raises(ValueError, match=r"epochs \[0, 1\]"):
        create_loader().load_sharded_state([save_state(first), save_state(second)])


def test_auto_shard_prefers_process_group_to_environment(monkeypatch):
    loader = create_loader(8, 2, shuffle=False)
    assert loader.shard is None
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (loader.shard, to_id_lists(loader)) == ((1, 2), [[4, 5], [6, 7]])
    assert create_loader(shard=None).shard is None
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert loader.shard == (0, 1)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ({"x": torch.ones(3), "y": {"z": np.ones(4)}}, {}, ValueError, "'y.z' has 4 rows.*has 3"),
        ({"x": torch.tensor(1)}, {}, ValueError, "'x' has no dimensions"),
        ({"x": "text"}, {}, TypeError, "'x' is of type str"),
        ({"x": torch.eye(2).to_sparse()}, {}, TypeError, "'x' is a sparse"),
        ([{"x": torch.ones(3)}] * 4, {}, TypeError, r"list of 4 entries.*collate\(samples\)"),
        ({}, {}, ValueError, "at least one"),
        (torch.ones(3), {"batch_size": 0}, ValueError, "batch_size is 0"),
        (torch.ones(3), {"batch_size": 2.0}, TypeError, "batch_size is 2.0"),
        (torch.ones(3), {"seed": -1}, ValueError, "seed is -1"),
        (torch.ones(3), {"shard": (2, 2)}, ValueError, r"shard is \(2, 2\)"),
        (torch.ones(3), {"shard": "no"}, ValueError, "shard is 'no'"),
    ],
)
def test_invalid_arguments_raise(tensors, options, error, message):
    with pytest.raises(error, match=message):
        TensorLoader(tensors, **{"batch_size": 2, **options})
