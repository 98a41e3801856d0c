"""Named arrays and a JSON header as one `.npz` file, the form of saved models and checkpoints. No pickle."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from seqjax.data import replacing
from seqjax.train.arrays import is_plain

HEADER = "seqjax.json"
DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, KeyError, TypeError, ValueError


def write_archive(path: str | Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """An older file at `path` stays until the new one is complete."""
    members = {**arrays, HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():  # `np.savez` would take the name "file" for its own argument
            stored = array if is_plain(array.dtype) else array.view(f"V{array.itemsize}")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)


def read_archive(
    path: str | Path, *, kind: str, version: int, fix: str
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays of a `kind` of file, up to a format `version`. Zip's checksums reveal damage."""
    with open(path, "rb") as file, reporting_damage(path, kind, fix):
        archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        if member := archive.zip.testzip():  # type: ignore[union-attr]
            raise ValueError(f"wrong checksum of {member}")
        header = json.loads(archive[HEADER].tobytes())
        if header["format_version"] <= version:
            return header, {name: archive[name] for name in archive.files if name != HEADER}
    raise ValueError(
        f"{path} has format version {header['format_version']}, and this seqjax reads up to {version}. "
        "Upgrade seqjax."
    )


@contextlib.contextmanager
def reporting_damage(path: str | Path, kind: str, fix: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged or is not a seqjax {kind} ({error}). {fix}") from error
