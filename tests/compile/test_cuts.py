"""Calls that capture cannot follow run for real, in their place, once a call."""

import collections
import copy
import dataclasses
import functools
import gc
import inspect
import itertools
import logging
import math
import multiprocessing
import os
import random
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate
from scipy.stats import qmc

import bibun as bb
from bibun import nn, optim

pytestmark = pytest.mark.filterwarnings("error")
X = np.array([1.0, 2.0, 3.0])


def cuts(function):
    return [segment.cut.name for segment in function.last_path if segment.cut]


DRAWS = {
    "generator": lambda: np.random.default_rng(0).normal,
    "python": lambda: random.Random(0).random,
    "iterator": lambda: itertools.count().__next__,
    "sample": lambda: functools.partial(
        lambda frame, state: frame.sample(3, random_state=state)["a"].to_numpy(),
        pd.DataFrame({"a": np.arange(50.0)}),
        np.random.RandomState(0),
    ),
    "hypercube": lambda: functools.partial(lambda cube: cube.random(1)[0], qmc.LatinHypercube(3, rng=0)),
}


@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
def test_each_call_draws_anew(make, as_eager):
    def scenario(compile):
        draw = make()
        function = compile(lambda x: np.sin(x) * draw())
        yield [function(X) for _ in range(10)]

    assert len(as_eager(scenario)[0]._tree.segments()) <= 6


def test_counters_and_histories_need_no_cut_and_no_new_trace(as_eager):
    def scenario(compile):
        state = types.SimpleNamespace(calls=0, history=[])

        @compile
        def function(x):
            state.calls += 1
            state.history.append(float((x * x).sum()))
            return state.calls

        yield [function(X + i) for i in range(20)], state.calls, state.history

    (function,) = as_eager(scenario)
    assert (len(function._tree.segments()), cuts(function)) == (1, [])


def test_adam_by_hand_with_a_python_counter(as_eager):
    def scenario(compile):
        w, m, t = bb.Parameter(X.copy()), np.zeros(3), 0

        @compile
        def step():
            nonlocal t
            t += 1
            w.grad = None
            (w**2).sum().backward()
            m[...] = 0.9 * m + 0.1 * w.grad.data
            w.data -= 0.1 * math.sqrt(t) * m / (1 - 0.9**t)

        yield [step() for _ in range(20)], w, t

    assert len(as_eager(scenario)[0]._tree.segments()) == 2


def test_printing_logging_and_files(capsys, caplog, tmp_path):
    path, log = tmp_path / "log.txt", logging.getLogger(__name__)

    @bb.compile
    def function(x):
        print(f"sum {x.sum():.1f}", x)
        log.warning("first %s", x[0])
        with open(path, "a") as file:
            file.write(f"{x[1]}\n")

    function(X), function(X * 2)
    assert capsys.readouterr().out == "sum 6.0 [1. 2. 3.]\nsum 12.0 [2. 4. 6.]\n"
    assert [(each.getMessage(), each.funcName) for each in caplog.records] == [
        ("first 1.0", "function"),
        ("first 2.0", "function"),
    ]
    assert path.read_text() == "2.0\n4.0\n"
    assert [row.description for row in bb.profile(function, X).rows].count("cut: print") == 1


def test_a_shuffle_after_a_read_and_a_buffer_that_is_reused(as_eager):
    def scenario(compile):
        rng, order, buffer = np.random.default_rng(0), np.arange(3), np.zeros(3)
        batches = (np.add(buffer, i, out=buffer) for i in itertools.count())

        @compile
        def function(x):
            before, first = x[order], next(batches) * 1
            rng.shuffle(order)
            return before, x[order], first, next(batches) * 1

        yield [function(X) for _ in range(4)]

    as_eager(scenario)


def test_gradients_cross_cuts_and_a_miss_runs_nothing_twice(as_eager):
    def scenario(compile):
        model, rng = nn.Linear(3, 1, dtype=np.float64), np.random.default_rng(0)
        optimizer = optim.Adam(model.parameters(), lr=0.1)

        @compile
        def step(x):
            optimizer.zero_grad()
            hidden = np.tanh(model(x))
            if rng.random() < 0.5:
                hidden = hidden * 2
            loss = ((hidden - rng.normal()) ** 2).sum()
            loss.backward()
            if loss > 1:
                optimizer.step()
            return loss

        yield [step(X) for _ in range(20)], model.state_dict(), rng.random()

    as_eager(scenario)


