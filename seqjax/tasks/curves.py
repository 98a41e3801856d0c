"""Learning curves."""

from collections.abc import Mapping
from typing import BinaryIO

from seqjax.train import History


def draw_curves(histories: Mapping[str, History], file: BinaryIO) -> None:
    """Write a PNG of each model's training loss and validation score, with a dot on the epoch it keeps."""
    from matplotlib.figure import Figure  # slow to import, and needed only at the end

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, history in histories.items():
        epochs = range(1, len(history.loss) + 1)
        left.plot(epochs, history.loss, label=name)
        right.plot(epochs, history.validation, marker="o", markevery=[history.best_epoch])
    for axes, label in ((left, "training loss"), (right, "validation score")):
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True)
    left.legend()
    figure.savefig(file, format="png")
