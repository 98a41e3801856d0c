"""Which columns are the time, the id and the targets."""

from typing import NamedTuple

import pandas as pd

from seqjax.data.left_out import MOST_NAMED, warn_left_out
from seqjax.data.tables.cells import Sheet, as_text
from seqjax.data.tables.dates import holds_dates, read_dates
from seqjax.data.tables.numbers import Numbers, find_decimal, read_numbers

TIME_NAMES = "date", "datetime", "timestamp", "time", "ds", "t", "step", "period", "year", "month", "day"


class Wishes(NamedTuple):
    """The arguments of `read_series`."""

    time: str | None
    targets: tuple[str, ...]
    id: str | None
    date_format: str | None
    decimal: str | None


class Columns(NamedTuple):
    """Each has the name that the file gives it."""

    times: pd.Series | None
    ids: pd.Series | None
    targets: pd.DataFrame


def find_columns(sheet: Sheet, wishes: Wishes) -> Columns:
    id = None if wishes.id is None else _named(sheet, wishes.id, "--id")
    targets = [_named(sheet, name, "--target") for name in wishes.targets]
    if wishes.time is None:
        time = _default_time(sheet, [name for name in sheet.frame if name not in (id, *targets)], wishes)
    else:
        time = _named(sheet, wishes.time, "--time")
    named = [name for name in (time, id, *targets) if name is not None]
    if len(set(named)) < len(named):
        raise ValueError(
            f"{sheet.path}: the time, the id and each target must be other columns, got {named}."
        )

    candidates = targets or [name for name in sheet.frame if name and name not in named]
    decimal = wishes.decimal or find_decimal(sheet, candidates)
    times = None if time is None else _times(sheet, time, wishes)
    numbers = {name: read_numbers(sheet.frame[name], decimal) for name in candidates}
    chosen = targets or _numeric(sheet, numbers)
    values = pd.DataFrame({name: _checked(sheet, name, numbers[name]) for name in chosen})
    return Columns(times, None if id is None else _ids(sheet, id), values)


def _named(sheet: Sheet, name: str, option: str) -> str:
    """The column of that name, or else the one that differs from it only in case."""
    if name in sheet.frame:
        return name
    alike = [each for each in sheet.frame if each.casefold() == name.strip().casefold()]
    if len(alike) != 1:
        raise ValueError(
            f"{sheet.path}: {option} must name a column, got {name!r}. "
            f"The header has {[*sheet.frame]!s:.300}."
        )
    return alike[0]


def _default_time(sheet: Sheet, names: list[str], wishes: Wishes) -> str | None:
    dated = (name for name in names if holds_dates(sheet.frame[name], wishes.date_format))
    named_so = (name for usual in TIME_NAMES for name in names if name.casefold() == usual)
    return next(dated, next(named_so, None))


def _times(sheet: Sheet, name: str, wishes: Wishes) -> pd.Series:
    if (dates := read_dates(sheet, name, wishes.date_format)) is not None:
        return dates.rename(name)
    numbers = read_numbers(sheet.frame[name], wishes.decimal or find_decimal(sheet, [name]))
    if wishes.date_format or not numbers.are_most:
        raise ValueError(
            f"{sheet.place(sheet.frame.index[0])}: {name!r} must hold dates or numbers, got "
            f"{sheet.frame[name].iloc[0]!r:.60}. Give their --date-format, such as '%d/%m/%Y', "
            "or another --time."
        )
    if "date" in name.casefold():
        warn_left_out(f"{sheet.path}: {name!r} is read as numbers. If they stand for dates, format them so.")
    return _checked(sheet, name, numbers).rename(name)


def _ids(sheet: Sheet, name: str) -> pd.Series:
    """Ids are taken as they are written, but those that look like slips are named."""
    ids = as_text(sheet.frame[name])
    distinct = ids.drop_duplicates()
    plain = distinct.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if plain.duplicated().any():
        first, second, *_ = distinct[plain == plain[plain.duplicated()].iloc[0]]
        warn_left_out(
            f"{sheet.path}: the ids {first!r:.60} and {second!r:.60} look alike, but are two series."
        )
    return ids


def _numeric(sheet: Sheet, numbers: dict[str, Numbers]) -> list[str]:
    others = [
        f"{name!r} ({sheet.frame[name].iloc[0]!r:.30})" for name in numbers if not numbers[name].are_most
    ]
    listed = ", ".join(others[:MOST_NAMED]) + (", ..." if len(others) > MOST_NAMED else "")
    if len(others) == len(numbers):
        raise ValueError(
            f"{sheet.path}: a target must hold plain numbers, without units, got {listed or 'none'}."
        )
    if others:
        warn_left_out(f"{sheet.path}: left out the columns that do not hold plain numbers: {listed}.")
    return [name for name in numbers if numbers[name].are_most]


def _checked(sheet: Sheet, name: str, numbers: Numbers) -> pd.Series:
    if numbers.is_bad.any():
        row = numbers.is_bad.idxmax()
        raise ValueError(
            f"{sheet.place(row)}: {name!r} must hold plain numbers, got {sheet.frame[name][row]!r:.60}. "
            "Correct it, or empty the cell."
        )
    if not numbers.values.count():
        raise ValueError(f"{sheet.path}: {name!r} must hold numbers, got only empty cells.")
    return numbers.values
