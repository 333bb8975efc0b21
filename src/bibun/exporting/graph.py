"""Builds a graph of ONNX's nodes from tapes, with one rule for each primitive."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

from bibun.ops.gathering import INDEX
from bibun.ops.primitive import Shape
from bibun.ops.sizes import Size, is_same
from bibun.tape.tape import Node, Site, Tape, argument, constant, pick
from bibun.tape.tracing import CompileError

BOOL, SINGLE, DOUBLE = map(np.dtype, (bool, np.float32, np.float64))

_MERGED_CONSTANTS = 8
"""ONNX Runtime merges equal constants up to this size, and takes -0.0 to equal 0.0."""

RULES: dict[Any, Callable[..., Any]] = {}
"""By a primitive or its class: `rule(graph, node, *operands, **params)`."""
FORMULAS: dict[str, Callable[..., Any]] = {}
"""By the name of an elementwise primitive: a function of tensors."""


def exports(*primitives: Any) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


class Unsupported(Exception):
    """A rule has met a case for which ONNX has no operator. The argument, if any, describes that."""


@dataclasses.dataclass(eq=False)
class Tensor(NDArrayOperatorsMixin):
    """A value of the graph. Operators and ufuncs on it add nodes, and take numbers in its own dtype."""

    graph: "Graph"
    name: str
    dtype: np.dtype
    value: np.ndarray | None = None
    """That of a constant."""
    node: Any = None
    """The tape's node that it stands for, if any."""
    operands: Sequence["Tensor"] = ()

    @property
    def shape(self) -> Shape:
        return self.node.type.shape

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "Tensor":
        if ufunc in (np.add, np.multiply) and self.dtype == INDEX:  # Sizes and positions are full of these.
            others = [x for x in inputs if type(x) is not int or x != ufunc.identity]
            if len(others) == 1:
                return others[0]
        return FORMULAS[ufunc.__name__](*(self.graph.lift(x, self.dtype) for x in inputs))

    def __bool__(self) -> bool:
        raise TypeError("a tensor of the graph has no truth value.")

    def astype(self, dtype: Any) -> "Tensor":
        if self.dtype == dtype:
            return self
        return self.graph.add("Cast", self, to=element_type(np.dtype(dtype)), dtype=np.dtype(dtype))

    def widened(self) -> "Tensor":
        """In one of the few dtypes for which runtimes have most of their kernels."""
        dtype = np.promote_types(self.dtype, SINGLE) if self.dtype.kind == "f" else INDEX
        if dtype != self.dtype and self.value is not None and self.value.size == 1:  # Some rules look at its value.
            return self.graph.lift(self.value.astype(dtype), dtype)
        return self.astype(dtype)


@dataclasses.dataclass
class Scope:
    """The graph itself, or a branch or a loop's body in it."""

    reached: Any
    """True, but not known to be. A check that depends on it is not folded into an error while the file is loaded."""
    nodes: list[onnx.NodeProto] = dataclasses.field(default_factory=list)
    known: dict[Any, Tensor] = dataclasses.field(default_factory=dict)
    checks: list[Tensor] = dataclasses.field(default_factory=list)
    """Zeros, whose computation fails if something is wrong."""


