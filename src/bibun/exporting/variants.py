"""Finds which first axes can stay free, and traces the function again at the lengths where it does something else.

A trace holds under conditions on its lengths, such as that one is not 1 and so does not broadcast. The file tests them.
"""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.pure import record_pure
from bibun.control.padding import specialized
from bibun.exporting.preparing import prepared
from bibun.exporting.signature import Signature
from bibun.ops.primitive import Shape
from bibun.ops.sizes import COINCIDENCE, Lengths, NeedsSize, Size
from bibun.tape.fingerprint import fingerprint
from bibun.tape.tape import Tape
from bibun.tape.tracing import CompileError

Groups = list[tuple[int, ...]]
"""The positions of the inputs that share each free length."""

_FACTORS = (7, 11)
"""An example's length may happen to be that of another axis. Its multiples still divide as it does."""
_NEAR = 16
_FAR = (100, 10_000)
"""A condition that is not linear changes at a length that is not worked out."""
_MOST_SHARING = 4
"""Of this many inputs with one length, every subset is tried."""
_MOST_VARIANTS = 6
_MOST_TRACES = 40
_MOST_BYTES = 2**30
_LONGEST = 2**62


class Domain(NamedTuple):
    """The lengths for which one trace holds."""

    fixed: dict[int, int]
    """By group, the lengths that are numbers in it. The others are its unknowns."""
    lengths: Lengths

    def free(self, point: Sequence[Any]) -> list[Any]:
        return [n for at, n in enumerate(point) if at not in self.fixed]

    def holds(self, point: Shape) -> bool:
        return all(point[at] == n for at, n in self.fixed.items()) and self.lengths.hold(self.free(point))


class Variant(NamedTuple):
    tape: Tape
    state: list[tuple[str, Any]]
    names: list[str]
    domains: list[Domain]
    """First that of the tape's own sizes, and then those of other traces that came out the same."""

    def holds(self, point: Shape) -> bool:
        return any(domain.holds(point) for domain in self.domains)


def _turns(domains: list[Domain]) -> set[int]:
    """The lengths at which a linear condition, or a quotient, may come out otherwise than at the one before."""
    conditions = [terms for domain in domains for terms, _ in domain.lengths.conditions]
    roots = {-terms[-1][1] // terms[0][1] for terms in conditions if not terms[-1][0]}
    roots.update(n for domain in domains for n in domain.fixed.values())
    quotients = [each for domain in domains for each in domain.lengths.quotients if each]
    roots.update(abs(divisor[-1][1]) for _, divisor in quotients)
    return {n for root in roots for n in (root, root + 1) if 0 < n <= _LONGEST}


def intervals_of(domains: list[Domain]) -> list[tuple[int, int]] | None:
    """The first and the last length of each run that they cover, if there is one axis and all conditions are linear."""
    for fixed, lengths in domains:
        if len(fixed) + len(lengths.values) != 1 or any(len(terms[0][0]) > 1 for terms, _ in lengths.conditions):
            return None
    runs: list[tuple[int, int]] = []
    for low, end in itertools.pairwise(sorted({1, *_turns(domains), _LONGEST + 1})):
        if any(domain.holds((low,)) for domain in domains):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == low - 1 else low, end - 1))
    return runs or None


def trace_variants(signature: Signature) -> tuple[Groups, list[Variant]]:
    """The first variant is the usual one."""
    groups, first = _free_axes(signature)
    variants, example = [first], tuple(len(signature.arrays[group[0]]) for group in groups)
    left_out = []
    for point in itertools.islice(_uncovered(signature, groups, example, variants), _MOST_TRACES):
        try:
            found = _trace_at(signature, groups, point)
        except Exception as error:  # The file raises too for these lengths.
            if point == example:
                raise
            left_out += [point] * isinstance(error, CompileError)
            continue
        if same := [each for each in variants if _is_same(each, found, point)]:
            same[0].domains.extend(found.domains)
        elif len(variants) < _MOST_VARIANTS and _interface(found) == _interface(first):
            variants.append(found)
        elif point == example:
            _warn(f"the first axes are fixed in the file, as {signature.name} returns other types at other lengths.")
            return [], [_trace(signature, [], (), {})]
        else:
            left_out.append(point)
    if left_out:
        _warn(
            f"the file raises an error where the free axes have the lengths {left_out[0]}, and maybe others, as "
            f"{signature.name} does something else there. Export it again with such examples if you need them."
        )
    return groups, variants


def _uncovered(signature: Signature, groups: Groups, example: Shape, variants: list[Variant]) -> Iterator[Shape]:
    """Lengths for which no variant holds yet: the examples', short and long ones, and where a condition changes."""
    start, tried = variants[0].domains[0].lengths.first, set()
    while True:
        turns = _turns([domain for each in variants for domain in each.domains])
        lengths = sorted({*range(1, _NEAR), *_FAR, *start, *turns})
        along = [_moved(start, axis, n) for n in lengths for axis in range(len(start))]
        for point in (example, (1,) * len(start), *along, *((n,) * len(start) for n in lengths)):
            if point not in tried:
                tried.add(point)
                if _fits_in_memory(signature, groups, point) and not any(each.holds(point) for each in variants):
                    yield point
                    break
        else:
            return


