"""The named figures that may come with a loss or a validation score."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Metrics = dict[str, float]


def split_metrics(result: Any, source: str, figure: str) -> tuple[Any, dict[str, Any]]:
    """A scalar, or a pair of it and a dict of further scalars, as such a pair."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    scalar, metrics = result if is_pair else (result, {})
    if isinstance(scalar, tuple | list | Mapping):
        raise TypeError(
            f"{source} must give the {figure}, or `({figure}, {{name: scalar}})` to add metrics, "
            f"got a {type(scalar).__name__}."
        )
    for name, value in metrics.items():
        if not isinstance(name, str) or isinstance(value, str | Mapping | None) or np.ndim(value):
            raise TypeError(
                f"The metrics of {source} must be scalars with strings as names, got {name!r} with a "
                f"{type(value).__name__} of shape {np.shape(value)}. Take its mean, or name each part."
            )
    return scalar, dict(metrics)


def as_floats(metrics: Mapping[str, Any]) -> Metrics:
    return {name: float(value) for name, value in metrics.items()}


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
