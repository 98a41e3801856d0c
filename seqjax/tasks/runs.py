"""The folder that holds a run."""

import dataclasses
import hashlib
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import seqjax
from seqjax.data import read_text, replacing
from seqjax.tasks.curves import Measures, draw_curves
from seqjax.tasks.options import RunOptions
from seqjax.tasks.terminal import note
from seqjax.train import Hosts

SETTINGS, METRICS, CURVES = "settings.json", "metrics.json", "curves.png"
VERSION = 2  # of what a run's checkpoints hold. Settings without one are of version 1.


class Run:
    """The folder of one run. It is new or empty, unless the run is resumed with the same seed and data.

    Of several processes, only the first has the real folder. The others write to a temporary one.
    """

    def __init__(self, task: str, options: RunOptions, data: object, *, temporary: bool = False) -> None:
        """`data`, any JSON value, is what the run learns from: only a digest of it is kept."""
        self._options, self._began = options, time.perf_counter()
        self._histories: dict[str, seqjax.train.History] = {}
        self._metrics: dict[str, Any] = {"test": None, "seconds": None}
        self._mesh, hosts = _mesh(options.mesh), Hosts.all()
        digest = hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]
        settings = {"task": task, **{name: getattr(options, name) for name in options.RECIPE}, "data": digest}
        if hosts.index or temporary:
            self._scratch = tempfile.TemporaryDirectory()
            self.path = Path(self._scratch.name)
        self.version = VERSION if temporary else hosts.first(lambda: self._open(task, options, settings))

    def _open(self, task: str, options: RunOptions, settings: dict[str, Any]) -> int:
        """Make the folder or return to it, and give its version."""
        version = VERSION
        self.path = options.out or _new_folder(task)
        self.path.mkdir(parents=True, exist_ok=True)
        if options.resume and (self.path / SETTINGS).exists():
            before = self._earlier_settings()
            self._check_unchanged(before, settings)
            version = before.get("version", 1)
        elif any(not path.name.endswith(".partial") for path in self.path.iterdir()):
            fix = "Choose another"
            if (self.path / SETTINGS).exists():
                fix += ", or add --resume to continue its run"
            raise FileExistsError(f"--out must be a new or empty folder, but {self.path} holds files. {fix}.")
        else:
            self._write(SETTINGS, settings | {"version": VERSION})
        note(f"Writing to {self.path}")
        return version

    def fit(
        self,
        name: str,
        model: Any,
        settings: Mapping[str, Any],
        *args: Any,
        maximize: bool = True,
        finished: Callable[[Any], Any] = lambda model: model,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """`fit` with checkpoints, saving `finished(best so far)` as `<name>.npz`. Curves need validation."""

        def save(best: Any) -> None:
            seqjax.train.save_model(self.path / f"{name}.npz", finished(best), settings)

        directory, resume = self.path / "checkpoints" / name, self._options.resume
        history = seqjax.train.fit(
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
        if not history.validation:
            return {"history": dataclasses.asdict(history)}
        self._histories[name] = history
        return {"validation": history.validation[history.best_epoch], "history": dataclasses.asdict(history)}

    def choose(self, results: Mapping[str, Any], *, maximize: bool = False, **metrics: Any) -> str:
        """Keep the model with the best `"validation"` score, record its figures, and give its name."""
        chosen = (max if maximize else min)(results, key=lambda name: results[name]["validation"])
        self.keep(chosen)
        headline = {split: results[chosen][split] for split in ("test", "validation")}
        self.record(**headline, chosen=chosen, **metrics, **results)
        return chosen

    def keep(self, name: str) -> None:
        """Make `<name>.npz` the run's `model.npz`."""
        with replacing(self.path / "model.npz") as file:
            file.write((self.path / f"{name}.npz").read_bytes())

    def record(self, **metrics: object) -> None:
        """Add to `metrics.json`, whose `"test"` is the headline figure."""
        self._metrics |= metrics | {"seconds": round(time.perf_counter() - self._began, 1)}
        self._write(METRICS, self._metrics)

    def finish(self, measures: Measures) -> None:
        """Record the time taken, and draw the learning curves."""
        self.record()
        if self._histories:
            with replacing(self.path / CURVES) as file:
                draw_curves(self._histories, measures, file)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with replacing(self.path / name) as file:
            file.write(
                json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
            )

    def _earlier_settings(self) -> dict[str, Any]:
        try:
            return dict(json.loads(read_text(self.path / SETTINGS)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.path / SETTINGS} is damaged ({error}). Choose another --out.") from error

    def _check_unchanged(self, before: dict[str, Any], settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if (earlier := before.get(name, getattr(type(self._options), name, None))) != value:
                raise ValueError(
                    f"--resume needs the same {name} as the run in {self.path}, which had "
                    f"{earlier}, got {value}. Repeat its command, or choose another --out."
                )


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
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder
