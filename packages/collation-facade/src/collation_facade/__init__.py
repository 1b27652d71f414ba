"""Fast collation, device moves, and model-and-loss wrappers for PyTorch."""

from ._chat.tokenizer import ChatTokenizer
from ._collation.collate import Collator, collate
from ._collation.merge import CollateBatchesAndSamples
from ._collation.padding import Padded
from ._loader_and_collation import LoaderAndCollation
from ._model import ModelAndLoss, TracableModelAndLoss
from ._schedulers import ParameterSchedulerContainer
from ._sequences.bucketed import BucketedLoader
from ._sequences.packed import PackedLoader
from ._tensor_loader.loader import TensorLoader
from ._to_device import to_device

__all__ = [
    "BucketedLoader",
    "ChatTokenizer",
    "CollateBatchesAndSamples",
    "Collator",
    "LoaderAndCollation",
    "ModelAndLoss",
    "PackedLoader",
    "Padded",
    "ParameterSchedulerContainer",
    "TensorLoader",
    "TracableModelAndLoss",
    "collate",
    "to_device",
]
