"""The loggers, and the console output."""

from core_runner._loggers.files import CSVLogger, TensorBoardLogger
from core_runner._loggers.group import LoggerGroup
from core_runner._loggers.mlflow import MLflowLogger
from core_runner._loggers.protocol import Logger
from core_runner._loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "Logger", "LoggerGroup", "MLflowLogger", "TensorBoardLogger", "WandbLogger"]
