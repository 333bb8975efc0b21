"""Plain arrays that are promoted to a transform's arrays when one of its values is first written into them.

Until then each is an ndarray to NumPy and to C code. An ndarray cannot become another kind of object, so from then on
it and each of its views forward everything to a transform's array, and their own memory is spoilt so that no code can
use stale values.
"""

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff.batched import Batched
from bibun.autodiff.nesting import Transformed, refuse_concretization
from bibun.autodiff.variable import Variable
from bibun.dialect.scopes import Scope, current_scope
from bibun.dialect.table import wrappers_in
from bibun.ops.complex_parts import real_counterpart
from bibun.ops.levels import innermost
from bibun.ops.operands import Forwarding
from bibun.ops.primitive import Value
from bibun.ops.recording import running_trace
from bibun.ops.views import Mutable, view
from bibun.ops.windows import Region, Walk, window

_NUMBERS = frozenset([float, int, complex, np.float64, np.float32, np.complex128])
_ARRAYS = (np.ndarray, Mutable)
_set_item = np.ndarray.__setitem__


class Memory:
    """The plain array that owns the elements, and weak references to all that show them, by id."""

    __slots__ = ("arrays", "owner", "scope")

    def __init__(self, owner: np.ndarray, scope: Scope, first: "Promotable") -> None:
        self.owner, self.scope, self.arrays = owner, scope, {id(first): weakref.ref(first)}


def _component(name: str) -> property:
    """Setting it is a write like any other."""
    return property(getattr(np.ndarray, name).__get__, lambda self, value: getattr(self, name).__setitem__(..., value))


class Promotable(Forwarding):
    __slots__ = ("_memory", "_target")
    _memory: Memory | None
    """None for a copy that NumPy has made of one, which is just a plain array."""
    _target: Any
    __array_priority__ = -1.0  # What is computed from it is an ordinary ndarray.
    real, imag = _component("real"), _component("imag")

    def __array_finalize__(self, parent: Any) -> None:
        base = self.base
        self._memory = memory = base._memory if type(base) is Promotable else None
        if memory is not None:
            memory.arrays[id(self)] = weakref.ref(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) in _NUMBERS and type(key) is int:
            _set_item(self, key, value)
        elif promote_for(self, key, value):
            self[key] = value
        else:
            _set_item(self, key, value._target if type(value) is Promoted else value)

    @property
    def flat(self) -> Any:
        """NumPy's iterator would keep pointing at memory that promotion takes away."""
        return np.asarray(self).flat

    @flat.setter
    def flat(self, values: Any) -> None:
        (self if promote_for(self, values) else np.asarray(self)).flat[:] = values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Promoted(Promotable):
    __slots__ = ()

    def resolved(self) -> Value:
        return self._target

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name in _OWN else getattr(self._target, name)

    def __array_finalize__(self, parent: Any) -> None:
        refuse_concretization()  # Only code that bypasses every method gets here.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_targets(inputs), **_targets(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._target.__array_function__(function, types, _targets(args), _targets(kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._target.__reduce_ex__(protocol)

    def __copy__(self, memo: Any = None) -> Any:
        return self._target.copy("K")

    __deepcopy__ = __copy__


class _Spoilt:
    """Each element of a promoted array, to code that looks at its memory."""

    def refuse(self, *args: Any) -> NoReturn:
        refuse_concretization()

    __getattr__ = refuse


def _targets(x: Any) -> Any:
    if type(x) is dict:
        return {name: _targets(each) for name, each in x.items()}
    if type(x) is list or type(x) is tuple:
        return type(x)(map(_targets, x))
    return x._target if type(x) is Promoted else x


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._target, name)(*map(_targets, args))


