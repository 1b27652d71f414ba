"""Stacking scalar columns, of which only some need a conversion."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from io_petastorm_adaptor._columns import composite


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("row_count", [5, 9_000])
def test_stack_equals_its_columns_in_one_or_several_blocks(
    load_columns, monkeypatch, dtype, row_count
):
    monkeypatch.setattr(composite, "_BLOCK_BYTES", 1)
    bits = np.random.default_rng(0).integers(0, 2, (row_count, 5))
    columns = {
        "int64": bits[:, 0],
        "int8": bits[:, 1].astype(np.int8),
        "bool": bits[:, 2].astype(bool),
        "nullable": pa.array(np.zeros(row_count, np.int64), mask=bits[:, 3] == 1),
        "int32": bits[:, 4].astype(np.int32),
    }
    batch = load_columns(
        columns, columns={"x": list(columns)}, dtypes={"x": dtype}, fill_nulls={"x": 1}
    )
    assert torch.equal(batch["x"], torch.from_numpy(bits).to(dtype))
