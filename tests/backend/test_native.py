"""The shared runners notice an operation that has a kernel but is sent to Python."""

import numpy as np
import pytest
from ops.runners import compiled

from bibun.backends.cpu import scheduling
from bibun.codegen.elementwise import LOWERING_RULES
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare
from hunts.native import MAY_CALL_BACK


def through_the_back_end(function, arrays):
    compare(record(function, list(map(type_of, arrays)))[0], arrays, tolerance=1e-14)


@pytest.mark.parametrize("run", [compiled, through_the_back_end])
@pytest.mark.parametrize("name", ["gather", "contract", "sum", "power"])
def test_a_lost_kernel_is_noticed(name, run, monkeypatch):
    def function(x, index):
        return [(x[index] @ x).sum(0) ** x[0]]

    arrays, has_kernel = [np.arange(9.0).reshape(3, 3) / 9, np.array([2, 0])], scheduling.has_kernel
    run(function, arrays)
    monkeypatch.setattr(
        scheduling, "has_kernel", lambda node, tape: node.primitive.name != name and has_kernel(node, tape)
    )
    with pytest.raises(AssertionError, match=f"'{name}'.* ran in Python"):
        run(function, arrays)


def test_nothing_that_has_a_lowering_rule_may_call_back():
    assert MAY_CALL_BACK.isdisjoint(LOWERING_RULES)
