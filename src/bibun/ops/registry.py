"""Which of NumPy's functions and ufuncs are supported, and by what."""

from collections.abc import Callable
from typing import Any, TypeVar

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

UFUNCS: dict[str, Callable[..., Any]] = {}
"""By name, so that SciPy's can be listed without importing SciPy."""

SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {}
"""Those that `bibun.scipy.special` adds, which is loaded when one that is not in `UFUNCS` is first met."""

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
MAKERS: set[Callable[..., Any]] = set()

LOADERS: dict[str, Callable[[str], Any]] = {}
"""By another library's name, a function that imports bibun's counterpart of one of its subpackages, if it has one."""


def implements(*functions: Callable[..., Any]) -> Callable[[Implementation], Implementation]:
    """Declare a function as the meaning of these NumPy functions or ufuncs for bibun's arrays."""

    def register(implementation: Implementation) -> Implementation:
        for function in functions:
            if hasattr(function, "nin"):
                UFUNCS[function.__name__] = implementation
            else:
                FUNCTIONS[function] = implementation
        return implementation

    return register


def implements_maker(*functions: Callable[..., Any]) -> Callable[[Implementation], Implementation]:
    """Declare the meaning of functions that dispatch on `like=`, which becomes the first argument."""
    MAKERS.update(functions)
    return implements(*functions)


class Unsupported(TypeError):
    """NumPy can do it, but bibun's arrays cannot."""


def unsupported(name: str) -> Unsupported:
    return Unsupported(
        f"bibun does not support {name}. Write it with supported functions, or as a bb.Function; "
        "where no gradient is needed, call it on plain data."
    )
