"""The row of `isinstance`, which takes a value for what it would be without the transform."""

from typing import Any

import numpy as np

from bibun.autodiff.nesting import Transformed
from bibun.autodiff.variable import Variable
from bibun.dialect.table import StandIn, register_replacement
from bibun.ops.operands import resolved
from bibun.ops.primitive import Wrapper


def plain_class(value: Any) -> type:
    """The class that a transform's array stands for. Any other value gives its own."""
    if not issubclass(type(value), Wrapper) or value.level <= 0:
        return type(value)
    inner = value
    while isinstance(inner, Transformed) or (isinstance(inner, Variable) and inner._in_transform):
        inner = inner.sources()[0]
    if isinstance(inner, Variable):  # A user's own, which it would be without the transform too.
        return type(inner)
    if not value.is_scalar:
        return np.ndarray
    return type(value.dtype.type(0).item()) if value.weak else value.dtype.type


def _is_instance(value: Any, kinds: Any, /) -> bool:
    if isinstance(value, kinds):
        return True
    kind = value.library_class() if isinstance(value, StandIn) else plain_class(resolved(value))
    try:
        return kind is not type(value) and issubclass(kind, kinds)
    except TypeError:  # A protocol with attributes can be asked only about instances.
        return False


register_replacement(isinstance, _is_instance)
