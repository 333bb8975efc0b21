"""The No-U-Turn sampler, as loops that compile to one program.

It is the multinomial form, with Stan's three checks wherever two parts of a trajectory join (Betancourt, A Conceptual
Introduction to Hamiltonian Monte Carlo, 2017). Momenta are in coordinates that the metric has made round.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bibun.control.direct import repeat, repeat_while, row, select, when, with_row
from bibun.ops.dynamic_slices import scratch
from bibun.ops.primitive import ArrayType, Value

DEEPEST = 30
STATISTICS = ("lp", "energy", "acceptance_rate", "step_size", "n_steps", "diverging", "reached_max_treedepth")
"""Of each draw, by ArviZ's names."""
_DIVERGENCE = 1000.0
"""The rise in energy at which a trajectory is given up."""


class Metric(NamedTuple):
    """A square root of the covariance: scale * (1 + Σ gain * axis axisᵀ), over the first `rank` orthonormal axes."""

    scale: Value
    axes: Value
    gains: Value
    rank: Value

    def stretched(self, vector: Value) -> Value:
        def add(i: Value, total: Value) -> Value:
            return total + row(self.axes, i) * (row(self.gains, i) * np.sum(row(self.axes, i) * vector))

        return repeat(self.rank, add, vector)


class Point(NamedTuple):
    position: Value
    gradient: Value
    log_density: Value


class Tuning(NamedTuple):
    """Nesterov's dual averaging of the log of the step size (Hoffman and Gelman, 2014)."""

    log_step: Value
    settled: Value
    """The average of those so far."""
    center: Value
    shortfall: Value
    count: Value

    def updated(self, miss: Value) -> "Tuning":
        count = self.count + 1
        shortfall = self.shortfall + (miss - self.shortfall) / (count + 10)
        root = np.sqrt(count)
        log_step = self.center - 20 * root * shortfall
        settled = self.settled + (log_step - self.settled) * np.sqrt(root) / count
        return Tuning(log_step, settled, self.center, shortfall, count)


class Orders(NamedTuple):
    count: Value
    depth: Value
    target: Value
    """The mean acceptance to tune the step size for, or 0 to leave it."""


class _Edge(NamedTuple):
    position: Value
    momentum: Value
    force: Value


class _Span(NamedTuple):
    """The momenta of a run of points."""

    first: Value
    last: Value
    total: Value


class _Choice(NamedTuple):
    point: Point
    energy: Value
    weight: Value
    """Of all the points that it was chosen from, beside the first point's 1."""


class _Tree(NamedTuple):
    edge: _Edge
    choice: _Choice
    waiting: _Span
    """For each level, the span of that size which still lacks its other half."""
    steps: Value
    acceptance: Value
    has_diverged: Value
    turn: Value
    """The level whose halves have turned towards each other, or -1."""
    seed: Value


def draw(
    evaluate: Callable[[Value], Point],
    orders: Orders,
    metric: Metric,
    momenta: Value,
    start: tuple[Point, Tuning, Value],
) -> tuple[tuple[Point, Tuning, Value], tuple[Value, ...]]:
    """Make a draw with each of the first rows of momenta. Give the chain's state, and a row of each record for each."""

    def transition(i: Value, carry: tuple) -> tuple:
        (point, tuning, seed), records = carry
        step = np.exp(tuning.log_step)
        tree, is_cut_short = _trajectory(evaluate, metric, point, row(momenta, i), step, orders.depth, seed)
        (point, energy, _), acceptance = tree.choice, tree.acceptance / tree.steps
        facts = np.stack([point.log_density, energy, acceptance, step, tree.steps, tree.has_diverged, is_cut_short])
        records = tuple(with_row(x, i, new) for x, new in zip(records, (*point[:2], facts), strict=True))
        tuning = when(orders.target > 0, lambda x: x.updated(orders.target - acceptance), tuning)
        return (point, tuning, tree.seed), records

    shapes = momenta.shape, momenta.shape, (len(momenta), len(STATISTICS))
    empty = tuple(scratch(orders.count, kind=ArrayType(x, momenta.dtype), serial=at) for at, x in enumerate(shapes))
    return repeat(orders.count, transition, (start, empty))


def _uniform(seed: Value) -> tuple[Value, Value]:
    """SplitMix64."""
    mixed = seed = seed + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return seed, ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)).astype(np.int64) * 2.0**-53


