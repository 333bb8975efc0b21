"""Recover a complex image from the intensities of its diffraction patterns behind a few random phase masks."""

import numpy as np

import bibun as bb


def amplitudes(image, masks):
    return np.abs(np.fft.fft2(masks * image, norm="ortho"))


def misfit(image, masks, measured):
    return np.sum((amplitudes(image, masks) - measured) ** 2) / len(masks)


def make_problem(rng, size, count=6):
    x, y = np.meshgrid(*[np.linspace(-1, 1, size)] * 2)
    truth = (1 + 0.5 * (x**2 + y**2 < 0.4)) * np.exp(1j * np.sin(3 * x) * y)
    masks = np.exp(2j * np.pi * rng.random((count, size, size)))
    return np.ones((size, size), complex), masks, amplitudes(truth, masks), truth


@bb.compile
def descend(image, masks, measured):
    for _ in range(200):
        image = image - 0.5 * bb.grad(misfit)(image, masks, measured)
    return image


def main():
    *problem, truth = make_problem(np.random.default_rng(0), 32)
    image = descend(*problem)
    image *= np.sign(np.vdot(image, truth))  # No intensity shows the phase of the whole.
    error = np.linalg.norm(image - truth) / np.linalg.norm(truth)
    print(f"relative error {error:.1e}")
    return error


if __name__ == "__main__":
    main()
