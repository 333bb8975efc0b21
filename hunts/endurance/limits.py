"""Checks that work past a limit is refused, that ordinary work is not, and that costs grow in proportion."""

import cProfile
import itertools
import pstats
import re
import subprocess
import sys
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import bibun as bb
from bibun import nn
from bibun.tape import tracing


def _unrolled(x: Any, steps: int) -> Any:
    """No native loop can choose among functions."""
    for function in itertools.islice(itertools.cycle([np.tanh, np.sin]), steps):
        x = function(x) + x / x.sum()
    return x.sum()


def _scanned(x: Any, length: int) -> Any:
    return bb.scan(lambda carry, _: (np.sin(carry), carry), x, None, length=length)[1].sum()


def _recurrent(steps: int) -> Any:
    weight, state = bb.Variable(0.5), bb.Variable(0.1)
    for _ in range(steps):
        state = np.tanh(state * weight)
    return state


def refusals(count: int, rng: np.random.Generator) -> str:
    tracing.MOST_NODES = min(tracing.MOST_NODES, count)
    x, few, circular = np.ones(10**5), np.ones(3), [np.ones(1)]
    circular.append(circular)
    memory = (MemoryError, " [GT]iB")
    cases: list[tuple[Any, str, Callable[[], Any]]] = [
        (bb.CompileError, "unrolled loop", lambda: bb.compile(_unrolled)(few, 10**9)),
        (bb.CompileError, "elements", lambda: bb.compile(lambda x: (x[:, None, None] * x[:, None] * x).sum())(x)),
        (ValueError, "contains itself", lambda: bb.grad(lambda tree: tree[0].sum())(circular)),
        (ValueError, "max_nodes", lambda: bb.draw(_recurrent(1000), "large.svg", max_nodes=10**6)),
        (ValueError, "length", lambda: bb.compile(_scanned)(few, 2**64)),
        (*memory, lambda: bb.Variable(x)[:, None] * x),
        (*memory, lambda: nn.Linear(10**6, 10**6)),
        (*memory, lambda: bb.compile(lambda x: x[:, None] * x)(x)),
        (*memory, lambda: _scanned(few, 10**10)),
        (*memory, lambda: bb.compile(bb.grad(_scanned))(few, 10**10)),
        (*memory, lambda: bb.vmap(lambda each: each * x)(x)),
        (*memory, lambda: bb.jacobian(np.sin)(x)),
        (*memory, lambda: bb.compile(bb.jacobian(np.sin))(x)),
        (*memory, lambda: bb.hessian(lambda x: np.sin(x).sum())(x)),
    ]
    for error, words, case in cases:
        np.testing.assert_raises_regex(error, words, case)
    np.testing.assert_allclose(bb.compile(_unrolled)(few, 2), _unrolled(few, 2))
    return f"{len(cases)} refusals"


def ordinary_work(count: int, rng: np.random.Generator) -> str:
    x = np.linspace(0, 100, 1000)
    y = np.exp(-((x - 30) ** 2) / 8) + np.exp(-((x - 60) ** 2) / 18) + rng.normal(0, 0.01, 1000)
    np.savetxt("sample.txt", np.c_[x, y])
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)
    commands = [["info"], ["demo"], ["peaks", "sample.txt", "--plot", "sample.png"]]
    for arguments in [*(["-m", "bibun.cli", *each] for each in commands), ["-c", "\n".join(examples)]]:
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout, done.stderr
    return f"{len(commands)} commands and the README's examples"


def _reading(x: Any, steps: int, table: np.ndarray) -> Any:
    for step in range(steps):
        x = np.sin(x) if table[step % 2] else np.cos(x)
    return x


def _many_parameters(count: int) -> None:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
    optimizer = bb.optim.SGD(model.parameters(), lr=0.1)

    @bb.compile
    def step(x: np.ndarray) -> None:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step(np.ones((2, 4), np.float32))


_JOBS: dict[str, tuple[int, Callable[[int], Any]]] = {
    "eager graph": (1000, lambda n: _unrolled(bb.Variable(np.ones(3)), n).backward()),
    "compiled graph": (100, lambda n: bb.compile(bb.grad(_unrolled))(np.ones(3), n)),
    "compiled layers": (30, _many_parameters),
    "compiled stack": (100, lambda n: bb.compile(bb.grad(lambda x: np.stack([*np.sin(x)]).prod()))(np.ones(n))),
    "reads in a trace": (200, lambda n: (lambda t: bb.compile(lambda x: _reading(x, n, t))(np.ones(3)))(np.arange(2))),
    "compiled array": (10**6, lambda n: bb.compile(bb.grad(_unrolled))(np.ones(n), 3)),
    "eager scan": (500, lambda n: bb.grad(_scanned)(np.ones(3), n)),
    "compiled scan": (10**5, lambda n: bb.compile(bb.grad(_scanned))(np.ones(3), n)),
    "vmap": (10**4, lambda n: bb.vmap(bb.grad(_unrolled), (0, None))(np.ones((n, 3)), 3)),
    "jacobian": (10**4, lambda n: bb.jacobian(lambda p: np.exp(np.linspace(0, 1, n) * p[0]) * p[1])(np.ones(2))),
    "drawing": (500, lambda n: bb.draw(_recurrent(n), max_nodes=10 * n, values=True, gradients=True).dot),
    "formula": (500, lambda n: bb.formula(_recurrent(n))),
}


def _growth(unit: str, cost: Callable[[Callable[[int], Any], int], float], count: int) -> str:
    """Ten times the size may cost twice as much as it would in proportion."""
    ratios = {}
    for name, (usual, job) in _JOBS.items():
        size = max(4, usual * count // 10**6)
        job(size - 1)  # Imports and the like.
        small = cost(job, size)
        ratios[name] = cost(job, 10 * size) / small
    report = f"{unit} at ten times the size: " + ", ".join(f"{name} {ratio:.1f}×" for name, ratio in ratios.items())
    assert max(ratios.values()) < 20, report
    return report


def call_growth(count: int, rng: np.random.Generator) -> str:
    def calls(job: Callable[[int], Any], size: int) -> float:
        with cProfile.Profile() as profile:
            job(size)
        return pstats.Stats(profile).total_calls  # type: ignore[attr-defined]

    return _growth("function calls", calls, count)


def memory_growth(count: int, rng: np.random.Generator) -> str:
    def peak(job: Callable[[int], Any], size: int) -> float:
        tracemalloc.start()
        job(size)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    return _growth("peak memory", peak, count)


def time_growth(count: int, rng: np.random.Generator) -> str:
    def seconds(job: Callable[[int], Any], size: int) -> float:
        # One pass of the cycle collector can outlast a whole small job.
        return min(timeit.repeat(lambda: job(size), "gc.enable()", number=1, repeat=3))

    return _growth("time", seconds, count)


CHECKS = [refusals, ordinary_work, call_growth, memory_growth, time_growth]
