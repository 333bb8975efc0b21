"""Users' own operations under `compile`: what they read and change happens when it would eagerly."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg

import bibun as bb

X = np.array([1.0, 2.0, 3.0])


def untraceable(x):
    return linalg.toeplitz(x)[0] * 1


def test_a_rule_that_cannot_be_traced_runs_once_and_in_its_place(as_eager, capsys):
    def scenario(compile):
        s, w = SimpleNamespace(log=[], gain=X.copy(), calls=np.zeros(1)), bb.Parameter(X.copy())

        class Scaled(bb.Function):
            def forward(self, x):
                s.log.append("before")
                s.calls[0] += 1
                y = untraceable(x) * s.gain
                s.log.append("after")
                print("forward")
                return y

            def backward(self, gradient):
                found = untraceable(gradient.data) * s.gain
                s.log.append("backward")
                return found

        doubled = bb.elementwise(lambda x: (untraceable(x) * 2, s.log.append("doubled"))[0], 2.0)

        @compile
        def step(x):
            s.gain += 1
            s.log.append("step")
            loss = doubled(Scaled()(w * x)).sum()
            if x[0] > 1:
                s.gain += 1
            loss.backward()
            return loss.item(), s.calls[0]

        for scale in (1, 1, 2, 2):
            yield step(X * scale), s.log, w.grad, capsys.readouterr().out

    as_eager(scenario)


def test_a_rule_that_a_loop_calls_back_sees_what_the_call_has_written():
    gain = X.copy()
    scaled = bb.elementwise(lambda x: untraceable(x) * gain, 1.0)

    @bb.compile
    def run(x):
        gain[...] += 1
        return bb.scan(lambda c, _: (scaled(c), None), x, length=2)[0]

    for call in (1, 2):
        np.testing.assert_array_equal(run(X), X * (X + call) ** 2)


CHANGES = {
    "s.strength": lambda s: setattr(s, "strength", 5.0),
    "s.weights": lambda s: s.weights.fill(5),
    "len": lambda s: s.stages.append(1),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_later_backward_pass_is_refused_if_what_its_rule_reads_has_changed(path):
    s, w = SimpleNamespace(strength=2.0, weights=X.copy(), stages=[0], unread=0), bb.Parameter(X.copy())

    class Reversed(bb.Function):
        def forward(self, x):
            return x * s.strength

        def backward(self, gradient):
            return -gradient * s.strength * s.weights * len(s.stages)

    model = bb.compile(lambda: Reversed()(w).sum())
    for _ in range(2):
        loss, w.grad = model(), None
        s.unread += 1
        loss.backward()
        np.testing.assert_array_equal(w.grad.data, -2 * X)
    loss = model()
    CHANGES[path](s)
    with pytest.raises(RuntimeError, match=f"rule reads {path}.* changed since"):
        loss.backward()
