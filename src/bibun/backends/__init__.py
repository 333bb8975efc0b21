"""What runs a tape: NumPy, the CPU or a GPU."""
