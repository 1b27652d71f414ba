import copy
import pickle
from collections import Counter, namedtuple
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_states import save_state
from torch.utils.data import DataLoader

from collation_facade import BucketedLoader, LoaderAndCollation, PackedLoader, TensorLoader

Ragged = namedtuple("Ragged", "values offsets")


def create_documents(lengths):
    """Return documents whose tokens count up from 1, so that each token identifies its position."""
    offsets = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int64)
    return Ragged(torch.arange(1, offsets[-1] + 1, dtype=torch.int32), offsets)


def to_ragged(rows):
    return Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))


def to_lists(pair):
    return [row.tolist() for row in pair.values.split(pair.offsets.diff().tolist())]


def sample_lengths(count, sigma=1.0, mean=500):
    lengths = np.random.default_rng(0).lognormal(np.log(mean) - sigma**2 / 2, sigma, count)
    return lengths.astype(int) + 1


def to_comparable(batches):
    return [
        {name: x.tolist() if torch.is_tensor(x) else x for name, x in batch.items()}
        for batch in batches
    ]


def list_tokens(batches):
    return [token for batch in batches for token in batch["input_ids"].flatten().tolist() if token]


def iterate_chunks(batches):
    """Yield (ids, labels) for each run of positions from 0. Padding is a run of zeros."""
    for batch in batches:
        for ids, labels, positions in zip(*batch.values(), strict=True):
            starts = (positions == 0).nonzero().flatten().tolist()
            for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
                assert positions[start:stop].tolist() == list(range(stop - start))
                yield ids[start:stop].tolist(), labels[start:stop].tolist()


def test_packing_returns_ids_labels_and_positions():
    documents = [{"input_ids": [[5, 6], [], [7, 8, 9]], "labels": [[-100, 6], [], [7, -100, 9]]}]
    assert to_comparable(PackedLoader(documents, 5, 2, eos=1, pad=2)) == [
        {
            "input_ids": [[5, 6, 1, 1, 2], [7, 8, 9, 1, 2]],
            "labels": [[-100, 6, 1, -100, -100], [-100, -100, 9, 1, -100]],
            "position_ids": [[0, 1, 2, 0, 0], [0, 1, 2, 3, 0]],
        }
    ]
    (batch,) = to_comparable(
        PackedLoader([{"text": [[5, 6], [7, 8, 9]]}], 4, 2, key="text", split=True)
    )
    assert batch["input_ids"] == [[5, 6, 7, 8], [9, 0, 0, 0]]
    assert batch["labels"] == [[-100, 6, -100, 8], [-100] * 4]
    assert batch["position_ids"] == [[0, 1, 0, 1], [0, 0, 1, 2]]


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 12), max_size=20),
    st.sampled_from([1, 60]),
    st.integers(1, 7),
    st.integers(1, 5),
    st.booleans(),
)
def test_packing_delivers_each_token_once_in_documented_chunks(
    lengths, repeats, length, batch_size, split
):
    documents = create_documents(lengths * repeats)
    inner = TensorLoader({"input_ids": documents}, 7)
    batches = list(PackedLoader(inner, length, batch_size, split=split))
    assert all(x.shape == (batch_size, length) for batch in batches[:-1] for x in batch.values())
    assert all(x.dtype == torch.int64 for batch in batches for x in batch.values())
    found = []
    for ids, labels in iterate_chunks(batches):
        assert labels == ([-100, *ids[1:]] if ids[0] else [-100] * len(ids))
        found += [ids] if ids[0] else []
    expected = []
    for document in to_lists(documents):
        for number, token in enumerate(document):
            if number == 0 or (token - 1 if split else number) % length == 0:
                expected.append([])
            expected[-1].append(token)
    assert (found if split else sorted(found)) == expected


