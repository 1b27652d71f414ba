"""The recipes of docs/other-trainers.md, with the real libraries, on one rank and on two.

A job trains for some epochs, then resumes from several of its checkpoints. It returns the ids of
each step's batch: `(uninterrupted, {step: resumed})` for each kind of loader.
"""

import gc
import os
import warnings
from functools import partial
from itertools import chain, islice

import lightning
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

import run_markdown
from collation_facade import BucketedLoader, LoaderAndCollation, PackedLoader, TensorLoader
from io_petastorm_adaptor import ParquetLoader
from loaders_combined import CombinedLoader
from support import ROOT, run_forked, run_ranks

PAGE = ROOT / "docs/other-trainers.md"
ROWS, EPOCHS = 49, 3  # On two ranks, one rank has one row more than its full batches hold.
WHOLE = ("parquet", "tensor", "wrapped", "combined")  # These give every row in each epoch.
KINDS = (*WHOLE, "mixture")
both_sizes = pytest.mark.parametrize("world_size", [1, 2])


@pytest.fixture
def directory(tmp_path):
    table = pa.table({"input_ids": range(ROWS)})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=10)
    return tmp_path


def make(kind, directory, shard="auto"):
    options = {"batch_size": 4, "shuffle": True, "shard": shard}
    parquet = partial(ParquetLoader, directory / "rows.parquet", **options)
    if kind == "parquet":
        return parquet()
    if kind == "wrapped":
        return LoaderAndCollation(parquet(), device="cpu")
    if kind == "tensor":
        return TensorLoader({"input_ids": torch.arange(ROWS)}, **options)
    if kind == "packed":
        documents = [[row] * (1 + row % 3) for row in range(ROWS)]
        packed = PackedLoader(TensorLoader({"input_ids": documents}, **options), 4, 2)
        return CombinedLoader([packed], "weighted", weights=[1], num_batches=5)
    low = TensorLoader({"input_ids": torch.arange(20)}, **options)
    children = {"low": low, "high": parquet(filters=[("input_ids", ">=", 20)])}
    if kind == "mixture":
        return CombinedLoader(children, "weighted", weights={"low": 1, "high": 2}, num_batches=7)
    return CombinedLoader(children, "weighted")


def collect_ids(batch):
    return getattr(batch, "batch", batch)["input_ids"].flatten().tolist()


def get_stop_steps(per_epoch):
    """Return the last step of an epoch, and an early and a late step of the next."""
    return per_epoch, per_epoch + 1, 2 * per_epoch - 1


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, input_ids, **ignored):
        self.seen.append(input_ids.flatten().tolist())
        return {"loss": super().forward(input_ids.reshape(-1, 1) / ROWS).square().mean()}


def from_page(name):
    blocks = (block[2] for block in run_markdown.BLOCK.finditer(PAGE.read_text("utf-8")))
    defined = {"lightning": lightning}
    exec(next(code for code in blocks if f"class {name}(" in code), defined)
    return defined[name]


def run_quietly(job, directory, *args):
    warnings.simplefilter("ignore")
    gc.freeze()  # The trainers collect garbage, which would traverse all modules.
    os.chdir(directory)
    return job(directory, *args)


def check(world_size, job, directory, kinds):
    ranks = run_ranks(world_size, run_quietly, job, directory, kinds)
    for kind in kinds:
        for rank, results in enumerate(ranks):
            uninterrupted, resumed = results[kind]
            reference = make(kind, directory, (rank, world_size))
            assert uninterrupted == [
                collect_ids(batch) for _ in range(EPOCHS) for batch in reference
            ], kind
            assert len(resumed) >= 3
            for step, rest in resumed:
                assert rest == uninterrupted[step:], (kind, rank, step)
        if kind in WHOLE:
            first_epochs = (results[kind][0][: len(reference)] for results in ranks)
            assert sorted(chain(*chain(*first_epochs))) == list(range(ROWS))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**getattr(batch, "batch", batch))["loss"]

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def run_with_lightning(directory, kinds):
    world_size = int(os.environ["WORLD_SIZE"])
    os.environ["TORCHELASTIC_RUN_ID"] = "test"  # As under torchrun.
    os.environ |= {"GROUP_RANK": "0", "LOCAL_WORLD_SIZE": str(world_size)}

    def fit(kind, checkpoint=None, callbacks=()):
        module, loader = Module(), make(kind, directory)
        data = [loader, make(kind, directory)] if kind in WHOLE else [loader]
        if kind == "packed":  # The plain mixture finds its position without the data module.
            data = [from_page("Data")(loader)]
        lightning.Trainer(
            accelerator="cpu",
            devices=world_size,
            max_epochs=EPOCHS,
            limit_val_batches=1.0 if kind in WHOLE else 0,
            logger=False,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, *data, ckpt_path=checkpoint)
        return module.model.seen

    results = {}
    for kind in kinds:
        keep = partial(ModelCheckpoint, directory / kind, save_top_k=-1)
        saves = [keep("{step}", every_n_train_steps=1), keep("end-{step}", every_n_epochs=1)]
        uninterrupted = fit(kind, callbacks=saves)
        per_epoch = len(uninterrupted) // EPOCHS
        files = [(step, f"step={step}") for step in get_stop_steps(per_epoch)]
        files.append((2 * per_epoch, f"end-step={2 * per_epoch}"))
        results[kind] = (
            uninterrupted,
            [(n, fit(kind, directory / kind / f"{x}.ckpt")) for n, x in files],
        )
    return results


