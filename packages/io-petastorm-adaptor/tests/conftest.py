"""Shared fixtures. This file also puts its directory, with the helpers, on the import path."""

import contextlib
import dataclasses
import os
import sys

import pytest
from parquet_files import read_single_batch, write_columns

from io_petastorm_adaptor._parquet import decoding
from io_petastorm_adaptor._storage.retry import get_retry_policy, use_retry_policy

LOOPBACK_HOSTS = (None, "127.0.0.1", "::1", "localhost")


def refuse_remote_host(event, arguments):
    """Fail before a Python client resolves, or connects to, a host other than loopback."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK_HOSTS:
        pytest.fail(f"a test tried to contact {host!r}; use a server on 127.0.0.1")


def pytest_configure():
    sys.addaudithook(refuse_remote_host)
    # Native clients bypass the hook. They would ask the instance metadata service, or a proxy.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


@pytest.fixture
def decoded_cell_counts(monkeypatch):
    """Record the number of cells (rows times columns) of each decoded record batch."""
    counts, read = [], decoding.read_long_lists

    def read_and_count(*args):
        for batch in read(*args):
            counts.append(batch.num_rows * batch.num_columns)
            yield batch

    monkeypatch.setattr(decoding, "read_long_lists", read_and_count)
    return counts


@pytest.fixture
def set_retry_policy():
    """Return a function that sets `RetryPolicy` fields for the sources that are opened later."""
    with contextlib.ExitStack() as stack:
        yield lambda **fields: stack.enter_context(
            use_retry_policy(dataclasses.replace(get_retry_policy(), **fields))
        )


@pytest.fixture
def load_columns(tmp_path):
    """Return a function that writes columns to a file, and reads all rows as one batch."""

    def write_and_read(columns, group_rows=None, /, **options):
        return read_single_batch(
            write_columns(tmp_path / "data.parquet", columns, group_rows), **options
        )

    return write_and_read
