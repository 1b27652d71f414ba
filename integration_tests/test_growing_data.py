"""A run that resumes after its directory has grown."""

import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from core_runner import SupervisedRunner
from io_petastorm_adaptor import HashSplit, ParquetLoader
from loaders_combined import CombinedLoader


def test_run_stopped_before_its_first_validation_keeps_its_validation_rows(tmp_path):
    def add_file(name, ids):
        table = pa.table({"id": ids, "x": [i / 100 for i in ids], "y": [0.5] * len(ids)})
        pq.write_table(table, tmp_path / "data" / name)

    def train(logdir, max_steps):
        def create_loader(start, stop):
            columns, split = {"features": ["x"], "targets": ["y"]}, HashSplit("id", start, stop)
            return ParquetLoader(tmp_path / "data", 4, columns=columns, split=split)

        torch.manual_seed(0)
        model, runner = torch.nn.Linear(1, 1), SupervisedRunner()
        loaders = {"train": create_loader(0, 0.7), "valid": create_loader(0.7, 1)}
        runner.train(
            model=model,
            criterion=torch.nn.MSELoss(),
            optimizer=torch.optim.SGD(model.parameters(), 0.01),
            loaders=loaders,
            logdir=tmp_path / logdir,
            max_steps=max_steps,
            resume="auto",
            verbose=False,
        )
        return model.weight.item(), loaders["valid"].num_rows

    (tmp_path / "data").mkdir()
    add_file("old", range(40))
    uninterrupted = train("uninterrupted", 12)
    train("stopped", 2)
    add_file("new", range(40, 80))
    with pytest.warns(UserWarning, match="1 new file"):
        assert train("stopped", 12) == uninterrupted


@pytest.mark.parametrize("location", ["validation", "later child"])
def test_invalid_new_file_stops_fresh_run_before_first_step(tmp_path, location):
    pq.write_table(pa.table({"x": [0.5], "y": [1]}), tmp_path / "old")
    os.utime(tmp_path / "old", (time.time() - 3600,) * 2)
    pq.write_table(pa.table({"x": ["half"], "y": [1]}), tmp_path / "new")
    with pytest.warns(UserWarning, match="on first use"):
        faulty = ParquetLoader(tmp_path, columns={"features": ["x"], "targets": "y"})
    sound = [(torch.ones(1, 1), torch.ones(1, dtype=torch.int64))]
    loaders = {"train": sound, "valid": faulty}
    if location == "later child":
        loaders = {"train": CombinedLoader([sound, faulty], "sequential")}

    model = torch.nn.Linear(1, 2)
    before, optimizer = model.weight.clone(), torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match="'x' is"):
        SupervisedRunner(model, "cpu").train(
            criterion=torch.nn.CrossEntropyLoss(), optimizer=optimizer, loaders=loaders
        )
    assert torch.equal(model.weight, before)
