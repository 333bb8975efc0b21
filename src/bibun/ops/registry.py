"""Which of NumPy's functions and ufuncs are supported, and by what."""

from collections.abc import Callable
from typing import Any, TypeVar

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

UFUNCS: dict[str, Callable[..., Any]] = {}
"""By name, so that SciPy's can be listed without importing SciPy."""

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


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
