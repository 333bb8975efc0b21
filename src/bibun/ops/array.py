"""The base of bibun's array types: it turns NumPy's operators, methods and functions into primitives."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.ops import elementwise
from bibun.ops.functions.indexing import get_item, set_item
from bibun.ops.functions.products import matmul
from bibun.ops.operands import operand
from bibun.ops.primitive import Value
from bibun.ops.registry import FUNCTIONS, UFUNCS
from bibun.ops.shaping import cast
from bibun.ops.views import Mutable, assign


def _operators(function: Callable[[Value, Value], Value]) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain, the reflected and the in-place form of a binary operator."""

    def in_place(self: "Array", other: Any) -> Value:
        result = function(self, operand(other))
        return result if self.is_scalar else write(self, result)

    return (lambda self, other: function(self, operand(other))), (lambda self, x: function(operand(x), self)), in_place


def _comparison(function: Callable[[Value, Value], Value], fallback: Any = NotImplemented) -> Any:
    return lambda self, other: fallback if other is None or isinstance(other, str) else function(self, operand(other))


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _power(base: Value, exponent: Value) -> Value:
    return elementwise.square(base) if type(exponent) is int and exponent == 2 else elementwise.power(base, exponent)


class Array(Mutable):
    __slots__ = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, which `+=` replaces rather than changes."""
        return self.shape == ()

    @property
    def T(self) -> Any:
        return np.transpose(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.release(), dtype, copy=copy)

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Value:
        implementation = UFUNCS.get(ufunc.__name__)
        if implementation is None or method != "__call__" or kwargs:
            raise unsupported(f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}"))
        result = implementation(*map(operand, inputs))
        return result if out is None else write(out[0], result)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        implementation = FUNCTIONS.get(function)
        if implementation is None:
            raise unsupported(f"{function.__module__}.{function.__name__}")
        return implementation(*args, **kwargs)

    __getitem__ = get_item
    __setitem__ = set_item
    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _operators(elementwise.add)
    __sub__, __rsub__, __isub__ = _operators(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _operators(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(elementwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(_power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(matmul)
    __and__, __rand__, __iand__ = _operators(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _operators(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(elementwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(elementwise.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(elementwise.right_shift)
    __eq__, __ne__ = _comparison(elementwise.equal), _comparison(elementwise.not_equal)
    __lt__, __le__ = _comparison(elementwise.less), _comparison(elementwise.less_equal)
    __gt__, __ge__ = _comparison(elementwise.greater), _comparison(elementwise.greater_equal)
    __neg__, __pos__ = _method(elementwise.negative), _method(elementwise.positive)
    __abs__, __invert__ = _method(elementwise.absolute), _method(elementwise.invert)

    sum, mean, max, min = _method(np.sum), _method(np.mean), _method(np.max), _method(np.min)

    def astype(self, dtype: Any) -> Any:
        return cast(self, dtype=np.dtype(dtype))

    def copy(self) -> Any:
        return cast(self, dtype=self.dtype)

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def write(target: Any, result: Value) -> Any:
    """Store a result as `out=` and the in-place operators do."""
    if result.shape != target.shape and np.broadcast_shapes(result.shape, target.shape) != target.shape:
        raise ValueError(f"cannot write a result of shape {result.shape} into an array of shape {target.shape}.")
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot write a {result.dtype} result into a {target.dtype} array; convert it with astype.")
    if isinstance(target, Array):
        assign(target, result)
    else:
        target[...] = np.asarray(result)
    return target


def unsupported(name: str) -> TypeError:
    return TypeError(
        f"bibun does not support {name}. Write it with supported functions, or as a bb.Function; "
        "where no gradient is needed, call it on plain data."
    )
