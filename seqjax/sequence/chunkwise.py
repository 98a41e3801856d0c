"""The recurrence of a `MatrixCell` in chunks of steps: matrix products within each, and a scan across them.

Within a chunk, what a query recalls is attention to the keys before it, weighed by the decay in between.
That decay is always the exponential of a sum over just those steps. It is never a quotient of two running
products, so no decay is too strong, and a restart is a step that decays to zero.

Arrays in chunks are `[chunks, rows, *heads, steps, features]`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision, PrecisionLike

from seqjax import engine
from seqjax.cells.matrix import Coefficients
from seqjax.engine.reference import where

SMALLEST_CHUNK, LARGEST_CHUNK = 16, 64  # powers of two
FORGET = -1e4  # a log-decay whose exponential is zero, and which unlike -inf may be multiplied by zero


class Correction(NamedTuple):
    """A chunk's corrections u solve `u = given + reader S + mutual u`, where S is the state that begins it.

    Attributes:
        given: what they read of the chunk's values, or the values themselves if both go to the key.
        mutual: what each reads of those before it. `inverse` is that of `I - mutual`.
    """

    given: Array
    reader: Array
    mutual: Array
    inverse: Array


class Passage(NamedTuple):
    """What a chunk does to the state: `S' = decay S + written + writer^T u`, with its corrections u."""

    decay: Array
    written: Array | None
    writer: Array | None
    correction: Correction | None


def scan(
    steps: Coefficients, state: Array, restart: Array | None, precision: PrecisionLike
) -> tuple[Array, Array]:
    """The final state, and what each query recalls. `steps` are `[rows, time, *heads, features]`.

    A step of zeros leaves the state alone. Where `restart` is set, the state before the step is zero.
    """
    time, heads = steps.query.shape[1], state.ndim - 3
    steps = steps._replace(log_decay=jnp.maximum(steps.log_decay, FORGET))
    if restart is not None:
        forgetting = jnp.full_like(steps.log_decay, FORGET), jax.tree.map(jnp.zeros_like, steps.b)
        log_decay, b = where(restart, forgetting, (steps.log_decay, steps.b))
        steps = steps._replace(log_decay=log_decay, b=b)

    def run(state: Array, chunks: Coefficients) -> tuple[Array, Array]:
        by_head = jax.tree.map(lambda a: jnp.moveaxis(a, -heads - 2, -2), chunks)
        state, recalled = _Chunks(by_head, precision).run(state)
        return state, jnp.moveaxis(recalled, -2, -heads - 2)

    def run_one(state: Array, chunk: Coefficients) -> tuple[Array, Array]:
        state, recalled = run(state, jax.tree.map(lambda a: a[None], chunk))
        return state, recalled[0]

    on_cpu = engine.default_platform() == "cpu"
    chunks = jax.tree.map(functools.partial(_to_chunks, size=_chunk_size(steps, on_cpu)), steps)
    if on_cpu:  # one chunk at a time stays in the cache, and redoing it is quicker than saving its values
        state, recalled = jax.lax.scan(jax.checkpoint(run_one, prevent_cse=False), state, chunks)
    else:
        state, recalled = run(state, chunks)
    return state, jax.lax.collapse(recalled.swapaxes(0, 1), 1, 3)[:, :time]


def _chunk_size(steps: Coefficients, on_cpu: bool) -> int:
    """On a CPU it grows with the keys, and is less where the work within a chunk is dearer."""
    time, keys = steps.key.shape[1], steps.key.shape[-1]
    is_plain = steps.b is None and steps.log_decay.shape[-1] == 1
    wanted = (keys if is_plain else min(keys, LARGEST_CHUNK) // 2) if on_cpu else LARGEST_CHUNK
    size = min(max(wanted, SMALLEST_CHUNK), LARGEST_CHUNK, max(time, 2))
    return 1 << (size - 1).bit_length()


class _Chunks:
    def __init__(self, steps: Coefficients, precision: PrecisionLike) -> None:
        self.steps, self.size = steps, steps.query.shape[-2]
        self.dot = functools.partial(jnp.matmul, precision=precision)
        self.up_to = np.tri(self.size, dtype=bool)
        self.from_start, self.to_end = self._decay(self.up_to), self._decay(~self.up_to)

    def run(self, state: Array) -> tuple[Array, Array]:
        """The state after the last chunk, and what the queries recall."""
        query, key, value, _, b, a = self.steps
        passage = Passage(self.from_start[..., -1, :, None], None, None, None)
        if b is None or a is not None:
            passage = passage._replace(written=self.dot((key * self.to_end).mT, value))
        if b is not None:
            writer = (key if a is None else a) * self.to_end
            passage = passage._replace(writer=writer, correction=self._correction(b))
        state, by_chunk = jax.lax.scan(self._pass, state, passage)
        firsts, corrections = by_chunk

        recalled = self.dot(query * self.from_start, firsts)
        if passage.written is not None:
            recalled += self.dot(self._attention(query, key), value)
        if corrections is not None:
            recalled += self.dot(self._attention(query, key if a is None else a), corrections)
        return state, recalled

    def _pass(self, state: Array, chunk: Passage) -> tuple[Array, tuple[Array, Array | None]]:
        following, corrections = chunk.decay * state, None
        if chunk.written is not None:
            following += chunk.written
        if chunk.writer is not None and chunk.correction is not None:
            given, reader, mutual, inverse = chunk.correction
            corrections = jax.lax.custom_linear_solve(
                lambda u: u - self.dot(mutual, u),
                given + self.dot(reader, state),
                solve=lambda _, known: self.dot(inverse, known),
                transpose_solve=lambda _, known: self.dot(inverse.mT, known),
            )
            following += self.dot(chunk.writer.mT, corrections)
        return following, (state, corrections)

    def _correction(self, b: Array) -> Correction:
        _, key, value, _, _, a = self.steps
        early = jnp.roll(b, -1, axis=-2)  # b reads the same state as the query of the step before
        to_keys = _delayed(self._attention(early, key), 0)
        given = value if a is None else self.dot(to_keys, value)
        mutual = to_keys if a is None else _delayed(self._attention(early, a), 0)
        inverse = _inverse(jax.lax.stop_gradient(mutual))
        return Correction(given, b * _delayed(self.from_start, 1), mutual, inverse)

    def _attention(self, query: Array, key: Array) -> Array:
        """`[..., i, j]`: query i times key j, decayed by the steps j + 1 to i. It is zero for j > i."""
        if self.steps.log_decay.shape[-1] == 1:
            return self.dot(query, key.mT) * self._decay_between
        attention = _masked(np.eye(self.size, dtype=bool), (query * key).sum(-1, keepdims=True))
        for pairs, decay in self._decays_to_middles:
            attention += _masked(pairs, self.dot(query * decay, (key * decay).mT))
        return attention

    @functools.cached_property
    def _decay_between(self) -> Array:
        """`[..., i, j]`, with one decay a head."""
        step, i, j = (jax.lax.broadcasted_iota(int, (self.size,) * 3, axis) for axis in range(3))
        terms = self.steps.log_decay[..., 0]
        spans = ((j < step) & (step <= i)).astype(terms.dtype)
        return _masked(self.up_to, jnp.exp(jnp.tensordot(terms, spans, 1, precision=Precision.HIGHEST)))

    @functools.cached_property
    def _decays_to_middles(self) -> list[tuple[np.ndarray, Array]]:
        return [(pairs, self._decay(to_middle)) for pairs, to_middle in _halvings(self.size)]

    def _decay(self, spans: np.ndarray) -> Array:
        """For each step i, the decay over the steps j that `spans[i, j]` marks."""
        terms = self.steps.log_decay
        return jnp.exp(jnp.matmul(spans.astype(terms.dtype), terms, precision=Precision.HIGHEST))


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
    """`(I - lower)^-1` for strictly lower triangles, by doubling the blocks on the diagonal.

    It is not `solve_triangular`, because two of those at once can leave a CPU's threads waiting for ever.
    """
    dot = functools.partial(jnp.matmul, precision=Precision.HIGHEST)
    size = lower.shape[-1]
    (pairs, _), *larger = _halvings(size)
    inverse = _masked(np.eye(size, dtype=bool), jnp.ones_like(lower)) + _masked(pairs, lower)
    for pairs, _ in larger:
        inverse += dot(inverse, dot(_masked(pairs, lower), inverse))
    return inverse


def _masked(mask: np.ndarray, a: Array) -> Array:
    return jnp.where(np.expand_dims(mask, tuple(range(a.ndim - 2))), a, 0)


def _delayed(a: Array, first: float) -> Array:
    return jnp.concatenate([jnp.full_like(a[..., :1, :], first), a[..., :-1, :]], axis=-2)


def _to_chunks(a: Array, size: int) -> Array:
    rows, time, *rest = a.shape
    a = jnp.pad(a, [(0, 0), (0, -time % size)] + [(0, 0)] * len(rest))
    return a.reshape(rows, a.shape[1] // size, size, *rest).swapaxes(0, 1)
