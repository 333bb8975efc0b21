"""What a body may do. Compiled code must match eager code, in its results and in the state that it leaves."""

from types import SimpleNamespace

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.trees import flatten

PROGRAMS = []
MODES = pytest.mark.parametrize("prepare", [lambda f: f, lambda f: bb.compile(f)], ids=["eager", "compiled"])


def program(build):
    """`build` gives a function of a float32 vector, and another that gives the state."""
    PROGRAMS.append(build)
    return build


@program
def numbers_stay_weak():
    def step(carry, x):
        time, count, total = carry
        return (time + 0.5, count + 1, total + time * x), (total, time * x, time)

    return lambda xs: bb.scan(step, (0.0, 0, 0), xs), tuple


@program
def carries_are_passed_by_value():
    start = np.zeros(2, np.float32)

    def step(carry, x):
        carry += x
        return carry, carry

    return lambda xs: bb.scan(step, start, xs, reverse=True), lambda: start


@program
def no_steps():
    return lambda xs: bb.scan(lambda c, x: (c + x, {"y": np.stack([x, x])}), xs[0], xs[:0]), tuple


@program
def arrays_are_written():
    counts, history = np.zeros((), int), np.zeros(40)

    def step(carry, x):
        history[counts] = x
        counts[...] += 1
        return carry, None

    return lambda xs: bb.scan(step, None, xs), lambda: (counts, history)


@program
def attributes_are_rebound():
    state = SimpleNamespace(pair=(np.zeros(2), np.ones(2)), last=None)

    def step(carry, x):
        state.pair = (state.pair[1], state.pair[0] + x)
        state.last = x if state.last is None else state.last + x
        return carry, state.last

    def run(xs):
        state.last = None
        return bb.scan(step, None, xs, reverse=True)

    return run, lambda: (state.pair, state.last)


@program
def gradients_pass_state():
    model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def step(carry, x):
        return np.tanh(carry + model(np.stack([x, 1 - x, x * x])[:, None])), None

    def run(xs):
        model.zero_grad()
        (bb.scan(step, np.zeros((3, 4), np.float32), xs)[0] ** 2).sum().backward()

    return run, lambda: (dict(model.state_dict()), model[1].weight.grad, bb.random.counter)


@program
def gradients_pass_attributes():
    w, state = bb.Parameter(np.float32(0.5)), SimpleNamespace(h=None)

    def step(carry, x):
        state.h = np.sin(state.h * w + x)
        return carry, None

    def run(xs):
        w.grad, state.h = None, xs[0]
        bb.scan(step, None, xs)
        state.h.backward()
        state.h = None

    return run, lambda: w.grad


@program
def variables_keep_their_methods():
    w = bb.Parameter(np.float32(0.5))

    def step(h, x):
        with bb.no_grad():
            frozen = h * w
        return np.sin(h * w + h.detach() * x + h.data * w.data + frozen + bb.Variable(h.data)), None

    def run(xs):
        w.grad = None
        bb.scan(step, w * xs[0], xs)[0].backward()

    return run, lambda: w.grad


def trainer(make_optimizer):
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    opt, inputs = make_optimizer(model.parameters()), np.linspace(-1, 1, 8, dtype=np.float32)[:, None]

    def loss_of(x):
        return np.mean((model(inputs) - inputs * x) ** 2)

    return opt, loss_of, lambda: [(p.data, p.grad) for p in model.parameters()]


@program
def training_in_a_scan():
    opt, loss_of, state = trainer(lambda parameters: optim.Adam(parameters, lr=0.01))

    def step(total, x):
        opt.zero_grad()
        loss = loss_of(x + bb.random.random(dtype=np.float32))
        loss.backward()
        opt.step()
        return total + loss, loss

    return lambda xs: bb.scan(step, 0.0, xs), state


@program
def training_in_nested_scans_that_clear_gradients_last():
    opt, loss_of, state = trainer(lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.5))

    def epoch(xs, _):
        bb.scan(lambda carry, x: (carry, loss_of(x).backward()), None, xs)
        opt.step()
        opt.zero_grad()
        return xs, None

    return lambda xs: bb.scan(epoch, xs, length=2), state


@program
def training_with_lazy_state():
    w, moments = bb.Parameter(np.ones(2)), {}

    def step(carry, x):
        w.grad = None
        (w * w * x).sum().backward()
        moments["w"] = moments.get("w", 0) * 0.9 + w.grad.data
        w.data = w.data - 0.1 * moments["w"]
        return carry, w.data

    return lambda xs: bb.scan(step, None, xs), lambda: (w.data, w.grad, moments)


