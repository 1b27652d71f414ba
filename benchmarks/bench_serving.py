"""The latency of preprocessing one request, beside scikit-learn's `ColumnTransformer`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import FeatureHasher
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    OrdinalEncoder,
    StandardScaler,
)

from harness import OURS, Result, main, time_contenders
from io_petastorm_adaptor import (
    Bucketized,
    Encoder,
    Hashed,
    ParquetLoader,
    Standardized,
    Vocabulary,
)

ROW_COUNT, REQUEST_COUNT = 50_000, 100
CATEGORY_COUNTS = {"carrier": 16, "city": 3_000, "user": 20_000}
NUMBER_NAMES = ["price", "distance", "age"]


def create_table() -> pa.Table:
    rng = np.random.default_rng(0)
    columns = {
        name: [f"{name}-{index}" for index in rng.integers(count, size=ROW_COUNT)]
        for name, count in CATEGORY_COUNTS.items()
    }
    numbers = {
        "price": rng.lognormal(size=ROW_COUNT).astype(np.float32),
        "distance": rng.random(ROW_COUNT),
        "age": rng.integers(18, 90, ROW_COUNT, np.int32),
    }
    return pa.table(columns | numbers)


def compare_latency(title: str, encodings: tuple, transformers: tuple) -> Result:
    """Each of `encodings` and `transformers` has one element for text and one for numbers."""
    table, columns = create_table(), {"ids": list(CATEGORY_COUNTS), "numbers": NUMBER_NAMES}
    pairs = zip(columns.values(), encodings, strict=True)
    encoder = Encoder({name: encoding for names, encoding in pairs for name in names}).fit(table)
    preprocessor = ParquetLoader(table, columns=columns, encode=encoder).create_preprocessor()
    steps = list(zip(columns, transformers, columns.values(), strict=True))
    transformer = ColumnTransformer(steps).fit(table.to_pandas())
    requests = [[row] for row in table[:REQUEST_COUNT].to_pylist()]
    frames = list(map(pd.DataFrame, requests))
    seconds = time_contenders(
        {
            OURS: lambda: list(map(preprocessor, requests)),
            "scikit-learn": lambda: list(map(transformer.transform, frames)),
        }
    )
    milliseconds = {name: 1e3 * total / REQUEST_COUNT for name, total in seconds.items()}
    return Result(title, "ms", milliseconds, bound=0.3)


def measure_request() -> Iterator[Result]:
    ordinal_encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    yield compare_latency(
        "preprocessing one request of six columns",
        (Vocabulary(), Standardized()),
        (ordinal_encoder, StandardScaler()),
    )


def measure_hashed_request() -> Iterator[Result]:
    to_rows = FunctionTransformer(np.asarray)
    yield compare_latency(
        "preprocessing one request of six columns, hashed and in bins",
        (Hashed(2**20), Bucketized(10)),
        (
            make_pipeline(to_rows, FeatureHasher(2**20, input_type="string")),
            KBinsDiscretizer(10, encode="ordinal"),
        ),
    )


if __name__ == "__main__":
    main(measure_request, measure_hashed_request)
