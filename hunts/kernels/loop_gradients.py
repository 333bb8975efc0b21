"""Compiled gradients of random nested loops, against those of the same steps run by Python."""

import contextlib
import math
from unittest import mock

import numpy as np

import bibun as bb
from bibun.control.sweeps import checkpoints, nested
from bibun.lowering.memory import Launch
from bibun.ops.primitive import Primitive
from bibun.tape.tape import Tape
from bibun.trees import flatten, tree_map
from hunts.kernels.comparison import short_as_long, small_as_large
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


def check_loop_gradients(seed, mode="gradient"):
    """The loops start from roots. For a first derivative some have an infinite slope, so that a wrong mask shows."""
    tape, (*arrays, counter), _, _ = random_loops(seed)
    rng = np.random.default_rng(seed)
    zeros = 0.1 if mode == "gradient" else 0
    squares = [np.asarray((0.1 + x**2) * (rng.random(x.shape) >= zeros)) for x in arrays]
    weights = {at: rng.normal(size=x.shape) for at, x in enumerate(arrays) if at and rng.random() < 0.7}
    wanted = tuple(at for at in range(len(arrays)) if at == seed % len(arrays) or rng.random() < 0.7)

    def gradient(tape):
        def loss(*given):
            results = tape.replay([*map(np.sqrt, given[:-1]), given[-1]])
            return np.sum(results[0][1:] ** 2) + sum(np.sum(results[at] * weight) for at, weight in weights.items())

        return bb.value_and_grad(loss, wanted)

    with np.errstate(all="ignore"):
        expected = MODES[mode](gradient(in_python(tape)), _one_by_one)(*squares, counter)
    compiled = bb.compile(MODES[mode](gradient(tape), bb.vmap))
    budget, steps = rng.choice([nested.BUDGET, 8, 512]), rng.choice([checkpoints.MOST_STEPS, 1024])
    patches = mock.patch.object(nested, "BUDGET", int(budget)), mock.patch.object(checkpoints, "MOST_STEPS", int(steps))
    with patches[0], patches[1], rng.choice([short_as_long, small_as_large, contextlib.nullcontext])():
        found = compiled(*squares, counter)
    (executable,) = compiled.executables
    largest = max(math.prod(step.kernel.lengths) for step, _ in executable.linked.positions if isinstance(step, Launch))
    assert largest <= max(2 * (len(arrays[0]) + 2) ** 2, 1000), "a kernel copies the stack"
    assert not executable.callbacks
    for got, right in zip(flatten(found)[0], flatten(expected)[0], strict=True):
        np.testing.assert_array_equal(np.isfinite(got), is_finite := np.isfinite(right))
        np.testing.assert_allclose(np.where(is_finite, got, 0), np.where(is_finite, right, 0), rtol=1e-7, atol=1e-9)
    return executable


def _one_by_one(function):
    return lambda *batches: tree_map(lambda *rows: np.stack(rows), *map(function, *batches))


def _forward_over_reverse(gradient, _):
    return lambda x, *rest: bb.jvp(lambda x: gradient(x, *rest), (x,), (np.cos(x),))


def _reverse_over_reverse(gradient, _):
    return bb.grad(lambda *given: sum(np.sum(np.sin(slope)) for slope in gradient(*given)[1]), (0, 1))


def _batched(gradient, vmap):
    """The examples differ in one array, and in the integer that decides indices, branches and numbers of steps."""
    return lambda x, *rest: vmap(lambda x, counter: gradient(x, *rest[:-1], counter))(
        np.stack([x, x + 1]), np.stack([rest[-1], rest[-1] // 2])
    )


MODES = {
    "gradient": lambda gradient, _: gradient,
    "forward over reverse": _forward_over_reverse,
    "reverse over reverse": _reverse_over_reverse,
    "batched": _batched,
}
