"""Words that several threads share, and waiting for one to change."""

from collections.abc import Iterator
from contextlib import contextmanager

from bibun.codegen.ir import BOOL, INT, WORD, Function, Phi, Register
from bibun.system import YIELD_CORE

_YIELD_EVERY = 1 << 10
_FULL_SYSTEM = 15


def observe(word: Register) -> Register:
    return word.code.compute(WORD, 1, f"load atomic i64, {word} seq_cst, align 8", pure=False)


def publish(word: Register, value: int) -> None:
    word.code.emit(f"store atomic i64 {value}, {word} seq_cst, align 8")


def release(word: Register) -> None:
    """Set it to zero, after all earlier reads and writes."""
    word.code.emit(f"store atomic i64 0, {word} release, align 8")


def exchange_if(word: Register, expected: int, value: Register | int) -> Register:
    """Whether the word was `expected`, and so is now `value`."""
    text = f"cmpxchg {word}, i64 {expected}, {word.code.literal(0).like(value)} seq_cst seq_cst"
    pair = word.code.compute(WORD, 1, text, pure=False)
    return word.code.compute(BOOL, 1, f"extractvalue {{i64, i1}} {pair.name}, 1")


@contextmanager
def spinning(code: Function) -> Iterator[tuple[Phi, Register]]:
    """A spin-wait that pauses and yields the core. Gives the phi for whether to spin again, and the spin count."""
    spins = Phi(code.literal(0))
    with code.repeat([spins]) as again:
        count = spins.value = spins.value + 1
        yield again, count
        with code.when(again.value):
            if code.machine.is_x86:
                code.call("llvm.x86.sse2.pause", [])
            elif code.machine.is_arm:  # Arm's `yield` does nothing on a core that has one hardware thread.
                code.call("llvm.aarch64.isb", [code.literal(_FULL_SYSTEM, INT)])
            with code.when((count & (_YIELD_EVERY - 1)).equals(0)):
                code.call(YIELD_CORE, [], INT)
