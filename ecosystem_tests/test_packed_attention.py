"""The runner keeps packed documents apart in a transformers model, whoever calls the model."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from core_runner import Runner, SupervisedRunner

INPUT_IDS = torch.tensor([[2, 3, 4, 5, 6, 7]])
PACKED_BATCH = {
    "input_ids": INPUT_IDS,
    "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]),
    "labels": torch.tensor([[-100, 3, 4, -100, 6, 7]]),
}


@pytest.fixture(params=["gpt2", "llama", "lora"])
def model(request):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {"bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.5}
    name = "gpt2" if request.param == "gpt2" else "llama"
    config = transformers.AutoConfig.for_model(name, intermediate_size=8, **sizes, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if request.param == "lora":
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    return model


class CustomStep(Runner):
    def handle_batch(self, batch):
        return self.model(**batch).loss


def test_custom_step_runs_without_cache_and_leaves_copies_and_model_unchanged(model):
    class Copier:
        def on_batch_end(self, runner):
            self.model = copy.deepcopy(runner.model)

    documents = INPUT_IDS.view(2, 3)
    expected = model(input_ids=documents, labels=documents).loss.item()
    loss_with_cache, copier = model(**PACKED_BATCH).loss.item(), Copier()
    assert loss_with_cache != pytest.approx(expected, rel=1e-3)

    result = CustomStep(model, "cpu").evaluate_loader([PACKED_BATCH], callbacks=[copier])
    assert result["loss"] == pytest.approx(expected, rel=1e-5)
    assert model(**PACKED_BATCH).loss.item() == loss_with_cache
    assert copier.model(**PACKED_BATCH).loss.item() == loss_with_cache


def test_omitted_position_ids_raise_only_for_packed_batch(model):
    runner = SupervisedRunner(model, "cpu", ["input_ids", "labels"], None, "labels")
    options = {"optimizer": torch.optim.SGD(model.parameters()), "verbose": False}
    with pytest.raises(ValueError, match="called without its position_ids"):
        runner.train(loaders={"train": [PACKED_BATCH]}, **options)
    unpacked_batch = PACKED_BATCH | {"position_ids": torch.arange(6)[None]}
    runner.train(loaders={"train": [unpacked_batch]}, **options)
    assert runner.step == 1


def test_generate_in_callback_keeps_its_cache(model):
    def generate_tokens():
        return model.generate(input_ids=INPUT_IDS, max_new_tokens=3, pad_token_id=0).tolist()

    class Generator:
        def on_batch_end(self, runner):
            self.tokens = generate_tokens()

    generator = Generator()
    CustomStep(model, "cpu").evaluate_loader([PACKED_BATCH], callbacks=[generator])
    assert generator.tokens == generate_tokens()
