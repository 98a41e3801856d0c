"""The latest state of a training run, kept by orbax. The one before goes only when the next is complete."""

from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from seqjax.train.arrays import from_arrays, to_arrays


class Checkpoints:
    """A folder of checkpoints, each a pytree of arrays and a JSON record."""

    def __init__(self, directory: str | Path, *, resume: bool) -> None:
        self.directory = Path(directory).absolute()
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        self._manager = ocp.CheckpointManager(self.directory, options=options)
        self.exist = self._manager.latest_step() is not None
        if self.exist and not resume:
            raise FileExistsError(
                f"{directory} already holds a checkpoint. Pass resume=True to continue, or another directory."
            )

    def save(self, number: int, tree: Any, record: dict[str, Any]) -> None:
        arrays = to_arrays(tree)
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(record))
        self._manager.save(number, args=items)

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]]:
        items = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(to_arrays(like)), record=ocp.args.JsonRestore()
        )
        try:
            restored = self._manager.restore(self._manager.latest_step(), args=items)
            return from_arrays(restored["arrays"], like), restored["record"]
        except Exception as error:  # orbax and its storage layer raise many kinds, bare Exception among them
            raise ValueError(
                f"The checkpoint in {self.directory} is damaged, or is of another model or optimiser "
                f"({str(error).strip().splitlines()[0][:200]}). Use the same ones, or start elsewhere."
            ) from error
