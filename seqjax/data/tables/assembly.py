"""The rows of a table as series at even steps."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from seqjax.data.clocks import JITTER, Clock, find_clock
from seqjax.data.left_out import warn_left_out
from seqjax.data.series import Series, Table
from seqjax.data.tables.cells import Sheet
from seqjax.data.tables.columns import Columns

MOST_REPEATED = 0.05  # the share of rows that may repeat a time, as when clocks are put back
MOST_STEPS_A_ROW = 20


class Rows(NamedTuple):
    """Those of one series, in time order."""

    name: str | None
    lines: np.ndarray
    times: np.ndarray
    values: np.ndarray


def assemble(sheet: Sheet, columns: Columns) -> Table:
    groups = _grouped(sheet, columns)
    distinct = [np.unique(rows.times) for rows in groups]
    _check_repeats(sheet, groups, distinct)
    if max(map(len, distinct)) < 2:
        raise ValueError(
            f"{sheet.path}: a series needs rows at several times, got one. Check --time and --id."
        )
    clock = find_clock(distinct)
    steps = [clock.steps(rows.times[-1], rows.times) for rows in groups]
    _check_gaps(sheet, groups, steps, clock)
    series = [_on_steps(rows, each, clock) for rows, each in zip(groups, steps, strict=True)]
    _warn_of_moves(sheet, np.concatenate(steps), series, clock)

    times, ids = columns.times, columns.ids
    return Table(
        series,
        clock,
        targets=tuple(columns.targets),
        time=None if times is None else times.name,
        id=None if ids is None else ids.name,
        is_utc=times is not None and isinstance(times.dtype, pd.DatetimeTZDtype),
    )


def _grouped(sheet: Sheet, columns: Columns) -> list[Rows]:
    """In the order in which the series first appear."""
    index = columns.targets.index
    ids = pd.Series("all", index) if columns.ids is None else columns.ids
    times = ids.groupby(ids).cumcount() + 1 if columns.times is None else columns.times
    is_placed = times.notna() & (ids != "")
    if not is_placed.any():
        raise ValueError(f"{sheet.path}: a row needs its time and its id, got none with both.")
    if count := (~is_placed).sum():
        warn_left_out(
            f"{sheet.place(is_placed.idxmin())}: left out rows without a time or an id, {count:,} in all."
        )
    ids, targets = ids[is_placed], columns.targets[is_placed]
    lines, when, values = ids.index.to_numpy(), _as_array(times[is_placed]), targets.to_numpy(float)
    codes, names = pd.factorize(ids)
    order = np.lexsort((when, codes))
    return [
        Rows(None if columns.ids is None else name, lines[own], when[own], values[own])
        for name, own in zip(names, np.split(order, np.bincount(codes).cumsum()[:-1]), strict=True)
    ]


def _as_array(times: pd.Series) -> np.ndarray:
    if times.dtype.kind == "M":
        return times.dt.tz_localize(None).to_numpy("datetime64[us]")
    is_whole = (times == times.round()).all() and times.abs().max() < 2**62
    return times.to_numpy(np.int64 if is_whole else float)


def _check_repeats(sheet: Sheet, groups: list[Rows], distinct: list[np.ndarray]) -> None:
    total = sum(len(rows.times) for rows in groups)
    repeated = total - sum(map(len, distinct))
    if repeated > MOST_REPEATED * total:
        rows = next(
            rows for rows, times in zip(groups, distinct, strict=True) if len(times) < len(rows.times)
        )
        first = np.argmax(rows.times[1:] == rows.times[:-1])
        raise ValueError(
            f"{sheet.place(rows.lines[first + 1])}: a series has one row for each time, but {repeated:,} "
            f"rows repeat one, as this does that of {rows.lines[first]}. Give --id, the column that tells "
            f"the series apart, or a finer --time. The header has {[*sheet.frame]!s:.200}."
        )


def _check_gaps(sheet: Sheet, groups: list[Rows], steps: list[np.ndarray], clock: Clock) -> None:
    if sum(-each[0] for each in steps) > MOST_STEPS_A_ROW * sum(map(len, steps)):
        longest = np.argmax([np.diff(each).max(initial=0) for each in steps])
        gaps, lines = np.diff(steps[longest]), groups[longest].lines
        raise ValueError(
            f"{sheet.place(lines[gaps.argmax() + 1])}: at steps of {clock}, the table is nearly all gaps. "
            f"This row comes {gaps.max():,.0f} steps after that of {lines[gaps.argmax()]}. Correct their "
            "times, or resample the table."
        )


def _on_steps(rows: Rows, steps: np.ndarray, clock: Clock) -> Series:
    """Each row goes to its nearest step, counted back from the last row. Rows of one step are averaged."""
    whole = np.floor(steps + 0.5).astype(int)
    places, length = whole - whole[0], 1 - whole[0]
    sums, counts = np.zeros((2, length, rows.values.shape[1]))
    np.add.at(sums, places, np.nan_to_num(rows.values))
    np.add.at(counts, places, ~np.isnan(rows.values))
    values = sums / np.where(counts, counts, np.nan)
    times = clock.times(rows.times[-1], np.arange(1 - length, 1))
    return Series(rows.name, times, values, has_row=np.bincount(places) > 0)


def _warn_of_moves(sheet: Sheet, steps: np.ndarray, series: list[Series], clock: Clock) -> None:
    if moved := np.sum(abs(steps - steps.round()) > JITTER):
        warn_left_out(f"{sheet.path}: moved {moved:,} of {len(steps):,} rows to the nearest step of {clock}.")
    if merged := len(steps) - sum(each.has_row.sum() for each in series):
        warn_left_out(
            f"{sheet.path}: averaged {merged:,} of {len(steps):,} rows with another of the same step."
        )
