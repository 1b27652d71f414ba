"""`SupervisedRunner`: passes named inputs to the model, and its output to a criterion."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from core_runner._loss.count_rules import (
    ItemCountRule,
    create_count_rule,
    describe_criterion,
    get_transformers_count_rule,
)
from core_runner._loss.loss_tracer import LossTracer
from core_runner._loss.sample_weights import WeightedLoss
from core_runner._metrics.metric import get_main_output
from core_runner._models.models import unwrap_ddp
from core_runner._runner import LossConfig, Runner
from core_runner._utils.batches import ItemCount, count_rows, is_ragged
from core_runner._utils.shape_check import BroadcastCheck, can_broadcast

Keys = str | Sequence[str] | None
_MAX_CHECKED_SHAPE_COUNT = 10_000


class SupervisedRunner(Runner):
    """A runner whose loss is `criterion(output, target)`, or else the output's own `loss`.

    A batch is a mapping, or a pair `(input, target)`. With several outputs, your own criterion
    and metric functions get the dict of them. torch's losses and torchmetrics objects take only
    a tensor, so they get the one named `logits`, or else the first.

    Args:
        model: The module.
        device: As for `Runner`.
        input_key: The batch's entry that the model is called with. A list passes those entries
            by keyword, and `None` the whole batch.
        output_key: The output's name. A list names the items of a tuple, and `None` means that
            the model returns a mapping.
        input_target_key: The batch's entry that is the target. A list gives a dict of those
            entries, and `None` the whole batch.
        loss_key: As for `Runner`. With a list, the criterion or the model returns a mapping.
        weight_key: The batch's entry with each row's weight. torch's losses work as they are;
            a criterion of your own must then return one loss per row. In evaluation, a batch
            without that entry has weights of 1.

    Example:
        >>> runner = SupervisedRunner(torch.nn.Identity())
        >>> batch = (torch.tensor([1.0, 2.0]), torch.tensor([1.0, 4.0]))
        >>> runner.evaluate_loader([batch], criterion=torch.nn.MSELoss())
        {'loss': 2.0}
        >>> runner.predict_batch(batch)["logits"].tolist()
        [1.0, 2.0]
    """

    def __init__(
        self,
        model: Any = None,
        device: str | torch.device | None = None,
        input_key: Keys = "features",
        output_key: Keys = "logits",
        input_target_key: Keys = "targets",
        *,
        loss_key: str | Sequence[str] = "loss",
        weight_key: str | None = None,
    ) -> None:
        super().__init__(model, device, loss_key=loss_key)
        self.input_key, self.output_key = input_key, output_key
        self.input_target_key, self.weight_key = input_target_key, weight_key

    def forward(self, batch: Any, **kwargs: Any) -> Mapping[str, Any]:
        """Call the model and name its outputs. Training, evaluation and prediction all use it."""
        key = self.input_key
        if isinstance(key, str):
            output = self.model(_get_entry(batch, key, "input_key"), **kwargs)
        else:
            inputs = batch if key is None else {x: _get_entry(batch, x, "input_key") for x in key}
            output = self.model(**self._build_model_kwargs(inputs, kwargs))

        key = self.output_key
        if isinstance(key, str):
            return {key: output}
        if key is None:
            if not isinstance(output, Mapping):
                raise TypeError(
                    f"output_key=None needs a mapping, but the model returned {type(output)}; "
                    "give the output a name"
                )
            return dict(output)
        outputs = output if isinstance(output, (tuple, list)) else (output,)
        if len(outputs) != len(key):
            raise ValueError(
                f"output_key names {list(key)}, but the model returned {len(outputs)} output(s)"
            )
        return dict(zip(key, outputs, strict=True))

    def handle_batch(self, batch: Any) -> Any:
        """Compute `forward(batch)` and its loss. See `Runner.handle_batch`."""
        outputs = self.output = self.forward(batch)
        if self.criterion is None:
            return self._get_model_loss(outputs)
        loss = self._apply_criterion(outputs, batch)
        return self._sum_losses(loss)

    def _apply_criterion(self, outputs: Mapping[str, Any], batch: Any) -> Any:
        output, target = self._select_output(outputs), self._select_target(batch)
        if type(output) is not torch.Tensor and _is_torch_loss(self.criterion):
            output = get_main_output(output)
        criterion, config = self.criterion, self._loss_config
        if config.weighted_loss is not None:
            criterion = partial(config.weighted_loss, weights=self._get_sample_weights(batch))
        shapes: Any = (getattr(output, "shape", None), getattr(target, "shape", None))
        if not torch.compiler.is_compiling():  # A compiled graph does not contain the check.
            if shapes in config.checked_shapes:
                return criterion(output, target)
            if len(config.checked_shapes) < _MAX_CHECKED_SHAPE_COUNT:
                config.checked_shapes.add(shapes)
        if not can_broadcast(*shapes):
            return criterion(output, target)
        with BroadcastCheck([output], [target]):
            return criterion(output, target)

    def count_items(self, batch: Any) -> ItemCount | Mapping[str, ItemCount]:
        """Return `Runner.count_items`, with each row's items multiplied by its `weight_key`."""
        if (weighted_loss := self._loss_config.weighted_loss) is None:
            return super().count_items(batch)
        target = self._select_target(batch)
        return weighted_loss.count(
            target, self._get_sample_weights(batch), count_rows({"": target})
        )

    def _count_rows(self, batch: Any) -> int:
        key = self.input_target_key
        if isinstance(key, str) and isinstance(batch, Mapping) and batch.get(key) is not None:
            return count_rows({key: batch[key]})
        return super()._count_rows(batch)

    def _create_loss_config(self) -> LossConfig:
        criterion, key = self.criterion, self.input_target_key
        count_rule = criterion_rule = weighted_loss = None
        if criterion is None:
            count_rule = self._get_model_count_rule()
        elif (description := describe_criterion(criterion)) and isinstance(key, str):
            criterion_rule = create_count_rule(*description, (key,)).copy_to_cpu()
            # A subclass may compute its own mean, as a focal loss does.
            count_rule = criterion_rule if _is_torch_loss(criterion) else None
        if self.weight_key is not None and criterion is not None:
            weighted_loss = WeightedLoss(criterion, criterion_rule)
        has_default_step = not self._is_overridden("handle_batch")
        if has_default_step:
            self._check_criterion()
        is_count_exact = (count_rule is not None and has_default_step) or weighted_loss is not None
        return LossConfig(count_rule, is_count_exact, weighted_loss)

    def _get_model_count_rule(self) -> ItemCountRule | None:
        """Return the rule of a transformers model that gets the batch's `labels` unchanged."""
        key = self.input_key
        passes_labels = key is None or (not isinstance(key, str) and "labels" in key)
        uses_model_loss = self.loss_key == "loss" and self._loss_sum is None
        if passes_labels and uses_model_loss and not self._is_overridden("forward"):
            return get_transformers_count_rule(unwrap_ddp(self.model))
        return None

    def _check_criterion(self) -> None:
        criterion = self.criterion
        if self.weight_key is not None and criterion is None and self.is_train_loader:
            raise ValueError(
                "weight_key weights the loss of each row, but a model's own loss is a mean "
                "already; pass criterion"
            )
        reduction = getattr(criterion, "keywords", {}).get("reduction")
        reduction = getattr(criterion, "reduction", reduction)
        refused = ("sum", "none") if self.weight_key is None else ("sum",)
        if reduction in refused and _is_torch_loss(criterion):
            raise ValueError(
                f"the criterion has reduction={reduction!r}, but losses are means over items; "
                'use reduction="mean"'
            )

    def _get_criterion_tracing(self) -> Callable[[LossTracer], AbstractContextManager[Any]] | None:
        if self.criterion is None or self._is_overridden("handle_batch"):
            return None
        return self._trace_criterion

    @contextmanager
    def _trace_criterion(self, tracer: LossTracer) -> Iterator[None]:
        criterion = self.criterion

        def call_traced_criterion(output: Any, target: Any) -> Any:
            tracer.add_output(output)
            if type(output) is not torch.Tensor and _is_torch_loss(criterion):
                output = get_main_output(output)
            with torch.compiler.set_stance("force_eager"), tracer:
                return self._sum_losses(criterion(output, target))

        self.criterion = call_traced_criterion
        try:
            yield
        finally:
            self.criterion = criterion

    def _get_sample_weights(self, batch: Any) -> Any:
        """Return the entry `weight_key`, or None for an evaluation batch without it."""
        if not self.is_train_loader and isinstance(batch, Mapping) and self.weight_key not in batch:
            return None
        return _get_entry(batch, str(self.weight_key), "weight_key")

    def _build_model_kwargs(self, inputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        keywords = dict(**inputs, **kwargs)
        if self.input_key is None and self.weight_key is not None:
            keywords.pop(self.weight_key, None)
        # With a cache, transformers lets the documents of a packed row attend to each other.
        if "position_ids" in keywords and _has_default_cache(self.model):
            keywords.setdefault("use_cache", False)
        return keywords

    def _get_model_loss(self, outputs: Mapping[str, Any]) -> Any:
        """Return the loss that the model computed, or `None` if an evaluation needs none."""
        for output in (outputs, *outputs.values()):
            if self._loss_sum is not None:
                has_entries = isinstance(output, Mapping) and self._loss_sum.names[0] in output
                loss = self._sum_losses(output) if has_entries else None
            elif isinstance(output, Mapping):
                loss = output.get(self.loss_key)
            else:
                loss = getattr(output, self.loss_key, None)
            if loss is not None:
                return loss
        has_other_results = self.metrics or self._get_loop().hooks.has_callbacks
        if self.is_train_loader or not has_other_results:
            name = self.loss_key if self._loss_sum is None else self._loss_sum.names[0]
            raise ValueError(
                f"there is no criterion, and the outputs {list(outputs)} hold no "
                f"{name!r}; pass criterion"
            )
        return None

    def _select_output(self, outputs: Any) -> Any:
        key = self.output_key
        if type(outputs) is not dict and not isinstance(outputs, Mapping):
            return outputs
        if isinstance(key, str) and key in outputs:
            return outputs[key]
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _select_target(self, batch: Any) -> Any:
        key = self.input_target_key
        if isinstance(key, str):
            return _get_entry(batch, key, "input_target_key")
        return batch if key is None else {x: _get_entry(batch, x, "input_target_key") for x in key}

    def _unwrap_batch(self, batch: Any, loader: Any) -> tuple[Any, int]:
        self._is_zipped, index = False, 0
        if type(batch) is dict:
            return batch, index
        if type(batch) in (tuple, list):
            return self._convert_to_dict(batch), index
        batch, index = super()._unwrap_batch(batch, loader)
        if isinstance(batch, (tuple, list)) and not self._is_zipped and not is_ragged(batch):
            return self._convert_to_dict(batch), index
        if isinstance(batch, torch.Tensor) and isinstance(self.input_key, str):
            return {self.input_key: batch}, index
        return batch, index

    def _convert_to_dict(self, batch: Any) -> Any:
        """Convert a tuple or list batch to a dict with the runner's keys, if its layout allows."""
        key, target_key = self.input_key, self.input_target_key
        if isinstance(key, str) and key in getattr(batch, "_fields", ()):
            return batch._asdict()
        if len(batch) == 2 and type(key) is type(target_key) is str and key != target_key:
            return {key: batch[0], target_key: batch[1]}
        if len(batch) == 3 and self.weight_key is not None:
            named = self._convert_to_dict(tuple(batch[:2]))
            return {**named, self.weight_key: batch[2]} if isinstance(named, dict) else batch
        if len(batch) not in (1, 2):
            return batch
        if isinstance(key, str):
            named = {key: batch[0]}
        elif isinstance(batch[0], Mapping):
            named = dict(batch[0])
        elif key is not None and isinstance(batch[0], (tuple, list)) and len(batch[0]) == len(key):
            named = dict(zip(key, batch[0], strict=True))
        elif key is not None and len(key) == 1:
            named = {key[0]: batch[0]}
        else:
            return batch
        if len(batch) == 2 and isinstance(target_key, str):
            named.setdefault(target_key, batch[1])
        elif len(batch) == 2 and isinstance(batch[1], Mapping):
            named.update(batch[1])
        return named

    def _predict(self, batch: Any, **kwargs: Any) -> Any:
        return self.forward(batch, **kwargs)

    def _has_custom_metrics(self) -> bool:
        return self._is_overridden("handle_batch") or self._is_overridden("forward")


def _has_default_cache(model: Any) -> bool:
    model = getattr(model, "module", model) if not hasattr(model, "config") else model
    config = getattr(model, "config", None)
    return hasattr(config, "to_diff_dict") and bool(getattr(config, "use_cache", False))


def _is_torch_loss(criterion: Any) -> bool:
    criterion = getattr(criterion, "func", criterion)  # Unwraps a `functools.partial`.
    return str(getattr(criterion, "__module__", "")).startswith(("torch.nn.", "torch._C"))


def _get_entry(batch: Any, key: str, argument: str) -> Any:
    try:
        return batch[key]
    except (KeyError, IndexError, TypeError):
        actual = f"has {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch)}"
        raise KeyError(f"{argument} names {key!r}, but the batch {actual}") from None
