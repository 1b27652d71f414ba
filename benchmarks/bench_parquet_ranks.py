"""Measure the cost for one of 1,024 ranks of opening a million row groups in 10,000 files.

The ranks are simulated one at a time, each in a new process, against a real key-value store of
the kind that torchrun provides. The first finds nobody else, and so reads every footer. The
second finds the others' work done; in a real job it would also read up to 40 footers itself.
"""

import json
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist

from harness import DATA, OURS, Result, main, read_memory_megabytes, run_in_new_process
from io_petastorm_adaptor import ParquetLoader

RANKS, FILES, GROUPS, GROUP_ROWS = 1024, 10_000, 100, 100_000


def prepare_dataset():
    """Write one small file of repeated values, and create the others as links to it."""
    directory = DATA / "parquet" / "million-groups"
    if not directory.exists():
        unfinished = directory.with_name("_million-groups")
        unfinished.mkdir(parents=True)
        table = pa.table({"label": np.zeros(GROUPS * GROUP_ROWS, "i8")})
        pq.write_table(table, unfinished / "0.parquet", row_group_size=GROUP_ROWS)
        for number in range(1, FILES):
            (unfinished / f"{number}.parquet").hardlink_to(unfinished / "0.parquet")
        unfinished.rename(directory)
    return directory


def start_up(rank):
    before, start = read_memory_megabytes(), time.perf_counter()
    loader = ParquetLoader(prepare_dataset(), 256, shuffle=True, shard=(rank, RANKS))
    figures = {"build": time.perf_counter() - start, "memory": read_memory_megabytes() - before}
    batches = iter(loader)
    next(batches)
    figures["first batch"] = time.perf_counter() - start
    state = loader.state_dict()
    figures["state"] = len(json.dumps(state))
    loader.close()

    # The states that 1,000 former ranks would have saved after their first batch.
    share = loader.num_rows // 1000
    states = []
    for former in range(1000):
        left = {"shard": [former, 1000], "ranges": [[former * share + 256, (former + 1) * share]]}
        states.append(state | {"share": (state["share"][0] | left,)})
    start = time.perf_counter()
    loader.load_sharded_state(states)
    figures["reshard"] = time.perf_counter() - start
    return figures


def measure_many_ranks():
    prepare_dataset()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "127.0.0.1", str(store.port)
    alone, shared = (run_in_new_process(start_up, rank) for rank in (0, RANKS - 1))
    for key, title, unit in [
        ("build", "building the loader", "s"),
        ("first batch", "time to the first batch", "s"),
    ]:
        figures = {OURS: shared[key], "reading every footer": alone[key]}
        yield Result(f"a rank of 1,024, a million row groups: {title}", unit, figures)
    for key, title, unit, bound in [
        ("memory", "memory to build the loader", "MB", 500),
        # 2,300 bytes identify the files, so that a resume finds them among new files.
        ("state", "its state as JSON", "bytes", 4000),
        ("reshard", "taking over from 1,000 former ranks", "s", 1),
    ]:
        name = f"a rank of 1,024, a million row groups: {title}"
        yield Result(name, unit, {OURS: shared[key]}, bound=bound)


if __name__ == "__main__":
    main(measure_many_ranks)
