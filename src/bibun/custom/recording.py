"""Running a function once, on real values, while noting its primitives so that they can be replayed.

Unlike a trace, the run has values: branches, random draws and writes to state happen as usual, and only that once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from bibun.autodiff import nesting
from bibun.autodiff.boundaries import entering, leaving
from bibun.ops.elementwise import stop_gradient
from bibun.ops.levels import paused
from bibun.ops.primitive import Primitive, Value, Wrapper, snapshot
from bibun.tape.tape import Node, Tape, argument, pick


class Recording:
    """A tape being noted. Its `operands` are the function's arguments, then everything else that it used."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.nodes: list[Node] = []
        self.inputs: list[int] = []
        self.operands: list[Value] = []

    def add(self, primitive: Primitive, operands: Sequence[int], params: dict[str, Any]) -> int:
        self.nodes.append(Node(primitive, tuple(operands), params, None))  # Replaying needs no types.
        return len(self.nodes) - 1

    def owns(self, x: Value) -> bool:
        return isinstance(x, Recorded) and x.level == self.level

    def index_of(self, x: Value) -> int:
        if self.owns(x) and x.index is not None:
            return x.index
        self.operands.append(x.value if self.owns(x) else snapshot(x))
        self.inputs.append(self.add(argument, (), {}))
        return self.inputs[-1]

    def value_of(self, x: Value) -> Value:
        if self.owns(x):
            return x.value
        # A weak value is a Python number to the user. It has no derivative, and must stay weak.
        return stop_gradient(x) if isinstance(x, Wrapper) and not x.weak else x


class Recorded(nesting.Transformed):
    """Node `index` of a recording, or a constant if that is None. Its `value` has no derivative at any level."""

    __slots__ = ("index", "recording")

    def __init__(self, value: Value, index: int | None, recording: Recording) -> None:
        super().__init__(value, recording.level)
        self.index, self.recording = index, recording

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        self.check_running()
        recording, index = self.recording, None
        result = primitive(*map(recording.value_of, operands), **params)
        if primitive is stop_gradient:
            return result
        varies = any(x.index is not None if recording.owns(x) else isinstance(x, Wrapper) for x in operands)
        floats = any(y.dtype.kind in "fc" for y in (result if primitive.multiple else [result]))
        if varies and floats and self.level > paused():
            index = recording.add(primitive, list(map(recording.index_of, operands)), params)
        if not primitive.multiple:
            return self._wrap(result, index)
        picks = [None if index is None else recording.add(pick, [index], {"index": at}) for at in range(len(result))]
        return tuple(map(self._wrap, result, picks))

    def _wrap(self, value: Value, index: int | None) -> Value:
        kind = value.dtype.kind
        return value if kind == "b" else Recorded(value, index if kind in "fc" else None, self.recording)

    def sources(self) -> Sequence[Value]:
        return self.recording.operands

    def snapshot(self) -> "Recorded":
        return Recorded(self.value, self.index, self.recording)

    def rebind(self, value: "Recorded") -> None:
        if self.index is not None and self.level <= paused():
            nesting.refuse_unrecorded_write()
        self.value, self.index = value.value, value.index

    def concretize(self) -> Value:
        if self.index is not None and self.level > paused() and self.level in nesting.running:
            nesting.refuse_concretization()
        return snapshot(self.value)


def run_recording(
    function: Callable[..., Sequence[Value]], arguments: Sequence[Value]
) -> tuple[list[Value], Tape, list[Value]]:
    """Run a function from float arrays to a sequence of arrays.

    Give its results, without any derivative; a tape that repeats them; and the tape's inputs, the arguments first.
    """
    with nesting.transform_level() as level:
        recording = Recording(level)
        wrapped = [Recorded(recording.value_of(x), recording.index_of(x), recording) for x in map(entering, arguments)]
        results = [leaving(y, level) for y in function(*wrapped)]
    outputs = tuple(map(recording.index_of, results))
    tape = Tape(tuple(recording.nodes), tuple(recording.inputs), outputs)
    return [y.value if recording.owns(y) else stop_gradient(y) for y in results], tape, recording.operands
