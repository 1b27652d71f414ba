"""Runs that a release stopped in mid-pass continue with today's packages."""

import csv
import shutil
from pathlib import Path

import pytest
import torch

from stored_run import STOP_STEP, train

SAMPLES = sorted(Path(__file__).with_name("samples").glob("run-*"))


def read_logged_steps(logdir):
    with (logdir / "metrics.csv").open(newline="") as file:
        return [row["step"] for row in csv.DictReader(file) if row["metric"] == "loss"]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_stored_run_continues_like_uninterrupted_run(sample, tmp_path):
    directory = shutil.copytree(sample, tmp_path / "sample")
    expected = train(directory, logdir=tmp_path / "uninterrupted")

    resumed = train(directory, logdir=directory / "logdir", resume="auto")

    assert resumed.tokens == expected.tokens[STOP_STEP:]
    assert read_logged_steps(directory / "logdir") == read_logged_steps(tmp_path / "uninterrupted")
    # Another processor or torch may round the stored steps differently.
    torch.testing.assert_close(
        resumed.model.state_dict(), expected.model.state_dict(), rtol=1e-4, atol=1e-5
    )
