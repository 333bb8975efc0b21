"""Turns what users pass to a NumPy function into operands for primitives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import NUMBERS, Value, Wrapper
from bibun.ops.registry import Unsupported
from bibun.ops.shaping import cast
from bibun.ops.sizes import Size


class Forwarding(np.ndarray):
    """An ndarray that wrappers can be written into, after which it stands for one. See `dialect/promotion.py`."""

    __slots__ = ()

    def resolved(self) -> Value:
        """The wrapper, or itself until there is one."""
        return self


class Proxy:
    """An object around an array that has operators of its own, as `np.matrix` has. All else sees the array."""

    def resolved(self) -> Value:
        raise NotImplementedError

    def pass_to(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call one of NumPy's functions on arguments among which it is."""
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.resolved(), dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return self.pass_to(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.pass_to(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)


def proxy_among(args: Sequence[Any]) -> Proxy | None:
    """The one to pass a call of NumPy's to. It may be in a list that comes first, as `np.stack` takes."""
    listed = args[0] if args and type(args[0]) in (list, tuple) and not NUMBERS.issuperset(map(type, args[0])) else ()
    for each in (*args, *listed):
        if issubclass(type(each), Proxy):
            return each
    return None


def resolved(x: Any) -> Any:
    return x.resolved() if isinstance(x, (Forwarding, Proxy)) else x


def operand(x: Any) -> Value:
    """A wrapper, an array of numbers, or a Python number, which stays one so that it stays weak."""
    if isinstance(x, Wrapper) or type(x) in NUMBERS:
        return x
    if type(x) is Size:
        return x.traced()
    if isinstance(x, Forwarding):
        return np.asarray(x) if (target := x.resolved()) is x else target
    if isinstance(x, Proxy):
        return x.resolved()
    if isinstance(x, (list, tuple)) and _holds_wrapper(x):
        return np.stack([array_operand(item) for item in x])
    return numeric_array(x)


def takes_operators(x: Any) -> bool:
    """Whether it asks, by NumPy's protocol, that an array on its left leave the operator to it."""
    return type(x) not in NUMBERS and (getattr(x, "__array_ufunc__", True) is None or isinstance(x, Proxy))


def ufunc_operand(x: Any) -> Value:
    """An operand of an operator or a ufunc, whose meaning NumPy lets other libraries' arrays decide."""
    if isinstance(x, Wrapper) or type(x) in NUMBERS:
        return x
    if (
        not isinstance(x, np.ndarray | np.generic | Size | Proxy)
        and getattr(type(x), "__array_ufunc__", None) is not None
    ):
        library = type(x).__module__.partition(".")[0]
        conversion = "its .to_numpy()" if hasattr(x, "to_numpy") else "np.asarray of it"
        raise TypeError(
            f"the {library} {type(x).__name__} has arithmetic of its own, such as aligning labels or skipping NaN, "
            f"which would be lost beside one of bibun's arrays. Use {conversion}, in the order that you mean."
        )
    return operand(x)


def array_operand(x: Any) -> Value:
    """An operand that has a shape and a dtype."""
    x = operand(x)
    if not isinstance(x, Wrapper):
        return np.asarray(x)
    return cast(x, dtype=x.dtype) if x.weak else x


def float_operand(x: Any) -> Value:
    """An array operand, in float64 if it held integers or booleans. Complex numbers are refused."""
    x = array_operand(x)
    return x if x.dtype.kind == "f" else cast(x, dtype=np.dtype(float))


def inexact_operand(x: Any) -> Value:
    """As `float_operand`, for a function that takes complex numbers too."""
    x = array_operand(x)
    return x if x.dtype.kind in "fc" else cast(x, dtype=np.dtype(float))


def without_derivatives(x: Any) -> Value:
    """An array operand that is plain data, unless it is traced or batched."""
    x = array_operand(x)
    return stop_gradient(x) if isinstance(x, Wrapper) else x


def contents(x: Any, need: str, remedy: str, of: str = "shape") -> np.ndarray:
    """The values of an operand on which a shape, or else a dtype, depends."""
    x = array_operand(x)
    try:
        return np.asarray(without_derivatives(x) if x.dtype.kind in "fc" else x)
    except (TypeError, RuntimeError):
        problem = f"{need} gives a {of} that depends on the data, which is not known under compile, vmap or a loop."
    return x.refuse(problem, remedy)


def numeric_array(x: Any) -> np.ndarray:
    if type(x) is not np.ndarray:
        if hasattr(x, "filled") and hasattr(x, "mask"):
            raise TypeError("masked arrays are not supported, and the mask would be lost; pass array.filled(value).")
        if isinstance(x, np.ndarray) and not computes_as_ndarray(type(x)):
            raise Unsupported(
                f"a {type(x).__name__} has arithmetic of its own, which would be lost; pass np.asarray of it, and "
                "write @ for a matrix product."
            )
        array = np.asarray(x)
    else:
        array = x
    if array.dtype.kind not in "fciub":
        raise TypeError(f"expected numbers, but got {type(x).__name__} with dtype {array.dtype}.")
    return array


def computes_as_ndarray(kind: type) -> bool:
    """False for a subclass such as `np.matrix`, or an array with units."""
    special = ("__array_ufunc__", "__array_function__", "__mul__", "__add__")
    return all(getattr(kind, name) is getattr(np.ndarray, name) for name in special)


def numeric_dtype(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype.kind not in "fciub":
        raise TypeError(f"only numbers can carry a gradient, but got the dtype {dtype}.")
    return dtype


def _holds_wrapper(items: list | tuple) -> bool:
    return any(
        _holds_wrapper(x) if isinstance(x, list | tuple) else isinstance(resolved(x), Wrapper | Size) for x in items
    )
