"""A table's season, and the window and segments that follow from it."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft

from seqjax.data import Clock

LONGEST_SEASON, LEAST_CORRELATION = 1440, 0.15
USUAL_LOOKBACK, MOST_SEGMENTS, USUAL_SEGMENT = 720, 32, 24


def find_season(clock: Clock, training: Sequence[np.ndarray]) -> int:
    """The calendar's, if the training steps hold it twice. Otherwise that of the values, or else 1."""
    longest = min(LONGEST_SEASON, max(map(len, training)) // 2)
    if clock.season and clock.season <= longest:
        return clock.season
    return season_of(training, longest)


def season_of(series: Sequence[np.ndarray], longest: int) -> int:
    """The shortest lag at which the autocorrelation has about its most prominent peak. 1 if it has none.

    >>> season_of([np.arange(200.0)[:, None] % 9], 100), season_of([np.arange(200.0)[:, None] ** 2], 100)
    (9, 1)
    """
    products, count = np.zeros(longest + 2), 0
    for values in series:
        if len(values) > 3:
            residuals = _detrended(values)
            size = next_fast_len(len(values) + len(products))
            products += irfft((abs(rfft(residuals, size, axis=0)) ** 2).sum(1), size)[: len(products)]
            count += int(np.count_nonzero(residuals))
    if not count or longest < 2:
        return 1
    correlation = products / products[0]
    lags = np.arange(2, longest + 1)
    is_peak = (correlation[lags] > correlation[lags - 1]) & (correlation[lags] >= correlation[lags + 1])
    rise = correlation[lags] - np.minimum.accumulate(correlation)[lags]
    is_clear = is_peak & (np.minimum(rise, correlation[lags]) > max(LEAST_CORRELATION, 3 / math.sqrt(count)))
    if not is_clear.any():
        return 1
    return int(lags[np.argmax(is_clear & (rise > 0.7 * rise[is_clear].max()))])


def _detrended(values: np.ndarray) -> np.ndarray:
    """Less a straight line, and with 0 for what is missing."""
    line = np.vander(np.linspace(-1, 1, len(values)), 2)
    filled = np.nan_to_num(values)
    residuals = filled - line @ np.linalg.lstsq(line, filled)[0]
    return np.where(np.isnan(values) | (abs(residuals) < 1e-9), 0, residuals)


def window_sizes(season: int, horizon: int, length: int) -> tuple[int, int]:
    """The lookback and the segment, for series of about `length` training steps. A segment fits the season.

    >>> window_sizes(24, 96, 8_640), window_sizes(7, 28, 750), window_sizes(12, 12, 100)
    ((720, 24), (504, 21), (72, 12))
    """
    wanted = max(min(max(USUAL_LOOKBACK, 8 * season, horizon), 2 * length // 3), 2 * season, 4)
    shortest = max(wanted / MOST_SEGMENTS, min(season, USUAL_SEGMENT))
    sizes = itertools.count(math.ceil(shortest))
    segment = next(size for size in sizes if season % size == 0 or size % season == 0)
    return segment * math.ceil(wanted / segment), segment
