"""The model of the noise, which gives the weights, the test for a peak and the errors alike.

Its variance may grow with the signal, as that of counts does, and neighbours may share it, as they do after smoothing.
"""

from typing import NamedTuple

import numpy as np

FLOOR = 1e-4  # Of the data's range. Without one, exact data would make every rounding error a peak.
_PRICE_OF_A_TERM = 7  # In deviance.
_LONGEST_LAG = 40
_SEGMENT = 64
_NORMAL = 1.3  # By how much the size of noise may exceed that which its lowest quarter shows.


class Noise(NamedTuple):
    deviation: np.ndarray
    """Of each point."""
    correlation: np.ndarray
    """Between points 0, 1, 2, ... apart."""
    kind: str

    @property
    def sharing(self) -> float:
        """How many neighbours count as one point, in a sum over many."""
        return float(2 * self.correlation.sum() - 1)

    @property
    def effective(self) -> np.ndarray:
        """The independent noise that would add up to as much."""
        return self.deviation * np.sqrt(self.sharing)

    def describe(self) -> str:
        return self.kind + f", correlated over {self.sharing:.1f} points" * (len(self.correlation) > 1)


def smoothed(y: np.ndarray, reach: int) -> np.ndarray:
    sums = np.cumsum(np.pad(y, (reach + 1, reach), mode="edge"))
    return (sums[2 * reach + 1 :] - sums[: len(y)]) / (2 * reach + 1)


def estimate(
    y: np.ndarray,
    sigma: np.ndarray | None = None,
    fitted: np.ndarray | None = None,
    is_early: bool = False,
    is_white: bool = False,
) -> Noise:
    """From data in order of x, or better from their residuals. `sigma` gives only the pattern from point to point.

    `is_white` says that neighbours are known to be independent.
    """
    step = 1 if is_white else oversampling(y)
    live = live_points(y)[::step]
    sigma, fitted = (None if each is None else each[live] for each in (sigma, fitted))
    found = _estimate(y[live], sigma, fitted, is_early, is_white)
    if step > 1:
        lags = len(found.correlation)
        between = np.interp(np.arange(lags * step) / step, np.arange(lags + 1), np.append(found.correlation, 0))
        found = found._replace(correlation=between)
    return found._replace(deviation=np.interp(np.arange(len(y)), live, found.deviation))


