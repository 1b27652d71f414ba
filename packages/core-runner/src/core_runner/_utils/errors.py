"""`CheckpointError`, and text that several error messages share."""

from collections.abc import Sequence

from core_runner._utils.locations import redact_text

RESTART_HINT = (
    "pass restart_loaders=True to keep all other state and start a new epoch on the given data"
)


class CheckpointError(ValueError):
    """A checkpoint is damaged, or is incompatible with the run that loads it."""

    def __init__(self, *args: object) -> None:
        # Messages name the checkpoint's URL, which may hold credentials.
        super().__init__(*(redact_text(x) if isinstance(x, str) else x for x in args))


def join_truncated(items: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` items with semicolons, and state how many were omitted."""
    omitted = [f"and {len(items) - max_count} more"] if len(items) > max_count else []
    return "; ".join([*items[:max_count], *omitted])
