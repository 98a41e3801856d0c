"""The options of `seqjax music`."""

import dataclasses
from typing import ClassVar

from seqjax.tasks.options import TaskOptions

LONGEST_SAMPLE = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train recurrent networks to predict the next notes, and write a sample to OUT/sample.mid."""

    data: str | None = None
    """jsb, nottingham, musedata, piano-midi, or a folder of MIDI files."""
    steps_per_beat: int = 2
    """The time grid for your own MIDI files: 2 is eighth notes."""
    fraction: float = 1.0
    """The share of the training pieces to learn from."""
    length: int = 128
    """The number of steps to sample."""

    RECIPE: ClassVar[tuple[str, ...]] = (*TaskOptions.RECIPE, "steps_per_beat", "fraction")

    def check(self) -> None:
        super().check()
        if not (0 < self.fraction <= 1 and 0 < self.length <= LONGEST_SAMPLE):
            raise ValueError(
                f"--fraction must be above 0 and at most 1, and --length from 1 to {LONGEST_SAMPLE}; "
                f"got {self.fraction} and {self.length}."
            )
