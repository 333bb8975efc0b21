"""State, aliases and questions that a trace could miss without any sign."""

import enum
import functools
import types

import numpy as np
import pytest

import bibun as bb
from bibun import nn
from bibun.ops.recording import running_trace

X = np.array([1.0, -2.0, 3.0, 0.5])


@pytest.mark.parametrize("alias", [lambda w: w, lambda w: w[::-1], lambda w: w[:]])
def test_an_argument_that_comes_to_share_written_memory(as_eager, alias):
    def scenario(compile):
        w = X.copy()

        @compile
        def function(a):
            w[...] += 1
            return a * 2

        yield function(X), function(alias(w)), function(X[::-1]), w

    as_eager(scenario)


def test_new_arrays_that_are_views_of_each_other(as_eager):
    def scenario(compile):
        state = types.SimpleNamespace(flat=np.zeros(4), head=np.zeros(2))

        @compile
        def function(x):
            state.flat = state.flat + x
            state.head = state.flat[:2]
            y = x * 2
            return y[1:], y.reshape(2, 2).T

        for _ in range(3):
            tail, square = function(X)
            tail += 1
            state.head *= 3
            yield square, state.flat

    as_eager(scenario)


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_arrays_in_a_cache(as_eager, cache):
    def scenario(compile):
        w = X.copy()
        table = cache(lambda n: (np.arange(n) * 1.0, w / 2))
        function = compile(lambda x: x * table(len(x))[0] + table(len(x))[1])
        yield function(X), function(X), table(4)
        table(4)[0][:] = 7
        yield function(X)
        w += 1
        table.cache_clear()
        yield function(X), function(X)

    as_eager(scenario)


def test_a_captured_dict_is_reordered(as_eager):
    def scenario(compile):
        scales = {"a": 1.0, "b": 2.0}
        function = compile(lambda x: np.stack([x * scale for scale in scales.values()]))
        yield function(X)
        scales["a"] = scales.pop("a")
        yield function(X)

    as_eager(scenario)


def test_a_variable_is_renamed(as_eager):
    def scenario(compile):
        w, scales = bb.Parameter(X, name="a"), {"a": 1.0, "b": 2.0}
        function = compile(lambda: w.data * scales[w.name])
        yield function()
        w.name = "b"
        yield function()

    as_eager(scenario)


def test_a_setting_on_a_compiled_module_reaches_the_module(as_eager):
    def scenario(compile):
        layer = compile(nn.LeakyReLU(0.5))
        yield layer(X)
        layer.negative_slope = 0.25
        yield layer(X)

    as_eager(scenario)


def test_type_and_hasattr_answer_as_they_do_eagerly(as_eager):
    def kinds(x):
        return type(x), isinstance(type(x), type), hasattr(x, "__len__"), hasattr(x, "shape"), hasattr(x, "detach")

    def scenario(compile):
        function = compile(lambda x, rate, v: [kinds(each) for each in (x, x.sum(), rate, v, "text")])
        yield function(X, 0.5, bb.Variable(X))

    as_eager(scenario)


@pytest.mark.parametrize("wrap", [np.array, bb.Variable])
def test_whether_two_arguments_are_one(as_eager, wrap):
    def scenario(compile):
        a, b = wrap(X), wrap(X)
        function = compile(lambda x, y: (x is y, x is b))
        yield function(a, wrap(X)), function(a, a), function(b, a), function(a, wrap(X))

    as_eager(scenario)


def test_a_new_class_is_seen(as_eager):
    class Double:
        def apply(self, x):
            return 2 * x

    class Triple(Double):
        def apply(self, x):
            return 3 * x

    def scenario(compile):
        thing = Double()
        function = compile(lambda x: thing.apply(x))
        yield function(X)
        thing.__class__ = Triple
        yield function(X)

    as_eager(scenario)


def test_the_insides_of_enum_members_and_numbers_are_seen(as_eager):
    def scenario(compile):
        class Mode(enum.Enum):
            FAST = [2.0]  # noqa: RUF012

        class Length(float):
            unit = 1.0

        length, Mode.FAST.shift = Length(3), np.ones(4)
        function = compile(lambda x: x * Mode.FAST.value[0] * length.unit + Mode.FAST.shift)
        yield function(X)
        Mode.FAST.value[0] = 5.0
        yield function(X)
        Mode.FAST.shift[...] = 7
        yield function(X)
        length.unit = 10.0
        yield function(X)

    as_eager(scenario)


def test_an_attribute_with_a_computed_name_and_a_default(as_eager):
    def read(owner, name):
        return getattr(owner, name, 0.5)

    def scenario(compile):
        settings, key = types.SimpleNamespace(scale=2), "SCALE".lower()
        function = compile(lambda x: x * read(settings, key))
        for settings.scale in (2, 3):
            yield function(X)

    as_eager(scenario)


@pytest.mark.parametrize(("length", "message"), [(2**40, "at most .* elements"), (2**61, "at most .* steps")])
def test_a_scan_that_is_too_long_is_not_run_eagerly(length, message):
    def body(carry, _):
        assert running_trace() is not None
        return carry + 1, carry

    with pytest.raises((bb.CompileError, ValueError), match=message):
        bb.compile(lambda x: bb.scan(body, x, length=length))(X)


def test_print_options_are_state(as_eager):
    def scenario(compile):
        @compile
        def show(x):
            with np.printoptions(precision=1):
                short = str(x)
            return str(np.array([1 / 3])), np.array2string(np.array([2 / 3])), short

        for digits in (2, 4, 2):
            with np.printoptions(precision=digits):
                yield show(np.array([1 / 7]))

    as_eager(scenario)


def test_what_a_keys_methods_read_is_state(as_eager):
    def scenario(compile):
        settings = {"tolerance": 0}

        class Key:
            def __init__(self, value):
                self.value = value

            def __hash__(self):
                return 0

            def __eq__(self, other):
                return abs(self.value - other.value) <= settings["tolerance"]

        scaled = compile(lambda x: x * len({Key(1), Key(2), Key(4)}))
        for settings["tolerance"] in (0, 1, 3, 0):
            yield scaled(np.ones(2))

    as_eager(scenario)


def test_a_method_of_variable_is_replaced_between_calls(monkeypatch):
    w = bb.Parameter(np.arange(3.0))
    total = bb.compile(lambda: w.sum().data)
    assert total() == 3
    monkeypatch.setattr(bb.Variable, "sum", lambda self: self[2] * 3, raising=False)
    assert total() == 6
    monkeypatch.undo()
    assert total() == 3
