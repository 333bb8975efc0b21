"""The native code that all programs share: it checks a call's arrays, then follows the program's instructions.

Its entry is a real builtin function of Python's, which reads NumPy's array objects directly. That spares each call
`ctypes` and the fetching of a pointer for each array.
"""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.compiler.cpu import jit
from bibun.compiler.cpu.ir import BOOL, BYTE, INT, POINTER, WORD, Cell, Function, Module, Register
from bibun.compiler.cpu.machine import Machine, host
from bibun.compiler.cpu.pool import create_pool, define_pool
from bibun.compiler.cpu.records import FOREIGN_OPERANDS, Action, Argument, Header, Instruction, operand_address
from bibun.compiler.cpu.watching import TYPE_OFFSET, Row, check_rows, table_of

ALIGNED, WRITEABLE = 0x100, 0x400
_FASTCALL = 0x80
_POLL_CYCLES = 1 << 25

# Offsets in Python's objects, in NumPy 2's PyArrayObject_fields and in its PyArray_Descr: all fixed by their ABIs.
_HEAD = object.__basicsize__
_DATA, _NDIM, _SHAPE, _STRIDES, _DESCRIPTOR, _FLAGS = (_HEAD + 8 * word for word in (0, 1, 2, 3, 5, 6))
_KIND, _BYTE_ORDER, _ITEM_SIZE = _HEAD + 8, _HEAD + 10, _HEAD + 24
_OBJECTS = {
    "array_type": np.ndarray,
    "float_type": float,
    "none": None,
    "refusal": NotImplemented,
    "error_type": RuntimeError,
    "reentered": "a compiled function was called by its own callback or by a signal handler while it was running, "
    "but it has memory for only one call at a time. Compile a second copy for that call.",
}


def builtin(header: np.ndarray, *kept: Any) -> Callable[..., Any]:
    """The function that runs the program with this header. It keeps its arguments alive."""
    with jit.lock:
        definitions, header[Header.POOL] = _start()
    return _new_builtin(definitions["run"], (header, *_OBJECTS.values(), *kept))


def watcher(rows: list[Row]) -> Callable[[], bool]:
    """A function that says whether any of the rows has ceased to hold."""
    with jit.lock:
        return _new_builtin(_start()[0]["changed"], (table_of(rows), True, False, rows))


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
    names = {name: ctypes.create_string_buffer(name.encode()) for name in ("run", "changed")}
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
    _define_interpreter(Function(module, "interpret", [(POINTER, 1), (POINTER, 1), (WORD, 1)], "i1"))
    _define_entry(Function(module, "run", [(POINTER, 1), (POINTER, 1), (WORD, 1)], "ptr"))
    _define_watcher(Function(module, "changed", [(POINTER, 1), (POINTER, 1), (WORD, 1)], "ptr"))
    return module


def _define_watcher(code: Function) -> None:
    items = code.parameters[0].offset(tuple.__basicsize__)
    table, yes, no = (items.offset(position, WORD).load(POINTER) for position in range(3))
    check_rows(code, table.offset(_DATA).load(POINTER), yes)
    code.call("Py_IncRef", [no])
    code.finish(no)


def _define_entry(code: Function) -> None:
    own, objects, count = code.parameters
    items = own.offset(tuple.__basicsize__)
    header = items.load(POINTER).offset(_DATA).load(POINTER)
    known = {name: items.offset(1 + position, WORD).load(POINTER) for position, name in enumerate(_OBJECTS)}
    null, refused = code.literal(0, POINTER), code.label()

    def require(condition: Register) -> None:
        code.branch(condition, fine := code.label(), refused)
        code.enter(fine)

    def give(name: str) -> Register:
        code.call("Py_IncRef", [known[name]])
        return known[name]

    # The mark is only read and written with the GIL held.
    user, caller = Header.USER.pointer(header), code.call("PyThread_get_thread_ident", [], WORD)
    with code.when(user.load(WORD).equals(caller)):  # It would wait for itself for ever.
        code.call("PyErr_SetObject", [known["error_type"], known["reentered"]])
        code.leave(null)
    with code.when(user.load(WORD).differs(0)), code.repeat() as again:
        thread = code.call("PyEval_SaveThread", [], POINTER)
        code.call("usleep", [code.literal(20, INT)], INT)
        code.call("PyEval_RestoreThread", [thread])
        with code.when(code.call("PyErr_CheckSignals", [], INT).differs(0)):
            code.leave(null)
        again.value = user.load(WORD).differs(0)

    require(count.equals(Header.COUNT.word(header)))
    unchecked = Header.UNCHECKED.word(header).differs(0)
    Header.UNCHECKED.of(header).store(code.literal(1))
    with code.when(count > 0):
        records = Header.ARGUMENTS.pointer(header)
        with code.loop(0, count) as position:
            _bind(
                objects.offset(position, WORD).load(POINTER),
                records.offset(position * len(Argument), WORD),
                known,
                require,
            )
        with code.loop(0, count) as position:
            record = records.offset(position * len(Argument), WORD)
            with code.when(unchecked | Argument.MOVED.word(record).differs(0)), code.loop(0, count) as other:
                require(other.equals(position) | _are_apart(record, records.offset(other * len(Argument), WORD)))
    Header.UNCHECKED.of(header).store(code.literal(0))

    user.store(caller)
    is_long, thread = Header.IS_LONG.word(header).differs(0), Cell(null)
    with code.when(is_long, [thread]):
        thread.value = code.call("PyEval_SaveThread", [], POINTER)
    succeeded = code.call(
        "interpret", [Header.FIRST.pointer(header), Header.POOL.pointer(header), Header.PROFILING.word(header)], BOOL
    )
    with code.when(is_long):
        code.call("PyEval_RestoreThread", [thread.value])
    user.store(code.literal(0))
    with code.when(succeeded):
        code.leave(give("none"))
    code.finish(null)
    code.enter(refused)
    code.finish(give("refusal"))


