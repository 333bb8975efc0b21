"""What cannot be compiled raises, at the user's line, and changes nothing."""

import itertools
import logging
import math
import random
import time
import types

import numpy as np
import pytest
from numpy import zeros
from numpy.random import randn

import bibun as bb
from bibun import optim

X = np.array([1.0, 2.0, 3.0])
rng, counter, log = np.random.default_rng(0), itertools.count(), logging.getLogger(__name__)
draw, history, state, flag = rng.normal, [], types.SimpleNamespace(calls=0, seen=set(), by_step={}), np.array(1.0)

REFUSED = {
    "bool": (lambda loss, x: 1 if loss > 0 else 0, "np.where or bb.cond"),
    "float": (lambda loss, x: float(x[0]), "has no value yet"),
    "item": (lambda loss, x: loss.item(), "has no value yet"),
    "math": (lambda loss, x: math.sin(x[0]), "np.sin"),
    "format": (lambda loss, x: f"{loss:.3f}", "debug_print"),
    "plain array": (lambda loss, x: zeros(3).__setitem__(0, x[0]), "like=x"),
    "mask": (lambda loss, x: x[x > 1], "depends on the data"),
    "size": (lambda loss, x: np.zeros(x.astype(int)[0]), "Python int"),
    "np.random": (lambda loss, x: np.random.rand(3), "frozen"),
    "imported draw": (lambda loss, x: randn(3), "frozen"),
    "generator": (lambda loss, x: rng.normal(size=3), "frozen"),
    "generator's method": (lambda loss, x: draw(), "frozen"),
    "unseeded generator": (lambda loss, x: np.random.default_rng().normal(), "frozen"),
    "random": (lambda loss, x: random.random(), "frozen"),
    "clock": (lambda loss, x: time.time(), "only once"),
    "iterator": (lambda loss, x: next(counter), "iterator"),
    "print": (lambda loss, x: print(loss), "bb.debug_print"),
    "logger": (lambda loss, x: log.info("step"), "bb.debug_print"),
    "append": (lambda loss, x: history.append(loss), "changes history"),
    "counter": (lambda loss, x: setattr(state, "calls", state.calls + 1), "0-d array"),
    "set": (lambda loss, x: state.seen.add(len(state.seen)), "changes state.seen"),
    "dict": (lambda loss, x: state.by_step.update({len(state.by_step): x}), "changes state.by_step"),
    "read and written": (lambda loss, x: np.add(flag, float(flag), out=flag), "stale"),
}


@pytest.mark.parametrize(("offence", "remedy"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_gives_the_line_and_the_remedy_and_changes_nothing(offence, remedy, capsys):
    w = bb.Parameter(X.copy())
    data, opt = w.data, optim.Adam([w])
    before = opt.state_dict(), repr(counter)

    @bb.compile
    def step(x):
        opt.zero_grad()
        loss = (w * x).sum()
        loss.backward()
        opt.step()
        offence(loss, x)

    for _ in range(2):
        with pytest.raises(bb.CompileError, match=remedy) as caught:
            step(X)
    assert str(caught.value).startswith(f"{__file__}, line {offence.__code__.co_firstlineno}:")
    assert w.data is data
    np.testing.assert_equal((data, w.grad, opt.state_dict(), repr(counter)), (X, None, *before))
    assert (history, vars(state), flag) == ([], {"calls": 0, "seen": set(), "by_step": {}}, 1)
    assert (type(rng), type(np), capsys.readouterr().out) == (np.random.Generator, types.ModuleType, "")
    assert "print" not in globals()


def test_a_draw_through_a_module_imported_inside_is_refused():
    def function(x):
        import numpy

        return x + numpy.random.rand()

    with pytest.raises(bb.CompileError, match="frozen"):
        bb.compile(function)(X)


def test_a_seeded_generator_made_inside_is_a_constant():
    function = bb.compile(lambda x: x + np.random.default_rng(1).normal(size=3))
    np.testing.assert_allclose(function(X), function.__wrapped__(X))


def test_the_functions_own_except_does_not_hide_a_refusal():
    @bb.compile
    def function(x):
        try:
            return x * float(x[0])
        except TypeError:
            return x

    with pytest.raises(bb.CompileError):
        function(X)


def test_an_ordinary_error_is_the_one_that_eager_code_raises():
    total = np.zeros(3)

    @bb.compile
    def function(x):
        total[...] += 1
        return total + x

    with pytest.raises(ValueError, match=r"\(3,\) \(2,\)"):
        function(np.zeros(2))
    np.testing.assert_array_equal(total, 0)
    np.testing.assert_array_equal(function(X), X + 1)


def test_backward_into_a_graph_from_outside_is_refused():
    w = bb.Parameter(X)
    step = bb.compile(lambda features: features.sum().backward())
    step(bb.Variable(X))
    with pytest.raises(bb.CompileError, match="detach"):
        step(w * 2)
    assert w.grad is None


@pytest.mark.parametrize(
    "argument", [X * 1j, np.ma.masked_less(X, 2), np.array(["a"])], ids=["complex", "mask", "text"]
)
def test_an_unusual_array_argument_is_named(argument):
    with pytest.raises(bb.CompileError, match=r"args\[0\] is a"):
        bb.compile(lambda x: x)(argument)


def test_a_result_that_cannot_be_rebuilt_is_refused():
    with pytest.raises(bb.CompileError, match="the result is a function"):
        bb.compile(lambda x: lambda: x)(X)


def test_reading_a_captured_array_past_the_limit_names_the_limit():
    def scaled_by_first(table):
        return bb.compile(lambda x: x * float(table[0]))(np.ones(2))

    assert scaled_by_first(np.full(2**17, 3.0)).tolist() == [3, 3]
    with pytest.raises(bb.CompileError, match=r"1,048,584 bytes.* 1 MiB"):
        scaled_by_first(np.ones(2**17 + 1))
