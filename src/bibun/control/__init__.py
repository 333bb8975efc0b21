"""Loops and branches as primitives that own tapes, with their derivative and batching rules."""
