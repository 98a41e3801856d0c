"""What `fit` refuses before it starts."""

import math
from collections.abc import Iterator, Mapping
from typing import Any


def check_batches(batches: Any, epochs: int) -> None:
    if isinstance(batches, Mapping) or hasattr(batches, "shape"):
        raise TypeError(f"batches must be a list of batches, got one {type(batches).__name__}. Pass [batch].")
    if isinstance(batches, Iterator) and epochs > 1:
        raise TypeError(
            f"batches must last {epochs} epochs, got a {type(batches).__name__}, which one epoch uses up. "
            "Pass a list, or a function from the epoch to its batches."
        )


def check_regularisers(weight_noise: float, average: float | None) -> None:
    if not 0 <= weight_noise < math.inf:
        raise ValueError(f"weight_noise is a standard deviation, at least 0, got {weight_noise}.")
    if average is not None and not 0 <= average < 1:
        raise ValueError(f"average is a decay, at least 0 and below 1, got {average}. Try 0.999, or None.")


def check_options(
    epochs: int, clip_norm: float | None, patience: int | None, validate: Any, directory: Any, resume: bool
) -> None:
    for name, value in {"epochs": epochs, "clip_norm": clip_norm, "patience": patience}.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, got {value}.")
    if patience is not None and validate is None:
        raise ValueError(f"patience={patience} needs a score to watch, got validate=None. Pass validate.")
    if resume and directory is None:
        raise ValueError("resume=True needs the checkpoints, got directory=None. Pass the run's directory.")
