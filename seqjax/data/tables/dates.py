"""A column as dates. One format serves all its cells, so that no cell is read another way."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from seqjax.data.tables.cells import Sheet, as_text

OFFSET = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
COMPACT = {r"(?:19|20)\d{6}": "%Y%m%d", r"(?:19|20)\d{4}": "%Y%m"}
DAYS = [  # what pandas cannot guess: months, and years of two digits
    *("%b-%y", "%b %y", "%b %Y", "%b-%Y", "%B %Y", "%Y-%b", "%Y %b", "%m/%Y", "%YM%m", "%d-%b-%y"),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y"),
]
HOURS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
SAMPLE = 50


def holds_dates(column: pd.Series, date_format: str | None) -> bool:
    if column.dtype.kind == "M":
        return True
    text = _distinct(column)
    return bool(_formats(text.iloc[:: max(1, len(text) // SAMPLE)], date_format, compact=False))


def read_dates(sheet: Sheet, name: str, date_format: str | None) -> pd.Series | None:
    """NaT in an empty cell. Times with offsets are in UTC. None if the column does not hold dates."""
    column = sheet.frame[name]
    if column.dtype.kind == "M":
        return column if column.dt.tz is None else _local_or_utc(column.dt.tz_localize(None), column)
    text = _distinct(column)
    if not (formats := _formats(text, date_format, compact=True)):
        return None
    readings = {form: _parse(text, form) for form in formats}
    most = max(dates.count() for dates in readings.values())
    form = _likeliest({form: dates for form, dates in readings.items() if dates.count() == most}, text, sheet)
    dates = readings[form]
    if dates.hasnans:
        row = dates.index[dates.isna()][0]
        raise ValueError(
            f"{sheet.place(row)}: {name!r} must hold dates in one form, such as "
            f"{text[dates.notna()].iloc[0]!r}, got {text[row]!r:.60}. Correct it, or remove the row."
        )
    local_text = text.str.replace(OFFSET, r"\1", regex=True)
    if (local_text == text).all():
        dates = dates.dt.tz_localize(None)
    else:
        dates = _local_or_utc(_parse(local_text, re.sub(" ?%[zZ]", "", form)).dt.tz_localize(None), dates)
    return dates.set_axis(text).reindex(as_text(column)).set_axis(column.index)


def _distinct(column: pd.Series) -> pd.Series:
    text = as_text(column.drop_duplicates()).drop_duplicates()
    return text[text != ""]


def _formats(text: pd.Series, date_format: str | None, *, compact: bool) -> list[str]:
    """Those that read most of a sample. Plain numbers are dates only if they are `compact` ones."""
    sample = text.iloc[:: max(1, len(text) // SAMPLE)]
    if sample.empty:
        return []
    if date_format:
        candidates = [date_format]
    elif sample.str.fullmatch(r"[-+]?\d*[.,]?\d*(?:[eE][-+]?\d+)?").mean() > 0.5:
        forms = [form for pattern, form in COMPACT.items() if text.str.fullmatch(pattern).all()]
        return [form for form in forms if compact and not _parse(text, form).hasnans]
    elif sample.str.match(r"\d{4}-\d\d|\d{4}[- ]?Q\d").mean() > 0.5:
        candidates = ["ISO8601"]
    else:
        candidates = _guesses(sample.iloc[len(sample) // 2])
    return [form for form in candidates if _parse(sample, form).count() > len(sample) / 2]


def _guesses(example: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # that the day does not come where it was asked to
        guess = guess_datetime_format(example)
    guesses = [day + hour for day in DAYS for hour in HOURS]
    if guess and "%d" in guess:
        swapped = guess.replace("%d", "\0").replace("%m", "%d").replace("\0", "%m")
        guesses += [guess] if guess.startswith("%Y") or "%m" not in guess else [guess, swapped]
        guesses += [guess.replace("%B", "%b")]  # May is both
    return list(dict.fromkeys(guesses))


def _parse(text: pd.Series, form: str) -> pd.Series:
    if form == "ISO8601":
        for quarter in range(4):
            text = text.str.replace(f"[- ]?Q{quarter + 1}$", f"-{3 * quarter + 1:02}", regex=True)
    return pd.to_datetime(text, format=form, errors="coerce", utc=True)


def _likeliest(readings: dict[str, pd.Series], text: pd.Series, sheet: Sheet) -> str:
    """Where both day and month may come first, the wrong order makes 1/1, 2/1, ... leap once a year."""
    first, *others = readings.values()
    if first.hasnans or all(first.equals(other) for other in others):
        return next(iter(readings))
    gaps = {form: np.diff(np.unique(dates.dt.tz_localize(None))) for form, dates in readings.items()}
    even = [form for form, each in gaps.items() if len(each) and each.max() < 5 * np.median(each)]
    if len(even) != 1:
        raise ValueError(
            f"{sheet.place(text.index[-1])}: in dates such as {text.iloc[-1]!r}, either the day or the month "
            f"may come first. Give {' or '.join(f'--date-format {form!r}' for form in readings)}."
        )
    return even[0]


def _local_or_utc(local: pd.Series, instants: pd.Series) -> pd.Series:
    """Dates at one local time of day are days, whatever daylight saving does to their offsets."""
    if (local - local.dt.normalize()).nunique() == 1:
        return local
    return instants.dt.tz_convert("UTC")
