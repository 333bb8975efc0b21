"""Polynomials with the highest power first. `bibun.polynomial` has `np.polynomial`'s.

NumPy drops leading zeros in places. They stay here, since they may have derivatives.
"""

import functools
import operator
from typing import Any

import numpy as np

from bibun.ops.complex_parts import conj, real_part
from bibun.ops.functions.linalg import companion_eigenvalues
from bibun.ops.functions.queries import is_known_true, leave_to_numpy
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, float_operand, inexact_operand, without_derivatives
from bibun.ops.primitive import Value, is_complex, zeros
from bibun.ops.registry import implements


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Value:
    p, x = array_operand(p), array_operand(x)
    if not len(p):
        return np.zeros_like(x)
    result = zeros(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


@implements(np.polyder)
def polyder(p: Value, m: int = 1) -> Value:
    if m < 0:
        raise ValueError(f"np.polyder needs an order that is not negative, but got {m}.")
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements(np.polyint)
def polyint(p: Value, m: int = 1, k: Any = None) -> Value:
    constants = np.atleast_1d(array_operand(0.0 if k is None else k))
    if m < 0 or 1 != len(constants) < m:
        raise ValueError(f"np.polyint needs m >= 0 and one constant or m of them, but got {m} and {len(constants)}.")
    for order in range(m):
        p = np.append(p / np.arange(len(p), 0, -1), constants[order % len(constants)])
    return p


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    if full or cov:  # The residuals' shape depends on the rank.
        leave_to_numpy("np.polyfit's residuals", x, y, *([] if w is None else [w]))
    x, y = inexact_operand(x), inexact_operand(y)
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    powers = np.vander(x, deg + 1)
    if w is not None:
        w = float_operand(w)
        powers, y = powers * w[:, None], (y.T * w).T
    scales = np.linalg.norm(powers, axis=0)
    powers = powers / scales
    solution, residuals, rank, singular_values = np.linalg.lstsq(powers, y, rcond)
    coefficients = (solution.T / scales).T
    if full:
        return coefficients, residuals, rank, singular_values, rcond
    if not cov:
        return coefficients
    unscaled = np.linalg.inv(powers.T @ powers) / np.outer(scales, scales)
    unscaled = unscaled if y.ndim == 1 else unscaled[..., None]
    if cov == "unscaled":
        return coefficients, unscaled
    if len(x) <= deg + 1:
        raise ValueError(f"np.polyfit needs more than {deg + 1} points to scale a covariance, but got {len(x)}.")
    return coefficients, unscaled * (residuals / (len(x) - deg - 1))


def _coefficients(p: Any) -> Value:
    p = p.coeffs if isinstance(p, Poly1d | np.poly1d) else p
    if (p := np.atleast_1d(array_operand(p))).ndim != 1:
        raise ValueError(f"a polynomial is a vector of coefficients, but this has shape {p.shape}.")
    return p


def _aligned(*polynomials: Any) -> list[Value]:
    given = list(map(_coefficients, polynomials))
    return [np.pad(p, (max(map(len, given)) - len(p), 0)) for p in given]


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Value:
    leave_to_numpy("np.polymul", a1, a2)
    return np.convolve(_coefficients(a1), _coefficients(a2))


@implements(np.polydiv)
def polydiv(u: Any, v: Any) -> tuple[Value, Value]:
    leave_to_numpy("np.polydiv", u, v)
    rest, v = _coefficients(u) + 0.0, _coefficients(v) + 0.0
    quotient, nothing = [], np.zeros(1, np.result_type(rest, v))
    while len(rest) >= len(v):
        quotient.append(rest[:1] / v[0])
        rest = rest[1:] - np.pad(quotient[-1] * v[1:], (0, len(rest) - len(v)))
    return np.concatenate(quotient or [nothing]), rest + nothing if len(rest) else nothing


class Poly1d:
    """What `np.poly1d` gives for bibun's arrays."""

    def __init__(self, c_or_r: Any, r: bool = False) -> None:
        leave_to_numpy("np.poly1d", c_or_r)
        self.coeffs = self.coef = self.coefficients = self.c = _coefficients(poly(c_or_r) if r else c_or_r)
        self.order = len(self.c) - 1

    def __call__(self, val: Any) -> Value:
        return polyval(self.c, val)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """NumPy's own polynomials would otherwise take this for one coefficient."""
        return np.array(self.c, dtype, copy=copy)

    def __add__(self, other: Any) -> "Poly1d":
        return Poly1d(np.add(*_aligned(self, other)))

    def __sub__(self, other: Any) -> "Poly1d":
        return Poly1d(np.subtract(*_aligned(self, other)))

    def __rsub__(self, other: Any) -> "Poly1d":
        return -self + other

    def __neg__(self) -> "Poly1d":
        return Poly1d(-self.c)

    def __mul__(self, other: Any) -> "Poly1d":
        return Poly1d(polymul(self.c, _coefficients(other)))

    def __truediv__(self, other: Any) -> "Poly1d":
        return NotImplemented if isinstance(other, Poly1d) or np.ndim(other) else Poly1d(self.c / other)

    def __pow__(self, exponent: int) -> Any:
        if operator.index(exponent) < 0:
            raise ValueError(f"a polynomial's power must not be negative, but got {exponent}.")
        return functools.reduce(operator.mul, [self] * exponent, Poly1d(np.ones_like(self.c[:1])))

    __radd__, __rmul__ = __add__, __mul__

    def deriv(self, m: int = 1) -> Any:
        return np.poly1d(0) if m > self.order else Poly1d(polyder(self.c, m))

    def integ(self, m: int = 1, k: Any = 0) -> "Poly1d":
        return Poly1d(polyint(self.c, m, k))

    @property
    def roots(self) -> Value:
        return roots(self.c)

    r = roots


@implements(np.poly)
def poly(seq_of_zeros: Any) -> Value:
    roots = np.atleast_1d(inexact_operand(seq_of_zeros))
    roots = np.linalg.eigvals(roots) if roots.ndim == 2 else _coefficients(roots)
    if not len(roots):
        return 1.0
    p = functools.reduce(lambda p, root: np.pad(p, (0, 1)) - root * np.pad(p, (1, 0)), roots, np.ones(1, roots.dtype))
    plain = without_derivatives(roots)
    return real_part(p).copy() if is_complex(p) and is_known_true(np.sort(plain) == np.sort(conj(plain))) else p


@implements(np.roots)
def roots(p: Any) -> Value:
    leave_to_numpy("np.roots", p)
    p = inexact_operand(_coefficients(p))
    while len(p) and is_known_true(p[0] == 0):
        p = p[1:]
    require(p[:1] != 0, "under vmap or in a native loop, np.roots needs a first coefficient that is not zero.")
    return _companion_roots(p)


def _companion_roots(p: Value) -> Value:
    if len(p) < 2:
        return np.zeros(0)
    matrix = np.concatenate([-p[None, 1:] / p[0], np.eye(len(p) - 2, len(p) - 1, dtype=p.dtype)])
    found = companion_eigenvalues(matrix, np.roots)
    if not is_known_true(p[-1] == 0):
        return found
    # NumPy leaves out a last coefficient of zero, and puts its root last. Take that order, but keep its derivative.
    ordered = np.append(_companion_roots(without_derivatives(p)[:-1]), 0)
    return np.take(found, np.argmin(abs(ordered[:, None] - without_derivatives(found)), 1))
