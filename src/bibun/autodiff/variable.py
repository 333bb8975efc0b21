"""`Variable`: the array type that records a graph for reverse-mode differentiation.

NumPy's functions and operators all end in `apply`, which computes a result and gives it a node. `backward` walks those
nodes and adds to each leaf's `grad`. Those two are the whole idea, and the rest of the class makes it safe:

Levels keep nested derivatives apart. A Variable records only the operands of its own level, and takes any lower one for
a constant. Users' Variables are at level 0, or at an odd level if they were made inside a transform. The even levels
above 0 are the reverse-mode transforms' own.

No later write may change what a graph has saved. So data is either *exposed*, which means that users' code can reach
and change it, or it never changes. A graph copies only exposed data, and `_expose` only data that something else holds.
"""

import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn
from weakref import ref

import numpy as np

from bibun.autodiff import nesting, paths
from bibun.autodiff.arithmetic import add_operators
from bibun.autodiff.backward import backpropagate
from bibun.autodiff.graph import Node, picked, record
from bibun.ops import devices, levels, nans, path_conditions
from bibun.ops.array import Array
from bibun.ops.complex_parts import conj
from bibun.ops.cones import MAGNITUDES, squared_magnitude
from bibun.ops.conversions import refused_conversion
from bibun.ops.elementwise import stop_gradient
from bibun.ops.levels import paused
from bibun.ops.nans import detecting
from bibun.ops.operands import array_operand
from bibun.ops.primitive import (
    PLAIN,
    ArrayType,
    Primitive,
    Shape,
    Value,
    Wrapper,
    shape_property,
    snapshot,
    type_of,
)
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.views import Origin, RunTimeView, as_array, family
from bibun.ops.windows import Region, place

_new = object.__new__


class LazyGradient:
    """Stands in a Variable's `_grad` until `grad` is first read."""

    __slots__ = ()

    def resolve(self) -> Any:
        """The gradient: a Variable, None, or an array that nothing else will change."""
        raise NotImplementedError


class UnknownGradientError(RuntimeError):
    """A part of the gradient arose inside an operation, where the backward pass cannot see it."""


class _Unknown(LazyGradient):
    """That of a Variable which a node `bypasses`."""

    def resolve(self) -> NoReturn:
        raise UnknownGradientError(
            "retain_grad cannot give the gradient of this result of a native loop, as another result may have been "
            "computed from it inside that loop. Call backward() in the compiled function, or compute the other result "
            "after the loop."
        )


