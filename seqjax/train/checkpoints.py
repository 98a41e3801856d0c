"""The latest state of a training run, kept by orbax. The one before goes only when the next is complete."""

import functools
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from seqjax.train.arrays import from_arrays, to_arrays

SECONDS_BETWEEN_WRITES = 5.0  # orbax takes over 20 ms, however small the model
METADATA_BYTES = 4096  # ample for what orbax notes about one array


class Checkpoints:
    """A folder of checkpoints, each a pytree of arrays and a JSON record. One process alone may use it.

    The arrays are stored whole, so a checkpoint does not depend on the devices that trained it.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).absolute()
        self._unwritten: tuple[int, dict[str, np.ndarray], dict[str, Any]] | None = None
        self._written_at = -math.inf

    @functools.cached_property
    def _manager(self) -> ocp.CheckpointManager:
        self.directory.mkdir(parents=True, exist_ok=True)
        process = jax.process_index()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(process, active_processes={process}),
        )
        return ocp.CheckpointManager(self.directory, options=options)

    def save(self, number: int, tree: Any, record: dict[str, Any]) -> None:
        """Writes at once, unless the last write was moments ago. Then it waits for `flush`."""
        self._unwritten = number, to_arrays(tree), record
        if time.monotonic() - self._written_at >= SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._unwritten is None:
            return
        (number, arrays, record), self._unwritten = self._unwritten, None
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(record))
        try:
            self._try_for_room(arrays)
            self._manager.save(number, args=items)
        except Exception as error:  # orbax and its storage layer raise many kinds, bare Exception among them
            raise OSError(
                f"Cannot write a checkpoint in {self.directory} ({_cause(error)}). "
                "Any earlier one is intact: make room, and resume."
            ) from error
        self._written_at = time.monotonic()

    def _try_for_room(self, arrays: dict[str, np.ndarray]) -> None:
        """A full disk fails here with one error. Inside orbax, it prints a traceback for each array."""
        with tempfile.TemporaryFile(dir=self.directory) as file:
            file.writelines(array.tobytes() for array in arrays.values())
            file.write(bytes(METADATA_BYTES * (4 + len(arrays))))

    def restore(self, like: Any, *, resume: bool) -> tuple[Any, dict[str, Any]]:
        """The latest tree and record; if there are none, `like` and an empty one."""
        if (latest := self._manager.latest_step()) is None:
            return like, {}
        if not resume:
            raise FileExistsError(
                f"{self.directory} already holds a checkpoint. "
                "Pass resume=True to continue, or another directory."
            )
        items = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(to_arrays(like)), record=ocp.args.JsonRestore()
        )
        try:
            restored = self._manager.restore(latest, args=items)
            return from_arrays(restored["arrays"], like), restored["record"]
        except Exception as error:
            raise ValueError(
                f"The checkpoint in {self.directory} is damaged, or is of another model or optimiser "
                f"({_cause(error)}). Use the same ones, or start elsewhere."
            ) from error


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
