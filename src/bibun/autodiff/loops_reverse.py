"""How one step of a scan is differentiated in reverse: what the forward loop saves, and what the backward loop does."""

import string
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from bibun.autodiff import loops_tapes as tapes
from bibun.autodiff.reverse import linearize
from bibun.ops import elementwise
from bibun.ops.contraction import contract
from bibun.ops.gathering import scatter
from bibun.ops.primitive import Value, zeros
from bibun.ops.shaping import as_shape, reduce_sum, reshape, shifted
from bibun.ops.slopes import Elementwise
from bibun.tape.tape import Node, Tape, constant

# Computing one of these again takes less time than storing its result and reading it back.
_CHEAP = frozenset(
    {"add", "subtract", "multiply", "negative", "square", "absolute", "sign", "maximum", "minimum", "relu", "where"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isfinite", "invert", "bitwise_and"}
    | {"cast", "stop_gradient", "reshape", "transpose", "broadcast", "window"}
)
_MOST_TERMS = 64
"""Sums that share their parts can have exponentially many."""


class Postponed(NamedTuple):
    """A term of a constant's gradient that is summed over all steps at once, after the loop."""

    node: Node
    sources: list[int]
    """For each of its varying operands, a position among the backward loop's results, followed by its arrays."""

    def total(self, stacks: Sequence[Value]) -> Value:
        node, operands = self.node, [stacks[at] for at in self.sources]
        if node.primitive is contract:
            left, right, out = labels = node.params["labels"]
            step = next(letter for letter in string.ascii_letters if letter not in "".join(labels))
            return contract(*operands, labels=(step + left, step + right, out))
        if node.primitive is scatter:
            return scatter(zeros(node.type), *operands, add=True)
        return reduce_sum(*operands, axes=(0, *shifted(node.params["axes"])), keepdims=False)


class Step(NamedTuple):
    """The backward loop. It carries the `seeded` carries' gradients, then running totals for constants' gradients.

    It scans the seeded stacks' gradients, the forward loop's arrays, then all that the forward loop stacked.
    """

    body: Tape
    seeded: list[bool]
    totals: list[Value]
    """Their starting values."""
    places: dict[int, int]
    """From the position of a forward operand to that of its gradient among the results."""
    postponed: list[tuple[int, tuple[int, ...], Postponed]]
    """With the position and shape of the constant."""
    count: int

    def gradients(self, results: Sequence[Value], arrays: Sequence[Value]) -> list[Value]:
        found = [results[self.places[at]] if at in self.places else None for at in range(self.count)]
        for at, shape, term in self.postponed:
            total = as_shape(term.total([*results, *arrays]), shape)
            found[at] = total if found[at] is None else found[at] + total
        return found


class Reversal:
    """A body and its reverse derivative on one `joint` tape, split where the forward loop hands over to the backward.

    The joint tape takes the body's inputs, then gradients for its active outputs. It gives the body's outputs, then
    gradients for its active inputs.
    """

    def __init__(self, body: Tape, carried: int, scanned: int, wanted: Sequence[bool]) -> None:
        self.carried, self.scanned = carried, scanned
        self.active_inputs, self.active_outputs = tapes.spread(body, wanted, carried, differentiable=True)
        self.joint = joint = with_gradients(body, self.active_inputs, self.active_outputs)
        self.inputs, self.outputs = joint.inputs[: len(body.inputs)], joint.outputs[: len(body.outputs)]
        self.seeds = tapes.scattered(self.active_outputs, joint.inputs[len(body.inputs) :])
        self.pulled = tapes.scattered(self.active_inputs, joint.outputs[len(body.outputs) :])
        self.backward = tapes.dependents(joint, [at >= len(body.inputs) for at in range(len(joint.inputs))])
        self.varying = tapes.dependents(joint, [at < carried + scanned for at in range(len(joint.inputs))])
        self.saved = self._choose_saved()
        effects = [index for index in tapes.effects(joint) if index not in self.backward]
        self.forward = tapes.section(joint, self.inputs, [*self.outputs, *self.saved], effects)
        """The body, stacking the saved values as well."""

    def _choose_saved(self) -> list[int]:
        nodes, known = self.joint.nodes, self.varying - self.backward
        free = {*self.inputs[self.carried :], *self.outputs[self.carried :]}

        def size(indices: set[int]) -> int:
            return sum(nodes[index].type.size for index in indices)

        # What each value can be had from, by cheap steps alone.
        origins: dict[int, set[int]] = {}
        for index in sorted(known):
            node, origins[index] = nodes[index], {index}
            if node.primitive.name in _CHEAP and index not in free:
                found = {origin for operand in node.operands for origin in origins.get(operand, ())}
                origins[index] = found if len(found) <= 4 else {index}
        needed = {operand for index in self.backward for operand in nodes[index].operands} & known
        stored = set(free)
        for index in sorted(needed, key=lambda index: (len(origins[index]), index)):
            missing = origins[index] - stored
            stored |= missing if size(missing) <= size({index}) else {index}
        return sorted(stored - free)

    def step(self, given: Sequence[bool]) -> Step:
        """The backward loop, when only the flagged results have gradients."""
        carried, first_constant = self.carried, self.carried + self.scanned
        seeded, live = self._seeded(given)
        seeds = list(compress(self.seeds, seeded))
        count = sum(seeded[:carried])
        slices = [*seeds[count:], *self.inputs[carried:first_constant], *self.outputs[carried:], *self.saved]
        constants = list(self.inputs[first_constant:])
        sliced = [at for at in range(carried, first_constant) if self.pulled[at] in live]
        rows = [self.pulled[at] for at in sliced]

        terms = [(at, term) for at in range(first_constant, len(self.inputs)) for term in self._terms(at, live)]
        running: dict[int, list[int]] = {}
        later = []
        # The largest products go first, as what they stack is then free for the others.
        for at, term in sorted(terms, key=lambda pair: -self.joint.nodes[pair[1]].type.size):
            if (found := self._postponable(term, {*slices, *rows})) is None:
                running.setdefault(at, []).append(term)
            else:
                later.append((at, *found))
                rows += [index for index in dict.fromkeys(found[1]) if index not in (*slices, *rows)]

        # A seed that is not given is zero, and so is all that comes from such seeds alone.
        idle = sorted(index for index in self.backward - live if not self.joint.nodes[index].primitive.multiple)
        idle = [index for index in idle if self.joint.nodes[index].type.dtype.kind == "f"]
        ends = [*compress(self.pulled[:carried], seeded), *(term for each in running.values() for term in each), *rows]
        effects = [index for index in tapes.effects(self.joint) if index in live]
        part = tapes.section(self.joint, [*seeds[:count], *slices, *constants, *idle], ends, effects)
        types = part.input_types[: len(part.inputs) - len(idle)]
        totals = [zeros(self.joint.nodes[self.inputs[at]].type) for at in running]

        def body(*arguments: Value) -> list[Value]:
            sums, absent = arguments[count : count + len(totals)], map(zeros, part.input_types[len(types) :])
            values = dict(
                zip(ends, part.replay([*arguments[:count], *arguments[count + len(sums) :], *absent]), strict=True)
            )
            sums = [sum((values[term] for term in each), x) for x, each in zip(sums, running.values(), strict=True)]
            return [*(values[index] for index in ends[:count]), *sums, *(values[index] for index in rows)]

        tape = tapes.retrace(
            body, [*types[:count], *(self.joint.nodes[self.inputs[at]].type for at in running), *types[count:]]
        )
        places = {at: place for place, at in enumerate([*compress(range(carried), seeded), *running, *sliced])}
        stacks = [*rows, *slices]
        postponed = [
            (
                at,
                self.joint.nodes[self.inputs[at]].type.shape,
                Postponed(node, [count + len(totals) + stacks.index(x) for x in sources]),
            )
            for at, node, sources in later
        ]
        return Step(tape, seeded, totals, places, postponed, len(self.inputs))

    def _seeded(self, given: Sequence[bool]) -> tuple[list[bool], set[int]]:
        """The results whose gradients are not zero at every step, and the nodes that those gradients reach."""
        seeded = [a and b for a, b in zip(given, self.active_outputs, strict=True)]
        while True:
            live = tapes.dependents(self.joint, [*[False] * len(self.inputs), *compress(seeded, self.active_outputs)])
            reached = [at for at in range(self.carried) if self.pulled[at] in live and not seeded[at]]
            if not reached:
                return seeded, live
            seeded = [flag or at in reached for at, flag in enumerate(seeded)]

    def _terms(self, position: int, live: set[int]) -> list[int]:
        """The addends of one step's gradient for a constant."""
        nodes, waiting, found = self.joint.nodes, [self.pulled[position]], []
        while waiting:
            if (index := waiting.pop()) not in live:
                continue
            node = nodes[index]
            is_sum = node.primitive is elementwise.add and self.backward.issuperset(node.operands)
            if is_sum and all(nodes[x].type == node.type for x in node.operands) and len(found) < _MOST_TERMS:
                waiting += node.operands
            else:
                found.append(index)
        return found

    def _postponable(self, term: int, stacked: set[int]) -> tuple[Node, Sequence[int]] | None:
        """The node behind a term and the operands to stack, if summing it after the loop is the cheaper way."""
        nodes = self.joint.nodes
        node = nodes[nodes[term].operands[0]] if nodes[term].primitive is reshape else nodes[term]
        if node.primitive is contract or node.primitive is reduce_sum:
            sources = node.operands
        elif node.primitive is scatter and node.params["add"] and _is_zero(self.joint, node.operands[0]):
            sources = node.operands[1:]
        else:
            return None
        if not all(index in self.varying or index in self.backward for index in sources):
            return None
        # A running total is read and written at every step, so that much is worth storing instead.
        allowed = 0 if node.primitive is reduce_sum else 2 * node.type.size
        return (node, sources) if sum(nodes[index].type.size for index in {*sources} - stacked) <= allowed else None


_reversals: weakref.WeakKeyDictionary[Tape, dict[Any, Reversal]] = weakref.WeakKeyDictionary()


def reversal(body: Tape, carried: int, scanned: int, wanted: tuple[bool, ...]) -> Reversal:
    """The forward and the backward pass each ask for it, and get the same one."""
    known, key = _reversals.setdefault(body, {}), (carried, scanned, wanted)
    if key not in known:
        known[key] = Reversal(body, *key)
    return known[key]


def with_gradients(tape: Tape, inputs: Sequence[bool], outputs: Sequence[bool]) -> Tape:
    """A tape that also takes gradients for the flagged outputs, and gives those of the flagged inputs."""
    count = len(tape.inputs)
    # A later step may leave out some of what this one gives, and then a zero gradient means "unused".
    guarded = any(isinstance(node.primitive, Elementwise) and node.primitive.selects for node in tape.nodes)

    def run(*arguments: Value) -> list[Value]:
        results, pull = linearize(tapes.replayer(tape), arguments[:count], inputs)
        gradients = pull(tapes.scattered(outputs, arguments[count:]), guarded=guarded)
        return [*results, *tapes.dense(inputs, gradients, tape.input_types)]

    return tapes.retrace(run, [*tape.input_types, *compress(tape.output_types, outputs)])


def _is_zero(tape: Tape, index: int) -> bool:
    node = tape.nodes[index]
    node = tape.nodes[node.operands[0]] if node.primitive.views else node
    return node.primitive is constant and not node.params["value"].any()
