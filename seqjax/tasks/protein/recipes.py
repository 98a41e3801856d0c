"""The sizes and training of `seqjax protein`, which follow from the amount of data."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

MUCH = 40_000  # residues, from which deeper networks pay
USUAL = 120_000  # residues; beyond this, four times as many get half the epochs
EPOCHS = {"quick": 16, "best": 24}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """`window` and `recurrent` hold a `Network`'s sizes, and `substitution` is for `substituted`."""

    window: Mapping[str, Any]
    recurrent: Mapping[str, Any]
    epochs: int
    learning_rate: float
    weight_decay: float
    substitution: float = 0.0
    average: float | None = None
    drops_copies: bool = False


FOR_LITTLE = Recipe(
    window={"embedding_size": 32, "hidden_size": 256, "dropout": 0.5},
    recurrent={"embedding_size": 32, "hidden_size": 32, "dropout": 0.5},
    epochs=25,
    learning_rate=1e-2,
    weight_decay=0.2,
)


def recipe_for(residues: int, preset: str) -> Recipe:
    """The recipe for so many distinct training residues.

    >>> [recipe_for(residues, "quick").epochs for residues in (20_000, 100_000, 480_000)]
    [25, 16, 8]
    """
    if residues < MUCH:
        return FOR_LITTLE
    return Recipe(
        window={"embedding_size": 32, "hidden_size": 256, "dropout": 0.4},
        recurrent={
            "embedding_size": 32,
            "motif_size": 128,
            "hidden_size": 64,
            "num_layers": 2,
            "dropout": 0.4,
        },
        epochs=math.ceil(EPOCHS[preset] * min(1, USUAL / residues) ** 0.5),
        learning_rate=5e-3,
        weight_decay=0.15,
        substitution=0.1,
        average=0.998,
        drops_copies=True,
    )
