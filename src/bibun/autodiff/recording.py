"""Running a function once, on real values, while noting its primitives so that they can be replayed.

Unlike a trace, the run has values: branches, random draws and writes to state happen as usual, and only that once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bibun.autodiff import nesting
from bibun.autodiff.boundaries import entering, leaving
from bibun.ops.elementwise import stop_gradient
from bibun.ops.levels import paused
from bibun.ops.primitive import Primitive, Value, Wrapper, snapshot


class Step(NamedTuple):
    primitive: Primitive
    operands: list[int]
    params: dict[str, Any]
    results: range


class Recording:
    """Steps between numbered values. Its `operands` are the function's arguments, then everything else that it used."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.operands: list[Value] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.count = 0

    def numbers(self, count: int) -> range:
        self.count += count
        return range(self.count - count, self.count)

    def add_operand(self, value: Value) -> int:
        self.operands.append(snapshot(value))
        self.inputs.extend(self.numbers(1))
        return self.inputs[-1]

    def replay(self, *operands: Value) -> list[Value]:
        values = dict(zip(self.inputs, operands, strict=True))
        for primitive, numbers, params, results in self.steps:
            result = primitive(*(values[number] for number in numbers), **params)
            values.update(zip(results, result if primitive.multiple else [result], strict=True))
        return [values[number] for number in self.outputs]


class Recorded(nesting.Transformed):
    """Value `number` of a recording, or a constant if that is None. Its `value` has no derivative at any level."""

    __slots__ = ("number", "recording")

    def __init__(self, value: Value, number: int | None, recording: Recording, level: int) -> None:
        self.value, self.number, self.recording, self.level = value, number, recording, level
        self._origin = self._views = None

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        self.check_running()
        result = primitive(*(x.value if self._is_ours(x) else _without_derivatives(x) for x in operands), **params)
        if primitive is stop_gradient:
            return result
        results = result if primitive.multiple else [result]
        numbers: Sequence[int | None] = [None] * len(results)
        varies = any(x.number is not None if self._is_ours(x) else isinstance(x, Wrapper) for x in operands)
        if varies and self.level > paused() and any(y.dtype.kind == "f" for y in results):
            used = [self.number_of(x) for x in operands]
            numbers = self.recording.numbers(len(results))
            self.recording.steps.append(Step(primitive, used, params, numbers))
        wrapped = tuple(map(self._wrap, results, numbers))
        return wrapped if primitive.multiple else wrapped[0]

    def number_of(self, x: Value) -> int:
        if not self._is_ours(x):
            return self.recording.add_operand(x)
        return self.recording.add_operand(x.value) if x.number is None else x.number

    def _is_ours(self, x: Value) -> bool:
        return isinstance(x, Recorded) and x.level == self.level

    def _wrap(self, value: Value, number: int | None) -> Value:
        kind = value.dtype.kind
        return value if kind == "b" else Recorded(value, number if kind == "f" else None, self.recording, self.level)

    def sources(self) -> Sequence[Value]:
        return self.recording.operands

    def snapshot(self) -> "Recorded":
        return Recorded(self.value, self.number, self.recording, self.level)

    def repoint(self, value: "Recorded") -> None:
        if self.number is not None and self.level <= paused():
            nesting.refuse_unrecorded_write()
        self.value, self.number = value.value, value.number

    def release(self) -> Value:
        if self.number is not None and self.level > paused() and self.level in nesting.running:
            nesting.refuse_release()
        return snapshot(self.value)


def run_recording(
    function: Callable[..., Sequence[Value]], arguments: Sequence[Value]
) -> tuple[list[Value], Recording]:
    """Run a function from float arrays to a sequence of arrays. Its results come without any derivative."""
    recording = Recording()
    with nesting.transform_level() as level:
        arguments = [entering(x) for x in arguments]
        wrapped = [Recorded(_without_derivatives(x), recording.add_operand(x), recording, level) for x in arguments]
        results = [leaving(y, level) for y in function(*wrapped)]
    any_value = Recorded(None, None, recording, level)
    recording.outputs = [any_value.number_of(y) for y in results]
    return [y.value if any_value._is_ours(y) else stop_gradient(y) for y in results], recording


def _without_derivatives(x: Value) -> Value:
    # A weak value is a Python number to the user. It has no derivative, and must stay weak.
    return stop_gradient(x) if isinstance(x, Wrapper) and not x.weak else x
