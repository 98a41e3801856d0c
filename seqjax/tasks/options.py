"""The options that the tasks share, and the files that they name."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from seqjax.data import DATASETS, dataset_files
from seqjax.extras import require
from seqjax.tasks.terminal import note


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    out: Path | None = None
    """A new or empty folder for the results. By default a new one under runs/."""
    model: Path | None = None
    """An earlier run's folder, or one of its .npz models: use it, without training."""
    onnx: Path | None = None
    """A .onnx file to export the model to, for onnxruntime and others. It needs the extra [export]."""
    resume: bool = False
    """Continue the run in --out from its last checkpoint. Repeat its other options."""
    seed: int = 0
    """Seeds the initial weights, the batches and dropout."""
    epochs: int | None = None
    """How long to train. By default it follows from the size of the data."""
    mesh: int | Literal["all"] | None = None
    """Share each batch among this many devices. By default one trains, or all with --processes."""
    processes: int | Literal["auto"] | None = None
    """Train on several hosts, with this command on each. auto asks the TPU slice, Slurm or Open MPI."""
    process: int | None = None
    """This host's number, from 0. Process 0 alone prints, and writes --out."""
    coordinator: str | None = None
    """ADDRESS:PORT of process 0, on a network that you trust."""

    RECIPE: ClassVar[tuple[str, ...]] = ("seed", "epochs")  # the options that --resume must repeat

    def check(self) -> None:
        if not 0 <= self.seed < 2**31:
            raise ValueError(f"--seed must be from 0 to {2**31 - 1}, got {self.seed}.")
        if self.epochs is not None and self.epochs < 1:
            raise ValueError(f"--epochs must be at least 1, got {self.epochs}.")
        if self.onnx is not None:
            self._check_onnx(self.onnx)
        if self.resume and self.out is None:
            raise ValueError("--resume needs the run to continue. Add --out with its folder.")
        if isinstance(self.mesh, int) and self.processes is not None:
            raise ValueError(f"--processes uses every host's devices, got --mesh {self.mesh}. Leave it out.")
        if len({isinstance(self.processes, int), self.process is not None, self.coordinator is not None}) > 1:
            raise ValueError("Give all of --processes N, --process and --coordinator, or --processes auto.")
        for name in (*self.RECIPE, "resume", "mesh", "processes"):
            if self.model and name != "seed" and getattr(self, name) != getattr(type(self), name):
                raise ValueError(
                    f"--model does not train, but got --{name.replace('_', '-')}. Leave that out. "
                    "To use another of a run's models, give its .npz file."
                )

    def _check_onnx(self, path: Path) -> None:
        """Before training, not after it."""
        has_folder = path.parent.is_dir() or path.parent == self.out
        if path.suffix != ".onnx" or path.is_dir() or not has_folder:
            raise ValueError(
                f"--onnx must name a .onnx file in --out or in a folder that exists, got {path}."
            )
        require("jax2onnx", extra="export")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions(RunOptions):
    preset: Literal["quick", "best"] = "quick"
    """best trains more, or larger, or for longer: on named data, up to 10 minutes on two Zen 5 cores."""
    cell: Literal["tanh", "gru", "lstm"] | None = None
    """The recurrent cell. By default the task's own choice, or all three where it compares them."""

    RECIPE: ClassVar[tuple[str, ...]] = (*RunOptions.RECIPE, "preset", "cell")
    SOURCES: ClassVar[tuple[str, ...]] = ("data", "model")  # exactly one of these is given

    def check(self) -> None:
        super().check()
        given = [name for name in self.SOURCES if getattr(self, name)]
        if self.SOURCES and len(given) != 1:
            got = " and ".join(f"--{name}" for name in given) or "none"
            raise ValueError(f"Give exactly one of --{', --'.join(self.SOURCES)}; got {got}. See --help.")


def named_files(name: str) -> dict[str, Path]:
    """The files of a named data set, whose authors are credited."""
    files = dataset_files(name)
    credit(name)
    return files


def credit(name: str | None) -> None:
    """Say whose work a named data set is, if one is named."""
    if name:
        note(DATASETS[name].credit)


def saved_model(path: Path, name: str = "model") -> Path:
    """The file that `--model` means: itself, or in a run's folder the model `name` or else the only one."""
    if not path.is_dir():
        return path
    models = sorted(path.glob(f"{name}.npz")) or sorted(path.glob("[!.]*.npz"))
    if len(models) != 1:
        found = ", ".join(model.name for model in models) or "no .npz file"
        raise ValueError(
            f"{path}: expected a finished run's {name}.npz, got {found:.200}. Give --model a model's file."
        )
    return models[0]
