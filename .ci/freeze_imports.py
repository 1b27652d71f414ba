"""A pytest plugin that excludes the imported modules from garbage collection.

With torch imported, each full collection takes about half a second, and several run at exit.
"""

import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
