"""The sweeps of the outermost loop in bounded memory: it runs in segments, and stores the carries at the start of each.

The stack holds those checkpoints, and above them the residuals of one segment. The backward sweep gets those of an
earlier segment by running it again. Memory grows as the root of the number of steps.
"""

import math
import operator
from collections.abc import Sequence

from bibun.control import tapes
from bibun.control.sweeps import nested
from bibun.control.sweeps.building import Builder, build, split
from bibun.control.sweeps.nested import COUNT, LoopPlan
from bibun.control.sweeps.plans import Plan, Sweeps
from bibun.control.sweeps.stack import Sizes, Stack, bytes_of, sizes_of
from bibun.ops import elementwise
from bibun.ops.primitive import ArrayType
from bibun.tape.rewriting import prune
from bibun.tape.tape import Node, Tape

MOST_STEPS = 1 << 20
"""The most steps in a segment, and the most segments. This keeps the stack of a loop over scalars short."""


def plan_outermost(node: Node, wanted: list[bool], given: list[bool], summed: list[bool], prices: list[float]) -> Plan:
    plan = LoopPlan(node, wanted, given, prices)
    fits = bytes_of(plan.sizes) <= max(nested.BUDGET, 2 * bytes_of(sizes_of(node.type)))
    return plan if not plan.sweeps.sizes or (plan.is_bounded and fits) else Checkpointed(plan)


