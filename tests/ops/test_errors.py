"""What is not supported, or is wrong, raises an error that names it."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.special
from ops.runners import WRAPPED, through_tape

import bibun as bb

MISTAKES = [
    (lambda x: np.i0(x), TypeError, "numpy.i0"),
    (lambda x: scipy.special.struve(1, x), TypeError, "scipy.special.struve"),
    (lambda x: np.add.reduceat(x, [0]), TypeError, "np.add.reduceat"),
    (lambda x: np.multiply.at(x, [0], 2), TypeError, "np.multiply.at"),
    (lambda x: np.add(x, 1, casting="unsafe"), TypeError, "np.add with casting="),
    (lambda x: np.add(x, 1, where=x > 0), TypeError, "give out="),
    (lambda x: np.add(x, 1, dtype=int), TypeError, "int64"),
    (lambda x: np.cov(x, fweights=[1, 2, 3]), TypeError, "numpy.cov with the keyword 'fweights'"),
    (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), TypeError, "reflect_type='odd'"),
    (lambda x: np.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
    (lambda x: np.fft.rfft(x * 1j), TypeError, "real numbers, but got complex128"),
    (lambda x: np.fft.fft(x, 0), ValueError, "at least one point"),
    (lambda x: np.quantile(x * 1j, 0.5), TypeError, "real numbers, but got complex128"),
    (lambda x: x * np.ma.masked_less([1, 2, 3], 2), TypeError, "masked"),
    (lambda x: x + np.ones(2), ValueError, r"\(2, ?3\).*\(2,\)"),
    (lambda x: x @ x, ValueError, r"\(2, 3\) and \(2, 3\)"),
    (lambda x: np.einsum("ij,jk", x, x), ValueError, "'j' is both 3 and 2"),
    (lambda x: np.einsum("ijk", x), ValueError, r"'ijk' do not fit shapes \[\(2, 3\)\]"),
    (lambda x: np.stack([x, x.T]), ValueError, r"\(2, 3\) and \(3, 2\)"),
    (lambda x: np.split(x, 2, 1), ValueError, "array_split"),
    (lambda x: np.linalg.inv(x), np.linalg.LinAlgError, r"square matrices, but got shape \(2, 3\)"),
    (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
    (lambda x: x[:0].max(), ValueError, "empty|zero-size"),
    (lambda x: x[2], IndexError, "index 2 is out of bounds for axis 0 with size 2"),
    (lambda x: x[:, [0, -4]], IndexError, "index -4 is out of bounds"),
    (lambda x: x[[0], [3]], IndexError, "index 3 is out of bounds"),
    (lambda x: x[0, 0, 0], IndexError, "too many indices"),
    (lambda x: x[0.5], IndexError, "float"),
    (lambda x: x[x], IndexError, "astype"),
    (lambda x: x[np.ones(3, bool)], IndexError, r"shape \(3,\)"),
    (lambda x: x.__setitem__(0, np.ones(2)), ValueError, r"\(2,\) into a selection of shape \(3,\)"),
    (lambda x: np.exp(x, out=x.astype(int)), TypeError, "float64 result into a int64"),
    (lambda x: np.sum(x, 0, out=x), ValueError, "out has shape"),
]


@WRAPPED
@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named(mistake, error, message, run):
    with pytest.raises(error, match=message):
        run(lambda x: [mistake(x)], [np.ones((2, 3))])


@pytest.mark.parametrize("select", [lambda x: x[x > 0], lambda x: np.nonzero(x)[0], lambda x: np.where(x > 0)[0]])
def test_shapes_cannot_depend_on_batched_data(select):
    with pytest.raises(TypeError, match="depends on the data"):
        bb.vmap(select)(np.ones((2, 3)))


def test_a_plain_array_cannot_be_indexed_by_a_traced_one():
    with pytest.raises(bb.CompileError, match="plain array"):
        through_tape(lambda x: [np.arange(3.0)[np.argsort(x)]], [np.ones(3)])


def test_a_gradient_cannot_be_written_into_a_plain_array():
    x, plain = bb.Variable(np.ones(2)), np.zeros(2)
    for write in (lambda: np.exp(x, out=plain), lambda: np.add.at(plain, [0, 1], x), lambda: np.copyto(plain, x)):
        with pytest.raises(TypeError, match="gradient"):
            write()
    assert not plain.any()


def test_python_values():
    x = bb.Variable([[1.5, -2.5]])
    assert (x.tolist(), int(x[0, 0]), round(x[0, 1]), 1.5 in x) == ([[1.5, -2.5]], 1, -2, True)


def test_scipy_is_not_imported_with_bibun():
    subprocess.run([sys.executable, "-c", "import sys, bibun; assert 'scipy' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda x: x.unsqueeze(0), "expand_dims"),
        (lambda x: x.mean(dim=0), "axis="),
        (lambda x: x.sum(0, keepdim=True), "keepdims="),
        (lambda x: x.flatten(1), "reshape"),
        (lambda x: bb.Parameter(x.data, False), "requires_grad=False"),
    ],
)
def test_pytorchs_spellings_get_numpys(mistake, remedy):
    with pytest.raises((TypeError, AttributeError), match=remedy):
        mistake(bb.Variable(np.ones((2, 2))))


def test_a_requirement_raises_the_same_error_compiled():
    choose = bb.compile(lambda p: bb.random.choice(2, p=p))
    for _ in range(2):
        choose(np.array([0.5, 0.5]))
    with pytest.raises(ValueError):
        choose(np.array([0.5, 0.9]))


@pytest.mark.parametrize("way", [bb.compile, lambda f: lambda x: bb.vmap(f)(x[None])[0]], ids=["compile", "vmap"])
def test_bincount_of_unknown_values_takes_its_length_from_minlength(way):
    def binned(x):
        bins = np.floor(x).astype(int)
        return np.bincount(bins, x, minlength=4) + np.bincount(bins, minlength=4)

    x = np.array([0.5, 1.5, 1.25, 2.5])
    assert way(binned)(x).tolist() == binned(x).tolist()
    assert way(bb.grad(lambda x: binned(x) @ np.arange(4.0)))(x).tolist() == [0, 1, 1, 2]
    with pytest.raises(ValueError, match="minlength = 4"):
        way(binned)(x + 2)
