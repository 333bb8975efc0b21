"""The array type that records a tape instead of computing."""

import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from bibun.ops import elementwise, levels
from bibun.ops.array import Array
from bibun.ops.counting import size_value
from bibun.ops.gathering import INDEX, check_index, require
from bibun.ops.layouts import corner
from bibun.ops.modes import Setting, mode
from bibun.ops.primitive import ArrayType, Primitive, Shape, Value, Wrapper, shape_property, snapshot, type_of
from bibun.ops.recording import recording, running_trace
from bibun.ops.shaping import broadcast, cast
from bibun.ops.sizes import Size, broadcast_shapes, sizes_in
from bibun.ops.slopes import Elementwise
from bibun.ops.views import Origin, copy_like, view
from bibun.ops.windows import window
from bibun.tape.intervals import Interval, derive, interval_of, is_within
from bibun.tape.layouts import Layouts
from bibun.tape.tape import Node, Site, Tape, acts, argument, constant, is_effectful, pick

_LIBRARIES = ("<bibun", *(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__)))
_COUNTED = (INDEX, np.dtype(bool))
MOST_NODES = 1_000_000
MOST_ELEMENTS = 2**40
"""Compiled code need not store an array, so no lack of memory would stop one that takes days to go through."""


class CompileError(TypeError, RuntimeError):
    """The code cannot be traced or compiled. The message gives the user's line and the remedy."""

    def __init__(self, message: str, site: Site | None = None) -> None:
        super().__init__(message if site is None else f"{site}: {message}")
        self.site = site


class NeedsRealCall(CompileError):
    """The code can be traced once it has run on real arrays, so `compile` makes this call eagerly if it still can."""


refusals: ContextVar[list[CompileError] | None] = mode("refusals", None)
"""Where set, collects refusals, so that one cannot be lost in the traced code's own `except`."""


_locate: ContextVar[Callable[[], Site | None] | None] = mode("locate", None)


def locating(locate: Callable[[], Site | None]) -> Setting[Any]:
    """For an interpreter, whose frames are not Python's."""
    return Setting(_locate, locate)


def user_site() -> Site | None:
    """The innermost running line outside bibun and NumPy, for messages and profiles."""
    if (locate := _locate.get()) is not None:
        return locate()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return None if frame is None else Site(frame.f_code.co_filename, frame.f_lineno)


def refuse(problem: str, remedy: str) -> NoReturn:
    error = CompileError(f"{problem} {remedy}", user_site())
    if (collected := refusals.get()) is not None:
        collected.append(error)
    try:
        raise error
    finally:
        del error  # This cycle would keep the callers' variables alive, and a generator among them from closing.


def warn(message: str) -> None:
    warnings.warn_explicit(message, RuntimeWarning, *(user_site() or ("<unknown>", 0)))


class Observer:
    """Whoever records a trace that can be cut: run as far as it goes, and then continued."""

    def has_run(self) -> bool:
        """Whether there has been a cut, so that the call has had effects."""
        raise NotImplementedError

    def can_cut(self) -> bool:
        raise NotImplementedError

    def call(self, name: str, function: Callable[..., tuple[Any, Any]], operands: Sequence[Value]) -> tuple[Any, Any]:
        """Call it at a cut, on real arrays. It gives arrays, which are then traced, and anything else, which is not."""
        raise NotImplementedError

    def evaluate(self, value: "Traced") -> np.ndarray | None:
        """The contents of a truth value or an integer, by a cut; or None where that cannot or need not be made."""
        raise NotImplementedError

    def intercepts(self, primitive: Primitive, may_raise: bool) -> bool:
        """Whether `apply` is to run this operation, rather than the tape."""
        raise NotImplementedError

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        raise NotImplementedError


