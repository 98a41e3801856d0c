"""What `fit` refuses before it starts."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from seqjax.train.epochs import Steps


def check_batches(batches: Any, epochs: int | Steps) -> None:
    if isinstance(batches, Mapping) or hasattr(batches, "shape"):
        raise TypeError(f"batches must be a list of batches, got one {type(batches).__name__}. Pass [batch].")
    if isinstance(batches, Iterator) and not isinstance(epochs, Steps) and epochs > 1:
        raise TypeError(
            f"batches must last {epochs} epochs, got a {type(batches).__name__}, which one epoch uses up. "
            "Pass a list, a loader, or a function from the epoch to its batches; or, for an endless stream, "
            "`epochs=seqjax.train.Steps(total)`."
        )


def check_checkpoints_are_possible(epochs: int | Steps, carry: bool, directory: Any, hosts: int) -> None:
    if isinstance(epochs, Steps) and carry and directory is not None and hosts > 1:
        raise ValueError(
            f"A checkpoint cannot hold a carry that {hosts} processes share, and with Steps the carry "
            "outlives each epoch. Count whole epochs instead."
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
