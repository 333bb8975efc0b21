"""Operations with several results, such as `eigh`, a loop or a `Function`.

One node stands for the operation, and its gradient is a list with an entry for each result. Each result has a node of
its own with no primitive, a pick: its only parent is the operation's node, and `params["index"]` says which it is.
"""

from collections.abc import Sequence
from heapq import heappush
from typing import TYPE_CHECKING, Any

from bibun.autodiff.graph import Node, record
from bibun.autodiff.usage import Usage, either
from bibun.ops.primitive import ArrayType, Value, snapshot, type_of

if TYPE_CHECKING:
    from bibun.autodiff.variable import Variable


class Extended(tuple):
    """A primitive's `count` results, then what its `run_saving` kept for the backward pass."""

    count: int  # type: ignore[assignment]


def run_saving(primitive: Any, wanted: tuple[bool, ...], values: Sequence[Value], params: dict[str, Any]) -> Extended:
    results, saved = primitive.run_saving(wanted, values, **params)
    both = Extended((*results, *saved))
    both.count = len(results)
    return both


def apply(
    lead: "Variable", primitive: Any, operands: Sequence[Value], params: dict, values: list, parents: list | None
) -> tuple[Value, ...]:
    """The rest of `Variable.apply`. With no `parents`, nothing is recorded."""
    if parents is None:
        return lead._wrap_results(None, primitive(*values, **params))
    if hasattr(primitive, "run_saving"):
        both = run_saving(primitive, tuple(map(bool, parents)), tuple(values), params)
        node = record(primitive, operands, params, values, parents, None)
        node.result, results = both, both[: both.count]
    else:
        results = tuple(primitive(*values, **params))
        node = record(primitive, operands, params, values, parents, results)
        node.result = node.result or tuple(map(type_of, results))
    return lead._wrap_results(node, results)


def wrap_results(lead: "Variable", node: Node | None, results: Sequence[Value]) -> tuple[Value, ...]:
    """The results as Variables like `lead`, each float with its pick. Those that the node did not keep stay types."""
    wrapped: list[Value] = []
    for index, result in enumerate(results):
        if isinstance(result, ArrayType):
            wrapped.append(result)
        elif result.dtype.kind == "b":
            wrapped.append(snapshot(result))
        elif node is not None and result.dtype.kind == "f":
            wrapped.append(lead.result(result, Node(None, {"index": index}, [node])))
        else:
            wrapped.append(constant := lead.wrap(result, lead.level))
            constant._computed = True
    return tuple(wrapped)


def hand_on(
    pick: Node, gradient: Value, usage: Usage | None, gradients: dict, usages: dict, waiting: list[tuple[int, Node]]
) -> None:
    """Enter a result's gradient in its operation's list, in a walk that has these `gradients` and `usages` so far."""
    whole: Any = pick.parents[0]
    if whole not in gradients:
        count = whole.result.count if type(whole.result) is Extended else len(whole.result)
        gradients[whole], usages[whole] = [None] * count, [None] * count
        heappush(waiting, (whole.order, whole))
    index = pick.params["index"]
    if gradients[whole][index] is not None:  # `create_graph` gives a result a second pick.
        gradient, usage = gradients[whole][index] + gradient, either(usages[whole][index], usage)
    gradients[whole][index], usages[whole][index] = gradient, usage
