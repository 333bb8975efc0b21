"""Large expressions that NumPy hands to BLAS, LAPACK or its own vectorised code. Compiling must not slow them."""

from dataclasses import dataclass

import numpy as np

from benchmarks.cases import Measurement
from benchmarks.timing import median_seconds

_FUNCTIONS = {
    "a @ b @ a": lambda a, b: a @ b @ a,
    "a @ b": lambda a, b: a @ b,
    "a @ b.T": lambda a, b: a @ b.T,
    "a.T @ b": lambda a, b: a.T @ b,
    "a.T @ a": lambda a: a.T @ a,
    "solve": np.linalg.solve,
    "inv": np.linalg.inv,
    "sort": np.sort,
    "argsort": np.argsort,
    "median": np.median,
    "cumsum": np.cumsum,
    "cov": np.cov,
}


@dataclass(frozen=True)
class Expression:
    kind: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str = "float64"

    @property
    def name(self):
        return f"{self.kind}, {self.dtype}, {' and '.join('×'.join(map(str, shape)) for shape in self.shapes)}"

    def measure(self, name, contender, budget):
        rng, function = np.random.default_rng(0), _FUNCTIONS[self.kind]
        arguments = [tuple(rng.standard_normal(shape).astype(self.dtype) for shape in self.shapes) for _ in range(2)]
        if name != "numpy":
            import bibun as bb

            function = bb.compile(function)
        check = float(np.sqrt(np.mean(np.square(function(*arguments[0]), dtype=float))))
        return Measurement(median_seconds(function, arguments, budget), [check])


EXPRESSIONS = [
    Expression("a @ b @ a", ((900, 900), (900, 900))),
    Expression("a @ b", ((1500, 2000), (2000, 1100)), "float32"),
    Expression("a @ b", ((300, 300), (300, 300))),
    Expression("a @ b", ((20, 200, 300), (20, 300, 250))),
    Expression("a @ b.T", ((1024, 1024), (1024, 1024))),
    Expression("a.T @ b", ((50_000, 60), (50_000, 90))),
    Expression("a.T @ a", ((3000, 700),)),
    Expression("a @ b", ((3000, 2500), (2500,))),
    Expression("a @ b", ((3000,), (3000, 2500))),
    Expression("a @ b", ((5_000_000,), (5_000_000,))),
    Expression("cov", ((400, 5000),)),
    Expression("solve", ((1000, 1000), (1000,))),
    Expression("solve", ((700, 700), (700, 300))),
    Expression("inv", ((600, 600),)),
    Expression("sort", ((1_000_000,),)),
    Expression("sort", ((1000, 1000),), "float32"),
    Expression("argsort", ((500_000,),)),
    Expression("median", ((1_000_000,),)),
    Expression("cumsum", ((3_000_000,),)),
]
