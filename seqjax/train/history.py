"""What a run has done: its finished epochs, and the batches of the present one."""

import dataclasses
import math
from typing import NamedTuple

from seqjax.train.metrics import Metrics


class Summary(NamedTuple):
    """The figures of one epoch."""

    loss: float
    metrics: Metrics
    score: float | None
    validation_metrics: Metrics


@dataclasses.dataclass
class History:
    """What happened in each epoch. Epochs are counted from 0, so `validation[best_epoch]` is the best."""

    loss: list[float] = dataclasses.field(default_factory=list)  # the mean over the epoch's batches
    validation: list[float] = dataclasses.field(default_factory=list)
    best_epoch: int = -1  # the epoch whose state the model keeps; without validation, the last
    # By name and epoch, and NaN in an epoch that lacks one. Those of the loss are means over the batches.
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    validation_metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def is_best(self, score: float | None, maximize: bool) -> bool:
        """Whether one more epoch with this score would be the best so far."""
        if score is None or self.best_epoch < 0:
            return True
        best = self.validation[self.best_epoch]
        return score > best if maximize else score < best

    def record(self, epoch: Summary, maximize: bool) -> None:
        """Add an epoch."""
        if self.is_best(epoch.score, maximize):
            self.best_epoch = len(self.loss)
        self._extend(self.metrics, epoch.metrics)
        self._extend(self.validation_metrics, epoch.validation_metrics)
        self.loss.append(epoch.loss)
        if epoch.score is not None:
            self.validation.append(epoch.score)

    def stalled(self, patience: int | None) -> bool:
        return patience is not None and len(self.loss) - 1 - self.best_epoch >= patience

    def _extend(self, series: dict[str, list[float]], metrics: Metrics) -> None:
        for name in [*(series | metrics)]:
            series.setdefault(name, [math.nan] * len(self.loss)).append(metrics.get(name, math.nan))


@dataclasses.dataclass
class Tally:
    """The batches of the present epoch so far."""

    batches: int = 0
    skipped: int = 0  # those that the optimiser rejected, whose losses and metrics do not count
    total_loss: float = 0.0
    totals: Metrics = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # of the batches that had each metric

    def add(self, loss: float, metrics: Metrics, is_skipped: bool) -> None:
        self.batches += 1
        if is_skipped:
            self.skipped += 1
            return
        self.total_loss += loss
        for name, value in metrics.items():
            self.totals[name] = self.totals.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def mean_loss(self) -> float:
        counted = self.batches - self.skipped
        return self.total_loss / counted if counted else math.nan

    def mean_metrics(self) -> Metrics:
        return {name: total / self.counts[name] for name, total in self.totals.items()}
