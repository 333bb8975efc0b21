"""Where Python's rules differ from NumPy's, and what a call that raises leaves behind."""

import contextlib
import copy
import heapq
import inspect
import io
import operator
import os
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import bibun as bb
from bibun import nn

X = np.array([1.0, 2.0, 3.0])

EXPRESSIONS = {
    "is True": lambda x: ((x.sum().item() < 10) is True, np.allclose(x, X) is False, (x.sum() > 7) is np.True_),
    "big integer": lambda x: int(x.argmax().item() + 1) * 2**62 * 5 % 1_000_003,
    "complex power": lambda x: (-x.sum().item()) ** 0.5,
    "negative power": lambda x: 2 ** -(x > 1).sum().item(),
    "inverted flag": lambda x: -(x.sum().item() > 7),
    "bar": lambda x: "#" * int((x > 1).sum()),
    "max keeps the type": lambda x: max(1e-50, x.astype(np.float32).sum() - 7),
    "copy in a transform": lambda x: bb.grad(lambda p: (copy.copy(p)["a"] ** 2).sum())({"a": x})["a"].tolist(),
}


@pytest.mark.parametrize("function", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_the_value_and_its_type_are_pythons(function):
    compiled = bb.compile(function)
    for x in (X, 2 * X, X, 2 * X):
        assert repr(compiled(x)) == repr(function(x))


def test_max_leaves_no_gradient_with_the_loser():
    w, v = bb.Parameter(X), bb.Parameter(X)
    bb.compile(lambda: max(w.sum(), -v.sum()).backward())()
    assert (w.grad.tolist(), v.grad) == ([1, 1, 1], None)


def test_a_view_of_a_dict_follows_writes():
    table = {"a": np.ones(1), "b": np.ones(1)}

    @bb.compile
    def accumulate():
        for name, value in table.items():
            table["b"] = value + 1 if name == "a" else value * 10

    accumulate()
    assert table["b"].tolist() == [20]


def test_changing_numbers_and_windows_settle_on_one_trace():
    history, slots = [], [None] * 30

    @bb.compile
    def step(x, t, at):
        slots[at] = np.linspace(0, t, 3) + np.full(3, t) + np.asarray(t)
        history.append((x * t).sum().item())
        return np.mean(history[-3:])

    with warnings.catch_warnings(action="error"):
        means = [step(X, float(at), at) for at in range(30)]
    assert (means[-1], slots[28].tolist()) == (6 * 28, [56, 70, 84])


def test_a_finally_undoes_what_a_cut_has_made_real():
    layer, weights = nn.Dropout(), X.copy()

    @bb.compile
    def evaluate(x, refused):
        kept, weights[...] = weights.copy(), 0
        layer.eval()
        try:
            assert np.isfinite(x.sum())
            return {x[0]: 1} if refused else x @ weights
        finally:
            weights[...] = kept
            layer.train()

    for x, refused, error in [(X * np.nan, False, AssertionError), (X, True, bb.CompileError)] * 2:
        with pytest.raises(error):
            evaluate(x, refused)
        assert (weights.tolist(), layer.training) == (X.tolist(), True)


def test_what_comes_before_a_raise_happens():
    seen = []

    @bb.compile
    def stop(x):
        seen.append(x.sum().item())
        raise StopIteration

    for x in (X, 2 * X):
        with pytest.raises(StopIteration):
            stop(x)
    assert seen == [6, 12]


def test_seterr_restores_the_setting():
    @bb.compile
    def quiet(x):
        earlier = np.seterr(divide="ignore")
        y = 1 / x
        np.seterr(**earlier)
        return y

    before = np.geterr()
    for _ in range(2):
        quiet(X)
        assert np.geterr() == before


def test_a_result_that_was_printed_has_a_gradient(capsys):
    w = bb.Parameter(np.ones(3))

    @bb.compile
    def loss(x):
        print(total := (w * x).sum())
        return total

    for x in (X, 2 * X):
        w.grad = None
        loss(x).backward()
        assert w.grad.tolist() == x.tolist()


@pytest.mark.parametrize(("kind", "in_loop"), [(float, False), (np.array, False), (float, True)])
def test_a_rule_sees_a_setting_that_only_it_reads(kind, in_loop):
    w, strength = bb.Parameter(np.ones(3)), None

    class Reversed(bb.Function):
        def forward(self, x):
            return x * 1

        def backward(self, gradient):
            return -strength * gradient

    def loss(x):
        return (bb.scan(lambda y, _: (Reversed()(y * w), None), x, length=1)[0] if in_loop else Reversed()(w * x)).sum()

    compiled = bb.compile(loss)
    for value in (0.25, 0.5, 1.0, 2.0):
        w.grad, strength = None, kind(value)
        compiled(X).backward()
        assert w.grad.tolist() == (-value * X).tolist()


def test_a_loop_that_advances_a_generator_from_outside_it_runs_in_python():
    def function(x):
        rates = (0.5**n for n in range(3))
        return bb.scan(lambda y, _: (y + next(rates), None), x, length=3)[0]

    with pytest.warns(RuntimeWarning, match="advances a generator"):
        np.testing.assert_array_equal(bb.compile(function)(X), X + 1.75)


def test_a_variable_that_has_escaped_at_a_cut_follows_later_changes(as_eager):
    def scenario(compile):
        w, kept = bb.Parameter(np.ones(3)), []

        @compile
        def forward(x):
            kept.append(h := w * x)
            if h.max() > 2:
                h /= h.max()
            return h

        for x in (X, X / 2, 2 * X):
            w.grad = None
            (forward(x) ** 2).sum().backward()
            yield kept[-1].data, w.grad.data

    as_eager(scenario)


def test_a_gradient_that_two_parameters_share_stays_one():
    w, v = bb.Parameter(X), bb.Parameter(X)

    @bb.compile
    def tie():
        (w * w).sum().backward()
        v.grad = w.grad

    tie()
    assert v.grad is w.grad


def test_a_loop_writes_into_the_array_with_which_an_attribute_starts():
    state = {"a": (first := np.zeros(1))}

    def body(*_):
        state["a"] += 1
        state["a"] = state["a"] * 2
        return None, None

    bb.compile(lambda: bb.scan(body, None, length=3))()
    assert (first.tolist(), state["a"].tolist()) == ([1], [14])


def test_redirected_output_goes_back_to_the_stream_of_each_call():
    @bb.compile
    def quiet(x):
        with contextlib.redirect_stdout(io.StringIO()):
            print(x)

    for _ in range(3):
        with contextlib.redirect_stdout(stream := io.StringIO()):
            quiet(X)
            assert sys.stdout is stream


def test_a_view_of_a_dict_follows_clear_and_a_key_that_varies():
    table = {}

    @bb.compile
    def restart(x, key):
        values = table.values()
        table.clear()
        emptied = len(values)
        table[key] = x * 2
        return emptied, sum(values).tolist()

    assert [restart(X, key) for key in range(4)] == [(0, [2, 4, 6])] * 4


def test_a_method_caller_passes_gradients_on(as_eager):
    def scenario(compile):
        w, outside = bb.Parameter(np.ones((2, 3))), operator.methodcaller("sum", axis=0)
        step = compile(lambda x: operator.methodcaller("dot", x)(outside(w * w)).backward())
        for scale in (1, 2):
            yield step(X * scale), w.grad

    assert len(as_eager(scenario)[0].last_path) == 1


def abandons_a_generator(x, state):
    def counted():
        try:
            yield from range(5)
        finally:
            state["n"] += 1

    for _ in counted():
        break
    return any(n > 1 for n in counted()), x * state["n"]


def reads_annotations(x, state):
    def inner(a: int = 2) -> float:
        return a

    inner.__doc__ = "Set later."
    return inner.__annotations__, str(inspect.signature(inner)), inspect.getdoc(inner)


def fails_in_a_handler(x, state):
    try:
        try:
            return 1 / 0
        except ZeroDivisionError:
            return state["absent"]
    except KeyError as error:
        return type(error.__context__)


def grows_a_dict_in_its_loop(x, state):
    try:
        for key in state:
            state[key + "x"] = 1
    except RuntimeError:
        return "refused"


def writes_ahead_of_an_iterator(x, state):
    state["list"] = items = [1, 2, 3]
    own = {"a": 1}
    backwards, values = reversed(items), iter(own.values())
    state["own"] = own
    os.getpid()
    items[0] = own["a"] = state["n"] + 5
    return list(backwards), list(values)


def names_a_local_in_a_query(x, state):
    X = x[0].item()  # noqa: F841 - It hides the global.
    return len(pd.DataFrame({"a": [1.0, 2.0, 5.0]}).query("a > @X")), dir()


@pytest.mark.parametrize(
    "function",
    [
        *(abandons_a_generator, reads_annotations, fails_in_a_handler),
        *(grows_a_dict_in_its_loop, writes_ahead_of_an_iterator, names_a_local_in_a_query),
    ],
)
def test_what_python_does_out_of_sight(function, as_eager):
    def scenario(compile):
        state, compiled = {"n": 0}, compile(function)
        for scale in (1, 2, 3):
            yield compiled(X * scale, state), state

    as_eager(scenario)


def test_an_iterator_from_before_a_cut_goes_to_an_unknown_call(as_eager):
    def scenario(compile):
        @compile
        def merged(x):
            first, second, pairs = reversed([5, 3, 1]), reversed(range(8, 0, -2)), zip(range(3), x, strict=True)
            next(second)
            print("a cut")
            return next(heapq.merge(first, second)), list(first), list(second), list(heapq.merge(pairs, enumerate(x)))

        yield merged(np.arange(3.0))
        yield merged(np.ones(3))

    as_eager(scenario)


def test_recursion_goes_as_deep_as_it_does_eagerly():
    def grown(x, depth):
        return grown(x + 1, depth - 1) if depth else x

    limit = sys.getrecursionlimit()
    assert bb.compile(grown)(np.zeros(1), 600) == 600
    with pytest.raises(RecursionError):
        bb.compile(grown)(np.zeros(1), 2 * limit)
    assert sys.getrecursionlimit() == limit