def test_a_cached_layer_gets_its_gradient_and_takes_a_loaded_state(as_eager):
    def scenario(compile):
        encoder = functools.cache(lambda: nn.Linear(3, 3, dtype=np.float64))
        forward = compile(lambda x: encoder()(x).sum())
        for _ in range(2):
            (result := forward(X)).backward()
            yield result, encoder().weight.grad
            encoder().load_state_dict({"weight": np.eye(3), "bias": X})

    as_eager(scenario)


def test_a_fit_sees_a_change_behind_a_cache():
    instrument = functools.cache(lambda: types.SimpleNamespace(gain=1.0))
    t = np.linspace(0, 1, 20)

    def model(t, a):
        return instrument().gain * a * np.exp(-t)

    for instrument().gain, expected in ((1.0, 6), (2.0, 3)):
        assert bb.fit(model, t, 6 * np.exp(-t), [1.0]).values["a"] == pytest.approx(expected)


@dataclasses.dataclass(frozen=True)
class Line:
    name: str


class Spline(interpolate.CubicSpline):
    pass


class Scaler:
    def __init__(self, label):
        self.label = label

    @functools.cache  # noqa: B019
    def scale(self):
        return self.label


ENERGY = {Line("Fe"): 6.4, Line("Cu"): 8.05}
ON_ARGUMENTS = {
    "cached method": (lambda x, it: x * it.scale(), [Scaler(n) for n in (1, 2, 3, 4)]),
    "key": (lambda x, line: x * ENERGY[line], [Line("Fe"), Line("Cu")]),
    "equality": (lambda x, line: x * (line == Line("Fe")) + (line in ENERGY), [Line("Fe"), Line("Cu"), Line("K")]),
    "copy": (lambda x, it: (x + 1, copy.copy(it).label), [Scaler(label) for label in "abc"]),
    "subclass": (lambda x, spline: x * spline(0.5), [Spline([0, 1], [n, n]) for n in (1, 2)]),
    "format": (lambda x, it: (x + 1, "{0.label}".format(it)), [Scaler(1), Scaler(2)]),  # noqa: UP030, UP032
    "members": (lambda x, it: x * dict(inspect.getmembers(it))["label"], [Scaler(1), Scaler(2)]),
    "identity": (lambda x, p: x * (p is np.inf), [np.inf, float("inf"), np.inf]),
    "complex": (lambda x, z: x * (z * x).real, [X * 1j + 1, X * 1j + 2]),
    "unsupported": (lambda x, n: np.i0(x * n) + 1, [1.0, 2.0]),
}


@pytest.mark.parametrize(("body", "arguments"), ON_ARGUMENTS.values(), ids=ON_ARGUMENTS)
def test_each_argument_gives_its_own_answer(body, arguments, as_eager):
    def scenario(compile):
        function = compile(body)
        yield [function(X, each) for each in arguments * 2]

    as_eager(scenario)


def test_state_that_only_a_call_can_reach(as_eager, monkeypatch):
    def scenario(compile):
        class Single(type):
            def __call__(cls):
                if "only" not in vars(cls):
                    cls.only = super().__call__()
                return cls.only

        class Settings(metaclass=Single):
            pass

        shared = multiprocessing.Value("d", 0)

        @compile
        def function(x):

            return x * Settings().scale + shared.value + float(os.environ["BIBUN_TEST_SHIFT"])

        for value in (1, 2, 3):
            Settings().scale = shared.value = value
            monkeypatch.setenv("BIBUN_TEST_SHIFT", str(value))
            yield function(X)

    as_eager(scenario)


def test_handlers_see_what_native_code_would_raise(as_eager):
    def scenario(compile):
        @compile
        def function(k, index):
            try:
                factor = np.linalg.cholesky(k)
            except np.linalg.LinAlgError:
                factor = np.linalg.cholesky(k + 2 * np.eye(2))
            try:
                return factor[index] * 2
            except IndexError:
                return -factor[0]

        for sign, index in itertools.product((1, -1, 1), (1, 2)):
            yield function(sign * np.eye(2), np.array(index))

    as_eager(scenario)