@both_sizes
def test_lightning_resumes_exactly(world_size, directory):
    check(
        world_size, run_with_lightning, directory, KINDS if world_size > 1 else (*KINDS, "packed")
    )


def hide_length(kind, directory):
    documents = [[row] * (1 + row % 3) for row in range(ROWS)]
    rows = TensorLoader({"input_ids": documents}, 4, shuffle=True)
    loader = BucketedLoader(rows, 8) if kind == "bucketed" else PackedLoader(rows, 4, 2)
    return CombinedLoader(loader) if kind == "combined" else loader


def run_lightning_with_prefetching(directory, kind):
    def fit(checkpoint=None, save=None, **options):
        module, quiet = Module(), {"enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            logger=False,
            callbacks=save,
            enable_checkpointing=bool(save),
            **quiet | options,
        ).fit(
            module, hide_length(kind, directory), hide_length(kind, directory), ckpt_path=checkpoint
        )
        return module.model.seen

    keep = partial(ModelCheckpoint, directory, save_top_k=-1)
    if kind == "combined":
        with pytest.warns(UserWarning, match="cannot be resumed"):
            fit(save=[keep("ahead-{step}", every_n_train_steps=20)])
    with pytest.raises(RuntimeError, match=r"one batch ahead.*limit_train_batches=N"):
        fit(directory / "ahead-step=20.ckpt" if kind == "combined" else None)

    saves = [keep("{step}", every_n_train_steps=1), keep("end-{step}", every_n_epochs=1)]
    uninterrupted, reference = fit(save=saves, limit_train_batches=4), hide_length(kind, directory)
    assert uninterrupted == [
        collect_ids(batch) for _ in range(EPOCHS) for batch in islice(reference, 4)
    ]
    for step, name in [(4, "step=4"), (6, "step=6"), (8, "end-step=8")]:
        assert fit(directory / f"{name}.ckpt", limit_train_batches=4) == uninterrupted[step:], name


@pytest.mark.parametrize("kind", ["packed", "bucketed", "combined"])
def test_lightning_never_silently_loses_batches_of_unsized_loader(kind, directory):
    assert run_forked(run_quietly, run_lightning_with_prefetching, directory, kind) == 0


def run_lightning_with_new_file(directory):
    def fit(checkpoint=None):
        module, save = Module(), ModelCheckpoint(directory, "{step}", every_n_train_steps=20)
        options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
        loader = ParquetLoader(directory / "*.parquet", 4, shuffle=True)
        trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=save, **options)
        trainer.fit(module, loader, ckpt_path=checkpoint)
        return module.model.seen

    uninterrupted = fit()
    os.utime(directory / "rows.parquet", (0, 0))
    pq.write_table(pa.table({"input_ids": [1, None]}), directory / "new.parquet")
    assert fit(directory / "step=20.ckpt") == uninterrupted[20:]
    with pytest.raises(ValueError, match="has nulls"):
        fit()


def test_lightning_resumes_beside_a_new_file_that_does_not_fit(directory):
    assert run_forked(run_quietly, run_lightning_with_new_file, directory) == 0


def run_with_accelerate(directory, kinds):
    def train(kind, step=0):
        accelerator, model, loader = Accelerator(cpu=True), Model(), make(kind, directory)
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        accelerator.register_for_checkpointing(loader)
        if step:
            accelerator.load_state(directory / kind / str(step))
        while step + len(model.seen) < EPOCHS * len(loader):
            for batch in loader:
                accelerator.backward(prepared(**getattr(batch, "batch", batch))["loss"])
                optimizer.step()
                optimizer.zero_grad()
                if not step and len(model.seen) in get_stop_steps(len(loader)):
                    accelerator.save_state(directory / kind / str(len(model.seen)))
        accelerator.wait_for_everyone()
        return model.seen

    return resume_from_stop_steps(train, kinds)


