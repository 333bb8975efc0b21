"""Rules for loops and branches. Each has one more result than its primitive, which depends on the checks inside it."""

from collections.abc import Callable, Sequence
from typing import Any

from bibun.control.branches import Cond
from bibun.control.scan import scan
from bibun.control.while_loops import while_loop
from bibun.exporting.graph import BOOL, Graph, Tensor, exports
from bibun.ops.gathering import INDEX
from bibun.ops.printing import fail
from bibun.ops.sizes import is_same
from bibun.tape.tape import Node, Tape

Side = Callable[[], Sequence[Tensor]]


def branch(graph: Graph, chosen: Tensor, when_true: Side, when_false: Side) -> list[Tensor]:
    sides, has_checks = {}, False
    for name, side, reached in (("then_branch", when_true, chosen), ("else_branch", when_false, ~chosen)):
        outer = graph.scopes[-1].reached
        with graph.nested(reached if outer is None else reached & outer):
            outputs = [*side(), graph.checked()]
            sides[name], has_checks = graph.subgraph([], outputs), has_checks or bool(graph.scopes[-1].checks)
    *results, checked = graph.add_many("If", [chosen], [x.dtype for x in outputs], **sides)
    graph.scopes[-1].checks += [checked] * has_checks
    return results


def _loop(graph: Graph, count: Any, goes_on: Any, carries: Sequence[Tensor], step: Callable[..., Any]) -> list[Tensor]:
    """`step` takes the counter and the carries. It gives whether to go on or None, the carries and rows to stack."""
    counter, reached, earlier, *inputs = map(graph.fresh, [INDEX, BOOL, INDEX, *(x.dtype for x in carries)])
    with graph.nested(reached):
        flag, *outputs = step(counter, inputs)
        has_checks = bool(graph.scopes[-1].checks)
        ends = [reached if flag is None else flag, earlier + graph.checked() if has_checks else earlier, *outputs]
        body = graph.subgraph([counter, reached, earlier, *inputs], ends)
    starts = [count, goes_on, graph.lift(0), *carries]
    checked, *results = graph.add_many("Loop", starts, [x.dtype for x in ends[1:]], body=body)
    graph.scopes[-1].checks += [checked] * has_checks
    return results


@exports(Cond)
def _cond(graph: Graph, node: Node, chosen: Tensor, *operands: Tensor, when_true: Tape, when_false: Tape) -> Any:
    return branch(graph, chosen, lambda: graph.inline(when_true, operands), lambda: graph.inline(when_false, operands))


@exports(while_loop)
def _while(graph: Graph, node: Node, *operands: Tensor, test: Tape, body: Tape, carried: int) -> Any:
    def step(counter: Tensor, carries: list[Tensor]) -> list[Tensor]:
        results = graph.inline(body, [*carries, *operands[carried:]])
        return graph.inline(test, [*results, *operands[carried:]]) + results

    return _loop(graph, None, graph.inline(test, operands)[0], operands[:carried], step)


@exports(scan)
def _scan(
    graph: Graph, node: Node, *operands: Tensor, body: Tape, length: Any, carried: int, scanned: int, reverse: bool
) -> Any:
    if is_same(length, 0):
        return [*operands[:carried], *(graph.zeros(kind.shape, kind.dtype) for kind in node.type[carried:])]

    def step(counter: Tensor, carries: list[Tensor]) -> list[Any]:
        at = graph.lift(length - 1) - counter if reverse else counter
        rows = [graph.add("Gather", x, at) for x in operands[carried : carried + scanned]]
        return [None, *graph.inline(body, [*carries, *rows, *operands[carried + scanned :]])]

    results = _loop(graph, graph.lift(length), graph.lift(True, BOOL), operands[:carried], step)
    stacks = [graph.reshape(x, kind.shape) for x, kind in zip(results[carried:], node.type[carried:], strict=True)]
    if reverse:
        stacks = [graph.add("Gather", x, graph.lift(length - 1) - graph.count(length)) for x in stacks]
    return results[:carried] + stacks


@exports(fail)
def _fail(graph: Graph, node: Node, *operands: Tensor, **params: Any) -> list[Tensor]:
    graph.check(graph.lift(True, BOOL), f"the function raises an error at {graph.site}")
    return []
