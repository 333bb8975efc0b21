"""Turns IR text into machine code in this process, which is freed when the last reference to it goes."""

import collections
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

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
        code = cache.fetch(key, lambda: translate(module).emit_object(_parse(text)))
        owned = _target(host().triple).create_target_machine(opt=0)
        engine = llvm().create_mcjit_compiler(_parse(""), owned, use_lmm=False)
        engine.add_object_file(llvm().ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine


def assembly(module: Module) -> str:
    with lock:
        return translate(module).emit_assembly(_parse(module.text()))


def translate(module: Module) -> Any:
    return _target_machine(module.machine, module.level)


def _parse(text: str) -> Any:
    # In a context of its own: the global one keeps every constant and type for ever.
    parsed = llvm().parse_assembly(text, llvm().create_context())
    parsed.verify()
    return parsed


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
