"""Data-parallel training, in which ranks may differ in their numbers of batches and items."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from core_runner._distributed.collectives import Communicator
from core_runner._distributed.lockstep import Lockstep, broadcast_first_batch
from core_runner._distributed.reduction_order import set_reproducible_reduction_order
from core_runner._distributed.strategy import SingleProcessStrategy, set_loss_weights
from core_runner._models.dtensors import is_sharded
from core_runner._models.models import Models, find_ddp
from core_runner._models.parameters import get_parameters
from core_runner._models.state_dicts import map_modules
from core_runner._utils import rng
from core_runner._utils.batches import ItemCount, Microbatch


class _Replica(DistributedDataParallel):
    """A DDP wrapper that exposes the attributes, names and state dict of its module."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        self.register_load_state_dict_pre_hook(_add_module_to_keys)  # type: ignore[no-untyped-call]
        self._is_initialized = True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        output = super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
        # Buffers are broadcast once a step. A second call, such as a GAN's, would otherwise
        # overwrite those that the first call's backward needs.
        self.require_forward_param_sync = False
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_package_function = name.startswith("_") or name == "module" or name in vars(self)
        if is_package_function or "_is_initialized" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __reduce_ex__(self, _: object) -> Any:
        return copy.copy, (self.module,)  # A copy or a pickle is of the module alone.

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)


