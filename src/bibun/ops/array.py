"""The base of bibun's array types: it turns NumPy's operators, methods and functions into primitives."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.ops import elementwise, namespace
from bibun.ops.complex_parts import conj
from bibun.ops.functions import shapes
from bibun.ops.functions.calls import call_function
from bibun.ops.functions.indexing import Flat, get_item, set_item
from bibun.ops.functions.makers import astype
from bibun.ops.functions.products import matmul
from bibun.ops.functions.ufuncs import apply_ufunc, divmod_, write
from bibun.ops.operands import takes_operators, ufunc_operand, without_derivatives
from bibun.ops.primitive import Value
from bibun.ops.registry import LOADERS, SCIPY_UFUNCS, UFUNCS, unsupported
from bibun.ops.views import Mutable

_HOMES_OF_UFUNCS = ("numpy", "numpy._core.umath", "scipy.special")


@functools.cache
def _implementation(ufunc: np.ufunc) -> Callable[..., Any]:
    """The registry goes by name, which another library's ufunc may share."""
    name = ufunc.__name__
    homes = [home for home in _HOMES_OF_UFUNCS if inspect.unwrap(getattr(sys.modules.get(home), name, len)) is ufunc]
    if homes and name in UFUNCS:
        return UFUNCS[name]
    if homes != ["scipy.special"]:
        raise unsupported(f"the ufunc {name}")
    LOADERS["scipy"]("special")
    if name not in SCIPY_UFUNCS:
        raise unsupported(f"scipy.special.{name}")
    return SCIPY_UFUNCS[name]


def _operators(function: Callable[[Value, Value], Value]) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain, the reflected and the in-place form of a binary operator."""
    counts = function in (elementwise.add, elementwise.subtract)

    def plain(self: "Array", other: Any) -> Value:
        if takes_operators(other):
            return NotImplemented
        return function(_counted(self) if counts and self.weak else self, ufunc_operand(other))

    def reflected(self: "Array", other: Any) -> Value:
        return function(ufunc_operand(other), _counted(self) if counts and self.weak else self)

    def in_place(self: "Array", other: Any) -> Value:
        result = plain(self, other)
        return result if self.is_scalar or result is NotImplemented else write(self, result)

    return plain, reflected, in_place


def _counted(x: Value) -> Value:
    """Python adds and negates its booleans as integers, where NumPy takes them as truths."""
    return x * 1 if x.weak and x.dtype.kind == "b" else x


def _comparison(function: Callable[[Value, Value], Value], fallback: Any = NotImplemented) -> Any:
    return lambda self, other: (
        fallback if other is None or isinstance(other, str) else function(self, ufunc_operand(other))
    )


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: call_function(function, self, (self, *args), kwargs)


def _component(function: Any) -> property:
    def assign_to(self: "Array", value: Any) -> None:
        if self.is_scalar:
            raise AttributeError(f"the .{function.__name__} of a scalar cannot be set.")
        if function is np.imag and self.dtype.kind != "c":
            raise TypeError(f"a {self.dtype} array has no imaginary part to set.")
        function(self)[...] = value

    return property(_method(function), assign_to)


def _unary(function: Callable[[Value], Value]) -> Callable[[Any], Any]:
    return lambda self: function(self)


def _power(base: Value, exponent: Value) -> Value:
    """With NumPy's shortcuts, which `np.power` does not take. They round otherwise, and give zeros other signs."""
    if type(exponent) is int and exponent == -1 and base.dtype.kind == "c" and not base.is_scalar:
        return elementwise.reciprocal(base)
    if type(exponent) is float and exponent == 0.5 and base.dtype.kind in "fc":
        return elementwise.sqrt(base)
    return elementwise.square(base) if type(exponent) is int and exponent == 2 else elementwise.power(base, exponent)


def _misspelt(name: str, spelling: str) -> property:
    def refuse(self: Any) -> NoReturn:
        raise AttributeError(f"bibun's arrays follow NumPy and have no .{name}; write {spelling}.")

    return property(refuse)


