"""The rows of `Polynomial`, `Chebyshev` and the like. With bibun's arrays each gives an instance of a subclass."""

import functools
from typing import Any

import numpy as np

from bibun.dialect.table import wrappers_in
from bibun.ops.functions.queries import leave_to_numpy
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, operand
from bibun.ops.primitive import Value
from bibun.polynomial.bases import BASES, apply
from bibun.scipy.rows import stands_for

_NUMPYS = {name: getattr(np.polynomial, name) for name in BASES}


def _is_ours(*values: Any) -> bool:
    return bool(wrappers_in(values))


def _line(old: Any, new: Any) -> tuple[Value, Value]:
    """The offset and the scale that take one interval to another."""
    return (old[1] * new[0] - old[0] * new[1]) / (old[1] - old[0]), (new[1] - new[0]) / (old[1] - old[0])


class Series:
    """In front of NumPy's class, whose other methods need plain coefficients."""

    family: str
    coef: Value
    domain: Value
    window: Value

    def __init__(self, coef: Any, domain: Any = None, window: Any = None, symbol: str = "x") -> None:
        self.coef, self._symbol = apply("copy", self.family, coef), symbol
        self.domain, self.window = (
            own if given is None else array_operand(given) + 0.0
            for own, given in ((self.domain, domain), (self.window, window))
        )
        if self.domain.shape != (2,) or self.window.shape != (2,):
            raise ValueError(
                f"a domain and a window have two ends, not shapes {self.domain.shape} and {self.window.shape}."
            )

    def __call__(self, arg: Any) -> Value:
        offset, scale = _line(self.domain, self.window)
        return apply("val", self.family, offset + scale * operand(arg), self.coef)

    def deriv(self, m: int = 1) -> Any:
        return self._with(apply("der", self.family, self.coef, m, _line(self.domain, self.window)[1]))

    def integ(self, m: int = 1, k: Any = (), lbnd: Any = None) -> Any:
        offset, scale = _line(self.domain, self.window)
        return self._with(
            apply("int", self.family, self.coef, m, k, 0 if lbnd is None else offset + scale * lbnd, 1 / scale)
        )

    def roots(self) -> Value:
        offset, scale = _line(self.window, self.domain)
        return offset + scale * apply("roots", self.family, self.coef)

    def degree(self) -> int:
        return len(self.coef) - 1

    def convert(self, domain: Any = None, kind: Any = None, window: Any = None) -> Any:
        target = _SUBCLASSES[self.family if kind is None else kind.__name__]([0.0], domain, window, self._symbol)
        (offset, scale), (start, step) = _line(self.domain, self.window), _line(target.window, target.domain)
        return target._with(
            apply("substituted", self.family, self.coef, target.family, offset + scale * start, scale * step)
        )

    def _with(self, coef: Value) -> Any:
        return type(self)(coef, self.domain, self.window, self._symbol)

    def _combined(self, operation: str, other: Any) -> Any:
        if hasattr(other, "coef"):
            if not isinstance(other, _NUMPYS[self.family]):
                raise TypeError(f"a {self.family} series cannot be combined with a {type(other).__name__}.")
            require(
                (self.domain == other.domain) & (self.window == other.window),
                "the domains or windows differ.",
                TypeError,
            )
        return self._with(apply(operation, self.family, self.coef, getattr(other, "coef", other)))

    def __add__(self, other: Any) -> Any:
        return self._combined("add", other)

    def __sub__(self, other: Any) -> Any:
        return self._combined("sub", other)

    def __rsub__(self, other: Any) -> Any:
        return -self._combined("sub", other)

    def __mul__(self, other: Any) -> Any:
        return self._combined("mul", other)

    def __truediv__(self, other: Any) -> Any:
        return NotImplemented if hasattr(other, "coef") or np.ndim(other) else self._with(self.coef / other)

    def __pow__(self, other: int) -> Any:
        return self._with(apply("pow", self.family, self.coef, other))

    def __neg__(self) -> Any:
        return self._with(-self.coef)

    __radd__, __rmul__ = __add__, __mul__


_SUBCLASSES: dict[str, Any] = {
    name: type(kind)(name, (Series, kind), {"family": name, "__module__": __name__}) for name, kind in _NUMPYS.items()
}
globals().update(_SUBCLASSES)  # For pickles.


def _made(name: str, coef: Any, domain: Any = None, window: Any = None, symbol: str = "x") -> Any:
    leave_to_numpy(name, *wrappers_in([coef, domain, window]))
    return _SUBCLASSES[name](coef, domain, window, symbol) if _is_ours(coef, domain, window) else NotImplemented


CLASSES = {name: stands_for(kind, followed=True)(functools.partial(_made, name)) for name, kind in _NUMPYS.items()}


@stands_for(np.polynomial.Polynomial.__call__, followed=True)
def _called(own: Any, arg: Any) -> Any:
    kind = _SUBCLASSES.get(type(own).__name__)
    return kind(own.coef, own.domain, own.window)(arg) if kind and _is_ours(arg) else NotImplemented


@stands_for(vars(np.polynomial.Polynomial.__base__)["fit"].__func__, followed=True)
def _fitted(
    kind: Any,
    x: Any,
    y: Any,
    deg: Any,
    domain: Any = None,
    rcond: Any = None,
    full: bool = False,
    w: Any = None,
    window: Any = None,
    symbol: str = "x",
) -> Any:
    if kind.__name__ not in _SUBCLASSES or not _is_ours(x, y, domain, w, window):
        return NotImplemented
    x = array_operand(x)
    ends = [np.min(x), np.max(x)] if domain is None else domain if len(domain) else None
    blank = _SUBCLASSES[kind.__name__]([0.0], ends, window, symbol)
    offset, scale = _line(blank.domain, blank.window)
    return blank._with(apply("fit", blank.family, offset + scale * x, y, deg, rcond, full, w))
