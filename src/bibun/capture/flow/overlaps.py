"""Arrays that may be one array at run time, such as `a` and the result of `a if c else b`.

A tape has them apart, so a write into one would miss the others. Those are marked stale instead, which costs nothing
unless they are read again. If they are, the function is traced again, with its loops unrolled and its branches cut.
Where two of them leave the function, `bodies/identities.py` tells whether they are one.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.capture.bodies.aliases import Binding, lie_apart, owner, view_steps
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.flow.merging import Mismatch
from bibun.capture.heap.overlay import Heap
from bibun.capture.heap.values import is_users_variable
from bibun.ops.primitive import ArrayType, Linear, Value
from bibun.ops.recording import Recorded
from bibun.ops.views import memory_of
from bibun.tape.tape import Site, Tape, subtapes
from bibun.tape.tracing import CompileError


class Stale(Recorded, Linear):
    name = "stale"

    def evaluate(self, x: Value, site: Site | None) -> NoReturn:
        raise CompileError(
            "this writes into an array that a loop or branch may have given another name. Write into a copy.",
            site,
        )

    def abstract_eval(self, x: ArrayType, site: Site | None) -> ArrayType:
        return x

    def transpose(self, gradient: Value, x: ArrayType, site: Site | None) -> Value:
        return self(gradient, site=site)

    def batch(self, batched: Any, x: Value, site: Site | None) -> Value:
        return self(x, site=site)


stale = Stale()


def refuse_stale_reads(tape: Tape) -> None:
    for node in tape.nodes:
        if node.primitive is stale:
            stale.evaluate(None, **node.params)
        for inner in subtapes(node):
            refuse_stale_reads(inner)


_Reference = weakref.ref[Any]


class Overlaps:
    """Pairs of arrays, for each heap. A body's stand-ins start with none."""

    def __init__(self) -> None:
        self._pairs: weakref.WeakKeyDictionary[Heap, tuple[tuple[_Reference, _Reference], ...]]
        self._pairs = weakref.WeakKeyDictionary()
        self._indexed: tuple[Any, int] = (), 0
        self._index: dict[int, list[tuple[_Reference, _Reference]]] = {}
        """By the id of each array's owner, for those pairs and that version of their heap."""

    def are_any(self, heap: Heap) -> bool:
        return any(first() is not None and second() is not None for first, second in self._pairs.get(heap, ()))

    def copy(self) -> "Overlaps":
        (copy := Overlaps())._pairs = self._pairs.copy()
        return copy

    def add(self, heap: Heap, result: Any, others: Iterable[Any]) -> None:
        """With the others, and all that they may be."""
        self.pair(heap, result, (x for other in others for x in self.group(heap, other)))

    def pair(self, heap: Heap, result: Any, others: Iterable[Any]) -> None:
        found = {id(x): x for x in others}
        if found and is_users_variable(result):  # The code can reach its memory through `data` too.
            arrays = (x.data if is_users_variable(x) else x for x in found.values())
            self.add(heap, result.data, arrays)
        if new := [(weakref.ref(result), weakref.ref(x)) for x in found.values() if x is not result]:
            alive = (pair for pair in self._pairs.get(heap, ()) if pair[0]() is not None and pair[1]() is not None)
            self._pairs[heap] = (*alive, *new)

    def joins_any(self, heap: Heap, arrays: Iterable[Any]) -> bool:
        """Whether one of these may be the same as another, or as an array from outside."""
        if not self.are_any(heap):
            return False
        groups = [group for each in arrays if (group := self.group(heap, each))]
        owners = {id(group[0]) for group in groups}
        return any(id(other) in owners or heap.is_shared(other) for group in groups for other in group[1:])

    def group(self, heap: Heap, value: Any) -> list[Any]:
        """The owner of its memory, and then the others that may be the same."""
        if (own := owner(heap, value)) is None:
            return []
        if self._indexed[0] is not (pairs := self._pairs.get(heap, ())) or self._indexed[1] != heap.version:
            self._indexed, self._index = (pairs, heap.version), {}
            for pair in (*pairs, *(pair[::-1] for pair in pairs)):
                self._index.setdefault(id(owner(heap, pair[0]())), []).append(pair)
        found = (owner(heap, other()) for one, other in self._index.get(id(own), ()) if one() is not None)
        return [own, *{id(each): each for each in found if each is not None and each is not own}.values()]


