"""The kinds of value that the interpreter tells apart."""

import enum
import functools
import types
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING
from bibun.capture.heap.guards import Source
from bibun.capture.origins import Origin, origin_of_class, origin_of_function
from bibun.ops.operands import computes_as_ndarray
from bibun.ops.primitive import Wrapper
from bibun.ops.sizes import Size
from bibun.tape.tracing import Traced

NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
SCALARS = frozenset([int, float, complex, str, bytes, *NUMPY_SCALARS]) - {np.bool_}
"""Read from state, these are `Symbol`s."""
SINGLETONS = frozenset([type(None), bool, np.bool_, type(...), type(NotImplemented), type(MISSING)])
ATOMS = SCALARS | SINGLETONS | {range}
"""The types of values that hold no other object and never change."""
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
C_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
DISPATCHER, CACHE = type(np.sum), type(functools.cache(int))
_CONSTANTS = (
    *(type, types.ModuleType, types.CodeType, types.UnionType, np.ufunc, DISPATCHER, enum.Enum, *C_METHODS, *C_FIELDS),
    *(property, staticmethod, classmethod, types.BuiltinFunctionType),
)
IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Symbol:
    """A number or string from state, of which only the type is guarded until Python needs its value."""

    __slots__ = ("source", "value")

    def __init__(self, source: Source) -> None:
        self.source, self.value = source, source.value


class Unbuildable(Exception):
    """A private object keeps state where Python cannot see it, as an iterator does."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Surrogate:
    """What the interpreter holds in place of an object that cannot be real yet, such as a generator."""

    STANDS_FOR: type = object
    """Its type, to the code."""

    def rebuilt(self) -> tuple[Any, ...]:
        """A function and its arguments, which give the real object once the tape has run."""
        raise Unbuildable(self)


NUMBERS = ATOMS | {Symbol}
"""The types of what stands for an atom."""


def builtin_base(value: Any) -> Any:
    """The nearest of its classes that is written in C, which is what stores a container's items."""
    if (kind := type(value)).__flags__ & IMMUTABLE_TYPE:
        return kind
    return next(base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE)


def slot_names(kind: type) -> list[str]:
    """The attributes that instances keep outside their `__dict__`, other than a Variable's own."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) and base not in Variable.__mro__]
    return [name for base in bases for name, each in vars(base).items() if type(each) is types.MemberDescriptorType]


def is_constant(value: Any) -> bool:
    """Whether it is known by its identity alone. Its attributes, if it has any, may still change."""
    kind = type(value)
    if issubclass(kind, _CONSTANTS):
        return True
    if kind is types.FunctionType:
        return value.__closure__ is None and origin_of_function(value) is Origin.ENGINE
    is_value = issubclass(kind, Wrapper | tuple | BaseException | Symbol | Surrogate | Size)
    return not is_value and origin_of_class(kind) is Origin.ENGINE


def is_plain_array(value: Any) -> bool:
    """Whether it is an ndarray of real numbers, or of a subclass that computes as ndarrays do."""
    kind = type(value)
    if not issubclass(kind, np.ndarray) or value.dtype.char not in "?bBhHiIlLqQefdFD":
        return False
    return kind is np.ndarray or computes_as_ndarray(kind)


def is_users_variable(value: Any) -> bool:
    return issubclass(type(value), Variable) and value.level == 0


def is_varying(value: Any) -> bool:
    """Whether it is a number or a string that is likely to differ from call to call."""
    return type(value) is Symbol and value.source.varying


def stands_for_numpy(value: Any) -> bool:
    """Whether it is a traced array that would be NumPy's, or a Python number, without the compiler."""
    return issubclass(type(value), Traced) and value.level < 0
