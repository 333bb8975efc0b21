"""`Variable`: the array type that records a graph for reverse-mode differentiation.

NumPy's functions and operators all end in `apply`, which computes a result and gives it a node. Users' Variables are at
level 0, or at an odd level if they were made inside a transform. The even levels above 0 are the reverse-mode
transforms' own.
"""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import ref

import numpy as np

from bibun.autodiff import accumulation, multiple, nesting, pending, shortcuts, writes
from bibun.autodiff.graph import Node, record
from bibun.autodiff.storage import Storage, check_devices
from bibun.ops import levels
from bibun.ops.conversions import refused_conversion
from bibun.ops.devices import DeviceArray, checked_device, device_of, to_device
from bibun.ops.elementwise import stop_gradient
from bibun.ops.levels import paused
from bibun.ops.operands import array_operand
from bibun.ops.primitive import PLAIN, Primitive, Value, Wrapper, snapshot
from bibun.ops.shaping import as_dtype, spread_to

_new = object.__new__


class Variable(Storage):
    """An array that remembers how it was computed, so that `backward` can find gradients.

    Float data is differentiable unless `requires_grad=False`. An ndarray is wrapped, not copied.
    """

    __slots__ = ("_grad",)
    _grad: "Variable | pending.Gradient | None"
    result_type: ClassVar[type["Variable"]]
    """The class of what operations on it give."""
    _is_parameter = False

    def __init__(self, data: Any, name: str | None = None, *, requires_grad: bool | None = None) -> None:
        if isinstance(name, bool):
            raise TypeError(f"the second argument is a name, but got {name}; write requires_grad={name}.")
        self._origin = self._views = self._grad = self._node = None
        self._computed = self._spent = self._exposed = False
        self._name, self.level = name, 0
        # Inside a transform it stands above it, so that `backward` can run there. A Parameter outlives the transform.
        innermost = levels.innermost()
        inside = innermost in nesting.running and not self._is_parameter
        if inside and isinstance(data, Variable) and data.level < innermost and data.requires_grad:
            self._value, self.level = data.snapshot(), innermost + 1
        else:
            self.data = data
        self.requires_grad = self.dtype.kind == "f" if requires_grad is None else requires_grad
        if inside and self.requires_grad:
            self.level = innermost + 1

    # Recording the graph, and walking it.

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        """Take the operands out of their Variables, compute the result, and record how it came about."""
        level = self.level
        values = []
        parents = []
        wanted: tuple[bool, ...] = ()
        plain = primitive.direct
        for x in operands:
            parent = None
            if isinstance(x, Variable) and x.level == level:  # Anything of a lower level is a constant here.
                x, parent = x._value, x._node
            values.append(x)
            parents.append(parent)
            wanted += (parent is not None,)
            if type(x) not in PLAIN and isinstance(x, Wrapper):
                plain = False
                if isinstance(x, DeviceArray):
                    check_devices(operands)
        recording = True in wanted and level > paused()
        if primitive.multiple:
            return multiple.apply(self, primitive, operands, params, values, parents if recording else None)

        result = primitive.evaluate(*values, **params) if plain else primitive(*values, **params)
        kind = result.dtype.kind
        if primitive is stop_gradient or (kind == "b" and self._value.dtype.kind != "b"):
            return result
        # A view of memory that user code can reach is within its reach too.
        exposed = primitive.views and (values[0] is operands[0] or operands[0]._exposed)
        if recording and kind == "f":
            variable = self.result(result, record(primitive, operands, params, values, parents, result, wanted))
        else:
            variable = self.wrap(result, level)
        variable._exposed, variable._computed = exposed, not primitive.views
        return variable

    def backward(self, retain_grad: bool = False, create_graph: bool = False) -> None:
        """Add to the `grad` of each leaf its gradient, starting from this Variable's `grad` or else from ones.

        `retain_grad` keeps the gradients of intermediate results too. `create_graph` records the backward pass itself,
        so that the gradients can be differentiated in turn.
        """
        if type(retain_grad) is not bool and not isinstance(retain_grad, int | np.bool_):
            raise TypeError("backward takes no gradient; set y.grad = gradient, and then call y.backward().")
        if self.level:
            accumulation.check_inside_transform(self)
        if self._node is None:
            raise RuntimeError(
                "backward() was called on a constant: it was computed under no_grad, or from nothing that requires a "
                "gradient. Make the inputs float Variables."
            )
        if create_graph:
            with levels.pause(min(paused(), self.level - 1)):
                accumulation.accumulate(self, self._node, retain_grad, create_graph)
        else:
            accumulation.accumulate(self, self._node, retain_grad, create_graph)
        self._spent = True

    # Making results.

    @classmethod
    def wrap(cls, data: Value, level: int = 0, node: Node | None = None, exposed: bool = False) -> "Variable":
        """Make a Variable with no checks, around data that nobody will change unless it is marked `exposed`."""
        self = _new(cls.result_type)
        self._value = data
        self.level = level
        self._node = node
        self._exposed = exposed
        self._origin = self._views = self._grad = self._name = None
        self._computed = self._spent = False
        return self

    def result(self, data: Value, node: Node) -> "Variable":
        """`wrap` and `_own` in one, for what an operation on this Variable has computed."""
        made = _new(self.result_type)
        made._value = data
        made.level = self.level
        made._node = node
        made._computed = True
        made._origin = made._views = made._grad = made._name = None
        made._exposed = made._spent = False
        node.shape = data.shape
        node.dtype = data.dtype
        node.owner = ref(made)
        return made

    def _own(self, node: Node) -> None:
        """Become the Variable that the node stands for."""
        data = self._value
        node.shape = data.shape
        node.dtype = data.dtype
        node.owner = ref(self)
        node.name = self._name
        self._node = node

    def snapshot(self) -> "Variable":
        copy = self.wrap(snapshot(self._value) if self._exposed else self._value, self.level, self._node)
        copy._computed = self._computed if self._origin is None else None  # It is a scalar only if this is.
        return copy

    def detach(self) -> "Variable":
        """A copy that no gradient passes through."""
        return self.wrap(stop_gradient(self), self.level)

    # What users read and set.

    @property
    def data(self) -> Any:
        """The values, as an array that may be changed in place. No graph is affected by that."""
        if self.level and self._in_transform and isinstance(self._value, Wrapper) and self._value.level >= 0:
            # Otherwise an outer transform would differentiate what this one does not.
            return nesting.values_only(self)
        return self._value if self._exposed else self._expose()

    @data.setter
    def data(self, data: Any) -> None:
        if not (self._exposed and data is self._value):  # `p.data -= step` ends by setting the same array.
            writes.replace_data(self, data)

    @property
    def grad(self) -> Any:
        """The gradient, as a Variable, or None. It accumulates until it is set to None."""
        grad = self._grad
        if grad is None or (type(grad) is self.result_type and type(grad._value) in PLAIN):
            return grad
        return pending.settle(self, sys._getframe(1))

    @grad.setter
    def grad(self, grad: Any) -> None:
        if grad is not None:
            if not isinstance(grad, Variable):
                grad = array_operand(grad)
                if grad.shape == () and self.shape:
                    grad = spread_to(grad, self.shape).copy()
                grad = self.result_type(as_dtype(grad, self.dtype), requires_grad=False)
            if grad.shape != self.shape:
                raise ValueError(f"a gradient of shape {grad.shape} does not fit a Variable of shape {self.shape}.")
        self._grad = grad

    @property
    def name(self) -> str | None:
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._name = name
        if self._node is not None:
            self._node.name = name

    @property
    def creator(self) -> Node | None:
        """The operation that made this Variable, or None for a leaf or a constant."""
        return self._node if self._node is not None and self._node.parents else None

    @property
    def requires_grad(self) -> bool:
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if not required:
            self._node = None
        elif self.dtype.kind != "f":
            raise TypeError(f"only float data has gradients, but this is {self.dtype}; convert it with astype.")
        elif self._node is None:
            self._computed = False
            self._own(Node(None, {}, ()))

    def requires_grad_(self, requires_grad: bool = True) -> "Variable":
        """PyTorch's way to set `requires_grad`."""
        self.requires_grad = requires_grad
        return self

    def numel(self) -> int:
        """PyTorch's name for `size`."""
        return self.size

    @property
    def device(self) -> str:
        """Where the data lies: "cpu" or "cuda"."""
        return device_of(self._value)

    # Special cases, each in the module that it names.

    rebind, overwrite = writes.rebind, writes.overwrite
    _wrap_results = multiple.wrap_results
    __add__, __radd__ = shortcuts.operators(np.add)
    __sub__, __rsub__ = shortcuts.operators(np.subtract)
    __mul__, __rmul__ = shortcuts.operators(np.multiply)
    __truediv__, __rtruediv__ = shortcuts.operators(np.divide)
    __neg__, _squared = shortcuts.SHORTCUTS[np.negative], shortcuts.SHORTCUTS[np.square]

    def __pow__(self, other: Any) -> Value:
        return self._squared() if type(other) is int and other == 2 else super().__pow__(other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Value:
        if not kwargs and method == "__call__" and (shortcut := shortcuts.SHORTCUTS.get(ufunc)):
            return shortcut(*inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    # Copies that are leaves.

    def to(self, device: str) -> "Variable":
        """Itself if it is on `device`, "cpu" or "cuda"; otherwise a copy there. No gradient passes between the two."""
        if (isinstance(self._value, Wrapper) and not isinstance(self._value, DeviceArray)) or self.level:
            self.refuse("data cannot change its device under compile or a transform.", "Move it before the call.")
        if self.device == checked_device(device):
            return self
        if self.creator is not None:
            return self.result_type(to_device(self.concretize(), device), self._name, requires_grad=False)
        return _restore(type(self), to_device(self._value, device), self._name, self.requires_grad, None)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._in_transform:
            return super().__reduce__()
        if self.creator is not None:
            problem = "a Variable that is part of a graph cannot be copied or pickled; use .detach() or .copy()."
            raise refused_conversion("a Variable v of a graph", "which would lose its gradient", problem)
        grad = None if self.grad is None else self.grad.data
        return _restore, (type(self), self.data, self._name, self.requires_grad, grad), getattr(self, "__dict__", None)


Variable.result_type = Variable


class Parameter(Variable):
    """A Variable that modules list and optimizers update."""

    __slots__ = ()
    _is_parameter = True


def _restore(kind: type[Variable], data: Value, name: str | None, requires_grad: bool, grad: Any) -> Variable:
    """Pickles refer to this by its name and module."""
    variable = object.__new__(kind)
    Variable.__init__(variable, data, name, requires_grad=requires_grad)
    variable.grad = grad
    return variable
