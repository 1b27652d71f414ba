"""Threads, signals, forks and ranks."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
import torch.utils.data
from forking import ignore_fork_warning, run_in_forks
from parquet_files import collect_ids, write_ids

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._execution.chunk_converter import ChunkConverter


@pytest.fixture
def directory(tmp_path):
    return write_ids(tmp_path / "ids", [[100]] * 40)


def create_sliced_loader(directory):
    return ParquetLoader(directory, 10, shuffle=True, shuffle_bytes=1_500)


def find_leaked_resources(directory):
    threads = [t.name for t in threading.enumerate() if t.name.startswith("ParquetLoader")]
    return threads + [f.path for f in psutil.Process().open_files() if str(directory) in f.path]


def test_abandoned_iterator_releases_threads_and_files(directory):
    loader = create_sliced_loader(directory)
    gc.collect()
    for _ in loader:
        assert find_leaked_resources(directory)
        break
    assert not find_leaked_resources(directory)


def test_close_fails_the_open_pass_and_allows_a_new_one(directory):
    gc.collect()
    with create_sliced_loader(directory) as loader:
        batches = iter(loader)
        next(batches)
    loader.close()
    assert not find_leaked_resources(directory)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert len(collect_ids(loader)) == 4_000


def test_thread_error_names_the_file_and_leaves_no_thread(directory):
    path = directory / "00021.parquet"
    data = bytearray(path.read_bytes())
    offset = pq.read_metadata(path).row_group(0).column(0).data_page_offset
    data[offset : offset + 20] = b"\xff" * 20
    path.write_bytes(data)
    gc.collect()
    with pytest.raises(OSError, match=r"00021\.parquet"):
        list(create_sliced_loader(directory))
    assert not [
        name for name in find_leaked_resources(directory) if name.startswith("ParquetLoader")
    ]


@pytest.mark.slow
def test_ctrl_c_and_exit_with_open_iterators(directory):
    script = """if True:
        import signal, sys, threading
        from io_petastorm_adaptor import ParquetLoader
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
        loader = ParquetLoader(sys.argv[1], 10, shuffle=True, shuffle_bytes=1_500)
        try:
            print("looping", flush=True)
            while True:
                for batch in loader:
                    pass
        except KeyboardInterrupt:
            pass
        for thread in threading.enumerate()[1:]:
            thread.join(10)
        print(threading.active_count())
        kept = [iter(loader) for _ in range(3)]
        [next(batches) for batches in kept]
    """
    command = [sys.executable, "-W", "error", "-c", script, str(directory)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        child.stdout.readline()
        time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        try:
            assert child.communicate(timeout=30) == ("1\n", "")
        finally:
            child.kill()
    assert child.returncode == 0


@pytest.mark.slow
def test_iteration_after_main_thread_exit_raises_with_hint(directory):
    script = """if True:
        import sys, threading
        from io_petastorm_adaptor import ParquetLoader
        loader = ParquetLoader(sys.argv[1], 10, shuffle_bytes=1_500)
        def loop():
            while True:
                list(loader)
        threading.Thread(target=loop).start()
    """
    done = subprocess.run(
        [sys.executable, "-c", script, directory], capture_output=True, timeout=60
    )
    assert b"the loader's threads because" in done.stderr


@ignore_fork_warning
def test_forked_process_can_start_but_not_continue_a_pass(directory):
    loader = create_sliced_loader(directory)
    batches = iter(loader)
    head = collect_ids([next(batches)])
    fresh, continued = run_in_forks(2, lambda rank: len(collect_ids(batches if rank else loader)))
    assert fresh == 4_000
    assert "before the process forked" in continued
    assert sorted(head + collect_ids(batches)) == list(range(4_000))


@ignore_fork_warning
def test_dataloader_workers_are_refused(directory):
    loader = ParquetLoader(directory, 100)
    assert len(collect_ids(torch.utils.data.DataLoader(loader, batch_size=None))) == 4_000
    wrapped = torch.utils.data.DataLoader(
        loader, None, num_workers=1, multiprocessing_context="fork"
    )
    batches = iter(wrapped)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(batches)
    batches._shutdown_workers()  # Else the traceback keeps the worker alive.


@ignore_fork_warning
def test_shard_follows_a_process_group_created_after_the_loader(directory, tmp_path):
    early = ParquetLoader(directory, 64)

    def run_rank(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        with contextlib.ExitStack() as stack:
            stack.callback(dist.destroy_process_group)
            alone = ParquetLoader(directory, shard=None).num_rows if rank == 0 else None
            dist.barrier()
            return early.shard, collect_ids(early), alone

    assert run_in_forks(2, run_rank) == [
        ((0, 2), list(range(2_000)), 4_000),
        ((1, 2), list(range(2_000, 4_000)), None),
    ]


def test_close_during_a_slice_closes_files_without_garbage_collection(directory, monkeypatch):
    convert = ChunkConverter.convert
    monkeypatch.setattr(ChunkConverter, "convert", lambda *args: time.sleep(0.01) or convert(*args))
    gc.collect()
    gc.disable()
    try:
        for _ in range(5):
            with create_sliced_loader(directory) as loader:
                batches = iter(loader)
                next(batches)
                time.sleep(0.005)
            assert not find_leaked_resources(directory)
    finally:
        gc.enable()
