"""Daily retraining: `update_vocabularies` with `warm_start` and `grow_embeddings=True`."""

import pyarrow as pa
import pytest
import torch
from torch import nn

from collation_facade import BucketedLoader, PackedLoader
from core_runner import CheckpointError, Runner
from io_petastorm_adaptor import Encoder, ParquetLoader, Vocabulary
from loaders_combined import CombinedLoader


def create_table(cities):
    return pa.table({"city": [[city] for city in cities]})


MONDAY = create_table(["Oslo", "Oslo", "Oslo", "Lima", "Lima", "Rome"])
TUESDAY = create_table(["Kyiv", "Kyiv", "Kyiv", "Paris", "Paris", "Lima"])

WRAPPERS = {
    "bucketed": lambda loader: BucketedLoader(loader, 4),
    "packed": lambda loader: PackedLoader(loader, 2, 1),
    "combined": lambda loader: CombinedLoader({"cities": BucketedLoader(loader, 4)}, "sequential"),
}


class CityModel(nn.Module):
    def __init__(self, row_count):
        super().__init__()
        self.table = nn.Embedding(row_count, 2, sparse=True)

    def forward(self, batch):
        return (self.table(batch["input_ids"]) - 1).square().mean()


def create_loader(table, encoder):
    return ParquetLoader(table, 2, columns={"input_ids": "city"}, encode=encoder, ragged="city")


def train(loader, row_count, **options):
    model = CityModel(row_count)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    Runner(model).train(loaders={"train": loader}, optimizer=optimizer, verbose=False, **options)
    return model.table.weight.detach(), optimizer.state[model.table.weight]


@pytest.mark.parametrize("limit", [{}, {"max_steps": 1}], ids=["after a pass", "in a pass"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_updated_vocabulary_keeps_embeddings_and_a_new_fit_raises(wrapper, limit, tmp_path):
    wrap, encoder = WRAPPERS[wrapper], Encoder({"city": Vocabulary()}).fit(MONDAY)
    old_weights, old_state = train(
        wrap(create_loader(MONDAY, encoder)), 4, logdir=tmp_path, **limit
    )
    old_ids = encoder({"city": [["Oslo"], ["Rome"]]})["city"]
    encoder.save(tmp_path / "encoder.json")

    options = {"warm_start": tmp_path, "grow_embeddings": True}
    updated = Encoder.load(tmp_path / "encoder.json").update_vocabularies(TUESDAY)
    weights, state = train(wrap(create_loader(TUESDAY, updated)), updated.sizes["city"], **options)
    ids = updated({"city": [["Oslo"], ["Rome"]]})["city"]  # Neither occurs on Tuesday.
    assert len(weights) == 6
    assert torch.equal(weights[ids], old_weights[old_ids])
    assert torch.equal(state["exp_avg"][ids], old_state["exp_avg"][old_ids])

    refitted = Encoder({"city": Vocabulary()}).fit(pa.concat_tables([MONDAY, TUESDAY]))
    for wrap_again in (wrap, WRAPPERS["bucketed"]):
        with pytest.raises(CheckpointError, match=r"column 'city'.*update_vocabularies"):
            train(wrap_again(create_loader(TUESDAY, refitted)), 6, **options)
    with pytest.raises(CheckpointError, match="update_vocabularies"):
        train(wrap(create_loader(TUESDAY, refitted)), 4, resume=tmp_path, restart_loaders=True)
