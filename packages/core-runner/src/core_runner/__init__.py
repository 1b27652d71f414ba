"""A PyTorch training loop whose killed runs continue bit for bit."""

from core_runner._callbacks.early_stopping import EarlyStoppingCallback
from core_runner._callbacks.ema import EMACallback
from core_runner._checkpoint.export import read_weights
from core_runner._distributed.launch import init_distributed
from core_runner._loggers import (
    CSVLogger,
    Logger,
    MLflowLogger,
    TensorBoardLogger,
    WandbLogger,
)
from core_runner._metrics.metric import Metric
from core_runner._runner import Runner
from core_runner._supervised import SupervisedRunner
from core_runner._utils.errors import CheckpointError

__all__ = [
    "CSVLogger",
    "CheckpointError",
    "EMACallback",
    "EarlyStoppingCallback",
    "Logger",
    "MLflowLogger",
    "Metric",
    "Runner",
    "SupervisedRunner",
    "TensorBoardLogger",
    "WandbLogger",
    "init_distributed",
    "read_weights",
]
