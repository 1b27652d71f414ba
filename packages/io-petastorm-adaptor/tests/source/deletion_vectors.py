"""Deletes rows of a Delta table with deletion vectors. deltalake's `delete` rewrites files."""

import json
import struct
import zlib

import pyarrow as pa

MAGIC = 1681511377


def delete_rows(directory, get_row_indices):
    """Commit a deletion vector with `get_row_indices(row_count)` for each file."""
    from deltalake import DeltaTable
    from pyroaring import BitMap64

    table = DeltaTable(directory)
    version, features = table.version() + 1, ["deletionVectors"]
    protocol = {"readerFeatures": features, "writerFeatures": features}
    actions = [{"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **protocol}}]
    for file_index, file in enumerate(pa.table(table.get_add_actions()).to_pylist()):
        deleted = BitMap64(get_row_indices(file["num_records"]))
        data = struct.pack("<i", MAGIC) + deleted.serialize()
        path = directory / f"deletion_vector_{version}_{file_index}.bin"
        path.write_bytes(struct.pack(f">bi{len(data)}sI", 1, len(data), data, zlib.crc32(data)))
        vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
        common_fields = {"path": file["path"], "dataChange": True}
        added = {
            "partitionValues": {k: str(v) for k, v in file.get("partition", {}).items()},
            "size": file["size_bytes"],
            "modificationTime": file["modification_time"],
            "stats": json.dumps({"numRecords": file["num_records"]}),
            "deletionVector": {**vector, "sizeInBytes": len(data), "cardinality": len(deleted)},
        }
        actions += [{"remove": common_fields}, {"add": common_fields | added}]
    (directory / "_delta_log" / f"{version:020}.json").write_text(
        "\n".join(map(json.dumps, actions))
    )
