"""Transforms of functions: each runs the user's code on an array type of its own."""
