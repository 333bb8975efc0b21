"""Resizing, warping, unit vectors, and pools whose elements tie, against PyTorch."""

import numpy as np
import pytest
from oracle.layer_comparison import RUNS, Case, compare, flag, function, layer, pick, sizes

pytestmark = pytest.mark.parametrize(("dtype", "compiled", "seed"), RUNS)


def test_upsample(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    axes = pick(rng, 1, 2, 3)
    target = pick(rng, {"size": sizes(rng, 1, 11, axes)}, {"scale_factor": pick(rng, 2, 0.6, 1.5, 1.1)})
    mode = pick(rng, {}, {"mode": ["linear", "bilinear", "trilinear"][axes - 1], "align_corners": flag(rng)})
    if not mode and target.get("scale_factor") == 1.1:
        target["scale_factor"] = 3  # At 1.1, PyTorch's nearest neighbours fail its own gradcheck.
    x = rng.normal(size=(2, 2, *sizes(rng, 2, 7, axes)))
    compare(Case(layer("Upsample", **target, **mode), [x]), dtype, compiled, rng)


def test_pixel_shuffle(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    factor = pick(rng, 1, 2, 3)
    x = rng.normal(size=(*pick(rng, (), (2,)), 2 * factor**2, *sizes(rng, 1, 5, 2)))
    compare(Case(layer("PixelShuffle", factor), [x]), dtype, compiled, rng)


def test_other_modes(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    mode = ["bicubic", "area", "nearest-exact", "bilinear", "lanczos"][seed % 5]
    axes = pick(rng, 1, 2, 3) if mode in ("area", "nearest-exact") else 2
    scaled = {"scale_factor": pick(rng, 2, 0.6, 1.5, 1.3), "recompute_scale_factor": flag(rng)}
    options = pick(rng, {"size": sizes(rng, 2, 11, axes)}, scaled)
    if mode.startswith("bi"):
        options |= {"align_corners": flag(rng), "antialias": flag(rng)}
    make = function("interpolate", mode=mode, **options, **{"antialias": True} if mode == "lanczos" else {})
    compare(Case(make, [rng.normal(size=(2, 2, *sizes(rng, 4, 9, axes)))]), dtype, compiled, rng)


def test_grid_sample(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    mode = ["bilinear", "bicubic", "nearest"][seed % 3]
    axes = 2 if mode == "bicubic" else pick(rng, 2, 3)
    padding = pick(rng, "zeros", "border", "reflection")
    make = function("grid_sample", mode=mode, padding_mode=padding, align_corners=flag(rng))
    x, grid = rng.normal(size=(2, 3, *sizes(rng, 1, 6, axes))), rng.normal(0, 1.5, (2, *sizes(rng, 2, 4, axes), axes))
    compare(Case(make, [x, grid]), dtype, compiled, rng, twice=False)  # PyTorch has no second derivative of it.


def test_affine_grid(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    axes = pick(rng, 2, 3)
    make = function("affine_grid", size=(2, 3, *sizes(rng, 2, 5, axes)), align_corners=flag(rng))
    compare(Case(make, [rng.normal(size=(2, axes, axes + 1))]), dtype, compiled, rng)


def test_normalize(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    make = function("normalize", p=pick(rng, 1, 2, 3.0), dim=pick(rng, 0, 1, -1))
    compare(Case(make, [rng.normal(size=(3, 4, 2))]), dtype, compiled, rng)


def test_max_pools_with_ties(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    make = layer("MaxPool2d", sizes(rng, 2, 3, 2), sizes(rng, 1, 3, 2), sizes(rng, 0, 1, 2), 1, flag(rng), flag(rng))
    compare(Case(make, [rng.integers(3, size=(2, 2, 7, 6)).astype(float)]), dtype, compiled, rng)
