"""The backward pass over one tape. Each primitive's own rule serves, unless it reads or writes a part."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from bibun.autodiff import activity, graph
from bibun.control import tapes
from bibun.control.sweeps.sums import Cotangent, Patches, unused
from bibun.ops.cotangents import Mask
from bibun.ops.dynamic_slices import dynamic_slice
from bibun.ops.elementwise import where
from bibun.ops.gathering import gather, scatter
from bibun.ops.path_conditions import both, either
from bibun.ops.primitive import Value
from bibun.ops.shaping import reshape, transpose
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import concatenate
from bibun.tape.parts import READS, WRITES, Part
from bibun.tape.tape import Node, Tape, constant, pick
from bibun.tape.tracing import Trace, Traced, locating


class BackwardPass:
    """Adds to a trace, which starts with the nodes of `tape`, the gradients of those that depend on `wanted` inputs."""

    def __init__(self, trace: Trace, tape: Tape, wanted: Sequence[bool]) -> None:
        self.trace, self.nodes = trace, tape.nodes
        self.active = tapes.dependents(tape, wanted, differentiable=True)
        self._totals: dict[int, Cotangent] = {}
        self._patches: dict[int, Patches] = {}
        """A node's gradient is in one of these two."""
        self._results: dict[int, dict[int, Cotangent]] = {}
        """For a node with several results, their gradients by position."""
        self._graph: dict[int, graph.Node] = {}
        self._activities: dict[graph.Node, Value] = {}

    def value(self, index: int) -> Value:
        node = self.nodes[index]
        if node.primitive is constant:
            return node.params["value"]
        return Traced(self.trace, index, scalar=not node.type.shape)

    def has_total(self, index: int) -> bool:
        return index in self._totals or index in self._patches

    def add(self, index: int, part: Cotangent) -> None:
        if index in self.active:
            part = part.fitted(self.nodes[index].type)
            self._totals[index] = self._pop(index).plus(part) if self.has_total(index) else part

    def take(self, index: int) -> Value:
        """A node's signed gradient so far, which is then no longer its own."""
        return self._pop(index).signed() if self.has_total(index) else self.trace.lift(unused(self.nodes[index].type))

    def take_all(self, indices: Sequence[int]) -> list[Value]:
        """Those that wait to be cleared go last, since the others' parts may read what they hold until then."""
        found = {
            x: self.take(x)
            for x in sorted(indices, key=lambda x: x in self._patches and bool(self._patches[x].cleared))
        }
        return [found[index] for index in indices]

    def run(self, reverse_nested: Callable[[int, list[Cotangent | None]], bool]) -> None:
        """`reverse_nested(index, gradients)` may deal with a node that has several results, and says if it has."""
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            with locating(lambda site=node.site: site):  # type: ignore[misc]
                if index in self._results:
                    gradients = list(map(self._results.pop(index).get, range(len(node.type))))
                    if not reverse_nested(index, gradients):
                        self._apply_rule(index, gradients)
                elif self.has_total(index) and node.operands:
                    self._reverse(index, self._pop(index))

    def _pop(self, index: int) -> Cotangent:
        return (
            Cotangent.of_signed(self._patches.pop(index).applied())
            if index in self._patches
            else self._totals.pop(index)
        )

    def _reverse(self, index: int, gradient: Cotangent) -> None:
        primitive, operands, params, *_ = self.nodes[index]
        if primitive is pick:
            self._results.setdefault(operands[0], {})[params["index"]] = gradient
        elif primitive in READS:
            self._add_term(operands[0], Part.of(self.nodes[index]), gradient)
        elif primitive is gather:
            rows, term = self.value(operands[1]), gradient.signed()
            self._update(operands[0], lambda total: scatter(total, rows, term, add=True))
        elif primitive in WRITES:
            whole, part = self.trace.lift(gradient.signed()), Part.of(self.nodes[index])
            shifts, axes = list(map(self.value, operands[2:])), params.get("axes", ())
            changed = Patches(whole, None if params["add"] else part)
            if self.has_total(operands[0]):
                self._pass_on(operands[0], changed.applied())
            elif operands[0] in self.active:
                self._patches[operands[0]] = changed
            self._pass_on(operands[1], dynamic_slice(whole, *shifts, region=part.region, axes=axes))
        elif primitive is scatter and self.nodes[operands[1]].type.size < 2 ** np.finfo(gradient.value.dtype).nmant:
            self._reverse_scatter(self.nodes[index], gradient.signed())
        elif primitive in (reshape, transpose, concatenate) and np.shape(gradient.used):
            types = [self.nodes[operand].type for operand in operands]
            parts = primitive.vjp(gradient.signed(), [True] * len(types), types, None, **params)
            for operand, signed in zip(operands, parts, strict=True):
                self._pass_on(operand, signed)
        elif isinstance(primitive, Elementwise):
            self._apply_slopes(index, gradient)
        else:
            self._apply_rule(index, [gradient])

    def _reverse_scatter(self, node: Node, whole: Value) -> None:
        (base, index, rows), kind = node.operands, self.nodes[node.operands[2]].type
        places = self.value(index)
        term = gather(whole, places)
        if not node.params["add"]:
            if places.size > 1:
                # Of writes to one row only the last stays. The rows that are about to be cleared can find out which.
                writers = np.arange(places.size, dtype=kind.dtype).reshape(
                    places.shape + (1,) * (kind.ndim - places.ndim)
                )
                whole = scatter(whole, places, np.broadcast_to(writers, kind.shape), add=False)
                term = where(gather(whole, places) == writers, term, -0.0)
            whole = scatter(whole, places, unused(kind), add=False)
        self._pass_on(rows, term)
        self._pass_on(base, whole)

    def _pass_on(self, index: int, signed: Value) -> None:
        self.add(index, Cotangent.of_signed(signed))

    def _add_term(self, index: int, part: Part, term: Cotangent) -> None:
        def changed(total: Value) -> Patches:
            return Patches(self.trace.lift(total)).add(part, term)

        if index in self._patches:
            self._patches[index].add(part, term)
        elif self.nodes[index].primitive in (reshape, transpose):
            self._update(index, lambda total: changed(total).applied())
        else:
            self._patches[index] = changed(self.take(index))

    def _update(self, index: int, change: Callable[[Value], Value]) -> None:
        """Change a node's signed gradient. That of a view is its base's, so that no step has to clear it."""
        primitive, operands, params, *_ = self.nodes[index]
        if primitive in (reshape, transpose) and not self.has_total(index):
            base = self.nodes[operands[0]].type
            self._update(operands[0], lambda x: primitive.transpose(change(primitive(x, **params)), base, **params))
        else:
            self._pass_on(index, change(self.take(index)))

    def _apply_slopes(self, index: int, gradient: Cotangent) -> None:
        node = self.nodes[index]
        wanted, operands = tuple(x in self.active for x in node.operands), list(map(self.value, node.operands))
        parts, masks = node.primitive.masked_vjp(gradient.value, None, wanted, operands, self.value(index), {})
        if node.primitive.steep:
            parts = activity.confine(self._as_graph(index), parts, self._activities)
        for operand, part, mask in zip(node.operands, parts, masks, strict=True):
            if part is gradient.value and mask is None:
                self.add(operand, gradient)
            elif part is not None:
                self.add(operand, Cotangent(part, both(gradient.used, True if mask is None else mask())))

    def _apply_rule(self, index: int, gradients: Sequence[Cotangent | None]) -> None:
        """A primitive's own rule. If no element of its results is used, then Python would not have run it."""
        primitive, indices, params, kind, _ = self.nodes[index]
        wanted, operands = tuple(x in self.active for x in indices), list(map(self.value, indices))
        seeds: Any = [each and each.plain() for each in gradients]
        masks: Any = [_as_mask(each) for each in gradients]
        if primitive.multiple:
            picks = (self.trace.add(pick, [index], {"index": at}, each) for at, each in enumerate(kind))
            result: Any = tuple(Traced(self.trace, each, scalar=False) for each in picks)
        else:
            (seeds,), (masks,), result = seeds, masks, self.value(index)
        parts, masks = primitive.masked_vjp(seeds, masks, wanted, operands, result, params)
        given = [each.used for each in gradients if each]
        is_reached = reduce(either, (np.any(used) if np.shape(used) else used for used in given))
        for operand, part, mask in zip(indices, parts, masks, strict=True):
            if part is not None:
                used = is_reached if mask is None else mask() if all(map(np.shape, given)) else both(is_reached, mask())
                self.add(operand, Cotangent(self.trace.lift(part), used))

    def _as_graph(self, last: int) -> graph.Node:
        """The node as activity analysis takes it. That stops at a small part, as it would cost the whole."""
        if not self._graph:
            for index in sorted(self.active):
                primitive, operands, params, *_ = self.nodes[index]
                self._graph[index] = graph.Node(None, {}, ())
                if operands and primitive is not pick and not primitive.multiple and not self._is_small_part(index):
                    parents, values = list(map(self._graph.get, operands)), list(map(self.value, operands))
                    self._graph[index] = graph.Node(primitive, params, parents, values, self.value(index))
        return self._graph[last]

    def _is_small_part(self, index: int) -> bool:
        primitive, operands, *_ = self.nodes[index]
        if primitive not in (*READS, *WRITES, gather, scatter):
            return False
        part = operands[1] if primitive in WRITES else operands[2] if primitive is scatter else index
        return 4 * self.nodes[part].type.size < self.nodes[operands[0]].type.size


def _as_mask(gradient: Cotangent | None) -> Mask | None:
    return Mask(lambda: gradient.used) if gradient and np.shape(gradient.used) else None
