"""Every form of nest, in every dtype, instruction set and number of threads, at the lengths where loops end."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import numpy as np

from bibun.backends.cpu import regions
from bibun.lowering import arena
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare, machines, short_as_long, small_as_large
from hunts.kernels.extents import check_extents
from hunts.kernels.forms import FORMS
from hunts.kernels.loop_gradients import MODES, check_loop_gradients
from hunts.kernels.random_loops import random_loops
from hunts.kernels.random_tapes import random_program

LAYOUTS = {
    "C": lambda x: x,
    "F": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "spaced": lambda x: np.stack([x, x], -1)[..., 0],
}


class Case(NamedTuple):
    form: str
    dtype: str
    instruction_set: str
    threads: int
    lengths: dict[str, int]
    layout: str
    seed: int

    def check(self):
        """Returns the `Executable`."""
        form, rng, arrays = FORMS[self.form], np.random.default_rng(self.seed), []
        for letters in form.shapes.split():
            shape = [self.lengths.get(letter) or int(letter) for letter in letters.removeprefix("@")]
            if letters.startswith("@"):
                array = rng.integers(-self.lengths["m"], self.lengths["m"], shape)
                array[0], array[-1] = 0, -1  # The two ends, beside the guard pages.
            else:
                array = rng.integers(*(0, 2) if self.dtype == "bool" else (-3, 4), shape).astype(self.dtype)
            arrays.append(LAYOUTS[self.layout](array))
        tape, _ = record(form.function, list(map(type_of, arrays)))
        tolerance = 0 if form.exact else 200 * np.finfo(self.dtype).eps
        # Half of the cases write each result over the input at its position, where it fits.
        pairs = zip(tape.output_types, tape.input_types, strict=False)
        writes = {n: n for n, (result, given) in enumerate(pairs) if result == given and self.seed % 2}
        return _compare_guarded(self, tape, arrays, writes, tolerance)


class RandomCase(NamedTuple):
    instruction_set: str
    threads: int
    seed: int
    form: str = "random tape"

    def check(self):
        cached = [arena.CACHED, 0, 1024][self.seed // 6 % 3]  # Above this size, unlike buffers share memory.
        with mock.patch.object(arena, "CACHED", cached), mock.patch.object(regions, "CACHED", cached):
            if self.form == "gradients of loops":
                return check_loop_gradients(self.seed, list(MODES)[self.seed % len(MODES)])
            if self.form == "run-time extents":
                return check_extents(self.seed, machine=machines()[self.instruction_set], threads=self.threads)
            if self.form == "random loops":
                return _compare_guarded(self, *random_loops(self.seed))
            return _compare_guarded(self, *random_program(self.seed, control=self.seed % 5 < 2))


def _compare_guarded(case, *program):
    loops = short_as_long() if case.seed % 7 < 5 else contextlib.nullcontext()
    with loops, small_as_large() if case.threads > 1 else contextlib.nullcontext():
        return compare(*program, every_buffer=True, machine=machines()[case.instruction_set], threads=case.threads)


def cases(seed):
    """Endless rounds. Each has every combination once, in a random order, at the next lengths from its decks."""
    rng, decks, available = np.random.default_rng(seed), {}, machines()

    def deal(key, cards):
        """No card comes again until all have been dealt."""
        if not decks.get(key):
            decks[key] = rng.permutation(cards).tolist()
        return decks[key].pop()

    combinations = [
        (name, dtype, instruction_set, threads)
        for name, form in FORMS.items()
        for dtype, instruction_set, threads in itertools.product(form.dtypes, available, (1, 2))
    ]
    while True:
        for count, position in enumerate(rng.permutation(len(combinations))):
            name, dtype, instruction_set, threads = combinations[position]
            lanes = available[instruction_set].vector_bytes // max(4, np.dtype(dtype).itemsize)
            lengths = {}
            for letter in dict.fromkeys(filter(str.isalpha, FORMS[name].shapes)):
                if letter in "rb":
                    lengths[letter] = deal((name, letter), range(1, 18 if letter == "r" else 5))
                    continue
                multiples = [1024, 2048, 4096] if letter == "L" else [0.5, 1, 2, 3, 4, 6, 8]
                multiple, extra = deal((name, letter), list(itertools.product(multiples, (-1, 0, 1))))
                lengths[letter] = max(1, int(multiple * (1 if letter == "L" else lanes) + extra))
            layout = deal(name, ["C", "C", "C", *LAYOUTS])
            yield Case(name, dtype, instruction_set, threads, lengths, layout, int(rng.integers(1 << 30)))
            if count % 12 == 0:
                yield RandomCase(instruction_set, threads, int(rng.integers(1 << 30)))
            if count % 24 == 6:
                yield RandomCase(instruction_set, threads, int(rng.integers(1 << 30)), "random loops")
            if count % 24 == 15:
                yield RandomCase(instruction_set, threads, int(rng.integers(1 << 30)), "run-time extents")
            if count % 48 == 18:
                yield RandomCase(instruction_set, threads, int(rng.integers(1 << 30)), "gradients of loops")


def counts_of(case):
    """Check a case, and say what its program held."""
    linked = case.check().linked
    return {"steps": len(linked.positions), "sharded over threads": bool(linked.forks)}
