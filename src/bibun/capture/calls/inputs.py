"""The arguments of a tape that is being compiled: a stand-in for each reachable array, and for some numbers."""

import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.variable import Parameter, Variable
from bibun.capture.calls.layouts import Joiner, Layout, native_type, overlapping, span, strides_of
from bibun.capture.calls.source import Source
from bibun.capture.state.reach import Reach
from bibun.capture.state.slots import Slot
from bibun.capture.state.stand_ins import is_data
from bibun.ops.devices import DeviceArray, refuse_mixture
from bibun.ops.primitive import ArrayType, Shape, type_of
from bibun.ops.views import view
from bibun.ops.windows import window
from bibun.tape.tracing import CompileError, Trace, Traced, is_users, refuse

READABLE_BYTES = 2**20
"""Python may read a captured array up to this size, which is then compared on every call."""
_FETCHED_BYTES = 4096
"""A function on the GPU may write arrays of the CPU's up to this size, such as counters."""


class StandIn(Traced):
    """An argument of the tape that notes whether the code looked at it."""

    __slots__ = ("laid_out", "original", "start", "touched")

    def __init__(self, trace: Trace, real: Any) -> None:
        kind = type_of(real) if type(real) in (float, int) else native_type(real)
        super().__init__(trace, trace.argument(kind).index, scalar=_is_number(real))
        self.original, self.start, self.touched = real, self.index, False
        self.laid_out = False
        """What the code did depended on the strides."""
        trace.layouts.given[self.index] = self.layout

    @property
    def shape(self) -> Shape:
        self.touched = True
        return super().shape

    @property
    def dtype(self) -> np.dtype:
        self.touched = True
        return super().dtype

    def snapshot(self) -> Traced:
        self.touched = True
        return super().snapshot()

    def layout(self) -> np.ndarray:
        self.laid_out = True
        return self.original.layout() if isinstance(self.original, DeviceArray) else np.asarray(self.original)

    def __hash__(self) -> int:
        if self.scalar:
            refuse("a number that is a run-time input cannot be a key.", "Pass an int or a string to choose by.")
        return super().__hash__()

    def __repr__(self) -> str:
        if self.scalar and is_users(sys._getframe(1)):
            refuse("a number that is a run-time input cannot be written as text.", "Use bb.debug_print.")
        return super().__repr__()

    def __format__(self, spec: str) -> str:
        return super().__format__(spec or "g" * self.scalar)


class Input(NamedTuple):
    stand_in: StandIn
    expression: str
    layout: Layout


class Inputs:
    """Arrays in one of the `joined` groups overlap and are written, so they are windows on one flat input."""

    def __init__(
        self, trace: Trace, reach: Reach, numbers: Collection[Slot], joined: Sequence[list[np.ndarray]]
    ) -> None:
        self.trace, self.reach, self.numbers = trace, reach, numbers
        self.stand_ins: dict[Any, Any] = {slot: StandIn(trace, slot.value) for slot in numbers}
        self.read: dict[int, np.ndarray] = {}
        """The arrays whose contents Python has read."""
        self.exported: set[int] = set()
        """The ids of the arrays that are returned or stored as they are."""
        self._flats: list[tuple[StandIn, list[np.ndarray], Joiner]] = []
        for group in joined:
            self._join(group)
        self._supplied = {id(slot.value) for slot in supplied_slots(reach)}
        trained = {id(variable._value) for variable in reach.variables if variable.requires_grad}
        for key, array in reach.arrays.items():
            if isinstance(array, DeviceArray):
                self.stand_ins[key] = StandIn(trace, array)
            elif key not in self.stand_ins and isinstance(array, np.ndarray):
                self.stand_ins[key] = stand_in = StandIn(trace, array)
                if key not in self._supplied and key not in trained:
                    trace.sources[stand_in.index] = functools.partial(_read, self.read, array)
        self.originals = {
            id(stand_in): key if isinstance(key, Slot) else reach.arrays[key]
            for key, stand_in in self.stand_ins.items()
        }
        """For each stand-in, its array or its number's slot."""

    def written(self) -> set[int]:
        """The ids of the arrays that the code has changed in place."""
        found = {id(each.original) for each in self._plain() if each.index != each.start}
        return found.union(id(a) for flat, group, _ in self._flats if flat.index != flat.start for a in group)

    def touch(self, used: Collection[int]) -> None:
        """Count as looked at the stand-ins whose nodes are among `used`."""
        for each in self._plain():
            each.touched |= each.start in used or each.index != each.start

    def is_touched(self, array: np.ndarray) -> bool:
        stand_in = self.stand_ins.get(id(array))
        return not isinstance(stand_in, StandIn) or stand_in.touched

    def conflicts(self) -> list[list[np.ndarray]]:
        """Groups of arrays that were traced as if apart, though one is written and they overlap."""
        written = self.written()
        arrays = [each.original for each in self._plain() if each.touched and isinstance(each.original, np.ndarray)]
        return [group for group in overlapping(arrays) if any(id(array) in written for array in group)]

    def unseen_write(self) -> np.ndarray | None:
        """An array that is written, though its memory was taken for constant."""
        constant = [*self.read.values(), *(a for _, a in self.reach.frozen.values() if isinstance(a, np.ndarray))]
        written = [self.reach.arrays[key] for key in self.written() if isinstance(self.reach.arrays[key], np.ndarray)]
        return next((a for other in constant for a in written if np.may_share_memory(a, other)), None)

    def path(self, array: np.ndarray) -> str:
        return next(slot.path for slot in self.reach.slots() if slot.value is array)

    def listed(self, source: Source) -> list[Input]:
        """The inputs that the compiled code takes."""
        found, in_variables = [], {id(variable._value) for variable in self.reach.variables}
        for key, each in self.stand_ins.items():
            if isinstance(key, Slot) and each.touched:
                if type(each.original) is int:
                    raise CompileError(f"{key.path} is used, and a Python int selects a trace.")
                name = source.name(key)
                expression = name if type(each.original) is float else f"asarray({name})"
                found.append(Input(each, expression, Layout(self._type(each))))
            elif isinstance(each, StandIn) and each.touched:
                written = each.index != each.start
                copyable = key in self._supplied and not written and not each.laid_out
                strides = None if copyable else strides_of(each.original)
                layout = Layout(self._type(each), strides, written, copyable, key in in_variables)
                layout = layout._replace(on_card=isinstance(each.original, DeviceArray))
                found.append(Input(each, source.name(each.original), layout))
        for flat, group, joiner in self._flats:
            expression = f"{source.constant(joiner)}({', '.join(map(source.name, group))})"
            found.append(Input(flat, expression, Layout(self._type(flat), written=flat.index != flat.start)))
        for stand_in, _, layout in found:
            if layout.written and not stand_in.original.flags.writeable:
                names = [self.path(a) for a in self.reach.arrays.values() if np.may_share_memory(a, stand_in.original)]
                raise ValueError(f"the function writes into {' or '.join(names)}, which is read-only; copy it first.")
        if any(each.layout.on_card for each in found):
            for stand_in, _, layout in found:
                is_state = layout.written and stand_in.original.nbytes > _FETCHED_BYTES
                if not layout.on_card and layout.type.shape and (layout.in_variable or is_state):
                    refuse_mixture(self.path(stand_in.original) if id(stand_in) in self.originals else "shared memory")
        return found

    def _type(self, stand_in: StandIn) -> ArrayType:
        return self.trace.nodes[stand_in.start].type

    def _plain(self) -> list[StandIn]:
        return [each for each in self.stand_ins.values() if isinstance(each, StandIn)]

    def _join(self, group: list[np.ndarray]) -> None:
        found = span(group)
        assert found is not None
        flat = StandIn(self.trace, found[0])
        self._flats.append((flat, group, Joiner(found[1], [array.flags.writeable for array in group])))
        for array, region in zip(group, found[1], strict=True):
            self.stand_ins[id(array)] = view(window, flat, region=region)


def _read(read: dict[int, np.ndarray], array: np.ndarray) -> np.ndarray:
    if array.nbytes > READABLE_BYTES:
        refuse(
            f"Python reads a value that comes from a captured array of {array.nbytes:,} bytes, but may read only those "
            f"of up to {READABLE_BYTES // 2**20} MiB, which are then compared on each call.",
            "Keep it an array, with np.where or bb.cond for a branch, or take what you need out before the call.",
        )
    return read.setdefault(id(array), array)


def _is_number(value: Any) -> bool:
    return value.is_scalar if isinstance(value, DeviceArray) else not isinstance(value, np.ndarray)


def supplied_slots(reach: Reach) -> list[Slot]:
    """The slots of the arguments, and of the containers and Variables among them. The first two roots hold them."""
    found = [slot for root in reach.root.slots[:2] for slot in reach.holders[id(root.value)].slots]
    seen = set()
    for slot in found:
        holder = reach.holders.get(id(slot.value))
        if holder is not None and id(holder) not in seen:
            seen.add(id(holder))
            if holder.items is not None:
                found += holder.slots
            elif isinstance(slot.value, Variable) and not isinstance(slot.value, Parameter):
                found += filter(is_data, holder.slots)
    return found
