"""Plain Python loops, beside numba and NumPy on the same source: `python -m benchmarks.loops`."""
