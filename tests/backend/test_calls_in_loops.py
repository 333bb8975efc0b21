"""Operations that have no loop nest of their own, and that a loop must not have to call Python for."""

import numpy as np
import pytest
import scipy.special

from bibun.backends.cpu.executable import CpuExecutable
from bibun.control.scan import scan
from bibun.lowering.memory import Foreign, Subroutine, all_steps
from bibun.ops import factorings
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare

pytestmark = pytest.mark.usefixtures("short_is_long")


def looped(function, *stacks):
    """A tape that applies the function to each row in turn."""
    body, _ = record(function, [type_of(stack[0]) for stack in stacks])
    params = {"carried": 0, "scanned": len(stacks), "length": len(stacks[0]), "reverse": False}
    return record(lambda *traced: scan(*traced, body=body, **params), list(map(type_of, stacks)))[0]


def check(function, *stacks, tolerance=1e-11):
    """Returns the names of the library routines that the loop's function calls."""
    executable = compare(looped(function, *stacks), list(stacks), tolerance=tolerance, every_buffer=True, threads=1)
    assert not executable.callbacks
    (loop,) = (step for step, _ in executable.linked.positions if isinstance(step, Subroutine))
    return {step.name for step in all_steps(loop.steps) if isinstance(step, Foreign)}


def linear_algebra(a, b):
    positive = a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)
    triangles = [factorings.solve_triangular(positive, b, lower=lower) for lower in (True, False)]
    return [np.linalg.solve(a, b), np.linalg.cholesky(positive), *triangles, *np.linalg.slogdet(a), np.linalg.det(a)]


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (5, 2, 2), (6, 6), (7, 7), (2, 8, 8)], ids=str)
def test_small_factorings_are_inlined_and_larger_ones_call_lapack(shape):
    rng = np.random.default_rng(0)
    routines = check(linear_algebra, rng.normal(size=(9, *shape)), rng.normal(size=(9, *shape[:-1], 2)))
    assert routines == ({"dgetrs", "dpotrf", "dtrtrs", "dgetrf"} if shape[-1] > 6 else set())


def test_single_precision_and_inverses():
    a = np.random.default_rng(0).normal(size=(9, 3, 3)).astype(np.float32)
    assert not check(lambda a: [np.linalg.inv(a), *np.linalg.slogdet(a)], a, tolerance=1e-6)


@pytest.mark.parametrize("size", [3, 8])
def test_determinants_of_singular_and_permuted_matrices(size):
    eye = np.eye(size)
    stack = np.stack([eye * 0, np.ones((size, size)), eye[::-1], np.roll(eye, 1, 0), -eye, eye * np.arange(size)])
    check(lambda a: [*np.linalg.slogdet(a), np.linalg.det(a)], stack)


@pytest.mark.parametrize("triangle", "LU")
@pytest.mark.parametrize("shape", [(3, 3), (2, 5, 5)], ids=str)
def test_eigenvalues(shape, triangle):
    def function(a):
        values, vectors = np.linalg.eigh(a, triangle)
        return [np.linalg.eigvalsh(a, triangle), (vectors * values[..., None, :]) @ vectors.mT]

    assert check(function, np.random.default_rng(0).normal(size=(4, *shape))) == {"dsyevd"}


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize(("function", "message"), [(np.linalg.inv, "Singular"), (np.linalg.cholesky, "not positive")])
def test_a_matrix_that_cannot_be_factored_raises(function, message, size):
    stack = np.stack([np.eye(size), np.ones((size, size))])
    with pytest.raises(np.linalg.LinAlgError, match=message):
        CpuExecutable(looped(lambda a: [function(a)], stack))([stack])


@pytest.mark.parametrize("dtype", [np.float64, np.int16, bool])
@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((37,), 0), ((5, 3), 0), ((2, 9), 1)], ids=str)
def test_sorting_is_stable_with_nan_last(shape, axis, dtype):
    choices = [0, -0.0, 1, 2, -3, np.nan, np.inf] if dtype is np.float64 else [0, 1, 2, -3]
    x = np.random.default_rng(0).choice(choices, (6, *shape)).astype(dtype)
    check(lambda x: [np.sort(x, axis), np.argsort(x, axis, stable=True)], x, tolerance=0)


def test_special_functions_are_scipys():
    names = ["gamma", "gammaln", "psi", "erfcx", "erfinv", "ndtri", "log_ndtr"]
    x = np.array([-np.inf, -40.5, -2, -0.3, 0, 1e-9, 0.4, 1, 1.4616, 30, np.inf, np.nan])
    check(lambda x: [getattr(scipy.special, name)(x) for name in names], x, tolerance=0)


def test_integer_powers_wrap_around_and_refuse_negative_exponents():
    bases, exponents = np.array([0, -3, 7, 2, 3]), np.array([0, 5, 40, 64, 2**40])
    check(lambda a, b: [a**b, np.bitwise_count(a)], bases, exponents, tolerance=0)
    with pytest.raises(ValueError, match="negative integer powers"):
        CpuExecutable(looped(lambda a, b: [a**b], bases, exponents))([bases, exponents - 1])
