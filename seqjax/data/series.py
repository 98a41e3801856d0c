"""Time series from tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from seqjax.data.clocks import Clock
from seqjax.extras import require


class Series(NamedTuple):
    """Values at even steps of time."""

    name: str | None  # None in a table without an id column
    times: np.ndarray  # [steps], dates or numbers
    values: np.ndarray  # [steps, targets], NaN where missing
    has_row: np.ndarray  # [steps], False in a gap between the file's rows


class Table(NamedTuple):
    """The series of one file, and the names of the columns that they came from."""

    series: list[Series]
    clock: Clock
    targets: tuple[str, ...]
    time: str | None  # None if the order of the rows stands for time
    id: str | None
    is_utc: bool  # whether times with offsets were converted to UTC


def read_series(
    path: str | Path,
    *,
    time: str | None = None,
    targets: Sequence[str] = (),
    id: str | None = None,
    date_format: str | None = None,
    decimal: Literal[".", ","] | None = None,
) -> Table:
    """Read a CSV or Parquet table, plain or gzipped, with a row for each time of each series, in any order.

    It needs the extra `tables`.

    Args:
        path: A file whose name ends in `.parquet` or `.pq`, before any `.gz`; or else UTF-8 text with a
            header, and commas, semicolons, tabs or bars between its columns.
        time: The column of dates or numbers. By default the first that holds dates, or else one with a name
            such as "step" or "year".
        targets: The columns of values. By default all other numeric ones.
        id: The column that tells series apart. Without it there is one.
        date_format: As for `strptime`, where the dates do not show it.
        decimal: The decimal mark, where the numbers do not show it.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "a.csv").write_text("day,sold\\n2024-03-04,7\\n2024-03-01,5\\n2024-03-02,6")
    ...     table = read_series(Path(folder, "a.csv"))
    >>> table.series[0].values[:, 0].tolist(), str(table.clock)
    ([5.0, 6.0, nan, 7.0], '1 day')
    """
    require("pandas", extra="tables")
    from seqjax.data.tables import assembly, cells, columns

    if isinstance(targets, str):
        raise ValueError(f"targets must come in a list, got the string {targets!r}. Pass [{targets!r}].")
    sheet = cells.read_sheet(Path(path))
    found = columns.find_columns(sheet, columns.Wishes(time, tuple(targets), id, date_format, decimal))
    return assembly.assemble(sheet, found)
