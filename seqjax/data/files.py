"""Reading text, and writing files so that a failure never leaves half of one."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

LARGEST_TEXT = 2**30  # bytes, once unpacked


def is_gzipped(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".gz"


def read_text(path: str | Path) -> str:
    """Read a UTF-8 file, gzipped if its name ends in `.gz`, without its BOM and with `\\n` line ends."""
    opener = gzip.open if is_gzipped(path) else open
    try:
        if _exceeds(path, LARGEST_TEXT):
            raise ValueError(f"{path}: a text may have {LARGEST_TEXT:,} bytes, got more. Give a part of it.")
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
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
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise ValueError(
            f"{path}, line {line}: text must be UTF-8, got a NUL byte, as in UTF-16. Save it as UTF-8."
        )
    return text


def _exceeds(path: str | Path, size: int) -> bool:
    """A gzipped file is measured by unpacking it, without keeping what comes out."""
    if not is_gzipped(path):
        return Path(path).stat().st_size > size
    with gzip.open(path) as file:
        return file.seek(size + 1) > size


def files_below(folder: str | Path, suffixes: Collection[str]) -> list[Path]:
    """The files in a folder and below it that end in one of `suffixes`, in any case. None is hidden."""
    return sorted(
        file
        for file in Path(folder).rglob("*")
        if file.suffix.lower() in suffixes
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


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
