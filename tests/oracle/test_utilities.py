"""Normalized weights, padded sequences and Gumbel's softmax against PyTorch."""

import numpy as np
import pytest
import torch
from oracle.layer_comparison import RUNS, Case, compare, flag, layer, pick, sizes

import bibun as bb
from bibun import nn

pytestmark = [pytest.mark.parametrize(("dtype", "compiled", "seed"), RUNS), pytest.mark.filterwarnings("ignore")]


def weighted_layer(rng):
    return pick(
        rng,
        (layer("Linear", 4, 3), (2, 4)),
        (layer("Conv1d", 2, 3, 2), (2, 2, 5)),
        (layer("ConvTranspose2d", 2, 3, 2, bias=False), (1, 2, 3, 3)),
    )


def test_weight_norm(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    (make, shape), dim = weighted_layer(rng), pick(rng, 0, 1, None, -1)
    case = Case(lambda library: library.utils.weight_norm(make(library), dim=dim), [rng.normal(size=shape)])
    # Given a dim, PyTorch may use a kernel whose second derivative fails its own gradgradcheck.
    compare(case, dtype, compiled, rng, twice=dim in (None, -1))


def test_spectral_norm(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    (make, shape), options = weighted_layer(rng), {"n_power_iterations": pick(rng, 1, 3), "dim": pick(rng, None, 1)}

    def twice(library):
        class Twice(library.Module):
            """As a discriminator is called on real and on made-up data before one backward pass."""

            def __init__(self):
                super().__init__()
                self.layer = library.utils.spectral_norm(make(library), **options)

            def forward(self, x):
                return self.layer(x), self.layer(x * x)

        return Twice()

    compare(Case(twice, [rng.normal(size=shape)]), dtype, compiled, rng)


def test_pad_sequence(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    step, options = sizes(rng, 1, 3, rng.integers(3)), (flag(rng), pick(rng, 0.0, -2.5), pick(rng, "right", "left"))

    def make(library):
        class Padded(library.Module):
            def forward(self, *sequences):
                return library.utils.rnn.pad_sequence(sequences, *options)

        return Padded()

    compare(Case(make, [rng.normal(size=(n, *step)) for n in sizes(rng, 1, 5, 3)]), dtype, compiled, rng)


def test_gumbel_softmax_given_the_same_noise(dtype, compiled, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, options = rng.normal(size=(3, 4, 2)), {"tau": rng.uniform(0.5, 2), "hard": flag(rng), "dim": pick(rng, 0, 1, -1)}
    bb.seed(seed)
    noise = torch.tensor(bb.random.standard_exponential(x.shape, dtype))
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda self: noise)

    def make(library):
        class Drawn(library.Module):
            def forward(self, x):
                if library is nn:
                    bb.random.counter[...] = 0
                return library.functional.gumbel_softmax(x, **options)

        return Drawn()

    compare(Case(make, [x]), dtype, compiled, rng)
