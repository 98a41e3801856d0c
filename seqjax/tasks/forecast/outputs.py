"""The forecasts as a table and as a picture."""

import csv
import io
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from seqjax.data import Series, Table
from seqjax.tasks.forecast.model import Interval

MOST_PANELS, HORIZONS_SHOWN, FEWEST_SHOWN = 8, 5, 60


def header(table: Table) -> list[str]:
    """The id, the time, and each target with the ends of its interval."""
    time = table.time or ("step" if table.time is None else "time")
    targets = [name + suffix for name in table.targets for suffix in ("", "_lower", "_upper")]
    names = [time, *targets] if table.id is None else [table.id, time, *targets]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(
            f"The forecast would have two columns named {repeated!r}. Rename it, or give --target."
        )
    return names


def future_times(table: Table, series: Series, horizon: int) -> np.ndarray:
    return table.clock.times(series.times[-1], np.arange(1, horizon + 1))


def write_forecast(table: Table, interval: Interval, file: BinaryIO) -> None:
    """A CSV row for each future step of each series. `interval` is `[series, horizon, targets]`."""
    count, horizon, _ = interval.forecast.shape
    numbers = np.stack(interval, -1).reshape(count * horizon, -1)
    times = spelt(
        np.concatenate([future_times(table, series, horizon) for series in table.series]), table.is_utc
    )
    ids = [[] if table.id is None else [series.name] for series in table.series for _ in range(horizon)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header(table))
    for id, time, row in zip(ids, times, numbers, strict=True):
        writer.writerow([*id, time, *("" if np.isnan(number) else f"{number:.12g}" for number in row)])
    file.write(text.getvalue().encode())


def spelt(times: np.ndarray, is_utc: bool) -> Sequence[str]:
    """Dates in ISO 8601, as finely as they need."""
    if times.dtype.kind != "M":
        return [f"{time:.12g}" if times.dtype.kind == "f" else str(time) for time in times]
    units = ("s", "us") if is_utc else ("D", "s", "us")
    exact = next(each for unit in units if ((each := times.astype(f"datetime64[{unit}]")) == times).all())
    return [str(time).replace("T", " ") + ("+00:00" if is_utc else "") for time in exact]


def draw_forecast(table: Table, interval: Interval, coverage: int, file: BinaryIO) -> None:
    """Write a PNG of the recent history and the forecast, for a few series and targets spread over all."""
    from matplotlib.dates import ConciseDateFormatter  # slow to import, and needed only at the end
    from matplotlib.figure import Figure

    count, horizon, width = interval.forecast.shape
    shown = np.unique(np.linspace(0, count * width - 1, MOST_PANELS).round().astype(int))
    figure = Figure(figsize=(10, 1 + 1.8 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False)[:, 0]
    recent = slice(-max(FEWEST_SHOWN, HORIZONS_SHOWN * horizon), None)
    for axes, row, column in zip(panels, *np.divmod(shown, width), strict=True):
        series = table.series[row]
        times = future_times(table, series, horizon)
        forecast, lower, upper = (part[row, :, column] for part in interval)
        axes.plot(series.times[recent], series.values[recent, column], ".-k", lw=1, ms=2, label="history")
        axes.plot(times, forecast, ".-C0", ms=3, label="forecast")
        if horizon == 1:
            axes.vlines(times, lower, upper, alpha=0.25, lw=6, label=f"{coverage}% interval")
        else:
            axes.fill_between(times, lower, upper, alpha=0.25, label=f"{coverage}% interval")
        title = table.targets[column] if series.name is None else f"{series.name}: {table.targets[column]}"
        axes.set_title(title[:80], loc="left", parse_math=False)
        if times.dtype.kind == "M":
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.savefig(file, format="png")
