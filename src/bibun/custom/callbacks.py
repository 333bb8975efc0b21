"""Users' code that runs only on real arrays, as a primitive that a tape or a batch calls back."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn, TypeVar

import numpy as np

from bibun import dialect
from bibun.autodiff.batched import Batched
from bibun.autodiff.nesting import read_only
from bibun.ops.calling import calling_through
from bibun.ops.modes import Setting
from bibun.ops.operands import array_operand, numeric_array, without_derivatives
from bibun.ops.primitive import ArrayType, Primitive, Value, Wrapper, type_of
from bibun.ops.recording import recording, running_trace
from bibun.tape.tracing import CompileError, NeedsRealCall, cutting_observer, refusals, user_site

Result = TypeVar("Result")


class Callback(Primitive):
    """Calls `function`, from arrays to a sequence of arrays, whose `types` are known beforehand."""

    multiple = True
    effectful = True  # Nothing is known of what the function does.

    def __init__(self, name: str, function: Callable[..., Sequence[Value]], types: Sequence[ArrayType]) -> None:
        self.name, self.function, self.types = f"call {name}", function, tuple(types)
        self.what = name

    def __call__(self, *operands: Value, **params: Any) -> Value:
        """At a cut the function sees all that the call has done so far, and the call sees what it does."""
        if (observer := cutting_observer(operands)) is None:
            return super().__call__(*operands)
        return observer.call(self.what, lambda *arrays: (self.evaluate(*arrays), None), operands)[0]

    def evaluate(self, *operands: Value) -> tuple[Value, ...]:
        results = _real_results(self.function, operands)
        if (found := tuple(map(type_of, results))) != self.types:
            raise ValueError(
                f"{self.what} returned {_listed(found)}, where it returned {_listed(self.types)} before. Under "
                "compile, vmap or a loop, the shapes and dtypes of its results may depend only on those of its inputs."
            )
        return tuple(results)

    def abstract_eval(self, *types: ArrayType) -> tuple[ArrayType, ...]:
        return self.types

    def batch(self, batched: Sequence[bool], *operands: Value) -> Value:
        size = next(compress(operands, batched)).shape[0]
        types = [ArrayType((size, *each.shape), each.dtype) for each in self.types]

        def one_by_one(*arrays: np.ndarray) -> list[np.ndarray]:
            stacks = [np.empty(each.shape, each.dtype) for each in types]
            for row in range(size):
                results = self.evaluate(*(x[row] if flag else x for flag, x in zip(batched, arrays, strict=True)))
                for stack, y in zip(stacks, results, strict=True):
                    stack[row] = y
            return stacks

        return Callback(self.what, one_by_one, types)(*operands)

    def jvp(self, *arguments: Any) -> NoReturn:
        raise TypeError(
            f"this derivative needs {self.what} to be differentiated, but it runs only on plain arrays. "
            "Write it with NumPy functions that bibun supports, or with other bb.Functions."
        )

    vjp = jvp


def call_anywhere(
    name: str, function: Callable[..., Sequence[Value]], operands: Sequence[Value], examples: "Examples"
) -> Sequence[Value]:
    """Call `function` on the operands as they are or, if it cannot take them, on real ones later."""
    if (results := attempt(lambda: function(*operands), operands)) is not None:
        examples.offer(operands)
        return results
    if (observer := cutting_observer(operands)) is not None:
        return observer.call(name, lambda *arrays: (_real_results(function, arrays), None), operands)[0]
    types = [type_of(array_operand(y)) for y in examples.try_out(name, function, operands)]
    return Callback(name, function, types)(*operands)


def attempt(call: Callable[[], Result], values: Sequence[Any]) -> Result | None:
    """The result of `call`, or None if it fails and that may be because some of the values are not real arrays."""
    if not any(isinstance(x, Wrapper) for x in values):
        return call()
    refused: list[CompileError] = []
    try:
        with Setting(refusals, refused), dialect.active(), dialect.noting_draws() as rewind:
            result = call()
    except Exception:
        result = None  # Code that expects ndarrays fails in any number of ways. A real fault will show again on those.
    if refused or result is None:
        rewind()
        return None
    return result


class Examples:
    """Real arrays on which to try a function, to learn the types of its results."""

    def __init__(self) -> None:
        self._real: dict[tuple[ArrayType, ...], list[np.ndarray] | None] = {}
        """The types for which made-up arrays failed, each with the arrays of a real call once there has been one."""

    def offer(self, operands: Sequence[Value]) -> None:
        """Note the operands of a call that worked, if they are needed."""
        if self._real and not any(isinstance(x, Wrapper) for x in operands):
            types = _types(operands)
            if types in self._real and self._real[types] is None:
                self._real[types] = [np.array(x) for x in operands]

    def try_out(
        self, name: str, function: Callable[..., Any], operands: Sequence[Value], settings: Sequence[Value] = ()
    ) -> Any:
        types = _types(operands)
        real = self._real.get(types)
        arrays = [read_only(_example(without_derivatives(x))) for x in (*(real or operands), *settings)]
        try:
            # It runs as it will when it is called back: on real arrays, and unobserved by `compile`.
            with (
                np.errstate(all="ignore"),
                recording(None),
                calling_through(None),
                dialect.noting_draws(unseen=True) as rewind,
            ):
                try:
                    return dialect.call(function, *arrays)
                finally:
                    rewind()
        except Exception as error:
            if running_trace() is None:
                raise
            # On this error `compile` runs the function eagerly once, and then traces again.
            self._real[types] = None
            raise NeedsRealCall(
                f"{name} cannot be traced, so it was tried on read-only example arrays of types {_listed(types)} to "
                f"learn the shapes of its results, and it raised {error!r}. If it accepts only certain values, call it "
                "on real ones now, and then trace again.",
                user_site(),
            ) from error


def _real_results(function: Callable[..., Sequence[Value]], operands: Sequence[Value]) -> list[np.ndarray]:
    """A write into an operand would be lost, or land in a compiled step's own memory."""
    return [numeric_array(y).copy() for y in function(*map(read_only, operands))]


def _types(operands: Sequence[Value]) -> tuple[ArrayType, ...]:
    return tuple(type_of(x)._replace(weak=False) for x in operands)


def _example(x: Value) -> np.ndarray:
    """The real values, where there are any; otherwise values in the domain of most functions."""
    if isinstance(x, Batched) and x.value.shape[0]:
        return _example(x.value)[0]
    if not isinstance(x, Wrapper):
        return x
    if x.dtype.kind not in "fc":
        return np.zeros(x.shape, x.dtype)
    # They rise, as a grid would; and a square matrix is symmetric and positive definite.
    values = np.linspace(0.25, 0.75, type_of(x).size).reshape(x.shape)
    if len(x.shape) >= 2 and x.shape[-1] == x.shape[-2]:
        values = (values + values.swapaxes(-1, -2)) / (8 * x.shape[-1]) + 0.5 * np.eye(x.shape[-1])
    return values.astype(x.dtype)


def _listed(types: Any) -> str:
    return f"({', '.join(map(str, types))})"
