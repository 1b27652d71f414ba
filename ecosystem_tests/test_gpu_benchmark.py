"""The GPU benchmark's small mode, which keeps it working where there is no GPU."""

import subprocess
import sys

from support import ROOT

EXPECTED_ROWS = [
    "Click model, batch 256 [thousand rows/s]: ours",
    "Lightning",
    "reduce-overhead",
    "ResNet-18 [images/s]: ours",
    "Llama, 125M parameters [thousand tokens/s]: ours",
    "tokens, 2 threads [rows/s]: ours",
    "Stall of a background save",
]


def test_every_case_runs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_DATA", str(tmp_path))
    command = [sys.executable, ROOT / "benchmarks" / "bench_gpu.py", "--cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stderr
    assert [row for row in EXPECTED_ROWS if row not in result.stdout] == []
