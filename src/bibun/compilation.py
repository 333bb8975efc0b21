"""`bb.compile`: keeps the traces of a function, and makes another when none fits."""

import collections
import contextlib
import dataclasses
import functools
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.backends.interface import Executable
from bibun.backends.selection import has_native_code
from bibun.capture.calls.guards import Assumption
from bibun.capture.calls.inputs import supplied_slots
from bibun.capture.calls.program import MISS, Program
from bibun.capture.calls.recording import Policy
from bibun.capture.state import stand_ins
from bibun.capture.state.lifting import LIFTED
from bibun.capture.state.reach import Reach
from bibun.capture.state.slots import Slot
from bibun.capture.state.undoing import undone_on_error
from bibun.ops import levels
from bibun.ops.random import random
from bibun.tape.tracing import CompileError, user_site

_KEPT_TRACES = 128
_CHANGES_BEFORE_WARNING = 8
_NUMBERS_TRIED_SINGLY = 8
_NUMPY_NUMBERS = (np.floating, np.integer, np.bool_)
_REMEDIES = {
    "value": "Keep a changing number in a 0-d array (count = np.array(0), then count += 1), and use it as an array.",
    "shape or dtype": "Pad the data to a few fixed sizes, and keep to one dtype.",
    "contents": "Keep it in a NumPy array, and use that as an array: without float, int, if or np.asarray.",
}
_GENERAL_REMEDY = "Keep what changes in an array, and write into that."


def compile(function: Callable[..., Any]) -> Any:
    """Make each call of `function` one call of native code: its forward pass, backward pass and updates together.

    The compiled function does what `function` does, or raises `CompileError` with the line and the remedy. It is traced
    again when the shapes or dtypes of its arguments, or Python state that it can reach, have changed.
    """
    if isinstance(function, staticmethod | classmethod):
        return type(function)(compile(function.__func__))
    if not callable(function):
        raise TypeError(f"compile takes a function, but got a {type(function).__name__}; pass f, not f(x).")
    return function if isinstance(function, Compiled) else Compiled(function)


