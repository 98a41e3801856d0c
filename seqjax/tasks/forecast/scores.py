"""Errors and coverage over windows, in which missing values do not count."""

import numpy as np

from seqjax.tasks.forecast.baselines import Predictor
from seqjax.tasks.forecast.model import Forecaster, Interval
from seqjax.tasks.forecast.windows import Batch, Windows

Scores = dict[str, float]
MOST_CALIBRATED, WIDEST = 8192, 4.0


def model_scores(model: Forecaster, windows: Windows) -> Scores:
    """The MSE, the MAE, and the share of values within their intervals."""

    def sums(batch: Batch) -> np.ndarray:
        forecast, lower, upper = model.predict(batch.history, batch.columns)
        return np.append(_sums(forecast, batch), np.sum((lower <= batch.future) & (batch.future <= upper)))

    count, squared, absolute, covered = np.sum([*map(sums, windows.chunks())], 0).tolist()
    return {"mse": squared / count, "mae": absolute / count, "coverage": covered / count}


def baseline_scores(predict: Predictor, windows: Windows) -> Scores:
    count, squared, absolute = np.sum(
        [_sums(predict(batch), batch) for batch in windows.chunks()], 0
    ).tolist()
    return {"mse": squared / count, "mae": absolute / count}


def _sums(forecast: np.ndarray, batch: Batch) -> np.ndarray:
    errors = (forecast - batch.future)[~np.isnan(batch.future)].astype(float)
    return np.array([errors.size, np.sum(errors**2), np.sum(abs(errors))])


def calibrate(model: Forecaster, held_out: Windows) -> None:
    """Scale all intervals by the square root of the factor at which they would hold `coverage` of the values.

    The whole factor would overshoot: held-out rows are one stretch of time, calmer or wilder than the next.
    """
    model.widening[...] = np.float32(1)
    batch = held_out.at_most(MOST_CALIBRATED).take(slice(None))
    factors = needed_factors(model.predict(batch.history, batch.columns), batch.future)
    if factors.size:
        factor = np.quantile(factors, model.coverage / 100, method="higher")
        model.widening[...] = np.float32(np.clip(np.sqrt(factor), 1 / WIDEST, WIDEST))


def needed_factors(interval: Interval, values: np.ndarray) -> np.ndarray:
    """By how much each interval would have to grow to reach its value. One of no width never does."""
    reach = np.where(values < interval.forecast, interval.lower, interval.upper) - interval.forecast
    counts = (reach != 0) & ~np.isnan(values)
    return (values - interval.forecast)[counts] / reach[counts]
