"""Objects that a user may have pickled, each with a use of it.

`version-0.2.0.pickle` holds each as that release pickled it, with what the use then gave. It was written with that
release on the path, from the tests' folder: `python -c "from pickles import cases; cases.write('0.2.0')"`.
"""

import pickle
import sys
import types
from pathlib import Path

import numpy as np

import bibun as bb
from bibun import data, dezero, fitting, models, nn, optim

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 3, 4)


class Cube(bb.Function):
    def __init__(self, scale):
        self.scale = scale

    def forward(self, x):
        return self.scale * x**3

    def backward(self, gradient):
        return 3 * self.scale * self.inputs[0] ** 2 * gradient


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3), nn.GELU(), nn.Dropout(0.2))
        self.recurrent, self.cube = nn.LSTM(4, 4, batch_first=True), Cube(0.5)
        self.attention = bb.checkpoint(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True))
        self.heads, self.activation = nn.ModuleDict({"last": nn.Linear(4, 2)}), nn.functional.relu

    def forward(self, x):
        x = self.attention(self.cube(self.recurrent(self.convolution(x))[0]))
        return self.heads["last"](self.activation(x))


def energy(x):
    return np.sin(x).sum()


def decay(t, height, tau):
    return height * np.exp(-t / tau)


def train(run):
    model, optimizer, *schedules = run
    for _ in range(2):
        optimizer.zero_grad()
        (model(X) ** 2).mean().backward()
        for each in (optimizer, *schedules):
            each.step()
    return model(X).data


def training(make_model, method, make_schedule=None, **settings):
    model = make_model()
    optimizer = method(model.parameters(), lr=0.01, **settings)
    train(run := [model, optimizer, *([make_schedule(optimizer)] if make_schedule else [])])
    return run


def chained(optimizer):
    schedules = [optim.lr_scheduler.LinearLR(optimizer), optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)]
    return optim.lr_scheduler.SequentialLR(optimizer, schedules, [3])


def train_dezero(run):
    model, optimizer = run
    model.cleargrads()
    dezero.functions.sum(model(X[0]) ** 2).backward()
    optimizer.update()
    return model(X[0]).data


def dezero_training():
    model = dezero.models.MLP((3, 2))
    train_dezero(run := (model, dezero.optimizers.Adam().setup(model)))
    return run


def public_names():
    """Every public function and class. These are pickled by name, as a model's attributes or as arguments."""
    modules = [bb, nn, nn.functional, nn.init, optim, optim.lr_scheduler, data, models, fitting]
    modules += [dezero, dezero.functions, dezero.layers, dezero.models, dezero.optimizers]
    found = []
    for module in modules:
        own = [name for name, x in vars(module).items() if getattr(x, "__module__", None) == module.__name__]
        found += [getattr(module, name) for name in getattr(module, "__all__", own) if not name.startswith("_")]
    named = [x for x in found if isinstance(x, type | types.FunctionType)]
    return [x for x in named if getattr(sys.modules[x.__module__], x.__qualname__, None) is x]


def one_peak():
    x = np.linspace(-4, 4, 40)
    return bb.fit_peaks(x, 5 * np.exp(-x * x) + np.random.default_rng(0).normal(size=40) / 20, count=1)


def small():
    return nn.Linear(4, 2)


def call(function):
    return function(X[0, 0])


T = np.linspace(0, 3, 12)
CASES = {
    "network": (lambda: training(Network, optim.SGD, momentum=0.9), train),
    "schedules": (lambda: training(small, optim.AdamW, chained), train),
    **{
        method.__name__: (lambda method=method: training(small, method), train)
        for method in (optim.Adam, optim.RMSprop, optim.Adagrad, optim.Adadelta)
    },
    "compiled module": (lambda: training(lambda: bb.compile(small()), optim.Adam), train),
    "compiled function": (lambda: bb.compile(bb.grad(energy)), call),
    "value_and_grad": (lambda: bb.value_and_grad(energy, argnums=0), lambda function: call(function)[0]),
    "jacobian": (lambda: bb.jacobian(energy), call),
    "hessian": (lambda: bb.hessian(energy), call),
    "vmap": (lambda: bb.vmap(energy, in_axes=0), call),
    "generator": (lambda: type(bb.random)(7), lambda generator: generator.standard_normal(3)),
    "loader": (lambda: data.DataLoader(data.ArrayDataset(T, T), 5, shuffle=True), lambda loader: next(iter(loader))),
    "fit": (lambda: bb.fit(decay, T, decay(T, 2, 1) + np.sin(9 * T) / 50, [1, 2]), lambda result: result.parameters),
    "peaks": (one_peak, lambda result: result.parameters),
    "dezero": (dezero_training, train_dezero),
    "names": (public_names, lambda found: [callable(each) for each in found]),
}


def used(name, pickled):
    bb.seed(1)
    return np.array(CASES[name][1](pickle.loads(pickled)))


def write(version):
    assert bb.__version__ == version
    pickled = {name: pickle.dumps(make()) for name, (make, _) in CASES.items()}
    stored = {name: (each, used(name, each)) for name, each in pickled.items()}
    Path(__file__).with_name(f"version-{version}.pickle").write_bytes(pickle.dumps(stored))