def oversampling(y: np.ndarray) -> int:
    """Of how many points one tells all, because the noise itself is a smooth curve, as it is after zero filling."""
    y, step = y[live_points(y)], 1
    for block in (4, 8, 16, 32):
        if len(y) < 100 * block:
            break
        finer, ripples = differences(y, 3, block // 2), differences(y, 3, block)
        size, crossings = _quiet_size(ripples), np.count_nonzero(np.diff(ripples > 0))
        # A smooth curve's third differences grow elevenfold as the block doubles, and white noise's not at all.
        if not (size > 5 * _quiet_size(finer) and _are_normal(ripples, block) and crossings > 40):
            break
        step = block // 2
    return step


def is_independent(y: np.ndarray, whole: np.ndarray | None) -> bool:
    """Whether the noise is known to be white, though bands that fill the data look like smoothing.

    It is so if `whole`, of which they are a range, shows it; or if they are whole numbers that are as rough from point
    to point as counts are, since any smoothing would leave less.
    """
    if whole is not None and len(estimate(whole).correlation) == 1:
        return True
    y = y if whole is None else whole
    if len(y) < 12 or y.min() < 0 or np.any(y != np.round(y)):
        return False
    roughness = _deviation(differences(y, 10) / np.sqrt(np.maximum(smoothed(y, 2), 1)))
    return bool(0.8 < roughness < 1.25)


def least(y: np.ndarray) -> float:
    """Rounded readings and low counts move by whole steps, and a rare step is far likelier than a normal tail."""
    values = np.unique(y)
    return 0.8 * float(np.diff(values).min()) if 2 < 2 * len(values) < len(y) else 0.0


def live_points(y: np.ndarray) -> np.ndarray:
    """The positions outside runs of one value. Padding and clipping leave those, and they say nothing of the noise."""
    lengths = np.diff(np.flatnonzero(np.diff(y, prepend=np.nan, append=np.nan)))
    live = np.flatnonzero(np.repeat(lengths < 12, lengths))
    return live if len(live) >= 50 else np.arange(len(y))


def _estimate(
    y: np.ndarray, sigma: np.ndarray | None, fitted: np.ndarray | None, is_early: bool, is_white: bool
) -> Noise:
    floor, kind = FLOOR * np.ptp(y) + 1e-13, "constant" if sigma is None else "in proportion to sigma"
    pattern = np.ones(len(y)) if sigma is None else sigma / np.median(sigma)
    if len(y) < 12:
        return Noise(pattern * max(0.02 * np.ptp(y), floor), np.ones(1), kind)
    rest, level = (y, smoothed(y, 2)) if fitted is None else (y - fitted, fitted)
    rough = differences(rest, 6) / pattern  # High differences leave little of any signal that is not yet fitted.
    is_shared = not is_white and _is_shared(rest, pattern)
    if sigma is None and len(y) >= 50 and rough.any():
        variance, kind = _variance_law(rough * rough, level)
        pattern = np.sqrt(variance / np.median(variance))
        if is_shared:
            # Smoothing leaves so little noise in the differences that at sharp peaks they are mostly signal.
            quiet = max(np.median(level), 3 * _deviation(rough), 1e-150)
            pattern = np.minimum(pattern, np.sqrt(np.maximum(level / quiet, 1)))
        rough = rough / pattern
    if np.ndim(stretches := _noisy_stretches(rough)):
        # In smoothed data sharp peaks roughen a stretch more than noise does, and must not come to hide themselves.
        stretches = np.minimum(stretches, 1.5 if is_shared else np.inf)
        pattern, rough, kind = pattern * stretches, rough / stretches, f"{kind}, greater in some stretches"
    size, correlation = max(_deviation(rough), 1e-100), np.ones(1)
    if is_shared:
        covariance = _autocovariance((_detrended(y) if fitted is None else rest) / pattern)
        covariance = _without_pedestal(covariance) if is_early else covariance
        if covariance[0] > size * size:
            size, correlation = np.sqrt(covariance[0]), covariance / covariance[0]
    pattern = np.maximum(pattern, least(y) / size)
    if size * np.sqrt(2 * correlation.sum() - 1) < floor / pattern.max():
        return Noise(np.full(len(y), floor) * (1 if sigma is None else pattern), np.ones(1), kind)
    if is_shared and sigma is None:
        most = np.hypot(3 * size, 0.02 * (level - np.median(level)) / np.sqrt(2 * correlation.sum() - 1))
        pattern = np.minimum(pattern, most / size)
    return Noise(np.maximum(size * pattern, floor / 10), correlation, kind)


def at_scale(y: np.ndarray, points: int) -> float:
    """The independent noise that would explain the ripples of about so many points, where the data are quietest."""
    y = y[live_points(y)]
    block = int(np.clip(points, 2, len(y) // 20 + 2))
    powers = _segments(np.square(differences(y, 4, block)), min(8 * block, len(y))).mean(axis=1)
    return float(np.sqrt(np.quantile(powers, 0.2)))


def differences(y: np.ndarray, order: int, block: int = 1) -> np.ndarray:
    """Of sums over blocks, one for each point, and scaled to keep the size of white noise."""
    kernel = np.repeat(np.diff(np.eye(order + 1), order, axis=0)[0], block)
    inner = np.convolve(y, kernel / np.linalg.norm(kernel), mode="valid")
    return np.pad(inner, (len(kernel) // 2, (len(kernel) - 1) // 2), mode="reflect")


def _quiet_size(values: np.ndarray) -> float:
    """The standard deviation of normal noise with the same lower quartile of sizes. Peaks may fill the rest."""
    return float(np.quantile(np.abs(values), 0.25) / 0.3186)


def _deviation(values: np.ndarray) -> float:
    """Sharp peaks are clipped, at a level that is not 0 even for counts that are mostly 0."""
    sizes = np.abs(values)
    return float(np.sqrt(np.mean(np.square(np.minimum(sizes, 5 * np.median(sizes) or np.inf)))))


def _variance_law(squares: np.ndarray, level: np.ndarray) -> tuple[np.ndarray, str]:
    """The likeliest of a few laws, each a sum of terms with positive coefficients that are fitted by EM steps."""
    above, one = (level - level.min()) / (np.ptp(level) or 1), np.ones(len(level))
    laws = [("constant", [one]), ("growing with the signal", [one, above])]
    laws += [("growing with the signal", terms) for terms in ([one, above**2], [one, above, above**2])]
    if level.min() > 0:
        laws += [("as of counts", [level]), ("in proportion to the signal", [level**2])]
    # Thinning the lowest points, which are most, saves time and loses little.
    chosen = np.flatnonzero((np.arange(len(level)) % (len(level) // 2000 + 1) == 0) | (above > 0.2))
    squares, typical = squares[chosen], _deviation(np.sqrt(squares)) ** 2
    scores = []
    for kind, curves in laws:
        terms = np.array(curves)[:, chosen]
        sizes = typical / np.maximum(np.median(terms, axis=1), 1e-3 * terms.max(axis=1) + 1e-300) / len(terms)
        for _ in range(6 if len(terms) == 1 else 25):
            variance = sizes @ terms + 1e-6 * typical
            ratios = np.minimum(squares / variance, 12)
            sizes = sizes * (terms @ (ratios / variance)) / (terms @ (1 / variance) + 1e-300)
        ratios = squares / variance
        deviance = np.sum(np.log(variance) + np.minimum(ratios, 12) + 4 * np.log(np.maximum(ratios / 12, 1)))
        # Differences overlap, so each counts as a third of a point.
        price = _PRICE_OF_A_TERM * (len(terms) + 0.5 * (kind != "constant"))
        scores.append((deviance / 3 + price, sizes @ np.array(curves) + 1e-6 * typical, kind))
    return min(scores, key=lambda score: score[0])[1:]


def _noisy_stretches(rough: np.ndarray) -> np.ndarray | float:
    """How much noisier than the rest each part is, such as the end of a detector's range, where that is plain."""
    if (count := len(rough) // 100) < 4 or not (usual := np.median(np.abs(rough))):
        return 1.0
    ratios = np.array([np.median(part) for part in np.array_split(np.abs(rough), count)]) / usual
    if ratios.max() < 2:
        return 1.0
    places = (np.arange(len(rough)) + 0.5) * count / len(rough) - 0.5
    return np.interp(places, np.arange(count), np.where(ratios > 1.4, ratios, 1))


def _segments(values: np.ndarray, length: int) -> np.ndarray:
    return values[: len(values) // length * length].reshape(-1, length)


def _is_shared(rest: np.ndarray, pattern: np.ndarray) -> bool:
    """Whether sums of three points vary more than independent noise would, even where there is least signal."""
    if len(rest) < 96:
        return False
    fine, coarse = (_segments(np.square(differences(rest, 3, block) / pattern), 32).mean(axis=1) for block in (1, 3))
    ratio = np.median((coarse + 1e-300) / (fine + 1e-300))
    lowest = np.quantile((coarse + 1e-300) / (fine + 1e-300), 0.2)
    return bool(np.log(ratio) > 11 / np.sqrt(len(rest)) + 0.05 and lowest > 0.9 + 100 / len(rest))


def _detrended(y: np.ndarray) -> np.ndarray:
    """Less a local cubic, which is Savitzky and Golay's smoothing."""
    reach = min(20, len(y) // 8)
    kernel = np.linalg.pinv(np.vander(np.linspace(-1, 1, 2 * reach + 1), 3))[-1]
    return np.pad(y[reach:-reach] - np.convolve(y, kernel, mode="valid"), reach, mode="reflect")


def _without_pedestal(covariance: np.ndarray) -> np.ndarray:
    """Signal that is not yet fitted adds a slow part. The noise's own ends where the variogram stops growing."""
    variogram = covariance[0] - covariance
    for lag in range(2, (len(covariance) + 1) // 2):
        if variogram[2 * lag] < 1.25 * variogram[lag]:
            return np.maximum(covariance[: 2 * lag] - covariance[2 * lag], 0)
    return covariance


def _autocovariance(rest: np.ndarray) -> np.ndarray:
    """Up to the lag at which it is lost in its own error. Segments that hold far more than noise are left out."""
    segments = _segments(rest, min(_SEGMENT, len(rest) // 6))
    powers = np.mean(segments * segments, axis=1)
    quiet = segments[powers <= 5 * np.quantile(powers, 0.25)].ravel()
    lags = range(min(_LONGEST_LAG, len(quiet) // 8) + 1)
    covariance = np.array([quiet[lag:] @ quiet[: len(quiet) - lag] for lag in lags]) / len(quiet)
    covariance = covariance[: max(np.append(covariance < covariance[0] / np.sqrt(len(quiet)), True).argmax(), 1)]
    sharing = int(np.clip(covariance.sum() / (covariance[0] or 1), 1, len(quiet) // 12 + 1))
    return covariance * min(_share_of_noise(quiet, block) for block in {sharing, min(sharing, max(3, sharing // 3))})


def _share_of_noise(rest: np.ndarray, block: int) -> float:
    """Of the power of its ripples. Noise is alike everywhere; only peaks leave some points far calmer than others."""
    ripples = differences(rest, 2, block)
    most = _most_size(ripples, block)
    cubes = ripples * ripples * ripples
    if not most or abs(cubes.sum()) <= 0.3 * np.abs(cubes).sum():  # Noise whose size varies is still symmetric.
        return 1.0
    return float(min(most * most / np.mean(ripples * ripples), 1))


def _most_size(ripples: np.ndarray, block: int) -> float:
    """The greatest standard deviation that their quiet size allows, were they only noise."""
    return float(_NORMAL + 4 * np.sqrt(block / len(ripples))) * _quiet_size(ripples)


def _are_normal(ripples: np.ndarray, block: int) -> bool:
    """Whether three quarters of them are as noise would be."""
    return bool(np.quantile(np.abs(ripples), 0.75) < 1.15 * _most_size(ripples, block))
