import pytest
import torch
import torchmetrics as tm
from processes import run_on_ranks
from torch import nn
from torch.utils.data import DataLoader
from toys import HookCallback, SampleDataset, create_batches, create_linear_model, fit, stop_at

from core_runner import Metric, SupervisedRunner


def compute_error(output, target):
    return (output - target).abs()


def test_metric_takes_its_own_arguments_on_its_own_loaders():
    data = [{"features": x, "targets": y, "price": y * 100} for x, y in create_batches(4, 4)]
    priced = {"args": lambda output, batch: (output * 100, batch["price"]), "loaders": "valid"}
    collection = tm.MetricCollection({"mean": tm.MeanAbsoluteError()})
    metrics = {
        "error": compute_error,
        "off": Metric(compute_error, **priced),
        "all": Metric(collection, **priced),
    }
    results = fit({"train": data, "valid": data}, metrics=metrics).epoch_metrics
    assert list(results["train"]) == ["loss", "error"]
    expected = pytest.approx(results["valid"]["error"] * 100)
    assert results["valid"]["off"] == expected
    assert results["valid"]["all/mean"] == expected


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda: Metric(compute_error, loaders=["vaild"]), "names 'vaild'.* did you mean 'valid'"),
        (
            lambda: Metric(compute_error, args=lambda output, batch: output),
            "returned Tensor; return a tuple",
        ),
        (lambda: Metric(compute_error, args="targets"), "must be a function"),
        (lambda: Metric(3), "must be a function or a torchmetrics object"),
    ],
)
def test_invalid_metric_raises(metric, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit({"train": create_batches(4), "valid": create_batches(4)}, metrics={"error": metric()})


def test_wrapped_metric_can_pick_best_weights():
    metrics = {"r2": Metric(tm.R2Score(), loaders="valid")}
    loaders = {"train": create_batches(8), "valid": create_batches(8)}
    runner = fit(loaders, metrics=metrics, valid_metric="r2", load_best_on_end=True)
    assert runner.minimize_valid_metric is False


def create_metric_objects():
    def labels(output, batch):
        return output.sigmoid().flatten(), (batch["targets"] > 0).long().flatten()

    def ranked(output, batch):
        return *labels(output, batch), (batch["features"][:, 0] > 0).long()

    def flat(output, batch):
        return output.flatten(), batch["targets"].flatten()

    return {
        "joined lists": Metric(tm.classification.BinaryAUROC(), args=labels),
        "plain lists": Metric(tm.retrieval.RetrievalMAP(), args=ranked),
        "summed matrix": Metric(tm.classification.BinaryAUROC(thresholds=9), args=labels),
        "stacked": Metric(tm.PearsonCorrCoef(), args=flat),
        "maximum": Metric(tm.MaxMetric(), args=lambda output, batch: (output,)),
        "nested": Metric(tm.MeanSquaredError() + tm.MeanAbsoluteError(), args=flat),
    }


def compute_scores(logdir=None, *callbacks):
    """Return each epoch's results for a model whose weights do not change."""
    model, results = create_linear_model(), []
    fit(
        {"train": DataLoader(SampleDataset(30), 6), "valid": DataLoader(SampleDataset(9), 9)},
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        metrics=create_metric_objects(),
        callbacks=[
            HookCallback(epoch_end=lambda runner: results.append(runner.epoch_metrics)),
            *callbacks,
        ],
        num_epochs=2,
        **({"logdir": logdir, "resume": "auto"} if logdir else {}),
    )
    return results


def compute_resumed_scores(logdir):
    return compute_scores(logdir, stop_at(4)) + compute_scores(logdir)


@pytest.mark.slow
def test_every_kind_of_torchmetrics_state_gives_one_value_on_ranks(tmp_path):
    expected = compute_scores()
    assert len(expected) == 2
    for results in run_on_ranks(2, compute_resumed_scores, tmp_path):
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-6)


def test_metric_with_arguments_needs_no_target():
    batch = {"features": torch.tensor([1.0, 2.0]), "price": torch.tensor([10.0, 20.0])}
    revenue = Metric(torch.mul, args=lambda output, batch: (output, batch["price"]))
    results = SupervisedRunner(nn.Identity(), "cpu").evaluate_loader(
        [batch], metrics={"r": revenue}
    )
    assert results == {"r": 25}
