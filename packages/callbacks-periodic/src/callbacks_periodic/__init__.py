"""Run loaders and actions periodically, by epochs, steps or seconds."""

from callbacks_periodic._actions import PeriodicCallback
from callbacks_periodic._every import Every
from callbacks_periodic._loaders import PeriodicLoaderCallback

__all__ = ["Every", "PeriodicCallback", "PeriodicLoaderCallback"]
