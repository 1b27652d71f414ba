"""Helpers that compare a compiled run with an eager one."""

import io
import logging
from contextlib import contextmanager, redirect_stdout
from unittest import mock

import pytest
import torch

from core_runner._step.compiled.torch_internals import inductor
from core_runner._step.compiled.torch_internals.compatibility import require_torch_version
from core_runner._step.compiled.update import plan

# pytest gives a handler to each logger that does not propagate, and then torch logs every step.
logging.getLogger("torch.__trace").propagate = True


@contextmanager
def record_kernels(*, is_real):
    """Clear the kernel caches, and yield a list of the graphs that are compiled.

    Without `is_real`, graphs are interpreted. That covers all of this package's code, and needs no
    C++ compiler. Dropout then draws the masks of an eager run, so that the results are comparable.
    """
    graphs, generate_code = [], inductor.generate_code

    def generate(graph, inputs):
        graphs.append(graph)
        return generate_code(graph, inputs) if is_real else torch.no_grad()(graph.forward)

    clear_kernel_caches()
    with (
        mock.patch.object(inductor, "generate_code", generate),
        mock.patch.dict(inductor._DECOMPOSITIONS, clear=not is_real),
    ):
        yield graphs


def clear_kernel_caches():
    """Clear the in-memory caches, as in a new process."""
    torch.compiler.reset()
    plan._compile_update_kernel.cache_clear()


def get_results(runner):
    optimizers = runner.optimizer if isinstance(runner.optimizer, list) else [runner.optimizer]
    return {
        "weights": runner.model.state_dict(),
        "moments": [
            {
                key: {name: x for name, x in entries.items() if x is not None}
                for key, entries in state
            }
            for state in (each.state_dict()["state"].items() for each in optimizers)
        ],
        "metrics": runner.epoch_metrics,
        "step": runner.step,
    }


def capture_messages(function):
    """Return the result of `function`, and the fallback messages that it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        result = function()
    return result, [x for x in printed.getvalue().splitlines() if x.startswith("compile=True")]


def assert_matches_eager(train, *, eager=(), tolerance=1e-4):
    """Run `train` eagerly and compiled. `eager` has a substring of each expected message."""
    expected = train(compile=False)
    runner, messages = capture_messages(lambda: train(compile=True, verbose=True))
    assert len(messages) == len(eager), messages
    assert all(substring in message for substring, message in zip(eager, messages, strict=True)), (
        messages
    )
    torch.testing.assert_close(
        get_results(runner), get_results(expected), rtol=tolerance, atol=tolerance / 10
    )
    return runner, expected


@pytest.fixture(autouse=True, name="kernels")
def _kernels(request):
    """The graphs that the test has compiled. Only a test marked `real_kernels` generates C++.

    Each test module imports this fixture. A second conftest.py would clash with the package's.
    """
    try:
        require_torch_version()
    except RuntimeError as error:
        pytest.skip(str(error))
    is_real = request.node.get_closest_marker("real_kernels") is not None
    with record_kernels(is_real=is_real) as graphs:
        yield graphs