class Variable(Array):
    """An array that remembers how it was computed, so that `backward` can find gradients.

    Float and complex data is differentiable unless `requires_grad=False`. An ndarray is wrapped, not copied.
    """

    __slots__ = ("_computed", "_exposed", "_grad", "_name", "_node", "_spent", "_value", "level")
    _value: Value
    """Not `_data`: `np.ma` takes that from any object, and would lose the gradient."""
    _node: Node | None
    """None for a constant."""
    _grad: Any
    """A Variable, None, a `LazyGradient`, or an array that its owner will overwrite and that is copied when read."""
    _name: str | None
    _exposed: bool
    _computed: bool | None
    """True if an operation made it, for NumPy then has a scalar in place of a 0-d array. None if it stays an array."""
    _spent: bool
    """`backward` has been called on it, so converting it to a `float` can no longer lose a gradient."""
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
        self.requires_grad = self.dtype.kind in "fc" if requires_grad is None else requires_grad
        if inside and self.requires_grad:
            self.level = innermost + 1

    # Recording the graph.

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        """Take the operands out of their Variables, compute the result, and record how it came about."""
        level = self.level
        values = []
        parents = []
        wanted: tuple[bool, ...] = ()
        plain = primitive.direct  # No operand holds another kind of array, so NumPy can compute the result at once.
        for x in operands:
            parent = None
            if isinstance(x, Variable) and x.level == level:  # Anything of a lower level is a constant here.
                x, parent = x._value, x._node
            values.append(x)
            parents.append(parent)
            wanted += (parent is not None,)
            if type(x) not in PLAIN and isinstance(x, Wrapper):
                plain = False
                if x.device != "cpu":
                    _refuse_variables_on_cpu(operands)
        recording, node = True in wanted and level > paused(), None
        if recording and (first := parents[0]) and first.primitive in MAGNITUDES:
            # `abs(x) ** 2` is smooth at 0 though `abs` is not, so it is recorded as a function of `x`.
            signed = self.wrap(first.operands[0], level, first.parents[0])
            result = squared_magnitude(primitive, operands, signed, partial(_is_magnitude_of, signed._node))
            if result is not None:
                return result

        if recording and primitive.multiple:
            result, residuals = primitive.call_with_residuals(wanted, tuple(values), params)
            node = record(primitive, operands, params, values, parents, (*result, *residuals), wanted)
            node.result = node.result or tuple(map(type_of, result))
        else:
            result = primitive.evaluate(*values, **params) if plain else primitive(*values, **params)
            if recording and result.dtype.kind in "fc" and primitive is not stop_gradient:
                node = record(primitive, operands, params, values, parents, result, wanted)
        if detecting():
            nans.check_result(primitive, operands, result)
            if node is not None:
                node.line = nans.users_line()

        if primitive.multiple:
            return self._wrap_results(node, result)
        if node is not None:
            variable = self._wrap_result(result, node)
        elif primitive is stop_gradient or (result.dtype.kind == "b" and self._value.dtype.kind != "b"):
            return result  # A comparison gives a plain mask.
        else:
            variable = self.wrap(result, level)
            variable._computed = True
        if primitive.views:  # A view of memory that users' code can reach is within its reach too.
            source = operands[0]
            variable._exposed = not (isinstance(source, Variable) and source.level == level) or source._exposed
            variable._computed = False
        return variable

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

    def _own(self, node: Node) -> None:
        """Become the Variable that the node stands for."""
        node.shape, node.dtype = self._value.shape, self._value.dtype
        node.owner, node.name = ref(self), self._name
        self._node = node

    def _wrap_result(self, data: Value, node: Node) -> "Variable":
        """`wrap` and `_own` in one call, since every recorded operation needs both."""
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

    def _wrap_results(self, node: Node | None, results: Sequence[Value]) -> tuple[Value, ...]:
        """An operation's several results, each float with its pick. Those that the node did not keep stay types."""
        wrapped: list[Value] = []
        for index, result in enumerate(results):
            if isinstance(result, ArrayType) or result.dtype.kind == "b":
                wrapped.append(snapshot(result))
            elif node is not None and result.dtype.kind in "fc":
                wrapped.append(self._wrap_result(result, picked(node, index)))
            else:
                wrapped.append(constant := self.wrap(result, self.level))
                constant._computed = True
        return tuple(wrapped)

    # Gradients.

    def backward(
        self, retain_grad: bool = False, create_graph: bool = False, *, retain_graph: bool | None = None
    ) -> None:
        """Add to the `grad` of each leaf its gradient, starting from this Variable's `grad` or else from ones.

        `retain_grad` keeps the gradients of intermediate results too. `create_graph` records the backward pass itself,
        so that the gradients can be differentiated in turn. PyTorch's `retain_graph` changes nothing: the graph is
        always kept.
        """
        if type(retain_grad) is not bool and not isinstance(retain_grad, int | np.bool_):
            raise TypeError("backward takes no gradient; set y.grad = gradient, and then call y.backward().")
        if self.level and (self._in_transform or _holds_users_graph(self._value)):
            nesting.refuse_backward()
        if self._node is None:
            raise RuntimeError(
                "backward() was called on a constant: it was computed under no_grad, or from nothing that requires a "
                "gradient. Make the inputs float Variables."
            )
        if create_graph:
            with levels.pause(min(paused(), self.level - 1)):
                found = self._new_gradients(self._node, retain_grad, create_graph)
        else:
            found = self._new_gradients(self._node, retain_grad, create_graph)
        for owner, gradient in found.items():  # Only now, so that a walk that fails changes nothing.
            owner._grad = gradient
        self._spent = True

    @np.errstate(all="ignore")
    def _new_gradients(self, root: Node, retain_grad: bool, create_graph: bool) -> dict["Variable", Any]:
        """What the `grad` of each Variable behind `root` is to become."""
        seed = (root, self._adopted(self._seed(root, create_graph)), None)
        # Behind a branch that is taken only at run time, these say whether a gradient exists at all.
        conditions = paths.conditions(root) if isinstance(self._value, Wrapper) and not self.level else {}
        found: dict[Variable, Any] = {}
        bypassed: list[ref[Variable]] = []
        for node, gradient, _ in backpropagate([seed], self._attach if create_graph else None, not retain_grad):
            bypassed += node.bypasses
            owner = None if node.owner is None else node.owner()
            if owner is None or owner._node is None or (conditions and conditions[node] is False):
                continue
            if node.dtype.kind == "c":  # Users get PyTorch's convention, which is the conjugate of the rules'.
                gradient = conj(gradient)
            # A Variable that was frozen and thawed between two uses has two leaves.
            earlier = found.get(owner, None if node is root and owner is self else owner.grad)
            if earlier is not None:
                gradient = (earlier if create_graph else earlier._value) + gradient
            found[owner] = owner._as_grad(gradient, self.level)
            if conditions:
                condition = path_conditions.either(path_conditions.of(earlier), conditions[node])
                path_conditions.keep(found[owner], condition)
                path_conditions.vouch(found[owner]._value, condition)
        if conditions:
            path_conditions.end(found.values())
        for reference in bypassed:
            if (owner := reference()) is not None:  # Whoever made the operation can still avoid it, if told at once.
                found[owner] = _Unknown().resolve() if isinstance(owner._value, Wrapper) else _Unknown()
        return found

    def _seed(self, root: Node, create_graph: bool) -> Value:
        """The gradient with which the walk starts."""
        if (preset := self.grad) is not None:
            return conj(preset.snapshot() if create_graph else snapshot(preset._value))
        if self.dtype.kind == "c":
            raise TypeError("backward() needs a real loss, but this is complex; take its .real, or its abs.")
        return np.ones(root.shape, self.dtype) if root.shape else np.array(1, self.dtype)

    def _as_grad(self, gradient: Value, level: int) -> "Variable":
        """It is a Variable already if the walk was recorded. One of a higher level belongs to a transform."""
        if not isinstance(gradient, Wrapper) or gradient.level < level:
            return self.wrap(self._adopted(gradient), level)
        return as_array(gradient.snapshot()) if gradient.level == level else nesting.refuse_backward()

    def _adopted(self, gradient: Value) -> Value:
        """A gradient that is a plain constant, as the same kind of array as this Variable's data."""
        if type(self._value) in PLAIN or isinstance(gradient, Wrapper) or not isinstance(self._value, Wrapper):
            return gradient
        return self._value.adopt(gradient)

    def _attach(self, node: Node) -> tuple[Sequence[Value], Value]:
        """A node's operands and result as Variables in the graph, so that its rule is recorded as it runs."""
        operands = [
            value if parent is None or value is parent else self.wrap(value, self.level, parent)
            for value, parent in zip(node.operands, node.parents, strict=True)
        ]
        if node.primitive.has_residuals:  # They are not joined to the graph, so they are computed again.
            results, residuals = node.primitive.call_with_residuals(node.wanted, operands, node.params)
            return operands, (*results, *residuals)
        if node.primitive.multiple:
            return operands, self._wrap_results(node, node.result)
        return operands, None if node.result is None else self.wrap(node.result, self.level, node)

    @property
    def grad(self) -> Any:
        """The gradient, as a Variable, or None. It accumulates until it is set to None."""
        grad = self._grad
        if grad is not None and not isinstance(grad, Variable):
            grad = grad.resolve() if isinstance(grad, LazyGradient) else grad.copy()
            self._grad = grad = grad if grad is None or isinstance(grad, Variable) else self.wrap(grad)
        return grad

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
    def requires_grad(self) -> bool:
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if not required:
            self._node = None
        elif self.dtype.kind not in "fc":
            raise TypeError(f"only float data has gradients, but this is {self.dtype}; convert it with astype.")
        elif self._node is None:
            self._computed = False
            self._own(Node(None, {}, ()))

    def requires_grad_(self, requires_grad: bool = True) -> "Variable":
        """PyTorch's way to set `requires_grad`."""
        self.requires_grad = requires_grad
        return self

    @property
    def creator(self) -> Node | None:
        """The operation that made this Variable, or None for a leaf or a constant."""
        return self._node if self._node is not None and self._node.parents else None

    def detach(self) -> "Variable":
        """A copy that no gradient passes through."""
        return self.wrap(stop_gradient(self), self.level)

    # Handing the data out.

    @property
    def data(self) -> Any:
        """The values, as an array that may be changed in place. No graph is affected by that."""
        if self.level and self._in_transform and isinstance(self._value, Wrapper) and self._value.level >= 0:
            # Otherwise an outer transform would differentiate what this one does not.
            return nesting.values_only(self)
        return self._value if self._exposed else self._expose()

    @data.setter
    def data(self, data: Any) -> None:
        if self._exposed and data is self._value:  # `p.data -= step` ends by setting the same array.
            return
        if self._in_transform:
            raise RuntimeError("the .data of a transform's own array cannot be set; bind a new array to the name.")
        data = array_operand(data)
        if isinstance(data, Variable) and not data._in_transform:
            data = data.concretize()
        if isinstance(data, Wrapper) and data.is_scalar:
            data = as_array(data.snapshot())
        if self._origin or self._views:
            for relative in (self, *self.children()):
                relative.unfollow()
        self._value, self._exposed = data, True
        below = data.level if isinstance(data, Wrapper) and data.level > 0 else -1
        self.level = max(below + 1, self.level if self.level - 1 in nesting.running else 0)
        node = self._node  # It keeps its place in the graph, unless its type changes.
        if node is not None and (node.shape != data.shape or node.dtype != data.dtype):
            node.owner = self._node = self._grad = None
            self.requires_grad = data.dtype.kind in "fc"

    def concretize(self) -> Value:
        """The data, for `float` or `np.asarray`. It raises where that would silently lose a gradient."""
        ended = self._in_transform and self.level not in nesting.running
        if self._node is not None and not self._spent and self.level > paused() and not ended:  # noqa: SIM102
            if not paths.may_be_constant(self._node, nesting.LOSES_GRADIENT):
                nesting.refuse_concretization()
        return self._expose()

    def _expose(self) -> Value:
        """Hand the data to users' code. Graphs and other Variables may hold it too, and they keep the original."""
        if self._exposed:
            return self._value
        members: list[Any] = family(self)
        root = members[0]
        if not root._exposed:
            if isinstance(root._value, Wrapper):
                root._value = as_array(root._value.snapshot())
            elif type(root._value) is not np.ndarray:
                root._value = np.array(root._value)
            elif not root._holds_alone():
                root._value = np.array(root._value, order="K" if all(root._value.strides) else "C")
            root._exposed = True
        for view in members[1:]:
            if not view._exposed:
                view._value, view._exposed = view._origin.apply(view._origin.parent._value), True
                view.follow(view._origin)
        return self._value

    def _holds_alone(self) -> bool:
        """Whether nothing else refers to the memory of its ndarray."""
        return self._value.base is None and sys.getrefcount(self._value) <= 2 and self._value.flags.writeable

    def snapshot(self) -> "Variable":
        """The present value with its place in the graph, which later writes into this Variable do not reach."""
        copy = self.wrap(snapshot(self._value) if self._exposed else self._value, self.level, self._node)
        copy._computed = self._computed if self._origin is None else None  # It is a scalar only if this is.
        return copy

    def sources(self) -> Sequence[Value]:
        return [self._value]

    # Writes and views, as `ops/views.py` calls for them. A write computes a new value with a new node.

    def rebind(self, value: "Variable") -> None:
        """Take over the node and the data of `value`."""
        old, new = self._node, value._node
        if self.level <= paused():
            if old is not None and self._in_transform:
                nesting.refuse_unrecorded_write()
        elif self._is_parameter and (old or new):
            raise RuntimeError("a Parameter cannot be changed in place in a graph; write to its .data instead.")
        else:
            self._node, self._spent = new, False
            # One `grad` holds one gradient: a leaf's stays that of the value it began with.
            if old is None or (old.parents and old.owner is not None and old.owner() is self):
                if old is not None:
                    old.owner = None
                if new is not None and new.parents:
                    self._own(new)

        if self._origin is not None:  # A view shares its parent's new data.
            self._value, self._exposed = value._value, value._exposed
        elif self._exposed and self.level == 0 and new is None:  # An ordinary write, which other holders see.
            self._value[...] = value._value
        else:  # `out=` can bring another Variable's own data here, which must not become shared.
            self._value, self._exposed = snapshot(value._value) if value._exposed else value._value, False

    def overwrite(self, region: Region, part: Value) -> bool:
        """Write in place if nothing else holds the data. A loop that fills an array then does not copy it each time."""
        ours = isinstance(part, Variable) and part.level == self.level
        values, parent = (part._value, part._node) if ours else (part, None)
        if self._exposed or self._origin or self._views or self.level <= paused() or self._is_parameter:
            return False
        if type(self._value) is not np.ndarray or isinstance(values, Wrapper) or not self._holds_alone():
            return False
        region.view(self._value)[...] = values
        result, parents = self.wrap(self._value, self.level), [self._node, parent]
        if any(parents):
            params = {"region": region, "add": False}
            result._own(record(place, [self, part], params, [self._value, values], parents, None))
        self.rebind(result)
        return True

    def follow(self, origin: Origin) -> None:
        """Become a view, which is computed again whenever its parent is written into."""
        parent = origin.parent
        if parent.is_scalar:  # A scalar has no memory to share.
            self._computed = nesting.keeps_scalar(origin) or None
            return
        super().follow(origin)
        if isinstance(parent, Variable):
            if isinstance(origin.primitive, RunTimeView) and parent._exposed:
                self._value, self._exposed = snapshot(self._value), True  # It was gathered, but eagerly it is a view.
            if self._exposed and isinstance(self._value, Array):
                self._value.follow(origin._replace(parent=parent._value))

    def layout(self) -> np.ndarray:
        if self._exposed and type(self._value) is np.ndarray and not self._value.flags.forc:
            return self._value  # A stand-in would lack its gaps.
        return nesting.layout_of(self._value)

    # What any array has.

    @shape_property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def size(self) -> int:
        return self._value.size

    def numel(self) -> int:
        """PyTorch's name for `size`."""
        return self.size

    @property
    def is_scalar(self) -> bool:
        is_marked = self._origin is not None or self._computed is None
        return self._value.shape == () and not is_marked and (self._computed or self._in_transform)

    def mark_as_array(self) -> None:
        self._computed = None

    @property
    def _in_transform(self) -> bool:
        return self.level > 0 and self.level % 2 == 0

    @property
    def name(self) -> str | None:
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._name = name
        if self._node is not None:
            self._node.name = name

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._value.item()

    def __bool__(self) -> bool:
        return bool(self._value)

    def __index__(self) -> int:
        return self._value.__index__()

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        if isinstance(self._value, Wrapper):
            shown = repr(self._value)
        else:
            shown = np.array2string(np.asarray(self._value), separator=", ", prefix=prefix)
            shown += "" if self.dtype in (np.float64, np.complex128, np.int64, bool) else f", dtype={self.dtype}"
        return prefix + shown + ("" if self._name is None else f", name={self._name!r}") + ")"

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if isinstance(self._value, Wrapper):
            return format(self._value, spec)
        if self._value.size == 1:
            return format(self.item(), spec)
        return np.array2string(self._value, separator=", ", formatter={"all": lambda x: format(x, spec)})

    # Devices and pickling. Both make copies that are leaves.

    @property
    def device(self) -> str:
        """Where the data lies: "cpu" or "cuda"."""
        return devices.device_of(self._value)

    def to(self, device: str) -> "Variable":
        """Itself if it is on `device`, "cpu" or "cuda"; otherwise a copy there. No gradient passes between the two."""
        if self.level or not devices.is_in_memory(self._value):
            self.refuse("data cannot change its device under compile or a transform.", "Move it before the call.")
        if self.device == devices.checked_device(device):
            return self
        if self.creator is not None:
            return self.result_type(devices.to_device(self.concretize(), device), self._name, requires_grad=False)
        return _restore(type(self), devices.to_device(self._value, device), self._name, self.requires_grad, None)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._in_transform:
            return super().__reduce__()
        if self.creator is not None:
            problem = "a Variable that is part of a graph cannot be copied or pickled; use .detach() or .copy()."
            raise refused_conversion("a Variable v of a graph", "which would lose its gradient", problem)
        grad = None if self.grad is None else self.grad.data
        return _restore, (type(self), self.data, self._name, self.requires_grad, grad), getattr(self, "__dict__", None)


