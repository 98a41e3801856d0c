"""The recipes of `seqjax music`."""

import math
from typing import Any

import numpy as np

from seqjax.tasks.music.options import Options
from seqjax.tasks.next_step import Recipe

CHUNG_SIZES = {"tanh": 100, "gru": 46, "lstm": 36}  # about 20,000 parameters each
CHORALE_STEPS = 14_000  # the size of the training set that the recipes are scaled from
BEST_FOR_LITTLE = {
    "hidden_size": 256,
    "interval_size": 32,
    "note_dropout": 0.2,
    "drop_connect": 0.75,
    "output_dropout": 0.5,
}
BEST_FOR_MUCH = {"hidden_size": 512, "drop_connect": 0.55, "output_dropout": 0.25}


def cells_to_compare(options: Options) -> list[str]:
    if options.cell:
        return [options.cell]
    return ["lstm"] if options.preset == "best" else list(CHUNG_SIZES)


def recipe_for(cell: str, options: Options, steps: int) -> Recipe:
    """Less music gets more noise, shorter windows and more epochs."""
    scarcity = min(CHORALE_STEPS / steps, 16) ** 0.5
    is_little = steps < 2 * CHORALE_STEPS
    layout: dict[str, Any] = {"rows": 8, "width": 32 if is_little else 64}
    if options.preset == "best":
        model, layout["rows"] = (BEST_FOR_LITTLE, 8) if is_little else (BEST_FOR_MUCH, 16)
        epochs = options.epochs or math.ceil(min(120 * scarcity, 450 * scarcity**2))
        return Recipe(
            model=model, **layout, epochs=epochs, learning_rate=4e-3, weight_decay=0.1, average=0.998
        )
    gentleness = 0.5 if cell == "tanh" else 1
    return Recipe(
        model={"hidden_size": CHUNG_SIZES[cell], "chung": True},
        **layout,
        epochs=options.epochs or math.ceil(np.clip(45, 40 * scarcity, 1_000 * scarcity**2)),
        learning_rate=1e-2 * gentleness,
        weight_decay=0.1 * scarcity,
        weight_noise=min(0.15 * scarcity, 0.2) * gentleness,
    )
