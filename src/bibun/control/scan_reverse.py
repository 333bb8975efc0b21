"""How one step of a scan is differentiated in reverse: what the forward loop saves, and what the backward loop does."""

import string
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from bibun.autodiff.reverse import linearize
from bibun.control import tapes
from bibun.ops import elementwise
from bibun.ops.contraction import contract
from bibun.ops.cotangents import Mask
from bibun.ops.dynamic_slices import as_rows, dynamic_update_slice
from bibun.ops.gathering import scatter
from bibun.ops.primitive import Linear, Value, type_of, zeros
from bibun.ops.shaping import as_dtype, as_shape, reduce_sum, reshape, shifted
from bibun.ops.slopes import Elementwise
from bibun.tape.masks import is_used, marked, read_marks
from bibun.tape.tape import Node, Tape, constant

# Computing one of these again takes less time than storing its result and reading it back.
CHEAP = frozenset(
    {"add", "subtract", "multiply", "negative", "square", "absolute", "sign", "maximum", "minimum", "relu", "where"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isfinite", "invert", "bitwise_and"}
    | {"cast", "stop_gradient", "reshape", "transpose", "broadcast", "window"}
)
_MOST_ORIGINS = 4
"""A value is stored if computing it again would read more than this many others."""
_MOST_TERMS = 64
"""Sums that share their parts can have exponentially many."""


class Reversal:
    """A body and its reverse derivative on one `joint` tape, split where the forward loop hands over to the backward.

    Whether the gradients come with cotangent masks is not known yet, so the tape has a backward pass for each case.
    The one for masks is called guarded, and takes its seeds `marked`.
    """

    def __init__(self, body: Tape, carried: int, scanned: int, wanted: Sequence[bool]) -> None:
        self.carried, self.scanned = carried, scanned
        self.active_inputs, self.active_outputs = tapes.spread(body, wanted, carried, differentiable=True)
        # A body that selects gives its own carries a mask, so it needs the guarded pass whatever its seeds.
        selects = any(isinstance(node.primitive, Elementwise) and node.primitive.selects for node in body.nodes)
        guards = [True] if selects else [False, True]
        self.partial: list[list[bool]] = []
        """For each pass, the inputs whose gradients have a mask."""

        def finish(guarded: bool, gradients: list[Value], masks: list[Mask | None]) -> list[Value]:
            self.partial.append([bool(mask) or (guarded and at < carried) for at, mask in enumerate(masks)])
            if not guarded:
                return gradients
            # Marks would not survive the sum over steps, so only carries have them. The other inputs' masks come from
            # a second loop that counts each element's uses, and that runs only if a mask is read.
            carries = map(marked, gradients[:carried], masks)
            return [*carries, *gradients[carried:], *map(_count, gradients, masks)]

        self.joint = joint = with_gradients(body, self.active_inputs, self.active_outputs, guards, finish)
        self.always_guarded = selects or any(self.partial[0][:carried])
        self.inputs, self.outputs = joint.inputs[: len(body.inputs)], joint.outputs[: len(body.outputs)]
        seeds, rest = iter(joint.inputs[len(body.inputs) :]), iter(joint.outputs[len(body.outputs) :])
        self.passes = [
            (tapes.scattered(self.active_outputs, seeds), tapes.scattered(self.active_inputs, rest)) for _ in guards
        ]
        """The nodes of the outputs' gradients and of the inputs', or None. The last pass is the guarded one."""
        self.counts = tapes.scattered(self.active_inputs, rest)
        self.backward = tapes.dependents(joint, [at >= len(body.inputs) for at in range(len(joint.inputs))])
        self.varying = tapes.dependents(joint, [at < carried + scanned for at in range(len(joint.inputs))])
        self.saved = self._choose_saved()
        effects = [index for index in tapes.effects(joint) if index not in self.backward]
        self.forward = tapes.section(joint, self.inputs, [*self.outputs, *self.saved], effects)
        """The body, with the residuals as further outputs to stack."""

    def has_unused_carry(self, given: Sequence[bool]) -> bool:
        """Whether the last step computes a carry that no `given` result needs. Its zero gradient may meet a NaN."""
        needed = tapes.ancestors(self.joint, compress(self.outputs, given))
        carries = compress(self.outputs[: self.carried], BackwardLoop(self, given, guarded=False).seeded)
        return not needed.issuperset(carries)

    def has_unused_stack(self, given: Sequence[bool]) -> bool:
        """Whether the zero seed of a stack with no gradient would unmask elements that a selection left out."""
        seeded = [flag or at < self.carried for at, flag in enumerate(given)]
        roots = list(compress(self.outputs, seeded))
        spurious = _wholly_used(self.joint, self.outputs) - _wholly_used(self.joint, roots)
        return not spurious.isdisjoint(tapes.ancestors(self.joint, roots) & self.varying)

    def _choose_saved(self) -> list[int]:
        nodes, known = self.joint.nodes, self.varying - self.backward
        free = {*self.inputs[self.carried :], *self.outputs[self.carried :]}

        def size(indices: set[int]) -> int:
            return sum(nodes[index].type.size for index in indices)

        # For each value, the earliest ones from which cheap operations can recompute it.
        origins: dict[int, set[int]] = {}
        for index in sorted(known):
            node, origins[index] = nodes[index], {index}
            if node.primitive.name in CHEAP and index not in free:
                found = {origin for operand in node.operands for origin in origins.get(operand, ())}
                origins[index] = found if len(found) <= _MOST_ORIGINS else {index}
        needed = {operand for index in self.backward for operand in nodes[index].operands} & known
        stored = set(free)
        for index in sorted(needed, key=lambda index: (len(origins[index]), index)):
            missing = origins[index] - stored
            stored |= missing if size(missing) <= size({index}) else {index}
        return sorted(stored - free)


class BackwardLoop:
    """The loop that propagates the `given` results' gradients.

    It carries the `seeded` carries' gradients, then running totals for the constants'. It scans the seeded stacks'
    gradients, the forward loop's arrays, then all that the forward loop stacked. If `counting`, its stacks and totals
    are instead how often each element of the arrays and constants is used.
    """

    def __init__(self, plan: Reversal, given: Sequence[bool], guarded: bool, counting: bool = False) -> None:
        self.plan, self.nodes = plan, plan.joint.nodes
        seeds, self.cotangents = plan.passes[-1 if guarded else 0]
        self.seeded, self.live = self._spread(seeds, given)
        carried, first_constant = plan.carried, plan.carried + plan.scanned
        if counting:
            self.cotangents = [*self.cotangents[:carried], *plan.counts[carried:]]
        self.carries = list(compress(seeds[:carried], self.seeded))
        self.slices = [*compress(seeds[carried:], self.seeded[carried:]), *plan.inputs[carried:first_constant]]
        self.slices += [*plan.outputs[carried:], *plan.saved]
        self.sliced = [at for at in range(carried, first_constant) if self.cotangents[at] in self.live]
        self.rows = [self.cotangents[at] for at in self.sliced]
        """The nodes that it stacks."""
        self.running: dict[int, list[int]] = {}
        """By a constant's position, the terms of its gradient that each step adds to a total."""
        self.postponed: list[tuple[int, Node, Sequence[int]]] = []
        """The terms that are summed over all steps at once, after the loop, each with the operands that it needs."""

        terms = [(at, term) for at in range(first_constant, len(plan.inputs)) for term in self._terms(at)]
        # The largest products go first: once their operands are stacked, smaller terms can share them at no cost.
        for at, term in sorted(terms, key=lambda pair: -self.nodes[pair[1]].type.size):
            if not self._postpone(at, term):
                self.running.setdefault(at, []).append(term)
        self.totals = [zeros(self.nodes[plan.inputs[at]].type) for at in self.running]

    def body(self) -> Tape:
        plan, nodes, count = self.plan, self.nodes, len(self.carries)
        inputs = [*self.carries, *self.slices, *plan.inputs[plan.carried + plan.scanned :]]
        # A seed that is not given is zero, and so is all that comes from such seeds alone.
        idle = [index for index in sorted(plan.backward - self.live) if not nodes[index].primitive.multiple]
        idle = [index for index in idle if nodes[index].type.dtype.kind in "fc"]
        carries = list(compress(self.cotangents[: plan.carried], self.seeded))
        ends = [*carries, *(term for terms in self.running.values() for term in terms), *self.rows]
        part = tapes.section(plan.joint, [*inputs, *idle], ends, self.live.intersection(tapes.effects(plan.joint)))

        def step(*arguments: Value) -> list[Value]:
            rest = count + len(self.totals)
            results = part.replay([*arguments[:count], *arguments[rest:], *(zeros(nodes[x].type) for x in idle)])
            values = dict(zip(ends, results, strict=True))
            pairs = zip(arguments[count:rest], self.running.values(), strict=True)
            totals = [sum((values[term] for term in terms), total) for total, terms in pairs]
            return [*map(values.get, carries), *totals, *map(values.get, self.rows)]

        types = [nodes[index].type for index in inputs]
        return tapes.retrace(step, [*types[:count], *map(type_of, self.totals), *types[count:]])

    def gradients(self, results: Sequence[Value], arrays: Sequence[Value]) -> list[Value]:
        """Those of the forward loop's operands, from this loop's results and the arrays that it scanned."""
        positions = [*compress(range(self.plan.carried), self.seeded), *self.running, *self.sliced]
        found = dict(zip(positions, results, strict=False))
        stacks = dict(
            zip([*self.slices, *self.rows], [*arrays, *results[len(results) - len(self.rows) :]], strict=True)
        )
        for at, node, sources in self.postponed:
            total = _over_all_steps(node, [stacks[index] for index in sources])
            total = as_shape(total, self.nodes[self.plan.inputs[at]].type.shape)
            found[at] = found[at] + total if at in found else total
        return [found.get(at) for at in range(len(self.plan.inputs))]

    def _spread(self, seeds: Sequence[int | None], given: Sequence[bool]) -> tuple[list[bool], set[int]]:
        """The results whose gradients are not zero at every step, and the nodes that those gradients reach."""
        seeded, joint = [flag and seed is not None for flag, seed in zip(given, seeds, strict=True)], self.plan.joint
        while True:
            chosen = set(compress(seeds, seeded))
            live = tapes.dependents(joint, [index in chosen for index in joint.inputs])
            reached = [at for at in range(self.plan.carried) if self.cotangents[at] in live and not seeded[at]]
            if not reached:
                return seeded, live
            seeded = [flag or at in reached for at, flag in enumerate(seeded)]

    def _terms(self, position: int) -> list[int]:
        """The addends of one step's gradient for a constant."""
        waiting, found = [self.cotangents[position]], list[int]()
        while waiting:
            if (index := waiting.pop()) not in self.live:
                continue
            node = self.nodes[index]
            is_sum = node.primitive is elementwise.add and self.plan.backward.issuperset(node.operands)
            if is_sum and all(self.nodes[x].type == node.type for x in node.operands) and len(found) < _MOST_TERMS:
                waiting += node.operands
            else:
                found.append(index)
        return found

    def _postpone(self, position: int, term: int) -> bool:
        """Arrange to sum a term after the loop, if that is the cheaper way."""
        nodes, plan = self.nodes, self.plan
        node = nodes[nodes[term].operands[0]] if nodes[term].primitive is reshape else nodes[term]
        if node.primitive is contract or node.primitive is reduce_sum:
            sources = node.operands
        elif (
            node.primitive in (scatter, dynamic_update_slice)
            and node.params["add"]
            and _is_zero(plan.joint, node.operands[0])
        ):
            sources = node.operands[1:]
        else:
            return False
        missing = sorted({*sources} - {*self.slices, *self.rows})
        # A running total costs a read and a write at every step, so stacking up to twice its size is no dearer.
        allowed = 0 if node.primitive is reduce_sum else 2 * node.type.size
        if sum(nodes[x].type.size for x in missing) > allowed or not (plan.varying | self.live).issuperset(sources):
            return False
        self.rows += missing
        self.postponed.append((position, node, sources))
        return True


_reversals: weakref.WeakKeyDictionary[Tape, dict[Any, Reversal]] = weakref.WeakKeyDictionary()


def reversal(body: Tape, carried: int, scanned: int, wanted: tuple[bool, ...]) -> Reversal:
    """Cached, since the backward pass must read the residuals as the forward pass laid them out."""
    known, key = _reversals.setdefault(body, {}), (carried, scanned, wanted)
    if key not in known:
        known[key] = Reversal(body, *key)
    return known[key]


def with_gradients(
    tape: Tape, inputs: Sequence[bool], outputs: Sequence[bool], guards: Sequence[bool], finish: Callable[..., list]
) -> Tape:
    """A tape that also takes gradients for the flagged outputs, and gives those of the flagged inputs.

    It does so once for each of `guards`, which says whether the gradients that it takes are `marked`.
    `finish(guarded, gradients, masks)` makes what it gives: one or more runs of a value for each input.
    """

    def run(*arguments: Value) -> list[Value]:
        results, vjp = linearize(tapes.replayer(tape), arguments[: len(inputs)], inputs)
        seeds = iter(arguments[len(inputs) :])
        for guarded in guards:
            given = tapes.scattered(outputs, seeds)
            found = finish(guarded, *vjp(given, [read_marks(seed) if guarded else None for seed in given]))
            for start in range(0, len(found), len(inputs)):
                results += tapes.dense(inputs, found[start : start + len(inputs)], tape.input_types)
        return results

    return tapes.retrace(run, [*tape.input_types, *[*compress(tape.output_types, outputs)] * len(guards)])


def _wholly_used(tape: Tape, roots: Sequence[int]) -> set[int]:
    """The nodes whose gradients come from the roots with no mask, as in `Primitive.operand_masks`."""
    found = set(roots)
    for index in sorted(tapes.ancestors(tape, roots), reverse=True):
        primitive = tape.nodes[index].primitive
        if not primitive.selects and (index in found or not isinstance(primitive, Elementwise | Linear)):
            found.update(tape.nodes[index].operands)
    return found


def _count(gradient: Value, mask: Mask | None) -> Value:
    """Ones where the mask is true. They are computed from the gradient, which puts them in the backward loop."""
    return None if gradient is None else as_dtype(is_used(marked(gradient, mask)), gradient.dtype)


def _over_all_steps(node: Node, stacks: Sequence[Value]) -> Value:
    """The sum of a node's results, given its operands at every step."""
    if node.primitive is contract:
        left, right, out = labels = node.params["labels"]
        step = next(letter for letter in string.ascii_letters if letter not in "".join(labels))
        return contract(*stacks, labels=(step + left, step + right, out))
    if node.primitive is scatter:
        return scatter(zeros(node.type), *stacks, add=True)
    if node.primitive is dynamic_update_slice:
        table, index = as_rows(zeros(node.type), False, stacks[1:], node.params["region"], node.params["axes"])
        return as_shape(scatter(table, index, stacks[0], add=True), node.type.shape)
    return reduce_sum(*stacks, axes=(0, *shifted(node.params["axes"])), keepdims=False)


def _is_zero(tape: Tape, index: int) -> bool:
    node = tape.nodes[index]
    node = tape.nodes[node.operands[0]] if node.primitive.views else node
    return node.primitive is constant and not node.params["value"].any()
