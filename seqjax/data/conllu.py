"""CoNLL-U, the format of Universal Dependencies. Sentences keep their lines, so writing loses nothing."""

import dataclasses
import functools
import gzip
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from seqjax.data.files import is_gzipped, read_text, replacing

COLUMNS, ID, FORM, UPOS, XPOS = 10, 0, 1, 3, 4
FIRST_COLUMNS = ["ID", "FORM", "LEMMA", "UPOS", "XPOS"]
RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")
UNIVERSAL_TAG = re.compile("ADJ|ADP|ADV|AUX|[CS]CONJ|DET|INTJ|NOUN|NUM|PART|PRON|PROPN|PUNCT|SYM|VERB|X")


@dataclasses.dataclass(frozen=True, slots=True)
class Sentence:
    """One block of a CoNLL-U file. A block of nothing but comments has no words.

    Attributes:
        lines: The block as it was read, with its comments, ranges (`1-2`) and empty nodes (`8.1`).
        words: The FORM of each word, in Unicode NFC. Ranges and empty nodes are not words.
        tags: The UPOS of each word, `None` where the file has none.
        fine_tags: The same for XPOS, the language's own tag set.
        line: The number of its first line in the file.
    """

    lines: tuple[str, ...]
    words: tuple[str, ...]
    tags: tuple[str | None, ...]
    fine_tags: tuple[str | None, ...]
    line: int = dataclasses.field(default=1, compare=False)

    def with_tags(self, tags: Sequence[str]) -> "Sentence":
        """This sentence with the tags of its words replaced, and nothing else changed."""
        if len(tags) != len(self.words):
            raise ValueError(f"A sentence of {len(self.words)} words needs as many tags, got {len(tags)}.")
        return dataclasses.replace(self, lines=self._lines_with(tags), tags=tuple(tags))

    def _lines_with(self, tags: Sequence[str]) -> tuple[str, ...]:
        rows, remaining = [line.split("\t") for line in self.lines], iter(tags)
        for row in rows:
            if row[ID].strip().isdecimal():
                row[UPOS] = next(remaining)
        return tuple("\t".join(row) for row in rows)


def read_conllu(path: str | Path) -> list[Sentence]:
    """Read a CoNLL-U file, plain or gzipped. A malformed one raises `ValueError` with the line and cause."""
    sentences = [_parse(lines, path, first_line) for first_line, lines in read_blocks(path)]
    if not any(sentence.words for sentence in sentences):
        raise ValueError(
            f"{path}: a CoNLL-U file must hold at least one word, got none. Is it the right file?"
        )
    return sentences


def read_blocks(path: str | Path) -> list[tuple[int, list[str]]]:
    """The runs of lines that are not blank, each after the number of its first."""
    blocks: list[tuple[int, list[str]]] = []
    block: list[str] = []
    text = read_text(path).replace("\n\ufeff", "\n")  # files joined end to end each bring their BOM
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        if line.strip():
            block.append(line)
        elif block:
            blocks.append((number - len(block), block))
            block = []
    return blocks


def write_conllu(path: str | Path, sentences: Iterable[Sentence]) -> None:
    """Write sentences as UTF-8, gzipped if the name ends in `.gz`."""
    content = "".join("\n".join(sentence.lines) + "\n\n" for sentence in sentences).encode()
    with replacing(path) as file:
        file.write(gzip.compress(content) if is_gzipped(path) else content)


def _parse(lines: list[str], path: str | Path, first_line: int) -> Sentence:
    words: list[str] = []
    tags: list[str | None] = []
    fine_tags: list[str | None] = []
    for number, line in enumerate(lines, start=first_line):
        if line.lstrip().startswith("#"):
            _check_columns(line, path, number)
            continue
        row = line.split("\t")
        if len(row) < COLUMNS or "".join(row[COLUMNS:]).strip():
            raise ValueError(
                f"{path}, line {number}: a CoNLL-U line has {COLUMNS} columns separated by tabs, got "
                f"{len(row)} in {line[:60]!r}. Fill empty columns with _, and start comments with #."
            )
        word_id = row[ID].strip()
        form = row[FORM].strip() or row[FORM]  # spaCy makes a word of extra white space
        if word_id == str(len(words) + 1):
            if not form:
                raise ValueError(f"{path}, line {number}: a word needs a FORM in column 2, got none.")
            words.append(unicodedata.normalize("NFC", form))
            tags.append(_tag(row[UPOS].strip()))
            fine_tags.append(_tag(row[XPOS].strip()))
        elif not RANGE_OR_EMPTY_NODE.fullmatch(word_id):
            raise ValueError(
                f"{path}, line {number}: expected the ID {len(words) + 1}, got {word_id[:20]!r}. "
                "Number each sentence's words from 1, with blank lines between sentences only."
            )
    return Sentence(tuple(lines), tuple(words), tuple(tags), tuple(fine_tags), first_line)


def _check_columns(comment: str, path: str | Path, number: int) -> None:
    """CoNLL-U Plus may put other columns where ours are."""
    key, _, names = comment.partition("=")
    if key.strip("# ") == "global.columns" and names.split()[: len(FIRST_COLUMNS)] != FIRST_COLUMNS:
        raise ValueError(
            f"{path}, line {number}: the columns must start with {' '.join(FIRST_COLUMNS)}, "
            f"got {names.strip()[:60]!r}. Export it as plain CoNLL-U."
        )


@functools.lru_cache(maxsize=4096)
def _tag(text: str) -> str | None:
    """Universal tags are read in any letter case; those of another tag set stay as they are."""
    if text in ("", "_"):
        return None
    return text.upper() if UNIVERSAL_TAG.fullmatch(text.upper()) else text
