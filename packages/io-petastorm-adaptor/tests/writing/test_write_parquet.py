"""`write_parquet` round-trips values, and leaves a directory complete or unreadable."""

import os
import signal
import socket
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from forking import ignore_fork_warning, run_in_forks
from parquet_files import collect_ids, collect_rows, write_columns
from pyarrow import fs

from io_petastorm_adaptor import ParquetLoader, Ragged, write_parquet
from io_petastorm_adaptor._writing import coordination, staged_file


def generate_batches_with_ids(*rows):
    return [{"id": torch.tensor([row])} for row in rows]


def read_ids(folder):
    return pq.read_table(folder)["id"].to_pylist()


def list_names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def small_row_groups(monkeypatch):
    monkeypatch.setattr(staged_file, "ROW_GROUP_BYTES", 1)


def test_every_entry_type_round_trips(tmp_path):
    batch = {
        "id": torch.tensor([2**62 + 1, -1]),
        "flag": torch.tensor([True, False]),
        "half": torch.tensor([0.5, 2], dtype=torch.bfloat16),
        "logits": torch.arange(12.0, requires_grad=True).view(2, 2, 3).transpose(1, 2),
        "tokens": Ragged(torch.tensor([7, 8, 9], dtype=torch.int16), torch.tensor([0, 0, 3])),
        "text": ["é", None],
        "blob": [None, b"\xff"],
        "user": {"age": torch.tensor([3, 4], dtype=torch.uint8), "tags": [["a"], []]},
    }
    assert write_parquet([batch, batch], tmp_path / "a" / "b") == 4
    assert list_names(tmp_path / "a" / "b") == ["_SUCCESS", "part-00000.parquet"]
    batches = list(ParquetLoader(tmp_path / "a" / "b", 2))
    assert collect_rows(batches) == collect_rows([batch, batch])
    for key in ("id", "flag", "logits"):
        assert batches[0][key].dtype == batch[key].dtype
    assert batches[0]["tokens"].values.dtype == torch.int16


def test_lists_with_none_and_of_tensors(tmp_path):
    batch = {"n": [2**62 + 1, None], "image": [None, torch.ones(1, 2, dtype=torch.uint8)]}
    write_parquet(
        [batch, {"image": [torch.zeros(2, 0).byte()] * 2, "n": np.array([1, 2])}], tmp_path
    )
    table = pq.read_table(tmp_path)
    assert table["n"].to_pylist() == [2**62 + 1, None, 1, 2]
    assert table["image"].to_pylist() == [None, [[1, 1]], [[], []], [[], []]]
    assert table["image"].type.value_type.value_type == pa.uint8()


def test_rows_of_tensor_dicts_and_tensor_lists_become_structs_and_lists(tmp_path):
    detections = [
        {"boxes": torch.ones(2, 1), "count": torch.tensor(2), "source": {"name": "a"}},
        None,
        {"boxes": torch.ones(0, 1), "count": torch.tensor(0)},
    ]
    objects = [[{"score": torch.tensor(0.5)}, {"score": None}], [], None]
    write_parquet([{"detections": detections, "objects": objects}], tmp_path)
    table = pq.read_table(tmp_path)
    assert table["detections"].to_pylist() == [
        {"boxes": [[1], [1]], "count": 2, "source": {"name": "a"}},
        None,
        {"boxes": [], "count": 0, "source": None},
    ]
    assert table["objects"].to_pylist() == [[{"score": 0.5}, {"score": None}], [], None]
    assert table["objects"].type.value_type["score"].type == pa.float32()


@pytest.mark.parametrize("batch_size", [100, 3_000])
def test_rank_starts_new_file_at_target_size(tmp_path, monkeypatch, small_row_groups, batch_size):
    monkeypatch.setattr(staged_file, "TARGET_FILE_BYTES", 4_000)
    batches = [
        {"id": rows, "note": [None] * len(rows)} for rows in torch.arange(3_000).split(batch_size)
    ]
    assert write_parquet([*batches, {"id": [3_000], "note": ["a"]}], tmp_path) == 3_001
    paths = sorted(tmp_path.glob("*.parquet"))
    assert [path.name for path in paths[:2]] == ["part-00000.parquet", "part-00000_00001.parquet"]
    assert max(path.stat().st_size for path in paths) < 2 * 4_000
    assert {pq.read_schema(path).field("note").type for path in paths} == {pa.string()}
    assert collect_ids(ParquetLoader(tmp_path, 500)) == list(range(3_001))
    write_parquet(generate_batches_with_ids(7), tmp_path, overwrite=True)
    assert list_names(tmp_path) == ["_SUCCESS", "part-00000.parquet"]


