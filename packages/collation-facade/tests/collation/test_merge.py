from collections import namedtuple
from itertools import product

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from collation_facade import CollateBatchesAndSamples, collate

Ragged = namedtuple("Ragged", "values offsets")
BATCH_SHAPES = list(product([1, 2, 3], repeat=2))


def create_merger(item_count, sample_count, keys=None):
    """Declare the layout only if some list of the batch can be square."""
    is_square = item_count == sample_count > 1 or (keys == ["both.0"] and item_count == 2)
    return CollateBatchesAndSamples(keys, transposed=True if is_square else None)


def create_item(i, samples):
    ids = [10 * i + j for j in range(samples)]
    return {
        "crops": torch.tensor(ids)[:, None].expand(-1, 4),
        "names": [f"crop {n}" for n in ids],
        "numbers": ids,
        "tensors": [torch.tensor([n, -n]) for n in ids],
        "records": [{"id": n, "pair": (n, str(n))} for n in ids],
        "meta": {"label": i, "file": f"file {i}"},
    }


@pytest.mark.parametrize(("items", "samples"), BATCH_SHAPES)
def test_merge_aligns_all_fields(items, samples):
    batch = default_collate([create_item(i, samples) for i in range(items)])
    merged = create_merger(items, samples)(batch)
    ids = [10 * i + j for i in range(items) for j in range(samples)]
    assert merged["crops"].tolist() == [[n] * 4 for n in ids]
    assert merged["names"] == [f"crop {n}" for n in ids]
    assert merged["numbers"].tolist() == merged["records"]["id"].tolist() == ids
    assert merged["tensors"].tolist() == [[n, -n] for n in ids]
    assert merged["records"]["pair"][0].tolist() == ids
    assert merged["records"]["pair"][1] == [str(n) for n in ids]
    assert merged["meta"]["label"].tolist() == [n // 10 for n in ids]
    assert merged["meta"]["file"] == [f"file {n // 10}" for n in ids]
    assert batch["crops"].shape == (items, samples, 4)
    assert len(batch["names"]) == samples


@pytest.mark.parametrize(("items", "samples"), BATCH_SHAPES)
def test_merge_tuple_batch_without_per_sample_tensor(items, samples):
    data = [([f"{i}.{j}" for j in range(samples)], i, f"file {i}") for i in range(items)]
    names, labels, files = create_merger(items, samples)(default_collate(data))
    assert names == [name for row in data for name in row[0]]
    assert [f"file {label}" for label in labels] == files == [f"file {name[0]}" for name in names]


def test_merge_accepts_non_contiguous_data_and_keeps_scalars():
    x = torch.arange(6).reshape(3, 2).T
    merged = CollateBatchesAndSamples()({"x": x, "y": x.numpy(), "z": torch.tensor(7), "n": "tag"})
    assert merged["x"].tolist() == merged["y"].tolist() == [0, 2, 4, 1, 3, 5]
    assert (merged["z"].item(), merged["n"]) == (7, "tag")


@pytest.mark.parametrize(("items", "samples"), BATCH_SHAPES)
def test_merge_with_keys_repeats_other_fields(items, samples):
    data = [
        {"both": (torch.full((samples,), i), i), "vector": np.full(samples, i), "size": (i, str(i))}
        for i in range(items)
    ]
    merged = create_merger(items, samples, ["both.0"])(default_collate(data))
    ids = [i for i in range(items) for _ in range(samples)]
    assert merged["both"][0].tolist() == merged["both"][1].tolist() == ids
    assert merged["vector"].tolist() == [[i] * samples for i in ids]
    assert (merged["size"][0].tolist(), merged["size"][1]) == (ids, [str(i) for i in ids])


@pytest.mark.parametrize(("items", "samples"), BATCH_SHAPES)
@pytest.mark.parametrize("sample_type", [tuple, lambda fields: dict(enumerate(fields))])
def test_merge_aligns_unstackable_fields(items, samples, sample_type):
    rows = list(product(range(items), range(samples)))
    for null_index in range(items):
        labels = np.arange(items * samples).astype(object).reshape(items, samples)
        labels[null_index, null_index % samples] = None
        names = np.array([f"{i}.{j}" for i, j in rows]).reshape(items, samples)
        boxes = [None if i == null_index else torch.full((items,), i) for i in range(items)]
        data = zip(torch.ones(items, samples), labels.tolist(), names, boxes, strict=True)
        merged = create_merger(items, samples, [0, 1, 2])(collate(map(sample_type, data)))
        assert repr(merged[1]) == repr(labels.ravel().tolist())
        assert merged[2] == names.ravel().tolist()
        assert [id(box) for box in merged[3]] == [id(boxes[i]) for i, _ in rows]


@pytest.mark.parametrize("first", [None, "tag"])
def test_merge_keeps_leading_scalar(first):
    kept, merged = CollateBatchesAndSamples()([first, {"x": torch.ones(2, 3)}])
    assert (kept, merged["x"].shape) == (first, (6,))


def create_columnar_batch(items):
    """Return a batch whose lists have one entry per item, as a columnar loader's do."""
    return {
        "frames": {"id": torch.arange(2 * items).reshape(items, 2)},
        "names": [[str(2 * i), str(2 * i + 1)] for i in range(items)],
        "tokens": Ragged(torch.arange(1, items), torch.tensor([0, *range(items)])),
    }


def test_merge_columnar_batch_keeps_row_order():
    merge = CollateBatchesAndSamples()
    merged = merge(create_columnar_batch(3))
    assert merged["names"] == [str(n) for n in merged["frames"]["id"].tolist()]
    assert merged["tokens"].values.tolist() == [1, 1, 2, 2]
    assert merged["tokens"].offsets.tolist() == [0, 0, 0, 1, 2, 3, 4]
    per_item = CollateBatchesAndSamples("frames")(create_columnar_batch(3))["names"]
    assert per_item == [["0", "1"]] * 2 + [["2", "3"]] * 2 + [["4", "5"]] * 2


def test_merge_square_list_requires_transposed():
    with pytest.raises(ValueError, match=r"'names' has 2 entries of 2 values.*transposed="):
        CollateBatchesAndSamples()(create_columnar_batch(2))
    assert CollateBatchesAndSamples(transposed=False)(create_columnar_batch(2))["names"] == [
        "0",
        "1",
        "2",
        "3",
    ]
    assert CollateBatchesAndSamples(transposed=True)(create_columnar_batch(2))["names"] == [
        "0",
        "2",
        "1",
        "3",
    ]


@pytest.mark.parametrize("to_entry", [torch.clone, torch.Tensor.tolist, lambda x: (*x.tolist(),)])
def test_merge_square_list_raises_regardless_of_earlier_batches(to_entry):
    first, last = (
        {"x": x, "y": list(map(to_entry, x))} for x in torch.arange(10).view(5, 2).split(3)
    )
    merge = CollateBatchesAndSamples()
    assert merge(first)["y"] == list(range(6))
    with pytest.raises(ValueError, match="transposed=False"):
        merge(last)
    assert CollateBatchesAndSamples(transposed=False)(last)["y"] == [6, 7, 8, 9]


def test_merge_batch_of_only_lists_requires_transposed():
    batch = {"names": [["a", "b"], ["c", "d"], ["e", "f"]]}
    with pytest.raises(ValueError, match="3 entries of 2 values"):
        CollateBatchesAndSamples()(batch)
    assert CollateBatchesAndSamples(transposed=False)(batch)["names"] == list("abcdef")
    assert CollateBatchesAndSamples(transposed=True)(batch)["names"] == list("acebdf")


def test_merge_ragged_key_returns_values():
    batch = {"x": Ragged(torch.arange(4), torch.tensor([0, 2, 4])), "y": torch.tensor([5, 6])}
    merged = CollateBatchesAndSamples(["x"])(batch)
    assert (merged["x"].tolist(), merged["y"].tolist()) == ([0, 1, 2, 3], [5, 5, 6, 6])


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (None, torch.ones(2, 4), r"shape \(2, 4\)"),
        (None, torch.ones(3, 2), r"shape \(3, 2\)"),
        (None, torch.ones(6), "6 rows"),
        (None, ["a", "b", "c"], "3 rows"),
        (None, [("a", "b")] * 4, r"shape \(4, 2\)"),
        (None, [["a", "b", "c"], ["d"]], r"\['d'\] as item 1"),
        (None, [None, ["a", "b", "c"]], "None as item 0"),
        (None, [torch.ones(2, 1), torch.ones(2, 1), torch.ones(2, 5)], "samples of the shapes"),
        (["x", "bad"], torch.ones(2), r"shape \(2,\)"),
        (["x", "bad"], Ragged(torch.ones(6), torch.tensor([0, 2, 6])), "rows of other lengths"),
    ],
)
def test_merge_shape_mismatch_error_names_field(keys, value, message):
    with pytest.raises(ValueError, match=f"'bad' has {message}.*'x' has 2 items of 3 samples"):
        CollateBatchesAndSamples(keys)({"x": torch.ones(2, 3), "bad": value})


def test_merge_invalid_keys_raise():
    with pytest.raises(ValueError, match=r"keys names 'crop'.*\['crops'\]"):
        CollateBatchesAndSamples(["crop"])({"crops": torch.ones(2, 3)})
    with pytest.raises(ValueError, match=r"none of the fields \['y'\] is per-sample"):
        CollateBatchesAndSamples()({"y": torch.ones(2)})
    with pytest.raises(ValueError, match="keys is empty"):
        CollateBatchesAndSamples([])
