"""Exceptions that several subpackages raise."""

import difflib
from collections.abc import Iterable


class ColumnError(ValueError):
    """A value cannot be converted to its column's output type. The loader adds the file's path."""


class UnknownNameError(ValueError):
    """An option names a column that the data does not have."""


def make_unknown_name_error(option: str, name: str, known: Iterable[str]) -> ValueError:
    """Return the error for `option` naming the column `name`, with the closest match in `known`."""
    names = list(known)
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f"did you mean {by_lower_case[matches[0]]!r}? " if matches else ""
    listing = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return UnknownNameError(
        f"{option} names the unknown column {name!r}; {hint}Available columns: {listing}"
    )
