"""`np.vectorize` in the dialect: where a transform's arrays may be involved, it is a plain loop over the elements."""

import math
from typing import Any

import numpy as np

from bibun.dialect.table import ROWS, Row, wrappers_in
from bibun.ops.calling import call_user
from bibun.ops.conversions import ConversionError
from bibun.ops.levels import innermost
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value
from bibun.ops.registry import unsupported
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.sizes import broadcast_shapes

_NUMPYS = np.vectorize.__call__


def _eagerly(vectorized: np.vectorize, /, *args: Any, **kwargs: Any) -> Any:
    if not wrappers_in([*args, *kwargs.values()]):
        try:
            return _NUMPYS(vectorized, *args, **kwargs)
        except (ConversionError, ValueError) as error:  # The function may hold one of the transform's arrays itself.
            if not isinstance(error.__cause__ or error, ConversionError):
                raise
    return _looped(vectorized, args, kwargs)


def _compiled(vectorized: np.vectorize, /, *args: Any, **kwargs: Any) -> Any:
    """Outside a transform it is left to NumPy, at a cut, since the elements may be of any type."""
    is_needed = innermost() > 0 or any(getattr(x, "requires_grad", False) for x in (*args, *kwargs.values()))
    return _looped(vectorized, args, kwargs) if is_needed else NotImplemented


def _looped(vectorized: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    if vectorized.signature is not None:
        raise unsupported("np.vectorize with a signature")
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    try:
        arrays = {key: array_operand(x) for key, x in given.items() if key not in vectorized.excluded}
    except TypeError:
        raise unsupported("np.vectorize over anything but numbers") from None
    shape = broadcast_shapes(*[x.shape for x in arrays.values()])
    if not (count := math.prod(shape)):
        raise unsupported("np.vectorize of an empty array")
    flat = {key: spread_to(x, shape).reshape(-1) for key, x in arrays.items()}

    def at(index: int) -> Any:
        values = given | {key: x[index] for key, x in flat.items()}
        return call_user(vectorized.pyfunc, *[values[n] for n in range(len(args))], **{n: values[n] for n in kwargs})

    first, others = at(0), []
    for index in range(1, count):
        others.append(at(index))
    columns = list(zip(first, *others, strict=True)) if isinstance(first, tuple) else [[first, *others]]
    # As in NumPy, the first element decides the dtype.
    dtypes = vectorized.otypes or [array_operand(column[0]).dtype for column in columns]
    results = [as_dtype(np.stack(x), np.dtype(dtype)).reshape(shape) for x, dtype in zip(columns, dtypes, strict=True)]
    return tuple(results) if isinstance(first, tuple) else results[0]


ROWS[id(_NUMPYS)] = Row(_NUMPYS, _eagerly, False, False, _compiled, is_followed=True)
