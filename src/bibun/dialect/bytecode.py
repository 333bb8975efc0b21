"""Inserts calls into a code object. This is all of the dialect that depends on Python's version."""

import dis
import functools
import math
import opcode
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

_VERSION = sys.version_info[:2]
IS_KNOWN = sys.implementation.name == "cpython" and (3, 11) <= _VERSION <= (3, 15)

_JUMPS = frozenset(dis.hasjrel)
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST")
OPERATORS = {"*": "mul", "/": "truediv", "@": "matmul"}
"""Those at which a sparse matrix would convert the other operand, rather than let that answer."""
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_NUMBERS = frozenset([float, int, np.float64])
_ON_NUMBERS: dict[str, Any] = {**vars(math), "abs": abs, "min": min, "max": max, "float": float, "int": int}
"""By name, the callees that need no hook where all their arguments are such numbers."""
_LONGEST_CALL = 40


class Operation(NamedTuple):
    name: str
    argument: int = 0
    target: int | None = None
    """For a jump, where it goes in the original code."""
    skips: int = 0
    """For a jump within its group, over how many operations."""


class Group(NamedTuple):
    """What takes the place of one instruction."""

    offset: int
    positions: Any
    operations: list[Operation]


class Hooks(NamedTuple):
    """Each is given a value that the code is about to use, and returns what to use instead."""

    callee: Callable[..., Any]
    """It is given the values of the call's arguments too, unless some are starred."""
    indexed: Callable[[Any, Any], Any]
    """It is given the key too."""
    owner: Callable[[Any, str], Any]
    """It is given the name of the attribute that will be read."""
    operand: Callable[[Any, Any, str], Any]
    """For the left operand of one of the `OPERATORS`. It is given the right one too, and the method's short name."""
    written: Callable[[Any], Any]
    """For a value that is bound to a name which the code writes into, as `y` in `y[i] = v`."""


def instrumented(code: CodeType, hooks: Hooks) -> CodeType:
    """The same code with calls of the hooks, and with the same lines and columns. The hooks are its last constants."""
    constants = [instrumented(each, hooks) if _is_comprehension(each) else each for each in code.co_consts]
    on_numbers = {name: at for at, name in enumerate(_ON_NUMBERS.keys() & code.co_names, len(constants) + 2)}
    is_number = functools.partial(_is_number, len(constants))
    constants += [type, _NUMBERS, *map(_ON_NUMBERS.get, on_numbers)]
    names, start = len(constants), len(constants) + len(words := [*code.co_names, *OPERATORS.values()])
    on_callee, on_indexed, on_owner, on_operand, on_written = range(start, start + len(hooks))
    instructions = list(_instructions(code))
    written = _written_names(instructions)
    groups = [Group(each.offset, each.positions, _operations(each)) for each in instructions]
    for at, instruction in enumerate(instructions):
        operations, before = groups[at].operations, instructions[at - 1].opname
        if (depth := _callee_depth(instructions, at)) is not None:
            while instructions[at - 1].opname in ("PRECALL", "KW_NAMES"):  # These belong to the call.
                at -= 1
            replacing = _replacing_callee(instruction, depth, on_callee)
            if instruction.opname == "CALL" and (name := _callee_name(instructions, at, instruction)) in on_numbers:
                is_it = [Operation("COPY", depth), Operation("LOAD_CONST", on_numbers[name]), Operation("IS_OP")]
                replacing = _unless([is_it, *map(is_number, range(1, (instruction.arg or 0) + 1))], replacing)
            groups[at].operations[:0] = replacing
        elif instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]"):
            operations[:0] = _replacing(2, on_indexed, Operation("COPY", 3))
        elif (
            instruction.opname == "BINARY_OP"
            and instruction.argrepr in OPERATORS
            and not _is_by_constant(instructions, at)
        ):
            method = Operation("LOAD_CONST", names + words.index(OPERATORS[instruction.argrepr]))
            operations[:0] = _unless(
                [is_number(1), is_number(2)], _replacing(2, on_operand, Operation("COPY", 3), method)
            )
        elif _reads_attribute(instruction) and before != "LOAD_GLOBAL":  # That is nearly always a module.
            attribute = Operation("LOAD_CONST", names + code.co_names.index(instruction.argval))
            operations[:0] = _replacing(1, on_owner, attribute)
        elif instruction.opname in _STORES:
            for depth, stored in enumerate(_names(instruction)[: instruction.opname.count("STORE")], 1):
                operations[:0] = _unless([is_number(depth)], _replacing(depth, on_written)) if stored in written else []
    return _assembled(code, groups).replace(co_consts=(*constants, *words, *hooks))


