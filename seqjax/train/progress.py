"""Training progress on standard error: a live bar on a terminal, and a line an epoch in a log."""

import importlib.util
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Any

import rich.console
import rich.progress


class Progress:
    """Shows the progress of `epochs` epochs, under `title` if that is a string and not at all if False."""

    def __init__(self, title: bool | str, epochs: int) -> None:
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

    def track(self, batches: Iterable[Any], epoch: int) -> Iterator[Any]:
        """Pass an epoch's batches on, moving the bar with each if their number is known."""
        total = length_hint(batches)
        for index, batch in enumerate(batches):
            if self._live and total:
                self._bar.update(self._task, completed=epoch + index / total)
            yield batch

    def report(self, epoch: int, loss: float, score: float | None) -> None:
        line = f"{self._title}: epoch {epoch + 1}/{self._epochs}, loss {loss:.4f}"
        if score is not None:
            line += f", validation {score:.4f}"
        self._bar.update(self._task, completed=epoch + 1, description=line)
        if not self._live:
            self._console.print(line, soft_wrap=True)
