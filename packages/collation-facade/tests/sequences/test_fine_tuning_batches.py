"""Labels, masks and overflow in `PackedLoader`, and several keys in `BucketedLoader`."""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from saved_states import save_state

from collation_facade import BucketedLoader, PackedLoader, TensorLoader

LONG_CHAT = {"input_ids": [[5, 6, 7, 8], [9, 10]], "labels": [[-100, -100, 7, 8], [-100, 10]]}
LENGTHS = np.random.default_rng(0).integers(1, 7, 1500).tolist()


def to_lists(batches):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]


def create_packed_loader(overflow, shard=None):
    """Document `i` repeats the token `i + 2`. Every third one has no label."""
    ids = [[index + 2] * length for index, length in enumerate(LENGTHS)]
    labels = [row if index % 3 else [-100] * len(row) for index, row in enumerate(ids)]
    inner = TensorLoader({"input_ids": ids, "labels": labels}, 16, shuffle=True, shard=shard)
    return PackedLoader(inner, 5, 32, eos=1, overflow=overflow)


def get_overflow_counts(loader):
    return loader.state_dict()["position"][0]["overflow_counts"]


@pytest.mark.parametrize(
    ("overflow", "input_ids", "labels", "counts"),
    [
        ("chunk", [5, 6, 7, 8, 1, 0, 0, 0, 9, 10, 1, 0], [7, 8, 10, 1], {}),
        ("drop", [9, 10, 1, 0], [10, 1], {"dropped_documents": 1, "removed_tokens": 5}),
        (
            "truncate",
            [5, 6, 7, 8, 9, 10, 1, 0],
            [7, 8, 10, 1],
            {"truncated_documents": 1, "removed_tokens": 1},
        ),
    ],
)
def test_overflow_applies_to_length_including_eos(overflow, input_ids, labels, counts, caplog):
    loader = PackedLoader([LONG_CHAT], 4, 8, eos=1, overflow=overflow)
    (batch,) = loader
    assert sorted(batch["input_ids"][batch["input_ids"] > 0].tolist()) == sorted(
        filter(None, input_ids)
    )
    assert batch["labels"][batch["labels"] != -100].tolist() == labels
    assert get_overflow_counts(loader) == counts
    assert len(caplog.messages) == bool(counts)
    assert all(f"{name}={count}" in caplog.text for name, count in counts.items())


def test_default_overflow_raises_only_with_labels():
    with pytest.raises(ValueError, match=r'4 tokens, but length is 3.*overflow="drop"'):
        list(PackedLoader([LONG_CHAT], 3, 8))
    unlabeled = [{"input_ids": LONG_CHAT["input_ids"]}]
    assert to_lists(PackedLoader(unlabeled, 3, 8))[0]["input_ids"] == [[5, 6, 7], [8, 9, 10]]
    with pytest.raises(ValueError, match="length is 3"):
        list(PackedLoader(unlabeled, 3, 8, overflow="error"))
    with pytest.raises(ValueError, match="overflow is 'skip'"):
        PackedLoader([], 3, 8, overflow="skip")


@pytest.mark.parametrize("overflow", [None, "drop"])
def test_split_with_labels_requires_chunk(overflow):
    with pytest.raises(ValueError, match='overflow="chunk"'):
        list(PackedLoader([LONG_CHAT], 8, 1, split=True, overflow=overflow))
    (batch,) = PackedLoader([LONG_CHAT], 8, 1, split=True, overflow="chunk")
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9, 10, 0, 0]]


def test_eos_is_masked_after_masked_token():
    rows = {"input_ids": [[5, 6], [], [7, 8]], "labels": [[5, -100], [], [-100, 8]]}
    (batch,) = PackedLoader([rows], 7, 1, eos=1)
    assert batch["labels"].tolist() == [[-100, -100, -100, -100, -100, 8, 1]]


@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_overflow_resumes_with_same_batches_and_counts(overflow):
    reference = create_packed_loader(overflow)
    expected = to_lists(reference)
    for batch_count in 1, 13, len(expected):
        loader, resumed = create_packed_loader(overflow), create_packed_loader(overflow)
        head = to_lists(islice(loader, batch_count))
        resumed.load_state_dict(save_state(loader))
        assert head + to_lists(resumed) == expected
        assert get_overflow_counts(resumed) == get_overflow_counts(reference)


