"""Python's operators, truth and iteration; and the calls of NumPy and the engine that they come down to."""

import contextlib
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING
from bibun.capture.heap.values import (
    ATOMS,
    IMMUTABLE_TYPE,
    NUMBERS,
    SCALARS,
    SINGLETONS,
    Surrogate,
    Symbol,
    is_varying,
    stands_for_numpy,
)
from bibun.capture.interpreter.attributes import Attributes
from bibun.capture.interpreter.bytecode import ARITHMETIC
from bibun.capture.interpreter.operands import NO_KEYWORDS, Opaque
from bibun.capture.interpreter.python_numbers import (
    as_complex_takes_it,
    check_like_python,
    comparable,
    exponent_like_python,
    is_python_number,
    needs_python,
)
from bibun.capture.origins import Origin, origin_of_class, origin_of_function
from bibun.dialect.table import operator_row, replacement, wrappers_in
from bibun.ops import levels
from bibun.ops.elementwise import stop_gradient
from bibun.ops.modes import Setting
from bibun.ops.operands import Proxy
from bibun.ops.primitive import Wrapper
from bibun.ops.registry import Unsupported
from bibun.ops.sizes import Size, sizes_in
from bibun.tape.tracing import CompileError, Traced, refusals
from bibun.trees import flatten

_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
BINARY: dict[Any, tuple[str | None, str, str]] = {
    **{getattr(operator, f"__{name}__"): (None, f"__{name}__", f"__r{name}__") for name in ARITHMETIC},
    **{getattr(operator, f"__i{name}__"): (f"__i{name}__", f"__{name}__", f"__r{name}__") for name in ARITHMETIC},
    **{getattr(operator, name): (None, f"__{name}__", f"__{other}__") for name, other in _MIRRORED.items()},
    divmod: (None, "__divmod__", "__rdivmod__"),
}
"""For each operator, its methods: in place, plain and reflected."""
_MOST_FACTORS = 8
_OF_SIZES = {f"__{name}__" for name in ("add", "sub", "mul", "floordiv", "mod", *_MIRRORED)}


