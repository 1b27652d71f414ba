"""Rules that compute a known loss's item count from the batch, before it runs."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from core_runner._models.state_dicts import COMPILED_MODULE_ATTRIBUTE
from core_runner._utils.batches import ItemCount
from core_runner._utils.containers import get_fields, is_container

Path = tuple[str | int, ...]

# The functional name and the item kind of each torch loss that takes an output and a target.
_LOSSES = {
    nn.CrossEntropyLoss: ("cross_entropy", "classes"),
    nn.NLLLoss: ("nll_loss", "classes"),
    nn.BCELoss: ("binary_cross_entropy", "elements"),
    nn.BCEWithLogitsLoss: ("binary_cross_entropy_with_logits", "elements"),
    nn.GaussianNLLLoss: ("gaussian_nll_loss", "elements"),
    nn.HingeEmbeddingLoss: ("hinge_embedding_loss", "elements"),
    nn.HuberLoss: ("huber_loss", "elements"),
    nn.KLDivLoss: ("kl_div", "elements"),
    nn.L1Loss: ("l1_loss", "elements"),
    nn.MSELoss: ("mse_loss", "elements"),
    nn.PoissonNLLLoss: ("poisson_nll_loss", "elements"),
    nn.SmoothL1Loss: ("smooth_l1_loss", "elements"),
    nn.SoftMarginLoss: ("soft_margin_loss", "elements"),
    nn.MultiLabelSoftMarginLoss: ("multilabel_soft_margin_loss", "vectors"),
    nn.MultiLabelMarginLoss: ("multilabel_margin_loss", "rows"),
    nn.MultiMarginLoss: ("multi_margin_loss", "rows"),
}
LOSS_FUNCTIONS = {getattr(nn.functional, name): kind for name, kind in _LOSSES.values()} | {
    # These take further arguments, so only a custom step calls them.
    nn.functional.cosine_embedding_loss: "vectors",
    nn.functional.ctc_loss: "rows",
    nn.functional.margin_ranking_loss: "elements",
    nn.functional.triplet_margin_loss: "vectors",
    nn.functional.triplet_margin_with_distance_loss: "rows",
}
_MAX_LIST_LABEL_COUNT = 256  # Up to this length, a list is faster than an array.
_IGNORE_INDEX = -100  # The default of torch and transformers.
_NLL_NODE_NAMES = {"NllLossBackward0", "NllLoss2DBackward0"}
_MEAN_REDUCTION = 1  # `at::Reduction::Mean`.


@dataclass(frozen=True)
class ItemCountRule:
    """How a loss counts the items of its target.

    Attributes:
        kind: What counts as an item: `"classes"`, `"elements"`, `"rows"`, `"vectors"` along the
            last dimension, or the sum of `"weights"`.
        path: The keys that lead from the batch to the target.
        start: The index of the first label in each row that the model predicts.
        ignore_index: The class index that does not count.
        weight: The weight of each class.
    """

    kind: str
    path: Path
    start: int = 0
    ignore_index: int = _IGNORE_INDEX
    weight: torch.Tensor | None = None

    def count(self, batch: Any) -> ItemCount | None:
        """Return the item count of `batch`, or `None` if it has no target at `path`.

        This never waits for a device.
        """
        target = batch
        for key in self.path:
            target = (target if type(target) is dict else _get_fields(target)).get(key)
        if not isinstance(target, torch.Tensor) or target.is_nested:
            return None
        if self.kind == "weights":
            return as_count(self._get_predicted_labels(target).detach().sum(dtype=torch.float32))
        shape = target.shape
        if not shape:
            return 1
        if self.kind != "classes" or target.is_floating_point():
            return shape[0] * self._count_per_row_from_shape(target)
        if not target.is_cpu or self.weight is not None:
            return as_count(self.count_per_row(target).sum())
        if len(shape) == 1 and shape[0] <= _MAX_LIST_LABEL_COUNT:
            return shape[0] - target.tolist().count(self.ignore_index)
        return int(
            np.count_nonzero(self._get_predicted_labels(target).numpy() != self.ignore_index)
        )

    def count_per_row(self, target: torch.Tensor) -> torch.Tensor:
        """Return the item count of each row of `target`."""
        if self.kind != "classes" or target.is_floating_point():
            return torch.full(
                target.shape[:1],
                float(self._count_per_row_from_shape(target)),
                device=target.device,
            )
        labels = self._get_predicted_labels(target).long()
        counted = (labels != self.ignore_index).float()
        if self.weight is not None:
            weight = self.weight.to(target.device, non_blocking=True)
            counted = counted * weight[labels.clamp(0, len(weight) - 1)]
        return sum_rows(counted)

    def _get_predicted_labels(self, target: torch.Tensor) -> torch.Tensor:
        return target[..., self.start :] if self.start and target.ndim > 1 else target

    def _count_per_row_from_shape(self, target: torch.Tensor) -> int:
        sizes = self._get_predicted_labels(target).shape[1:]
        if self.kind == "elements":
            return math.prod(sizes)
        if self.kind == "classes":  # The target holds probabilities, along its second dimension.
            return math.prod(sizes[1:])
        return math.prod(sizes[:-1]) if self.kind == "vectors" else 1

    def depends_on_values(self, target: torch.Tensor) -> bool:
        """Return whether the count of `target` depends on more than its shape."""
        return self.kind == "weights" or (self.kind == "classes" and not target.is_floating_point())

    def copy_to_cpu(self) -> "ItemCountRule":
        """Return a rule with a CPU copy of the class weights, to count batches before transfer."""
        weight = None if self.weight is None else self.weight.to("cpu", copy=True)
        return dataclasses.replace(self, weight=weight)


def sum_rows(values: torch.Tensor) -> torch.Tensor:
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def as_count(value: torch.Tensor) -> ItemCount:
    return float(value) if value.is_cpu else value


def _get_fields(value: Any) -> Mapping[Any, Any]:
    return get_fields(value) if is_container(value) else {}


def create_count_rule(kind: str, options: Mapping[str, Any], path: Path) -> ItemCountRule:
    """Return the rule of a torch loss, given its keyword arguments or attributes as `options`."""
    if options.get("reduction") == "batchmean":
        return ItemCountRule("rows", path)
    if kind != "classes":
        return ItemCountRule(kind, path)
    weight = options.get("weight")
    weight = None if weight is None else weight.detach().float()
    return ItemCountRule(kind, path, 0, options.get("ignore_index", _IGNORE_INDEX), weight)


def describe_criterion(criterion: Any) -> tuple[str, Mapping[str, Any]] | None:
    """Return the item kind and the options of `criterion`, or `None` if it is not a torch loss."""
    options: Mapping[str, Any] = {}
    if isinstance(criterion, functools.partial):
        criterion, options = criterion.func, criterion.keywords
    for cls, (name, kind) in _LOSSES.items():
        # A subclass with another reduction, such as a focal loss, computes its own mean.
        if type(criterion) is cls or (
            isinstance(criterion, cls) and vars(criterion)["reduction"] == "mean"
        ):
            names = ("reduction", "ignore_index", "weight")
            return kind, {x: getattr(criterion, x) for x in names if hasattr(criterion, x)}
        if criterion is getattr(nn.functional, name):
            return kind, options
    return None


def read_cross_entropy_count(loss: Any) -> ItemCount | None:
    """Return the denominator that autograd saved, if `loss` is directly a mean cross-entropy."""
    node: Any = getattr(loss, "grad_fn", None)
    if type(node).__name__ not in _NLL_NODE_NAMES or node._saved_reduction != _MEAN_REDUCTION:
        return None
    if getattr(node._raw_saved_total_weight, "unpack_hook", None) is not None:
        return None  # Under activation checkpointing, reading it would repeat the forward pass.
    return as_count(node._saved_total_weight.detach().float())


def get_transformers_count_rule(model: Any) -> ItemCountRule | None:
    """Return how a transformers model counts its `labels`, or `None` if it must be measured."""
    model = getattr(model, COMPILED_MODULE_ATTRIBUTE, model)
    if hasattr(model, "get_base_model"):  # A PEFT wrapper.
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", True):
            return None  # It prepends labels, which changes the label that the shift drops.
        model = model.get_base_model()
    forward = inspect.unwrap(getattr(type(model), "forward", type(model)))
    if not forward.__module__.startswith("transformers.") or not hasattr(model, "can_generate"):
        return None
    if getattr(model, "loss_type", None) in ("ForMaskedLM", "ForTokenClassification"):
        return ItemCountRule("classes", ("labels",))
    # Only transformers' shared causal loss is known to shift the labels. BART's decoder, for
    # example, computes its own loss and does not.
    calls_loss_function = "loss_function" in forward.__code__.co_names
    if model.can_generate() and model.config.is_encoder_decoder:
        return None if calls_loss_function else ItemCountRule("classes", ("labels",))
    if model.can_generate() and calls_loss_function:
        is_causal = getattr(model.loss_function, "__name__", None) == "ForCausalLMLoss"
        return ItemCountRule("classes", ("labels",), start=1) if is_causal else None
    return None


def has_only_ignored_labels(batch: Any) -> bool:
    """Return whether `batch` has integer labels, and all are -100. This waits for the device."""
    labels = [
        value
        for name, value in _get_fields(batch).items()
        if (name == "targets" or str(name).endswith("labels"))
        and isinstance(value, torch.Tensor)
        and not value.is_floating_point()
    ]
    return bool(labels) and all(bool((each == _IGNORE_INDEX).all()) for each in labels)
