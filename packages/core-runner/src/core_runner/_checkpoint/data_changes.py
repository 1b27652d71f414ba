"""Detects the loaders whose data differs from that of the resumed checkpoint."""

from collections.abc import Mapping
from typing import Any

from core_runner._checkpoint.run_state import RunState
from core_runner._data.fingerprint import DataSignature, compute_data_signature, has_data_changed
from core_runner._distributed.collectives import Communicator
from core_runner._utils.checks import is_training_loader


def compute_signatures(
    loaders: Mapping[str, Any], valid_loader: str | None, communicator: Communicator
) -> dict[str, DataSignature]:
    """Compute the signature of each loader on rank 0, and return them on all ranks.

    A loader that is None gets an empty signature.
    """
    signatures: dict[str, DataSignature] = {name: {} for name in loaders}
    with communicator.propagate_errors():
        for name, loader in loaders.items():
            if communicator.is_rank_zero and loader is not None:
                is_scored = not is_training_loader(name) or name == valid_loader
                signatures[name] = compute_data_signature(loader, load_rows=is_scored)
    return communicator.broadcast_from_rank_zero(signatures)


def record_signatures(
    state: RunState, signatures: dict[str, DataSignature], *, restart_loaders: bool
) -> None:
    """Store `signatures`. After a resume, also set `changed_loaders` and `is_new_restart`."""
    saved, had_restart_option = state.data_signatures, state.has_restart_option
    state.data_signatures, state.has_restart_option = signatures, restart_loaders
    if state.resumed_from is None:
        return
    has_new_training_data = any(
        name not in saved or has_data_changed(saved[name], signature, default=False)
        for name, signature in signatures.items()
        if is_training_loader(name)
    )
    state.is_new_restart = restart_loaders and (has_new_training_data or not had_restart_option)
    state.changed_loaders = {
        name
        for name, signature in signatures.items()
        if has_data_changed(saved.get(name), signature, default=restart_loaders)
    }
