"""Models that are sharded with `fully_shard`, on real ranks over gloo."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from processes import run_on_ranks
from sharded import (
    CAN_SHARD,
    Tower,
    gather_full_state,
    get_mesh,
    get_rank_and_size,
    get_training_state,
    needs_sharding,
    shard,
    train,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from toys import HookCallback, SampleDataset, Trace, assert_equal, create_batches

from core_runner import EMACallback, Runner, init_distributed

pytestmark = pytest.mark.slow


class ManualStep(Runner):
    def handle_batch(self, batch):
        self.optimizer.zero_grad()
        loss = mse_loss(self.model(batch["features"]), batch["targets"])
        if self.is_train_loader:
            loss.backward()
            self.optimizer.step()


class Scaled(nn.Module):
    """A criterion with a parameter, which is not sharded."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return mse_loss(output * self.scale, target)


def run_uneven_shards(shape):
    """Global batches of 12 rows leave ranks with fewer microbatches in a step, or with none."""

    def run(model=None, rows=13, **options):
        size = 12 // get_rank_and_size()[1]
        loaders = {
            "train": DataLoader(SampleDataset(rows), size),
            "valid": DataLoader(SampleDataset(13), size),
        }
        metrics = {} if "runner" in options else {"mae": torchmetrics.MeanAbsoluteError()}
        runner = train(
            model or shard(Tower(), shape), loaders, num_epochs=2, metrics=metrics, **options
        )
        return get_training_state(runner) | {
            "metrics": runner.epoch_metrics,
            "norm": float(runner.grad_norm or 0),
        }

    model, criterion = shard(Tower(), shape), Scaled()
    with_criterion = run(
        model,
        optimizer=lambda parameters, lr: torch.optim.SGD([*parameters, criterion.scale], lr),
        criterion=criterion,
        clip_grad_norm=0.1,
        accumulate=2,
    )
    runs = {
        "with a criterion": with_criterion | {"scale": criterion.scale.detach()},
        "accumulated and clipped": run(rows=25, accumulate=3, clip_grad_norm=0.1),
    }
    if shape is None:  # The rest does not depend on the mesh.
        runs["recomputed"] = run(shard(Tower(recompute=True)), accumulate=2)
        runs["manual"] = run(runner=ManualStep())
        best = {"load_best_on_end": True, "minimize_valid_metric": False}
        runs["averaged"] = run(callbacks=[EMACallback(0.5)], **best)
    return runs


@pytest.mark.parametrize(("size", "shape"), [(3, None), (4, (2, 2))], ids=["FSDP", "HSDP"])
@needs_sharding
def test_sharded_ranks_match_one_process(size, shape):
    first, *others = run_on_ranks(size, run_uneven_shards, shape)
    expected = run_uneven_shards(None)
    for name, actual in first.items():
        torch.testing.assert_close(actual, expected[name], rtol=1e-4, atol=1e-5)
        for other in others:
            assert_equal(other[name]["model"], actual["model"])


def check_evaluation_keeps_model_sharded():
    def is_sharded(_=None):
        assert all(isinstance(each, DTensor) for each in model.parameters())

    model, trace = shard(Tower()), Trace()
    watch = HookCallback(
        loader_end=is_sharded, batch_end=lambda x: x.is_train_loader or is_sharded()
    )
    loaders = {"train": DataLoader(SampleDataset(4), 2), "valid": DataLoader(SampleDataset(5), 1)}
    runner = train(model, loaders, callbacks=[watch, trace])
    is_sharded()
    assert trace.ids("valid") == list(range(5))[get_rank_and_size()[0] :: 2]

    plain = Tower()
    plain.load_state_dict(gather_full_state(dict(model.state_dict())))
    [(features, targets)] = data = create_batches(3)
    expected = pytest.approx({"loss": mse_loss(plain(features), targets).item()})
    assert runner.evaluate_loader(data * get_rank_and_size()[0], divided=True) == expected
    is_sharded()
    for count in (0, 1):  # Rank 0 has fewer batches to score, or none.
        own = data * (count + 2 * get_rank_and_size()[0])
        outputs = [each["logits"] for each in runner.predict_loader(own, divide=False)]
        torch.testing.assert_close(outputs, [plain(features)] * len(own))
        is_sharded()


