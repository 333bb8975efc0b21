"""Find a periodic two-dimensional flow's earlier vorticity from its later one, through a pseudo-spectral solver."""

import numpy as np
from scipy.optimize import minimize

import bibun as bb

VISCOSITY, DT = 1e-3, 0.02


def tendency(spectrum):
    """The rate of change of the vorticity's spectrum."""
    n = len(spectrum)
    kx, ky = np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n)
    k2 = kx**2 + ky**2
    stream = spectrum / np.where(k2 == 0, 1, k2)
    u, v = np.fft.irfft2(1j * ky * stream), np.fft.irfft2(-1j * kx * stream)
    advection = u * np.fft.irfft2(1j * kx * spectrum) + v * np.fft.irfft2(1j * ky * spectrum)
    resolved = (np.abs(kx) < n / 3) & (ky < n / 3)  # The product would alias into the highest third.
    return -np.fft.rfft2(advection) * resolved - VISCOSITY * k2 * spectrum


def step(spectrum):
    return spectrum + DT * tendency(spectrum + DT / 2 * tendency(spectrum))


def evolve(vorticity, steps):
    spectrum = np.fft.rfft2(vorticity)
    for _ in range(steps):
        spectrum = step(spectrum)
    return np.fft.irfft2(spectrum)


def misfit(vorticity, observed, steps):
    return np.sum((evolve(vorticity, steps) - observed) ** 2)


def vortices(n):
    x, y = np.meshgrid(*[np.arange(n) * 2 * np.pi / n] * 2, indexing="ij")
    return 2 * np.sin(x) * np.cos(2 * y) + np.cos(3 * x + y) - 1.5 * np.sin(x - y)


def main(n=32, steps=40):
    truth = vortices(n)
    observed = evolve(truth, steps)
    objective = bb.compile(bb.value_and_grad(lambda flat: misfit(flat.reshape(n, n), observed, steps)))
    found = minimize(objective, observed.ravel(), jac=True, method="L-BFGS-B").x.reshape(n, n)
    error = np.abs(found - truth).max()
    print(f"the flow changed by up to {np.abs(observed - truth).max():.2f}, and was undone to within {error:.1e}")
    return error


if __name__ == "__main__":
    main()
