"""Each operation's sample and each layer, against the CPU. Without a GPU, only a few are run."""

import copy
import functools
import os

import numpy as np
import pytest
from ops.runners import assert_same
from ops.samples import SAMPLES, Sample
from ops.test_samples import values_and_gradients

import bibun as bb
from bibun import nn
from bibun.ops.devices import to_device

ON_GPU = bool(os.environ.get("BIBUN_TEST_GPU"))
if ON_GPU:
    from benchmarks.layers import LAYERS
else:
    LAYERS = []

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in sqrt")


@pytest.mark.parametrize(("dtype", "compiled"), [(np.float64, False), (np.float32, True)])
@pytest.mark.parametrize("sample", [*map(Sample, SAMPLES[:: 1 if ON_GPU else 25])], ids=repr)
def test_values_and_gradients_equal_the_cpus(sample, dtype, compiled):
    function, arrays = functools.partial(values_and_gradients, [sample]), sample.arguments(dtype)
    run = bb.compile(function) if compiled else function
    assert_same(run([[to_device(x, "cuda") for x in arrays]]), function([arrays]), dtype)


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])
def test_complex_numbers_equal_the_cpus(wrap):
    def loss(z):
        return np.sum(np.abs(np.fft.fft(np.exp(1j * z) @ z.conj().T)))

    z = np.arange(6).reshape(2, 3) * (0.1 + 0.2j)
    assert_same(wrap(bb.value_and_grad(loss))(to_device(z, "cuda")), bb.value_and_grad(loss)(z))


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case.name)
def test_compiled_layers_equal_the_cpus(case):
    bb.seed(0)
    original, targets, outcomes = case.make(nn), case.targets(), []

    def run(module, x):
        y = case.call(module, x, targets)
        (y * np.cos(np.arange(y.size, dtype=y.dtype)).reshape(y.shape)).sum().backward()
        return [y.data, *(leaf.grad.data for leaf in (x, *module.parameters()) if leaf.requires_grad)]

    for device, function in (("cpu", run), ("cuda", bb.compile(run))):
        bb.seed(1)
        outcomes.append(function(copy.deepcopy(original).to(device), bb.Variable(case.inputs()).to(device)))
    for wanted, got in zip(*outcomes, strict=True):
        assert np.linalg.norm(np.asarray(got) - wanted) <= 1e-4 * np.linalg.norm(wanted)
