"""A compiled run raises the same errors as an eager run."""

import pytest
import torch
from compiling import (
    _kernels,  # noqa: F401
    assert_matches_eager,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from toys import create_batches, create_linear_model, fit

from core_runner import SupervisedRunner
from core_runner._step.compiled.torch_internals import inductor


def test_missing_compiler_raises_with_hint():
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*apt install g\+\+"),
    ):
        fit(compile=True)


def test_old_torch_raises_with_required_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    with pytest.raises(
        RuntimeError, match=r"needs torch 2\.8 or later, not 2\.7\.1.*compile=False"
    ):
        fit(compile=True)


def test_broadcasting_loss_raises():
    data = [(x, y.flatten()) for x, y in create_batches(4, 4)]
    with pytest.raises(ValueError, match="would broadcast"):
        fit(data, compile=True)


def test_loss_that_squeezes_output_is_compiled(kernels):
    def criterion(output, target):
        return (output.squeeze(1) - target).square().mean()

    data = [(x, y.flatten()) for x, y in create_batches(4, 5, 6)]
    assert_matches_eager(lambda **options: fit(data, criterion=criterion, **options))
    assert len(kernels) == 1


def test_model_bug_raises_original_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(model=nn.Linear(3, 1), compile=True)


def test_compiler_failure_falls_back_to_eager(monkeypatch):
    def fail(*_):
        raise NotImplementedError("no such operator")

    def train(**options):
        model = create_linear_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5)
        return fit(model=model, optimizer=optimizer, **options)

    monkeypatch.setattr(inductor, "generate_code", fail)
    assert_matches_eager(train, eager=["step stays eager: no such", "update stays eager: no such"])


def test_activation_checkpointing_falls_back_to_eager():
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    assert_matches_eager(
        lambda **options: fit(model=Recomputed(create_linear_model()), **options),
        eager=["activation checkpointing"],
    )


LOOKUPS = {
    "embedding": lambda table, ids: functional.embedding(ids, table),
    "cross_entropy": lambda table, ids: functional.cross_entropy(table, ids),
    "pixels": lambda table, ids: functional.cross_entropy(table[None, :, None], ids[None, None]),
    "margin": lambda table, ids: functional.multi_margin_loss(table, ids),
    "binary": lambda table, ids: functional.binary_cross_entropy(table[0].sigmoid(), ids / 2),
    "one_hot": lambda table, ids: functional.one_hot(ids, 3) * table,
    "gather": lambda table, ids: table.gather(1, ids[:, None]),
    "scatter": lambda table, ids: table.clone().scatter_(1, ids[:, None], 1.0),
    "subscript": lambda table, ids: table[:, ids.where(ids >= 0, ids - 3)],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_index_out_of_range_raises_eager_error_before_update(name):
    class Lookup(nn.Linear):
        def forward(self, ids):
            return LOOKUPS[name](self.weight, ids).sum()

    def train_until_error(bad, **options):
        torch.manual_seed(0)
        model, data = Lookup(3, 3), [(torch.tensor([0, 2, x]), torch.ones(())) for x in (1, bad)]
        with pytest.raises((IndexError, RuntimeError)) as caught:
            fit(data, model=model, **options)
        return str(caught.value), model.weight

    for bad in (-1, 3):
        (message, weight), expected = train_until_error(bad, compile=True), train_until_error(bad)
        assert message == expected[0]
        torch.testing.assert_close(weight, expected[1])


def test_indices_inside_torch_cond_fall_back_to_eager():
    class Sorted(nn.Sequential):
        def forward(self, x):
            x = torch.cond(x.sum() > 0, lambda x: x.gather(1, x.argsort()), lambda x: -x, (x,))
            return self[0](x)

    assert_matches_eager(
        lambda **x: fit(model=Sorted(create_linear_model()), **x), eager=["torch.cond"]
    )


def test_branch_on_tensor_value_falls_back_to_eager():
    class Damped(SupervisedRunner):
        def handle_batch(self, batch):
            loss = super().handle_batch(batch)
            return loss / (loss.item() or 1)

    assert_matches_eager(
        lambda **options: fit(runner=Damped(device="cpu"), **options), eager=["step stays eager"]
    )
