"""What is measured. Each case is sent to the contender's process, where its `measure` runs."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from benchmarks.timing import median_seconds
from benchmarks.workloads import Workload


class Measurement(NamedTuple):
    value: float
    """Seconds or bytes."""
    checks: Sequence[float] = ()
    """Numbers on which all contenders must agree."""


def sizes(framework, results) -> list[float]:
    """The root mean square of each array in nested results, which for a loss is the loss."""
    if isinstance(results, tuple | list):
        return [size for each in results for size in sizes(framework, each)]
    return [float(np.sqrt(np.mean(np.square(framework.to_numpy(results), dtype=float))))]


@dataclass(frozen=True)
class Steps:
    """The time of one step."""

    workload: Workload

    @property
    def name(self):
        return self.workload.name

    def prepare(self, contender):
        framework = contender.load()
        step = self.make(framework, contender)
        return framework, step, [tuple(map(framework.to_array, batch)) for batch in self.workload.batches()]

    def make(self, framework, contender):
        return framework.step(self.workload, contender)

    def measure(self, name, contender, budget):
        framework, step, batches = self.prepare(contender)
        # On one batch the loss falls quickly, so that a wrong update shows.
        checks = [sizes(framework, step(*batches[0]))[0] for _ in range(4)]
        return Measurement(median_seconds(step, batches, budget), checks)


@dataclass(frozen=True)
class LargeSteps(Steps):
    """Its losses are compared in float64. In float32, Adam parts them within a few steps by rounding alone."""

    def measure(self, name, contender, budget):
        checks = Steps(replace(self.workload, dtype="float64")).measure(name, contender, 0).checks
        return Measurement(super().measure(name, contender, budget).value, checks)


@dataclass(frozen=True)
class Loop(Steps):
    """The time of one step among many inside one compiled call."""

    steps: int = 10_000

    def make(self, framework, contender):
        return framework.loop(self.workload, contender, self.steps)

    def measure(self, name, contender, budget):
        seconds, checks = super().measure(name, contender, budget)
        return Measurement(seconds / self.steps, checks)


class FirstCalls(Steps):
    def measure(self, name, contender, budget):
        with tempfile.TemporaryDirectory() as empty:
            os.environ["BIBUN_CACHE_DIR"] = empty
            framework, step, batches = self.prepare(contender)
            if "llvmlite.binding" in sys.modules:
                raise RuntimeError("LLVM was loaded before the first call, so its import would not be counted.")
            start = time.perf_counter()
            losses = [step(*batch) for batch in batches[:3]]
            return Measurement(time.perf_counter() - start, sizes(framework, losses))


class PeakMemory(Steps):
    def measure(self, name, contender, budget):
        with tempfile.TemporaryDirectory() as empty:
            os.environ["BIBUN_CACHE_DIR"] = empty  # Compiling takes memory too.
            checks = super().measure(name, contender, budget).checks
        import resource  # Windows lacks it, and can run the other suites.

        unit = 1 if sys.platform == "darwin" else 1024
        return Measurement(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, checks)


class Epoch(Steps):
    """The time of a shuffled epoch through the DataLoader, or of as many steps on batches that are ready."""

    def measure(self, name, contender, budget):
        from bibun import data

        _, step, batches = self.prepare(contender)
        batches *= 60_000 // (self.workload.batch * len(batches))
        if name != "steps-alone":
            dataset = data.ArrayDataset(*map(np.concatenate, zip(*batches, strict=True)))
            batches = data.DataLoader(dataset, batch_size=self.workload.batch, shuffle=True)

        def epoch():
            for x, y in batches:
                step(x, y)

        return Measurement(median_seconds(epoch, [()], budget))


class Import:
    name = "import"

    def measure(self, name, contender, budget):
        code = f"from time import perf_counter as now; start = now(); import {name}; print(now() - start)"
        return Measurement(
            statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
        )
