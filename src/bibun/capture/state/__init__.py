"""Finds the state that a function can reach, and stands in for it while the function is traced."""
