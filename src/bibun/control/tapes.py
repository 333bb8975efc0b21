"""What loops and branches do with their inner tapes: follow dependencies, cut parts out, and transform them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

from bibun.autodiff.batched import map_where_needed, repeated
from bibun.autodiff.dual import push_forward
from bibun.ops.elementwise import power, where
from bibun.ops.primitive import ArrayType, Params, Value, zeros
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import place
from bibun.tape.parts import forward_writes
from bibun.tape.rewriting import Rewriter, Rule, rewrite
from bibun.tape.simplify import RULES, drop_empty, drop_whole_regions, use_identities
from bibun.tape.tape import Node, Tape, argument, is_effectful, subtapes
from bibun.tape.tracing import record, refuse

_UNCHECKED = ("while", "dynamic_slice", "dynamic_update_slice")


def retrace(function: Callable[..., Sequence[Value]], types: Iterable[ArrayType]) -> Tape:
    """Record a function that uses nothing but its arguments and constants."""
    tape, captured = record(function, list(types))
    if captured:
        refuse(
            "a derivative rule in a loop or branch reads an array that its forward pass does not.",
            "Make the array one of the rule's inputs.",
        )
    return tidied(tape)


def tidied(tape: Tape) -> Tape:
    """Simplify a body that may yet be differentiated. A gradient of zeros, as through an empty array, is not None."""

    def unless_cutting(rule: Rule, new: Rewriter, node: Node) -> int | None:
        return None if _may_drop_operand(rule, new, node) else rule(new, node)

    return rewrite(tape, [partial(unless_cutting, rule) for rule in RULES])


def _may_drop_operand(rule: Rule, new: Rewriter, node: Node) -> bool:
    if rule is use_identities:
        return node.primitive is where or (node.primitive is power and new.uniform(node.operands[1]) == 0)
    return rule in (drop_empty, forward_writes) or (
        rule is drop_whole_regions and node.primitive is place and not node.params["add"]
    )


def replayer(tape: Tape) -> Callable[..., list[Value]]:
    return lambda *arguments: tape.replay(arguments)


def dependents(tape: Tape, flags: Iterable[bool], *, differentiable: bool = False) -> set[int]:
    """The nodes that depend on the flagged inputs or, if `differentiable`, that a derivative reaches from them."""
    found = set(compress(tape.inputs, flags))
    for index, node in enumerate(tape.nodes):
        operands: Iterable[int] = node.operands
        if differentiable and not node.primitive.multiple and node.type.dtype.kind not in "fc":
            continue
        if differentiable and isinstance(node.primitive, Elementwise):
            operands = compress(operands, (slope is not None for slope in node.primitive.slopes))
        if not found.isdisjoint(operands):
            found.add(index)
    return found


def spread(
    tape: Tape, flags: Iterable[bool], carried: int = 0, *, differentiable: bool = False
) -> tuple[list[bool], list[bool]]:
    """Flags for the inputs and the outputs, once those given have spread round the first `carried` of each."""
    inputs = list(flags)
    while True:
        found = dependents(tape, inputs, differentiable=differentiable)
        outputs = [index in found for index in tape.outputs]
        carries = [a or b for a, b in zip(inputs[:carried], outputs, strict=False)]
        if carries == inputs[:carried]:
            return inputs, carries + outputs[carried:]
        inputs[:carried] = carries


def effects(tape: Tape) -> list[int]:
    return [index for index, node in enumerate(tape.nodes) if is_effectful(node)]


def ancestors(tape: Tape, roots: Iterable[int], stops: Iterable[int] = ()) -> set[int]:
    """The roots and all that they need, looking no further back than `stops`."""
    found, stops = set(roots), set(stops)
    for index in reversed(range(len(tape.nodes))):
        if index in found and index not in stops:
            found.update(tape.nodes[index].operands)
    return found


def section(tape: Tape, inputs: Sequence[int], outputs: Sequence[int], kept: Iterable[int] = ()) -> Tape:
    """The part of a tape that computes the nodes `outputs`, and runs the nodes `kept`, given the nodes `inputs`."""
    nodes = [Node(argument, (), {}, tape.nodes[index].type) for index in inputs]
    moved = {index: position for position, index in enumerate(inputs)}
    for index in sorted(ancestors(tape, [*outputs, *kept], inputs) - set(inputs)):
        node = tape.nodes[index]
        assert node.primitive is not argument
        moved[index] = len(nodes)
        nodes.append(node.renumbered(moved))
    return Tape(tuple(nodes), tuple(range(len(inputs))), tuple(moved[index] for index in outputs))


def narrowed(tape: Tape, inputs: Sequence[int], outputs: Sequence[int]) -> Tape:
    """The tape with only the inputs and outputs at these positions, and all its effects."""
    return section(tape, [tape.inputs[at] for at in inputs], [tape.outputs[at] for at in outputs], effects(tape))


def inputs_read(tape: Tape, outputs: Iterable[int]) -> set[int]:
    """The positions of the inputs that the outputs at these positions, or the tape's effects, need."""
    needed = ancestors(tape, [*(tape.outputs[at] for at in outputs), *effects(tape)])
    return {at for at, index in enumerate(tape.inputs) if index in needed}


