"""The models that are timed, as sizes, start weights and data. No framework is imported here.

Weights have PyTorch's names and layouts.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

Shapes = dict[str, tuple[int, ...]]
BATCHES = 8


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _stack(widths: tuple[int, ...]) -> Shapes:
    return {
        name: shape
        for index, sizes in enumerate(pairwise(widths))
        for name, shape in _linear(f"dense.{index}", *sizes).items()
    }


class Model:
    classifies = False

    def shapes(self) -> Shapes:
        raise NotImplementedError

    def weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = {}
        for name, shape in self.shapes().items():
            scale = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
            weights[name] = rng.uniform(-scale, scale, shape) + name.endswith("norm.weight")
        return weights

    def batch(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


@dataclass(frozen=True)
class Dense(Model):
    widths: tuple[int, ...]
    activation: str = "relu"
    classifies: bool = True

    def shapes(self):
        return _stack(self.widths)

    def batch(self, rng, size):
        x = rng.random((size, self.widths[0]))
        if self.classifies:
            return x, rng.integers(self.widths[-1], size=size)
        return x, np.sin(2 * np.pi * x[:, :1]) + rng.random((size, self.widths[-1]))


@dataclass(frozen=True)
class Pinn(Dense):
    """It predicts a derivative of the network in its input."""

    activation: str = "tanh"
    classifies: bool = False
    order: int = 2


@dataclass(frozen=True)
class Peaks(Model):
    count: int

    def weights(self, rng):
        starts = [(rng.uniform(0.5, 1), (index + 0.5) / self.count, 0.3 / self.count) for index in range(self.count)]
        return {f"peak{index}_{part}": np.array(x) for index, row in enumerate(starts) for part, x in enumerate(row)}

    def batch(self, rng, size):
        x = rng.random(size)
        return x, np.sin(np.pi * self.count * x) ** 2 + rng.normal(0, 0.05, size)


@dataclass(frozen=True)
class Convolutional(Model):
    """Each convolution is followed by ReLU and a 2×2 max pool."""

    side: int
    channels: tuple[int, ...]
    kernel: int
    widths: tuple[int, ...]
    classifies = True

    def shapes(self):
        shapes, side = {}, self.side
        for index, (inputs, outputs) in enumerate(pairwise(self.channels)):
            shapes[f"convolutions.{index}.weight"] = (outputs, inputs, self.kernel, self.kernel)
            shapes[f"convolutions.{index}.bias"] = (outputs,)
            side = (side - self.kernel + 1) // 2
        return shapes | _stack((self.channels[-1] * side**2, *self.widths))

    def batch(self, rng, size):
        return rng.random((size, self.channels[0], self.side, self.side)), rng.integers(self.widths[-1], size=size)


@dataclass(frozen=True)
class Normalized(Model):
    """Stages of 3×3 convolutions with batch norms and ReLU. In each the second is residual, and a max pool follows."""

    side: int
    channels: tuple[int, ...]
    classes: int
    classifies = True

    def shapes(self):
        shapes = {}
        for index, (inputs, outputs) in enumerate(pairwise(self.channels)):
            for part, taken in (("first", inputs), ("second", outputs)):
                shapes[f"stages.{index}.{part}.weight"] = (outputs, taken, 3, 3)
                shapes |= {f"stages.{index}.{part}_norm.{name}": (outputs,) for name in ("weight", "bias")}
        return shapes | _linear("head", self.channels[-1], self.classes)

    def batch(self, rng, size):
        return rng.random((size, self.channels[0], self.side, self.side)), rng.integers(self.classes, size=size)


@dataclass(frozen=True)
class Words(Model):
    """An LSTM that predicts the next word."""

    vocabulary: int
    width: int
    steps: int
    classifies = True

    def shapes(self):
        return {"embedding.weight": (self.vocabulary, self.width)} | Lstm(
            self.width, self.width, self.vocabulary, 0
        ).shapes()

    def batch(self, rng, size):
        words = rng.integers(self.vocabulary, size=(self.steps + 1, size))
        return words[:-1].copy(), words[1:].flatten()


@dataclass(frozen=True)
class Lstm(Model):
    """Time is the first axis, and every time step has a target."""

    inputs: int
    hidden: int
    outputs: int
    steps: int

    def shapes(self):
        gates = 4 * self.hidden
        cell = {"weight_ih": (gates, self.inputs), "weight_hh": (gates, self.hidden)}
        cell |= {"bias_ih": (gates,), "bias_hh": (gates,)}
        return {f"lstm.{name}_l0": shape for name, shape in cell.items()} | _linear("head", self.hidden, self.outputs)

    def batch(self, rng, size):
        return rng.normal(size=(self.steps, size, self.inputs)), rng.random((self.steps, size, self.outputs))


@dataclass(frozen=True)
class Gpt(Model):
    depth: int
    width: int
    heads: int
    tokens: int
    vocabulary: int
    classifies = True

    def shapes(self):
        width = self.width
        shapes = {"embedding.weight": (self.vocabulary, width), "positions": (self.tokens, width)}
        norms = ["norm"]
        for block in (f"blocks.{index}" for index in range(self.depth)):
            shapes |= _linear(f"{block}.attend", width, 3 * width) | _linear(f"{block}.project", width, width)
            shapes |= _linear(f"{block}.expand", width, 4 * width) | _linear(f"{block}.reduce", 4 * width, width)
            norms += [f"{block}.first_norm", f"{block}.second_norm"]
        shapes |= {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}
        return shapes | _linear("head", width, self.vocabulary)

    def batch(self, rng, size):
        tokens = rng.integers(self.vocabulary, size=(size, self.tokens + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].flatten()


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model
    batch: int
    optimizer: str = "Adam"
    dtype: str = "float32"
    inference: bool = False

    @property
    def rate(self) -> float:
        return 1e-3 if self.optimizer == "Adam" else 1e-2

    def weights(self) -> dict[str, np.ndarray]:
        return {name: self._cast(x) for name, x in self.model.weights(np.random.default_rng(0)).items()}

    def batches(self) -> list[tuple[np.ndarray, ...]]:
        rng = np.random.default_rng(1)
        return [tuple(map(self._cast, self.model.batch(rng, self.batch))) for _ in range(BATCHES)]

    def _cast(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.dtype) if array.dtype.kind == "f" else array


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("sine", Dense((1, 10, 1), "sigmoid", classifies=False), 100, "SGD"),
        Workload("peaks", Peaks(2), 200, "SGD"),
        Workload("mlp-s", Dense((16, 64, 64, 4)), 32),
        Workload("mlp-m", Dense((784, 128, 10)), 64),
        Workload("mlp-l", Dense((784, 1000, 1000, 10)), 100),
        Workload("lenet", Convolutional(28, (1, 6, 16), 5, (120, 84, 10)), 64),
        Workload("lstm", Lstm(1, 100, 1, 30), 30),
        Workload("pinn", Pinn((1, 32, 32, 32, 1)), 256),
        Workload("gpt", Gpt(2, 64, 4, 32, 65), 16),
    ]
}
MEDIUM = {
    workload.name: workload
    for workload in [
        Workload("convolutions", Convolutional(28, (1, 32, 64), 3, (128, 10)), 64),
        Workload("residual", Normalized(32, (3, 32, 64, 128), 10), 32),
        Workload("words", Words(10_000, 200, 35), 20),
        Workload("transformer", Gpt(2, 256, 4, 64, 1000), 16),
    ]
}
