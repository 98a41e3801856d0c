"""The forecasts that a model has to beat."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg import eigh

from seqjax.tasks.forecast.windows import Batch, Windows

MOST_LAGS, MOST_FITTED, MOST_VALIDATED = 1500, 20_000, 2048
PENALTIES = 10.0 ** np.arange(-5, 3)  # relative to the inputs' mean square
CUT_SHORT = 1e-4  # the weight of a window whose future ends early, and so is partly filled in

Predictor = Callable[[Batch], np.ndarray]


def seasonal_naive(season: int) -> Predictor:
    """Repeats the last season."""

    def predict(batch: Batch) -> np.ndarray:
        last_season = filled(batch.history, season)[:, -season:]
        return last_season[:, np.arange(batch.future.shape[1]) % season]

    return predict


def autoregression(training: Windows, validation: Windows, season: int) -> Predictor:
    """Ridge regression of each future step on the window, both less the mean of its last season.

    Validation chooses the number of lags and the penalty.
    """

    def inputs(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        history = filled(batch.history, season)[:, -MOST_LAGS:]
        level = history[:, -season:].mean(1, keepdims=True)
        return np.hstack([history - level, np.ones_like(level)]), level

    def products(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        x, level = inputs(batch)
        future = filled(np.hstack([batch.history, batch.future]), season)[:, -batch.future.shape[1] :]
        weighted = x * np.where(np.isnan(batch.future[:, -1:]), CUT_SHORT, 1)
        return weighted.T @ x, weighted.T @ (future - level)

    grams, crosses = zip(*map(products, training.at_most(MOST_FITTED).chunks()), strict=True)
    candidates = _ridge_weights(np.sum(grams, 0), np.sum(crosses, 0))
    held_out = validation.at_most(MOST_VALIDATED).take(slice(None))
    x, level = inputs(held_out)
    weights = min(
        candidates, key=lambda each: np.nanmean((level + x[:, -len(each) :] @ each - held_out.future) ** 2)
    )

    def predict(batch: Batch) -> np.ndarray:
        x, level = inputs(batch)
        return level + x[:, -len(weights) :] @ weights

    return predict


def _ridge_weights(gram: np.ndarray, cross: np.ndarray) -> Iterator[np.ndarray]:
    """For each penalty, on all the inputs and on their last half, quarter and eighth."""
    for divisor in 1, 2, 4, 8:
        last = slice(-max(2, len(gram) // divisor), None)
        energies, axes = eigh(gram[last, last])
        projected = axes.T @ cross[last]
        for penalty in PENALTIES * energies.mean():
            yield (axes @ (projected / (energies + penalty)[:, None])).astype(np.float32)


def filled(history: np.ndarray, season: int) -> np.ndarray:
    """A missing value is the latest one of its phase, or else the latest of any, or else the first.

    >>> filled(np.array([[np.nan, 1, 2, 3, np.nan, 5]]), 2).tolist()
    [[1.0, 1.0, 2.0, 3.0, 2.0, 5.0]]
    """
    if not np.isnan(history).any():
        return history
    history = history.copy()
    for lag in season, 1:
        for first in range(lag, history.shape[1], lag):
            later = history[:, first : first + lag]
            np.copyto(later, history[:, first - lag : first - lag + later.shape[1]], where=np.isnan(later))
    first_known = np.take_along_axis(history, np.isnan(history).argmin(1)[:, None], 1)
    return np.where(np.isnan(history), first_known, history)
