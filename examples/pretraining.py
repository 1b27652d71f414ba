"""Pre-train a tiny GPT on two corpora of raw text: tokenised, packed and mixed as they are read.

Kill it and start it again: it continues bit for bit. It also continues on another number of ranks,
with `torchrun --nproc-per-node 2 pretraining.py`.
"""

import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

from callbacks_periodic import Every, PeriodicCallback, PeriodicLoaderCallback
from collation_facade import PackedLoader
from core_runner import SupervisedRunner
from io_petastorm_adaptor import HashSplit, ParquetLoader
from loaders_combined import CombinedLoader

STEPS, LENGTH = 120, 128
tokenizer = ByT5Tokenizer()  # One token per byte, so nothing is downloaded. Any tokenizer works.

# The corpora are paragraphs of Python's own manual, and of the source of its asyncio package.
directory = tempfile.TemporaryDirectory()
sources = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
for name, texts in ("prose", topics.values()), ("code", [x.read_text("utf-8") for x in sources]):
    paragraphs = [paragraph for text in texts for paragraph in text.split("\n\n")]
    pq.write_table(pa.table({"text": paragraphs}), f"{directory.name}/{name}.parquet")


def tokenize(batch, rng):
    return {"input_ids": tokenizer(batch["text"], add_special_tokens=False)["input_ids"]}


def create_loader(name, **options):
    path = f"{directory.name}/{name}.parquet"
    documents = ParquetLoader(path, 64, map_batches=tokenize, **options)
    return PackedLoader(documents, LENGTH, batch_size=8, eos=tokenizer.eos_token_id)


corpora = {
    x: create_loader(x, split=HashSplit("text", 0, 0.98), shuffle=True) for x in ("prose", "code")
}
train = CombinedLoader(corpora, "weighted", weights={"prose": 3, "code": 1}, num_batches=STEPS)
valid = create_loader("prose", split=HashSplit("text", 0.98, 1))

torch.manual_seed(0)
sizes = {"n_positions": LENGTH, "n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}
special_ids = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
config = GPT2Config(vocab_size=len(tokenizer), use_cache=False, **sizes, **special_ids)
model = GPT2LMHeadModel(config)
valid.check_model(model)  # With a cache, the documents of a row would attend to each other.
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))

# The batch goes to the model by keyword, and the model's own loss is used.
runner = SupervisedRunner(model, input_key=None, output_key=None, input_target_key="labels")
runner.train(
    loaders={"train": train, "valid": valid},
    optimizer=optimizer,
    scheduler=get_cosine_schedule_with_warmup(optimizer, 10, STEPS),
    scheduler_interval="step",
    clip_grad_norm=1.0,
    max_steps=STEPS,
    callbacks=[
        PeriodicLoaderCallback("valid", "loss", valid=Every(steps=40)),
        PeriodicCallback(lambda runner: runner.request_checkpoint(), Every(steps=20)),
    ],
    logdir="runs/pretraining",
    resume="auto",
)
directory.cleanup()
if runner.rank == 0:
    print(f"validation loss {runner.best_metric:.3f} nats per byte, against 5.95 for uniform")
