"""Check the version of torch, and import its compiler's private modules."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Earlier versions miss changes to parameters and floats, and round differently on resume.
_MIN_TORCH_VERSION = "2.8"


@contextmanager
def ignore_deprecations() -> Iterator[None]:
    """Hide the compiler's use of deprecated parts of torch, which users cannot fix."""
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        yield


@contextmanager
def guard_compiler_imports() -> Iterator[None]:
    """Report an `ImportError` in the block as an unsupported version of torch."""
    try:
        with ignore_deprecations():
            yield
    except ImportError as error:
        raise RuntimeError(
            f"compile=True does not support torch {torch.__version__}, whose compiler has changed "
            f"({error}); upgrade core-runner, install an earlier torch, or pass compile=False"
        ) from error


def require_torch_version() -> None:
    if torch.__version__ < _MIN_TORCH_VERSION:
        raise RuntimeError(
            f"compile=True needs torch {_MIN_TORCH_VERSION} or later, not {torch.__version__}; "
            "upgrade torch, or pass compile=False, which loads the same checkpoints"
        )
