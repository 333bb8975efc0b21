"""The native entry of every program: it checks a call's arrays, then has the program's instructions followed.

It reads NumPy's array objects directly, which spares each call `ctypes` and the fetching of a pointer for each array.
"""

from collections.abc import Callable

import numpy as np

from bibun.backends.cpu import objects
from bibun.backends.cpu.atomics import exchange_if, observe, release, spinning
from bibun.backends.cpu.objects import tuple_item
from bibun.backends.cpu.records import Argument, Header
from bibun.codegen.ir import BOOL, BYTE, INT, POINTER, WORD, Function, Phi, Register
from bibun.system import SHORT_SLEEP

_SPINS = 1 << 7
OBJECTS = {
    "array_type": np.ndarray,
    "float_type": float,
    "none": None,
    "refusal": NotImplemented,
    "error_type": RuntimeError,
    "reentered": "a compiled function was called by its own callback or by a signal handler while it was running, "
    "but it has memory for only one call at a time. Compile a second copy for that call.",
}
"""What the entry finds in its own tuple, after the header."""


def define_entry(code: Function) -> None:
    own, given, count = code.parameters
    header = tuple_item(own, 0).offset(objects.DATA).load(POINTER)
    known = {name: tuple_item(own, 1 + position) for position, name in enumerate(OBJECTS)}
    null, refused = code.literal(0, POINTER), code.label()

    def require(condition: Register) -> None:
        code.branch(condition, fine := code.label(), refused)
        code.enter(fine)

    def give(name: str) -> Register:
        code.call("Py_IncRef", [known[name]])
        return known[name]

    user = Header.USER.pointer(header)
    _acquire(user, known)
    require(count.equals(Header.COUNT.word(header)))
    unchecked = Header.UNCHECKED.word(header).differs(0)
    Header.UNCHECKED.of(header).store(code.literal(1))
    with code.when(count > 0):
        records = Header.ARGUMENTS.pointer(header)
        with code.loop(0, count) as position:
            _bind(
                given.offset(position, WORD).load(POINTER),
                records.offset(position * len(Argument), WORD),
                known,
                require,
            )
        with code.loop(0, count) as position:
            record = records.offset(position * len(Argument), WORD)
            with code.when(unchecked | Argument.MOVED.word(record).differs(0)), code.loop(0, count) as other:
                require(other.equals(position) | _are_apart(record, records.offset(other * len(Argument), WORD)))
    Header.UNCHECKED.of(header).store(code.literal(0))

    is_long, thread = Header.IS_LONG.word(header).differs(0), Phi(null)
    with code.when(is_long, [thread]):
        thread.value = code.call("PyEval_SaveThread", [], POINTER)
    succeeded = code.call(
        "interpret", [Header.FIRST.pointer(header), Header.POOL.pointer(header), Header.PROFILING.word(header)], BOOL
    )
    release(user)
    with code.when(is_long):
        code.call("PyEval_RestoreThread", [thread.value])
    with code.when(succeeded):
        code.leave(give("none"))
    code.finish(null)
    code.enter(refused)
    release(user)
    code.finish(give("refusal"))


def _acquire(user: Register, known: dict[str, Register]) -> None:
    """Take the lock on the workspace and the arguments' records, or return with an exception."""
    code, null = user.code, user.code.literal(0, POINTER)
    caller = code.call("PyThreadState_Get", [], POINTER).convert("ptrtoint", WORD)
    with code.when(~exchange_if(user, 0, caller)), code.repeat() as again:
        with code.when(observe(user).equals(caller)):  # It would wait for itself for ever.
            code.call("PyErr_SetObject", [known["error_type"], known["reentered"]])
            code.leave(null)
        with code.when(code.call("PyErr_CheckSignals", [], INT).differs(0)):
            code.leave(null)
        thread = code.call("PyEval_SaveThread", [], POINTER)
        with spinning(code) as (spin_again, spins):
            spin_again.value = observe(user).differs(0) & (spins < _SPINS)
        with code.when(spins >= _SPINS):
            code.call(SHORT_SLEEP[0], [code.literal(SHORT_SLEEP[1], INT)])
        # Before the GIL: with that, this thread would only ever look while the other is in its next long call.
        again.value = ~exchange_if(user, 0, caller)
        code.call("PyEval_RestoreThread", [thread])


def _bind(value: Register, record: Register, known: dict[str, Register], require: Callable[[Register], None]) -> None:
    """Check one argument against its record, and put its address in its slot."""
    code, kind, dtype = value.code, value.offset(objects.TYPE).load(POINTER), Argument.DTYPE.pointer(record)
    with code.when(dtype.equals(0)):
        require(kind.equals(known["float_type"]))
        Argument.NUMBER.of(record).store(value.offset(objects.HEAD).load(WORD))
    with code.when(dtype.differs(0)):
        require(kind.equals(known["array_type"]))
        given = value.offset(objects.DESCRIPTOR).load(POINTER)
        with code.when(given.differs(dtype)):  # An unpickled array has an equal dtype of its own.
            for offset, field in ((objects.KIND, BYTE), (objects.ITEM_SIZE, WORD)):
                require(given.offset(offset).load(field).equals(dtype.offset(offset).load(field)))
            require(given.offset(objects.BYTE_ORDER).load(BYTE).differs(ord(">")))
        flags, axes = Argument.FLAGS.word(record), Argument.AXES.word(record)
        require((value.offset(objects.FLAGS).load(INT).astype(WORD) & flags).equals(flags))
        require(value.offset(objects.NDIM).load(INT).astype(WORD).equals(axes))
        with code.when(axes > 0), code.loop(0, axes) as axis:
            planned = Argument.LAYOUT.pointer(record).offset(axis * 2, WORD)
            length, stride = (
                value.offset(field).load(POINTER).offset(axis, WORD).load(WORD)
                for field in (objects.SHAPE, objects.STRIDES)
            )
            any_stride = length.equals(1) | Argument.HIGH.word(record).equals(0)
            require(length.equals(planned.load(WORD)) & (any_stride | stride.equals(planned.offset(8).load(WORD))))
        data = value.offset(objects.DATA).load(WORD)
        Argument.MOVED.of(record).store(data ^ Argument.SLOT.word(record))
        Argument.SLOT.of(record).store(data)


def _are_apart(one: Register, other: Register) -> Register:
    def ends_before(a: Register, b: Register) -> Register:
        size = Argument.HIGH.word(a)
        return size.equals(0) | (Argument.SLOT.word(a) + size <= Argument.SLOT.word(b) + Argument.LOW.word(b))

    both_read = ((Argument.FLAGS.word(one) | Argument.FLAGS.word(other)) & objects.WRITEABLE).equals(0)
    return both_read | ends_before(one, other) | ends_before(other, one)