def test_trapped_errors_are_raised():
    def inside(x):
        with np.errstate(all="raise"):
            return np.log(x * 2)

    plain, inside = bb.compile(lambda x: np.log(x)), bb.compile(inside)
    assert np.isnan(plain(-X)).all() and np.isfinite(inside(X)).all()
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        plain(-X)
    with pytest.raises(FloatingPointError):
        inside(-X)
    with bb.detect_nan(), pytest.raises(FloatingPointError):
        plain(bb.Variable(-X))


def test_what_other_threads_and_signal_handlers_write_is_kept():
    log, trainer, flags = [], types.SimpleNamespace(should_stop=False), []

    def other():
        log.extend(range(200))
        trainer.should_stop = True

    @bb.compile
    def function(x, interrupts):
        log.append("step")
        if interrupts:
            (thread := threading.Thread(target=other)).start()
            thread.join()
            signal.raise_signal(signal.SIGTERM)
        log.append("end")
        return x + trainer.should_stop

    earlier = signal.signal(signal.SIGTERM, lambda *_: flags.append(1))
    try:
        results = [function(X, interrupts)[0] for interrupts in (True, False, False)]
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (results, flags, len(log)) == ([2, 2, 2], [1], 206)


def test_independent_models_train_in_threads():
    def train(seed):
        model = nn.Sequential(nn.Linear(3, 4 + seed), nn.Tanh(), nn.Linear(4 + seed, 1))
        optimizer = optim.SGD(model.parameters(), lr=0.05)

        @bb.compile
        def step(x):
            optimizer.zero_grad()
            (loss := ((model(x) - 1) ** 2).sum()).backward()
            optimizer.step()
            return loss.item()

        return [step(X.astype(np.float32) / 3) for _ in range(60)][-1]

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(train, range(8))) < 1e-4


def test_a_long_list_is_read_no_further_than_the_code_reads_it():
    samples = [(np.zeros(2), index) for index in range(60_000)]
    function = bb.compile(lambda x, at: x / len(samples) + samples[at][1])
    assert [function(X, at)[0] for at in (0, 7, 9)] == [1 / 60_000 + at for at in (0, 7, 9)]
    assert len(function.last_path[0].rows) < 40


def test_a_returned_view_of_an_argument_is_one():
    x = X.copy()
    bb.compile(lambda x: x[1:])(x)[...] = 0
    assert x.tolist() == [1, 0, 0]


def test_retain_grad_sees_a_result_that_another_depends_on():
    w = bb.Parameter(2.0)
    h, square = bb.compile(lambda: (h := w * 2, h * h))()
    square.backward(retain_grad=True)
    assert (h.grad.item(), w.grad.item()) == (8, 16)


def test_the_device_is_known():
    assert bb.compile(lambda x, v: (x.device, (v * 2).device))(X, bb.Variable(X)) == ("cpu", "cpu")


def test_an_iterator_that_outlives_the_call(as_eager):
    def scenario(compile):
        state, batches = types.SimpleNamespace(rest=iter(())), [X, X * 2]

        @compile
        def function():
            if (batch := next(state.rest, None)) is None:
                state.rest = iter(batches)
                batch = next(state.rest)
            return batch + 1

        yield [function() for _ in range(5)]

    as_eager(scenario)


def test_a_function_that_takes_a_new_path_on_most_calls_runs_uncompiled(monkeypatch):
    monkeypatch.setattr("bibun.compilation._TRACES_BEFORE_GIVING_UP", 3)
    counter = itertools.count(1)
    function = bb.compile(lambda x: np.ones(next(counter)).sum() * x)
    with pytest.warns(RuntimeWarning, match="uncompiled"):
        assert [function(X)[0] for _ in range(7)] == list(range(1, 8))


