import io
import itertools
import struct
import sys

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from petastorm_files import encode_image, encode_png, pickle_schema, write_dataset
from PIL import Image, ImageOps, PngImagePlugin

from io_petastorm_adaptor import ParquetLoader

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 14, 3), np.uint8)
IMAGE = Image.fromarray(PIXELS)
JPEG = encode_image(IMAGE, "JPEG")


@pytest.fixture
def load(tmp_path):
    def load(cells, **options):
        pq.write_table(pa.table({"image": cells}), tmp_path / "images.parquet")
        (batch,) = ParquetLoader(tmp_path, len(cells), images=["image"], **options)
        return batch

    return load


def decode_with_pillow(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    return np.asarray(image.convert("RGBA"))[..., :3].tolist()


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        *[(mode, "PNG", {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("RGB", "PNG", {"transparency": (1, 2, 3)}),
        ("L", "PNG", {"transparency": 7}),
        ("RGB", "PNG", {"icc_profile": b"flawed"}),
        *[(mode, "JPEG", {}) for mode in ("RGB", "L", "CMYK")],
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"subsampling": 1}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0nonsense"}),
        ("RGB", "MPO", {"save_all": True, "append_images": [IMAGE]}),
        ("P", "GIF", {"transparency": 0}),
        ("RGBA", "WEBP", {}),
        *[(mode, image_format, {}) for mode in ("1", "L") for image_format in ("TIFF", "PPM")],
        *[("RGB", image_format, {}) for image_format in ("BMP", "TIFF", "PPM", "JPEG2000", "AVIF")],
    ],
)
def test_common_formats_match_pillow(load, capfd, caplog, mode, image_format, options):
    file = encode_image(IMAGE.convert(mode), image_format, **options)
    images = load([file, JPEG])["image"]
    assert (images.dtype, images.shape) == (torch.uint8, (2, 10, 14, 3))
    assert images[0].tolist() == decode_with_pillow(file)
    assert not capfd.readouterr().err
    assert not caplog.records


def test_stray_bytes_between_jpeg_segments_are_ignored(load):
    padded = JPEG.replace(b"\xff\xda", b"\0\0\xff\xda", 1)
    assert load([padded])["image"][0].tolist() == decode_with_pillow(JPEG)


def encode_all_orientations(image_format):
    exif = Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        yield encode_image(IMAGE, image_format, exif=exif)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_orientation_matches_pillow(load, image_format):
    files = list(encode_all_orientations(image_format))
    assert [image.tolist() for image in load(files)["image"]] == list(
        map(decode_with_pillow, files)
    )


def create_png_text(keyword, text, *, is_international, is_compressed):
    chunks = PngImagePlugin.PngInfo()
    (chunks.add_itxt if is_international else chunks.add_text)(keyword, text, zip=is_compressed)
    return chunks


def test_xmp_and_raw_profile_orientations_match_pillow(load):
    xmp = '<rdf:Description tiff:Orientation="3"/>'
    exif = Image.Exif()
    exif[0x0112] = 2
    texts = {
        "XML:com.adobe.xmp": xmp,
        "Raw profile type exif": f"\nexif\n1\n{exif.tobytes().hex()}",
    }
    files = [encode_image(IMAGE, name, xmp=xmp.encode()) for name in ("JPEG", "WEBP")]
    files.append(encode_image(IMAGE, "JPEG", xmp=xmp.encode(), exif=exif))  # Exif has precedence.
    for (keyword, text), first, second in itertools.product(texts.items(), *[[False, True]] * 2):
        chunks = create_png_text(keyword, text, is_international=first, is_compressed=second)
        files.append(encode_image(IMAGE, "PNG", pnginfo=chunks))
    for file in files:
        unrotated = np.asarray(Image.open(io.BytesIO(file))).tolist()
        assert load([file])["image"][0].tolist() == decode_with_pillow(file) != unrotated


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("shape", [(10, 14, 3), (None, None, 3)])
def test_petastorm_fields_ignore_exif_as_petastorm_does(tmp_path, image_format, shape):
    files = list(encode_all_orientations(image_format))
    schema = pickle_schema(("image", np.uint8, shape, "CompressedImageCodec"))
    (batch,) = ParquetLoader(write_dataset(tmp_path, schema, {"image": files}), 8)
    assert [image.tolist() for image in batch["image"]] == [decode_with_pillow(files[0])] * 8


def test_early_null_without_statistics_gives_list(tmp_path):
    pq.write_table(pa.table({"x": [JPEG, None]}), tmp_path / "a.parquet", write_statistics=False)
    (batch,) = ParquetLoader(tmp_path, 2, images=["x"])
    assert (batch["x"][0].tolist(), batch["x"][1]) == (decode_with_pillow(JPEG), None)


def encode_16_bit_tiff(pixels):
    height, width, _ = pixels.shape
    data = pixels.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: 3, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def encode_scanlines(pixels, filters, bits):
    """The scanlines of RGB pixels, each row under its own PNG filter."""
    step = 3 * bits // 8
    raw = pixels.astype(f">u{bits // 8}").view(np.uint8).reshape(len(pixels), -1).astype(int)
    padded = np.pad(raw, ((1, 0), (step, 0)))
    left, above, corner = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    neighbours = np.stack([left, above, corner])
    paeth = np.choose(np.abs(left + above - corner - neighbours).argmin(axis=0), neighbours)
    predictions = [0 * raw, left, above, (left + above) // 2, paeth]
    return b"".join(
        bytes([filter_type, *((raw[row] - predictions[filter_type][row]) % 256)])
        for row, filter_type in enumerate(filters)
    )


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.uint8), (16, torch.int32)])
def test_rgb_png_is_exact_under_every_filter(load, bits, dtype):
    pixels = np.random.default_rng(1).integers(0, 2**bits, (5, 7, 3))
    choices = [[1] * 5, [1, 3, 2, 4, 0], *([filter_type] * 5 for filter_type in range(5))]
    images = load(
        [encode_png(7, 5, bits, encode_scanlines(pixels, kinds, bits)) for kinds in choices]
    )["image"]
    assert images.dtype == dtype
    assert images.tolist() == [pixels.tolist()] * 7


