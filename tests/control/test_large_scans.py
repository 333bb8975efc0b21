"""A large eager scan runs in kernels only where it does what the Python loop would."""

import logging
import sys
import threading
import warnings

import numpy as np
import pytest

import bibun as bb
from bibun.capture.control import large_scans

XS = np.random.default_rng(0).normal(size=(20, 64, 64))
START = np.zeros((64, 64))


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """The test runner has threads of its own."""
    monkeypatch.setattr(large_scans.threading, "enumerate", lambda: [threading.current_thread()])


def by_hand(body, carry, xs=XS):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


def is_native(y):
    return y.creator.parents[0].primitive.name == "scan" if y.creator.primitive is None else False


def weights():
    return bb.Parameter(np.random.default_rng(1).normal(size=(64, 64)) / 10)


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("reverse", [False, True])
def test_values_and_two_orders_of_gradients_are_the_python_loops(result, reverse):
    def run(scan):
        w, start = weights(), bb.Variable(START + 0.1)
        y = scan(lambda h, x: (np.tanh(h @ w + x), (h * w).sum(axis=1)), start)[result]
        (y**2).sum().backward(create_graph=True)
        first, w.grad = w.grad, None
        (first**2).sum().backward()
        return y, first, w.grad, start.grad

    def backwards(body, start):
        end, ys = by_hand(body, start, XS[::-1])
        return end, ys[::-1]

    ours = run(lambda body, start: bb.scan(body, start, XS, reverse=reverse))
    assert is_native(ours[0])
    for a, b in zip(ours, run(backwards if reverse else by_hand), strict=True):
        np.testing.assert_allclose(a.data, b.data, rtol=1e-8, atol=1e-10)


def test_what_the_body_captures_is_never_stale():
    w, settings, offset = weights(), {"scale": 0.5}, np.zeros(64)

    def body(h, x):
        return (h := np.tanh(h @ w * settings["scale"] + x + offset)), h

    for change in (dict, lambda: settings.update(scale=0.7), lambda: offset.fill(1), lambda: w.data.fill(0.01)):
        change()
        ys = bb.scan(body, START, XS)[1]
        assert is_native(ys)
        np.testing.assert_allclose(ys.data, by_hand(body, START)[1].data, atol=1e-12)


def test_plain_arrays_give_plain_arrays():
    def body(h, x):
        return h * 0.5 + x, h.sum()

    for ours, expected in zip(bb.scan(body, START, XS), by_hand(body, START), strict=True):
        assert type(ours) is np.ndarray
        np.testing.assert_allclose(ours, expected)


def test_each_effect_happens_once_a_step(capsys, caplog):
    w, seen, count = weights(), [], np.zeros(())
    logger = logging.getLogger("steps")

    def counting(h, x):
        count[...] += 1
        return h @ w + x, None

    def catching(h, x):
        try:
            scale = 2 if x.sum() > 0 else 3
        except TypeError:
            scale = 0
        return h @ w * scale + x, x

    bb.scan(lambda h, x: (h @ w + x, seen.append(1)), START, XS)
    bb.scan(lambda h, x: (h @ w + x, print("step")), START, XS)
    bb.scan(lambda h, x: (h @ w + x, logger.warning("step")), START, XS)
    bb.scan(counting, START, XS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bb.scan(lambda h, x: (h @ w + x, warnings.warn("step", stacklevel=1)), START, XS)
    assert {len(seen), capsys.readouterr().out.count("step"), len(caplog.records), int(count), len(caught)} == {20}
    assert np.array_equal(bb.scan(catching, START, XS)[0].data, by_hand(catching, START)[0].data)


def test_a_parameter_that_only_an_unused_result_needs_gets_no_gradient():
    w, head = weights(), weights()
    bb.scan(lambda h, x: (np.tanh(h @ w + x), h @ head), START, XS)[0].sum().backward()
    assert w.grad is not None and head.grad is None


def test_carries_that_change_places_keep_their_own_gradients():
    a, b = bb.Variable(START + 1), bb.Variable(START + 2)
    bb.scan(lambda pair, _: ((pair[1] * 0.5, pair[0] * 0.5), None), (a, b), length=20)[0][0].sum().backward()
    assert a.grad is not None and b.grad is None


def test_a_debugger_an_error_handler_or_another_thread_gets_the_python_loop(monkeypatch):
    w = weights()

    def run():
        return is_native(bb.scan(lambda h, x: (np.tanh(h @ w + x), None), START, XS)[0])

    assert run()
    with np.errstate(invalid="raise"):
        assert not run()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "gettrace", lambda: print)
        assert not run()
    monkeypatch.setattr(large_scans.threading, "enumerate", lambda: [threading.current_thread(), threading.Thread()])
    assert not run()


@pytest.mark.parametrize(
    "body",
    [
        lambda h, x: (h / 2 + x * (2 if isinstance(h, np.ndarray) else 3), x),
        lambda h, x: (h / 2 + x * (2 if np.isscalar(x.sum()) else 3), x),
        lambda h, x: (h / 2 + len(str(x[0, 0])), x),
        lambda h, x: (np.linalg.solve(x @ x.T + np.eye(64), h + x), x),
        lambda h, x: (h / 2 + np.linalg.cholesky(x @ x.T + np.eye(64)), x),
    ],
    ids=["isinstance", "isscalar", "str", "solve", "cholesky"],
)
def test_bodies_that_ask_about_types_or_factor_matrices(body):
    np.testing.assert_allclose(bb.scan(body, START, XS)[0], by_hand(body, START)[0], atol=1e-9)


def test_a_python_number_in_the_carry_has_pythons_arithmetic():
    assert bb.scan(lambda c, x: ((c[0] + x, c[1] * 2**40 % (2**61 - 1)), None), (START, 1), XS)[0][1] == 2 ** (800 % 61)
    with pytest.raises(ZeroDivisionError):
        bb.scan(lambda c, x: ((c[0] + x * (1 / c[1]), c[1] - 1), None), (START, 5), XS)


def test_a_body_can_trap_and_catch_errors_at_a_late_step():
    table = np.arange(10.0)

    def catching(h, index):
        try:
            return h + table[index], None
        except IndexError:
            return h, None

    def trapping(h, x):
        with np.errstate(invalid="raise"):
            return h + np.sqrt(x), None

    assert (bb.scan(catching, START, np.arange(20))[0] == 45).all()
    with pytest.raises(FloatingPointError):
        bb.scan(trapping, START, XS)


def test_a_look_up_by_a_computed_number_is_right_or_refused():
    def count(start):
        return bb.scan(lambda total, index: (total + (index in {3, 4}), None), start, np.arange(20))[0]

    assert (count(START) == 2).all()
    with pytest.raises(bb.CompileError, match="set or dict"):
        bb.compile(count)(START)