class Trace:
    """A tape being recorded."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.open = True
        self.device = "cpu"
        self.observer: Observer | None = None
        self.live: list[weakref.ref[Traced]] = []
        """Where there is an observer, each array of the trace, so that a cut can find those that outlive it."""
        self.nodes: list[Node] = []
        self.layouts = Layouts(self.nodes)
        self.inputs: list[int] = []
        self.captured: list[Value] = []
        """Wrappers of lower levels that were used as operands. They are the tape's last inputs."""
        self.sources: dict[int, Callable[[], np.ndarray | None]] = {}
        """For those arguments whose contents Python may read, a function that gives them and sees to their guard."""
        self.conditions: dict[int, tuple[Any, Value]] = {}
        """By its id, each gradient that a branch may leave out, and the truth of its being there."""
        self.eager_type: Callable[[int], type | None] = lambda index: None
        """Above `Variable`s, the type that a node's value would have eagerly, where that is known."""
        self.intervals: dict[int, Interval] = {}
        """By node, the bounds of each int64 or bool scalar."""
        self._captures: dict[int, tuple[Value, int]] = {}

    def argument(self, kind: ArrayType) -> "Traced":
        self.inputs.append(self.add(argument, (), {}, kind))
        return Traced(self, self.inputs[-1], scalar=kind.weak)

    def add(self, primitive: Primitive, operands: Sequence[int], params: dict[str, Any], kind: Any = None) -> int:
        if kind is None:
            kind = primitive.abstract_eval(*[self.nodes[index].type for index in operands], **params)
        if len(self.nodes) >= MOST_NODES:
            refuse(
                f"the function has over {MOST_NODES:,} operations, which is the most that can be traced.",
                "An unrolled loop counts once for each step. With fewer steps, bb.profile says why it is unrolled.",
            )
        if not primitive.multiple and kind.size > MOST_ELEMENTS:
            refuse(
                f"{primitive} gives a {kind}, but a traced array has at most {MOST_ELEMENTS:,} elements.",
                "Look for shapes that broadcast by mistake, or work on one part at a time.",
            )
        self.nodes.append(node := Node(primitive, tuple(operands), params, kind, user_site()))
        if not primitive.multiple and not kind.shape and kind.dtype in _COUNTED:
            self.intervals[len(self.nodes) - 1] = derive(node, self.intervals)
        return len(self.nodes) - 1

    def check_usable(self) -> None:
        if not self.open:
            refuse("a traced value is used after its trace has ended.", "Return it from the traced function instead.")

    def index_of(self, value: Value, dtype: np.dtype | None = None) -> int:
        """The node that holds `value`, converted to `dtype` if one is given."""
        if type(value) is Size:
            index = self.add(size_value, (), {"size": value})
            return index if dtype is None else self.add(cast, [index], {"dtype": dtype})
        if not isinstance(value, Wrapper):
            return self._constant(np.asarray(value, dtype))
        index = value.index if isinstance(value, Traced) and value.recorder is self else self._capture(value)
        if dtype is not None and (value.dtype != dtype or value.weak):
            index = self.add(cast, [index], {"dtype": dtype})
        return index

    def lift(self, value: Value) -> "Traced":
        """The same value as one of this trace's own arrays."""
        kind = type_of(value)
        lifted = Traced(self, self.index_of(value), scalar=not kind.shape and not isinstance(value, np.ndarray))
        lifted.weak = kind.weak
        return lifted

    def ancestors(self, roots: Sequence[int]) -> set[int]:
        needed, waiting = set(roots), list(roots)
        while waiting:
            found = set(self.nodes[waiting.pop()].operands) - needed
            needed |= found
            waiting += found
        return needed

    def is_constant(self, index: int) -> bool:
        node = self.nodes[index]
        return (self.nodes[node.operands[0]] if node.primitive is broadcast else node).primitive is constant

    def contents(self, index: int) -> np.ndarray | None:
        """The value of a node, if it follows from constants and `sources` alone."""
        moved = {each: position for position, each in enumerate(sorted(self.ancestors([index])))}
        inputs = [each for each in moved if self.nodes[each].primitive is argument]
        if not all(each in self.sources for each in inputs) or any(acts(self.nodes[each]) for each in moved):
            return None
        if any(sizes_in((self.nodes[each].params, self.nodes[each].type)) for each in moved):
            return None
        arguments = [self.sources[each]() for each in inputs]
        if any(each is None for each in arguments):
            return None
        nodes = [self.nodes[each].renumbered(moved) for each in moved]
        with recording(None):
            (value,) = Tape(tuple(nodes), tuple(moved[each] for each in inputs), (moved[index],)).replay(arguments)
        value = np.asarray(value)
        value.flags.writeable = False  # A write into this copy would be lost.
        return value

    def finish(self, outputs: Sequence[Value]) -> Tape:
        indices = tuple(self.index_of(value) for value in outputs)
        return Tape(tuple(self.nodes), (*self.inputs, *(index for _, index in self._captures.values())), indices)

    def inherit_interval(self, index: int, value: Value) -> None:
        """For an argument that stands for this value of an outer trace."""
        if index in self.intervals and (isinstance(value, Traced) or type(value) is int):
            self.intervals[index] = interval_of(value)

    def _capture(self, value: Wrapper) -> int:
        if value.level > self.level or (isinstance(value, Traced) and not value.recorder.open):
            refuse("a value has escaped from the transform or trace that made it.", "Return it from there instead.")
        key = id(value)
        if key not in self._captures:
            self._captures[key] = (value, self.add(argument, (), {}, type_of(value)))
            self.captured.append(snapshot(value))
            self.layouts.given[self._captures[key][1]] = self.captured[-1].layout
            if isinstance(value, Traced):
                self.inherit_interval(self._captures[key][1], value)
                self.sources[self._captures[key][1]] = functools.partial(value.recorder.contents, value.index)
        return self._captures[key][1]

    def _constant(self, array: np.ndarray) -> int:
        # Keep one copy of what repeats, so that zeros and other broadcast constants take no memory.
        core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)].copy()
        if core.size > 1 and core.tobytes() == core.flat[0].tobytes() * core.size:
            core = np.array(core.flat[0])
        index = self.add(constant, (), {"value": core}, type_of(core))
        if core.shape != array.shape:
            index = self.add(broadcast, [index], {"shape": array.shape})
        if array.ndim > 1 and all(array.strides):
            self.layouts.given[index] = np.empty_like(corner(array), bool).view
        return index


