"""Times a data-parallel step on two ranks of this machine, beside PyTorch's DistributedDataParallel.

Run `python -m benchmarks.distributed` with a Python that has torch, mpi4py and mpich.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import with_layers
from benchmarks.frameworks import training_step
from benchmarks.processes import environment
from benchmarks.workloads import BATCHES, WORKLOADS

NAMES = ("mlp-s", "mlp-m")
RANKS, ROUNDS, CALLS = 2, 12, 40


def _seconds(function, arguments):
    """The median time of a call. The number of calls is fixed, as every rank must make as many."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for call in range(CALLS):
            function(*arguments[call % len(arguments)])
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times[2:])


def _batches(workload, rank):
    batches = workload.batches()
    return batches[rank:] + batches[:rank]


def _count(workload):
    return sum(weight.size for weight in workload.weights().values())


def _on_bibun(workload, folder):
    import bibun as bb
    from bibun import distributed, nn, optim

    def make(wrap):
        weights = workload.weights()
        model = with_layers.build(workload.model, weights, with_layers.Toolkit(nn, bb.Parameter, None, None, None))
        model.load_state_dict(weights)
        optimizer = wrap(optim.Adam(model.parameters(), lr=workload.rate))
        return bb.compile(training_step(model, optimizer, nn.functional.cross_entropy))

    step, batches = make(distributed.data_parallel), _batches(workload, distributed.rank())
    loss = [float(step(*batch).data) for batch in batches][-1]
    reduce = bb.compile(lambda flat: distributed.all_reduce(flat)[0])
    return distributed.rank(), {
        "loss": loss,
        "step": _seconds(step, batches),
        "alone": _seconds(make(lambda optimizer: optimizer), batches),
        "reduce": _seconds(reduce, [(np.zeros(_count(workload), np.float32),)]),
    }


def _on_torch(workload, folder):
    import torch
    from torch import distributed, nn

    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    if not distributed.is_initialized():
        distributed.init_process_group(
            "gloo", init_method=Path(folder, "meeting").as_uri(), rank=rank, world_size=RANKS
        )
    torch.set_flush_denormal(True)
    weights = workload.weights()
    model = with_layers.build(workload.model, weights, with_layers.Toolkit(nn, nn.Parameter, None, None, None))
    model.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    optimizer = torch.optim.Adam(model.parameters(), lr=workload.rate, fused=True)
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    step = training_step(parallel, optimizer, nn.functional.cross_entropy)
    batches = [tuple(map(torch.from_numpy, batch)) for batch in _batches(workload, rank)]
    loss = [step(*batch).item() for batch in batches][-1]
    return rank, {
        "loss": loss,
        "step": _seconds(step, batches),
        "reduce": _seconds(distributed.all_reduce, [(torch.zeros(_count(workload)),)]),
    }


def _serve(framework, folder):
    for name in NAMES:
        rank, costs = {"bibun": _on_bibun, "torch": _on_torch}[framework](WORKLOADS[name], folder)
        if rank == 0:
            Path(folder, name).write_text(json.dumps(costs))
    if framework == "torch":
        sys.modules["torch"].distributed.barrier()
        os._exit(0)  # An ordinary exit can abort while gloo's threads are still running.


def _measure(framework):
    beside = Path(sys.executable).with_name("mpiexec")
    launch = [
        beside if beside.exists() else "mpiexec",
        "-n",
        str(RANKS),
        sys.executable,
        "-m",
        "benchmarks.distributed",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"OMP_NUM_THREADS": "1", "BIBUN_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*launch, framework, folder], env=environment() | settings, cwd=Path(__file__).parents[1], check=True
        )
        return {name: json.loads(Path(folder, name).read_text()) for name in NAMES}


def main():
    ours, theirs = _measure("bibun"), _measure("torch")
    print(f"{RANKS} ranks with one thread and one of the workload's batches each; times in µs.")
    print("bibun's MPI goes through shared memory, and PyTorch's gloo through loopback TCP.\n")
    print("| workload | bibun | PyTorch DDP | ratio | bibun, no reduction | MPI all-reduce | gloo all-reduce |")
    print("|---" * 7 + "|")
    for name in NAMES:
        own, other = ours[name], theirs[name]
        if not math.isclose(own["loss"], other["loss"], rel_tol=1e-3):
            raise SystemExit(
                f"{name}: after {BATCHES} steps the loss is {own['loss']}, but PyTorch's is {other['loss']}."
            )
        cells = [f"{x * 1e6:.1f}" for x in (own["step"], other["step"], own["alone"], own["reduce"], other["reduce"])]
        print("|", " | ".join([name, *cells[:2], f"{other['step'] / own['step']:.1f}×", *cells[2:]]), "|")


if __name__ == "__main__":
    _serve(*sys.argv[1:]) if sys.argv[1:] else main()
