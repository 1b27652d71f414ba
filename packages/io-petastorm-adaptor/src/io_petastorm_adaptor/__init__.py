"""Parquet and Petastorm datasets to PyTorch tensors."""

from ._columns.base import Ragged
from ._dataset.filters.hash_split import HashSplit
from ._encoding.bucketized import Bucketized
from ._encoding.encoder import Encoder
from ._encoding.hashed import Hashed
from ._encoding.preprocessor import Preprocessor
from ._encoding.standardized import Standardized
from ._encoding.vocabulary import Vocabulary
from ._loader import ParquetLoader
from ._order.groups import SlidingWindow
from ._order.sampling import Downsampler
from ._reader_adaptors.collate import decimal_friendly_collate
from ._reader_adaptors.loaders import BatchedDataLoader, DataLoader
from ._transforms.image_transform import ImageTransform
from ._writing.write_parquet import write_parquet

__all__ = [
    "BatchedDataLoader",
    "Bucketized",
    "DataLoader",
    "Downsampler",
    "Encoder",
    "HashSplit",
    "Hashed",
    "ImageTransform",
    "ParquetLoader",
    "Preprocessor",
    "Ragged",
    "SlidingWindow",
    "Standardized",
    "Vocabulary",
    "decimal_friendly_collate",
    "write_parquet",
]
