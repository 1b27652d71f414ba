"""`loss_key` as a list in a compiled step."""

import pytest
from compiling import (
    _kernels,  # noqa: F401
    assert_matches_eager,
)
from toys import create_batches, fit

from core_runner import Runner


class SummingRunner(Runner):
    def handle_batch(self, batch):
        output, mask = self.model(batch[0]), batch[1] > 0
        masked_mean = (output.square() * mask).sum() / mask.sum().clamp(min=1)
        return {"positive": masked_mean, "size": output.abs().mean()}

    def count_items(self, batch):
        return {"positive": (batch[1] > 0).sum(), "size": len(batch[1])}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_declared_sum_stays_compiled_and_matches_eager(accumulate, kernels):
    data = create_batches(5, 5, 5, 5)
    data[1][1].fill_(-1)  # Its first mean has no items.

    def train(**options):
        runner = SummingRunner(device="cpu", loss_key=["positive", "size"])
        return fit({"train": data, "valid": data}, runner=runner, accumulate=accumulate, **options)

    assert_matches_eager(train)
    assert kernels
