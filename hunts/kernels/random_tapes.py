"""Seeded random tapes over the primitives."""

import numpy as np

from bibun.control.branches import cond
from bibun.control.scan import scan
from bibun.control.while_loops import while_loop
from bibun.ops import elementwise
from bibun.ops.contraction import contract
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.gathering import check_index, gather, scatter
from bibun.ops.primitive import type_of
from bibun.ops.shaping import broadcast, cast, reduce_sum, reshape, transpose
from bibun.ops.windows import Region, Walk, concatenate, place, window
from bibun.tape.tracing import tracing

LENGTHS = [1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 50, 64, 65, 100, 130]
EVEN_LENGTHS = [1, 3, 4, 8, 12, 16, 24, 48, 64]


class Program:
    """Each method applies one kind of primitive to `x`, with other operands that are old values or new inputs."""

    def __init__(self, rng, trace, dtype, control=False):
        self.rng, self.trace, self.dtype, self.control = rng, trace, dtype, control
        self.lengths, self.depth = EVEN_LENGTHS if control and rng.random() < 0.7 else LENGTHS, 0
        self.arrays, self.inputs, self.values = [], [], []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, most=3):
        while np.prod(shape := tuple(self.pick(self.lengths) for _ in range(self.rng.integers(most + 1)))) > 20_000:
            pass
        return shape

    def new(self, array):
        array = np.array(array, order=self.pick("CCCF"))
        self.arrays.append(array)
        self.inputs.append(self.trace.argument(type_of(array)))
        return self.inputs[-1]

    def any(self, shape):
        old = [x for x in self.values if x.shape == shape]
        if old and self.rng.random() < 0.6:
            return self.pick(old)
        array = self.rng.normal(size=shape).astype(self.dtype)
        if self.rng.random() < 0.15:
            return self.pick([array, np.zeros(shape, self.dtype)])
        self.values.append(self.new(array))
        return self.values[-1]

    def unary(self, x):
        return self.pick([np.tanh, np.sin, np.negative, np.abs, elementwise.sigmoid, elementwise.relu])(x)

    def binary(self, x):
        shape = tuple(self.pick([n, n, 1]) for n in x.shape)[self.pick([0, 0, 1]) :]
        return self.pick([np.add, np.subtract, np.multiply, np.maximum])(x, self.any(shape))

    def select(self, x):
        condition = self.new(self.rng.normal(size=x.shape[self.pick([0, 1]) :])) > 0
        return np.where(condition, x, self.any(x.shape))

    def recast(self, x):
        return cast(cast(x, dtype=np.dtype(np.float64)) * 0.5, dtype=np.dtype(self.dtype))

    def reduce(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.5)
        reduction = self.pick([reduce_sum, reduce_sum, reduce_max, reduce_min])
        result = reduction(x, axes=axes, keepdims=self.pick([True, False]))
        return result * (result.size / x.size) ** 0.5 if reduction is reduce_sum else result

    def running(self, x):
        return np.cumsum(x, axis=int(self.rng.integers(x.ndim))) * 0.2 if x.ndim else x

    def product(self, x):
        left = "abcdefgh"[: x.ndim]
        roles = {letter: self.pick(["row", "row", "inner", "inner", "stack"]) for letter in left}
        lengths = dict(zip(left, x.shape, strict=True)) | dict(zip("xy", self.shape(2), strict=False))
        right = "".join(self.rng.permutation([letter for letter in lengths if roles.get(letter) != "row"]))
        out = "".join(self.rng.permutation([letter for letter in lengths if roles.get(letter) != "inner"]))
        if (
            np.prod(list(lengths.values())) > 2e6
            or max(np.prod([lengths[n] for n in each]) for each in (right, out)) > 5e4
        ):
            return x
        result = contract(x, self.any(tuple(lengths[letter] for letter in right)), labels=(left, right, out))
        return result * float(np.prod([lengths[letter] for letter in left if letter not in out])) ** -0.5

    def rearrange(self, x):
        return transpose(x, axes=tuple(map(int, self.rng.permutation(x.ndim))))

    def regroup(self, x):
        first = self.pick([n for n in range(1, 70) if x.size % n == 0])
        return reshape(x, shape=self.pick([(x.size,), (first, x.size // first), (x.size // first, 1, first)]))

    def spread(self, x):
        return broadcast(x, shape=(self.pick([1, 3, 16]), *x.shape)) if x.size < 2000 and x.ndim < 4 else x

    def region(self, shape, sliding):
        start, walks = [], []
        for axis, n in enumerate(shape):
            steps = range(n)[self.pick([0, 0, n // 3]) : self.pick([n, n, n // 2 + 1]) : self.pick([1, 1, 1, 2])]
            steps = steps[:: self.pick([1, 1, 1, -1])]
            start.append(steps[0])
            if sliding and len(steps) > 3 and len(walks) < 3 and self.rng.random() < 0.4:
                walks += [Walk(axis, steps.step, len(steps) - 2), Walk(axis, steps.step, 3)]
            elif self.rng.random() < 0.9:
                walks.append(Walk(axis, steps.step, len(steps)))
        return Region(tuple(start), tuple(walks))

    def cut(self, x):
        return window(x, region=self.region(x.shape, x.size < 5000))

    def paste(self, x):
        add = self.pick([True, False])
        region = self.region(x.shape, add and x.size < 5000)
        base = self.pick([x, x, np.zeros(x.shape, self.dtype)])
        return place(
            base, self.pick([self.any(region.shape), np.tanh(window(x, region=region))]), region=region, add=add
        )

    def stencil(self, x):
        if not x.ndim:
            return x
        axis, result = int(self.rng.integers(x.ndim)), np.zeros(x.shape, self.dtype)
        for _ in range(self.pick([2, 3, 4])):
            start, stop = sorted(map(int, self.rng.choice(x.shape[axis] + 1, 2, replace=False)))
            region = Region.along(x.shape, axis, start, stop - start)
            result = place(result, window(x * x - 1, region=region) * self.any(()), region=region, add=True)
        return result

    def join(self, x):
        if not x.ndim or x.size > 10_000:
            return x
        return concatenate(x, self.any(x.shape), np.sin(x), axis=int(self.rng.integers(x.ndim)))

    def lookup(self, x):
        if not x.ndim or x.size > 3000 or x.ndim > 3:
            return x
        index = self.new(self.rng.integers(-len(x), len(x), self.pick([(), (5,), (19,), (3, 2)])))
        index = check_index(index, size=len(x), wrap=True, message="{index}")
        if self.rng.random() < 0.5:
            return gather(x, index)
        return scatter(x, index, self.any(index.shape + x.shape[1:]), add=self.pick([True, False]))

    def shifted(self, x):
        """A region of `x`, and the operands and parameters that shift it along some axes."""
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.6) or (0,)
        room = [self.pick([1, -(-n // 2)]) if axis in axes else n for axis, n in enumerate(x.shape)]
        sizes = [x.shape[axis] - room[axis] + 1 for axis in axes]
        indices = [self.new(self.rng.integers(-size, size)) for size in sizes]
        shifts = [check_index(i, size=n, wrap=True, message="{index}") for i, n in zip(indices, sizes, strict=True)]
        return shifts, {"region": self.region(room, sliding=False), "axes": axes}

    def shifted_part(self, x):
        if not x.ndim:
            return x
        shifts, where = self.shifted(x)
        part = dynamic_slice(x, *shifts, **where)
        if self.rng.random() < 0.3:
            return part
        self.values.append(part)
        changed = self.pick([self.unary, self.binary, self.paste, lambda part: self.any(part.shape)])(part)
        return dynamic_update_slice(x, changed, *shifts, add=self.pick([True, False, False]), **where)

    def call_back(self, x):
        return self.pick([np.sort, lambda x: np.ldexp(x, -1)])(x) if x.ndim else np.ldexp(x, -1)

    def integers(self, x):
        whole = self.new(self.rng.integers(-9, 9, x.shape).astype(self.pick([np.int8, np.int32, np.int64])))
        whole = np.cumsum(whole * whole // 3, axis=0) % 5 if x.ndim else whole % 5
        return x + (whole - np.max(whole) + np.sum(whole > 2) % 3).astype(self.dtype)

    def subtape(self, kinds, operands, finish):
        """A random tape of values of these types and of `operands`, to which it adds the inputs that it needs."""
        with tracing() as trace:
            inner = Program(self.rng, trace, self.dtype, control=True)
            inner.lengths, inner.depth = self.lengths, self.depth + 1
            given = [trace.argument(kind) for kind in (*kinds, *map(type_of, operands))]
            inner.values = [x for x in given[::-1] if x.dtype == self.dtype]
            inner.extend(self.rng.integers(4))
            tape = trace.finish(finish(inner, *given[: len(kinds)]))
        operands += map(self.new, inner.arrays)
        return tape

    def successor(self, x):
        like = self.pick([each for each in self.values if each.shape == x.shape][-2:])
        return self.pick([like, np.tanh(like + np.mean(self.values[-1])), np.tanh(like) * 0.5 + self.any(x.shape)])

    def scan(self, x):
        if not x.ndim or x.size > 5000:
            return x

        def finish(inner, first, second, row):
            new, last = inner.successor(first), inner.values[-1]
            carries = inner.pick([(new, first), (second, new), (new, second)])
            return [*carries, last if last.size < 5000 and last.ndim < 4 else row]

        given, operands = [x[0], self.any(x.shape[1:]), x[:5]], self.values[-2:]
        body = self.subtape([type_of(x[0])] * 3, operands, finish)
        options = {"carried": 2, "scanned": 1, "length": len(given[2]), "reverse": self.pick([True, False])}
        self.values += scan(*given, *operands, body=body, **options)
        return self.pick(self.values[-3:])

    def repeat(self, x):
        given, operands = [x, self.new(self.rng.integers(4))], self.values[-2:]
        body = self.subtape([*map(type_of, given)], operands, lambda inner, x, left: [inner.successor(x), left - 1])
        with tracing() as trace:
            test = trace.finish([[trace.argument(kind) for kind in body.input_types][1] > 0])
        return while_loop(*given, *operands, test=test, body=body, carried=2)[0]

    def branch(self, x):
        operands = self.values[-2:]
        one, other = (self.subtape([type_of(x)], operands, lambda inner, x: [inner.successor(x)]) for _ in range(2))
        with tracing() as trace:
            one = trace.finish(one.replay([trace.argument(kind) for kind in other.input_types][: len(one.inputs)]))
        return cond(self.new(self.rng.normal()) > 0, x, *operands, when_true=one, when_false=other)[0]

    def grow(self, steps):
        self.values.append(self.new(self.rng.normal(size=self.shape()).astype(self.dtype)))
        self.extend(steps)

    def extend(self, steps):
        kinds = [self.unary, self.binary, self.binary, self.binary, self.select, self.recast, self.reduce, self.reduce]
        kinds += [self.product, self.product, self.rearrange, self.regroup, self.spread, self.cut, self.paste]
        kinds += [
            self.stencil,
            self.join,
            self.lookup,
            self.shifted_part,
            self.shifted_part,
            self.running,
            self.call_back,
        ]
        if self.control and self.depth < 2:
            kinds += [self.integers, self.scan, self.scan, self.scan, self.repeat, self.branch]
        for _ in range(steps):
            result = self.pick(kinds)(self.pick([self.values[-1]] * 2 + [self.pick(self.values)]))
            if not isinstance(result, np.ndarray | np.generic):
                self.values.append(result)


def random_program(seed, control=False):
    """A tape, its inputs, which of them its outputs overwrite, and the tolerance for its rounding."""
    rng = np.random.default_rng(seed)
    dtype = [np.float32, np.float64][seed % 2]
    with tracing() as trace:
        program = Program(rng, trace, dtype, control)
        program.grow(rng.integers(1, 14))
        outputs = [program.values[-1], *(program.pick(program.values) for _ in range(rng.integers(3)))]
        writes = {}
        for position, output in enumerate(outputs):
            free = [
                n for n, x in enumerate(program.inputs) if type_of(x) == type_of(output) and n not in writes.values()
            ]
            if free and rng.random() < 0.7:
                writes[position] = program.pick(free)
        tape = trace.finish(outputs)
    return tape, program.arrays, writes, 1e-4 if dtype == np.float32 else 1e-12
