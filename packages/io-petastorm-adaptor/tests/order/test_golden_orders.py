"""Digests of shuffled orders that released states depend on. Never update an expected digest."""

import hashlib

import numpy as np
import pytest
from parquet_files import write_columns

from io_petastorm_adaptor import Downsampler, ParquetLoader, SlidingWindow
from io_petastorm_adaptor._order.plan import ShuffledOrder
from io_petastorm_adaptor._order.sizing import Sizing

WINDOW_BYTES = 64 << 20
# Row counts of the row groups, bytes per row, stored columns, maximum row groups per band.
LAYOUTS = {
    "spark_clicks": ([125_000] * 64, 268, 40, 12),
    "wide_row_groups": ([100_000] * 40, 2_048, 3, 2),
    "small_row_groups": ([1_000 + 37 * (index % 11) for index in range(900)], 512, 2, 600),
    "mixed_row_groups": ([400_000, *range(6_000, 10_000, 125)] * 7, 268, 40, 200),
    "images": ([160] * 128, 108_000, 2, 22),
    "six_row_groups": ([500_000] * 6, 100, 10, 8),
    "seven_row_groups": ([500_000] * 7, 100, 10, 8),
    "pandas_narrow": ([1_048_576] * 3 + [854_272], 40, 5, 9),
    "pandas_100_columns": ([1_048_576], 400, 100, 1),
    "pandas_150_columns": ([300_000], 600, 150, 2),
    "pandas_400_columns": ([100_000], 1_600, 400, 2),
    "below_two_windows": ([83_800], 1_000, 4, 4),
    "above_one_window": ([84_000], 1_000, 4, 4),
    "few_huge_rows": ([3, 1, 2, 40, 1, 5, 2, 2, 9], 30 << 20, 1, 1),
}
# Order format and `slice_bytes`. States that do not record it use the default of `Sizing`.
VARIANTS = [(1, {}), (2, {}), (2, {"slice_bytes": 16 << 10})]
EXPECTED_PLAN_DIGESTS = {
    "spark_clicks": ["9fb55d5f7bff", "9fb55d5f7bff", "9fb55d5f7bff"],
    "wide_row_groups": ["ba75bd51fb58", "19dc6dc2040c", "19dc6dc2040c"],
    "small_row_groups": ["10d13f723e78", "10d13f723e78", "10d13f723e78"],
    "mixed_row_groups": ["0d613a09d96d", "ca0d6ac09a2e", "7fb3b0628c8d"],
    "images": ["5126dc4c1ceb", "5126dc4c1ceb", "5126dc4c1ceb"],
    "six_row_groups": ["3a9137c82e34", "e9d2556a6923", "e9d2556a6923"],
    "seven_row_groups": ["8badb6e7d45e", "8badb6e7d45e", "8badb6e7d45e"],
    "pandas_narrow": ["8c269b6e3846", "f60a227a592d", "f60a227a592d"],
    "pandas_100_columns": ["fccfb287489d", "6bb01b0854b9", "60671247fba6"],
    "pandas_150_columns": ["73ebcd96bf8f", "c6acded6aef7", "4712f4ac4972"],
    "pandas_400_columns": ["259b41d62018", "740ba34cd010", "740ba34cd010"],
    "below_two_windows": ["51267f6d4acc", "51267f6d4acc", "51267f6d4acc"],
    "above_one_window": ["e9e35e09fa1c", "68880e871a36", "68880e871a36"],
    "few_huge_rows": ["172a828212ec", "ad7b88bf3357", "ad7b88bf3357"],
}
# Row groups per file, rows per row group, `shuffle_bytes`.
DATASETS = {
    "one_window": (4, 500, 1 << 20),
    "whole_row_groups": (40, 100, 16_000),
    "bands": (24, 2_000, 100_000),
    "strata": (1, 400_000, 3_000_000),
}
EXPECTED_ROW_ID_DIGESTS = {
    "one_window": "3144a5d220e4",
    "whole_row_groups": "d099eadc4b45",
    "bands": "3cb8c188d66a",
    "strata": "91d2e99e61e1",
}


def compute_digest(arrays):
    data = b"".join(np.asarray(array, "<i8").tobytes() for array in arrays)
    return hashlib.sha256(data).hexdigest()[:12]


def compute_plan_digest(layout, order_format, sizing_options):
    row_counts, row_bytes, stored_columns, band_groups = LAYOUTS[layout]
    row_counts = np.array(row_counts)
    sizing = Sizing(None, row_bytes, stored_columns, band_groups, **sizing_options)
    order = ShuffledOrder(row_counts, row_counts * row_bytes, sizing, 7, WINDOW_BYTES, order_format)
    arrays = []
    for epoch in (0, 3):
        windows = list(order.iter_windows(epoch, [(0, int(row_counts.sum()))]))
        for window in windows:
            arrays += [window.permutation_key, [piece[:3] for piece in window.slices]]
    return compute_digest([*arrays, windows[-1].compute_selection().indices])


def create_loader(directory, dataset, **options):
    group_count, group_rows, shuffle_bytes = DATASETS[dataset]
    ids = np.arange(group_count * group_rows, dtype=np.int32)
    # With this encoding, the footer's sizes are below the decoded ones for every pyarrow version.
    encoding = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    path = write_columns(directory / "data.parquet", {"id": ids}, group_rows, **encoding)
    columns = {"id": "id"} if dataset == "one_window" else {"id": "id", "wide": ["id"] * 8}
    return ParquetLoader(
        path, 999, columns=columns, shuffle=True, seed=7, shuffle_bytes=shuffle_bytes, **options
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_planned_order_matches_released_digest(layout):
    digests = [compute_plan_digest(layout, *variant) for variant in VARIANTS]
    assert digests == EXPECTED_PLAN_DIGESTS[layout]


@pytest.mark.parametrize("options", [{"num_threads": 1}, {"num_threads": 16}, {"cache": True}])
@pytest.mark.parametrize("dataset", DATASETS)
def test_delivered_order_matches_released_digest(tmp_path, dataset, options):
    loader = create_loader(tmp_path, dataset, **options)
    loader.set_epoch(3)
    assert compute_digest(batch["id"] for batch in loader) == EXPECTED_ROW_ID_DIGESTS[dataset]


def test_new_run_has_released_sizing(tmp_path):
    (sizing,) = create_loader(tmp_path, "one_window").state_dict()["sizing"]
    assert (sizing["band_groups"], sizing["piece_bytes"]) == (100_663, 16 << 10)


ITEM_OPTIONS = {
    "groups": {"group_by": "key", "pad": {"id": -1}},
    "windows": {"group_by": "key", "sliding_window": SlidingWindow(4, stride=3)},
    "sample": {"row_sampler": Downsampler("label", {0: 0.1, 1: 0.5})},
}
EXPECTED_ITEM_DIGESTS = {
    "groups": "a4647c7cbff7",
    "windows": "52fc2f451681",
    "sample": "b815858904be",
}


def create_item_loader(directory, name):
    ids = np.arange(100_000)
    columns = {"id": ids, "key": ids // 70, "label": ids % 3}
    path = write_columns(directory / "data.parquet", columns, 40_000)
    options = {"shuffle": True, "seed": 7, "shuffle_bytes": 200_000} | ITEM_OPTIONS[name]
    return ParquetLoader(path, 999, columns=["id"], **options)


@pytest.mark.parametrize("name", ITEM_OPTIONS)
def test_item_order_matches_stored_digest(tmp_path, name):
    loader = create_item_loader(tmp_path, name)
    assert compute_digest(batch["id"] for batch in loader) == EXPECTED_ITEM_DIGESTS[name]
