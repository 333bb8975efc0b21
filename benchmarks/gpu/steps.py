"""The training workloads on a GPU. Each contender gives a step, and a function that puts an array where it reads."""

import functools

from benchmarks import with_layers
from benchmarks.frameworks import Contender, training_step
from benchmarks.timing import median_seconds

QUEUED = 64
CHECKED_STEPS = 5


def on_bibun(workload, device="cuda"):
    import bibun as bb
    from benchmarks.frameworks.on_bibun import _model
    from bibun import nn, optim

    model, parameters = _model(workload, Contender("bibun"))
    model.to(device)
    optimizer = getattr(optim, workload.optimizer)(parameters, lr=workload.rate)
    criterion = nn.functional.cross_entropy if workload.model.classifies else nn.functional.mse_loss
    return bb.compile(training_step(model, optimizer, criterion)), lambda x: bb.Variable(x).to(device).data


def on_torch(workload):
    import torch
    from torch import nn

    from benchmarks.frameworks.on_torch import _derivative

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    toolkit = with_layers.Toolkit(
        nn, lambda x: nn.Parameter(torch.tensor(x)), torch.exp, lambda x, count: x.chunk(count, -1), _derivative
    )
    weights = workload.weights()
    model = with_layers.build(workload.model, weights, toolkit).cuda()
    options = {"capturable": True} if workload.optimizer == "Adam" else {}
    optimizer = getattr(torch.optim, workload.optimizer)(model.parameters(), lr=workload.rate, fused=True, **options)
    criterion = nn.functional.cross_entropy if workload.model.classifies else nn.functional.mse_loss
    inputs = [torch.tensor(x).cuda() for x in workload.batches()[0]]

    def train():
        optimizer.zero_grad()
        loss = criterion(model(inputs[0]), inputs[1])
        loss.backward()
        optimizer.step()
        return loss.detach()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            train()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = train()
    # Warming up has trained the model, so start again.
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()

    def step(x, y):
        inputs[0].copy_(x)
        inputs[1].copy_(y)
        graph.replay()
        return loss

    step.keeps = model, optimizer  # The graph holds only their addresses.
    return step, lambda x: torch.tensor(x).cuda()


def on_jax(workload):
    import jax

    from benchmarks.frameworks.on_jax import _program, to_array

    jax.config.update("jax_default_matmul_precision", "highest")
    _, update, state = _program(workload, Contender("jax", variant=1))
    update = jax.jit(update, donate_argnums=0)

    def step(x, y):
        nonlocal state
        state, loss = update(state, x, y)
        return loss

    return step, to_array


CONTENDERS = {"bibun": on_bibun, "torch": on_torch, "jax": on_jax, "cpu": functools.partial(on_bibun, device="cpu")}


def prepare(contender, workload):
    """The loss after a few steps; and a function that times a step, with the loss read after many and after each."""
    step, place = CONTENDERS[contender](workload)
    batches = [tuple(map(place, batch)) for batch in workload.batches()]
    found = [step(*batch).item() for batch in batches[:CHECKED_STEPS]][-1:]

    def many():
        for number in range(QUEUED):
            loss = step(*batches[number % len(batches)])
        loss.item()

    def time():
        queued = median_seconds(many, [()], 0.15) / QUEUED
        return [queued, median_seconds(lambda *batch: step(*batch).item(), batches, 0.1)]

    return found, time
