"""Finds the data of a format 1 state, which has digests but no sketch of its file names.

The release that saved such states could also drop rows that a filter on floats should keep.
"""

import re
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._sources.snapshot import RESTART_HINT, Snapshot
from ..._utils.hashing import compute_digest
from ..dataset import Dataset
from ..file_set_sketch import iter_candidate_sets
from ..reading.batches import iter_batches

_NUMBER_PATTERN = re.compile(r"(?<![\w.])-?\d+\.?\d*(?:e[-+]?\d+)?")


def find_saved_files(
    snapshot: Snapshot, fingerprint: Mapping[str, Any], current: Dataset | None
) -> NDArray[np.bool_] | None:
    """Return a mask of the files in `snapshot` that are not new, or None if that is unknown.

    A candidate set is verified by the state's digest of the names of files with selected rows.
    """
    row_groups: dict[str, list[int]] = {}
    if current is not None:
        row_groups = {file.path: [] for file in current.files}
        for row_group_index, file_index in enumerate(current.file_indices):
            row_groups[current.files[file_index].path].append(row_group_index)
    may_have_rows = np.array([row_groups.get(file.path) != [] for file in snapshot.files], np.bool_)
    candidates = snapshot.select_files(may_have_rows)
    times = [file.modification_time for file in candidates.files]
    for mask in iter_candidate_sets(fingerprint["files"], times):
        if compute_digest("\0".join(compress(candidates.names, mask))) != fingerprint["file names"]:
            continue
        for file in compress(candidates.files, ~mask):
            indices = row_groups.get(file.path)
            if (
                current
                and indices
                and _is_wrongly_dropped(current, indices, fingerprint["filters"])
            ):
                return None
        is_saved = ~may_have_rows
        is_saved[may_have_rows] = mask
        return is_saved
    return None


def check_selected_rows(dataset: Dataset, fingerprint: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the state's filters selected other rows than those of `dataset`."""
    if dataset.find_differences(fingerprint) & {"rows", "filtered rows"}:
        raise ValueError(
            f"the state's filters kept other rows than these do ({fingerprint['rows']:,} then, "
            f"{len(dataset):,} now). Unless the filters or files were changed, the release that "
            "saved it kept the wrong rows, as it could for floats at zero or at a bound. "
            f"{RESTART_HINT}"
        )


def _is_wrongly_dropped(dataset: Dataset, row_group_indices: list[int], filter_text: str) -> bool:
    """Return whether a file only appears new because the old filter dropped all its selected rows.

    Those rows hold a float that equals a zero in an `isin` list, or a literal that its type rounds.
    """
    literals = np.array(_NUMBER_PATTERN.findall(filter_text), np.float64)
    for name in dataset.selection.columns if dataset.selection else ():
        if pa.types.is_floating(data_type := dataset.get_type(name)):
            rounded = literals.astype(f"f{data_type.bit_width // 8}")
            missed = rounded[(rounded != literals) | ((literals == 0) & ("is_in" in filter_text))]
            batches = iter_batches(dataset, [name], row_group_indices)
            values = (arrays[name].to_numpy(zero_copy_only=False) for arrays in batches)
            if all(np.isin(array, missed).all() for array in values):
                return True
    return False
