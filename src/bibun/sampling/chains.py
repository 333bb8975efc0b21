"""`sample`: runs the chains through their warm-up and their draws, on the cores."""

import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from bibun.backends.cpu.cores import thread_count
from bibun.control.sweeps.building import split
from bibun.display.progress import progress, tick
from bibun.ops.random import random
from bibun.sampling.metrics import first_metric, learnt
from bibun.sampling.nuts import DEEPEST, STATISTICS, Orders, Point, Tuning
from bibun.sampling.posterior import Posterior
from bibun.sampling.programs import program_for, traced
from bibun.trees import flatten, unflatten

_SLICE = 0.1
"""Seconds, about, between chances to show progress or to stop."""
_EARLY_DRAWS = 40
_DIVERGENT_AT_EDGES = 0.35
"""The share of divergent draws that first shows an edge. The search for a step size causes fewer."""


def sample(
    log_density: Callable[[Any], Any],
    start: Any,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    *,
    seed: Any = None,
    target_accept: float = 0.8,
    max_depth: int = 10,
) -> Posterior:
    """Draw from the distribution whose log density is `log_density(x)`, up to a constant, by the No-U-Turn sampler.

    `start` is an array, a number or a tree of them, where every chain begins. The result's `draws` is shaped like it,
    with (chain, draw) in front. Without a `seed`, one comes from `bb.random`. A higher `target_accept` gives shorter
    steps, and a trajectory has fewer than `2 ** max_depth` of them. A `SamplingWarning` says if the draws are suspect.
    """
    leaves, structure = flatten(np.array(start, float) if _is_numbers(start) else start)
    leaves = [np.asarray(np.asarray(x).astype(float, casting="same_kind")) for x in leaves]
    found, statistics = run_chains(
        log_density, unflatten(structure, leaves), draws, warmup, chains, seed, target_accept, max_depth
    )
    return Posterior(found, statistics, structure, [x.shape for x in leaves]).checked()


