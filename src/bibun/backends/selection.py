"""Picks the back end for a device."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from bibun.backends.cpu import runtime
from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.cpu.objects import layout_mismatch
from bibun.backends.guards import Row, evaluate
from bibun.backends.interface import Executable
from bibun.backends.numpy import NumpyExecutable
from bibun.codegen.machine import llvm


def backend(device: str = "cpu") -> type[Executable]:
    """The class that runs tapes on "cpu" or "cuda". Where native code cannot be made, the first is NumPy's."""
    if device == "cuda":
        from bibun.backends.cuda.executable import CudaExecutable  # Most programs never need the GPU's modules.

        return CudaExecutable
    if has_native_code():
        return CpuExecutable
    if _is_supported_build() and (mismatch := layout_mismatch()):
        raise RuntimeError(
            f"bibun cannot compile here: {mismatch}. Upgrade bibun, or use an earlier Python or NumPy. "
            "Without compile, the code runs as it is."
        )
    _warn_once()
    return NumpyExecutable


def guard_function(rows: Sequence[Row], arguments: int) -> Callable[..., Any]:
    """A function of this many arguments that runs the rows."""
    return runtime.guard(rows, arguments) if has_native_code() else functools.partial(evaluate, rows)


def has_native_code() -> bool:
    """Whether this process can generate and run machine code.

    The first call also starts LLVM on the shared runtime in another thread, so it is worth making before a trace.
    """
    return obstacle_to_native_code() is None


@functools.cache
def obstacle_to_native_code() -> str | None:
    if not _is_supported_build():
        return "it needs CPython on a 64-bit little-endian processor"
    if mismatch := layout_mismatch():
        return mismatch
    try:
        llvm().check_jit_execution()
        runtime.prepare()
    except (ImportError, OSError, RuntimeError, AttributeError) as error:  # The last is a missing C symbol.
        return f"llvmlite failed with {type(error).__name__}: {error}"
    return None


def _is_supported_build() -> bool:
    return sys.implementation.name == "cpython" and sys.maxsize > 2**32 and sys.byteorder == "little"


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"bibun cannot generate native code here: {obstacle_to_native_code()}. Compiled functions run through NumPy "
        "instead, which is slower.",
        RuntimeWarning,
        stacklevel=1,
    )
