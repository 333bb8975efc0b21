"""`Variable`, `Parameter` and `Function` as the book has them, on bibun's engine."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff import variable as engine
from bibun.autodiff.graph import Node, picked
from bibun.custom import function as engine_function
from bibun.custom.rules import CustomRule
from bibun.dezero.graph import Creator, cut, generation_of, history, operation_of
from bibun.dezero.modes import Config, no_grad, test_mode, using_config
from bibun.ops import levels
from bibun.ops.array import Array
from bibun.ops.calling import call_user
from bibun.ops.devices import to_device
from bibun.ops.primitive import Primitive, Value, Wrapper, type_of
from bibun.ops.shaping import as_dtype

__all__ = [
    "Config",
    "Function",
    "Parameter",
    "Variable",
    "as_array",
    "as_variable",
    "no_grad",
    "setup_variable",
    "test_mode",
    "using_config",
]

_REAL = np.dtype(np.float64)
# On integers these mean what they mean on reals, so they have the same derivative.
_SAME_ON_REALS = {
    *("add", "subtract", "multiply", "negative", "positive", "power", "square", "absolute", "maximum", "minimum"),
    *("clip", "where", "relu", "reshape", "transpose", "broadcast", "window", "place", "concatenate", "cast"),
    *("sum", "max", "min", "contract", "gather"),
}
_Base: Any = engine.Variable  # For the parts of its properties.


class Variable(engine.Variable):
    """A `bb.Variable` that may hold None, differentiates integers too, and is never changed by `+=`."""

    __slots__ = ("__dict__",)  # The book's variables take any attribute.

    _unrecorded = False
    """It has no graph, but becomes a leaf when a recorded operation uses it."""

    def __init__(self, data: Any, name: str | None = None, *, requires_grad: bool | None = None) -> None:
        if data is not None and not isinstance(data, np.ndarray | np.generic | Wrapper):
            raise TypeError(f"{type(data)} is not supported: a Variable holds an ndarray or None. Use np.array(data).")
        if requires_grad is None:
            requires_grad = data is not None and data.dtype.kind != "b"
        super().__init__(data, name, requires_grad=requires_grad)

    def _set_data(self, data: Any) -> None:
        if self._exposed and data is self._value:
            return
        differentiable = self._node is not None or (self._exposed and self._value is None)
        if data is None:
            self.unfollow()
            self._value, self._exposed, self._node, self._grad = None, True, None, None
            return
        grad = self._grad
        _Base.data.fset(self, data)
        if differentiable and self._node is None and self.dtype.kind != "b":
            self.requires_grad = True
        if getattr(grad, "shape", None) == self.shape:
            self._grad = grad

    def _set_grad(self, grad: Any) -> None:
        if grad is None:
            self._grad = None
            return
        if isinstance(grad, (np.ndarray, np.generic)) and self.dtype.kind != "f":
            grad = Variable(np.broadcast_to(grad, self.shape).copy(), requires_grad=False)
        _Base.grad.fset(self, grad)

    def _set_requires_grad(self, required: bool) -> None:
        if required and self._node is None and self.dtype.kind in "iu":
            self._own(Node(None, {}, ()))
        elif not required or self._node is None:
            _Base.requires_grad.fset(self, required)

    data = property(_Base.data.fget, _set_data)
    grad = property(_Base.grad.fget, _set_grad)
    requires_grad = property(_Base.requires_grad.fget, _set_requires_grad)

    @property
    def size(self) -> int:
        return 0 if self._value is None else self._value.size

    # Integers. Their nodes are float64, so that no gradient is rounded on its way.

    def _own(self, node: Node) -> None:
        _Base._own(self, node)
        if node.dtype.kind != "f":
            node.dtype = _REAL

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        for x in operands:
            if type(x) is Variable and x._node is None and x._unrecorded:
                x._join_graph()
        result = _Base.apply(self, primitive, operands, params)
        if type(result) is Variable and result._node is None:
            if result._value.dtype.kind in "iu":
                self._record_on_reals(result, primitive, operands, params)
            elif levels.paused() >= 0:
                result._unrecorded = True
        return result

    def _join_graph(self) -> None:
        """In the book, what was computed under `no_grad` is an ordinary input of later graphs."""
        if levels.paused() < 0 and not levels.innermost() and not self.level and self.dtype.kind == "f":
            self._unrecorded, self.requires_grad = False, True

    def _record_on_reals(self, result: Any, primitive: Primitive, operands: Sequence[Value], params: dict) -> None:
        tracked = [x for x in operands if isinstance(x, engine.Variable) and x._node is not None]
        if primitive.name not in _SAME_ON_REALS or not tracked or any(x.dtype.kind == "f" for x in tracked):
            return
        count = 1 if primitive.name == "gather" else len(operands)  # Its other operands are indices.
        reals = [*map(_as_real, operands[:count]), *operands[count:]]
        node = primitive(*reals, **(params | {"dtype": _REAL} if "dtype" in params else params))._node
        if node is not None:
            result._own(node)

    def _wrap_results(self, node: Node | None, results: Sequence[Value]) -> tuple[Value, ...]:
        variables = super()._wrap_results(node, results)
        if node is not None and isinstance(node.primitive, CustomRule):
            for index, each in enumerate(variables):
                if isinstance(each, Variable) and each._node is None:
                    each._own(picked(node, index))
        return variables

    # The graph.

    def backward(
        self, retain_grad: bool = False, create_graph: bool = False, *, retain_graph: bool | None = None
    ) -> None:
        if self._node is None and not self._computed:  # A gradient that turned out not to depend on anything.
            self.requires_grad = True
        super().backward(retain_grad, create_graph)
        assert self._node is not None
        if not retain_grad and self._node.parents:
            self._grad = None
        whole = self.dtype.kind != "f"
        if (whole or create_graph) and not levels.innermost():
            for node in history(self._node):
                if node.owner is not None and isinstance(owner := node.owner(), Variable):
                    if whole:
                        owner._show_whole_gradient()
                    if create_graph and isinstance(owner.grad, Variable):
                        owner.grad._unrecorded = owner.grad._node is None  # A constant slope may be used further.

    def _show_whole_gradient(self) -> None:
        """Where all the arithmetic was in integers, the book prints integer gradients."""
        grad = self.grad
        if grad is not None and self.dtype.kind != "f" and np.all(abs(grad._value) < 2**53):
            whole = np.asarray(grad._value).astype(np.promote_types(self.dtype, np.int32))
            if np.array_equal(whole, grad._value):
                self._grad = self.wrap(whole, grad.level, grad._node)

    def cleargrad(self) -> None:
        self._grad = None

    @property
    def creator(self) -> Any:
        """The `Function` or built-in operation that made this variable, or None."""
        node = self._node
        if node is None or not node.parents:
            return None
        return getattr(operation_of(node).primitive, "function", None) or Creator(node, Variable)

    @creator.setter
    def creator(self, creator: None) -> None:
        if creator is not None:
            raise AttributeError("creator can only be set to None; calling a Function sets it otherwise.")
        self.unchain()

    @property
    def generation(self) -> int:
        return 0 if self._node is None else generation_of(self._node)

    def unchain(self) -> None:
        """Forget how this variable was made, so that gradients stop here."""
        node = self._node
        if node is None or not node.parents:
            return
        if node.owner is not None and node.owner() is self:
            cut(node)
        else:
            self._own(Node(None, {}, ()))

    def unchain_backward(self) -> None:
        """Unchain all the variables that this one was made from."""
        if self._node is not None:
            for node in history(self._node)[:-1]:
                cut(node)

    # What the book spells differently from NumPy.

    def sum(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        return np.sum(self, axis, keepdims=keepdims, **options)

    def max(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        return np.max(self, axis, keepdims=keepdims, **options)

    def min(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        return np.min(self, axis, keepdims=keepdims, **options)

    matmul = Array.dot
    __iadd__, __isub__, __imul__ = Array.__add__, Array.__sub__, Array.__mul__
    __itruediv__, __ipow__, __imatmul__ = Array.__truediv__, Array.__pow__, Array.__matmul__

    def to_cpu(self) -> None:
        move([self], "cpu")

    def to_gpu(self) -> None:
        move([self], "cuda")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.concretize() if self.level else self.data, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Value:
        # `array += variable` rebinds too. Writing into the array would lose the gradient.
        if out is not None and out[0] is inputs[0] and type(out[0]) is np.ndarray:
            out = None
        return super().__array_ufunc__(ufunc, method, *inputs, out=out, **kwargs)

    def __repr__(self) -> str:
        return "variable(" + str(self._value).replace("\n", "\n" + " " * len("variable(")) + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a leaf, so that a model can be copied along with its recurrent state."""
        grad = None if self.grad is None else self.grad.data
        fields = (type(self), self.data, self._name, self.requires_grad, grad)
        return engine._restore, fields, getattr(self, "__dict__", None)