_OWN = {"_target", "_memory", "__class__", "resolved", "__reduce_ex__", "__deepcopy__", "__array_finalize__"}
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_ARITHMETIC = [side + name for name in _BINARY for side in ("", "r", "i")]
_ARITHMETIC += ["divmod", "rdivmod", "neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "float"]
for _name in (*_ARITHMETIC, "getitem", "setitem", "len", "iter", "contains", "round", "repr", "str", "format"):
    setattr(Promoted, f"__{_name}__", _forwarded(f"__{_name}__"))
for _name in _ARITHMETIC:
    setattr(_Spoilt, f"__{_name}__", _Spoilt.refuse)


def promotable(array: Any) -> Any:
    """An array that nothing else holds, in a form that the running transform's values can be written into."""
    scope = current_scope()
    if scope is None or not isinstance(array, _ARRAYS) or type(array) is Promoted or array.dtype.kind not in "fc":
        return array
    if isinstance(array, Mutable):
        lifted = _lifted(array, scope)
        scope.made[id(lifted)] = weakref.ref(lifted)
        return lifted
    is_plain, flags = type(array) is np.ndarray, array.flags
    if not (is_plain or (type(array) is Promotable and array._memory is None)) or not flags.writeable:
        return array
    owner = array if is_plain and flags.owndata else np.array(array)
    made = owner.view(Promotable)
    made._memory = Memory(owner, scope, made)
    return made


def adopted(value: Any) -> Any:
    """`promotable`, if the value that a user's code is about to name proves to be held by nothing else."""
    if type(value) in _NUMBERS or not isinstance(value, _ARRAYS):
        return value
    # From Python 3.14 a local may be a borrowed reference, which is not counted. A list's item always is.
    chain: list[Any] = [value]
    del value
    if isinstance(chain[0], Mutable):
        stands_for_data = chain[0].level < innermost() and not _is_users(chain[0]) and not chain[0]._origin
        return promotable(chain[0]) if stands_for_data and sys.getrefcount(chain[0]) == 2 else chain[0]
    while sys.getrefcount(chain[-1]) == (2 if len(chain) == 1 else 3) and isinstance(chain[-1], np.ndarray):
        if type(chain[-1]) is Promoted:  # It takes such writes already.
            break
        if chain[-1].flags.owndata:
            return promotable(chain[0])
        chain.append(chain[-1].base)
    return chain[0]


def awaits_writes(array: Any) -> bool:
    """Whether it is part of a transform's array that `promotable` gave, which a plain alias would not follow."""
    while isinstance(array, Mutable) and array._origin is not None:
        array = array._origin.parent
    scope = current_scope()
    return scope is not None and id(array) in scope.made and scope.made[id(array)]() is array


def _is_users(array: Mutable) -> bool:
    return isinstance(array, Variable) and not array._in_transform


def _lifted(array: Any, scope: Scope) -> Any:
    """An outer interpretation's array, as a constant of this one. Under `vmap` that would make it differ by example."""
    if array.level >= scope.level or array.is_scalar:
        return array
    example = scope.example()
    differentiates = isinstance(example, Variable | Transformed) and not isinstance(example, Batched)
    return np.array(array, like=example) if differentiates else array


def is_data(x: Any) -> bool:
    """Whether one of bibun's arrays can become plain with nothing lost, as a constant can."""
    if running_trace() is not None:
        return False
    try:
        np.asarray(x)
    except TypeError:
        return False
    return True


def promote_for(array: Any, *values: Any) -> bool:
    """Promote `array` if it can be, and the values that are about to go into it need that. Say whether it was."""
    memory = array._memory if type(array) is Promotable else None
    found = [] if memory is None else wrappers_in(values)
    if memory is None or all(map(is_data, found)) or not all(map(memory.scope.admits, found)):
        return False
    if not array.flags.writeable:
        raise ValueError("assignment destination is read-only")
    arrays = [each for reference in memory.arrays.values() if (each := reference()) is not None]
    # `memory` holds the owner, and so does the first array as its base. Anything else is a view that is not ours.
    if sys.getrefcount(memory.owner) > 3 or not all(
        each.dtype == memory.owner.dtype or component_of(each, memory.owner) for each in arrays
    ):
        raise TypeError(
            "a differentiated or batched value cannot be written into this array, because other code holds a view of "
            "its memory and would not see the write. Hand that code a .copy(), or write into a copy."
        )
    example = memory.scope.example()
    like = max(found if example is None else [example, *found], key=operator.attrgetter("level"))
    rows = memory.owner.transpose(sorted(range(memory.owner.ndim), key=lambda axis: -memory.owner.strides[axis]))
    whole = np.array(rows, order="C", like=like)
    targets = [_same_part(each, rows, whole) for each in arrays]
    memory.owner.fill(np.nan)  # For views that no count shows, such as a pointer that C code has kept.
    for each, target in zip(arrays, targets, strict=True):
        state: Any = (1, each.shape, np.dtype(object), False, [_Spoilt()] * each.size)
        each.__setstate__(state)
        each._target, each.__class__ = target, Promoted
    return True


def _same_part(part: np.ndarray, owner: np.ndarray, whole: Any) -> Value:
    """The view of `whole` that `part` is of `owner`, which lies row by row."""
    start = (part.ctypes.data - owner.ctypes.data) // owner.itemsize
    if (start, part.shape, part.strides, part.dtype) == (0, owner.shape, owner.strides, owner.dtype):
        return whole
    walks = tuple(Walk(0, stride // owner.itemsize, n) for stride, n in zip(part.strides, part.shape, strict=True))
    found = view(window, whole.reshape(-1), region=Region((start,), walks))
    return found if part.dtype == owner.dtype else getattr(found, str(component_of(part, owner)))


def component_of(part: np.ndarray, owner: np.ndarray) -> str | None:
    """Whether a view in another dtype is the "real" or the "imag" of some of its owner's elements."""
    if part.dtype != real_counterpart(owner.dtype) or any(stride % owner.itemsize for stride in part.strides):
        return None
    return {0: "real", part.itemsize: "imag"}.get((part.ctypes.data - owner.ctypes.data) % owner.itemsize)
