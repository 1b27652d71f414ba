"""`Encoder.save` replaces only a saved encoder."""

import json

import pytest

from io_petastorm_adaptor import Encoder, Hashed


@pytest.mark.parametrize("names", [[], ["user"], ['quoted": {"é']])
def test_save_replaces_empty_file_and_saved_encoder(tmp_path, names):
    path = tmp_path / "encoder.json"
    path.touch()
    Encoder(dict.fromkeys(names, Hashed(4))).save(path)
    Encoder(dict.fromkeys(names, Hashed(6))).save(path)
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2))
    Encoder({"item": Hashed(8)}).save(path)
    assert Encoder.load(path).sizes == {"item": 8}


@pytest.mark.parametrize(
    "contents", [b"PAR1", b'{"rate": 0.1}', b'{"format": 1, "columns": {"id": "int64"}}']
)
def test_save_refuses_other_files_and_directories(tmp_path, contents):
    path = tmp_path / "config.json"
    path.write_bytes(contents)
    for target in (path, tmp_path):
        with pytest.raises(FileExistsError, match="is not a saved Encoder"):
            Encoder({"user": Hashed(4)}).save(target)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], contents)
