"""Users' functions as solvers take them: a tape, whose last inputs are all that the function read from outside."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.capture.bodies import Job, Recording, record_body
from bibun.capture.extents.machine import Machine
from bibun.capture.heap import Heap
from bibun.capture.interpreter import running_interpreter
from bibun.control import tapes
from bibun.ops import elementwise
from bibun.ops.operands import array_operand, resolved
from bibun.ops.primitive import ArrayType, Value, Wrapper, type_of
from bibun.ops.recording import running_trace
from bibun.ops.registry import Unsupported
from bibun.ops.shaping import as_dtype
from bibun.tape.fingerprint import fingerprint
from bibun.tape.tape import Node, Tape, argument, constant, subtapes
from bibun.tape.tracing import CompileError, refusals

DOUBLE = np.dtype(np.float64)


class Closure:
    """A tape with one result. Those that compute the same are equal, so that they share a solver's code."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self._key = tape, _frozen(fingerprint(tape))
        self._hash = hash(self._key)

    @classmethod
    def of(cls, function: Callable[..., Value], examples: Sequence[Value]) -> "Closure":
        """Of a function of bibun's own, which reads nothing but its arguments."""
        types = [type_of(x)._replace(weak=False) for x in examples]
        return cls(tapes.retrace(lambda *xs: [function(*xs)], types))

    def __call__(self, *arguments: Value) -> Value:
        return self.tape.replay(arguments)[0]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Closure) and self._key == other._key

    def __repr__(self) -> str:
        return f"<{len(self.tape.nodes)} operations>"


def doubles(value: Any) -> Value:
    """A number, an array or a nested list of them, as one float64 array."""
    value = resolved(value)
    if isinstance(value, list | tuple):
        return np.stack(list(map(doubles, value))) if value else np.zeros(0)
    if not isinstance(value, Wrapper):
        value = np.asarray(value)
    if value.dtype.kind == "c":
        raise Unsupported("bibun's solvers take real numbers; solve for the real and imaginary parts.")
    if value.dtype.kind not in "fiub":
        raise TypeError(f"a solver needs numbers, but got {value!r}.")
    return as_dtype(array_operand(value), DOUBLE)


class _Unrecorded(Heap):
    """The heap of an eager call, which has no tape around the function."""

    trace = None


def close(
    name: str, call: Callable[..., Value], examples: Sequence[Value], given: Sequence[Any]
) -> tuple[Closure, list[Value]]:
    """Trace `call(*examples, *given)`, and give it with its further inputs.

    `given` holds the user's functions, which `call` runs through `call_user`, and their arguments.
    """
    if running_interpreter() is None:
        machine = Machine(_Unrecorded())
        return machine.run(lambda: close(name, call, examples, machine.prepare(given, lift=True, for_engine=True)))

    def traced(operands: Sequence[Any], arguments: list[Value]) -> list[Value]:
        return [*(x.snapshot() for x in arguments), call(*arguments, *operands)]

    try:
        recording = record_body(Job(name, [traced], lambda _: "result", examples, operands=given))
    except CompileError as error:
        (refusals.get() or []).clear()
        raise Unsupported(str(error)) from None
    (tape,), count = recording.tapes, len(examples)
    _refuse_state(name, recording, count)
    inputs = [*recording.carries, *recording.constants]
    used = sorted({*range(count), *tapes.inputs_read(tape, [-1])})
    tape, inputs = tapes.narrowed(tape, used, [-1]), [inputs[at] for at in used[count:]]
    if running_trace() is None:
        tape, numbers = _with_numbers_as_inputs(tape)
        inputs += numbers
    return Closure(tape), inputs


def is_plain(values: Sequence[Value]) -> bool:
    """Whether nothing differentiates, maps or compiles these values, so that SciPy can take them."""
    return running_trace() is None and not any(isinstance(x, Wrapper) for x in values)


def _refuse_state(name: str, recording: Recording, count: int) -> None:
    """A work array that the function fills is no state, but a counter or a random stream is."""
    changed = [held.slot.path for held in recording.held]
    changed += ["an array of integers" for x in recording.written if x.dtype.kind not in "fc"]
    if changed:
        raise Unsupported(
            f"{name} changes {changed[0]}, but a native solver calls it at points of its own. "
            "Make it depend on its arguments alone, and change nothing."
        )


def _with_numbers_as_inputs(tape: Tape) -> tuple[Tape, list[Value]]:
    """An eager call traces anew. Its numbers would otherwise be part of the code, and each value would be compiled."""
    exponents = {node.operands[1] for node in tape.nodes if node.primitive is elementwise.power}
    nodes: list[Node] = []
    moved, inputs, numbers = list[int](), list[int](), list[Value]()

    def new_input(value: Value) -> int:
        nodes.append(Node(argument, (), {}, type_of(value)))
        inputs.append(len(nodes) - 1)
        numbers.append(value)
        return inputs[-1]

    for index, node in enumerate(tape.nodes):
        if node.primitive is constant and node.type == ArrayType((), DOUBLE) and index not in exponents:
            moved.append(new_input(node.params["value"]))
            continue
        operands, params = [moved[at] for at in node.operands], dict(node.params)
        for name, inner in node.params.items() if subtapes(node) else ():
            if isinstance(inner, Tape):
                params[name], found = _with_numbers_as_inputs(params[name])
                operands += map(new_input, found)
                params |= {key: _ignoring(x, found) for key, x in params.items() if isinstance(x, Tape) and key != name}
        nodes.append(node._replace(operands=tuple(operands), params=params))
        moved.append(len(nodes) - 1)
    outputs = tuple(moved[at] for at in tape.outputs)
    return Tape(tuple(nodes), (*(moved[at] for at in tape.inputs), *inputs), outputs), numbers


def _ignoring(tape: Tape, values: Sequence[Value]) -> Tape:
    added = tuple(Node(argument, (), {}, type_of(x)) for x in values)
    return Tape(tape.nodes + added, (*tape.inputs, *range(len(tape.nodes), len(tape.nodes) + len(added))), tape.outputs)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value
