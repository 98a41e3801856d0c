"""Reading text, and writing files so that a failure never leaves half of one."""

import contextlib
import errno
import functools
import gzip
import os
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

LARGEST_TEXT = 2**30  # bytes, once unpacked


def is_gzipped(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".gz"


def read_text(path: str | Path) -> str:
    """Read a UTF-8 file, gzipped if its name ends in `.gz`, without its BOM and with `\\n` line ends."""
    try:
        with open_text(path) as file:
            if _exceeds(path, LARGEST_TEXT):
                raise ValueError(
                    f"{path}: a text may have {LARGEST_TEXT:,} bytes, got more. Give a part of it."
                )
            text = file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: text must be UTF-8, got the byte {error.object[error.start]:#04x}. "
            "Save it as UTF-8 or, if it is gzipped, end its name in .gz."
        ) from error
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise ValueError(
            f"{path}, line {line}: text must be UTF-8, got a NUL byte, as in UTF-16. Save it as UTF-8."
        )
    return text


@contextlib.contextmanager
def open_text(path: str | Path, errors: str = "strict") -> Iterator[TextIO]:
    """What `read_text` reads, as a file to go through line by line."""
    opener = gzip.open if is_gzipped(path) else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path}: a .gz file must be a complete gzip stream ({error}). "
            "Copy it again or, if it is plain text, remove .gz from its name."
        ) from error


def _exceeds(path: str | Path, size: int) -> bool:
    """A gzipped file is measured by unpacking it, without keeping what comes out."""
    if not is_gzipped(path):
        return Path(path).stat().st_size > size
    with gzip.open(path) as file:
        return file.seek(size + 1) > size


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of `path` only once it is complete and on disk.

    As with `open`, a link is written through, an existing file keeps its mode, and a read-only one is
    refused. Of several writers at once, the last to finish wins whole.
    """
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe cannot be replaced
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(8)}.partial")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            if target.exists():
                _copy_permissions(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """The group, the owner and the mode, as far as the user and the file system allow."""
    status = source.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(source, destination)