def run_chains(
    log_density: Callable[[Any], Any],
    start: Any,
    draws: int,
    warmup: int,
    chains: int,
    seed: Any,
    target: float,
    depth: int,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """For a tree of float arrays: the draws by chain, draw and coordinate, and the statistics of each draw."""
    for name, value, least in (("draws", draws, 1), ("warmup", warmup, 0), ("chains", chains, 1)):
        if operator.index(value) < least:
            raise ValueError(f"{name} is {value}, but must be at least {least}.")
    if not 0 < target < 1 or not 1 <= operator.index(depth) <= DEEPEST:
        raise ValueError(f"target_accept must be between 0 and 1, and max_depth from 1 to {DEEPEST}.")
    position = np.concatenate([np.zeros(0), *(x.ravel() for x in flatten(start)[0])])
    if not len(position) or not np.isfinite(position).all():
        raise ValueError("start must hold some numbers, and all must be finite.")
    entropy = random.integers(2**62) if seed is None else seed
    generators = np.random.default_rng(entropy).spawn(chains)
    density, constants = traced(log_density, start)
    runs = [_Chain(position, generator, warmup, draws, target, depth) for generator in generators]
    # One chain may share each gradient among the cores. Several have a core each.
    program = program_for(density, runs[0].arguments(0, 0.0), thread_count() if chains == 1 else 1)
    stop = threading.Event()

    def run(chain: _Chain, after_slice: Callable[[], None] = lambda: None) -> None:
        with program.borrowed() as executable, np.errstate(all="ignore"):
            for _ in chain.run(lambda arguments: executable([*arguments, *constants])):
                after_slice()
                if stop.is_set():
                    return

    with progress("Sampling", chains * (warmup + draws)) as bar:

        def show() -> None:
            bar.done = sum(chain.done for chain in runs)
            tick()

        if (workers := min(chains, thread_count())) == 1:
            for chain in runs:
                run(chain, show)
        else:
            with ThreadPoolExecutor(workers) as pool:
                pending = {pool.submit(run, chain) for chain in runs}
                try:
                    while pending:
                        finished, pending = wait(pending, _SLICE, FIRST_EXCEPTION)
                        for future in finished:
                            future.result()
                        show()
                finally:
                    stop.set()
    facts = np.stack([chain.facts for chain in runs])
    kinds = {"n_steps": np.int64, "diverging": bool, "reached_max_treedepth": bool}
    statistics = {name: facts[..., at].astype(kinds.get(name, float)) for at, name in enumerate(STATISTICS)}
    return np.stack([chain.positions for chain in runs]), statistics


class _Chain:
    """Its draws do not depend on how they are divided among native calls."""

    def __init__(
        self, position: np.ndarray, generator: np.random.Generator, warmup: int, draws: int, target: float, depth: int
    ) -> None:
        self.generator, self.warmup, self.target, self.depth, self.done = generator, warmup, target, depth, 0
        self.positions, self.facts = np.empty((draws, len(position))), np.empty((draws, len(STATISTICS)))
        self.momenta = np.zeros((int(np.clip(2**16 // len(position), 4, 512)), len(position)))
        self.metric = first_metric(np.zeros(len(position)))
        # A step of length 0 from this impossible point finds the density and the gradient at the start.
        self.point = Point(position, np.zeros(len(position)), np.array(-1e300))
        self.tuning = _tuning(-np.inf)
        self.seed = np.array(generator.integers(2**64, dtype=np.uint64))
        self._slice, self._depth = 16, 1

    def arguments(self, count: int, target: float) -> tuple:
        orders = Orders(np.array(count), np.array(self._depth), np.array(target))
        return *orders, *self.metric, *self.point, *self.tuning, self.momenta, self.seed

    def run(self, native: Callable[[tuple], list[np.ndarray]]) -> Any:
        """Yields after each native call."""
        self._keep(native(self.arguments(1, 0.0)))
        if self.point.log_density == -1e300:
            raise ValueError("the log density or its gradient is not finite at the start; start where both are.")
        self.metric, self.tuning = first_metric(self.point.gradient), _tuning(np.log(0.25))
        is_round = has_edges = False
        for end in _window_ends(self.warmup):
            # Long trajectories add little to a metric that is still poor, or that is as good as it can be.
            enough = 2 if is_round and self.done >= _EARLY_DRAWS else max(end.bit_length(), 5)
            self._depth = self.depth if end == self.warmup else min(self.depth, enough)
            positions, gradients = np.empty((2, end - self.done, len(self.point.position)))
            facts = np.empty((len(positions), len(STATISTICS)))
            yield from self._advance(native, self.target, positions, gradients, facts)
            if end < self.warmup:
                divergent = float(facts[:, STATISTICS.index("diverging")].mean())
                has_edges = divergent > (0 if has_edges else _DIVERGENT_AT_EDGES)
                self.metric, is_round = learnt(self.metric, positions, gradients, has_edges)
            # A metric that is right allows steps of about 1.
            self.tuning = _tuning(self.tuning.settled if end > _EARLY_DRAWS or end == self.warmup else np.log(0.25))
        self._depth = self.depth
        yield from self._advance(native, 0.0, self.positions, None, self.facts)

    def _advance(self, native: Callable[[tuple], list[np.ndarray]], target: float, *records: Any) -> Any:
        """Fill those of the positions, gradients and statistics that are wanted."""
        made, wanted = 0, len(records[0])
        while count := min(wanted - made, self._slice, len(self.momenta)):
            began = time.monotonic()
            self.generator.standard_normal(out=self.momenta[:count])
            for record, rows in zip(records, self._keep(native(self.arguments(count, target))), strict=True):
                if record is not None:
                    record[made : made + count] = rows[:count]
            made, self.done = made + count, self.done + count
            self._slice = max(1, int(count * _SLICE / (time.monotonic() - began + 1e-6)))
            yield

    def _keep(self, results: list[np.ndarray]) -> list[np.ndarray]:
        """Take the chain's new state, and give the records that follow it."""
        point, tuning, (self.seed, *records) = split(results, len(Point._fields), len(Tuning._fields))
        self.point, self.tuning = Point(*point), Tuning(*tuning)
        return records


def _tuning(log_step: float) -> Tuning:
    return Tuning(*(np.array(x, float) for x in (log_step, log_step, log_step + np.log(2), 0, 0)))


def _window_ends(warmup: int) -> list[int]:
    """The metric is learnt after each window but the last, which only tunes the step size."""
    last = warmup - max(warmup // 7, 10)
    ends = [10 << k for k in range(warmup.bit_length()) if 20 << k <= last]
    return [*ends, last, warmup] if last >= 10 else [warmup] * (warmup > 0)


def _is_numbers(start: Any) -> bool:
    return isinstance(start, list) and all(isinstance(x, int | float) for x in start)
