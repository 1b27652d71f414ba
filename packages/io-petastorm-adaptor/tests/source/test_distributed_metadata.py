"""Ranks distribute the reading of footers."""

import multiprocessing
import os

import pytest
import torch.distributed as dist
from forking import ignore_fork_warning, run_in_forks
from parquet_files import collect_ids, expect_deferred_error, read_single_batch, write_ids

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._dataset import footers
from io_petastorm_adaptor._sources import distributed_metadata


@pytest.fixture
def directory(tmp_path):
    return write_ids(tmp_path / "ids", [[100]] * 40)


@pytest.fixture
def footer_reads(monkeypatch):
    """Set torchrun's environment variables, and yield a list that records each footer read."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(store.port))
    read, of_file = [], footers.FooterSummarizer._summarize_block
    monkeypatch.setattr(
        footers.FooterSummarizer, "_summarize_block", lambda *a: read.extend(a[2]) or of_file(*a)
    )
    yield read
    del store


@ignore_fork_warning
def test_each_footer_is_read_by_one_rank(directory, footer_reads, monkeypatch):
    monkeypatch.setattr(distributed_metadata, "PEER_TIMEOUT_SECONDS", 600)

    def run_rank(rank):
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": "3"}
        return collect_ids(ParquetLoader(directory, 64, filters=[("id", "<", 3_950)])), len(
            footer_reads
        )

    rows, read = zip(*run_in_forks(3, run_rank), strict=True)
    assert [row for rank_rows in rows for row in rank_rows] == list(range(3_950))
    assert sum(read) == 40


def test_single_rank_does_not_wait_and_sees_changed_files(directory, footer_reads, monkeypatch):
    monkeypatch.setattr(distributed_metadata.time, "sleep", pytest.fail)
    assert ParquetLoader(directory).num_rows == 4_000
    write_ids(directory, [[1]])
    assert ParquetLoader(directory).num_rows == 3_901


@ignore_fork_warning
def test_chunks_of_dead_rank_are_recomputed(directory, footer_reads, monkeypatch):
    def exit_in_first_chunk():
        footers.FooterSummarizer._summarize_block = lambda *_: os._exit(1)
        ParquetLoader(directory)

    process = multiprocessing.get_context("fork").Process(target=exit_in_first_chunk)
    process.start()
    process.join(30)
    monkeypatch.setattr(distributed_metadata, "PEER_TIMEOUT_SECONDS", 0.3)
    assert (process.exitcode, ParquetLoader(directory).num_rows, len(footer_reads)) == (
        1,
        4_000,
        40,
    )


def test_every_rank_reports_invalid_file(directory, footer_reads):
    (directory / "00007.parquet").write_bytes(b"")
    for _ in range(2):
        with expect_deferred_error(ValueError, match=r"00007\.parquet is empty"):
            read_single_batch(directory)
