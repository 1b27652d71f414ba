"""A compiled run has the same results as an eager run."""

from collections import namedtuple
from functools import partial

import pytest
import torch
from compiling import (
    _kernels,  # noqa: F401
    assert_matches_eager,
    capture_messages,
    clear_kernel_caches,
)
from torch import nn, optim
from toys import HookCallback, create_batches, create_linear_model, create_rows, fit

from core_runner import Runner, SupervisedRunner

Ragged = namedtuple("Ragged", "values offsets")


class Tied(nn.Module):
    """It has batch norm, dropout, tied weights, an unused layer, and two weights that are added."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.norm, self.unused = nn.BatchNorm1d(4), nn.Linear(1, 1)
        self.left, self.right = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.first(x)), 0.2, self.training)
        return (self.second(x.tanh()) * (self.left + self.right)).sum(1, keepdim=True)


def train_tied(**options):
    model = Tied()
    groups = [
        {"params": [model.first.weight, model.left, model.right], "weight_decay": 0.1},
        {"params": [*model.norm.parameters(), *model.unused.parameters()], "lr": 0.003},
    ]
    loaders = {"train": create_batches(6, 6, 3), "valid": create_batches(5, 2, seed=1)}
    options = {"clip_grad_norm": 0.5, "num_epochs": 2, **options}
    return fit(loaders, model=model, optimizer=optim.AdamW(groups, lr=0.01), **options)


def test_cuda_graph_has_no_effect_on_the_cpu():
    assert_matches_eager(lambda **options: train_tied(cuda_graph=options["compile"], **options))


def test_whole_step_is_one_kernel(kernels):
    seen = []

    def record(runner):
        gradient = runner.model.left.grad.clone()
        seen.append((torch.tensor(runner.grad_norm), gradient, runner.output["logits"].detach()))

    assert_matches_eager(partial(train_tied, callbacks=[HookCallback(step_end=record)]))
    torch.testing.assert_close(seen[6:], seen[:6])
    assert len(kernels) == 2  # Training and evaluation. The short batches need no more.


def test_step_end_callback_does_not_change_kernel(kernels):
    fit(compile=True)
    clear_kernel_caches()
    fit(compile=True, callbacks=[HookCallback(step_end=lambda _: None)])
    without_callback, with_callback = kernels
    assert without_callback.code == with_callback.code


def _compute_gradient_factor(optimizer):
    gradient = optimizer.param_groups[0]["params"][0].grad
    return 1 if gradient is None else 1 / (1 + gradient.norm().item())


class GradientScheduler(optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [0.1 * _compute_gradient_factor(self.optimizer)]


@pytest.mark.parametrize(
    "create_scheduler",
    [
        GradientScheduler,
        lambda x: optim.lr_scheduler.ChainedScheduler([GradientScheduler(x)]),
        lambda x: optim.lr_scheduler.LambdaLR(x, lambda _: _compute_gradient_factor(x)),
    ],
    ids=["subclass", "nested", "function"],
)
def test_custom_scheduler_reads_gradients_of_fused_update(create_scheduler):
    def train(**options):
        model = create_linear_model()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        options |= {"scheduler": create_scheduler(optimizer), "scheduler_interval": "step"}
        return fit(model=model, optimizer=optimizer, **options)

    assert_matches_eager(train)


def test_fused_update_accumulates_gradients_of_parameters_outside_optimizer():
    def train(**options):
        model = create_linear_model()
        optimizer, bias_optimizer = optim.SGD([model.weight], 0.1), optim.SGD([model.bias], 0.01)
        callback = HookCallback(loader_end=lambda _: bias_optimizer.step())
        return fit(model=model, optimizer=optimizer, callbacks=[callback], **options)

    assert_matches_eager(train)


def test_accumulation_with_metrics_and_gradient_callback_matches_eager():
    def change_gradient(runner):
        if runner.is_train_loader:
            runner.model.left.grad *= 3
            runner.batch_metrics["weight"] = runner.model.left.sum()

    metrics = {"error": lambda output, target: (output - target).abs()}
    callbacks = [HookCallback(batch_end=change_gradient)]
    assert_matches_eager(partial(train_tied, accumulate=2, metrics=metrics, callbacks=callbacks))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_matches_eager(precision):
    class Mixed(nn.Linear):
        def forward(self, x):
            low = super().forward(x)
            with torch.autocast("cpu", enabled=False):
                return low, x @ self.weight.T

    def train(**options):
        torch.manual_seed(0)
        return fit(
            create_batches(*[4] * 8),
            model=Mixed(4, 1),
            runner=SupervisedRunner(device="cpu", output_key=["low", "full"]),
            criterion=lambda output, target: (
                (output["low"] + output["full"] - target).square().mean()
            ),
            callbacks=[
                HookCallback(
                    step_end=lambda x: types.add(tuple(y.dtype for y in x.output.values()))
                )
            ],
            precision=precision,
            **options,
        )

    types = set()
    runner, _ = assert_matches_eager(train)
    assert types == {(torch.bfloat16 if precision == "bf16" else torch.float16, torch.float32)}
    assert runner.step > 2


@pytest.mark.real_kernels
def test_update_rules_match_torch_optimizers():
    factories = [
        partial(optim.SGD, weight_decay=0.1),
        partial(optim.SGD, momentum=0.9, dampening=0.3, maximize=True),
        partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(optim.Adam, weight_decay=0.1, betas=(0.8, 0.5), amsgrad=True, eps=0.1),
        partial(optim.Adam, maximize=True, fused=True),
        partial(optim.AdamW, weight_decay=0.3, amsgrad=True),
        partial(optim.Adagrad, lr_decay=0.2, weight_decay=0.1, initial_accumulator_value=0.5),
    ]

    class Mean(nn.Module):
        def forward(self, x):
            return x @ torch.stack([self.parts[i] for i in range(len(factories))]).mean(0)

    def train(**options):
        model = Mean()
        model.parts = nn.ParameterList(create_rows(4, seed)[1] for seed in range(len(factories)))
        optimizers = [
            factory([each], lr=0.1) for factory, each in zip(factories, model.parts, strict=True)
        ]
        return fit(model=model, optimizer=optimizers, num_epochs=2, **options)

    assert_matches_eager(train)


def test_custom_handle_batch_with_mixed_metrics_is_one_kernel(kernels):
    class CustomRunner(Runner):
        def handle_batch(self, batch):
            self.output = self.model(batch[0])
            loss = (self.output - batch[1]).square().mean()
            self.batch_metrics.update(
                bias=self.model.bias, row=self.model.weight[0, 0], number=loss.item(), half=0.5
            )
            return loss

    assert_matches_eager(lambda **options: fit(runner=CustomRunner(device="cpu"), **options))
    assert len(kernels) == 1


def test_weighted_classes_with_ignored_labels_match_eager():
    labels = torch.tensor([0, -100, -100, -100, 1, 2, 0, 1, -100, -100, -100, -100, 2, 1, 0, 0])
    data = list(zip(create_rows(16)[0].split(4), labels.split(4), strict=True))

    def train(**options):
        torch.manual_seed(0)
        criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
        return fit(data, model=nn.Linear(4, 3), criterion=criterion, accumulate=2, **options)

    assert_matches_eager(train)


def test_row_weights_and_empty_batches_match_eager():
    def train(**options):
        data = [
            (x, y, torch.arange(4.0) * i) for i, (x, y) in enumerate(create_batches(4, 4, 4, 4, 4))
        ]
        data = [data[i] for i in (1, 0, 2, 3, 0, 4)]
        return fit(data, runner=SupervisedRunner(device="cpu", weight_key="weight"), **options)

    assert_matches_eager(train)
    assert_matches_eager(partial(train, accumulate=2))


class Bags(nn.Module):
    def __init__(self, *, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.bags = nn.EmbeddingBag(9, 2, include_last_offset=True, sparse=sparse)
        self.firsts = nn.Embedding(9, 2, sparse=sparse, padding_idx=0)
        self.head = nn.Linear(2, 1)

    def forward(self, lists):
        first = self.firsts(lists.values[lists.offsets[:-1]]).relu_()
        return self.head(self.bags(lists.values, lists.offsets) + first)


def generate_ragged_batches(*sizes):
    generator = torch.Generator().manual_seed(0)
    for size in sizes:
        lengths = torch.randint(3, 9, (size,), generator=generator)
        offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
        values = torch.randint(9, (offsets[-1],), generator=generator)
        yield {"features": Ragged(values, offsets), "targets": create_rows(size)[1]}


@pytest.mark.real_kernels
@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 specializes EmbeddingBag's sizes")
def test_ragged_batches_share_one_kernel(kernels):
    data = list(generate_ragged_batches(*range(6, 15)))
    assert_matches_eager(lambda **options: fit(data, model=Bags(sparse=False), **options))
    assert len(kernels) == 1


def test_sparse_gradients_leave_only_their_update_eager(kernels):
    def train(**options):
        model = Bags(sparse=True)
        tables = optim.SGD([model.bags.weight, model.firsts.weight], lr=0.1)
        optimizers = [tables, optim.Adam(model.head.parameters())]
        data = list(generate_ragged_batches(6, 7, 8))
        return fit(data, model=model, optimizer=optimizers, clip_grad_norm=0.1, **options)

    assert_matches_eager(train, eager=["SGD stays eager: a parameter or its gradient is sparse"])
    assert len(kernels) == 2


def test_other_optimizers_and_hooks_stay_eager(kernels):
    def train(**options):
        model = create_linear_model()
        hooked = optim.SGD([model.bias], lr=0.1)
        hooked.register_step_pre_hook(lambda *_: model.bias.grad.mul_(2) is None or None)
        optimizers = [optim.RMSprop([model.weight]), hooked]
        return fit(model=model, optimizer=optimizers, clip_grad_norm=0.1, **options)

    assert_matches_eager(train, eager=["RMSprop stays eager", "SGD stays eager: its step has a"])
    assert len(kernels) == 2  # The gradients, and clipping.


def test_manual_optimization_stays_eager():
    class ManualRunner(Runner):
        def handle_batch(self, batch):
            self.optimizer.zero_grad()
            self.model(batch[0]).square().mean().backward()
            self.optimizer.step()

    def train(**options):
        return fit(runner=ManualRunner(device="cpu"), **options)

    assert_matches_eager(train, eager=["the training step stays eager"])


def test_evaluation_and_prediction_are_compiled_after_compiled_run(kernels):
    runner, expected = assert_matches_eager(fit)
    data = create_batches(3, 2)
    results, messages = capture_messages(
        lambda: [
            (x.evaluate_loader(data), list(x.predict_loader(data)), x.predict_batch(data[0]))
            for x in (runner, expected)
        ]
    )
    torch.testing.assert_close(*results)
    assert not messages
    assert len(kernels) == 3
