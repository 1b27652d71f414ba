"""Classify and describe the errors of tracing and compilation."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from core_runner._step.compiled.torch_internals.compatibility import guard_compiler_imports

with guard_compiler_imports():
    from torch._dynamo.exc import TorchDynamoException
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import CppCompileError
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode


_COMPILER_HINT = (
    "Install one with Python's headers (`apt install g++ python3-dev`, `xcode-select --install` "
    "or `conda install cxx-compiler`), set it in the CXX environment variable, or pass "
    "compile=False"
)


class CompileError(Exception):
    """The code cannot be compiled, and must run eagerly."""


TRACING_ERRORS = (CompileError, TorchDynamoException, GuardOnDataDependentSymNode)


def require_cpp_compiler() -> None:
    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise RuntimeError(f"compile=True needs a C++ compiler. {_COMPILER_HINT}") from error


@contextmanager
def convert_compile_errors() -> Iterator[None]:
    """Raise `CompileError` for unsupported code. Failures of the system or toolchain propagate."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, (OSError, MemoryError)):
            raise cause from None
        if isinstance(cause, CppCompileError):
            raise RuntimeError(
                f"compile=True needs a C++ compiler, and this one failed. {_COMPILER_HINT}"
            ) from error
        raise CompileError(get_first_line(cause)) from error


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_error(error: Exception) -> str:
    """Return the reason for a tracing `error`, with the innermost line of user code."""
    reason = get_first_line(getattr(error, "inner_exception", error))
    frames = [x for x in getattr(error, "real_stack", None) or () if x.line]
    user_frames = [x for x in frames if not x.filename.startswith(torch.__path__[0] + os.sep)][-1:]
    return reason + "".join(f", in `{x.line}` at {x.filename}:{x.lineno}" for x in user_frames)