Variable.result_type = Variable
add_operators(Variable)


class Parameter(Variable):
    """A Variable that modules list and optimizers update."""

    __slots__ = ()
    _is_parameter = True


def clear_gradients(variables: Iterable[Variable], set_to_none: bool) -> None:
    for variable in variables:
        if set_to_none:
            variable._grad = None
        elif (condition := path_conditions.of(variable.grad)) is not False:
            variable.grad = 0
            if condition is not True:  # Eagerly it would stay None where a branch that was not taken had left it so.
                path_conditions.keep(variable.grad, condition)


def _is_magnitude_of(signed: Node | None, x: Value) -> bool:
    node = x._node if isinstance(x, Variable) else None
    return node is not None and node.primitive in MAGNITUDES and node.parents[0] is signed


def _holds_users_graph(value: Value) -> bool:
    """Whether the value holds, under its transforms, a Variable whose `grad` a user expects `backward` to set."""
    if isinstance(value, Variable) and value._node is not None and not value._in_transform:
        return True
    return isinstance(value, Wrapper) and any(map(_holds_users_graph, value.sources()))


def _refuse_variables_on_cpu(operands: Sequence[Value]) -> None:
    """Plain arrays and single numbers are constants, which go where they are needed. Other Variables do not."""
    for x in operands:
        if isinstance(x, Variable) and type(x._value) is np.ndarray and x.shape:
            devices.refuse_mixture(f"the {type(x).__name__} {x._name or type_of(x)}")


def _restore(kind: type[Variable], data: Value, name: str | None, requires_grad: bool, grad: Any) -> Variable:
    """Pickles refer to this by its name and module."""
    variable = object.__new__(kind)
    Variable.__init__(variable, data, name, requires_grad=requires_grad)
    variable.grad = grad
    return variable
