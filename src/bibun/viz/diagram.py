"""Chooses the boxes and arrows of a picture, and what they say."""

from collections import deque
from typing import NamedTuple

from bibun.tape.tape import argument, constant
from bibun.viz.notation import matrix_product, numbers, printable, settings
from bibun.viz.program import Program, Step

FILLS = {"input": "#fde9b8", "constant": "#f1f1f1", "operation": "#dcebfa", "output": "#d5efd5", "cut": "#ffffff"}
_LONGEST_LINE = 48
_SYMMETRIC = {"add", "multiply", "maximum", "minimum", "equal", "not_equal", "hypot", "logaddexp"}


class Box(NamedTuple):
    role: str
    """One of the keys of `FILLS`."""
    title: str
    details: list[str]
    value: str = ""
    gradient: str = ""


class Arrow(NamedTuple):
    source: int
    target: int
    label: str
    """Which operand this is, where the order matters."""


class Diagram(NamedTuple):
    boxes: list[Box]
    """In the order of computation."""
    arrows: list[Arrow]


def diagram_of(program: Program, values: bool, gradients: bool, max_nodes: int) -> Diagram:
    steps, outputs = program
    kept = _nearest(program, max_nodes)
    hidden = len(steps) - len(kept)
    boxes = [Box("cut", f"… {hidden:,} more node{'s' * (hidden > 1)}", ["raise max_nodes to see them"])] * bool(hidden)
    places = {index: place for place, index in enumerate(kept, len(boxes))}
    arrows = []
    for index in kept:
        step = steps[index]
        boxes.append(_box(step, steps, index in outputs, values, gradients))
        ordered = len(step.operands) > 1 and step.primitive.name not in _SYMMETRIC
        for position, operand in enumerate(step.operands, 1):
            if operand in places:
                arrows.append(Arrow(places[operand], places[index], str(position) * ordered))
        if any(operand not in places for operand in step.operands):
            arrows.append(Arrow(0, places[index], ""))
    return Diagram(boxes, arrows)


def _nearest(program: Program, count: int) -> list[int]:
    """The `count` steps nearest to the outputs, or all if there are no more."""
    if len(program.steps) <= count:
        return list(range(len(program.steps)))
    found: set[int] = set()
    waiting = deque(program.outputs)
    while waiting and len(found) < count:
        index = waiting.popleft()
        if index not in found:
            found.add(index)
            waiting.extend(program.steps[index].operands)
    return sorted(found)


def _box(step: Step, steps: list[Step], is_output: bool, values: bool, gradients: bool) -> Box:
    name = _line(step.name or "").strip()
    kind = [] if step.type is None else [str(step.type).removesuffix("[]")]
    value = f"value{' now' * step.unconfirmed} {numbers(step.value)}" if values and step.value is not None else ""
    gradient = f"grad {numbers(step.gradient)}" if gradients and step.gradient is not None else ""
    if step.primitive is argument:
        return Box("input", name or "input", kind, value, gradient)
    if step.primitive is constant:
        if step.value is not None and not name and step.type is not None and not step.type.shape:
            return Box("constant", numbers(step.value), [])
        return Box("constant", name or "constant", kind, value)
    first = steps[step.operands[0]].type if step.operands else None
    operation, details = _line(step.primitive.name), settings(step, first.shape if first else ())
    if operation == "contract" and (transposed := matrix_product(step)):
        operation, details = "matmul", [f"operand {side} transposed" for side in (1, 2) if transposed[side - 1]]
    details = [_line(each) for each in details if not each.startswith(("shape=", "dtype="))]
    title = f"{name} = {operation}" if name else operation
    return Box("output" if is_output else "operation", title, details + kind, value, gradient)


def _line(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"
