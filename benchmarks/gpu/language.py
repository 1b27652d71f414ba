"""From token ids to a trained Llama of 125M parameters in bf16, on packed documents."""

from functools import partial

import numpy as np
import pyarrow.dataset as ds
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from collation_facade import PackedLoader
from core_runner import SupervisedRunner
from gpu.data import prepare_files
from gpu.timing import DEVICE, EPOCH_COUNT, IS_SMALL, time_stacks
from harness import OURS, Result
from io_petastorm_adaptor import ParquetLoader
from networks import MAX_NORM

BATCH_SIZE, LENGTH = (1, 64) if IS_SMALL else (8, 2048)
TIME_LIMIT_SECONDS = 0.5 if IS_SMALL else 4


def build_model():
    layer_count, width = (1, 24) if IS_SMALL else (12, 768)
    config = LlamaConfig(
        vocab_size=50_304,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layer_count,
        num_attention_heads=12,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config)
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


class ConcatenatedDocuments:
    """Shuffles each block of documents, joins them, and cuts the result into rows."""

    def __init__(self, paths):
        self.paths, self.rng = paths, np.random.default_rng(0)

    def __iter__(self):
        for block in ds.dataset(self.paths).to_batches(columns=["x"], batch_size=4096):
            documents = block["x"].take(self.rng.permutation(len(block)))
            ids, offsets = documents.flatten().to_numpy(), documents.offsets.to_numpy()
            positions = np.arange(len(ids)) - np.repeat(offsets[:-1], np.diff(offsets))
            stacked = np.stack([ids, positions, np.where(positions == 0, -100, ids)])
            stop = len(ids) // (BATCH_SIZE * LENGTH) * BATCH_SIZE * LENGTH
            tensor = torch.from_numpy(stacked[:, :stop]).contiguous()
            tensor = tensor if IS_SMALL else tensor.pin_memory()
            for batch in tensor.view(3, -1, BATCH_SIZE, LENGTH).unbind(1):
                yield dict(zip(["input_ids", "position_ids", "labels"], batch, strict=True))


def train_by_hand(paths, wrap_loader, *, compile_model=False):
    model, optimizer = build_model()
    forward = torch.compile(model) if compile_model else model
    loader = wrap_loader(ConcatenatedDocuments(paths))
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            inputs = {name: x.to(DEVICE, non_blocking=True) for name, x in batch.items()}
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = forward(**inputs).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()


def train_with_runner(paths, wrap_loader):
    model, optimizer = build_model()
    documents = ParquetLoader(paths, 1024, columns={"input_ids": "x"}, shuffle=True)
    SupervisedRunner(model, DEVICE, None, None, "labels").train(
        loaders={"train": wrap_loader(PackedLoader(documents, LENGTH, BATCH_SIZE))},
        optimizer=optimizer,
        precision="bf16",
        clip_grad_norm=MAX_NORM,
        num_epochs=EPOCH_COUNT,
        compile=not IS_SMALL,
        cuda_graph=not IS_SMALL,
        verbose=False,
    )


def measure_language():
    paths = prepare_files("tokens")
    stacks = {
        OURS: partial(train_with_runner, paths),
        "a bare loop": partial(train_by_hand, paths),
        "the same, compiled": partial(train_by_hand, paths, compile_model=not IS_SMALL),
    }
    measurements = time_stacks(stacks, TIME_LIMIT_SECONDS)
    batch_token_count = BATCH_SIZE * LENGTH
    rates = {k: x.batches_per_second * batch_token_count / 1e3 for k, x in measurements.items()}
    yield Result("Llama, 125M parameters", "thousand tokens/s", rates)
    wait_percent = 100 * measurements[OURS].data_wait_fraction
    yield Result("Llama, waiting for data", "%", {OURS: wait_percent}, bound=2)
