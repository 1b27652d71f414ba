"""The tabular job, whole, on the real flights under real torchrun."""

import re
import runpy

import pyarrow.parquet as pq
import pytest
import torch

from io_petastorm_adaptor import Encoder
from support import ROOT, run_python

EXAMPLE = ROOT / "examples" / "lakehouse.py"


def compute_auc(scores, labels):
    """Return the fraction of (late, punctual) pairs that `scores` ranks correctly."""
    late, punctual = scores[labels], scores[~labels].sort().values
    below = sum(torch.searchsorted(punctual, late, side=side) for side in ("left", "right"))
    return below.sum().item() / (2 * len(late) * len(punctual))


@pytest.mark.slow
def test_two_ranks_train_and_score_what_one_process_serves(tmp_path):
    pytest.importorskip("deltalake")
    pytest.importorskip("torchmetrics")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    printed = run_python(*torchrun, "--nproc-per-node=2", EXAMPLE, cwd=tmp_path)

    example = runpy.run_path(str(EXAMPLE))
    encoder = Encoder.load(tmp_path / "models/encoder.json")
    model = example["DelayModel"](encoder.sizes)
    model.load_state_dict(torch.load(tmp_path / "models/november/checkpoints/model.best.pth"))

    @torch.no_grad()
    def serve(month):
        rows = pq.read_table(tmp_path / f"flights/month={month}").sort_by("id")
        encoded = encoder(rows)
        inputs = {
            key: torch.stack([encoded[name] for name in names], 1)
            for key, names in example["INPUTS"].items()
        }
        return rows, model(**inputs).sigmoid()

    november, scores = serve(11)
    exact = compute_auc(scores, torch.tensor(november["late"].to_pylist()))
    assert exact > 0.85
    reported = map(float, re.findall(r"AUC on November (\S+);", printed))
    assert list(reported) == pytest.approx([exact] * 2, abs=2e-6)

    december, scores = serve(12)
    written = pq.read_table(tmp_path / "scores").sort_by("id")
    assert len(list(tmp_path.glob("scores/*.parquet"))) == 2
    assert written["id"].equals(december["id"])
    torch.testing.assert_close(torch.tensor(written["p_late"].to_pylist()), scores)
