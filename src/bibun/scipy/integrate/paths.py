"""What stands for `solve_ivp`'s `t` and `y` where the points are not SciPy's steps. `compile` interprets it."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.capture.origins import as_users_code
from bibun.dialect import call
from bibun.dialect.table import StandIn
from bibun.ops.operands import Proxy
from bibun.ops.primitive import Value
from bibun.ops.registry import Unsupported

_POINTWISE = (
    *(np.where, np.clip, np.real, np.imag, np.round, np.angle, np.sinc, np.nan_to_num, np.isclose, np.unwrap),
    *(np.copy, np.array, np.asarray, np.astype, np.zeros_like, np.ones_like, np.full_like),
)
_JOINS = (np.stack, np.concatenate, np.vstack, np.hstack, np.column_stack)
_CURVES = (np.interp, np.trapezoid)
_WHOLE = (np.searchsorted, np.allclose, np.save, np.savez, np.savez_compressed, np.savetxt)
_EXTREMES = (np.max, np.min, np.amax, np.amin, np.nanmax, np.nanmin, np.ptp, np.any, np.all, np.argmax, np.argmin)
_SUMS = (np.sum, np.mean, np.prod, np.std, np.var, np.linalg.norm)


class Path(StandIn, Proxy):
    """An array with an axis of close points along a solution, for the uses in which it matters little which they are.

    `axis` counts from the end, so that it survives broadcasting. `solve` tells one call's points from another's.
    """

    def __init__(self, array: Value, axis: int, solve: object) -> None:
        self.array, self.axis, self.solve = array, axis, solve

    def resolved(self) -> Value:
        return self.array

    to_numpy = resolved  # Matplotlib asks for this.

    def library_class(self) -> type:
        return np.ndarray

    def restored(self) -> "Path":
        return self

    def __repr__(self) -> str:
        return f"Path({self.array!r})"

    def pass_to(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if args and type(args[0]) in (list, tuple) and any(type(x) is Path for x in args[0]):
            if _is_among(function, _JOINS):
                return self._joined(function, args, kwargs)
            stacked = self._joined(np.stack, args[:1], {})
            return stacked.pass_to(function, (stacked, *args[1:]), kwargs)
        paths = [x for x in (*args, *kwargs.values()) if type(x) is Path]
        if any(x.solve is not self.solve for x in paths):
            _refuse("pairing two solutions")

        def result() -> Any:
            return call(function, *[_array(x) for x in args], **{name: _array(x) for name, x in kwargs.items()})

        if _is_among(function, (np.matmul, np.dot, operator.matmul)):
            if len(paths) == 1 and self.array.ndim == 2 and self is args[self.axis + 2]:
                return self._along(product := result(), max(self.axis, -product.ndim))
        elif type(function) is np.ufunc or _is_among(function, _POINTWISE) or _is_among(function, _OPERATORS.values()):
            if all(x.axis == self.axis for x in paths) and getattr(function, "signature", None) is None:
                return self._along(result(), self.axis)
        elif _is_among(function, _EXTREMES + _SUMS):
            axis = kwargs.get("axis", args[1] if len(args) > 1 and function is not np.linalg.norm else None)
            if type(axis) is int and (axis := axis % self.ndim - self.ndim) != self.axis:
                return self._along(result(), self.axis + (axis > self.axis and not kwargs.get("keepdims")))
            if _is_among(function, _EXTREMES):
                return result()
        elif function is np.interp and type(args[0]) is Path:
            return self._along(result(), args[0].axis)
        elif function is np.transpose and len(args) + len(kwargs) == 1:
            return self.T
        elif _is_among(function, (np.ravel, np.squeeze)) and len(args) + len(kwargs) == 1 and self._is_one_curve():
            return self._along(self.array.reshape(-1), -1)
        elif _is_among(function, _WHOLE) or (_is_among(function, _CURVES) and len(paths) == 2):
            return result()
        elif function is np.gradient and len(paths) == 2:
            return self._along(result(), paths[0].axis)
        return _refuse(getattr(function, "__name__", "this function"))

    def _joined(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Path":
        """Different solutions may follow one another, but not lie side by side."""
        joined = call(function, [_array(x) for x in args[0]], *args[1:], **kwargs)
        across = kwargs.get("axis", args[1] if len(args) > 1 else 0)
        if function is np.hstack or function is np.column_stack:
            across = min(1, joined.ndim - 1)
        across = (across or 0) % joined.ndim - joined.ndim
        axis = self.axis - (joined.ndim > self.ndim and across >= self.axis)
        if axis != across and any(type(x) is Path and x.solve is not self.solve for x in args[0]):
            _refuse("pairing two solutions")
        return self._along(joined, max(axis, -joined.ndim))

    def _is_one_curve(self) -> bool:
        return all(self.array.shape[at] == 1 for at in range(-self.ndim, 0) if at != self.axis)

    def _along(self, x: Any, axis: int) -> Any:
        return tuple([self._along(each, axis) for each in x]) if type(x) is tuple else Path(x, axis, self.solve)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name in ("ndim", "dtype"):
            return getattr(self.array, name)
        if name == "T":
            return self._along(self.array.T, -1 - self.ndim - self.axis)
        if name in ("real", "imag", "data"):
            return self._along(getattr(self.array, name), self.axis)
        if name == "shape":
            return _Shape(self)
        name = "ravel" if name == "flatten" else name
        if name == "size" or not hasattr(np, name):
            _refuse(name)
        return lambda *args, **kwargs: self.pass_to(getattr(np, name), (self, *args), kwargs)

    def __len__(self) -> int:
        return len(self.array) if self.axis > -self.ndim else _refuse("the length")

    def __iter__(self) -> Any:
        return iter([self[row] for row in range(len(self))])

    def __getitem__(self, key: Any) -> Any:
        keys = list(key) if type(key) is tuple else [key]
        dots = [at for at, each in enumerate(keys) if each is ...] or [len(keys)]
        named = [each for each in keys if each is not None and each is not ...]
        keys[dots[0] : dots[0] + 1] = [slice(None)] * (self.ndim - len(named))
        at = [at for at, each in enumerate(keys) if each is not None][self.axis]
        own, found = keys[at], _indexed(self.array, tuple([_array(each) for each in keys]))
        is_mask = type(own) is Path and own.dtype == bool and own.solve is self.solve
        if is_mask or (type(own) is slice and own == slice(None)):
            later = [each for each in keys[at + 1 :] if each is None or type(each) is slice or np.ndim(each)]
            return self._along(found, -1 - len(later))
        # An index that NumPy has computed is taken for a place that `argmax` or `searchsorted` has found.
        return found if getattr(own, "ndim", None) == 0 or _takes_ends(own) else _refuse("this index")

    def __setitem__(self, key: Any, value: Any) -> None:
        _refuse("a write")

    def __bool__(self) -> bool:
        return bool(self.array)

    __hash__ = None  # type: ignore[assignment]


class _Shape:
    """A path's, in which every size can be read but the number of points."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __len__(self) -> int:
        return self._path.ndim

    def __getitem__(self, key: Any) -> Any:
        axes = range(-len(self), 0)[key]
        if self._path.axis in (axes if type(key) is slice else [axes]):
            _refuse("the number of points")
        return self._path.array.shape[key]

    def __repr__(self) -> str:
        return repr(self._path.array.shape)

    def __eq__(self, other: object) -> bool:
        return self[:] == other

    __hash__ = None  # type: ignore[assignment]


