"""`ImageTransform`, compared with Pillow."""

import io
import pickle
import struct
from unittest import mock

import imagecodecs
import numpy as np
import pyarrow as pa
import pytest
import simplejpeg
import torch
from parquet_files import collect_rows, write_columns
from petastorm_files import encode_image, pickle_schema, write_dataset
from PIL import Image, ImageOps

from io_petastorm_adaptor import ImageTransform, ParquetLoader
from io_petastorm_adaptor._transforms.image_geometry import choose_reduction, compute_geometry

BILINEAR, NEAREST = Image.Resampling.BILINEAR, Image.Resampling.NEAREST
RANDOM = {"crop": "random", "horizontal_flip": True}


def create_noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def create_photo(width, height):
    return Image.fromarray(create_noise(9, 12, 3)).resize((width, height))


def create_jpeg(width, height):
    return encode_image(np.array(create_photo(width, height)), "JPEG")


def transform_files(files, transform):
    (batch,) = ParquetLoader(pa.table({"image": files}), len(files), images={"image": transform})
    return batch["image"].numpy()


def compute_errors(actual, expected):
    assert actual.shape == np.shape(expected)
    return np.abs(actual.astype(int) - np.asarray(expected))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("stored_mode", ["RGB", "RGBA", "L", "P"])
@pytest.mark.parametrize(
    ("arguments", "resized_size", "box"),
    [
        ({"size": 14, "crop_fraction": 0.875}, (22, 16), (4, 1, 18, 15)),
        ({"size": (10, 40)}, (40, 28), (0, 9, 40, 19)),
        ({"size": 99}, (138, 99), (20, 0, 119, 99)),
        ({"size": (8, 20), "crop": None}, (20, 8), (0, 0, 20, 8)),
        ({}, (70, 50), (0, 0, 70, 50)),
    ],
)
def test_resize_and_center_crop_match_pillow(mode, stored_mode, arguments, resized_size, box):
    image = Image.fromarray(create_noise(50, 70, 3)).convert(stored_mode)
    (actual,) = transform_files(
        [encode_image(image, "PNG")], ImageTransform(mode=mode, **arguments)
    )
    expected = np.atleast_3d(image.convert(mode).resize(resized_size, BILINEAR).crop(box))
    assert actual.dtype == np.uint8
    assert compute_errors(actual, expected).max() <= 1


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("size", "factor"), [(64, 8), (128, 4), (256, 2), (300, 1)])
def test_reduced_jpeg_decoding_is_close_to_pillow(orientation, size, factor):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode_image(create_photo(803, 801), "JPEG", exif=exif, quality=95)
    transform = ImageTransform(size, crop=None)
    assert choose_reduction(transform, 801, 803) == factor
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).resize((size, size), BILINEAR)
    assert compute_errors(transform_files([file], transform)[0], expected).mean() < 2


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_dense_batch_equals_individually_transformed_images(mode):
    exif, photo = Image.Exif(), create_photo(403, 301)
    exif[0x0112] = 6
    files = [encode_image(photo.convert(stored), "JPEG") for stored in ("RGB", "CMYK", "L")]
    files += [encode_image(photo, "PNG"), encode_image(photo, "JPEG", exif=exif)]
    transform = ImageTransform(16, mode=mode, **RANDOM)
    options = {"images": {"image": transform}, "ragged": ["image"]}
    (batch,) = ParquetLoader(pa.table({"image": files}), len(files), **options)
    assert np.array_equal(transform_files(files, transform), torch.stack(batch["image"]))


@pytest.mark.parametrize("image_size", [(900, 1200), (3000, 60), (60, 3000), (1, 5000)])
@pytest.mark.parametrize("scale", [(0.08, 1.0), (0.9, 1.0)])
def test_random_box_is_inside_image_and_not_upsampled_by_reduction(image_size, scale):
    transform = ImageTransform(16, crop="random", scale=scale)
    factor = choose_reduction(transform, *image_size)
    for seed in range(200):
        top, left, height, width = compute_geometry(transform, image_size, 0, b"%d" % seed).box
        assert 0 <= top < top + height <= image_size[0]
        assert 0 <= left < left + width <= image_size[1]
        assert factor == 1 or min(height, width) >= 16 * factor


def test_jpeg_that_needs_pillow_is_decoded_once_by_simplejpeg():
    file = create_jpeg(70, 50)
    with_stray_bytes = file.replace(b"\xff\xda", b"\1\2\xff\xda", 1)
    table, images = pa.table({"image": [file, with_stray_bytes]}), {"image": ImageTransform(40)}
    loader = ParquetLoader(table, 2, images=images)
    with (
        mock.patch.object(simplejpeg, "decode_jpeg", wraps=simplejpeg.decode_jpeg) as decode_jpeg,
        mock.patch.object(Image, "open", wraps=Image.open) as open_with_pillow,
    ):
        (batch,) = loader
    assert (decode_jpeg.call_count, open_with_pillow.call_count) == (2, 1)
    assert compute_errors(*batch["image"].numpy()).max() <= 2


