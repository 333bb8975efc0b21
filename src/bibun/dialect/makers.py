"""The rows that only eager transforms need: functions that make arrays, or write into them.

`compile` sees every write for itself. Here a new array is made `promotable` in case one follows.
"""

from typing import Any

import numpy as np

from bibun.dialect import scalars  # noqa: F401  Its rows are wrapped below.
from bibun.dialect.arrays import CONVERSIONS
from bibun.dialect.promotion import Promotable, awaits_writes, is_data, promotable, promote_for
from bibun.dialect.table import ROWS, Function, replacement, wrappers_in
from bibun.ops.operands import proxy_among, resolved
from bibun.ops.primitive import Wrapper


def _creating(callee: Function) -> Function:
    """For a function whose result is always new."""
    function = replacement(callee) or callee

    def create(*args: Any, **kwargs: Any) -> Any:
        return promotable(function(*args, **(kwargs and without_plain_like(kwargs))))

    return create


def _converting(callee: Function) -> Function:
    """For one that may return its first argument, or a view of that. A constant becomes plain, as it does outside."""
    function, copies = replacement(callee) or callee, callee is np.array

    def convert(*args: Any, **kwargs: Any) -> Any:
        kwargs = kwargs and without_plain_like(kwargs)
        given, found = resolved(args[0]) if args else None, wrappers_in(args)
        if found and (proxy := proxy_among(args)) is not None:
            return proxy.pass_to(callee, args, kwargs)
        is_plain = all(map(is_data, found)) and (copies or not awaits_writes(given))
        made = (callee if args and is_plain else function)(*args, **kwargs)
        if made is given or (found and is_plain and not copies):
            return made
        if type(made) is np.ndarray and not made.flags.owndata:
            is_same = type(given) is Promotable and made.__array_interface__ == given.__array_interface__
            return given if is_same else made
        return promotable(made)

    return convert


def without_plain_like(kwargs: dict[str, Any]) -> dict[str, Any]:
    """NumPy refuses a Python number as `like`, which is what a function gets when it is not being differentiated."""
    return {name: x for name, x in kwargs.items() if name != "like" or isinstance(resolved(x), Wrapper)}


def _writing(callee: Function) -> Function:
    def write(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        promote_for(array, *args, *kwargs.values())
        array = resolved(array)
        if callee is np.ndarray.fill:
            return array.fill(*args, **kwargs)
        return callee(array, *args, **kwargs)

    return write


def _on_data_itself(callee: Function, replaced: Function) -> Function:
    """`float(v.detach())` is how users take a value out of a transform, so it gives a real Python number."""
    return lambda *args, **kwargs: (callee if _only_data(args) else replaced)(*args, **kwargs)


def _only_data(args: tuple[Any, ...]) -> bool:
    found = wrappers_in(args)
    return bool(found) and all(map(is_data, found))


_CREATIONS = (
    *(np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like, np.full_like),
    *(np.eye, np.identity, np.copy, np.ndarray.copy, np.ndarray.flatten),
)
_WRITES = (np.ndarray.fill, np.fill_diagonal, np.put_along_axis, np.putmask)

MAKERS: dict[Any, Function] = {
    **{row.callee: _on_data_itself(row.callee, row.replacement) for row in ROWS.values() if row.gives_number},
    **{callee: _creating(callee) for callee in _CREATIONS},
    **{callee: _converting(callee) for callee in (np.array, np.astype, np.ndarray.astype, *CONVERSIONS)},
    **{callee: _writing(callee) for callee in _WRITES},
}
