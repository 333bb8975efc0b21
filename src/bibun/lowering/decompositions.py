"""Small factorings and sorts in terms of primitives that have kernels, for loops that would otherwise call a library.

Each entry of a matrix is an array over the stack, so a stack of them is vectorised. Rows are exchanged by selection.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops import factorings, sequences
from bibun.ops.gathering import INDEX, require, scatter
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.ops.shaping import as_dtype
from bibun.tape.tape import Node, Tape
from bibun.tape.tracing import record

_LARGEST_MATRIX = 6
_LONGEST_SORT = 192
"""Up to this length, comparing all pairs in vectors is as fast as merging."""
_DOUBLE = np.dtype(np.float64)


def decomposed(node: Node, types: Sequence[ArrayType]) -> Tape | None:
    """A tape with the node's operands and results, if the node is one of these and small."""
    if (function := _DECOMPOSITIONS.get(node.primitive)) is None or not all(kind.size for kind in types):
        return None
    if node.primitive is sequences.argsort:
        length, kind = types[0].shape[node.params["axis"]], node.params["kind"]
        if length > _LONGEST_SORT or kind not in ("stable", "mergesort") or types[0].dtype.char == "e":
            return None
    elif node.primitive is sequences.sort:
        if types[0].shape[-1] > _LONGEST_SORT or types[0].dtype.char == "e":
            return None
    elif types[0].shape[-1] > _LARGEST_MATRIX:
        return None
    tape, _ = record(functools.partial(function, **node.params), types)
    return Tape(tuple(each._replace(site=node.site) for each in tape.nodes), tape.inputs, tape.outputs)


def _in_doubles(function: Callable[..., Sequence[Value]]) -> Callable[..., list[Value]]:
    """NumPy's solvers work in double precision. The function gets the first matrix as a list of lists of entries."""

    def converting(a: Value, *others: Value, **params: Any) -> list[Value]:
        wide, size = as_dtype(a, _DOUBLE), range(a.shape[-1])
        rows = [[wide[..., i, j] for j in size] for i in size]
        return [as_dtype(x, a.dtype) for x in function(rows, *(as_dtype(b, _DOUBLE) for b in others), **params)]

    return converting


def _eliminate(rows: list[list[Value]], sides: list[Value]) -> Value:
    """Make the rows upper triangular, with partial pivoting, and the right-hand `sides` follow. Gives the parity."""
    is_odd: Value = False
    for k, top in enumerate(rows):
        for i in range(k + 1, len(rows)):
            is_larger = np.abs(rows[i][k]) > np.abs(top[k])
            is_odd = is_odd ^ is_larger
            for j in range(k, len(rows)):
                top[j], rows[i][j] = np.where(is_larger, rows[i][j], top[j]), np.where(is_larger, top[j], rows[i][j])
            if sides:
                swaps = is_larger[..., None]
                sides[k], sides[i] = np.where(swaps, sides[i], sides[k]), np.where(swaps, sides[k], sides[i])
        for i in range(k + 1, len(rows)):
            factor = rows[i][k] / np.where(top[k] == 0, 1, top[k])
            rows[i][k + 1 :] = [own - factor * other for own, other in zip(rows[i][k + 1 :], top[k + 1 :], strict=True)]
            if sides:
                sides[i] = sides[i] - factor[..., None] * sides[k]
    return is_odd


def _substitute(rows: list[list[Value]], sides: list[Value], order: Sequence[int]) -> list[Value]:
    _require_all([row[k] != 0 for k, row in enumerate(rows)], "Singular matrix")
    for done, k in enumerate(order):
        for j in order[:done]:
            sides[k] = sides[k] - rows[k][j][..., None] * sides[j]
        sides[k] = sides[k] / rows[k][k][..., None]
    return [np.stack(sides, -2)]


def _require_all(conditions: list[Value], message: str) -> None:
    require(functools.reduce(np.logical_and, conditions), message, np.linalg.LinAlgError)


def _solve(rows: list[list[Value]], b: Value) -> list[Value]:
    sides = [b[..., i, :] for i in range(len(rows))]
    _eliminate(rows, sides)
    return _substitute(rows, sides, range(len(rows))[::-1])


def _solve_triangular(rows: list[list[Value]], b: Value, lower: bool) -> list[Value]:
    return _substitute(rows, [b[..., i, :] for i in range(len(rows))], range(len(rows))[:: 1 if lower else -1])


def _cholesky(rows: list[list[Value]]) -> list[Value]:
    conditions, zero = [], np.zeros(rows[0][0].shape)
    for i, row in enumerate(rows):
        for j in range(i + 1):
            rest = functools.reduce(np.subtract, [row[k] * rows[j][k] for k in range(j)], row[j])
            row[j] = np.sqrt(rest) if i == j else rest / rows[j][j]
        conditions.append(~(rest <= 0))
        row[i + 1 :] = [zero] * (len(rows) - i - 1)
    _require_all(conditions, "Matrix is not positive definite")
    return [np.stack([entry for row in rows for entry in row], -1).reshape(*zero.shape, len(rows), len(rows))]


def signed_logarithm(diagonal: Value, is_odd: Value) -> list[Value]:
    """`slogdet`, given the diagonal of an LU factoring and the parity of its exchanges."""
    is_singular, is_negative = np.any(diagonal == 0, -1), is_odd ^ (np.sum(diagonal < 0, -1) & 1 == 1)
    sign = np.where(is_singular, 0.0, np.where(is_negative, -1.0, 1.0))
    return [sign, np.where(is_singular, -np.inf, np.sum(np.log(np.abs(diagonal)), -1))]


def determinant(sign: Value, logarithm: Value) -> list[Value]:
    """NumPy goes this way too, so that a product of many entries does not overflow on the way."""
    return [sign * np.exp(logarithm)]


def _slogdet(rows: list[list[Value]]) -> list[Value]:
    is_odd = _eliminate(rows, [])
    return signed_logarithm(np.stack([row[k] for k, row in enumerate(rows)], -1), is_odd)


def _argsort(x: Value, axis: int, kind: str) -> list[Value]:
    x = np.moveaxis(x, axis, -1)
    return [np.moveaxis(_by_rank(x, np.broadcast_to(np.arange(x.shape[-1], dtype=INDEX), x.shape)), -1, axis)]


def _by_rank(x: Value, values: Value) -> Value:
    """An element's rank is the number of those that come before it, with NaN last and ties in their order."""
    places = np.arange(x.shape[-1], dtype=INDEX)
    own, other = x[..., None], x[..., None, :]
    is_less, is_more = (
        (other < own) | ((own != own) & (other == other)),
        (own < other) | ((other != other) & (own == own)),
    )
    ranks = np.sum(is_less | (~is_more & (places < places[:, None])), -1)
    starts = np.arange(math.prod(x.shape[:-1]), dtype=INDEX).reshape(*x.shape[:-1], 1) * len(places)
    return scatter(np.zeros(x.size, values.dtype), ranks + starts, values, add=False).reshape(x.shape)


_DECOMPOSITIONS: dict[Primitive, Callable[..., list[Value]]] = {
    factorings.solve: _in_doubles(_solve),
    factorings.solve_triangular: _in_doubles(_solve_triangular),
    factorings.cholesky: _in_doubles(_cholesky),
    factorings.slogdet: _in_doubles(_slogdet),
    factorings.det: _in_doubles(lambda rows: determinant(*_slogdet(rows))),
    sequences.argsort: _argsort,
    sequences.sort: lambda x, kind: [_by_rank(x, x)],
}
