"""A user's function as one of a flat list of named arrays."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops.operands import without_derivatives
from bibun.ops.primitive import Wrapper
from bibun.trees import Structure, flatten, paths, unflatten


class Signature:
    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...]) -> None:
        if not callable(function):
            raise TypeError(f"export takes a function or a model, but got a {type(function).__name__}.")
        if type(examples) is not tuple:
            raise TypeError(
                f"examples is a tuple of the function's arguments, such as (x,), but got a {type(examples).__name__}."
            )
        self.name = getattr(function, "__name__", type(function).__name__)
        leaves, structure = flatten(examples)
        places = [at for at, x in enumerate(leaves) if isinstance(x, np.ndarray | np.generic | Wrapper)]
        if examples and not places:
            raise TypeError(
                "no example is a NumPy array or scalar, so the file would have no input. Convert them with np.asarray."
            )
        roots = zip(structure.children, _parameters(function, len(examples)), strict=True)
        found = [path for child, root in roots for path in paths(child, root)]
        self.names = [found[at] for at in places]
        self.arrays = [_plain(leaves[at], found[at]) for at in places]
        self.call = _flat(function, leaves, structure, places)


def _flat(function: Callable[..., Any], examples: list[Any], tree: Structure, places: list[int]) -> Callable[..., Any]:
    """It runs under the interpreter. `places` are those of the arrays among the examples' leaves."""

    def call(*arrays: Any) -> Any:
        leaves = list(examples)
        for at, array in zip(places, arrays, strict=True):
            like = leaves[at]
            leaves[at] = Variable(array, requires_grad=like.requires_grad) if isinstance(like, Variable) else array
        return function(*unflatten(tree, leaves))

    return call


def identifiers(paths: Iterable[str]) -> list[str]:
    """ONNX asks for names as in C, so `params['w'][0]` becomes `params_w_0`. No two are the same."""
    found: dict[str, None] = {}
    for path in paths:
        name = re.sub("^_", "x_", "_".join(re.findall(r"\w+", path)))  # The graph's own names begin so.
        while name in found:
            name += "_"
        found[name] = None
    return list(found)


def _parameters(function: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [names[at] if at < len(names) else f"x{at}" for at in range(count)]


def _plain(example: Any, path: str) -> np.ndarray:
    """A copy, since two inputs of the file are two arrays even if their examples are one."""
    array = np.array(without_derivatives(example), order="C", subok=True)
    if type(array) not in (np.ndarray, np.memmap) or array.dtype.kind not in "biuf":
        raise TypeError(
            f"{path} is of type {type(array).__name__} and dtype {array.dtype}, but an input of ONNX is a "
            "plain array of real numbers. Pass a complex array as its two parts."
        )
    return np.asarray(array, array.dtype.newbyteorder("="))
