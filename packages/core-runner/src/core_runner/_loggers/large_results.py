"""Omits results with many values, such as a confusion matrix, from the console and from charts."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

MAX_CONSOLE_VALUES, MAX_CHARTED_VALUES = 16, 100
_TRAILING_INDICES = re.compile(r"(/\d+)+$")


def omit_large_results(
    metrics: Mapping[str, float], object_names: Collection[str], max_tensor_size: int
) -> dict[str, float]:
    """Return `metrics` without the large results of the torchmetrics objects in `object_names`.

    A tensor is large above `max_tensor_size` elements. The scalars of one mapping, which have
    names of their own, are large above `MAX_CHARTED_VALUES`.

    Example:
        >>> metrics = {"loss": 0.5, "f1/0": 0.1, "f1/1": 0.2, "f1/2": 0.3}
        >>> omit_large_results(metrics, ["f1"], max_tensor_size=2)
        {'loss': 0.5}
    """
    prefixes = tuple(f"{name}/" for name in object_names)
    groups: dict[str, tuple[str, int]] = {}  # For each key, its result's name and size limit.
    for key in (key for key in metrics if str(key).startswith(prefixes)):
        tensor_name, index_count = _TRAILING_INDICES.subn("", key)
        mapping_name = key.rpartition("/")[0]
        groups[key] = (
            (tensor_name, max_tensor_size) if index_count else (mapping_name, MAX_CHARTED_VALUES)
        )
    sizes = Counter(groups.values())
    omitted_keys = {key for key, group in groups.items() if sizes[group] > group[1]}
    return {key: value for key, value in metrics.items() if key not in omitted_keys}
