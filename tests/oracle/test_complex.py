"""Complex gradients and optimizers, against PyTorch's."""

import numpy as np
import pytest

import bibun as bb

torch = pytest.importorskip("torch")

UNARY = (
    "abs angle exp expm1 log log1p log10 sqrt square reciprocal sin cos tan sinh cosh tanh asin acos atan asinh acosh"
)
LINES = [
    *(f"xp.{name}(a)" for name in f"{UNARY} atanh real imag conj sum prod mean".split()),
    *("a * b / (a - b)", "a**b", "a**3", "a @ b.conj().T", "a * b.real", "xp.cumsum(a, 0)", "xp.vdot(a[0], b[1])"),
    *(f"xp.fft.{name}(a)" for name in ("fft", "ifft", "irfft", "hfft", "fft2", "irfft2", "fftshift")),
    *("xp.fft.rfft(a.real)", "xp.fft.ihfft(a.imag)", "xp.fft.fft(a, 7, 0, 'ortho')", "xp.fft.irfft(a, 5)"),
    *(f"xp.linalg.{name}(a)" for name in ("inv", "det", "pinv", "norm", "svdvals")),
    *("xp.linalg.solve(a, b)", "xp.linalg.slogdet(a)[0]", "xp.linalg.qr(a[:, :3])[0]", "xp.linalg.qr(a[:3])[1]"),
    *("xp.linalg.cholesky(a @ a.conj().T)", "xp.abs(xp.linalg.eigh(a + a.conj().T)[1])"),
    *("xp.abs(xp.linalg.svd(a)[0])", "xp.exp(xp.linalg.eigvals(a)).sum()", "(xp.abs(xp.linalg.eig(a)[1]) ** 3).sum(1)"),
]


def draw(seed):
    return np.random.default_rng(seed).normal(size=(2, 4, 4, 2)) @ [1, 1j]


@pytest.mark.parametrize("line", LINES)
def test_first_and_second_derivatives(line):
    def loss(xp, pair):
        return (xp.abs(eval(line, {"xp": xp, "a": pair[0], "b": pair[1]}) + (0.3 + 0.7j)) ** 3).sum()

    point, direction = draw(0), draw(1)
    theirs = torch.tensor(point, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(torch, theirs), theirs, create_graph=True)
    (curvature,) = torch.autograd.grad(gradient, theirs, torch.tensor(direction))

    def both(z):
        found, pull = bb.vjp(bb.grad(lambda z: loss(np, z)), z)
        return found, *pull(direction)

    for results in (both(point), bb.compile(both)(point)):
        for found, expected in zip(results, (gradient, curvature), strict=True):
            expected = expected.detach().resolve_conj().numpy()
            np.testing.assert_allclose(found, expected, 1e-9, 1e-10 * abs(expected).max())


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_optimizers(name):
    ours, theirs = bb.Parameter(draw(0)), torch.tensor(draw(0), requires_grad=True)
    for library, z in ((bb, ours), (torch, theirs)):
        optimizer = getattr(library.optim, name)([z], lr=0.01, weight_decay=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            abs(z * z - 1j).sum().backward()
            optimizer.step()
    np.testing.assert_allclose(ours.data, theirs.detach().numpy(), 1e-10)
