"""Runs a large eager `scan` as one node of the graph, in generated kernels, where only its speed and rounding can tell.

The body is traced on each call, so nothing that it captures can go stale, and its tape says which kernels to use. Any
doubt leaves the scan a Python loop.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from bibun.autodiff.variable import Variable
from bibun.capture.control.bodies import Job, Recording, record_above
from bibun.capture.state.code import Author, author_of, names_in
from bibun.capture.state.reach import Reach
from bibun.control import tapes
from bibun.control.scan import Loop
from bibun.eager.calls import trace_call
from bibun.eager.fused import LARGE, traps_errors
from bibun.ops.levels import innermost
from bibun.ops.primitive import PLAIN, Value, type_of
from bibun.ops.random import random
from bibun.tape.fingerprint import fingerprint
from bibun.tape.tape import Marker
from bibun.tape.tracing import CompileError, refusals

_FEWEST_STEPS = 16
_MOST_TRIES = 16
"""A body is left to Python once it has given this many different tapes, or failed to give one."""
_HARMLESS = {"builtins", "math", "operator", "_operator", "functools", "itertools", "collections", "types", "numpy"}
_PROBING = {"isinstance", "type", "hasattr", "getattr", "isscalar", "__class__", "str", "repr", "format", "id"}
_PROBING |= {"errstate", "seterr", "breakpoint"}
"""Code that names one of these may learn that it is being traced, or want what generated code does not do."""
_tried: weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def run_natively(job: Job, steps: int, reverse: bool) -> list[Value] | None:
    """The last carries and then the stacks, or None."""
    size = sum(type_of(x).size for x in job.carries)
    if steps < _FEWEST_STEPS or steps * size < LARGE or not _is_unobserved():
        return None
    tried = _tried.setdefault(_identity(job.roots[0]), [])
    if len(tried) >= _MOST_TRIES:
        return None
    if (recording := _recorded(job)) is None:
        tried.append((None, None))
        return None
    body, carried, scanned = recording.tapes[0], len(recording.carries), len(recording.arrays)
    operands = [*recording.carries, *recording.arrays, *recording.constants]

    def loop(*x: Value) -> tuple[Value, ...]:
        return tuple(Loop(body, x[:carried], x[carried:][:scanned], x[carried + scanned :], steps, reverse).run())

    wanted = [isinstance(x, Variable) and x.requires_grad for x in operands]
    key = (fingerprint(body), carried, scanned, steps, reverse, wanted)
    call: Any = next((call for earlier, call in tried if earlier == key), None)
    if call is None:
        is_whole = all(_reaches_all(recording, at) for at, flag in enumerate(wanted) if flag)
        tried.append((key, call := is_whole and trace_call("scan", loop, operands, native=True)))
    try:
        return recording.finish(call(*operands, saved=[])) if call else None
    except (IndexError, ValueError):  # A step failed its check. The body may catch that, or it raises at its own line.
        return None


def _is_unobserved() -> bool:
    """No transform, debugger or handler of NumPy's errors would miss the steps, and no thread meet the stand-ins."""
    from bibun.backends.cpu.jit import THREAD_NAME

    watched = sys.gettrace() or (hasattr(sys, "monitoring") and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID))
    is_alone = all(each is threading.current_thread() or each.name == THREAD_NAME for each in threading.enumerate())
    return not innermost() and not watched and is_alone and not traps_errors()


def _identity(function: Callable[..., Any]) -> Any:
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


def _recorded(job: Job) -> Recording | None:
    """The body, if it only computes. Trying it has no effect: its changes to Python's state are refused and undone."""
    reach = Reach([*job.roots, random])
    named = reach.users_names.union(*(names_in(code).globals for code in reach.codes))
    if (
        named & _PROBING
        or reach.imports
        or reach.caches
        or reach.frozen
        or not all(_is_inert(x.value) for x in reach.slots())
    ):
        return None
    refused: list[CompileError] = []
    token = refusals.set(refused)
    try:
        recording = record_above(job, reach)
    except Exception:  # The Python loop will raise it properly, if it is a real fault.
        return None
    finally:
        refusals.reset(token)
    primitives = {node.primitive for node in recording.tapes[0].nodes if not isinstance(node.primitive, Marker)}
    ours = all(type(each).__module__.startswith("bibun.ops") and not each.multiple for each in primitives)
    operands = (*recording.carries, *recording.arrays, *recording.constants)
    plain = all(type(x._value if isinstance(x, Variable) and not x.level else x) in PLAIN for x in operands)
    # Python's numbers do not wrap round, and raise on a division by zero.
    counts = any(form.type.weak for form in recording.forms[: recording.carried])
    return recording if ours and plain and not (counts or refused or recording.written or recording.held) else None


def _is_inert(value: Any) -> bool:
    """Whether using it can do nothing that a trace would not see, as a progress bar or a plot would."""
    named = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    module = named if isinstance(named, str) else type(value).__module__
    is_seen = author_of(module) in (Author.USER, Author.LIBRARY, Author.ENGINE)
    return is_seen or module.partition(".")[0] in _HARMLESS or module.startswith("scipy.special")


def _reaches_all(recording: Recording, position: int) -> bool:
    """Whether every result soon depends on this operand, and goes on doing so.

    One node gives a gradient to all its operands, where a Python loop leaves None for those that a result lacks.
    """
    body, carried = recording.tapes[0], len(recording.carries)
    floats = [kind.dtype.kind == "f" for kind in body.output_types]
    inputs = [at == position for at in range(len(body.inputs))]
    for _ in range(_FEWEST_STEPS):
        found = tapes.dependents(body, inputs, differentiable=True)
        outputs = [index in found for index in body.outputs]
        if outputs == floats and inputs[:carried] == floats[:carried]:
            return True
        inputs[:carried] = outputs[:carried]
    return False
