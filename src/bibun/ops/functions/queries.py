"""Questions about an array. Their answers have no derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.calling import running_caller
from bibun.ops.operands import array_operand, contents, operand, without_derivatives
from bibun.ops.primitive import Value, Wrapper, is_complex, zeros
from bibun.ops.recording import running_trace
from bibun.ops.registry import implements, unsupported


def _asks_of_types(function: Any, *, of_shapes: bool = False) -> None:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, Wrapper):
            return x
        return x.dtype.type(0).item() if x.weak else np.broadcast_to(np.zeros((), x.dtype), x.shape * of_shapes)

    implements(function)(lambda *args, **kwargs: function(*map(stand_in, args), **kwargs))


def _asks_of_contents(function: Any) -> None:
    name, remedy = f"np.{function.__name__}", "Use np.where(mask, x, y), which keeps the shape."
    implements(function)(lambda a: function(contents(a, name, remedy)))


_function: Any
for _function in (np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj):
    _asks_of_types(_function)
for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    _asks_of_types(_function, of_shapes=True)
for _function in (np.nonzero, np.flatnonzero, np.argwhere):
    _asks_of_contents(_function)


@implements(np.iscomplex)
def iscomplex(x: Value) -> Value:
    return np.imag(x) != 0 if is_complex(x) else np.iscomplex(zeros(x))


@implements(np.isreal)
def isreal(x: Value) -> Value:
    return ~iscomplex(x)


def is_known_true(everywhere: Value) -> bool:
    """For a result that is real where it can be, and otherwise complex.

    `compile` finds out with a cut, for which it unrolls a loop. A batch has one dtype for all its examples.
    """
    answer = np.all(everywhere)
    is_compiled = hasattr(answer, "recorder") and running_caller() is not None
    return (is_compiled or not isinstance(answer, Wrapper)) and bool(answer)


def leave_to_numpy(name: str, *operands: Any) -> None:
    """For a function whose shape NumPy takes from the data: have `compile` call that at a cut, if it can."""
    if _can_cut([x for x in map(operand, operands) if isinstance(x, Wrapper)]):
        raise unsupported(f"{name} of traced arrays")


def from_contents(name: str, function: Callable[[np.ndarray], Sequence[Any]], x: Any, remedy: str) -> Sequence[Value]:
    """Arrays with no derivative whose shapes depend on the values of `x`. `compile` finds them at a cut, if it can."""
    plain = without_derivatives(x)
    if isinstance(plain, Wrapper) and _can_cut([plain]):
        return running_trace().observer.call(name, lambda values: (function(values), None), [plain])[0]
    return function(contents(x, name, remedy))


def _can_cut(values: list[Wrapper]) -> bool:
    observer = getattr(running_trace(), "observer", None)
    return bool(values) and all(x.level < 0 for x in values) and observer is not None and observer.can_cut()


def _verdict(everywhere: Value) -> Any:
    answer = np.all(everywhere)
    return answer if isinstance(answer, Wrapper) else bool(answer)


@implements(np.allclose)
def allclose(*args: Any, **kwargs: Any) -> Any:
    return _verdict(np.isclose(*args, **kwargs))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = array_operand(a1), array_operand(a2)
    return a.shape == b.shape and _verdict((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)
