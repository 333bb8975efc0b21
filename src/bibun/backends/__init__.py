"""What runs a tape: NumPy, the CPU or a GPU. `interface.py` says what a back end is, and `selection.py` picks one."""
