"""Finding a user's files in a folder."""

import os
from collections.abc import Collection
from pathlib import Path

from seqjax.data.left_out import warn_of_files


def files_below(
    folder: str | Path, suffixes: Collection[str], *, beside: str | None = None, expected: str | None = None
) -> list[Path]:
    """The files in a folder and below it, through links, that end in one of `suffixes`, in any case.

    None is hidden. A `LeftOutWarning` names the other files, but for those that share a found file's name and
    end in `beside`, those that end in `expected`, and what systems and tools hide in a folder, such as
    `.DS_Store` and `._take.wav`.
    """
    files, unreadable = _walk(Path(folder))
    visible = {file for file in files if not _is_hidden(file)}
    matching = {file for file in files if file.suffix.lower() in suffixes and not file.name.startswith("._")}
    found = matching & visible
    stems = {file.with_suffix("") for file in found}
    companions = {file for file in visible if file.suffix.lower() == beside and file.with_suffix("") in stems}
    companions |= {file for file in visible if expected and file.name.endswith(expected)}

    warn_of_files(folder, sorted(visible - found - companions), "not a kind of file that is read here")
    warn_of_files(folder, sorted(matching - visible), "hidden")
    warn_of_files(folder, sorted(path for path in unreadable if not _is_hidden(path)), "cannot be opened")
    return sorted(Path(folder, file) for file in found)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files below `folder`, and the folders that could not be listed, both relative to it."""
    files: list[Path] = []
    errors: list[OSError] = []
    around = {folder: {folder.resolve(), *folder.resolve().parents}}  # a link to one of these is a loop
    for name, children, names in os.walk(folder, onerror=errors.append, followlinks=True):
        parent = Path(name)
        files += [parent.relative_to(folder) / file for file in names]
        children[:] = [child for child in children if (parent / child).resolve() not in around[parent]]
        for child in children:
            around[parent / child] = around[parent] | {(parent / child).resolve()}
    return files, [Path(error.filename).relative_to(folder) for error in errors]
