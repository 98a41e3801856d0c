"""The model of `seqjax music`: a recurrent network that gives each key's probability at the next step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax import decode, heads, nn
from seqjax.data import KEYS, bucket_length, pad
from seqjax.tasks import exports
from seqjax.tasks.layers import recurrent
from seqjax.tasks.next_step import NextStep, steps_to_draw

REACH = 12  # semitones


class Intervals(nnx.Module):
    """Corrects each key's logit from the keys just played within an octave. All keys share the weights."""

    def __init__(self, size: int, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(2 * REACH + 2, size, rngs=rngs)
        self.output = nnx.Linear(size, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        """Both are `[rows, time, 88]`."""
        padded = jnp.pad(x.astype(logits.dtype), [(0, 0), (0, 0), (REACH, REACH)])
        around = [padded[..., shift : shift + KEYS] for shift in range(2 * REACH + 1)]
        features = jnp.stack([*around, logits / 4 + 1], axis=-1)
        return logits + self.output(nnx.relu(self.hidden(features)))[..., 0]


class Composer(NextStep):
    """Models piano rolls. Given the past, the keys of one step are independent. `options` go to the layer."""

    def __init__(
        self,
        cell: str,
        hidden_size: int,
        *,
        steps_per_beat: int,
        note_dropout: float = 0.0,
        output_dropout: float = 0.0,
        interval_size: int = 0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.steps_per_beat = steps_per_beat
        self.note_dropout = nn.Dropout(note_dropout, rngs=rngs)
        self.recurrent = recurrent(cell, KEYS, hidden_size, rngs=rngs, **options)
        self.output_dropout = nn.Dropout(output_dropout, rngs=rngs)
        self.output = nnx.Linear(hidden_size, KEYS, rngs=rngs)
        self.intervals = Intervals(interval_size, rngs) if interval_size else None

    def __call__(self, carry: Any, x: jax.Array, **layout: Any) -> tuple[Any, jax.Array]:
        carry, states = self.recurrent.stream(carry, self.note_dropout(x.astype(jnp.float32)), **layout)
        logits = self.output(self.output_dropout(states))
        return carry, self.intervals(x, logits) if self.intervals else logits

    def nats(self, logits: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        return KEYS * heads.binary_cross_entropy(logits, targets, mask=mask)

    def compose(self, opening: np.ndarray, steps: int, seed: int = 0) -> np.ndarray:
        """The piano roll `opening`, `[time, 88]`, continued for `steps` steps."""
        prompts = pad([opening > 0], length=bucket_length(len(opening), shortest=16, growth=4))
        drawn = np.asarray(_continued(*nnx.split(self), *prompts, jax.random.key(seed), steps_to_draw(steps)))
        return np.concatenate([opening, drawn[0, :steps]])

    def to_onnx(self, path: exports.Path) -> None:
        x = exports.example(KEYS, dtype=bool)
        exports.export_stream(self, NextStep.named_logits, path, x, steps_per_beat=self.steps_per_beat)


def note_log_odds(pieces: list[np.ndarray]) -> np.ndarray:
    """The logits of a model without memory, from add-one counts of each key."""
    held, steps = sum(piece.sum(0) for piece in pieces), sum(map(len, pieces))
    return np.log((held + 1) / (steps - held + 1)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=5)
def _continued(graph: Any, state: Any, prompts: Any, lengths: Any, key: jax.Array, steps: int) -> jax.Array:
    step = nnx.merge(graph, state).step
    return decode.unroll(step, heads.bernoulli_sample, None, prompts, lengths=lengths, steps=steps, key=key)
