"""The rows of a table of text under a header, with commas, semicolons or tabs between its cells."""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence

TITLE_ROWS = 10  # a table's header is among this many lines

Row = Mapping[str, str]  # cells by the name of their column, in lower case


def find_header(lines: Sequence[str], names: Collection[str]) -> int | None:
    """The index of the first line that has a column with one of `names`."""
    for index, line in enumerate(lines[:TITLE_ROWS]):
        if any(name in names for name in _names(line)):
            return index
    return None


def rows_under(lines: Sequence[str], header: int) -> Iterator[tuple[int, Row]]:
    """Each row that is not empty, after its line's number. Where tables were joined, the header may recur."""
    names, delimiter = _names(lines[header]), _delimiter(lines[header])
    split = _tab_separated if delimiter == "\t" else _quoted
    for number, cells in split(lines, header + 1, delimiter):
        if "".join(cells[len(names) :]).strip():
            raise ValueError(
                f"line {number}: expected the header's {len(names)} cells, got {len(cells)}. "
                f"Put a cell that holds {delimiter!r} in double quotes."
            )
        if "".join(cells).strip() and list(map(_name, cells)) != names:
            yield number, dict(zip(names, cells + [""] * len(names), strict=False))


def first_cell(row: Row, names: Sequence[str]) -> str:
    """The cell under the first of `names` that the table has, if any."""
    return next((row[name] for name in names if name in row), "")


def _delimiter(header: str) -> str:
    return max(",;\t", key=header.count)


def _names(header: str) -> list[str]:
    return [_name(cell) for cell in header.split(_delimiter(header))]


def _name(cell: str) -> str:
    return cell.strip('\ufeff" \u00a0').lower().replace(" ", "_")


def _quoted(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((line + "\n" for line in lines[start:]), delimiter=delimiter, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {number}: expected a row of a table ({error}). Check its quotes.") from error


def _tab_separated(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets quote such cells and most programs do not, so only quotes around a whole cell count."""
    for number, line in enumerate(lines[start:], start=start + 1):
        yield number, [_unquoted(cell) for cell in line.split(delimiter)]


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if is_quoted else cell
