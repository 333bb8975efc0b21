"""`bb.compile`: keeps the traces of a function, and makes another when none fits."""

import collections
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from bibun.backends.interface import Executable
from bibun.backends.selection import has_native_code
from bibun.capture.assumptions import Hints
from bibun.capture.heap.guards import History
from bibun.capture.interpreter.bytecode import IS_SUPPORTED
from bibun.capture.modes import needs_eager_call
from bibun.capture.origins import Transparent
from bibun.capture.recording import SET_UP, record_call
from bibun.capture.segments.plans import Plan
from bibun.capture.segments.segment import MISS, Segment
from bibun.ops import levels
from bibun.ops.calling import call_user
from bibun.tape.tracing import CompileError, NeedsRealCall, warn

_KEPT_TRACES = 128
"""At each branching of the tree."""
_CHANGES_BEFORE_WARNING = 8
_TRACES_BEFORE_GIVING_UP = 64
_REMEDIES = {
    "the shape": "Pad the data to a few fixed sizes, and keep to one dtype.",
    "the contents": "Use it as an array: with np.where for a mask, and without np.asarray.",
    "the result": "Use bb.cond or bb.while_loop for a choice that depends on the data.",
}
_FAILED: Any = object()
_GENERAL_REMEDY = "Use a changing number only in arithmetic, and keep what else changes in an array."


def compile(function: Callable[..., Any]) -> Any:
    """Make each call of `function` one call of native code: its forward pass, backward pass and updates together.

    The compiled function does what `function` does, or raises `CompileError` with the line and the remedy. It is traced
    again when the shapes or dtypes of its arguments, or Python state that it depends on, have changed.
    """
    if isinstance(function, staticmethod | classmethod):
        return type(function)(compile(function.__func__))
    if not callable(function):
        raise TypeError(f"compile takes a function, but got a {type(function).__name__}; pass f, not f(x).")
    if not IS_SUPPORTED:
        raise CompileError(
            f"compile reads the bytecode of CPython 3.11 to 3.15, but this is {sys.implementation.name} "
            f"{sys.version.split()[0]}. Use one of those or a newer bibun; without compile, the code runs as it is."
        )
    return function if isinstance(function, Compiled) else Compiled(function)


