"""Compiled gradients of random nested loops, against those of the same steps run by Python."""

import math
from unittest import mock

import numpy as np

import bibun as bb
from bibun.control.sweeps import checkpoints, plans
from bibun.lowering.memory import Launch
from bibun.ops.primitive import Primitive
from bibun.tape.tape import Tape
from hunts.kernels.random_loops import random_loops


class InPython(Primitive):
    """A loop or a branch as Python's own, so that an eager graph has only the steps that ran."""

    multiple = True

    def __init__(self, primitive):
        self.primitive = primitive

    def __call__(self, *operands, **params):
        if self.primitive.name == "cond":
            return params["when_true" if operands[0] else "when_false"].replay(operands[1:])
        values, carried = list(operands), params["carried"]
        for _ in range(params["length"]) if "length" in params else iter(lambda: params["test"].replay(values)[0], 0):
            values[:carried] = params["body"].replay(values)
        return values[:carried]


def in_python(tape):
    def replaced(node):
        params = {name: in_python(each) if isinstance(each, Tape) else each for name, each in node.params.items()}
        return node._replace(primitive=InPython(node.primitive), params=params) if node.primitive.has_body else node

    return Tape(tuple(map(replaced, tape.nodes)), tape.inputs, tape.outputs)


def check_loop_gradients(seed):
    """The loops start from roots of which some have an infinite slope, so that a wrong cotangent mask shows too."""
    tape, (*arrays, counter), _, _ = random_loops(seed)
    rng = np.random.default_rng(seed)
    squares = [np.asarray(x**2 * (rng.random(x.shape) > 0.1)) for x in arrays]
    weights = [rng.normal(size=x.shape) if rng.random() < 0.7 else None for x in arrays[1:]]
    wanted = tuple(at for at in range(len(arrays)) if at == seed % len(arrays) or rng.random() < 0.7)

    def gradient(tape):
        def loss(*given):
            first, *rest = tape.replay([*map(np.sqrt, given[:-1]), given[-1]])
            return np.sum(first[1:] ** 2) + sum(
                np.sum(x * w) for x, w in zip(rest, weights, strict=True) if w is not None
            )

        return bb.value_and_grad(loss, wanted)

    with np.errstate(all="ignore"):
        value, slopes = gradient(in_python(tape))(*squares, counter)
    compiled = bb.compile(gradient(tape))
    budget, steps = rng.choice([plans.BUDGET, 8, 512]), rng.choice([checkpoints.MOST_STEPS, 1024])
    with mock.patch.object(plans, "BUDGET", int(budget)), mock.patch.object(checkpoints, "MOST_STEPS", int(steps)):
        found_value, found = compiled(*squares, counter)
    (executable,) = compiled.executables
    kernels = [step.kernel for step, _ in executable.linked.positions if isinstance(step, Launch)]
    assert not executable.callbacks
    assert max(math.prod(each.lengths) for each in kernels) <= max(arrays[0].size, 1000), "a kernel copies the stack"
    np.testing.assert_allclose(found_value, value, rtol=1e-9)
    for got, expected in zip(found, slopes, strict=True):
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(got), is_finite)
        np.testing.assert_allclose(np.where(is_finite, got, 0), np.where(is_finite, expected, 0), rtol=1e-7, atol=1e-9)