def _trajectory(
    evaluate: Callable[[Value], Point],
    metric: Metric,
    start: Point,
    momentum: Value,
    step: Value,
    depth: Value,
    seed: Value,
) -> tuple[_Tree, Value]:
    """The points are numbered as they are made, so the 1s at the end of a number say which spans that point ends."""
    energy = np.sum(momentum * momentum) / 2 - start.log_density

    def leap(tree: _Tree, step: Value) -> _Tree:
        halfway = tree.edge.momentum + step / 2 * tree.edge.force
        point = evaluate(tree.edge.position + step * metric.scale * metric.stretched(halfway))
        force = metric.stretched(metric.scale * point.gradient)
        momentum = halfway + step / 2 * force
        reached = np.sum(momentum * momentum) / 2 - point.log_density
        is_sound = (reached - energy < _DIVERGENCE) & (reached > -np.inf)
        weight = np.where(is_sound, np.exp(np.minimum(energy - reached, 500)), 0)
        (seed, chance), total = _uniform(tree.seed), tree.choice.weight + weight
        choice = select(chance * total < weight, _Choice(point, reached, 0.0), tree.choice)._replace(weight=total)
        waiting, turn = _joined(tree.waiting, _Span(momentum, momentum, momentum), tree.steps + 1)
        edge, acceptance = _Edge(point.position, momentum, force), tree.acceptance + np.minimum(weight, 1)
        return _Tree(edge, choice, waiting, tree.steps + 1, acceptance, ~is_sound, turn, seed)

    def goes_on(tree: _Tree) -> Value:
        return ~tree.has_diverged & (tree.turn < 0)

    def double(carry: tuple[_Tree, _Edge, Value, Value]) -> tuple[_Tree, _Edge, Value, Value]:
        tree, other, step, level = carry
        seed, chance = _uniform(tree.seed)
        reverses, earlier = chance < 0.5, tree.choice
        edge, other = select(reverses, (other, tree.edge), (tree.edge, other))
        step, last = np.where(reverses, -step, step), 2 * tree.steps + 1
        ends = with_row(tree.waiting.first, level, other.momentum), with_row(tree.waiting.last, level, edge.momentum)
        tree = tree._replace(edge=edge, choice=earlier._replace(weight=0.0), waiting=_Span(*ends, tree.waiting.total))
        tree = repeat_while(lambda x: goes_on(x) & (x.steps < last), lambda x: leap(x, step), tree._replace(seed=seed))
        # A new half that turned within itself is void. Otherwise it is favoured, which moves the draws further.
        is_whole = ~tree.has_diverged & ((tree.turn < 0) | (tree.turn == level))
        (seed, chance), added = _uniform(tree.seed), tree.choice.weight
        choice = select(is_whole & (chance * earlier.weight < added), tree.choice, earlier)
        return tree._replace(choice=choice._replace(weight=earlier.weight + added), seed=seed), other, step, level + 1

    edge = _Edge(start.position, momentum, metric.stretched(metric.scale * start.gradient))
    kind = ArrayType((DEEPEST + 1, len(momentum)), momentum.dtype)
    first, last, total = (scratch(depth, kind=kind, serial=at) for at in range(3))
    waiting = _Span(first, last, with_row(total, np.int64(0), momentum))
    tree = _Tree(edge, _Choice(start, energy, 1.0), waiting, 0, 0.0, False, -1, seed)
    tree = repeat_while(lambda x: goes_on(x[0]) & (x[3] < depth), double, (tree, edge, step, 0))[0]
    return tree, goes_on(tree)


def _joined(waiting: _Span, span: _Span, number: Value) -> tuple[_Span, Value]:
    """Join a new point to the spans that it completes, and leave the result to wait."""

    def join(carry: tuple[_Span, Value, Value]) -> tuple[_Span, Value, Value]:
        right, level, _ = carry
        left = _Span(*(row(x, level) for x in waiting))
        whole = _Span(left.first, right.last, left.total + right.total)
        spans = (
            whole,
            (left.first, right.first, left.total + right.first),
            (left.last, right.last, left.last + right.total),
        )
        is_straight: Value = True
        for first, last, total in spans:
            is_straight = is_straight & (np.sum(first * total) > 0) & (np.sum(last * total) > 0)
        return whole, level + 1, np.where(is_straight, -1, level)

    span, level, turn = repeat_while(lambda x: ((number >> x[1]) & 1 == 1) & (x[2] < 0), join, (span, 0, -1))
    return _Span(*(with_row(x, level, new) for x, new in zip(waiting, span, strict=True))), turn
