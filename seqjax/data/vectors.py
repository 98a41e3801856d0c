"""Pretrained word vectors, in the text formats of GloVe, word2vec and fastText."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqjax.data.files import open_text
from seqjax.data.left_out import warn_left_out

HEADER = re.compile(r"(\d+) (\d+)")  # the number of words, and of numbers for each


class WordVectors(NamedTuple):
    """Distinct words in Unicode NFC, and their `vectors`, float32 `[words, size]`."""

    words: tuple[str, ...]
    vectors: np.ndarray


def read_vectors(path: str | Path, *, max_words: int | None = None) -> WordVectors:
    """Read a word and its numbers from each line, under a header if there is one. The file may be gzipped.

    Reading stops after `max_words`, with a `LeftOutWarning`: published files start with the commonest words.
    Of a word that is listed twice, the first vector counts.
    """
    vectors: dict[str, np.ndarray] = {}
    with open_text(path, errors="replace") as file:  # word2vec cuts long words within a character
        spaced = (" ".join(filter(None, line.rstrip().replace("\t", " ").split(" "))) for line in file)
        lines = ((number, line) for number, line in enumerate(spaced, start=1) if line)
        for word, vector in _entries(lines, path):
            if len(vectors) == max_words:
                warn_left_out(f"{path}: left out all but the first {max_words:,} words.")
                break
            vectors.setdefault(unicodedata.normalize("NFC", word), vector)
    if not vectors:
        raise ValueError(f"{path}: expected a word and its numbers on each line, got none. Is it whole?")
    return WordVectors(tuple(vectors), np.stack(list(vectors.values())))


def _entries(lines: Iterator[tuple[int, str]], path: str | Path) -> Iterator[tuple[str, np.ndarray]]:
    if (first := next(lines, None)) is None:
        return
    if header := HEADER.fullmatch(first[1]):
        size = int(header[2])
    else:
        size, lines = first[1].count(" "), itertools.chain([first], lines)
    for number, line in lines:
        if (entry := _entry(line, size)) is None:
            raise ValueError(
                f"{path}, line {number}: expected a word and then {size or 'its'} finite numbers, parted by "
                f"spaces, got {line[:40]!r}. Give vectors as text, not as a .bin or .zip file."
            )
        yield entry


def _entry(line: str, size: int) -> tuple[str, np.ndarray] | None:
    """A word may hold spaces, as a few of GloVe's do. One that ends in a fraction is a longer vector."""
    word, *numbers = line.rsplit(" ", size)
    if len(numbers) != size or not size or re.search(r" -?\d+\.\d+$", word):
        return None
    try:
        vector = np.array(numbers, np.float32)
    except ValueError:
        return None
    return (word, vector) if np.isfinite(vector).all() else None