def resume_from_stop_steps(train, kinds):
    uninterrupted = {kind: train(kind) for kind in kinds}
    return {
        kind: (steps, [(step, train(kind, step)) for step in get_stop_steps(len(steps) // EPOCHS)])
        for kind, steps in uninterrupted.items()
    }


@both_sizes
def test_accelerate_resumes_exactly(world_size, directory):
    check(world_size, run_with_accelerate, directory, KINDS)


def create_arguments(directory, **options):
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    return TrainingArguments(str(directory), num_train_epochs=EPOCHS, **quiet, **options)


class SaveAtStopSteps(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **others):
        control.should_save = state.global_step in get_stop_steps(len(train_dataloader))


def run_with_trainer(directory, kinds):
    def train(kind, step=0):
        model, settings = Model(), create_arguments(directory / kind, save_strategy="no")
        trainer = from_page("LoaderTrainer")(model, settings, train_dataset=make(kind, directory))
        if not step:
            trainer.add_callback(SaveAtStopSteps)
        trainer.train(str(directory / kind / f"checkpoint-{step}") if step else None)
        trainer.accelerator.wait_for_everyone()
        return model.seen

    return resume_from_stop_steps(train, kinds)


@both_sizes
def test_trainer_resumes_exactly(world_size, directory):
    check(world_size, run_with_trainer, directory, (*KINDS, "packed"))


class Hidden(IterableDataset):
    def __init__(self, directory):
        self.directory = directory

    def __iter__(self):
        return iter(make("parquet", self.directory))


def run_with_double_sharding(directory):
    accelerator, seen = Accelerator(cpu=True), {}
    for kind in "parquet", "tensor", "combined":
        with pytest.raises(RuntimeError, match=r"out of accelerator\.prepare.*shard=None"):
            list(accelerator.prepare(DataLoader(make(kind, directory), batch_size=None)))
        for dispatch in True, False:
            settings = create_arguments(
                directory, accelerator_config={"dispatch_batches": dispatch}
            )
            with pytest.raises(RuntimeError, match="get_train_dataloader"):
                Trainer(Model(), settings, train_dataset=make(kind, directory)).train()
    with pytest.raises(RuntimeError, match="shard those again"):
        list(accelerator.prepare(DataLoader(Hidden(directory), batch_size=None)))
    for kind in "parquet", "tensor":
        whole = DataLoader(make(kind, directory, shard=None), batch_size=None)
        seen[kind] = []
        for batch in Accelerator(cpu=True).prepare(whole):
            seen[kind] += collect_ids(batch)
            assert len(list(make("tensor", directory))) == 7  # As for validation in mid-epoch.
    for _ in Accelerator(cpu=True).prepare(DataLoader(range(2))):
        assert len(list(make("tensor", directory))) == 7
    return seen


def test_double_sharding_is_refused_and_hint_loses_no_row(directory):
    first, second = run_ranks(2, run_quietly, run_with_double_sharding, directory)
    for kind in first:
        assert set(first[kind] + second[kind]) == set(range(ROWS))
        assert len(first[kind] + second[kind]) == ROWS + 1  # Accelerate fills its last step.


def run_with_dcp(directory, kinds):
    dist.init_process_group("gloo")

    def train(kind, step=0):
        loader, seen = make(kind, directory), []
        state = {f"loader-{dist.get_rank()}" if kind == "packed" else "loader": loader}
        if step:
            dcp.load(state, checkpoint_id=directory / kind / str(step))
        while step + len(seen) < EPOCHS * len(loader):
            for batch in loader:
                seen.append(collect_ids(batch))
                if not step and len(seen) in get_stop_steps(len(loader)):
                    dcp.save(state, checkpoint_id=directory / kind / str(len(seen)))
        return seen

    return resume_from_stop_steps(train, kinds)


@both_sizes
def test_distributed_checkpoint_resumes_exactly(world_size, directory):
    check(world_size, run_with_dcp, directory, (*KINDS, "packed"))


def save_by_rank(directory):
    dist.init_process_group("gloo")
    seen = {}
    for kind in WHOLE:
        loader = make(kind, directory)
        seen[kind] = [row for batch in islice(loader, 3) for row in collect_ids(batch)]
        dcp.save({f"loader-{dist.get_rank()}": loader}, checkpoint_id=directory / kind)
    return seen


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_on_another_number_of_ranks(directory):
    first, second = run_ranks(2, run_quietly, save_by_rank, directory)
    for kind in WHOLE:
        loader = make(kind, directory)
        states = {f"loader-{rank}": loader.state_dict() for rank in range(2)}
        dcp.load(states, checkpoint_id=directory / kind)
        loader.load_sharded_state(list(states.values()))
        rest = [row for batch in loader for row in collect_ids(batch)]
        assert sorted(first[kind] + second[kind] + rest) == list(range(ROWS)), kind


def run_page(directory, page):
    run_markdown.run(page)


def test_code_of_the_page_runs(directory):
    assert run_forked(run_quietly, run_page, directory, PAGE) == 0
