"""Runs a tape whose shapes hold sizes: padded at first, and in code of its own for lengths that keep coming."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.capture.heap.layouts import Layout, native_type, run_adapted
from bibun.capture.heap.values import is_plain_array
from bibun.capture.segments.plans import Plan
from bibun.control.padding import LENGTH, OutOfBounds, all_nodes, padded, specialized
from bibun.ops.contraction import contract
from bibun.ops.counting import size_value
from bibun.ops.primitive import ArrayType, Shape
from bibun.ops.sizes import Lengths, Size, sizes_in, substituted
from bibun.tape.tape import Tape, subtapes

# Costs, in about a nanosecond each.
_COMPILING = 300_000
"""For each node."""
_PADDING = 5_000
"""For each array that is copied into or out of a padded one."""
_ELEMENT, _MULTIPLY_ADD = 0.25, 0.03
_MASKING = 1.25
"""How many times as long padded code takes, with no padding to speak of."""
_SMALLEST_BOUND = 16
_KEPT_CALLS = 4096
_KEPT_EXACT = 128


@dataclasses.dataclass
class _Calls:
    """Those with one set of lengths."""

    unknowns: list[int]
    types: list[ArrayType]
    """Those of the arrays that are padded."""
    nearest: Shape | None
    """The bounds that suit them best, if any do."""
    plan: Plan | None = None
    bounds: Shape | None = None
    """Those of that plan, if it is padded."""
    excess: float = 0.0
    """What a call costs there, beyond what it would at the nearest bounds."""
    waste: float = 0.0
    """And beyond what it would in code of its own."""
    count: int = 0


class SharedPlan(Plan):
    """Like the hirer of skis, it compiles better code once the lack of that has cost as much as compiling it will.

    The costs are estimates and not timings, so the same calls take the same code in each run.
    """

    def __init__(self, tape: Tape, layouts: Sequence[Layout], lengths: Lengths) -> None:
        """It pads the tape for the call that was traced, and raises `NeedsSize` if that cannot be done."""
        self.tape, self.layouts, self.lengths, self.on_card = tape, layouts, lengths, False
        outputs = tape.output_types[sum(layout.written for layout in layouts) :]
        types = [*tape.input_types, *outputs]
        self._types = {at: kind._replace(weak=False) for at, kind in enumerate(types) if sizes_in(kind)}
        self._written = [at for at, layout in enumerate(layouts) if layout.written]
        nodes = list(all_nodes(tape))
        shaped = [(node.type, node.params) for node in nodes if node.primitive is not size_value]
        self._sizes = list({size.terms: size for size in sizes_in(shaped)}.values())
        self._compiling = _COMPILING * len(nodes)
        self._calls: dict[Shape, _Calls] = {}
        self._padded: dict[Shape, Plan] = {}
        self._excesses: dict[Shape | None, float] = collections.defaultdict(float)
        self._exact = 0
        self._last: Plan | None = None
        first = lengths.first
        if any(x.on_card or (x.strides is not None and sizes_in(x.type)) for x in layouts):
            lengths.fail("an array is on the GPU, or is written and not row-major")
        if not any(
            lengths.hold(n + step for n in first) for step in range(-_SMALLEST_BOUND, _SMALLEST_BOUND + 1) if step
        ):
            lengths.fail("the code depends on each step of the length, as an unrolled loop does")
        if self._calls_with(first).nearest is None:
            lengths.fail("an axis becomes shorter as another grows")
        self._choose(first, self._calls_with(first))

    @property
    def is_compiled(self) -> bool:
        return self._last is not None

    @property
    def executable(self) -> Any:
        """That of the last call."""
        return self._last and self._last.executable

    def run(self, lengths: Shape, *arrays: Any) -> Any:
        """As `Executable.run`."""
        calls = self._calls_with(lengths)
        calls.count += 1
        self._excesses[calls.nearest] += calls.excess
        if calls.plan is None or calls.bounds is not None:
            self._choose(lengths, calls)
        plan, bounds = calls.plan, calls.bounds
        if bounds is None:
            return self._run(plan, arrays)
        if not self._fit(calls, arrays):
            return NotImplemented
        given, inputs = list(arrays), len(self.layouts)
        types = substituted(tuple(self._types.values()), self.lengths.unknowns(bounds))
        corners = [tuple(map(slice, kind.shape)) for kind in calls.types]
        for at, kind, corner in zip(self._types, types, corners, strict=True):
            given[at] = np.zeros(kind.shape, kind.dtype)
            if at < inputs:
                given[at][corner] = arrays[at]
        try:
            if self._run(plan, [*given[:inputs], *map(np.array, lengths), *given[inputs:]]) is not None:
                return NotImplemented
        except OutOfBounds as error:
            failure = error
        else:
            for at, corner in zip(self._types, corners, strict=True):
                if at >= inputs or self.layouts[at].written:
                    arrays[at][...] = given[at][corner]
            return None
        return failure.raise_original(calls.unknowns)

    def __call__(self, lengths: Shape, inputs: Sequence[Any]) -> list[np.ndarray]:
        """As an `Executable` is called."""
        results = [
            np.empty(*kind[:2]) for kind in substituted(tuple(self.tape.output_types), self.lengths.unknowns(lengths))
        ]
        if self.run(lengths, *inputs, *results) is NotImplemented:
            raise ValueError("the arrays do not have the types and layouts for which this tape was compiled.")
        return results

    def _run(self, plan: Any, arrays: Sequence[Any]) -> Any:
        run, self._last = plan.executable.run, plan
        return None if run(*arrays) is None else run_adapted(run, plan.layouts, arrays)

    def _fit(self, calls: _Calls, arrays: Sequence[Any]) -> bool:
        """What native code would check of the arrays that it does not see."""
        for at, kind in zip(self._types, calls.types, strict=True):
            if at >= len(self.layouts):
                break
            array, layout = arrays[at], self.layouts[at]
            if (
                not is_plain_array(array)
                or native_type(array) != kind
                or (layout.written and not array.flags.writeable)
            ):
                return False
            others = range(len(self.layouts)) if layout.written else self._written
            if not (layout.copyable or array.flags.c_contiguous) or any(
                other != at and np.may_share_memory(array, arrays[other]) for other in others
            ):
                return False
        return True

    # The choice of code.

    def _calls_with(self, lengths: Shape) -> _Calls:
        if (calls := self._calls.get(lengths)) is None:
            if len(self._calls) >= _KEPT_CALLS:
                self._calls, self._exact = {}, 0
            unknowns = self.lengths.unknowns(lengths)
            types = list(substituted(tuple(self._types.values()), unknowns))
            calls = self._calls[lengths] = _Calls(unknowns, types, self._nearest(lengths))
        return calls

    def _nearest(self, lengths: Shape) -> Shape | None:
        """The next of 16, 24, 32, 48, 64 and so on, or what the conditions allow on the way there."""
        powers = [1 << (n - 1).bit_length() for n in lengths]
        wished = [
            max(p * 3 // 4 if 4 * n <= 3 * p else p, _SMALLEST_BOUND) for n, p in zip(lengths, powers, strict=True)
        ]
        for step in (*range(_SMALLEST_BOUND), *(1 << power for power in range(4, 64))):
            if self._holds(
                bounds := tuple(max(most - step, n) for most, n in zip(wished, lengths, strict=True)), lengths
            ):
                return bounds
        return None

    def _holds(self, bounds: Shape, lengths: Shape) -> bool:
        """Whether code that is padded to these bounds can take these lengths."""
        if not self.lengths.hold(bounds):
            return False
        most, unknowns = self.lengths.unknowns(bounds), self.lengths.unknowns(lengths)
        return all(0 < size.at(unknowns) <= size.at(most) for size in self._sizes)

    def _choose(self, lengths: Shape, calls: _Calls) -> None:
        nearest = calls.nearest
        if nearest is None or (calls.count * calls.waste > self._compiling and self._exact < _KEPT_EXACT):
            self._exact += 1
            layouts = [layout._replace(type=substituted(layout.type, calls.unknowns)) for layout in self.layouts]
            calls.plan, calls.bounds, calls.excess = Plan(specialized(self.tape, calls.unknowns), layouts), None, 0.0
            return
        is_due = self._excesses[nearest] > self._compiling
        if calls.bounds == nearest or not (calls.plan is None or is_due or nearest in self._padded):
            return
        costs = {each: self._cost(each, calls) for each in list(self._padded) if self._holds(each, lengths)}
        costs[nearest] = self._cost(nearest, calls)
        bounds = min((each for each in costs if each in self._padded), key=costs.__getitem__, default=nearest)
        if nearest in self._padded or is_due or costs[bounds] - costs[nearest] > self._compiling:
            bounds = nearest
        if bounds not in self._padded:
            tape = padded(self.tape, self.lengths, bounds)
            layouts = [*self.layouts, *[Layout(LENGTH)] * len(bounds)]
            self._padded[bounds] = Plan(
                tape, [x._replace(type=y) for x, y in zip(layouts, tape.input_types, strict=True)]
            )
        calls.excess = costs[bounds] - costs[nearest]
        calls.waste = costs[bounds] - _work(self.tape, calls.unknowns, calls.unknowns)
        calls.plan, calls.bounds = self._padded[bounds], bounds

    def _cost(self, bounds: Shape, calls: _Calls) -> float:
        return _MASKING * _work(self.tape, self.lengths.unknowns(bounds), calls.unknowns) + _PADDING * len(self._types)


def _work(tape: Tape, bounds: Sequence[int], unknowns: Sequence[int]) -> float:
    """Arrays have their padded shapes, but loops take only their actual steps."""
    total = 0.0
    for node in tape.nodes:
        if node.primitive.has_body:
            steps = substituted(node.params.get("length", 1), unknowns)
            total += steps * sum(_work(inner, bounds, unknowns) for inner in subtapes(node))
        elif node.primitive is contract:
            shapes = [tape.nodes[operand].type.shape for operand in node.operands]
            axes = dict(zip("".join(node.params["labels"][:2]), (*shapes[0], *shapes[1]), strict=True))
            total += _MULTIPLY_ADD * math.prod(substituted(tuple(axes.values()), bounds))
        elif node.operands and not (node.primitive.views or node.primitive.multiple or node.primitive.name == "pick"):
            shape = tape.nodes[node.operands[1]].type.shape if "add" in node.params else node.type.shape
            total += _ELEMENT * math.prod(n.at(bounds) if type(n) is Size else n for n in shape)
    return total
