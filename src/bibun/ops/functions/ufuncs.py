"""Ufuncs' keywords and methods, and the ufuncs that are made of others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops import elementwise
from bibun.ops.functions.indexing import written
from bibun.ops.functions.reductions import accumulate, reduce
from bibun.ops.operands import Forwarding, array_operand, numeric_dtype, operand, ufunc_operand
from bibun.ops.primitive import Value, is_complex, type_of
from bibun.ops.registry import implements, unsupported
from bibun.ops.shaping import as_dtype, as_shape
from bibun.ops.sizes import broadcast_shapes
from bibun.ops.slopes import loop_dtypes
from bibun.ops.views import Mutable, assign


def write(target: Any, result: Value) -> Any:
    """Store a result as `out=` and the in-place operators do."""
    if result.shape != target.shape and broadcast_shapes(result.shape, target.shape) != target.shape:
        raise ValueError(f"cannot write a result of shape {result.shape} into an array of shape {target.shape}.")
    if result.dtype != target.dtype and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot write a {result.dtype} result into a {target.dtype} array; convert it with astype.")
    if isinstance(target, Mutable):
        assign(target, result)
    else:
        target[...] = result if isinstance(target, Forwarding) else np.asarray(result)
    return target


def apply_ufunc(
    ufunc: np.ufunc, function: Callable[..., Any], method: str, inputs: Sequence[Any], out: Any, options: dict[str, Any]
) -> Any:
    """Anything but a plain call. `function` is the ufunc's meaning."""
    name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
    if method == "at" and ufunc in (np.add, np.subtract):
        target, key, amount = inputs[0], inputs[1], operand(inputs[2])
        write(target, written(target, key, amount if ufunc is np.add else -amount, add=True))
        return None
    if method in ("reduce", "accumulate"):
        result = (reduce if method == "reduce" else accumulate)(ufunc, *inputs, **options)
        return result if out is None else write(out[0], result)
    if method == "outer":
        a, b = (array_operand(ufunc_operand(x)) for x in inputs)
        inputs = (as_shape(a, a.shape + (1,) * b.ndim), b)
    elif method != "__call__":
        raise unsupported(name)

    operands = [ufunc_operand(x) for x in inputs]
    dtype, mask = options.pop("dtype", None), options.pop("where", True)
    if unknown := options.keys() - ({"axis"} if ufunc is np.vecdot else set()):
        raise unsupported(f"{name} with {', '.join(sorted(unknown))}=")
    if dtype is not None:
        operands = list(map(as_dtype, operands, loop_dtypes(ufunc, map(type_of, operands), numeric_dtype(dtype))))
    targets = out or (None,) * ufunc.nout
    if mask is True:
        result = function(*operands, **options)
    elif any(target is None for target in targets):
        raise TypeError(f"{name} with where= would leave the other elements undefined; give out= too, or use np.where.")
    else:
        with np.errstate(all="ignore"):  # NumPy would not compute what the mask leaves out.
            result = function(*operands, **options)
    del operands  # A `Forwarding` target refuses the write while a plain view of it is alive.
    results = []
    for target, each in zip(targets, result if ufunc.nout > 1 else [result], strict=True):
        if mask is not True:
            each = elementwise.where(operand(mask), each, target)
        results.append(each if target is None else write(target, each))
    return tuple(results) if ufunc.nout > 1 else results[0]


@implements(np.float_power)
def float_power(a: Value, b: Value) -> Value:
    wide = np.dtype(complex if is_complex(a) or is_complex(b) else float)
    return elementwise.power(as_dtype(a, wide), as_dtype(b, wide))


@implements(np.divmod)
def divmod_(a: Value, b: Value) -> tuple[Value, Value]:
    return elementwise.floor_divide(a, b), elementwise.remainder(a, b)


def _in_float_loop(ufunc: np.ufunc, x: Value) -> Value:
    return as_dtype(x, loop_dtypes(ufunc, [type_of(x)])[0])


@implements(np.modf)
def modf(x: Value) -> tuple[Value, Value]:
    x = _in_float_loop(np.modf, x)
    finite = elementwise.where(np.isinf(x), 0, x)
    return finite - np.trunc(finite), np.trunc(x)


@implements(np.frexp)
def frexp(x: Value) -> tuple[Value, Value]:
    x = _in_float_loop(np.frexp, x)
    exponent = elementwise.binary_exponent(x)
    return np.ldexp(x, -exponent), exponent