def _is_by_constant(instructions: Sequence[dis.Instruction], at: int) -> bool:
    """Whether an operator's right operand is sure to be a literal."""
    return instructions[at - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and not instructions[at].is_jump_target


def _is_comprehension(constant: Any) -> bool:
    """Other nested functions may outlive the call, and are instrumented when they are called."""
    return isinstance(constant, CodeType) and constant.co_name in _COMPREHENSIONS


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Each at the offset of its first `EXTENDED_ARG`, which is where jumps go."""
    start = None
    for each in dis.get_instructions(code):
        start = each.offset if start is None else start
        if each.opname != "EXTENDED_ARG":
            yield each._replace(offset=start)
            start = None


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may name two locals."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _written_names(instructions: Sequence[dis.Instruction]) -> set[str]:
    """The locals on lines that write into something. One too many costs only time."""
    lines = {each.positions.lineno for each in instructions if each.positions and _writes(each)}
    loads = [each for each in instructions if "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF"]
    found = {name for each in loads if each.positions and each.positions.lineno in lines for name in _names(each)}
    # After an inlined comprehension its variable is restored, perhaps to a null pointer, which no function can take.
    return found - {each.argval for each in loads if each.opname == "LOAD_FAST_AND_CLEAR"}


def _writes(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name in ("STORE_SUBSCR", "STORE_SLICE") or (name == "BINARY_OP" and instruction.argrepr.endswith("="))


def _operations(instruction: dis.Instruction) -> list[Operation]:
    name, argument = instruction.opname, instruction.arg or 0
    if instruction.opcode in _JUMPS:
        return [Operation(name, 0, instruction.argval)]
    # A method is always bound, so that the hook sees its owner. Before Python 3.13 the null lies below the callee.
    null = [Operation("PUSH_NULL"), *[Operation("SWAP", 2)] * (_VERSION < (3, 13))]
    if name == "LOAD_METHOD":
        return [Operation("LOAD_ATTR", argument), *null]
    if _VERSION >= (3, 12) and name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and argument & 1:
        return [Operation(name, argument - 1), *null]
    return [Operation(name, argument)]


def _callee_depth(instructions: Sequence[dis.Instruction], at: int) -> int | None:
    """How far down the stack the callee lies, where the top is 1; or None if this is no call to instrument."""
    name, argument = instructions[at].opname, instructions[at].arg or 0
    if _VERSION >= (3, 13):
        starred = 4 if _VERSION >= (3, 14) else 3 + (argument & 1)
        return {"CALL": argument + 2, "CALL_KW": argument + 3, "CALL_FUNCTION_EX": starred}.get(name)
    if name == "CALL" and argument == 0:
        # A decorator is called as a method of what it decorates, which must not be taken for the callee.
        # Only such a call ends on an earlier line than its operand begins.
        call: Any = instructions[at].positions
        operand: Any = instructions[at - (2 if _VERSION == (3, 11) else 1)].positions
        return 1 if (call.end_lineno or 0) >= (operand.lineno or 0) else None
    return {"CALL": argument + 1, "CALL_FUNCTION_EX": 2 + (argument & 1)}.get(name)


def _reads_attribute(instruction: dis.Instruction) -> bool:
    """Rather than a method, for which the lowest bit of the argument stands from Python 3.12."""
    return instruction.opname == "LOAD_ATTR" and (_VERSION == (3, 11) or not (instruction.arg or 0) & 1)


def _callee_name(instructions: Sequence[dis.Instruction], at: int, call: Any) -> str:
    """A guess: the last name of what starts where the call does."""
    start = call.positions.lineno, call.positions.col_offset
    for each in reversed(instructions[max(at - _LONGEST_CALL, 0) : at]):
        is_named = each.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
        if is_named and each.positions and (each.positions.lineno, each.positions.col_offset) == start:
            return each.argval
    return ""


def _is_number(constants: int, depth: int) -> list[Operation]:
    """`type(x) in _NUMBERS`, given where those two constants lie."""
    callee = [Operation("LOAD_CONST", constants), Operation("PUSH_NULL")][:: 1 if _VERSION >= (3, 13) else -1]
    call = [*callee, *_calling([Operation("COPY", depth + 2)])]
    return [*call, Operation("LOAD_CONST", constants + 1), Operation("CONTAINS_OP")]


def _unless(tests: Sequence[list[Operation]], operations: list[Operation]) -> list[Operation]:
    """Skip the operations if all the tests hold. A hook would take several times as long as arithmetic on numbers."""
    jump = "POP_JUMP_FORWARD_IF_" if _VERSION == (3, 11) else "POP_JUMP_IF_"
    found = [*tests[-1], Operation(f"{jump}TRUE", skips=len(operations))]
    for test in reversed(tests[:-1]):
        found = [*test, Operation(f"{jump}FALSE", skips=len(found)), *found]
    return found + operations


def _replacing(depth: int, hook: int, *arguments: Operation) -> list[Operation]:
    """Pass the stack's item at `depth` through a constant function, as if that were its method."""
    exchange = [Operation("SWAP", depth)] if depth > 1 else []
    return [*exchange, Operation("LOAD_CONST", hook), Operation("SWAP", 2), *_calling(arguments), *exchange]


def _replacing_callee(call: dis.Instruction, depth: int, hook: int) -> list[Operation]:
    count = 0 if call.opname == "CALL_FUNCTION_EX" else call.arg or 0
    arguments = [Operation("COPY", count + 2 + (call.opname == "CALL_KW"))] * count
    first = [Operation("LOAD_CONST", hook), Operation("COPY", depth + 1)]
    return [*first, *_calling(arguments), Operation("SWAP", depth + 1), Operation("POP_TOP")]


def _calling(arguments: Sequence[Operation]) -> list[Operation]:
    names = ["PRECALL", "CALL"] if _VERSION == (3, 11) else ["CALL"]
    return [*arguments, *(Operation(name, len(arguments)) for name in names)]


def _assembled(code: CodeType, groups: Sequence[Group]) -> CodeType:
    """Jumps grow with the code between their ends, so it is laid out again until no instruction moves."""
    offsets = [*(group.offset for group in groups), len(code.co_code)]
    moved, settled = dict.fromkeys(offsets, 0), None
    while moved != settled:
        pieces = [_encoded(group, moved, moved[after]) for group, after in zip(groups, offsets[1:], strict=True)]
        starts = accumulate((len(piece) // 2 for piece in pieces), initial=0)
        settled, moved = moved, dict(zip(offsets, starts, strict=True))
    return code.replace(
        co_code=b"".join(pieces),
        co_stacksize=2 * code.co_stacksize + 3,
        co_linetable=bytes(_line_table(code.co_firstlineno, groups, pieces)),
        co_exceptiontable=bytes(_exception_table(code, moved)),
    )


def _encoded(group: Group, moved: dict[int, int], end: int) -> bytes:
    caches: Any = opcode._inline_cache_entries  # type: ignore[attr-defined]
    pieces: list[bytes] = []
    for name, argument, target, skips in reversed(group.operations):
        if target is not None:  # Such a jump is alone in its group, and counts from its own end in its own direction.
            argument = abs(moved[target] - end)
        elif skips:
            argument = sum(map(len, pieces[:skips])) // 2
        prefix = [
            byte for shift in (24, 16, 8) if argument >> shift for byte in (dis.EXTENDED_ARG, argument >> shift & 255)
        ]
        count = caches.get(name, 0) if _VERSION >= (3, 13) else caches[dis.opmap[name]]
        pieces.insert(0, bytes([*prefix, dis.opmap[name], argument & 255]) + bytes(2 * count))
    return b"".join(pieces)


def _line_table(line: int, groups: Sequence[Group], pieces: Sequence[bytes]) -> Iterator[int]:
    """CPython's table of locations, in its long form: an entry covers up to eight code units."""
    for (_, positions, _), piece in zip(groups, pieces, strict=True):
        for left in range(len(piece) // 2, 0, -8):
            if positions.lineno is None:
                yield 0x80 | 15 << 3 | min(left, 8) - 1
                continue
            yield 0x80 | 14 << 3 | min(left, 8) - 1
            step, line = positions.lineno - line, positions.lineno
            columns = (0 if each is None else each + 1 for each in (positions.col_offset, positions.end_col_offset))
            for number in (abs(step) << 1 | (step < 0), (positions.end_lineno or line) - line, *columns):
                yield from _continued(_digits(number))


def _exception_table(code: CodeType, moved: dict[int, int]) -> Iterator[int]:
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start, end, target = moved[entry.start], moved[entry.end], moved[entry.target]
        numbers = (start, end - start, target, entry.depth << 1 | entry.lasti)
        first, *rest = [byte for number in numbers for byte in _continued(_digits(number)[::-1])]
        yield from (0x80 | first, *rest)


def _digits(number: int) -> list[int]:
    """In base 64, the least significant first."""
    return [number >> shift & 63 for shift in range(0, number.bit_length() or 1, 6)]


def _continued(digits: list[int]) -> list[int]:
    return [digit | 64 for digit in digits[:-1]] + digits[-1:]
