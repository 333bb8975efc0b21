"""`np.einsum`, as a sequence of contractions of two arrays."""

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.ops.contraction import contract
from bibun.ops.functions.taking import diagonal
from bibun.ops.layouts import laid_out_by, on_corners
from bibun.ops.operands import array_operand, numeric_dtype
from bibun.ops.primitive import Value
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype, as_order, as_shape, reduce_sum, spread_to

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@implements(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Value:
    """The order of the products is always chosen, whatever `optimize` says."""
    subscripts, *given = operands if isinstance(operands[0], str) else _from_sublists(operands)
    arrays = [array_operand(x) for x in given]
    terms, out = _parse(subscripts, arrays)
    rule, sources = on_corners(functools.partial(np.einsum, subscripts)), tuple(arrays)
    common = np.result_type(*(x.dtype for x in arrays))
    if dtype is not None and not np.can_cast(common, dtype):
        raise TypeError(f"np.einsum cannot compute {common} operands in {np.dtype(dtype)}; convert them with astype.")
    arrays = [as_dtype(x, common if dtype is None else numeric_dtype(dtype)) for x in arrays]
    for at, term in enumerate(terms):
        while repeated := next((letter for letter in term if term.count(letter) > 1), None):
            first, last = term.index(repeated), term.rindex(repeated)
            if arrays[at].shape[first] != arrays[at].shape[last]:
                raise ValueError(f"np.einsum repeats {repeated!r} on axes that differ in shape {arrays[at].shape}.")
            arrays[at] = diagonal(arrays[at], 0, first, last)
            terms[at] = term = term[:first] + term[first + 1 : last] + term[last + 1 :] + repeated
    if len(arrays) == 1 and len(terms[0]) == len(out) > 0:
        return np.transpose(arrays[0], [terms[0].index(letter) for letter in out])  # A view, as in NumPy.
    result = contract_all(arrays, terms, out)
    return result[()] if result is arrays[0] else laid_out_by(result, rule, *sources)


def _from_sublists(operands: Sequence[Any]) -> list[Any]:
    def spell(sublist: Any) -> str:
        return "".join("..." if item is ... else _LETTERS[item] for item in sublist)

    subscripts = ",".join(map(spell, operands[1::2])) + (f"->{spell(operands[-1])}" if len(operands) % 2 else "")
    return [subscripts, *operands[: len(operands) - 1 : 2]]


def _parse(subscripts: str, arrays: Sequence[Value]) -> tuple[list[str], str]:
    """A letter for each axis of each operand and of the result."""
    inputs, arrow, out = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")

    def mismatch() -> ValueError:
        return ValueError(f"np.einsum's subscripts {subscripts!r} do not fit shapes {[x.shape for x in arrays]}.")

    if len(terms) != len(arrays):
        raise mismatch()
    unnamed = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, arrays, strict=True)]
    spare = "".join(letter for letter in _LETTERS if letter not in subscripts)[: max(unnamed)]
    terms = [term.replace("...", spare[len(spare) - n :], 1) for term, n in zip(terms, unnamed, strict=True)]
    if not arrow:
        out = "..." + "".join(sorted(letter for letter in _LETTERS if inputs.count(letter) == 1))
    out, used = out.replace("...", spare, 1), set("".join(terms))
    if (
        list(map(len, terms)) != [x.ndim for x in arrays]
        or not set(spare) <= set(out) <= used <= set(_LETTERS)
        or len(set(out)) < len(out)
    ):
        raise mismatch()
    return terms, out


def contract_all(arrays: Sequence[Value], terms: Sequence[str], out: str) -> Value:
    """Multiply arrays whose axes `terms` name, and sum over the letters that `out` lacks."""
    lengths: dict[str, int] = {}
    for x, term in zip(arrays, terms, strict=True):
        for letter, n in zip(term, x.shape, strict=True):
            if lengths.get(letter, 1) == 1:
                lengths[letter] = n
            elif n not in (1, lengths[letter]):
                shapes = " and ".join(str(x.shape) for x in arrays)
                raise ValueError(f"in a product of shapes {shapes}, {letter!r} is both {lengths[letter]} and {n} long.")

    def size(letters: Any) -> int:
        return math.prod(lengths[letter] for letter in letters)

    def remaining(*chosen: int) -> str:
        """The letters of these factors that the others or the result still need."""
        needed = out + "".join(term for at, (_, term) in enumerate(factors) if at not in chosen)
        return "".join(letter for letter in dict.fromkeys("".join(factors[at][1] for at in chosen)) if letter in needed)

    def cost(pair: tuple[int, int]) -> tuple[int, ...]:
        left, right = factors[pair[0]][1], factors[pair[1]][1]
        return (not set(left) & set(right), size(remaining(*pair)) - size(left) - size(right), size(set(left + right)))

    factors = [
        (spread_to(x, tuple(lengths[letter] for letter in term)), term) for x, term in zip(arrays, terms, strict=True)
    ]
    for at, (x, term) in enumerate(factors):
        kept = remaining(at)
        if kept != term:
            axes = tuple(axis for axis, letter in enumerate(term) if letter not in kept)
            factors[at] = (reduce_sum(x, axes=axes, keepdims=False), kept)
    while len(factors) > 1:
        # Greedily, the product that shrinks the data most.
        pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        kept = remaining(*pair) if len(factors) > 2 else out
        (b, right), (a, left) = factors.pop(pair[1]), factors.pop(pair[0])
        if len(kept) < len(set(left + right)):
            factors.append((contract(a, b, labels=(left, right, kept)), kept))
        else:
            factors.append((_aligned(a, left, kept) * _aligned(b, right, kept), kept))
    return _aligned(*factors[0], out)


def _aligned(x: Value, term: str, out: str) -> Value:
    """`x` with its axes where `out` has them, ready to broadcast."""
    moved = as_order(x, [term.index(letter) for letter in out if letter in term])
    return as_shape(moved, tuple(x.shape[term.index(letter)] if letter in term else 1 for letter in out))
