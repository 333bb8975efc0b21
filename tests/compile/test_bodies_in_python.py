"""Loops and branches whose bodies do what a tape cannot: leave aliases, call libraries, change Python's state."""

import copy
import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import bibun as bb

pytestmark = pytest.mark.filterwarnings("error")
X = np.array([1.0, 2.0, 3.0])


def alias(s):
    s.b = s.a


def view(s):
    s.b = s.a[::-1]


def both(s):
    s.b = s.c = s.b + 1


def chain(s):
    s.c, s.b = s.b, s.a


def leapfrog(s):
    s.c, s.b, s.a = s.b, s.a, s.a - s.b


def swap(s):
    s.a, s.b = s.b, s.a


def partly(s):
    s.pair = (s.pair[0], s.pair[1] + s.pair[0])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 2, 3, 7])
@pytest.mark.parametrize("bind", [alias, view, both, chain, leapfrog, swap, partly])
def test_a_scan_leaves_the_aliases_that_python_would(bind, steps, reverse, as_eager):
    def scenario(compile):
        s = SimpleNamespace(a=X.copy(), b=X * 2, c=X * 3, pair=(X * 4, X * 5))

        @compile
        def run(xs):
            found = bb.scan(lambda total, x: (bind(s) or total + x * s.b, total * x), X * 0, xs, reverse=reverse)
            s.a[0] += 1
            return found

        for _ in range(3):
            held = [s.a, s.b, s.c, *s.pair]
            yield run(np.arange(1.0, steps + 1))
            now = [s.a, s.b, s.c, *s.pair]
            yield now, held, [[np.shares_memory(x, y) for y in (*held, *now)] for x in now]

    as_eager(scenario)


def test_a_long_scan_that_leaves_an_alias_is_still_one_loop():
    s = SimpleNamespace(a=X.copy(), b=X * 2)
    run = bb.compile(lambda x: bb.scan(lambda total, _: (alias(s) or total + s.b, None), x, length=100_000)[0])
    np.testing.assert_array_equal(run(X * 0), X * 100_000)
    assert s.b is s.a
    assert len(run.executables[0].tape.nodes) < 20


def test_a_long_scan_that_hands_arrays_round_is_refused():
    s = SimpleNamespace(a=X.copy(), b=X * 2)
    with pytest.raises(bb.CompileError, match=r"binds s\.a .* Bind a copy"):
        bb.compile(lambda: bb.scan(lambda *_: (swap(s), None), None, length=1001))()


def write_through_an_alias(s):
    s.b[0] += s.c[0]
    s.b = s.c = s.b * 1


