"""The tape in users' hands: a function that was traced once, to be replayed on new values."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from bibun import dialect
from bibun.autodiff.boundaries import is_numeric, leaving
from bibun.autodiff.graph import leaves
from bibun.autodiff.variable import Variable
from bibun.capture.origins import native
from bibun.ops import levels
from bibun.ops.operands import operand, without_derivatives
from bibun.ops.primitive import ArrayType, Value, Wrapper, snapshot, type_of
from bibun.ops.random import refusing_draws
from bibun.ops.shaping import as_dtype
from bibun.tape import tape as tapes
from bibun.tape.rewriting import prune
from bibun.tape.tracing import tracing
from bibun.transforms.arguments import FlatFunction, Partition
from bibun.trees import flatten, flatten_like, paths

_NO_DRAWS = (
    "bb.random cannot draw inside bb.trace, since the tape would replay the same numbers for ever. "
    "Pass the numbers in as an argument, or use bb.compile."
)


class Tape:
    """A traced function. Call it on values like its examples, print it, draw it, differentiate it or compile it.

    Plain arrays that the function captured are constants. Captured `Variable`s that require a gradient stay live: the
    tape uses their current values, and gradients reach them.
    """

    tape: tapes.Tape
    """The nodes. Its inputs are the examples' arrays and numbers, then what the function captured."""
    names: dict[int, str]
    """A name for each of the tape's inputs, by the index of its node."""
    inputs: list[Value]
    """The value that each had when it was traced."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...]) -> None:
        self.__name__ = getattr(function, "__name__", "tape")
        self._function = function
        self._arguments = Partition(examples, lambda x: is_numeric(x) and type(x) is not bool)
        self._types = [type_of(x) for x in self._arguments.chosen]
        self._paths = _argument_paths(function, self._arguments)
        self._names = [
            getattr(x, "name", None) or path for x, path in zip(self._arguments.chosen, self._paths, strict=True)
        ]
        self._arguments.chosen = list(map(without_derivatives, self._arguments.chosen))
        self._record()

    def __call__(self, *arguments: Any) -> Any:
        given = flatten_like(self._arguments.structure, arguments, f"the arguments of the tape of {self.__name__}")
        others = [x for x, flag in zip(given, self._arguments.flags, strict=True) if not flag]
        for x, traced in zip(others, self._arguments.others, strict=True):
            if x is not traced and (is_numeric(x) or x != traced):
                raise ValueError(f"the tape of {self.__name__} was traced with {traced!r}, not {x!r}; trace it again.")
        arrays = [x for x, flag in zip(given, self._arguments.flags, strict=True) if flag]
        values = list(map(self._checked, arrays, self._types, self._paths))
        # What the function computed from Variables alone is not on the tape, and is out of date once they change.
        current = self if all(_holds(variable, data) for variable, data in self._sources) else self._again()
        return current._flat.output_of(current.tape.replay([*values, *current._captured]))

    def __len__(self) -> int:
        return len(self.tape.nodes)

    def __str__(self) -> str:
        return self.tape.listing(self.names)

    __repr__ = __str__

    def _record(self) -> None:
        def on_arrays(arrays: list[Value]) -> Any:
            return dialect.call(self._function, *self._arguments.rebuild(arrays))

        self._flat = FlatFunction(on_arrays, flatten([0] * len(self._types))[1], False, "trace")
        with levels.pause(-1), refusing_draws(_NO_DRAWS), tracing() as trace:
            results = [leaving(y, trace.level) for y in self._flat(*map(trace.argument, self._types))]
            self.tape = prune(trace.finish(results))
        live = [_live(x) for x in trace.captured]
        self._captured = [x if variable is None else variable for x, variable in zip(trace.captured, live, strict=True)]
        derived = [x._node for x in self._captured if isinstance(x, Variable) and x.creator is not None]
        owners = [node.owner() for node in leaves(filter(None, derived)) if node.owner is not None]
        self._sources = [(owner, snapshot(owner._value)) for owner in owners if owner is not None]
        captured = [getattr(x, "name", None) or f"captured{index}" for index, x in enumerate(self._captured)]
        self.names = dict(zip(self.tape.inputs, self._names + captured, strict=True))
        self.inputs = self._arguments.chosen + self._captured

    def _again(self) -> "Tape":
        """Trace anew. Under `compile` or a transform the new tape holds values that must not outlive the call."""
        current = self if levels.innermost() == 0 else object.__new__(Tape)
        vars(current).update(vars(self))
        current._record()
        return current

    def _checked(self, x: Any, traced: ArrayType, name: str) -> Value:
        x = operand(x)
        given = type_of(x)
        if given.shape != traced.shape:
            raise ValueError(
                f"the tape of {self.__name__} was traced with {name} of shape {traced.shape}, but it now has shape "
                f"{given.shape}. Trace it again, or use bb.compile, which traces each shape."
            )
        if not np.can_cast(given.dtype, traced.dtype, "same_kind" if given.weak else "safe"):
            raise TypeError(
                f"the tape of {self.__name__} was traced with {name} of dtype {traced.dtype}, which cannot hold "
                f"{given.dtype}. Convert it with astype, or trace with an example of this dtype."
            )
        return np.asarray(x, traced.dtype) if given.weak and not isinstance(x, Wrapper) else as_dtype(x, traced.dtype)


def trace(f: Callable[..., Any], *examples: Any) -> Tape:
    """Run `f` once on stand-ins for the examples' arrays and numbers, and return the operations as a `Tape`."""
    return Tape(f, examples)


def _live(captured: Value) -> Variable | None:
    """The leaf Variable of which `captured` is a snapshot, if it is one."""
    node = captured._node if isinstance(captured, Variable) and captured.level == 0 else None
    return node.owner() if node is not None and not node.parents and node.owner is not None else None


def _holds(variable: Variable, data: Value) -> bool:
    now = variable._value
    return not isinstance(now, Wrapper) and type_of(now) == type_of(data) and now.tobytes() == data.tobytes()


@native
def _argument_paths(function: Callable[..., Any], arguments: Partition) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    found = [
        path
        for position, child in enumerate(arguments.structure.children)
        for path in paths(child, names[position] if position < len(names) else f"x{position}")
    ]
    return [path for path, flag in zip(found, arguments.flags, strict=True) if flag]
