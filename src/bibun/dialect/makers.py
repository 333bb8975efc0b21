"""The rows that only eager transforms need: functions that make arrays, or write into them.

`compile` sees every write for itself. Here a new array is made `promotable` in case one follows.
"""

from typing import Any

import numpy as np

from bibun.dialect.arrays import CONVERSIONS
from bibun.dialect.promotion import Promotable, awaits_writes, is_data, promotable, promote_for
from bibun.dialect.table import ROWS, Function, replacement, wrappers_in
from bibun.ops.operands import resolved
from bibun.ops.primitive import Wrapper


def _making(callee: Function) -> Function:
    function, converts = replacement(callee) or callee, callee in CONVERSIONS

    def make(*args: Any, **kwargs: Any) -> Any:
        if "like" in kwargs and not isinstance(resolved(kwargs["like"]), Wrapper):
            del kwargs["like"]  # NumPy refuses a Python number there.
        if converts and args and type(args[0]) is Promotable:
            made = callee(*args, **kwargs)
            return args[0] if np.may_share_memory(made, args[0]) and made.shape == args[0].shape else promotable(made)
        if converts and _only_data(args) and not awaits_writes(args[0]):
            return callee(*args, **kwargs)
        made = (callee if callee is np.array and _only_data(args) else function)(*args, **kwargs)
        if type(made) is np.ndarray and not made.flags.owndata:
            return made
        return made if any(made is resolved(x) for x in (*args, *kwargs.values())) else promotable(made)

    return make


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


_CREATIONS = (np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.array, np.copy, np.astype, *CONVERSIONS)
_LIKES = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
_COPIES = (np.ndarray.copy, np.ndarray.astype, np.ndarray.flatten)
_WRITES = (np.ndarray.fill, np.fill_diagonal, np.put_along_axis, np.putmask)

MAKERS: dict[Any, Function] = {
    **{row.callee: _on_data_itself(row.callee, row.replacement) for row in ROWS.values() if row.gives_number},
    **{callee: _making(callee) for callee in (*_CREATIONS, *_LIKES, *_COPIES)},
    **{callee: _writing(callee) for callee in _WRITES},
}
