"""Combine several PyTorch loaders into one, with exact resume."""

from loaders_combined._loader import CombinedLoader
from loaders_combined._modes import CombinedBatch, Mode

__all__ = ["CombinedBatch", "CombinedLoader", "Mode"]