class Traced(Array):
    """An array of which only the type is known: the result of node `index` on a tape being recorded."""

    __slots__ = ("index", "level", "recorder", "scalar", "weak")

    def __init__(self, trace: Trace, index: int, *, scalar: bool) -> None:
        self.recorder, self.index, self.level, self.scalar = trace, index, trace.level, scalar
        self.weak = trace.nodes[index].type.weak
        self._origin = self._views = None
        if trace.observer is not None:
            trace.live.append(weakref.ref(self))

    @shape_property
    def shape(self) -> Shape:
        return self.recorder.nodes[self.index].type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.recorder.nodes[self.index].type.dtype

    @property
    def is_scalar(self) -> bool:
        return self.scalar

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        trace = self.recorder
        trace.check_usable()
        if primitive is copy_like:
            return self._copy_like(*operands)
        if primitive is check_index and self.dtype in _COUNTED and is_within(self, params["size"]):
            return cast(self, dtype=INDEX)
        if (observer := trace.observer) is not None:
            may_raise = primitive.effectful or (primitive.has_body and is_effectful(Node(primitive, (), params, None)))
            if observer.intercepts(primitive, may_raise) and (may_raise or not all(type_of(x).weak for x in operands)):
                return observer.apply(primitive, operands, params)
        types = [type_of(x) for x in operands]
        dtypes = primitive.promote(*types)
        if primitive in _COMPARISONS and any(map(_out_of_range, operands, dtypes)):
            dtypes = [np.dtype(np.int64)] * 2
        for x, kind, dtype in zip(operands, types, [params["dtype"]] if primitive is cast else dtypes, strict=True):
            if kind.weak and _is_narrowed(x, dtype):
                _check_range(x, dtype)
        indices = [trace.index_of(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
        if 0 < self.level <= levels.paused():
            indices = [trace.add(elementwise.stop_gradient, [index], {}) for index in indices]
        index = trace.add(primitive, indices, params)
        kind = trace.nodes[index].type
        if primitive.multiple:
            picks = [trace.add(pick, [index], {"index": position}, each) for position, each in enumerate(kind)]
            return tuple(Traced(trace, each, scalar=not trace.nodes[each].type.shape) for each in picks)
        result = Traced(trace, index, scalar=not kind.shape and not primitive.views)
        # Arithmetic among Python numbers gives a Python number.
        result.weak = isinstance(primitive, Elementwise) and all(each.weak for each in types)
        return result

    def _copy_like(self, value: Value, model: Value) -> "Traced":
        """The model is no operand on the tape, since its contents are not read."""
        trace = self.recorder
        source = trace.index_of(model)  # Layouts are derived in the tape's order, so it comes first.
        copy = self.apply(broadcast, [value], {"shape": broadcast_shapes(value.shape, model.shape)})
        if model.shape == copy.shape:
            trace.layouts.models[copy.index] = source
        return copy

    def layout(self) -> np.ndarray:
        layouts = self.recorder.layouts
        return real() if (real := layouts.of_twins.get(id(self))) else np.empty_like(layouts.of(self.index))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Value:
        result = super().__array_ufunc__(ufunc, method, *inputs, out=out, **kwargs)
        if isinstance(result, Traced):
            result.weak = False  # NumPy's functions give NumPy's scalars, even for Python's.
        return result

    def mark_as_array(self) -> None:
        self.scalar = self.weak = False

    def adopt(self, array: np.ndarray) -> "Traced":
        return self.recorder.lift(array)

    def sources(self) -> Sequence[Value]:
        return self.recorder.captured if self.level > 0 else ()

    def follow(self, origin: Origin) -> None:
        if not getattr(origin.parent, "scalar", False):
            super().follow(origin)
        else:  # A scalar has no memory to share, and stays a scalar unless it is indexed.
            self.scalar = not self.shape and origin.primitive not in (window, broadcast)

    def snapshot(self) -> "Traced":
        copy = Traced(self.recorder, self.index, scalar=self.scalar)
        copy.weak = self.weak
        return copy

    def rebind(self, value: "Traced") -> None:
        self.index = value.index

    @property
    def data(self) -> Value:
        """A loop's carry may be a Variable when the loop runs eagerly, so it offers a Variable's `data` here too."""
        data = elementwise.stop_gradient(self)
        return view(broadcast, data, shape=self.shape) if self.level > 0 else data  # There a write would be lost.

    def detach(self) -> Value:
        return elementwise.stop_gradient(self)

    @property
    def device(self) -> str:
        return self.recorder.device

    def eager_type(self) -> type:
        """The type of what would be here without the compiler. A transform's own arrays may have no other."""
        if self.level > 0:
            return self.recorder.eager_type(self.index) or type(self)
        return np.ndarray if not self.scalar else type(self.dtype.type(0).item()) if self.weak else self.dtype.type

    def refuse(self, problem: str, remedy: str) -> NoReturn:
        refuse(problem, remedy)

    def concretize(self) -> np.ndarray:
        return self._contents(
            f"a traced {type_of(self)} has no value yet, so it cannot become a number or enter a plain array.",
            "Use np.where, bb.cond and NumPy's own functions; or return the value and convert it outside.",
        )

    def __bool__(self) -> bool:
        return bool(
            (self if self.dtype.kind == "b" else self != 0)._contents(
                f"the truth of a traced {type_of(self)} is not known while tracing.",
                "Use np.where or bb.cond for a branch, and bb.while_loop for a loop.",
            )
        )

    def __index__(self) -> int:
        problem = f"a traced {type_of(self)} cannot be a Python integer, such as a size or a slice's bound."
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(problem)
        return int(self._contents(problem, "Pass a Python int, or index with start + np.arange(length)."))

    def __int__(self) -> int:
        return int(self.concretize())

    def __format__(self, spec: str) -> str:
        problem = f"a traced {type_of(self)} has no value yet, so it cannot be written as text."
        remedy = "Use bb.debug_print, or return the value and format it outside."
        return format(self._contents(problem, remedy), spec) if spec else repr(self)

    def item(self, *index: Any) -> Any:
        return self.concretize().item(*index)

    def tolist(self) -> Any:
        return self.concretize().tolist()

    def _contents(self, problem: str, remedy: str) -> np.ndarray:
        self.recorder.check_usable()
        observer, is_choice = self.recorder.observer, self.size == 1 and self.dtype.kind in "biu"
        contents = observer.evaluate(self) if observer is not None and is_choice else None
        if contents is None and (contents := self.recorder.contents(self.index)) is None:
            refuse(problem, remedy)
        return contents

    def __repr__(self) -> str:
        return f"Traced({type_of(self)})"


_COMPARISONS = (
    *(elementwise.equal, elementwise.not_equal, elementwise.less),
    *(elementwise.less_equal, elementwise.greater, elementwise.greater_equal),
)


def _out_of_range(x: Value, dtype: np.dtype) -> bool:
    """NumPy compares an array with any Python integer, even one that its dtype cannot hold."""
    if type(x) is int and dtype.kind in "iu":
        return not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
    return _is_narrowed(x, dtype) and dtype != np.uint64


def _is_narrowed(x: Value, dtype: np.dtype) -> bool:
    """Whether it is a traced Python number that may not fit. NumPy raises for those, where its own would wrap round."""
    if not (isinstance(x, Traced) and x.weak and dtype.kind in "iu" and x.dtype.kind in "if" and x.dtype != dtype):
        return False
    low, high = interval_of(x)
    return x.dtype.kind == "f" or low < np.iinfo(dtype).min or high > np.iinfo(dtype).max


def _check_range(x: "Traced", dtype: np.dtype) -> None:
    whole, limits = np.trunc(x) if x.dtype.kind == "f" else x, np.iinfo(dtype)
    fits = (whole >= limits.min) & (whole <= min(limits.max, 2**63 - 1))
    require(fits, f"{user_site()}: a Python number is out of bounds for {dtype}", OverflowError)


@contextmanager
def tracing(*, under_variables: bool = False) -> Iterator[Trace]:
    """Start a trace.

    By default it is above `Variable`s: those that the code uses are captured, and gradients reach them through the
    tape. `under_variables` it stands for their data instead, and records their backward passes and updates too.
    """
    with levels.new_level(under_variables=under_variables) as level:
        trace = Trace(level)
        try:
            with recording(trace):
                yield trace
        finally:
            trace.open = False
            trace.conditions.clear()


def cutting_observer(values: Sequence[Value] = ()) -> Observer | None:
    """The running trace's observer, if it can make a cut here, at which these values would be NumPy's arrays."""
    trace = running_trace()
    if trace is None or trace.observer is None or not trace.observer.can_cut():
        return None
    are_plain = all(not isinstance(x, Wrapper) or (x.level < 0 and x.device == "cpu") for x in values)
    return trace.observer if are_plain else None


def record(function: Callable[..., Sequence[Value]], types: Sequence[ArrayType]) -> tuple[Tape, list[Value]]:
    """Trace a function from arrays to a sequence of arrays. The tape takes the arguments, then what was captured."""
    with tracing() as trace:
        return trace.finish(function(*map(trace.argument, types))), trace.captured
