"""Runs functions in forked processes."""

import multiprocessing

import pytest

# Python 3.12 warns of any fork in a process that has threads, such as Arrow's idle ones.
ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def run_in_forks(count, function):
    """Return `function(rank)`, or the `repr` of its error, from each of `count` processes."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def run(rank):
        try:
            results.put((rank, function(rank)))
        except Exception as error:
            results.put((rank, repr(error)))

    processes = [context.Process(target=run, args=(rank,), daemon=True) for rank in range(count)]
    for process in processes:
        process.start()
    results_by_rank = dict(results.get(timeout=30) for _ in processes)
    for process in processes:
        process.join(30)
    return [results_by_rank[rank] for rank in range(count)]