@program
def accumulating_and_scaling_earlier_gradients():
    w = bb.Parameter(np.ones(2))

    def halve(carry, _):
        w.grad.data *= 0.5
        return carry, None

    def run(xs):
        bb.scan(lambda carry, x: (carry, (w * x).sum().backward()), None, xs)
        bb.scan(halve, None, length=2)

    return run, lambda: w.grad


@program
def training_until_done():
    opt, loss_of, state = trainer(lambda parameters: optim.SGD(parameters, lr=0.1))

    def step(value):
        opt.zero_grad()
        loss_of(value[1]).backward()
        opt.step()
        return value[0] + 1, value[1]

    return lambda xs: bb.while_loop(lambda value: value[0] < 3, step, (0, xs[0])), state


@program
def updating_in_one_branch():
    opt, loss_of, state = trainer(lambda parameters: optim.Adam(parameters, lr=0.01))

    def run(xs):
        opt.zero_grad()
        loss_of(xs[1]).backward()
        bb.cond(xs[0] > 0, lambda: opt.step(), lambda: None)

    return run, state


@program
def descending_on_the_carry():
    def step(x, target):
        x = bb.Variable(x.data)
        ((x - target) ** 2).backward()
        return x - 0.1 * x.grad, None

    return lambda xs: bb.scan(step, bb.Variable(xs[0], requires_grad=False), xs)[0].detach(), tuple


@program
def drawing_in_a_condition():
    return lambda xs: bb.while_loop(lambda x: bb.random.random() < 0.8, lambda x: x + 1, xs), lambda: bb.random.counter


@program
def branches_write_their_operands():
    buffer = np.zeros(4, np.float32)

    def add(target, xs, label):
        target[:3] += xs[:3]
        return 1

    return lambda xs: bb.cond(xs[0] > 0, add, lambda *_: xs[1], buffer, xs, "text") * np.float32(1), lambda: buffer


@program
def an_index_is_checked_only_in_its_branch():
    def run(xs):
        index = np.where(xs[0] > 0, 1, 100)
        return bb.cond(index < 3, lambda: xs[index], lambda: xs[0])

    return run, tuple


@program
def drawing_under_transforms():
    def noisy(xs):
        return bb.scan(lambda c, x: (np.sin(c + x * bb.random.random(dtype=np.float32)), None), xs[:2], xs)[0]

    def run(xs):
        return bb.grad(lambda x: noisy(x).sum())(xs), bb.jacobian(lambda x: noisy(np.tile(x, 4)))(xs[:1])

    return run, lambda: bb.random.counter


@program
def drawing_in_a_checkpoint():
    def noisy(xs):
        return bb.scan(lambda c, x: (np.sin(c + x * bb.random.random(dtype=np.float32)), None), 0.0, xs)[0]

    return bb.grad(lambda xs: bb.checkpoint(noisy)(xs)), lambda: bb.random.counter


@program
def a_function_of_the_users_own():
    class Cube(bb.Function):
        def forward(self, x):
            self.x = x
            return x**3

        def backward(self, g):
            return 3 * self.x**2 * g

    return bb.grad(lambda xs: bb.scan(lambda c, x: (Cube()(c) + x, None), xs[0], xs)[0]), tuple


@program
def python_reads_captured_arrays():
    mask, flags = np.array([True, False, True]), np.array([1, 0])

    def step(carry, x):
        return carry + (carry[mask].sum() * x if flags[0] else x), None

    return lambda xs: bb.scan(step, np.ones(3, np.float32), xs), tuple


@pytest.mark.parametrize("build", PROGRAMS)
def test_compiled_equals_eager(build):
    def observe(prepare):
        bb.seed(0)
        function, state = build()
        function, seen = prepare(function), []
        # The last call is traced anew, amid the state that the others left.
        for scale, length in [(1, 4), (0.5, 4), (-1, 4), (0.7, 4), (1, 3)]:
            leaves, structure = flatten((function(np.float32([0.3, -0.2, 0.9, 0.4][:length]) * scale), state()))
            seen.append((structure, [np.array(x.data if isinstance(x, bb.Variable) else x) for x in leaves]))
        return seen

    for (structure, found), (needed, expected) in zip(observe(bb.compile), observe(lambda f: f), strict=True):
        assert structure == needed
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=2e-4, atol=1e-5, strict=True)


def test_eager_scan_is_the_obvious_loop():
    total, ys = bb.scan(lambda c, x: (c + x["a"], c), 0.0, {"a": np.float32([1, 2, 3])}, reverse=True)
    assert (total, total.dtype, ys.tolist(), ys.dtype) == (6, np.float32, [5, 3, 0], np.float32)


