"""Turns one trace into a Python function that checks the state, runs native code, and builds the results."""
