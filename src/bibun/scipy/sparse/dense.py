"""What stands for the `np.matrix` that a sparse matrix's sums are. `compile` interprets it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.capture.origins import native
from bibun.dialect import call
from bibun.dialect.table import StandIn, wrappers_in
from bibun.ops.operands import Proxy, array_operand
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import unsupported
from bibun.ops.sizes import with_numbers

_ELEMENTWISE = ("add", "sub", "truediv", "floordiv", "mod", "matmul", "and", "or")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Matrix(StandIn, Proxy):
    """An array that keeps two axes, and whose `*` is the matrix product. `A` is the array itself."""

    def __init__(self, array: Value) -> None:
        self.A = array

    def resolved(self) -> Value:
        return self.A

    def library_class(self) -> type:
        return np.matrix

    def restored(self) -> Any:
        return self if wrappers_in([self.A]) else self.A.view(np.matrix)

    def __repr__(self) -> str:
        return f"matrix({self.A!r})"

    def pass_to(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = call(function, *map(_array, args), **{name: _array(x) for name, x in kwargs.items()})
        if isinstance(function, np.ufunc):
            return _wrapped(result)
        return _as_numpy_gives(result, function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc is np.multiply and isinstance(inputs[0], np.ndarray) and inputs[0].ndim and "out" not in kwargs:
            raise TypeError(
                "a * s and np.multiply(a, s) differ where s is the sum of a sparse matrix, but cannot be told apart "
                "here. Write a @ s for the first, or a * s.A for the second."
            )
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.A, name):
            if name.startswith("_") or not hasattr(np.matrix, name):
                raise AttributeError(f"a matrix has no attribute {name!r}")
            raise unsupported(f"np.matrix's {name}; use np.asarray of the matrix")
        own, numpys = getattr(self.A, name), getattr(np.matrix, name, None)
        if not callable(numpys):
            return own if numpys is None else _as_numpy_gives(own, getattr, (self, name), {})

        def method(*args: Any, **kwargs: Any) -> Any:
            result = call(own, *map(_array, args), **{key: _array(x) for key, x in kwargs.items()})
            return _as_numpy_gives(result, name, (self, *args), kwargs)

        return method

    @property
    def A1(self) -> Value:
        return self.A.ravel()

    def __len__(self) -> int:
        return len(self.A)

    def __iter__(self) -> Any:
        return iter([self[row] for row in range(len(self))])

    def __bool__(self) -> bool:
        return bool(self.A)

    def __getitem__(self, key: Any) -> Any:
        is_column = isinstance(key, tuple) and len(key) == 2 and np.isscalar(key[1])
        return _wrapped(self.A[_array(key)], is_column)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.A[_array(key)] = _array(value)

    def __neg__(self) -> "Matrix":
        return Matrix(-self.A)

    def __abs__(self) -> "Matrix":
        return Matrix(abs(self.A))

    def __mul__(self, other: Any) -> Any:
        if getattr(other, "format", None) and not isinstance(other, str):  # A sparse one decides for itself.
            return _wrapped(self.A * other)
        return Matrix(self.A * other if np.isscalar(other) else np.dot(self.A, _two_axes(other)))

    def __rmul__(self, other: Any) -> Any:
        return _wrapped(np.dot(_array(other), self.A))

    def __pow__(self, n: Any) -> "Matrix":
        return Matrix(np.linalg.matrix_power(self.A, n))

    def __imul__(self, other: Any) -> "Matrix":
        self[:] = self * other
        return self

    __hash__ = None  # type: ignore[assignment]


def _add_operator(name: str, function: Callable[..., Any], sides: Sequence[str]) -> None:
    def in_place(self: Matrix, other: Any) -> Matrix:
        self[:] = function(self.A, _array(other))
        return self

    methods = {
        "": lambda self, other: _wrapped(function(self.A, _array(other))),
        "r": lambda self, other: _wrapped(function(_array(other), self.A)),
        "i": in_place,
    }
    for side in sides:
        setattr(Matrix, f"__{side}{name}__", methods[side])


for _name in (*_ELEMENTWISE, *_COMPARISONS):
    _add_operator(_name, getattr(operator, f"__{_name}__"), ("", "r", "i") if _name in _ELEMENTWISE else ("",))


def _array(x: Any) -> Any:
    if type(x) is tuple or type(x) is list:
        return type(x)([_array(each) for each in x])
    return x.A if type(x) is Matrix else x


def _two_axes(x: Any) -> Value:
    return np.atleast_2d(array_operand(_array(x)))


def _wrapped(x: Any, is_column: bool = False) -> Any:
    if not issubclass(type(x), np.ndarray | Wrapper) or x.ndim not in (1, 2):
        return x
    return Matrix(x if x.ndim == 2 else x[:, None] if is_column else x[None])


def _as_numpy_gives(result: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of a function, or of the method of that name, as a matrix if NumPy's is one."""
    rows = _rows_of_result(function, args, kwargs) if issubclass(type(result), np.ndarray | Wrapper) else None
    return result if rows is None else _wrapped(result, rows != 1)


@native
def _rows_of_result(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """None if it is no matrix. NumPy has no rule for what keeps the class, so it is asked, with examples."""

    def example(x: Any) -> Any:
        if type(x) is tuple or type(x) is list:
            return type(x)(map(example, x))
        if type(x) is Matrix:
            return example(x.A).view(np.matrix)
        if not isinstance(x, Wrapper):
            return x.copy() if isinstance(x, np.ndarray) else x  # The function may write into it.
        shape = with_numbers(x.shape)
        if x.dtype.kind in "iu":  # It may be an index.
            return np.zeros(shape, x.dtype)
        return (np.ones(shape) + (np.eye(*shape) if len(shape) == 2 else 0)).astype(x.dtype)  # Not singular.

    function = getattr(np.matrix, function) if isinstance(function, str) else function
    with np.errstate(all="ignore"):
        result = function(*map(example, args), **{name: example(x) for name, x in kwargs.items()})
    return len(result) if isinstance(result, np.matrix) else None
