"""Telling the user what a reader has left out."""

import inspect
import warnings
from collections.abc import Sequence
from pathlib import Path

MOST_NAMED = 5


class LeftOutWarning(UserWarning):
    """A reader has left out some of its input. Filter it as an `"error"` to refuse such input instead."""


def warn_left_out(message: str) -> None:
    """Warn at the first line outside seqjax."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "seqjax":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, LeftOutWarning, stacklevel=level)


def warn_of_files(source: str | Path, files: Sequence[str | Path], reason: str) -> None:
    """One `LeftOutWarning` that counts the `files` of `source`, if there are any, and names the first few."""
    if files:
        names = ", ".join(repr(str(file)) for file in files[:MOST_NAMED])
        more = f" and {len(files) - MOST_NAMED:,} more" if len(files) > MOST_NAMED else ""
        warn_left_out(f"{source}: left out {names}{more}: {reason}.")