@pytest.mark.parametrize("bits", [8, 16])
def test_interlaced_png_is_decoded_without_logging(load, caplog, bits):
    pixels = np.random.default_rng(1).integers(0, 2**bits, (9, 9, 3))
    starts = [(0, 0), (0, 4), (4, 0), (0, 2), (2, 0), (0, 1), (1, 0)]
    steps = [(8, 8), (8, 8), (8, 4), (4, 4), (4, 2), (2, 2), (2, 1)]
    passes = [pixels[y::dy, x::dx] for (y, x), (dy, dx) in zip(starts, steps, strict=True)]
    lines = b"".join(encode_scanlines(part, [1] * len(part), bits) for part in passes)
    assert load([encode_png(9, 9, bits, lines, interlaced=True)])["image"].tolist() == [
        pixels.tolist()
    ]
    assert not caplog.records


def test_png_with_too_few_rows_raises(load):
    lines = encode_scanlines(PIXELS, [1] * 10, 8)
    with pytest.raises(ValueError, match="cannot decode"):
        load([encode_png(14, 10, 8, lines), encode_png(14, 10, 8, lines[:-1])])


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM", "JPEG2000"])
def test_16_bit_gray_keeps_all_bits(load, image_format):
    pixels = np.array([[0, 300, 65535]], np.uint16)
    assert load([encode_image(pixels, image_format)])["image"][0].tolist() == [
        [[0] * 3, [300] * 3, [65535] * 3]
    ]


@pytest.mark.parametrize(
    "encode",
    [
        encode_16_bit_tiff,
        imagecodecs.jpeg2k_encode,
        lambda pixels: b"P6 14 10 65535 " + pixels.astype(">u2").tobytes(),
    ],
    ids=["TIFF", "JPEG 2000", "PPM"],
)
def test_unsupported_16_bit_color_raises(load, encode):
    with pytest.raises(ValueError, match=r"16 bits per channel.*PNG"):
        load([bytes(encode(PIXELS.astype(np.uint16) * 200))])


def test_hugging_face_structs_are_decoded(load):
    first, second = load([{"bytes": JPEG, "path": "cat.jpg"}, None])["image"]
    assert (first.tolist(), second) == (decode_with_pillow(JPEG), None)
    with pytest.raises(ValueError, match=r"dog\.jpg' does not exist"):
        load([{"bytes": JPEG, "path": None}, {"bytes": None, "path": "dog.jpg"}])


