"""The models written with `nn` layers. bibun's layers have PyTorch's names, so one text serves both."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchmarks.workloads import Convolutional, Dense, Gpt, Lstm, Model, Normalized, Peaks, Pinn, Words


@dataclass(frozen=True)
class Toolkit:
    nn: Any
    parameter: Callable
    """Makes a parameter from an ndarray."""
    exp: Callable
    split: Callable
    """`split(x, count)` along the last axis."""
    derivative: Callable
    """`derivative(f, x, order)`, for an `f` that treats rows separately."""


def build(model: Model, weights: dict, toolkit: Toolkit) -> Any:
    """A module with the same parameter names as `weights`, which are still to be loaded."""
    nn, functional = toolkit.nn, toolkit.nn.functional

    class Stack(nn.Module):
        def __init__(self, widths, activation):
            super().__init__()
            self.dense = nn.ModuleList([nn.Linear(*sizes) for sizes in pairwise(widths)])
            self.activation = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}[activation]()

        def forward(self, x):
            *hidden, last = self.dense
            for layer in hidden:
                x = self.activation(layer(x))
            return last(x)

    class Derivative(Stack):
        def forward(self, x):
            return toolkit.derivative(super().forward, x, model.order)

    class Gaussians(nn.Module):
        def __init__(self):
            super().__init__()
            for name, start in weights.items():
                setattr(self, name, toolkit.parameter(start))
            self.names = [[f"peak{index}_{part}" for part in range(3)] for index in range(model.count)]

        def forward(self, x):
            rows = [[getattr(self, name) for name in names] for names in self.names]
            first, *rest = [height * toolkit.exp(-0.5 * ((x - centre) / width) ** 2) for height, centre, width in rows]
            return sum(rest, first)

    class Convolutions(Stack):
        def __init__(self):
            super().__init__((weights["dense.0.weight"].shape[1], *model.widths), "relu")
            self.convolutions = nn.ModuleList([nn.Conv2d(*sizes, model.kernel) for sizes in pairwise(model.channels)])

        def forward(self, x):
            for convolution in self.convolutions:
                x = functional.max_pool2d(functional.relu(convolution(x)), 2)
            return super().forward(x.reshape(x.shape[0], -1))

    class Stage(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.first, self.second = (nn.Conv2d(n, outputs, 3, padding=1, bias=False) for n in (inputs, outputs))
            self.first_norm, self.second_norm = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

        def forward(self, x):
            x = functional.relu(self.first_norm(self.first(x)))
            return functional.max_pool2d(functional.relu(x + self.second_norm(self.second(x))), 2)

    class Stages(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.Sequential(*[Stage(*sizes) for sizes in pairwise(model.channels)])
            self.head = nn.Linear(model.channels[-1], model.classes)

        def forward(self, x):
            return self.head(self.stages(x).mean((2, 3)))

    class NextWord(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(model.vocabulary, model.width), nn.LSTM(model.width, model.width)
            self.head = nn.Linear(model.width, model.vocabulary)

        def forward(self, words):
            return self.head(self.lstm(self.embedding(words))[0]).reshape(-1, model.vocabulary)

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(model.inputs, model.hidden), nn.Linear(model.hidden, model.outputs)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
            self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.expand, self.reduce = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            parts = toolkit.split(self.attend(self.first_norm(x)), 3)
            heads = [part.reshape(*x.shape[:2], model.heads, -1).swapaxes(1, 2) for part in parts]
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.project(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.reduce(functional.gelu(self.expand(self.second_norm(x)), approximate="tanh"))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(model.vocabulary, model.width)
            self.positions = toolkit.parameter(weights["positions"])
            self.blocks = nn.Sequential(*[Block(model.width) for _ in range(model.depth)])
            self.norm, self.head = nn.LayerNorm(model.width), nn.Linear(model.width, model.vocabulary)

        def forward(self, tokens):
            x = self.blocks(self.embedding(tokens) + self.positions)
            return self.head(self.norm(x)).reshape(-1, model.vocabulary)

    if isinstance(model, Dense):
        return (Derivative if isinstance(model, Pinn) else Stack)(model.widths, model.activation)
    classes = {Peaks: Gaussians, Convolutional: Convolutions, Lstm: Recurrent, Gpt: Transformer}
    return (classes | {Normalized: Stages, Words: NextWord})[type(model)]()