def test_bare_tensors_of_changing_width_in_a_reused_buffer(tmp_path):
    def batches():
        buffer = torch.zeros(1, 3)
        for width in (3, 1):
            yield buffer.add_(1)[:, :width]

    write_parquet(batches(), tmp_path)
    assert pq.read_table(tmp_path).to_pydict() == {"output": [[1, 1, 1], [2]]}


def test_late_batch_widens_schema_of_all_files(tmp_path, small_row_groups):
    columns = {
        "text": [None, None, "a", None],
        "tags": [[], [], [], ["b"]],
        "price": [Decimal("1.5"), Decimal("100.25"), None, Decimal(7)],
    }
    write_parquet(({k: v[row : row + 1] for k, v in columns.items()} for row in range(4)), tmp_path)
    assert list_names(tmp_path) == ["_SUCCESS", "part-00000.parquet"]
    assert pq.read_table(tmp_path).to_pydict() == columns


def test_rows_are_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(staged_file, "ROW_GROUP_BYTES", 1 << 20)
    written = []

    def batches():
        for _ in range(40):
            yield {"x": torch.rand(1 << 15)}
            written.append(sum(path.stat().st_size for path in tmp_path.glob("*/part-*")))

    write_parquet(batches(), tmp_path)
    assert all(size > (n << 17) - (2 << 20) for n, size in enumerate(written))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ({"id": [1]}, r"for one, pass \[batch\]"),
        ([(torch.ones(1), torch.ones(1))], "dicts or tensors, not tuple"),
        ([{"id": [1], "loss": torch.tensor(0.5)}], "'loss'.*per row"),
        ([{"id": [1], "model": "v1"}], "'model'.*per row"),
        ([{"id": [1], "a": {"b": [1, 2]}}], "'id': 1, 'a': 2"),
        ([{"pair": (torch.ones(2), torch.ones(2))}], "'pair'.*rows or columns"),
        ([{"x": [1, "a"]}], "'x'"),
        ([{"x": [{"a": torch.ones(1)}, {"a": "b"}]}], "'x'.*mix tensors and other values"),
        ([{"x": Ragged(torch.ones(3), torch.tensor([0, 1]))}], "'x'.*offsets"),
        ([{"id": [1]}, {"di": [1]}], "same keys"),
        ([{"id": [1]}, {"id": ["a"]}], "one type.*id"),
        ([{"id": [2**60 + 1]}, {"id": [0.5]}], "'id' to double.*one type"),
    ],
)
def test_invalid_batch_raises_and_leaves_no_files(tmp_path, batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write_parquet(batches, tmp_path)
    assert list_names(tmp_path) == []


def test_large_ids_and_nanoseconds_keep_their_digits(tmp_path):
    times = pa.array([1600000000123456789, None, 10**9], pa.timestamp("ns", "UTC"))
    table = pa.table({"id": pa.array([2**64 - 1, None, 1], pa.uint64()), "time": times})
    write_parquet([table[:2].to_pydict(), table[2:].to_pydict()], tmp_path)
    assert pq.read_table(tmp_path).equals(table)


def test_empty_iterable_writes_no_rows(tmp_path):
    assert write_parquet([], tmp_path) == 0
    assert list_names(tmp_path) == ["_SUCCESS"]


def test_result_is_replaced_only_with_overwrite_and_only_by_a_complete_result(tmp_path):
    write_parquet(generate_batches_with_ids(1, 2), tmp_path)
    (tmp_path / "README.md").write_text("notes")
    batches = iter(generate_batches_with_ids(7))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_parquet(batches, tmp_path)
    assert len(list(batches)) == 1
    with pytest.raises(TypeError):
        write_parquet([*generate_batches_with_ids(7), None], tmp_path, overwrite=True)
    doubled = ({"id": batch["id"] * 2} for batch in ParquetLoader(tmp_path))
    write_parquet(doubled, tmp_path, overwrite=True)
    assert collect_ids(ParquetLoader(tmp_path)) == [2, 4]
    assert (tmp_path / "README.md").read_text() == "notes"


class KillingHandler(fs.FSSpecHandler):
    """A local disk whose process is killed before a chosen change."""

    def __init__(self, changes):
        super().__init__(fsspec.filesystem("file"))
        self.changes = changes

    def __getattribute__(self, name):
        if name in ("move", "delete_file", "delete_dir", "open_output_stream"):
            self.changes -= 1
            if self.changes < 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().__getattribute__(name)


@pytest.mark.slow
@ignore_fork_warning
@pytest.mark.parametrize("old", [[], [1, 2]])
@pytest.mark.filterwarnings("ignore:.*incomplete.parquet is not a Parquet file")  # Raised on use.
def test_kill_at_any_step_leaves_old_rows_new_rows_or_unreadable_directory(tmp_path, old):
    """The old rows are a result of version 0.2, whose files have no footer key."""
    outcomes = []
    for changes in range(99):
        folder = tmp_path / str(changes)
        for rank, row in enumerate(old):
            write_columns(folder / f"part-{rank:05}.parquet", {"id": [row]})
            (folder / "_SUCCESS").touch()
        if not (child := os.fork()):
            filesystem = fs.PyFileSystem(KillingHandler(changes))
            try:
                write_parquet(
                    generate_batches_with_ids(7, 8), folder, overwrite=True, filesystem=filesystem
                )
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        try:
            outcomes.append(collect_ids(ParquetLoader(folder)))
        except (OSError, ValueError):
            outcomes.append(None)
        assert outcomes[-1] in (None, old, [7, 8])
        if not killed:
            break
        write_parquet(generate_batches_with_ids(9), folder, overwrite=outcomes[-1] is not None)
        assert (read_ids(folder), list_names(folder)) == ([9], ["_SUCCESS", "part-00000.parquet"])
    assert None in outcomes
    assert outcomes[-1] == [7, 8]


def run_as_rank(rank, size, port):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@ignore_fork_warning
@pytest.mark.parametrize("with_group", [False, True])
def test_ranks_publish_one_directory_together(tmp_path, port, with_group):
    def generate_failing_batches(rank):
        yield {"id": [0]}
        if rank == 1:
            raise KeyError("lost")

    def write_on_rank(rank):
        run_as_rank(rank, 3, port)
        if with_group:
            dist.init_process_group("gloo")
        batches = [[{"id": [0], "note": [None]}], [], [{"id": [1, 2], "note": ["a", "b"]}]][rank]
        results = [write_parquet(batches, tmp_path), read_ids(tmp_path)]
        for attempt in (
            lambda: write_parquet(batches, tmp_path),
            lambda: write_parquet(generate_failing_batches(rank), tmp_path, overwrite=True),
            lambda: write_parquet(batches, tmp_path / str(rank)),
        ):
            with pytest.raises((OSError, KeyError, RuntimeError, ValueError)) as caught:
                attempt()
            results.append(repr(caught.value))
        return results

    for rank, (rows, seen, exists, failed, differs) in enumerate(run_in_forks(3, write_on_rank)):
        assert (rows, seen) == ([1, 0, 2][rank], [0, 1, 2])
        assert exists.startswith("FileExistsError")
        assert "lost" in failed
        assert "equal on all ranks" in differs
    assert list_names(tmp_path) == ["_SUCCESS", *(f"part-0000{rank}.parquet" for rank in range(3))]
    assert pq.read_table(tmp_path)["note"].to_pylist() == [None, "a", "b"]


@ignore_fork_warning
def test_call_on_single_rank_raises_with_hint(tmp_path, port, monkeypatch):
    monkeypatch.setattr(coordination, "RENDEZVOUS_TIMEOUT_SECONDS", 0.1)

    def write_on_first_rank(rank):
        run_as_rank(rank, 2, port)
        dist.init_process_group("gloo")
        return None if rank else write_parquet(generate_batches_with_ids(1), tmp_path)

    assert "every rank must call" in run_in_forks(2, write_on_first_rank)[0]
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(RuntimeError, match="torchrun"):
        write_parquet(generate_batches_with_ids(1), tmp_path)


def test_fsspec_url_round_trips():
    try:
        write_parquet(generate_batches_with_ids(1, 2), "memory://scores")
        write_parquet(generate_batches_with_ids(3), "memory://scores", overwrite=True)
        assert collect_ids(ParquetLoader("memory://scores")) == [3]
    finally:
        fsspec.filesystem("memory").rm("/scores", recursive=True)


def test_error_from_batches_is_raised_unchanged(tmp_path):
    class ScoringError(Exception):
        def __str__(self):
            return "/score?model=a failed"

    def generate_batches():
        yield {"id": [1]}
        raise ScoringError

    with pytest.raises(ScoringError):
        write_parquet(generate_batches(), tmp_path)
