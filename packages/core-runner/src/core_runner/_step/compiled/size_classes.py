"""Select the kernel for a batch from its sizes alone, independently of earlier batches.

A kernel accepts any sizes, but is tuned for particular ones, and the tuning affects rounding. Sizes
are therefore grouped into classes, and each class's kernel is tuned for one fixed representative.
"""

from collections.abc import Callable, Iterator, Sequence

from core_runner._step.compiled.torch_internals.symbolic_shapes import SizeSpec


def classify_sizes(
    values: Sequence[int], is_size_flags: Sequence[bool], accepts: Callable[[Sequence[int]], bool]
) -> tuple[SizeSpec, ...]:
    """Map each value to the first representative that `accepts` allows, or else to a constant."""
    chosen, sizes = list(values), []
    for i, value in enumerate(values):
        # Two sizes may have to stay equal, and can then only change together.
        equal_indices = [j for j in range(i, len(values)) if chosen[j] == chosen[i]]
        proposals = (
            [representative if j in changed_indices else each for j, each in enumerate(chosen)]
            for representative in _generate_representatives(value, is_size_flags[i])
            for changed_indices in ([i], equal_indices)
        )
        accepted = next(filter(accepts, proposals), None)
        chosen = accepted or chosen
        sizes.append(SizeSpec(chosen[i], is_variable=accepted is not None))
    return tuple(sizes)


def create_constant_sizes(values: Sequence[int]) -> tuple[SizeSpec, ...]:
    return tuple(SizeSpec(value, is_variable=False) for value in values)


def _generate_representatives(value: int, is_size: bool) -> Iterator[int]:
    if value < 2:  # torch specializes 0 and 1, since they broadcast differently.
        return
    if not is_size:  # Such as `runner.step`, which does not affect the tuning.
        yield from (256, 2, 2**30)  # A branch may need it below or above some limit.
    bits = (value - 1).bit_length()
    yield 16 ** -(-bits // 4)
    # The code may limit a size, as a position embedding does, or require some multiple.
    yield from range(2**bits, max(2**bits - 16, 2), -1)
    yield max(2 ** (bits - 1), 2)
