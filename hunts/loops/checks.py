"""Runs one program eagerly and compiled: its results, what it writes and raises, and its derivatives."""

import copy
import itertools
import math
import sys
import traceback
import warnings

import numpy as np

import bibun as bb
from bibun.trees import flatten
from hunts.loops.writing import SIZE, write
from hunts.programs.checks import Verdict

_CALLS = 3
_MOST_LINES = 2500


class DifferenceError(Exception):
    pass


def arguments(random):
    a, b, m = (random.uniform(-1, 1, shape) for shape in (SIZE, SIZE, (SIZE, SIZE)))
    numbers = random.integers(0, SIZE, SIZE), int(random.choice([0, 1, 9, SIZE])), float(random.uniform(-1, 1))
    return [a, b, m, *numbers, random.uniform(-1, 1, (SIZE, 2)).tolist(), [random.uniform(-1, 1, SIZE) for _ in a]]


def outcome(function, given):
    """What it returns and leaves in its arguments, or what it raises."""
    given = copy.deepcopy(given)
    try:
        return [*function(*given), *given]
    except (ArithmeticError, AssertionError, IndexError, NameError, ValueError) as error:
        return error


def compare(found, wanted, what):
    if isinstance(found, Exception) or isinstance(wanted, Exception):
        # Which of two faults in one statement is reported is not promised.
        if isinstance(found, Exception) != isinstance(wanted, Exception) or (
            type(found) is type(wanted) is AssertionError and found.args != wanted.args
        ):
            raise DifferenceError(f"{what} gives {found!r:.300} for {wanted!r:.300}")
        return
    (found, structure), (wanted, expected) = flatten(found), flatten(wanted)
    if structure != expected:
        raise DifferenceError(f"{what} gives {structure} for {expected}")
    for at, (x, y) in enumerate(zip(found, wanted, strict=True)):
        is_alike = np.shape(x) == np.shape(y) and np.asarray(x).dtype.kind == np.asarray(y).dtype.kind
        is_alike &= what != "values" or type(x) is type(y)
        is_long = np.asarray(y).dtype == object  # An integer of over 64 bits.
        if not (is_alike and (np.array_equal(x, y) if is_long else np.allclose(x, y, 1e-7, 1e-9, equal_nan=True))):
            raise DifferenceError(f"{what} gives {x!r} for {y!r}, at position {at}")
    if what == "values" and (ours := _overlapping(found)) != (theirs := _overlapping(wanted)):
        raise DifferenceError(f"the arrays at {sorted(ours ^ theirs)} share memory in only one of the runs")


def _overlapping(leaves):
    arrays = [(at, x) for at, x in enumerate(leaves) if isinstance(x, np.ndarray)]
    return {(i, j) for (i, x), (j, y) in itertools.combinations(arrays, 2) if np.shares_memory(x, y)}


def modes(run):
    """By name, functions that must give the same whether they are compiled or not."""

    def loss(a, b, m, k, n, r, grid, rows):
        results = run(a * 1, b * 1, m * 1, k, n, r, [list(each) for each in grid], [each + 0 * a for each in rows])
        return sum(np.sum(np.sin(1.0 * each)) for each in flatten(results)[0] if each is not None)

    def gradient(*given):
        return bb.grad(loss, (0, 1, 2))(*given)

    def tangent(a, *others):
        return bb.jvp(lambda a: loss(a, *others), (a,), (np.cos(a),))

    def second(a, *others):
        return [bb.grad(lambda a: np.sum(np.sin(bb.grad(loss)(a, *others))))(a)]

    def backward(a, b, m, *others):
        leaves = [bb.Variable(each) for each in (a, b, m)]
        (loss(*leaves, *others) + sum(0 * leaf.sum() for leaf in leaves)).backward()
        return [leaf.grad.data for leaf in leaves]

    def batch(a, b, m, *others):
        return [bb.vmap(lambda a, b: loss(a, b, m, *others))(np.stack([a, b]), np.stack([b, a]))]

    def each_in_turn(a, b, m, *others):
        return [np.array([loss(a, b, m, *others), loss(b, a, m, *others)])]

    pairs = {"gradient": gradient, "tangent": tangent, "second": second}
    return {name: (each, each) for name, each in pairs.items()} | {
        "backward": (backward, gradient),
        "batch": (batch, each_in_turn),
    }


def _how(compiled):
    path = compiled.last_path
    return "cut" if len(path) > 1 else "unrolled" if any(each.structure.unrolled for each in path) else "native"


def _check(name, function, oracle, calls):
    compiled = bb.compile(function)
    for given in calls:
        try:
            wanted = outcome(oracle, given)
        except TypeError:
            return f"{name}: not eagerly either"
        try:
            compare(outcome(compiled, given), wanted, name)
        except TypeError as error:
            if isinstance(error, bb.CompileError) or name == "batch":
                return f"{name}: refused"
            raise
    return f"{name}: {'raises' if isinstance(wanted, Exception) else _how(compiled)}"


def _is_short(run, given):
    """A long program that has to be unrolled would take minutes to trace."""
    lines = itertools.count()

    def count(frame, event, argument):
        if next(lines) > _MOST_LINES:
            raise TimeoutError
        return count if frame.f_code.co_filename == "<program>" else None

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        outcome(run, given)
    except TimeoutError:
        return False
    finally:
        sys.settrace(earlier)
    return True


def examine(seed):
    source, random = write(seed), np.random.default_rng(seed)
    scope = {"np": np, "math": math, "SIZE": SIZE, "TABLE": [0.1 * at for at in range(SIZE)], "__name__": "program"}
    exec(compile(source, "<program>", "exec"), scope)
    calls, transforms = [arguments(random) for _ in range(_CALLS)], modes(run := scope["run"])
    name = list(transforms)[seed % len(transforms)]
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            if not all(_is_short(run, given) for given in calls):
                return Verdict(["skipped, as it is long"])
            outcomes = [_check("values", run, run, calls)]
            if sound := [given for given in calls if not isinstance(outcome(run, given), Exception)]:
                outcomes.append(_check(name, *transforms[name], sound[:2]))
    except Exception:
        return Verdict(
            ["FAULT"], f"{traceback.format_exc(limit=-3)}{source[source.index('    box.level, box.hits') :]}"
        )
    return Verdict(outcomes)