class Compiled(Transparent):
    """A compiled function. `__wrapped__` is the original."""

    # Calling an instance goes straight to the generated function in this slot, with no Python frame in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._tree = _Tree()
        self._binds = hasattr(type(function), "__get__") and not hasattr(function, "__self__")
        dispatch = weakref.WeakMethod(self._dispatch)  # With no cycle, the native code goes when this object does.
        self._miss = miss = lambda args, kwargs: dispatch()(args, kwargs)  # type: ignore[misc]
        self.__call__: Callable[..., Any] = lambda *args, **kwargs: miss(args, kwargs)

    @property
    def executables(self) -> list[Executable]:
        """The native code of the traces that have run, the last used first."""
        plans = dict.fromkeys(segment.plan for segment in self._tree.segments())
        return [plan.executable for plan in plans if plan is not None and plan.is_compiled]

    @property
    def has_choices(self) -> bool:
        """Whether a trace holds an `if` or a `while` of the user's that the data decide."""
        return self._tree.has_choices

    @property
    def last_path(self) -> list[Segment]:
        """The segments of the last call."""
        path = list(self._tree.roots[:1])
        for segment in path:
            path += segment.children[:1]
        return path

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return types.MethodType(self, instance) if instance is not None and self._binds else self

    def __getattr__(self, name: str) -> Any:
        """A compiled module still has `parameters`, `eval` and the rest."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Settings go to the original, whose code reads them."""
        if name.startswith("__") or name in vars(self) or "_miss" not in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, and any other as its original. Either is traced anew."""
        name = getattr(self, "__qualname__", "<none>")
        if _find(self.__module__, name) is not self:
            return compile, (self.__wrapped__,)
        if self.__module__ == "__main__" and type(self.__wrapped__) is types.FunctionType:
            return _from_script, (self._portable, name)
        return name

    @functools.cached_property
    def _portable(self) -> Any:
        """A copy of the original that `pickle` can find by its name, and that cloudpickle sends by value.

        joblib's workers do not import the script, so a name alone would mean nothing to them.
        """
        original: Any = self.__wrapped__
        parts = original.__code__, original.__globals__, original.__name__, original.__defaults__, original.__closure__
        copy = types.FunctionType(*parts)
        copy.__qualname__, copy.__kwdefaults__ = f"{self.__qualname__}._portable", original.__kwdefaults__
        return copy

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__qualname__', type(self.__wrapped__).__name__)}>"

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Go down the tree as far as the guards allow, and record the rest of the call."""
        tree = self._tree
        if levels.innermost() or needs_eager_call() or tree.has_given_up:
            return call_user(self.__wrapped__, *args, **kwargs)
        tree.calls += 1
        path: list[Segment] = []
        log: list[Any] = []
        seen: dict[type, list] = {}
        given: tuple[Any, ...] = (args, kwargs)
        candidates = tree.roots
        try:
            while True:
                for segment in candidates:
                    if (values := segment.guard(*given)) is not None and (
                        result := _run(segment, values, path)
                    ) is not MISS:
                        break
                else:
                    return self._record(candidates, given, args, kwargs, path, log)
                if result is _FAILED:  # The effects up to the operation that raised have yet to be made.
                    return record_call(tree, self.__wrapped__, args, kwargs, path, log, Hints(stepwise=True))
                if segment is not candidates[0]:
                    self._prefer(path[-1] if path else None, segment)
                if segment.cut is None:
                    return result
                log += (values, segment.cut.perform(result))
                path.append(segment)
                candidates, given = segment.children, (log, seen)
        finally:
            log.clear()  # The guards' results refer back to it.

    def _record(
        self, missed: tuple[Segment, ...], given: tuple, args: tuple, kwargs: dict, path: list, log: list
    ) -> Any:
        has_native_code()  # This starts LLVM on the runtime, while the function is traced.
        self._count_miss(missed, given, bool(path))
        try:
            result = record_call(self._tree, self.__wrapped__, args, kwargs, path, log, Hints())
        except NeedsRealCall:
            self._tree.changes["real calls"] += 1
            if path or self._tree.changes["real calls"] > _TRACES_BEFORE_GIVING_UP:
                raise
            result = SET_UP
        finally:
            if self._tree.roots:
                self._prefer(None, self._tree.roots[0])
        return self.__wrapped__(*args, **kwargs) if result is SET_UP else result

    def _prefer(self, parent: Segment | None, segment: Segment) -> None:
        self._tree.add(parent, segment)
        if parent is None:
            self.__call__ = _entry(segment, self._miss)

    def _count_miss(self, missed: tuple[Segment, ...], given: tuple, is_after_cut: bool) -> None:
        """Note how the call differs from the most similar earlier one, and warn of what keeps changing."""
        tree = self._tree
        tree.late_misses += is_after_cut
        if tree.late_misses > max(_TRACES_BEFORE_GIVING_UP, tree.calls / 4):
            tree.has_given_up = True
            warn(f"{self!r} takes a new path on most calls, and will run uncompiled. {_REMEDIES['the result']}")
        if reasons := [reason for segment in missed[:4] if (reason := segment.explain_miss(*given))]:
            tree.changes[what := max(reasons)[1]] += 1
            if tree.changes[what] == _CHANGES_BEFORE_WARNING:
                remedy = next((text for start, text in _REMEDIES.items() if what.startswith(start)), _GENERAL_REMEDY)
                if tree.history.failure and what.startswith("the shape"):
                    remedy = f"Its lengths cannot share code, as {tree.history.failure}. {remedy}"
                warn(
                    f"{self!r} has been traced {tree.changes[what] + 1} times, because {what} keeps changing. {remedy}"
                )


class _Tree:
    """The segments of one function. Threads may add to it at once; at worst, one's segment is recorded again."""

    def __init__(self) -> None:
        self.roots: tuple[Segment, ...] = ()
        self.history = History()
        self.changes: collections.Counter[str] = collections.Counter()
        """How often each path has been the reason for a new trace."""
        self.calls = self.late_misses = 0
        """Of the calls that made a cut or missed, and of those that missed after a cut."""
        self.has_given_up = self.has_choices = False
        self._plans: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()

    def add(self, parent: Segment | None, segment: Segment) -> None:
        """As the first that is tried."""
        self.has_choices |= segment.structure.has_choices
        others = [each for each in (self.roots if parent is None else parent.children) if each is not segment]
        if parent is None:
            self.roots = (segment, *others[: _KEPT_TRACES - 1])
        else:
            parent.children = (segment, *others[: _KEPT_TRACES - 1])

    def segments(self) -> list[Segment]:
        return [each for root in self.roots for each in root.descendants()]

    def known_plan(self, plan: Plan) -> Plan:
        """An equal plan that may have been compiled already."""
        known = [each for reference in self._plans.valuerefs() if (each := reference()) and each.key == plan.key]
        return known[0] if known else self._plans.setdefault(id(plan), plan)


def _find(module: str, name: str) -> Any:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _from_script(function: Any, name: str) -> Any:
    found = _find("__main__", name)
    if isinstance(found, Compiled) and found._portable is function:
        return found
    function.__qualname__ = name
    return compile(function)


def _run(segment: Segment, values: tuple, path: list[Segment]) -> Any:
    try:
        return segment.run(values)
    except Exception:
        if not (path and segment.can_repeat):
            raise
    return _FAILED


def _entry(segment: Segment, miss: Callable[..., Any]) -> Callable[..., Any]:
    """The quickest way into the usual step, which is one segment."""
    guard, run = segment.guard, segment.run
    if segment.cut is not None:
        return lambda *args, **kwargs: miss(args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (values := guard(args, kwargs)) is not None and (result := run(values)) is not MISS:
            return result
        return miss(args, kwargs)

    return call
