"""Differentiation: `Variable` and its graph, forward mode, batching, and the transforms over them."""
