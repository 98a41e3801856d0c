"""Reading text, and writing files so that a failure never leaves half of one."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def is_gzipped(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".gz"


def read_text(path: str | Path) -> str:
    """Read a UTF-8 file, gzipped if its name ends in `.gz`, without its BOM and with `\\n` line ends."""
    opener = gzip.open if is_gzipped(path) else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: text must be UTF-8, got the byte {error.object[error.start]:#04x}. "
            "Save it as UTF-8 or, if it is gzipped, end its name in .gz."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path}: a .gz file must be a complete gzip stream ({error}). "
            "Copy it again or, if it is plain text, remove .gz from its name."
        ) from error


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of `path` only once it is complete and on disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
