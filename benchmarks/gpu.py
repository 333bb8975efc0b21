"""Times training steps and curve fits on a GPU, beside PyTorch and JAX: `python -m benchmarks.gpu [names]`.

Each framework has a process of its own, its data already on the GPU, and TF32 switched off.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time

import numpy as np

from benchmarks import fitting, with_layers
from benchmarks.frameworks import Contender
from benchmarks.timing import median_seconds
from benchmarks.workloads import WORKLOADS

QUEUED = 64
CHECKED_STEPS = 5
FITS = 1_000_000
FITS_A_CALL = 2**15


def on_bibun(workload):
    import bibun as bb
    from benchmarks.frameworks.on_bibun import _model
    from bibun import nn, optim

    model, parameters = _model(workload, Contender("bibun"))
    model.to("cuda")
    optimizer = getattr(optim, workload.optimizer)(parameters, lr=workload.rate)
    criterion = nn.functional.cross_entropy if workload.model.classifies else nn.functional.mse_loss

    @bb.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step, lambda x: bb.Variable(x).to("cuda").data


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


FRAMEWORKS = {"bibun": on_bibun, "torch": on_torch, "jax": on_jax}


def measure(framework, workload):
    """The loss after a few steps; and seconds a step, with the loss read after many steps and after each."""
    step, to_card = FRAMEWORKS[framework](workload)
    batches = [tuple(map(to_card, batch)) for batch in workload.batches()]
    loss = [step(*batch).item() for batch in batches[:CHECKED_STEPS]][-1]

    def many():
        for number in range(QUEUED):
            loss = step(*batches[number % len(batches)])
        loss.item()

    queued = median_seconds(many, [()], 0.4) / QUEUED
    return {"loss": loss, "queued": queued, "read": median_seconds(lambda *batch: step(*batch).item(), batches, 0.3)}


def fits_on_bibun(spectra):
    import bibun as bb

    y = bb.Variable(spectra, requires_grad=False).to("cuda")

    def fit():
        result = bb.fit(fitting.model, fitting.X, y, fitting.START)
        return result.parameters, np.column_stack(list(result.stderr.values()))

    return fit


def fits_on_jax(spectra):
    import jax

    one = fitting.with_optimistix()
    y, many = jax.device_put(spectra), jax.jit(lambda y: jax.lax.map(one, y, batch_size=min(FITS_A_CALL, len(y))))
    return lambda: jax.device_get(many(y))


FITTERS = {"bibun": fits_on_bibun, "jax": fits_on_jax}


def measure_fits(framework, count):
    """Seconds until the host has the values and errors, after a call that compiles; and their means."""
    fit = FITTERS[framework](fitting.spectra(count))
    fit()
    begun = time.perf_counter()
    found = fit()
    return {"seconds": time.perf_counter() - begun, "found": np.mean(found, axis=1).ravel().tolist()}


def in_process(framework, names):
    command = [sys.executable, "-m", "benchmarks.gpu", "--only", framework, *names]
    # Left to itself, JAX would fall back to the CPU.
    return json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cuda"}).splitlines()[-1])


def report_steps(names, results):
    """Returns the names on which the frameworks disagree."""
    for key, title in (("queued", f"every {QUEUED} steps"), ("read", "after each step")):
        print(f"\nMicroseconds a step, with the loss read {title}\n| | bibun | PyTorch | JAX | ratio to the faster |")
        for name in names:
            times = [each[name][key] * 1e6 for each in results]
            print(f"| {name} | {' | '.join(f'{each:.0f}' for each in times)} | {min(times[1:]) / times[0]:.2f} |")
    losses = {name: [each[name]["loss"] for each in results] for name in names}
    return [
        f"{name} {each}" for name, each in losses.items() if not math.isclose(np.min(each), np.max(each), rel_tol=1e-3)
    ]


def report_fits(ours, theirs):
    print(f"\n{FITS:,} two-peak fits in float64, fits a second\n| bibun | JAX with Optimistix | ratio |")
    rates = FITS / ours["seconds"], FITS / theirs["seconds"]
    print(f"| {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[0] / rates[1]:.2f} |")
    return [] if np.allclose(ours["found"], theirs["found"], 1e-4, 0) else [f"fits {ours['found']} {theirs['found']}"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*WORKLOADS, "fits"], help=f"of {', '.join(WORKLOADS)} and fits")
    parser.add_argument("--only", choices=FRAMEWORKS, help="measure one framework, in this process")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - {*WORKLOADS, "fits"}:
        parser.error(f"there is no workload called {unknown.pop()}")
    if framework := options.only:
        results = {
            name: measure_fits(framework, FITS) if name == "fits" else measure(framework, WORKLOADS[name])
            for name in options.names
        }
        print(json.dumps(results))
        return
    subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
    disputed = []
    if names := [name for name in options.names if name != "fits"]:
        disputed += report_steps(names, [in_process(framework, names) for framework in FRAMEWORKS])
    if "fits" in options.names:
        disputed += report_fits(*(in_process(framework, ["fits"])["fits"] for framework in FITTERS))
    if disputed:
        sys.exit(f"the frameworks disagree on: {'; '.join(disputed)}")


if __name__ == "__main__":
    main()
