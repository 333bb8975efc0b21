"""Places where a trace could differ from the eager run without a word."""

import numbers

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("make", [optim.Adam, optim.AdamW, lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1)])
def test_a_branch_that_is_not_taken_is_not_updated(as_eager, make, looped):
    def scenario(compile):
        shared, left, right = layers = nn.ModuleList([nn.Linear(2, 2) for _ in range(3)])
        optimizer = make(layers.parameters())

        def step(carry, x):
            optimizer.zero_grad()
            y = bb.cond(x[0] > 0, left, lambda h: right(h) * right.bias.sum(), shared(x))
            (y**2).sum().backward()
            nn.utils.clip_grad_norm_(layers.parameters(), 0.5)
            optimizer.step()
            return carry, None

        run = compile(lambda x: bb.scan(step, None, x[None]) if looped else step(None, x))
        for sign in (1, 1, -1, 1, -1, -1):
            run(np.float32([sign, 2]))
            yield list(layers.state_dict().values())

    as_eager(scenario)


@pytest.mark.parametrize("inside", ["forward", "backward", "update"])
def test_nested_branches_leave_gradients_unset(as_eager, inside):
    def scenario(compile):
        layers = nn.ModuleList([nn.Linear(2, 2) for _ in range(4)])
        optimizer = optim.Adam(layers.parameters())

        def rest(h, x):
            return bb.cond(x[1] * 2 > 0, layers[2], layers[3], h)

        def forward(x):
            return (bb.cond(x[0] > 0, lambda h, x: layers[1](h), rest, layers[0](x), x) ** 2).sum()

        def backward(x):
            optimizer.zero_grad()
            forward(x).backward()

        def update(x):
            backward(x)
            optimizer.step()

        forward = compile(forward) if inside == "forward" else forward
        backward = compile(backward) if inside == "backward" else backward
        update = compile(update) if inside == "update" else update
        for x in ([1, 1], [-1, 1], [-1, -1], [1, -1], [-1, 1]):
            update(np.float32(x))
            yield [each.grad is None for each in layers.parameters()], list(layers.state_dict().values())

    as_eager(scenario)


@pytest.mark.parametrize("divide", [lambda a: 1 / a, lambda a: 2 // a, lambda a: a % (a * a), lambda a: a**-1])
def test_python_numbers_do_not_divide_by_zero(divide):
    total = np.zeros(2)

    @bb.compile
    def add(a):
        total[...] += divide(a)

    add(2.0)
    with pytest.raises(ZeroDivisionError):
        add(0.0)
    with pytest.raises(ZeroDivisionError) as caught:
        bb.compile(lambda x: divide(x.item()))(np.zeros(1))
    line = divide.__code__.co_firstlineno
    assert f"test_like_python.py, line {line}" in str(caught.value) or caught.traceback[-1].lineno + 1 == line
    assert total.tolist() == [divide(2.0)] * 2


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_arrays_and_guarded_numbers_may_meet_zero():
    assert bb.compile(lambda x, a: x / a + np.divide(1, a))(np.ones(1), 0.0) == np.inf
    assert "check_index" not in str(bb.trace(lambda a, b: a / b, 1.0, 2.0))
    guarded = bb.compile(lambda a: bb.cond(a != 0, lambda: 1 / a, lambda: a))
    assert [guarded(2.0), guarded(0.0)] == [0.5, 0]


@pytest.mark.parametrize("module", ["__main__", "script"])
def test_a_new_global_hides_a_builtin(module):
    namespace = {"__name__": module}
    compiled = bb.compile(eval("lambda x: abs(x)", namespace))
    assert compiled(np.array(-2.0)) == 2
    namespace["abs"] = np.square
    assert compiled(np.array(-2.0)) == 4


def _asking(x):
    kinds = (np.ndarray, float, numbers.Real, bb.Variable)
    return 1 + sum(0.01 * 2**at for at, kind in enumerate(kinds) if isinstance(x, kind))


def _in_a_loop(x):
    for _ in range(12):
        x = x * _asking(x) * _asking(x.sum())
    return x.sum()


def _in_a_scan(x):
    return bb.scan(lambda x, _: (x * _asking(x), None), x, length=12)[0].sum()


@pytest.mark.parametrize("function", [lambda x: x.sum() * _asking(x) * _asking(x[0]), _in_a_loop, _in_a_scan])
@pytest.mark.parametrize(
    "transform",
    [
        bb.grad,
        lambda f: lambda x: bb.jvp(f, (x,), (x,)),
        lambda f: lambda x: bb.vmap(f)(np.stack([x, x])),
        lambda f: lambda x: f(bb.Variable(x, requires_grad=True)),
    ],
    ids=["grad", "jvp", "vmap", "Variable"],
)
def test_isinstance_under_a_transform(as_eager, transform, function):
    as_eager(lambda decorator: [decorator(transform(function))(np.ones(2))])
