"""Each layer's forward and backward pass, at a small and a large size."""

import math
from dataclasses import dataclass, field

import numpy as np

from benchmarks.cases import Measurement, sizes
from benchmarks.timing import median_seconds


@dataclass(frozen=True)
class Layer:
    kind: str
    arguments: tuple
    shape: tuple[int, ...]
    options: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.kind}({', '.join(map(str, self.arguments))}) on {'×'.join(map(str, self.shape))}"

    def make(self, nn):
        return getattr(nn, self.kind)(*self.arguments, **self.options)

    def call(self, module, x, targets):
        if self.kind == "MultiheadAttention":
            y = module(x, x, x, need_weights=False)
        elif self.kind.endswith("Cell"):
            y = module(x, (x, x) if self.kind == "LSTMCell" else x)
        else:
            y = module(x, *targets)
        return y[0] if isinstance(y, tuple) else y

    def weights(self, shapes):
        rng = np.random.default_rng(0)
        return [(rng.uniform(-1, 1, shape) / math.prod(shape[1:]) ** 0.5).astype(np.float32) for shape in shapes]

    def inputs(self, seed=1):
        rng = np.random.default_rng(seed)
        if self.kind == "Embedding":
            return rng.integers(self.arguments[0], size=self.shape)
        if self.kind == "BCELoss":
            return rng.uniform(0.01, 0.99, self.shape).astype(np.float32)
        return rng.standard_normal(self.shape, np.float32)

    def targets(self):
        """What a loss compares its input with."""
        rng = np.random.default_rng(0)
        if self.kind in ("CrossEntropyLoss", "NLLLoss"):
            return [rng.integers(self.shape[1], size=self.shape[0])]
        return [rng.random(self.shape, np.float32)] if self.kind.endswith("Loss") else []

    def measure(self, name, contender, budget):
        framework = contender.load()
        run, shape = framework.layer(self, contender)
        cotangent = framework.to_array(np.random.default_rng(0).standard_normal(shape, np.float32))
        arguments = [(framework.to_array(self.inputs(seed)), cotangent) for seed in (1, 2, 3)]
        checks = [sizes(framework, run(*each)) for each in arguments][-1]
        # Each framework draws its own dropout masks.
        return Measurement(median_seconds(run, arguments, budget), () if "Dropout" in self.kind else checks)


_ROWS, _IMAGES = [(32, 64), (512, 1024)], [(8, 4, 16, 16), (32, 32, 32, 32)]
_ACTIVATIONS = ["ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Softplus", "Sigmoid", "LogSigmoid", "Tanh"]
_LOSSES = ["MSE", "L1", "SmoothL1", "Huber", "BCE", "BCEWithLogits", "CrossEntropy", "NLL"]
_SIGNALS, _VOLUMES = [(8, 4, 64), (32, 64, 512)], [(2, 4, 8, 8, 8), (8, 16, 16, 16, 16)]
_SEQUENCES = [(10, 4, 16), (50, 32, 128)]

LAYERS = [
    *(Layer("Linear", (shape[1], shape[1]), shape) for shape in _ROWS),
    *(Layer(kind, (), shape) for kind in _ACTIVATIONS for shape in _ROWS),
    *(Layer(kind, (-1,), shape) for kind in ("Softmax", "LogSoftmax") for shape in _ROWS),
    *(Layer("Dropout", (0.1,), shape) for shape in _ROWS),
    *(Layer(kind, (shape[1],), shape) for kind in ("LayerNorm", "RMSNorm", "BatchNorm1d") for shape in _ROWS),
    Layer("Embedding", (100, 16), (8, 16)),
    Layer("Embedding", (10_000, 256), (32, 128)),
    *(Layer("Conv1d", (shape[1], shape[1], 5), shape) for shape in _SIGNALS),
    *(Layer("ConvTranspose1d", (shape[1], shape[1], 4, 2), shape) for shape in _SIGNALS),
    *(Layer(kind, (2,), shape) for kind in ("MaxPool1d", "AvgPool1d", "AdaptiveAvgPool1d") for shape in _SIGNALS),
    *(Layer("Conv3d", (shape[1], shape[1], 3), shape) for shape in _VOLUMES),
    *(Layer("BatchNorm3d", (shape[1],), shape) for shape in _VOLUMES),
    *(Layer("Dropout2d", (0.1,), shape) for shape in _IMAGES),
    *(Layer("Conv2d", (shape[1], shape[1], 3), shape, {"padding": 1}) for shape in _IMAGES),
    *(Layer("ConvTranspose2d", (shape[1], shape[1], 2, 2), shape) for shape in _IMAGES),
    *(Layer(kind, (2,), shape) for kind in ("MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d") for shape in _IMAGES),
    *(Layer("BatchNorm2d", (shape[1],), shape) for shape in _IMAGES),
    *(Layer("GroupNorm", (2, shape[1]), shape) for shape in _IMAGES),
    *(Layer(kind, (shape[2], shape[2]), shape) for kind in ("RNN", "GRU", "LSTM") for shape in _SEQUENCES),
    *(Layer(f"{kind}Cell", (n, n), (rows, n)) for kind in ("RNN", "GRU", "LSTM") for rows, n in [(4, 16), (256, 256)]),
    *(Layer("MultiheadAttention", (shape[2], 4), shape) for shape in _SEQUENCES),
    *(Layer("TransformerEncoderLayer", (shape[2], 4, 4 * shape[2], 0.0), shape) for shape in _SEQUENCES),
    *(Layer(f"{kind}Loss", (), shape) for kind in _LOSSES for shape in _ROWS),
    *(Layer("KLDivLoss", (), shape, {"reduction": "batchmean"}) for shape in _ROWS),
]
