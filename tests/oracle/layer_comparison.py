"""Runs one layer in bibun and in PyTorch, from the same weights, and compares all that it computes."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

import bibun as bb
from bibun import nn, optim
from hunts.native import assert_native

torch.set_num_threads(1)

# The dtype, whether to compile, and the seeds of the random configurations. Compiling is the slow part.
RUNS = [
    *(pytest.param(np.float64, False, seed, id=f"eager-float64-{seed}") for seed in range(24)),
    *(pytest.param(np.float32, False, seed, id=f"eager-float32-{seed}") for seed in range(24, 30)),
    *(pytest.param(np.float64, True, seed, id=f"compiled-float64-{seed}") for seed in range(2)),
    *(pytest.param(np.float32, True, seed, id=f"compiled-float32-{seed}") for seed in range(24, 27)),
]
TOLERANCE = {np.float64: 1e-9, np.float32: 2e-4}


class Constant(NamedTuple):
    """A float argument that gets no gradient."""

    array: np.ndarray


class Case(NamedTuple):
    make: object
    """Builds the layer from either library's `nn`."""
    inputs: list
    options: dict | None = None
    """Keyword arguments of the call."""


def layer(name, *args, **kwargs):
    def make(library):
        convert = (lambda x: x) if library is nn else torch.tensor
        return getattr(library, name)(*args, **{k: convert(v) if hasattr(v, "shape") else v for k, v in kwargs.items()})

    return make


def function(name, **kwargs):
    """A function of `nn.functional`, as a layer with no parameters."""

    def make(library):
        class Call(library.Module):
            def forward(self, *args, **options):
                return getattr(library.functional, name)(*args, **kwargs, **options)

        return Call()

    return make


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def flag(rng):
    return pick(rng, False, True)


def sizes(rng, low, high, count):
    return tuple(int(n) for n in rng.integers(low, high + 1, count))


def compare(case, dtype, compiled, rng, twice=True):
    ours, theirs = case.make(nn).to(dtype), case.make(torch.nn).to(getattr(torch, np.dtype(dtype).name))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += torch.tensor(rng.normal(0, 0.2, tuple(parameter.shape)))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    our_inputs, our_options, our_leaves = _arguments(case, dtype, bb.Variable, lambda x: x)
    their_inputs, their_options, their_leaves = _arguments(
        case, dtype, lambda x: torch.tensor(x, requires_grad=True), torch.tensor
    )
    our_leaves += ours.parameters()
    their_leaves += theirs.parameters()
    probes = []
    our_optimizers, their_optimizers = (
        [library.SGD(model.parameters(), lr=1e-3, momentum=0.5)] if list(model.parameters()) else []
        for library, model in ((optim, ours), (torch.optim, theirs))
    )

    def step(inputs, options):
        for leaf in our_leaves:
            leaf.grad = None
        outputs = _flat(ours(*inputs, **options))
        _score(outputs, probes).backward()
        for optimizer in our_optimizers:
            optimizer.step()
        return [output.data if isinstance(output, bb.Variable) else output for output in outputs]

    run = bb.compile(step) if compiled else step
    # Ten updates, then evaluation. The first calls of a compiled function may run eagerly, so each mode has several.
    for training in [True] * (10 if our_optimizers else 3) + [False] * 3 * bool(list(theirs.buffers())):
        ours.train(training), theirs.train(training)
        expected = _flat(theirs(*their_inputs, **their_options))
        probes[:] = probes or [rng.normal(size=tuple(y.shape)).astype(dtype) for y in expected]
        for leaf in their_leaves:
            leaf.grad = None
        _score(expected, map(torch.tensor, probes)).backward()
        for optimizer in their_optimizers:
            optimizer.step()
        _agree("output", run(our_inputs, our_options), expected, dtype)
        _agree("gradient", [leaf.grad.data for leaf in our_leaves], [leaf.grad for leaf in their_leaves], dtype)
        _agree("state", ours.state_dict().values(), theirs.state_dict().values(), dtype)
    if compiled:
        assert_native(*run.executables)

    if twice and dtype == np.float64:
        directions = [rng.normal(size=leaf.shape) for leaf in our_leaves]
        ours.train(), theirs.train()

        def curvature(inputs, options):
            for leaf in our_leaves:
                leaf.grad = None
            _score([y * y for y in _flat(ours(*inputs, **options))], probes).backward(create_graph=True)
            slope = _score([leaf.grad for leaf in our_leaves], directions)
            for leaf in our_leaves:
                leaf.grad = None
            slope.backward()

        run = bb.compile(curvature) if compiled else curvature
        for _ in range(1 + 2 * compiled):
            run(our_inputs, our_options)
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                squares = [y * y for y in _flat(theirs(*their_inputs, **their_options))]
        first = torch.autograd.grad(_score(squares, map(torch.tensor, probes)), their_leaves, create_graph=True)
        second = torch.autograd.grad(_score(first, map(torch.tensor, directions)), their_leaves)
        _agree("second derivative", [leaf.grad.data for leaf in our_leaves], second, dtype)


def _arguments(case, dtype, leaf, constant):
    """The inputs and options for one library, and those of them that get gradients."""
    leaves = {}

    def convert(x):
        if isinstance(x, Constant):
            return constant(x.array.astype(dtype))
        if isinstance(x, tuple | list):
            return tuple(map(convert, x))
        if not isinstance(x, np.ndarray):
            return x
        return leaves.setdefault(id(x), leaf(x.astype(dtype))) if x.dtype.kind == "f" else constant(x)

    inputs, options = convert(case.inputs), {key: convert(x) for key, x in (case.options or {}).items()}
    return inputs, options, list(leaves.values())


def _flat(result):
    if isinstance(result, tuple):
        return [leaf for part in result for leaf in _flat(part)]
    return [] if result is None else [result]


def _score(outputs, probes):
    return sum((output * probe).sum() for output, probe in zip(outputs, probes, strict=True))


def _agree(what, found, expected, dtype):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        theirs = theirs.detach().numpy()
        tolerance = TOLERANCE[dtype] * max(np.abs(theirs).max(), 1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True, err_msg=f"{what} {index}")