class Graph:
    def __init__(self) -> None:
        self.constants: dict[str, np.ndarray] = {}
        self.scopes = [Scope(None)]
        self.unknowns: Sequence[Tensor] = ()
        """The values of what the sizes on the current tape are polynomials in."""
        self.site: Site | None = None
        self._serials = itertools.count()
        self._stored: dict[Any, Tensor] = {}

    def fresh(self, dtype: np.dtype, label: str = "") -> Tensor:
        return Tensor(self, f"_{label}{next(self._serials)}", dtype)

    def stored(self, array: np.ndarray, key: Any, label: str = "") -> Tensor:
        if key not in self._stored:
            element_type(array.dtype)
            tensor = self._stored[key] = self.fresh(array.dtype, label)
            tensor.value = array
            if array.size <= _MERGED_CONSTANTS and has_minus_zero(array):
                factors = [self.lift(x, array.dtype).name for x in (np.abs(array), np.copysign(1, array))]
                self.scopes[0].nodes.append(helper.make_node("Mul", factors, [tensor.name]))
            else:
                self.constants[tensor.name] = array
        return self._stored[key]

    def lift(self, value: Any, dtype: Any = INDEX) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if type(value) is Size:
            return value.at(self.unknowns)
        array = np.asarray(value, dtype)
        return self.stored(array, (array.dtype, array.shape, array.tobytes()))

    def vector(self, items: Sequence[Any]) -> Tensor:
        """Of integers, sizes and scalar tensors."""
        if not any(type(x) in (Size, Tensor) for x in items):
            return self.lift(list(items))
        parts = [self.add("Unsqueeze", x, [0]) if type(x) in (Size, Tensor) else [x] for x in items]
        return self.add("Concat", *parts, axis=0)

    def add(self, operator: str, *inputs: Any, dtype: np.dtype | None = None, **attributes: Any) -> Tensor:
        """A node with one result, by default in its first input's dtype. A list or a tuple is a `vector`."""
        tensors = [self.vector(x) if isinstance(x, list | tuple) else self.lift(x) for x in inputs]
        key = (operator, *(x.name for x in tensors), repr(attributes))
        for scope in self.scopes:
            if key in scope.known:
                return scope.known[key]
        (result,) = self.add_many(operator, tensors, [dtype or tensors[0].dtype], **attributes)
        self.scopes[-1].known[key] = result
        return result

    def add_many(self, operator: str, inputs: Sequence[Any], dtypes: Sequence[np.dtype], **attributes: Any) -> list:
        results = list(map(self.fresh, dtypes))
        read, written = ([x.name if x is not None else "" for x in each] for each in (inputs, results))
        self.scopes[-1].nodes.append(helper.make_node(operator, read, written, **attributes))
        return results

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return self.add("Reshape", x, shape, allowzero=1)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x if list(axes) == sorted(axes) else self.add("Transpose", x, perm=list(axes))

    def zeros(self, shape: Shape, dtype: np.dtype) -> Tensor:
        return self.add("ConstantOfShape", shape, value=numpy_helper.from_array(np.zeros(1, dtype)), dtype=dtype)

    def count(self, length: Any) -> Tensor:
        return self.add("Range", 0, length, 1)

    def check(self, is_wrong: Tensor, message: str) -> Tensor:
        """ONNX has no assertion, but an index out of range is an error, which runtimes report with the node's name."""
        scope = self.scopes[-1]
        flags = (is_wrong if scope.reached is None else is_wrong & scope.reached).astype(INDEX)
        index = self.add("ReduceSum", self.reshape(flags, [-1]), keepdims=0)
        name = f"{message} ({next(self._serials)})"
        scope.checks += self.add_many("Gather", [self.lift([0]), index], [INDEX], name=name)
        return scope.checks[-1]

    def checked(self) -> Tensor:
        """A zero that depends on the scope's checks, so that no runtime drops them."""
        return self.lift(sum(self.scopes[-1].checks))

    @contextlib.contextmanager
    def nested(self, reached: Tensor) -> Iterator[None]:
        self.scopes.append(Scope(reached))
        yield
        self.scopes.pop()

    def subgraph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> onnx.GraphProto:
        """The innermost scope. Its first two inputs, if it has any, are a loop's scalars."""
        copies = [self.add_many("Identity", [x], [x.dtype])[0] for x in outputs]
        declared = [declare(x.name, x.dtype, () if at < 2 else None) for at, x in enumerate(inputs)]
        nodes, _ = needed(self.scopes[-1].nodes, [x.name for x in copies])
        name = f"scope{next(self._serials)}"
        return helper.make_graph(nodes, name, declared, [declare(x.name, x.dtype, None) for x in copies])

    def inline(self, tape: Tape, arguments: Sequence[Tensor], site: Site | None = None) -> list[Tensor]:
        values: dict[int, Any] = dict(zip(tape.inputs, arguments, strict=True))
        for index, node in enumerate(tape.nodes):
            operands, self.site = [values[at] for at in node.operands], node.site or site
            try:
                found = values[index] if node.primitive is argument else self._apply(node, operands)
            except Unsupported as error:
                what = f"{node.primitive} {error}".strip() if node.operands else str(error) or node.primitive
                remedy = "Compute it outside the function, or with other operations."
                raise CompileError(f"{what} cannot be exported to ONNX. {remedy}", self.site) from None
            is_several = node.primitive.multiple
            values[index] = found if is_several else dataclasses.replace(found, node=node, operands=operands)
        return [values[index] for index in tape.outputs]

    def _apply(self, node: Node, operands: list[Any]) -> Any:
        primitive = node.primitive
        if primitive is constant:
            return self.lift(node.params["value"], node.type.dtype)
        if primitive is pick:
            return operands[0][node.params["index"]]
        if not primitive.multiple and not primitive.effectful and any(is_same(n, 0) for n in node.type.shape):
            return self.zeros(node.type.shape, node.type.dtype)
        rule = next((RULES[key] for key in (primitive, *type(primitive).__mro__) if key in RULES), None)
        if rule is None:
            raise Unsupported
        found = rule(self, node, *operands, **node.params)
        return found if primitive.multiple else found.astype(node.type.dtype)


def has_minus_zero(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool((np.signbit(array) & (array == 0)).any())


def element_type(dtype: np.dtype) -> int:
    if dtype.char not in "?bBhHiIlLqQefd":
        raise Unsupported(f"in {dtype}")
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype.name))


def declare(name: str, dtype: np.dtype, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def needed(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs depend on, and all the names that those read. A rule may bypass its operand's node."""
    kept, names = [], set(outputs)
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            kept.append(node)
            names.update(_read_by(node))
    return kept[::-1], names


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)
