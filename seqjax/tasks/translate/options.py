"""The options of `seqjax translate`."""

import dataclasses
from pathlib import Path
from typing import ClassVar

from seqjax.tasks.options import TaskOptions
from seqjax.tasks.translate.units import Units


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train an encoder and an attention decoder on pairs of texts, and write OUT/test.tsv."""

    train: Path | None = None
    """The file to learn from, plain or gzipped: a source, a tab and a target on each line."""
    dev: Path | None = None
    """The file that chooses the best epoch. By default a tenth of --train is set aside."""
    test: Path | None = None
    """The file to translate. It needs no targets."""
    source: Units = "words"
    """What a source is a sequence of. White space separates words."""
    target: Units = "words"
    """Likewise for a target. Phonemes with spaces between them are words."""
    beam_size: int = 5
    """How many translations the search keeps at a time. 1 is fastest."""

    RECIPE: ClassVar[tuple[str, ...]] = (*TaskOptions.RECIPE, "source", "target")
    SOURCES: ClassVar[tuple[str, ...]] = ("train", "model")

    def check(self) -> None:
        super().check()
        if not 1 <= self.beam_size <= 100:
            raise ValueError(f"--beam-size must be from 1 to 100, got {self.beam_size}.")
        if self.model and (self.dev or not (self.test or self.onnx)):
            raise ValueError("--model translates a file without training. Give --test FILE, and no --dev.")
