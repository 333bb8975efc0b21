"""The forward and the backward sweep of a tape, a loop and a branch: first planned, and then added to a tape.

A backward sweep pops what its forward sweep pushed, or *borrows* it from the sweep around it: a loop's constant need
not be stored at each step, and an operand of the outermost loop not at all. A value's *price* is the bytes that have to
be stored, for each run of a tape, if the backward sweep is to have that value.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

from bibun.control import dependence, tapes
from bibun.control.branches import Cond
from bibun.control.loop_vjp import loop_vjp
from bibun.control.rows import counter_step
from bibun.control.sweeps import residuals
from bibun.control.sweeps.adjoints import BackwardPass
from bibun.control.sweeps.building import Builder, Function, Values, build, split
from bibun.control.sweeps.normal_form import LOOPS
from bibun.control.sweeps.stack import Sizes, Stack, bytes_of, sizes_of
from bibun.control.sweeps.sums import Cotangent, unused
from bibun.ops import elementwise
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.primitive import ArrayType
from bibun.ops.shaping import cast
from bibun.tape.parts import Part
from bibun.tape.rewriting import Rewriter
from bibun.tape.simplify import RULES
from bibun.tape.tape import Marker, Node, Tape, pick
from bibun.tape.tracing import Traced, tracing

BUDGET = 1 << 28
"""The bytes of residuals past which a loop stores checkpoints instead."""
COUNT = ArrayType((), INDEX)
_FEW_TRIPS, _MANY_TRIPS = 4, 1024
"""What a `while` is assumed to take at least, and what it may well take."""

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
        carried: int = 0,
        plan_loop: Callable[[Node, list[bool], list[bool], list[float]], Plan] | None = None,
    ) -> None:
        self.tape, self._plan_loop = tape, plan_loop or _inner_loop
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
            moved.append(new.insert(node._replace(operands=tuple(moved[operand] for operand in node.operands))))
        assert moved[: len(tape.nodes)] == list(range(len(tape.nodes))), "a simplified tape has no equal nodes"
        new.rules = ()
        undos = [undo for at in range(carried) if (undo := residuals.undo_of(new, tape, at))]
        inputs, outputs = (tuple(moved[index] for index in each) for each in (traced.inputs, traced.outputs))
        self.joint = Tape(tuple(new.nodes), inputs, outputs)
        return undos

    def _reverse_nested(self, walk: BackwardPass, index: int, gradients: list[Cotangent | None]) -> bool:
        node, trace = self.tape.nodes[index], walk.trace
        if node.primitive not in LOOPS and not isinstance(node.primitive, Cond):
            return False
        wanted, given = [x in walk.active for x in node.operands], [each is not None for each in gradients]
        prices = [self._estimates[operand] for operand in node.operands]
        if node.primitive in LOOPS:
            plan = self._plan_loop(node, wanted, given, prices)
        else:
            plan = BranchPlan(node, wanted, given, [walk.has_total(x) for x in node.operands], prices)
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


class LoopPlan(Plan):
    """The backward sweep is a loop of as many steps. It carries gradients, and computes counters from its own."""

    def __init__(self, node: Node, wanted: list[bool], given: list[bool], prices: list[float]) -> None:
        self.test: Tape | None = node.params.get("test")
        self.length: int | None = node.params.get("length")
        self.body, self.carried = node.params["body"], node.params["carried"]
        self.reached = _useful(self.body, self.carried, wanted, given)
        self.seeded, self.summed = split(self.reached, sum(at < self.carried for at in self.reached))
        self._counters = {at: step for at in range(self.carried) if (step := counter_step(self.body, at, self.carried))}
        fixed = [*self._counters, *range(self.carried, len(prices))]
        shared = {at: prices[at] / (self.length or _FEW_TRIPS) for at in fixed}
        self.sweeps = sweeps = Sweeps(self.body, self.seeded, self.summed, self.reached, shared, self.carried)
        self.restored_types = [node.type[at] for at in sweeps.restored]
        steps = {self._counters[at][1] for at in sweeps.borrowed if at in self._counters}
        self.borrowed = sorted({*sweeps.borrowed, *(at for at, x in enumerate(self.body.inputs) if x in steps)})
        self._frame = self.restored_types + [COUNT] * bool(self.test)
        self.sizes = Sizes({dtype: count * (self.length or 1) for dtype, count in sweeps.sizes.items()})
        self.sizes += sizes_of(self._frame)
        self.least = sweeps.least * (self.length or 1)
        self.is_bounded = sweeps.is_bounded and not (self.test and sweeps.sizes)

    def forward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        dtypes, (carries, constants) = self.sweeps.sizes, split([stack.new.integer(0), *operands], 1 + self.carried)
        until = self.length or (lambda new, xs: self.goes_on(new, xs[2 * len(dtypes) :]))
        taken, *results = stack.loop(dtypes, self.step(stack, checks=not self.length), until, carries, constants)
        stack.push([results[at] for at in self.sweeps.restored] + [taken] * bool(self.test))
        return results

    def backward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        new, (arrays, counts) = stack.new, split(stack.pop(self._frame), len(self.restored_types))
        first, last = (None, new.integer(self.length)) if self.length else (new.integer(0), counts[0])
        return self.steps_back(stack, [*operands, *arrays], first, last)[: len(self.reached)]

    def goes_on(self, new: Builder, state: list[int]) -> list[int]:
        """The loop's test, given the number of steps taken and then the operands."""
        if self.test:
            return new.inline(self.test, state[1 : 1 + len(self.test.inputs)])
        return [new.add(elementwise.less, state[0], new.integer(self.length or 0))]

    def step(self, stack: Stack, *, checks: bool) -> Function:
        """One step forward. It carries the stack and the number of steps taken, in front of the loop's carries."""
        dtypes = self.sweeps.sizes

        def step(new: Builder, xs: list[int]) -> list[int]:
            arrays, tops, (taken,), arguments = split(xs, len(dtypes), len(dtypes), 1)
            inner = stack.inside(new, dtypes, arrays, tops)
            if checks:
                inner.check()
            results = self.sweeps.forward(inner, arguments)
            return [*operator.add(*inner.state(dtypes)), new.plus(taken, 1), *results]

        return step

    def steps_back(self, stack: Stack, operands: Sequence[int], first: int | None, last: int) -> list[int]:
        """Reverse the steps from `first` up to `last`, or all if there is no `first`. The restored carries go last."""
        dtypes, count = list(self.sweeps.sizes), len(self.sweeps.sizes)
        borrowed, gradients = split(operands, len(self.borrowed))

        def step(new: Builder, xs: list[int]) -> list[int]:
            (left,), tops, carries, arrays, fixed, _ = split(xs, 1, count, len(gradients), count, len(borrowed))
            inner, left = stack.inside(new, dtypes, arrays, tops), new.plus(left, -1)
            inputs = dict(zip(self.borrowed, fixed, strict=True))
            inputs |= {at: self._counter(new, at, inputs, left) for at in self._counters if at in inputs}
            found = self.sweeps.backward(inner, inputs, carries)
            return [left, *inner.state(dtypes)[1], *found]

        def test(new: Builder, xs: list[int]) -> list[int]:
            return [new.add(elementwise.greater, xs[0], xs[-1])]

        arrays, tops = stack.state(dtypes)
        until, ends = (self.length or 0, []) if first is None else (test, [first])
        found = stack.new.loop(step, until, [last, *tops, *gradients], [*arrays, *borrowed, *ends])
        _, tops, results = split(found, 1, count)
        stack.update(dtypes, tops=tops)
        return results

    def _counter(self, new: Builder, at: int, starts: dict[int, int], taken: int) -> int:
        """A counter's value after some steps, given the operands at the start."""
        (primitive, index), body = self._counters[at], self.body
        step = starts[body.inputs.index(index)] if index in body.inputs else new.copy(body.nodes[index], {})
        distance = new.add(elementwise.multiply, new.add(cast, taken, dtype=body.nodes[index].type.dtype), step)
        return new.add(primitive, starts[at], distance)


