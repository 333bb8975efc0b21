"""Splits each complex value of a tape into two real ones, so that no later pass or back end meets any other kind."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bibun.control.sweeps.normal_form import is_control
from bibun.lowering import complex_formulas
from bibun.lowering.complex_formulas import Pair, formula_of
from bibun.lowering.expand import plain
from bibun.lowering.memory import View
from bibun.lowering.slices import uninitialized
from bibun.ops import complex_parts, elementwise, factorings
from bibun.ops.complex_parts import real_counterpart
from bibun.ops.cones import squared_modulus
from bibun.ops.contraction import contract
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice, scratch
from bibun.ops.gathering import gather, scatter
from bibun.ops.modes import Setting
from bibun.ops.primitive import ArrayType, Primitive, Value, zeros
from bibun.ops.sequences import correlate, cumsum
from bibun.ops.shaping import broadcast, cast, reduce_sum, reshape, spread_to, transpose
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import concatenate, place, window
from bibun.tape.tape import Node, PairSite, Tape, constant, pick, subtapes
from bibun.tape.tracing import Trace, Traced, locating, tracing

_PART_BY_PART = {
    *(reshape, transpose, broadcast, window, place, concatenate, gather, scatter, dynamic_slice, dynamic_update_slice),
    *(reduce_sum, cumsum, elementwise.where, elementwise.rint, elementwise.negative, elementwise.positive),
    *(elementwise.add, elementwise.reorderable_add, elementwise.subtract),
}


def without_complex(tape: Tape, *, interleaved: bool = True) -> Tape:
    """The same program in real numbers. If `interleaved`, a complex input or output has a last axis over its parts, as
    it has in memory. Otherwise it becomes two."""
    if not _holds_complex(tape):
        return tape
    tape = plain(tape)
    with tracing() as trace:
        values: dict[int, Any] = {}
        for index, kind in zip(tape.inputs, tape.input_types, strict=True):
            if kind.dtype.kind != "c":
                values[index] = trace.argument(kind)
            elif interleaved:
                both = trace.argument(ArrayType((*kind.shape, 2), real_counterpart(kind.dtype)))
                values[index] = Pair(both[..., 0], both[..., 1])
            else:
                values[index] = Pair(*map(trace.argument, _split_types([kind])))
        for index, node in enumerate(tape.nodes):
            if index not in values:
                with _at(node):
                    values[index] = _split(trace, node, [values[each] for each in node.operands])
        for index in filter(lambda index: interleaved and type(values[index]) is Pair, tape.outputs):
            with _at(tape.nodes[index]):
                values[index] = np.stack(values[index], -1)
        return trace.finish(_flat(values[index] for index in tape.outputs))


def interleaved(view: View) -> View:
    """An argument as such a tape takes it."""
    if view.dtype.kind != "c":
        return view
    strides = (*(2 * stride for stride in view.strides), 1)
    return View(view.buffer, real_counterpart(view.dtype), (*view.shape, 2), strides, 2 * view.offset)


class OnPairs(Primitive):
    """Any primitive, on the parts of its complex operands and results. `types` are those of its own operands."""

    multiple = True

    def __init__(self, whole: Primitive) -> None:
        self.whole, self.name = whole, whole.name
        self.effectful, self.only_raises = whole.effectful, whole.only_raises

    def __eq__(self, other: object) -> bool:
        return type(other) is OnPairs and other.whole is self.whole

    def __hash__(self) -> int:
        return hash(self.whole)

    def evaluate(self, *parts: Value, types: Sequence[ArrayType], results: Sequence[ArrayType], **params: Any) -> tuple:
        operands = [complex_parts.join(*x) if type(x) is Pair else x for x in _grouped(parts, types)]
        found = self.whole.evaluate(*map(np.asarray, operands), **params)
        pairs = zip(found if self.whole.multiple else [found], results, strict=True)
        return tuple(_flat(Pair(np.real(y), np.imag(y)) if kind.dtype.kind == "c" else y for y, kind in pairs))


def _at(node: Node) -> Setting[Any]:
    site = PairSite(*node.site) if node.site and _gives_complex(node) else node.site
    return locating(lambda: site)


def _split(trace: Trace, node: Node, operands: list[Any]) -> Any:
    """The node's value on the new tape: an array or a pair, or a list of those."""
    primitive, params = node.primitive, node.params
    if primitive is pick:
        return operands[0][params["index"]]
    if is_control(node):
        return _added(trace, primitive, operands, _split_bodies(node, operands), node.type)
    if not any(type(x) is Pair for x in operands) and not _gives_complex(node):
        found = _added(trace, primitive, operands, params, node.type)
    elif primitive is constant:
        found = Pair(trace.lift(params["value"].real), trace.lift(params["value"].imag))
    elif primitive in (scratch, uninitialized):
        kind = _split_types([node.type])[0]
        own = {"kind": kind} if primitive is scratch else {}
        found = Pair(*(_added(trace, primitive, operands, own | {"serial": (params["serial"], n)}, kind) for n in "xy"))
    elif primitive in _PART_BY_PART:
        found = Pair(*(primitive(*(x[at] if type(x) is Pair else x for x in operands), **params) for at in range(2)))
    elif rule := _RULES.get(primitive) or (isinstance(primitive, Elementwise) and formula_of(primitive.evaluate)):
        found = rule(*operands, **params)
    else:
        results = node.type if primitive.multiple else (node.type,)
        types = {"types": tuple(map(_type_of, operands)), "results": results}
        found = _added(trace, OnPairs(primitive), operands, params | types, results)
        return found if primitive.multiple else found[0]
    if type(found) is Pair:
        return Pair(*(spread_to(trace.lift(part), node.type.shape) for part in found))
    return found if primitive.multiple else spread_to(found, node.type.shape)


