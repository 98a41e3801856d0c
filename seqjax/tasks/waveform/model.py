"""The model of `seqjax waveform` (Chung et al. 2014), and the linear one that it is compared with."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax import decode, nn
from seqjax.data import pad
from seqjax.tasks import exports
from seqjax.tasks.layers import recurrent

CONTEXT, AHEAD, COMPONENTS = 20, 10, 20  # a step reads 20 samples and predicts the next 10, with 20 Gaussians
STEPS = 50  # in a sequence, which so predicts 500 samples
ROWS = 16


class Sequences(NamedTuple):
    """Stretches of standardised sound. Each starts with `CONTEXT` samples that are only read."""

    samples: Any  # [rows, CONTEXT + STEPS * AHEAD]
    lengths: Any  # [rows], in steps

    def take(self, indices: np.ndarray) -> "Sequences":
        return Sequences(self.samples[indices], self.lengths[indices])

    def steps(self) -> tuple[Any, Any]:
        """The inputs `[rows, STEPS, CONTEXT]`, and the targets `[rows, STEPS, AHEAD]` that follow them."""
        inputs = AHEAD * np.arange(STEPS)[:, None] + np.arange(CONTEXT)
        return self.samples[:, inputs], self.samples[:, CONTEXT:].reshape(-1, STEPS, AHEAD)


def cut(sounds: Sequence[np.ndarray], mean: float, scale: float) -> Sequences:
    """Sequences in which every sample is a target once, but for a sound's first 20 and up to 9 last.

    >>> cut([np.zeros(555), np.zeros(29), np.zeros(30)], mean=0, scale=1).lengths.tolist()
    [50, 3, 1]
    """
    width = CONTEXT + STEPS * AHEAD
    pieces = [
        sound[start : start + width]
        for sound in sounds
        for start in range(0, len(sound) - CONTEXT - AHEAD + 1, STEPS * AHEAD)
    ]
    samples, lengths = pad(pieces, length=width)
    samples -= mean
    samples /= scale
    return Sequences(samples, (lengths - CONTEXT) // AHEAD)


class Synthesizer(nnx.Module):
    """A density over raw sound at `rate`, standardised with the training sound's `mean` and `scale`."""

    def __init__(
        self, *, cell: str, hidden_size: int, rate: int, mean: float, scale: float, rngs: nnx.Rngs
    ) -> None:
        self.rate, self.mean, self.scale = rate, mean, scale
        self.layer = recurrent(cell, CONTEXT, hidden_size, chung=True, rngs=rngs)
        self.head = nn.GaussianMixture(hidden_size, AHEAD, COMPONENTS, rngs=rngs)
        # Speech spans 60 dB, so the Gaussians start at 0 with widths that span as much.
        widths = jnp.linspace(-6, 1, COMPONENTS).repeat(AHEAD)
        linear: Any = self.head.linear
        linear.bias[-len(widths) :] = widths
        linear.kernel[...] *= 0.01

    def loss(self, batch: Sequences) -> jax.Array:
        """Nats a step."""
        inputs, targets = batch.steps()
        return self.head.loss(self.layer(inputs, lengths=batch.lengths), targets, lengths=batch.lengths)

    def score(self, sequences: Sequences) -> float:
        """`loss` over any number of sequences."""
        (graph, state), total = nnx.split(self), 0.0
        for start in range(0, len(sequences.lengths), 4 * ROWS):
            rows = np.arange(start, start + 4 * ROWS)
            batch = sequences.take(rows % len(sequences.lengths))
            batch.lengths[rows >= len(sequences.lengths)] = 0
            total += float(_loss(graph, state, batch)) * int(batch.lengths.sum())
        return total / int(sequences.lengths.sum())

    def sample(self, key: jax.Array, seconds: float) -> np.ndarray:
        """New sound that starts from silence, as samples with full scale at 1."""
        count = max(1, round(seconds * self.rate))
        drawn = np.asarray(_draw(*nnx.split(self), key, -(-count // AHEAD)))
        return drawn[:count] * self.scale + self.mean

    def to_onnx(self, path: exports.Path) -> None:
        def stream(model: Synthesizer, carry: Any, x: jax.Array, **layout: Any) -> tuple[Any, dict[str, Any]]:
            carry, states = model.layer.stream(carry, x, **layout)
            return carry, model.head(states)._asdict()

        x = exports.example(CONTEXT, dtype=np.float32)
        exports.export_stream(self, stream, path, x, rate=self.rate, mean=self.mean, scale=self.scale)


@jax.jit
def _loss(graph: Any, state: Any, batch: Sequences) -> jax.Array:
    return nnx.merge(graph, state).loss(batch)


@functools.partial(jax.jit, static_argnums=3)
def _draw(graph: Any, state: Any, key: jax.Array, steps: int) -> jax.Array:
    model = nnx.merge(graph, state)

    def step(carry: Any, inputs: jax.Array) -> tuple[Any, Any]:
        carry, states = model.layer.step(carry, inputs)
        return carry, (inputs, states)

    def shift(key: jax.Array, output: Any) -> jax.Array:
        inputs, states = output
        drawn = model.head.sample(key, states) * model.scale + model.mean
        within_full_scale = (drawn.clip(-1, 1) - model.mean) / model.scale
        return jnp.concatenate([inputs[:, AHEAD:], within_full_scale], axis=-1)

    inputs = decode.unroll(step, shift, None, jnp.zeros((1, 1, CONTEXT)), steps=steps, key=key)
    return inputs[0, :, -AHEAD:].ravel()


def autoregression(training: Sequences, *others: Sequences) -> list[float]:
    """Nats a step on each of `others`, when each sample is a Gaussian round a linear function of the past.

    One Gaussian is fitted to a step's 30 samples, and conditioned on the first 20. With the Cholesky factor L
    of its covariance, `L^-1 x` holds each sample's error given all before it, in units of `diag(L)`.
    """

    def joined(sequences: Sequences) -> np.ndarray:
        return np.concatenate(sequences.steps(), axis=-1)[np.arange(STEPS) < sequences.lengths[:, None]]

    steps = joined(training)
    mean, covariance = steps.mean(axis=0, dtype=np.float64), np.cov(steps.T, bias=True)
    factor = np.linalg.cholesky(covariance + 1e-8 * np.eye(CONTEXT + AHEAD))
    whitening = np.linalg.inv(factor)[CONTEXT:]
    constant = np.log(np.diag(factor)[CONTEXT:] * (2 * np.pi) ** 0.5)
    return [
        float((((joined(s) - mean) @ whitening.T) ** 2 / 2 + constant).sum(axis=1).mean()) for s in others
    ]