def _bind(value: Register, record: Register, known: dict[str, Register], require: Callable[[Register], None]) -> None:
    """Check one argument against its record, and put its address in its slot."""
    code, kind, dtype = value.code, value.offset(TYPE_OFFSET).load(POINTER), Argument.DTYPE.pointer(record)
    with code.when(dtype.equals(0)):
        require(kind.equals(known["float_type"]))
        Argument.NUMBER.of(record).store(value.offset(_HEAD).load(WORD))
    with code.when(dtype.differs(0)):
        require(kind.equals(known["array_type"]))
        given = value.offset(_DESCRIPTOR).load(POINTER)
        with code.when(given.differs(dtype)):  # An unpickled array has an equal dtype of its own.
            for offset, field in ((_KIND, BYTE), (_ITEM_SIZE, WORD)):
                require(given.offset(offset).load(field).equals(dtype.offset(offset).load(field)))
            require(given.offset(_BYTE_ORDER).load(BYTE).differs(ord(">")))
        flags, axes = Argument.FLAGS.word(record), Argument.AXES.word(record)
        require((value.offset(_FLAGS).load(INT).astype(WORD) & flags).equals(flags))
        require(value.offset(_NDIM).load(INT).astype(WORD).equals(axes))
        with code.when(axes > 0), code.loop(0, axes) as axis:
            planned = Argument.LAYOUT.pointer(record).offset(axis * 2, WORD)
            length, stride = (
                value.offset(field).load(POINTER).offset(axis, WORD).load(WORD) for field in (_SHAPE, _STRIDES)
            )
            any_stride = length.equals(1) | Argument.HIGH.word(record).equals(0)
            require(length.equals(planned.load(WORD)) & (any_stride | stride.equals(planned.offset(8).load(WORD))))
        data = value.offset(_DATA).load(WORD)
        Argument.MOVED.of(record).store(data ^ Argument.SLOT.word(record))
        Argument.SLOT.of(record).store(data)


def _are_apart(one: Register, other: Register) -> Register:
    def ends_before(a: Register, b: Register) -> Register:
        size = Argument.HIGH.word(a)
        return size.equals(0) | (Argument.SLOT.word(a) + size <= Argument.SLOT.word(b) + Argument.LOW.word(b))

    both_read = ((Argument.FLAGS.word(one) | Argument.FLAGS.word(other)) & WRITEABLE).equals(0)
    return both_read | ends_before(one, other) | ends_before(other, one)


def _define_interpreter(code: Function) -> None:
    first, pool, profile_flag = code.parameters
    current, work, profiling = Cell(first), Cell(code.literal(0)), profile_flag.differs(0)

    def in_python(
        name: str, arguments: list[Register], dtype: np.dtype, failed: Callable[[Register], Register]
    ) -> None:
        state = code.call("PyGILState_Ensure", [], INT)
        result = code.call(name, arguments, dtype)
        if dtype == POINTER:
            code.call("Py_DecRef", [result])
        code.call("PyGILState_Release", [state])
        with code.when(failed(result)):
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
                code.call("share", [pool, subject, Instruction.LAST.word(instruction), profile_flag])
            with code.when(action.equals(Action.MOVE)):
                subject.store(operand)
            with code.when(action.equals(Action.BRANCH), [current]):
                current.value = operand.load(BYTE).differs(0).select(subject, current.value)
            with code.when(action.equals(Action.COUNT), [current]):
                operand.store(left := operand.load(WORD) - 1)
                current.value = left.differs(0).select(subject, current.value)
            with code.when(action.equals(Action.POLL) & (work.value > _POLL_CYCLES), [work]):
                work.value = code.literal(0)
                in_python("PyErr_CheckSignals", [], INT, lambda status: status.differs(0))
            with code.when(action.equals(Action.CALL)):
                in_python("PyObject_CallNoArgs", [subject], POINTER, lambda result: result.equals(0))
            with code.when(action.equals(Action.FOREIGN)):
                pointers = [operand_address(Instruction.OPERANDS.of(instruction), n) for n in range(FOREIGN_OPERANDS)]
                code.call(subject, pointers)
                pointers[-1].store(pointers[-1].load(INT).differs(0).astype(INT))
        clock(instruction, 1)
        again.value = current.value.differs(0)
    code.finish(code.literal(True, BOOL))


def _now(code: Function) -> Register:
    """Ticks: the time-stamp counter where it is open to programs, which is quicker to read; otherwise nanoseconds."""
    if code.machine.is_x86:
        return code.call("llvm.readcyclecounter", [], WORD)
    moment = code.scratch(16)
    code.call("clock_gettime", [code.literal(time.CLOCK_MONOTONIC, INT), moment], INT)
    return moment.load(WORD) * 10**9 + moment.offset(8).load(WORD)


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
