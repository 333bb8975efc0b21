"""Runs tapes on an NVIDIA GPU, from the same loop nests as on the CPU."""
