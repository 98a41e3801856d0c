"""The options of `seqjax text`."""

import dataclasses
import math
from typing import Literal

from seqjax.tasks.options import TaskOptions

LONGEST_SAMPLE = 100_000
Cell = Literal[
    "tanh", "gru", "lstm", "slstm", "mlstm", "mamba", "mamba2", "gla", "gated-deltanet", "rwkv7", "rglru"
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train models to predict a text's next character, compare them, and sample from the best."""

    cell: Cell | None = None  # type: ignore[assignment]
    """Train only this cell. By default tanh, gru and lstm are compared."""
    data: str | None = None
    """tinyshakespeare, or a UTF-8 file in any language, plain or gzipped."""
    prompt: str = ""
    """The text that the sample continues."""
    length: int = 400
    """The number of characters to sample."""
    temperature: float = 0.8
    """Below 1 the sample is safer, and above 1 wilder."""

    def check(self) -> None:
        super().check()
        if not (0 < self.length <= LONGEST_SAMPLE and 0 <= self.temperature < math.inf):
            raise ValueError(
                f"--length must be from 1 to {LONGEST_SAMPLE}, and --temperature at least 0; "
                f"got {self.length} and {self.temperature}."
            )
