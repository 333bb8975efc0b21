"""Guards: the reads that a trace made of Python's state, as a list that can be made again and checked.

Each `Source` applies a function to constants and earlier sources. Running a guard gives a tuple with the value of
each, from which a segment takes its inputs, or None if a check fails.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from bibun.backends.guards import Check, Register, Row, constant, same
from bibun.ops.sizes import COINCIDENCE
from bibun.tape.tracing import refuse

_MOST_REPEATED = 32
"""Of the earlier objects that a segment reads again. With no limit, a loop of cuts would take quadratic time."""
_EXACT_LENGTHS = 2
"""An axis gets code of its own for each of its first lengths, which is fastest if there are no more."""
_SHARED_TRACES = 24


class Source:
    """Where a value came from. `position` and `slot` say where it lies in the log of a call."""

    __slots__ = (
        *("function", "operands", "value", "path", "position", "slot"),
        *("check", "expected", "distinct", "varying", "supplied", "derived"),
    )

    def __init__(self, value: Any, path: str, position: int = -1, slot: int = -1) -> None:
        self.value, self.position, self.slot = value, position, slot
        self.path = path
        """How the user would write it."""
        self.function: Callable[..., Any] = constant
        self.operands: Sequence[Any] = (value,)
        self.check = Check.NONE
        self.expected: Any = None
        self.distinct = False
        """It must be another object than every other source with this flag."""
        self.varying = False
        """It is likely to differ from call to call."""
        self.supplied = False
        """It is an argument or an unknown call's result, or in a container that is one."""
        self.derived = False
        """It is arithmetic on other sources."""

    def expect(self, check: Check, expected: Any) -> None:
        self.check, self.expected = check, expected

    @property
    def is_fixed(self) -> bool:
        return self.check in (Check.IS, Check.SAME) and type(self.expected) is not Source


class Guards:
    """The sources of one segment. Given the `logged` values of a segment that has run, it reads nothing anew."""

    def __init__(self, inputs: dict[str, Any], position: int, logged: Sequence[Any] = (), rows: Sequence[Row] = ()):
        self.position, self._logged, self._rows = position, logged, rows
        self.inputs = [Source(value, path, position, slot) for slot, (path, value) in enumerate(inputs.items())]
        self.sources = list(self.inputs)
        self._places: dict[str, dict[int, int]] = {}
        self._known: dict[Any, Source] = {}

    def read(self, function: Callable[..., Any], operands: Sequence[Any], path: str) -> Source:
        """The source that applies `function`. If that raises, so does this, and the guard requires that it does."""
        operands = [self.operand(each) if type(each) is Source else each for each in operands]
        key = (function, *map(_identity, operands))
        if (source := self._known.get(key)) is None:
            slot = len(self.sources)
            if self._logged:
                recorded = self._rows[slot - len(self.inputs)].function if slot < len(self._logged) else None
                if recorded not in (function, constant, _raised):
                    refuse_to_replay()
                value, raised = self._logged[slot], recorded is _raised
            else:
                try:
                    value, raised = function(*[x.value if type(x) is Source else x for x in operands]), False
                except Exception as error:
                    value, raised = error, True
            source = self._known[key] = Source(value, path, self.position, slot)
            source.function, source.operands = (_raised, (function, *operands)) if raised else (function, operands)
            self.sources.append(source)
        if source.function is _raised:
            source.expect(Check.TYPE, type(source.value))
            raise source.value
        return source

    def place(self, path: str, key: int) -> tuple[int, str, int]:
        """What a value is known by from trace to trace. Paths alone would not do, since two may read alike."""
        alike = self._places.setdefault(path, {})
        return self.position, path, alike.setdefault(key, len(alike))

    def operand(self, source: Source) -> Any:
        """A constant's value, unless the guard has to keep it apart from other objects; otherwise `here`."""
        return source.value if source.position < 0 and not source.distinct else self.here(source)

    def here(self, source: Source) -> Source:
        """The same value as a source of this segment, if it is a constant or an earlier segment's."""
        if source.position == self.position:
            return source
        if source.position < 0:
            found = self.read(constant, [source.value], source.path)
        else:
            part = self.read(list.__getitem__, [self.inputs[0], source.position], "")
            found = self.read(tuple.__getitem__, [part, source.slot], source.path)
        found.distinct |= source.distinct
        found.varying, found.supplied = source.varying, source.supplied
        return found

    def require_same_object(self, source: Source, earlier: Source) -> None:
        source, earlier = self.here(source), self.here(earlier)
        if source is not earlier:
            # A check can refer only to a row above it.
            last = self.read(constant, [source], source.path) if earlier.slot > source.slot else source
            last.expect(Check.IS, earlier)

    def fix(self, source: Source) -> None:
        """Require that a number or string stays as it is. One that is computed from steady ones needs only theirs."""
        waiting = [self.here(source)]
        while waiting:
            source = waiting.pop()
            if not source.is_fixed:
                source.expect(Check.SAME, source.value)
                if source.derived and not source.varying:
                    waiting += [each for each in source.operands if type(each) is Source]

    def rows(self) -> list[Row]:
        rows = []
        for source in self.sources[len(self.inputs) :]:
            if source.derived and all(each.is_fixed for each in source.operands if type(each) is Source):
                source.expect(Check.SAME, source.value)
                rows.append(Row(constant, (source.value,), Check.NONE, None, False))
            else:
                operands = tuple(map(_operand, source.operands))
                rows.append(Row(source.function, operands, source.check, _operand(source.expected), source.distinct))
        return rows


