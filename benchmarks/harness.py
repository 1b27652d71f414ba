"""Time our code beside its peers in one run, and record the figures.

A suite is a module of cases. A case is a generator `measure_NAME` of `Result`s. `main` runs the
cases named on the command line, or all of them, and stores their results for `report.py`.
"""

import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

OURS = "ours"
BUILD = Path(__file__).resolve().parents[1] / "build" / "benchmarks"
DATA = Path(os.environ.get("BENCHMARK_DATA", BUILD / "data"))
RESULTS = BUILD / "results"


@dataclass(frozen=True)
class Result:
    """One row of the report.

    `figures` holds `OURS` and each peer, all in `unit`. Rates, whose unit ends in "/s", are better
    when higher, and all else when lower. The target is met when ours is `target` times as good as
    the best peer or, where there is a `bound` instead, when our own figure is within it.
    """

    name: str
    unit: str
    figures: Mapping[str, float]
    target: float = 1.0
    bound: float | None = None

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    @property
    def ratio(self) -> float | None:
        """How many times as good as the best peer ours is, or None without a peer."""
        ours = self.figures[OURS]
        peers = [figure for name, figure in self.figures.items() if name != OURS]
        return min((ours / peer if self.is_rate else peer / ours for peer in peers), default=None)

    @property
    def met(self) -> bool:
        if self.bound is not None:
            ours = self.figures[OURS]
            return ours >= self.bound if self.is_rate else ours <= self.bound
        return self.ratio is None or self.ratio >= self.target

    def __str__(self) -> str:
        figures = ", ".join(
            f"{name} {format_figure(value)}" for name, value in self.figures.items()
        )
        ratio = "" if self.ratio is None else f" = {self.ratio:.2f}x"
        return f"{self.name} [{self.unit}]: {figures}{ratio}{'' if self.met else '  MISSED'}"


def format_figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def time_contenders(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 3
) -> dict[str, float]:
    """Return each contender's best time in seconds. Runs are interleaved, to cancel drift."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            gc.collect()
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def time_import_milliseconds(module: str, *, after: str = "torch", rounds: int = 1) -> float:
    """Return the best time to import `module` in a new process that has imported `after`."""
    code = f"import time, {after}; start = time.perf_counter(); import {module}; "
    command = [sys.executable, "-c", code + "print(time.perf_counter() - start)"]
    return 1e3 * min(float(subprocess.check_output(command)) for _ in range(rounds))


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the module-level `function` in a new interpreter, and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def read_memory_megabytes(field: str = "VmHWM") -> float:
    """Return a field of /proc/self/status in MB, by default the peak resident memory.

    Unlike `ru_maxrss`, `VmHWM` does not include the peak of the parent process.
    """
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def main(*cases: Callable[[], Iterator[Result]]) -> None:
    known = {case.__name__.removeprefix("measure_"): case for case in cases}
    chosen = sys.argv[1:] or list(known)
    if unknown := sorted(set(chosen) - set(known)):
        sys.exit(f"no such case: {', '.join(unknown)}; choose from {', '.join(known)}")
    directory = RESULTS / Path(sys.argv[0]).stem
    directory.mkdir(parents=True, exist_ok=True)
    for name in chosen:
        results = []
        for result in known[name]():
            print(result, flush=True)
            results.append(asdict(result))
        (directory / f"{name}.json").write_text(json.dumps(results, indent=1))
