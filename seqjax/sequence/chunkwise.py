"""The recurrence of a `MatrixCell` in chunks of steps: matrix products within each, and a scan across them.

Within a chunk, what a query recalls is attention to the keys before it, weighed by the decay in between.
That decay is always the exponential of a sum over just those steps. It is never a quotient of two running
products, so no decay is too strong, and a restart is a step that decays to zero.

Arrays here are `[chunks, rows, *heads, steps, features]`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision, PrecisionLike

from seqjax.cells.matrix import Coefficients
from seqjax.engine.reference import where

CHUNK, CHUNK_WITH_DECAY_BY_KEY = 64, 32  # powers of two
FORGET = -1e4  # a log-decay whose exponential is zero, and which unlike -inf may be multiplied by zero


class Writes(NamedTuple):
    """What each step of a chunk adds to the state: `key (value + feedback S)^T`, where S begins the chunk."""

    key: Array
    value: Array
    feedback: Array | None


class Begun(NamedTuple):
    """The state that begins a chunk, and the values that its `Writes` then have."""

    state: Array
    values: list[Array]


def scan(
    steps: Coefficients, state: Array, restart: Array | None, precision: PrecisionLike
) -> tuple[Array, Array]:
    """The final state, and what each query recalls. `steps` are `[rows, time, *heads, features]`.

    A step of zeros leaves the state alone. Where `restart` is set, the state before the step is zero.
    """
    time = steps.query.shape[1]
    steps = steps._replace(log_decay=jnp.maximum(steps.log_decay, FORGET))
    if restart is not None:
        forgetting = jnp.full_like(steps.log_decay, FORGET), jax.tree.map(jnp.zeros_like, steps.b)
        log_decay, b = where(restart, forgetting, (steps.log_decay, steps.b))
        steps = steps._replace(log_decay=log_decay, b=b)
    largest = CHUNK if steps.log_decay.shape[-1] == 1 else CHUNK_WITH_DECAY_BY_KEY
    size = min(largest, 1 << max(time - 1, 1).bit_length())
    chunks = _Chunks(jax.tree.map(functools.partial(_to_chunks, size=size), steps), precision)
    state, recalled = chunks.run(state)
    return state, _from_chunks(recalled)[:, :time]


class _Chunks:
    def __init__(self, steps: Coefficients, precision: PrecisionLike) -> None:
        self.steps, self.size = steps, steps.query.shape[-2]
        self.dot = functools.partial(jnp.matmul, precision=precision)
        up_to = np.tri(self.size, dtype=bool)
        self.from_start, self.to_end = self._decay(up_to), self._decay(~up_to)

    def run(self, state: Array) -> tuple[Array, Array]:
        query, writes = self.steps.query, self._writes()
        whole_decay = self.from_start[..., -1, :, None]
        decayed = [each._replace(key=each.key * self.to_end) for each in writes]
        state, begun = jax.lax.scan(self._advance, state, (whole_decay, decayed))
        recalled = self.dot(query * self.from_start, begun.state)
        for each, value in zip(writes, begun.values, strict=True):
            recalled += self.dot(self._attention(query, each.key), value)
        return state, recalled

    def _advance(self, state: Array, chunk: tuple[Array, list[Writes]]) -> tuple[Array, Begun]:
        decay, writes = chunk
        values, following = [], decay * state
        for key, value, feedback in writes:
            values.append(value if feedback is None else value + self.dot(feedback, state))
            following += self.dot(key.mT, values[-1])
        return following, Begun(state, values)

    def _writes(self) -> list[Writes]:
        """Each step's correction b^T S reads the corrections before it, so they solve a triangular system."""
        steps = self.steps
        if steps.b is None:
            return [Writes(steps.key, steps.value, None)]
        early = jnp.roll(steps.b, -1, axis=-2)  # b reads the state that the query of the step before does
        from_start = steps.b * _delayed(self.from_start, 1)
        to_keys = _delayed(self._attention(early, steps.key), 0)
        if steps.a is None:
            inverse = _inverse(to_keys)
            return [Writes(steps.key, self.dot(inverse, steps.value), self.dot(inverse, from_start))]
        inverse = _inverse(_delayed(self._attention(early, steps.a), 0))
        value = self.dot(inverse, self.dot(to_keys, steps.value))
        return [Writes(steps.key, steps.value, None), Writes(steps.a, value, self.dot(inverse, from_start))]

    def _attention(self, query: Array, key: Array) -> Array:
        """`[..., i, j]`: query i times key j, decayed by the steps j + 1 to i. It is zero for j > i."""
        up_to = np.tri(self.size, dtype=bool)
        if self.steps.log_decay.shape[-1] == 1:
            later = _masked(~up_to.T, self.steps.log_decay)
            return _masked(up_to, self.dot(query, key.mT) * jnp.exp(_sums(up_to, later)))
        attention = _masked(np.eye(self.size, dtype=bool), (query * key).sum(-1, keepdims=True))
        for pairs, to_middle in _halvings(self.size):
            decay = self._decay(to_middle)
            attention += _masked(pairs, self.dot(query * decay, (key * decay).mT))
        return attention

    def _decay(self, spans: np.ndarray) -> Array:
        """For each step i, the decay over the steps j that `spans[i, j]` marks."""
        return jnp.exp(_sums(spans, self.steps.log_decay))


def _halvings(size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Two masks `[i, j]` for blocks of 2, 4, ... steps. Each i > j is a pair in one size of block.

    The first marks the pairs, with i in a block's second half and j in its first. The second marks the steps
    j between i and the block's middle, which splits the decay of a pair into a factor for each.
    """
    i, j = np.indices((size, size))
    masks = []
    for half in 2 ** np.arange(size.bit_length() - 1):
        is_late, same_half = i // half % 2 == 1, i // half == j // half
        masks.append((is_late & (i // half == j // half + 1), same_half & np.where(is_late, j <= i, j > i)))
    return masks


def _inverse(lower: Array) -> Array:
    """`(I - lower)^-1` for strictly lower triangles, by doubling the blocks on the diagonal."""
    dot = functools.partial(jnp.matmul, precision=Precision.HIGHEST)
    size = lower.shape[-1]
    (pairs, _), *larger = _halvings(size)
    inverse = _masked(np.eye(size, dtype=bool), jnp.ones_like(lower)) + _masked(pairs, lower)
    for pairs, _ in larger:
        inverse += dot(inverse, dot(_masked(pairs, lower), inverse))
    return inverse


def _sums(spans: np.ndarray, terms: Array) -> Array:
    return jnp.matmul(spans.astype(terms.dtype), terms, precision=Precision.HIGHEST)


def _masked(mask: np.ndarray, a: Array) -> Array:
    return jnp.where(np.expand_dims(mask, tuple(range(a.ndim - 2))), a, 0)


def _delayed(a: Array, first: float) -> Array:
    return jnp.concatenate([jnp.full_like(a[..., :1, :], first), a[..., :-1, :]], axis=-2)


def _to_chunks(a: Array, size: int) -> Array:
    rows, time, *rest = a.shape
    a = jnp.pad(a, [(0, 0), (0, -time % size)] + [(0, 0)] * len(rest))
    return jnp.moveaxis(a.reshape(rows, a.shape[1] // size, size, *rest), (1, 2), (0, -2))


def _from_chunks(a: Array) -> Array:
    return jax.lax.collapse(jnp.moveaxis(a, (0, -2), (1, 2)), 1, 3)