def _add_module_to_keys(_: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
    own = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({f"{prefix}module.{key.removeprefix(prefix)}": each for key, each in own.items()})


class DDPStrategy(SingleProcessStrategy):
    """Replicates the model on each rank and averages the gradients."""

    def __init__(
        self, models: Models, communicator: Communicator, options: Mapping[str, Any] | None
    ) -> None:
        super().__init__(models, communicator)
        self._options = dict(options or {})
        self._wrappers: list[DistributedDataParallel] = []
        self._wrapped: tuple[Any, Any] | None = None
        self._trainable: list[bool] = []
        self._dummy_batch: Any = None  # Runs again once this rank's loader is exhausted.
        self._is_first_step = True
        self._parameters: list[nn.Parameter] = []
        self._checked_optimizers: set[torch.optim.Optimizer] = set()
        self._optimizers: list[torch.optim.Optimizer] = []
        self._manual_steps: list[tuple[int, dict[torch.Tensor, float]]] = []
        self._returns_loss = False
        self._gradient_hooks = ExitStack()
        self._training_buffers: list[torch.Tensor] | None = None  # Set during an evaluation.
        self._lockstep = Lockstep(communicator)

    @property
    def wrappers(self) -> Sequence[DistributedDataParallel]:
        return self._wrappers

    def broadcast_model(self, *, buffers_only: bool) -> None:
        parameters = [] if buffers_only else self.models.parameters()
        self.broadcast_tensors([*parameters, *self.models.buffers()])

    def broadcast_tensors(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors if self.communicator.world_size > 1 else ():
            if not (nn.parameter.is_lazy(tensor) or is_sharded(tensor)):
                broadcast(tensor.detach(), self.models.device)

    @contextmanager
    def enter_training(self, optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
        self._optimizers = optimizers
        with ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._on_optimizer_step))
            yield
        self.broadcast_model(buffers_only=True)

    @contextmanager
    def enter_training_pass(self) -> Iterator[None]:
        self._dummy_batch, self._is_first_step, self._checked_optimizers = None, True, set()
        self._parameters = self.models.parameters()
        yield

    @contextmanager
    def enter_evaluation_pass(self) -> Iterator[None]:
        """Evaluate with rank 0's buffers on all ranks, since a checkpoint holds those."""
        with ExitStack() as stack:
            if not self.communicator.is_rank_zero:
                stack.callback(setattr, self, "_training_buffers", None)
                self._training_buffers = stack.enter_context(_preserve_buffers(self.models))
            self.broadcast_model(buffers_only=True)
            yield
        self._lockstep = Lockstep(self.communicator)

    def pad_evaluation(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        dummy_batches = self._lockstep.get_dummy_batches([each.batch for each in microbatches])
        return microbatches + list(map(_create_dummy_microbatch, dummy_batches))

    def get_training_modules(self) -> tuple[Any, Any]:
        # A wrapper reduces the parameters that were trainable at its construction. Manual
        # optimization freezes and unfreezes within a step, so it keeps the first wrapper.
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if self._wrapped is None or (self._returns_loss and trainable != self._trainable):
            self._wrappers, self._trainable = [], trainable
            model, criterion = (map_modules(each, self._wrap) for each in self.models.given)
            self._wrapped = model, criterion
        for wrapper in self._wrappers:
            wrapper.require_forward_param_sync = True
        return self._wrapped

    def _wrap(self, module: nn.Module) -> Any:
        if not is_callable(module):
            container = copy.copy(module)  # It has no `forward`, so wrap its children.
            parts = {name: self._wrap(part) for name, part in module.named_children()}
            container._modules = module._modules | parts
            return container
        wrapper = find_ddp(module)
        if wrapper is not None and self._options:
            raise ValueError("ddp_options has no effect on a model that is already wrapped")
        if wrapper is None:
            if not any(parameter.requires_grad for parameter in module.parameters()):
                return module
            module = wrapper = _Replica(module, **self._options)
        if self.communicator.world_size > 2:  # Two terms have the same sum in either order.
            set_reproducible_reduction_order(wrapper)
        self._wrappers.append(wrapper)
        return module

    def get_local_buffers(self) -> list[torch.Tensor]:
        if self.communicator.is_rank_zero or self._is_broadcasting_buffers():
            return []
        return self._training_buffers or self.models.buffers()

    def _is_broadcasting_buffers(self) -> bool:
        """Return whether each step begins by broadcasting rank 0's buffers."""
        return all(
            getattr(wrapper, "forward_sync_buffers", wrapper.broadcast_buffers)
            for wrapper in self._wrappers
        )

    def plan_step(
        self, microbatches: list[Microbatch], loader_name: str, position: int
    ) -> ItemCount:
        local_total = sum(each.item_count for each in microbatches)
        total, batch_counts = self._exchange_counts(local_total, len(microbatches))
        set_loss_weights(microbatches, total / self.communicator.world_size)
        if self._is_first_step and 0 == min(batch_counts) < max(batch_counts):
            self._broadcast_dummy_batch(microbatches, loader_name, position)
        self._is_first_step = False
        self.communicator.post_receives()
        dummy_count = self._get_required_batch_count(int(max(batch_counts))) - len(microbatches)
        if dummy_count > 0:
            batch = microbatches[-1].batch if microbatches else self._dummy_batch
            microbatches += [_create_dummy_microbatch(batch) for _ in range(dummy_count)]
            for microbatch in microbatches:
                microbatch.is_last = microbatch is microbatches[-1]
        return total

    def _get_required_batch_count(self, max_batch_count: int) -> int:
        """Return how many batches each rank must run. DDP reduces gradients once per step."""
        return min(max_batch_count, 1)

    def sum_over_ranks(self, item_count: ItemCount) -> ItemCount:
        return self._exchange_counts(item_count, 0)[0]

    def _exchange_counts(
        self, item_count: ItemCount, batch_count: int
    ) -> tuple[ItemCount, list[float]]:
        """Return the total of `item_count` over all ranks, and each rank's `batch_count`."""
        on_host = 0 if isinstance(item_count, torch.Tensor) else item_count
        batch_counts, counts, on_device = self.communicator.all_gather_scalars(
            [batch_count, on_host, on_host is not item_count]
        )
        total: ItemCount = math.fsum(counts)  # Exact, and so the same in any order.
        if any(on_device):
            total = torch.zeros((), device=self.models.device) + item_count
            dist.all_reduce(total)
        return total, batch_counts

    def _broadcast_dummy_batch(
        self, microbatches: list[Microbatch], loader_name: str, position: int
    ) -> None:
        """Give a dummy batch to the ranks that are exhausted at once, as after a resume."""
        has_batches, positions = zip(
            *self.communicator.all_gather((bool(microbatches), position)), strict=True
        )
        if empty_ranks := [rank for rank, batch_count in enumerate(positions) if not batch_count]:
            raise ValueError(
                f"loader {loader_name!r} has no batch for rank(s) {empty_ranks}; every rank needs "
                "one to train on, so use more data or fewer ranks"
            )
        batches = [each.batch for each in microbatches]
        self._dummy_batch = broadcast_first_batch(
            batches, has_batches.index(True), self.communicator
        )

    @contextmanager
    def enter_microbatch(self, microbatch: Microbatch) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in () if microbatch.is_last else self._wrappers:
                if not wrapper.static_graph:  # `no_sync` fails an assertion with it.
                    stack.enter_context(wrapper.no_sync())
            if microbatch.is_dummy:
                self._isolate_dummy_batch(stack)
            if not self._returns_loss:
                stack.enter_context(self._gradient_hooks)
                self._scale_gradients(microbatch.weight)
            yield
        if not self._returns_loss:
            self._compare_manual_steps()

    def _isolate_dummy_batch(self, stack: ExitStack) -> None:
        """Keep a dummy batch from changing buffers, generators and unused parameters."""
        shared = [x for x in self.models.modules() if isinstance(x, nn.SyncBatchNorm)]
        for module in shared:
            _exclude_from_statistics(module, stack)
        updated = {buffer for module in shared for buffer in module.buffers()}
        stack.enter_context(_preserve_buffers(self.models, excluded=updated))
        stack.enter_context(rng.preserve_state(self.models.device))
        # A zero gradient would mark a parameter as used, and momentum would then change it.
        wrappers = [wrapper for wrapper in self._wrappers if wrapper.find_unused_parameters]
        for parameter in _get_trainable_parameters(wrappers):
            node = get_gradient_edge(parameter).node
            stack.enter_context(node.register_prehook(_drop_dense_gradients))

    def _scale_gradients(self, weight: ItemCount) -> None:
        """Scale gradients by `weight` in hooks, since manual optimization returns no loss."""

        def scale_gradient(gradient: torch.Tensor) -> torch.Tensor:
            is_empty = not isinstance(weight, torch.Tensor) and not weight  # Its mean is NaN.
            return torch.zeros_like(gradient) if is_empty else gradient * weight

        if isinstance(weight, torch.Tensor) or weight != 1:
            self._register_gradient_hook(scale_gradient)

    def _register_gradient_hook(self, hook: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for parameter in _get_trainable_parameters(self._wrappers):
            self._gradient_hooks.enter_context(parameter.register_hook(hook))  # type: ignore[no-untyped-call]

    def on_forward_end(self, batch: Any, loss: torch.Tensor | None) -> None:
        self._dummy_batch, self._returns_loss = batch, loss is not None
        self._gradient_hooks.close()

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Check, at each optimizer's first step in a pass, that its gradients were reduced."""
        norms = {}
        if optimizer not in self._checked_optimizers:
            self._checked_optimizers.add(optimizer)
            parameters = get_parameters([optimizer])
            norms = {
                p: 0.0 if p.grad is None else _compute_norm(p.grad)
                for p in parameters
                if not is_sharded(p)
            }
        if self._returns_loss:
            self._compare_gradients(norms)
        else:  # The comparison is a collective, and other ranks may not step this optimizer.
            self._manual_steps.append((self._optimizers.index(optimizer), norms))

    def _compare_manual_steps(self) -> None:
        steps, self._manual_steps = self._manual_steps, []
        if not self.communicator.is_equal_on_all_ranks([index for index, _ in steps]):
            raise RuntimeError(
                "handle_batch has stepped other optimizers on one rank than on another; decide by "
                "what all ranks share, such as self.step, not by the batch or the loss"
            )
        for _, norms in steps:
            self._compare_gradients(norms)

    def _compare_gradients(self, norms: dict[torch.Tensor, float]) -> None:
        if not norms:
            return
        extremes = self.communicator.all_reduce_max(
            [*norms.values(), *(-norm for norm in norms.values())]
        )
        names: dict[torch.Tensor, str] = {
            p: name for root in self.models.roots for name, p in root.named_parameters()
        }
        for parameter, high, low in zip(norms, extremes, extremes[len(norms) :], strict=False):
            if high + low > 1e-3 * high:
                raise RuntimeError(
                    f"the gradient of {names.get(parameter, 'a parameter outside the model')} "
                    "differs between ranks. Run everything that is trained through "
                    "self.model(...), not through its parts or other methods; if some parameters "
                    'go unused, pass ddp_options={"find_unused_parameters": True}'
                )


def _create_dummy_microbatch(batch: Any) -> Microbatch:
    return Microbatch(batch, item_count=0, progress_count=0, weight=0, is_dummy=True)


def broadcast(tensor: torch.Tensor, device: torch.device, rank: int = 0, group: Any = None) -> None:
    dense = tensor.contiguous().to(device)  # gloo takes no notice of strides.
    dist.broadcast(dense, rank, group)
    if dense is not tensor:
        tensor.copy_(dense)


def is_callable(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def _get_trainable_parameters(modules: Sequence[nn.Module]) -> set[nn.Parameter]:
    return {each for module in modules for each in module.parameters() if each.requires_grad}


def _drop_dense_gradients(
    gradients: tuple[torch.Tensor | None, ...],
) -> tuple[torch.Tensor | None, ...]:
    """Replace dense gradients by `None`. DDP requires the sparse ones."""
    return tuple(x if x is not None and x.is_sparse else None for x in gradients)


def _compute_norm(gradient: torch.Tensor) -> float:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return float(torch.linalg.vector_norm(values))


def _exclude_from_statistics(norm: nn.SyncBatchNorm, stack: ExitStack) -> None:
    """Make `norm` join its collectives with zero rows, and pass its input through."""
    inputs: list[torch.Tensor] = []

    def remove_rows(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        inputs.append(arguments[0])
        return arguments[0][:0]

    def restore_input(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        # Backward must still reach `norm` and its parameters.
        return inputs.pop() + 0 * sum((each.sum() for each in norm.parameters()), output.sum())

    stack.enter_context(norm.register_forward_pre_hook(remove_rows))
    stack.enter_context(norm.register_forward_hook(restore_input))


@contextmanager
def _preserve_buffers(
    models: Models, excluded: Collection[torch.Tensor] = frozenset()
) -> Iterator[list[torch.Tensor]]:
    saved_buffers = [
        buffer if buffer in excluded else buffer.clone() for buffer in models.buffers()
    ]
    try:
        yield saved_buffers
    finally:
        models.set_buffers(saved_buffers)
