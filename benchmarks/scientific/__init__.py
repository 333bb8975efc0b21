"""Scientific programs in NumPy and SciPy, compiled with their gradients, against JAX."""
