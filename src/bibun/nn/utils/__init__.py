"""Gradient clipping, vectors of parameters and normalized weights, where PyTorch's users look for them."""

from bibun.nn.clipping import clip_grad_norm_, clip_grad_value_
from bibun.nn.reparametrization import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm
from bibun.nn.utils import rnn
from bibun.nn.vectors import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]
