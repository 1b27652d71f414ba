"""Accumulation, ranks and validation must equal one large batch."""

import math
import os
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import run_on_ranks
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from toys import HookCallback, assert_equal, create_batches, create_linear_model, fit, stop_at

from core_runner import Runner, SupervisedRunner

CLASSES = 3
WEIGHT = torch.tensor([0.2, 1.0, 3.0])


def create_class_targets(*shape, ignored=-100):
    return torch.randint(CLASSES, shape).masked_fill(torch.rand(shape) < 0.4, ignored)


def create_probability_targets(rows, length):
    return torch.rand(rows, CLASSES, length).softmax(1)


def create_sign_targets(rows, length):
    return torch.randn(rows, CLASSES, length).sign()


def compute_token_loss(logits):
    return logits.transpose(1, 2).flatten(0, 1)


class Flattening(nn.CrossEntropyLoss):
    def forward(self, logits, labels):
        return super().forward(compute_token_loss(logits), labels.flatten())


def compute_shifted_loss(logits, labels):
    return functional.cross_entropy(logits[..., :-1], labels[:, 1:], WEIGHT, ignore_index=-1)


# Each criterion, and the factory of its targets for logits of shape (rows, CLASSES, length).
TORCHS = {
    "cross entropy": (nn.CrossEntropyLoss(), create_class_targets),
    "class weights": (nn.CrossEntropyLoss(WEIGHT), create_class_targets),
    "smoothing": (
        nn.CrossEntropyLoss(WEIGHT, ignore_index=1, label_smoothing=0.2),
        partial(create_class_targets, ignored=1),
    ),
    "probabilities": (nn.CrossEntropyLoss(WEIGHT), create_probability_targets),
    "nll": (nn.NLLLoss(WEIGHT, ignore_index=7), partial(create_class_targets, ignored=7)),
    "function": (functional.cross_entropy, create_class_targets),
    "partial": (
        partial(functional.cross_entropy, ignore_index=0),
        partial(create_class_targets, ignored=0),
    ),
    "mse": (nn.MSELoss(), create_probability_targets),
    "huber": (nn.HuberLoss(delta=0.3), create_probability_targets),
    "bce": (nn.BCEWithLogitsLoss(pos_weight=WEIGHT[:, None]), create_probability_targets),
    "soft margin": (nn.SoftMarginLoss(), create_sign_targets),
    "batchmean": (nn.KLDivLoss(reduction="batchmean"), create_probability_targets),
}
WRAPPED = {
    "subclass": (Flattening(WEIGHT), create_class_targets),
    "lambda": (
        lambda x, y: 2 * functional.cross_entropy(compute_token_loss(x), y.view(-1)),
        create_class_targets,
    ),
    "twice": (
        lambda x, y: sum(functional.nll_loss(z, y, WEIGHT) for z in (x, x.tanh())),
        create_class_targets,
    ),
    "shifting": (compute_shifted_loss, partial(create_class_targets, ignored=-1)),
    "flat mse": (
        lambda x, y: functional.mse_loss(x.flatten(), y.flatten()),
        create_probability_targets,
    ),
    "scaled": (lambda x, y: functional.mse_loss(x, y * 2), create_probability_targets),
}


