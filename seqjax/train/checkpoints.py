"""The latest state of a training run, kept by orbax. The one before goes only when the next is complete."""

import functools
import math
import re
import time
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from seqjax.train.arrays import from_arrays, to_arrays

SECONDS_BETWEEN_WRITES = 5.0  # a write takes a tenth of a second or more, however small the model


class Checkpoints:
    """A folder of checkpoints, each a pytree of arrays and a JSON record. One process alone may use it.

    The arrays are stored whole, so a checkpoint does not depend on the devices that trained it.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).absolute()
        self._unwritten: tuple[int, Any] | None = None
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
        arrays = ocp.args.StandardSave(to_arrays(tree))
        self._unwritten = number, ocp.args.Composite(arrays=arrays, record=ocp.args.JsonSave(record))
        if time.monotonic() - self._written_at >= SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._unwritten is None:
            return
        (number, items), self._unwritten = self._unwritten, None
        try:
            self._manager.save(number, args=items)
        except Exception as error:  # orbax and its storage layer raise many kinds, bare Exception among them
            raise OSError(
                f"Cannot write a checkpoint in {self.directory} ({_cause(error)}). "
                "Any earlier one is intact: make room, and resume."
            ) from error
        self._written_at = time.monotonic()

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
    """The system's own words if the storage layer has buried them, or else the start of the message."""
    buried = re.search(r"OS error \d+: ([^\]\n]+)", str(error))
    return buried[1] if buried else str(error).strip().partition("\n")[0][:200]
