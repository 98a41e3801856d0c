"""Printing that keeps a user's text as text."""

import re
import sys

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    r"""One line in which control characters are spelt out, so that no terminal acts on them.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def show(*lines: str) -> None:
    """Print results."""
    print("\n".join(map(printable, lines)), flush=True)


def note(line: str) -> None:
    """Print a remark, apart from the results."""
    print(printable(line), file=sys.stderr)
