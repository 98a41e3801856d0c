"""A CSV or Parquet file as named columns."""

import csv
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from seqjax.data.files import is_gzipped, read_text
from seqjax.extras import require

SEPARATORS = "\t;,|"
PREAMBLE = re.compile(r'(?:(?:"?# .*|"?sep=.*|[\s,;]*?)\n)*')  # comments, Excel's hint and empty rows
HEADER_FIX = "The first line must name each column: remove any title above it, or add the names."


class Sheet(NamedTuple):
    """The columns of a file. The index of `frame` is each row's line, or in Parquet its number."""

    path: Path
    frame: pd.DataFrame  # text is stripped, and "" where there is none
    separator: str | None  # None in Parquet

    def place(self, row: int) -> str:
        return f"{self.path}, {'line' if self.separator else 'row'} {row}"


def read_sheet(path: Path) -> Sheet:
    suffix = (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{path}: a table must be CSV or Parquet, got a workbook. Save it as CSV in UTF-8.")
    sheet = _read_parquet(path) if suffix in (".parquet", ".pq") else _read_csv(path)
    if sheet.frame.empty:
        raise ValueError(f"{path}: a table needs rows below its header, got none.")
    if len(repeated := sheet.frame.columns[sheet.frame.columns.duplicated()]):
        raise ValueError(f"{path}: each column needs its own name, got {repeated[0]!r} twice. Rename one.")
    return sheet


def is_text(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.StringDtype)


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").str.strip()


def _read_parquet(path: Path) -> Sheet:
    pyarrow = require("pyarrow", extra="tables")
    with (gzip.open if is_gzipped(path) else open)(path, "rb") as file:
        try:
            frame = pd.read_parquet(io.BytesIO(file.read()))
        except (pyarrow.ArrowException, OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path}: expected a whole Parquet file ({error}). Write it again.") from error
    is_counter = frame.index.names == [None] and frame.index.dtype.kind == "i"
    frame = frame.reset_index(drop=is_counter, allow_duplicates=True).rename(columns=str)
    frame = frame.apply(lambda column: as_text(column) if column.dtype.kind in "OU" else column)
    return Sheet(path, frame.set_axis(range(1, len(frame) + 1)), None)


def _read_csv(path: Path) -> Sheet:
    text = read_text(path)
    preamble = PREAMBLE.match(text)[0]  # type: ignore[index]
    body, skipped = text[len(preamble) :], preamble.count("\n")
    if not body.strip():
        raise ValueError(f"{path}: a table needs a header and rows, got an empty file.")
    separator = _separator(body[:100_000].split("\n")[:20])
    try:
        frame = pd.read_csv(
            io.StringIO("\n" * skipped + body),  # so that pandas counts the file's lines
            skiprows=skipped,
            sep=separator,
            header=None,
            dtype="string",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise ValueError(
            f"{path}: no row may have more cells than the header, or an open quotation mark ({cause}). "
            f"{HEADER_FIX} Quote any cell that holds {separator!r}."
        ) from error
    frame = frame.apply(as_text).set_axis(range(skipped + 1, skipped + 1 + len(frame)))
    is_filled = frame != ""
    frame = frame.loc[is_filled.any(axis=1), is_filled.any(axis=0)]
    if frame.empty:
        return Sheet(path, frame, separator)
    names = frame.iloc[0].tolist()
    is_data = all(re.match(r"[-+]?\d", name) for name in names) and names != [*map(str, range(len(names)))]
    if "" in names[1:] or is_data:  # pandas writes its index first, without a name
        raise ValueError(f"{path}, line {frame.index[0]}: expected a header, got {names!s:.80}. {HEADER_FIX}")
    return Sheet(path, frame.iloc[1:].set_axis(names, axis=1), separator)


def _separator(lines: list[str]) -> str:
    """The one that splits the most lines. A comma loses a tie, since it may be a decimal mark."""

    def lines_split(separator: str) -> int:
        return sum(len(next(csv.reader([line], delimiter=separator), ())) > 1 for line in lines)

    best = max(SEPARATORS, key=lines_split)
    return best if lines_split(best) else ","
