"""`Variable`: the array type that records a graph for reverse-mode differentiation."""

import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from bibun.autodiff.graph import Node, backpropagate
from bibun.ops import levels
from bibun.ops.array import Array
from bibun.ops.elementwise import stop_gradient
from bibun.ops.operands import array_operand
from bibun.ops.primitive import ArrayType, Primitive, Shape, Value, Wrapper, snapshot, type_of
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.views import Origin, family
from bibun.tape.tracing import Traced

_copying: ContextVar[bool] = ContextVar("copying", default=True)


@contextmanager
def keep_references() -> Iterator[None]:
    """Let the graph keep references to the arrays that it needs, rather than copies.

    This saves time and memory. In return, do not change those arrays before `backward`.
    """
    token = _copying.set(False)
    try:
        yield
    finally:
        _copying.reset(token)


class Variable(Array):
    """An array that remembers how it was computed, so that `backward` can find gradients.

    Float data is differentiable unless `requires_grad=False`. An ndarray is wrapped, not copied.
    """

    __slots__ = ("_data", "_exposed", "_grad", "_name", "_node", "_spent", "level")
    _data: Value
    _exposed: bool
    """User code can reach `_data`, and so change it. Data that is not exposed never changes."""
    _grad: "Variable | np.ndarray | None"
    """An ndarray here is a compiled step's buffer, which `grad` copies when it is read."""
    _node: Node | None
    _spent: bool
    result_type: ClassVar[type["Variable"]]

    def __init__(self, data: Any, name: str | None = None, *, requires_grad: bool | None = None) -> None:
        self._origin = self._views = self._grad = self._node = None
        self._spent, self._name = False, name
        self.data = data
        self.requires_grad = self.dtype.kind == "f" if requires_grad is None else requires_grad

    @classmethod
    def wrap(cls, data: Value, level: int = 0, node: Node | None = None, exposed: bool = False) -> "Variable":
        """Make a Variable with no checks, around data that nobody will change unless it is marked `exposed`."""
        self = object.__new__(cls.result_type)
        self._data, self.level, self._node, self._exposed = data, level, node, exposed
        self._origin = self._views = self._grad = self._name = None
        self._spent = False
        return self

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

    @property
    def is_scalar(self) -> bool:
        return self.level != 0 and self.shape == ()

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
            self._own(Node(None, {}, ()))

    @property
    def data(self) -> Any:
        """The values, as an array that may be changed in place. No graph is affected by that."""
        if not self._exposed:
            self._expose()
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        if data is getattr(self, "_data", self) and self._exposed:  # The last step of `p.data -= step`.
            return
        data = array_operand(data)
        if isinstance(data, Variable) and data.level == 0:
            data = data.release()
        if isinstance(data, Traced) and data.scalar:
            data = as_dtype(data, data.dtype).snapshot()
            data.scalar = False
        for relative in (self, *self.children()):
            relative.unfollow()
        self._data, self._exposed = data, True
        self.level = data.level + 1 if isinstance(data, Wrapper) and data.level > 0 else 0
        node = self._node
        if node is not None and (node.shape != data.shape or node.dtype != data.dtype):
            self._node = self._grad = None
            self.requires_grad = data.dtype.kind == "f"

    @property
    def grad(self) -> Any:
        """The gradient, as a Variable, or None. It accumulates until it is set to None."""
        if isinstance(self._grad, np.ndarray):
            self._grad = self.wrap(self._grad.copy())
        return self._grad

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

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        level = self.level
        values, parents, exposed = [], [], []
        for x in operands:
            ours = isinstance(x, Variable) and x.level == level
            values.append(x._data if ours else x)
            parents.append(x._node if ours else None)
            exposed.append(x._exposed if ours else True)
        result = primitive(*values, **params)
        if not primitive.multiple and (primitive is stop_gradient or result.dtype.kind == "b"):
            return result.copy() if primitive.views else result

        node = None
        if any(parents) and level > levels.paused() and (primitive.multiple or result.dtype.kind == "f"):
            reads = primitive.reads(tuple([parent is not None for parent in parents]))
            for index, value in enumerate(values):
                if not reads[index]:
                    values[index] = parents[index] or (
                        type_of(value) if getattr(value, "shape", ()) else snapshot(value)
                    )
                elif exposed[index] and (_copying.get() or isinstance(value, Wrapper)):
                    values[index] = snapshot(value)
            node = Node(primitive, params, parents, values, result if reads[-1] else None)
        if primitive.multiple:
            if node is not None and node.result is None:
                node.result = tuple(map(type_of, result))
            return self._wrap_results(node, result)
        variable = self.wrap(result, level, None, primitive.views and exposed[0])
        if node is not None:
            variable._own(node)
        return variable

    def backward(self, retain_grad: bool = False, create_graph: bool = False) -> None:
        """Add to the `grad` of each leaf its gradient, starting from this Variable's `grad` or else from ones.

        `retain_grad` keeps the gradients of intermediate results too. `create_graph` records the backward pass itself,
        so that the gradients can be differentiated in turn.
        """
        if self._node is None:
            raise RuntimeError(
                "backward() was called on a constant: it was computed under no_grad, or from nothing that requires a "
                "gradient. Make the inputs float Variables."
            )
        if self.level != 0:
            raise RuntimeError("backward() cannot run on a value inside a transform; use bb.grad there.")
        preset = self.grad
        if preset is None:
            seed = np.ones(self.shape, self.dtype)
        else:
            seed = preset.snapshot() if create_graph else snapshot(preset._data)
        found = []
        with np.errstate(all="ignore"), levels.pause(-1):
            for node, gradient in backpropagate([(self._node, seed)], self._attach if create_graph else None):
                if (retain_grad or not node.parents) and node.owner and (owner := node.owner()) is not None:
                    found.append((owner, gradient))
            # No grad changes until the walk has succeeded.
            for owner, gradient in found:
                earlier = None if owner is self and preset is not None else owner.grad
                if earlier is not None:
                    gradient = (earlier if create_graph else earlier._data) + gradient
                if isinstance(gradient, Wrapper) and gradient.level > 0:
                    raise RuntimeError("backward() cannot write a transform's values into .grad; use bb.grad there.")
                owner._grad = gradient.snapshot() if isinstance(gradient, Variable) else owner.wrap(gradient)
        self._spent = True

    def detach(self) -> "Variable":
        """A copy that no gradient passes through."""
        return self.result_type(stop_gradient(self), requires_grad=False)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._data.item()

    def snapshot(self) -> "Variable":
        return self.wrap(snapshot(self._data) if self._exposed else self._data, self.level, self._node)

    def repoint(self, value: "Variable") -> None:
        recording = self.level > levels.paused()
        if recording and value._node is not None:
            if isinstance(self, Parameter):
                raise RuntimeError("a Parameter cannot be changed in place in a graph; write to its .data instead.")
            self._node, self._spent = value._node, False
            if value._node.parents:
                self._own(value._node)
        elif recording or self.level != 0:
            self._node = None
        # Outside a graph this is an ordinary write, which other holders of the array see.
        if self._exposed and self._origin is None and self.level == 0 and value._node is None:
            self._data[...] = value._data
        elif self._origin is None and value._exposed:
            self._data, self._exposed = snapshot(value._data), False
        else:
            self._data, self._exposed = value._data, value._exposed

    def release(self) -> Value:
        if self._node is not None and not self._spent and self.level > levels.paused():
            raise TypeError(
                "this would turn a Variable into a plain array or number, and lose its gradient. Use np.stack for "
                "np.array([...]), @ for .dot, np.sin for math.sin, and np.zeros(n, like=v) for an array to write "
                "into. For the value alone, use .item(), .detach() or .data."
            )
        return self.data

    def layout(self) -> np.ndarray:
        return np.empty_like(self._data, bool) if isinstance(self._data, np.ndarray) else super().layout()

    def follow(self, origin: Origin) -> None:
        super().follow(origin)
        if self._exposed and isinstance(self._data, Array) and isinstance(origin.parent, Variable):
            self._data.follow(origin._replace(parent=origin.parent._data))

    def _own(self, node: Node) -> None:
        data = self._data
        node.shape, node.dtype, node.owner, node.name = data.shape, data.dtype, weakref.ref(self), self._name
        self._node = node

    def _expose(self) -> None:
        """Hand the data to user code. Graphs and other Variables may hold it too, and they keep the original."""
        root: Any
        root, *views = family(self)
        if not root._exposed:
            if isinstance(root._data, Wrapper):
                root._data = root._data.snapshot()
                if isinstance(root._data, Traced):
                    root._data.scalar = root._data.weak = False
            elif type(root._data) is not np.ndarray or root._data.base is not None or sys.getrefcount(root._data) > 2:
                root._data = np.array(root._data, order="K" if all(np.asarray(root._data).strides) else "C")
            root._exposed = True
        for each in views:
            assert isinstance(each, Variable) and each._origin is not None
            if not each._exposed:
                each._data, each._exposed = each._origin.apply(each._origin.parent._data), True  # type: ignore[attr-defined]
                each.follow(each._origin)

    def _wrap_results(self, node: Node | None, results: Sequence[Value]) -> tuple[Value, ...]:
        variables: list[Value] = []
        for index, result in enumerate(results):
            kind = result.dtype.kind
            if isinstance(result, ArrayType):
                variables.append(result)
            elif kind == "b":
                variables.append(snapshot(result))
            else:
                variables.append(self.wrap(result, self.level))
                if node is not None and kind == "f":
                    variables[-1]._own(Node(None, {"index": index}, [node]))
        return tuple(variables)

    def _attach(self, node: Node) -> tuple[Sequence[Value], Value]:
        operands = [
            value if parent is None or value is parent else self.wrap(value, self.level, parent)
            for value, parent in zip(node.operands, node.parents, strict=True)
        ]
        if isinstance(node.result, tuple):
            return operands, self._wrap_results(node, node.result)
        return operands, None if node.result is None else self.wrap(node.result, self.level, node)

    def __bool__(self) -> bool:
        return bool(self._data)

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return self._data.__index__()

    def __format__(self, spec: str) -> str:
        return (
            format(self._data if self.shape or isinstance(self._data, Wrapper) else self.item(), spec)
            if spec
            else str(self)
        )

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        if isinstance(self._data, Wrapper):
            shown = repr(self._data)
        else:
            shown = np.array2string(np.asarray(self._data), separator=", ", prefix=prefix)
            shown += "" if self.dtype in (np.float64, np.int64) else f", dtype={self.dtype}"
        return prefix + shown + ("" if self._name is None else f", name={self._name!r}") + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.creator is not None:
            raise TypeError("a Variable that is part of a graph cannot be copied or pickled; use .detach() or .copy().")
        return (
            _restore,
            (type(self), self.data, self._name, self.requires_grad, self.grad),
            getattr(self, "__dict__", None),
        )


class Parameter(Variable):
    """A Variable that modules list and optimizers update."""

    __slots__ = ()


def _restore(kind: type[Variable], data: Value, name: str | None, requires_grad: bool, grad: Any) -> Variable:
    variable = object.__new__(kind)
    Variable.__init__(variable, data, name, requires_grad=requires_grad)
    variable.grad = grad
    return variable


Variable.result_type = Variable
