"""The features, such as `Image` and `ClassLabel`, that Hugging Face's datasets declare."""

from collections.abc import Iterator
from typing import Any

from .dataset import Dataset
from .writer_metadata import find_features

FieldPath = tuple[str, ...]


def iter_features(dataset: Dataset) -> Iterator[tuple[str, FieldPath, dict[str, Any]]]:
    """Yield a file's path, a field's path and its feature, once for each distinct declaration."""
    if key_values := dataset.snapshot.schema_metadata:
        declarations = {dataset.files[0].path: key_values}
    else:
        pairs = zip(dataset.footers, dataset.files, strict=True)
        by_checksum = {footer.features_checksum: file for footer, file in pairs}
        files = [file for checksum, file in by_checksum.items() if checksum is not None]
        footers = dataset.snapshot.storage.map(dataset.parquet_files.get_metadata, files)
        declarations = {f.path: footer.metadata for f, footer in zip(files, footers, strict=True)}
    for file_path, key_values in declarations.items():
        for path, feature in find_features(key_values).items():
            yield file_path, path, feature


def read_class_names(dataset: Dataset) -> dict[FieldPath, list[str]]:
    """Return the names of each `ClassLabel` feature. Raise `ValueError` if files disagree."""
    names: dict[FieldPath, list[str]] = {}
    first_files: dict[FieldPath, str] = {}
    for file_path, path, feature in iter_features(dataset):
        if feature["_type"] == "ClassLabel" and isinstance(feature.get("names"), list):
            first_file = first_files.setdefault(path, file_path)
            if names.setdefault(path, feature["names"]) != feature["names"]:
                raise ValueError(
                    f"{first_file} and {file_path} give different class names for "
                    f"{'.'.join(path)!r}, so one label has two meanings; load them separately"
                )
    return names
