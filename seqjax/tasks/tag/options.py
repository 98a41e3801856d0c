"""The options of `seqjax tag`."""

import dataclasses
from pathlib import Path
from typing import ClassVar

from seqjax.tasks.options import TaskOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train a word and character BiLSTM to tag parts of speech, and write OUT/test.conllu with its UPOS."""

    data: str | None = None
    """A named data set, in place of your own files: ud-english-ewt or ud-korean-gsd."""
    train: Path | None = None
    """The CoNLL-U file to learn from, plain or gzipped."""
    dev: Path | None = None
    """The file that chooses the best epoch. By default a tenth of --train is set aside."""
    test: Path | None = None
    """The file to tag. It needs no labels."""
    crf: bool = False
    """Choose a sentence's tags together, with a linear-chain CRF."""

    RECIPE: ClassVar[tuple[str, ...]] = (*TaskOptions.RECIPE, "crf")
    SOURCES: ClassVar[tuple[str, ...]] = ("data", "train", "model")

    def check(self) -> None:
        super().check()
        if self.model and (self.dev or not (self.test or self.onnx)):
            raise ValueError("--model tags a file without training. Give --test FILE, and no --dev.")