class Array(Mutable):
    __slots__ = ()
    __pandas_priority__ = 5000
    """Above a DataFrame's, so that `series - x` comes here as `x - series` does, and gets the same explanation."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_scalar(self) -> bool:
        return self.shape == ()

    @property
    def _in_transform(self) -> bool:
        """Whether this is a transform's own array, which stands for an ndarray in users' code."""
        return self.level > 0

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.concretize(), dtype, copy=copy)

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __complex__(self) -> complex:
        return complex(np.asarray(self).item())

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __reduce__(self) -> tuple[Any, ...]:
        """`copy.copy` and `copy.deepcopy` keep derivatives, as `.copy()` does. Pickling fails."""
        return (lambda: self.copy("K")), ()

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Value:
        implementation = _implementation(ufunc)
        if out is None and not kwargs and method == "__call__":
            return implementation(self) if len(inputs) == 1 else implementation(*map(ufunc_operand, inputs))
        return apply_ufunc(ufunc, implementation, method, inputs, out, kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return call_function(function, self, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        np.zeros(()).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return namespace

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
    __neg__, __pos__ = _unary(lambda x: elementwise.negative(_counted(x))), _unary(elementwise.positive)
    __abs__, __invert__ = _unary(elementwise.absolute), _unary(elementwise.invert)
    __divmod__, __rdivmod__ = _operators(divmod_)[:2]

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin, any, all = map(_method, (np.max, np.min, np.argmax, np.argmin, np.any, np.all))
    cumsum, cumprod, argsort, searchsorted = map(_method, (np.cumsum, np.cumprod, np.argsort, np.searchsorted))
    clip, round, nonzero, take, repeat = map(_method, (np.clip, np.round, np.nonzero, np.take, np.repeat))
    ravel, squeeze, swapaxes, diagonal = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.diagonal))
    dot, trace, choose, astype = map(_method, (np.dot, np.trace, np.choose, np.astype))
    T, mT = (property(_method(each)) for each in (np.transpose, np.matrix_transpose))
    real, imag = _component(np.real), _component(np.imag)
    argpartition = _method(np.argpartition)
    flat = property(Flat)

    def conjugate(self) -> Any:
        return conj(self)

    conj = conjugate

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Any:
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> Any:
        return astype(self, self.dtype, order)

    def flatten(self, order: str = "C") -> Any:
        if isinstance(order, int):
            raise TypeError(f"NumPy's flatten takes no axis; write x.reshape(*x.shape[:{order}], -1).")
        return shapes.reshape(self, self.size, order).copy("K")

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return np.compress(condition, self, axis)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: Any = None, *, stable: bool | None = None) -> None:
        self[...] = np.sort(self, axis)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self[...] = np.partition(self, kth, axis)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return np.asarray(without_derivatives(self)).item()

    def tolist(self) -> Any:
        """Nested lists of Python numbers; but inside a transform, of scalars that keep their derivatives."""
        if self._in_transform and self.dtype.kind in "fc":
            return [row.tolist() for row in self] if self.shape else self.copy()
        return np.asarray(without_derivatives(self)).tolist()


# Properties rather than __getattr__, which would slow down every other attribute.
for _name, _spelling in {
    "view": "x.reshape(...), or for the parts of complex numbers x.real and x.imag",
    "unsqueeze": "np.expand_dims(x, axis)",
    "permute": "x.transpose(...)",
    "clone": "x.copy()",
    "contiguous": "x itself",
    "numpy": "x.data",
    "float": "x.astype(np.float32)",
    "softmax": "nn.functional.softmax(x, axis)",
    "zero_": "x.data[...] = 0",
    "copy_": "x.data[...] = values",
    "masked_fill": "np.where(mask, value, x)",
    "chunk": "np.array_split(x, count, axis)",
    "split": "np.split(x, positions, axis)",
    "cpu": 'x.to("cpu"), or x.data for the values',
    "dim": "x.ndim",
    "t": "x.T",
    "expand": "np.broadcast_to(x, shape)",
    "long": "x.astype(int)",
    "double": "x.astype(float)",
    "pow": "x ** p",
    "clamp": "x.clip(low, high)",
    "norm": "np.linalg.norm(x)",
    "eq": "x == y",
    "gather": "np.take_along_axis(x, index, axis)",
    "topk": "np.argsort(-x, axis)",
    "grad_fn": "x.creator",
    "type_as": "x.astype(y.dtype)",
    "view_as": "x.reshape(y.shape)",
    "expand_as": "np.broadcast_to(x, y.shape)",
    "fill_": "x.data[...] = value",
    "mul": "x * y",
    **dict.fromkeys(("mm", "bmm", "matmul"), "x @ y"),
    **{name: f"np.{name}(x)" for name in ("exp", "abs", "sqrt", "log", "tanh", "sin", "cos")},
    **{name: f"nn.functional.{name}(x)" for name in ("sigmoid", "relu")},
}.items():
    setattr(Array, _name, _misspelt(_name, _spelling))
