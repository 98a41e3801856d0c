"""Texts as sequences of words or of characters."""

import unicodedata
from collections.abc import Iterable
from typing import Literal

Units = Literal["words", "characters"]


def split(text: str, units: Units) -> list[str]:
    """Characters are decomposed, so that accents and the letters of a Hangul syllable stand alone.

    >>> split("a  b", "words"), len(split("한", "characters"))
    (['a', 'b'], 3)
    """
    if units == "words":
        return unicodedata.normalize("NFC", text).split()
    return list(unicodedata.normalize("NFD", " ".join(text.split())))


def join(tokens: Iterable[str], units: Units) -> str:
    return unicodedata.normalize("NFC", (" " if units == "words" else "").join(tokens))
