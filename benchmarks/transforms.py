"""The derivatives in the scripts of examples/, at a small and a large size."""

import importlib
from dataclasses import dataclass

import numpy as np

from benchmarks.cases import Measurement, sizes
from benchmarks.timing import median_seconds

# For each: the script, and the function to time, given the script and the transforms.
_FUNCTIONS = {
    "rosenbrock gradient": ("rosenbrock", lambda script, bb: bb.grad(script.rosenbrock)),
    "rosenbrock hessian": ("rosenbrock", lambda script, bb: bb.hessian(script.rosenbrock)),
    "gaussian process": ("gaussian_process", lambda script, bb: bb.value_and_grad(script.negative_log_likelihood)),
    "ode": ("ode_parameters", lambda script, bb: bb.value_and_grad(script.misfit)),
    "per-example gradients": ("per_example_gradients", lambda script, bb: script.per_example_gradients),
    "physics-informed": ("physics_informed", lambda script, bb: bb.value_and_grad(script.residual)),
}


@dataclass(frozen=True)
class Example:
    kind: str
    size: int

    @property
    def name(self):
        return f"{self.kind}, {self.size}"

    def measure(self, name, contender, budget):
        framework = contender.load()
        file, make = _FUNCTIONS[self.kind]
        # Reloading undoes what an earlier case has put in NumPy's place.
        script = importlib.reload(importlib.import_module(f"examples.{file}"))
        problems = [script.make_problem(np.random.default_rng(seed), self.size) for seed in range(3)]
        function = framework.example(script, make, contender)

        def convert(x):
            return tuple(map(convert, x)) if isinstance(x, tuple | list) else framework.to_array(x)

        arguments = convert(problems)
        checks = [sizes(framework, function(*each)) for each in arguments][-1]
        return Measurement(median_seconds(function, arguments, budget), checks)


_SIZES = [(10, 100_000), (10, 500), (20, 500), (50, 5000), (16, 2048), (32, 4096)]
EXAMPLES = [Example(kind, size) for kind, pair in zip(_FUNCTIONS, _SIZES, strict=True) for size in pair]
