"""Measuring the denominators of the means in one batch's loss, by tracing its operations.

Each count is read from the operands of the reduction itself, so it is correct whatever views,
branches or in-place writes produced them. No state carries over to another batch.
"""

import inspect
import numbers
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from core_runner._loss.count_rules import LOSS_FUNCTIONS, Path, as_count, create_count_rule
from core_runner._utils.batches import ItemCount
from core_runner._utils.containers import get_fields, is_container
from core_runner._utils.function_modes import get_call_keywords
from core_runner._utils.rng import derive_seed

# Names of torch operations. These change only the shape, dtype or device.
_REARRANGING = {
    *("flatten", "ravel", "reshape", "reshape_as", "view", "view_as", "squeeze", "unsqueeze"),
    *("movedim", "permute", "t", "transpose", "expand", "expand_as"),
    *("clone", "contiguous", "cuda", "detach", "float", "long", "to", "type", "type_as"),
}
_SUMMING = {"sum", "nansum", "dot", "matmul", "einsum"}
_DIVIDING = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_MULTIPLYING = {"mul", "mul_", "__mul__", "__rmul__"}
_SCALING = {*_REARRANGING, *_MULTIPLYING, "neg"}
_INVERTING = {"reciprocal", "__rdiv__", "__rtruediv__"}
_LINEAR = {
    *(*_SCALING, *_DIVIDING, "add", "add_", "sub", "sub_", "__rsub__"),
    *("stack", "sum", "mean", "__getitem__", "__setitem__"),
}
_EPSILON = 1e-3  # A constant up to this size, added to a count, only prevents a division by zero.


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar sum or mean inside a loss.

    Attributes:
        item_count: The denominator, or `None` for a sum.
        depends_on_values: Whether labels or a mask determined `item_count`, rather than a shape.
        is_scaled_sum: Whether it is a sum that only Python numbers have divided, if any.
        count_tensor: The tensor that it was divided by. The chunks of one mean share it.
        row_index: The row of the batch that it was computed from, if only one.
        origin: The line numbers of the calls that computed it, and its first entry of the batch.
        node: The autograd node that receives its gradient.
        value: Without gradients, a leaf copy that requires one. See `LossTracer.split_loss`.
    """

    item_count: ItemCount | None
    depends_on_values: bool = False
    is_scaled_sum: bool = False
    count_tensor: Tensor | None = None
    row_index: int | None = None
    origin: tuple[Any, ...] = ()
    node: Any = None
    value: Tensor | None = None


class _Trace(NamedTuple):
    """What is known about a tensor that was computed from the batch."""

    terms: tuple[Term, ...] = ()  # The sums and means that a scalar consists of.
    source: Path = ()  # The first entry of the batch that went into it.
    is_learned: bool = False  # It depends on the model's parameters.
    is_zero: bool = False  # It is a literal zero, or was multiplied by one.
    is_reduced: bool = False  # Its first axis has been summed or averaged away.
    row_index: int | None = None
    divided_by: Term | None = None  # A count that divided its elements before their sum.
    unclamped: Tensor | None = None  # A count, before a clamp or an epsilon made it positive.
    replica: Tensor | None = None  # Without gradients: the tensor, rebuilt from `Term.value`s.


_TracedInputs = list[tuple[Tensor, _Trace]]


class LossTracer(TorchFunctionMode):
    """Traces every torch operation in its block, which adds some microseconds to each."""

    def __init__(self, batch: Any, row_count: ItemCount) -> None:
        super().__init__()
        self._row_count = None if isinstance(row_count, Tensor) else row_count
        self._traces: Any = WeakTensorKeyDictionary()
        for tensor, path, row_index in self._find_tensors(batch):
            self._traces[tensor] = _Trace(source=path, row_index=row_index)
        self._torch_losses: list[Term] = []

    def add_output(self, output: Any) -> None:
        """Trace the tensors of `output`, which the model computed outside the block."""
        for tensor, _, _ in self._find_tensors(output):
            self._traces.setdefault(tensor, _Trace(is_learned=True))

    def find_means(self, loss: Any) -> list[Term]:
        """Return the means that `loss` consists of, without waiting for the device."""
        trace = self._get_trace(loss)
        if trace.is_zero:
            return [Term(0)]
        # A wrapper's custom autograd function returns the loss without passing through the mode.
        return [term for term in trace.terms or self._torch_losses if term.item_count is not None]

    def split_loss(self, loss: Tensor) -> list[Tensor]:
        """Return what each of `find_means` adds to a loss that was computed without gradients.

        The result is empty if the loss is not a linear combination of them.
        """
        means, replica = self.find_means(loss), self._get_trace(loss).replica
        if len(means) == 1:
            return [loss.detach()]
        values = [mean.value for mean in means if mean.value is not None]
        if replica is None or not means or len(values) < len(means):
            return []
        factors = torch.autograd.grad(replica, values, materialize_grads=True)
        return [value.detach() * factor for value, factor in zip(values, factors, strict=True)]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = get_call_keywords(function, kwargs)
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            with suppress(RuntimeError):  # Some values cannot be counted, as those under `vmap`.
                self._trace_operation(function, args, kwargs, result)
        return result

    def _find_tensors(
        self, value: Any, path: Path = (), row_index: int | None = None
    ) -> Iterator[tuple[Tensor, Path, int | None]]:
        """Yield each tensor and its path, and its row index if a list has one element per row."""
        if isinstance(value, Tensor):
            yield value, path, row_index
        elif is_container(value):
            holds_rows = (
                path
                and type(value) in (list, tuple)
                and len(value) == self._row_count
                and any(getattr(x, "shape", ())[:1] != (len(value),) for x in value)
            )
            for key, child in get_fields(value).items():
                yield from self._find_tensors(child, (*path, key), key if holds_rows else row_index)

    def _get_trace(self, value: Any) -> _Trace:
        return (isinstance(value, Tensor) and self._traces.get(value)) or _Trace()

    def _trace_operation(
        self, function: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        name = getattr(function, "__name__", "")
        if name in _DIVIDING and "other" in kwargs:
            kwargs = dict(kwargs)
            args = (*(args or [kwargs.pop("input")]), kwargs.pop("other"))
        if not (outputs := _flatten_tensors([args[0] if name == "__setitem__" else result])):
            return
        if outputs[0].numel() == 1 and _is_literal_zero(name, args):
            self._traces[outputs[0]] = _Trace(is_zero=True)
            return
        inputs = _flatten_tensors([*args, *kwargs.values()])
        traced = [(x, trace) for x in inputs if (trace := self._traces.get(x)) is not None]
        if not traced and function not in LOSS_FUNCTIONS:
            return
        for index, output in enumerate(x for x in outputs if not x.is_nested):
            trace = _merge_traces(name, inputs, traced, output, self._is_collecting(name, args))
            if traced and args and traced[0][0] is args[0]:
                trace = _extend_first_trace(trace, name, args, kwargs, traced[0][1], index)
            term = None
            if function in LOSS_FUNCTIONS:
                term = self._measure_torch_loss(function, args, kwargs)
            elif name in _INVERTING and trace.terms and not trace.is_learned:
                trace = trace._replace(terms=(), divided_by=self._measure_count(inputs[0]))
            elif output.ndim == 0 or name in _DIVIDING:
                term = self._measure_arithmetic(name, args, inputs[0], trace)
            if term is not None:
                trace = _attach_term(trace, term, output)
            elif name in _LINEAR and trace.terms and any(x.replica is not None for _, x in traced):
                with torch.enable_grad():
                    operands = self._substitute_replicas(args)
                    replica = function(*operands, **kwargs)
                replica = operands[0] if name == "__setitem__" else replica
                trace = trace._replace(replica=replica if replica.requires_grad else None)
            if traced:
                self._traces[output] = trace
            if name.endswith("_") and args and output is args[0] and output._base is not None:
                self._trace_write_through_view(output._base, trace)

    def _is_collecting(self, name: str, args: Any) -> bool:
        """Return whether an operation puts losses into a vector, as `losses[0] = loss` does."""
        if name == "__setitem__":
            return args[0].ndim == 1 and self._get_trace(args[2]).is_learned
        return name in ("stack", "cat")

    def _trace_write_through_view(self, base: Tensor, view: _Trace) -> None:
        trace = self._get_trace(base)
        self._traces[base] = trace._replace(
            terms=tuple(dict.fromkeys(trace.terms + view.terms)),
            is_learned=trace.is_learned or view.is_learned,
            is_zero=trace.is_zero and view.is_zero,
        )

    def _substitute_replicas(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # A copy, since the operation may be in place.
            replica = self._get_trace(value).replica
            return (value if replica is None else replica).clone()
        if type(value) in (list, tuple):
            return [self._substitute_replicas(each) for each in value]
        return value

    def _measure_count(self, count: Tensor) -> Term:
        unclamped = self._get_trace(count).unclamped
        count = count if unclamped is None else unclamped
        items = as_count(count.detach().reshape(()).abs())
        return Term(items, depends_on_values=True, count_tensor=count)

    def _measure_torch_loss(self, function: Any, args: Any, options: Any) -> Term | None:
        if options["reduction"] in ("none", "sum"):
            return Term(None, is_scaled_sum=True) if options["reduction"] == "sum" else None
        # CTC's targets may be concatenated into one row, but their lengths have one entry per row.
        target = torch.as_tensor(args[3]) if function is functional.ctc_loss else args[1]
        kind = LOSS_FUNCTIONS[function]
        if function in (functional.mse_loss, functional.l1_loss) and options["weight"] is not None:
            kind, target = "weights", options["weight"]
        rule = create_count_rule(kind, options, ())
        if (items := rule.count(target)) is None:
            return None
        term = Term(items, rule.depends_on_values(target))
        self._torch_losses += [term] if target.ndim else []
        return term

    def _measure_arithmetic(
        self, name: str, args: Any, first: Tensor, merged: _Trace
    ) -> Term | None:
        """Return the term that an operation creates, or that replaces those of its input."""
        trace = self._get_trace(first)
        if name in _DIVIDING and len(args) == 2 and args[0] is first:
            return self._measure_division(first, args[1])
        if merged.divided_by and _are_sums(merged.terms):
            return merged.divided_by  # A sum times the reciprocal of a count.
        if merged.terms:
            is_mean = name == "mean" and first.ndim
            return self._measure_row_mean(trace.terms, first.numel()) if is_mean else None
        if name in _SUMMING:
            return trace.divided_by or Term(None, is_scaled_sum=True)
        if name == "nanmean":
            return Term(as_count(first.isnan().logical_not().sum()), depends_on_values=True)
        if name != "mean" or trace.is_reduced:
            return None
        count = trace.divided_by  # As in `(errors * mask / mask.mean()).mean()`.
        return _multiply_count(count, first.numel()) if count else Term(first.numel())

    def _measure_division(self, numerator: Tensor, denominator: Any) -> Term | None:
        terms = self._get_trace(numerator).terms
        term = terms[0] if len(terms) == 1 else None
        if isinstance(denominator, numbers.Real):  # NumPy's scalars too.
            denominator = float(denominator)
            if row_mean := self._measure_row_mean(terms, denominator):
                return row_mean
            if _are_sums(terms) or (term is not None and term.is_scaled_sum):
                return Term(abs(denominator) * (terms[0].item_count or 1), is_scaled_sum=True)
            return None
        trace = self._get_trace(denominator)
        # A denominator that the model determines, as in Dice's loss, is not a count.
        is_scalar = isinstance(denominator, Tensor) and denominator.numel() == 1
        if not is_scalar or trace.is_learned or denominator.requires_grad:
            return None
        if _are_sums(terms) or (trace.terms and not terms):
            return self._measure_count(denominator)
        if term is None or term.item_count is None or not trace.terms:
            return None
        is_ratio_of_means = trace.terms[0].item_count is not None
        if term.is_scaled_sum or is_ratio_of_means:
            return _multiply_count(self._measure_count(denominator), term.item_count)
        return None

    def _measure_row_mean(self, terms: tuple[Term, ...], denominator: float) -> Term | None:
        """Recognize the mean of losses that were computed separately for each row."""
        row_indices = {term.row_index for term in terms}
        is_row_mean = denominator == self._row_count == len(row_indices) and None not in row_indices
        return Term(denominator) if is_row_mean else None


def compute_term_keys(terms: list[Term]) -> tuple[int, ...]:
    """Return a key for each term that identifies it in other batches, ranks and processes.

    Terms with the same origin and `count_tensor` are chunks of one mean, and have the same key.
    """
    keys = []
    indices_by_origin: dict[Any, dict[int, int]] = {}
    for term in terms:
        indices = indices_by_origin.setdefault(term.origin, {})
        identity = id(term if term.count_tensor is None else term.count_tensor)
        keys.append(derive_seed(term.origin, indices.setdefault(identity, len(indices))))
    return tuple(keys)


def _merge_traces(
    name: str, inputs: list[Tensor], traced: _TracedInputs, output: Tensor, is_collecting: bool
) -> _Trace:
    """Return what every operation propagates from its inputs."""
    is_learned = output.requires_grad or any(x.requires_grad for x in inputs)
    is_zero, is_reduced = len(traced) == len(inputs), True
    terms: tuple[Term, ...] = ()
    row_indices, divided_by = set(), None
    for tensor, trace in traced:
        is_learned = is_learned or trace.is_learned
        is_zero, is_reduced = is_zero and trace.is_zero, is_reduced and trace.is_reduced
        if trace.row_index is not None:
            row_indices.add(trace.row_index)
        if trace.terms and (output.numel() <= tensor.numel() or is_collecting):
            terms = tuple(dict.fromkeys(terms + trace.terms))
        if name in _SCALING:
            divided_by = divided_by or trace.divided_by
    is_learned = is_learned and output.is_floating_point()
    row_index = row_indices.pop() if len(row_indices) == 1 else None
    source = next((trace.source for _, trace in traced if trace.source), ())
    is_zero = is_zero and name in _LINEAR
    return _Trace(terms, source, is_learned, is_zero, is_reduced, row_index, divided_by)


def _extend_first_trace(
    trace: _Trace, name: str, args: Any, kwargs: Any, first: _Trace, output_index: int
) -> _Trace:
    """Add what an operation does to its first argument, whose trace is `first`."""
    operand = args[1] if args[1:] else kwargs.get("dim")
    adds_epsilon = name in ("add", "__add__") and type(operand) is float and operand <= _EPSILON
    if args[0].ndim == 0 and (adds_epsilon or name in ("clamp", "clamp_min", "clip")):
        return trace._replace(unclamped=args[0])
    if name in _REARRANGING:
        return trace._replace(unclamped=first.unclamped)
    if name in ("mean", "sum") and 0 in (operand if type(operand) in (list, tuple) else [operand]):
        return trace._replace(is_reduced=True)
    if not first.is_learned and first.row_index is None:
        if name == "unbind" and not operand:
            return trace._replace(row_index=output_index)
        index = operand[0] if type(operand) is tuple and operand else operand
        if name == "__getitem__" and type(index) is int:
            return trace._replace(row_index=index)
    return trace


def _attach_term(trace: _Trace, term: Term, output: Tensor) -> _Trace:
    if output.numel() != 1:
        return trace._replace(divided_by=term)
    needs_leaf = not torch.is_grad_enabled() and output.is_floating_point()
    value = output.detach().clone().requires_grad_() if needs_leaf else None
    origin = (*_get_line_numbers(), trace.source)
    term = replace(term, row_index=trace.row_index, origin=origin, node=output.grad_fn, value=value)
    return trace._replace(terms=(term,), replica=value, divided_by=None)


def _get_line_numbers() -> Iterator[int]:
    """Yield the current line of each of the user's frames inside the step.

    The lines of this package and of torch differ between batches, as when shapes are checked.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("core_runner._loop."):
            return
        if not module_name.startswith(("core_runner.", "torch.")):
            yield frame.f_lineno
        frame = frame.f_back


def _is_literal_zero(name: str, args: Any) -> bool:
    """Recognize the loss of a branch for empty batches, such as `logits.sum() * 0`."""
    if name in ("zeros", "new_zeros", "zeros_like"):
        return True
    takes_literal = name in _MULTIPLYING or name in ("tensor", "new_tensor")
    return takes_literal and any(type(x) in (int, float) and x == 0 for x in args)


def _multiply_count(count: Term, factor: ItemCount) -> Term:
    return (
        count if count.item_count is None else replace(count, item_count=count.item_count * factor)
    )


def _are_sums(terms: tuple[Term, ...]) -> bool:
    return bool(terms) and all(term.item_count is None for term in terms)


def _flatten_tensors(values: Any) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _flatten_tensors(value)
    return tensors
