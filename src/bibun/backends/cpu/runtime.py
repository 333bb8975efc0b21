"""The native code that all programs share, and the builtin functions through which Python calls it."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.entry import OBJECTS, define_entry
from bibun.backends.cpu.guarding import define_guard, own_objects
from bibun.backends.cpu.interpreter import define_interpreter
from bibun.backends.cpu.pool import create_pool, define_pool
from bibun.backends.cpu.records import Header
from bibun.backends.guards import Row
from bibun.codegen import jit
from bibun.codegen.ir import POINTER, WORD, Function, Module
from bibun.codegen.machine import Machine, host

_FASTCALL = 0x80


def builtin(header: np.ndarray, *kept: Any) -> Callable[..., Any]:
    """The function that runs the program with this header. It keeps its arguments alive."""
    with jit.lock:
        definitions, header[Header.POOL] = _start()
    return _new_builtin(definitions["run"], (header, *OBJECTS.values(), *kept))


def guard(rows: Sequence[Row], arguments: int) -> Callable[..., Any]:
    """`guards.evaluate` for these rows, as a function of this many arguments."""
    with jit.lock:
        return _new_builtin(_start()[0]["guard"], own_objects(rows, arguments))


def _new_builtin(definition: np.ndarray, own: tuple[Any, ...]) -> Callable[..., Any]:
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return create(("PyCFunction_NewEx", ctypes.pythonapi))(definition.ctypes.data, own, None)


@functools.cache
def prepare() -> jit.Translation:
    """Have LLVM begin on this code, which the first program will need once it has been traced and lowered."""
    return jit.Translation(runtime_module(host()))


@functools.cache
def _start() -> tuple[dict[str, np.ndarray], int]:
    """The PyMethodDef of each builtin function, and the address of the pool."""
    engine = prepare().engine()
    names = {name: ctypes.create_string_buffer(name.encode()) for name in ("run", "guard")}
    definitions = {
        name: np.array([ctypes.addressof(text), engine.get_function_address(name), _FASTCALL, 0])
        for name, text in names.items()
    }
    # Workers may be running this code until the process ends.
    engine.detach()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, names, definitions)))
    return definitions, create_pool()


def runtime_module(machine: Machine) -> Module:
    module = Module(machine)
    define_pool(module)
    define_interpreter(Function(module, "interpret", [(POINTER, 1), (POINTER, 1), (WORD, 1)], "i1"))
    define_entry(Function(module, "run", [(POINTER, 1), (POINTER, 1), (WORD, 1)], "ptr"))
    define_guard(Function(module, "guard", [(POINTER, 1), (POINTER, 1), (WORD, 1)], "ptr"))
    return module
