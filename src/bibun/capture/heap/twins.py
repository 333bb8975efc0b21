"""The private twin of a shared `Variable`, on which the engine works natively, and what has been done to it."""

from collections.abc import Callable
from typing import Any

from bibun.autodiff.variable import LazyGradient, Variable
from bibun.ops.primitive import Value


class Unread(LazyGradient):
    """Stands for the real Variable's gradient, which is adopted only if the code reads it."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read, self.value = read, self

    def resolve(self) -> Any:
        if self.value is self:
            self.value = self._read()
        return self.value


class Computed:
    """A Variable that the call computed, and that escaped at a cut. The real one must follow what is done to it."""

    def __init__(self, variable: Variable) -> None:
        self.variable, self.data, self.grad, self.node = variable, variable._value, variable._grad, variable._node


class VariableTwin:
    def __init__(self, twin: Variable) -> None:
        self.twin = twin

    @staticmethod
    def blank(real: Variable) -> Variable:
        twin = object.__new__(type(real))
        Variable.__init__(twin, 0.0, real._name, requires_grad=False)
        twin.level = 0
        return twin

    def reset(self, data: Value, requires_grad: bool, read_grad: Callable[[], Any]) -> None:
        """Take on the real Variable's state. An earlier graph behind it is no part of the trace, so this is a leaf."""
        twin = self.twin
        if twin._value is not data:
            twin.data = data
        is_scalar, twin.requires_grad = twin._computed, requires_grad
        twin._computed = is_scalar
        twin._grad = self.grad = Unread(read_grad)
        self.data, self.node, self.name, self._index = data, twin._node, twin._name, getattr(data, "index", None)

    @property
    def has_new_data(self) -> bool:
        return self.twin._value is not self.data or getattr(self.data, "index", None) != self._index

    @property
    def has_new_grad(self) -> bool:
        return self.twin._grad is not self.grad and self.twin._grad is not self.grad.value
