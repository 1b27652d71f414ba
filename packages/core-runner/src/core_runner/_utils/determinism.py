"""Implements `deterministic=True`, under which a step gives the same bits in every run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_CUBLAS_VARIABLE, _CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"


@contextmanager
def use_deterministic_algorithms(device: torch.device) -> Iterator[None]:
    """Turn on torch's deterministic algorithms inside the block, and restore the settings after."""
    with ExitStack() as undo:
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        # cuDNN's benchmark chooses an algorithm by timing, which differs between processes.
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = False
        needs_variable = device.type == "cuda" and torch.__version__ < "2.10"
        if needs_variable and _CUBLAS_VARIABLE not in os.environ:
            undo.callback(os.environ.pop, _CUBLAS_VARIABLE, None)
            os.environ[_CUBLAS_VARIABLE] = _CUBLAS_WORKSPACE
            # torch would pass an existing, smaller workspace to cuBLAS with the new size.
            torch._C._cuda_clearCublasWorkspaces()
        yield


def reseed_recurrent_dropout(device_generator: Any) -> None:
    """Make the masks of cuDNN's RNN dropout a function of the state of `device_generator`.

    cuDNN keeps its own dropout state, which no checkpoint can hold, and reseeds it whenever the
    generator's state is set, as after an evaluation or a resume. Setting it before every batch
    makes those events irrelevant.
    """
    device_generator.set_state(device_generator.get_state())
