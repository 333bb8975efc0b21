"""The benchmarks in PyTorch. Its two variants are the two memory formats of convolutions."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks import with_layers

# Moments that decay to subnormals would slow PyTorch alone: XLA and bibun flush them.
torch.set_flush_denormal(True)

to_array = torch.from_numpy


def to_numpy(x):
    return x.detach().numpy()


def _derivative(function, x, order):
    training = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = function(x)
        for left in reversed(range(order)):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=training or left > 0)
    return y


def _in_format(module, contender):
    images = any(isinstance(each, nn.Conv2d) for each in module.modules())
    return module.to(memory_format=torch.channels_last) if images and contender.variant == 0 else module


def step(workload, contender):
    weights = workload.weights()
    toolkit = with_layers.Toolkit(
        nn, lambda x: nn.Parameter(to_array(x)), torch.exp, lambda x, count: x.chunk(count, -1), _derivative
    )
    model = with_layers.build(workload.model, weights, toolkit).to(getattr(torch, workload.dtype))
    model.load_state_dict({name: to_array(x) for name, x in weights.items()}, strict=False)  # But for buffers.
    model = _in_format(model, contender)
    optimizer = getattr(torch.optim, workload.optimizer)(model.parameters(), lr=workload.rate, fused=True)
    criterion = functional.cross_entropy if workload.model.classifies else functional.mse_loss

    def forward(x, y):
        return model(x) if workload.inference else criterion(model(x), y)

    if contender.compiled:
        forward = torch.compile(forward)

    def train(x, y):
        optimizer.zero_grad()
        loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return loss

    def infer(x, y):
        with torch.no_grad():
            return forward(x, y)

    return infer if workload.inference else train


def layer(case, contender):
    module, targets = case.make(nn), list(map(to_array, case.targets()))
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    for parameter, start in zip(parameters, case.weights([each.shape for each in parameters]), strict=True):
        parameter.data.copy_(to_array(start))
    module = _in_format(module, contender)

    def run(x, cotangent):
        leaves = [x.requires_grad_(), *parameters] if x.is_floating_point() else parameters
        y = case.call(module, x, targets)
        return [y, *torch.autograd.grad(y, leaves, cotangent)]

    return run, tuple(case.call(module, to_array(case.inputs()), targets).shape)
