"""The options of `seqjax protein`."""

import dataclasses
import re
from pathlib import Path
from typing import ClassVar

from seqjax.tasks.options import TaskOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train window, forward, delayed and bidirectional networks to tell helix, sheet and coil apart."""

    data: str | None = None
    """qian-sejnowski, in place of your own files."""
    train: Path | None = None
    """The proteins to learn from, with their structures: FASTA, a table, or a residue on each line."""
    test: Path | None = None
    """The proteins to score the models on or, if they have no structures, to predict."""
    sequence: str | None = None
    """A chain to predict the structure of, in one-letter codes."""

    SOURCES: ClassVar[tuple[str, ...]] = ("data", "train", "model")

    def check(self) -> None:
        super().check()
        if self.data not in (None, "qian-sejnowski"):
            raise ValueError(
                f"--data must be qian-sejnowski, got {self.data}. Give your own file as --train."
            )
        if self.model and not (self.test or self.onnx or (self.sequence or "").strip()):
            raise ValueError("--model predicts without training. Give --test FILE or --sequence LETTERS.")
        if other := re.search(r"[^A-Za-z\s]", self.sequence or ""):
            raise ValueError(f"--sequence takes one letter for each amino acid, got {other[0]!r}. Remove it.")
