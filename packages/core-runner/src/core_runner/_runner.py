"""`Runner`: the public interface to training, evaluation and prediction."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import torch

from core_runner._callbacks.averaging import WeightAverager
from core_runner._checkpoint.options import CheckpointOptions
from core_runner._checkpoint.run_state import RunState
from core_runner._distributed.launch import choose_device, get_rank_and_world_size
from core_runner._loggers import Logger
from core_runner._loop.assembly import open_loop
from core_runner._loop.interfaces import PrecisionName, Task
from core_runner._loop.loop import Loop
from core_runner._loop.settings import Settings
from core_runner._loss.count_rules import ItemCountRule
from core_runner._loss.loss_sum import LossSum
from core_runner._loss.loss_tracer import LossTracer
from core_runner._loss.sample_weights import WeightedLoss
from core_runner._loss.weighting import LossSpec
from core_runner._metrics.metric import check_loader_names, normalize_metrics, split_metrics
from core_runner._prediction import (
    CachedTransfer,
    add_kept_entries,
    iterate_in_lockstep,
    prepare_prediction,
    shard_for_prediction,
)
from core_runner._step.results import extract_scalars, split_result
from core_runner._utils import rng
from core_runner._utils.batches import ItemCount, count_rows, is_combined, unwrap_combined
from core_runner._utils.checks import as_list, is_package_function, is_training_loader, require_name


@dataclass(frozen=True, slots=True)
class LossConfig:
    """What a runner derives from its model and criterion at the start of a pass.

    Attributes:
        count_rule: How the loss counts its items, if it is a known one.
        is_count_exact: Whether the built-in `count_items` is exact.
        weighted_loss: Replaces the criterion under `weight_key`.
        checked_shapes: The pairs of output and target shapes that were checked for broadcasting.
    """

    count_rule: ItemCountRule | None = None
    is_count_exact: bool = False
    weighted_loss: WeightedLoss | None = None
    checked_shapes: set[Any] = field(default_factory=set)


class Runner:
    """Train, evaluate and predict with a model that computes its own loss.

    The model is called with the batch. It returns the loss, a mapping that holds `loss_key`, or
    a pair of such a mapping and its outputs. For anything else, override `handle_batch`.

    Args:
        model: A module, or a dict or list of modules for your own `handle_batch`.
        device: The device of models and batches. By default `cuda:LOCAL_RANK` if there is CUDA,
            else the CPU.
        loss_key: The loss's name, in what the model returns and in the metrics. A list trains on
            the sum of those entries, which the metrics name `"loss"`.

    Attributes:
        protocol_version: The version of the callback protocol.
        rank: This process's rank.
        world_size: The number of ranks.
        num_epochs: The run's limit on epochs, or `None`.
        max_steps: The run's limit on optimizer steps, or `None`.
        valid_loader: The loader that selects the best checkpoint. `on_experiment_start` may set it.
        valid_metric: The metric that selects it. `on_experiment_start` may set it.
        minimize_valid_metric: Whether lower is better. `on_experiment_start` may set it.
        loader_key: The name of the loader that is running.
        is_train_loader: Whether that loader is trained on.
        is_requested_evaluation: Whether it runs because of `request_evaluation`.
        dataloader_idx: The index of the combined loader's child that gave the batch.
        batch: The current batch, on the device. `on_batch_start` may replace it.
        output: The model's output for that batch.
        batch_metrics: The batch's means. Each entry is averaged over the pass.
        loader_metrics: The pass's results, from `on_loader_end` on.
        exception: The exception, in `on_exception`.

    Example:
        >>> class Square(torch.nn.Linear):
        ...     def forward(self, batch):
        ...         return super().forward(batch).square().mean()
        >>> model = Square(2, 1)
        >>> runner = Runner(model)
        >>> runner.train(
        ...     loaders={"train": [torch.ones(4, 2)] * 3},
        ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        ...     verbose=False,
        ... )
        >>> runner.step
        3
    """

    protocol_version = 1

    def __init__(
        self,
        model: Any = None,
        device: str | torch.device | None = None,
        *,
        loss_key: str | Sequence[str] = "loss",
    ) -> None:
        self.model: Any = model
        self.device = choose_device(device)
        self.loss_key = loss_key if isinstance(loss_key, str) else "loss"
        self._loss_sum = None if isinstance(loss_key, str) else LossSum(loss_key)
        self.rank, self.world_size = get_rank_and_world_size()
        self.criterion: Any = None
        self.metrics: Any = None
        self.precision: PrecisionName = "fp32"
        self.optimizer: Any = None
        self.scheduler: Any = None
        self._loop: Loop | None = None
        self._averaging = WeightAverager()
        self._compiled_prediction: Callable[..., Any] | None = None
        self._prediction_loader: Iterable[Any] | None = None
        self._transfer = CachedTransfer()
        self._loss_config, self._is_in_pass = LossConfig(), False
        self._is_zipped = False  # Whether the latest batch holds batches of several loaders.
        vars(self).update(_create_run_attributes())

    _loaders: Mapping[str, Iterable[Any]]
    num_epochs: int | None
    max_steps: int | None
    valid_loader: str | None
    valid_metric: str | None
    minimize_valid_metric: bool | None
    loader_key: str | None
    is_train_loader: bool
    is_requested_evaluation: bool
    dataloader_idx: int
    batch: Any
    output: Any
    batch_metrics: dict[str, Any]
    loader_metrics: dict[str, float]
    exception: BaseException | None
    _state: RunState

    @property
    def loaders(self) -> Mapping[str, Iterable[Any]]:
        """The run's loaders by name. It is read-only: a checkpoint holds each loader's position."""
        return MappingProxyType(self._loaders)

    @property
    def epoch(self) -> int:
        """The current epoch. The first is 1."""
        return self._state.epoch

    @property
    def step(self) -> int:
        """Optimizer steps completed in the whole run."""
        return self._state.step

    @property
    def item_count(self) -> float:
        """Items trained on in the whole run by all ranks: the declared count, or else rows.

        It is an `int` unless counts are fractions. Reading it waits for the device only if the
        batches were counted there.
        """
        return self._state.item_count

    @property
    def elapsed(self) -> float:
        """Seconds spent training, without evaluations and checkpoints."""
        return self._state.elapsed

    @property
    def epoch_metrics(self) -> dict[str, dict[str, float]]:
        """`{loader: {name: value}}` for the loaders that ran in this epoch."""
        return self._state.epoch_metrics

    @property
    def best_metric(self) -> float | None:
        """The best `valid_metric` so far, or `None` before the first."""
        return self._state.best_metric

    @property
    def grad_norm(self) -> float | None:
        """The latest step's gradient norm before clipping, or `None` without `clip_grad_norm`.

        Reading it waits for the device.
        """
        norm = self._state.grad_norm
        return None if norm is None else float(norm)

    @property
    def resumed_from(self) -> Path | str | None:
        """The checkpoint that this run continues, if any."""
        return self._state.resumed_from

    @property
    def checkpoint_path(self) -> Path | str | None:
        """The latest checkpoint that was committed or resumed from. A URL is a string."""
        return self._state.checkpoint_path

    def handle_batch(self, batch: Any) -> torch.Tensor | Mapping[str, torch.Tensor] | None:
        """Run one batch, in training and in evaluation.

        Returns:
            The loss, a mean over items: the runner then does backward and steps every optimizer.
            If `loss_key` is a list, a mapping that holds those entries will do.
            Or `None`, if this method has done that itself whenever `is_train_loader` is set.
        """
        result = self.output = self.model(batch)
        if isinstance(result, torch.Tensor):
            return result
        losses, self.output = split_result(result)
        self.batch_metrics.update(extract_scalars(losses, with_means=losses is not result))
        if self._loss_sum is not None:
            return self._loss_sum(losses, self.batch_metrics)
        key = self.loss_key
        if key == "loss":  # A model may name the entry that it is to be trained on.
            unwrapped_model = self._loop.models.model if self._loop else self.model
            key = getattr(unwrapped_model, "training_key", key)
        if key not in losses:
            require_name("loss_key", key, losses)
        return losses[key]  # type: ignore[no-any-return]

    def count_items(self, batch: Any) -> ItemCount | Mapping[str, ItemCount]:
        """Return the denominator of the batch's loss. It may be a fraction, or 0.

        It weights the batch in metrics, in accumulation and among ranks, and is called before the
        batch moves to the device. If `loss_key` is a list, it may return a count for each entry.

        Unless this is overridden or the loss is a known one, the runner measures the count on
        every batch whose weight matters, which is slower and runs compiled code eagerly.
        """
        rule = self._loss_config.count_rule
        item_count = None if rule is None else rule.count(batch)
        return self._count_rows(batch) if item_count is None else item_count

    def train(
        self,
        *,
        loaders: Mapping[str, Iterable[Any]],
        model: Any = None,
        criterion: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        callbacks: Sequence[Any] | Mapping[str, Any] = (),
        metrics: Mapping[str, Any] | None = None,
        loggers: Sequence[Logger] | Mapping[str, Logger] | None = None,
        num_epochs: int | None = None,
        max_steps: int | None = None,
        max_items: int | None = None,
        accumulate: int = 1,
        batches_per_step: int | None = None,
        clip_grad_norm: float | None = None,
        precision: PrecisionName = "fp32",
        seed: int = 42,
        logdir: str | PathLike[str] | None = None,
        resume: str | PathLike[str] | None = None,
        restart_loaders: bool = False,
        checkpoint_seconds: float | None = 600,
        valid_loader: str | None = None,
        valid_metric: str | None = None,
        minimize_valid_metric: bool | None = None,
        load_best_on_end: bool = False,
        divided: Collection[str] = (),
        ddp_options: Mapping[str, Any] | None = None,
        verbose: bool | None = None,
        keep_checkpoints: int = 2,
        log_steps: int | None = None,
        save_frozen: bool = True,
        background_saves: bool = False,
        warm_start: str | PathLike[str] | None = None,
        compile: bool = False,  # noqa: A002
        cuda_graph: bool = False,
        deterministic: bool = False,
        grow_embeddings: bool = False,
    ) -> None:
        """Run the loaders in their order, epoch after epoch.

        Args:
            loaders: Iterables by name. Names that start with `train` are trained on, and all
                others are evaluated.
            model: Replaces the runner's model.
            criterion: The loss function, for `SupervisedRunner` or your own `handle_batch`.
            optimizer: An optimizer, or a list or dict of them.
            scheduler: A scheduler, or a list or dict of them.
            scheduler_interval: When schedulers advance. Required unless all are
                `ReduceLROnPlateau`, which advances after each validation.
            callbacks: Objects with `on_*` methods, called in this order.
            metrics: By name, torchmetrics objects and functions `(output, target)` that return
                one value per item.
            loggers: Replace the default, which writes `logdir/metrics.csv`.
            num_epochs: The run's total of epochs. Without any limit, there is one.
            max_steps: The run's total of optimizer steps. If that cuts an epoch short, its
                evaluation loaders still run.
            max_items: Ends the run like `max_steps`, after the step at which `item_count` reaches
                this number.
            accumulate: Batches in one optimizer step on each rank, weighted by their items.
            batches_per_step: Batches in one optimizer step over all ranks, instead of `accumulate`.
                It must be a multiple of `world_size`.
            clip_grad_norm: The largest norm of all gradients together.
            precision: `"bf16"` and `"fp16"` turn autocast on, and `"fp16"` loss scaling too.
            seed: Seeds the global generators of Python, NumPy and torch, differently on each rank.
                Their previous states are restored when the call ends.
            logdir: The directory or URL for checkpoints and logs. One that holds checkpoints
                needs `resume`.
            resume: A checkpoint's path, or `"auto"` for the newest in `logdir`, if there is one.
            restart_loaders: On resume, keep all other state but start a new epoch on the given
                data.
            checkpoint_seconds: The time after which a checkpoint is due, or `None` for never.
            valid_loader: The loader that picks the best checkpoint. By default `"valid"`, else
                the only one whose name starts with `val`.
            valid_metric: The metric that picks it. By default the loss.
            minimize_valid_metric: Whether lower is better. Required unless the metric is the loss
                or declares `higher_is_better`.
            load_best_on_end: Leave the model with its best weights rather than its last.
            divided: Loaders that already give each rank its own data.
            ddp_options: Keyword arguments for `DistributedDataParallel`.
            verbose: `False` prints nothing. Otherwise there is one line per epoch, a closing
                summary and, on a terminal, a progress bar.
            keep_checkpoints: The number of newest checkpoints to keep, in addition to the best.
            log_steps: Also log the means of every so many steps, under `<loader>/recent`.
            save_frozen: `False` leaves frozen parameters out of checkpoints. A resume checks that
                the script has given them the same values.
            background_saves: Write checkpoints from a copy in memory, while training continues.
            warm_start: A checkpoint, or its directory, whose weights and optimizers' moments this
                new run starts from. `resume="auto"` wins once `logdir` has a checkpoint.
            grow_embeddings: Let `warm_start` load an embedding table, and its optimizer state, into
                one with more rows. The new rows keep the script's initial values.
            compile: Compile forward, backward, clipping and the update into one graph. Later
                evaluations and predictions are compiled too. It needs a C++ compiler.
            cuda_graph: With `compile`, replay the step as a CUDA graph. It gives the same results,
                and has no effect on the CPU.
            deterministic: Use torch's deterministic algorithms during this call. On a GPU, a
                resume is exact only with this.

        Raises:
            CheckpointError: The checkpoint is corrupt, or is of another model or other data.
            FloatingPointError: The training loss is not finite.
        """
        if self._loop is not None:
            raise RuntimeError("this runner is already running; use another for a nested run")
        settings = Settings(
            loaders=loaders,
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            callbacks=callbacks,
            loggers=loggers,
            num_epochs=num_epochs,
            max_steps=max_steps,
            max_items=max_items,
            accumulate=accumulate,
            batches_per_step=batches_per_step,
            clip_grad_norm=clip_grad_norm,
            precision=precision,
            seed=seed,
            checkpoint=CheckpointOptions(
                logdir=logdir,
                resume=resume,
                warm_start=warm_start,
                grow_embeddings=grow_embeddings,
                restart_loaders=restart_loaders,
                keep_checkpoints=keep_checkpoints,
                save_frozen=save_frozen,
                background_saves=background_saves,
                load_best_on_end=load_best_on_end,
            ),
            checkpoint_seconds=checkpoint_seconds,
            log_steps=log_steps,
            divided=divided,
            ddp_options=ddp_options,
            compile=compile,
            cuda_graph=cuda_graph,
            deterministic=deterministic,
            verbose=verbose is not False,
        )
        check_loader_names(metrics, loaders)
        self._averaging.restore_raw_weights()  # `predict_loader` may have left averaged weights.
        self._averaging = WeightAverager(as_list(callbacks))
        vars(self).update(_create_run_attributes())
        self.model = self.model if model is None else model
        self.criterion, self.metrics, self.precision = criterion, metrics, precision
        self.optimizer, self.scheduler = optimizer, scheduler
        self._compiled_prediction = None
        if compile:
            from core_runner._step.compiled.prediction import CompiledPrediction

            self._compiled_prediction = CompiledPrediction(
                verbose=settings.verbose and not self.rank
            )
        self.valid_loader, self.valid_metric = valid_loader, valid_metric
        self.minimize_valid_metric = minimize_valid_metric
        self._run_loop(settings)

    def evaluate_loader(
        self,
        loader: Iterable[Any],
        *,
        model: Any = None,
        criterion: Any = None,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Sequence[Any] | Mapping[str, Any] = (),
        precision: PrecisionName | None = None,
        seed: int = 42,
        divided: bool = False,
        verbose: bool | None = None,
    ) -> dict[str, float]:
        """Run one pass, named `"valid"`, in eval mode and without gradients.

        The arguments are those of `train`, and the model, criterion, metrics and precision
        default to the last run's. The runner, the modules' modes and the global generators are
        left as they were. Under `torchrun`, every rank must call this.

        Returns:
            The loss and the metrics, over all items on all ranks.
        """
        settings = Settings(
            loaders={"valid": loader},
            callbacks=callbacks,
            precision=precision or self.precision,
            seed=seed,
            divided=["valid"] if divided else [],
            verbose=bool(verbose),
            compile=self._compiled_prediction is not None,
        )
        overrides = {"model": model, "criterion": criterion, "metrics": metrics}
        overrides["_averaging"] = WeightAverager(as_list(callbacks)) or None
        temporary = _create_run_attributes() | {k: v for k, v in overrides.items() if v is not None}
        previous = {name: getattr(self, name) for name in temporary}
        vars(self).update(temporary)
        try:
            self._run_loop(settings)
            return self.epoch_metrics["valid"]
        finally:
            vars(self).update(previous)

    def predict_batch(self, batch: Any, **kwargs: Any) -> Any:
        """Return the model's output for `batch`, in eval mode and without gradients.

        Args:
            batch: A batch in the format that training takes. The target is optional.
            **kwargs: Passed on to the model.
        """
        predict: Callable[..., Any] = self._predict
        if self._compiled_prediction is not None:
            predict = partial(self._compiled_prediction, predict)
        if self._prediction_loader is not None:  # `predict_loader` has prepared model and batch.
            return predict(self._unwrap_batch(batch, self._prediction_loader)[0], **kwargs)
        batch = self._transfer(self._unwrap_batch(batch, None)[0], self.device)
        with prepare_prediction(self, self._averaging) as precision, torch.no_grad():
            return precision.autocast(predict)(batch, **kwargs)

    def predict_loader(
        self,
        loader: Iterable[Any],
        *,
        model: Any = None,
        keep: str | Sequence[str] = (),
        divide: bool | None = None,
    ) -> Iterator[Any]:
        """Yield `predict_batch` of each batch.

        The model is in eval mode until the iterator ends or is closed.

        Args:
            loader: Any iterable. Under `torchrun`, one that has a `shard` gives each rank its
                own rows, and any other needs `divide`.
            model: Replaces the runner's model.
            keep: Entries of the batch, such as ids, to yield in one dict with the outputs. They
                are not moved. An output that is no mapping is then named `"output"`.
            divide: `True` divides the loader among the ranks as `evaluate_loader` does, so that
                each row is scored once. Every rank must then call this. `False` iterates the
                loader as it is.
        """
        self.model = self.model if model is None else model
        keep = [keep] if isinstance(keep, str) else list(keep)
        device, no_grad = self.device, torch.no_grad()
        with (
            shard_for_prediction(loader, device, divide=divide) as shard,
            prepare_prediction(self, self._averaging) as precision,
        ):
            predict = precision.autocast(self.predict_batch)
            for batch, is_dummy in iterate_in_lockstep(shard, self.model, device):
                self._averaging.apply_averaged_weights()
                # Neither setting may stay active while the caller's code runs between batches.
                self._prediction_loader = shard
                try:
                    with no_grad:
                        output = predict(self._transfer(batch, device))
                finally:
                    self._prediction_loader = None
                if is_dummy:
                    continue
                if keep:
                    output = add_kept_entries(
                        output, self._unwrap_batch(batch, shard)[0], keep, device
                    )
                yield output

    def skip_loader(self, name: str) -> None:
        """Leave a loader out of this epoch. Call it in `on_epoch_start`."""
        state = self._get_loop().state
        require_name("skip_loader", name, self.loaders)
        if not state.can_skip_loaders:
            raise RuntimeError("skip_loader can only be called in on_epoch_start")
        state.remaining_loaders = [other for other in state.remaining_loaders if other != name]

    def request_evaluation(self, name: str) -> None:
        """Evaluate a loader at the next step boundary, without disturbing training."""
        requests = self._get_loop().requests
        require_name(
            "request_evaluation", name, [x for x in self.loaders if not is_training_loader(x)]
        )
        requests.evaluations.append(name)
        requests.is_pending = True

    def request_checkpoint(self) -> None:
        """Save at the next step boundary, after any requested evaluation. Needs a `logdir`."""
        loop = self._get_loop()
        if not loop.checkpointer.has_logdir:
            raise ValueError(
                "request_checkpoint needs a directory to save in; pass logdir to train()"
            )
        loop.requests.checkpoint = loop.requests.is_pending = True

    def request_stop(self) -> None:
        """End the run at the next step boundary, with a checkpoint if there is a `logdir`."""
        requests = self._get_loop().requests
        requests.stop = requests.is_pending = True

    def log_image(self, name: str, image: torch.Tensor) -> None:
        """Send rank 0's `image` to each logger that takes images, at the current step.

        Args:
            name: The name under which the loggers store the image.
            image: A `[channels, height, width]` tensor with 1, 3 or 4 channels. It holds uint8,
                bool, or floats, which are clamped to the range from 0 to 1.
        """
        self._get_loop().reporter.loggers.log_image(name, image, epoch=self.epoch, step=self.step)

    def _get_loop(self) -> Loop:
        if self._loop is None:
            raise RuntimeError("no run is in progress; call this from a callback or handle_batch")
        return self._loop

    def _run_loop(self, settings: Settings) -> None:
        self._loaders = dict(settings.loaders)
        self.num_epochs, self.max_steps = settings.num_epochs, settings.max_steps
        task = Task(
            unwrap_batch=self._unwrap_batch,
            configure_loss=self._configure_loss,
            compute_loss=self._compute_loss,
            select_output=self._select_output,
            select_target=self._select_target,
            require_metric=self._require_metric,
            has_custom_step=self._is_overridden("handle_batch"),
        )
        outer_loop = self._loop  # A callback may call `evaluate_loader`.
        try:
            with (
                outer_loop.clock.pause() if outer_loop else nullcontext(),
                rng.preserve_state(self.device),
                open_loop(self, task, settings, self._state, self._averaging) as self._loop,
            ):
                self._loop.run()
        finally:
            self._loop = outer_loop

    def _predict(self, batch: Any, **kwargs: Any) -> Any:
        return self.model(batch, **kwargs)

    def _count_rows(self, batch: Any) -> int:
        return count_rows(batch, is_zipped=self._is_zipped)

    def _compute_loss(self, batch: Any) -> Any:
        result = self.handle_batch(batch)
        return result if self._loss_sum is None else self._sum_losses(result)

    def _sum_losses(self, result: Any) -> Any:
        """Return `result`, or the sum of its entries if it is a mapping and `loss_key` a list."""
        if self._loss_sum is None or not isinstance(result, Mapping):
            return result
        return self._loss_sum(result, self.batch_metrics)

    @contextmanager
    def _configure_loss(self) -> Iterator[LossSpec]:
        """Derive `_loss_config` for a pass. A nested pass restores the outer pass's afterwards."""
        outer_config, was_in_pass = self._loss_config, self._is_in_pass
        config = self._loss_config = self._create_loss_config()
        has_custom_count = self._is_overridden("count_items")
        is_count_declared = has_custom_count or config.is_count_exact
        row_rule = None
        if config.count_rule is not None and not is_count_declared:
            row_rule = ItemCountRule("rows", config.count_rule.path)
        self._is_in_pass = True
        try:
            yield LossSpec(
                loss_key=self.loss_key,
                loss_sum=self._loss_sum,
                count_items=self.count_items,
                count_rows=self._count_rows,
                is_count_declared=is_count_declared,
                has_custom_count=has_custom_count,
                count_progress=None if row_rule is None else row_rule.count,
                trace_criterion=self._get_criterion_tracing(),
            )
        finally:
            self._is_in_pass = was_in_pass
            if was_in_pass:
                self._loss_config = outer_config

    def _create_loss_config(self) -> LossConfig:
        return LossConfig()

    def _get_criterion_tracing(self) -> Callable[[LossTracer], AbstractContextManager[Any]] | None:
        """Return the value of `LossSpec.trace_criterion`."""
        return None

    def _unwrap_batch(self, batch: Any, loader: Any) -> tuple[Any, int]:
        """Return the batch in the form that `handle_batch` takes, and its `dataloader_idx`."""
        if not is_combined(batch):
            self._is_zipped = False
            return batch, 0
        inner, self._is_zipped = unwrap_combined(batch, loader)
        return inner, batch.dataloader_idx

    def _select_output(self, outputs: Any) -> Any:
        """Return the part of `outputs` that the criterion and the metrics get."""
        return outputs

    def _select_target(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return batch.get("targets", batch)
        return batch[1] if type(batch) in (tuple, list) and len(batch) == 2 else batch

    def _is_overridden(self, method: str) -> bool:
        return not is_package_function(getattr(self, method))

    def _has_custom_metrics(self) -> bool:
        return True  # The model may return any metric.

    def _require_metric(self, argument: str, name: str, loader: str) -> None:
        """Raise if the metric `name` is unknown, unless the user's code may still produce it."""
        hooks = ["on_batch_start", "on_batch_end", "on_loader_end"]
        hooks += ["on_step_end"] if is_training_loader(loader) else []
        if self._has_custom_metrics() or self._get_loop().hooks.has_user_hooks(*hooks):
            return
        functions, objects = split_metrics(normalize_metrics(self.metrics))
        if not any(name.startswith(f"{each}/") for each in objects):
            require_name(argument, name, [self.loss_key, *functions, *objects])


def _create_run_attributes() -> dict[str, Any]:
    """Return the initial values of the runner's attributes that belong to one run."""
    return {
        "_loaders": {},
        "num_epochs": None,
        "max_steps": None,
        "valid_loader": None,
        "valid_metric": None,
        "minimize_valid_metric": None,
        "_state": RunState(),
        "loader_key": None,
        "is_train_loader": False,
        "is_requested_evaluation": False,
        "dataloader_idx": 0,
        "batch": None,
        "output": None,
        "batch_metrics": {},
        "loader_metrics": {},
        "exception": None,
    }