class BranchPlan(Plan):
    """The backward sweep is a branch on the same flag."""

    def __init__(
        self, node: Node, wanted: list[bool], given: list[bool], summed: list[bool], prices: list[float]
    ) -> None:
        self._primitive, sides = node.primitive, node.params.values()
        alone = [flag << at for at, flag in enumerate(wanted[1:])]
        sources = list(map(operator.or_, *(dependence.static_tags(tape, alone, operator.or_) for tape in sides)))
        self.seeded = [at for at, flag in enumerate(given) if flag and sources[at]]
        reached = [at for at in range(len(alone)) if any(sources[result] >> at & 1 for result in self.seeded)]
        sums = [at for at in reached if summed[at + 1]]
        # An array that has to be stored is better stored by the side that needs it, which may seldom be taken.
        sizes = [residuals.bytes_of(tape.nodes[index]) for tape in list(sides)[:1] for index in tape.inputs]
        shared = {at: price for at, price in enumerate(prices[1:]) if price < sizes[at] or price <= INDEX.itemsize}
        self._sides = {name: Sweeps(tape, self.seeded, sums, reached, shared) for name, tape in node.params.items()}
        self.summed, self.reached = [at + 1 for at in sums], [at + 1 for at in reached]
        self.borrowed = sorted({0, *(at + 1 for side in self._sides.values() for at in side.borrowed)})
        self.sizes = operator.or_(*(side.sizes for side in self._sides.values()))
        self.least = min(side.least for side in self._sides.values())
        self.is_bounded = all(side.is_bounded for side in self._sides.values())

    def forward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        def run(side: Sweeps, inner: Stack, arguments: list[int]) -> list[int]:
            results = side.forward(inner, arguments)
            return [*operator.add(*inner.state(self.sizes)), *results]

        arrays, tops, results = split(self._branch(stack, operands, run), len(self.sizes), len(self.sizes))
        stack.update(self.sizes, arrays, tops)
        return results

    def backward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        def run(side: Sweeps, inner: Stack, arguments: list[int]) -> list[int]:
            borrowed, gradients = split(arguments, len(self.borrowed) - 1)
            found = side.backward(
                inner, {at - 1: x for at, x in zip(self.borrowed[1:], borrowed, strict=True)}, gradients
            )
            return [*inner.state(self.sizes)[1], *found]

        tops, gradients = split(self._branch(stack, operands, run), len(self.sizes))
        stack.update(self.sizes, tops=tops)
        return gradients

    def _branch(self, stack: Stack, operands: Sequence[int], run: Any) -> list[int]:
        def taken(side: Sweeps) -> Function:
            def function(new: Builder, xs: list[int]) -> list[int]:
                arrays, tops, arguments = split(xs, len(self.sizes), len(self.sizes))
                return run(side, stack.inside(new, self.sizes, arrays, tops), arguments)

            return function

        new, rest = stack.new, [*operator.add(*stack.state(self.sizes)), *operands[1:]]
        sides = {name: build(taken(side), new.types(rest), new.site) for name, side in self._sides.items()}
        return new.call(self._primitive, [operands[0], *rest], **sides)


