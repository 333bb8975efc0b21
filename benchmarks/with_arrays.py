"""The models written over bare arrays. One text serves bibun, with NumPy, and JAX, with `jax.numpy`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import Convolutional, Dense, Gpt, Lstm, Model, Peaks, Pinn


@dataclass(frozen=True)
class Toolkit:
    numpy: Any
    functional: Any
    """It has `relu`, `sigmoid`, `tanh` and `softmax`."""
    scan: Callable
    jvp: Callable
    features: Callable
    """`features(images, pairs of weight and bias)`: convolve, rectify and pool, in whichever layout suits."""


def lay_out(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Transpose the matrices from PyTorch's layout to that of `x @ w`."""
    tables = ("embedding.weight", "positions")
    return {name: x.T.copy() if x.ndim == 2 and name not in tables else x for name, x in weights.items()}


def build(model: Model, toolkit: Toolkit) -> Callable:
    """A function of the weights and a batch of inputs."""
    xp, functional = toolkit.numpy, toolkit.functional

    def linear(p, name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def stack(p, x, depth, activation):
        for index in range(depth - 1):
            x = getattr(functional, activation)(linear(p, f"dense.{index}", x))
        return linear(p, f"dense.{depth - 1}", x)

    def dense(p, x):
        return stack(p, x, len(model.widths) - 1, model.activation)

    def derivative(p, x, order):
        if order == 0:
            return dense(p, x)
        return toolkit.jvp(lambda x: derivative(p, x, order - 1), (x,), (xp.ones(x.shape, x.dtype),))[1]

    def peaks(p, x):
        rows = [[p[f"peak{index}_{part}"] for part in range(3)] for index in range(model.count)]
        first, *rest = [height * xp.exp(-0.5 * ((x - centre) / width) ** 2) for height, centre, width in rows]
        return sum(rest, first)

    def convolutional(p, x):
        names = [f"convolutions.{index}" for index in range(len(model.channels) - 1)]
        x = toolkit.features(x, [(p[f"{name}.weight"], p[f"{name}.bias"]) for name in names])
        return stack(p, x.reshape(x.shape[0], -1), len(model.widths), "relu")

    def lstm(p, x):
        bias = p["lstm.bias_ih_l0"] + p["lstm.bias_hh_l0"]

        def cell(state, x):
            hidden, memory = state
            gates = x @ p["lstm.weight_ih_l0"] + hidden @ p["lstm.weight_hh_l0"] + bias
            enter, keep, candidate, leave = xp.split(gates, 4, axis=1)
            memory = functional.sigmoid(keep) * memory + functional.sigmoid(enter) * xp.tanh(candidate)
            hidden = functional.sigmoid(leave) * xp.tanh(memory)
            return (hidden, memory), hidden

        start = xp.zeros((x.shape[1], model.hidden), x.dtype)
        return linear(p, "head", toolkit.scan(cell, (start, start), x)[1])

    def norm(p, name, x):
        centred = x - x.mean(axis=-1, keepdims=True)
        spread = xp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)
        return centred / spread * p[f"{name}.weight"] + p[f"{name}.bias"]

    def attention(p, block, x):
        parts = xp.split(linear(p, f"{block}.attend", x), 3, axis=-1)
        shape = (-1, model.tokens, model.heads, model.width // model.heads)
        query, key, value = [part.reshape(shape).swapaxes(1, 2) for part in parts]
        scores = xp.where(np.tri(model.tokens, dtype=bool), query @ key.swapaxes(2, 3) * shape[-1] ** -0.5, -np.inf)
        mixed = functional.softmax(scores, axis=-1) @ value
        return linear(p, f"{block}.project", mixed.swapaxes(1, 2).reshape(x.shape))

    def gpt(p, tokens):
        x = (p["embedding.weight"][tokens] + p["positions"]).reshape(-1, model.width)
        for block in (f"blocks.{index}" for index in range(model.depth)):
            x = x + attention(p, block, norm(p, f"{block}.first_norm", x))
            wide = linear(p, f"{block}.expand", norm(p, f"{block}.second_norm", x))
            wide = 0.5 * wide * (1 + xp.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)))
            x = x + linear(p, f"{block}.reduce", wide)
        return linear(p, "head", norm(p, "norm", x))

    if isinstance(model, Pinn):
        return functools.partial(derivative, order=model.order)
    return {Dense: dense, Peaks: peaks, Convolutional: convolutional, Lstm: lstm, Gpt: gpt}[type(model)]
