"""The options of `seqjax speech`."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

import tyro

from seqjax.tasks.sounds import SoundOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(SoundOptions):
    """Train a log-mel BiLSTM with CTC to transcribe speech. Transcripts are in .txt files or a manifest."""

    files: tyro.conf.Positional[tuple[Path, ...]] = ()
    """Sound files, or folders or manifests of them, to transcribe with --model."""
    units: Literal["characters", "words"] = "characters"
    """What the model writes, and its errors are counted in. Words suit a small vocabulary."""
    hold_out: str | None = None
    """A speaker to leave out of training and validation, and to test on: a sub-folder, or a manifest's."""

    RECIPE: ClassVar[tuple[str, ...]] = (*SoundOptions.RECIPE, "units", "hold_out")

    def check(self) -> None:
        super().check()
        if bool(self.model) != bool(self.files) and not (self.model and self.onnx):
            raise ValueError("Train with --data and no FILE, or transcribe with --model DIR FILE...")
        if self.data == "fsdd" and self.units == "words":
            raise ValueError("The transcripts of fsdd have one character for each digit. Leave out --units.")
