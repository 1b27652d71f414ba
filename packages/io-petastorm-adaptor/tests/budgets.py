"""Gives a loader a memory budget that small files can exceed."""

from dataclasses import replace


def with_min_bytes(loader, min_bytes):
    """Return `loader`, with `min_bytes` as the lower bound of its memory limits."""
    loader._plan.budget = replace(loader._plan.budget, min_bytes=min_bytes)
    return loader
