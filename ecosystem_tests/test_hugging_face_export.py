"""The recipe of docs/large-models.md that exports a sharded checkpoint for transformers."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import run_markdown
from core_runner import Runner, init_distributed
from support import ROOT, assert_bit_equal, run_ranks

INPUT_IDS = torch.arange(12).view(2, 6)


def create_config():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaConfig(vocab_size=13, num_hidden_layers=1, tie_word_embeddings=True, **sizes)


def train_sharded_model(logdir):
    init_distributed("cpu")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(create_config())
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))

    class LanguageModelRunner(Runner):
        def handle_batch(self, batch):
            return self.model(batch, labels=batch).loss

    LanguageModelRunner(model, "cpu").train(
        loaders={"train": [INPUT_IDS]},
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        divided="train",
        logdir=logdir,
        verbose=False,
    )
    return {name: weight.full_tensor() for name, weight in model.state_dict().items()}


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the runner refuses FSDP2 on torch 2.6")
def test_exported_directory_loads_with_the_trained_and_tied_weights(tmp_path):
    expected, _ = run_ranks(2, train_sharded_model, tmp_path / "run")
    blocks = run_markdown.BLOCK.finditer((ROOT / "docs/large-models.md").read_text("utf-8"))
    exec(next(block[2] for block in blocks if "def export_model(" in block[2]), recipe := {})
    recipe["export_model"](tmp_path / "run", create_config(), tmp_path / "export")

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert_bit_equal(dict(model.state_dict()), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