@pytest.mark.parametrize("sigma", [0.5, 1.0])
def test_packing_fills_rows_and_preserves_approximate_order(sigma):
    lengths = sample_lengths(6000, sigma).clip(max=2048)
    documents = create_documents(lengths)
    batches = list(PackedLoader(TensorLoader({"input_ids": documents}, 256), 2048, 8))
    ids, positions = (
        torch.cat([b[name] for b in batches]) for name in ("input_ids", "position_ids")
    )
    assert lengths.sum() / ids.numel() > 0.995
    order = torch.searchsorted(documents.offsets, ids[(positions == 0) & (ids > 0)] - 1).numpy()
    assert np.median(abs(order - np.arange(6000))) < 300
    means = [part.mean() for part in np.split(lengths[order], 12)]
    assert 0.75 * lengths.mean() < min(means) < max(means) < 1.25 * lengths.mean()


ROWS = [[1, 2, 3], [4], [5, 6]]
RIGHT, LEFT = [[1, 2, 3], [4, 9, 9], [5, 6, 9]], [[1, 2, 3], [9, 9, 4], [9, 5, 6]]


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": create_documents([3, 1, 2])},
        {"input_ids": Ragged(np.arange(8, dtype=np.uint16), np.array([1, 4, 5, 7], np.int32))},
        {"input_ids": [torch.tensor(row) for row in ROWS]},
        {"input_ids": tuple(np.array(row, np.uint32) for row in ROWS)},
        {"input_ids": np.array([np.array(row) for row in ROWS], object)},
        {"input_ids": torch.tensor(RIGHT), "input_ids_lengths": torch.tensor([3, 1, 2])},
        {"input_ids": np.array(LEFT), "attention_mask": np.array(LEFT) != 9},
        {"input_ids": LEFT, "attention_mask": (np.array(LEFT) != 9).astype(int).tolist()},
        {
            "input_ids": [[1, 2, 3], [4, 9], [9, 5, 6]],
            "attention_mask": [[1] * 3, [1, 0], [0, 1, 1]],
        },
        {"input_ids": to_ragged(RIGHT), "attention_mask": to_ragged(np.array(RIGHT) != 9)},
        {"input_ids": [[1, 2, 3, 9], [4], [5, 6, 9]], "input_ids_lengths": [3, 1, 2]},
        namedtuple("Triplet", "batch batch_idx dataloader_idx")({"input_ids": ROWS}, 0, 0),
    ],
)
def test_all_sequence_formats_give_equal_batches(batch):
    assert to_comparable(PackedLoader([batch], 4, 2)) == to_comparable(
        PackedLoader([{"input_ids": ROWS}], 4, 2)
    )
    (bucketed,) = BucketedLoader([batch], 9)
    assert bucketed["input_ids"].tolist() == [[1, 2, 3], [4, 0, 0], [5, 6, 0]]
    assert bucketed["input_ids_lengths"].tolist() == [3, 1, 2]


def test_id_and_label_matrices_may_change_width():
    batches = [
        {"input_ids": ids, "labels": -ids, "vector": torch.ones(len(ids), 2)}
        for ids in (torch.tensor([[1, 2]]), torch.tensor([[3, 4, 5]]))
    ]
    assert to_comparable(PackedLoader(batches, 5, 1))[0]["labels"] == [[-100, -2, -100, -4, -5]]
    (batch,) = to_comparable(BucketedLoader(batches, 6))
    assert (batch["labels"], batch["vector"]) == ([[-1, -2, -100], [-3, -4, -5]], [[1, 1]] * 2)


def test_bucketing_keeps_class_scores_whole():
    ids = {"input_ids": torch.ones(1, 3, dtype=torch.int64), "input_ids_lengths": [1]}
    (batch,) = to_comparable(BucketedLoader([{**ids, "labels": torch.tensor([[1.0, 0, 0]])}], 8))
    assert (batch["input_ids"], batch["labels"]) == ([[1]], [[1, 0, 0]])


