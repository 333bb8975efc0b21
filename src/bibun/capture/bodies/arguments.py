"""The arguments of a body's trace: what the job passes in, and a stand-in for each outer array that the code uses."""

import functools
from collections.abc import Sequence

import numpy as np

from bibun.autodiff.nesting import layout_of
from bibun.capture.bodies.identities import identify
from bibun.capture.bodies.jobs import Job
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.forms import Form, answer_as_eager
from bibun.capture.heap.unions import TAG, Union, mark
from bibun.ops.primitive import ArrayType, Value, Wrapper
from bibun.ops.views import memory_of
from bibun.tape.tracing import Trace, Traced


class Arguments:
    """The declared ones are the job's carries, a row of each of its arrays, and then the values in the held slots."""

    def __init__(
        self, trace: Trace, job: Job, carry_forms: list[Form], slot_forms: list[Form], slot_starts: Sequence[Value]
    ) -> None:
        rows = [Form.of(x)._replace(type=ArrayType(x.shape[1:], x.dtype), scalar=x.ndim == 1) for x in job.arrays]
        self._trace, self._forms = trace, [*carry_forms, *rows, *slot_forms]
        self._declared = declared = [trace.argument(form.strong) for form in self._forms]
        count, self._first_slot = len(carry_forms), len(carry_forms) + len(rows)
        self.carries, self.rows = declared[:count], declared[count : self._first_slot]
        self.slots = declared[self._first_slot :]
        self.given = dict(zip([x.index for x in declared], [*job.carries, *job.arrays], strict=False))
        """By its node, the outer value that an argument stands for."""
        if not job.is_loop:  # What a branch carries is what lay in front of it.
            for x, start in zip(self.slots, slot_starts, strict=True):
                if Form.of(start).scalar:
                    trace.inherit_interval(x.index, start)
        answer_as_eager(trace, self.given, [x.index for x in self.carries])
        trace.layouts.given |= {index: functools.partial(layout_of, x) for index, x in self.given.items()}
        self.tags = {at: trace.argument(TAG) for at, form in enumerate(self._forms) if form.is_union}
        self.identities: dict[int, Traced] = {}
        """By position among the declared ones, as the tags are."""
        self.outer: dict[int, Value] = {}
        """By id, the arrays from outside that the code has used."""
        self.entries: dict[int, Traced] = {}
        """By the same ids, their arguments."""
        self.read_by_python: set[int] = set()
        self._stand_ins: list[Traced] = []  # Their layouts are kept by id, so they must stay alive.

    def add_identities(self, carries: Sequence[int], slots: Sequence[int]) -> None:
        """For those at these positions."""
        self.identities = {at: self._trace.argument(TAG) for at in (*carries, *(self._first_slot + at for at in slots))}

    def dressed(self, heap: BodyHeap, under: bool) -> list[Value]:
        """New objects for the declared ones, for one call of the user's code."""
        values = [form.dress(x, as_variable=under) for form, x in zip(self._forms, self._declared, strict=True)]
        for at, tag in self.tags.items():
            mark(values[at], Union(self._forms[at].kinds, tag))
        for at, identity in self.identities.items():
            identify(heap, values[at], identity)
        return values

    def stand_in(self, array: Value) -> Traced:
        trace, form = self._trace, Form.of(array)
        if (key := id(array)) not in self.entries:
            self.outer[key], self.entries[key] = array, (entry := trace.argument(form.strong))
            if form.scalar:  # Any other may be written into.
                trace.inherit_interval(entry.index, array)
            self.given[entry.index], trace.layouts.given[entry.index] = array, functools.partial(layout_of, array)
            trace.sources[entry.index] = functools.partial(_contents, array, self.read_by_python)
        self._stand_ins.append(twin := form.dress(self.entries[key], as_variable=False))
        trace.layouts.of_twins[id(twin)] = functools.partial(memory_of, array)
        return twin


def _contents(x: Value, read: set[int]) -> np.ndarray | None:
    """Python may read a captured array in a body wherever it may outside."""
    read.add(id(x))
    return x.recorder.contents(x.index) if isinstance(x, Traced) else None if isinstance(x, Wrapper) else x.copy()
