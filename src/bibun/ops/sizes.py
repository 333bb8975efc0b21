"""Lengths of axes that differ from call to call, so that one trace serves many shapes.

A `Size` is a polynomial in the lengths of a call's arrays. It takes the place of an int in shapes. A comparison gives
the answer for the call that is being traced, and becomes a condition that later calls must meet.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

Monomial = tuple[int, ...]
"""The positions, among the `Lengths`' unknowns, of the factors of a product."""
Terms = tuple[tuple[Monomial, int], ...]
"""A polynomial: its monomials, the highest first, with their coefficients."""

COINCIDENCE = "a length that varies is the same as one that does not"
"""The trace would hold for this length alone. That of another call may well be shared."""


class NeedsSize(BaseException):
    """The code needs an actual length. It is no `Exception`, since no handler may take it for the code's own."""


class Lengths:
    """The unknowns of one trace, and the conditions on them under which that trace holds."""

    def __init__(self, traced: Callable[[Any], Any]) -> None:
        self.traced = traced
        """Gives a size or an ndarray as an array of the running trace."""
        self.quotients: list[tuple[Terms, Terms] | None] = []
        """For each unknown, its dividend and divisor; or None if it is a length."""
        self.values: list[int] = []
        """Those of the unknowns in the call that is being traced."""
        self.conditions: dict[tuple[Terms, Callable[[int, int], bool]], bool] = {}
        """What comparing each polynomial with zero has given."""
        self.failure: str | None = None
        """Why the trace cannot be shared. C code may swallow the `NeedsSize`, so it is kept here too."""
        self.is_open = True

    def new(self, value: int, quotient: tuple[Terms, Terms] | None = None) -> "Size":
        if quotient is None or quotient not in self.quotients:
            self.quotients.append(quotient)
            self.values.append(value)
        at = len(self.values) - 1 if quotient is None else self.quotients.index(quotient)
        return Size(self, (((at,), 1),))

    def fail(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason
        raise NeedsSize(reason)

    @property
    def first(self) -> tuple[int, ...]:
        """The lengths in the call that is being traced."""
        return tuple(value for value, each in zip(self.values, self.quotients, strict=True) if each is None)

    def unknowns(self, lengths: Iterable[Any]) -> list[Any]:
        """All of them, given the lengths. Those may be traced."""
        values: list[Any] = []
        given = iter(lengths)
        for each in self.quotients:
            values.append(next(given) if each is None else _evaluate(each[0], values) // _evaluate(each[1], values))
        return values

    def hold(self, lengths: Iterable[int]) -> bool:
        """Whether these lengths meet the conditions."""
        try:
            values = self.unknowns(lengths)
        except ZeroDivisionError:
            return False
        return all(test(_evaluate(terms, values), 0) is truth for (terms, test), truth in self.conditions.items())


def _evaluate(terms: Terms, unknowns: Sequence[Any]) -> Any:
    return sum(math.prod((unknowns[at] for at in monomial), start=factor) for monomial, factor in terms)


def _sorted(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    return tuple(sorted((term for term in sums.items() if term[1]), key=lambda x: (len(x[0]), x[0]), reverse=True))


def _sum(a: Terms, b: Terms) -> Terms:
    return _sorted(a + b)


def _difference(a: Terms, b: Terms) -> Terms:
    return _sorted((*a, *((monomial, -factor) for monomial, factor in b)))


def _product(a: Terms, b: Terms) -> Terms:
    return _sorted((tuple(sorted(m + n)), x * y) for m, x in a for n, y in b)


def _divided(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """The quotient and remainder of long division."""
    quotient: Terms = ()
    (leading, scale), remainder = divisor[0], dividend
    while divisible := [(m, x) for m, x in remainder if not x % scale and (_without(m, leading)) is not None]:
        term: Any = ((_without(divisible[0][0], leading), divisible[0][1] // scale),)
        quotient, remainder = _sum(quotient, term), _difference(remainder, _product(term, divisor))
    return quotient, remainder


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _operators(function: Callable[[Any, Any], Any], on_terms: Callable[..., Any] | None = None) -> tuple[Any, Any]:
    """The plain and the reflected form. Among integers the result is a size; with anything else it is traced."""

    def apply(size: "Size", a: Any, b: Any) -> Any:
        left, right = size.terms_of(a), size.terms_of(b)
        if on_terms is not None and left is not None and right is not None:
            return on_terms(size, left, right)
        if not all(isinstance(x, int | float | np.number) or hasattr(x, "dtype") for x in (a, b)):
            return NotImplemented
        return function(*(x.traced() if type(x) is Size else x for x in (a, b)))

    return (lambda self, other: apply(self, self, other)), (lambda self, other: apply(self, other, self))


def _arithmetic(function: Callable[[Any, Any], Any], on_terms: Callable[[Terms, Terms], Terms]) -> tuple[Any, Any]:
    return _operators(function, lambda size, a, b: size.made(on_terms(a, b)))


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    """No length is infinite, and loops use infinity for a count that has no end."""
    plain = _operators(function, lambda size, a, b: size.compared(_difference(a, b), function))[0]
    return lambda self, other: function(0, other) if type(other) is float and math.isinf(other) else plain(self, other)


class Size:
    __slots__ = ("lengths", "terms")
    STANDS_FOR = int
    __class__: Any = property(lambda self: int)
    """So `isinstance` takes it for an int, as code that checks its arguments expects. C code asks for `__index__`."""

    def __init__(self, lengths: Lengths, terms: Terms) -> None:
        self.lengths, self.terms = lengths, terms

    def at(self, unknowns: Sequence[Any]) -> Any:
        return _evaluate(self.terms, unknowns)

    def traced(self) -> Any:
        return self.lengths.traced(self) if self.lengths.is_open else self._fail()

    def require_64_bits(self) -> None:
        """Native code will work it out, and its quotients. Python's integers would not wrap round."""
        lengths = self.lengths
        parts = [self.terms, *(terms for each in lengths.quotients if each for terms in each)]
        for terms in parts if lengths.is_open else ():
            if not -(2**63) < self.made(terms) < 2**63:
                lengths.fail("a number made from a length needs more than 64 bits")

    def terms_of(self, other: Any) -> Terms | None:
        if type(other) is Size:
            return other.terms if other.lengths is self.lengths else None
        return (((), int(other)),) * bool(other) if isinstance(other, int) else None

    def made(self, terms: Terms) -> Any:
        return Size(self.lengths, terms) if terms and terms[0][0] else _evaluate(terms, ())

    def compared(self, terms: Terms, test: Callable[[int, int], bool]) -> bool:
        lengths = self.lengths
        if not terms or not terms[0][0]:
            return test(_evaluate(terms, ()), 0)
        if not lengths.is_open:
            self._fail()
        value, unknowns = _evaluate(terms, lengths.values), {at for monomial, _ in terms for at in monomial}
        is_of_one_length = len(unknowns) == 1 and not lengths.quotients[min(unknowns)]
        if not value and is_of_one_length and test in (operator.eq, operator.ne):
            lengths.fail(COINCIDENCE)
        return lengths.conditions.setdefault((terms, test), test(value, 0))

    def _floor_divided(self, dividend: Terms, divisor: Terms) -> Any:
        if self.compared(divisor, operator.eq):
            raise ZeroDivisionError("integer division or modulo by zero")
        quotient, remainder = _divided(dividend, divisor)
        if not remainder:
            return self.made(quotient)
        value = _evaluate(remainder, self.lengths.values) // _evaluate(divisor, self.lengths.values)
        is_constant = not remainder[0][0] and not divisor[0][0]
        return self.made(quotient) + (value if is_constant else self.lengths.new(value, (remainder, divisor)))

    def _remainder(self, dividend: Terms, divisor: Terms) -> Any:
        return self.made(dividend) - self._floor_divided(dividend, divisor) * self.made(divisor)

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        self.lengths.fail("Python or NumPy needs a length itself")

    __add__, __radd__ = _arithmetic(operator.add, _sum)
    __sub__, __rsub__ = _arithmetic(operator.sub, _difference)
    __mul__, __rmul__ = _arithmetic(operator.mul, _product)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, _floor_divided)
    __mod__, __rmod__ = _operators(operator.mod, _remainder)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )
    __index__ = __int__ = __float__ = __array__ = __repr__ = __reduce__ = __pow__ = __rpow__ = bit_length = _fail

    def __neg__(self) -> Any:
        return 0 - self

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash((id(self.lengths), self.terms))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*(x.traced() if type(x) is Size else x for x in inputs), **kwargs)


def lengths_in(items: Iterable[Any]) -> Lengths | None:
    """Those of the sizes among the items, if there are any."""
    for item in items:
        if type(item) is Size:
            return item.lengths
    return None


def is_same(a: Any, b: Any) -> bool:
    """Whether two lengths are equal in every call. It makes no condition."""
    return a.terms == a.terms_of(b) if type(a) is Size else type(b) is not Size and a == b


def substituted(value: Any, unknowns: Sequence[int]) -> Any:
    """With a number for each size in it, at any depth of tuples and dicts."""
    if type(value) is Size:
        return value.at(unknowns)
    if type(value) is dict:
        return {key: substituted(item, unknowns) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [substituted(item, unknowns) for item in value])
    return value


def with_numbers(shape: tuple[Any, ...]) -> tuple[int, ...]:
    """For an array that only shows an order in memory, to which it matters only whether a length is over 1."""
    if (lengths := lengths_in(shape)) is None:
        return shape
    if not all(length > 1 for length in sizes_in(shape)):
        lengths.fail(COINCIDENCE)
    return substituted(shape, lengths.values)


def sizes_in(value: Any) -> list[Size]:
    """At any depth of tuples, lists, dicts and slices."""
    if type(value) is slice:
        return sizes_in((value.start, value.stop, value.step))
    if isinstance(value, tuple | list | dict):
        return [size for item in (value.values() if isinstance(value, dict) else value) for size in sizes_in(item)]
    return [value] if type(value) is Size else []


# What NumPy and Python do with lengths in C.


def as_length(value: Any) -> Any:
    return value if type(value) is Size else operator.index(value)


def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    if not sizes_in(shapes):
        return np.broadcast_shapes(*shapes)
    given = [tuple(map(as_length, shape)) if isinstance(shape, tuple | list) else (shape,) for shape in shapes]
    found: list[Any] = [1] * max(map(len, given))
    for shape in given:
        for axis, length in enumerate(shape, -len(shape)):
            if length < 0 or (length != 1 and found[axis] != 1 and length != found[axis]):
                raise ValueError(f"the shapes {shapes} cannot be broadcast together.")
            found[axis] = found[axis] if length == 1 else length
    return tuple(found)


def spread(array: np.ndarray, shape: Sequence[Any]) -> Any:
    """`np.broadcast_to`. No ndarray can have a size in its shape, so the result is then traced."""
    if (lengths := lengths_in(shape)) is None:
        return np.broadcast_to(array, shape)
    return np.broadcast_to(lengths.traced(array), shape).snapshot()  # type: ignore[attr-defined]


def sliced(length: Any, key: slice) -> tuple[Any, Any, int]:
    """The first position, the count and the step of the items that a slice takes."""
    if type(length) is int and Size not in (type(key.start), type(key.stop)):
        steps = range(length)[key]
        return steps.start, len(steps), steps.step
    step = range(0)[:: key.step].step
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        return max(bound + length, low) if (bound := as_length(bound)) < 0 else min(bound, high)

    start, stop = clamped(key.start, low if step > 0 else high), clamped(key.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    return start, (span - 1) // abs(step) + 1 if span > 0 else 0, step
