"""Implements `grow_embeddings=True`: loads saved embedding tables into tables with more rows."""

import numbers
from typing import Any

import torch
from torch import nn

from core_runner._checkpoint.file_format import Checkpoint
from core_runner._checkpoint.frozen import get_live_weights
from core_runner._checkpoint.storage.shards import allocate_like, load_into
from core_runner._checkpoint.storage.trees import (
    copy_weight_containers,
    get_nested,
    iterate_tensors,
)
from core_runner._models.models import Models
from core_runner._utils.errors import CheckpointError

# The per-row buffers of torch's optimizers. Each starts at zero, or at a setting of its group.
_ZERO_BUFFERS = {
    *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
    *("momentum_buffer", "prev", "row_var", "square_avg"),
}
_INITIAL_VALUE_SETTINGS = {"sum": "initial_accumulator_value", "step_size": "lr"}
_PER_COLUMN_BUFFER = "col_var"  # Adafactor's.


class GrownTables:
    """The embedding tables of `models` that have more rows than they have in `checkpoint`.

    Attributes:
        parameters: The weights of those tables.
    """

    def __init__(self, models: Models, checkpoint: Checkpoint) -> None:
        tables = {
            module.weight
            for module in models.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        }
        # A table that is tied to another layer's weight has several keys.
        self._tables_by_key = {
            key: weight
            for key, weight in iterate_tensors(get_live_weights(models))
            if weight in tables and _has_more_rows(weight, checkpoint, key)
        }
        self.parameters = set(self._tables_by_key.values())

    def grow_weights(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return `checkpoint` with the new rows of each table appended from the live weights."""
        checkpoint, grown = copy_weight_containers(checkpoint), {}
        for (*path, name), table in self._tables_by_key.items():
            state_dict = get_nested(checkpoint, path)
            if table not in grown:
                grown[table] = load_into(table.detach().clone(), state_dict[name])
            state_dict[name] = grown[table]
        return checkpoint

    def grow_optimizer_state(
        self, parameter: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the saved `state` of `parameter`, with initial values for its new rows."""
        if parameter not in self.parameters:
            return state
        return {name: _grow_buffer(name, value, parameter, group) for name, value in state.items()}


def _has_more_rows(table: torch.Tensor, checkpoint: Checkpoint, key: tuple[Any, ...]) -> bool:
    try:
        saved_shape = get_nested(checkpoint, key).shape
    except (LookupError, TypeError):
        return False  # The models differ in structure, which the caller reports.
    return bool(saved_shape[1:] == table.shape[1:] and saved_shape[0] < len(table))


def _grow_buffer(name: str, saved: Any, table: torch.Tensor, group: dict[str, Any]) -> Any:
    is_scalar = isinstance(saved, numbers.Number | None) or getattr(saved, "shape", None) == ()
    if is_scalar or name == _PER_COLUMN_BUFFER:
        return saved
    if name in _ZERO_BUFFERS:
        initial_value = 0.0
    elif _INITIAL_VALUE_SETTINGS.get(name) in group:
        initial_value = float(group[_INITIAL_VALUE_SETTINGS[name]])
    else:
        raise CheckpointError(
            f"grow_embeddings cannot initialize the optimizer state {name!r} for new rows; train "
            "the embedding tables with an optimizer of torch.optim, or create them at their final "
            "size"
        )
    shape = torch.Size([len(table), *saved.shape[1:]])
    if getattr(saved, "is_sparse", False):  # SGD's momentum of a table with sparse gradients.
        return saved.clone().sparse_resize_(shape, saved.sparse_dim(), saved.dense_dim())
    return load_into(allocate_like(table, saved, shape).fill_(initial_value), saved)