def _free_axes(signature: Signature) -> tuple[Groups, Variant]:
    """Inputs share a length, or keep the example's, only if the function cannot be traced otherwise."""
    alike: dict[int, list[int]] = {}
    notes = []
    for at, array in enumerate(signature.arrays):
        if array.ndim and len(array):
            alike.setdefault(len(array), []).append(at)
        elif array.ndim:
            notes.append(f"the first axis of {signature.names[at]} is fixed in the file, as its example is empty.")
    groups: Groups = []
    found = None
    for length, members in alike.items():
        start, reasons = found.domains[0].lengths.first if found else (), dict[tuple[int, ...], str]()
        for more in _sharings(members):
            if (better := _with_free(signature, groups, start, more, reasons)) is not None:
                groups, found = groups + more, better
                break
        else:
            others = (length + 1, 2 * length)
            for group in (each for each in reasons if any(_takes(signature, each, n) for n in others)):
                names = ", ".join(signature.names[at] for at in group)
                notes.append(f"the first axis of {names} is fixed in the file, as {reasons[group]}.")
                break
    found = found or _trace(signature, [], (), {})
    for note in notes:
        _warn(note)
    return groups, found


def _takes(signature: Signature, group: tuple[int, ...], length: int) -> bool:
    """Whether the function accepts another length at all. If not, a fixed axis is no news."""
    try:
        _trace(signature, [group], (length,), {0: length})
    except Exception:
        return False
    return True


def _sharings(members: list[int]) -> Iterator[Groups]:
    """The freest first."""
    if len(members) > 1:
        yield [(at,) for at in members]
    for count in range(len(members), 0, -1):
        if len(members) <= _MOST_SHARING or count in (1, len(members)):
            yield from ([subset] for subset in itertools.combinations(members, count))


def _with_free(
    signature: Signature, groups: Groups, start: Shape, more: Groups, reasons: dict[tuple[int, ...], str]
) -> Variant | None:
    length = len(signature.arrays[more[0][0]])
    for factor in (1, *_FACTORS):
        point = (*start, *(length * (factor + 2 * at) for at in range(len(more))))
        if 1 in point or len(set(point)) < len(point):
            continue
        try:
            found = _trace(signature, groups + more, point, {})
        except NeedsSize as error:
            reason = str(error)
        except Exception as error:  # It may reject these lengths, or fail with the examples' too.
            reason = f"a trace with a free length failed ({error})"
        else:
            if all(_is_open(found, point, axis) for axis in range(len(point))):
                return found
            reason = "the code depends on the exact length, as an unrolled loop does"
        if len(more) == 1 and reasons.get(more[0], COINCIDENCE) == COINCIDENCE:
            reasons[more[0]] = reason
    return None


def _is_open(variant: Variant, point: Shape, axis: int) -> bool:
    near = {*range(max(point[axis] - _NEAR, 2), point[axis] + _NEAR), 2 * point[axis]} - {point[axis]}
    return any(variant.holds(_moved(point, axis, n)) for n in near)


def _moved(point: Shape, axis: int, length: int) -> Shape:
    return (*point[:axis], length, *point[axis + 1 :])


def _fits_in_memory(signature: Signature, groups: Groups, point: Shape) -> bool:
    """The examples of a trace are real arrays, though nothing touches their memory."""
    pairs = [(n, signature.arrays[at]) for group, n in zip(groups, point, strict=True) for at in group]
    return all(n <= len(x) or n * x.itemsize * math.prod(x.shape[1:]) <= _MOST_BYTES for n, x in pairs)


def _trace_at(signature: Signature, groups: Groups, point: Shape) -> Variant:
    """With as many free lengths as it can have."""
    ones = {at: n for at, n in enumerate(point) if n <= 1}
    for fixed in (ones, *(ones | {at: n} for at, n in enumerate(point) if at not in ones)):
        if len(fixed) < len(point):
            try:
                return _trace(signature, groups, point, fixed)
            except NeedsSize:
                continue
    return _trace(signature, groups, point, dict(enumerate(point)))


def _trace(signature: Signature, groups: Groups, point: Shape, fixed: dict[int, int]) -> Variant:
    arrays = list(signature.arrays)
    for group, length in zip(groups, point, strict=True):
        for at in group:
            if length != len(arrays[at]):
                arrays[at] = np.zeros((length, *arrays[at].shape[1:]), arrays[at].dtype)
    free = [group for at, group in enumerate(groups) if at not in fixed]
    tape, state, names, lengths = record_pure(signature.call, arrays, free)
    tape = prepared(tape)
    if lengths.failure is not None:
        raise NeedsSize(lengths.failure)
    lengths.is_open = False  # From here on, nothing may depend on the lengths that it was traced with.
    return Variant(tape, state, names, [Domain(fixed, lengths)])


def _interface(variant: Variant) -> Any:
    return variant.names, [(kind.ndim, kind.dtype) for kind in variant.tape.output_types]


def _is_same(general: Variant, special: Variant, point: Shape) -> bool:
    """Whether `general` does what `special` does, for all the lengths for which that one holds."""
    (ours, *_), (theirs,) = general.domains, special.domains
    states = [[id(x) if isinstance(x, np.ndarray) else repr(x) for _, x in each.state] for each in (general, special)]
    if states[0] != states[1] or general.names != special.names:
        return False
    if ours.fixed == theirs.fixed:
        prints = [_without_sizes(fingerprint(each.tape)) for each in (general, special)]
        return ours.lengths.quotients == theirs.lengths.quotients and prints[0] == prints[1]
    if theirs.free(point) or not ours.fixed.items() <= theirs.fixed.items():
        return False
    try:
        tape = prepared(specialized(general.tape, ours.lengths.unknowns(ours.free(point))))
    except (ArithmeticError, ValueError, IndexError):  # Its shapes make no sense at these lengths.
        return False
    return fingerprint(tape) == fingerprint(prepared(special.tape))


def _without_sizes(value: Any) -> Any:
    """Those of two traces cannot be compared, but their polynomials can."""
    if type(value) is Size:
        return {"size": value.terms}
    return [*map(_without_sizes, value)] if isinstance(value, tuple | list) else value


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
