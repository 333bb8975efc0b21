"""Draws from a distribution that is given by its log density."""

from bibun.sampling.chains import sample
from bibun.sampling.posterior import Posterior, SamplingWarning

__all__ = ["Posterior", "SamplingWarning", "sample"]