@pytest.mark.parametrize("world_sizes", [(1, 2), (3, 2)])
def test_overflow_counts_survive_change_of_world_size(world_sizes):
    before, after = ([create_packed_loader("drop", (i, n)) for i in range(n)] for n in world_sizes)
    batches = [next(iter(loader)) for loader in before]
    for loader in after:
        loader.load_sharded_state(list(map(save_state, before)))
        batches += loader
    tokens = Counter(token for batch in batches for token in batch["input_ids"].flatten().tolist())
    assert {i + 2: n for i, n in enumerate(LENGTHS) if n < 5} == {
        token: count for token, count in tokens.items() if token > 1
    }
    counts = sum((Counter(get_overflow_counts(loader)) for loader in after), Counter())
    dropped = [length + 1 for length in LENGTHS if length >= 5]
    assert counts == {"dropped_documents": len(dropped), "removed_tokens": sum(dropped)}


@pytest.mark.parametrize(("version", "overflow"), [(1, None), (2, "drop")])
def test_stored_state_with_labels_finishes_its_pass_exactly(version, overflow):
    path = Path(__file__).parent / f"labels-format-{version}.pt"
    stored = torch.load(path, weights_only=True)
    loader, resumed = create_packed_loader(overflow), create_packed_loader(overflow)
    loader.load_state_dict(stored["state"])
    resumed.load_state_dict(save_state(loader))
    labels = torch.cat([batch["labels"] for batch in resumed])
    assert torch.equal(labels, stored["remaining_labels"].long())
    if version == 1:
        with pytest.raises(ValueError, match="length is 5"):
            list(resumed)
    else:
        assert get_overflow_counts(resumed) == stored["final_counts"]


@pytest.mark.parametrize(
    "entries",
    [
        {"assistant_masks": [[0, 0, 1], [0, 1]]},
        {"is_answer": [torch.tensor([False, True, True]), torch.tensor([False, True])]},
        {"loss_weights": [[0.5, 1.0, 2.0], [1.0, 1.0]]},
        {"completion_mask": [[0, 0, 1], [0, 1]], "labels": [[5, 6, 7], [8, 9]]},
    ],
)
def test_packing_unapplied_loss_mask_raises(entries):
    with pytest.raises(ValueError, match=rf"labels = .*zip\(input_ids, {next(iter(entries))}\)"):
        list(PackedLoader([{"input_ids": [[5, 6, 7], [8, 9]], **entries}], 8, 1))


def test_packing_accepts_applied_mask_and_other_entries():
    batch = {
        "input_ids": torch.tensor([[5, 6, 7], [8, 9, 0]]),
        "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]]),
        "token_type_ids": torch.zeros(2, 3, dtype=torch.int64),
        "labels": torch.tensor([[-100, -100, 7], [-100, 9, -100]]),
        "completion_mask": torch.tensor([[0, 0, 1], [0, 1, 0]]),
        "tags": [[3, 4, 2], [2, 2]],
        "topics": [[0], [1]],
    }
    assert to_lists(PackedLoader([batch], 5, 1))[0]["labels"] == [[-100, -100, 7, -100, 9]]


def create_pair_loader(key, shard=None):
    lengths = np.random.default_rng(0).integers(1, [8, 16], (400, 2))
    rows = {
        "id": torch.arange(400),
        "input_ids": [[1] * length for length in lengths[:, 0]],
        "labels": [[2] * length for length in lengths[:, 1]],
    }
    return BucketedLoader(TensorLoader(rows, 16, shuffle=True, shard=shard), 16, key=key)


