"""The model of `seqjax forecast`: a recurrent network over segments, after SegRNN (Lin et al. 2023)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from seqjax import nn
from seqjax.tasks import exports
from seqjax.tasks.layers import recurrent

ROWS_AT_ONCE = 512
SHARPNESS = 3.0  # lets the choice of a past segment become decisive in a short run


class Interval(NamedTuple):
    """Each `[batch, horizon]`."""

    forecast: Any
    lower: Any
    upper: Any


class Past(NamedTuple):
    """Windows in units of their own `scale`, about their own `level`. Both are `[batch, 1]`."""

    values: jax.Array  # [batch, segments, steps], with missing ones filled in
    is_known: jax.Array
    level: jax.Array
    scale: jax.Array
    last: jax.Array  # [batch, 1], the last known value


def normalised(history: jax.Array, segment: int) -> Past:
    """The level is the mean of the last `segment` known values. The scale is the deviation of all."""
    is_known = ~jnp.isnan(history)
    values = jnp.where(is_known, history, 0)
    known = is_known.astype(values.dtype)
    known_after = known.sum(1, keepdims=True) - known.cumsum(1)
    level = _mean(values, known * (known_after < segment), 1)
    values = (values - level) * known
    mean, last = _mean(values, known, 1), _mean(values, known * (known_after < 1), 1)
    scale = jnp.sqrt(_mean((values - mean) ** 2, known, 1))
    divisor = jnp.where(scale > 0, scale, 1)

    shape = history.shape[0], history.shape[1] // segment, segment
    values, known = (values / divisor).reshape(shape), known.reshape(shape)
    values = jnp.where(known > 0, values, _mean(values, known, 1))  # as at that place in the other segments
    return Past(values, known, level, scale, last / divisor)


def _mean(values: jax.Array, weights: jax.Array, axis: int) -> jax.Array:
    return (values * weights).sum(axis, keepdims=True) / jnp.maximum(weights.sum(axis, keepdims=True), 1)


class Network(nnx.Module):
    """Reads the past a segment a step. One more step from the last state gives each future segment.

    A future segment is a weighted mean of the past ones, whose shape and level are scaled apart, plus a
    multiple of the last value and a free part. Before any training, that is the window's average season.
    """

    def __init__(
        self,
        *,
        segment: int,
        past_segments: int,
        future_segments: int,
        columns: int,
        embedding_size: int,
        hidden_size: int,
        dropout: float,
        cell: str,
        rngs: nnx.Rngs,
    ) -> None:
        def head(size: int) -> nnx.Linear:
            return nnx.Linear(hidden_size, size, kernel_init=nnx.initializers.zeros, rngs=rngs)

        self.embedding = nnx.Linear(2 * segment, embedding_size, rngs=rngs)
        self.encoder = recurrent(cell, embedding_size, hidden_size, rngs=rngs)
        self.places = nnx.Param(0.5 * jax.random.normal(rngs.params(), (future_segments, embedding_size)))
        self.columns = nnx.Embed(columns, embedding_size, rngs=rngs)
        self.decoder = recurrent(cell, embedding_size, hidden_size, rngs=rngs)
        self.dropout = nn.Dropout(dropout, rngs=rngs)
        self.choice, self.gates, self.free = head(past_segments), head(3 * segment), head(segment)
        self.reach = head(2 * segment)

    def __call__(self, past: Past, columns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The median, and how far the interval reaches below and above it: `[batch, segments, steps]`."""
        states = self.dropout(self._future_states(past, columns))
        copied = jax.nn.softmax(SHARPNESS * self.choice(states)) @ past.values
        level = copied.mean(-1, keepdims=True)
        of_shape, of_level, of_last = jnp.split(self.gates(states), 3, -1)
        repeated = (1 + of_shape) * (copied - level) + of_level * level + of_last * past.last[:, None]
        below, above = jnp.split(jax.nn.softplus(self.reach(states)), 2, -1)
        return repeated + self.free(states), below, above

    def _future_states(self, past: Past, columns: jax.Array) -> jax.Array:
        inputs = jax.nn.relu(self.embedding(jnp.concatenate([past.values, 1 - past.is_known], -1)))
        has_begun = past.is_known.sum(-1).cumsum(-1) > 0
        (carry,), _ = self.encoder(self.dropout(inputs), mask=has_begun, return_carry=True)
        queries = self.places[...] + self.columns(columns)[:, None]
        carries = jax.tree.map(lambda state: jnp.repeat(state[:, None], queries.shape[1], 1), carry)
        (cell,) = self.decoder.cells
        return cell(carries, queries)[1]