def test_bucketing_target_longer_than_source_requires_lengths():
    source = {"input_ids": torch.tensor([[5, 0, 0]]), "attention_mask": torch.tensor([[1, 0, 0]])}
    pair = {**source, "labels": torch.tensor([[7, 8, 0]])}
    with pytest.raises(ValueError, match="add their lengths as 'labels_lengths'"):
        list(BucketedLoader([pair], 8))
    (batch,) = to_comparable(BucketedLoader([{**pair, "labels_lengths": [2]}], 8))
    assert (batch["input_ids"], batch["labels"]) == ([[5]], [[7, 8]])


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("int32", -100), ("uint8", -100), ("uint16", -100), ("float32", 0), ("bool", 0)],
)
def test_bucketing_pads_only_integer_labels_with_ignore_index(dtype, fill):
    rows = [{"input_ids": [[5, 6], [7]], "labels": [np.ones(2, dtype), np.ones(1, dtype)]}]
    assert to_comparable(BucketedLoader(rows, 4))[0]["labels"] == [[1, 1], [1, fill]]
    assert to_comparable(BucketedLoader(rows, 4, pad={"labels": 0}))[0]["labels"] == [
        [1, 1],
        [1, 0],
    ]


def test_bucketing_keeps_all_entry_types_aligned():
    def create_batch(rows):
        return {
            "frames": [torch.full((i % 9, 2), i, dtype=torch.bfloat16) for i in rows],
            "labels": [[i] * (i % 3) for i in rows],
            "id": np.array(rows),
            "about": {"name": [str(i) for i in rows], "tags": [["x"] * (i // 100) for i in rows]},
        }

    source = [create_batch(range(start, start + 10)) for start in range(0, 200, 10)]
    seen = []
    for actual in BucketedLoader(source, 32, key="frames", pad={"frames": -1}):
        rows = actual["id"].tolist()
        seen += rows
        assert actual["frames"].shape[0] * actual["frames"].shape[1] <= 32
        assert actual["about"] == create_batch(rows)["about"]
        for name, fill in ("frames", -1), ("labels", -100):
            expected = create_batch(rows)[name]
            assert actual[f"{name}_lengths"].tolist() == list(map(len, expected))
            for row, values, expected_row in zip(rows, actual[name], expected, strict=True):
                assert (values[: len(expected_row)] == row).all()
                assert (values[len(expected_row) :] == fill).all()
    assert sorted(seen) == list(range(200))


@pytest.mark.parametrize(("rows", "max_tokens"), [(6000, 4096), (6000, 16384), (1500, 16384)])
def test_bucketing_gives_full_shuffled_batches_with_little_padding(rows, max_tokens):
    lengths = sample_lengths(rows).clip(max=2048)
    loader = BucketedLoader(TensorLoader({"input_ids": create_documents(lengths)}, 256), max_tokens)
    first, second = ([tuple(batch["input_ids"].shape) for batch in loader] for _ in range(2))
    sizes = np.prod(first, axis=1)
    assert 1 - lengths.sum() / sizes.sum() < 0.05
    assert 0.8 * max_tokens < sizes.mean() < sizes.max() <= max_tokens
    assert 0.35 < (np.diff([width for _, width in first]) > 0).mean() < 0.65
    assert first != second


LENGTHS = np.random.default_rng(0).integers(0, 12, 900)
LOADER_FACTORIES = {
    "whole": lambda inner, size=12: PackedLoader(inner, 4, size * 4),
    "split": lambda inner, size=12: PackedLoader(inner, 4, size * 4, split=True),
    "bucketed": lambda inner, size=12: BucketedLoader(inner, size),
}
for_each_loader = pytest.mark.parametrize("kind", LOADER_FACTORIES)


def create_loader(kind, shard=None, *size, rows=900):
    data = {"input_ids": create_documents(LENGTHS[:rows])}
    return LOADER_FACTORIES[kind](TensorLoader(data, 16, shuffle=True, shard=shard), *size)


@for_each_loader
def test_resume_from_every_batch_is_exact(kind):
    rows = 330 if kind == "bucketed" else 900
    loader, reference = create_loader(kind, rows=rows), create_loader(kind, rows=rows)
    for one in loader, reference:
        one.set_epoch(3)
    whole, following = to_comparable(reference), to_comparable(reference)
    states = [loader.state_dict()] + [loader.state_dict() for _ in loader]
    for cut, state in enumerate(states):
        resumed = create_loader(kind, rows=rows)
        resumed.load_state_dict(state)
        resumed.load_state_dict(save_state(resumed))
        resumed.set_epoch(3)
        if cut % 20 and cut < len(whole):
            assert to_comparable(islice(resumed, 3)) == whole[cut : cut + 3]
        else:
            assert (to_comparable(resumed), to_comparable(resumed)) == (whole[cut:], following)
    resumed.load_state_dict(save_state(loader))
    assert to_comparable(resumed) == following


@for_each_loader
@pytest.mark.parametrize("world_sizes", [(2, 3, 1), (3, 3, 2), (1, 4, 4)])
@pytest.mark.parametrize("steps", [0, 5, 1000])
def test_resume_with_other_world_size_and_batch_size_gives_remaining_tokens(
    kind, world_sizes, steps
):
    seen, states = [], None
    for stage, world_size in enumerate(world_sizes):
        loaders = [
            create_loader(kind, (rank, world_size), 12 + stage) for rank in range(world_size)
        ]
        for rank, loader in enumerate(loaders):
            if states:
                loader.load_sharded_state(states)
            loader.set_epoch(2)
            # Rank 0 runs ahead, and may end its pass before the others.
            count = steps if rank == 0 and world_size > 1 else 2
            seen += list_tokens(loader if stage == 2 else islice(loader, count))
        states = list(map(save_state, loaders))
    assert sorted(seen) == list(range(1, LENGTHS.sum() + 1))
    loader = create_loader(kind)
    loader.load_sharded_state(states)
    reference = create_loader(kind)
    reference.set_epoch(3)
    assert to_comparable(islice(loader, 2)) == to_comparable(islice(reference, 2))


@for_each_loader
def test_format_1_state_resumes(kind):
    stored = torch.load(Path(__file__).parent / "format-1.pt", weights_only=True)[kind]
    loader = create_loader(kind, rows=450)
    loader.load_state_dict(stored["state"])
    assert list_tokens(loader) == stored["rest"]


@for_each_loader
def test_state_of_other_rank_or_data_raises(kind):
    loader = create_loader(kind, (0, 2))
    next(iter(loader))
    for other, message in [
        (create_loader(kind, (1, 2)), r"rows of \(rank, world_size\) \(0, 2\).*each rank's own"),
        (create_loader(kind, (0, 2), rows=899), "rows was 900"),
        (PackedLoader(loader.loader, 5, 1), "length was 4 and is now 5|PackedLoader.state_dict"),
    ]:
        expected = to_comparable(islice(copy.deepcopy(other), 1))
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(save_state(loader))
        assert to_comparable(islice(other, 1)) == expected
    with pytest.raises(ValueError, match="one from each rank"):
        create_loader(kind).load_sharded_state([save_state(loader)])


@for_each_loader
def test_state_size_is_bounded_for_endless_loader(kind):
    loader = LOADER_FACTORIES[kind]([{"input_ids": [[1, 2, 3], [4] * 11]}] * 10**6)
    sizes = [len(pickle.dumps(loader.state_dict())) for _ in islice(loader, 0, 400, 20)]
    assert max(sizes[10:]) < 1.5 * max(sizes[:10]) < 100_000


def test_wide_rows_shrink_window():
    frames = torch.zeros(8, 1 << 17)  # 4 MB a row, and one row a batch.
    loader = BucketedLoader([{"frames": [frames]}] * 1000, 8, key="frames")
    next(iter(loader))
    assert loader.state_dict()["position"][0]["inner"]["next"] < 40


@for_each_loader
def test_state_methods_require_resumable_inner_loader(kind):
    batches = [
        {"input_ids": to_lists(create_documents(LENGTHS[i : i + 20]))} for i in range(0, 900, 20)
    ]
    loader, whole = (
        LOADER_FACTORIES[kind](DataLoader(batches, None)),
        to_comparable(LOADER_FACTORIES[kind](batches)),
    )
    assert not any(hasattr(loader, name) for name in ("state_dict", "__len__", "load_state_dict"))
    loader.flattened = [batches]
    assert not hasattr(loader, "load_sharded_state")
    head = to_comparable(islice(loader, 7))
    resumed = pickle.loads(pickle.dumps(loader))
    resumed.load_state_dict(save_state(loader))
    assert head + to_comparable(resumed) == whole
    assert len(list_tokens(resumed)) == LENGTHS.sum()


def test_first_item_keeps_position():
    loader = create_loader("whole")
    assert LoaderAndCollation(loader).first_item()["input_ids"].shape == (1, 4)
    assert to_comparable(loader) == to_comparable(create_loader("whole"))


def test_resume_after_error_loses_no_row():
    batches = [{"input_ids": [[number] * 3]} for number in range(1, 400)]
    batches[200], batches[350] = {"input_ids": [[201] * 7]}, {"input_ids": ["text"]}
    loader, seen = BucketedLoader(batches, 3), Counter()

    def consume_loader():
        for batch in loader:
            seen.update(batch["input_ids"][:, 0].tolist())

    with pytest.raises(ValueError, match=r"length 7, but max_tokens is 3; raise max_tokens to 7"):
        consume_loader()
    state, loader = save_state(loader), BucketedLoader(batches, 7)
    loader.load_state_dict(state)
    with pytest.raises(TypeError, match="Tokenise text first"):
        consume_loader()
    batches[350] = {"input_ids": [[351]]}
    loader.load_state_dict(save_state(loader))
    consume_loader()
    assert seen == Counter(range(1, 400))


@pytest.mark.parametrize(
    ("loader", "error", "message"),
    [
        (lambda: PackedLoader([], 0, 1), ValueError, "length is 0"),
        (lambda: PackedLoader([], 4, 1, eos="</s>"), TypeError, "eos is '</s>'"),
        (lambda: PackedLoader([], 4, 1, pad=None), TypeError, "pad is None"),
        (lambda: PackedLoader(None, 4, 1), TypeError, "loader is None"),
        (lambda: PackedLoader([([[1]],)], 4, 1), TypeError, "yielded a tuple"),
        (lambda: PackedLoader([{"ids": [[1]]}], 4, 1), KeyError, r"only \['ids'\]"),
        (lambda: PackedLoader([{"input_ids": [[0.5]]}], 4, 1), TypeError, "integer token ids"),
        (lambda: PackedLoader([{"input_ids": [1, 2]}], 4, 1), TypeError, "one sequence"),
        (
            lambda: PackedLoader([{"input_ids": [[1, 2]], "labels": [[2]]}], 4, 1),
            ValueError,
            "one label per token",
        ),
        (
            lambda: PackedLoader(
                [{"input_ids": [[1]], "labels": [[1]]}, {"input_ids": [[1]]}], 4, 1
            ),
            ValueError,
            "same entries",
        ),
        (
            lambda: PackedLoader([{"input_ids": [[1]], "input_ids_lengths": [2]}], 4, 1),
            ValueError,
            r"'input_ids_lengths' is \[2\]",
        ),
        (lambda: BucketedLoader([], 4, pad=0), TypeError, "pad is 0"),
        (lambda: BucketedLoader([{"input_ids": [[1]]}], 4, pad={"x": 0}), ValueError, "pad names"),
        (lambda: BucketedLoader([{"input_ids": [[1]], "y": [1, 2]}], 4), ValueError, "'y' has 2"),
        (lambda: BucketedLoader([{"input_ids": [[1]], "y": 1}], 4), TypeError, "'y' is 1"),
    ],
)
def test_invalid_input_raises(loader, error, message):
    with pytest.raises(error, match=message):
        list(loader())


def test_check_model_restores_modes_and_generators():
    class Merging(torch.nn.Embedding):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

        def forward(self, input_ids, position_ids):
            torch.rand(1)
            return super().forward(input_ids)

    model = Merging(4, 3)
    model.frozen = torch.nn.Dropout().eval()
    expected_state = torch.get_rng_state()
    PackedLoader([], 4, 1).check_model(model)
    assert (model.training, model.is_merged, model.frozen.training) == (True, False, False)
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_check_model_detects_attention_across_documents():
    embedding, loader = torch.nn.Embedding(4, 3), PackedLoader([], 4, 1)
    loader.check_model(lambda input_ids, position_ids: {"logits": embedding(input_ids)})
    with pytest.raises(ValueError, match="use_cache = False"):
        loader.check_model(lambda input_ids, position_ids: embedding(input_ids).cumsum(1))
