"""Files with a plaintext footer and encrypted columns."""

import numpy as np
import pyarrow.fs
import pytest
from parquet_files import collect_rows, write_columns

from io_petastorm_adaptor import HashSplit, ParquetLoader
from io_petastorm_adaptor.__main__ import main

encryption = pytest.importorskip("pyarrow.parquet.encryption")


class HexKmsClient(encryption.KmsClient):
    def wrap_key(self, key_bytes, master_key_identifier):
        return key_bytes.hex()


def write_encrypted(path, row_count):
    configuration = encryption.EncryptionConfiguration(
        footer_key="footer",
        column_keys={"column": ["secret", "user.salary"]},
        plaintext_footer=True,
        double_wrapping=False,
    )
    factory = encryption.CryptoFactory(lambda _: HexKmsClient())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), configuration)
    columns = {
        "secret": np.arange(row_count),
        "id": np.arange(row_count),
        "user": [{"age": 1, "salary": 2}] * row_count,
        "text": list(map(str, range(row_count))),
    }
    options = {"write_page_index": True, "data_page_size": 2_000}
    return write_columns(path, columns, row_count // 2, encryption_properties=properties, **options)


@pytest.mark.parametrize("row_count", [10, 30_000])
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_bytes": 50_000}])
def test_unencrypted_columns_load(tmp_path, row_count, is_remote, options):
    path = write_encrypted(tmp_path / "a", row_count)
    if is_remote:  # The loader treats any other file system than the local one as remote.
        filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
        path, options = "a", options | {"filesystem": filesystem}
    loader = ParquetLoader(path, 1000, columns=["id", "text"], filters=[("id", ">", 0)], **options)
    rows = sorted(collect_rows(loader), key=lambda row: row["id"])
    assert rows == [{"id": n, "text": str(n)} for n in range(1, row_count)]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "'secret', 'user'"),
        ({"columns": ["user.age"]}, "'user'"),
        ({"columns": ["id"], "filters": [("secret", ">", 3)]}, "'secret'"),
        ({"columns": ["id"], "split": HashSplit("secret", 0, 0.5)}, "'secret'"),
    ],
)
def test_encrypted_columns_are_refused_by_name(tmp_path, options, names):
    path = write_encrypted(tmp_path / "a.parquet", 10)
    with pytest.raises(ValueError, match=rf"a.parquet: the columns \[{names}\] are encrypted"):
        ParquetLoader(path, **options)


def test_inspector_marks_encrypted_columns(tmp_path, capsys):
    main([str(write_encrypted(tmp_path / "a", 10))])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "are encrypted" in line] == ["secret", "user"]
