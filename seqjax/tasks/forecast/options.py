"""The options of `seqjax forecast`."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from seqjax.tasks.options import TaskOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Learn from a table of time series, and write OUT/forecast.csv. It needs the extra [tables]."""

    data: Path | None = None
    """A CSV or Parquet table, plain or gzipped, with a row for each time of each series."""
    horizon: int | None = None
    """How many steps to forecast. With --model, by default as many as it learnt."""
    time: str | None = None
    """The column of dates or numbers. By default the first that holds dates."""
    target: tuple[str, ...] = ()
    """The columns to forecast. By default all numeric ones."""
    id: str | None = None
    """The column that tells many series apart."""
    split: tuple[int, int, int] | None = None
    """The rows for training, validation and the test, in time order; with --id, the distinct times.
    By default 70, 10 and 20%, and after the test the model learns from all rows."""
    season: int | None = None
    """The steps in a cycle, or 1 for none. By default it follows from the dates or the training rows."""
    coverage: int = 80
    """The percentage of values that the intervals should hold."""
    date_format: str | None = None
    """As for strptime, where the dates do not show it."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the numbers do not show it."""

    RECIPE: ClassVar[tuple[str, ...]] = (*TaskOptions.RECIPE, "season", "coverage")
    SOURCES: ClassVar[tuple[str, ...]] = ()  # --model takes --data too

    def check(self) -> None:
        super().check()
        if not self.model and (self.data is None or self.horizon is None):
            raise ValueError("Give --data FILE and --horizon STEPS, or --model and --data. See --help.")
        if self.model and (self.split or not (self.data or self.onnx)):
            raise ValueError("--model forecasts a table without training. Give --data FILE, and no --split.")
        for name in "horizon", "season":
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"--{name} must be at least 1, got {value}.")
        if not 10 <= self.coverage <= 99:
            raise ValueError(f"--coverage must be a percentage from 10 to 99, got {self.coverage}.")
        if self.split and (min(self.split[:2]) < 1 or self.split[2] < 0):
            raise ValueError(f"--split needs rows for training and for validation, got {self.split}.")