@pytest.mark.parametrize("declared_size", [(0, 70), (50, 0), (60_000, 60_000)])
def test_jpeg_with_invalid_size_raises_with_its_row(declared_size):
    file = create_jpeg(70, 50)
    corrupt = file.replace(struct.pack(">BHH", 8, 50, 70), struct.pack(">BHH", 8, *declared_size))
    with pytest.raises(ValueError, match=r"row 1\b.*cannot decode"):
        transform_files([file, corrupt, file], ImageTransform(40))


def test_elongated_image_is_cropped_before_it_is_enlarged():
    pixels = np.zeros((1, 60_000), np.uint8)
    pixels[:, 29_990:30_010] = 200
    assert (transform_files([encode_image(pixels, "PNG")], ImageTransform(512)) == 200).all()


@pytest.mark.parametrize(
    ("image_format", "side"), [("PNG", 1), ("JPEG", 16)], ids=["full scale", "reduced scale"]
)
@pytest.mark.parametrize("geometry", [RANDOM, {"crop_fraction": 0.5, "horizontal_flip": True}])
def test_image_and_mask_are_cropped_and_flipped_alike(image_format, side, geometry):
    ramp = np.add.outer(np.arange(48), 3 * np.arange(64)).repeat(side, 0).repeat(side, 1)
    files = {
        "photo": [encode_image(ramp.astype(np.uint8), image_format)] * 16,
        "mask": [encode_image(ramp.astype(np.uint8), "PNG")] * 16,
    }
    images = {
        "photo": ImageTransform(24, mode="L", **geometry),
        "mask": ImageTransform(24, mode="raw", **geometry),
    }
    (batch,) = ParquetLoader(pa.table(files), 16, images=images)
    assert compute_errors(batch["photo"][..., 0].numpy(), batch["mask"]).max() <= 4
    assert 0 < (batch["mask"][:, 0, 0] > batch["mask"][:, 0, -1]).sum() < 16


def create_palette_image(indices):
    image = Image.fromarray(indices).convert("P")
    image.putpalette(create_noise(768).tobytes())
    return image


@pytest.mark.parametrize(
    ("stored", "encode"),
    [
        (create_noise(21, 33), lambda x: encode_image(create_palette_image(x), "PNG")),
        (create_noise(21, 33) % 4, lambda x: encode_image(create_palette_image(x), "PNG", bits=2)),
        (create_noise(21, 33), lambda x: encode_image(create_palette_image(x), "TIFF")),
        (create_noise(21, 33) % 2, lambda x: encode_image(x > 0, "PNG")),
        (create_noise(21, 33) % 2, lambda x: encode_image(x > 0, "BMP")),
        (create_noise(21, 33) % 21, lambda x: b"P5 33 21 20\n" + x.tobytes()),
        (
            create_noise(21, 33, dtype=np.uint16) % 2048,
            lambda x: b"P5 33 21 2047\n" + x.astype(">u2").tobytes(),
        ),
        (create_noise(21, 33, dtype=np.uint16), imagecodecs.png_encode),
        (create_noise(21, 33, 4, dtype=np.uint16), imagecodecs.png_encode),
    ],
)
def test_raw_mode_keeps_stored_values_and_resizes_like_pillow(stored, encode):
    files = [bytes(encode(stored))]
    np.testing.assert_array_equal(transform_files(files, ImageTransform(mode="raw"))[0], stored)
    indices = Image.fromarray(np.arange(21 * 33, dtype=np.int32).reshape(21, 33))
    expected = stored.reshape(21 * 33, *stored.shape[2:])[
        np.array(indices.resize((22, 14), NEAREST))
    ]
    (actual,) = transform_files(files, ImageTransform((14, 22), mode="raw", crop=None))
    np.testing.assert_array_equal(actual, expected)


def test_flipped_mask_converts_to_tensor_in_map_cells():
    table = pa.table({"x": [encode_image(np.uint8([[1, 2]]), "PNG")] * 16})
    images = {"x": ImageTransform(mode="raw", horizontal_flip=True)}
    (batch,) = ParquetLoader(
        table, 16, images=images, map_cells={"x": lambda x: torch.from_numpy(x)}
    )
    assert batch["x"].unique(dim=0).tolist() == [[[1, 2]], [[2, 1]]]


def test_16_bit_images_are_scaled_to_8_bits():
    files = [encode_image(np.full((2, 2), 200 * n, d), "PNG") for n, d in [(1, "u1"), (257, "u2")]]
    assert (transform_files(files, ImageTransform()) == 200).all()
    with pytest.raises(ValueError, match=r"float32.*mode='raw'"):
        transform_files([encode_image(np.ones((2, 2), "f4"), "TIFF")], ImageTransform())


@pytest.fixture(scope="module")
def create_loader(tmp_path_factory):
    files = [encode_image(create_photo(20 + index, 30), "JPEG") for index in range(20)]
    columns = {"id": range(20), "photo": files}
    path = write_columns(tmp_path_factory.mktemp("photos") / "a.parquet", columns, 6)

    def create_loader(batch_size=4, size=4, **options):
        images = {"photo": ImageTransform(size, **RANDOM)}
        return ParquetLoader(path, batch_size, **{"shuffle": True, "images": images} | options)

    return create_loader


def collect_by_id(*loaders):
    return {row["id"]: row["photo"] for loader in loaders for row in collect_rows(loader)}


def test_crops_depend_only_on_seed_epoch_and_row(create_loader):
    loader = create_loader()
    expected = collect_by_id(loader)
    assert collect_by_id(create_loader(7, shuffle=False, num_threads=3, cache=True)) == expected
    assert collect_by_id(*(create_loader(shard=(rank, 2)) for rank in range(2))) == expected
    assert collect_by_id(pickle.loads(pickle.dumps(create_loader()))) == expected
    for other in (collect_by_id(loader), collect_by_id(create_loader(seed=1))):
        assert all(other[row_id] != expected[row_id] for row_id in expected)


def test_random_geometry_matches_pinned_values():
    geometry = compute_geometry(ImageTransform(224, **RANDOM), (375, 500), 0, b"7 0 3")
    assert (geometry.box, geometry.is_flipped) == ((9, 75, 285, 306), False)


@pytest.mark.parametrize("function", [None, {"photo": lambda image: image / 2}])
def test_size_function_is_applied_per_epoch_and_resumes(create_loader, function):
    loader, resumed = (
        create_loader(size=lambda epoch: (4 + epoch, 6), map_cells=function) for _ in range(2)
    )
    assert {batch["photo"].shape for batch in loader} == {(4, 4, 6, 3)}
    batches = iter(loader)
    assert next(batches)["photo"].shape == (4, 5, 6, 3)
    resumed.load_state_dict(loader.state_dict())
    assert collect_rows(resumed) == collect_rows(batches)


def test_two_views_differ_and_first_equals_single_view(create_loader):
    (single,) = create_loader(20, shuffle=False)
    (both,) = create_loader(20, shuffle=False, columns={"first": "photo", "second": "photo"})
    assert torch.equal(both["first"], single["photo"])
    assert (both["first"] != both["second"]).flatten(1).any(1).all()


@pytest.mark.parametrize("size", [4, lambda epoch: 4])
@pytest.mark.parametrize("wrap", [lambda file: file, lambda file: {"bytes": file, "path": None}])
def test_null_rows_raise_unless_filtered_or_skipped(size, wrap):
    files = [encode_image(create_photo(9, 9), "JPEG"), None]
    table = pa.table({"x": list(map(wrap, files)), "status": ["success", "failed"]})
    options = {"images": {"x": ImageTransform(size)}}
    with pytest.raises(ValueError, match=r"null.*fill_nulls"):
        list(ParquetLoader(table, 2, **options))
    (batch,) = ParquetLoader(table, 2, filters=[("status", "==", "success")], **options)
    assert batch["x"].shape == (1, 4, 4, 3)
    (batch,) = loader = ParquetLoader(table, 2, max_skipped_rows=1, **options)
    assert batch["x"].shape == (1, 4, 4, 3)
    assert loader.skipped_rows == [("the table in memory", 1)]


def test_null_rows_are_kept_with_ragged_or_fill_nulls():
    table = pa.table({"x": [encode_image(create_photo(9, 9), "JPEG"), None]})
    (batch,) = ParquetLoader(table, 2, images={"x": ImageTransform(4)}, ragged=["x"])
    assert (batch["x"][0].shape, batch["x"][1]) == ((4, 4, 3), None)
    (batch,) = ParquetLoader(table, 2, images={"x": ImageTransform(4)}, fill_nulls={"x": 7})
    assert batch["x"][1].unique().tolist() == [7]


def test_petastorm_image_field_is_transformed(tmp_path):
    schema = pickle_schema(("x", np.uint8, (30, 20, 3), "CompressedImageCodec"))
    files = [encode_image(create_photo(20, 30), "PNG")]
    (batch,) = ParquetLoader(
        write_dataset(tmp_path, schema, {"x": files}), images={"x": ImageTransform(4)}
    )
    np.testing.assert_array_equal(batch["x"], transform_files(files, ImageTransform(4)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"size": (1, 2, 3)}, r"\(height, width\)"),
        ({"size": 2.5}, "size must be an integer"),
        ({"mode": "BGR"}, "'BGR'"),
        ({"crop": "centre"}, "'centre'"),
        ({"crop": "random"}, "needs a size"),
        ({"size": 4, "crop_fraction": 1.5}, "1.5"),
        ({"size": 4, "crop": None, "crop_fraction": 0.5}, "needs crop='center'"),
        ({"size": 4, "scale": (0.5, 1)}, "need crop='random'"),
        ({"size": 4, "crop": "random", "scale": (0.5, 2)}, r"within \(0, 1\]"),
        ({"size": 4, "crop": "random", "ratio": (2, 1)}, "low <= high"),
        ({"horizontal_flip": 0.3}, "True or False"),
        ({"size": lambda epoch: None}, r"size\(0\) must be an integer"),
    ],
)
def test_invalid_argument_raises_at_construction(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ParquetLoader(pa.table({"x": [b""]}), images={"x": ImageTransform(**arguments)})
