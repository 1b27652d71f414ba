"""Fine-tune a small chat model with LoRA, on its answers only, and save the best adapter."""

import itertools
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from collation_facade import BucketedLoader, ChatTokenizer
from core_runner import SupervisedRunner
from io_petastorm_adaptor import ParquetLoader

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = [
    "{} to {}, please.",
    "Book me a flight from {} to {}.",
    "I am in {} and must get to {}.",
]


def write_chats(path, cities):
    """Write synthetic requests, which the assistant answers with a booking command."""
    chats = [
        [
            {"role": "system", "content": "Book flights."},
            {"role": "user", "content": request.format(start, end)},
            {"role": "assistant", "content": f"BOOK {start} > {end}"},
        ]
        for request, (start, end) in zip(
            itertools.cycle(REQUESTS), itertools.permutations(cities, 2)
        )
    ]
    pq.write_table(pa.table({"messages": chats}), path)
    return path


def create_loader(path, **options):
    chats = ParquetLoader(path, 256, map_batches=ChatTokenizer(tokenizer), **options)
    return BucketedLoader(chats, max_tokens=128, pad={"input_ids": tokenizer.pad_token_id})


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_alpha=32))

# A causal model does not attend to trailing padding, so it needs no attention mask.
runner = SupervisedRunner(
    model, input_key=["input_ids", "labels"], output_key=None, input_target_key="labels"
)
with tempfile.TemporaryDirectory() as directory:
    train = write_chats(f"{directory}/train.parquet", ["Oslo", "Lima", "Rome", "New York", "Cairo"])
    valid = write_chats(f"{directory}/valid.parquet", ["Tokyo", "Madrid", "Cape Town"])
    initial_loss = runner.evaluate_loader(create_loader(valid))["loss"]
    runner.train(
        loaders={"train": create_loader(train, shuffle=True), "valid": create_loader(valid)},
        optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3),
        clip_grad_norm=1.0,
        num_epochs=2,
        valid_loader="valid",
        load_best_on_end=True,
        logdir=f"{directory}/run",
        save_frozen=False,
    )

if runner.rank == 0:
    model.save_pretrained("adapter")
    print(f"loss on unseen cities: {initial_loss:.2f} before, {runner.best_metric:.2f} after")
