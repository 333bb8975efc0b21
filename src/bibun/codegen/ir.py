"""A small builder of LLVM IR text, so that code generation reads like the loops that it builds.

A kernel comes out already vectorised, tiled and in SSA form. LLVM's optimiser is run only on a module that asks for it.
"""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from bibun.codegen.machine import Machine

BOOL, BYTE, INT, WORD = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.int64)
POINTER = np.dtype(object)


@functools.cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        name = "float" if dtype.itemsize == 4 else "double"
    else:
        name = {"b": "i1", "O": "ptr"}.get(dtype.kind) or f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


@functools.lru_cache(maxsize=1024)
def _listed(values: tuple[int, ...], dtype: np.dtype) -> str:
    return f"<{', '.join(f'{type_name(dtype)} {int(value)}' for value in values)}>"


def _binary(on_floats: str, on_signed: str, on_unsigned: str = "", *, reflected: bool = False) -> Any:
    def method(self: "Register", other: Any) -> "Register":
        opcode = {"f": on_floats, "i": on_signed}.get(self.dtype.kind, on_unsigned or on_signed)
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        return self.code.compute(BOOL if "cmp" in opcode else self.dtype, self.lanes, f"{opcode} {left}, {right.name}")

    return method


class Register:
    """A scalar or a vector in generated code. Python's operators emit instructions."""

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: "Function", dtype: np.dtype, lanes: int, name: str) -> None:
        self.code, self.dtype, self.lanes, self.name = code, dtype, lanes, name
        self.type = type_name(dtype, lanes)

    def __format__(self, _: str = "") -> str:  # An f-string would reach `__str__` by one more call.
        return f"{self.type} {self.name}"

    __str__ = __format__

    def like(self, value: Any) -> "Register":
        return value if isinstance(value, Register) else self.code.literal(value, self.dtype, self.lanes)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("fdiv", "sdiv", "udiv"), _binary("fdiv", "sdiv", "udiv", reflected=True)
    __mod__ = _binary("frem", "srem", "urem")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt", "icmp ult"), _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt"), _binary("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> "Register":
        return self.code.compute(self.dtype, self.lanes, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Register":
        return self ^ -1

    def __abs__(self) -> "Register":
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def select(self, when_true: Any, when_false: Any) -> "Register":
        model = when_true if isinstance(when_true, Register) else when_false
        text = f"select {self}, {model.like(when_true)}, {model.like(when_false)}"
        return self.code.compute(model.dtype, model.lanes, text)

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in an intrinsic's name."""
        scalar = f"{'f' if self.dtype.kind == 'f' else 'i'}{1 if self.dtype == BOOL else 8 * self.dtype.itemsize}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def intrinsic(self, name: str, *others: Any) -> "Register":
        arguments = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}.{self.suffix}", arguments, self.dtype, self.lanes, pure=True)

    def multiply_add(self, factor: Any, term: Any) -> "Register":
        """Fused where the processor can. Only for sums and polynomials, whose last bit nothing depends on."""
        return self.intrinsic("fmuladd", factor, term) if self.dtype.kind == "f" else self * factor + term

    def convert(self, opcode: str, dtype: np.dtype) -> "Register":
        return self.code.compute(dtype, self.lanes, f"{opcode} {self} to {type_name(dtype, self.lanes)}")

    def viewed(self, kind: str) -> "Register":
        """The same bits as floats ("f"), or as signed ("i") or unsigned ("u") integers."""
        dtype = np.dtype(f"{kind}{self.dtype.itemsize}")
        if (kind == "f") == (self.dtype.kind == "f"):
            return Register(self.code, dtype, self.lanes, self.name)
        return self.convert("bitcast", dtype)

    def astype(self, dtype: np.dtype) -> "Register":
        source, target, wider = self.dtype.kind, dtype.kind, dtype.itemsize - self.dtype.itemsize
        if dtype == self.dtype:
            return self
        if target == "b":
            return self.differs(0)
        if source == "b":
            return self.select(self.code.literal(1, dtype, self.lanes), 0)
        if target == "f":
            return self.convert({"i": "sitofp", "u": "uitofp"}.get(source, "fpext" if wider > 0 else "fptrunc"), dtype)
        if source == "f":
            # As NumPy does, go through a signed type. A value out of range is poison to LLVM until it is frozen.
            signed = INT if dtype.itemsize < 4 or dtype == INT else WORD
            if self.code.machine.is_arm:  # There NumPy's casts saturate.
                wide = dtype if dtype.itemsize >= 4 else INT
                types = f"{self.code.literal(0, wide, self.lanes).suffix}.{self.suffix}"
                name = f"llvm.{'fptoui' if wide.kind == 'u' else 'fptosi'}.sat.{types}"
                return self.code.call(name, [self], wide, self.lanes, pure=True).astype(dtype)
            whole = self.convert("fptosi", signed)
            if dtype == np.uint64:
                whole = (self < 2.0**63).select(whole, self.convert("fptoui", signed))
            return self.code.compute(signed, self.lanes, f"freeze {whole}").astype(dtype)
        if not wider:
            return self.viewed(target)
        return self.convert("trunc" if wider < 0 else "sext" if source == "i" else "zext", dtype)

    def shuffle(self, other: "Register", picks: Sequence[int]) -> "Register":
        """Lanes of this vector followed by `other`, in any order."""
        if len(picks) == 1:
            source = other if picks[0] >= self.lanes else self
            return self.code.compute(self.dtype, 1, f"extractelement {source}, i32 {picks[0] % self.lanes}")
        mask = self.code.vector(picks, INT)
        return self.code.compute(self.dtype, len(picks), f"shufflevector {self}, {other}, {mask}")

    def splat(self, lanes: int) -> "Register":
        if lanes == 1:
            return self
        first = self.code.compute(
            self.dtype, lanes, f"insertelement {type_name(self.dtype, lanes)} poison, {self}, i32 0"
        )
        text = f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer"
        return self.code.compute(self.dtype, lanes, text)

    def scaled(self, factor: int) -> "Register":
        """This index times a stride, which cannot overflow."""
        return self.code.compute(self.dtype, self.lanes, f"mul nsw {self}, {self.like(factor).name}")

    def in_any_lane(self) -> "Register":
        return self if self.lanes == 1 else self.code.call(f"llvm.vector.reduce.or.{self.suffix}", [self], BOOL)

    def unlikely(self) -> "Register":
        return self.intrinsic("expect", False)

    def moved(self, size: int) -> "Register":
        """This pointer, moved by a number of bytes, even out of its array."""
        return self.code.compute(POINTER, 1, f"getelementptr i8, {self}, i64 {size}") if size else self

    def offset(self, count: "Register | int", dtype: np.dtype = BYTE) -> "Register":
        """This pointer, moved by a number of elements. A vector of numbers gives a vector of pointers."""
        if isinstance(count, int):
            return self.moved(count * dtype.itemsize)
        promise = "inbounds " * (self.code.module.is_optimised and count.lanes == 1)
        return self.code.compute(POINTER, count.lanes, f"getelementptr {promise}i{8 * dtype.itemsize}, {self}, {count}")

    def load(self, dtype: np.dtype, lanes: int = 1, *, pure: bool = False) -> "Register":
        """A `pure` load is of memory that does not change meanwhile, so that an earlier one can stand for it."""
        return self.code.compute(dtype, lanes, f"load {type_name(dtype, lanes)}, {self}, align 1", pure=pure)

    def store(self, value: "Register") -> None:
        self.code.emit(f"store {value}, {self}, align 1")


class Phi:
    """A mutable variable in SSA form. Pass it to each loop and branch that assigns it, which emits its phi nodes."""

    def __init__(self, value: Register) -> None:
        self.value = value


class Module:
    def __init__(self, machine: Machine, level: int = 1, *, is_optimised: bool = False) -> None:
        self.machine, self.is_optimised = machine, is_optimised
        self.level = level
        """How hard LLVM's code generator tries, from 0 to 3."""
        self.declarations: dict[str, str] = {}
        self.constants: list[str] = []
        self.addresses: dict[str, int] = {}
        """Of the functions that it calls, those that are not the C library's or Python's. A name means one function."""
        self.definitions: dict[str, Function] = {}

    def text(self) -> str:
        declared = [line for name, line in self.declarations.items() if name not in self.definitions]
        lines = [line for function in self.definitions.values() for line in (*function.head, *function.lines, "}")]
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        if self.is_optimised:  # The optimiser may not bring in calls of the C library, which nothing would link.
            attributes = attributes.replace("nounwind", 'nounwind "no-builtins"')
        return "\n".join(
            [f'target triple = "{self.machine.triple}"', *self.constants, *declared, *lines, attributes, ""]
        )


class Function:
    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[tuple[np.dtype, int]],
        returns: str = "void",
        *,
        noalias: int | None = None,
    ) -> None:
        """With `noalias` it is internal, and what it writes through each of that many first pointers it reaches
        through no other."""
        self.module, self.machine = module, module.machine
        module.definitions[name] = self
        self._numbers = itertools.count()
        self.parameters = [self._fresh(dtype, lanes) for dtype, lanes in parameters]
        self.lines: list[str] = []
        listed = ", ".join(
            f"ptr noalias {each.name}" if at < (noalias or 0) else str(each) for at, each in enumerate(self.parameters)
        )
        is_internal = noalias is not None
        self.head = [
            f"define {'internal ' * is_internal}{returns} @{name}({listed}) {'noinline ' * is_internal}#0 {{",
            "start:",
        ]
        self.block = "start"
        self._known: dict[str, Register] = {}

    def emit(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def compute(self, dtype: np.dtype, lanes: int, instruction: str, *, pure: bool = True) -> Register:
        known = self._known.get(instruction)
        if known is not None:
            return known if known.dtype == dtype else Register(self, dtype, lanes, known.name)
        result = self._fresh(dtype, lanes)
        self.lines.append(f"  {result.name} = {instruction}")
        if pure:
            self._known[instruction] = result
        return result

    def literal(self, value: Any, dtype: np.dtype = WORD, lanes: int = 1) -> Register:
        if dtype.kind == "f":
            # LLVM writes a float of either width as the bits of a double.
            text = "0x" + struct.pack(">d", float(dtype.type(value))).hex()
        else:
            text = {"b": "true" if value else "false", "O": "null"}.get(dtype.kind) or str(int(value))
        return Register(self, dtype, lanes, text if lanes == 1 else f"splat ({type_name(dtype)} {text})")

    def vector(self, values: Sequence[Any], dtype: np.dtype) -> Register:
        """A constant of integers or booleans."""
        return Register(self, dtype, len(values), _listed(tuple(values), dtype))

    def call(
        self,
        name: "str | Register",
        arguments: Sequence[Any],
        dtype: Any = None,
        lanes: int = 1,
        *,
        pure: bool = False,
        attributes: str = "",
    ) -> Any:
        """Call a function by name or through a pointer. With no `dtype` it returns nothing."""
        returns = "void" if dtype is None else type_name(dtype, lanes)
        if isinstance(name, str) and name not in self.module.declarations:
            declaration = f"declare {returns} @{name}({', '.join(each.type for each in arguments)})"
            is_function_of_values = pure and self.module.is_optimised and not name.startswith("llvm.")
            self.module.declarations[name] = declaration + " nounwind willreturn memory(none)" * is_function_of_values
        text = f"call {returns} {'@' + name if isinstance(name, str) else name.name}({', '.join(map(str, arguments))})"
        text += attributes
        return self.emit(text) if dtype is None else self.compute(dtype, lanes, text, pure=pure)

    def scratch(self, size: int) -> Register:
        """Bytes on the stack."""
        pointer = self._fresh(POINTER, 1)
        self.head.append(f"  {pointer.name} = alloca [{size} x i8], align 64")
        return pointer

    def constant(self, data: bytes) -> Register:
        """Read-only bytes, whose values the optimiser knows."""
        name = f"@constant{len(self.module.constants)}"
        text = "".join(f"\\{byte:02x}" for byte in data)
        self.module.constants.append(f'{name} = private constant [{len(data)} x i8] c"{text}", align 8')
        return Register(self, POINTER, 1, name)

    def free_vector_registers(self) -> None:
        """Keep no value in one past this point. It emits no instruction."""
        if self.machine.is_x86:
            clobbers = ",".join(f"~{{xmm{number}}}" for number in range(self.machine.registers))
            self.emit(f'call void asm sideeffect "", "{clobbers}"()')

    def forget(self) -> None:
        """Let nothing that has been computed or loaded so far stand for a later instruction."""
        self._known = {}

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def branch(self, condition: Register, when_true: str, when_false: str) -> None:
        self.emit(f"br {condition}, label %{when_true}, label %{when_false}")

    def leave(self, value: Register | None = None) -> None:
        """Return from the function."""
        self.emit(f"ret {value or 'void'}")
        self.enter(self.label())

    def finish(self, value: Register | None = None) -> None:
        self.emit(f"ret {value or 'void'}")

    @contextmanager
    def when(self, condition: Register, phis: Sequence[Phi] = ()) -> Iterator[None]:
        inside, after, origin = self.label(), self.label(), self.block
        before, known = [phi.value for phi in phis], dict(self._known)
        self.branch(condition, inside, after)
        self.enter(inside)
        yield
        self.jump(after)
        last, self._known = self.block, known
        self.enter(after)
        for phi, old in zip(phis, before, strict=True):
            text = f"phi {old.type} [{old.name}, %{origin}], [{phi.value.name}, %{last}]"
            phi.value = self.compute(old.dtype, old.lanes, text, pure=False)

    @contextmanager
    def repeat(self, phis: Sequence[Phi] = ()) -> Iterator[Phi]:
        """A loop that runs at least once, and again if the yielded phi is true at its end, as it is at first."""
        head, after, origin = self.label(), self.label(), self.block
        self.jump(head)
        self.enter(head)
        top = len(self.lines)
        before, known = [phi.value for phi in phis], dict(self._known)
        inside = [self._fresh(old.dtype, old.lanes) for old in before]
        for phi, value in zip(phis, inside, strict=True):
            phi.value = value
        again = Phi(self.literal(True, BOOL))
        yield again
        self.lines[top:top] = [
            f"  {value.name} = phi {old.type} [{old.name}, %{origin}], [{phi.value.name}, %{self.block}]"
            for value, old, phi in zip(inside, before, phis, strict=True)
        ]
        self.branch(again.value, head, after)
        self._known = known
        self.enter(after)

    @contextmanager
    def loop(self, start: Any, stop: Any, phis: Sequence[Phi] = ()) -> Iterator[Register]:
        """Count from `start` up to `stop`, which must be greater."""
        counter = Phi(self.literal(0).like(start))
        with self.repeat([counter, *phis]) as again:
            current = counter.value
            yield current
            # Clearing a bit that is never set hides the count from LLVM's strength reduction, which would take a third
            # of the compile time and gain nothing.
            counter.value = current + 1 if self.module.is_optimised else (current + 1) & ~(1 << 62)
            again.value = counter.value < stop

    def _fresh(self, dtype: np.dtype, lanes: int) -> Register:
        return Register(self, dtype, lanes, f"%v{next(self._numbers)}")
