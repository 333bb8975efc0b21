"""Changes between calls that one guard alone can see."""

import builtins
import gc
import types

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim

X = np.array([1.0, -2.0, 3.0])


def test_a_new_global_of_a_script_hides_a_builtin(as_eager):
    def scenario(compile):
        script = {"__name__": "__main__"}
        function = compile(eval("lambda x: abs(x)", script))
        yield function(X), function(X)
        script["abs"] = np.square
        yield function(X)

    as_eager(scenario)


def test_arguments_that_share_their_code_but_not_their_globals(as_eager):
    def scenario(compile):
        code, call = eval("lambda x: x * SCALE").__code__, compile(lambda function, x: function(x))
        for scale in (2, 2, 3):
            yield call(types.FunctionType(code, {"__name__": "settings", "SCALE": scale}), X)

    as_eager(scenario)


def test_an_argument_that_turns_out_to_be_a_captured_object(as_eager):
    class Cell:
        def __init__(self, value):
            self.value = value

    def scenario(compile):
        captured = Cell(X + 1)

        @compile
        def function(cell, x):
            cell.value = x * 2
            return captured.value + 0

        for cell in (Cell(X + 2), Cell(X + 3), captured):
            yield function(cell, X)

    as_eager(scenario)


class Tied(nn.Module):
    def __init__(self):
        self.listed, self.named = [nn.Linear(1, 1, bias=False)], {"last": nn.Linear(1, 1, bias=False)}
        self.named["last"].weight = nn.init.constant_(self.listed[0].weight, 4)

    def forward(self, x):
        return self.named["last"](self.listed[0](x))


def test_a_parameter_shared_between_a_list_and_a_dict_is_updated_once_a_step_and_leaves_no_cycles():
    model = Tied()
    optimizer = optim.SGD(model.parameters(), lr=0.25)

    @bb.compile
    def step(x):
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return loss

    x = np.ones((1, 1), np.float32)
    assert [step(x).item() for _ in range(3)] == [16, 4, 1]
    gc.collect()
    gc.disable()
    try:
        assert [step(x).item() for _ in range(2)] == [1 / 4, 1 / 16]
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [lambda step: step, bb.compile], ids=["eager", "compiled"])
def test_an_index_just_out_of_range_leaves_the_optimizer_as_it_was(wrap):
    table = bb.Parameter(X.copy())
    optimizer = optim.Adam([table])

    @wrap
    def step(index):
        optimizer.zero_grad()
        table[index].sum().backward()
        optimizer.step()

    step(np.array([-3, 2])), step(np.array([0, 1]))
    before = table.data.copy(), optimizer.state_dict()
    for wrong in (3, -4):
        with pytest.raises(IndexError, match=f"index {wrong} "):
            step(np.array([0, wrong]))
    np.testing.assert_equal((table.data, optimizer.state_dict()), before)


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="frozendict came with Python 3.15")
@pytest.mark.parametrize(
    "read",
    [lambda d: d["w"], lambda d: sum(d.values()), lambda d: dict(d)["w"], lambda d: sum(d[key] for key in d)],
)
def test_a_parameter_in_a_frozendict_is_read_on_each_call(read):
    weights = builtins.frozendict(w=bb.Parameter(1.0))
    scaled = bb.compile(lambda x: read(weights) * x)
    assert scaled(3.0).item() == 3
    weights["w"].data[...] = 5
    assert scaled(3.0).item() == 15
    assert len(scaled.last_path) == 1
