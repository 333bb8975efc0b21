"""The forward and the backward sweep of a tape: first planned, and then added to a tape.

A backward sweep pops what its forward sweep pushed, or *borrows* it from the sweep around it: a loop's constant need
not be stored at each step, and an operand of the outermost loop not at all. A value's *price* is the bytes that have to
be stored, for each run of a tape, if the backward sweep is to have that value.
"""

from collections.abc import Callable, Sequence

from bibun.control import tapes
from bibun.control.sweeps import residuals
from bibun.control.sweeps.adjoints import BackwardPass
from bibun.control.sweeps.building import Builder, Values, split
from bibun.control.sweeps.normal_form import is_control
from bibun.control.sweeps.stack import Sizes, Stack, bytes_of, sizes_of
from bibun.control.sweeps.sums import Cotangent, unused
from bibun.ops import elementwise
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.shaping import cast
from bibun.tape.parts import Part
from bibun.tape.rewriting import Rewriter
from bibun.tape.simplify import RULES
from bibun.tape.tape import Marker, Node, Tape, pick
from bibun.tape.tracing import Traced, tracing

backward_sweep = Marker("backward_sweep")
"""That of a nested `plan`. Operands: what it borrows, the seeds, then the running sums that it adds to."""
backward_sweep.multiple = True


class Plan:
    """The two sweeps of a loop or a branch. Gradients are signed, and lists of positions ascend."""

    borrowed: list[int]
    """The operands that the backward sweep needs."""
    seeded: list[int]
    """The results whose gradients it takes."""
    summed: list[int]
    """The operands whose gradients so far it takes, and adds to."""
    reached: list[int]
    """The operands whose gradients it gives."""
    sizes: Sizes
    """The most that it pushes, if each `while` in it takes one step."""
    least: int
    """The bytes that it pushes whichever branches are taken, on the same terms."""
    is_bounded: bool
    """No `while` in it pushes."""

    def forward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        raise NotImplementedError

    def backward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        raise NotImplementedError


Planner = Callable[[Node, list[bool], list[bool], list[bool], list[float]], Plan]
"""Takes a loop or branch; flags for the wanted operands, the given results and the operands that have gradients
already; and the operands' prices."""