def _added(trace: Trace, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any], kind: Any) -> Any:
    """A node as it is, but for its operands and several results, which are split."""
    indices = [x.index for x in _flat(operands)]
    if not primitive.multiple:
        return Traced(trace, trace.add(primitive, indices, params, kind), scalar=False)
    whole = trace.add(primitive, indices, params, kinds := tuple(_split_types(kind)))
    picks = [trace.add(pick, [whole], {"index": at}, each) for at, each in enumerate(kinds)]
    return _grouped([Traced(trace, each, scalar=False) for each in picks], kind)


def _split_bodies(node: Node, operands: list[Any]) -> dict[str, Any]:
    params: dict[str, Any] = {
        name: without_complex(value, interleaved=False) if isinstance(value, Tape) else value
        for name, value in node.params.items()
    }
    start = 0
    for name in filter(params.__contains__, ("carried", "scanned")):
        params[name], start = len(_flat(operands[start : start + params[name]])), start + params[name]
    return params


def _cast(z: Any, dtype: np.dtype) -> Any:
    if dtype.kind == "b":
        return (z.x != 0) | (z.y != 0)
    part = functools.partial(cast, dtype=real_counterpart(dtype))
    return Pair(*map(part, z)) if type(z) is Pair else Pair(part(z), zeros(ArrayType(z.shape, real_counterpart(dtype))))


def _bilinear(primitive: Primitive) -> Callable[..., Pair]:
    """A real operand takes half the products."""

    def product(a: Pair, b: Pair, **params: Any) -> Pair:
        times = functools.partial(primitive, **params)
        if _uniform(a.y) == 0:
            return Pair(times(a.x, b.x), times(a.x, b.y))
        if _uniform(b.y) == 0:
            return Pair(times(a.x, b.x), times(a.y, b.x))
        return Pair(times(a.x, b.x) - times(a.y, b.y), times(a.x, b.y) + times(a.y, b.x))

    return product


def _power(a: Pair, b: Pair) -> Pair:
    exponent = _uniform(b.x) if _uniform(b.y) == 0 else None
    if exponent is not None and exponent in range(-99, 100) and exponent != 0:
        return complex_formulas.whole_power(a, int(exponent))
    return complex_formulas.power(a, b)


def _solve(a: Pair, b: Pair) -> Pair:
    """As a real system of twice the order, with the two parts of each entry side by side."""
    *stack, order, columns = b.x.shape
    blocks = np.stack([np.stack([a.x, -a.y], -1), np.stack([a.y, a.x], -1)], -3)
    sides = np.stack(b, -2).reshape(*stack, 2 * order, columns)
    found = factorings.solve(blocks.reshape(*stack, 2 * order, 2 * order), sides)
    return Pair(found[..., 0::2, :], found[..., 1::2, :])


_RULES: dict[Primitive, Callable[..., Any]] = {
    complex_parts.real: lambda z: z.x,
    complex_parts.imag: lambda z: z.y,
    complex_parts.join: Pair,
    squared_modulus: lambda size, z: z.x * z.x + z.y * z.y,
    cast: _cast,
    contract: _bilinear(contract),
    correlate: _bilinear(correlate),
    elementwise.power: _power,
    factorings.solve: _solve,
}


def _uniform(x: Traced) -> Any:
    """The number that fills an array, if that is known."""
    nodes = x.recorder.nodes
    node = nodes[x.index]
    while node.primitive in (broadcast, reshape, transpose, window):
        node = nodes[node.operands[0]]
    return node.params["value"].item() if node.primitive is constant and node.type.size == 1 else None


def _holds_complex(tape: Tape) -> bool:
    return any(_gives_complex(node) or any(map(_holds_complex, subtapes(node))) for node in tape.nodes)


def _gives_complex(node: Node) -> bool:
    return any(kind.dtype.kind == "c" for kind in (node.type if node.primitive.multiple else [node.type]))


def _type_of(x: Any) -> ArrayType:
    if type(x) is Pair:
        return ArrayType(x.x.shape, complex_parts.complex_counterpart(x.x.dtype))
    return ArrayType(x.shape, x.dtype)


def _split_types(types: Iterable[ArrayType]) -> list[ArrayType]:
    return _flat(
        Pair(*[ArrayType(kind.shape, real_counterpart(kind.dtype))] * 2) if kind.dtype.kind == "c" else kind
        for kind in types
    )


def _flat(values: Iterable[Any]) -> list[Any]:
    return [part for x in values for part in (x if type(x) is Pair else [x])]


def _grouped(parts: Iterable[Any], types: Iterable[ArrayType]) -> list[Any]:
    left = iter(parts)
    return [Pair(next(left), next(left)) if kind.dtype.kind == "c" else next(left) for kind in types]
