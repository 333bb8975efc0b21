"""Which operands of a recorded loop or branch each result would have had in its graph, had Python run it.

Every operand gets a mark, and each float passes on the marks of what it is computed from. A first pass over bit masks
finds the marks that arrive whichever branches are taken, and those that never do. The rest are followed at run time,
as rows of truth values, by a second loop or branch that takes the same path as the first.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np

from bibun.autodiff.presence import both, either
from bibun.control import tapes
from bibun.control.scan import Loop, scan
from bibun.control.while_loops import while_loop
from bibun.custom.rules import CustomRule, Rematerialized
from bibun.ops.primitive import ArrayType, Primitive, Value, type_of
from bibun.ops.slopes import Elementwise
from bibun.tape.tape import Node, Tape, pick
from bibun.tape.tracing import record

Params = Mapping[str, Any]
Join = Callable[[int, int], int]
"""Makes one mask of those of two branches."""


def has_paths(primitive: Primitive | None, params: Params) -> bool:
    """Whether it stands for Python code. A scan of no steps does not: it is recorded when run eagerly too."""
    if primitive is scan:
        return params["length"] > 0
    return primitive is while_loop or isinstance(primitive, Rematerialized) or getattr(primitive, "is_python", False)


def open_operands(primitive: Primitive | None, operands: Sequence[Value]) -> list[bool]:
    """The operands to which a rule gives a gradient, rather than None as `np.sign` does. Only their types matter."""
    if isinstance(primitive, Elementwise):
        return [slope is not None for slope in primitive.slopes]
    if not isinstance(primitive, CustomRule):
        return [True] * len(operands)
    count, found = primitive.count, list[bool]()

    def try_rule(*values: Value) -> list[Value]:
        results, inputs = values[:count], values[count:]
        pulled = primitive.rule(results, [x.dtype.kind == "f" for x in inputs], inputs, results)
        found.extend(gradient is not None for gradient in pulled)
        return []

    with suppress(Exception):  # A user's rule that fails says so if it is ever needed.
        record(try_rule, [ArrayType(x.shape, x.dtype) for x in operands])
    return [True] * count + (found or [True] * (len(operands) - count))


def reaches(primitive: Any, operands: Sequence[Value], wanted: Sequence[bool], params: Params) -> list[list[Value]]:
    """For each result, whether it depends on each wanted operand: a bool, or a traced one."""
    types, marks = list(map(type_of, operands)), [flag << at for at, flag in enumerate(wanted)]
    always, ever = (_bound(primitive, types, marks, params, join) for join in (operator.and_, operator.or_))
    doubts = reduce(operator.or_, map(operator.xor, always, ever), 0)
    places = range(len(operands))
    columns = [at for at in places if doubts >> at & 1]
    rows: Any = columns and _follow(primitive, operands, np.equal.outer(places, columns), params)
    return [
        [rows[result, columns.index(at)] if (low ^ high) >> at & 1 else bool(low >> at & 1) for at in places]
        for result, (low, high) in enumerate(zip(always, ever, strict=True))
    ]


def reached_from(primitive: Any, operands: Sequence[Value], given: Sequence[Value], params: Params) -> list[Value]:
    """For each result, whether it depends on any operand whose flag is true. Flags are bools, or traced ones."""
    types, possible = list(map(type_of, operands)), [flag is not False for flag in given]
    if not has_paths(primitive, params):
        return [reduce(either, given)] * len(primitive.abstract_eval(*types, **params))
    always = _bound(primitive, types, [int(flag is True) for flag in given], params, operator.and_)
    if always == _bound(primitive, types, list(map(int, possible)), params, operator.or_):
        return list(map(bool, always))
    rows = zip(always, reaches(primitive, operands, possible, params), strict=True)
    return [bool(sure) or reduce(either, map(both, given, row)) for sure, row in rows]


def is_uneven(branches: Mapping[str, Tape], flags: Sequence[bool]) -> bool:
    """Whether some result depends on a flagged input in one branch and not in the other."""
    marks = [flag << at for at, flag in enumerate(flags)]
    first, second = (_bound_tape(tape, marks, operator.or_) for tape in branches.values())
    return first != second


def may_reach(tape: Tape, flags: Sequence[bool], carried: int) -> list[bool]:
    """The outputs that a derivative may reach from the flagged inputs, going round the first `carried` of each."""
    return list(map(bool, _after_any_steps(tape, list(map(int, flags)), carried)))


def _after_any_steps(tape: Tape, starts: Sequence[int], carried: int) -> list[int]:
    marks = list(starts)
    while True:
        found = _bound_tape(tape, marks, operator.or_)
        carries = list(map(operator.or_, marks[:carried], found))
        if carries == marks[:carried]:
            return [*carries, *found[carried:]]
        marks[:carried] = carries


def _walk(tape: Tape, marks: Sequence[Any], within: Callable[[Node, list[Any]], Sequence[Any]], blank: Any) -> list:
    """The outputs' marks, given the inputs'. `within` gives those of the results of a node that `has_paths`."""
    found = dict(zip(tape.inputs, marks, strict=True))
    for index, node in enumerate(tape.nodes):
        given = [found[operand] for operand in node.operands]
        if has_paths(node.primitive, node.params):
            # It may have no operands, or be there only to print or raise.
            found[index] = within(node, given) if given and node.type else [blank] * len(node.type)
        elif not node.primitive.multiple and node.type.dtype.kind != "f":
            found[index] = blank
        elif node.primitive is pick and has_paths((whole := tape.nodes[node.operands[0]]).primitive, whole.params):
            found[index] = given[0][node.params["index"]]
        elif index not in found:
            passes = open_operands(node.primitive, [tape.nodes[x].type for x in node.operands])
            given = [mark for mark in compress(given, passes) if mark is not blank]
            found[index] = reduce(operator.or_, given) if given else blank
    return [found[index] for index in tape.outputs]


def _bound_tape(tape: Tape, marks: Sequence[int], join: Join) -> list[int]:
    def within(node: Node, given: list[int]) -> list[int]:
        return _bound(node.primitive, [tape.nodes[x].type for x in node.operands], given, node.params, join)

    return _walk(tape, marks, within, 0)


def _bound(primitive: Any, types: Sequence[Any], marks: list[int], params: Params, join: Join) -> list[int]:
    if isinstance(primitive, Rematerialized):
        return _bound_tape(tapes.retrace(primitive.body, types[primitive.count :]), marks[primitive.count :], join)
    if primitive is while_loop:  # No gradient passes back through it, so its number of steps need not be followed.
        return _after_any_steps(params["body"], marks, params["carried"])
    if primitive is not scan:
        return list(map(join, *(_bound_tape(tape, marks[1:], join) for tape in params.values())))
    body, carried, length = params["body"], params["carried"], params["length"]
    history, stacked = [marks[:carried]], [0] * (len(body.outputs) - carried)
    while len(history) <= length:
        later = _bound_tape(body, [*history[-1], *marks[carried:]], join)
        stacked = list(map(operator.or_, stacked, later[carried:]))
        if later[:carried] in history:  # From here on the steps repeat.
            start = history.index(later[:carried])
            return [*history[start + (length - start) % (len(history) - start)], *stacked]
        history.append(later[:carried])
    return [*history[-1], *stacked]


def _follow_tape(tape: Tape, arguments: Sequence[Value], marks: Value) -> Value:
    needed = [index for node in tape.nodes if has_paths(node.primitive, node.params) for index in node.operands]
    values = dict(zip(needed, _values(tape, needed, arguments), strict=True))

    def within(node: Node, given: list[Value]) -> Value:
        return _follow(node.primitive, [values[index] for index in node.operands], np.stack(given), node.params)

    return np.stack(_walk(tape, list(marks), within, np.zeros(marks.shape[1], bool)))


def _follow(primitive: Any, operands: Sequence[Value], marks: Value, params: Params) -> Value:
    """A row of marks for each result, given one for each operand."""
    types = list(map(type_of, operands))
    if isinstance(primitive, Rematerialized):
        skipped = primitive.count
        return _follow_tape(tapes.retrace(primitive.body, types[skipped:]), operands[skipped:], marks[skipped:])
    if primitive is while_loop:
        places = range(len(operands))
        masks = _bound(primitive, types, [1 << at for at in places], params, operator.or_)
        return np.stack([np.any(marks & np.array([[bool(mask >> at & 1)] for at in places]), 0) for mask in masks])
    if primitive is not scan:

        def marking(tape: Tape) -> Tape:
            return tapes.retrace(lambda *xs: [_follow_tape(tape, xs[:-1], xs[-1][1:])], [*types[1:], type_of(marks)])

        return primitive(*operands, marks, **{name: marking(tape) for name, tape in params.items()})[0]
    loop = Loop.of(operands, **params)
    body, carried = loop.body, len(loop.carries)

    def step(earlier: Value, *rest: Value) -> list[Value]:
        *arguments, fixed = rest
        later = _follow_tape(body, arguments, np.concatenate([earlier[:carried], fixed[carried:]]))
        stacked = later[carried:] | earlier[carried:]
        return [np.concatenate([later[:carried], stacked]), *_values(body, body.outputs[:carried], arguments)]

    start = np.concatenate([marks[:carried], np.zeros((len(body.outputs) - carried, marks.shape[1]), bool)])
    marked = tapes.retrace(step, [type_of(start), *body.input_types, type_of(marks)])
    return loop._replace(body=marked, carries=[start, *loop.carries], constants=[*loop.constants, marks]).run()[0]


def _values(tape: Tape, indices: Sequence[int], arguments: Sequence[Value]) -> list[Value]:
    return tapes.silenced(Tape(tape.nodes, tape.inputs, tuple(indices))).replay(arguments)
