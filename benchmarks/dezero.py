"""Times the book's sine network and spiral: eagerly beside PyTorch, and compiled beside `bibun.nn`.

Run `python -m benchmarks.dezero`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import bibun as bb
import bibun.dezero.functions as F
from benchmarks.timing import median_seconds
from bibun import dezero

_HIDDEN = 10
_ROUNDS = 3
_SECONDS = 0.6


class Problem(NamedTuple):
    name: str
    batches: list[tuple[np.ndarray, np.ndarray]]
    outputs: int
    lr: float
    classifies: bool


def problems() -> list[Problem]:
    """The data is float32 throughout, since PyTorch does not mix dtypes."""
    np.random.seed(0)
    x = np.random.rand(100, 1).astype(np.float32)
    y = (np.sin(2 * np.pi * x) + np.random.rand(100, 1)).astype(np.float32)
    points, labels = dezero.datasets.get_spiral()
    spiral = list(zip(points.reshape(10, 30, 2), labels.reshape(10, 30), strict=True))
    return [Problem("sine network", [(x, y)], 1, 0.2, False), Problem("spiral", spiral, 3, 1.0, True)]


def with_dezero(problem: Problem) -> Callable:
    model = dezero.models.MLP((_HIDDEN, problem.outputs))
    optimizer = dezero.optimizers.SGD(problem.lr).setup(model)
    loss_of = F.softmax_cross_entropy if problem.classifies else F.mean_squared_error

    def step(x, t):
        loss = loss_of(model(x), t)
        model.cleargrads()
        loss.backward()
        optimizer.update()
        return loss

    return step


def with_modules(library, problem: Problem) -> Callable:
    """The same step in PyTorch or in bibun, which spell it alike."""
    nn, inputs = library.nn, problem.batches[0][0].shape[1]
    model = nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.Sigmoid(), nn.Linear(_HIDDEN, problem.outputs))
    optimizer = library.optim.SGD(model.parameters(), lr=problem.lr)
    loss_of = nn.functional.cross_entropy if problem.classifies else nn.functional.mse_loss

    def step(x, t):
        loss = loss_of(model(x), t)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def compare(*contenders: tuple[Callable, list]) -> list[float]:
    """Each one's microseconds a step. They take turns, so that a slow spell of the machine falls on all."""
    for step, batches in contenders:
        for _ in range(3):  # Shapes are found, and code is compiled, before the clock starts.
            step(*batches[0])
    rounds = [[median_seconds(*each, _SECONDS) for each in contenders] for _ in range(_ROUNDS)]
    return list(np.median(rounds, axis=0) * 1e6)


def main() -> None:
    import torch

    print("| Program | Mode | bibun.dezero, µs a step | Compared with | Its µs a step | Time ratio |")
    print("|---|---|---|---|---|---|")
    for problem in problems():
        arrays = problem.batches
        tensors = [tuple(map(torch.from_numpy, batch)) for batch in arrays]
        rivals = [
            ("eager", with_dezero(problem), "PyTorch", (with_modules(torch, problem), tensors)),
            ("compiled", bb.compile(with_dezero(problem)), "bibun.nn", (bb.compile(with_modules(bb, problem)), arrays)),
        ]
        for mode, step, name, rival in rivals:
            ours, theirs = compare((step, arrays), rival)
            print(f"| {problem.name} | {mode} | {ours:.1f} | {name} | {theirs:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
