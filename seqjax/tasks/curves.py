"""Learning curves."""

from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from seqjax.train import History


class Measures(NamedTuple):
    """What a task's training loss and validation score are, in words for an axis."""

    loss: str
    score: str


def draw_curves(histories: Mapping[str, History], measures: Measures, file: BinaryIO) -> None:
    """Write a PNG of each model's training loss and validation score, with a dot on the epoch it keeps."""
    from matplotlib.figure import Figure  # slow to import, and needed only at the end

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, history in histories.items():
        epochs = range(1, len(history.loss) + 1)
        left.plot(epochs, history.loss, label=name)
        right.plot(epochs, history.validation, marker="o", markevery=[history.best_epoch])
    for axes, title, label in ((left, "Training", measures.loss), (right, "Validation", measures.score)):
        axes.set(title=title, xlabel="epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True)
    left.legend()
    figure.savefig(file, format="png")
