"""What the solvers of `integrate` and `optimize` share."""
