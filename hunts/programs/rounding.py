"""Which differences are rounding: those that the eager program shows against itself when it is rounded otherwise.

A result may differ in its last bits. Beyond that, the program is run again with the last bits of its inputs disturbed,
then those of its values, then those of its primitives' results. An element may differ by a small multiple of how far it
moves, and no further.
"""

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from bibun.ops import elementwise
from bibun.ops.contraction import contract
from bibun.ops.shaping import cast, reduce_sum
from hunts.programs.running import data, surroundings

LAST_BITS = 4
"""In units in the last place."""
_MARGIN = 8
"""A few disturbed runs do not find the worst case."""
_TRIALS = ["inputs"] * 6 + ["values"] * 20 + ["primitives"] * 20 + ["zeros"] * 12
_INEXACT = [cast, reduce_sum, contract, elementwise.exp, elementwise.log, elementwise.tanh, elementwise.power]
"""Primitives whose rounding can grow unseen, within one function or in a backward pass."""

Arrays = dict[str, np.ndarray]
Run = Callable[[str, dict[str, Any]], Arrays]


def unexplained(got: np.ndarray, expected: np.ndarray, allowed: Any = 0.0) -> np.ndarray:
    """The elements that differ by more than their last bits and what is `allowed`."""
    if expected.dtype.kind == "f":
        limits = np.finfo(expected.dtype)
        # Below the normal numbers, the last bit is as large as the smallest subnormal.
        allowed = (
            allowed
            + LAST_BITS * limits.eps * np.nan_to_num(abs(expected), posinf=0)
            + LAST_BITS * float(limits.smallest_subnormal)
        )
    return _distance(got, expected) > allowed


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gap = np.nan_to_num(abs(a.astype(float) - b.astype(float)), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | ((a != a) & (b != b)), 0, np.maximum(gap, np.finfo(float).tiny))


class _Rounding(ast.NodeTransformer):
    """Passes through `rounded` each new value that is named, and each that is resized or converted."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.targets[0], "id", "").rstrip("0123456789") == "t":
            node.value = ast.Call(ast.Name("rounded"), [node.value], [])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "attr", "")
        is_new = name == "resize" or (name == "astype" and isinstance(node.args[0], ast.Constant))
        return ast.Call(ast.Name("rounded"), [node], []) if is_new else node


def _disturbed(run: Run, source: str, trial: int, kind: str) -> Arrays:
    rng = np.random.default_rng(trial)

    def shaken(*arguments: Any) -> np.ndarray:
        x = data(*arguments)
        if x.dtype.kind == "f":  # The change depends on the value alone, so ties stay ties.
            x *= 1 + LAST_BITS * np.finfo(x.dtype).eps * np.sin(np.nan_to_num(abs(x), posinf=0) * (1e4 + trial) + trial)
        return x

    def uniform(shape: Any) -> Any:
        """Called from C, where `vmap` does not see it. Here its examples may share their numbers."""
        return operator.methodcaller("uniform", -1, 1, shape)(rng)

    def rounded(x: Any) -> Any:
        if x.dtype.kind != "f":
            return x
        if kind == "zeros":
            return x + 0.0 if uniform(()) < 0 else -(0.0 - x)
        shape = x.shape if trial % 2 else ()
        return x * np.asarray(1 + LAST_BITS * np.finfo(x.dtype).eps * uniform(shape), x.dtype)

    if kind != "inputs":
        source = ast.unparse(_Rounding().visit(ast.parse(source)))
    with contextlib.ExitStack() as stack:
        for primitive in _INEXACT if kind == "primitives" else ():
            stack.enter_context(mock.patch.object(primitive, "evaluate", _then(primitive.evaluate, rounded)))
        return run(source, surroundings() | {"data": shaken, "rounded": rounded})


def _then(first: Callable[..., Any], second: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *operands, **params: second(first(*operands, **params))


def allowances(source: str, run: Run, expected: Arrays) -> Iterator[tuple[str, Arrays]]:
    """After each disturbed run, what it disturbed and how far each element may differ, given all the runs so far."""
    allowed = {name: np.zeros(x.shape) for name, x in expected.items()}
    for trial, kind in enumerate(_TRIALS):
        moved = _disturbed(run, source, trial, kind)
        for name, x in expected.items():
            is_alike = name in moved and moved[name].shape == x.shape
            allowed[name] = np.maximum(allowed[name], _MARGIN * _distance(moved[name], x) if is_alike else np.inf)
        yield kind, allowed
