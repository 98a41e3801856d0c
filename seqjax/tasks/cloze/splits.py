"""The data of `seqjax cloze`, split for training, validation and the test."""

import re
import unicodedata
import zlib
from pathlib import Path
from typing import NamedTuple

from seqjax.tasks.cloze.training import WINDOW
from seqjax.tasks.terminal import note

ENOUGH_PARAGRAPHS = 10  # with fewer, lines serve as paragraphs, and then sentences
MOST_HELD_OUT = 50_000  # characters, for validation and again for the test
MOST_TRAINING = 20_000_000  # characters, about ten times what the default epochs read


class Paragraphs(NamedTuple):
    training: list[str]
    validation: list[str]
    test: list[str]


def python_help() -> str:
    from pydoc_data.topics import topics

    return "\n\n".join(topics.values())


def split(text: str, source: Path | None = None) -> Paragraphs:
    """Training, validation and test paragraphs. No held-out one occurs in training, even inside another."""
    text = unicodedata.normalize("NFC", text)
    for boundary in (r"\n\s*\n", r"\n", r"\n|(?<=[.!?])\s|(?<=。)"):
        paragraphs = {" ".join(part.split()) for part in re.split(boundary, text)} - {""}
        if len(paragraphs) >= ENOUGH_PARAGRAPHS:
            break
    shuffled = sorted(paragraphs, key=lambda paragraph: (zlib.crc32(paragraph.encode()), paragraph))
    size = sum(map(len, shuffled))
    each = max(1, min(len(shuffled) // 10, MOST_HELD_OUT * len(shuffled) // max(size, 1)))
    training = shuffled[2 * each : 2 * each + max(1, MOST_TRAINING * len(shuffled) // max(size, 1))]
    seen = "\n".join(training)
    validation, test = ([p for p in shuffled[start : start + each] if p not in seen] for start in (0, each))
    if len(seen) < WINDOW or not (validation and test):
        raise ValueError(
            f"{source}: too little text to learn from and to hold out, with {len(paragraphs)} distinct "
            f"paragraphs, lines or sentences and {size} characters. Give some pages, or more."
        )
    if unused := len(shuffled) - 2 * each - len(training):
        note(f"Warning: {source}: left out {unused:,} of {len(shuffled):,} paragraphs, as the text is long.")
    return Paragraphs(training, validation, test)
