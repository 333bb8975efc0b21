"""Translates a function's bytecode into instructions that are the same on every Python. Only this file knows versions.

An instruction is the name of a method of `frames.Frame`, and its argument. A call has two slots under its arguments,
either of which may be `NULL`; the first that is not holds the callee.
"""

import bisect
import builtins
import dis
import functools
import opcode
import operator
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from bibun.capture.interpreter.rotation import Placed, rotated

_VERSION = sys.version_info[:2]
IS_SUPPORTED = sys.implementation.name == "cpython" and _VERSION <= (3, 15)

NULL: Any = type("Null", (), {})()
"""An empty slot of the stack, or a local variable that is not bound."""

Instruction = tuple[str, Any]

ARITHMETIC = (
    "add",
    "and",
    "floordiv",
    "lshift",
    "matmul",
    "mul",
    "mod",
    "or",
    "pow",
    "rshift",
    "sub",
    "truediv",
    "xor",
)
_BINARY = [getattr(operator, f"__{prefix}{name}__") for prefix in ("", "i") for name in ARITHMETIC]
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_CONVERSIONS = (None, str, repr, ascii)
_PUSH_NULL, _POP = ("constant", NULL), ("pop", None)
_ITERATOR_SLOTS = 2 if _VERSION >= (3, 15) else 1
JUMPS = frozenset(["jump", "jump_if_true", "jump_if_false", "for_iter", "for_iter_and_end", "send", "send_and_end"])

_FIXED: dict[str, list[Instruction]] = {
    **{name: [] for name in ("NOP", "RESUME", "PRECALL", "NOT_TAKEN", "COPY_FREE_VARS")},
    **{name: [(name.lower(), None)] for name in ("BEFORE_WITH", "WITH_EXCEPT_START", "PUSH_EXC_INFO", "POP_EXCEPT")},
    **{name: [(name.lower(), None)] for name in ("CHECK_EXC_MATCH", "RETURN_VALUE", "YIELD_VALUE", "MATCH_KEYS")},
    "POP_TOP": [_POP],
    "LOAD_LOCALS": [("load_locals", None)],
    "SETUP_ANNOTATIONS": [("build_map", 0), ("store_name", "__annotations__")],
    "PUSH_NULL": [_PUSH_NULL],
    "TO_BOOL": [("to_bool", None)],
    "RETURN_GENERATOR": [("constant", None), ("yield_value", None)],
    "GET_ITER": [("get_iter", None), *[_PUSH_NULL] * (_ITERATOR_SLOTS - 1)],
    "GET_YIELD_FROM_ITER": [("get_iter", None)],
    "END_FOR": [_POP] * (2 if _VERSION == (3, 12) else 1),
    "POP_ITER": [_POP] * _ITERATOR_SLOTS,
    "END_SEND": [("swap", 2), _POP] * _ITERATOR_SLOTS,
    "CLEANUP_THROW": [("reraise", None)],  # `send` has seen to a delegate's StopIteration.
    "RERAISE": [("reraise", None)],
    "BINARY_SUBSCR": [("get_item", None)],
    "STORE_SUBSCR": [("set_item", None)],
    "DELETE_SUBSCR": [("apply", (operator.delitem, 2)), _POP],
    "BINARY_SLICE": [("build_slice", 2), ("get_item", None)],
    "STORE_SLICE": [("build_slice", 2), ("set_item", None)],
    "UNARY_NOT": [("apply", (operator.not_, 1))],
    "UNARY_NEGATIVE": [("apply", (operator.neg, 1))],
    "UNARY_POSITIVE": [("apply", (operator.pos, 1))],
    "UNARY_INVERT": [("apply", (operator.invert, 1))],
    "LIST_TO_TUPLE": [("apply", (tuple, 1))],
    "GET_LEN": [("copy", 1), ("apply", (len, 1))],
    "MATCH_SEQUENCE": [("match_flag", 1 << 5)],
    "MATCH_MAPPING": [("match_flag", 1 << 6)],
    "FORMAT_SIMPLE": [("apply", (format, 1))],
    "FORMAT_WITH_SPEC": [("apply", (format, 2))],
    "LOAD_ASSERTION_ERROR": [("constant", AssertionError)],
    "LOAD_BUILD_CLASS": [("constant", builtins.__build_class__)],
}
_WITH_NUMBER = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), "load_fast"),
    **{
        name.upper(): name
        for name in (
            *("store_fast", "delete_fast", "load_fast_and_clear", "make_cell", "load_deref", "store_deref"),
            *("delete_deref", "copy", "swap", "is_op", "contains_op", "raise_varargs", "match_class", "call_kw"),
            *("build_tuple", "build_list", "build_set", "build_map", "build_const_key_map", "build_slice"),
            *("build_string", "list_append", "list_extend", "set_add", "set_update", "map_add", "dict_update"),
            *("dict_merge", "unpack_sequence", "unpack_ex", "set_function_attribute"),
        )
    },
    "LOAD_SMALL_INT": "constant",
}
_WITH_NAME = {
    name.upper(): name
    for name in ("store_global", "delete_global", "store_attr", "delete_attr", "import_from", "load_name", "store_name")
}
_INTRINSICS = {3: "RERAISE", 5: "UNARY_POSITIVE", 6: "LIST_TO_TUPLE"}


