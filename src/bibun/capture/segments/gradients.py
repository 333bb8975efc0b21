"""Joins the results of a compiled call to its caller's graph, for `backward` to pass through them or say why not."""

from collections.abc import Sequence
from typing import Any

from bibun.autodiff.graph import Node, leaves
from bibun.autodiff.variable import Parameter, Variable
from bibun.capture.heap.inputs import Inputs, read_path
from bibun.capture.interpreter.frames import Abort
from bibun.capture.segments.backward import Backward
from bibun.capture.segments.outputs import Outputs
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.ops.sizes import sizes_in
from bibun.tape.tracing import refuse


class Barrier(Primitive):
    """Made the results whose backward pass is not available."""

    name = "compiled"

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def vjp(self, *_: Any) -> Sequence[Value]:
        raise RuntimeError(f"backward() cannot pass through this result of a compiled function: {self.reason}")

    def node(self, kind: ArrayType) -> Node:
        """One node serves every call, so that a training step pays nothing for it."""
        leaf = Node(None, {}, ())
        node = Node(self, {}, [leaf], [leaf])
        leaf.shape, leaf.dtype = node.shape, node.dtype = kind.shape, kind.dtype
        return node


_SPENT = Barrier(
    "the function has already called backward(), or changed the parameters that the result came from. "
    "Call backward() inside the function or outside it, but not both."
)
_AT_A_CUT = Barrier("it left the function before the call had ended. Call backward() in the compiled function.")
_HAS_EFFECTS = Barrier("one of its derivative rules changes state. Call backward() in the compiled function.")


def refuse_outer_graphs(heap: Inputs) -> None:
    for state in heap.variables:
        if state.has_new_grad and state.twin._grad is not None and state.twin.requires_grad:
            source = heap.source(state.twin)
            parents = (
                heap.guards.read(_is_computed, [source], f"{heap.path(state.twin)}.creator")
                if not isinstance(state.twin, Parameter)
                else None
            )
            if parents is not None and heap.adopt(parents):
                refuse(
                    f"backward() reaches {heap.path(state.twin)}, which was computed outside this call or by a "
                    "function that compile does not know, and cannot go on into that graph.",
                    "Compute it inside the function with NumPy, or use .detach() if it needs no gradient.",
                )


def _is_computed(variable: Variable) -> bool:
    return variable.creator is not None


def join_graphs(outputs: Outputs, stored: Sequence[Variable] | None) -> None:
    """Give a creator to each new Variable that would have one eagerly. At a cut, `stored` is None and none works."""
    heap, made = outputs.heap, [x for x, _ in outputs.built.values() if isinstance(x, Variable) and x.creator]
    results: list[Variable] = []
    owners: dict[Node, Variable] = {}
    earlier = [] if stored is None else [x for x in (*stored, *outputs.escaped_earlier) if x.creator]
    for variable in {id(x): x for x in (*made, *earlier)}.values():
        found = {} if variable._spent or stored is None else _visible_leaves(outputs, variable)
        if stored is None or variable._spent or any(id(each) in heap.stepped for each in found.values()):
            _bar(outputs, variable, _AT_A_CUT if stored is None and not variable._spent else _SPENT)
            outputs.lines += [f"{outputs.build(variable)}._spent = True"] * (
                variable._spent and heap.is_shared(variable)
            )
        else:
            results.append(variable)
            owners |= found
    if not results:
        return
    if isinstance(backward := _trace_backward(heap, results, owners), Barrier):
        for variable in results:  # The forward pass is sound, and may be all that the caller wants.
            _bar(outputs, variable, backward)
        return
    outputs.arrays |= {f"s{index}": index for index in backward.saved}
    is_result = set(map(id, results))
    parents = ", ".join(outputs.build(leaf) + "._node" * (id(leaf) not in is_result) for leaf in backward.leaves)
    saved, backward.leaves = "".join(f"s{index}, " for index in backward.saved), []
    arguments = f"{outputs.listed(results)}, [{parents}], ({saved}), ({_rules_reads(outputs)})"
    if heap.shapes:
        backward.share(heap.shapes.lengths)
        arguments += ", lengths"
    outputs.lines.append(f"{outputs.code.constant(backward.attach)}({arguments})")


def _trace_backward(heap: Inputs, results: Sequence[Variable], owners: dict[Node, Variable]) -> Backward | Barrier:
    """What users' rules read is guarded with the forward pass. What they change could only be changed too early."""
    drop_effects, heap.reads = heap.mark(), []
    try:
        found: Backward | Barrier = Backward(heap.trace, results, owners)
    except (Exception, Abort) as error:
        cause = error.error if isinstance(error, Abort) else error
        found = Barrier(f"{type(cause).__name__}: {cause}")
    return found if drop_effects() is None else _HAS_EFFECTS


def _rules_reads(outputs: Outputs) -> str:
    """An expression for the path, the function and the operands of each read that users' rules have made."""
    heap, constant, found = outputs.heap, outputs.code.constant, {}
    for function, operands in heap.reads or ():
        if heap.is_shared(operands[0]):
            path = read_path(function, heap.source(operands[0]), operands)
            found[f"{constant(function)}, {outputs.listed(operands)}"] = path
    return "".join(f"({path!r}, {read}), " for read, path in found.items())


def _visible_leaves(outputs: Outputs, variable: Variable) -> dict[Node, Variable]:
    """The leaves under `variable` whose Variables the caller can see."""
    assert variable._node is not None
    owners = {node: node.owner() for node in leaves([variable._node]) if node.owner is not None}
    return {
        node: x for node, x in owners.items() if x is not None and (outputs.heap.is_shared(x) or id(x) in outputs.built)
    }


def _bar(outputs: Outputs, variable: Variable, barrier: Barrier) -> None:
    kind, constant = ArrayType(variable.shape, variable.dtype), outputs.code.constant
    node = f"{constant(barrier.node)}({outputs.sized(kind)})" if sizes_in(kind) else constant(barrier.node(kind))
    outputs.lines.append(f"{outputs.build(variable)}._node = {node}")
