"""Columns of text as numbers, with either decimal mark."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from seqjax.data.tables.cells import Sheet, is_text

# In lower case. What starts with # is a spreadsheet's error, such as #DIV/0!.
MISSING = (
    "(?:na|n/a|n[.]a[.]|nan|null|none|<na>|[-+]?inf(?:inity)?|[-.?\N{EN DASH}\N{EM DASH}]+|#[a-z/0]+[!?]?)?"
)
GROUPING = {".": "[, ']", ",": "[. ']"}  # the marks between thousands, by the decimal mark


class Numbers(NamedTuple):
    values: pd.Series  # NaN where a cell is missing or is no number
    is_bad: pd.Series  # neither a number nor a sign that one is missing

    @property
    def are_most(self) -> bool:
        return bool(self.values.count() > self.is_bad.sum())


def read_numbers(column: pd.Series, decimal: str) -> Numbers:
    if column.dtype.kind in "iufb":
        values = column.astype(float)
        return Numbers(values.where(np.isfinite(values)), pd.Series(False, column.index))
    if not is_text(column):
        return Numbers(pd.Series(np.nan, column.index), column.notna())
    text = _plain(column)
    is_number = _is_number(text, decimal)
    digits = text[is_number].str.replace(GROUPING[decimal], "", regex=True).str.replace(",", ".")
    values = digits.astype(float).reindex(column.index)
    is_missing = text.str.fullmatch(MISSING).astype(bool)
    return Numbers(values.where(np.isfinite(values)), ~is_number & ~is_missing)


def find_decimal(sheet: Sheet, names: Sequence[str]) -> str:
    """The mark that reads more of these columns' cells. A tie leaves cells such as 1,234 open."""
    if not (columns := [sheet.frame[name] for name in names if is_text(sheet.frame[name])]):
        return "."
    cells = pd.concat(columns)
    marked = _plain(cells[cells.str.contains("[.,]")])
    by_point, by_comma = _is_number(marked, "."), _is_number(marked, ",")
    if by_point.sum() != by_comma.sum():
        return "." if by_point.sum() > by_comma.sum() else ","
    open_cells = marked[by_point & by_comma]
    is_usual = sheet.separator == "," or (sheet.separator != ";" and not open_cells.str.contains(",").any())
    if len(open_cells) and not is_usual:
        raise ValueError(
            f"{sheet.place(open_cells.index[0])}: the mark in {open_cells.iloc[0]!r} may stand before "
            "decimals or between thousands. Give the decimal mark, with --decimal . or --decimal ,"
        )
    return "."


def _plain(text: pd.Series) -> pd.Series:
    """With ASCII digits, spaces and signs, in lower case."""
    return text.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-").str.lower()


def _is_number(text: pd.Series, decimal: str) -> pd.Series:
    whole = f"[0-9]+|[1-9][0-9]{{0,2}}(?:{GROUPING[decimal]}[0-9]{{3}})+"
    pattern = f"[-+]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+]?[0-9]+)?"
    return text.str.fullmatch(pattern).astype(bool)
