"""Logs a kernel's accesses to memory, to find what running its threads in turn would hide.

That is a race between threads, a read outside all arrays, or an address that a GPU would refuse as misaligned.
"""

import re
from collections import Counter

import numpy as np

READ, WRITE, ATOMIC = 1, 2, 4
BARRIER = "call void @llvm.nvvm.barrier0()"
_CAPACITY = 2**16
"""Of a longer launch, only this many accesses are checked."""
_SHARED_BYTES = 2**16
_STACK_BYTES = 2**16
_COLUMNS = ("address", "size", "kind", "block", "thread", "phase")
_SIZES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "float": 4, "i64": 8, "double": 8, "ptr": 8}
_ACCESSES = {
    READ: r"%v\d+ = load (\w+), (ptr %\w+)",
    WRITE: r"store (\w+) \S+, (ptr %\w+)",
    ATOMIC: r"%v\d+ = atomicrmw \w+ (?=ptr %\w+, (\w+))(ptr %\w+)",
}
_STORES = "\n".join(
    f"%at{n} = getelementptr [{len(_COLUMNS)} x i64], ptr %counted, i64 %next, i64 {n}\nstore i64 %{name}, ptr %at{n}"
    for n, name in enumerate(_COLUMNS)
)
_FUNCTIONS = f"""
define internal void @note(ptr %at, i64 %size, i64 %kind) {{
  %log = load ptr, ptr @accesses
  %counted = getelementptr i8, ptr %log, i64 {_SHARED_BYTES}
  %count = load i64, ptr %counted
  %has_room = icmp ult i64 %count, {_CAPACITY}
  %here = alloca i8
  %beyond = getelementptr i8, ptr %here, i64 {_STACK_BYTES}
  %below = icmp ult ptr %at, %here
  %above = icmp ugt ptr %at, %beyond
  %is_not_private = or i1 %below, %above
  %is_wanted = and i1 %has_room, %is_not_private
  br i1 %is_wanted, label %add, label %done
add:
  %next = add i64 %count, 1
  store i64 %next, ptr %counted
  %address = ptrtoint ptr %at to i64
  %ctaid = load i32, ptr @ctaid
  %tid = load i32, ptr @tid
  %block = zext i32 %ctaid to i64
  %thread = zext i32 %tid to i64
  %phase = load i64, ptr @barriers
  {_STORES}
  br label %done
done:
  ret void
}}
define internal void @barrier() {{
  %before = load i64, ptr @barriers
  %after = add i64 %before, 1
  store i64 %after, ptr @barriers
  ret void
}}
"""


def logging_accesses(text):
    """The IR of kernels, with each access noted, and with their shared memory at the start of the log."""
    ends = Counter()
    for symbol, kernel, size in re.findall(r"(@(\w+)_shared\d+) = .*\[(\d+) x i8\]", text):
        start, ends[kernel] = ends[kernel], ends[kernel] + -(-int(size) // 16) * 16
        assert ends[kernel] <= 48 * 1024, "too much shared memory"
        moved = rf"\1.log = load ptr, ptr @accesses\n  \1 = getelementptr i8, ptr \1.log, i64 {start}"
        text = re.sub(rf"(%v\d+) = addrspacecast ptr addrspace\(3\) {symbol} to ptr", moved, text)
    for kind, pattern in _ACCESSES.items():
        text = re.sub(
            pattern,
            lambda found, kind=kind: f"call void @note({found[2]}, i64 {_SIZES[found[1]]}, i64 {kind})\n  {found[0]}",
            text,
        )
    # Threads may see the flag that halts them change, since all results are then thrown away.
    text = text.replace(f"call void @note(ptr %v0, i64 1, i64 {READ})", "")
    return text.replace(BARRIER, "call void @barrier()") + _FUNCTIONS


class Log:
    """A block's shared memory, then a row that counts the accesses, then a row for each."""

    def __init__(self):
        memory = np.zeros(_SHARED_BYTES // 8 + len(_COLUMNS) * (_CAPACITY + 1), np.int64)
        self.address, self._rows = memory.ctypes.data, memory[_SHARED_BYTES // 8 :].reshape(-1, len(_COLUMNS))

    def __len__(self):
        return int(self._rows[0, 0])

    def check(self, arrays):
        """Check the launch that has just ended, and forget it. `arrays` are all that it may touch."""
        address, size, kind, block, thread, phase = self._rows[1 : 1 + len(self)].T
        self._rows[0, 0] = 0
        if not len(address):
            return
        assert not (address % size).any(), "a misaligned access"
        spans = [(0, 0), (self.address, _SHARED_BYTES), *((each.ptr, each.size) for each in arrays)]
        starts, lengths = np.array(sorted(spans)).T
        ends = (starts + lengths)[np.searchsorted(starts, address, "right") - 1]
        assert (address + size <= ends).all(), "an access outside all arrays"
        is_global = (address < self.address) | (address >= self.address + _SHARED_BYTES)
        assert not _clash(kind[is_global], block[is_global], address[is_global]), "a race between blocks"
        assert not _clash(kind, thread, address, block, phase), "a race between threads with no barrier between them"


def _clash(kind, actor, *place):
    """Whether several actors use one place, unless all only read it or all only add to it atomically."""
    if not len(kind):
        return False
    order = np.lexsort(place)
    firsts = np.flatnonzero(np.diff(np.array(place)[:, order], prepend=-1).any(axis=0))
    kinds = np.bitwise_or.reduceat(kind[order], firsts)
    several = np.minimum.reduceat(actor[order], firsts) < np.maximum.reduceat(actor[order], firsts)
    return (several & (kinds != READ) & (kinds != ATOMIC)).any()
