"""What a run has done: its finished epochs, and the batches of the present one."""

import dataclasses
import math


@dataclasses.dataclass
class History:
    """What happened in each epoch. Epochs are counted from 0, so `validation[best_epoch]` is the best."""

    loss: list[float] = dataclasses.field(default_factory=list)  # the mean over the epoch's batches
    validation: list[float] = dataclasses.field(default_factory=list)
    best_epoch: int = -1  # the epoch whose state the model keeps; without validation, the last

    def is_best(self, score: float | None, maximize: bool) -> bool:
        """Whether one more epoch with this score would be the best so far."""
        if score is None or self.best_epoch < 0:
            return True
        best = self.validation[self.best_epoch]
        return score > best if maximize else score < best

    def record(self, loss: float, score: float | None, maximize: bool) -> None:
        """Add an epoch."""
        if self.is_best(score, maximize):
            self.best_epoch = len(self.loss)
        self.loss.append(loss)
        if score is not None:
            self.validation.append(score)

    def stalled(self, patience: int | None) -> bool:
        return patience is not None and len(self.loss) - 1 - self.best_epoch >= patience


@dataclasses.dataclass
class Tally:
    """The batches of the present epoch so far."""

    batches: int = 0
    skipped: int = 0  # those that the optimiser rejected, whose losses do not count
    total_loss: float = 0.0

    def add(self, loss: float, is_skipped: bool) -> None:
        self.batches += 1
        if is_skipped:
            self.skipped += 1
        else:
            self.total_loss += loss

    def mean_loss(self) -> float:
        counted = self.batches - self.skipped
        return self.total_loss / counted if counted else math.nan
