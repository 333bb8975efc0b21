"""What `compile` puts in a Variable's `_grad` in place of a gradient, and how reading `grad` settles it."""

from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from bibun.autodiff import presence
from bibun.autodiff.storage import Storage
from bibun.ops.devices import DeviceArray
from bibun.ops.primitive import Shape
from bibun.tape.tracing import Traced, is_users

if TYPE_CHECKING:
    from bibun.autodiff.variable import Variable


class Unread(NamedTuple):
    """Stands there while a step is traced, to learn whether the step reads its earlier gradient."""

    read: Callable[[], Any]


class Deferred(NamedTuple):
    """A gradient that a compiled step has left to be computed if it is read."""

    compute: Callable[[], np.ndarray]
    shape: Shape


Gradient: TypeAlias = Unread | Deferred | np.ndarray | DeviceArray
"""An array is a compiled step's own buffer, which its next call overwrites."""


def settle(variable: "Variable", reader: FrameType) -> Any:
    """The variable's gradient as a Variable or None, for the code that runs in `reader`."""
    grad = variable._grad
    if isinstance(grad, Unread):
        grad = grad.read()
    if isinstance(grad, Deferred):
        grad = variable.wrap(grad.compute())
    elif isinstance(grad, (np.ndarray, DeviceArray)):
        grad = variable.wrap(grad.copy())
    elif isinstance(grad, Storage) and type(grad._value) is Traced and is_users(reader):
        presence.insist(grad)
    variable._grad = grad
    return grad
