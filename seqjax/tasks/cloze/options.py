"""The options of `seqjax cloze`."""

import dataclasses
from pathlib import Path

import tyro

from seqjax.tasks.cloze.model import BLANK
from seqjax.tasks.options import RunOptions

LONGEST_FILL = 2_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """Train a forward and a bidirectional LSTM to fill in masked characters, and compare them."""

    file: tyro.conf.Positional[Path | None] = None
    """A UTF-8 text in any language, plain or gzipped. By default the English help that ships with Python."""
    fill: str | None = None
    """Your own sentence to fill in. Each _ stands for one character."""

    def check(self) -> None:
        super().check()
        if self.fill is not None and (BLANK not in self.fill or len(self.fill) > LONGEST_FILL):
            raise ValueError(
                f"--fill takes up to {LONGEST_FILL} characters with a {BLANK} for each blank, "
                f"got {len(self.fill)} with {self.fill.count(BLANK)} blanks."
            )
        if self.model and (self.file or not (self.fill or self.onnx)):
            raise ValueError('--model fills a sentence without training. Give --fill "...", and no FILE.')
