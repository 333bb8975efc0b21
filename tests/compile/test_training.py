"""Gradients, optimizers and layers under compile."""

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(6, 4)).astype(np.float32), RNG.integers(3, size=6).astype(np.uint8)
V = np.array([1.0, 2.0, 3.0])


def training(compile, *middle, optimizer=optim.Adam):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), *middle, nn.Linear(5, 3))
    opt = optimizer(model.parameters(), lr=0.01)

    @compile
    def step(x, labels):
        opt.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        opt.step()
        return loss

    return model, opt, step


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam])
def test_a_step_is_traced_once_whatever_happens_to_old_gradients_and_the_rate(optimizer, as_eager):
    def scenario(compile):
        model, opt, step = training(compile, optimizer=optimizer)
        kept = []
        for i in range(12):
            opt.param_groups[0]["lr"] = 0.1 / (1 + i)
            yield float(step(X, LABELS))
            if i % 3 == 0:
                kept.append(model[0].weight.grad)
            elif i % 3 == 1:
                opt.zero_grad()
        yield kept, model.state_dict()

    assert len(as_eager(scenario)[0]._tree.roots) == 1


def test_modes_and_frozen_replaced_or_loaded_layers_are_honoured(as_eager):
    def scenario(compile):
        model, _, step = training(compile, nn.Dropout(0.5), nn.BatchNorm1d(5))
        saved = model.state_dict()
        for change in (
            *(model.eval, model.train, lambda: model[0].requires_grad_(False), lambda: model.load_state_dict(saved)),
            *(lambda: model.__setitem__(1, nn.ReLU()), model[0].requires_grad_, lambda: bb.seed(5), lambda: None),
        ):
            yield step(X, LABELS), step(X, LABELS), model.state_dict()
            change()

    as_eager(scenario)


def test_a_step_may_switch_the_mode_and_freeze_layers_itself(as_eager):
    def scenario(compile):
        model, _, inner = training(lambda function: function, nn.Dropout(0.5))

        @compile
        def step(x):
            model.train()
            model[0].requires_grad_(False)
            loss = inner(x, LABELS)
            model[0].requires_grad_(True)
            return loss

        for _ in range(3):
            yield step(X), step(X), model.training, list(model.parameters())
            model.eval()

    assert len(as_eager(scenario)[0].executables) == 1


def test_gradients_accumulate_across_calls(as_eager):
    def scenario(compile):
        model = nn.Linear(4, 3)
        opt = optim.SGD(model.parameters(), lr=0.1)
        accumulate = compile(lambda x, labels: F.cross_entropy(model(x), labels).backward())
        update = compile(lambda: (opt.step(), opt.zero_grad()))
        for i in range(9):
            accumulate(X + i, LABELS)
            if i % 3 == 2:
                update()
            if i % 4 == 0:
                yield model.weight, model.weight.grad

    assert [len(each._tree.roots) for each in as_eager(scenario)] == [2, 1]


def test_a_label_out_of_range_changes_nothing():
    model, opt, step = training(bb.compile)
    step(X, LABELS)
    before = model.state_dict(), opt.state_dict()
    with pytest.raises(IndexError):
        step(X, LABELS + 3)
    np.testing.assert_equal((model.state_dict(), opt.state_dict()), before)


def test_variables_as_arguments(as_eager):
    def scenario(compile):
        @compile
        def step(a, b):
            loss = (a * b * b).sum()
            loss.backward()
            b.data -= 0.1 * b.grad.data
            return loss

        for i in range(3):
            a, b = bb.Variable(V + i), bb.Variable(V - i)
            yield step(a, b), a.grad, b.grad, b
        yield step(a, b), a.grad, b.grad
        c = bb.Variable(V.copy())
        yield step(c, c), c, c.grad
        constant, d = bb.Variable(V, requires_grad=False), bb.Variable(V.copy())
        yield step(constant, d), constant.grad, d.grad

    as_eager(scenario)