def check_mixed_precision():
    data = DataLoader(SampleDataset(16), 4)
    exact = get_training_state(train(shard(Tower()), data, torch.optim.SGD))["model"]
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for model in (shard(Tower()), shard(Tower(), mp_policy=policy)):
        weights = get_training_state(train(model, data, torch.optim.SGD, precision="bf16"))["model"]
        assert not torch.equal(weights["first.weight"], exact["first.weight"])
        torch.testing.assert_close(weights, exact, rtol=0, atol=1e-3)

    # fp16 skips the updates that overflow, and must do so on all ranks alike.
    options = {"precision": "fp16", "num_epochs": 3}
    runs = [
        get_training_state(train(x, data, torch.optim.SGD, **options))
        for x in (shard(Tower()), Tower())
    ]
    assert 0 < runs[0]["step"] < 6
    torch.testing.assert_close(*runs, rtol=0, atol=1e-3)


def train_with_unsharded_criterion():
    def run(model, precision, **options):
        criterion = Scaled()

        def create_optimizer(parameters, lr):
            return torch.optim.AdamW([criterion.scale, *parameters], lr, eps=0.1, **options)

        data = DataLoader(SampleDataset(32), 4)
        runner = train(model, data, create_optimizer, criterion=criterion, precision=precision)
        (group,) = runner.optimizer.param_groups
        assert group["params"][0] is criterion.scale
        assert runner.step
        return get_training_state(runner), criterion.scale.detach()

    for precision, options in [
        ("fp32", {"foreach": True}),
        ("fp32", {"fused": True}),
        ("fp16", {}),
    ]:
        actual, expected = (run(x, precision, **options) for x in (shard(Tower()), Tower()))
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


def check_replicas_start_equal():
    model = Tower()
    with torch.no_grad():
        model.first.weight += get_rank_and_size()[0]
    train(shard(model, (2, 1)), DataLoader(SampleDataset(4), 2))
    both = [None, None]
    dist.all_gather_object(both, model.first.weight.to_local())
    assert_equal(*both)


def check_refusals():
    warnings.simplefilter("ignore")  # torch has deprecated some of what is refused.
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def refused(model, message, kind=NotImplementedError, **options):
        with pytest.raises(kind, match=message):
            train(
                model, create_batches(2), divided="train", callbacks=[trace := Trace()], **options
            )
        assert not any(event[0] == "step_end" for event in trace.events)

    init_distributed("cpu")
    refused(
        Tower(),
        "ZeroRedundancyOptimizer",
        optimizer=lambda parameters, lr: ZeroRedundancyOptimizer(
            parameters, torch.optim.SGD, lr=lr
        ),
    )
    refused(FullyShardedDataParallel(Tower(), device_id=torch.device("cpu")), "FSDP1")
    refused(parallelize_module(Tower(), get_mesh(), {"first": ColwiseParallel()}), "tensor or pipe")
    refused(fully_shard(Tower(), mesh=get_mesh((2, 1))["shard"]), "mesh of all 2 ranks")
    refused(nn.Linear(4, 1 + get_rank_and_size()[0]), "models differ")
    refused(fully_shard(nn.Embedding(4, 4, sparse=True), mesh=get_mesh()), "sparse=False")
    partly = Tower()
    fully_shard(partly.middle, mesh=get_mesh())
    refused(partly, "first.weight is trained but not sharded", ValueError)
    with torch.device("meta"):
        empty = Tower()
    refused(shard(empty), "to_empty", ValueError)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda: "cpu:nccl")
        refused(nn.Embedding(4, 4, sparse=True), "NCCL cannot reduce.*sparse=False")


def run_checks():
    for check in (
        check_evaluation_keeps_model_sharded,
        check_mixed_precision,
        train_with_unsharded_criterion,
        check_replicas_start_equal,
        check_refusals,
    ):
        check()


@needs_sharding
def test_checks_pass_on_two_sharded_ranks():
    run_on_ranks(2, run_checks)


def train_with_old_torch():
    model = shard(Tower())
    if CAN_SHARD:
        torch.__version__ = torch.torch_version.TorchVersion("2.6.0")
    with pytest.raises(NotImplementedError, match=r"needs torch 2\.7 or later, not 2\.6"):
        train(model, create_batches(2), divided="train")


def test_sharding_on_torch_2_6_raises():
    run_on_ranks(1, train_with_old_torch)
