"""Records of 64-bit words, which Python writes and the native runtime reads."""

from enum import IntEnum, auto

import numpy as np

from bibun.codegen.ir import POINTER, WORD, Register


class Field(IntEnum):
    """A word's position in its record."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count

    def of(self, record: Register) -> Register:
        return record.offset(self.value, WORD)

    def word(self, record: Register) -> Register:
        return self.of(record).load(WORD)

    def pointer(self, record: Register) -> Register:
        return self.of(record).load(POINTER)


class Action(IntEnum):
    LAUNCH = auto()
    """Run the kernel at `SUBJECT` on the operands."""
    FORK = auto()
    """Have threads follow the `LAST` lists of instructions whose addresses stand at `SUBJECT`, and wait for them."""
    MOVE = auto()
    """Put the first operand's address in the slot at `SUBJECT`."""
    BRANCH = auto()
    """Go to `SUBJECT` rather than `NEXT` if the byte at the first operand is not zero."""
    COUNT = auto()
    """Count down the word at the first operand, and go back to `SUBJECT` unless that makes it zero."""
    POLL = auto()
    """After much work, let Python handle its signals."""
    CALL = auto()
    """Call the Python object at `SUBJECT`."""
    FOREIGN = auto()
    """Call the C function at `SUBJECT` with the operands' addresses, and make the last one's int 0 or 1."""
    SUBROUTINE = auto()
    """Run the function at `SUBJECT` on the operands. It returns its work, or says that Python has raised."""


FOREIGN_OPERANDS = 21
"""A C function ignores arguments beyond its own, so all get this many, the last repeated."""


class Instruction(Field):
    ACTION = auto()
    NEXT = auto()
    SUBJECT = auto()
    FIRST = auto()
    LAST = auto()
    """The range of the kernel's outermost loop that this shard runs."""
    CYCLES = auto()
    TICKS = auto()
    RUNS = auto()
    """The time spent here and the number of visits, while the program is being profiled."""
    OPERANDS = auto()
    """From here on, pairs of a slot's address and an offset from the address in that slot."""


class Header(Field):
    FIRST = auto()
    ARGUMENTS = auto()
    COUNT = auto()
    POOL = auto()
    USER = auto()
    """Points to the workspace's `user`."""
    IS_LONG = auto()
    """The call is long enough to release the GIL."""
    PROFILING = auto()
    UNCHECKED = auto()
    """The slots' addresses have not passed the check for overlap, so the next call must check every pair."""


class Argument(Field):
    SLOT = auto()
    MOVED = auto()
    NUMBER = auto()
    """A Python float is unpacked here."""
    DTYPE = auto()
    """Null for a Python float."""
    FLAGS = auto()
    LOW = auto()
    HIGH = auto()
    """The bytes that the array spans, from its first element's address."""
    AXES = auto()
    LAYOUT = auto()
    """Points to a length and a stride in bytes for each axis."""


class Worker(Field):
    STATE = auto()
    INSTRUCTION = auto()
    PROFILING = auto()
    ASLEEP = auto()
    LOCK = auto()
    STARTED = auto()


WORKER_WORDS = 16
"""Two cache lines, as processors fetch them in pairs. The pool's first record only says whether it is taken."""


def operand_address(operands: Register, number: int) -> Register:
    slot, offset = operands.offset(2 * number, WORD).load(POINTER), operands.offset(2 * number + 1, WORD).load(WORD)
    return slot.load(POINTER).offset(offset)


def aligned_zeros(size: int, alignment: int = 128) -> np.ndarray:
    memory = np.zeros(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]