def test_the_tape_does_not_grow_with_the_trip_count():
    def size(length):
        f = bb.grad(lambda w: bb.scan(lambda c, _: (np.sin(c * w), None), 1.0, length=length)[0])
        return str(bb.trace(f, np.float64(1))).count("\n")

    assert size(3) == size(10**6)


def thrice(function, *arguments):
    return [function(*arguments) for _ in range(3)]


@MODES
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: bb.scan(lambda c, _: ({"h": x}, None), {"h": x[0]}, x), r"carry\['h'\] is float64\[\] before"),
        (lambda x: bb.scan(lambda c, _: (x, None), x.astype(np.float32), x), r"float32\[3\] before.*astype"),
        (lambda x: bb.scan(lambda c, _: ((c, c), None), (x, x, x), x), "structure"),
        (lambda x: bb.scan(lambda c, _: c, x, x), r"must return \(carry, y\)"),
        (lambda x: bb.scan(lambda c, _: (c, None), x, (x, x[1:])), r"lengths \[3, 2\]"),
        (lambda x: bb.scan(lambda c, _: (c, None), x), "length is None"),
        (lambda x: bb.scan(lambda c, _: (c, None), "text", x), "holds a str"),
        (lambda x: bb.while_loop(lambda c: c.sum() < 9, lambda c: np.concatenate([c, c]), x), r"float64\[6\] after"),
        (lambda x: bb.while_loop(lambda c: c < 9, lambda c: c + 1, x), r"one truth value.*\(3,\)"),
        (lambda x: bb.cond(x > 0, np.sin, np.cos, x), "one truth value"),
    ],
)
def test_mistakes_are_named(prepare, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        thrice(prepare(function), np.ones(3))


def test_traced_branches_must_agree():
    with pytest.raises(TypeError, match=r"float64\[3\] in the true branch but float64\[\] in the false"):
        thrice(bb.compile(lambda x: bb.cond(x[0] > 0, lambda: x, lambda: x[0])), np.ones(3))


def test_python_state_in_a_long_loop_is_refused():
    history = []
    with pytest.raises(bb.CompileError, match="history"):
        thrice(bb.compile(lambda xs: bb.scan(lambda c, x: (c, history.append(x)), None, xs)), np.ones(1001))


def test_a_view_follows_a_write_in_the_body():
    def run(xs):
        table = xs * 2
        head = table[:1]

        def step(carry, x):
            table[...] += x
            return carry + head, None

        return bb.scan(step, xs, xs)

    np.testing.assert_equal(bb.compile(run)(np.ones(1001)), run(np.ones(1001)))


def test_state_writes_under_vmap_are_refused():
    total = np.zeros(())

    def add(x):
        total[...] += 1

    with pytest.raises(TypeError, match="vmap"):
        bb.vmap(lambda x: (bb.cond(x > 0, add, lambda x: None, x), x)[1])(np.array([1.0, -1.0]))
    assert total == 0


def test_updates_in_a_batched_branch_are_refused():
    w = bb.Parameter(1.0)

    def shrink():
        w.data *= 0.5

    with pytest.raises(bb.CompileError, match=r"\.data or \.grad"):
        bb.vmap(lambda x: (bb.cond(x > 0, shrink, lambda: None), x)[1])(np.array([1.0, -1.0]))
    assert w.item() == 1


def test_a_training_loop_cannot_be_differentiated():
    w = bb.Parameter(1.0)

    def step(carry, x):
        w.data *= 0.5
        return carry + w * x, None

    with pytest.raises(bb.CompileError, match="backward"):
        thrice(bb.compile(lambda xs: bb.scan(step, 0.0, xs)[0].backward()), np.ones(3))


@MODES
def test_prints_happen_at_every_step_and_only_in_the_chosen_branch(prepare, capsys):
    def step(carry, x):
        bb.debug_print("{:.1f} {carry}", x, carry=carry)
        bb.cond(x > 1, lambda: bb.debug_print("large"), lambda: None)
        return carry * x, None

    function = prepare(bb.grad(lambda xs: bb.scan(step, 1.0, xs)[0]))
    for _ in range(3):
        np.testing.assert_allclose(function(np.array([2.0, 0.5])), [0.5, 2])
        assert capsys.readouterr().out == "2.0 1.0\nlarge\n0.5 2.0\n"


def test_each_example_prints_in_its_own_branch(capsys):
    def report(x):
        bb.debug_print("saw", x)
        return bb.cond(x > 0, lambda: (bb.debug_print("{} is positive", x), x)[1], lambda: -x)

    assert bb.vmap(report)(np.array([1.0, -2.0])).tolist() == [1, 2]
    assert capsys.readouterr().out == "saw 1.0\nsaw -2.0\n1.0 is positive\n"