class Compiled:
    """A compiled function. `__wrapped__` is the original."""

    # Calling an instance goes straight to the generated function in this slot, with no Python frame in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._programs: tuple[Program, ...] = ()
        self._changes: collections.Counter[str] = collections.Counter()
        """How often each path has been the reason for a new trace."""
        self._changing: set[str] = set()
        """Paths of numbers that have changed."""
        self._constant: set[str] = set()
        """Paths of numbers that Python reads, so that they cannot be run-time inputs."""
        self._setups = 0
        self._binds = hasattr(type(function), "__get__") and not hasattr(function, "__self__")
        dispatch = weakref.WeakMethod(self._dispatch)  # With no cycle, the native code goes when this object does.
        self._miss = miss = lambda args, kwargs: dispatch()(args, kwargs)  # type: ignore[misc]
        self.__call__: Callable[..., Any] = lambda *args, **kwargs: miss(args, kwargs)

    @property
    def executables(self) -> list[Executable]:
        """The native code of the traces that have run, the last used first."""
        plans = dict.fromkeys(program.plan for program in self._programs)
        return [plan.executable for plan in plans if plan.is_compiled]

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
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "<none>").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (compile, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__qualname__', type(self.__wrapped__).__name__)}>"

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if levels.innermost():
            return self.__wrapped__(*args, **kwargs)
        # The first program has just declined, unless another thread has been tracing.
        if (result := self._attempt(self._programs[1:], args, kwargs)) is not MISS:
            return result
        with stand_ins.lock:
            if (result := self._attempt(self._programs, args, kwargs)) is not MISS:
                return result
            return self._trace_and_call(args, kwargs)

    def _attempt(self, programs: tuple[Program, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for program in programs:
            if (result := program.attempt(*args, **kwargs)) is not MISS:
                self._prefer(program)
                return result
        return MISS

    def _prefer(self, program: Program) -> None:
        self._programs = (program, *[each for each in self._programs if each is not program][: _KEPT_TRACES - 1])
        self.__call__ = program.call

    def _trace_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_native_code()  # This starts LLVM on the runtime, while the function is traced.
        try:
            program = self._trace(args, kwargs)
        except Exception as error:
            if isinstance(error, MemoryError) or (isinstance(error, CompileError) and error.final):
                raise
            reason = str(error)
        else:
            if program.is_setup:
                return self.__wrapped__(*args, **kwargs)
            if (result := program.attempt(*args, **kwargs)) is MISS:
                raise CompileError(
                    f"state that {self!r} can reach changed while it was being traced. Change it only "
                    "between calls, and give each thread its own.",
                    user_site(),
                )
            return result
        # The code that could not be traced may only have been making state on first use. If it can be traced after one
        # eager call, that call stands; otherwise it is undone.
        with undone_on_error(self._reach(args, kwargs)):
            result = self.__wrapped__(*args, **kwargs)
            try:
                self._trace(args, kwargs)
            except CompileError as error:
                if not getattr(error, "makes_state", False):  # Some layers make more of it at their second call.
                    raise
            self._setups += 1
            if self._setups == _CHANGES_BEFORE_WARNING:
                _warn(f"{self!r} has had to run eagerly {self._setups} times, to set up its state. {reason}")
        return result

    def _reach(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reach:
        name = getattr(self, "__name__", type(self.__wrapped__).__name__)
        return Reach([args, kwargs, self.__wrapped__, random], ["args", "kwargs", name, "bb.random"])

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        reach = self._reach(args, kwargs)
        needed, hoped = self._numbers(reach)
        try:
            program = self._trace_with(reach, needed + hoped)
        except Exception:
            if not hoped:
                raise
            program = self._trace_with(reach, needed)
            for slot in hoped if 1 < len(hoped) <= _NUMBERS_TRIED_SINGLY else ():
                with contextlib.suppress(Exception):
                    program = self._trace_with(reach, [*needed, slot])
                    needed.append(slot)
            self._constant.update(slot.path for slot in hoped if slot not in needed)
        self._count_changes(program)
        program.link([each.plan for each in self._programs], self._miss)
        self._prefer(program)
        return program

    def _trace_with(self, reach: Reach, numbers: list[Slot]) -> Program:
        replaced = {path for path, count in self._changes.items() if count > 1}
        policy = Policy(dict.fromkeys(numbers), replaced, constants=self._setups > 0, lifting=False)
        try:
            return Program(reach, policy)
        except Exception as error:
            if getattr(error, "final", False) or reach.users_names.isdisjoint(LIFTED):
                raise
        return Program(reach, dataclasses.replace(policy, lifting=True))

    def _numbers(self, reach: Reach) -> tuple[list[Slot], list[Slot]]:
        """The numbers that must be run-time inputs, and those that had better be if the code allows.

        A Python int never is, but one that changes is tried as one: if the code leaves it alone, it needs no guard.
        """
        direct = {slot for root in reach.roots[:2] for slot in reach.holders[id(root)].slots}
        supplied = set(supplied_slots(reach))
        needed, hoped = [], []
        for slot in reach.slots():
            kind = type(slot.value)
            if slot in direct and (kind is float or issubclass(kind, np.floating)):
                needed.append(slot)
            elif slot.path not in self._constant and (kind in (int, float) or issubclass(kind, _NUMPY_NUMBERS)):
                is_worthwhile = kind is not int if slot in supplied else self._is_changing(slot)
                hoped += [slot] * is_worthwhile
        return needed, hoped

    def _is_changing(self, slot: Slot) -> bool:
        now = Assumption("value", slot.value)
        earlier = (program.assumptions.get(slot.path, now) for program in self._programs)
        if any(map(now.conflicts_with, earlier)):
            self._changing.add(slot.path)
        return slot.path in self._changing

    def _count_changes(self, program: Program) -> None:
        """Note how the new trace differs from the most similar earlier one, and warn of what keeps changing."""
        now = program.assumptions
        differences = [
            [path for path, then in earlier.assumptions.items() if path in now and now[path].conflicts_with(then)]
            for earlier in self._programs
        ]
        changed = min(differences, key=len, default=[])
        self._changes.update(changed)
        for path in [path for path in changed if self._changes[path] == _CHANGES_BEFORE_WARNING][:1]:
            about = now[path].about
            _warn(
                f"{self!r} has been traced {self._changes[path] + 1} times, because the {about} of {path} keeps "
                f"changing. {_REMEDIES.get(about, _GENERAL_REMEDY)}"
            )


def _warn(message: str) -> None:
    site = user_site()
    warnings.warn_explicit(message, RuntimeWarning, *(site or ("<unknown>", 0)))