class Forecaster(nnx.Module):
    """`forecaster.forecast(histories)` gives the next `horizon` steps of each series, with intervals.

    Each target is forecast from its own last `lookback` steps. Shifting or scaling those does the same to the
    forecast. With several `networks`, each learns from its own initial weights, and they are averaged.

    `time`, `id`, `targets` and `step` describe the table that it learnt from.
    """

    def __init__(
        self,
        *,
        horizon: int,
        lookback: int,
        segment: int,
        coverage: int,
        targets: Sequence[str],
        time: str | None,
        id: str | None,
        step: str,
        networks: int = 1,
        **sizes: Any,
    ) -> None:
        self.horizon, self.lookback, self.segment, self.coverage = horizon, lookback, segment, coverage
        self.targets, self.time, self.id, self.step = tuple(targets), time, id, step
        sizes |= {"past_segments": lookback // segment, "future_segments": math.ceil(horizon / segment)}
        self.networks = nnx.List(
            [Network(segment=segment, columns=len(targets), **sizes) for _ in range(networks)]
        )
        self.widening = nnx.Variable(jnp.ones((), jnp.float32))  # of the intervals, set on held-out rows

    def __call__(self, history: jax.Array, columns: jax.Array) -> Interval:
        """`history` is `[batch, lookback]`, NaN where missing. `columns`, `[batch]`, index `targets`."""
        forecast, below, above = (part.mean(0) for part in self.members(history, columns))
        return Interval(forecast, forecast - self.widening * below, forecast + self.widening * above)

    def members(self, history: ArrayLike, columns: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The median, and the reach below and above it: `[networks, batch, horizon]`."""
        past = normalised(jnp.asarray(history), self.segment)

        def joined(parts: Sequence[jax.Array]) -> jax.Array:
            steps = [part.reshape(part.shape[0], part.shape[1] * self.segment) for part in parts]
            return past.scale * jnp.stack(steps)[..., : self.horizon]

        median, below, above = map(
            joined, zip(*(net(past, jnp.asarray(columns)) for net in self.networks), strict=True)
        )
        return past.level + median, below, above

    def predict(self, history: np.ndarray, columns: np.ndarray) -> Interval:
        """A call in evaluation mode, on NumPy arrays, that compiles once for any number of rows."""
        graph, state = nnx.split(self)
        spare = -len(history) % ROWS_AT_ONCE
        history = np.pad(history.astype(np.float32), ((0, spare), (0, 0)))
        columns = np.pad(columns.astype(np.int32), (0, spare))
        parts = [
            _predict(
                graph, state, history[first : first + ROWS_AT_ONCE], columns[first : first + ROWS_AT_ONCE]
            )
            for first in range(0, len(history), ROWS_AT_ONCE)
        ]
        return Interval(*(np.concatenate(each)[: len(history) - spare] for each in zip(*parts, strict=True)))

    def forecast(self, histories: Sequence[np.ndarray]) -> Interval:
        """From `[steps, targets]` for each series, NaN where missing, to `[series, horizon, targets]`.

        A target with no value in its last `lookback` steps gets NaN.
        """
        width = len(self.targets)
        windows = np.full((len(histories), width, self.lookback), np.nan)
        for window, history in zip(windows, histories, strict=True):
            if np.ndim(history) != 2 or np.shape(history)[1] != width:
                raise ValueError(
                    f"Each history must be [steps, {width}], for {self.targets}, got {np.shape(history)}."
                )
            recent = np.asarray(history)[-self.lookback :]
            window[:, self.lookback - len(recent) :] = recent.T
        rows = windows.reshape(-1, self.lookback)
        least = np.fmin.reduce(rows, 1, keepdims=True)  # in float64, so that a large level costs no digits
        span = np.fmax.reduce(rows, 1, keepdims=True) - least
        parts = self.predict((rows - least) / np.where(span > 0, span, 1), np.arange(len(rows)) % width)
        return Interval(*((least + span * part).reshape(-1, width, self.horizon).mT for part in parts))

    def to_onnx(self, path: exports.Path) -> None:
        def graph(history: jax.Array, columns: jax.Array) -> dict[str, jax.Array]:
            return model(history, columns)._asdict()

        model = nnx.clone(self)
        model.eval()
        history = np.random.default_rng(0).normal(size=(3, self.lookback)).astype(np.float32)
        history[0, : self.lookback // 2] = np.nan
        axes = {"history": ["batch"], "columns": ["batch"]}
        facts = {"targets": self.targets, "step": self.step, "coverage": self.coverage}
        exports.export(graph, path, (history, np.zeros(len(history), np.int32)), axes, **facts)


@jax.jit
def _predict(graph: Any, state: Any, history: jax.Array, columns: jax.Array) -> Interval:
    model = nnx.merge(graph, state)
    model.eval()
    return model(history, columns)
