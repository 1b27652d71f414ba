"""transformers and torchvision on CUDA, where a GPU machine has them installed."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from collation_facade import PackedLoader
from core_runner import SupervisedRunner
from device_jobs import assert_resumes_exactly, find_notes
from io_petastorm_adaptor import ParquetLoader

pytestmark = pytest.mark.usefixtures("cuda", "default_algorithms")


def build_llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(use_cache=False, **sizes, **counts)
    return transformers.LlamaForCausalLM(config)


def build_packed_loader():
    rng = np.random.default_rng(0)
    documents = [rng.integers(256, size=rng.integers(20, 400)).tolist() for _ in range(200)]
    return PackedLoader([{"input_ids": documents}], 512, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_check_model_tells_whether_packed_documents_stay_apart(dtype):
    model = build_llama().to("cuda", dtype)
    build_packed_loader().check_model(model)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="document"):
        build_packed_loader().check_model(model)


@pytest.mark.parametrize("is_captured", [False, True])
def test_llama_resumes_exactly(is_captured, tmp_path, capsys):
    def train(**options):
        runner = SupervisedRunner(build_llama(), "cuda", None, None, "labels")
        runner.train(
            loaders={"train": build_packed_loader()},
            optimizer=torch.optim.AdamW(runner.model.parameters()),
            precision="bf16",
            deterministic=True,
            compile=is_captured,
            cuda_graph=is_captured,
            resume="auto" if options else None,
            **options,
        )
        return runner

    assert_resumes_exactly(train, tmp_path, stop_step=5)
    assert find_notes(capsys) == []


def test_torchvision_pipeline_gives_equal_pinned_batches_on_any_thread_count(tmp_path):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from PIL import Image

    rng, files = np.random.default_rng(0), []
    for _ in range(70):
        image = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
        image.save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    pq.write_table(pa.table({"image": files}), tmp_path / "images.parquet")
    geometry = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.RandAugment()]
    conversion = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RandomErasing()]
    options = {"images": ["image"], "map_cells": {"image": v2.Compose(geometry + conversion)}}

    def read_images(thread_count):
        loader = ParquetLoader(tmp_path, 16, num_threads=thread_count, pin_memory=True, **options)
        batches = [batch["image"] for batch in loader]
        assert all(batch.is_pinned() for batch in batches)
        return torch.cat(batches)

    images = read_images(2)
    assert images.shape == (70, 3, 32, 32)
    assert torch.equal(images, read_images(5))
