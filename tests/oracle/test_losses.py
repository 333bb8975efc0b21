"""Each loss against PyTorch, over seeded random configurations."""

import numpy as np
import pytest
from oracle.layer_comparison import RUNS, Case, Constant, compare, flag, function, layer, pick, sizes
from scipy.special import log_softmax, softmax

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def reduction(rng, *more):
    return pick(rng, "mean", "mean", "sum", "none", *more)


def any_shape(rng):
    return sizes(rng, 2, 7, rng.integers(1, 4))


def regression(rng):
    name, options = pick(
        rng,
        ("MSELoss", {}),
        ("L1Loss", {}),
        ("HuberLoss", {"delta": rng.uniform(0.3, 2)}),
        ("SmoothL1Loss", {"beta": pick(rng, 0.0, 0.6)}),
    )
    shape = any_shape(rng)
    return Case(layer(name, reduction=reduction(rng), **options), [rng.normal(size=shape), rng.normal(size=shape)])


def labelled(rng, name, **options):
    x = rng.normal(0, 3, any_shape(rng))
    axis = min(x.ndim - 1, 1)
    classes, ignored = x.shape[axis], pick(rng, -100, 1, 255)
    labels = rng.integers(classes, size=x.sum(axis).shape)
    labels = np.where(rng.random(labels.shape) < 0.3, ignored, labels)
    labels.flat[0] = 0
    weight = pick(rng, None, rng.uniform(0.2, 2, classes))
    return Case(layer(name, weight=weight, ignore_index=ignored, reduction=reduction(rng), **options), [x, labels])


def cross_entropy(rng):
    return labelled(rng, "CrossEntropyLoss", label_smoothing=pick(rng, 0.0, 0.2))


def negative_log_likelihood(rng):
    return labelled(rng, "NLLLoss")


def soft_cross_entropy(rng):
    shape = any_shape(rng)
    axis = min(len(shape) - 1, 1)
    weight = pick(rng, None, rng.uniform(0.2, 2, shape[axis]))
    make = layer("CrossEntropyLoss", weight=weight, reduction=reduction(rng), label_smoothing=pick(rng, 0.0, 0.2))
    return Case(make, [rng.normal(0, 3, shape), softmax(rng.normal(size=shape), axis)])


def binary_targets(rng, shape):
    return Constant(pick(rng, rng.random(shape), rng.random(shape).round()))


def binary_cross_entropy(rng):
    shape = any_shape(rng)
    make = layer("BCELoss", weight=pick(rng, None, rng.uniform(0.2, 2, shape[-1])), reduction=reduction(rng))
    return Case(make, [rng.uniform(0.01, 0.99, shape), binary_targets(rng, shape)])


def binary_cross_entropy_with_logits(rng):
    shape = any_shape(rng)
    weights = {name: pick(rng, None, rng.uniform(0.2, 2, shape[-1])) for name in ("weight", "pos_weight")}
    make = layer("BCEWithLogitsLoss", reduction=reduction(rng), **weights)
    return Case(make, [rng.normal(0, 8, shape), binary_targets(rng, shape)])


def divergence(rng):
    shape, logs = any_shape(rng), flag(rng)
    x, target = (log_softmax(rng.normal(size=shape), -1) for _ in range(2))
    with_zeros = Constant(np.exp(target) * (rng.random(shape) < 0.7))
    make = layer("KLDivLoss", reduction=reduction(rng, "batchmean"), log_target=logs)
    return Case(make, [x, target if logs else pick(rng, np.exp(target), with_zeros)])


def weighted_regression(rng):
    shape, name = any_shape(rng), pick(rng, "mse_loss", "l1_loss", "huber_loss")
    inputs = [rng.normal(size=shape), rng.normal(size=shape)]
    return Case(function(name, reduction=reduction(rng)), inputs, {"weight": rng.uniform(0.2, 2, shape)})


def gaussian(rng):
    shape = sizes(rng, 2, 7, rng.integers(2, 4))
    variance = pick(rng, 0.7, *(rng.uniform(0, 2, each) for each in (shape, shape[:-1], (*shape[:-1], 1))))
    make = layer("GaussianNLLLoss", full=flag(rng), eps=pick(rng, 1e-6, 0.5), reduction=reduction(rng))
    return Case(make, [rng.normal(size=shape), rng.normal(size=shape), variance])


def poisson(rng):
    shape = any_shape(rng)
    make = layer("PoissonNLLLoss", flag(rng), flag(rng), reduction=reduction(rng))
    return Case(make, [rng.uniform(0.1, 3, shape), Constant(rng.poisson(2, shape))])


FAMILIES = [
    *(weighted_regression, gaussian, poisson),
    *(regression, cross_entropy, soft_cross_entropy, negative_log_likelihood),
    *(binary_cross_entropy, binary_cross_entropy_with_logits, divergence),
]


@pytest.mark.parametrize(("dtype", "compiled", "seed"), RUNS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_loss_matches_pytorch(family, dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    compare(family(rng), dtype, compiled, rng)
