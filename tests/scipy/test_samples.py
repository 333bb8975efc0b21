"""Each sample line, in every mode."""

import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import bibun as bb
from bibun.ops.registry import SCIPY_UFUNCS
from hunts.native import assert_native

# This folder cannot be a package, since it has SciPy's name.
SAMPLES = runpy.run_path(str(Path(__file__).with_name("samples.py")))["SAMPLES"]
PREFIXES = {"special": "special", "stats": "stats", "linalg": "la", "sparse": "sp", "sparse.linalg": "sla"}
PREFIXES |= {"interpolate": "ip", "signal": "sg", "ndimage": "nd"}
IN_PYTHON = {name: name for name in ("wofz", "lambertw", "hankel1", "hankel2", "sqrtm", "sylvester", "spsolve")}
IN_PYTHON["jv"] = "jv(1, u + 1j"
"""The primitives that compiled code leaves to SciPy, and the words in a line that ask for each."""
STEP = 1e-6

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*isfortran:DeprecationWarning")  # SciPy itself calls that.


def as_loss(sample):
    """One curved number that depends on every finite element of every result."""

    def loss(arrays):
        flat = np.concatenate(sample(*arrays), axis=None)
        flat = flat.real + flat.imag / 2 if np.iscomplexobj(flat) else flat
        return np.where(np.isfinite(flat), np.arctan(flat), 0) @ np.cos(np.arange(len(flat)))

    return loss


def along(gradients, direction):
    return sum(np.sum(gradient * step) for gradient, step in zip(gradients, direction, strict=True))


def assert_same(actual, expected):
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        np.testing.assert_allclose(ours, theirs, 1e-10, 1e-12, err_msg=f"result {position}", strict=True)


def test_every_row_has_a_sample():
    sampled = set(re.findall(r"\w+\.\w+", " ".join(sample.line for sample in SAMPLES)))
    wanted = {f"special.{name}" for name in SCIPY_UFUNCS}
    for module, prefix in PREFIXES.items():
        wanted |= {f"{prefix}.{name}" for name in importlib.import_module(f"bibun.scipy.{module}").__all__}
    assert wanted - sampled == {"sp.SparseArray", "sp.linalg"}


@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
def test_every_mode(sample):
    """One test, so that each mode can be checked against the results of those before it."""
    loss, point, direction = as_loss(sample), sample.arguments(), sample.arguments(seed=1)
    values = bb.jvp(lambda *arrays: list(map(np.asarray, sample(*arrays))), tuple(point), tuple(direction))[0]
    assert_same(values, sample(*point))

    ahead, behind = ([x + h * d for x, d in zip(point, direction, strict=True)] for h in (STEP, -STEP))
    both = bb.value_and_grad(loss)
    (value, gradients), (slope, curvatures) = bb.jvp(both, (point,), (direction,))
    difference = (loss(ahead) - loss(behind)) / (2 * STEP)
    assert [slope, along(gradients, direction)] == pytest.approx([difference] * 2, rel=1e-6, abs=1e-7)

    results, batched = bb.vmap(both)(list(map(np.stack, zip(ahead, behind, strict=True))))
    assert_same([results], [[loss(ahead), loss(behind)]])
    difference = along([(later - earlier) / (2 * STEP) for later, earlier in batched], direction)
    twice_reversed = bb.grad(lambda arrays: along(bb.grad(loss)(arrays), direction))(point)
    assert along(curvatures, direction) == pytest.approx(difference, rel=1e-5, abs=1e-6)
    assert along(twice_reversed, direction) == pytest.approx(along(curvatures, direction), rel=1e-9)

    compiled = bb.compile(both)
    compiled(direction)
    result, slopes = compiled(point)
    assert_same([result, *slopes], [value, *gradients])
    assert len(compiled.executables) == 1
    assert_native(*compiled.executables, allowed={name for name in IN_PYTHON if IN_PYTHON[name] in sample.line})