class Rerun(Plan):
    """A loop that is reversed on its own, from its operands, with a stack and checkpoints of its own."""

    def __init__(self, node: Node, wanted: list[bool], given: list[bool]) -> None:
        self._node, self._params = node, {"loop": node.primitive, "wanted": tuple(wanted), "given": tuple(given)}
        self.borrowed, self.summed = list(range(len(wanted))), []
        self.seeded, self.reached = (list(compress(range(len(flags)), flags)) for flags in (given, wanted))
        self.sizes, self.least, self.is_bounded = Sizes(), 0, True

    def forward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        return stack.new.call(self._node.primitive, operands, **self._node.params)

    def backward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        new, (primals, seeds) = stack.new, split(operands, len(self.borrowed))
        operands = [*primals, *(new.full(0, kind) for kind in self._node.type), *flip_zeros(new, seeds)]
        return flip_zeros(new, new.call(loop_vjp, operands, **self._params, **tapes.silenced_params(self._node.params)))


def _inner_loop(node: Node, wanted: list[bool], given: list[bool], prices: list[float]) -> Plan:
    """One that may fill the budget alone is run again, if its operands take much less to store."""
    plan = LoopPlan(node, wanted, given, prices)
    size = bytes_of(plan.sizes) * (1 if plan.length else _MANY_TRIPS)
    return (
        Rerun(node, wanted, given)
        if size > max(BUDGET, sum(prices) * (2 if plan.length else _MANY_TRIPS / 8))
        else plan
    )


def flip_zeros(new: Builder, gradients: Iterable[int]) -> list[int]:
    """Signed gradients from `marked` ones, or the other way round."""
    tests = [(x, new.add(elementwise.equal, x, new.constant(0, new.nodes[x].type.dtype))) for x in gradients]
    return [new.add(elementwise.where, is_zero, new.add(elementwise.negative, x), x) for x, is_zero in tests]


def _useful(body: Tape, carried: int, wanted: list[bool], given: list[bool]) -> list[int]:
    """The inputs of a loop's body that lie on some path from a wanted operand to a given result."""
    active = [*dependence.may_reach(body, wanted, carried), *wanted[carried:]]
    sources = dependence.after_any_steps(body, [flag << at for at, flag in enumerate(active)], carried)
    return [at for at in range(len(active)) if any(each >> at & 1 for each in compress(sources, given))]


def _unchecked(new: Builder, index: int, check: Node) -> int:
    """The result of a check that has passed already."""
    positions = new.add(cast, index, dtype=INDEX)
    if not check.params["wrap"]:
        return positions
    is_negative = new.add(elementwise.less, positions, new.integer(0))
    return new.add(elementwise.where, is_negative, new.plus(positions, check.params["size"]), positions)
