"""Writes datasets in Petastorm's format, without importing Petastorm."""

import collections
import io
import pickle
import struct
import sys
import types
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FIXTURES = Path(__file__).parent / "data" / "petastorm"
SCHEMA_KEY = b"dataset-toolkit.unischema.v1"


def pickle_schema(*fields, protocol=4, package="petastorm", nullable=True):
    """Pickle a Unischema. A field is `(name, dtype, shape, codec)`, with a codec's name or None."""
    modules = {}

    def define_class(module, name, base=object):
        for end in range(1, module.count(".") + 2):
            parent = ".".join(module.split(".")[:end])
            modules.setdefault(parent, types.ModuleType(parent))
        return vars(modules[module]).setdefault(name, type(name, (base,), {"__module__": module}))

    def create_codec(codec):
        if not isinstance(codec, str):
            return codec
        module, _, name = codec.rpartition(".")
        return define_class(module or f"{package}.codecs", name)()

    row = collections.namedtuple("UnischemaField", "name numpy_dtype shape codec nullable")
    field_class = define_class(f"{package}.unischema", "UnischemaField", row)
    schema = define_class(f"{package}.unischema", "Unischema")()
    schema._name = "Schema"
    schema._fields = collections.OrderedDict(
        (name, field_class(name, dtype, shape, create_codec(codec), nullable))
        for name, dtype, shape, codec in fields
    )
    with mock.patch.dict(sys.modules, modules):
        return pickle.dumps(schema, protocol)


def write_dataset(directory, schema, columns, **options):
    directory.mkdir(exist_ok=True)
    table = pa.table(columns)
    pq.write_table(table, directory / "part-0.parquet", **options)
    pq.write_metadata(
        table.schema.with_metadata({SCHEMA_KEY: schema}), directory / "_common_metadata"
    )
    return directory


def read_pickled_schema(directory):
    return pq.read_metadata(directory / "_common_metadata").metadata[SCHEMA_KEY]


def encode_npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), **options)
    return file.getvalue()


def encode_npy_with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode() + data


def encode_npz(array):
    file = io.BytesIO()
    np.savez_compressed(file, arr=array)
    return file.getvalue()


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, image_format, **options
    )
    return file.getvalue()


def encode_png(width, height, bits, scanlines, *, interlaced=False):
    """Return an RGB PNG of `scanlines`, which are already filtered."""

    def encode_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    header = encode_chunk(
        b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, interlaced)
    )
    data = encode_chunk(b"IDAT", zlib.compress(scanlines))
    return b"\x89PNG\r\n\x1a\n" + header + data + encode_chunk(b"IEND", b"")
