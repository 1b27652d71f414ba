"""The entry that a `Downsampler`'s `weight_key` adds."""

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .._dataset.row_classes import RowClassifier
from .base import TensorColumn


class WeightColumn(TensorColumn):
    """The inverse of each row's sampling rate."""

    def __init__(self, classifier: RowClassifier) -> None:
        super().__init__(torch.float32)
        self._classifier = classifier
        self._weights = np.array([1, *(1 / rate for rate in classifier.rates)], np.float32)

    def prepare(self, array: pa.Array) -> NDArray[np.float32]:
        return np.asarray(self._weights[self._classifier.classify(array)])
