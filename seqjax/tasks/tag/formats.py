"""The files that `seqjax tag` reads: CoNLL-U, columns, and plain text."""

import itertools
import re
import unicodedata
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Literal

from seqjax.data import Sentence, read_columns, read_conllu, read_text

Format = Literal["conllu", "conll", "text"]
READERS = {"conllu": read_conllu, "conll": read_columns}

SAMPLE = 1_000  # lines
CONLLU_LINE = re.compile(r"\s*\d+([-.]\d+)?((\t[^\t]+){6}|(\s+\S+){9}\s*$(?<=_))")
TAGGED_LINE = re.compile(r"\S\s*\t\s*\S|\s(O|[BIESLUM]-\S+)\s*$")
CLITIC = re.compile(r"(?i)(?<=\w)(n['\u2019]t|['\u2019]\w+)$")


def format_of(path: Path) -> Format:
    """What most of a file's first lines look like. Its name counts only if that has `.conllu`."""
    start = read_text(path).strip().split("\n", SAMPLE)[:SAMPLE]
    lines = [line for line in start if line.strip() and not line.startswith("#")]

    def mostly(matches: Sequence[object]) -> bool:
        return 2 * sum(map(bool, matches)) > len(lines)

    if ".conllu" in path.name.lower() or mostly([CONLLU_LINE.match(line) for line in lines]):
        return "conllu"
    if mostly([TAGGED_LINE.search(line) for line in lines]):
        return "conll"
    widths = {len(line.split()) for line in lines}
    has_blocks = len(lines) > 2 * sum(not line.strip() for line in start) > 0
    has_one_column = widths == {1} and len(lines) > 1
    return "conll" if has_one_column or (len(widths) == 1 and has_blocks) else "text"


def read_sentences(path: Path) -> list[Sentence]:
    """A file that is to hold tags. If it looks like plain text, the column reader says what is wrong."""
    return READERS.get(format_of(path), read_columns)(path)


def read_lines(path: Path) -> list[str]:
    lines = [line for line in unicodedata.normalize("NFC", read_text(path)).split("\n") if line.strip()]
    if not lines:
        raise ValueError(f"{path}: expected a sentence on each line, got none. Is it the right file?")
    return lines


def split_words(lines: Sequence[str], known: Container[str]) -> list[list[str]]:
    """Split at white space and, unless the text is split already, around punctuation and clitics.

    `known` holds the lower-case words that the tagger has learnt. Those stay whole.

    >>> split_words(["Mr. Li's (new) car, a V-8!"], known={"mr.", "'s"})
    [['Mr.', 'Li', "'s", '(', 'new', ')', 'car', ',', 'a', 'V-8', '!']]
    >>> split_words(["Mr. Li , the U.S. envoy , left ."], known={})
    [['Mr.', 'Li', ',', 'the', 'U.S.', 'envoy', ',', 'left', '.']]
    """
    sentences = [line.split() for line in lines]
    stops = [chunk for sentence in sentences for chunk in sentence if chunk[-1] in ".,"]
    if 2 * sum(len(chunk) == 1 for chunk in stops) > len(stops):
        return sentences
    return [[word for chunk in sentence for word in _words(chunk, known)] for sentence in sentences]


def _words(chunk: str, known: Container[str]) -> list[str]:
    places = [i for i, letter in enumerate(chunk) if not _is_punctuation(letter)]
    if not places or chunk.lower() in known:
        return [chunk]
    start, stop = places[0], places[-1] + 1
    if chunk[stop : stop + 1] == "." and chunk[start : stop + 1].lower() in known:
        stop += 1
    word = chunk[start:stop]
    clitic = None if word.lower() in known else CLITIC.search(word)
    parts = [word[: clitic.start()], clitic[0]] if clitic and clitic[0].lower() in known else [word]
    return [*_marks(chunk[:start]), *parts, *_marks(chunk[stop:])]


def _is_punctuation(letter: str) -> bool:
    return unicodedata.category(letter).startswith("P") and letter not in "@#_/"


def _marks(punctuation: str) -> list[str]:
    """A run of one mark, such as "...", is one word."""
    return ["".join(run) for _, run in itertools.groupby(punctuation)]