class Met:
    """The objects of one type that a call has met, in any of its segments."""

    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._places: list[tuple[int, Any]] = []
        """For each, its position and slot in the log; or -1 and the object, for a constant."""
        self._position, self._earlier = -1, 0
        """The segment in which one was last new, and how many had been met until then."""

    def add(self, source: Source) -> None:
        self._sources.append(source)
        self._places.append((source.position, source.value if source.position < 0 else source.slot))

    def keep_apart(self, source: Source, guards: Guards) -> None:
        """Require that a new object is none of them. A guard keeps apart those that it has rows for."""
        if self._position != guards.position:
            self._position, self._earlier = guards.position, len(self._sources)
            for earlier in self._sources if self._earlier <= _MOST_REPEATED else ():
                guards.here(earlier)
        source.distinct = True
        if self._earlier > _MOST_REPEATED and guards.position:
            operands = [*guards.inputs, self._places, self._earlier, source]
            guards.read(_is_unseen, operands, source.path).expect(Check.IS, True)


def _is_unseen(log: list, seen: dict[type, list], places: list[tuple[int, Any]], count: int, value: Any) -> bool:
    """`seen` lasts for the call. It has, by type, the ids of the objects that are known so far, and how many."""
    ids, known = found = seen.setdefault(type(value), [set(), 0])
    ids.update(id(each if position < 0 else log[position][each]) for position, each in places[known:count])
    found[1] = count
    return id(value) not in ids


def refuse_to_replay() -> NoReturn:
    refuse("the function does something else each time that it is traced.", "Change its code only between calls.")


def _identity(operand: Any) -> Any:
    kind = type(operand)
    return operand if kind is str else (kind, repr(operand)) if kind is int or kind is float else id(operand)


def _operand(value: Any) -> Any:
    return Register(value.slot) if type(value) is Source else value


def _raised(function: Callable[..., Any], *operands: Any) -> Exception | None:
    try:
        function(*operands)
    except Exception as error:
        return error
    return None


class History:
    """What the traces of one function have seen, by place: a segment's position, a path, and which use of that path."""

    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}
        self._varying: set[Any] = set()
        self._lengths: dict[Any, list[int]] = {}
        self.tries = _SHARED_TRACES
        """Traces are made with sizes while this is positive. Each that fails takes from it."""
        self._milestone = 0
        """A length that varies earns one more try when it is twice this."""
        self.failure = ""
        """Why the last such trace failed."""
        self.abandoned: dict[tuple[Any, int], str] = {}
        """For `Hints.abandoned`."""

    def first_lengths(self, place: tuple[int, str, int], shape: tuple[int, ...]) -> list[list[int]]:
        """Note a shape. For each axis, the lengths that get code of their own."""
        found = [self._lengths.setdefault((place, len(shape), axis), []) for axis in range(len(shape))]
        for seen, length in zip(found, shape, strict=True):
            seen += [length] * (len(seen) < _EXACT_LENGTHS and length not in seen)
            if length not in seen and length > 2 * self._milestone:  # What failed may have been too short.
                self._milestone, self.tries = length, max(self.tries, 1)
        return found

    def note_failure(self, reason: str) -> None:
        if reason != COINCIDENCE:
            self.tries, self.failure = self.tries - _SHARED_TRACES // 3, reason

    def varies(self, place: tuple[int, str, int], value: Any) -> bool:
        """Note a value, and say whether this place has had another."""
        if not same(self._values.setdefault(place, value), value):
            self._varying.add(place)
        return place in self._varying
