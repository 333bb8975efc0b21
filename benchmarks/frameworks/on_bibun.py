"""The benchmarks in bibun, with public names only."""

import numpy as np

import bibun as bb
from benchmarks import with_arrays, with_layers
from benchmarks.frameworks import training_step
from bibun import nn, optim
from bibun.nn import functional

to_array = np.asarray


def to_numpy(x):
    return np.asarray(x.data if isinstance(x, bb.Variable) else x)


def _derivative(function, x, order):
    if order == 0:
        return function(x)
    return bb.grad(lambda x: _derivative(function, x, order - 1).sum())(x)


def _features(x, pairs):
    for weight, bias in pairs:
        x = functional.max_pool2d(functional.relu(functional.conv2d(x, weight, bias)), 2)
    return x


def _model(workload, contender):
    """A function of the inputs, and its parameters."""
    weights = workload.weights()
    if contender.bare:
        parameters = {name: bb.Parameter(x) for name, x in with_arrays.lay_out(weights).items()}
        predict = with_arrays.build(workload.model, with_arrays.Toolkit(np, functional, bb.scan, bb.jvp, _features))
        return lambda x: predict(parameters, x), list(parameters.values())
    toolkit = with_layers.Toolkit(nn, bb.Parameter, np.exp, lambda x, count: np.split(x, count, axis=-1), _derivative)
    module = with_layers.build(workload.model, weights, toolkit)
    for name, parameter in module.named_parameters():
        parameter.data = weights[name]
    return module, list(module.parameters())


def step(workload, contender):
    model, parameters = _model(workload, contender)
    optimizer = getattr(optim, workload.optimizer)(parameters, lr=workload.rate)
    criterion = functional.cross_entropy if workload.model.classifies else functional.mse_loss

    def infer(x, y):
        with bb.no_grad():
            return model(x)

    function = infer if workload.inference else training_step(model, optimizer, criterion)
    return bb.compile(function) if contender.compiled else function


def loop(workload, contender, steps):
    train = step(workload, contender._replace(compiled=False))

    @bb.compile
    def run(x, y):
        return bb.scan(lambda last, _: (train(x, y).data, None), np.zeros((), x.dtype), None, length=steps)[0]

    return run


def layer(case, contender):
    module, targets = case.make(nn), list(map(to_array, case.targets()))
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    for parameter, start in zip(parameters, case.weights([each.shape for each in parameters]), strict=True):
        parameter.data = start

    def run(x, cotangent):
        x = bb.Variable(x)
        leaves = [x, *parameters] if x.requires_grad else parameters
        for leaf in leaves:
            leaf.grad = None
        y = case.call(module, x, targets)
        y.grad = cotangent
        y.backward()
        # A gradient that nobody reads need not be computed, so all are returned.
        return [y.data, *(leaf.grad.data for leaf in leaves)]

    with bb.no_grad():
        shape = case.call(module, bb.Variable(case.inputs()), targets).shape
    return bb.compile(run) if contender.compiled else run, shape


def example(module, make, contender):
    return bb.compile(make(module, bb))
