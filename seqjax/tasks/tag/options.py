"""The options of `seqjax tag`."""

import dataclasses
from pathlib import Path
from typing import ClassVar

from seqjax.tasks.options import TaskOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train a word and character BiLSTM to tag parts of speech or to find entities, and tag a file."""

    data: str | None = None
    """A named data set, in place of your own files: ud-english-ewt, ud-korean-gsd or wnut17."""
    train: Path | None = None
    """The file to learn from: CoNLL-U, or a word and its tag on each line. BIO and BIOES mark entities."""
    dev: Path | None = None
    """The file that chooses the best epoch. By default a tenth of --train is set aside."""
    test: Path | None = None
    """The file to tag. It needs no labels. With --model it may be plain text, one sentence a line."""
    vectors: Path | None = None
    """Pretrained word vectors, as a text file of GloVe, word2vec or fastText."""
    crf: bool = False
    """Choose a sentence's tags together, with a linear-chain CRF. Entities always get one."""

    RECIPE: ClassVar[tuple[str, ...]] = (*TaskOptions.RECIPE, "crf")
    SOURCES: ClassVar[tuple[str, ...]] = ("data", "train", "model")

    def check(self) -> None:
        super().check()
        if self.model and self.vectors:
            raise ValueError(
                "--model does not train, and holds its own vectors, but got --vectors. Leave it out."
            )
        if self.model and (self.dev or not (self.test or self.onnx)):
            raise ValueError("--model tags a file without training. Give --test FILE, and no --dev.")
