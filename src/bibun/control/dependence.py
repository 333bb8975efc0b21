"""Which operands of a recorded loop or branch each result would have had in its graph, had Python run it.

This is taint analysis: every operand has a tag, and each float carries the tags of what it is computed from. A static
pass, over bit sets, finds the tags that arrive whichever branches are taken, and those that never do. The rest are
followed at run time, as rows of booleans, by a second loop or branch that takes the same path as the first.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np

from bibun.control import tapes
from bibun.ops.path_conditions import both, either
from bibun.ops.primitive import Params, Primitive, Value, type_of
from bibun.tape.tape import Tape, pick

Join = Callable[[int, int], int]
"""Makes one set of tags from those of two branches: `and_` for what always arrives, and `or_` for what may."""


class WithPaths(Primitive):
    """A primitive that stands for Python code. It says how tags pass through it, and the rest follows from that."""

    def static_tags(self, types: Sequence[Any], tags: Sequence[int], join: Join, params: Params) -> list[int]:
        """A bit set for each result, given one for each operand."""
        raise NotImplementedError

    def dynamic_tags(self, operands: Sequence[Value], tags: Value, params: Params) -> Value:
        """A row of booleans for each result, given one for each operand."""
        raise NotImplementedError

    def has_paths(self, params: Params) -> bool:
        return True

    def dependencies(
        self, wanted: Sequence[bool], operands: Sequence[Value], params: Params, at_run_time: bool = True
    ) -> list[list[Value]]:
        types, tags = list(map(type_of, operands)), [flag << at for at, flag in enumerate(wanted)]
        always = self.static_tags(types, tags, operator.and_, params)
        ever = self.static_tags(types, tags, operator.or_, params) if at_run_time else always
        doubts = reduce(operator.or_, map(operator.xor, always, ever), 0)
        places = range(len(operands))
        columns = [at for at in places if doubts >> at & 1]
        rows: Any = columns and self.dynamic_tags(operands, np.equal.outer(places, columns), params)
        return [
            [rows[result, columns.index(at)] if (low ^ high) >> at & 1 else bool(low >> at & 1) for at in places]
            for result, (low, high) in enumerate(zip(always, ever, strict=True))
        ]

    def depends_on_any(self, given: Sequence[Value], operands: Sequence[Value], params: Params) -> list[Value]:
        types, possible = list(map(type_of, operands)), [flag is not False for flag in given]
        if not self.has_paths(params):
            return [reduce(either, given)] * len(self.abstract_eval(*types, **params))
        always = self.static_tags(types, [int(flag is True) for flag in given], operator.and_, params)
        if always == self.static_tags(types, list(map(int, possible)), operator.or_, params):
            return list(map(bool, always))
        rows = zip(always, self.dependencies(possible, operands, params), strict=True)
        return [bool(sure) or reduce(either, map(both, given, row)) for sure, row in rows]


def is_uneven(branches: Mapping[str, Tape], flags: Sequence[bool]) -> bool:
    """Whether some result depends on a flagged input in one branch and not in the other."""
    tags = [flag << at for at, flag in enumerate(flags)]
    first, second = (static_tags(tape, tags, operator.or_) for tape in branches.values())
    return first != second


def may_reach(tape: Tape, flags: Sequence[bool], carried: int) -> list[bool]:
    """The outputs that a derivative may reach from the flagged inputs, going round the first `carried` of each."""
    return list(map(bool, after_any_steps(tape, list(map(int, flags)), carried)))


def after_any_steps(tape: Tape, starts: Sequence[int], carried: int) -> list[int]:
    """The tags that may reach each output of a loop's body, however often it runs."""
    tags = list(starts)
    while True:
        found = static_tags(tape, tags, operator.or_)
        carries = list(map(operator.or_, tags[:carried], found))
        if carries == tags[:carried]:
            return [*carries, *found[carried:]]
        tags[:carried] = carries


def is_settled(body: Tape, carried: int, tags: Value) -> Value:
    """Whether no further step of a loop can change its carries' tags, given a row for each input of its body."""
    rows, alone = list(tags), [1 << at for at in range(len(body.inputs))]
    later = [
        reduce(operator.or_, (row for at, row in enumerate(rows) if sources >> at & 1), np.zeros(tags.shape[1], bool))
        for join in (operator.and_, operator.or_)
        for sources in static_tags(body, alone, join)[:carried]
    ]
    return np.all(reduce(operator.and_, map(operator.eq, later, rows[:carried] * 2)))


def static_tags(tape: Tape, tags: Sequence[int], join: Join) -> list[int]:
    def within(node: Any, given: list[int]) -> list[int]:
        return node.primitive.static_tags([tape.nodes[x].type for x in node.operands], given, join, node.params)

    return _walk(tape, tags, within, 0)


def dynamic_tags(tape: Tape, arguments: Sequence[Value], tags: Value) -> Value:
    needed = [index for node in tape.nodes if node.primitive.has_paths(node.params) for index in node.operands]
    values = dict(zip(needed, values_of(tape, needed, arguments), strict=True))

    def within(node: Any, given: list[Value]) -> Value:
        return node.primitive.dynamic_tags([values[index] for index in node.operands], np.stack(given), node.params)

    return np.stack(_walk(tape, list(tags), within, np.zeros(tags.shape[1], bool)))


def values_of(tape: Tape, indices: Sequence[int], arguments: Sequence[Value]) -> list[Value]:
    """The values of some nodes, computed a second time and so without printing."""
    return tapes.silenced(Tape(tape.nodes, tape.inputs, tuple(indices))).replay(arguments)


def _walk(tape: Tape, tags: Sequence[Any], within: Callable[[Any, list[Any]], Sequence[Any]], blank: Any) -> list:
    """The outputs' tags, given the inputs'. `within` gives those of the results of a node that `has_paths`."""
    found = dict(zip(tape.inputs, tags, strict=True))
    for index, node in enumerate(tape.nodes):
        given = [found[operand] for operand in node.operands]
        if node.primitive.has_paths(node.params):
            # It may have no operands, or be there only to print or raise.
            found[index] = within(node, given) if given and node.type else [blank] * len(node.type)
        elif not node.primitive.multiple and node.type.dtype.kind not in "fc":
            found[index] = blank
        elif node.primitive is pick and (whole := tape.nodes[node.operands[0]]).primitive.has_paths(whole.params):
            found[index] = given[0][node.params["index"]]
        elif index not in found:
            passes = node.primitive.differentiable_operands([tape.nodes[x].type for x in node.operands])
            given = [tag for tag in compress(given, passes) if tag is not blank]
            found[index] = reduce(operator.or_, given) if given else blank
    return [found[index] for index in tape.outputs]
