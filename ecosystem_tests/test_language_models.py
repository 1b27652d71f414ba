"""Packing with real transformers models, the language-model guide, and its two examples."""

import math
import os
import re
import runpy
import shutil
import signal
import time
import warnings
from contextlib import redirect_stdout

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

import run_markdown
from collation_facade import PackedLoader
from core_runner import SupervisedRunner
from support import ROOT, TIME_LIMIT, assert_bit_equal, fork_process, run_forked, run_ranks

DOCUMENTS = [list(range(start, start + length)) for start, length in enumerate([5, 2, 7, 3, 4], 2)]
TINY_CONFIG = {
    "vocab_size": 16,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TINY_CONFIG |= {"bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.5}


def create_tiny_model(name, attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **TINY_CONFIG, intermediate_size=16)
    build = transformers.AutoModelForCausalLM.from_config
    return build(config, attn_implementation=attention).eval()


@pytest.fixture
def loader():
    return PackedLoader([{"input_ids": DOCUMENTS}], length=12, batch_size=2)


def run_unpacked(model):
    inputs = [torch.tensor([document]) for document in DOCUMENTS]
    return [model(input_ids=ids, labels=ids) for ids in inputs]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_packed_logits_without_cache_equal_unpacked_logits(name, attention, loader):
    model = create_tiny_model(name, attention)
    with pytest.raises(ValueError, match="use_cache = False"):
        loader.check_model(model)
    model.config.use_cache = False
    loader.check_model(model)

    (batch,) = loader
    logits = model(**batch).logits.flatten(0, 1)
    ids, positions = batch["input_ids"].flatten(), batch["position_ids"].flatten()
    for document, output in zip(DOCUMENTS, run_unpacked(model), strict=True):
        start = ((ids == document[0]) & (positions == 0)).nonzero().item()
        packed = logits[start : start + len(document)]
        torch.testing.assert_close(packed, output.logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("lora", [False, True])
def test_runner_isolates_documents_with_default_config(lora, loader):
    model = create_tiny_model("llama")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if lora else model
    label_counts = torch.tensor([len(document) - 1 for document in DOCUMENTS])
    losses = torch.stack([output.loss for output in run_unpacked(model)])
    expected = ((losses * label_counts).sum() / label_counts.sum()).item()
    assert model(**next(iter(loader))).loss.item() != pytest.approx(expected, rel=1e-3)
    runner = SupervisedRunner(model, "cpu", None, None, "labels")
    assert runner.evaluate_loader(loader)["loss"] == pytest.approx(expected, rel=1e-5)


def test_check_model_rejects_model_without_isolation(loader):
    model = create_tiny_model("bloom", "eager")
    model.config.use_cache = False
    with pytest.raises(ValueError, match="use BucketedLoader"):
        loader.check_model(model)


def train_by_hand(model, loader, compute_row_loss):
    """Train as the guide does, but on one unpadded row at a time, with two batches per step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in 1, 2:
        loader.set_epoch(epoch)
        batches = list(loader)
        for start in range(0, len(batches), 2):
            rows = [row for batch in batches[start : start + 2] for row in iterate_rows(batch)]
            losses, counts = zip(*map(compute_row_loss, rows), strict=True)
            optimizer.zero_grad()
            (sum(losses) / sum(counts)).backward()
            optimizer.step()


def iterate_rows(batch):
    lengths = {name: batch[f"{name}_lengths"] for name in batch if f"{name}_lengths" in batch}
    for index in range(len(next(iter(lengths.values())))):
        yield {name: batch[name][index, None, : lengths[name][index]] for name in lengths}


def assert_same_training(actual, expected, initial):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=5e-4, rtol=0)
    assert (actual.lm_head.weight - initial.lm_head.weight).abs().max() > 1e-2


def check_preference_training(guide):
    policy, reference = guide["create_chat_model"](), guide["create_chat_model"]().eval()

    def compute_margin(model, row):
        scores = []
        for name in "chosen", "rejected":
            ids, labels = row[f"{name}_input_ids"], row[f"{name}_labels"]
            scores.append(-model(ids, labels=labels).loss * (labels != -100).sum())
        return scores[0] - scores[1]

    def compute_row_loss(row):
        margin = compute_margin(policy, row) - compute_margin(reference, row).detach()
        return torch.nn.functional.softplus(-0.1 * margin), 1

    train_by_hand(policy, guide["read_pairs"](), compute_row_loss)
    assert_same_training(guide["policy"], policy, reference)
    assert_bit_equal(guide["reference"].state_dict(), reference.state_dict())
    assert not guide["reference"].training


def check_encoder_decoder(guide):
    model = guide["create_translator"]()

    def compute_row_loss(row):
        token_count = row["labels"].numel()
        return model(row["input_ids"], labels=row["labels"]).loss * token_count, token_count

    train_by_hand(model, guide["read_translations"](), compute_row_loss)
    assert_same_training(guide["translator"], model, guide["create_translator"]())


def check_perplexity(guide):
    tokenizer, model = guide["tokenizer"], guide["model"].eval()
    total, token_count = 0, 0
    for index in range(200):
        ids = tokenizer(f"Chapter {index}.", return_tensors="pt")["input_ids"]
        total += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        token_count += ids.numel() - 1
    assert guide["perplexity"] == pytest.approx(math.exp(total / token_count), rel=1e-4)


def check_guide(directory):
    warnings.simplefilter("ignore")
    os.chdir(directory)
    script = directory / "guide.py"
    script.write_text(run_markdown.extract_script(ROOT / "docs/language-models.md"), "utf-8")
    guide = runpy.run_path(str(script), run_name="__main__")
    check_perplexity(guide)
    check_preference_training(guide)
    check_encoder_decoder(guide)


def test_guide_recipes_equal_hand_written_loops(tmp_path):
    assert run_forked(check_guide, tmp_path) == 0


def run_example(name, directory):
    warnings.simplefilter("ignore")
    os.chdir(directory)
    with (directory / "printed").open("a") as printed, redirect_stdout(printed):
        script = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return script["runner"].step, script["model"].state_dict()


def read_printed_number(directory, pattern):
    return float(re.findall(pattern, (directory / "printed").read_text())[-1])


def test_pretraining_resumes_bit_for_bit_and_on_two_ranks(tmp_path):
    uninterrupted, killed, resharded = (
        tmp_path / name for name in ("uninterrupted", "killed", "resharded")
    )
    uninterrupted.mkdir()
    killed.mkdir()
    ((steps, weights),) = run_ranks(1, run_example, "pretraining.py", uninterrupted)
    assert read_printed_number(uninterrupted, r"validation loss (\S+)") < 3

    checkpoints, deadline = killed / "runs/pretraining/checkpoints", time.monotonic() + TIME_LIMIT
    with fork_process(run_example, "pretraining.py", killed) as process:
        while not any(checkpoints.glob("*best*")) and process.is_alive():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    shutil.copytree(killed, resharded)

    ((resumed_steps, resumed),) = run_ranks(1, run_example, "pretraining.py", killed)
    assert resumed_steps == steps
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)

    (first_steps, first), (_, second) = run_ranks(2, run_example, "pretraining.py", resharded)
    assert first_steps == steps
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert read_printed_number(resharded, r"validation loss (\S+)") < 3


def test_lora_learns_answers_and_saves_best_adapter(tmp_path):
    assert run_forked(run_example, "lora_chat.py", tmp_path) == 0
    assert (
        read_printed_number(tmp_path, r"(\S+) after")
        < read_printed_number(tmp_path, r"(\S+) before") / 5
    )

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    chat = [
        {"role": "system", "content": "Book flights."},
        {"role": "user", "content": "Paris to Berlin, please."},
    ]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.decode(output[0]).removeprefix(prompt) == "BOOK Paris > Berlin<|im_end|>"
