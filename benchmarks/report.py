"""Write the published results into docs/benchmarks.md, below its marker, and draw their chart."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import matplotlib.pyplot as plt
import psutil

from harness import OURS, RESULTS, Result, format_figure
from published import JOBS, SECTIONS, Case

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
MARKER = "<!-- The rest of this page is written by benchmarks/report.py. -->\n"
LIBRARIES = ["torch", "numpy", "pyarrow", "daft", "polars", "pytorch-ignite", "lightning", "trl"]
LIBRARIES += ["litdata", "mosaicml-streaming", "pylance"]


def load_results(cases: list[Case]) -> list[Result]:
    results = []
    for suite, case, rows in cases:
        path = RESULTS / f"bench_{suite}" / f"{case}.json"
        if not path.exists():
            raise SystemExit(f"{path} is missing; run `nox -s benchmark -- {suite} {case}`")
        results += [Result(**x) for x in json.loads(path.read_text()) if re.search(rows, x["name"])]
    return results


def describe_machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return (
        f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}. "
        f"Python {platform.python_version()}, {libraries}."
    )


def format_table(results: list[Result]) -> str:
    lines = ["| case | unit | ours | peers | against the best | target |", "|---" * 6 + "|"]
    for result in results:
        peers = (f"{name} {format_figure(x)}" for name, x in result.figures.items() if name != OURS)
        ratio = "" if result.ratio is None else f"{result.ratio:.2f}x"
        if result.bound is not None:
            target = f"{format_figure(result.bound)} {result.unit}"
        else:
            target = f"{result.target:.3g}x" if ratio and result.target else ""
        cells = [
            result.name,
            result.unit,
            format_figure(result.figures[OURS]),
            "; ".join(peers),
            ratio,
        ]
        lines.append(f"| {' | '.join(cells)} | {target}{'' if result.met else ' **missed**'} |")
    return "\n".join(lines)


def draw_chart(results: list[Result], path: Path) -> None:
    """Two labelled bars for each job: its first epoch, and its later ones."""
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for offset, epochs in ((-0.2, "first epoch"), (0.2, "later epochs")):
        ratios = {x.name.rpartition(", ")[0]: x.ratio for x in results if x.name.endswith(epochs)}
        positions = [position + offset for position in range(len(ratios))]
        bars = axes.barh(positions, ratios.values(), 0.38, label=epochs)
        axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white", weight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("our speed, as a multiple of the fastest hand-written stack's")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    draw_chart(load_results(JOBS), PAGE.with_suffix(".png"))
    sections = {title: format_table(load_results(cases)) for title, cases in SECTIONS.items()}
    method = PAGE.read_text("utf-8").partition(MARKER)[0]
    sections["Machine"] = describe_machine()
    figures = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    PAGE.write_text(method + MARKER + figures, "utf-8")


if __name__ == "__main__":
    main()
