"""Decide whether a kernel is captured as a CUDA graph, replayed, or launched uncaptured."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from core_runner._step.compiled.cuda_graphs.capture import (
    CapturedGraph,
    CaptureError,
    launch_detecting_sync,
)
from core_runner._step.compiled.kernel import DeviceProgram

_MAX_GRAPH_COUNT = 32
_MAX_CANDIDATE_COUNT = 1024
# A capture takes as long as tens of replays, so graphs that expire more often than this are a loss.
_MAX_EXPIRY_COUNT, _MIN_REPLAYS_PER_EXPIRY = 16, 100
_PADDING_HINT = "Pad batches to fewer distinct sizes"

_Key = tuple[DeviceProgram, tuple[int, ...]]


class CudaGraphLauncher:
    """The graphs of one run: one for each kernel and set of sizes that occurs repeatedly.

    A replay and an uncaptured launch run the same kernels on the same values. So the decisions
    made here, which depend on earlier batches, do not affect results.
    """

    def __init__(self, log_once: Callable[[str], None]) -> None:
        self._log_once = log_once
        self._graphs: dict[_Key, CapturedGraph] = {}
        self._candidates: dict[_Key, list[Any]] = {}  # The inputs of the latest uncaptured launch.
        self._uncapturable: set[DeviceProgram] = set()
        self._launch_counts: Counter[DeviceProgram] = Counter()
        self._expiry_counts: Counter[DeviceProgram] = Counter()
        self._replay_count = 0

    def close(self) -> None:
        """Release the graphs and their memory."""
        self._graphs.clear()

    def run(
        self, program: DeviceProgram, inputs: Sequence[Any], unused_outputs: Collection[int]
    ) -> list[Any]:
        """Return the result of `program.launch(inputs)`. `unused_outputs` may be None."""
        key = program, tuple([inputs[index] for index in program.size_indices])
        graph = self._graphs.get(key)
        if graph is not None and not graph.is_valid_for(inputs):
            graph = None
            del self._graphs[key]
            self._count_expiry(program)
        if graph is None and (graph := self._try_capture(key, inputs)) is None:
            return self._launch_uncaptured(program, inputs)
        self._replay_count += 1
        return graph.replay(inputs, unused_outputs)

    def _try_capture(self, key: _Key, inputs: Sequence[Any]) -> CapturedGraph | None:
        """Capture a kernel that has run twice, at least once with these sizes and integers."""
        program = key[0]
        if program.uncapturable_reason is not None:
            self._disable(program, program.uncapturable_reason)
        if program in self._uncapturable:
            return None
        if len(self._graphs) == _MAX_GRAPH_COUNT:
            self._log_once(
                f"further kernels run uncaptured: the limit of {_MAX_GRAPH_COUNT} graphs is "
                f"reached, with one for each compilation and set of sizes. {_PADDING_HINT}"
            )
            return None
        previous = self._candidates.pop(key, None)
        self._candidates[key] = [ref(x) if isinstance(x, Tensor) else x for x in inputs]
        if len(self._candidates) > _MAX_CANDIDATE_COUNT:
            del self._candidates[next(iter(self._candidates))]
            self._log_once(f"batches whose sizes do not recur run uncaptured. {_PADDING_HINT}")
        if previous is None or self._launch_counts[program] < 2:
            return None
        if any(previous[index] != inputs[index] for index in program.integer_indices):
            self._count_expiry(program)
            return None
        del self._candidates[key]
        # Parameters, buffers and optimizer state are the same objects in every step.
        persistent = [i for i in program.tensor_indices if previous[i]() is inputs[i]]
        try:
            self._graphs[key] = CapturedGraph(program, inputs, persistent)
        except CaptureError as error:
            self._graphs.clear()  # This releases the memory that the attempt added to their pool.
            self._disable(program, str(error))
        return self._graphs.get(key)

    def _launch_uncaptured(self, program: DeviceProgram, inputs: Sequence[Any]) -> list[Any]:
        """Launch `program`. After the first launch, which autotunes, detect synchronization."""
        self._launch_counts[program] += 1
        may_capture = program not in self._uncapturable and len(self._graphs) < _MAX_GRAPH_COUNT
        if self._launch_counts[program] == 1 or not may_capture:
            return program.launch(inputs)
        outputs, has_synchronized = launch_detecting_sync(program, inputs)
        if has_synchronized:
            self._disable(
                program, "it waits for the device, as `item()`, `nonzero()` or a boolean mask does"
            )
        return outputs

    def _count_expiry(self, program: DeviceProgram) -> None:
        self._expiry_counts[program] += 1
        limit = max(_MAX_EXPIRY_COUNT, self._replay_count / _MIN_REPLAYS_PER_EXPIRY)
        if self._expiry_counts[program] >= limit:
            self._disable(
                program,
                "a Python integer that it reads, or the address of a tensor, keeps changing. Keep "
                "the value in a tensor, and update that in place",
            )

    def _disable(self, program: DeviceProgram, reason: str) -> None:
        self._uncapturable.add(program)
        self._log_once(f"a compiled kernel runs uncaptured: {reason}")


def supports_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")
