"""Calling the user's metrics on a batch."""

from collections.abc import Mapping
from typing import Any

import torch

from core_runner._metrics import torchmetrics
from core_runner._metrics.metric import Metric, get_main_output, split_metrics
from core_runner._utils.batches import ItemCount, count_rows


class LoaderMetrics:
    """The metrics of one loader, on the device.

    Attributes:
        objects: This loader's copies of the torchmetrics objects.
        needs_target: Whether any metric is called with the output and the target.
    """

    def __init__(self, metrics: Mapping[str, Metric], device: torch.device) -> None:
        self._functions, objects = split_metrics(metrics)
        self.objects = {name: torchmetrics.copy_metric(x, device) for name, x in objects.items()}
        for function in self._functions.values():
            if isinstance(function, torch.nn.Module):
                function.to(device)
        self._args = {name: x.args for name, x in metrics.items() if x.args}
        self.needs_target = len(self._args) < len(self._functions) + len(self.objects)

    def update(
        self, output: Any, target: Any, item_count: ItemCount, batch: Any
    ) -> dict[str, torch.Tensor]:
        """Update the objects, and return each function's values."""
        if output is None and self.needs_target:
            raise ValueError("metrics need the model's output; set self.output in handle_batch")
        results = {}
        with torch.no_grad():
            for name, function in self._functions.items():
                args = self._get_custom_args(name, output, batch) or (output, target)
                values = results[name] = torch.as_tensor(function(*args)).detach()
                if values.ndim != 1:
                    _check_one_per_item(name, values, args[1] if args[1:] else args[0], item_count)
            for name, metric in self.objects.items():
                args = self._get_custom_args(name, output, batch) or (
                    get_main_output(output),
                    target,
                )
                metric.update(*map(_detach, args))
        return results

    def _get_custom_args(self, name: str, output: Any, batch: Any) -> tuple[Any, ...] | None:
        if name not in self._args:
            return None
        args = self._args[name](output, batch)
        if not isinstance(args, tuple) or not args:
            raise TypeError(
                f"args of metric {name!r} returned {type(args).__name__}; return a tuple of the "
                "metric's arguments, such as (output, batch['label'])"
            )
        return args


def _detach(value: Any) -> Any:
    """Detach a tensor, so that a metric that stores its arguments does not retain the graph."""
    return value.detach() if isinstance(value, torch.Tensor) else value


def _check_one_per_item(
    name: str, values: torch.Tensor, target: Any, item_count: ItemCount
) -> None:
    if values.ndim == 0:
        raise ValueError(
            f"metric {name!r} returned a scalar, but must return one value per item. A metric such "
            "as AUC or F1 cannot be averaged over batches: pass a torchmetrics object for it"
        )
    shape = getattr(target, "shape", None)
    if values.shape != shape and values.numel() not in (count_rows(target), item_count):
        raise ValueError(
            f"metric {name!r} must return one value per item, but returned shape "
            f"{tuple(values.shape)} for {item_count} items; check the metric for broadcasting"
        )