class Sharing:
    """Which of a body's results may be one array with another, or with an array outside."""

    def __init__(self, overlaps: Overlaps, heap: BodyHeap, bindings: Sequence[Binding], written: Sequence[Any]) -> None:
        self._overlaps, self._outside, self._bindings = overlaps, heap.parent, bindings
        outer = {id(twin): heap.outer(twin) for twin in (*heap.arrays.values(), *(x.twin for x in heap.variables))}
        entered = {id(each.before): at for at, each in enumerate(bindings) if each.before is not None}
        ends = [set(map(id, overlaps.group(heap, each.after))) for each in bindings]
        self._sources = [{entered[key] for key in end & entered.keys()} for end in ends]
        """For each binding, those whose arrays it may be given."""
        self._outer = [[outer[key] for key in end & outer.keys()] for end in ends]
        self._kept = [[outer[id(x)] for x in overlaps.group(heap, each.before) if id(x) in outer] for each in bindings]
        """For each binding, the arrays outside that may come to be what the step starts with."""
        self._together = [
            (a, b)
            for a, b in itertools.combinations(range(len(ends)), 2)
            if ends[a] & ends[b] and not _are_disjoint_views(heap, bindings[a].after, bindings[b].after)
        ]
        """The pairs of bindings that may hold one array."""
        starts = [self._memory([each.start]) for each in bindings]
        self._together += [(a, b) for a, b in itertools.combinations(range(len(ends)), 2) if starts[a] & starts[b]]

        used, changed = [self._memory([x]) for x in outer.values()], self._memory(written)
        roots = {id(owner(self._outside, x)) for x in outer.values()}
        if any(len(self._memory([x]) & roots) > 1 for x in written):
            raise Mismatch("an array is written into while another that may be the same is in use.")
        self.overwritten: list[Any] = []
        """The starts that some step may write into."""
        carried = set(entered.values())
        together = [pair for pair in self._together if carried.issuperset(pair)]
        for at in sorted(carried):
            members = self._connected(at, carried)
            named = self._memory(x for each in members for x in (bindings[each].start, *self._outer[each]))
            is_named = any(named & each for each in used) or any(a in members for a, _ in together)
            if named & changed or (bindings[at].is_written and is_named):
                raise Mismatch("the code writes into an array that has two names, and binds one of them anew.")
            if bindings[at].is_written:
                self.overwritten += [bindings[each].start for each in self._reaching(at)]

    @property
    def changes_layout(self) -> bool:
        """Whether a step leaves an array in another order in memory than it found it, as a transpose does."""
        pairs = [each[1:3] for each in self._bindings if len(getattr(each.before, "shape", ())) > 1]
        return any(_order(before) != _order(after) for before, after in pairs)

    @property
    def has_overlaps(self) -> bool:
        return bool(self._together or any(self._outer) or any(self._sources))

    def relatives(self) -> Iterator[tuple[list[Binding], bool]]:
        """Groups of carries that may hand arrays to each other, and whether one array may enter twice."""
        carried = {at for at, each in enumerate(self._bindings) if each.before is not None}
        for group in {frozenset(self._connected(at, carried)) for at in carried}:
            is_repeated = any(self._outer[at] for at in group) or any(map(group.issuperset, self._together))
            yield [self._bindings[at] for at in group], is_repeated

    def record(self, results: Sequence[Any], may_be_skipped: bool) -> None:
        """A result that is its start only if no step ran has no part in what a step did with that start."""
        if self.has_overlaps:
            self._record_starts()
        self._record_results(results, may_be_skipped)
        self._record_starts()

    def _record_starts(self) -> None:
        for at, kept in enumerate(self._kept):
            for start in (owner(self._outside, self._bindings[each].start) for each in self._reaching(at) if kept):
                if start is not None:
                    self._overlaps.add(self._outside, start, kept)

    def _record_results(self, results: Sequence[Any], may_be_skipped: bool) -> None:
        for at, result in enumerate(results):
            if owner(self._outside, result) is None:
                continue
            reaching, members = self._reaching(at), self._connected(at, set(range(len(results))))
            earlier = {source for each in reaching for source in self._sources[each]}
            if may_be_skipped:
                earlier.add(at)
            others = [x for each in reaching for x in self._outer[each]]
            others += [self._bindings[each].start for each in earlier]
            if any(a in members for a, _ in self._together) and any(self._sources[x] - {x} for x in members):
                others += [results[each] for each in members if each < at]  # Later steps hand the shared array on.
            self._overlaps.add(self._outside, result, others)
            self._overlaps.pair(self._outside, result, [results[a] for a, b in self._together if b == at])

    def _memory(self, arrays: Iterable[Any]) -> set[int]:
        return {id(each) for x in arrays for each in self._overlaps.group(self._outside, x)}

    def _reaching(self, at: int) -> set[int]:
        return _closure(at, lambda each: self._sources[each])

    def _connected(self, at: int, among: set[int]) -> set[int]:
        edges = [*self._together, *((a, b) for a, sources in enumerate(self._sources) for b in sources)]
        return _closure(at, lambda each: {other for edge in edges if each in edge for other in edge} & among)


def _are_disjoint_views(heap: Heap, first: Any, second: Any) -> bool:
    whole, steps = owner(heap, first), [view_steps(heap.current(x)) for x in (first, second)]
    return whole is owner(heap, second) and lie_apart(whole, *steps)


def _order(array: Value) -> list[int]:
    """Its axes from the slowest to the fastest. A broadcast one counts as a copy would have it."""
    return np.argsort(np.empty_like(memory_of(array), bool).squeeze().strides, kind="stable").tolist()


def _closure(start: int, step: Callable[[int], set[int]]) -> set[int]:
    found = {start}
    while not (new := set().union(*map(step, found))) <= found:
        found |= new
    return found
