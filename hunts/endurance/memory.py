"""Checks that memory stays flat over many steps and many compilations, and that a long chain comes and goes."""

import functools
import gc
import resource
import sys
import tracemalloc
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import bibun as bb
from bibun import nn, optim
from bibun.backends.cpu import routines
from bibun.capture.segments import shared_plans
from bibun.compilation import _KEPT_TRACES


class Trainer:
    """A small network and its step, always from the same weights. Compiled, it is part of a reference cycle."""

    def __init__(self, width: int = 8, compiled: bool = True, dropout: float = 0) -> None:
        bb.seed(0)
        self.model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))
        self.optimizer = optim.Adam(self.model.parameters(), lr=1e-2)
        self.step = bb.compile(self.train) if compiled else self.train

    def train(self, x: np.ndarray, labels: np.ndarray) -> Any:
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(x), labels)
        loss.backward()
        self.optimizer.step()
        return loss


def batch(rng: np.random.Generator, rows: int = 16) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(size=(rows, 4)).astype(np.float32)
    return x, x[:, :3].argmax(1)


def megabytes() -> float:
    """Resident now."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def _empty_bounded_caches() -> None:
    """Some take thousands of compilations to fill, and until then they look like a leak."""
    for each in gc.get_objects():
        if type(each) is type(functools.cache(int)) and each.cache_info().maxsize:
            each.cache_clear()
    routines._recent.clear()
    gc.collect()


def flat(work: Callable[[int], Any], count: int, spare_megabytes: float, spare_objects: int) -> str:
    """Call `work` with each number below `count`. Memory may grow in the first half, but not in the second."""
    readings = []
    for quarter in range(4):
        for number in range(count * quarter // 4, count * (quarter + 1) // 4):
            work(number)
        if gc.isenabled():
            _empty_bounded_caches()
        readings.append((megabytes(), sys.getallocatedblocks()))
    report = f"{count:,} times; after each quarter " + ", ".join(f"{a:.1f} MB ({b:,} objects)" for a, b in readings)
    grown = np.subtract(readings[3], readings[1])
    assert grown[0] < spare_megabytes and grown[1] < spare_objects, report
    return report


def _steps(count: int, rng: np.random.Generator, compiled: bool) -> str:
    gc.disable()
    trainer, batches = Trainer(compiled=compiled, dropout=0.1), [batch(rng) for _ in range(7)]
    first = float(trainer.step(*batches[0]))

    def work(number: int) -> None:
        trainer.optimizer.param_groups[0]["lr"] = 1e-2 / (1 + number / 1000)
        trainer.step(*(each.copy() for each in batches[number % 7]))

    report = flat(work, count, 1, 100)
    assert float(trainer.step(*batches[0])) < first / 2
    return report


def compiled_steps(count: int, rng: np.random.Generator) -> str:
    return _steps(count, rng, compiled=True)


def eager_steps(count: int, rng: np.random.Generator) -> str:
    return _steps(count, rng, compiled=False)


def compilations(count: int, rng: np.random.Generator) -> str:
    """Each has shapes, constants and Python code of its own, so that no cache can serve it."""

    def work(number: int) -> None:
        x, namespace = rng.normal(size=(3 + number % 61, 2 + number // 61)), {"np": np}
        exec(f"def f(x): return np.tanh(x.T @ x / {number + 100}).sum(0)", namespace)
        np.testing.assert_allclose(bb.compile(namespace["f"])(x), namespace["f"](x), atol=1e-12)
        if number % 20 == 0:
            Trainer(int(rng.integers(3, 300))).step(*batch(rng))

    return flat(work, count // 333, 4, count // 1000)


def large_discards(count: int, rng: np.random.Generator) -> str:
    """No cache may keep the arrays of a function that has gone: its constants, state, arguments or intermediates."""

    def use(size: int) -> None:
        weight, x = bb.Parameter(np.ones(size)), rng.normal(size=size)

        def loss(x: np.ndarray) -> Any:
            return bb.scan(lambda y, _: (np.sin(y * weight + np.arange(size)), None), x, None, length=2)[0].sum()

        bb.compile(lambda x: loss(x).backward())(x)
        bb.compile(loss)(x).backward()
        bb.jacobian(bb.trace(loss, x))(x)
        nn.functional.softmax(weight * x, -1).sum().backward()

    use(10**5)
    tracemalloc.start()
    for size in range(count, count + 3):
        use(size)
    gc.collect()
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    largest = kept.statistics("lineno")
    total = sum(each.size for each in largest)
    # Eager layers keep one workspace for all sizes, of up to twice an array.
    assert total < 2 * 8 * count + 10**5, largest[:5]
    return f"{total:,} bytes of arrays stayed after three models of {8 * count:,} bytes an array"


def changing_shapes(count: int, rng: np.random.Generator) -> str:
    """One function with a new length in each call. Its table of lengths is made small, so that it fills early."""
    function = bb.compile(lambda x: x.sum())

    def work(number: int) -> None:
        assert function(np.ones(number)) == number

    with np.testing.suppress_warnings() as silenced, mock.patch.object(shared_plans, "_KEPT_CALLS", 16):
        silenced.filter(RuntimeWarning, ".*keeps changing")
        calls = max(count // 1000, 3 * _KEPT_TRACES)  # Memory grows until the function keeps all that it may.
        return flat(work, calls, 4, calls)


def chain(count: int, rng: np.random.Generator) -> str:
    before, factor = megabytes(), 1 + 1 / count
    y = x = bb.Variable(1.0)
    for _ in range(count):
        y = y * factor
    built = megabytes()
    y.backward()
    np.testing.assert_allclose(float(x.grad), factor**count, rtol=1e-9)
    assert len(bb.draw(y, "part.dot", values=True, max_nodes=20).diagram.boxes) == 21
    gc.disable()
    objects, leaf = sys.getallocatedblocks(), weakref.ref(x)
    del x, y
    assert leaf() is None and objects - sys.getallocatedblocks() > count
    return f"{count:,} operations of {(built - before) * 1e6 / count:.0f} bytes each; differentiated, drawn and freed"


CHECKS = [compiled_steps, eager_steps, compilations, large_discards, changing_shapes, chain]
