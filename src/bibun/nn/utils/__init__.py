"""Gradient clipping and vectors of parameters, where PyTorch's users look for it."""

from bibun.nn.clipping import clip_grad_norm_, clip_grad_value_
from bibun.nn.vectors import parameters_to_vector, vector_to_parameters

__all__ = ["clip_grad_norm_", "clip_grad_value_", "parameters_to_vector", "vector_to_parameters"]
