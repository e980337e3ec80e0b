"""How far a score can be trusted: its interval, a paired test, and calibration.

Images of one subject, such as a patient, are not independent. So each function takes `subjects`,
which has a number for each image, and 0 for one that stands alone.
"""

import math

import numpy as np
from scipy import optimize, special

_CONFIDENCE = 0.95
_BINS = 15
_MOST_TEMPERATURE = 20.0
_PRIOR = 0.5  # The standard deviation of the temperature's logarithm, before any image is seen.


def interval(is_right: np.ndarray, subjects: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval of an accuracy.

    With subjects it is for the effective number of images, as in Korn and Graubard (1998).
    """
    clusters, accuracy, count = _clusters(subjects), float(is_right.mean()), float(len(is_right))
    sizes, tail = np.bincount(clusters), (1 + _CONFIDENCE) / 2
    z = float(special.ndtri(tail))
    if len(sizes) == 1 < count:
        return 0.0, 1.0
    if len(sizes) < count:
        spread = np.square(np.bincount(clusters, is_right) - accuracy * sizes).sum() / count**2
        variance = spread * len(sizes) / (len(sizes) - 1)
        if accuracy in (0, 1):  # Nothing shows how alike a subject's images are, so assume wholly.
            count = count**2 / np.square(sizes).sum()
        elif variance:
            count = min(count, accuracy * (1 - accuracy) / variance)
        count *= (z / special.stdtrit(len(sizes) - 1, tail)) ** 2
    middle = (accuracy * count + z**2 / 2) / (count + z**2)
    radius = z * math.sqrt(count * accuracy * (1 - accuracy) + z**2 / 4) / (count + z**2)
    return max(0.0, float(middle - radius)), min(1.0, float(middle + radius))


def paired_p_value(one: np.ndarray, other: np.ndarray, subjects: np.ndarray) -> float:
    """The chance of so large a difference in right answers, if two models were equally good.

    It is the exact permutation test that swaps the models for whole subjects. Where every image
    stands alone, that is McNemar's exact test.
    """
    leads = np.bincount(_clusters(subjects), one.astype(int) - other).astype(int)
    chances = np.ones(1)  # Of each total of the leads that fall to the first model.
    for lead, count in zip(*np.unique(np.abs(leads[leads != 0]), return_counts=True), strict=True):
        wins, own = np.arange(count + 1), np.zeros(lead * count + 1)
        ways = -special.betaln(wins + 1, count - wins + 1) - math.log(count + 1)
        own[::lead] = np.exp(ways - count * math.log(2))
        chances = np.convolve(chances, own)
    differences = 2 * np.arange(len(chances)) - np.abs(leads).sum()
    return min(1.0, float(chances[np.abs(differences) >= abs(leads.sum())].sum()))


def calibration_error(probabilities: np.ndarray, is_right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over 15 bins of equal width."""
    bins = np.minimum(probabilities.ravel() * _BINS, _BINS - 1).astype(np.uint8)
    gaps = np.bincount(bins, (probabilities - is_right).ravel())
    return float(np.abs(gaps).sum() / probabilities.size)


def temperature(logits: np.ndarray, targets: np.ndarray, multi_label: bool) -> float:
    """The likeliest divisor of those logits, given their targets and a prior that it is near 1.

    Without the prior, a few images with no mistake among them would make every prediction certain.
    """
    own = float((targets * logits).sum(dtype=float))

    def loss(log_temperature: float) -> float:
        scaled = logits / (divisor := math.exp(log_temperature))
        totals = np.logaddexp(0, scaled) if multi_label else special.logsumexp(scaled, axis=1)
        return float(totals.sum(dtype=float)) - own / divisor + (log_temperature / _PRIOR) ** 2 / 2

    limit = math.log(_MOST_TEMPERATURE)
    return math.exp(optimize.minimize_scalar(loss, bounds=(-limit, limit), method="bounded").x)


def _clusters(subjects: np.ndarray) -> np.ndarray:
    """Each image's cluster, counted from 0 with no gaps."""
    alone = np.where(subjects == 0, np.arange(1, len(subjects) + 1), 0).astype(np.uint64)
    return np.unique(np.column_stack([subjects, alone]), axis=0, return_inverse=True)[1].ravel()
