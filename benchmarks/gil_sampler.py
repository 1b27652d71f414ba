"""Measures the fraction of this process's CPU time that holds the GIL. Needs Linux and `cc`.

The kernel sends SIGPROF to the thread that is running, at each tick of CPU time, and the handler
checks whether that thread holds the GIL. Unlike sampling by wall-clock time, this does not count
waiting threads, so other processes hardly affect it. A handler in Python would take the GIL itself.
"""

import ctypes
import functools
import signal
import subprocess
import tempfile
from collections.abc import Callable

_HANDLER_SOURCE = """
#include <signal.h>
int PyGILState_Check(void);
_Atomic long sample_counts[2];
static void count_sample(int signal_number) { sample_counts[PyGILState_Check()]++; }
void install_handler(void) { signal(SIGPROF, count_sample); }
"""
_INTERVAL_SECONDS = 0.001  # The kernel rounds it up to its tick.


@functools.cache
def _load_handler() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/handler.so"
        command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-"]
        subprocess.run(command, input=_HANDLER_SOURCE, text=True, check=True)
        return ctypes.CDLL(path)


def measure_gil_fraction(function: Callable[[], object], min_sample_count: int = 1500) -> float:
    """Call `function` until there are `min_sample_count` samples, and return the fraction."""
    handler = _load_handler()
    counts = (ctypes.c_long * 2).in_dll(handler, "sample_counts")
    counts[:] = 0, 0
    handler.install_handler()
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL_SECONDS, _INTERVAL_SECONDS)
    try:
        while sum(counts) < min_sample_count:
            function()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return counts[1] / sum(counts)
