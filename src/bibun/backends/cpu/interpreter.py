"""The native loop that follows a program's instructions, and its clock for profiling."""

import ctypes
import functools
import time

from bibun.backends.cpu.records import FOREIGN_OPERANDS, Action, Instruction, operand_address
from bibun.codegen import jit
from bibun.codegen.ir import BOOL, BYTE, INT, POINTER, WORD, Function, Module, Phi, Register
from bibun.codegen.machine import host
from bibun.codegen.steps import POLL_CYCLES, RAISED


def is_interrupted(code: Function) -> Register:
    """Let Python handle its signals. The result says whether a handler has raised."""
    state = code.call("PyGILState_Ensure", [], INT)
    status = code.call("PyErr_CheckSignals", [], INT)
    code.call("PyGILState_Release", [state])
    return status.differs(0)


def call_raises(function: Register) -> Register:
    """Call a Python object. The result says whether it has raised."""
    code = function.code
    state = code.call("PyGILState_Ensure", [], INT)
    code.call("Py_DecRef", [result := code.call("PyObject_CallNoArgs", [function], POINTER)])
    code.call("PyGILState_Release", [state])
    return result.equals(0)


def define_interpreter(code: Function) -> None:
    first, pool, profile_flag = code.parameters
    current, work, profiling = Phi(first), Phi(code.literal(0)), profile_flag.differs(0)

    def fail_if(condition: Register) -> None:
        with code.when(condition):
            code.leave(code.literal(False, BOOL))

    def clock(instruction: Register, sign: int) -> None:
        with code.when(profiling):
            ticks = Instruction.TICKS.word(instruction)
            Instruction.TICKS.of(instruction).store(ticks + _now(code) * sign)
            Instruction.RUNS.of(instruction).store(Instruction.RUNS.word(instruction) + (sign > 0))

    with code.when(current.value.differs(0)), code.repeat([current, work]) as again:
        instruction = current.value
        action, subject = Instruction.ACTION.word(instruction), Instruction.SUBJECT.pointer(instruction)
        current.value = Instruction.NEXT.pointer(instruction)
        work.value = work.value + Instruction.CYCLES.word(instruction)
        clock(instruction, -1)
        with code.when(action.equals(Action.LAUNCH)):
            bounds = [Instruction.FIRST.word(instruction), Instruction.LAST.word(instruction)]
            code.call(subject, [Instruction.OPERANDS.of(instruction), *bounds])
        with code.when(action.differs(Action.LAUNCH), [current, work]):
            operand = operand_address(Instruction.OPERANDS.of(instruction), 0)
            with code.when(action.equals(Action.FORK)):
                code.call("fork_join", [pool, subject, Instruction.LAST.word(instruction), profile_flag])
            with code.when(action.equals(Action.MOVE)):
                subject.store(operand)
            with code.when(action.equals(Action.BRANCH), [current]):
                current.value = operand.load(BYTE).differs(0).select(subject, current.value)
            with code.when(action.equals(Action.COUNT), [current]):
                operand.store(left := operand.load(WORD) - 1)
                current.value = left.differs(0).select(subject, current.value)
            with code.when(action.equals(Action.POLL) & (work.value > POLL_CYCLES), [work]):
                work.value = code.literal(0)
                fail_if(is_interrupted(code))
            with code.when(action.equals(Action.CALL)):
                fail_if(call_raises(subject))
            with code.when(action.equals(Action.SUBROUTINE), [work]):
                cycles = code.call(subject, [Instruction.OPERANDS.of(instruction)], WORD)
                fail_if(cycles.equals(RAISED))
                work.value = work.value + cycles
            with code.when(action.equals(Action.FOREIGN)):
                pointers = [operand_address(Instruction.OPERANDS.of(instruction), n) for n in range(FOREIGN_OPERANDS)]
                code.call(subject, pointers)
                pointers[-1].store(pointers[-1].load(INT).differs(0).astype(INT))
        clock(instruction, 1)
        again.value = current.value.differs(0)
    code.finish(code.literal(True, BOOL))


def _now(code: Function) -> Register:
    """Ticks of x86's time-stamp counter, or of Arm's virtual counter."""
    return code.call("llvm.readcyclecounter", [], WORD)


@functools.cache
def ticks_per_second() -> float:
    module = Module(host())
    code = Function(module, "now", [], "i64")
    code.finish(_now(code))
    engine = jit.load(module)
    now = ctypes.PYFUNCTYPE(ctypes.c_int64)(engine.get_function_address("now"))
    ticks, seconds = now(), time.perf_counter()
    time.sleep(0.02)
    return (now() - ticks) / (time.perf_counter() - seconds)