def test_backward_passes_through_a_result_at_the_values_that_were_used(as_eager):
    def scenario(compile):
        w = bb.Parameter(V.copy())
        forward = compile(lambda x, data, scale: np.tanh(w * x * data * scale))
        for i in range(3):
            leaf, data = bb.Variable(V / (i + 4)), V / 9
            first, second = forward(leaf * 2, data, 0.5), forward(leaf, data + 1, 0.25)
            data += 1
            w.data *= 0.5
            ((first * second).sum() + (w**2).sum()).backward()
            yield first, w.grad, leaf.grad

    assert len(as_eager(scenario)[0]._tree.roots) == 1


def test_an_unused_result_contributes_nothing(as_eager):
    def scenario(compile):
        a, b = bb.Parameter(V - 1), bb.Parameter(V.copy())
        forward = compile(lambda: (a * a, np.sqrt(a) * b))
        forward()[0].sum().backward()
        yield a.grad, b.grad

    as_eager(scenario)


def test_a_compiled_module_and_a_stored_result_are_differentiable(as_eager):
    def scenario(compile):
        class Cell(nn.Module):
            def __init__(self):
                self.layer, self.h = nn.Linear(4, 4), bb.Variable(X)

            def forward(self, x):
                self.h = np.tanh(self.layer(self.h + x))
                return self.h * 2

        cell = Cell()
        forward = compile(cell)
        sum(forward(X * i).sum() for i in range(4)).backward()
        yield cell.layer.weight.grad, cell.h

    assert len(as_eager(scenario)[0]._tree.roots) == 1


def test_the_grad_mode_selects_a_trace(as_eager):
    def scenario(compile):
        w = bb.Parameter(V)
        forward = compile(lambda: w * 2)
        yield forward()
        with bb.no_grad():
            yield forward()
        yield forward()

    as_eager(scenario)


def test_a_result_that_needs_a_gradient_does_not_become_a_float():
    w = bb.Parameter(V)
    with pytest.raises(TypeError, match="gradient"):
        float(bb.compile(lambda: w.sum())())


def test_backward_raises_where_it_cannot_be_right():
    _, _, step = training(bb.compile)
    with pytest.raises(RuntimeError, match="already called backward"):
        step(X, LABELS).backward()
    w = bb.Parameter(V)
    with pytest.raises(RuntimeError, match="create_graph"):
        bb.compile(lambda: (w**3).sum())().backward(create_graph=True)
    assert w.grad is None


def test_a_second_derivative_inside_the_step(as_eager):
    def scenario(compile):
        w = bb.Parameter(V / 3)

        @compile
        def residual(points):
            x = bb.Variable(points)
            np.sin(w * x).sum().backward(create_graph=True)
            w.grad = None
            return (x.grad**2).sum()

        for _ in range(2):
            residual(V).backward()
            yield w.grad

    as_eager(scenario)


def test_a_result_may_depend_on_a_variable_made_inside(as_eager):
    def scenario(compile):
        def both(x):
            leaf = bb.Variable(x)
            return leaf, leaf**2

        leaf, square = compile(both)(V)
        square.sum().backward()
        hidden = compile(lambda x: both(x)[1])(V)
        hidden.sum().backward()
        yield leaf.grad, hidden

    as_eager(scenario)


def test_a_loop_of_steps_compiles_whole(as_eager):
    def scenario(compile):
        model, _, step = training(compile, nn.Dropout(0.2))
        train = compile(lambda: bb.scan(lambda _, x: (None, step(x, LABELS).detach()), None, np.stack([X, -X, X]))[1])
        yield train(), train(), model.state_dict()

    assert [len(each._tree.roots) for each in as_eager(scenario)] == [0, 1]


def test_a_0_d_result_of_eager_code_is_an_argument_like_any_other():
    double = bb.compile(lambda loss: loss * 2)
    assert [double((bb.Variable(V) * i).sum()).item() for i in range(3)] == [0, 12, 24]
    assert len(double._tree.roots) == 1


@pytest.mark.parametrize("taken", [True, False])
def test_a_leaf_that_only_an_unused_result_reaches_keeps_no_gradient(taken):
    a, b = bb.Parameter(2.0), bb.Parameter(3.0)
    first, _ = bb.compile(lambda flag: (bb.cond(flag, lambda: a * b, lambda: a * 1), b * 5))(np.array(taken))
    first.backward()
    assert float(a.grad) == (3 if taken else 1)
    assert float(b.grad) == 2 if taken else b.grad is None
