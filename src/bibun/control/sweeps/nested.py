"""The two sweeps of a loop and of a branch, made of those of their tapes."""

import operator
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from bibun.control import dependence, tapes
from bibun.control.loop_vjp import loop_vjp
from bibun.control.rows import counter_step
from bibun.control.sweeps import residuals
from bibun.control.sweeps.building import Builder, Function, build, split
from bibun.control.sweeps.normal_form import LOOPS
from bibun.control.sweeps.plans import Plan, Sweeps
from bibun.control.sweeps.stack import Sizes, Stack, bytes_of, sizes_of
from bibun.ops import elementwise
from bibun.ops.gathering import INDEX
from bibun.ops.primitive import ArrayType
from bibun.ops.shaping import cast
from bibun.tape.tape import Node, Tape

BUDGET = 1 << 28
"""The bytes of residuals past which a loop stores checkpoints instead."""
COUNT = ArrayType((), INDEX)
_FEW_TRIPS, _MANY_TRIPS = 4, 1024
"""What a `while` is assumed to take at least, and what it may well take."""


def plan_inner(node: Node, wanted: list[bool], given: list[bool], summed: list[bool], prices: list[float]) -> Plan:
    """A loop that may fill the budget alone is run again, if its operands take much less to store."""
    if node.primitive not in LOOPS:
        return BranchPlan(node, wanted, given, summed, prices)
    plan = LoopPlan(node, wanted, given, prices)
    trips, saving = (1, 2) if plan.length else (_MANY_TRIPS, _MANY_TRIPS / 8)
    return Rerun(node, wanted, given) if bytes_of(plan.sizes) * trips > max(BUDGET, saving * sum(prices)) else plan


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
        self.sweeps = sweeps = Sweeps(
            self.body, self.seeded, self.summed, self.reached, shared, plan_inner, self.carried
        )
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
        self._sides = {
            name: Sweeps(tape, self.seeded, sums, reached, shared, plan_inner) for name, tape in node.params.items()
        }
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


def flip_zeros(new: Builder, gradients: Iterable[int]) -> list[int]:
    """Signed gradients from `marked` ones, or the other way round."""
    tests = [(x, new.add(elementwise.equal, x, new.constant(0, new.nodes[x].type.dtype))) for x in gradients]
    return [new.add(elementwise.where, is_zero, new.add(elementwise.negative, x), x) for x, is_zero in tests]


def _useful(body: Tape, carried: int, wanted: list[bool], given: list[bool]) -> list[int]:
    """The inputs of a loop's body that lie on some path from a wanted operand to a given result."""
    active = [*dependence.may_reach(body, wanted, carried), *wanted[carried:]]
    sources = dependence.after_any_steps(body, [flag << at for at, flag in enumerate(active)], carried)
    return [at for at in range(len(active)) if any(each >> at & 1 for each in compress(sources, given))]
