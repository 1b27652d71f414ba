"""Hugging Face's `Image`, `Audio` and `ClassLabel` features, in the loader and the inspector."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from petastorm_files import encode_image

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor.__main__ import main

PNG = encode_image(np.zeros((2, 4), np.uint8), "PNG")
FILE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def create_table(names=("cat", "dog")):
    label = {"_type": "ClassLabel", "names": names}
    features = {
        "image": {"_type": "Image"},
        "frames": {"_type": "List", "feature": {"_type": "Image"}},
        "audio": {"_type": "Audio"},
        "label": label,
        "objects": {"category": [label]},
    }
    columns = {
        "image": pa.array([{"bytes": PNG}] * 3, FILE_TYPE),
        "frames": [[{"bytes": PNG, "path": "a.png"}]] * 3,
        "audio": pa.array([{"bytes": b"RIFF"}, None, None], FILE_TYPE),
        "label": [0, 1, 1],
        "objects": [{"category": [0]}] * 3,
    }
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def test_inspector_names_features_and_counts_null_rows(tmp_path, capsys):
    pq.write_table(create_table(), tmp_path / "a.parquet")
    main([str(tmp_path)])
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[3:7]] == [
        "image Image 0 uint8[rows, 2, 4, 3], with images=['image']",
        "frames list of Image 0 list of lists, with images=['frames']",
        "audio Audio 2 {bytes: list of bytes, path: list of str}; decode it in map_cells",
        "label ClassLabel 0 int64[rows]; 2 classes: 'cat', 'dog'",
    ]


def test_class_names_are_listed_by_column_key_and_field(tmp_path):
    pq.write_table(create_table(), tmp_path / "a.parquet")
    names = ["cat", "dog"]
    for source in (tmp_path, create_table()):
        loader = ParquetLoader(source, columns={"y": "label", "image": "image"})
        assert loader.class_names == {"label": names, "objects.category": names, "y": names}
    assert ParquetLoader(pa.table({"label": [0]})).class_names == {}


def test_conflicting_class_names_raise(tmp_path):
    pq.write_table(create_table(), tmp_path / "a.parquet")
    pq.write_table(create_table(["dog", "cat"]), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet and .*b\.parquet give different class names"):
        _ = ParquetLoader(tmp_path).class_names
