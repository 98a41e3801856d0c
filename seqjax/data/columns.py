"""Files with a word and its tag on each line, as those of CoNLL-2003, WNUT and Universal NER."""

import dataclasses
import re
import statistics
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seqjax.data.conllu import Sentence, read_blocks
from seqjax.data.entities import is_entity_tag

NO_TAG = "_"
DOCUMENT_START = "-DOCSTART-"


class Layout(NamedTuple):
    """How many columns most lines have, and which hold the word and the tag. The latter may be missing."""

    width: int
    word: int
    tag: int

    @property
    def is_numbered(self) -> bool:
        return self.word == 1


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class ColumnSentence(Sentence):
    """A `Sentence` whose words are on the lines `rows`, with their tags in `tag_column`."""

    rows: tuple[int, ...]
    tag_column: int

    def _lines_with(self, tags: Sequence[str]) -> tuple[str, ...]:
        lines = list(self.lines)
        for row, tag in zip(self.rows, tags, strict=True):
            cells = split_columns(lines[row])
            separator = "\t" if "\t" in lines[row] or len(cells) == 1 else " "
            cells[self.tag_column : self.tag_column + 1] = [tag]
            lines[row] = separator.join(cells)
        return tuple(lines)


def read_columns(path: str | Path) -> list[Sentence]:
    """Read a file with a word on each line and blank lines between sentences, plain or gzipped.

    Tabs or spaces part the columns. The word is first and its tag, if any, last. Where lines are numbered, as
    in Universal NER, the word is second and an entity tag third. `write_conllu` writes the sentences back.
    """
    blocks = read_blocks(path)
    rows = [split_columns(line) for _, lines in blocks for line in lines if not line.startswith("#")]
    rows = [cells for cells in rows if cells[0] != DOCUMENT_START]
    if not rows:
        raise ValueError(f"{path}: expected a word on each line, got none. Is it the right file?")
    layout = _layout(rows, path)
    return [_parse(lines, layout, path, first_line) for first_line, lines in blocks]


def split_columns(line: str) -> list[str]:
    """At tabs if it has any, so that a word may hold a space, and otherwise at spaces."""
    line = line.rstrip(" \t")
    return [cell.strip(" ") or cell for cell in line.split("\t" if "\t" in line else " ") if cell]


def _layout(rows: list[list[str]], path: str | Path) -> Layout:
    width = statistics.mode(map(len, rows))
    columns = list(zip(*(cells for cells in rows if len(cells) == width), strict=True))

    def mostly(column: int, pattern: str) -> bool:
        return statistics.fmean(bool(re.fullmatch(pattern, cell)) for cell in columns[column]) > 0.5

    def has_entity_tags(column: int) -> bool:
        return statistics.fmean(map(is_entity_tag, columns[column])) > 0.5

    if width > 1 and "1" in columns[0] and mostly(0, r"\d+") and (width > 2 or not has_entity_tags(1)):
        is_third = width == 2 or has_entity_tags(2) or mostly(2, "[-_]")
        return Layout(width, word=1, tag=2 if is_third else width - 1)
    if width > 1 and mostly(0, "O|[BI]-.+") and not has_entity_tags(-1):
        raise ValueError(
            f"{path}: the word must come before its tag, got tags in column 1. Swap the columns."
        )
    return Layout(width, word=0, tag=max(width - 1, 1))


def _parse(lines: list[str], layout: Layout, path: str | Path, first_line: int) -> ColumnSentence:
    rows = {row: split_columns(line) for row, line in enumerate(lines) if _holds_a_word(line, layout)}
    for count, (row, cells) in enumerate(rows.items(), start=1):
        if cause := _fault(cells, layout, count):
            raise ValueError(
                f"{path}, line {first_line + row}: {cause}, got {lines[row][:60]!r}. Correct it."
            )
    words = tuple(unicodedata.normalize("NFC", cells[layout.word]) for cells in rows.values())
    tags = tuple(_tag(cells, layout) for cells in rows.values())
    fine_tags = (None,) * len(words)
    return ColumnSentence(
        tuple(lines), words, tags, fine_tags, first_line, rows=tuple(rows), tag_column=layout.tag
    )


def _holds_a_word(line: str, layout: Layout) -> bool:
    """`#` starts comments, but in tweets it also starts words, or is one."""
    cells = split_columns(line)
    if layout.is_numbered and line.startswith("#"):
        return False
    if line.startswith("# "):
        return len(cells) == layout.width and (
            len(cells) == 1 or cells[-1] == "#" or is_entity_tag(cells[-1])
        )
    return cells[0] != DOCUMENT_START


def _fault(cells: list[str], layout: Layout, count: int) -> str | None:
    """The rule that a sentence's `count`th word breaks, if any. Universal NER's last columns are optional."""
    if layout.is_numbered and cells[0] != str(count):
        return f"expected the number {count}, since each sentence counts its words from 1"
    if layout.is_numbered and layout.tag == 2 and len(cells) >= min(layout.width, 3):
        return None
    if len(cells) != layout.width:
        return f"expected {layout.width} columns parted by tabs or spaces, as on most lines"
    return None


def _tag(cells: list[str], layout: Layout) -> str | None:
    tag = cells[layout.tag] if layout.tag < len(cells) else NO_TAG
    return None if tag == NO_TAG or (layout.is_numbered and tag == "-") else unicodedata.normalize("NFC", tag)