def silenced(tape: Tape) -> Tape:
    """The tape without its prints, for computing something a second time."""
    nodes = [node._replace(params=silenced_params(node.params)) if subtapes(node) else node for node in tape.nodes]
    return section(Tape(tuple(nodes), tape.inputs, tape.outputs), tape.inputs, tape.outputs)


def silenced_params(params: Params) -> dict[str, Any]:
    return {name: silenced(value) if isinstance(value, Tape) else value for name, value in params.items()}


def harmless(tape: Tape) -> bool:
    """Whether a tape can run on values that were not meant for it: it cannot print, raise, stray or loop for ever."""
    return not any(
        node.primitive.effectful or node.primitive.name in _UNCHECKED or not all(map(harmless, subtapes(node)))
        for node in tape.nodes
    )


def primitive_names(tape: Tape) -> set[str]:
    """Of its nodes, at any depth."""
    inner = (primitive_names(each) for node in tape.nodes for each in subtapes(node))
    return {node.primitive.name for node in tape.nodes}.union(*inner)


def writes_unevenly(tape: Tape, batched: Sequence[bool]) -> bool:
    """Whether a branch or `while` that differs across a batch writes a part. It would copy the whole, at each step."""
    varying = dependents(tape, batched)
    for node in tape.nodes:
        flags, name, params = [operand in varying for operand in node.operands], node.primitive.name, node.params
        if name not in ("scan", "while", "cond") or not any(flags):
            continue
        inputs = flags[1:] if name == "cond" else spread(params["body"], flags, params["carried"])[0]
        is_uneven = flags[0] if name == "cond" else name == "while" and spread(params["test"], inputs)[1][0]
        for inner in subtapes(node):
            if "dynamic_update_slice" in primitive_names(inner) and (is_uneven or writes_unevenly(inner, inputs)):
                return True
    return False


def scattered(flags: Iterable[bool], values: Iterable[Value]) -> list[Value]:
    """The values at the flagged positions, and None elsewhere."""
    source = iter(values)
    return [next(source) if flag else None for flag in flags]


def dense(flags: Iterable[bool], values: Iterable[Value], likes: Iterable[Any]) -> list[Value]:
    """The flagged derivatives, each with the shape and dtype of its `like`, and with zeros for None."""
    chosen = compress(zip(values, likes, strict=True), flags)
    return [zeros(like) if x is None else spread_to(as_dtype(x, like.dtype), like.shape) for x, like in chosen]


def paired(flags: Iterable[bool], primals: Iterable[Any], tangents: Iterable[Any]) -> list[Any]:
    """The primals, each flagged one followed by its tangent. Carries, slices and constants so keep their order."""
    pairs = zip(primals, scattered(flags, tangents), strict=True)
    return [each for pair in pairs for each in pair if each is not None]


def unpaired(flags: Iterable[bool], values: Iterable[Value]) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    source = iter(values)
    pairs = [(next(source), next(source) if flag else None) for flag in flags]
    return tuple(primal for primal, _ in pairs), tuple(tangent for _, tangent in pairs)


def with_tangents(tape: Tape, inputs: Sequence[bool], outputs: Sequence[bool]) -> Tape:
    """The tape's forward derivative, with its flagged inputs and outputs `paired`."""

    def run(*arguments: Value) -> list[Value]:
        results, tangents = push_forward(replayer(tape), *unpaired(inputs, arguments))
        return paired(outputs, results, dense(outputs, tangents, tape.output_types))

    return retrace(run, paired(inputs, tape.input_types, compress(tape.input_types, inputs)))


def with_batch(tape: Tape, inputs: Sequence[bool], outputs: Sequence[bool], size: int) -> Tape:
    """The tape with a batch axis on the flagged inputs and outputs. No other output may depend on those inputs."""

    def run(*arguments: Value) -> list[Value]:
        results, found = map_where_needed(replayer(tape), inputs, arguments)
        return [
            repeated(y, size) if flag and not has else y for y, flag, has in zip(results, outputs, found, strict=True)
        ]

    types = zip(inputs, tape.input_types, strict=True)
    return retrace(run, (stacked_type(kind, size) if flag else kind for flag, kind in types))


def batch_size(batched: Sequence[bool], operands: Sequence[Value]) -> int:
    return next(compress(operands, batched)).shape[0]


def stacked_type(kind: ArrayType, length: int) -> ArrayType:
    return ArrayType((length, *kind.shape), kind.dtype)