FRAME, SETTINGS = pd.DataFrame({"a": X}), {"scale": [2.0]}
BODIES = {
    "pandas": lambda s: FRAME["a"].to_numpy(),
    "scipy": lambda s: linalg.hilbert(3)[0],
    "deepcopy": lambda s: copy.deepcopy(SETTINGS)["scale"][0],
    "draw": lambda s: s.rng.normal(),
    "append": lambda s: s.history.append(len(s.history)) or 1.0,
    "written alias": lambda s: write_through_an_alias(s) or s.c,
}
FORMS = {
    "scan": lambda step, x: bb.scan(lambda c, y: (step(c) + y, c), x, x)[1],
    "while_loop": lambda step, x: bb.while_loop(lambda c: c[0] < x[0], lambda c: (c[0] + 1, step(c[1])), (0, x))[1],
    "cond": lambda step, x: bb.cond(x[0] > 1, step, np.negative, x),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_what_a_tape_cannot_do_python_does_with_a_warning(body, form, as_eager):
    def scenario(compile):
        s = SimpleNamespace(rng=np.random.default_rng(0), history=[], b=X.copy(), c=X.copy())
        run = compile(lambda x: form(lambda c: c * body(s), x))
        for scale in (1, 3, 2, 1):
            yield run(X * scale), s.history, s.b, s.b is s.c

    with pytest.warns(RuntimeWarning, match=r"test_bodies_in_python\.py, line.*runs in Python"):
        as_eager(scenario)


def test_a_gradient_passes_through_a_scan_that_runs_in_python(as_eager):
    def scenario(compile):
        w = bb.Parameter(X / 4)

        def loss(v, xs):
            return bb.scan(lambda c, x: (np.sin(c * v) * linalg.hilbert(3)[0] + x, None), X, xs)[0].sum()

        @compile
        def step(xs):
            loss(w, xs).backward()
            return bb.grad(loss)(w.data, xs)

        for scale in (1, 2, 3):
            yield step(X * scale), w.grad

    with pytest.warns(RuntimeWarning, match="hilbert"):
        as_eager(scenario)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_branch_or_loop_may_use_an_outside_list_as_a_stack(form, as_eager):
    def scenario(compile):
        stack = ["bottom"]

        def scoped(x):
            stack.append(x * 2)
            try:
                return stack[-1] + x
            finally:
                stack.pop()

        run = compile(lambda x: (form(scoped, x), bb.grad(lambda v: scoped(v).sum())(x)))
        for scale in (1, 3):
            yield run(X * scale), stack

    assert len(as_eager(scenario)[0].last_path) == 1


def test_a_dataclass_that_is_replaced_keeps_the_arrays_that_are_not():
    @dataclasses.dataclass
    class State:
        table: np.ndarray
        total: np.ndarray

    s = SimpleNamespace(state=State(table := X.copy(), X * 0))

    def step(count):
        s.state = State(s.state.table, s.state.total + s.state.table)
        return count + 1

    bb.compile(lambda n: bb.while_loop(lambda count: count < n, step, 0))(np.array(4))
    assert s.state.table is table
    np.testing.assert_array_equal(s.state.total, X * 4)


def test_a_branch_that_binds_an_alias_runs_in_python():
    s = SimpleNamespace(a=X.copy(), b=X * 2)
    with pytest.warns(RuntimeWarning, match=r"binds s\.b .* Bind a copy"):
        bb.compile(lambda x: bb.cond(x > 0, lambda: alias(s), lambda: None))(np.array(1.0))
    assert s.b is s.a


def test_only_the_first_step_writes_into_the_array_that_a_place_starts_with(as_eager):
    def scenario(compile):
        @compile
        def run(x):
            first = x * 2
            box = [first, first]

            def step(carry, y):
                box[0] += y
                seen = box[1][0]
                box[0], box[1] = box[0] * 2, box[1] * 3
                return carry, seen

            return bb.scan(step, None, x), first, box

        yield run(X), run(-X)

    as_eager(scenario)


def in_a_branch(table, x):
    return x + table(2) if x[0] > 1 else -x


def in_a_loop(table, x):
    for _ in range(3000):
        x = x / 2 + table(2)
    return x


CACHED_CALLS = {
    "if": in_a_branch,
    "for": in_a_loop,
    "cond": lambda table, x: bb.cond(x[0] > 1, lambda: x + table(2, 3), lambda: x),
    "scan": lambda table, x: bb.scan(lambda c, _: (c / 2 + table(2.0), None), x, length=3000)[0],
    "vmap": lambda table, x: bb.vmap(lambda y: bb.cond(y > 1, lambda: y + table(2), lambda: y))(x),
}


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(4), functools.lru_cache(typed=True)])
@pytest.mark.parametrize("use", CACHED_CALLS.values(), ids=CACHED_CALLS)
def test_a_cached_function_runs_only_when_a_body_that_runs_calls_it(use, cache, as_eager):
    def scenario(compile):
        s = SimpleNamespace(gain=0.0, misses=0)

        @cache
        def table(*numbers):
            s.misses += 1
            return s.gain * sum(numbers)

        run = compile(lambda x: use(table, x))
        for s.gain in (1.0, 2.0, 3.0, 4.0):
            yield run(X * s.gain), s.misses

    assert len(as_eager(scenario)[0].last_path) == 1
