"""Compiles whole loops, each as one function that LLVM optimises."""

import collections
import math
import weakref
from collections.abc import Iterable, Sequence

from bibun.backends.cpu.interpreter import call_raises, is_interrupted
from bibun.backends.cpu.kernel import Kernel
from bibun.backends.cpu.loops import emit_loops
from bibun.backends.cpu.records import operand_address
from bibun.codegen.elementwise import is_long
from bibun.codegen.ir import BOOL, POINTER, WORD, Function, Module, Register
from bibun.codegen.jit import Routine, Translation, lock
from bibun.codegen.machine import Machine
from bibun.codegen.steps import Device, emit_subroutine
from bibun.lowering.memory import Subroutine

_SCALAR_OPERATIONS = 320
"""A nest that comes to no more operations than this is written out in scalars, whose arrays can stay in registers."""
_LONG_OPERATION = 40

_routines: weakref.WeakValueDictionary[tuple[str, Machine], Routine] = weakref.WeakValueDictionary()
_recent: collections.deque[Routine] = collections.deque(maxlen=64)


def compile_subroutines(subroutines: Iterable[Subroutine], machine: Machine) -> dict[Subroutine, Routine]:
    """Equal ones share their code, also between programs."""
    modules = {subroutine: subroutine_module(subroutine, machine) for subroutine in subroutines}
    found = {}
    with lock:
        for subroutine, module in modules.items():
            if (routine := _routines.get(key := (module.text(), machine))) is None:
                routine = _routines[key] = Routine(Translation(module).engine(), "subroutine")
                _recent.append(routine)
            found[subroutine] = routine
    return found


def subroutine_module(subroutine: Subroutine, machine: Machine) -> Module:
    """Defines `i64 subroutine(operands)`. After its views comes an array of its callbacks' Python objects."""
    module = Module(machine, 2, is_optimised=True)
    emit_subroutine(module, "steps", subroutine, Device(_emit_nest, is_interrupted, _call_back))
    code = Function(module, "subroutine", [(POINTER, 1)], "i64")
    pointers = [operand_address(code.parameters[0], number) for number in range(len(subroutine.views) + 1)]
    code.finish(code.call("steps", pointers, WORD))
    return module


def _call_back(table: Register, number: int) -> Register:
    """Through a function of its own, since each check has one such call."""
    code, name = table.code, "call_back"
    if name not in code.module.definitions:
        inner = Function(code.module, name, [(POINTER, 1)], "i1", noalias=0)
        inner.finish(call_raises(inner.parameters[0].load(POINTER)))
    return code.call(name, [table.offset(number, WORD)], BOOL)


def code_size(kernel: Kernel) -> int:
    """About how many instructions a kernel comes to in a subroutine, once its loops are unrolled."""
    size = math.prod(kernel.lengths)
    if _in_scalars(kernel):
        return size * len(kernel.operations)
    tile = math.prod(-(-step // (kernel.lanes if loop == kernel.vector else 1)) for loop, step in kernel.tile)
    return (6 + 3 * tile) * sum(_LONG_OPERATION if is_long(each.name) else 1 for each in kernel.operations)


def _in_scalars(kernel: Kernel) -> bool:
    size, names = math.prod(kernel.lengths), [operation.name for operation in kernel.operations]
    return size == 1 or (size * len(names) <= _SCALAR_OPERATIONS and size <= 64 and not any(map(is_long, names)))


def _emit_nest(code: Function, kernel: Kernel, pointers: Sequence[Register]) -> None:
    if _in_scalars(kernel):
        scalar = kernel._replace(vector=None, lanes=1, tile=(), across=None)
        emit_loops(code, scalar, pointers, unroll=math.prod(kernel.lengths))
    else:
        emit_loops(code, kernel._replace(prefetched=()), pointers)
