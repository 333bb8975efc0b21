"""What cannot be compiled raises, at the user's line, and has had no effect since its last cut."""

import contextlib
import threading
import traceback

import numpy as np
import pytest

import bibun as bb
from bibun import compilation, optim
from bibun.capture import recording

X = np.array([1.0, 2.0, 3.0])
LONG = np.ones(1001)
rng, history = np.random.default_rng(0), []

REFUSED = {
    "float as a key": (lambda x: {x[0]: 1}, "Compare it with =="),
    "draw in a long loop": (lambda x: bb.scan(lambda c, _: (c + rng.normal(), None), x, length=1001), "only once"),
    "print in a batch": (lambda x: bb.vmap(lambda y: bb.cond(y > 0, lambda: print("up"), tuple))(x), "bb.debug_print"),
    "append in a long loop": (lambda x: bb.scan(lambda c, y: (c, history.append(y)), None, LONG), "changes history"),
    "if in a long loop": (lambda x: bb.scan(lambda c, y: (c, "+" if y > 0 else 0), x, LONG), "on one path"),
    "print in a transform": (lambda x: bb.grad(lambda v: print(v) or v.sum())(x), "bb.debug_print"),
}


@pytest.mark.parametrize(("offence", "remedy"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_gives_the_line_and_the_remedy_and_changes_nothing(offence, remedy, capsys):
    w, calls = bb.Parameter(X.copy()), [0]
    data, opt = w.data, optim.Adam([w])
    before = opt.state_dict(), rng.bit_generator.state

    @bb.compile
    def step(x):
        calls[0] += 1
        opt.zero_grad()
        (w * x).sum().backward()
        opt.step()
        offence(x)

    for _ in range(2):
        with pytest.raises(bb.CompileError, match=remedy) as caught:
            step(X)
    assert str(caught.value).startswith(f"{__file__}, line {offence.__code__.co_firstlineno}:")
    assert w.data is data
    np.testing.assert_equal((data, w.grad, opt.state_dict(), rng.bit_generator.state), (X, None, *before))
    assert (history, calls, capsys.readouterr().out) == ([], [0], "")


def keyed(x):
    return {x[0]: 1}


def test_a_traceback_is_short_and_has_the_users_frames():
    with pytest.raises(bb.CompileError) as caught:
        bb.compile(lambda x: keyed(x) + 1)(X)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert [frame.name for frame in frames[-2:]] == ["<lambda>", "keyed"]
    assert frames[-1].line == "return {x[0]: 1}"
    assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 25


def test_the_functions_own_handlers_do_not_hide_a_refusal():
    def excepting(x):
        try:
            return keyed(x)
        except Exception:
            return x

    def suppressing(x):
        with contextlib.suppress(TypeError):
            return keyed(x)

    for function in (excepting, suppressing):
        with pytest.raises(bb.CompileError):
            bb.compile(function)(X)


def test_a_refusal_releases_a_lock_and_leaves_no_mode_on():
    lock = threading.Lock()

    @bb.compile
    def function(x):
        with lock, bb.no_grad(), np.errstate(all="ignore"):
            return keyed(x)

    settings = np.geterr()
    with pytest.raises(bb.CompileError):
        function(X)
    assert not lock.locked() and np.geterr() == settings and (bb.Parameter(X) * 2).requires_grad


def test_an_ordinary_error_is_the_one_that_eager_code_raises():
    total = np.zeros(3)

    @bb.compile
    def function(x):
        total[...] += 1
        return total + x

    with pytest.raises(ValueError, match=r"\(3,\).* \(2,\)"):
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


def test_reading_a_gradient_that_a_branch_left_none_raises():
    w = bb.Parameter(2.0)

    @bb.compile
    def step(flag, v):
        w.grad = None
        bb.cond(flag, lambda: v * w, lambda: v * 1).backward()
        return w.grad * 1

    assert step(np.array(True), bb.Variable(3.0)).item() == 3
    with pytest.raises(ValueError, match="is None on this call"):
        step(np.array(False), bb.Variable(3.0))


def test_reading_a_captured_array_past_the_limit_names_the_limit():
    def chosen_by(table):
        return bb.compile(lambda x: bb.scan(lambda c, _: ([-c, c, c, c][int(table[0])], None), x, length=1001)[0])(X)

    assert chosen_by(np.full(2**17, 3.0)).tolist() == X.tolist()
    with pytest.raises(bb.CompileError, match=r"1,048,584 bytes.* 1 MiB"):
        chosen_by(np.ones(2**17 + 1))


def test_too_many_cuts_are_refused(monkeypatch):
    monkeypatch.setattr(recording, "MOST_CUTS", 10)

    @bb.compile
    def halve(x):
        while x.sum() > 1:
            x = x / 2
            rng.bit_generator.advance(0)
        return x

    assert halve(X).sum() == 0.75
    with pytest.raises(bb.CompileError, match=r"bb\.while_loop"):
        halve(X * 1000)


def test_a_python_with_unknown_bytecode_is_told_so(monkeypatch):
    monkeypatch.setattr(compilation, "IS_SUPPORTED", False)
    with pytest.raises(bb.CompileError, match=r"3\.11 to 3\.15"):
        bb.compile(keyed)


def test_a_rule_that_cannot_be_traced_may_not_log_its_trial():
    calls = []

    class Logged(bb.Function):
        def forward(self, x):
            calls.append(x.sum())
            return np.asarray(x.tolist())

    with pytest.raises(bb.CompileError, match="changes calls"):
        bb.compile(lambda x: bb.scan(lambda c, _: (Logged()(c), None), x, length=2))(X)
    assert not calls


def test_a_callback_for_floating_point_errors_is_refused():
    def function(x):
        with np.errstate(invalid="call", call=print):
            return np.log(x)

    with pytest.raises(bb.CompileError, match="around the call"):
        bb.compile(function)(X)
