"""Printing that keeps a user's text as text."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

# Controls; line separators and overrides of direction; bytes of a file name that were not UTF-8.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""One line in which control characters are spelt out, so that no terminal acts on them.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def show(*lines: str) -> None:
    """Print results. What the output's encoding lacks is spelt out."""
    text, encoding = "\n".join(map(printable, lines)), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def note(line: str) -> None:
    """Print a remark, apart from the results."""
    print(printable(line), file=sys.stderr)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning as one line, without a place in the source."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        yield


def warn_if_seen(seen: Sequence[bool], what: str) -> None:
    """`seen` says of each held-out item whether training has it too."""
    if sum(seen) > len(seen) / 5:
        note(f"Warning: {sum(seen)} of {len(seen)} {what} are in the training data too, so scores flatter.")
