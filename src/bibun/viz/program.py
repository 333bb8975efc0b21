"""One flat form for a `Variable`'s graph and for a tape, from which pictures and formulas are made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff import graph
from bibun.autodiff.backward import backpropagate
from bibun.autodiff.graph import Node
from bibun.autodiff.variable import Variable
from bibun.custom.rules import PassThrough
from bibun.ops import levels
from bibun.ops.primitive import ArrayType, Primitive, Value, type_of
from bibun.tape.tape import argument, constant, pick
from bibun.transforms.traces import Tape


@dataclass(slots=True)
class Step:
    primitive: Primitive
    """`argument` stands for a leaf of a graph too."""
    operands: Sequence[int]
    params: dict[str, Any]
    type: ArrayType | None
    """None where there are several results."""
    name: str | None = None
    value: Value = None
    """None where it is not known."""
    gradient: Value = None
    unconfirmed: bool = False
    """The value comes from what the inputs hold now, and nothing shows that they held the same when they were used."""


class Program(NamedTuple):
    steps: list[Step]
    """Each comes after its operands."""
    outputs: Sequence[int]


def program_of(subject: Any, *, values: bool = False, gradients: bool = False) -> Program:
    if isinstance(subject, Tape):
        return _of_tape(subject, values, gradients)
    if not isinstance(subject, Variable):
        raise TypeError(
            f"only a Variable or a Tape can be shown, but this is of type {type(subject).__name__}. Compute it from "
            "bb.Variable inputs, or record a function with bb.trace(f, *examples)."
        )
    return _of_variable(subject, values, gradients)


def _of_tape(subject: Tape, values: bool, gradients: bool) -> Program:
    tape, steps = subject.tape, []
    for node in tape.nodes:
        steps.append(Step(node.primitive, node.operands, node.params, None if node.primitive.multiple else node.type))
        if node.primitive is constant:
            steps[-1].params, steps[-1].value = {}, node.params["value"]
    for index, name in subject.names.items():
        steps[index].name = name
    if values or gradients:
        inputs = [
            Variable(np.array(x._value if isinstance(x, Variable) else x, kind.dtype))
            for x, kind in zip(subject.inputs, tape.input_types, strict=True)
        ]
        shown = tuple(index for index, step in enumerate(steps) if step.type is not None)
        with levels.pause(-1):
            results = dict(zip(shown, replace(tape, outputs=shown).replay(inputs), strict=True))
        nodes = {index: x._node for index, x in results.items() if isinstance(x, Variable) and x._node}
        found = _gradients([nodes[index] for index in tape.outputs if index in nodes]) if gradients else {}
        for index, x in results.items():
            steps[index].value = _known(x._value if isinstance(x, Variable) else x)
            steps[index].gradient = found.get(nodes.get(index))
    return Program(steps, tape.outputs)


def _of_variable(variable: Variable, values: bool, gradients: bool) -> Program:
    root = variable._node
    if root is None:
        return Program([Step(constant, (), {}, type_of(variable), variable.name, _known(variable._value))], [0])
    steps: list[Step] = []
    places: dict[Node, int] = {}
    for node in _ancestors(root):
        whole = node.parents[0] if node.primitive is graph.pick else None
        if whole is not None and isinstance(whole.primitive, PassThrough) and whole.primitive.count == 1:
            places[node] = places[whole]  # A user's function and its only result are one step.
        else:
            operands = _operands(node, steps, places)
            places[node] = len(steps)
            steps.append(Step(pick if whole else node.primitive or argument, operands, node.params, None))
        if not (node.primitive and node.primitive.multiple):
            step = steps[places[node]]
            step.type, step.name = ArrayType(node.shape, node.dtype), node.name
            step.value = _known(whole.result[node.params["index"]] if whole else node.result)
    if values:
        steps[places[root]].value = _known(variable._value)
        _recover_values(steps, places)
    if gradients:
        for node, gradient in _gradients([root]).items():
            steps[places[node]].gradient = gradient
    return Program(steps, [places[root]])


def _operands(node: Node, steps: list[Step], places: dict[Node, int]) -> list[int]:
    """The steps that a node uses. This adds its constants to the steps, and fills in the values that it kept."""
    # A user's own function takes its results as its first operands, which is no part of the mathematics.
    hidden = node.primitive.count if isinstance(node.primitive, PassThrough) else 0
    operands = []
    for position, parent in enumerate(node.parents):
        saved = node.operands[position] if node.primitive else None
        if parent is None:
            if position < hidden:
                continue
            steps.append(Step(constant, (), {}, type_of(saved)))
        operands.append(len(steps) - 1 if parent is None else places[parent])
        if steps[operands[-1]].value is None:
            steps[operands[-1]].value = _known(saved)
    return operands


def _gradients(roots: list[Node]) -> dict[Any, Value]:
    with np.errstate(all="ignore"), levels.pause(-1):
        seeds = [(root, np.ones(root.shape, root.dtype), None) for root in roots]
        return {node: _known(gradient) for node, gradient, _ in backpropagate(seeds)}


def _ancestors(root: Node) -> list[Node]:
    found, waiting = {root}, [root]
    while waiting:
        for parent in waiting.pop().parents:
            if parent is not None and parent not in found:
                found.add(parent)
                waiting.append(parent)
    return sorted(found, key=lambda node: -node.order)


def _known(value: Value) -> Value:
    return value if isinstance(value, np.ndarray | np.generic | int | float) else None


def _recover_values(steps: list[Step], places: dict[Node, int]) -> None:
    """A graph keeps only the values that its rules read. Take the rest from living Variables, or compute them again.

    A Variable may have changed since it was used, so these values are checked against those that were kept.
    """
    values = [step.value for step in steps]
    for node, place in places.items():
        owner = node.owner() if node.owner else None
        if values[place] is None and owner is not None and owner._node is node:
            values[place] = _known(owner._value)
    checked = []
    for place, step in enumerate(steps):
        primitive, operands = step.primitive, [values[operand] for operand in step.operands]
        # A user's own operation may have side effects, so it is not run again.
        pure = type(primitive).__module__.startswith("bibun.ops") and not (primitive.effectful or primitive.multiple)
        if pure and all(operand is not None for operand in operands):
            with np.errstate(all="ignore"):
                computed = primitive.evaluate(*operands, **step.params)
            if values[place] is None:
                values[place] = computed
            elif not np.allclose(computed, values[place], rtol=1e-5, atol=1e-5 * _scale(computed), equal_nan=True):
                return
            checked.append(step)
    for step, value in zip(steps, values, strict=True):
        step.value, step.unconfirmed = value, step.value is None
    for step in reversed(checked):
        for operand in step.operands:
            steps[operand].unconfirmed &= step.unconfirmed


def _scale(array: np.ndarray) -> float:
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))
