"""Lay out the material of a stiff cantilever, by sparse finite elements and the gradient of its compliance."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.linalg import spsolve

import bibun as bb

VOLUME, PENALTY, POISSON = 0.4, 3, 0.3


class Mesh(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    """Where each entry of each element's matrix goes in the whole one."""
    free: np.ndarray
    load: np.ndarray


def element_stiffness():
    """Of a unit square in plane stress, by Gauss's rule. Its corners run anticlockwise."""
    law = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]]) / (1 - POISSON**2)
    xs, ys, total = np.array([-1, 1, 1, -1]), np.array([-1, -1, 1, 1]), np.zeros((8, 8))
    for x, y in zip(xs / np.sqrt(3), ys / np.sqrt(3), strict=True):
        strain = np.zeros((3, 8))
        strain[0, ::2] = strain[2, 1::2] = xs * (1 + ys * y) / 2
        strain[1, 1::2] = strain[2, ::2] = ys * (1 + xs * x) / 2
        total += strain.T @ law @ strain / 4
    return total


ELEMENT = element_stiffness()


def make_mesh(length, height):
    """It is clamped at one end, and pulled down at the middle of the other."""
    nodes = np.arange((length + 1) * (height + 1)).reshape(length + 1, height + 1)
    corners = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], -1)
    freedoms = (2 * corners[..., None] + [0, 1]).reshape(-1, 8)
    load = np.zeros(2 * nodes.size)
    load[2 * nodes[-1, height // 2] + 1] = -1
    free = np.arange(2 * (height + 1), len(load))
    return Mesh(np.repeat(freedoms, 8, 1).ravel(), np.tile(freedoms, 8).ravel(), free, load)


def compliance(design, mesh):
    """Blurring the design keeps out chequerboards, and the power makes half-dense material a poor buy."""
    stiffness = 1e-6 + gaussian_filter(design, 0.8) ** PENALTY
    values = np.outer(stiffness, ELEMENT).ravel()
    matrix = coo_array((values, (mesh.rows, mesh.columns)), shape=(len(mesh.load),) * 2).tocsc()
    load = mesh.load[mesh.free]
    return load @ spsolve(matrix[mesh.free, :][:, mesh.free], load)


def improved(design, slopes):
    """The optimality criterion's step, with the price of material found by bisection."""
    low, high = 1e-9, 1e9
    while high / low > 1.001:
        price = np.sqrt(low * high)
        trial = np.clip(np.clip(design * np.sqrt(np.maximum(-slopes, 0) / price), design - 0.2, design + 0.2), 1e-3, 1)
        low, high = (price, high) if trial.mean() > VOLUME else (low, price)
    return trial


def main(length=48, height=16, steps=40):
    mesh, design, history = make_mesh(length, height), np.full((length, height), VOLUME), []
    objective = bb.compile(bb.value_and_grad(compliance))
    for _ in range(steps):
        value, slopes = objective(design, mesh)
        design = improved(design, slopes)
        history.append(value)
    print(*("".join(" .+#"[round(3 * x)] for x in row) for row in design.T), sep="\n")
    print(f"compliance {history[0]:.0f} at first and {history[-1]:.0f} now")
    return history[-1] / history[0]


if __name__ == "__main__":
    main()
