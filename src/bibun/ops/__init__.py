"""The primitives, and NumPy's functions in terms of them."""
