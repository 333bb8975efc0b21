"""What a problem of this benchmark is, and the table of them."""

import runpy
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple


class Problem(NamedTuple):
    loss: Callable
    """Plain NumPy and SciPy code. It gives one real number, which is differentiated in the first argument."""
    on_jax: Callable[[], Callable]
    """Imports JAX, and gives the same function as its users would write it."""
    arguments: Callable[[Any], tuple]
    """The arrays for a size."""
    small: Any
    large: Any


PROBLEMS: dict[str, Problem] = {}


def example(name: str, **replaced: Any) -> SimpleNamespace:
    """The names of a program in examples/. Its functions see the `replaced` globals, such as another `np`."""
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")) | replaced
    own = {key: x for key, x in names.items() if type(x) is FunctionType and x.__module__ == names["__name__"]}
    names |= {key: FunctionType(x.__code__, names, key, x.__defaults__) for key, x in own.items()}
    return SimpleNamespace(**names)
