"""Chooses a language model's next token."""

import dataclasses

import numpy as np

from bibun.ops.random import random


@dataclasses.dataclass(frozen=True)
class Sampler:
    do_sample: bool
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        if not self.do_sample and (self.temperature != 1 or self.top_k is not None or self.top_p != 1):
            raise ValueError("temperature, top_k and top_p shape random draws, so they need do_sample=True.")
        if not self.temperature > 0:
            raise ValueError(
                f"temperature must be positive, not {self.temperature}; do_sample=False is its limit at 0."
            )
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, or None for all tokens, but got {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, but got {self.top_p}.")

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """One token for each row of logits."""
        if np.isnan(logits).any():
            raise ValueError("the model's logits are NaN, so there is no next token; its training may have diverged.")
        if not self.do_sample:
            return logits.argmax(axis=1)
        scores = (logits.astype(float) - logits.max(axis=1, keepdims=True)) / self.temperature
        if self.top_k is not None and self.top_k < scores.shape[1]:
            scores[scores < np.partition(scores, -self.top_k, axis=1)[:, [-self.top_k]]] = -np.inf
        if self.top_p < 1:
            falling = -np.sort(-scores, axis=1)
            mass = np.cumsum(np.exp(falling), axis=1)
            last = (mass < self.top_p * mass[:, -1:]).sum(axis=1, keepdims=True)
            scores[scores < np.take_along_axis(falling, last, axis=1)] = -np.inf
        mass = np.cumsum(np.exp(scores), axis=1)
        return (mass / mass[:, -1:] <= random.random((len(mass), 1))).sum(axis=1)
