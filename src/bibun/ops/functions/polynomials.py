"""Polynomials with the highest power first. `bibun.polynomial` has `np.polynomial`'s.

NumPy drops leading zeros in places. They stay here, since they may have derivatives.
"""

import functools
from typing import Any

import numpy as np

from bibun.ops.complex_parts import conj, real_part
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
def polyfit(x: Any, y: Any, deg: int, *, w: Any = None) -> Value:
    x, y = inexact_operand(x), inexact_operand(y)
    powers = np.vander(x, deg + 1)
    if w is not None:
        w = float_operand(w)
        powers, y = powers * w[:, None], (y.T * w).T
    scales = np.linalg.norm(powers, axis=0)
    return (np.linalg.lstsq(powers / scales, y, len(x) * np.finfo(x.dtype).eps)[0].T / scales).T


def _coefficients(p: Any) -> Value:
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
    if len(p) < 2:
        return np.zeros(0)
    return np.linalg.eigvals(np.concatenate([-p[None, 1:] / p[0], np.eye(len(p) - 2, len(p) - 1, dtype=p.dtype)]))
