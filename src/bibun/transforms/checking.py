"""Checking derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun import dialect
from bibun.autodiff.boundaries import fresh_derivative, is_numeric
from bibun.autodiff.graph import leaves
from bibun.autodiff.reverse import linearize
from bibun.autodiff.variable import Variable
from bibun.ops.complex_parts import join
from bibun.ops.operands import without_derivatives
from bibun.ops.primitive import Value, is_complex, type_of
from bibun.ops.random import random
from bibun.transforms.arguments import FlatFunction, Partition
from bibun.trees import flatten, paths


class GradientError(AssertionError, RuntimeError):
    """A derivative disagrees with finite differences."""


def gradcheck(
    fun: Callable[..., Any],
    *inputs: Any,
    order: int = 1,
    eps: float = 1e-6,
    atol: float = 1e-7,
    rtol: float = 1e-4,
    raise_exception: bool = True,
) -> bool:
    """Compare the derivatives of `fun(*inputs)`, up to `order`, with central differences in float64.

    The inputs may also be given as one tuple. Every float array among them is checked. It returns True if all agree;
    otherwise it raises an error that names the worst entry or, without `raise_exception`, returns False. A complex
    array counts as a real one with a first axis over its two parts.
    """
    if len(inputs) == 1 and type(inputs[0]) is tuple:
        inputs = inputs[0]
    tree = Partition(inputs, lambda x: is_numeric(x) and type_of(x).dtype.kind in "fc")
    if not tree.chosen or order < 1:
        raise ValueError("gradcheck needs at least one float input, and an order of at least 1: gradcheck(f, x).")
    names = [name for name, flag in zip(paths(tree.structure, "inputs"), tree.flags, strict=True) if flag]
    are_complex = list(map(is_complex, tree.chosen))
    arrays = [np.array(_in_parts(without_derivatives(x)), np.float64) for x in tree.chosen]

    def on_parts(floats: Sequence[Value]) -> Any:
        values = [join(x[0], x[1]) if flag else x for x, flag in zip(floats, are_complex, strict=True)]
        return dialect.call(fun, *tree.rebuild(values))

    flat = FlatFunction(on_parts, flatten(arrays)[1], False, "gradcheck")
    draws = random.state_dict()
    _refuse_bypass(flat(*map(Variable.wrap, map(np.copy, arrays))), tree.chosen, names)

    def same_draws(*values: Value) -> list[Value]:
        random.load_state_dict(draws)
        return list(map(_in_parts, flat(*values)))

    function: Callable[..., list[Value]] = same_draws
    for current in range(1, order + 1):
        problem = _disagreement(function, arrays, names, eps, atol, rtol)
        if problem is not None:
            if raise_exception:
                raise GradientError(problem if current == 1 else f"at order {current}, {problem}")
            return False
        function = _weighted_gradient(function, current)
    return True


def _in_parts(x: Value) -> Value:
    return np.stack([np.real(x), np.imag(x)]) if is_complex(x) else x


def _refuse_bypass(results: Sequence[Value], inputs: Sequence[Value], names: Sequence[str]) -> None:
    """A function that captures an input, rather than taking it, would pass with zeros on both sides."""
    reached = leaves(y._node for y in results if isinstance(y, Variable) and y._node is not None)
    for x, name in zip(inputs, names, strict=True):
        if isinstance(x, Variable) and x._node in reached:
            raise ValueError(
                f"the function reads {name} from outside, but gradcheck varies only the copy that it passes in. "
                "Compute the result from the function's arguments."
            )


def _disagreement(
    function: Callable[..., list[Value]],
    arrays: list[np.ndarray],
    names: list[str],
    eps: float,
    atol: float,
    rtol: float,
) -> str | None:
    results, pull = linearize(function, arrays)
    results = list(map(without_derivatives, results))
    rows = []
    for position, y in enumerate(results):
        for element in np.ndindex(y.shape):
            seed = np.zeros(y.shape, y.dtype)
            seed[element] = 1
            gradients = pull(
                [seed if other == position and y.dtype.kind == "f" else None for other in range(len(results))]
            )
            rows.append((position, element, _joined(list(map(fresh_derivative, gradients, arrays)))))
    if not rows:
        return None
    found, column = np.stack([row for _, _, row in rows]), 0
    for index, x in enumerate(arrays):
        for element in np.ndindex(x.shape):
            step = eps * max(1.0, abs(float(x[element])))
            above, below = (_joined(function(*_moved(arrays, index, element, each))) for each in (step, -step))
            expected = (above - below) / (2 * step)
            # A difference of two large values is only as exact as they are.
            noise = 8 * np.finfo(np.float64).eps * np.maximum(abs(above), abs(below)) / step
            excess = np.nan_to_num(abs(found[:, column] - expected) - atol - rtol * abs(expected) - noise, nan=np.inf)
            if excess[worst := int(np.argmax(excess))] > 0:
                position, at, _ = rows[worst]
                return (
                    f"the derivative of output {position}{_index(at)} in {names[index]}{_index(element)} is "
                    f"{found[worst, column]:.8g}, but a central difference gives {expected[worst]:.8g}. Check the "
                    "rule, and that the function is smooth there and computes in float64."
                )
            column += 1
    return None


def _weighted_gradient(function: Callable[..., list[Value]], seed: int) -> Callable[..., list[Value]]:
    """The gradient of a fixed random combination of the results, whose derivatives are those of the next order."""

    def gradient(*values: Value) -> list[Value]:
        results, pull = linearize(function, values)
        generator = np.random.default_rng(seed)
        return list(map(fresh_derivative, pull([generator.uniform(0.5, 1.5, y.shape) for y in results]), values))

    return gradient


def _moved(arrays: list[np.ndarray], index: int, element: tuple[int, ...], step: float) -> list[Variable]:
    # As Variables, because the function may use what only they have, such as `.data`.
    copies = [x.copy() for x in arrays]
    copies[index][element] += step
    return [Variable.wrap(x) for x in copies]


def _joined(arrays: Sequence[Value]) -> np.ndarray:
    return np.concatenate([np.ravel(without_derivatives(x)) for x in arrays], dtype=np.float64)


def _index(element: tuple[int, ...]) -> str:
    return str(list(element)) if element else ""