def compute_masked_token_loss(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none")


each_mapped = torch.vmap(functional.cross_entropy)


def compute_clamped_loss(logits, labels):
    mask = (labels[:, 1:] != -100).float()
    return (compute_masked_token_loss(logits, labels)[:, 1:] * mask).sum() / mask.sum().clamp(min=1)


def compute_loss_per_row(logits, targets):
    rows = zip(logits, targets, strict=True)
    return torch.stack([functional.mse_loss(x[y > 0.3], y[y > 0.3]) for x, y in rows]).mean()


def compute_loss_beside_metric(logits, labels):
    functional.mse_loss(logits, torch.ones_like(logits))
    return functional.cross_entropy(logits, labels)


def add_in_place(logits, labels):
    loss = functional.cross_entropy(logits, labels, WEIGHT)
    loss += 0.3 * logits.square().mean()
    return loss + functional.cross_entropy(logits, labels) / 2


def sum_in_vector(logits, labels):
    losses = torch.zeros(2)
    losses[0] = functional.cross_entropy(logits, labels)
    losses[1] += functional.cross_entropy(-logits, labels)
    losses[0] *= 3
    return losses.sum()


def add_through_view(logits, labels):
    loss = torch.zeros(1)
    loss[0].add_(functional.cross_entropy(logits, labels))
    return loss.sum()


def sum_chunks(logits, labels):
    label_count = (labels >= 0).sum()
    chunks = zip(logits.split(1), labels.split(1), strict=True)
    return sum(compute_masked_token_loss(x, y).sum() / label_count for x, y in chunks)


HAND_MADE = {
    "normalized weights": (
        lambda x, y: (x.square() * (y**2 / (y**2).mean())).mean(),
        create_probability_targets,
    ),
    "sum in a vector": (sum_in_vector, create_class_targets),
    "added through a view": (add_through_view, create_class_targets),
    "chunks of one mean": (sum_chunks, create_class_targets),
    "constant, then count": (
        lambda x, y: compute_masked_token_loss(x, y).sum() / 3 / (y >= 0).sum(),
        create_class_targets,
    ),
    "numpy count": (
        lambda x, y: compute_masked_token_loss(x, y).sum() / (y.numpy() >= 0).sum(),
        create_class_targets,
    ),
    "division by keyword": (
        lambda x, y: torch.div(compute_masked_token_loss(x, y).sum(), other=(y >= 0).sum()),
        create_class_targets,
    ),
    "norm over a count": (
        lambda x, y: compute_masked_token_loss(x, y).norm() ** 2 / (y >= 0).sum(),
        create_class_targets,
    ),
    "own mean": (lambda x, y: (x - y).square().mean(), create_probability_targets),
    "own mean of a sum": (
        lambda x, y: (x - y).abs().sum() / 2 / y.numel(),
        create_probability_targets,
    ),
    "sum over labels": (
        lambda x, y: functional.cross_entropy(x, y, reduction="sum") / (y != -100).sum(),
        create_class_targets,
    ),
    "sum over rows": (
        lambda x, y: compute_masked_token_loss(x, y).sum() / len(y),
        create_class_targets,
    ),
    "clamped count": (compute_clamped_loss, create_class_targets),
    "weights": (lambda x, y: (x.square() * y).sum() / (y.sum() + 1e-8), create_probability_targets),
    "shares": (
        lambda x, y: (x.square() * (y.square() / y.square().sum())).sum(),
        create_probability_targets,
    ),
    "count as a number": (
        lambda x, y: compute_masked_token_loss(x, y).sum() / int((y >= 0).sum()),
        create_class_targets,
    ),
    "selected": (lambda x, y: compute_masked_token_loss(x, y)[y >= 0].mean(), create_class_targets),
    "indexed": (
        lambda x, y: compute_masked_token_loss(x, y)[(y >= 0).nonzero(as_tuple=True)].mean(),
        create_class_targets,
    ),
    "inverse": (
        lambda x, y: compute_masked_token_loss(x, y).sum() * (1 / (y >= 0).sum()),
        create_class_targets,
    ),
    "ratio of means": (
        lambda x, y: compute_masked_token_loss(x, y).mean() / (y >= 0).float().mean(),
        create_class_targets,
    ),
    "mean of column means": (
        lambda x, y: (x - y).square().mean(0).mean(),
        create_probability_targets,
    ),
    "two sums": (
        lambda x, y: (compute_masked_token_loss(x, y).sum() + x.sum()) / (y >= 0).sum(),
        create_class_targets,
    ),
    "row by row": (compute_loss_per_row, create_probability_targets),
    "vmap": (
        lambda x, y: each_mapped(compute_token_loss(x), y.flatten().relu()).mean(),
        create_class_targets,
    ),
    "vmap of rows": (lambda x, y: each_mapped(x.mT, y.relu()).mean(), create_class_targets),
    "beside a metric": (compute_loss_beside_metric, create_class_targets),
}


def compute_loss_beside_labels(loss_of):
    return lambda x, y: functional.cross_entropy(x, y) + loss_of(x[..., 0], x[..., 1], x[..., 2])


def compute_ctc_loss(*frames):
    ones = [1] * len(frames[0])
    return functional.ctc_loss(
        torch.stack(frames).log_softmax(2), torch.tensor(ones), [3] * len(ones), ones
    )


def mix_in_vector(logits, labels):
    losses = torch.zeros(2)
    losses[0] += functional.cross_entropy(logits, labels)
    losses[1] = logits.square().mean()
    losses[0] *= 3
    return losses.sum()


# The means in each of these losses have different item counts.
SUMS = {
    "ctc": compute_loss_beside_labels(compute_ctc_loss),
    "triplets": compute_loss_beside_labels(functional.triplet_margin_loss),
    "triplets by a distance": compute_loss_beside_labels(
        functional.triplet_margin_with_distance_loss
    ),
    "ranking": compute_loss_beside_labels(
        lambda a, b, c: functional.margin_ranking_loss(a, b, c.sign())
    ),
    "cosine": compute_loss_beside_labels(
        lambda a, b, _: functional.cosine_embedding_loss(a, b, a[:, 0].sign())
    ),
    "two losses": lambda x, y: (
        functional.cross_entropy(x, y) + functional.mse_loss(x, x.detach() * 2)
    ),
    "in place": add_in_place,
    "in a vector": mix_in_vector,
    "chunks and a mean": lambda x, y: sum_chunks(x, y) + x.square().mean(),
    "stacked": lambda x, y: torch.stack(
        [compute_clamped_loss(x, y), x.square().sum(1).mean()]
    ).sum(),
}


def mask_in_place(logits, labels):
    labels = labels.clone()
    labels[labels == 0] = -100
    return functional.cross_entropy(logits, labels)


def select_labels(logits, labels):
    kept = labels.flatten() >= 0
    return functional.cross_entropy(compute_token_loss(logits)[kept], labels.flatten()[kept])


def mask_through_view(logits, labels):
    masked = labels.clone()
    for index, row in enumerate(labels):
        masked[index][: int(row[-1].clamp(min=0))] = -100
    return functional.cross_entropy(logits, masked)


def mask_in_branch(logits, labels):
    if (labels == 0).any():
        labels = labels.masked_fill(labels == 0, -100)
    return functional.cross_entropy(logits, labels) if (labels >= 0).any() else logits.sum() * 0


# Their counts cannot be read from the batch.
COUNTED_LATE = {
    "masking through a view": (mask_through_view, create_class_targets),
    "masking in a branch": (mask_in_branch, create_class_targets),
    "masking in place": (mask_in_place, create_class_targets),
    "masking": (
        lambda x, y: functional.nll_loss(x, y.masked_fill(y == 0, -100), WEIGHT),
        create_class_targets,
    ),
    "selecting": (select_labels, create_class_targets),
    "selecting values": (
        lambda x, y: functional.l1_loss(x[y > 0.3], y[y > 0.3]),
        create_probability_targets,
    ),
    "float labels": (
        lambda x, y: functional.cross_entropy(x, y.long(), WEIGHT),
        lambda *shape: create_class_targets(*shape).float(),
    ),
    "own weights": (
        lambda x, y: functional.l1_loss(x, y, weight=y.square()),
        create_probability_targets,
    ),
}
LOSSES = TORCHS | WRAPPED | HAND_MADE | COUNTED_LATE


def create_tagger():
    torch.manual_seed(0)
    return nn.Conv1d(2, CLASSES, 1)


def create_tagged_batches(make_targets, sizes, seed=0, length=4):
    torch.manual_seed(seed)
    return [
        {
            "features": torch.randn(n, 2, length),
            "targets": make_targets(n, length),
            "w": torch.rand(n) * 3,
        }
        for n in sizes
    ]


def concatenate_batches(data):
    return {key: torch.cat([batch[key] for batch in data]) for key in data[0]}


class CustomLoss(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.inner, self.criterion = create_tagger(), criterion

    def forward(self, batch):
        return self.criterion(self.inner(batch["features"]), batch["targets"])


def run_one_step(data, criterion, *, own=False, runner=None, **options):
    """Return the weights after a step on all data, and the losses before and after it."""
    runner = fit(
        {"train": data, "valid": data},
        runner=Runner() if own else runner,
        model=CustomLoss(criterion) if own else create_tagger(),
        criterion=None if own else criterion,
        **{"accumulate": len(data), **options},
    )
    losses = [torch.tensor(x["loss"]) for x in runner.epoch_metrics.values()]
    return [*(x.detach() for x in runner.model.parameters()), *losses]


def run_reference_step(loss_of):
    model = create_tagger()
    before = loss_of(model)
    before.backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    return [x.detach() for x in (*model.parameters(), before, loss_of(model))]


def apply_to_batch(data, criterion):
    whole = concatenate_batches(data)
    return run_reference_step(lambda model: criterion(model(whole["features"]), whole["targets"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
@settings(derandomize=True, max_examples=6, deadline=None, database=None)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(0, 99), st.booleans())
def test_batches_equal_one_large_batch(name, sizes, seed, own):
    criterion, make_targets = LOSSES[name]
    data = create_tagged_batches(make_targets, sizes, seed)
    torch.testing.assert_close(
        run_one_step(data, criterion, own=own), apply_to_batch(data, criterion)
    )


@pytest.mark.parametrize(
    "name",
    ["mse", "bce", "flat mse", "scaled", "probabilities", "cross entropy", "own mean"],
)
def test_batches_of_different_lengths_count_by_their_elements(name):
    criterion, make_targets = LOSSES[name]
    data = [create_tagged_batches(make_targets, [2], length=length)[0] for length in (1, 9)]
    whole = {key: torch.cat([x[key] for x in data], -1) for key in ("features", "targets")}
    torch.testing.assert_close(run_one_step(data, criterion), apply_to_batch([whole], criterion))


@pytest.mark.parametrize("function", [functional.mse_loss, functional.l1_loss])
def test_elementwise_weights_equal_one_large_batch(function):
    def loss_of(model, batch):
        weight = batch["w"].view(-1, 1, 1).expand_as(batch["targets"])
        return function(model(batch["features"]), batch["targets"], weight=weight)

    class Own(SupervisedRunner):
        def handle_batch(self, batch):
            return loss_of(self.model, batch)

    data = create_tagged_batches(create_probability_targets, [3, 1, 2])
    expected = run_reference_step(partial(loss_of, batch=concatenate_batches(data)))
    torch.testing.assert_close(run_one_step(data, None, runner=Own()), expected)


def create_batches_with_empty_one():
    data = create_tagged_batches(create_class_targets, [3, 1, 2, 2])
    data[0]["targets"].fill_(-100)
    return data


def compute_masked_mean(logits, labels):
    mask = labels != -100
    return (logits.square().sum(1) * mask).sum() / mask.sum()


class Masked(SupervisedRunner):
    def count_items(self, batch):
        return (batch["targets"] != -100).sum() / 10  # Fractions count.


def test_batch_without_items_adds_nothing():
    data = create_batches_with_empty_one()
    actual = run_one_step(data, compute_masked_mean, runner=Masked())
    torch.testing.assert_close(actual, apply_to_batch(data, compute_masked_mean))


def compute_loss_per_positive(logits, targets):
    total = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    return total / targets.sum().clamp(min=1)


def compute_penalized_loss_per_positive(logits, targets):
    return compute_loss_per_positive(logits, targets) + logits.square().mean()


@pytest.mark.parametrize(
    ("criterion", "accumulate"),
    [
        (compute_loss_per_positive, 1),
        (compute_loss_per_positive, 3),
        (compute_penalized_loss_per_positive, 1),
    ],
)
def test_batch_of_pure_background_is_trained_on(criterion, accumulate):
    data = create_tagged_batches(lambda *shape: create_sign_targets(*shape).relu(), [3, 2, 2])
    data[0]["targets"].zero_()
    data[2]["targets"].zero_()
    model = fit(data, model=create_tagger(), criterion=criterion, accumulate=accumulate).model
    steps = data if accumulate == 1 else [concatenate_batches(data)]
    expected = fit(steps, runner=Rows(), model=create_tagger(), criterion=criterion).model
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "create_zero",
    [
        lambda x: x.sum() * 0,
        lambda x: 0.0 * x.mean(),
        lambda x: torch.zeros((), requires_grad=True),
    ],
)
def test_branch_that_returns_literal_zero_has_no_items(create_zero):
    def criterion(logits, labels):
        return compute_masked_mean(logits, labels) if (labels >= 0).any() else create_zero(logits)

    data = create_batches_with_empty_one()
    torch.testing.assert_close(
        run_one_step(data, criterion), apply_to_batch(data, compute_masked_mean)
    )


def test_step_without_items_leaves_weights_finite():
    data = create_batches_with_empty_one()
    actual = run_one_step(data[:2], compute_masked_mean, runner=Masked(), accumulate=1)
    torch.testing.assert_close(actual, apply_to_batch(data[1:2], compute_masked_mean))


@pytest.mark.parametrize("count", [-1, math.nan])
def test_invalid_count_raises(count):
    runner = SupervisedRunner()
    runner.count_items = lambda _: count
    with pytest.raises(ValueError, match=f"count_items returned {count}"):
        fit(runner=runner)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_weights_at_end_of_run_raise(value):
    model = create_linear_model()
    model.bias.register_hook(lambda gradient: gradient + value)
    with pytest.raises(FloatingPointError, match="bias"):
        fit(create_batches(4), model=model)


def test_initially_infinite_parameter_is_accepted():
    model = create_linear_model()
    model.mask = nn.Parameter(torch.tensor([0, -math.inf, math.inf]))
    assert fit(model=model).step == 4


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_sum_of_means_is_refused_under_accumulation_and_exact_in_evaluation(name, own):
    data, criterion = create_tagged_batches(create_class_targets, [3, 2, 4]), SUMS[name]
    with pytest.raises(ValueError, match=r"(?s)accumulate=3.*loss_key=\[.*def count_items"):
        run_one_step(data, criterion, own=own, callbacks=[HookCallback(step_end=pytest.fail)])
    runner = Runner(CustomLoss(criterion)) if own else SupervisedRunner(create_tagger())
    actual = runner.evaluate_loader(data, criterion=None if own else criterion)["loss"]
    assert actual == pytest.approx(apply_to_batch(data, criterion)[2].item())


def test_sum_of_means_with_proportional_shapes_is_verified_on_every_step():
    def criterion(logits, targets):
        return functional.mse_loss(logits, targets) + logits.sum((1, 2)).square().mean()

    data = create_tagged_batches(create_probability_targets, [3, 2, 4])
    torch.testing.assert_close(run_one_step(data, criterion), apply_to_batch(data, criterion))
    longer = create_tagged_batches(create_probability_targets, [3], length=5)
    with pytest.raises(ValueError, match="different item counts"):
        run_one_step(data + longer, criterion, accumulate=2)


def test_evaluation_weights_mean_that_only_some_batches_add():
    criterion = compute_loss_with_optional_mean
    data = create_tagged_batches(create_probability_targets, [3, 2, 4])
    data[1]["targets"][0] += 1
    actual = SupervisedRunner(create_tagger()).evaluate_loader(data, criterion=criterion)["loss"]
    assert actual == pytest.approx(apply_to_batch(data, criterion)[2].item())


def test_evaluation_of_sum_resumes_exactly(tmp_path):
    def train(**options):
        data = create_tagged_batches(create_class_targets, [3, 2, 4])
        options |= {"model": create_tagger(), "criterion": SUMS["stacked"]}
        return fit({"train": data, "valid": data}, **options).epoch_metrics

    stop = HookCallback(batch_end=lambda runner: runner.is_train_loader or runner.request_stop())
    train(logdir=tmp_path, callbacks=[stop])
    assert train(logdir=tmp_path, resume="auto") == train()


class Rows(SupervisedRunner):
    def count_items(self, batch):
        return len(batch["targets"])


@pytest.mark.parametrize(
    ("runner", "accumulate", "hint_count"),
    [(SupervisedRunner, 1, 0), (SupervisedRunner, 2, 1), (Rows, 2, 0)],
)
def test_measuring_is_reported_once(runner, accumulate, hint_count, capsys):
    options = {"runner": runner(), "accumulate": accumulate, "num_epochs": 2, "verbose": True}
    fit(
        create_tagged_batches(create_class_targets, [3, 2]),
        model=create_tagger(),
        criterion=select_labels,
        **options,
    )
    assert capsys.readouterr().out.count("override count_items") == hint_count


def test_number_of_means_does_not_change_weight_of_batch():
    def repeat_mean(logits, labels):
        repeat_count = len(labels)
        return sum(select_labels(logits, labels) for _ in range(repeat_count)) / repeat_count

    data = create_tagged_batches(create_class_targets, [3, 2])
    torch.testing.assert_close(
        run_one_step(data, repeat_mean)[:3], apply_to_batch(data, select_labels)[:3]
    )


def test_single_batch_steps_are_not_traced():
    watched = []

    def criterion(logits, labels):
        watched.append(torch.overrides.has_torch_function((logits,)))
        return select_labels(logits, labels)

    fit(
        create_tagged_batches(create_class_targets, [3, 2, 3]),
        runner=Runner(),
        model=CustomLoss(criterion),
    )
    assert watched == [False, False, False]


def test_untraced_cross_entropy_accepts_batch_without_labels():
    data, criterion = create_batches_with_empty_one(), nn.CrossEntropyLoss(WEIGHT)
    actual, expected = (run_one_step(data, criterion, own=x, accumulate=1) for x in (True, False))
    torch.testing.assert_close(actual, expected)


@pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"),
    reason="this torch version does not show whether a saved tensor is checkpointed",
)
def test_untraced_step_does_not_recompute_checkpointed_loss():
    calls = []

    def compute_loss(logits, labels):
        calls.append(None)
        return functional.cross_entropy(logits, labels)

    criterion = partial(checkpoint, compute_loss, use_reentrant=False)
    fit(
        create_tagged_batches(create_class_targets, [3]), model=create_tagger(), criterion=criterion
    )
    assert len(calls) == 2  # The forward pass, and its repetition for the backward pass.


def test_untraced_step_trains_on_labels_that_it_creates():
    class PseudoLabelling(SupervisedRunner):
        def handle_batch(self, batch):
            return self.criterion(self.model(batch["features"]), batch["targets"].clamp(min=0))

    data, criterion = create_batches_with_empty_one()[:1], nn.CrossEntropyLoss()
    expected = apply_to_batch(data, lambda x, y: criterion(x, y.clamp(min=0)))
    torch.testing.assert_close(run_one_step(data, criterion, runner=PseudoLabelling()), expected)


def test_python_number_from_batch_is_measured_as_count():
    class Counted(CustomLoss):
        def forward(self, batch):
            return (
                compute_masked_token_loss(self.inner(batch["features"]), batch["targets"]).sum()
                / batch["n"]
            )

    data = create_tagged_batches(create_class_targets, [3, 1, 2])
    data[0]["targets"].clamp_(min=0)  # Its count then equals its size.
    counted = [batch | {"n": int((batch["targets"] >= 0).sum())} for batch in data]
    model = fit(counted, runner=Runner(), model=Counted(None), accumulate=3).model
    torch.testing.assert_close(
        [*model.parameters()], apply_to_batch(data, functional.cross_entropy)[:2]
    )


def test_loss_that_couples_its_rows_counts_them():
    def dice(logits, targets):
        return -(logits.sigmoid() * targets).sum() / (logits.sigmoid().sum() + targets.sum())

    data = create_tagged_batches(create_probability_targets, [3, 1, 2])
    assert_equal(run_one_step(data, dice), run_one_step(data, dice, runner=Rows()))


class Checkpointed(CustomLoss):
    def forward(self, batch):
        logits = checkpoint(self.inner, batch["features"], use_reentrant=False)
        return self.criterion(logits, batch["targets"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # From torch's own tracing.
@pytest.mark.parametrize("part", ["model", "model in place", "layer", "criterion", "function"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_loss_in_compiled_code_equals_one_large_batch(part, is_declared):
    calls = []

    def backend(graph, _):
        return lambda *inputs: calls.append(None) or graph(*inputs)

    torch.compiler.reset()
    data, criterion = (
        create_tagged_batches(create_class_targets, [3, 1, 2]),
        nn.CrossEntropyLoss(WEIGHT),
    )
    compiled = partial(torch.compile, backend=backend)
    runner, model, given = Runner(), CustomLoss(criterion), None
    if part == "model":
        model = compiled(model)
    elif part == "model in place":
        model.compile(backend=backend)
    elif part == "layer":
        model = Checkpointed(criterion)
        model.inner = compiled(model.inner)
    elif part == "criterion":
        runner, model, given = SupervisedRunner(), create_tagger(), compiled(criterion)
    else:
        model = CustomLoss(compiled(lambda x, y: functional.cross_entropy(x, y, WEIGHT)))
    if is_declared:
        runner.count_items = lambda batch: WEIGHT[batch["targets"][batch["targets"] >= 0]].sum()
    loaders = {"train": data, "valid": data}
    runner = fit(loaders, runner=runner, model=model, criterion=given, accumulate=3)
    losses = [torch.tensor(x["loss"]) for x in runner.epoch_metrics.values()]
    torch.testing.assert_close([*model.parameters(), *losses], apply_to_batch(data, criterion))
    assert len(calls) >= 6 if is_declared else not calls


@pytest.mark.parametrize("masks_first_batch", [False, True])
def test_labels_masked_by_hook_are_not_counted(masks_first_batch):
    def mask(batch):
        return batch | {"targets": batch["targets"].masked_fill(batch["targets"] == 0, -100)}

    masking = HookCallback(batch_start=lambda runner: setattr(runner, "batch", mask(runner.batch)))
    data, criterion = create_tagged_batches(create_class_targets, [4, 1, 2]), nn.CrossEntropyLoss()
    if not masks_first_batch:
        data[0]["targets"].clamp_(min=1)
    expected = apply_to_batch(list(map(mask, data)), criterion)
    torch.testing.assert_close(run_one_step(data, criterion, callbacks=[masking]), expected)


def test_mask_counts_when_first_batch_is_unmasked():
    data = [(torch.randn(3, 2, 1), torch.tensor(y)[:, None]) for y in ([1, 2, 1], [0, 0, 1])]
    named = [{"features": x, "targets": y} for x, y in data]
    torch.testing.assert_close(
        run_one_step(data, mask_in_place), apply_to_batch(named, mask_in_place)
    )


@pytest.mark.filterwarnings("error")
def test_subclass_that_takes_its_own_mean_counts_rows():
    class Focal(nn.CrossEntropyLoss):
        def forward(self, logits, labels):
            losses = functional.cross_entropy(logits, labels, self.weight, reduction="none")
            return (losses * (1 - (-losses).exp())).mean()

    data = create_tagged_batches(lambda *shape: torch.randint(CLASSES, shape), [3, 1, 2])
    torch.testing.assert_close(
        run_one_step(data, Focal(WEIGHT)), apply_to_batch(data, Focal(WEIGHT))
    )


def test_broadcast_check_keeps_l1_loss_weight():
    class Counted(SupervisedRunner):
        def count_items(self, batch):
            return batch["targets"].sum()

    def criterion(output, target):
        return functional.l1_loss(output[:, 0], target, weight=target)

    batch = (torch.zeros(2, 1), torch.tensor([1.0, 3.0]))
    assert Counted(nn.Identity()).evaluate_loader([batch], criterion=criterion) == {"loss": 2.5}


@pytest.mark.parametrize("name", ["shifting", "masking"])
def test_measured_counts_resume_exactly(name, tmp_path):
    criterion, make_targets = LOSSES[name]

    def train(**options):
        data = create_tagged_batches(make_targets, [3, 1, 2, 4, 1, 3])
        runner = fit(data, model=create_tagger(), criterion=criterion, accumulate=2, **options)
        return runner.model.state_dict(), runner.epoch_metrics

    train(logdir=tmp_path, callbacks=[stop_at(1)])
    assert_equal(train(logdir=tmp_path, resume="auto"), train())


def compute_reference_weighted_loss(data, criterion):
    """Compute the weighted loss from each row's own mean and item count."""
    whole = concatenate_batches(data)

    def items(target):
        if target.is_floating_point():
            return 1.0  # Every row has the same number.
        options = getattr(criterion, "keywords", None) or vars(criterion)
        counted = target[target != options.get("ignore_index", -100)]
        weight = getattr(criterion, "weight", None)
        return len(counted) if weight is None else weight[counted].sum()

    def loss_of(model):
        rows = zip(model(whole["features"]), whole["targets"], whole["w"], strict=True)
        terms = [(criterion(x[None], y[None]), w * items(y)) for x, y, w in rows if items(y)]
        return sum(loss * share for loss, share in terms) / sum(share for _, share in terms)

    return run_reference_step(loss_of)


@pytest.mark.parametrize("name", [*TORCHS, "subclass"])
def test_sample_weights_apply_to_torch_losses(name):
    criterion, make_targets = LOSSES[name]
    data = create_tagged_batches(make_targets, [3, 1, 2])
    data[1]["w"].zero_()
    actual = run_one_step(data, criterion, runner=SupervisedRunner(weight_key="w"))
    torch.testing.assert_close(actual, compute_reference_weighted_loss(data, criterion))


@pytest.mark.parametrize("name", ["mse", "class weights"])
def test_sample_weights_allow_batch_without_rows(name):
    criterion, make_targets = LOSSES[name]
    data = create_tagged_batches(make_targets, [3, 0, 2])
    actual = run_one_step(data, criterion, runner=SupervisedRunner(weight_key="w"))
    torch.testing.assert_close(actual, compute_reference_weighted_loss(data, criterion))


def test_sample_weights_in_tuple_apply_to_per_row_loss():
    data = create_tagged_batches(create_probability_targets, [3, 1, 2])
    triples = [(x["features"], x["targets"], x["w"][:, None]) for x in data]
    actual = run_one_step(
        triples, lambda x, y: (x - y).square().mean((1, 2)), runner=SupervisedRunner(weight_key="w")
    )
    torch.testing.assert_close(actual, compute_reference_weighted_loss(data, nn.MSELoss()))


@pytest.mark.parametrize(
    ("weights", "criterion", "error", "message"),
    [
        (torch.tensor([1.0, -2.0]), nn.MSELoss(), ValueError, "weight of -2.0"),
        (torch.tensor([1.0, math.nan]), nn.MSELoss(), ValueError, "weight of nan"),
        (torch.ones(3), nn.MSELoss(), ValueError, r"2 rows, but it names \(3,\)"),
        (torch.ones(2), lambda x, y: (x - y).mean(), ValueError, "one loss for each of the 2"),
        (torch.ones(2), None, ValueError, "pass criterion"),
        (None, nn.MSELoss(), KeyError, "weight_key names 'w'"),
    ],
)
def test_invalid_sample_weights_raise(weights, criterion, error, message):
    batch = create_tagged_batches(create_probability_targets, [2])[0]
    batch = {key: x for key, x in (batch | {"w": weights}).items() if x is not None}
    with pytest.raises(error, match=message):
        run_one_step([batch], criterion, runner=SupervisedRunner(weight_key="w"))


def test_metric_from_step_hook_is_weighted_by_all_microbatches():
    note = HookCallback(step_end=lambda runner: runner.batch_metrics.update(x=runner.step))
    runner = fit(create_batches(1, 2, 4, 1), accumulate=2, callbacks=[note])
    assert runner.epoch_metrics["train"]["x"] == (1 * 3 + 2 * 5) / 8


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([create_linear_model(), create_linear_model()])

    def forward(self, batch):
        return functional.mse_loss(self.heads[batch["head"]](batch["x"]), batch["y"])


def train_heads(data, **options):
    model = TwoHeads()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    fit(data, runner=Runner(), model=model, optimizer=optimizer, **options)
    return model.state_dict()


def compute_loss_with_optional_mean(logits, targets):
    is_selected = targets > 1
    optional = logits[is_selected].abs().mean() if is_selected.any() else logits.sum() * 0
    return optional + functional.mse_loss(logits, targets)


def check_on_two_ranks():
    rank, options = int(os.environ["RANK"]), {"divided": ["train", "valid"], "accumulate": 2}
    for name, (criterion, make_targets) in LOSSES.items():
        data = create_tagged_batches(make_targets, [4, 1, 2])
        for own in (False, True):
            actual = run_one_step(data[rank::2], criterion, own=own, **options)
            torch.testing.assert_close(actual, apply_to_batch(data, criterion), msg=name)

    data = create_tagged_batches(create_class_targets, [4, 2])
    for name, criterion in SUMS.items():
        actual = run_one_step(data[rank::2], criterion, own=True, **options | {"accumulate": 1})
        expected = apply_to_batch(data, criterion)
        del actual[2], expected[2]  # The training loss is a mean of the batches' values.
        torch.testing.assert_close(actual, expected, msg=name)
    with pytest.raises(ValueError, match="accumulate=2"):
        run_one_step(data[rank::2], SUMS["stacked"], **options)
    with pytest.raises(ValueError, match="consist of different means"):
        run_one_step(
            data[rank::2],
            SUMS["stacked"] if rank else compute_clamped_loss,
            **options | {"accumulate": 1},
        )

    data = create_tagged_batches(create_probability_targets, [4, 2])
    data[1]["targets"][0] += 1
    actual = run_one_step(
        data[rank::2], compute_loss_with_optional_mean, **options | {"accumulate": 1}
    )
    expected = apply_to_batch(data, compute_loss_with_optional_mean)
    del actual[2], expected[2]
    torch.testing.assert_close(actual, expected)

    data = create_tagged_batches(create_class_targets, [4, 1, 2])
    masking = HookCallback(
        batch_start=lambda x: x.batch["targets"].masked_fill_(x.batch["targets"] == 0, -100)
    )
    expected = apply_to_batch(data, mask_in_place)
    actual = run_one_step(data[rank::2], nn.CrossEntropyLoss(), callbacks=[masking], **options)
    torch.testing.assert_close(actual, expected)

    data = create_tagged_batches(
        create_class_targets, [4, 1, 2, 3, 2]
    )  # Rank 1 is idle in the second step.
    actual = run_one_step(data[4:] if rank else data[:4], select_labels, **options)
    steps = [concatenate_batches([*data[:2], data[4]]), concatenate_batches(data[2:4])]
    expected = fit(steps, model=create_tagger(), criterion=select_labels, divided=["train"]).model
    torch.testing.assert_close(actual[:2], list(expected.parameters()))

    data = create_batches_with_empty_one()
    for share in (data[rank::2], data[:1] if rank else data[1:]):
        actual = run_one_step(
            share, compute_masked_mean, runner=Masked(), **options | {"accumulate": 3}
        )
        torch.testing.assert_close(actual, apply_to_batch(data, compute_masked_mean))

    criterion, runner = nn.CrossEntropyLoss(WEIGHT), SupervisedRunner(weight_key="w")
    actual = run_one_step(data[rank::2], criterion, runner=runner, **options)
    torch.testing.assert_close(actual, compute_reference_weighted_loss(data, criterion))

    # Once rank 1 is idle, its dummy batch for head 0 must not let Adam move that head.
    own = [{"x": x, "y": y, "head": i // 2} for i, (x, y) in enumerate(create_batches(2, 2, 2, 2))]
    ddp = {"divided": ["train"], "ddp_options": {"find_unused_parameters": True}}
    return train_heads(own[: 2 if rank else 4], **ddp), own


@pytest.mark.slow
def test_ranks_equal_one_large_batch():
    actual, data = run_on_ranks(2, check_on_two_ranks)[0]
    torch.testing.assert_close(actual, train_heads(data))