class Handler(NamedTuple):
    """An entry of the exception table, in indices of instructions."""

    start: int
    end: int
    target: int
    depth: int
    lasti: bool
    kind: str
    """"except", "with", "finally", or "internal" for one that only tidies the stack."""


class Decoded:
    """A code object's instructions. Making one raises KeyError if it uses any that have no translation."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.names = _local_names(code)
        named = range(code.co_posonlyargcount, code.co_argcount + code.co_kwonlyargcount)
        self.keywords = {self.names[at]: at for at in named}
        placed = _placed(code)
        if _VERSION >= (3, 14):  # Earlier ones rotate loops themselves.
            placed = rotated(placed, JUMPS, self._handler_at)
        heads = {each.argument for each in placed if each.name in JUMPS and each.argument <= each.place}
        firsts = {each.place: each for each in reversed(placed) if each.place in heads}
        # A loop is entered at the first of these, and goes round through the second.
        for each in firsts.values():
            at = placed.index(each)
            placed[at:at] = [each._replace(name=name, argument=None) for name in ("enter_loop", "repeat_loop")]
        self.instructions: list[Instruction] = [each[2:] for each in placed]
        self._places, self._offsets = [each[0] for each in placed], [each[1] for each in placed]
        for at, (name, target) in enumerate(self.instructions):
            if name in JUMPS:
                self.instructions[at] = (name, self._index(target) + (target <= self._places[at]))
        self._lines: dict[int, int] = {}

    def line(self, index: int) -> int:
        if index not in self._lines:
            lines = (line for start, end, line in self.code.co_lines() if start <= self._offsets[index] < end)
            self._lines[index] = next(lines, None) or self.code.co_firstlineno
        return self._lines[index]

    def handlers(self, index: int) -> Iterator[Handler]:
        """Those that an exception at this instruction would meet, innermost first."""
        while handler := next((each for each in self._table if each.start <= index < each.end), None):
            yield handler
            index = handler.target

    @functools.cached_property
    def _entries(self) -> list[Any]:
        return dis.Bytecode(self.code).exception_entries if self.code.co_exceptiontable else []  # type: ignore[attr-defined]

    def _handler_at(self, offset: int) -> int | None:
        return next((each.target for each in self._entries if each.start <= offset < each.end), None)

    @functools.cached_property
    def _table(self) -> list[Handler]:
        found: list[Any] = [
            (*map(self._index, (each.start, each.end, each.target)), each.depth, each.lasti) for each in self._entries
        ]
        return [Handler(*each, self._kind(each[2])) for each in found]  # type: ignore[call-arg]

    def _kind(self, target: int) -> str:
        names = [name for name, _ in self.instructions[target:]]
        if names[0] != "push_exc_info":
            return "internal"
        if names[1] in ("with_except_start", "pop"):
            return "except" if names[1] == "pop" else "with"
        ends = ("check_exc_match", "pop", "store", "set_item", "jump", "reraise", "return")
        return "except" if next(name for name in names if name.startswith(ends)) == ends[0] else "finally"

    def _index(self, place: float) -> int:
        return bisect.bisect_left(self._places, place)


def _placed(code: CodeType) -> list[Placed]:
    placed: list[Placed] = []
    has_names, operations = False, list(_operations(code))
    heads = {end - 2 * argument for _, end, name, argument in operations if "BACKWARD" in name}
    for start, end, name, argument in operations:
        found = (
            [("call_kw" if has_names else "call", argument)]
            if name == "CALL"
            else _translate(code, name, argument, end)
        )
        has_names = name == "KW_NAMES" or (has_names and name == "PRECALL")
        if not found and start in heads:  # It keeps two loops apart that would start at one instruction.
            found = [("jump", end)]
        placed += [Placed(start, start, *each) for each in found]
    return placed


def _local_names(code: CodeType) -> tuple[str, ...]:
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return (*code.co_varnames, *cells, *code.co_freevars)


def _operations(code: CodeType) -> Iterator[tuple[int, int, str, int]]:
    """Each operation's offset, that of the next, its name and its argument. `dis` would take longer than the trace."""
    raw, high, start = code.co_code, 0, 0
    offsets = [at for at in range(0, len(raw), 2) if raw[at]]  # The others are inline caches.
    for at, end in zip(offsets, [*offsets[1:], len(raw)], strict=True):
        if raw[at] == dis.EXTENDED_ARG:
            high = (high | raw[at + 1]) << 8
        else:
            yield start, end, dis.opname[raw[at]], high | raw[at + 1]
            high, start = 0, end