def test_a_write_through_overlapping_views_across_several_cuts():
    def program():
        base = np.arange(6.0)
        low, high, batches = base[:3], base[1:4], iter(range(100))

        def step(x):
            with np.errstate(divide="raise"):
                low[...] = high * x
            return next(batches) + high + next(batches), base.copy()

        return step

    eager, compiled = program(), bb.compile(program())
    for _ in range(3):
        np.testing.assert_equal(compiled(np.full(3, 2.0)), eager(np.full(3, 2.0)))


def test_a_gradient_that_a_library_holds_across_a_cut():
    w = bb.Parameter(np.ones(2))

    @bb.compile
    def clipped(x):
        with np.errstate(divide="raise"):
            w.grad = None
            (w * x).sum().backward()
            nn.utils.clip_grad_norm_([w], 1.0)

    for _ in range(2):
        clipped(np.array([3.0, 4.0]))
        assert w.grad.tolist() == pytest.approx([0.6, 0.8])


def test_eval_is_followed():
    scale = {"k": 2}
    slope = bb.compile(bb.grad(lambda x: eval("sum(k * v for v in x)", {"k": scale["k"]}, {"x": x})))
    assert slope(np.ones(2)).tolist() == [2, 2]
    scale["k"] = 3
    assert slope(np.ones(2)).tolist() == [3, 3]


