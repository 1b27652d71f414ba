"""`compile=True` traces a transformers model with its own loss."""

import logging

import pytest
import torch
import transformers

from collation_facade import PackedLoader
from core_runner import SupervisedRunner

DOCUMENTS = [list(range(start, start + length)) for start, length in enumerate([5, 2, 7, 3, 4], 2)]
PADDED_IDS = torch.tensor([[2, 3, 4, 5, 6], [7, 8, 9, 0, 0], [3, 5, 7, 9, 0]])
PADDED_BATCH = {
    "input_ids": PADDED_IDS,
    "attention_mask": (PADDED_IDS != 0).long(),
    "labels": PADDED_IDS.masked_fill(PADDED_IDS == 0, -100),
}
PACKED_BATCHES = list(PackedLoader([{"input_ids": DOCUMENTS}], length=12, batch_size=2))

# pytest gives a handler to each logger that does not propagate, and then torch logs every step.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture
def graphs(monkeypatch):
    """Return the list of traced graphs. They are interpreted, since C++ would take minutes."""
    graphs = []
    monkeypatch.setattr(
        "core_runner._step.compiled.torch_internals.inductor.generate_code",
        lambda graph, _: graphs.append(graph) or torch.no_grad()(graph.forward),
    )
    return graphs


def train_gpt2(batches, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 12, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(
        **sizes, **dropout, bos_token_id=1, eos_token_id=1, initializer_range=0.5
    )
    model = transformers.GPT2LMHeadModel(config)
    runner = SupervisedRunner(model, "cpu", None, None, "labels")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    runner.train(loaders={"train": batches}, optimizer=optimizer, num_epochs=3, **options)
    return model.state_dict(), runner.epoch_metrics


@pytest.mark.parametrize("batches", [PACKED_BATCHES, [PADDED_BATCH]], ids=["packed", "padded"])
def test_gpt2_with_default_config_is_one_graph_and_matches_eager(batches, graphs, capsys):
    actual = train_gpt2(batches, compile=True)
    assert "stays eager" not in capsys.readouterr().out
    assert len(graphs) == 1
    torch.testing.assert_close(actual, train_gpt2(batches), rtol=1e-4, atol=1e-5)
