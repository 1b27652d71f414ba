"""`Metric`, and the normalization of the `metrics` argument."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from core_runner._utils.checks import require_name


@dataclass(frozen=True)
class Metric:
    """An entry of `metrics` that takes other arguments, or runs on only some loaders.

    Args:
        metric: A function that returns one value per item, a torchmetrics object, or a collection
            of those objects.
        args: A function `(output, batch)` that returns the tuple that `metric` is called with.
            By default that is `(output, target)`. `output` is the same in both.
        loaders: The name or names of the loaders that it runs on. By default, all.

    Example:
        >>> import torch
        >>> from core_runner import SupervisedRunner
        >>> batch = {"features": torch.tensor([1.0, 2.0]), "price": torch.tensor([10.0, 20.0])}
        >>> revenue = Metric(torch.mul, args=lambda output, batch: (output, batch["price"]))
        >>> SupervisedRunner(torch.nn.Identity()).evaluate_loader([batch], metrics={"r": revenue})
        {'r': 25.0}
    """

    metric: Any
    _: KW_ONLY
    args: Callable[[Any, Any], tuple[Any, ...]] | None = None
    loaders: str | Collection[str] | None = None

    def __post_init__(self) -> None:
        if self.args is not None and not callable(self.args):
            raise TypeError(f"args must be a function (output, batch), but is {self.args!r}")
        if isinstance(self.loaders, str):
            object.__setattr__(self, "loaders", (self.loaders,))


def normalize_metrics(metrics: Any) -> dict[str, Metric]:
    """Return the `metrics` argument as a flat dict of `Metric`s, with collections expanded."""
    if metrics is not None and not hasattr(metrics, "items"):
        raise TypeError(f'metrics must have names, as in {{"accuracy": ...}}, but is {metrics!r}')
    named: dict[str, Metric] = {}
    for name, given in metrics.items() if metrics is not None else ():
        entry = given if isinstance(given, Metric) else Metric(given)
        if hasattr(entry.metric, "items"):
            members = normalize_metrics(entry.metric).items()
            named |= {f"{name}/{key}": replace(entry, metric=x.metric) for key, x in members}
        elif callable(entry.metric):
            named[name] = entry
        else:
            raise TypeError(f"metric {name!r} must be a function or a torchmetrics object")
    return named


def check_loader_names(metrics: Any, loaders: Collection[str]) -> None:
    for name, entry in normalize_metrics(metrics).items():
        for loader in entry.loaders or ():
            require_name(f"metric {name!r}", loader, loaders)


def select_loader_metrics(metrics: Any, loader: str) -> dict[str, Metric]:
    named = normalize_metrics(metrics).items()
    return {name: x for name, x in named if x.loaders is None or loader in x.loaders}


def is_torchmetric(metric: Any) -> bool:
    return hasattr(metric, "metric_state")


def split_metrics(
    metrics: Mapping[str, Metric],
) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """Return the per-item functions and the torchmetrics objects of `metrics`, by name."""
    named = {name: entry.metric for name, entry in metrics.items()}
    objects = {name: metric for name, metric in named.items() if is_torchmetric(metric)}
    return {name: metric for name, metric in named.items() if name not in objects}, objects


def get_main_output(output: Any) -> Any:
    """Return the tensor that represents a mapping of outputs: `logits`, or else the first one."""
    if not isinstance(output, Mapping):
        return output
    if "logits" in output:
        return output["logits"]
    return next((value for value in output.values() if getattr(value, "ndim", 0)), output)
