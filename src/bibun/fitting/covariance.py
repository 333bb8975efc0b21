"""Covariances where the data may leave some parameters undetermined."""

from typing import NamedTuple

import numpy as np


class Uncertainty(NamedTuple):
    """A covariance in two parts, so that an infinite error in one direction does not spoil the others."""

    finite: np.ndarray
    blind: np.ndarray | None = None
    """One row for each direction in which the parameters can move without changing the fit, padded with zeros."""

    def variance(self, slopes: np.ndarray) -> np.ndarray:
        """The variances of quantities, given their derivatives in the parameters, one quantity a row."""
        variance = np.maximum(np.sum((slopes @ self.finite) * slopes, axis=-1), 0)
        if self.blind is None:
            return variance
        directions = np.swapaxes(self.blind, -1, -2)
        moves = np.abs(slopes @ directions) > 1e-6 * (np.abs(slopes) @ np.abs(directions))
        return np.where(moves.any(axis=-1), np.inf, variance)

    def without(self, positions: list[int]) -> "Uncertainty":
        """The same for one fit, but that these parameters are undetermined."""
        rows = np.equal.outer(positions, np.arange(len(self.finite))).astype(float)
        return self._replace(blind=rows if self.blind is None else np.vstack([self.blind, rows]))

    def mapped(self, slopes: np.ndarray) -> "Uncertainty":
        across = np.swapaxes(slopes, -1, -2)
        return Uncertainty(slopes @ self.finite @ across, None if self.blind is None else self.blind @ across)


def invert(matrix: np.ndarray, *, squared: bool = False, blur: float = 1e-14) -> Uncertainty:
    """The inverse of JᵀJ, from J or a triangular factor of it, or if `squared` from JᵀJ itself.

    `blur` is the relative error of J.
    """
    lengths = np.sqrt(np.diag(matrix)) if squared else np.linalg.norm(matrix, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    if squared:
        squares, columns = np.linalg.eigh(matrix / np.outer(lengths, lengths))
        seen, directions = squares > 1e-13 * squares.max(initial=0), columns.T
    else:
        _, singular, directions = np.linalg.svd(matrix / lengths)
        seen, squares = singular > blur * singular[0], singular**2
    known = directions[seen] / lengths
    blind = np.where(~seen[:, None] & (np.abs(directions) > 1e-5), directions, 0) / lengths
    return Uncertainty(known.T / squares[seen] @ known, None if seen.all() else blind)
