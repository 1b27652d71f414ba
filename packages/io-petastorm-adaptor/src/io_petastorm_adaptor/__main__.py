"""Show how `ParquetLoader` loads a source: `python -m io_petastorm_adaptor SOURCE`."""

import argparse
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ._columns.batch_schema import BatchSchema, get_default_columns
from ._columns.cells.image_cells import has_path_field
from ._columns.fields import FieldPath
from ._columns.options import ColumnOptions
from ._columns.spark_vectors import is_spark_vector
from ._dataset.dataset import Dataset
from ._dataset.features import iter_features
from ._sources.opening import open_source
from ._utils.arrow_types import iter_leaves
from ._utils.locations import redact_text

_MAX_TYPE_LENGTH = 40
_LISTED_CLASS_COUNT = 3


def describe_dataset(dataset: Dataset) -> str:
    """Return a line of totals, and a table with one line for each column."""
    null_counts: Counter[FieldPath] = Counter()
    for _, path, count in dataset.iter_null_counts(dataset.names):
        null_counts[path] += count
    features = {path: feature for _, path, feature in iter_features(dataset)}
    table = [("column", "stored as", "nulls", "arrives as")]
    for name in get_default_columns(dataset):
        data_type, feature = dataset.get_type(name), features.get((name,), {})
        table.append((
            name if name.isprintable() else repr(name),
            _describe_type(data_type, feature),
            _describe_nulls(name, data_type, null_counts, len(dataset)),
            _describe_output(dataset, name, feature),
        ))  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    row_group_count = sum(len(footer.row_counts) for footer in dataset.footers)
    counts = {"row": len(dataset), "file": len(dataset.files), "row group": row_group_count}
    totals = ", ".join(f"{count:,} {unit}{'s' * (count != 1)}" for unit, count in counts.items())
    return "\n".join([totals, "", *lines])


def _describe_type(data_type: pa.DataType, feature: Mapping[str, Any]) -> str:
    if feature.get("_type") in ("Image", "Audio", "ClassLabel"):
        return (
            f"list of {feature['_type']}" if hasattr(data_type, "value_type") else feature["_type"]
        )
    text = str(data_type)
    return text if len(text) <= _MAX_TYPE_LENGTH else f"{text[: _MAX_TYPE_LENGTH - 3]}..."


def _describe_nulls(
    name: str, data_type: pa.DataType, null_counts: Counter[FieldPath], row_count: int
) -> str:
    """Format the number of null rows. Footers count the nulls of each leaf separately."""
    leaves = list(iter_leaves([pa.field(name, data_type)]))
    if is_spark_vector(data_type):
        del leaves[1:]
    counts = sorted(null_counts[leaf.path] for leaf in leaves)
    # A list's count includes its empty rows and null items.
    count, is_exact = counts[-1], not any(leaf.is_repeated for leaf in leaves)
    if has_path_field(data_type) and data_type.get_field_index("bytes") >= 0:
        # An image or audio struct is null only where both its bytes and its path are.
        count, is_exact = counts[0], counts[-1] == row_count
    return f"{count:,}" if is_exact or not count else f"at most {count:,}"


def _describe_output(dataset: Dataset, name: str, feature: Mapping[str, Any]) -> str:
    is_image = feature.get("_type") == "Image"
    options = ColumnOptions([name], images=[name] if is_image else [])
    try:
        text = BatchSchema(dataset, options).entries[0].column.describe()
    except (ValueError, ImportError) as error:
        if "fill_nulls=" not in str(error):
            return f"an error: {error}"
        options.fill_nulls = {name: 0}
        text = f"{BatchSchema(dataset, options).entries[0].column.describe()}, with fill_nulls"
    if is_image:
        return f"{text}, with images=[{name!r}]"
    if feature.get("_type") == "Audio":
        return f"{text}; decode it in map_cells"
    if feature.get("_type") == "ClassLabel" and isinstance(names := feature.get("names"), list):
        listed = ", ".join(f"{item!r:.30}" for item in names[:_LISTED_CLASS_COUNT])
        ellipsis = ", ..." if len(names) > _LISTED_CLASS_COUNT else ""
        return f"{text}; {len(names):,} classes: {listed}{ellipsis}"
    return text


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m io_petastorm_adaptor",
        description="Show a dataset's size, and the tensor that each column becomes.",
    )
    parser.add_argument("source", nargs="+", help="a file, directory, glob or URL")
    parser.add_argument("--split", help="the name of a split in a Hugging Face dataset")
    options = parser.parse_args(arguments)
    source = options.source
    try:
        snapshot = open_source(source, None, options.split).get_snapshot()
        print(describe_dataset(Dataset(snapshot, all_nulls=True)))
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"error: {redact_text(error, *source)}")


if __name__ == "__main__":
    main()
