"""R-hat and effective sample sizes from the ranks of split chains (Vehtari and others, Bayesian Analysis 16, 2021).

Arrays here are by coordinate, chain and draw.
"""

import functools
import statistics

import numpy as np


def halved(draws: np.ndarray) -> np.ndarray:
    """Each half of a chain counts as a chain, so that a drift shows as disagreement."""
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def bulk(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat, which is the worse of those for the location and for the spread; and the effective size."""
    scores, median = _normal_scores(chains)
    distances, _ = _normal_scores(np.abs(chains - median[:, None, None]))
    return np.maximum(_r_hat(scores), _r_hat(distances)), effective_size(scores)


def tail_size(chains: np.ndarray) -> np.ndarray:
    """The lesser effective size of the 5% and 95% quantiles."""
    limits = np.quantile(chains, [0.05, 0.95], axis=(1, 2), keepdims=True)
    return np.minimum(*(effective_size((chains <= limit).astype(float)) for limit in limits))


def effective_size(chains: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    (_, count, length), means = chains.shape, chains.mean(axis=2)
    padded = 1 << (2 * length - 1).bit_length()
    spectra = np.fft.rfft(chains - means[..., None], padded)
    covariances = (
        np.fft.irfft(np.mean(spectra.real**2 + spectra.imag**2, axis=1), padded)[:, : length - length % 2] / length
    )
    within = covariances[:, :1] * length / (length - 1)
    correlations = 1 - (within - covariances) / (covariances[:, :1] + means.var(axis=1, ddof=1, keepdims=True))
    correlations[:, 0] = 1
    pairs = np.minimum.accumulate(correlations[:, ::2] + correlations[:, 1::2], axis=1)
    # The even term after the last positive pair steadies the sum for chains that alternate.
    beyond = np.minimum(2 * np.count_nonzero(pairs > 0, axis=1), correlations.shape[1] - 2)
    time = 2 * np.maximum(pairs, 0).sum(axis=1) - 1 + np.maximum(correlations[np.arange(len(pairs)), beyond], 0)
    return count * length / np.maximum(time, 1 / np.log10(count * length))


def _r_hat(chains: np.ndarray) -> np.ndarray:
    length, means = chains.shape[2], chains.mean(axis=2)
    within = np.einsum("ijk,ijk->i", chains, chains) / (chains.shape[1] * length) - np.mean(means**2, axis=1)
    return np.sqrt((length - 1) / length * (1 + means.var(axis=1, ddof=1) / np.maximum(within, 0)))


def _normal_scores(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian quantiles of the ranks, which ties share; and the medians."""
    pooled = chains.reshape(len(chains), -1)
    total = pooled.shape[1]
    order = (np.argsort(pooled, axis=1) + total * np.arange(len(pooled))[:, None]).ravel()
    values = pooled.ravel()[order]
    is_new = np.append(True, values[1:] != values[:-1])
    is_new[::total] = True
    starts = np.flatnonzero(is_new)
    lengths = np.diff(starts, append=len(values))
    scores = np.empty(len(values))
    scores[order] = np.repeat(_quantiles(total)[2 * (starts % total) + lengths - 1], lengths)
    return scores.reshape(chains.shape), (values[(total - 1) // 2 :: total] + values[total // 2 :: total]) / 2


@functools.lru_cache(maxsize=2)
def _quantiles(total: int) -> np.ndarray:
    """For the ranks 1, 1.5, 2 and so on."""
    shares = (np.arange(2, 2 * total + 1) / 2 - 3 / 8) / (total + 1 / 4)
    return np.array(list(map(statistics.NormalDist().inv_cdf, shares.tolist())))  # SciPy's takes longer to import.
