"""Damaged schemas and cells give a value or a `ValueError`, quickly and in bounded memory.

The test runs in a fork, so that a crash or the memory cap hits only that process.
For a longer search, give more rounds: `PYTHONPATH=tests python tests/codecs/test_fuzzing.py N`.
"""

import contextlib
import functools
import multiprocessing
import random
import struct
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from forking import ignore_fork_warning
from petastorm_files import (
    FIXTURES,
    encode_image,
    encode_npy,
    encode_npz,
    encode_png,
    pickle_schema,
    read_pickled_schema,
)
from PIL import Image, PngImagePlugin

from io_petastorm_adaptor._codecs.image_batches import decode_into
from io_petastorm_adaptor._codecs.images import ImageDecoder
from io_petastorm_adaptor._codecs.npy import decode_npy, decode_npz, view_equal_npy
from io_petastorm_adaptor._petastorm.unischema import read_unischema

LIMIT = 1 << 20
HEADROOM = 256 << 20
TOKENS = [b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"9" * 12, b"-1", b"(", b"'O'", b"1e999"]
CRAFTED_PICKLES = [
    b"Nr\xff\xff\xff\x7f.",  # a memo index of two billion
    b"\x96" + struct.pack("<Q", 1 << 40) + b".",  # a bytearray of a terabyte
    b"\x8e" + struct.pack("<Q", 1 << 63) + b".",
    b"})" + b"\x85" * 100_000 + b"Ns.",  # a key nested too deeply to hash
    b"})\x94" + b"".join(b"h%c\x86\x94" % n for n in range(200)) + b"Ns.",  # 2**200 items to hash
    b"(" * 100_000 + b".",
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([64, 256, len(data)])) + 1)
        token = rng.choice([rng.randbytes(1), rng.randbytes(1), rng.choice(TOKENS), b""])
        data[at : at + rng.choice([len(token), len(token), 1, 0, 40])] = token
    if data[12:16] == b"IHDR":  # or libpng would stop at the checksum
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def view_twice(cell, max_bytes):
    view = view_equal_npy(pa.array([cell, cell]), max_bytes)
    if view is not None:
        assert view[1].tobytes() == decode_npy(cell, max_bytes).tobytes()


def fill_batch(cell):
    batch = np.zeros((2, 9, 12, 3), np.uint8)
    if not list(decode_into([memoryview(cell)] * 2, batch)):
        assert np.array_equal(batch[1], ImageDecoder(LIMIT).decode(cell).array)


def iter_targets():
    fields = [("a", np.dtype("f4"), (None, 2), "NdarrayCodec"), ("b", np.int8, (), "my.Codec")]
    schemas = [pickle_schema(*fields, protocol=protocol) for protocol in (0, 2, 5)]
    yield read_unischema, [read_pickled_schema(FIXTURES / "summary_metadata"), *schemas]

    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(["ab", "c"]), np.zeros((0, 3), ">i2")]
    yield functools.partial(decode_npy, max_bytes=LIMIT), [encode_npy(array) for array in arrays]
    yield functools.partial(view_twice, max_bytes=LIMIT), [encode_npy(array) for array in arrays]
    yield functools.partial(decode_npz, max_bytes=LIMIT), [encode_npz(array) for array in arrays]

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [encode_image(image, kind) for kind in ("PNG", "JPEG", "GIF", "BMP", "WEBP")]
    files += [encode_image(image, kind, exif=exif) for kind in ("PNG", "JPEG")]
    files += [
        encode_image(image.convert("P"), "PNG"),
        encode_image(image, "JPEG", progressive=True),
    ]
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="6"', zip=True)
    text.add_text("Raw profile type exif", f"\nexif\n1\n{exif.tobytes().hex()}", zip=True)
    files.append(encode_image(image, "PNG", pnginfo=text))
    yield ImageDecoder(LIMIT).decode, files
    yield ImageDecoder(LIMIT, "stored", choose_reduction=lambda *_: 4).decode, files
    yield (
        fill_batch,
        [encode_image(image, "JPEG"), encode_png(12, 9, 8, bytes([1, *range(36)]) * 9)],
    )


def run_fuzzer(rounds):
    import resource

    warnings.simplefilter("ignore")
    cases = list(iter_targets())
    for parse, seeds in cases:
        for seed in seeds:
            parse(seed)  # loads the decoders, and shows that the seeds are valid
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + HEADROOM, mapped + HEADROOM))

    for pickled in CRAFTED_PICKLES:
        with pytest.raises(ValueError, match="corrupt"):
            read_unischema(pickled)
    rng = random.Random(0)
    for parse, seeds in cases:
        for _ in range(rounds):
            with allow_only_value_errors(data := mutate(rng.choice(seeds), rng)):
                parse(data)


@contextlib.contextmanager
def allow_only_value_errors(data):
    try:
        yield
    except Exception as error:
        if not isinstance(error, ValueError) or isinstance(error.__cause__, MemoryError):
            raise AssertionError(f"the input was {data!r}") from error


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@ignore_fork_warning
def test_parsers_survive_mutated_input_under_memory_cap():
    process = multiprocessing.get_context("fork").Process(target=run_fuzzer, args=(1_500,))
    process.start()
    process.join()
    assert process.exitcode == 0


if __name__ == "__main__":
    run_fuzzer(int(sys.argv[1]))
