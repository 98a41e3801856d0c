"""Tab-separated pairs of texts, such as sentences and their translations."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from seqjax.data.files import read_text, replacing


class Pair(NamedTuple):
    """A text, and what it is to be turned into: None if its line does not say."""

    source: str
    target: str | None


def read_pairs(path: str | Path) -> list[Pair]:
    """Read a source, a tab and a target from each line that is not blank. The target may be absent.

    The file is UTF-8, plain or gzipped, and has no header. Quotation marks are text like any other, and white
    space around a column is dropped.
    """
    pairs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        columns = [column.strip() for column in line.rstrip().split("\t")]
        if len(columns) > 2:
            raise ValueError(
                f"{path}, line {number}: expected a source, a tab and a target, got {len(columns)} columns. "
                "Keep just those two, as with `cut -f 1,2`."
            )
        source, target = columns if len(columns) == 2 else (columns[0], None)
        if target and not source:
            raise ValueError(f"{path}, line {number}: a target needs a source before its tab, got none.")
        if source:
            pairs.append(Pair(source, target))
    return pairs


def write_pairs(path: str | Path, pairs: Iterable[Pair]) -> None:
    """Write what `read_pairs` reads, as plain text."""
    with replacing(path) as file:
        for source, target in pairs:
            line = f"{source}\t{target or ''}\n"
            if line.count("\t") + line.count("\n") + line.count("\r") > 2:
                raise ValueError(f"A text in a pair can hold no tab or line break, got {line!r:.80}.")
            file.write(line.encode())