def test_max_tokens_bounds_every_key_and_resumes():
    keys = ["input_ids", "labels"]
    batches = list(create_pair_loader(keys))
    assert max(batch[key].numel() for batch in batches for key in keys) == 16
    assert create_pair_loader(keys).max_tokens == 16
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(400))
    loader, resumed = create_pair_loader(keys), create_pair_loader(tuple(keys))
    head = to_lists(islice(loader, 30))
    resumed.load_state_dict(save_state(loader))
    assert head + to_lists(resumed) == to_lists(batches)
    with pytest.raises(ValueError, match=r"key was \['input_ids', 'labels'\]"):
        create_pair_loader("input_ids").load_state_dict(save_state(loader))

    ranks = [create_pair_loader(keys, (rank, 2)) for rank in range(2)]
    for rank in ranks:
        rank.load_sharded_state([save_state(loader)])
    ids = [index for batch in head + to_lists([*ranks[0], *ranks[1]]) for index in batch["id"]]
    assert sorted(ids) == list(range(400))


def test_stored_format_2_state_with_several_keys_finishes_its_pass_exactly():
    stored = torch.load(Path(__file__).parent / "pairs-format-2.pt", weights_only=True)
    loader = create_pair_loader(["input_ids", "labels"])
    loader.load_state_dict(stored["state"])
    assert [batch["id"].tolist() for batch in loader] == stored["remaining_ids"]


def test_bucketing_errors_name_the_key():
    rows = [{"input_ids": [[1]], "labels": [[1] * 5]}]
    with pytest.raises(ValueError, match="'labels' has length 5"):
        list(BucketedLoader(rows, 4, key=["input_ids", "labels"]))
    with pytest.raises(KeyError, match="'target'"):
        list(BucketedLoader(rows, 4, key=["input_ids", "target"]))
    with pytest.raises(ValueError, match=r"key is \[\]"):
        BucketedLoader(rows, 4, key=[])


def test_bucketing_unpads_each_prefix_by_its_own_mask():
    rows = {
        "chosen_input_ids": torch.tensor([[5, 9, 9], [6, 7, 9]]),
        "chosen_attention_mask": torch.tensor([[1, 0, 0], [1, 1, 0]]),
        "chosen_labels": torch.tensor([[5, 9, 9], [6, 7, 9]]),
        "rejected_input_ids": torch.tensor([[5, 6, 7], [8, 9, 9]]),
        "rejected_attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]]),
        "rejected_labels": [[5, 6, 7], [8]],
    }
    (batch,) = to_lists(BucketedLoader([rows], 64, key=["chosen_input_ids", "rejected_input_ids"]))
    assert batch["chosen_input_ids"] == [[5, 0], [6, 7]]
    assert batch["chosen_labels"] == [[5, -100], [6, 7]]
    assert batch["rejected_input_ids"] == [[5, 6, 7], [8, 0, 0]]
    assert batch["rejected_labels"] == [[5, 6, 7], [8, -100, -100]]


def test_bucketing_does_not_cut_one_key_by_another_keys_mask():
    rows = {"input_ids": [[5, 0]], "attention_mask": [[1, 0]], "labels": [[7, 1]]}
    with pytest.raises(ValueError, match="labels_lengths"):
        list(BucketedLoader([rows], 8, key=["input_ids", "labels"]))


def create_spectrograms():
    """Return `[rows, 8 bins, time]`, zero-padded on the last axis, for 6 and 3 frames."""
    audio = torch.arange(1.0, 97).view(2, 8, 6)
    audio[1, :, 3:] = 0
    return audio


@pytest.mark.parametrize(
    "entries",
    [
        {"audio_lengths": torch.tensor([[8, 6], [8, 3]])},
        {"audio_lengths": torch.tensor([6, 3])},
        {"attention_mask": torch.arange(6) < torch.tensor([[6], [3]])},
        {"audio": [torch.ones(8, 6), torch.ones(8, 3)]},
    ],
)
def test_bucketing_lengths_of_later_axis_raise(entries):
    with pytest.raises(ValueError, match="'audio' must vary in length only on their first axis"):
        list(BucketedLoader([{"audio": create_spectrograms(), **entries}], 64, key="audio"))


@pytest.mark.parametrize("lengths", [[6, 3], [[6, 8], [3, 8]]])
def test_bucketing_accepts_lengths_of_first_axis(lengths):
    audio = create_spectrograms().transpose(1, 2)
    (batch,) = BucketedLoader([{"audio": audio, "audio_lengths": lengths}], 64, key="audio")
    assert torch.equal(batch["audio"], audio)
    assert batch["audio_lengths"].tolist() == [6, 3]
