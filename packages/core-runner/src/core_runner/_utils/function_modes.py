"""A workaround that every `TorchFunctionMode` needs in order to leave results unchanged.

collation-facade and core-runner hold identical copies of this file.
"""

import inspect
from typing import Any

import torch
from torch.nn import functional


def get_call_keywords(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Return `kwargs`, plus any keyword argument that torch omitted when it called the mode.

    `l1_loss` omits `weight` when it dispatches to a mode, so the loss would be unweighted. The
    argument is then available only in the frame of the pending `l1_loss` call.
    """
    kwargs = kwargs or {}
    if function is not functional.l1_loss or "weight" in kwargs or torch.compiler.is_compiling():
        return kwargs
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return kwargs if frame is None else kwargs | {"weight": frame.f_locals["weight"]}