def test_the_sum_of_nothing_is_its_start():
    assert bb.compile(bb.grad(lambda x: sum([], x.sum())))(np.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("part", [np.s_[:, ::2], np.s_[:, :3], np.s_[::-1], np.s_[:]])
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_reshape_of_an_array_with_gaps_is_a_view_only_where_numpys_is(part, in_loop):
    def function(w):
        def once(*_):
            w[...] += 1
            flat, reshaped = np.ravel(w), w.reshape(-1)
            w[...] += 1
            return None, (flat.sum(), reshaped.sum())

        return bb.scan(once, None, length=2)[1] if in_loop else once()[1]

    np.testing.assert_equal(bb.compile(function)(np.ones((2, 6))[part]), function(np.ones((2, 6))[part]))


@pytest.mark.parametrize("x", [1.0, np.float64(1), np.ones(2)])
def test_a_differentiated_scalar_is_one_as_it_is_eagerly(x):
    slope = bb.grad(lambda a: np.sum(a * (2 if np.isscalar(a) else 3)) * (5 if np.isscalar(np.sum(a)) else 7))
    np.testing.assert_array_equal(bb.compile(slope)(x), slope(x))


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_failure_after_a_cut_has_the_effects_that_came_before_it(fails_first, as_eager):
    def scenario(compile):
        log, total, counter = [], np.zeros(3), itertools.count()

        @compile
        def step(x, at):
            log.append(next(counter))
            total[...] += x
            total[0] += x[at]
            log.append("done")

        for at in [7] * fails_first + [1, 7, 2]:
            try:
                step(X, np.array(at))
            except IndexError:
                log.append("failed")
            yield log, total

    assert len(as_eager(scenario)[0].last_path) == 2


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("name", ["keys", "values", "items"])
def test_a_view_follows_its_dict_through_cuts_and_after_the_call(name, kind, as_eager):
    def scenario(compile):
        table = kind(a=1, b=2, c=3, d=4, e=5)
        outside = getattr(table, name)()

        @compile
        def step(x):
            view = getattr(table, name)()
            before = list(view)
            table.popitem()
            table["a"] += 1
            return x * len(view), before, list(reversed(view)), repr(view), "c" in view, list(outside), view

        for _ in range(3):
            *found, view = step(X)
            table["b"] += 1
            yield found, list(view)

    as_eager(scenario)


def test_thousands_of_cached_calls(as_eager):
    def scenario(compile):
        coefficient = functools.cache(lambda n: 1 / (n + 1))
        series = compile(lambda x: functools.reduce(lambda y, n: y / 2 + coefficient(n), range(1500), x))
        yield series(X), series(2 * X), tuple(coefficient.cache_info())

    as_eager(scenario)


COMPARISONS = {
    "is": lambda first, second: first is second,
    "key": lambda first, second: second in {first: 0},
    "list": lambda first, second: [first].count(second),
    "write": lambda first, second: (setattr(first, "n", 1), setattr(second, "n", 2), first.n)[2],
}


@pytest.mark.parametrize("compare", COMPARISONS.values(), ids=COMPARISONS)
@pytest.mark.parametrize("others", [0, 40])
def test_the_results_of_two_calls_may_become_one_object(compare, others, as_eager):
    class Thing:
        pass

    def scenario(compile):
        a, b = Thing(), Thing()
        take, make = iter([a, b, a, b, a, a, a, b, b, b]).__next__, iter(Thing, None).__next__

        @compile
        def step(x):
            first = take()
            seen = {first, *(make() for _ in range(others))}
            second = take()
            return x * compare(first, second), compare is COMPARISONS["key"] and second in seen

        for _ in range(5):
            yield step(X)

    as_eager(scenario)


def stores_either_type(x, s):
    s.best = 0.1
    if x[0] > 1:
        s.best = x[0].astype(np.float32)


def rebinds_on_one_side(x, s):
    if x[0] > 1:
        s.a = s.a + 1


def returns_either_array(x, s):
    return s.a if x[0] > 1 else s.b


def leaves_a_generator(x, s):
    def numbers():
        try:
            yield from range(9)
        finally:
            s.closed += 1

    for n in numbers():
        if n > x[0]:
            break
    return s.closed


@pytest.mark.parametrize(
    "function", [stores_either_type, rebinds_on_one_side, returns_either_array, leaves_a_generator]
)
def test_a_branch_is_a_cut_where_the_caller_could_tell_a_native_one(function, as_eager):
    def scenario(compile):
        s, compiled = types.SimpleNamespace(a=X.copy(), b=X * 2, closed=0), compile(function)
        for scale in (1, 2, 1, 3):
            before = s.a
            result = compiled(X * scale, s)
            yield result, vars(s), s.a is before, result is s.a, result is s.b

    as_eager(scenario)


def test_a_file_that_is_written_and_dropped_can_be_read_in_the_same_call(tmp_path):
    @bb.compile
    def step(x, text):
        open(tmp_path / "note", "w").write(text)  # noqa: SIM115
        return x + len((tmp_path / "note").read_text())

    with pytest.warns(ResourceWarning):
        found = [step(X, text)[0] for text in ("abc", "abc", "abcde")]
        gc.collect()
    assert found == [4, 4, 6]


def test_a_new_path_after_a_loop_that_draws():
    def scenario(compile):
        rng, signs = np.random.default_rng(0), iter([True, True, False, True])

        @compile
        def walk(x):
            for _ in range(20):
                x = x + rng.normal(size=3)
            return x if next(signs) else -x

        return [walk(X) for _ in range(4)]

    np.testing.assert_allclose(scenario(bb.compile), scenario(lambda function: function))


def test_an_iterator_that_ends_on_a_carried_number():
    class Countdown:
        def __iter__(self):
            return self

        def __next__(self):
            if self.left == 0:
                raise StopIteration
            self.left -= 1
            return self.left

    source = Countdown()

    @bb.compile
    def total(x):
        for _ in range(12):
            x = x + sum(source)
        return x

    for left in (2, 3, 4):
        source.left = left
        assert total(X).tolist() == (X + sum(range(left))).tolist()


@pytest.mark.parametrize("draw", [np.random.default_rng(0).random, np.random.rand, random.random])
def test_a_draw_that_examples_would_share_is_refused_as_it_is_eagerly(draw):
    def walk(x):
        for _ in range(20):
            x = x + draw()
        return x

    for function in (lambda x: x + draw(), walk):
        with pytest.raises(RuntimeError, match="every example the same numbers"):
            bb.compile(bb.vmap(function))(np.zeros(3))


def test_an_error_of_native_code_has_no_context_of_the_interpreters():
    with pytest.raises(IndexError) as caught:
        bb.compile(lambda x, i: x[i])(np.zeros(3), np.array(7))
    assert caught.value.__context__ is None


def test_a_write_through_flat_takes_a_value_with_a_gradient():
    w = bb.Parameter(2.0)

    @bb.compile
    def step(x):
        table = x.copy()
        table.T.flat[1:3] = w
        (table**2).sum().backward()
        return table.data

    assert step(np.ones((2, 2))).tolist() == [[1, 2], [2, 1]] and w.grad.item() == 8
