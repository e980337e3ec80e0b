"""Logistic regression on fixed features, with its penalty chosen on images that are held out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from input_pipeline import sampling

FOLDS = 5
MOST_FOR_CROSS_VALIDATION = 5000  # Images. With more, one held-out part tells the penalty as well.
# Each is the precision of a normal prior on the weights, for features of length 1.
_PENALTIES = 10.0 ** np.arange(1, -5.1, -0.5)
_BIAS_SHARE = 0.01  # Of the penalty. It keeps a class with no images from having a bias of -inf.
_BLOCK = 4096  # Images. Only so many logits exist at once.
_ITERATIONS = 200
_PATIENCE = 2  # Penalties that are tried after the best.


class Head(NamedTuple):
    """A linear layer, with the names of Flax's `Dense`."""

    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """The logits of those features."""
        return features @ self.kernel + self.bias


class Regression:
    """Fits heads to some of those images. `classes` has each one's, out of `count`.

    The features are centred and given one scale, as if by a first layer that the head absorbs.
    `on_progress` is called at each pass over them.
    """

    def __init__(
        self,
        features: np.ndarray,
        classes: Sequence[Sequence[int]],
        count: int,
        multi_label: bool,
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._features, self._multi_label, self._on_progress = features, multi_label, on_progress
        columns = np.fromiter(itertools.chain.from_iterable(classes), int)
        entries = np.ones(len(columns), np.float32), columns, np.cumsum([0, *map(len, classes)])
        self._targets = sparse.csr_array(entries, (len(features), count))
        self._shape = features.shape[1] + 1, count  # Of a solution, whose last row is the bias.
        self._mean = features.mean(0, dtype=float).astype(np.float32)
        squares = sum(np.square(features[rows] - self._mean).sum() for rows in self._blocks())
        self._scale = float(np.sqrt(squares / len(features))) or 1.0

    def fit(self, weights: np.ndarray, penalty: float) -> Head:
        """The head for images that count with those weights."""
        return self._head(self._solved(weights, penalty, np.zeros(self._shape)))

    def tuned(self, weights: np.ndarray, parts: Sequence[np.ndarray]) -> tuple[float, list[Head]]:
        """The penalty with the least loss on each of those parts, when that part is held out.

        It also gives the head that each part was held out from. A part is a mask of the images.
        """
        best, least, since = (0.0, list[Head]()), np.inf, 0
        solutions = [np.zeros(self._shape) for _ in parts]
        # A class that is held out whole would only reward the strongest penalty.
        unseen = (self._targets.T @ (weights * ~part) == 0 for part in parts)
        scored = [
            part & (self._targets @ own == 0) for part, own in zip(parts, unseen, strict=True)
        ]
        for penalty in _PENALTIES.tolist():  # Each starts from the one before.
            loss = 0.0
            for number, part in enumerate(parts):
                solutions[number] = self._solved(weights * ~part, penalty, solutions[number])
                loss += self._loss(solutions[number], weights * scored[number])[0]
            if loss < least:
                best, least, since = (penalty, list(map(self._head, solutions))), loss, 0
            elif (since := since + 1) == _PATIENCE:
                break
        return best

    def _solved(self, weights: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        penalties = penalty * np.append(np.ones(len(start) - 1), _BIAS_SHARE)[:, None]

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._loss(x := flat.reshape(self._shape), weights)
            return loss + np.sum(penalties * x**2) / 2, (gradient + penalties * x).ravel()

        options = {"maxiter": _ITERATIONS, "ftol": 1e-6}
        found = optimize.minimize(
            objective, start.ravel(), method="L-BFGS-B", jac=True, options=options
        )
        return found.x.reshape(self._shape)

    def _loss(self, solution: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted sum of the images' losses, and its gradient."""
        self._on_progress()
        head, loss, gradient = self._head(solution), 0.0, np.zeros_like(solution)
        for rows in self._blocks():
            features, own = self._features[rows], weights[rows, None].astype(np.float32)
            logits, targets = head(features), self._targets[rows].toarray()
            if self._multi_label:
                losses, chances = np.logaddexp(0, logits) - targets * logits, special.expit(logits)
            else:
                logs = special.log_softmax(logits, axis=1)
                losses, chances = -targets * logs, np.exp(logs)
            errors = own * (chances - targets)
            loss += np.sum(own * losses, dtype=float)
            gradient[:-1] += features.T @ errors
            gradient[-1] += errors.sum(0)
        gradient[:-1] = (gradient[:-1] - np.outer(self._mean, gradient[-1])) / self._scale
        return loss, gradient

    def _head(self, solution: np.ndarray) -> Head:
        kernel = solution[:-1] / self._scale
        return Head(
            kernel.astype(np.float32), (solution[-1] - self._mean @ kernel).astype(np.float32)
        )

    def _blocks(self) -> Iterator[slice]:
        return (slice(start, start + _BLOCK) for start in range(0, len(self._features), _BLOCK))


def folds(families: np.ndarray, strata: np.ndarray, seed: int = 0) -> list[np.ndarray]:
    """Masks that deal each class's images to `FOLDS` parts, and never split a family.

    `families` has the position of the first image in each one's family. Some parts may be absent.
    """
    firsts = np.unique(families)
    ranks = sampling.holdout_ranks(seed, firsts.astype(np.uint64))
    fold = np.zeros(len(families), int)
    fold[firsts[np.lexsort((ranks, strata[firsts]))]] = np.arange(len(firsts)) % FOLDS
    return [fold[families] == number for number in range(min(FOLDS, len(firsts)))]
