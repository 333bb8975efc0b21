"""`Variable`: the array type that records a graph for reverse-mode differentiation.

Users' Variables are at level 0, or at an odd level if they were made inside a transform. The even levels above 0 are
the reverse-mode transforms' own.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import ref

import numpy as np

from bibun.autodiff import nesting, presence, shortcuts
from bibun.autodiff.graph import Extended, Node, backpropagate, extended
from bibun.autodiff.storage import Storage, keep_references, saved
from bibun.ops import levels
from bibun.ops.devices import DeviceArray, checked_device, device_of, refuse_mixture, to_device
from bibun.ops.elementwise import stop_gradient
from bibun.ops.levels import paused
from bibun.ops.operands import array_operand
from bibun.ops.primitive import PLAIN, ArrayType, Primitive, Shape, Value, Wrapper, placeholder, snapshot, type_of
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.windows import Region, place
from bibun.tape.tracing import Traced, is_users

__all__ = ["Deferred", "Parameter", "Unread", "Variable", "keep_references"]

_new = object.__new__


class Unread(NamedTuple):
    """Stands in `Variable._grad` while a step is traced, to learn whether the step reads its earlier gradient."""

    read: Callable[[], Any]


class Deferred(NamedTuple):
    """Stands in `Variable._grad` for a gradient that a compiled step has left to be computed if it is read."""

    compute: Callable[[], np.ndarray]
    shape: Shape


class Variable(Storage):
    """An array that remembers how it was computed, so that `backward` can find gradients.

    Float data is differentiable unless `requires_grad=False`. An ndarray is wrapped, not copied.
    """

    __slots__ = ("_computed", "_grad", "_name", "_spent")
    _computed: bool | None
    """An operation made it, so that NumPy would have a scalar here if it is 0-d. None if that one gives an array."""
    _grad: "Variable | np.ndarray | DeviceArray | Unread | Deferred | None"
    """An ndarray here is a compiled step's buffer, which `grad` copies when it is read."""
    _spent: bool
    """`backward` has been called on it, so that `float` loses nothing."""
    result_type: ClassVar[type["Variable"]]

    def __init__(self, data: Any, name: str | None = None, *, requires_grad: bool | None = None) -> None:
        if isinstance(name, bool):
            raise TypeError(f"the second argument is a name, but got {name}; write requires_grad={name}.")
        self._origin = self._views = self._grad = self._node = None
        self._computed = self._spent = self._exposed = False
        self._name, self.level = name, 0
        # Inside a transform it stands above it, so that `backward` can run there. A Parameter outlives the transform.
        innermost = levels.innermost()
        inside = innermost in nesting.running and not isinstance(self, Parameter)
        if inside and isinstance(data, Variable) and data.level < innermost and data.requires_grad:
            self._value, self.level = data.snapshot(), innermost + 1
        else:
            self.data = data
        self.requires_grad = self.dtype.kind == "f" if requires_grad is None else requires_grad
        if inside and self.requires_grad:
            self.level = innermost + 1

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

    # Recording the graph.

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        level = self.level
        values = []
        parents = []
        wanted: tuple[bool, ...] = ()
        plain = primitive.direct
        for x in operands:
            parent = None
            if isinstance(x, Variable) and x.level == level:
                x, parent = x._value, x._node
            values.append(x)
            parents.append(parent)
            wanted += (parent is not None,)
            if type(x) not in PLAIN and isinstance(x, Wrapper):
                plain = False
                if isinstance(x, DeviceArray):
                    _check_devices(operands)
        recording = True in wanted and level > paused()
        if primitive.multiple:
            return self._apply_multiple(primitive, operands, params, values, parents if recording else None)

        result = primitive.evaluate(*values, **params) if plain else primitive(*values, **params)
        kind = result.dtype.kind
        if primitive is stop_gradient or (kind == "b" and self._value.dtype.kind != "b"):
            return result
        exposed = primitive.views and (values[0] is operands[0] or operands[0]._exposed)
        if recording and kind == "f":
            variable = self.result(result, _record(primitive, operands, params, values, parents, result, wanted))
        else:
            variable = self.wrap(result, level)
        variable._exposed, variable._computed = exposed, not primitive.views
        return variable

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Value:
        if not kwargs and method == "__call__" and (shortcut := shortcuts.SHORTCUTS.get(ufunc)):
            return shortcut(*inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    __add__, __radd__ = shortcuts.operators(np.add)
    __sub__, __rsub__ = shortcuts.operators(np.subtract)
    __mul__, __rmul__ = shortcuts.operators(np.multiply)
    __truediv__, __rtruediv__ = shortcuts.operators(np.divide)
    __neg__, _squared = shortcuts.SHORTCUTS[np.negative], shortcuts.SHORTCUTS[np.square]

    def __pow__(self, other: Any) -> Value:
        return self._squared() if type(other) is int and other == 2 else super().__pow__(other)

    def _apply_multiple(
        self, primitive: Any, operands: Sequence[Value], params: dict[str, Any], values: list, parents: list | None
    ) -> tuple[Value, ...]:
        if parents is None:
            return self._wrap_results(None, primitive(*values, **params))
        if hasattr(primitive, "run_saving"):
            results, saved = primitive.run_saving(tuple(map(bool, parents)), tuple(values), **params)
            node = _record(primitive, operands, params, values, parents, None)
            node.result = extended(results, saved)
        else:
            results = tuple(primitive(*values, **params))
            node = _record(primitive, operands, params, values, parents, results)
            node.result = node.result or tuple(map(type_of, results))
        return self._wrap_results(node, results)

    def _wrap_results(self, node: Node | None, results: Sequence[Value]) -> tuple[Value, ...]:
        variables: list[Value] = []
        for index, result in enumerate(results):
            if isinstance(result, ArrayType):
                variables.append(result)
            elif result.dtype.kind == "b":
                variables.append(snapshot(result))
            else:
                variables.append(variable := self.wrap(result, self.level))
                variable._computed = True
                if node is not None and result.dtype.kind == "f":
                    variable._own(Node(None, {"index": index}, [node]))
        return tuple(variables)

    def _own(self, node: Node) -> None:
        data = self._value
        node.shape = data.shape
        node.dtype = data.dtype
        node.owner = ref(self)
        node.name = self._name
        self._node = node

    # Walking it.

    def backward(self, retain_grad: bool = False, create_graph: bool = False) -> None:
        """Add to the `grad` of each leaf its gradient, starting from this Variable's `grad` or else from ones.

        `retain_grad` keeps the gradients of intermediate results too. `create_graph` records the backward pass itself,
        so that the gradients can be differentiated in turn.
        """
        if type(retain_grad) is not bool and not isinstance(retain_grad, int | np.bool_):
            raise TypeError("backward takes no gradient; set y.grad = gradient, and then call y.backward().")
        if self.level != 0 and (self._in_transform or _depends_on_users_variables(self._value)):
            nesting.refuse_backward()
        if self._node is None:
            raise RuntimeError(
                "backward() was called on a constant: it was computed under no_grad, or from nothing that requires a "
                "gradient. Make the inputs float Variables."
            )
        if create_graph:
            with levels.pause(min(paused(), self.level - 1)):
                self._accumulate(self._node, retain_grad, create_graph)
        else:
            self._accumulate(self._node, retain_grad, create_graph)
        self._spent = True

    @np.errstate(all="ignore")
    def _accumulate(self, root: Node, retain_grad: bool, create_graph: bool) -> None:
        level, preset = self.level, self.grad
        if preset is None:
            seed = np.ones(self.shape, self.dtype) if root.shape else np.array(1, self.dtype)
        else:
            seed = preset.snapshot() if create_graph else snapshot(preset._value)
        if isinstance(self._value, DeviceArray) and not isinstance(seed, Wrapper):
            seed = to_device(seed, "cuda")
        found: dict[Variable, Variable] = {}
        conditions = presence.conditions(root) if isinstance(self._value, Traced) and not level else {}
        for node, gradient in backpropagate([(root, seed)], self._attach if create_graph else None, not retain_grad):
            if node.owner is None or (owner := node.owner()) is None or owner._node is None:
                continue
            if conditions and conditions[node] is False:  # No loop or branch on the way can reach it.
                continue
            if owner._grad is None and type(gradient) in PLAIN and type(owner._value) in PLAIN and owner not in found:
                found[owner] = owner.wrap(gradient, level)  # The usual case, for which none of the rest matters.
                continue
            # A Variable that was frozen and thawed between two uses has two leaves.
            earlier = found.get(owner, None if node is root and owner is self else owner.grad)
            if earlier is not None:
                gradient = (earlier if create_graph else earlier._value) + gradient
            if isinstance(gradient, Wrapper) and gradient.level > level:
                nesting.refuse_backward()
            if isinstance(owner._value, Traced) and not isinstance(gradient, Wrapper):
                gradient = owner._value.recorder.lift(gradient)  # A traced step may write into a constant gradient too.
            ours = isinstance(gradient, Variable) and gradient.level == level
            found[owner] = gradient.snapshot() if ours else owner.wrap(gradient, level)
            if conditions:
                presence.note(found[owner], presence.either(presence.of(earlier), conditions[node]))
        # No grad changes until the walk has succeeded.
        for owner, gradient in found.items():
            owner._grad = gradient

    def _attach(self, node: Node) -> tuple[Sequence[Value], Value]:
        operands = [
            value if parent is None or value is parent else self.wrap(value, self.level, parent)
            for value, parent in zip(node.operands, node.parents, strict=True)
        ]
        if type(node.result) is Extended:  # What was saved is not joined to the graph, so it is computed again.
            run_saving = node.primitive.run_saving  # type: ignore[union-attr]
            return operands, extended(*run_saving(node.wanted, operands, **node.params))
        if isinstance(node.result, tuple):
            return operands, self._wrap_results(node, node.result)
        return operands, None if node.result is None else self.wrap(node.result, self.level, node)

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
        if self._exposed and data is self._value:  # The last step of `p.data -= step`.
            return
        if self._in_transform:
            raise RuntimeError("the .data of a transform's own array cannot be set; bind a new array to the name.")
        data = array_operand(data)
        if isinstance(data, Variable) and not data._in_transform:
            data = data.release()
        if isinstance(data, Traced) and data.scalar:
            data = as_dtype(data, data.dtype).snapshot()
            data.scalar = False
        for relative in (self, *self.children()):
            relative.unfollow()
        self._value, self._exposed = data, True
        below = data.level if isinstance(data, Wrapper) and data.level > 0 else -1
        self.level = max(below + 1, self.level if self.level - 1 in nesting.running else 0)
        node = self._node
        if node is not None and (node.shape != data.shape or node.dtype != data.dtype):
            node.owner = self._node = self._grad = None
            self.requires_grad = data.dtype.kind == "f"

    @property
    def grad(self) -> Any:
        """The gradient, as a Variable, or None. It accumulates until it is set to None."""
        if self._grad is None or (type(self._grad) is Variable and type(self._grad._value) in PLAIN):
            return self._grad
        if type(self._grad) is Unread:
            self._grad = self._grad.read()
        if isinstance(self._grad, Deferred):
            self._grad = self.wrap(self._grad.compute())
        elif isinstance(self._grad, (np.ndarray, DeviceArray)):
            self._grad = self.wrap(self._grad.copy())
        elif isinstance(self._grad, Variable) and type(self._grad._value) is Traced and is_users(sys._getframe(1)):
            presence.insist(self._grad)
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

    def detach(self) -> "Variable":
        """A copy that no gradient passes through."""
        return self.wrap(stop_gradient(self), self.level)

    # Writes and conversions.

    @property
    def device(self) -> str:
        """Where the data lies: "cpu" or "cuda"."""
        return device_of(self._value)

    def to(self, device: str) -> "Variable":
        """Itself if it is on `device`, "cpu" or "cuda"; otherwise a copy there. No gradient passes between the two."""
        if (isinstance(self._value, Wrapper) and not isinstance(self._value, DeviceArray)) or self.level:
            self.refuse("data cannot change its device under compile or a transform.", "Move it before the call.")
        if self.device == checked_device(device):
            return self
        if self.creator is not None:
            return self.result_type(to_device(self.release(), device), self._name, requires_grad=False)
        return _restore(type(self), to_device(self._value, device), self._name, self.requires_grad, None)

    @property
    def is_scalar(self) -> bool:
        is_marked = self._origin is not None or self._computed is None
        return self._value.shape == () and not is_marked and (self._computed or self._in_transform)

    def mark_as_array(self) -> None:
        self._computed = None

    @property
    def _in_transform(self) -> bool:
        """Whether this is a transform's own Variable, rather than a user's."""
        return self.level > 0 and self.level % 2 == 0

    def snapshot(self) -> "Variable":
        return self.wrap(snapshot(self._value) if self._exposed else self._value, self.level, self._node)

    def repoint(self, value: "Variable") -> None:
        old, new = self._node, value._node
        if self.level <= paused():
            if old is not None and self._in_transform:
                nesting.refuse_unrecorded_write()
        elif isinstance(self, Parameter) and (old or new):
            raise RuntimeError("a Parameter cannot be changed in place in a graph; write to its .data instead.")
        else:
            self._node, self._spent = new, False
            # One `grad` holds one gradient: a leaf's stays that of the value it began with.
            if old is None or (old.parents and old.owner is not None and old.owner() is self):
                if old is not None:
                    old.owner = None
                if new is not None and new.parents:
                    self._own(new)
        self._take(value, in_place=self.level == 0 and new is None)

    def overwrite(self, region: Region, part: Value) -> bool:
        """Without this, a loop that fills an array would copy all of it at each step."""
        ours = isinstance(part, Variable) and part.level == self.level
        values, parent = (part._value, part._node) if ours else (part, None)
        if self._exposed or self._origin or self._views or self.level <= paused() or isinstance(self, Parameter):
            return False
        if type(self._value) is not np.ndarray or isinstance(values, Wrapper) or not self._holds_alone():
            return False
        region.view(self._value)[...] = values
        result, parents = self.wrap(self._value, self.level), [self._node, parent]
        if any(parents):
            params = {"region": region, "add": False}
            result._own(_record(place, [self, part], params, [self._value, values], parents, None))
        self.repoint(result)
        return True

    def release(self) -> Value:
        ended = self._in_transform and self.level not in nesting.running
        if self._node is not None and not self._spent and self.level > paused() and not ended:
            nesting.refuse_release()
        return self._expose()

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        return prefix + self._show(prefix) + ("" if self._name is None else f", name={self._name!r}") + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._in_transform:
            return super().__reduce__()
        if self.creator is not None:
            raise TypeError("a Variable that is part of a graph cannot be copied or pickled; use .detach() or .copy().")
        grad = None if self.grad is None else self.grad.data
        return _restore, (type(self), self.data, self._name, self.requires_grad, grad), getattr(self, "__dict__", None)


Variable.result_type = Variable


class Parameter(Variable):
    """A Variable that modules list and optimizers update."""

    __slots__ = ()


def _record(
    primitive: Primitive,
    operands: Sequence[Value],
    params: dict[str, Any],
    values: list,
    parents: list,
    result: Value,
    wanted: tuple[bool, ...] = (),
) -> Node:
    """A node that keeps only what the primitive's rule reads, out of reach of later writes."""
    node = Node(primitive, params, parents, values, None, wanted)
    reads = primitive.reads(node.wanted)
    if reads[-1]:
        node.result = result
    for index, value in enumerate(values):
        if reads[index]:
            values[index] = saved(value, value is operands[index] or operands[index]._exposed)
        else:
            values[index] = parents[index] or placeholder(value)
    return node


def _check_devices(operands: Sequence[Value]) -> None:
    """Plain arrays and single numbers are constants, which go where they are needed. Other Variables do not."""
    for x in operands:
        if isinstance(x, Variable) and type(x._value) is np.ndarray and x.shape:
            refuse_mixture(f"the {type(x).__name__} {x.name or type_of(x)}")


def _depends_on_users_variables(value: Value) -> bool:
    """Whether the value holds, under its transforms, a Variable whose `grad` a user expects `backward` to set."""
    if isinstance(value, Variable):
        return (value._node is not None and not value._in_transform) or _depends_on_users_variables(value._value)
    if isinstance(value, Traced):
        return value.level > 0 and any(map(_depends_on_users_variables, value.recorder.captured))
    return isinstance(value, nesting.Transformed) and any(map(_depends_on_users_variables, value.sources()))


def _restore(kind: type[Variable], data: Value, name: str | None, requires_grad: bool, grad: Any) -> Variable:
    variable = object.__new__(kind)
    Variable.__init__(variable, data, name, requires_grad=requires_grad)
    variable.grad = grad
    return variable
