"""The data of `seqjax forecast`, cut in time for training, validation and the test."""

from typing import NamedTuple

import numpy as np

from seqjax.data import Table
from seqjax.tasks.forecast.options import Options
from seqjax.tasks.forecast.seasons import find_season, window_sizes
from seqjax.tasks.forecast.windows import Sizes, Windows

FEWEST_TRAINING_STEPS = 6


class Data(NamedTuple):
    """The windows are standardised by the training rows."""

    table: Table
    ends: np.ndarray  # [series, 3]: the step of each series at which training, validation and the test end
    season: int
    segment: int
    training: Windows
    validation: Windows
    test: Windows

    def held_out(self) -> Windows:
        """The windows of validation and the test together."""
        values = standardised(self.table, self.ends[:, 0])
        return Windows.between(values, self.ends[:, 0], self.ends[:, 2], self.training.sizes)

    def everything(self) -> Windows:
        """Windows to learn from, over all rows."""
        return _to_learn_from(standardised(self.table, self.ends[:, 2]), self.ends[:, 2], self.training.sizes)


def prepare(table: Table, options: Options) -> Data:
    assert options.horizon
    ends = split_in_time(table, options.split, options.horizon)
    learnt, validated, tested = ends.T
    values = standardised(table, learnt)
    if options.season and options.season > learnt.max() // 2:
        raise ValueError(
            f"--season must fit twice in the {learnt.max():,} training steps, got {options.season:,}."
        )
    season = options.season or find_season(
        table.clock, [each[:end] for each, end in zip(values, learnt, strict=True)]
    )
    usual_length = int(np.quantile(learnt, 0.5, weights=learnt, method="inverted_cdf"))
    lookback, segment = window_sizes(season, options.horizon, usual_length)
    sizes = Sizes(lookback, options.horizon)
    training = _to_learn_from(values, learnt, sizes)
    validation = Windows.between(values, learnt, validated, sizes)
    for name, windows in ("training", training), ("validation", validation):
        if not windows:
            raise ValueError(
                f"{options.data}: the {name} rows need a value that follows others of its series, got none. "
                "Give more rows, or another --split."
            )
    return Data(
        table, ends, season, segment, training, validation, Windows.between(values, validated, tested, sizes)
    )


def _to_learn_from(values: list[np.ndarray], ends: np.ndarray, sizes: Sizes) -> Windows:
    """They start once there is some history, but early enough for a whole horizon."""
    starts = np.clip(np.minimum(ends // 3, ends - sizes.horizon), 2, sizes.lookback // 2)
    return Windows.between(values, starts, ends, sizes, whole=False)


def split_in_time(table: Table, counts: tuple[int, int, int] | None, horizon: int) -> np.ndarray:
    """All series are cut at the same times, so that none tells the model of another's future."""
    times = np.sort(np.concatenate([series.times[series.has_row] for series in table.series]))
    if counts:
        times = np.unique(times)
        if sum(counts) > len(times):
            raise ValueError(
                f"--split may use the table's {len(times):,} {'distinct times' if table.id else 'rows'}, "
                f"got {sum(counts):,}. Give smaller counts."
            )
        totals = np.cumsum(counts)
    else:
        validation = np.clip(
            horizon * len(table.series) / len(times), 0.1, 0.2
        )  # a horizon, if there is room
        totals = np.round(len(times) * np.array([0.8 - validation, 0.8, 1])).astype(int)
    last_times = times[totals - 1]
    ends = np.array([np.searchsorted(series.times, last_times, "right") for series in table.series])
    _check_room(int(ends[:, 0].max()), horizon)
    return ends


def _check_room(steps: int, horizon: int) -> None:
    if steps < (needed := max(horizon + 2, FEWEST_TRAINING_STEPS)):
        raise ValueError(
            f"To learn a --horizon of {horizon:,}, some series needs {needed:,} steps for training, "
            f"got {steps:,} at most. Give more rows or a shorter horizon."
        )


def standardised(table: Table, ends: np.ndarray) -> list[np.ndarray]:
    """Each target of each series, less the mean of its steps before `ends` and over their deviation.

    One that is constant or absent there takes those of its column over all series.
    """
    known = [series.values[:end] for series, end in zip(table.series, ends, strict=True)]
    usual_mean, usual_deviation = _moments(np.concatenate(known))
    usual_deviation = np.where(usual_deviation > 0, usual_deviation, 1)
    results = []
    for series, (mean, deviation) in zip(table.series, map(_moments, known), strict=True):
        mean = np.where(np.isnan(mean), np.nan_to_num(usual_mean), mean)
        results.append((series.values - mean) / np.where(deviation > 0, deviation, usual_deviation))
    return results


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By column, and NaN for one without values. A constant's deviation is exactly 0."""
    counts = np.sum(~np.isnan(values), 0)
    counts = np.where(counts, counts, np.nan)
    least = np.fmin.reduce(values, 0, initial=np.nan)
    mean = least + np.nansum(values - least, 0) / counts
    return mean, np.sqrt(np.nansum((values - mean) ** 2, 0) / counts)