def _translate(code: CodeType, name: str, argument: int, end: int) -> list[Instruction]:
    if name in _WITH_NUMBER:
        return [(_WITH_NUMBER[name], argument)]
    if name in _FIXED:
        return _FIXED[name]
    if name in _WITH_NAME:
        return [(_WITH_NAME[name], code.co_names[argument])]
    if "JUMP" in name or name in ("FOR_ITER", "SEND"):
        return _jump(name, end + 2 * (-argument if "BACKWARD" in name else argument))
    match name:
        case "LOAD_CONST" | "KW_NAMES":
            return [("constant", code.co_consts[argument])]
        case "RETURN_CONST":
            return [("constant", code.co_consts[argument]), ("return_value", None)]
        case "LOAD_COMMON_CONSTANT":
            found = opcode._common_constants[argument]  # type: ignore[attr-defined]
            # Where `any` is the builtin, Python runs its own loop in place of the call. The call can be a native loop.
            return [("constant", NULL if found is any or found is all else found)]
        case "LOAD_GLOBAL":
            found = [("load_global", code.co_names[argument >> 1]), *[_PUSH_NULL] * (argument & 1)]
            return found if _VERSION >= (3, 13) else found[::-1]
        case "LOAD_ATTR" if _VERSION >= (3, 12):
            return [("load_attr", code.co_names[argument >> 1]), *[_PUSH_NULL] * (argument & 1)]
        case "LOAD_ATTR" | "LOAD_METHOD":
            return [("load_attr", code.co_names[argument]), *[_PUSH_NULL] * (name == "LOAD_METHOD")]
        case "LOAD_SUPER_ATTR":
            return [("call", 1), ("load_attr", code.co_names[argument >> 2]), *[_PUSH_NULL] * (argument & 1)]
        case "LOAD_SPECIAL":
            return [("load_special", ("__enter__", "__exit__")[argument]), _PUSH_NULL]
        case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
            return [("load_fast", argument >> 4), ("load_fast", argument & 15)]
        case "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            return [("store_fast", argument >> 4), (name.removeprefix("STORE_FAST_").lower(), argument & 15)]
        case "LOAD_CLASSDEREF" | "LOAD_FROM_DICT_OR_DEREF":
            return [*[_POP] * (name != "LOAD_CLASSDEREF"), ("load_name", _local_names(code)[argument])]
        case "BINARY_OP":
            return [("binary", _BINARY[argument]) if argument < len(_BINARY) else ("get_item", None)]
        case "COMPARE_OP":
            shift = {(3, 11): 0, (3, 12): 4}.get(_VERSION, 5)
            return [
                ("binary", _COMPARISONS[argument >> shift]),
                *[("to_bool", None)] * (shift == 5 and argument & 16 > 0),
            ]
        case "CALL_FUNCTION_EX":
            return [*[_PUSH_NULL] * (_VERSION < (3, 14) and not argument & 1), ("call_unpacking", None)]
        case "CALL_INTRINSIC_1":
            return _FIXED[_INTRINSICS[argument]]
        case "MAKE_FUNCTION":
            flags = [flag for flag in (8, 4, 2, 1) if argument & flag and _VERSION < (3, 13)]
            return [("make_function", None), *(("set_function_attribute", flag) for flag in flags)]
        case "CONVERT_VALUE":
            return [("apply", (_CONVERSIONS[argument], 1))]
        case "FORMAT_VALUE":
            conversion = [("swap", 2), ("apply", (_CONVERSIONS[argument & 3], 1)), ("swap", 2)] * (argument & 3 > 0)
            return [*[("constant", "")] * (not argument & 4), *conversion, ("apply", (format, 2))]
        case "IMPORT_NAME":
            return [("import_name", code.co_names[argument >> 2 * (_VERSION >= (3, 15))])]
    raise KeyError(name)


def _jump(name: str, target: int) -> list[Instruction]:
    """`for_iter` and `send` replace a copy of the iterator with its next item, or with its result as they jump."""
    if name in ("FOR_ITER", "SEND"):
        step = [("copy", _ITERATOR_SLOTS + (name == "SEND")), (name.lower(), target)]
        # Python 3.11 tidies the stack as it jumps, where later ones have END_FOR and END_SEND.
        return step if _VERSION > (3, 11) else [step[0], (f"{name.lower()}_and_end", target)]
    jump = ("jump_if_false" if name.endswith(("FALSE", "FALSE_OR_POP", "NOT_NONE")) else "jump_if_true", target)
    if name.endswith("NONE"):
        return [("constant", None), ("is_op", 0), jump]
    if name.endswith("OR_POP"):
        return [("copy", 1), jump, _POP]
    return [jump if "_IF_" in name else ("jump", target)]
