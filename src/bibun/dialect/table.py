"""The dialect's table: for each callee that would not hand bibun's arrays to bibun, a function that does."""

import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from bibun.ops.operands import resolved
from bibun.ops.primitive import Wrapper
from bibun.ops.registry import LOADERS

Function = Callable[..., Any]

_NUMBERS = frozenset([float, int, bool, complex])


class Row(NamedTuple):
    callee: Function
    """Held so that its id stays its own."""
    replacement: Function
    gives_number: bool
    dispatches: bool
    """The callee itself sees to bibun's arrays, unless they are in lists."""
    implementation: Function | None = None
    """For another library's callee: what `compile` calls, making the replacement's other choices itself."""
    is_followed: bool = False
    """The implementation reads more than its arguments' values, and so gets every call, and is interpreted."""


class StandIn:
    """It takes the place of another library's object, such as a sparse matrix, in order to hold bibun's arrays.

    `compile` exchanges it for the library's own where it leaves the function, or goes to an unknown one.
    """

    def library_class(self) -> type:
        """The class that `isinstance` takes it for."""
        return type(self)

    def restored(self) -> Any:
        """The library's own object; or itself, if that would lose a derivative."""
        raise NotImplementedError

    def resume(self, restored: Any) -> None:
        """Take over the changes that a call has made to that object."""


ROWS: dict[int, Row] = {}
"""By the callee's id, since a user's callable may be unhashable or define `==`."""


def replacement(callee: Any) -> Function | None:
    """What to call in place of `callee`, with the same arguments. Without bibun's arrays, it just calls `callee`.

    A method written in C is listed unbound, as `np.ndarray.dot`.
    """
    row = ROWS.get(id(callee))
    return None if row is None else row.replacement


def library_row(callee: Any) -> Row | None:
    """The row of another library's function or class. The rows of its subpackage are added when that is first met."""
    kind = type(callee)
    # SciPy's FFTs are instances of a class in C. Any other object's attributes might run its own code.
    if kind is FunctionType or issubclass(kind, type) or kind.__module__ == "uarray":
        _load_rows(str(callee.__module__))
    if kind is FunctionType and type(ufunc := vars(callee).get("__wrapped__")) is np.ufunc and _is_scipys(callee):
        ROWS[id(callee)] = Row(callee, ufunc, False, False, ufunc)
    row = ROWS.get(id(callee))
    return row if row is not None and row.implementation is not None else None


def _is_scipys(function: FunctionType) -> bool:
    """SCIPY_ARRAY_API wraps each ufunc in a function, which would refuse bibun's arrays beside NumPy's."""
    return str(function.__globals__.get("__name__")).startswith("scipy.special")


def operator_row(owner: Any, name: str) -> Row | None:
    """The row of an operator's method, where another library's object is an operand, such as a sparse matrix."""
    kind = type(owner)
    return library_row(getattr(kind, name, None)) if str(kind.__module__).partition(".")[0] in LOADERS else None


@functools.cache
def _load_rows(module: str) -> None:
    library, subpackage, *_ = f"{module}.".split(".")
    if library in LOADERS:
        LOADERS[library](subpackage)


def gives_number(callee: Any) -> bool:
    """Whether `callee` itself returns Python numbers, which are weak in promotion, rather than NumPy's."""
    row = ROWS.get(id(callee))
    return row is not None and row.gives_number


def register(callee: Function, implementation: Function, *, gives_number: bool = False) -> None:
    """Add a row. `implementation` gets the calls that have bibun's arrays among their arguments, or in lists there."""

    def replaced(*args: Any, **kwargs: Any) -> Any:
        if wrappers_in(args) or (kwargs and wrappers_in(kwargs.values())):
            return implementation(*map(resolved, args), **kwargs)
        return callee(*args, **kwargs)

    register_replacement(callee, replaced, gives_number=gives_number)


def register_replacement(
    callee: Function, replaced: Function, *, gives_number: bool = False, dispatches: bool = False
) -> None:
    """Add a row whose function gets every call, and itself leaves the plain ones to `callee`."""
    ROWS[id(callee)] = Row(callee, replaced, gives_number, dispatches)


def wrappers_in(items: Iterable[Any]) -> list[Any]:
    """bibun's arrays among the items, and in lists and tuples there."""
    found = []
    for item in items:
        if isinstance(item, (list, tuple)):
            found += [] if _NUMBERS.issuperset(map(type, item)) else wrappers_in(item)
        elif type(item) not in _NUMBERS and isinstance(item := resolved(item), Wrapper):
            found.append(item)
    return found


def innermost_in(items: Iterable[Any]) -> Any:
    """The array with the highest level, which is the one to interpret a call on them all."""
    return max(wrappers_in(items), key=lambda each: each.level)