def _takes_ends(index: Any) -> bool:
    if type(index) is slice:
        return (index.start, index.stop, index.step) in ((-1, None, None), (None, 1, None), (0, 1, None))
    return all(type(each) is int and each in (0, -1) for each in (index if type(index) is list else [index]))


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")
_OPERATORS = {name: getattr(operator, f"__{name}__") for name in (*_ARITHMETIC, *_OTHERS)}


def _add_operator(name: str, function: Callable[..., Any]) -> None:
    setattr(Path, f"__{name}__", lambda self, *others: self.pass_to(function, (self, *others), {}))
    if name in _ARITHMETIC:
        setattr(Path, f"__r{name}__", lambda self, other: self.pass_to(function, (other, self), {}))


for _name, _function in _OPERATORS.items():
    _add_operator(_name, _function)


@as_users_code
def _indexed(array: Value, key: tuple[Any, ...]) -> Value:
    """A mask gives a length that varies, or makes a cut."""
    return array[key]


def _is_among(function: Any, functions: Iterable[Any]) -> bool:
    """Under `compile`, `in` would make a cut to call `==`."""
    return any(function is each for each in functions)


def _array(x: Any) -> Any:
    return x.array if type(x) is Path else x


def _refuse(use: str) -> NoReturn:
    raise Unsupported(
        f"{use} depends on which times solve_ivp returns, and here those cannot be SciPy's own steps. Give it t_eval."
    )
