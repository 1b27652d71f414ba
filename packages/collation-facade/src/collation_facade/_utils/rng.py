"""Preserve the state of the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserve_rng_state(device: torch.device | None) -> Iterator[None]:
    """Restore the global generators of Python, NumPy, torch and `device` on exit.

    If `device` is None and CUDA is initialized, the current CUDA device is used.
    """
    if device is None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        device = torch.device("cuda", torch.cuda.current_device())
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    torch_state = torch.get_rng_state()
    has_generator = device is not None and device.type not in ("cpu", "meta")
    device_state = torch.get_device_module(device).get_rng_state(device) if has_generator else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_rng_state(torch_state)
        if device_state is not None:
            torch.get_device_module(device).set_rng_state(device_state, device)
