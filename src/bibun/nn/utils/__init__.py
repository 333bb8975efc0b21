"""Gradient clipping, where PyTorch's users look for it."""

from bibun.nn.clipping import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_"]