class Checkpointed(Plan):
    """If a loop's length shows that it cannot fit, its first run stores only checkpoints. Otherwise that pushes
    residuals too, and drops them whenever they outgrow both the budget and the checkpoints. The last segment's stay."""

    def __init__(self, loop: LoopPlan) -> None:
        self.loop, self.seeded, self.summed, self.reached = loop, loop.seeded, loop.summed, loop.reached
        self.borrowed = sorted({*loop.borrowed, *range(loop.carried, len(loop.body.inputs))})
        self.sizes = loop.sweeps.sizes + sizes_of(loop.body.output_types + loop.restored_types)
        self.sizes += sizes_of([COUNT] * (3 + len(self.sizes)))  # Two counts of steps, and a top for each dtype.
        self.least, self.is_bounded = 0, False
        self._dtypes = list(self.sizes)
        self._is_too_long = loop.length is not None and loop.is_bounded and loop.least > nested.BUDGET

    def forward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        loop, count = self.loop, len(self._dtypes)
        self._plan_rerun(stack, stack.new.types(operands))

        def segment(new: Builder, xs: list[int]) -> list[int]:
            arrays, _, bases, state = split(xs, count, count, count)
            inner = stack.inside(new, self._dtypes, arrays, bases)
            inner.check()
            inner.push([state[at] for at in self._kept])
            bases = inner.state(self._dtypes)[1]
            last = new.plus(state[0], self._steps)
            if self._is_too_long:
                found = new.loop(self._plain_step, self._goes_on, *split([*state, last], 1 + loop.carried))
            else:
                found = self._fill(inner, state, last)
            return [*operator.add(*inner.state(self._dtypes)), *bases, *found]

        arrays, tops = stack.state(self._dtypes)
        carries, constants = split(operands, loop.carried)
        starts = [*arrays, *tops, *tops, stack.new.integer(0), *carries]
        found = stack.new.loop(segment, lambda new, xs: loop.goes_on(new, xs[3 * count :]), starts, constants)
        arrays, tops, bases, (taken,), results = split(found, count, count, count, 1)
        stack.update(self._dtypes, arrays, tops)
        stack.push([taken, *bases, *(results[at] for at in loop.sweeps.restored)])
        return results

    def backward(self, stack: Stack, operands: Sequence[int]) -> list[int]:
        loop, count = self.loop, len(self._dtypes)
        borrowed, gradients = split(operands, len(self.borrowed))

        def segment(new: Builder, xs: list[int]) -> list[int]:
            (last,), arrays, tops, bases, gradients, (end,), fixed = split(
                xs, 1, count, count, count, len(self.reached) + len(restored), 1
            )
            inputs = dict(zip(self.borrowed, fixed, strict=True))
            below, inner = (stack.inside(new, self._dtypes, arrays, each) for each in (bases, tops))
            carries = below.pop(self._kept_types)
            if not self._is_too_long:
                stop = new.add(elementwise.where, new.add(elementwise.equal, last, end), carries[0], last)
            self._rerun(inner, carries, inputs, last if self._is_too_long else stop)
            gradients = loop.steps_back(inner, [*(inputs[at] for at in loop.borrowed), *gradients], carries[0], last)
            bases = below.state(self._dtypes)[1]
            return [carries[0], *inner.state(self._dtypes)[0], *bases, *bases, *gradients]

        def test(new: Builder, xs: list[int]) -> list[int]:
            return [new.add(elementwise.greater, xs[0], new.integer(0))]

        (taken,), bases, restored = split(stack.pop([COUNT] * (1 + count) + loop.restored_types), 1, count)
        starts = [taken, *operator.add(*stack.state(self._dtypes)), *bases, *gradients, *restored]
        found = stack.new.loop(segment, test, starts, [taken, *borrowed])
        _, arrays, tops, _, gradients = split(found, 1, count, count, count)
        stack.update(self._dtypes, arrays, tops)
        return gradients[: len(self.reached)]

    def _plan_rerun(self, stack: Stack, types: list[ArrayType]) -> None:
        """Find the step that only pushes, the carries that it needs, and the length of a segment."""
        loop, dtypes = self.loop, list(self.loop.sweeps.sizes)
        first = 2 * len(dtypes)
        kinds = [*stack.new.types(operator.add(*stack.state(dtypes))), COUNT, *types]
        self._step = step = build(loop.step(stack, checks=True), kinds, stack.new.site)
        carries = list(range(first + 1))
        while True:
            part = prune(tapes.silenced(Tape(step.nodes, step.inputs, tuple(step.outputs[at] for at in carries))))
            read = {at for at in tapes.inputs_read(part, range(len(carries))) if at < len(step.outputs)}
            if read <= {*carries}:
                break
            carries = sorted({*carries, *read})
        self._pushing_step = tapes.narrowed(
            part, [*carries, *range(len(step.outputs), len(kinds))], range(len(carries))
        )
        self._kept, self._kept_types = [at - first for at in carries[first:]], [kinds[at] for at in carries[first:]]
        self._steps = MOST_STEPS
        if self._is_too_long:
            each, checkpoint = bytes_of(loop.sweeps.sizes), bytes_of(sizes_of(self._kept_types))
            segment = max(math.isqrt(bytes_of(loop.sizes) * checkpoint), nested.BUDGET >> 8)
            self._steps = min(-(-segment // each), MOST_STEPS)

    def _plain_step(self, new: Builder, xs: list[int]) -> list[int]:
        return [new.plus(xs[0], 1), *new.inline(self.loop.body, xs[1:-1])]

    def _goes_on(self, new: Builder, xs: list[int]) -> list[int]:
        """Given the number of steps taken, the operands, and the number at which the segment ends."""
        is_early = new.add(elementwise.less, xs[0], xs[-1])
        return [new.add(elementwise.bitwise_and, is_early, *self.loop.goes_on(new, xs))]

    def _fill(self, stack: Stack, state: list[int], last: int) -> list[int]:
        """Take steps that push, until the segment ends."""
        dtypes, count, new = list(self.loop.sweeps.sizes), len(self.loop.sweeps.sizes), stack.new
        below = _bytes_below(new, self._dtypes, stack.state(self._dtypes)[1])
        budget = min(nested.BUDGET, max(stack.limits[dtype] * dtype.itemsize for dtype in dtypes) // 2)
        room = new.add(elementwise.maximum, below, new.integer(budget))
        limit = new.add(elementwise.add, _bytes_below(new, dtypes, stack.state(dtypes)[1]), room)

        def test(new: Builder, xs: list[int]) -> list[int]:
            has_room = new.add(elementwise.less, _bytes_below(new, dtypes, xs[count : 2 * count]), xs[-1])
            return [new.add(elementwise.bitwise_and, has_room, *self._goes_on(new, xs[2 * count : -1]))]

        carries, constants = split(state, 1 + self.loop.carried)
        return stack.loop(
            dtypes, lambda new, xs: new.inline(self._step, xs[:-2]), test, carries, [*constants, last, limit]
        )

    def _rerun(self, stack: Stack, carries: list[int], inputs: dict[int, int], last: int) -> None:
        dtypes = list(self.loop.sweeps.sizes)
        constants = [x for at, x in inputs.items() if at >= self.loop.carried]

        def test(new: Builder, xs: list[int]) -> list[int]:
            return [new.add(elementwise.less, xs[2 * len(dtypes)], xs[-1])]

        stack.loop(dtypes, lambda new, xs: new.inline(self._pushing_step, xs[:-1]), test, carries, [*constants, last])


def limits_of(sweeps: Sweeps, reserved: int) -> Sizes:
    """How much room to set aside for the outermost sweeps, beyond their `sizes`, out of `reserved` bytes a dtype."""
    if sweeps.is_bounded:
        return Sizes()
    is_even = all(plan.loop.sweeps.is_bounded for plan in sweeps.nested.values() if isinstance(plan, Checkpointed))
    most = {dtype: reserved // dtype.itemsize for dtype in sweeps.sizes}
    return Sizes({at: min(most[at], size * MOST_STEPS) if is_even else most[at] for at, size in sweeps.sizes.items()})


def _bytes_below(new: Builder, dtypes: Sequence, tops: Sequence[int]) -> int:
    total = new.integer(0)
    for dtype, top in zip(dtypes, tops, strict=True):
        total = new.add(elementwise.add, total, new.add(elementwise.multiply, top, new.integer(dtype.itemsize)))
    return total
