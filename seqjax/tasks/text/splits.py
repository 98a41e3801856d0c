"""The data of `seqjax text`, split for training, validation and the test."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqjax.data import read_text
from seqjax.tasks.options import named_files
from seqjax.tasks.terminal import warn_if_seen

SHORTEST, MOST_HELD_OUT = 1_000, 200_000  # characters
EPOCH, EXCERPTS = 1_000_000, 50  # of a longer text, an epoch reads this many characters, in this many pieces
PASSAGES, PASSAGE = 10, 200  # so many held-out passages, of this length, are looked for in the training text
CONTEXT = 256  # transformers are often scored on windows of this many characters, each from an empty context


class Texts(NamedTuple):
    training: str
    validation: str
    test: str


def read(source: str) -> str:
    path = named_files(source)["text"] if source == "tinyshakespeare" else Path(source)
    if not path.is_file():
        raise ValueError(f"--data must be tinyshakespeare or a text file, got {source}.")
    if len(text := unicodedata.normalize("NFC", read_text(path))) < SHORTEST:
        raise ValueError(
            f"{path}: a text needs {SHORTEST:,} characters or more, got {len(text)}. Give some pages."
        )
    return text


def split(text: str) -> Texts:
    """Training text; the first 4% for validation; the last 10%, and the character before it, for the test."""
    start, end = min(len(text) // 25, MOST_HELD_OUT // 4), max(len(text) * 9 // 10, len(text) - MOST_HELD_OUT)
    return Texts(text[start:end], text[:start], text[end - 1 :])


def warn_of_repeats(texts: Texts) -> None:
    for name, part in (("validation", texts.validation), ("test", texts.test)):
        starts = np.linspace(0, max(len(part) - PASSAGE, 0), PASSAGES, dtype=int)
        warn_if_seen(
            [part[start : start + PASSAGE] in texts.training for start in starts], f"{name} passages"
        )


def in_windows(ids: np.ndarray, width: int = CONTEXT) -> list[np.ndarray]:
    """Sequences of `width` targets, each with only the character before its first to start from.

    >>> [window.tolist() for window in in_windows(np.arange(6), width=2)]
    [[0, 1, 2], [2, 3, 4], [4, 5]]
    """
    return [ids[start : start + width + 1] for start in range(0, len(ids) - 1, width)]


def excerpts(text: str, seed: int, most: int = EPOCH) -> list[str]:
    if len(text) <= most:
        return [text]
    size = most // EXCERPTS
    chosen = np.random.default_rng(seed).choice(len(text) // size, EXCERPTS, replace=False)
    return [text[size * index : size * (index + 1)] for index in chosen]
