"""The latest state of a training run: one file, in a folder of which nothing else is touched."""

import json
import math
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from seqjax.train.archives import read_archive, reporting_damage, write_archive
from seqjax.train.history import History

FILE_NAME = "seqjax-checkpoint.npz"
FORMAT_VERSION = 2  # version 1 was a numbered orbax folder
SECONDS_BETWEEN_WRITES = 5.0  # after an epoch, so that short epochs do not wait for the disk
SECONDS_WITHIN_EPOCH = 60.0
DAMAGE_FIX = "Restore it from a copy, or start in another directory."


class Checkpoint(NamedTuple):
    """The arrays are whole, so a checkpoint does not depend on the devices that trained it."""

    record: dict[str, Any]  # JSON values
    arrays: dict[str, np.ndarray]


class Checkpoints:
    """Keeps the latest checkpoint in a directory. The one before goes only when the next is complete."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).absolute()
        self._path = self.directory / FILE_NAME
        self._unwritten: Checkpoint | None = None
        self._opened_at, self._written_at = time.monotonic(), -math.inf

    def is_overdue(self) -> bool:
        """Whether so much work is unsaved that the end of the epoch should not be waited for."""
        return time.monotonic() - max(self._opened_at, self._written_at) >= SECONDS_WITHIN_EPOCH

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes at once, unless the last write was moments ago. Then it waits for `flush`."""
        self._unwritten = checkpoint
        if time.monotonic() - self._written_at >= SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._unwritten is None:
            return
        (record, arrays), self._unwritten = self._unwritten, None
        try:
            write_archive(self._path, {"format_version": FORMAT_VERSION, "record": record}, arrays)
        except OSError as error:
            raise OSError(
                f"Cannot write a checkpoint in {self.directory} ({error}). "
                "Any earlier one is intact: make room, and resume."
            ) from error
        self._written_at = time.monotonic()

    def read(self, *, resume: bool) -> Checkpoint | None:
        """The latest checkpoint, if there is one. Without `resume`, that is an error."""
        self.directory.mkdir(parents=True, exist_ok=True)
        source = self._path if self._path.exists() else _latest_of_version_1(self.directory)
        if source is None:
            return None
        if not resume:
            raise FileExistsError(
                f"{self.directory} already holds a checkpoint. "
                "Pass resume=True to continue, or another directory."
            )
        return _read(source) if source == self._path else _migrate_version_1(source)


def _read(path: Path) -> Checkpoint:
    header, arrays = read_archive(path, kind="checkpoint", version=FORMAT_VERSION, fix=DAMAGE_FIX)
    with reporting_damage(path, "checkpoint", DAMAGE_FIX):
        return Checkpoint(header["record"], arrays)


def _latest_of_version_1(directory: Path) -> Path | None:
    """A number alone does not make a checkpoint: the user may have a folder `2024`."""
    parts = {"_CHECKPOINT_METADATA", "arrays", "record"}
    folders = [
        folder
        for folder in directory.iterdir()
        if folder.name.isdecimal() and parts <= {path.name for path in folder.glob("*")}
    ]
    return max(folders, key=lambda folder: int(folder.name), default=None)


def _migrate_version_1(folder: Path) -> Checkpoint:
    """Its record was the history alone, and its optimiser the second of a chain that began with clipping."""
    import orbax.checkpoint as ocp  # slow to import

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(process, active_processes={process})
    reader = ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )
    try:
        history = History(**json.loads((folder / "record" / "metadata").read_bytes()))
        arrays = reader.restore(folder / "arrays")
    except Exception as error:  # orbax and its storage layer raise many kinds, bare Exception among them
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(f"The checkpoint {folder} is damaged ({cause}). {DAMAGE_FIX}") from error
    renamed = {re.sub("^0/optimizer/1", "0/optimizer", name): array for name, array in arrays.items()}
    return Checkpoint({"history": vars(history), "tally": {}, "frozen": []}, renamed)
