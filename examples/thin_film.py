"""Design an antireflection coating for glass: find the layers' thicknesses, by way of their transfer matrices."""

import numpy as np
from scipy.optimize import minimize

import bibun as bb

AIR, GLASS = 1.0, 1.52
LOW, HIGH = 1.38, 2.35 - 0.0005j  # Magnesium fluoride, and titania, which absorbs a little.


def through_layer(total, thickness, index, wavelengths):
    """For each wavelength, the product of the matrices so far and that of one more layer."""
    phase = 2 * np.pi * index * thickness / wavelengths
    cos, sin = np.cos(phase), np.sin(phase)
    matrix = np.array([[cos, 1j * sin / index], [1j * index * sin, cos]])
    return total @ matrix.transpose(2, 0, 1)


def reflectance_of(total):
    electric, magnetic = (total @ np.array([1, GLASS])).T
    return np.abs((AIR * electric - magnetic) / (AIR * electric + magnetic)) ** 2


def mean_reflectance(thicknesses, indices, wavelengths):
    """At normal incidence. The first layer faces the air, and lengths are in nanometres."""
    total = np.tile(np.eye(2, dtype=complex), (len(wavelengths), 1, 1))
    for thickness, index in zip(thicknesses, indices, strict=True):
        total = through_layer(total, thickness, index, wavelengths)
    return np.mean(reflectance_of(total))


def make_problem(layers, colours):
    return np.resize([95.0, 110.0, 35.0, 15.0], layers), np.resize([LOW, HIGH], layers), np.linspace(420, 680, colours)


def main():
    start, *rest = make_problem(8, 40)
    objective = bb.compile(bb.value_and_grad(lambda *args: np.log(mean_reflectance(*args))))
    result = minimize(objective, start, args=tuple(rest), jac=True, bounds=[(0, 300)] * len(start))
    bare, coated = ((GLASS - AIR) / (GLASS + AIR)) ** 2, np.exp(result.fun)
    print(f"{result.x.round(1)} nm reflect {coated:.3%}, where bare glass reflects {bare:.3%}")
    return coated


if __name__ == "__main__":
    main()
