"""Series in any basis of polynomials that has a three-term recurrence. Coefficients run along the first axis."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import numpy.polynomial

from bibun.capture.origins import native
from bibun.ops.functions.linalg import companion_eigenvalues
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, inexact_operand, operand
from bibun.ops.primitive import Value
from bibun.ops.registry import unsupported


class Basis(NamedTuple):
    module: ModuleType
    prefix: str
    recurrence: Callable[[int], tuple[float, float, float]]
    """For `n`, the `a`, `b` and `c` in `P[n + 1] = (a * x + b) * P[n] - c * P[n - 1]`."""

    def numpys(self, name: str) -> Callable[..., Any]:
        return getattr(self.module, self.prefix + name)


BASES = {
    "Polynomial": Basis(np.polynomial.polynomial, "poly", lambda n: (1, 0, 0)),
    "Chebyshev": Basis(np.polynomial.chebyshev, "cheb", lambda n: (2 if n else 1, 0, 1)),
    "Legendre": Basis(np.polynomial.legendre, "leg", lambda n: ((2 * n + 1) / (n + 1), 0, n / (n + 1))),
    "Hermite": Basis(np.polynomial.hermite, "herm", lambda n: (2, 0, 2 * n)),
    "HermiteE": Basis(np.polynomial.hermite_e, "herme", lambda n: (1, 0, n)),
    "Laguerre": Basis(np.polynomial.laguerre, "lag", lambda n: (-1 / (n + 1), (2 * n + 1) / (n + 1), n / (n + 1))),
}


def series(c: Any) -> Value:
    if (c := np.atleast_1d(inexact_operand(c))).ndim != 1 or not c.size:
        raise ValueError(f"a series is a vector of coefficients that is not empty, but this has shape {c.shape}.")
    return c


def _clenshaw(basis: Basis, terms: Sequence[Value], times_x: Callable[[Value], Value]) -> Value:
    total, later = terms[-1], None
    for n in reversed(range(len(terms) - 1)):
        (a, b, _), c = basis.recurrence(n), basis.recurrence(n + 1)[2]
        new = terms[n] + (times_x(total) if a == 1 else a * times_x(total))
        new = new + b * total if b else new
        total, later = (new - c * later if c and later is not None else new), total
    return total


def val(basis: Basis, x: Any, c: Any, tensor: bool = True) -> Value:
    x, c = operand(x), np.atleast_1d(inexact_operand(c))
    c = c.reshape(c.shape + (1,) * np.ndim(x)) if tensor else c
    return _clenshaw(basis, list(c), lambda total: total * x) if len(c) > 1 else c[0] + 0 * x


def at_points(basis: Basis, *arguments: Any) -> Value:
    (first, *others), c = map(array_operand, arguments[:-1]), arguments[-1]
    if any(x.shape != first.shape for x in others):
        raise ValueError(f"the coordinates need one shape, but have {[x.shape for x in (first, *others)]}.")
    return functools.reduce(lambda c, x: val(basis, x, c, tensor=False), others, val(basis, first, c))


def on_grid(basis: Basis, *arguments: Any) -> Value:
    return functools.reduce(lambda c, x: val(basis, x, c), arguments[:-1], arguments[-1])


def vander(basis: Basis, x: Any, deg: int) -> Value:
    if operator.index(deg) < 0:
        raise ValueError(f"a degree cannot be negative, but got {deg}.")
    x = np.atleast_1d(inexact_operand(x))
    columns = [x * 0 + 1]
    for n in range(deg):
        a, b, c = basis.recurrence(n)
        columns.append((a * x + b) * columns[n] - (c * columns[n - 1] if c and n else 0))
    return np.stack(columns, -1)


def vander_of_products(basis: Basis, *arguments: Any) -> Value:
    factors = [vander(basis, x, deg) for x, deg in zip(arguments[:-1], arguments[-1], strict=True)]
    return functools.reduce(lambda a, b: (a[..., None] * b[..., None, :]).reshape(*a.shape[:-1], -1), factors)


def _mapped(matrix: np.ndarray, c: Value) -> Value:
    return np.tensordot(matrix.astype(c.real.dtype), c, 1)


def der(basis: Basis, c: Any, m: int = 1, scl: Any = 1, axis: int = 0) -> Value:
    """NumPy gives the matrix of this linear map."""
    c = np.moveaxis(np.atleast_1d(inexact_operand(c)), axis, 0)
    return np.moveaxis(_mapped(basis.numpys("der")(np.eye(len(c)), m), c) * operand(scl) ** m, 0, axis)


def integral(basis: Basis, c: Any, m: int = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: int = 0) -> Value:
    c, constants = np.moveaxis(np.atleast_1d(inexact_operand(c)), axis, 0), list(k) if np.ndim(operand(k)) else [k]
    if not len(constants) <= operator.index(m):
        raise ValueError(f"an integral of order {m} cannot take {len(constants)} constants.")
    for constant in constants + [0] * (m - len(constants)):
        c = _mapped(basis.numpys("int")(np.eye(len(c) + 1))[:-1, :-1], c * operand(scl))
        c = np.concatenate([c[:1] + (constant - val(basis, lbnd, c)), c[1:]])
    return np.moveaxis(c, 0, axis)


def _padded(c: Value, length: int) -> Value:
    return np.pad(c, (0, length - len(c)))


def add(basis: Basis, c1: Any, c2: Any) -> Value:
    a, b = series(c1), series(c2)
    return _padded(a, max(len(a), len(b))) + _padded(b, max(len(a), len(b)))


def sub(basis: Basis, c1: Any, c2: Any) -> Value:
    return add(basis, c1, -series(c2))


def _x_matrix(basis: Basis, length: int) -> np.ndarray:
    """Multiplies a series of this length by `x`."""
    matrix = np.zeros((length + 1, length))
    for n in range(length):
        a, b, c = basis.recurrence(n)
        matrix[n - 1, n] = c / a * bool(n)
        matrix[n : n + 2, n] = -b / a, 1 / a
    return matrix


def mulx(basis: Basis, c: Any) -> Value:
    return _mapped(_x_matrix(basis, len(c := series(c))), c)


def mul(basis: Basis, c1: Any, c2: Any) -> Value:
    short, long = sorted((series(c1), series(c2)), key=len)
    long = _padded(long, len(short) + len(long) - 1)
    return _clenshaw(basis, [each * long for each in short], lambda total: mulx(basis, total)[:-1])


def power(basis: Basis, c: Any, pow: int, maxpower: int | None = None) -> Value:
    if pow != int(pow) or not 0 <= pow <= (pow if maxpower is None else maxpower):
        raise ValueError(f"a series' power is a whole number from 0 up to any maxpower, not {pow}.")
    return functools.reduce(functools.partial(mul, basis), [c := series(c)] * int(pow), np.ones(1, c.dtype))


def div(basis: Basis, c1: Any, c2: Any) -> tuple[Value, Value]:
    rest, divisor = series(c1), series(c2)
    require(divisor[-1] != 0, "the divisor's last coefficient is zero.", ZeroDivisionError)
    quotient, nothing = [], np.zeros(1, np.result_type(rest, divisor))
    for degree in reversed(range(len(rest) - len(divisor) + 1)):
        multiple = mul(basis, np.eye(degree + 1, dtype=nothing.dtype)[-1], divisor)
        quotient.append(rest[-1:] / multiple[-1])
        rest = rest[:-1] - quotient[-1] * multiple[:-1]
    return np.concatenate(quotient[::-1] or [nothing]), rest + nothing if len(rest) else nothing


def substituted(basis: Basis, c: Any, target: str, offset: Any = 0, scale: Any = 1) -> Value:
    """The series at `offset + scale * x`, in the basis of this name."""
    c = series(c)
    terms = [_padded(each, len(c)) for each in c[:, None]]
    return _clenshaw(basis, terms, lambda total: offset * total + scale * mulx(BASES[target], total)[:-1])


def fromroots(basis: Basis, roots: Any) -> Value:
    c = np.ones(1, (roots := inexact_operand(roots)).dtype)
    for root in roots:
        c = mulx(basis, c) - root * _padded(c, len(c) + 1)
    return c


def roots(basis: Basis, c: Any) -> Value:
    """The eigenvalues of multiplying by `x`, modulo the series."""
    c = series(c)
    require(c[-1] != 0, "the roots of a series need a last coefficient that is not zero.")
    if len(c) < 2:
        return c[:0]
    matrix = _x_matrix(basis, len(c) - 1).astype(c.real.dtype)
    matrix = (matrix[:-1] - np.outer(c[:-1] / c[-1], matrix[-1]))[::-1, ::-1]
    return np.sort(companion_eigenvalues(matrix, basis.numpys("roots")))


def fit(basis: Basis, x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None) -> Value:
    if full:
        raise unsupported(f"{basis.prefix}fit with full=True")
    x, y, degrees = inexact_operand(x), inexact_operand(y), np.sort(deg) if np.ndim(deg) else np.arange(deg + 1)
    if x.ndim != 1 or y.shape[:1] != x.shape or y.ndim > 2 or not degrees.size or degrees[0] < 0:
        raise ValueError(f"cannot fit values of shape {y.shape} at points of shape {x.shape} with degree {deg}.")
    columns = vander(basis, x, int(degrees[-1]))[:, degrees]
    if w is not None:
        columns, y = columns * array_operand(w)[:, None], (y.T * w).T
    scales = np.linalg.norm(columns, axis=0)
    scales = scales + (scales == 0)
    c = np.linalg.lstsq(columns / scales, y, len(x) * np.finfo(x.dtype).eps if rcond is None else rcond)[0]
    return _mapped(np.eye(degrees[-1] + 1)[:, degrees], (c.T / scales).T)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        each.__name__: each for each in (val, vander, der, add, sub, mulx, mul, div, fromroots, roots, fit, substituted)
    },
    "int": integral,
    "pow": power,
    "copy": lambda basis, c: series(c).copy(),
    **{
        f"{name}{n}d": each
        for name, each in (("val", at_points), ("grid", on_grid), ("vander", vander_of_products))
        for n in (2, 3)
    },
}
"""By NumPy's name without its prefix."""


@native
def apply(operation: str, basis: str, /, *args: Any, **kwargs: Any) -> Any:
    """By names, so that `compile` has only arrays and strings to hand over."""
    return OPERATIONS[operation](BASES[basis], *args, **kwargs)
