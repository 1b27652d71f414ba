"""Raw text, tokenised and packed into batches of 16 rows of 128 tokens, into a tiny GPT-2.

The text is the start of Python's standard library. Ours tokenises it again in each epoch.
"""

from functools import partial

import numpy as np
import pyarrow.parquet as pq
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from collation_facade import PackedLoader
from core_runner import SupervisedRunner
from harness import OURS
from io_petastorm_adaptor import ParquetLoader
from source_text import prepare_text_and_tokenizer

DOCUMENTS, VOCABULARY, LENGTH, BATCH_SIZE = 400, 1024, 128, 16
WARM_UP_OPTIONS = {}


def write_data():
    return prepare_text_and_tokenizer(30, DOCUMENTS, VOCABULARY)


def build_components(*, fused=None):
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2}
    config = GPT2Config(**sizes, n_head=2, bos_token_id=0, eos_token_id=0, use_cache=False)
    model, (path, tokeniser) = GPT2LMHeadModel(config), write_data()

    def tokenize_texts(texts):
        return [each.ids for each in tokeniser.encode_batch_fast(texts)]

    return model, torch.optim.AdamW(model.parameters(), fused=fused), path, tokenize_texts


def create_our_stack(**options):
    model, optimizer, path, tokenise = build_components()
    runner = SupervisedRunner(model, "cpu", None, None, "labels")

    def with_ids(batch, rng):
        return {"input_ids": tokenise(batch["text"])}

    def open_data():
        documents = ParquetLoader(path, 256, shuffle=True, map_batches=with_ids)
        return PackedLoader(documents, LENGTH, BATCH_SIZE, split=True)

    def train(loader):
        runner.train(loaders={"train": loader}, optimizer=optimizer, verbose=False, **options)

    return open_data, train


def create_baseline_stack(*, is_compiled=False):
    """Tokenises once, and keeps all ids in memory. Positions restart at each document."""
    model, optimizer, path, tokenise = build_components(fused=is_compiled or None)
    rng = np.random.default_rng(0)
    if is_compiled:
        model.loss_type = "ForCausalLM"  # Without it, a logged warning breaks the graph.
        model.compile()

    def open_data():
        return list(map(np.array, tokenise(pq.read_table(path)["text"].to_pylist())))

    def split_into_batches(arrays):
        values = torch.from_numpy(np.concatenate(arrays))
        return values[: len(values) // LENGTH * LENGTH].view(-1, LENGTH).split(BATCH_SIZE)

    def train(documents):
        shuffled = [documents[index] for index in rng.permutation(len(documents))]
        positions = [np.arange(len(ids)) for ids in shuffled]
        for ids, position in zip(
            split_into_batches(shuffled), split_into_batches(positions), strict=True
        ):
            positions = torch.minimum(position, torch.arange(LENGTH))
            labels = ids.masked_fill(positions == 0, -100)
            optimizer.zero_grad()
            model(input_ids=ids, position_ids=positions, labels=labels).loss.backward()
            optimizer.step()

    return open_data, train


STACKS = {
    OURS: create_our_stack,
    "ours, compiled": partial(create_our_stack, compile=True),
    "tokenised once into memory, and a bare loop": create_baseline_stack,
    "the same with torch.compile and fused AdamW": partial(create_baseline_stack, is_compiled=True),
}