class Operators(Attributes):
    has_huge = False
    """As in `Hints`."""

    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self._keys: dict[int, dict[int, tuple[Any, Any]]] = {}
        """By hash and then id, each key that has methods of the user's, with the heap that met it."""
        self._following: list[Any] = []

    # Native calls.

    def pure(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        """Call a function in C that depends on its arguments alone. On symbols, its result is another."""
        if not kwargs and gives_symbol(function, args):
            return self.heap.query(function, *args)
        try:
            given, named = self.prepare((tuple(args), kwargs), lift=False)
        except Opaque:
            return self.unknown(function, args, kwargs)
        if wrappers_in([*given, *named.values()]) and not self.in_bibun and self.heap.can_cut():
            return self.unknown(function, args, kwargs)
        return self.natively(function, given, named)

    def natively(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS, callee: Any = None
    ) -> Any:
        """Call it on prepared arguments. What only the compiler lacks, the user's own `callee` does at a cut."""
        collected: list[CompileError] = []
        try:
            with Setting(refusals, collected):
                result = function(*args, **kwargs)
            if type(result) is str and self.heap.is_observed() and any(map(_is_numpys, flatten((args, kwargs))[0])):
                self.fix(self.heap.query(_print_options, self.heap.pin(np)))
            return result
        except Unsupported:
            found = wrappers_in([*args, *kwargs.values()])
            if not (found and all(map(stands_for_numpy, found)) and self.heap.can_cut()):
                raise
        except (TypeError, ValueError, IndexError) as error:
            if collected and not isinstance(error, CompileError):  # NumPy turns some refusals into errors of its own.
                raise collected[-1] from None
            raise
        return self.unknown(callee or function, args, kwargs)

    def writable(self, target: Any, values: Sequence[Any]) -> Any:
        """The array into which the values are about to be written."""
        self.heap.check_writeable(target)
        return self.promoted(target, values)

    def promoted(self, target: Any, values: Sequence[Any]) -> Any:
        """A private array takes on the kind of what is written into it, as a Variable would from a constant."""
        for value in wrappers_in(values):
            while isinstance(value, Variable) and not carries_gradient(value):
                value = value._value
            if isinstance(value, Wrapper) and (not isinstance(target, Wrapper) or target.level < value.level):
                target = self.heap.promote(target, value)
        return target

    def extremum(self, function: Any, numbers: Sequence[Any]) -> Any:
        """`min` or `max` of some numbers, as a selection."""
        return replacement(function)(numbers)  # type: ignore[misc]

    # Operators.

    def binary(self, function: Any, left: Any, right: Any) -> Any:
        first, second = type(left), type(right)
        if first in NUMBERS and second in NUMBERS:
            return self.pure(function, (left, right)) if Symbol in (first, second) else function(left, right)
        in_place, plain, reflected = BINARY[function]
        if Size in (first, second):
            return self._on_sizes(function, left, right)
        if not self.in_bibun and needs_python(plain, left, right) and self.heap.can_cut():
            return self.unknown(function, (left, right))
        if (result := self._by_row(function, left, right)) is not NotImplemented:
            return result
        is_own = issubclass(first, Proxy) or issubclass(second, Proxy) or (first is str and plain == "__mod__")
        if (self._is_array(left) or self._is_array(right)) and not is_own:
            try:
                return self._on_arrays(function, left, right)
            except Opaque:
                if self._is_array(left) and self.lookup(second, "__array_ufunc__") is not None:
                    return self.unknown(function, (left, right))
        if self.is_foreign(left) or self.is_foreign(right):
            return self.unknown(function, (left, right))
        tries = [(left, in_place, right)] * bool(in_place) + [(left, plain, right)]
        if first is not second or plain[2:-2] in _MIRRORED:
            tries.insert(len(tries) - (first is not second and issubclass(second, first)), (right, reflected, left))
        for owner, name, other in tries:
            method = MISSING if self._is_array(owner) else self.special(owner, name or "")
            if method is not MISSING and (result := self.call(method, (other,))) is not NotImplemented:
                return result
        if function in (operator.eq, operator.ne):
            return self.is_same(left, right) is (function is operator.eq)
        if self._is_array(right):
            return self.unknown(function, (left, right))
        names = " and ".join(repr(self.type_of(each).__name__) for each in (left, right))
        raise TypeError(f"unsupported operand type(s) for {function.__name__}: {names}")

    def _on_sizes(self, function: Any, *operands: Any) -> Any:
        """Among steady integers a size stays one, so that it can make a shape. Otherwise it is a traced number."""
        are_integers = all(
            self.type_of(x) in (int, bool) and type(x) is not Traced and not is_varying(x) for x in operands
        )
        if are_integers and BINARY[function][1] in _OF_SIZES:
            return function(*(x if type(x) is Size else self.fix(x) for x in operands))
        numbers = [x.traced() if type(x) is Size else x for x in operands]
        base, exponent = operands
        if BINARY[function][1] == "__pow__" and type(base) is Size:
            if are_integers and type(exponent) is not Size and (count := self.fix(exponent)) in range(_MOST_FACTORS):
                return math.prod([base] * count)
            if self.type_of(exponent) is float and base > 0:  # So it cannot be complex, and needs no cut.
                return self._on_arrays(function, *numbers)
        return self.binary(function, *numbers)

    def _by_row(self, function: Any, left: Any, right: Any) -> Any:
        """An operator of another library's object, such as a sparse matrix, if the dialect has a row for it."""
        in_place, plain, reflected = BINARY[function]
        tries = [(left, plain, right), (right, reflected, left)]
        for owner, name, other in [(left, in_place, right)] if in_place and hasattr(type(left), in_place) else tries:
            if (row := operator_row(owner, name)) is not None:
                return self.call(row.callee, (owner, other))
        return NotImplemented

    def _is_array(self, value: Any) -> bool:
        kind = type(value)
        if kind is Traced or kind is Variable:
            return True
        if issubclass(kind, Wrapper):
            return origin_of_class(kind) is not Origin.USER or not _overrides_operators(kind)
        return issubclass(kind, np.ndarray | np.generic) or (kind is Symbol and isinstance(value.value, np.generic))

    def is_foreign(self, value: Any) -> bool:
        kind = type(value)
        return (
            str(kind.__module__).partition(".")[0] not in ("builtins", "numpy")
            and origin_of_class(kind) is Origin.FOREIGN
        )

    def _on_arrays(self, function: Any, left: Any, right: Any) -> Any:
        in_place, plain, _ = BINARY[function]
        if (
            isinstance(left, list | tuple)
            and plain in ("__add__", "__mul__")
            and not np.ndim(self.prepare(right, lift=False))
        ):
            raise Opaque  # It is the sequence that is joined or repeated.
        left, right = self.operand(left, right), self.operand(right, left)
        if in_place and isinstance(left, np.ndarray | Wrapper) and not getattr(left, "is_scalar", False):
            left = self.writable(left, [right])
        right = right if self.in_bibun else as_complex_takes_it(left, right)
        if plain == "__pow__" and not self.in_bibun:
            right = exponent_like_python(left, right)
        if plain[2:-2] in _MIRRORED and not self.in_bibun:
            left, right = comparable(left, right)
        return self._checked(plain, function, left, right)

    def _checked(self, method: str, function: Any, *operands: Any) -> Any:
        result = self.natively(function, operands)
        first = result[0] if type(result) is tuple else result
        if isinstance(first, Traced) and not self.in_bibun:
            check_like_python(method, operands, first, in_body=not (self.heap.can_cut() or self.has_huge))
        return result

    def operand(self, value: Any, partner: Any) -> Any:
        """An integer that varies is lifted only where it could not have overflowed the other's dtype."""
        if type(value) is Symbol and self.may_lift(value) and isinstance(value.value, int | np.integer):
            dtype = getattr(partner, "dtype", None) if isinstance(partner, np.ndarray | Wrapper) else None
            if dtype is not None and (dtype.kind in "fc" or dtype == np.int64) and abs(int(value.value)) < 2**53:
                return self.heap.lift(value, as_float=dtype.kind in "fc" and not getattr(partner, "weak", False))
        if isinstance(value, int | float) and self.heap.is_shared(value) and not _overrides_operators(type(value)):
            value = self.heap.query(float.__float__ if isinstance(value, float) else int.__int__, value)
        return self.prepare(value, lift=True)

    def unary(self, function: Any, name: str, value: Any, *more: Any) -> Any:
        """For `-x`, `abs(x)` and the like, where `name` is the method."""
        if type(value) in NUMBERS:
            return self.pure(function, (value, *more))
        if type(value) is Size and function in (abs, operator.neg, operator.pos, operator.index, int):
            return function(value) if function in (abs, operator.neg) else value
        if function is not bool and is_python_number(value) and value.dtype == bool:
            value = self.binary(operator.add, value, 0)  # To Python it is an integer.
        if self._is_array(value) and not (isinstance(value, np.ndarray) and self.heap.is_shared(value)):
            return self._checked(name, function, self.heap.current(value), *map(self.fix, more))
        method = MISSING if self.is_foreign(value) else self.special(value, name)
        return self.unknown(function, (value, *more)) if method is MISSING else self.call(method, more)

    def is_same(self, left: Any, right: Any) -> bool:
        """`left is right`."""
        if {bool, np.bool_}.issuperset(map(self.type_of, (left, right))):
            return self.fix(left) is self.fix(right)
        if type(left) in SINGLETONS or type(right) in SINGLETONS:
            return left is right
        if isinstance(left, np.ndarray | Wrapper) and isinstance(right, np.ndarray | Wrapper):
            left, right = self.heap.current(left), self.heap.current(right)
        if Size in (type(left), type(right)) and not (
            self.type_of(left) is self.type_of(right) and self.truth(self.binary(operator.eq, left, right))
        ):
            return False
        if left is right or self._class_of(left) is not self._class_of(right):
            return left is right
        # A guard keeps shared objects apart, but not numbers and strings.
        return Symbol in (type(left), type(right)) and self.heap.query(operator.is_, left, right)

    def is_equal(self, left: Any, right: Any) -> bool:
        """As containers compare their items."""
        return left is right or self.truth(self.binary(operator.eq, left, right)) or self.is_same(left, right)

    def follow_key(self, instance: Any) -> None:
        if not any(_is_handwritten(getattr(type(instance), name)) for name in ("__hash__", "__eq__")):
            return
        if not any(each is instance for each in self._following):
            with contextlib.ExitStack() as stack:
                self._following.append(instance)
                stack.callback(self._following.pop)
                alike = self._keys.setdefault(self.fix(self.call(self.special(instance, "__hash__"), ())), {})
                alike.setdefault(id(instance), (instance, self.heap))
                for other, heap in list(alike.values()):
                    if heap is self.heap or self.heap.is_shared(other):
                        self.truth(self.binary(operator.eq, other, instance))

    def truth(self, value: Any) -> bool:
        kind = type(value)
        if kind in ATOMS or kind is Size:
            return bool(value)
        if kind is Symbol:
            return self.heap.query(bool, value)
        if self._is_array(value):
            return self.unary(bool, "__bool__", value)
        if (method := self.special(value, "__bool__")) is MISSING and (
            method := self.special(value, "__len__")
        ) is MISSING:
            return True
        return self.truth(self.call(method, ()))

    def contains(self, container: Any, value: Any) -> bool:
        if self._is_array(container) or type(container) in NUMBERS:
            return self.truth(self.pure(operator.contains, (container, value)))
        if (method := self.special(container, "__contains__")) is not MISSING:
            return self.truth(self.call(method, (value,)))
        return any(self.is_equal(item, value) for item in self.iterate(container))

    # Items.

    def get_item(self, container: Any, key: Any) -> Any:
        if type(container) in NUMBERS:
            return self.pure(operator.getitem, (container, key))
        if not self._is_array(container):
            name = "__class_getitem__" if isinstance(container, type) and type(container) is type else "__getitem__"
            if name == "__class_getitem__" or (method := self.special(container, name)) is MISSING:
                return self.pure(operator.getitem, (container, key))
            return self.call(method, (key,))
        if type(key) is slice and _varies(key) and self.heap.can_slice(container):
            return self.heap.query(sliced, container, key.start, key.stop, key.step)[...]  # A new view each time.
        try:
            array, index = self.prepare(container, lift=False), self._index(key)
        except Opaque:
            return self.unknown(operator.getitem, (container, key))
        if isinstance(array, np.ndarray) and (found := wrappers_in([index])):
            array = self.promoted(array, [stop_gradient(each) for each in found])
        elif isinstance(array, np.ndarray) and (sizes := sizes_in(index)):
            array = self.promoted(array, [sizes[0].traced()])
        return self.natively(operator.getitem, (array, index))

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        if not self._is_array(container):
            if (method := self.special(container, "__setitem__")) is MISSING:
                raise TypeError(f"{self.type_of(container).__name__!r} object does not support item assignment")
            self.call(method, (key, value))
            return
        try:
            array, index, value = self.prepare(container, lift=False), self._index(key), self.operand(value, container)
        except Opaque:
            self.unknown(operator.setitem, (container, key, value))
        else:
            self.natively(
                operator.setitem,
                (self.writable(array, [index, value, *(x.traced() for x in sizes_in((index, value)))]), index, value),
            )

    def _index(self, key: Any) -> Any:
        if type(key) is tuple:
            return tuple(map(self._index, self.items(key)))
        return self.operand(key, _AN_INDEX) if type(key) is Symbol else self.prepare(key, lift=False)

    # Iteration.

    def get_iter(self, value: Any) -> Any:
        if type(value) in NUMBERS:
            return iter(self.fix(value))
        if self._is_array(value) and not (isinstance(value, np.ndarray) and self.heap.is_shared(value)):
            return (self.get_item(value, index) for index in range(len(value)))
        if (method := self.special(value, "__iter__")) not in (MISSING, None):
            return self.call(method, ())
        if method is None or self.special(value, "__getitem__") is MISSING:
            raise TypeError(f"{self.type_of(value).__name__!r} object is not iterable")
        return _until(IndexError, (self.get_item(value, index) for index in itertools.count()).__next__)

    def next(self, iterator: Any) -> Any:
        if self._is_native_iterator(iterator):
            return next(iterator)
        if (method := self.special(iterator, "__next__")) is MISSING:
            raise TypeError(f"{self.type_of(iterator).__name__!r} object is not an iterator")
        return self.call(method, ())

    def _is_native_iterator(self, iterator: Any) -> bool:
        kind = type(iterator)
        is_native = bool(kind.__flags__ & IMMUTABLE_TYPE) or issubclass(kind, Surrogate)
        return is_native and not self.heap.is_shared(iterator)

    def iterate(self, value: Any) -> Iterator[Any]:
        """An iterator that native code can use. It yields what the interpreter would hold."""
        iterator = self.get_iter(value)
        return iterator if self._is_native_iterator(iterator) else _until(StopIteration, lambda: self.next(iterator))


_AN_INDEX = np.zeros((), np.int64)


def _until(end: type[Exception], step: Callable[[], Any]) -> Iterator[Any]:
    while True:
        try:
            item = step()
        except end:
            return
        yield item


def gives_symbol(function: Any, args: Sequence[Any]) -> bool:
    """Whether a pure function makes a number or a string of these, of which some are symbols."""
    kinds = set(map(type, args))
    if Symbol not in kinds or not kinds <= NUMBERS:
        return False
    try:
        return type(function(*[x.value if type(x) is Symbol else x for x in args])) in SCALARS | SINGLETONS
    except Exception:
        return True  # The guard will require that it raises.


def carries_gradient(variable: Variable) -> bool:
    return variable._node is not None and not variable._spent and variable.level > levels.paused()


def _is_numpys(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | Variable)


def _is_handwritten(method: Any) -> bool:
    """Those of a dataclass read only its fields."""
    is_users = type(method) is types.FunctionType and origin_of_function(method) is Origin.USER
    return is_users and "__create_fn__" not in method.__code__.co_qualname


def _print_options(_: Any) -> str:
    return repr(np.get_printoptions())


def _overrides_operators(kind: type) -> bool:
    own = [vars(base) for base in kind.__mro__ if origin_of_class(base) is Origin.USER]
    names = {name for methods in BINARY.values() for name in methods} | {"__getitem__", "__setitem__"}
    return any(type(each.get(name)) is types.FunctionType for each in own for name in names if name)


def _varies(key: slice) -> bool:
    bounds = (key.start, key.stop, key.step)
    return all(type(x) in NUMBERS for x in bounds) and any(map(is_varying, bounds))


def sliced(sequence: Any, *bounds: Any) -> Any:
    return sequence[slice(*bounds)]
