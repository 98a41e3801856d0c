"""What the tasks share: their common options, and the folder that holds a run."""

import dataclasses
import hashlib
import itertools
import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax

import seqjax
from seqjax.data import read_text, replacing
from seqjax.tasks.curves import draw_curves
from seqjax.tasks.terminal import note
from seqjax.train.hosts import Hosts

SETTINGS, METRICS, CURVES = "settings.json", "metrics.json", "curves.png"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    out: Path | None = None
    """A new or empty folder for the results. By default a new one under runs/."""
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
        if self.resume and self.out is None:
            raise ValueError("--resume needs the run to continue. Add --out with its folder.")
        if isinstance(self.mesh, int) and self.processes is not None:
            raise ValueError(f"--processes uses every host's devices, got --mesh {self.mesh}. Leave it out.")
        if len({isinstance(self.processes, int), self.process is not None, self.coordinator is not None}) > 1:
            raise ValueError("Give all of --processes N, --process and --coordinator, or --processes auto.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions(RunOptions):
    preset: Literal["quick", "best"] = "quick"
    """best trains a larger model for longer: up to 10 minutes on two cores."""
    cell: Literal["tanh", "gru", "lstm"] | None = None
    """The recurrent cell. By default the task's own choice, or all three where it compares them."""

    RECIPE: ClassVar[tuple[str, ...]] = (*RunOptions.RECIPE, "preset", "cell")


class Run:
    """The folder of one run. It is new or empty, unless the run is resumed with the same seed and data.

    Of several processes, only the first has the real folder. The others write to one that is thrown away.
    """

    def __init__(self, task: str, options: RunOptions, data: Any) -> None:
        """`data`, any JSON value, is what the run learns from: only a digest of it is kept."""
        self._options, self._began = options, time.perf_counter()
        self._histories: dict[str, seqjax.train.History] = {}
        self._mesh, hosts = _mesh(options.mesh), Hosts.all()
        digest = hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]
        settings = {"task": task, **{name: getattr(options, name) for name in options.RECIPE}, "data": digest}
        if hosts.index:
            self._scratch = tempfile.TemporaryDirectory()
            self.path = Path(self._scratch.name)
        hosts.first(lambda: self._open(task, options, settings))

    def _open(self, task: str, options: RunOptions, settings: dict[str, Any]) -> None:
        self.path = options.out or _new_folder(task)
        self.path.mkdir(parents=True, exist_ok=True)
        if options.resume and (self.path / SETTINGS).exists():
            self._check_unchanged(settings)
        elif any(not path.name.endswith(".partial") for path in self.path.iterdir()):
            fix = "Choose another"
            if (self.path / SETTINGS).exists():
                fix += ", or add --resume to continue its run"
            raise FileExistsError(f"--out must be a new or empty folder, but {self.path} holds files. {fix}.")
        else:
            self._write(SETTINGS, settings)
        note(f"Writing to {self.path}")

    def fit(
        self,
        name: str,
        model: Any,
        settings: Mapping[str, Any],
        *args: Any,
        maximize: bool = True,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """`fit` with validation and checkpoints, saving the best model so far as `<name>.npz`."""

        def save(best: Any) -> None:
            seqjax.train.save_model(self.path / f"{name}.npz", best, settings)

        directory, resume = self.path / "checkpoints" / name, self._options.resume
        history = self._histories[name] = seqjax.train.fit(
            model,
            *args,
            maximize=maximize,
            seed=self._options.seed,
            on_best=save,
            directory=directory,
            resume=resume,
            progress=name,
            mesh=self._mesh,
            whole_batches=True,  # a task's batches follow from its data and seed, so every process has them
            **kwargs,
        )
        save(model)  # a resumed run may have had no better epoch left
        return {"validation": history.validation[history.best_epoch], "history": dataclasses.asdict(history)}

    def finish(self, *, test: float | None, **metrics: Any) -> None:
        """Write `metrics.json`, whose `"test"` is the headline figure, and the learning curves."""
        self._write(
            METRICS, {"test": test, "seconds": round(time.perf_counter() - self._began, 1), **metrics}
        )
        if self._histories:
            with replacing(self.path / CURVES) as file:
                draw_curves(self._histories, file)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with replacing(self.path / name) as file:
            file.write(json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n")

    def _check_unchanged(self, settings: dict[str, Any]) -> None:
        try:
            before = dict(json.loads(read_text(self.path / SETTINGS)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.path / SETTINGS} is damaged ({error}). Choose another --out.") from error
        for name, value in settings.items():
            if (earlier := before.get(name, getattr(type(self._options), name, None))) != value:
                raise ValueError(
                    f"--resume needs the same {name} as the run in {self.path}, which had "
                    f"{earlier}, got {value}. Repeat its command, or choose another --out."
                )


def saved_model(path: Path, name: str) -> Path:
    """The file that `--model` means: itself, or the model `name` in a run's folder."""
    return path / f"{name}.npz" if path.is_dir() else path


def _mesh(size: int | str | None) -> jax.sharding.Mesh | None:
    if size is None and jax.process_count() == 1:
        return None
    count = size if isinstance(size, int) else jax.device_count()
    if not 1 <= count <= jax.device_count():
        raise ValueError(
            f"--mesh must be from 1 to the {jax.device_count()} devices that JAX sees, got {count}. "
            "To simulate more on a CPU, set JAX_NUM_CPU_DEVICES."
        )
    return jax.sharding.Mesh(jax.devices()[:count], ("data",))


def _new_folder(task: str) -> Path:
    stem = f"{task}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder
