"""Stand-ins for what would happen only once, while tracing: random draws, printing, the clock, iterators."""

import builtins
import datetime
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.state.code import Author, author_of
from bibun.ops.recording import running_trace
from bibun.tape.tracing import Traced, refuse


class Reason(NamedTuple):
    problem: str
    remedy: str
    may_be_setup: bool = False
    """Code that makes its state on first use does this, and may run eagerly once."""


_RANDOM = Reason(
    "draws from NumPy's or Python's generator, so the random numbers would be frozen: the same on every call.",
    "Use bb.random, or draw them outside and pass them in.",
    may_be_setup=True,
)
_PRINTS = Reason("would print only once, while tracing.", "Use bb.debug_print, or return the value and print it.")
_ITERATES = Reason(
    "is an iterator made outside the function, so it would advance only once, while tracing.",
    "Call next() outside, and pass the item in.",
)
_ASKS = Reason("would run only once, while tracing.", "Call it outside, and pass in what it gives.", may_be_setup=True)

_CLOCKS = [clock + unit for clock in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
_FUNCTIONS = {
    "builtins": {"print": _PRINTS, "input": _ASKS, "open": _ASKS},
    "time": dict.fromkeys([*_CLOCKS, "sleep"], _ASKS),
    "numpy": dict.fromkeys(["load", "loadtxt", "genfromtxt", "fromfile", "save", "savez", "savetxt"], _ASKS),
    "numpy.random": dict.fromkeys(["seed", "sample", "ranf"], _RANDOM),
    "logging": dict.fromkeys(["debug", "info", "warning", "error", "log"], _PRINTS),
    "os": {"urandom": _RANDOM, "getenv": _ASKS},
    "pprint": dict.fromkeys(["pprint", "pp"], _PRINTS),
    "secrets": dict.fromkeys(["randbelow", "token_bytes", "token_hex", "token_urlsafe"], _RANDOM),
    "uuid": {"uuid4": _RANDOM},
    "random": {},
    "sys": {},
}
_CLASSES = {
    "numpy.random": {"Generator": _RANDOM, "RandomState": _RANDOM, "BitGenerator": _RANDOM},
    "random": {"Random": _RANDOM},
    "logging": {"Logger": _PRINTS},
    "io": {"IOBase": _PRINTS},
    "os": {"_Environ": _ASKS},
    "queue": {"SimpleQueue": _ASKS},
}
_NEEDS_SEED = {"numpy.random": dict.fromkeys(["default_rng", "RandomState"], _RANDOM), "random": {"Random": _RANDOM}}
_FILE_METHODS = {"open", "read_text", "read_bytes", "write_text", "write_bytes"}
_METHODS_THAT_ASK = {*_FILE_METHODS, "now", "utcnow", "today"}
_INSPECTING = ("type", "hasattr")
BUILTINS = {name: getattr(builtins, name) for name in (*_FUNCTIONS["builtins"], *_INSPECTING)}
RISKY_IN_NUMPY = {"random", *_FUNCTIONS["numpy"]}
"""Code that names none of these can be left with NumPy itself."""


def is_forbidden(value: Any) -> bool:
    """Whether `value`, or something in it if it is a module, must not be used while tracing."""
    if type(value) is ModuleType:
        return value.__name__ in _FUNCTIONS
    return _reason(value) is not None or any(value is each for each, _ in _entries(_NEEDS_SEED))


def _reason(value: Any) -> Reason | None:
    kind = type(value)
    if kind is Forbidden or kind in weakref.ProxyTypes:
        return None
    if callable(value):
        for function, reason in _entries(_FUNCTIONS):
            if value is function:
                return reason
    if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
        return None if isinstance(value.__self__, ModuleType | None) else _reason(value.__self__)
    for base, reason in _entries(_CLASSES) if kind is not FunctionType else ():
        if issubclass(kind, base):
            return reason
    return _ITERATES if hasattr(kind, "__next__") and author_of(kind.__module__) is not Author.USER else None


def _entries(table: Mapping[str, Mapping[str, Reason]]) -> list[tuple[Any, Reason]]:
    """What has not been imported cannot be in use."""
    modules = [(vars(sys.modules[module]), names) for module, names in table.items() if module in sys.modules]
    return [(module[name], reason) for module, names in modules for name, reason in names.items() if name in module]


@contextmanager
def watching_global_generators(
    imports: Collection[str], names: Collection[str], complain: Callable[[str, str], Any]
) -> Iterator[None]:
    """Catch the draws that no stand-in can: those through a module imported inside the function, or through SciPy."""

    def states() -> bytes:
        return pickle.dumps((np.random.get_state(), random.getstate()))

    # Other threads draw from these generators too, so look only where there is a reason to.
    suspect = "rvs" if "rvs" in names else "random"
    watched = suspect == "rvs" or any(name in ("numpy", "numpy.random", "random") for name in imports)
    before = watched and states()
    yield
    if watched and states() != before:
        complain(suspect, f"the function {_RANDOM.problem} {_RANDOM.remedy}")


@contextmanager
def watching_files_and_dates(names: Collection[str], complain: Callable[[str, str], Any]) -> Iterator[None]:
    """Catch what methods of paths and dates do. Those are plain values, and get no stand-in."""
    suspects = sorted(_METHODS_THAT_ASK.intersection(names))
    if not suspects or sys.getprofile() is not None:
        yield
        return
    called: list[str] = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if any(getattr(function, "__self__", None) is kind for kind in (datetime.date, datetime.datetime)):
                called.extend({function.__name__}.intersection(suspects))
            elif function is open and frame.f_globals["__name__"].startswith("pathlib"):
                called.extend(name for name in suspects if name in _FILE_METHODS)

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
    for name in called:
        complain(name, f"{name} {_ASKS.problem} {_ASKS.remedy}")


class Forbidden:
    """Refuses to be used while a tape is being recorded. Elsewhere, as in another thread, it is the real thing."""

    def __init__(self, real: Any, path: str, overrides: Mapping[str, Any] | None = None) -> None:
        vars(self).update(overrides or {}, _real=real, _path=path, _reason=_reason(real))

    def _use(self, reason: Reason | None) -> Any:
        if reason is not None and running_trace() is not None:
            refuse(f"{self._path} {reason.problem}", reason.remedy, final=not reason.may_be_setup)
        return self._real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._real)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._real)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._use(self._reason), name)
        if type(self._real) is ModuleType:
            vars(self)[name] = value = Forbidden(value, f"{self._path}.{name}") if is_forbidden(value) else value
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._real is type or self._real is hasattr:
            if not args or not issubclass(type(args[0]), Traced):
                return self._real(*args, **kwargs)
            # Answer as for the array or number that it stands for.
            kind = args[0].eager_type()
            return kind if self._real is type else hasattr(args[0] if args[0].level > 0 else kind, args[1])
        seeded = any(seed is not None for seed in (*args, *kwargs.values()))
        return self._use(self._reason or (None if seeded else _RANDOM))(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._use(self._reason)[key]

    def __iter__(self) -> Any:
        return iter(self._use(self._reason))

    def __next__(self) -> Any:
        return next(self._use(self._reason))