def test_mixed_sizes_give_a_list_or_are_padded(load):
    files = [encode_image(PIXELS[:2, :3], "PNG"), encode_image(PIXELS[:4, :1], "PNG")]
    assert [image.shape for image in load(files)["image"]] == [(2, 3, 3), (4, 1, 3)]
    batch = load(files, pad={"image": 0})
    assert batch["image_lengths"].tolist() == [[2, 3, 3], [4, 1, 3]]
    assert batch["image"][0].tolist() == np.pad(PIXELS[:2, :3], ((0, 2), (0, 0), (0, 0))).tolist()


def test_late_image_of_other_size_raises_with_hint(load):
    files = [JPEG] * 100 + [encode_image(PIXELS[:4], "PNG")]
    with pytest.raises(ValueError, match=r"images\.parquet.*\(4, 14, 3\).*ragged"):
        load(files)
    assert load(files, ragged=["image"])["image"][100].shape == (4, 14, 3)
    assert load(files, pad={"image": 0})["image_lengths"][100].tolist() == [4, 14, 3]


@pytest.mark.parametrize(("before", "dtype"), [(100, None), (100, "float32"), (1, "float32")])
def test_mixed_bit_depths_raise(load, before, dtype):
    files = [JPEG] * before + [encode_image(PIXELS[..., 0].astype(np.uint16), "PNG")]
    with pytest.raises(ValueError, match=r"uint\d+, not uint\d+.*one scale"):
        load(files, dtypes=dtype and {"image": dtype})


@pytest.mark.parametrize("options", [{"ragged": ["image"]}, {"map_cells": {"image": np.sqrt}}])
def test_mixed_bit_depths_raise_in_lists_and_before_map_cells(load, options):
    with pytest.raises(ValueError, match=r"uint16, not uint8.*ImageTransform"):
        load([JPEG, encode_image(PIXELS[..., 0].astype(np.uint16), "PNG")], **options)


@pytest.mark.parametrize(
    "cell",
    [JPEG[:-60], encode_image(IMAGE, "PNG")[:-60], b"", b"<html>", encode_image(IMAGE, "EPS")],
    ids=["short JPEG", "short PNG", "empty", "no image", "EPS"],
)
def test_corrupt_image_error_names_column_and_file(load, cell):
    with pytest.raises(ValueError, match=r"'image'.*images\.parquet.*cannot decode"):
        load([JPEG, cell])


def test_filtered_out_corrupt_image_is_ignored(tmp_path):
    pq.write_table(pa.table({"image": [b"", JPEG], "ok": [False, True]}), tmp_path / "a.parquet")
    (batch,) = ParquetLoader(tmp_path, 2, images=["image"], filters=[("ok", "=", True)])
    assert batch["image"].shape == (1, 10, 14, 3)


@pytest.mark.parametrize(
    "cell",
    [
        encode_png(60_000, 60_000, 8, b""),
        JPEG.replace(struct.pack(">BHH", 8, 10, 14), struct.pack(">BHH", 8, 60_000, 60_000)),
        b"P6 60000 60000 255 ",
    ],
    ids=["PNG", "JPEG", "PPM"],
)
def test_huge_header_raises(load, cell):
    with pytest.raises(ValueError, match="max_cell_bytes"):
        load([cell])


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "BMP"])
def test_max_cell_bytes_limits_images(load, image_format):
    files = [encode_image(IMAGE, image_format)]
    assert load(files, max_cell_bytes=420)["image"].numel() == 420
    with pytest.raises(ValueError, match="14 x 10 header declares 420 bytes"):
        load(files, max_cell_bytes=419)


def test_column_of_other_type_is_refused(load):
    with pytest.raises(ValueError, match=r"'image'.*int64.*map_cells"):
        load([1])


def test_missing_decoders_give_the_install_command(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match="pip install simplejpeg"):
        load([JPEG])


def test_unusual_jpegs_in_dense_batch_match_pillow(load):
    exif = Image.Exif()
    exif[0x0112] = 3
    odd = [encode_image(IMAGE, "JPEG", exif=exif), encode_image(IMAGE.convert("L"), "JPEG")]
    files = [JPEG, *odd, encode_image(IMAGE, "JPEG", quality=20), JPEG]
    assert load(files)["image"].tolist() == list(map(decode_with_pillow, files))
    with pytest.raises(ValueError, match=r"\(14, 10, 3\), not \(10, 14, 3\)"):
        load([JPEG] * 100 + [encode_image(PIXELS.swapaxes(0, 1), "JPEG")])