class Sweeps:
    """Those of a tape without its repetition. The backward one gives the gradients of the `reached` inputs.

    `prices` has one for each input that can be borrowed. Of the first `carried` inputs, it may restore some.
    """

    def __init__(
        self,
        tape: Tape,
        seeded: list[int],
        summed: list[int],
        reached: list[int],
        prices: dict[int, float],
        plan_nested: Planner,
        carried: int = 0,
    ) -> None:
        self.tape, self._plan_nested = tape, plan_nested
        self._prices = {tape.inputs[at]: price for at, price in prices.items()}
        self._estimates = self._estimate_prices()
        undos = self._trace_backward_pass(seeded, summed, reached, carried)
        seeds = tapes.dependents(self.joint, [at >= len(tape.inputs) for at in range(len(self.joint.inputs))])
        self._ends = [*self.joint.outputs, *seeds.intersection(tapes.effects(self.joint))]  # A user's rule may print.
        nodes, live = self.joint.nodes, tapes.ancestors(self.joint, self._ends)
        late = set(self.joint.inputs[len(tape.inputs) :])
        for index in sorted(live):
            if nodes[index].primitive is backward_sweep or not late.isdisjoint(nodes[index].operands):
                late.add(index)
        needed = {*self.joint.outputs, *(operand for index in late for operand in nodes[index].operands)} - late
        cut, self._undos = residuals.choose(nodes, sorted(needed), self._is_source, self._price, undos)
        self.restored = [undo.position for undo in self._undos]
        self.borrowed = sorted(at for at in prices if tape.inputs[at] in cut)
        self.saved = sorted(cut - self._prices.keys())
        self.nested: dict[int, Plan] = {
            nodes[index].params["node"]: nodes[index].params["plan"]
            for index in sorted(late)
            if nodes[index].primitive is backward_sweep
        }
        own = sizes_of(nodes[index].type for index in self.saved)
        self.sizes = sum((plan.sizes for plan in self.nested.values()), own)
        self.least = sum((plan.least for plan in self.nested.values()), bytes_of(own))
        self.is_bounded = all(plan.is_bounded for plan in self.nested.values())

    def forward(self, stack: Stack, arguments: Sequence[int]) -> list[int]:
        new, nodes = stack.new, self.joint.nodes
        values: Values = dict(zip(self.tape.inputs, arguments, strict=True))
        # Each residual is pushed before a later write can replace it, but above all that nested sweeps push.
        first = max((index for index, plan in self.nested.items() if plan.sizes), default=-1)
        waiting, replaced = self.saved[::-1], {key: read for undo in self._undos for key, read in undo.writes.items()}
        for index in sorted({*range(len(self.tape.nodes)), *tapes.ancestors(self.joint, self.saved)}):
            node = nodes[index]
            if index in replaced:
                values[replaced[index]] = new.copy(nodes[replaced[index]], values)
            if index in self.nested:
                new.site = node.site
                values[index] = self.nested[index].forward(stack, [values[operand] for operand in node.operands])
            elif index not in values:
                values[index] = new.copy(node, values)
            while waiting and max(first, waiting[-1]) <= index:
                stack.push([values[waiting.pop()]])
        return [values[index] for index in self.tape.outputs]

    def backward(self, stack: Stack, borrowed: dict[int, int], gradients: Sequence[int]) -> list[int]:
        """`borrowed` has inputs by their positions. The `gradients` are the seeds, then the running sums.

        The `restored` carries follow them, as they are after the step, and follow the results, as they were before it.
        """
        new, joint = stack.new, self.joint
        values: Values = {self.tape.inputs[at]: borrowed[at] for at in self.borrowed}
        gradients, arrays = split(gradients, len(joint.inputs) - len(self.tape.inputs))
        values |= zip(joint.inputs[len(self.tape.inputs) :], gradients, strict=True)
        values |= zip(self.saved, stack.pop([joint.nodes[index].type for index in self.saved]), strict=True)
        for undo, array in zip(self._undos, arrays, strict=True):
            values[self.tape.outputs[undo.position]] = array
            for write, read in undo.writes.items():
                node = joint.nodes[write]
                self._compute(stack, node.operands[2:], values)
                part = Part.of(node._replace(operands=tuple(values.get(operand, 0) for operand in node.operands)))
                values[node.operands[0]] = part.write(new, values[write], values[read], add=False)
        self._compute(stack, self._ends, values)
        return [values[index] for index in (*joint.outputs, *(self.tape.inputs[at] for at in self.restored))]

    def _compute(self, stack: Stack, indices: Sequence[int], values: Values) -> None:
        new, joint = stack.new, self.joint
        for index in sorted(tapes.ancestors(joint, indices, values) - values.keys()):
            node = joint.nodes[index]
            new.site = node.site
            if node.primitive is backward_sweep:
                values[index] = node.params["plan"].backward(stack, [values[operand] for operand in node.operands])
            elif node.primitive is check_index and index < len(self.tape.nodes):
                values[index] = _unchecked(new, values[node.operands[0]], node)
            else:
                values[index] = new.copy(node, values)

    def _trace_backward_pass(
        self, seeded: list[int], summed: list[int], reached: list[int], carried: int
    ) -> list[residuals.Undo]:
        """Make `joint`: the tape's nodes, each in its place, then those that give the gradients or undo writes."""
        tape = self.tape
        with tracing() as trace:
            trace.nodes += tape.nodes
            trace.inputs += tape.inputs
            walk = BackwardPass(trace, tape, [at in reached for at in range(len(tape.inputs))])
            for index in [*(tape.outputs[at] for at in seeded), *(tape.inputs[at] for at in summed)]:
                walk.add(index, Cotangent.of_signed(trace.argument(tape.nodes[index].type._replace(weak=False))))
            walk.run(lambda index, gradients: self._reverse_nested(walk, index, gradients))
            traced = trace.finish(walk.take_all([tape.inputs[at] for at in reached]))
        new, moved = Rewriter(()), list[int]()
        for index, node in enumerate(traced.nodes):
            new.rules, new.site = RULES if index >= len(tape.nodes) else (), node.site
            moved.append(new.insert(node.renumbered(moved)))
        assert moved[: len(tape.nodes)] == list(range(len(tape.nodes))), "a simplified tape has no equal nodes"
        new.rules = ()
        undos = [undo for at in range(carried) if (undo := residuals.undo_of(new, tape, at))]
        inputs, outputs = (tuple(moved[index] for index in each) for each in (traced.inputs, traced.outputs))
        self.joint = Tape(tuple(new.nodes), inputs, outputs)
        return undos

    def _reverse_nested(self, walk: BackwardPass, index: int, gradients: list[Cotangent | None]) -> bool:
        node, trace = self.tape.nodes[index], walk.trace
        if not is_control(node):
            return False
        wanted, given = [x in walk.active for x in node.operands], [each is not None for each in gradients]
        prices = [self._estimates[operand] for operand in node.operands]
        plan = self._plan_nested(node, wanted, given, list(map(walk.has_total, node.operands)), prices)
        seeds = [each.signed() if (each := gradients[at]) else unused(node.type[at]) for at in plan.seeded]
        sums = [walk.take(node.operands[at]) for at in plan.summed]
        operands = [*(node.operands[at] for at in plan.borrowed), *map(trace.index_of, [*seeds, *sums])]
        kinds = tuple(self.tape.nodes[node.operands[at]].type._replace(weak=False) for at in plan.reached)
        whole = trace.add(backward_sweep, operands, {"plan": plan, "node": index}, kinds)
        for position, at in enumerate(plan.reached):
            found = Traced(trace, trace.add(pick, [whole], {"index": position}, kinds[position]), scalar=False)
            walk.add(node.operands[at], Cotangent.of_signed(found))
        return True

    def _estimate_prices(self) -> list[float]:
        """Those of the tape's nodes, each as if nothing else were needed."""
        prices: list[float] = []
        for index, node in enumerate(self.tape.nodes):
            own = self._prices.get(index, residuals.bytes_of(node))
            prices.append(min(own, sum(prices[x] for x in node.operands)) if residuals.is_cheap(node) else own)
        return prices

    def _price(self, index: int) -> float:
        return self._prices.get(index, residuals.bytes_of(self.joint.nodes[index]))

    def _is_source(self, index: int) -> bool:
        """What only a rule computes is computed once, in whichever sweep."""
        node = self.joint.nodes[index]
        if index < len(self.tape.nodes):
            return not residuals.is_cheap(node)
        return node.primitive is pick and node.operands[0] < len(self.tape.nodes)


def _unchecked(new: Builder, index: int, check: Node) -> int:
    """The result of a check that has passed already."""
    positions = new.add(cast, index, dtype=INDEX)
    if not check.params["wrap"]:
        return positions
    is_negative = new.add(elementwise.less, positions, new.integer(0))
    return new.add(elementwise.where, is_negative, new.plus(positions, check.params["size"]), positions)
