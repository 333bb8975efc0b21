"""The kinds of Python value that the compiler tells apart, and what each holds."""

import collections
import datetime
import enum
import functools
import gc
import numbers
import os
import types
import weakref
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.state.code import Author, author_of
from bibun.capture.state.slots import builtin_base
from bibun.ops.operands import computes_as_ndarray

_SCALARS = (
    *(type(None), str, bytes, int, float, complex, np.number, np.bool_, np.datetime64, np.dtype, range, slice),
    *(enum.Enum, type(...), datetime.date, datetime.timedelta, numbers.Number, os.PathLike),
)
_COMMON_SCALARS = {type(None), bool, int, float, str}
CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)
_SEE_THROUGH = (property, staticmethod, classmethod, types.MappingProxyType, collections.abc.MappingView)


def is_scalar(value: Any) -> bool:
    """Whether it is immutable, holds nothing, and is known by its value."""
    return type(value) in _COMMON_SCALARS or issubclass(type(value), _SCALARS)


def is_plain_array(value: Any) -> bool:
    """Whether it is an ndarray of real numbers, or of a subclass that computes as ndarrays do."""
    kind = type(value)
    if not issubclass(kind, np.ndarray) or value.dtype.kind not in "fiub":
        return False
    return kind is np.ndarray or computes_as_ndarray(kind)


def items_of(container: Any) -> list[Any]:
    """The items of a built-in container; of a dict, the keys and then the values."""
    base = builtin_base(container)
    return (
        [*base.keys(container), *base.values(container)] if isinstance(container, dict) else [*base.__iter__(container)]
    )


def members_of(kind: type) -> list[str]:
    """The attributes that instances keep outside their `__dict__`, other than a Variable's own."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) and base not in Variable.__mro__]
    names = [name for base in bases for name, each in vars(base).items() if type(each) is types.MemberDescriptorType]
    return names + ["default_factory"] * issubclass(kind, collections.defaultdict)


def wrapped_by(value: Any) -> list[Any] | None:
    """What a thin wrapper written in C holds, or None if `value` is not one."""
    kind = type(value)
    if kind in weakref.ProxyTypes:
        return [value.__repr__.__self__]
    if kind is weakref.ref:
        return [value()]
    if issubclass(kind, _SEE_THROUGH):
        return [each for each in gc.get_referents(value) if callable(each) or not callable(getattr(kind, "__get__", 0))]
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        return [value.__self__]
    if kind is functools.cached_property:
        return [value.func]
    if author_of(kind.__module__) in (Author.STANDARD, Author.ENGINE) and "__wrapped__" in getattr(
        value, "__dict__", ()
    ):
        return [value.__wrapped__]
    return None
