"""Imports optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, requirement: str, feature: str) -> Any:
    """Import `module`, or raise an error that says to install `requirement` for `feature`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{feature} needs {module}: pip install '{requirement}'") from error
