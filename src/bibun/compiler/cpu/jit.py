"""Turns IR text into machine code in this process, which is freed when the last reference to it goes."""

import collections
import ctypes
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from bibun.compiler import stand_ins
from bibun.compiler.cpu import cache
from bibun.compiler.cpu.ir import Module
from bibun.compiler.cpu.kernel import Kernel
from bibun.compiler.cpu.loops import emit_kernel
from bibun.compiler.cpu.machine import Machine, host, llvm

lock = threading.RLock()
_SLIGHT = 0.01
"""Of a program's time."""


class Routine:
    """A function's address, with the engine whose memory it is in."""

    def __init__(self, engine: Any, name: str) -> None:
        self.engine, self.address = engine, engine.get_function_address(name)


_routines: weakref.WeakValueDictionary[tuple[Kernel, Machine, int], Routine] = weakref.WeakValueDictionary()
_recent: collections.deque[Routine] = collections.deque(maxlen=256)


def compile_kernels(cycles: dict[Kernel, float], machine: Machine) -> dict[Kernel, Routine]:
    """Compile kernels, given how long each runs in a call. Equal ones share their code, also between programs."""
    # LLVM's fastest setting takes a third of the time, and is good enough for kernels that hardly count.
    ranked = sorted(cycles, key=cycles.__getitem__)
    budget = _SLIGHT * sum(cycles.values())
    slight = sum(total < budget for total in itertools.accumulate(cycles[kernel] for kernel in ranked))
    with lock:
        return _compile(ranked[:slight], machine, level=0) | _compile(ranked[slight:], machine, level=1)


def _compile(kernels: Sequence[Kernel], machine: Machine, level: int) -> dict[Kernel, Routine]:
    found = {kernel: routine for kernel in kernels if (routine := _routines.get((kernel, machine, level)))}
    if missing := [kernel for kernel in kernels if kernel not in found]:
        engine = load(kernel_module(missing, machine, level))
        for number, kernel in enumerate(missing):
            found[kernel] = _routines[kernel, machine, level] = Routine(engine, f"kernel{number}")
            _recent.append(found[kernel])
    return found


def kernel_module(kernels: Sequence[Kernel], machine: Machine, level: int = 1) -> Module:
    module = Module(machine, level)
    for number, kernel in enumerate(kernels):
        emit_kernel(module, f"kernel{number}", kernel)
    return module


def load(module: Module) -> Any:
    """An engine that holds the module's code."""
    machine, text = module.machine, module.text()
    with lock:
        # LLVM would leave a symbol that it cannot find to crash when it is called. Here it raises.
        for name in module.declarations.keys() - module.definitions.keys():
            if not name.startswith("llvm."):
                llvm().add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        key = f"{llvm().llvm_version_info} {machine} {module.level}\n{text}"

        def generate() -> bytes:
            with _parsed(text) as parsed:
                return _target_machine(machine, module.level).emit_object(parsed)

        code = cache.fetch(key, generate)
        owned = _target(host().triple).create_target_machine(opt=0)
        # The engine's empty module is in the global context. The cycle collector might free any other context before
        # the engine, and both would then delete the module.
        engine = llvm().create_mcjit_compiler(llvm().parse_assembly(""), owned)
        engine.add_object_file(llvm().ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine


def assembly(module: Module) -> str:
    with lock, _parsed(module.text()) as parsed:
        return _target_machine(module.machine, module.level).emit_assembly(parsed)


@contextmanager
def _parsed(text: str) -> Iterator[Any]:
    # In a context of its own, as the global one keeps every constant and type for ever. The module must go first.
    with llvm().create_context() as context, llvm().parse_assembly(text, context) as parsed:
        parsed.verify()
        yield parsed


@functools.cache
def _target(triple: str) -> Any:
    if triple == host().triple:
        llvm().initialize_native_target()
        llvm().initialize_native_asmprinter()
    else:
        llvm().initialize_all_targets()
        llvm().initialize_all_asmprinters()
    return llvm().Target.from_triple(triple)


@functools.cache
def _target_machine(machine: Machine, level: int) -> Any:
    # The large code model, since code and constants may be mapped any distance apart.
    return _target(machine.triple).create_target_machine(machine.name, machine.features, level, "static", "large")


def _pause_for_fork() -> None:
    """A child has only the thread that forked, so no other may be inside LLVM. The order is a first call's."""
    with ExitStack() as held:
        held.enter_context(stand_ins.lock)
        held.enter_context(lock)
        if "llvmlite.binding" in sys.modules:  # Freeing code takes llvmlite's own lock alone.
            held.enter_context(llvm().ffi.lib._lock)
        _held_for_fork.append(held.pop_all())


def _resume_after_fork() -> None:
    _held_for_fork.pop().close()


_held_for_fork: list[ExitStack] = []
os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_after_fork)