Variable.result_type = Variable


class Parameter(Variable, engine.Parameter):
    """A variable that layers list and optimizers update. No two are equal, so `p in params` works as in the book."""

    __slots__ = ()
    __hash__ = Variable.__hash__
    destination = "cpu"
    """Where its first data will go."""

    # Any other comparison stays NumPy's, because the engine's derivative rules compare variables.
    def __eq__(self, other: object) -> Any:
        return False if isinstance(other, Parameter) and other is not self else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return True if isinstance(other, Parameter) and other is not self else super().__ne__(other)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.array_equal, np.array_equiv, np.isclose, np.allclose):  # These are about the elements.
            args = [each.snapshot() if isinstance(each, Parameter) else each for each in args]
            kwargs = {key: each.snapshot() if isinstance(each, Parameter) else each for key, each in kwargs.items()}
            return function(*args, **kwargs)
        return super().__array_function__(function, types, args, kwargs)


class Function(engine_function.Function):
    """Subclass it with `forward`, on arrays, and `backward`, on variables.

    In `backward`, `self.inputs` are variables and `self.outputs[0]()` is the first output.
    """

    # The latest call stays out of `__dict__`, which the engine takes for what `forward` keeps for `backward`.
    __slots__ = ("_latest",)
    _latest: tuple[list[Any], list[Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "backward" in vars(cls):
            cls.backward = _on_variables(cls.backward)  # type: ignore[method-assign]

    def __call__(self, *inputs: Any) -> Any:
        variables = [as_variable(x) for x in inputs]
        for x in variables:
            if isinstance(x, Variable) and x._unrecorded:
                x._join_graph()
        returned = super().__call__(*variables)
        outputs = [as_result(y) for y in (returned if isinstance(returned, tuple) else [returned])]
        for output in outputs if levels.paused() >= 0 else ():
            output._unrecorded = output._node is None
        node = outputs[0]._node
        if node is not None and node.parents and not levels.innermost():
            operation_of(node).primitive.function = self
            self._latest = (variables, [weakref.ref(y) for y in outputs])
        return outputs if len(outputs) > 1 else outputs[0]

    @property
    def inputs(self) -> Any:
        given = self.__dict__.get("inputs")
        return self._latest[0] if given is None else [as_result(x) for x in given]

    @inputs.setter
    def inputs(self, inputs: Any) -> None:
        self.__dict__["inputs"] = inputs

    @property
    def outputs(self) -> Any:  # type: ignore[override]
        given = self.__dict__.get("outputs")
        return self._latest[1] if given is None else [functools.partial(as_result, y) for y in given]

    @property
    def generation(self) -> int:
        return max(generation_of(x._node) if x._node else 0 for x in self.inputs)

    @property
    def parents(self) -> list[Node | None]:
        """The engine walks a creator as it walks a node."""
        return [x._node for x in self.inputs]


def _on_variables(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def converted(self: Function, *gradients: Any) -> Any:
        returned = call_user(backward, self, *map(as_result, gradients))
        count = len(vars(self).get("inputs", ()))  # The engine sets them; a call by hand gets what was returned.
        if count < 2 or returned is None or type(self).backward is not converted:
            return returned
        # The book leaves out the gradients of trailing inputs, such as labels.
        given = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        return given + (None,) * (count - len(given))

    return converted


def _as_real(x: Value) -> Value:
    if type_of(x).dtype.kind not in "iu" or type(x) is int:
        return x
    if isinstance(x, engine.Variable):
        return Variable.wrap(as_dtype(x._value, _REAL), x.level, x._node)
    return as_dtype(x, _REAL)


def as_array(x: Any, array_module: Any = np) -> Any:
    """A scalar as a 0-d array, and anything else as it is."""
    return array_module.array(x) if np.isscalar(x) else x


def as_variable(obj: Any) -> Any:
    return obj if isinstance(obj, engine.Variable) else Variable(as_array(obj))


def as_result(y: Value) -> Any:
    """A value that has just been computed as one of the book's variables, in the same place in the graph."""
    if isinstance(y, Variable):
        return y
    if not isinstance(y, engine.Variable):
        return Variable(as_array(y), requires_grad=False)
    result, node = Variable.wrap(y._value, y.level, y._node, y._exposed), y._node
    result._computed = y._computed
    if node is not None and node.parents and node.owner is not None and node.owner() is y:
        result._own(node)
    return result


def setup_variable() -> None:
    """The book adds the operators to `Variable` here. They are there already."""


def data_of(x: Any) -> Any:
    return x.data if isinstance(x, engine.Variable) else x


def move(variables: Iterable[Any], device: str) -> None:
    """Move data and gradients in place. All is copied first, so that a full card changes nothing."""
    moved = [
        (x, to_device(x.data, device), None if x.grad is None else to_device(x.grad.data, device))
        for x in variables
        if x.data is not None and x.device != device
    ]
    for x, data, grad in moved:
        x.data, x.grad = data, grad
