"""Training progress: a live bar on a terminal, a line an epoch in a log, and calls of the user's loggers."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import NamedTuple

import rich.console
import rich.progress

from seqjax.train.history import Summary
from seqjax.train.metrics import Metrics, prefixed

Logger = Callable[[int, Metrics], object]
Display = bool | str | Logger


class StepReport(NamedTuple):
    number: int  # from 1, over the whole run
    loss: float
    metrics: Metrics


class Progress:
    """Shows the progress of `epochs` epochs as each of `displays` asks: True, a title, or a logger."""

    def __init__(self, displays: Display | Sequence[Display], epochs: int) -> None:
        displays = displays if isinstance(displays, list | tuple) else [displays]  # type: ignore[list-item]
        self._loggers = [each for each in displays if callable(each)]
        title = next((each for each in displays if each and not callable(each)), False)
        self._title, self._epochs = title if isinstance(title, str) else "training", epochs
        self._console = rich.console.Console(stderr=True, quiet=not title, markup=False, highlight=False)
        has_widgets = self._console.is_jupyter and importlib.util.find_spec("ipywidgets")
        self._live = bool(title and (self._console.is_terminal or has_widgets))
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TimeElapsedColumn(),
            console=self._console,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(self._title, total=epochs)

    def __enter__(self) -> "Progress":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    def move_to(self, epochs: float) -> None:
        if self._live:
            self._bar.update(self._task, completed=epochs)

    def report_step(self, step: StepReport) -> None:
        for logger in self._loggers:
            logger(step.number, prefixed("train", step.metrics | {"loss": step.loss}))

    def report_epoch(self, epoch: int, steps: int, summary: Summary) -> None:
        figures = {"epoch": epoch + 1} | prefixed("epoch", summary.metrics | {"loss": summary.loss})
        line = f"{self._title}: epoch {epoch + 1}/{self._epochs}, loss {summary.loss:.4f}"
        line += _listed(summary.metrics)
        if summary.score is not None:
            figures |= prefixed("validation", summary.validation_metrics | {"score": summary.score})
            line += f", validation {summary.score:.4f}{_listed(summary.validation_metrics)}"
        self._bar.update(self._task, completed=epoch + 1, description=line)
        if not self._live:
            self._console.print(line, soft_wrap=True)
        for logger in self._loggers:
            logger(steps, dict(figures))


def _listed(metrics: Metrics) -> str:
    figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    return f" ({figures})" if metrics else ""
