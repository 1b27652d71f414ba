"""Image columns that hold paths or lists."""

import numpy as np
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from parquet_files import read_single_batch, write_columns
from petastorm_files import encode_image

from io_petastorm_adaptor import ImageTransform, ParquetLoader


def encode_gray(value, width=2):
    return encode_image(np.full((2, width), value, np.uint8), "PNG")


def write_image(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_gray(value))
    return str(path)


def load_first_pixels(source, **options):
    batch = read_single_batch(source, images={"x": ImageTransform(2)}, **options)
    return batch["x"][:, 0, 0, 0].tolist()


def test_paths_are_resolved_in_each_files_dataset_directory(tmp_path):
    for value, name in enumerate("ab"):
        absolute_path = write_image(tmp_path / name / "images" / "0.png", value)
        write_columns(tmp_path / name / "0.parquet", {"x": ["images/0.png", absolute_path]})
    assert load_first_pixels([tmp_path / "a/*.parquet", tmp_path / "b/0.parquet"]) == [0, 0, 1, 1]


@pytest.mark.parametrize("embedded_path", [None, "unused.png"])
def test_structs_with_bytes_or_only_path_give_one_tensor(tmp_path, embedded_path):
    write_image(tmp_path / "0.png", 5)
    cells = [{"bytes": None, "path": "0.png"}, {"bytes": encode_gray(6), "path": embedded_path}]
    assert load_first_pixels(write_columns(tmp_path / "0.parquet", {"x": cells})) == [5, 6]
    assert load_first_pixels(write_columns(tmp_path / "0.parquet", {"x": cells[:1]})) == [5]


def test_paths_in_delta_table_are_relative_to_its_directory(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, pa.table({"x": ["0.png"], "p": [1]}), partition_by=["p"])
    write_image(tmp_path / "0.png", 5)
    assert load_first_pixels(tmp_path) == [5]


@pytest.mark.parametrize("path", ["../data2/0.png", "{root}/data2/0.png", "link.png"])
def test_local_path_outside_directory_raises(tmp_path, path):
    outside_path = write_image(tmp_path / "data2" / "0.png", 5)
    source = write_columns(tmp_path / "data" / "0.parquet", {"x": [path.format(root=tmp_path)]})
    (tmp_path / "data" / "link.png").symlink_to(outside_path)
    with pytest.raises(ValueError, match="outside the dataset's directory"):
        load_first_pixels(source)


def test_remote_paths_are_read_only_inside_directory(tmp_path):
    filesystem, root = MemoryFileSystem(), f"/{tmp_path.name}"
    for name in ("data/0.png", "data2/0.png"):
        filesystem.pipe(f"{root}/{name}", encode_gray(5))

    def load_path(path):
        local_path = write_columns(tmp_path / "0.parquet", {"x": [path]})
        filesystem.pipe(f"{root}/data/0.parquet", local_path.read_bytes())
        return load_first_pixels(f"{root}/data/0.parquet", filesystem=filesystem)

    assert load_path("0.png") == load_path(f"memory://{root}/data/0.png") == [5]
    escaped_paths = ["a%2Fb/../../data2/0.png", "a%2Fb/../%2e%2e/data2/0.png"]
    absolute_paths = [f"{root}/data2/0.png", f"memory://{root}/data2/0.png"]
    for path in ("../data2/0.png", *escaped_paths, *absolute_paths):
        with pytest.raises(ValueError, match="outside the dataset's directory"):
            load_path(path)
    with pytest.raises(ValueError, match=r"1\.png' does not exist"):
        load_path("1.png")


def test_paths_in_memory_table_raise(tmp_path):
    path = write_image(tmp_path / "0.png", 5)
    with pytest.raises(ValueError, match=r"'x' holds paths.*table in memory"):
        ParquetLoader(pa.table({"x": [path]}), images=["x"])
    with pytest.raises(ValueError, match="table in memory"):
        load_first_pixels(pa.table({"x": [{"bytes": None, "path": path}]}))


def test_hugging_face_dataset_reads_local_paths(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"x": [write_image(tmp_path / "0.png", 5)]})
    assert load_first_pixels(dataset.cast_column("x", datasets.Image())) == [5]


@pytest.mark.parametrize("map_rows", [None, lambda row: row])
def test_disk_cache_gives_same_lists_paths_and_skipped_rows(tmp_path, map_rows):
    write_image(tmp_path / "data" / "_0.png", 5)
    noise = np.random.default_rng(0).integers(0, 2**16, (5, 7), np.uint16)
    files = [encode_image(noise, "PNG"), b"corrupt", None]
    cells = [[{"bytes": file, "path": "_0.png"}, None] for file in files]
    source = write_columns(tmp_path / "data" / "0.parquet", {"x": [*cells, []]})
    images = {"x": ImageTransform(3, mode="raw", crop="random", horizontal_flip=True)}
    options = {"images": images, "max_skipped_rows": 1, "map_rows": map_rows}
    plain = ParquetLoader(source, 4, **options)
    cached = ParquetLoader(source, 4, cache_directory=tmp_path / "cache", **options)
    for _ in range(2):
        (expected,), (actual,) = plain, cached
        assert repr(actual) == repr(expected)
        assert cached.skipped_rows == [(str(source), 1)]


@pytest.mark.parametrize("wrap", [bytes, lambda file: {"bytes": file, "path": None}])
def test_lists_of_images_give_lists_of_tensors(wrap):
    first, second = wrap(encode_gray(1)), wrap(encode_gray(2, width=3))
    table = pa.table({"x": [[first, second], [], None, [None, first]], "id": range(4)})
    batch = read_single_batch(table, images=["x"], shuffle=True)
    rows = [batch["x"][index] for index in batch["id"].argsort()]
    assert [image.shape for image in rows[0]] == [(2, 2, 3), (2, 3, 3)]
    assert (rows[1], rows[2], rows[3][0], rows[3][1].unique().tolist()) == ([], None, None, [1])


def test_images_of_one_row_are_cropped_alike_and_passed_to_map_cells_as_list():
    file = encode_image(np.arange(256, dtype=np.uint8).reshape(16, 16), "PNG")
    options = {"images": {"x": ImageTransform(4, crop="random")}}
    options["map_cells"] = {"x": lambda images: np.stack(images)}
    clips = read_single_batch(pa.table({"x": [[file, file]] * 2}), **options)["x"]
    assert clips.shape == (2, 2, 4, 4, 3)
    assert clips[0, 0].tolist() == clips[0, 1].tolist() != clips[1, 0].tolist()
