"""Seeded random tapes of nested loops and branches that read and write parts of arrays, as people's loops do."""

import numpy as np

from bibun.control.branches import cond
from bibun.control.scan import scan
from bibun.control.while_loops import while_loop
from bibun.ops.elementwise import reorderable_add
from bibun.ops.primitive import snapshot, type_of
from bibun.tape.tracing import record

_DEEPEST = 3


class Writer:
    """Writes statements over a state: square matrices, then one number. `counters` are the open loops' integers."""

    def __init__(self, rng, size):
        self.rng, self.size = rng, size

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def index(self, counters):
        """In range, as each counter is in `range(size)`."""
        i, j = self.pick(counters), self.pick(counters)
        fixed = int(self.rng.integers(-self.size, self.size))
        return self.pick([i, i, i, i - 1, -i, self.size - 1 - i, (i + j + 1) % self.size, fixed])

    def key(self, counters, ndim):
        """An index that gives `size - 1` elements along each of `ndim` axes."""
        slices = [self.pick([slice(1, None), slice(None, -1), slice(None, 0, -1)]) for _ in range(ndim)]
        return tuple(slices + [self.index(counters) for _ in range(2 - ndim)])[:: self.pick([1, 1, -1])]

    def value(self, state, counters, ndim):
        def read():
            return self.pick(state[:-1])[self.key(counters, self.pick([ndim, ndim, 0]))]

        forms = [read, lambda: read() * 0.5 - read() * 0.25, lambda: np.sin(read() + state[-1])]
        forms += [lambda: np.tanh(read()) * np.mean(self.pick(state[:-1])[self.key(counters, 1)] ** 2 > 0.3)]
        return self.pick(forms)()

    def write(self, state, counters, depth):
        ndim = self.pick([0, 0, 0, 1, 1, 2])
        array, key, value = self.pick(state[:-1]), self.key(counters, ndim), self.value(state, counters, ndim)
        array = self.pick([array, array, array, array.T])
        array[key] = self.pick([value, array[key] + value * 0.25])

    def write_through_row(self, state, counters, depth):
        row = self.pick(state[:-1])[self.index(counters)]
        row[self.index(counters)] += self.value(state, counters, 0) * 0.25

    def swap_parts(self, state, counters, depth):
        ndim, array = self.pick([0, 1]), self.pick(state[:-1])
        one, other = self.key(counters, ndim), self.key(counters, ndim)
        kept = array[one].copy()
        array[one] = array[other]
        array[other] = kept

    def swap_arrays(self, state, counters, depth):
        state[:-1] = [state[at] for at in self.rng.permutation(len(state) - 1)]

    def replace(self, state, counters, depth):
        one, other = (self.pick(state[:-1]) for _ in range(2))
        state[self.rng.integers(len(state) - 1)] = self.pick([one.copy(), np.sin(one + other), one.T * 0.5])

    def accumulate(self, state, counters, depth):
        state[-1] = reorderable_add(state[-1] * self.pick([1, 0.5]), self.value(state, counters, 0) * 0.25)

    def sum_into_element(self, state, counters, depth):
        """A loop that only reads the other arrays."""
        at, key = self.rng.integers(len(state) - 1), self.key(counters, 0)

        def body(array, total, counter):
            others = [counter.recorder.lift(x) for x in state[:-1]]
            term = self.value([*others, self.pick([total, counter * 0.5])], [*counters, counter, counter], 0)
            array[key] = self.pick([array[key] + np.cos(term), array[key] * 0.5 + term])
            return [array, self.pick([total * 0.5 + 1, total + np.tanh(term)]), counter + 1]

        state[at], state[-1] = self.repeat(body, [state[at], state[-1]], counters)

    def nested(self, state, counters, depth, counted):
        """A tape of statements over some of the state, which it returns, reading the rest; and which those are."""
        chosen = [at for at in range(len(state)) if self.rng.random() < 0.75]

        def body(*given):
            inner = [given[chosen.index(at)] if at in chosen else snapshot(x) for at, x in enumerate(state)]
            inner = [x if at in chosen else given[-1].recorder.lift(x) for at, x in enumerate(inner)]
            self.statements(inner, [*counters, *[given[-1] * 1] * 3 * counted], depth + 1)
            return [*(inner[at] for at in chosen), given[-1] + 1]

        return body, chosen

    def loop(self, state, counters, depth):
        body, chosen = self.nested(state, counters, depth, counted=True)
        for at, result in zip(chosen, self.repeat(body, [state[at] for at in chosen], counters), strict=True):
            state[at] = result

    def repeat(self, body, starts, counters):
        """Run a body, which also carries a counter, in one kind of loop or the other."""
        carries = [*starts, np.int64(0)]
        tape, constants = record(body, list(map(type_of, carries)))
        if self.rng.random() < 0.5:
            length = min(self.size, self.pick([0, 1, 2, 3, 4, 5, 7]))
            results = scan(
                *carries, *constants, body=tape, carried=len(carries), scanned=0, length=length, reverse=False
            )
        else:
            constants = [*constants, np.minimum(self.pick(counters), 5)]
            kinds = list(map(type_of, carries + constants))
            padded, _ = record(lambda *given: tape.replay(given[:-1]), kinds)
            test, _ = record(lambda *given: [given[len(starts)] < given[-1]], kinds)
            results = while_loop(*carries, *constants, test=test, body=padded, carried=len(carries))
        return results[:-1]

    def branch(self, state, counters, depth):
        body, chosen = self.nested(state, counters, depth, counted=False)
        given = [*(state[at] for at in chosen), counters[0]]
        (one, first), (other, second) = (
            record(side, list(map(type_of, given))) for side in (body, self.pick([body, lambda *same: same]))
        )
        kinds, count = list(map(type_of, given + first + second)), len(given + first)
        one, _ = record(lambda *every: one.replay(every[:count]), kinds)
        other, _ = record(lambda *every: other.replay(every[: len(given)] + every[count:]), kinds)
        results = cond(sum(counters) % 2 == self.pick([0, 1]), *given, *first, *second, when_true=one, when_false=other)
        for at, result in zip(chosen, results, strict=False):
            state[at] = result

    def statements(self, state, counters, depth):
        kinds = [self.write] * 4 + [self.write_through_row, self.swap_parts, self.swap_arrays, self.replace]
        kinds += [self.accumulate, self.sum_into_element] + [self.loop, self.loop, self.branch] * (_DEEPEST - depth)
        for _ in range(self.rng.integers(1, 4)):
            self.pick(kinds)(state, counters, depth)


def random_loops(seed):
    """A tape, its inputs, which of them its outputs overwrite, and the tolerance for its rounding."""
    rng = np.random.default_rng(seed)
    writer = Writer(rng, size=int(rng.choice([2, 3, 5, 6, 9, 17, 34])))
    shapes = [(writer.size, writer.size)] * rng.integers(1, 4) + [()]
    arrays = [np.array(rng.normal(size=shape), order=writer.pick("CCF")) for shape in shapes]
    arrays.append(np.array(rng.integers(writer.size)))

    def function(*given):
        state, counters = [x.copy() for x in given[:-1]], [given[-1] * 1]
        writer.loop(state, counters, 0)
        writer.statements(state, counters, 1)
        return state

    tape, _ = record(function, list(map(type_of, arrays)))
    return tape, arrays, {at: at for at in range(len(shapes)) if rng.random() < 0.5}, 1e-11
