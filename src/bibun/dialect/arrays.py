"""NumPy's rows: conversions, which never dispatch, and arguments in which NumPy does not look for other array types."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bibun.dialect.table import Function, innermost_in, register, register_replacement, wrappers_in
from bibun.ops import shaping
from bibun.ops.functions.calls import call_function
from bibun.ops.functions.indexing import get_item
from bibun.ops.functions.polynomials import Poly1d
from bibun.ops.operands import Proxy, array_operand, operand, proxy_among
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import FUNCTIONS, MAKERS, UFUNCS, unsupported
from bibun.ops.shaping import as_dtype, broadcast, cast
from bibun.ops.views import view

CONVERSIONS = (np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
"""They return their argument itself where they can."""

_GIVE_BOOLS = (np.allclose, np.array_equal, np.array_equiv)
_TAKE_SEQUENCES = (
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block),
    *(np.select, np.piecewise, np.choose, np.linalg.multi_dot),
    *(np.lexsort, np.ravel_multi_index, np.histogram, np.histogram2d, np.histogramdd),
)
"""To these a list is several arrays, which need not have one shape."""


def _dispatching(function: Function) -> Function:
    """`function`, as if NumPy dispatched on every argument."""

    def dispatched(*args: Any, **kwargs: Any) -> Any:
        if (proxy := proxy_among(args)) is not None:
            return proxy.pass_to(function, args, kwargs)
        like = innermost_in([*args, *kwargs.values()])
        kwargs.pop("like", None)
        return call_function(function, like, args, kwargs)

    return dispatched


def _stacking_lists(function: Function) -> Function:
    """NumPy takes `[v, w]` for an array, but converts it without asking its items."""

    def replaced(*args: Any, **kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, Proxy):
                return each.pass_to(function, args, kwargs)
            if type(each) is list or type(each) is tuple:
                if (proxy := proxy_among(args)) is not None:
                    return proxy.pass_to(function, args, kwargs)
                return function(*map(_stacked, args, range(len(args))), **kwargs)
        return function(*args, **kwargs)

    return replaced


def _stacked(argument: Any, position: int) -> Any:
    found = wrappers_in(argument) if isinstance(argument, list | tuple) else []
    # After the first argument, a tuple of integers is a shape or axes.
    is_data = position == 0 or any(each.dtype.kind in "fc" for each in found)
    return operand(argument) if found and is_data else argument


def _lifting_first(function: Function) -> Function:
    """For a function that dispatches on its first argument alone, such as `np.take(table, indices)`."""

    def lifted(a: Any, *args: Any, **kwargs: Any) -> Any:
        a = operand(a)
        if not isinstance(a, Wrapper):
            a = np.array(a, like=innermost_in([*args, *kwargs.values()]))
        return function(a, *args, **kwargs)

    return lifted


def _scalar_type(kind: type) -> Function:
    def converted(x: Any) -> Any:
        # A Python number stays one until the cast, which then checks its range as NumPy does.
        return cast(shaping.converted(operand(x), np.dtype(kind)), dtype=np.dtype(kind))

    return converted


def _fromiter(iter: Any, dtype: Any, count: int = -1, **kwargs: Any) -> Any:
    items = list(iter) if count < 0 else [item for _, item in zip(range(count), iter, strict=False)]
    if wrappers_in(items) and len(items) >= count:
        return np.array(items, dtype, like=innermost_in(items))
    return np.fromiter(items, dtype, count, **kwargs)


def _item(array: Any, key: Any) -> Any:
    """Integers alone would give a view. No write could reach the plain array through it, so it is read-only."""
    item = get_item(array_operand(array), key)
    is_view = item.shape and not any(each.shape for each in wrappers_in([key]))
    return view(broadcast, item, shape=item.shape) if is_view else item


def _joined(joiner: Any, key: Any) -> Any:
    """`np.r_[...]` and `np.c_[...]`. Their slices are ranges, which NumPy works out."""
    items = key if isinstance(key, tuple) else (key,)
    directive, items = (items[0], items[1:]) if isinstance(items[0], str) else ("", items)
    if joiner.matrix or directive in ("r", "c"):
        raise unsupported("np.r_ or np.c_ for an np.matrix")
    settings = [int(each) for each in directive.split(",") if directive]
    axis, least, last = settings + [joiner.axis, joiner.ndmin, joiner.trans1d][len(settings) :]
    parts = [np.r_[item] if isinstance(item, slice) else operand(item) for item in items]
    dtype = np.result_type(*parts)

    def raised(part: Value) -> Value:
        """With enough axes, among which its own start at `last`, or end there if that is negative."""
        extra = max(least - part.ndim, 0)
        before = min(last if last >= 0 else last + extra + 1, extra)
        return part.reshape((1,) * before + part.shape + (1,) * (extra - before))

    return np.concatenate([raised(as_dtype(part, dtype)) for part in parts], axis)


def _ufuncs() -> Iterator[np.ufunc]:
    return (ufunc for name in UFUNCS if isinstance(ufunc := getattr(np, name, None), np.ufunc))


_function: Any
for _function in (*FUNCTIONS, *_ufuncs()):
    if _function not in MAKERS:
        register_replacement(
            _function, _stacking_lists(_function), gives_number=_function in _GIVE_BOOLS, dispatches=True
        )
for _function in (np.array, np.full, *CONVERSIONS, *_TAKE_SEQUENCES):
    register(_function, _dispatching(_function))
for _function in (np.full_like, np.take, np.pad):
    register(_function, _lifting_first(_function))
for _name in ("dot", "clip", "searchsorted", "choose"):
    register(getattr(np.ndarray, _name), _dispatching(getattr(np, _name)))
register(np.ndarray.__getitem__, _item)
register(type(np.r_).__getitem__, _joined)
register(np.ndarray.take, _lifting_first(np.take))

for _kind in {np.dtype(code).type for code in "?efdFDbhilqBHILQ"}:
    register(_kind, _scalar_type(_kind))
register(np.poly1d, Poly1d)
register(np.isscalar, lambda element: isinstance(element, Wrapper) and element.is_scalar)
register_replacement(np.fromiter, _fromiter)
