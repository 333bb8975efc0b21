"""Compiles kernels to machine code, and shares that code among the programs that use equal kernels."""

import collections
import itertools
import weakref
from collections.abc import Sequence

from bibun.backends.cpu.kernel import Kernel
from bibun.backends.cpu.loops import emit_kernel
from bibun.codegen.ir import Module
from bibun.codegen.jit import Routine, Translation, lock
from bibun.codegen.machine import Machine

_COLD = 0.01
"""The coldest kernels, up to this fraction of a program's time, are compiled without optimisation."""

_routines: weakref.WeakValueDictionary[tuple[Kernel, Machine, int], Routine] = weakref.WeakValueDictionary()
_recent: collections.deque[Routine] = collections.deque(maxlen=256)


def compile_kernels(cycles: dict[Kernel, float], machine: Machine) -> dict[Kernel, Routine]:
    """Compile kernels, given how long each runs in a call. Equal ones share their code, also between programs."""
    # LLVM's fastest setting takes a third of the time, and is good enough for kernels that hardly count.
    ranked = sorted(cycles, key=cycles.__getitem__)
    budget = _COLD * sum(cycles.values())
    cold = sum(total < budget for total in itertools.accumulate(cycles[kernel] for kernel in ranked))
    found: dict[Kernel, Routine] = {}
    started: list[tuple[list[Kernel], Translation]] = []
    with lock:
        for level, kernels in enumerate([ranked[:cold], ranked[cold:]]):
            found |= {kernel: routine for kernel in kernels if (routine := _routines.get((kernel, machine, level)))}
            if missing := [kernel for kernel in kernels if kernel not in found]:
                started.append((missing, Translation(kernel_module(missing, machine, level))))
        for kernels, translation in started:
            engine = translation.engine()
            for number, kernel in enumerate(kernels):
                found[kernel] = _routines[kernel, machine, translation.level] = Routine(engine, f"kernel{number}")
                _recent.append(found[kernel])
    return found


def kernel_module(kernels: Sequence[Kernel], machine: Machine, level: int = 1) -> Module:
    module = Module(machine, level)
    for number, kernel in enumerate(kernels):
        emit_kernel(module, f"kernel{number}", kernel)
    return module
