"""Runs generated kernels with guard pages around every buffer, and compares their results with NumPy's."""
