"""Models that compute their own loss: accumulation and validation equal one large batch."""

import copy

import peft
import pytest
import torch
import transformers

from core_runner import Runner, SupervisedRunner

SIZES = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def build_llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def build_bert(head):
    return head(transformers.BertConfig(**SIZES, num_labels=32))


MODELS = {
    "llama": build_llama,
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "lora": lambda: peft.get_peft_model(build_llama(), peft.LoraConfig(task_type="CAUSAL_LM")),
    "masked": lambda: build_bert(transformers.BertForMaskedLM),
    "tagger": lambda: build_bert(transformers.BertForTokenClassification),
    "unshifted decoder": lambda: transformers.BartForCausalLM(
        transformers.BartConfig(
            vocab_size=32,
            d_model=8,
            decoder_layers=1,
            decoder_attention_heads=2,
            decoder_ffn_dim=16,
        )
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**SIZES, d_kv=4, d_ff=16, decoder_start_token_id=0)
    ),
}


def build(name):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    model.train = lambda mode=True: model  # No dropout, so that the two runs can be compared.
    return model


def create_two_batches():
    """Rows with 2 labels, the first among them, and rows with 32."""
    ids = torch.randint(3, 32, (4, 32), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[:2, 2:] = -100
    return [{"input_ids": ids[rows], "labels": labels[rows]} for rows in (slice(2), slice(2, 4))]


def assert_equals_one_batch(runner, model):
    data, bare = create_two_batches(), copy.deepcopy(model)
    whole = {key: torch.cat([batch[key] for batch in data]) for key in data[0]}
    before = bare(**whole).loss
    before.backward()
    torch.optim.SGD(bare.parameters(), 0.5).step()
    runner.train(
        loaders={"train": data, "valid": data},
        optimizer=torch.optim.SGD(model.parameters(), 0.5),
        accumulate=2,
        verbose=False,
    )
    torch.testing.assert_close(model.state_dict(), bare.state_dict())
    losses = [metrics["loss"] for metrics in runner.epoch_metrics.values()]
    assert losses == pytest.approx([before.item(), bare(**whole).loss.item()], rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_model_that_takes_the_batch_by_keyword(name):
    model = build(name)
    assert_equals_one_batch(SupervisedRunner(model, "cpu", None, None, "labels"), model)


@pytest.mark.parametrize("name", MODELS)
def test_compiled_model_equals_one_batch(name):
    model = build(name)
    runner = SupervisedRunner(torch.compile(model, backend="eager"), "cpu", None, None, "labels")
    with torch.compiler.set_stance("force_eager"):  # Only the wrapper matters, so save the time.
        assert_equals_one_batch(runner, model)


@pytest.mark.parametrize("name", MODELS)
def test_only_a_loss_of_unknown_form_is_measured(name, capsys):
    runner = SupervisedRunner(build(name), "cpu", None, None, "labels")
    runner.evaluate_loader(create_two_batches(), verbose=True)
    assert ("measuring" in capsys.readouterr().out) == (name == "unshifted decoder")


@pytest.mark.parametrize("name", ["llama", "tagger"])
def test_custom_step_equals_one_batch(name):
    class Own(Runner):
        def handle_batch(self, batch):
            return self.model(batch["input_ids"], labels=batch["labels"]).loss

    model = build(name)
    assert_equals_one_batch(Own(model, "cpu"), model)
