"""The heap under `compile`: each read of shared state adds to the guard, and each array gets a private twin."""

import collections
import functools
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.variable import Parameter, Variable
from bibun.backends.guards import Check, attribute, constant, entry
from bibun.capture.heap.guards import Guards, History, Met, Source
from bibun.capture.heap.layouts import Joiner, native_type
from bibun.capture.heap.overlay import Overlay, place_path
from bibun.capture.heap.ownership import Ownership
from bibun.capture.heap.shapes import VaryingShapes
from bibun.capture.heap.twins import Computed, VariableTwin
from bibun.capture.heap.values import SCALARS, SINGLETONS, Symbol, is_constant, is_plain_array, is_users_variable
from bibun.capture.origins import Origin, origin_of_function
from bibun.ops.devices import DeviceArray
from bibun.ops.operands import Forwarding, operand
from bibun.ops.primitive import ArrayType, Value, Wrapper, type_of
from bibun.ops.views import Origin as ViewStep
from bibun.ops.windows import Region, window
from bibun.tape.tracing import Trace, Traced, refuse

READABLE_BYTES = 2**20
"""Python may read a captured array up to this size without a cut. It is then compared on every call."""

_DATA, _GRAD = Variable.data.fget, Variable.grad.fget  # type: ignore[attr-defined]


class Join(NamedTuple):
    """Arrays that overlap, of which one is written. They are windows on one flat input."""

    regions: dict[int, Region]
    """By the arrays' positions in `Inputs.arrays`."""
    type: ArrayType
    joiner: Joiner


@dataclass(eq=False)
class ArrayInput:
    """A real array and its twin. The node `start` stands for its contents at the start of each segment."""

    twin: Traced
    source: Source
    start: int
    laid_out: bool = False
    """What the code did depended on the strides."""
    is_read: bool = False
    """Python has read its contents in this segment."""

    def layout(self) -> np.ndarray:
        self.laid_out, real = True, self.source.value
        return real.layout() if isinstance(real, DeviceArray) else np.asarray(real)


class Inputs(Overlay):
    guards: Guards
    joins: Sequence[Join]

    def __init__(self, trace: Trace, history: History) -> None:
        super().__init__()
        self.trace, self.history = trace, history
        self.arrays: list[ArrayInput] = []
        self.variables: list[VariableTwin] = []
        self.computed: list[Computed] = []
        self.constants: dict[int, Source] = {}
        """By node: the inputs that never change within a call, which are numbers and values from before a cut."""
        self.flats: dict[int, Traced] = {}
        """By position in `joins`."""
        self.flat_starts: dict[int, int] = {}
        self.stepped: set[int] = set()
        """The ids of the Parameters whose data or gradient the call has set."""
        self.ownership = Ownership()
        self._met: dict[type, Met] = collections.defaultdict(Met)
        self._sources: dict[int, tuple[Any, Source]] = {}
        self._handles: dict[int, Any] = {}
        self._lifted: dict[Source, int] = {}
        self.varying: set[int] = set()
        """What this segment takes to vary: a source by its slot, and an array's contents by `~node`."""
        self.is_replaying = False
        self.shapes, self.may_share = VaryingShapes(), False

    # Provenance.

    def source(self, value: Any) -> Source | None:
        return value.source if type(value) is Symbol else self._sources.get(id(value), (None, None))[1]

    def is_shared(self, value: Any) -> bool:
        return id(value) in self._sources

    def owns(self, array: Any) -> bool:
        return not self.is_shared(array) or self.ownership.require(array, self.guards)

    def is_observed(self) -> bool:
        return True

    def is_pinned(self, value: Any) -> bool:
        return (source := self.source(value)) is not None and source.position < 0

    def real_type(self, array: Any) -> type | None:
        source = self.source(array)
        return None if source is None or isinstance(source.value, DeviceArray) else type(source.value)

    def path(self, value: Any) -> str:
        source = self.source(value)
        return super().path(value) if source is None else source.path

    def name(self, value: Any, path: str) -> None:
        if (source := self.source(value)) is not None:
            source.path = path

    def share(self, handle: Any, source: Source) -> Any:
        """Have `handle` stand for the source's value. They are one object unless it is a twin, or was made here."""
        self._sources[id(handle)], self._handles[id(source.value)] = (handle, source), handle
        if source.distinct:
            self._met[type(source.value)].add(source)
        return handle

    def pin(self, value: Any) -> Any:
        if id(value) not in self._handles:
            return self.adopt(
                Source(value, getattr(value, "__name__", "")) if type(value) is dict else self._row(value)
            )
        handle = self._handles[id(value)]
        if (source := self._sources[id(handle)][1]).function is not constant and not source.is_fixed:
            self.guards.read(constant, [source], source.path).expect(Check.IS, value)
        return handle

    def _row(self, value: Any) -> Source:
        is_fixed = is_constant(value) or type(value) is types.FunctionType
        path = getattr(value, "__name__", "") if is_fixed else type(value).__name__
        return Source(value, path) if is_fixed else self.guards.read(constant, [value], path)

    # Reading.

    def load(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        sources = list(map(self._operand, operands))
        first = sources[0] if type(sources[0]) is Source else None
        source = self.guards.read(function, sources, read_path(function, first, sources))
        if source.check is Check.NONE:
            read = [each for each in sources if type(each) is Source]
            source.derived = all(type(each.value) in SCALARS for each in read)
            source.varying = source.derived and any(each.varying for each in read)
            source.supplied = first is not None and first.supplied and function is not attribute
        return self.adopt(source)

    def _operand(self, value: Any) -> Any:
        if (source := self.source(value)) is None and type(value) is tuple:  # A key may be made of shared objects.
            items = list(map(self._operand, value))
            return self.guards.read(_pack, items, "a key") if Source in map(type, items) else value
        return source or value

    def load_keys(self, owner: Any, listed: Callable[[Any], tuple]) -> list[Any]:
        source = self.guards.read(listed, [self.source(owner)], f"the keys of {self.path(owner)}")
        if all(type(key) is str for key in source.value):
            source.expect(Check.EQUAL, source.value)
            return list(source.value)
        keys = self.adopt(source)
        found = [self.load(operator.getitem, (keys, at)) for at in range(self.fix(self.load(len, [keys])))]
        return [self.fix(key) if type(key) is Symbol else key for key in found]

    def adopt(self, source: Source) -> Any:
        """What the interpreter holds for a value that it has read."""
        value, kind = source.value, type(source.value)
        if kind in SINGLETONS or (kind is tuple and not value):
            source.expect(Check.IS, value)
            return value
        if kind in SCALARS:
            if source.check is Check.NONE:
                source.expect(Check.TYPE, kind)
                if not source.derived:
                    is_data = source.supplied and not issubclass(kind, int | str | bytes)
                    source.varying = is_data or self._varies(source.slot, source.path, lambda: value)
            return Symbol(source)
        if issubclass(kind, Forwarding):
            source.expect(Check.TYPE, kind)
            return self.adopt(self.guards.read(operand, [source], source.path))
        if kind is range or issubclass(kind, np.dtype):
            source.expect(Check.SAME, value)
            return value
        if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType) and _is_bound(value):
            return self._adopt_method(source)
        if id(value) in self._handles:
            handle = self._handles[id(value)]
            if (earlier := self._sources[id(handle)][1]).position < 0:
                source.expect(Check.IS, value)
            else:
                self.guards.require_same_object(source, earlier)
            return handle
        if source.position < 0 or is_constant(value) or (kind is types.FunctionType and _is_lasting(value)):
            source.expect(Check.IS, value)
            pinned = Source(value, getattr(value, "__name__", source.path) if kind is not dict else "")
            if kind is dict or (kind is types.FunctionType and not _is_lasting(value)):
                self._met[kind].keep_apart(pinned, self.guards)
                self.guards.here(pinned)
            return self.share(value, pinned)
        source.expect(Check.TYPE, kind)
        self._met[kind].keep_apart(source, self.guards)
        if is_plain_array(value) or isinstance(value, DeviceArray):
            self.ownership.add_twin(array := self.trace.argument(self.type_of_array(source)), value)
            return self.add_array(array, source)
        if is_users_variable(value):
            twin = self.share(VariableTwin.blank(value), source)
            self.variables.append(VariableTwin(twin))
            self.read_variable(self.variables[-1])
            return twin
        if isinstance(value, Wrapper):
            refuse(f"{source.path} has escaped from the transform or trace that made it.", "Return it from there.")
        return self.share(value, source)

    def type_of_array(self, source: Source) -> ArrayType:
        """That of its twin, with sizes for the lengths that are left open."""
        kind = native_type(source.value)
        if self.is_replaying or not source.supplied or isinstance(source.value, DeviceArray):
            return kind
        exact = self.history.first_lengths(self.guards.place(source.path, source.slot), kind.shape)
        return self.shapes.of(source, kind, exact) if self.may_share and self.history.tries > 0 else kind

    def _varies(self, key: int, path: str, value: Callable[[], Any]) -> bool:
        """A replay must decide as its recording did, whatever has been learnt since."""
        if not self.is_replaying and self.history.varies(self.guards.place(path, key), value()):
            self.varying.add(key)
        return key in self.varying

    def _adopt_method(self, source: Source) -> Any:
        """A bound method is a new object each time, so only its parts count."""
        source.expect(Check.TYPE, type(method := source.value))
        owner = self.adopt(self.guards.read(getattr, [source, "__self__"], "self"))
        if type(method) is types.MethodType:
            return types.MethodType(self.adopt(self.guards.read(getattr, [source, "__func__"], source.path)), owner)
        self.guards.read(getattr, [source, "__name__"], source.path).expect(Check.EQUAL, method.__name__)
        return types.MethodType(getattr(type(method.__self__), method.__name__), owner)

    def fix(self, symbol: Symbol) -> Any:
        self.guards.fix(symbol.source)
        return symbol.value

    def lift(self, symbol: Symbol, as_float: bool = False) -> Value:
        weak = type(symbol.value) in (int, float, complex)
        if type(symbol.value) is int:
            symbol = self.load(float if as_float else np.int64, [symbol])
        elif type(symbol.value) is complex:
            symbol = self.load(np.complex128, [symbol])
        if (source := symbol.source) not in self._lifted:
            node = self._lifted[source] = self.trace.argument(type_of(symbol.value)).index
            self.constants[node] = source
            self.trace.sources[node] = lambda: np.asarray(self.fix(symbol))
        lifted = Traced(self.trace, self._lifted[source], scalar=True)
        lifted.weak = weak
        return lifted

    # Twins.

    def add_array(self, twin: Traced, source: Source) -> Traced:
        """`twin` is an argument of the tape."""
        self.arrays.append(array := ArrayInput(twin, source, twin.index))
        self.trace.layouts.given[twin.index] = self.trace.layouts.of_twins[id(twin)] = array.layout
        if isinstance(source.value, DeviceArray):
            self.trace.device, twin.scalar = "cuda", source.value.is_scalar
        elif not source.supplied:
            self.trace.sources[twin.index] = functools.partial(self._contents, array)
        self.join(len(self.arrays) - 1)
        return self.share(twin, source)

    def join(self, position: int) -> None:
        """Make an array a window on the flat input that it shares in this segment, if there is one."""
        for at, join in enumerate(self.joins):
            if position in join.regions:
                if at not in self.flats:
                    self.flats[at] = self.trace.argument(join.type)
                    self.flat_starts[at] = self.flats[at].index
                flat = self.flats[at]
                step, twin = ViewStep(flat, window, {"region": join.regions[position]}), self.arrays[position].twin
                twin.rebind(step.apply(flat))
                twin.follow(step)

    def read_variable(self, state: VariableTwin) -> None:
        twin, source = state.twin, self._sources[id(state.twin)][1]
        node = self.guards.read(attribute, [source, "_node"], f"{source.path}.requires_grad")
        node.expect(*((Check.IS, None) if node.value is None else (Check.TYPE, type(node.value))))
        # A graph may share data that has not been exposed, so it must not be written or handed on.
        is_exposed = isinstance(twin, Parameter)
        read, operands = (attribute, [source, "_value"]) if is_exposed else (_DATA, [source])
        data = self.guards.read(read, operands, f"{source.path}.data")
        data.supplied = source.supplied
        for name in () if is_exposed or data.value.shape else ("_computed", "_spent"):  # They matter to a scalar.
            setattr(twin, name, self.adopt(self.guards.read(attribute, [source, name], source.path)))
        state.reset(
            self.adopt(data),
            node.value is not None,
            lambda: self.adopt(self.guards.read(_GRAD, [source], f"{source.path}.grad")),
        )

    def mark(self) -> Callable[[], Any]:
        """Writes into twins are dropped too."""
        drop_effects, before = super().mark(), {each: each.twin.index for each in self.arrays}

        def drop() -> Any:
            written = [each for each in self.arrays if each.twin.index != before.get(each, each.start)]
            for each in written:
                each.twin.index = before.get(each, each.start)
            owner = drop_effects()
            return written[0].twin if written else owner

        return drop

    def can_slice(self, array: Any) -> bool:
        unwritten = (each for each in self.arrays if each.twin is array and array.index == each.start)
        return not self.shapes and any(type(each.source.value) is np.ndarray for each in unwritten)

    def is_steady(self, node: int) -> bool:
        """Whether guarding the contents of an argument is likely to cost less than a cut."""
        array = next((each for each in self.arrays if each.start == node), None)
        if array is None or node not in self.trace.sources or array.source.value.nbytes > READABLE_BYTES:
            return False
        return not self._varies(~node, _contents_path(array), array.source.value.tobytes)

    def _contents(self, array: ArrayInput) -> np.ndarray:
        if (size := array.source.value.nbytes) > READABLE_BYTES:
            refuse(
                f"Python reads a value that comes from a captured array of {size:,} bytes, but may read only those "
                f"of up to {READABLE_BYTES // 2**20} MiB, which are then compared on each call.",
                "Keep it an array, with np.where or bb.cond for a branch, or take what you need out before the call.",
            )
        source = self.guards.read(np.ndarray.tobytes, [array.source], _contents_path(array))
        source.expect(Check.EQUAL, source.value)
        array.is_read = True
        return np.frombuffer(source.value, array.source.value.dtype).reshape(array.twin.shape)


def _pack(*items: Any) -> tuple[Any, ...]:
    return items


def _contents_path(array: ArrayInput) -> str:
    return f"the contents of {array.source.path}"


def _is_bound(method: Any) -> bool:
    owner = method.__self__
    return type(method) is types.MethodType or not (owner is None or isinstance(owner, type | types.ModuleType))


def _is_lasting(function: types.FunctionType) -> bool:
    """Whether it is worth knowing by identity. A lambda or an inner function may be made anew for each call."""
    return "<" not in function.__qualname__ or origin_of_function(function) is Origin.ENGINE


def read_path(function: Callable[..., Any], first: Source | None, operands: Sequence[Any]) -> str:
    owner = "" if first is None else first.path
    if function in (attribute, entry, operator.getitem):
        return place_path(function, owner, operands[-1])
    return f"{function.__name__}({owner[:100]})"
